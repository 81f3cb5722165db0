"""A row of each schema as the sequences that its stage trains on, or the reason why it cannot be used."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dsrlhf.data import left_out
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import (
    Conversation,
    Message,
    as_context,
    parse_conversation,
    parse_reply,
    refuse_unwanted_reply,
    require_offered,
    tool_names,
)
from dsrlhf.data.originals import as_in_file, with_originals
from dsrlhf.data.sequences import training_sequences
from dsrlhf.data.tokens import Tokens
from dsrlhf.errors import InputError

Values = dict[str, Any]  # a row, by column
_SIDES = ("chosen", "rejected")
_IDENTICAL = "chosen and rejected are identical"
_CONTINUED = "the prompt ends with an assistant's turn, which the model continues. If that is a whole reply, remove it"
_MORE_TOOLS = "the environment has more tools than the row's `tools` lists, and the model is shown them all"
_NO_GENERATION_PROMPT = (
    "truncation removes the generation prompt, so the model continues the question. Truncate on the left"
)


@dataclass(frozen=True)
class Kept:
    sequences: list[Tokens]
    truncated: bool = False
    notes: Collection[str] = ()
    reply_start: str = ""  # a prompt's prefill, such as <think>


@dataclass(frozen=True)
class Dropped:
    reason: str
    is_overlong: bool = False

    def refuse_if_overlong(self) -> None:
        if self.is_overlong:
            raise InputError(
                f"{self.reason}, and data.overlong=error. Raise that limit, or set data.overlong=drop. For verl's "
                "keys, that is data.filter_overlong_prompts=True or another data.truncation."
            )


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    conversation: Conversation
    columns: dict[str, Any]  # those that the rewards and the environment read
    reply_start: str = ""  # the prefill that `tokens` end with, such as <think>
    source: str | None = None

    @classmethod
    def of(cls, kept: Kept, values: Values, columns: Collection[str]) -> Self:
        wanted = {name: value for name, value in as_in_file(values).items() if name in columns}
        return cls(kept.sequences[0], parse_conversation(values, "prompt", "user"), wanted, kept.reply_start)


def sft_example(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    refuse_unwanted_reply(values)
    sequences, is_truncated, notes = training_sequences(
        chat, parse_conversation(values, "messages", "assistant"), limit
    )
    sequences = [tokens for tokens in sequences if tokens.loss_count]
    if not sequences:
        if is_truncated:
            return Dropped(f"no answer {_within(limit)}", is_overlong=True)
        return Dropped("no assistant turn")
    if is_truncated and not truncate:
        return _too_long(limit)
    return Kept(sequences, is_truncated, notes)


def preference_example(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    prompt = parse_conversation(values, "prompt", plain_role="user")
    replies = [parse_reply(prompt, values, side) for side in _SIDES]
    texts = [chat.render(prompt.followed_by(reply)) for reply in replies]
    if texts[0] == texts[1]:
        return _identical(replies)
    chosen, rejected = (chat.encoder.encode(text, most=limit + 1) for text in texts)
    overlong = max(len(chosen), len(rejected)) > limit
    if chosen[:limit] == rejected[:limit]:
        return Dropped(f"{_IDENTICAL} {_within(limit)}" if overlong else _IDENTICAL, overlong)
    if overlong and not truncate:
        return _too_long(limit)
    notes = {note for text, reply in zip(texts, replies, strict=True) for note in _notes(chat, prompt, text, reply)}
    return Kept([Tokens.of(chosen[:limit]), Tokens.of(rejected[:limit])], overlong, notes)


def dpo_example(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    """As a preference example, with loss on the replies and on no assistant turn of the prompt."""
    prompt = parse_conversation(values, "prompt", plain_role="user")
    context = replace(prompt, messages=as_context(prompt.messages))
    replies = [parse_reply(prompt, values, side) for side in _SIDES]
    sides = [training_sequences(chat, context.followed_by(reply), limit) for reply in replies]
    if not all(side.sequences for side in sides):
        return Dropped(f"no reply {_within(limit)}", is_overlong=True)
    if any(len(side.sequences) > 1 for side in sides):
        return Dropped("a side has several replies, and the template rewrites the earlier ones. Make a pair for each")
    chosen, rejected = (side.sequences[0] for side in sides)
    overlong = any(side.is_truncated for side in sides)
    if np.array_equal(chosen.ids, rejected.ids):
        return Dropped(f"{_IDENTICAL} {_within(limit)}", is_overlong=True) if overlong else _identical(replies)
    if overlong and not truncate:
        return _too_long(limit)
    return Kept([chosen, rejected], overlong, sides[0].notes | sides[1].notes)


def prompt_example(
    values: Values, chat: ChatFormat, limit: int, overlong: str = "drop", tools: str = ""
) -> Kept | Dropped:
    """`tools` are an environment's schemas, as JSON text."""
    conversation = parse_conversation(with_tools(values, tools), "prompt", plain_role="user")
    text, reply_start = chat.prompt(conversation)
    ids = chat.encoder.encode(text, most=limit + 1)
    if not ids:
        return Dropped("empty prompt")
    is_truncated = len(ids) > limit
    if is_truncated and overlong in ("drop", "error"):
        reason = f"prompt over {limit} tokens (data.max_prompt_length, or data.max_length less the response)"
        return Dropped(reason, is_overlong=True)
    if is_truncated:
        first = {"left": 0, "middle": limit // 2, "right": limit}[overlong]  # tokens kept from the start
        ids = ids[:first] + chat.encoder.encode(text, most=limit - first, from_end=True)
    notes = _notes(chat, conversation, text, [])
    if tools and (listed := parse_conversation(values, "prompt", "user").tools):
        require_offered(listed, conversation.tools)
        if tool_names(conversation.tools) - tool_names(listed):
            notes.add(_MORE_TOOLS)
    if conversation.reply_start:
        notes.add(_CONTINUED)
    if is_truncated and overlong == "right":
        notes.add(_NO_GENERATION_PROMPT)
        reply_start = ""
    return Kept([Tokens.of(ids)], is_truncated, notes, reply_start)


def with_tools(values: Values, tools: str) -> Values:
    return with_originals(values | {"tools": tools}, values) if tools else values


def _notes(chat: ChatFormat, prompt: Conversation, text: str, reply: list[Message]) -> set[str]:
    conversation = prompt.followed_by(reply)
    return {
        *chat.spelled.notes(conversation),
        *left_out.conversation_notes(chat.template, conversation, text),
        *left_out.context_notes(chat.template, text, chat.spelled.with_results_as_text(conversation).messages),
    }


def _identical(replies: list[list[Message]]) -> Dropped:
    if replies[0] == replies[1]:
        return Dropped(_IDENTICAL)
    return Dropped(f"{_IDENTICAL} as the template prints them. Set model.chat_template to one that prints it all")


def _within(limit: int) -> str:
    return f"within {limit} tokens (data.max_length)"


def _too_long(limit: int) -> Dropped:
    return Dropped(f"over {limit} tokens (data.max_length)", is_overlong=True)
