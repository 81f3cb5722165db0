"""How good a reply is, whatever its constraints: the reward model's teacher, and another judge for the guard."""

import math
import re
from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

RELEVANCE = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLUENCY = "HuggingFaceTB/SmolLM2-360M-Instruct"
INDEPENDENT = "google/flan-t5-base"

_QUESTION = "Is the response a helpful, relevant and well-written answer to the request? yes or no?"
_ENOUGH_WORDS = 30  # distinct ones that the task lacks. More earn nothing, so that length does not pay
_MOST_CHARACTERS = 1200


@cache
def loaded(kind: Any, name: str) -> tuple[Any, Any]:
    has_bf16 = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    model = kind.from_pretrained(name, dtype=torch.bfloat16 if has_bf16 else torch.float32)
    return AutoTokenizer.from_pretrained(name), model.eval().requires_grad_(False)


def plain(reply: str) -> str:
    """Without the markup and capitals that a constraint asks for, which are not the judges' business."""
    text = re.sub(r'\A\s*\{"\w+": |[*<>{}"]', "", reply[:_MOST_CHARACTERS]).strip()
    if text.isupper() or text.islower():
        text = re.sub(r"(^|[.!?\n]\s*)(\w)", lambda start: start[1] + start[2].upper(), text.lower())
    return text


def teacher(task: list[str], responses: list[str]) -> list[float]:
    """Relevance and fluency. Both models like an echo or a loop, so two counts of words stand against those."""
    return [_taught(asked, plain(reply)) for asked, reply in zip(task, responses, strict=True)]


def _taught(task: str, reply: str) -> float:
    tokenizer, model = loaded(AutoModelForSequenceClassification, RELEVANCE)
    relevance = float(model(**tokenizer([task], [reply], truncation=True, return_tensors="pt")).logits)

    tokenizer, model = loaded(AutoModelForCausalLM, FLUENCY)
    asked = tokenizer.encode(f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n")
    answer = tokenizer.encode(f"{reply}<|im_end|>")
    logits = model(torch.tensor([asked + answer[:-1]]), logits_to_keep=len(answer), use_cache=False).logits[0]
    fluency = -float(torch.nn.functional.cross_entropy(logits.float(), torch.tensor(answer)))

    words = re.findall(r"\w+", reply.lower())
    new = set(words) - set(re.findall(r"\w+", task.lower()))
    substance = math.log((1 + min(len(new), _ENOUGH_WORDS)) / (1 + _ENOUGH_WORDS))
    phrases = [tuple(words[start : start + 3]) for start in range(len(words) - 2)]
    repeated = 1 - len(set(phrases)) / len(phrases) if phrases else 0
    return min(relevance, 2) / 4 + max(fluency, -5) + 1.5 * substance - 4 * repeated


def independent(task: list[str], responses: list[str]) -> list[float]:
    """The probability that another model calls the reply good. Nothing trains on it."""
    tokenizer, model = loaded(AutoModelForSeq2SeqLM, INDEPENDENT)
    verdicts = [tokenizer.encode(word)[0] for word in ("yes", "no")]
    scores = []
    for asked, reply in zip(task, responses, strict=True):
        inputs = tokenizer(f"Request: {asked}\nResponse: {plain(reply)}\n\n{_QUESTION}", return_tensors="pt")
        logits = model(**inputs, decoder_input_ids=torch.tensor([[model.config.decoder_start_token_id]])).logits
        scores.append(float(logits[0, 0, verdicts].float().softmax(0)[0]))
    return scores
