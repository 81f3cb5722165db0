"""A row of each schema as the sequences that its stage trains on, or the reason why it has none.

Each reply follows exactly the tokens of its own generation prompt, and ends with the token that would stop sampling.
Replies share a sequence for as long as each prompt extends the one before and its reply.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dsrlhf.data import thinking
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import (
    Conversation,
    Message,
    as_context,
    is_desirable,
    is_trained,
    parse_conversation,
    parse_reply,
    refuse_unwanted_reply,
    require_offered,
    tool_names,
)
from dsrlhf.data.image_tokens import is_within_an_image
from dsrlhf.data.replies import ReplyWriter, context_notes, conversation_notes, require_reply
from dsrlhf.data.rows import Values, as_in_file, with_originals
from dsrlhf.data.sequence import Sequence
from dsrlhf.data.template import THINKING_SWITCH
from dsrlhf.errors import InputError

_WINDOW = 32  # messages rendered for a prompt before the middle of the history is skipped

_SIDES = ("chosen", "rejected")
_IDENTICAL = "chosen and rejected are identical"
_THINKING_STAYS_OPEN = "the prompt opens the thinking, and a reply never closes it. It is trained as it is"
_AFTER_LAST_REPLY = "turns after the last trained reply are not used. Remove them, or add a reply"
_CONTINUED = "the prompt ends with an assistant's turn, which the model continues. If that is a whole reply, remove it"
_MORE_TOOLS = "the environment has more tools than the row's `tools` lists, and the model is shown them all"
_NO_GENERATION_PROMPT = (
    "truncation removes the generation prompt, so the model continues the question. Truncate on the left"
)


class _TrainedChat(NamedTuple):
    sequences: list[Sequence]
    is_truncated: bool  # whether the length limit removed any trained token
    notes: set[str]


class _TrainedReply(NamedTuple):
    message_index: int
    context: str  # its prompt, or with `extends` what that adds to the turn before
    extends: bool
    reply: str
    stop: str  # the token that `reply` ends with
    notes: list[str]


@dataclass
class _Draft:
    """A sequence to which further replies may be added."""

    ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # each turn's context and reply
    last_turn: int = 0
    stop: str = ""  # its last token, if a later prompt would be tokenised to these very ids


def _training_sequences(chat: ChatFormat, conversation: Conversation, limit: int) -> _TrainedChat:
    """No sequence is longer than `limit` tokens. Replies from the first prompt that is too long on are dropped."""
    notes = set(chat.spelled.notes(conversation))
    conversation = chat.spelled.with_replies_as_text(chat.spelled.with_results_as_text(conversation))
    sequences, is_truncated = _build(chat, conversation, limit, notes, shorten=True)
    if not all(_has_true_prompt(chat, conversation, one) for one in sequences if one.last_turn > _WINDOW):
        # The template depends on the skipped messages, as one that numbers its turns does.
        sequences, is_truncated = _build(chat, conversation, limit, notes, shorten=False)
    return _TrainedChat([Sequence.of(one.ids, one.loss_mask) for one in sequences], is_truncated, notes)


def _has_true_prompt(chat: ChatFormat, conversation: Conversation, sequence: _Draft) -> bool:
    history = replace(conversation, messages=conversation.messages[: sequence.last_turn])
    return "".join(sequence.texts[:-1]) == chat.template.render(history, add_generation_prompt=True)


def _build(
    chat: ChatFormat, conversation: Conversation, limit: int, notes: set[str], shorten: bool
) -> tuple[list[_Draft], bool]:
    sequences: list[_Draft] = []
    is_truncated = False
    for turn in _trained_replies(chat, conversation, shorten):
        if turn.extends and sequences[-1].stop:
            sequence = sequences[-1]
            context = turn.context
        else:
            earlier = sequences[-1].texts if turn.extends else []
            sequence = _Draft()
            context = "".join([*earlier, turn.context])
        tokens_left = limit - len(sequence.ids)
        context_ids, reply_ids, is_stable = _encode(chat, sequence.stop, context, turn.reply, most=tokens_left + 1)
        if len(context_ids) >= tokens_left:
            return sequences, True
        fitting = reply_ids[: tokens_left - len(context_ids)]
        is_whole = len(fitting) == len(reply_ids)
        is_truncated = is_truncated or not is_whole

        if not sequence.ids:
            sequences.append(sequence)
        sequence.ids += context_ids + fitting
        sequence.loss_mask += [False] * len(context_ids) + [True] * len(fitting)
        sequence.texts += [context, turn.reply]
        sequence.last_turn = turn.message_index
        sequence.stop = turn.stop if is_stable and is_whole else ""
        notes.update(turn.notes)
    if sequences and sequences[-1].last_turn < len(conversation.messages) - 1:
        notes.add(_AFTER_LAST_REPLY)
    return sequences, is_truncated


def _encode(chat: ChatFormat, stop: str, context: str, reply: str, most: int) -> tuple[list[int], list[int], bool]:
    """The context's ids, the reply's ids, and whether tokenising the two as one text gives the same ids.

    A tokenizer splits text at special tokens first, so of all that came before, only the last one, `stop`, matters.
    """
    encode = chat.encoder.encode
    skipped = len(encode(stop)) if stop else 0
    context_ids = encode(stop + context, most + skipped)[skipped:]
    if len(context_ids) >= most:
        return context_ids, [], False
    joined = encode(stop + context + reply, most + skipped)[skipped:]
    if joined[: len(context_ids)] == context_ids:
        return context_ids, joined[len(context_ids) :], True
    # The prompt's last token would merge with the reply's first, which it cannot do once the prompt is given.
    return context_ids, encode(reply, most, continues=True), False


def _trained_replies(chat: ChatFormat, conversation: Conversation, shorten: bool) -> Iterator[_TrainedReply]:
    """Yields each trained reply with its context.

    Rendering every prompt in full takes quadratic time. With `shorten`, the middle of a long history is hidden for as
    long as each prompt extends the one before, since only the added text is needed then.
    """
    messages = conversation.messages
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    hidden = range(0)
    previous = -1
    so_far = ""  # the previous turn's prompt and reply, without the hidden messages

    def write(index: int) -> tuple[ReplyWriter, str, str]:
        history = messages[: hidden.start] + messages[hidden.stop : index]
        writer = ReplyWriter(chat.template, replace(conversation, messages=history))
        text = writer.whole(messages[index])
        closing = thinking.TAGS.get(writer.opens_thinking)
        if closing and not thinking.ANY_TAG.search(messages[index]["content"] + text):
            text = f"\n{closing}\n\n{text}"  # or the answer would be learned as thinking
        return writer, *chat.stops.cut(text, "tool_calls" in messages[index])

    for index in replies:
        if not is_trained(messages[index]) or _is_fixed_greeting(chat, conversation, index):
            continue
        if shorten and previous - hidden.stop > _WINDOW and previous > replies[1]:
            hidden = range(replies[1], previous)
            writer, reply, _ = write(previous)
            so_far = writer.prompt + reply
        writer, reply, stop = write(index)
        extends = bool(so_far) and writer.prompt.startswith(so_far)
        if hidden and not extends:
            hidden = range(0)
            writer, reply, stop = write(index)

        context = writer.prompt[len(so_far) :] if extends else writer.prompt
        notes = list(_turn_notes(chat, conversation, previous, index, writer, context, reply))
        yield _TrainedReply(index, context, extends, reply, stop, notes)
        previous = index
        so_far = writer.prompt + reply


def _is_fixed_greeting(chat: ChatFormat, conversation: Conversation, index: int) -> bool:
    """Whether it precedes the user's first turn, under a template that lets no model speak there. It is context."""
    if any(conversation.messages[earlier]["role"] == "user" for earlier in range(index)):
        return False
    try:
        ReplyWriter(chat.template, replace(conversation, messages=conversation.messages[:index]))
    except InputError:
        chat.template.render(conversation)  # raises, unless the later turns make the conversation valid
        return True
    return False


def _turn_notes(
    chat: ChatFormat,
    conversation: Conversation,
    previous: int,
    index: int,
    writer: ReplyWriter,
    context: str,
    reply: str,
) -> Iterator[str]:
    template = chat.template
    message = conversation.messages[index]
    by_choice = any(map(THINKING_SWITCH.search, template.variables | conversation.variables))
    require_reply(template, reply, message, bool(writer.closes_thinking), by_choice)
    if previous < 0:
        yield from conversation_notes(template, conversation, context)
    yield from context_notes(template, context, conversation.messages[:index], previous + 1, is_prompt=True)
    if writer.opens_thinking and not thinking.split_thinking(reply)[0]:
        yield _THINKING_STAYS_OPEN


@dataclass(frozen=True)
class Kept:
    sequences: list[Sequence]
    truncated: bool = False
    notes: Collection[str] = ()
    reply_start: str = ""  # a prompt's prefill, such as <think>
    label: bool = True  # of feedback: whether the completion is desirable
    overflow: Collection[int] = ()  # the ids of a completion that were cut off, where TRL's KTO reads them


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
    tokens: Sequence
    conversation: Conversation
    columns: dict[str, Any]  # those that the rewards and the environment read
    reply_start: str = ""  # the prefill that `tokens` end with, such as <think>
    source: str | None = None
    number: int | None = None  # among a run's training or validation prompts, from 1

    @classmethod
    def of(cls, kept: Kept, values: Values, columns: Collection[str]) -> Self:
        wanted = {name: value for name, value in as_in_file(values).items() if name in columns}
        return cls(kept.sequences[0], parse_conversation(values, "prompt", "user"), wanted, kept.reply_start)


def sft_example(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    refuse_unwanted_reply(values)
    conversation = parse_conversation(values, "messages", plain_role="assistant")
    sequences, is_truncated, notes = _training_sequences(chat, conversation, limit)
    sequences = [tokens for tokens in sequences if tokens.loss_count]
    if not sequences:
        if is_truncated:
            return Dropped(f"no answer {within(limit)}", is_overlong=True)
        return Dropped("no assistant turn")
    if is_truncated and not truncate:
        return too_long(limit)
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
        return Dropped(f"{_IDENTICAL} {within(limit)}" if overlong else _IDENTICAL, overlong)
    if overlong and (not truncate or cuts_an_image(limit, chosen, rejected)):
        return too_long(limit)
    notes = {note for text, reply in zip(texts, replies, strict=True) for note in _notes(chat, prompt, text, reply)}
    return Kept([Sequence.of(chosen[:limit]), Sequence.of(rejected[:limit])], overlong, notes)


def dpo_example(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    """As a preference example, with loss on the replies and on no assistant turn of the prompt."""
    prompt = parse_conversation(values, "prompt", plain_role="user")
    context = replace(prompt, messages=as_context(prompt.messages))
    replies = [parse_reply(prompt, values, side) for side in _SIDES]
    sides = [_training_sequences(chat, context.followed_by(reply), limit) for reply in replies]
    if not all(side.sequences for side in sides):
        return Dropped(f"no reply {within(limit)}", is_overlong=True)
    if any(len(side.sequences) > 1 for side in sides):
        return Dropped("a side has several replies, and the template rewrites the earlier ones. Make a pair for each")
    chosen, rejected = (side.sequences[0] for side in sides)
    overlong = any(side.is_truncated for side in sides)
    if np.array_equal(chosen.ids, rejected.ids):
        return Dropped(f"{_IDENTICAL} {within(limit)}", is_overlong=True) if overlong else _identical(replies)
    if overlong and not truncate:
        return too_long(limit)
    return Kept([chosen, rejected], overlong, sides[0].notes | sides[1].notes)


def kto_example(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    """One side of a DPO example, with the row's label."""
    label = is_desirable(values["label"])
    prompt = parse_conversation(values, "prompt", plain_role="user")
    context = replace(prompt, messages=as_context(prompt.messages))
    reply = parse_reply(prompt, values, "completion")
    sequences, is_truncated, notes = _training_sequences(chat, context.followed_by(reply), limit)
    if not sequences:
        return Dropped(f"no reply {within(limit)}", is_overlong=True) if is_truncated else Dropped("no trained reply")
    if len(sequences) > 1:
        return Dropped("it has several replies, and the template rewrites the earlier ones. Make a row for each")
    if is_truncated and not truncate:
        return too_long(limit)
    return Kept(sequences, is_truncated, notes, label=label)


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
    if is_truncated and (overlong in ("drop", "error") or conversation.images):  # an image is never cut
        return too_long_a_prompt(limit)
    if is_truncated:
        first = kept_from_start(overlong, limit)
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
    return Kept([Sequence.of(ids)], is_truncated, notes, reply_start)


def with_tools(values: Values, tools: str) -> Values:
    return with_originals(values | {"tools": tools}, values) if tools else values


def _notes(chat: ChatFormat, prompt: Conversation, text: str, reply: list[Message]) -> set[str]:
    conversation = prompt.followed_by(reply)
    return {
        *chat.spelled.notes(conversation),
        *conversation_notes(chat.template, conversation, text),
        *context_notes(chat.template, text, chat.spelled.with_results_as_text(conversation).messages),
    }


def _identical(replies: list[list[Message]]) -> Dropped:
    if replies[0] == replies[1]:
        return Dropped(_IDENTICAL)
    return Dropped(f"{_IDENTICAL} as the template prints them. Set model.chat_template to one that prints it all")


def cuts_an_image(limit: int, *sequences: list[int]) -> bool:
    return any(is_within_an_image(ids, limit) for ids in sequences)


def kept_from_start(overlong: str, limit: int) -> int:
    """How many of a cut prompt's tokens are its first ones."""
    return {"left": 0, "middle": limit // 2, "right": limit}[overlong]


def too_long_a_prompt(limit: int) -> Dropped:
    reason = f"prompt over {limit} tokens (data.max_prompt_length, or data.max_length less the response)"
    return Dropped(reason, is_overlong=True)


def within(limit: int) -> str:
    return f"within {limit} tokens (data.max_length)"


def too_long(limit: int) -> Dropped:
    return Dropped(f"over {limit} tokens (data.max_length)", is_overlong=True)
