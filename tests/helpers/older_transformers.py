"""What transformers makes of model folders. As a script, it takes them and a file for the results."""

import sys

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

CHAT = [{"role": "user", "content": "the cat <n> sat"}, {"role": "assistant", "content": " one two <think> café"}]
IDS = torch.arange(5, 205)[None]


@torch.no_grad()
def read(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    kind = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, dtype="auto", attn_implementation="eager", output_loading_info=True)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    return {
        "logits": model(input_ids=IDS).logits,
        "unmatched": sorted([*report["missing_keys"], *report["unexpected_keys"]]),
        "stop": model.can_generate() and model.generation_config.eos_token_id,
        "prompt": prompt,
        "chat": tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"],
        "text": tokenizer(CHAT[0]["content"])["input_ids"],
        "decoded": tokenizer.decode(tokenizer(prompt)["input_ids"], skip_special_tokens=True),
        "special": [len(tokenizer), tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.padding_side],
    }


if __name__ == "__main__":
    *folders, out = sys.argv[1:]
    torch.save((transformers.__version__, [read(folder) for folder in folders]), out)
