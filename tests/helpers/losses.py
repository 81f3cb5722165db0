"""What a plain transformers model makes of the tiny data."""

import torch
from transformers import AutoTokenizer

from tests.helpers import tiny


@torch.no_grad()
def chat_loss(model, tokenizer_folder, chats=tiny.CHATS[:3]):
    """The mean over the replies' tokens, of chats with one reply under the ChatML template."""
    tokenizer, losses = AutoTokenizer.from_pretrained(tokenizer_folder), []
    for chat in chats:
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])  # without the last newline
        logits = model(ids[None]).logits[0, start - 1 : -1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


@torch.no_grad()
def pair_loss(model, tokenizer_folder, pairs=tiny.PAIRS[:3]):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)

    def score(messages):
        return model(torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])).logits[0, 0]

    margins = [score(pair["prompt"] + pair["chosen"]) - score(pair["prompt"] + pair["rejected"]) for pair in pairs]
    return -torch.nn.functional.logsigmoid(torch.stack(margins)).mean().item()
