"""The three stages in plain PyTorch and transformers, one sequence at a time. Nothing here imports dsrlhf."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

# A large epsilon keeps the update proportional to the gradient, so that a wrong scale shows.
OPTIM = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1, "clip_grad": 2.0, "schedule": "constant"}


def optim_settings(prefix="optim"):
    return {f"{prefix}.{key}": value for key, value in OPTIM.items()}


_APART = "\uffff"


def load(path, classifier=False):
    auto = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    return auto.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


@dataclass
class Trained:
    model: torch.nn.Module
    rank: int = 0
    classifier: bool = False
    log: list = field(default_factory=list)

    def __post_init__(self):
        self.start = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        if self.rank:
            torch.manual_seed(0)
            task = "SEQ_CLS" if self.classifier else None
            config = LoraConfig(r=self.rank, lora_alpha=self.rank, target_modules="all-linear", task_type=task)
            self.model = get_peft_model(self.model, config).eval()
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1], "weight_decay": OPTIM["weight_decay"]},
            {"params": [p for p in self.parameters if p.ndim <= 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=OPTIM["lr"], eps=OPTIM["eps"])

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, OPTIM["clip_grad"])
        self.optimizer.step()
        return norm.item()

    def finish(self):
        self.model = self.model.merge_and_unload() if self.rank else self.model
        return self

    def update_error(self, folder):
        """How far an exported model's change from the start is from this one's, relative to that change."""
        ours, theirs = self.model.state_dict(), load(folder, self.classifier).state_dict()
        assert ours.keys() == theirs.keys()
        error = sum((theirs[name] - ours[name]).double().square().sum() for name in ours)
        change = sum((ours[name] - self.start[name]).double().square().sum() for name in ours)
        return math.sqrt(error / change)


def chatml_ids(tokenizer, messages):
    """Ids and loss flags, built piece by piece from the definition of ChatML."""
    ids, flags = [], []
    for m in messages:
        pieces = (
            (f"<|im_start|>{m['role']}\n", False),
            (f"{m['content']}<|im_end|>", m["role"] == "assistant"),
            ("\n", False),
        )
        for text, carries_loss in pieces:
            piece = tokenizer.encode(text, add_special_tokens=False)
            ids, flags = ids + piece, flags + [carries_loss] * len(piece)
    return torch.tensor(ids), torch.tensor(flags)


def sft_loss(model, tokenizer, chats):
    losses = []
    for messages in chats:
        ids, flags = chatml_ids(tokenizer, messages)
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[flags[1:]])
    return torch.cat(losses).mean()


def router_loss(model, tokenizer, chats):
    """transformers' own, for each conversation alone, weighted by its length. The last newline is not trained on."""
    rows = [chatml_ids(tokenizer, messages)[0][:-1] for messages in chats]
    losses = [model(input_ids=ids[None], output_router_logits=True).aux_loss * len(ids) for ids in rows]
    return sum(losses) / sum(map(len, rows))


def sft(path, chats, steps, rank=0, router_coef=0):
    trained, tokenizer = Trained(load(path), rank), AutoTokenizer.from_pretrained(path)
    for _ in range(steps):
        loss = sft_loss(trained.model, tokenizer, chats)
        trained.log.append({"train/loss": loss.item()})
        if router_coef:
            balance = router_loss(trained.model, tokenizer, chats)
            trained.log[-1]["train/router_aux_loss"], loss = balance.item(), loss + router_coef * balance
        trained.log[-1]["train/grad_norm"] = trained.step(loss)
    with torch.no_grad():
        trained.log[-1]["val/loss"] = sft_loss(trained.model, tokenizer, chats[:3]).item()
    return trained.finish()


def score(model, tokenizer, messages):
    # A turn token within a message is read as text: its first character is tokenised apart from the rest.
    for token in ("<eos>", "<|im_start|>", "<|im_end|>"):
        if token == "<eos>" or token in tokenizer.chat_template:
            messages = [m | {"content": m["content"].replace(token, f"<{_APART}{token[1:]}")} for m in messages]
    pieces = tokenizer.apply_chat_template(messages, tokenize=False).split(_APART)
    ids = torch.tensor([[token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]])
    return model(input_ids=ids).logits[0, 0]


def pair_scores(model, tokenizer, pairs):
    sides = [
        [score(model, tokenizer, pair["prompt"] + pair[side]) for side in ("chosen", "rejected")] for pair in pairs
    ]
    return torch.stack([torch.stack(side) for side in sides])


def pair_loss(scores):
    return torch.log1p(torch.exp(scores[:, 1] - scores[:, 0])).mean()


def reward_model(path, pairs, steps, rank=0):
    trained, tokenizer = Trained(load(path, True), rank, True), AutoTokenizer.from_pretrained(path)
    for _ in range(steps):
        loss = pair_loss(pair_scores(trained.model, tokenizer, pairs))
        trained.log.append({"train/loss": loss.item(), "train/grad_norm": trained.step(loss)})
    with torch.no_grad():
        scores = pair_scores(trained.model, tokenizer, pairs[:3])
    trained.log[-1] |= {
        "val/loss": pair_loss(scores).item(),
        "val/accuracy": (scores[:, 0] > scores[:, 1]).sum().item() / 3,
    }
    return trained.finish()


def truncate(logits, top_k, top_p):
    """[rows, vocabulary], as transformers' own `generate` does it."""
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k > 0 else logits
    return TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits


@torch.no_grad()
def sample(model, prompt, seed, temperature, limit, stops, top_k=0, top_p=1, is_over=lambda reply: False):
    """Without a cache. Each token is where the cumulative distribution passes the seed's next uniform draw."""
    reply = []
    for draw in np.random.default_rng(seed).random(limit):
        logits = model(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, -1].double()
        probs = truncate(logits[None] / temperature, top_k, top_p)[0].softmax(-1)
        reply.append(int((probs.cumsum(0) <= draw).sum()))
        if reply[-1] in stops or is_over(reply):
            break
    return reply
