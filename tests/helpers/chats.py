"""What a chat trains on, as text."""

from itertools import groupby

from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.examples import sft_example


def trained(tokenizer, messages, eos_ids=(), limit=10**6, **columns):
    return sft_example({"messages": messages, **columns}, ChatFormat(tokenizer, eos_ids), limit, truncate=True)


def stretches(kept):
    """Each run of tokens that carry loss, after all the tokens before it."""
    for tokens in kept.sequences:
        ids, start = tokens.ids.tolist(), 0
        for carries_loss, run in groupby(tokens.loss_mask):
            end = start + len(list(run))
            if carries_loss:
                yield ids[:start], ids[start:end]
            start = end


def loss_texts(tokenizer, messages, eos_ids=(), **columns):
    """Also holds each to the prompt that transformers makes for it."""
    found = list(stretches(trained(tokenizer, messages, eos_ids, **columns)))
    replies = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    variables = columns.get("chat_template_kwargs", {})
    prompts = [tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **variables) for at in replies]
    assert all(before in [prompt["input_ids"] for prompt in prompts] for before, _ in found)
    return [tokenizer.decode(ids) for _, ids in found]
