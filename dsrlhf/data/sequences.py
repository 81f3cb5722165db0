"""A conversation as the sequences that train on its replies.

Each reply follows exactly the tokens of its own generation prompt, and ends with the token that would stop sampling.
Replies share a sequence for as long as each prompt extends the one before and its reply.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dsrlhf.data import left_out, thinking
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, is_trained
from dsrlhf.data.replies import ReplyWriter
from dsrlhf.data.template import THINKING_SWITCH
from dsrlhf.data.tokens import Tokens
from dsrlhf.errors import InputError

_WINDOW = 32  # messages rendered for a prompt before the middle of the history is skipped


class Trained(NamedTuple):
    sequences: list[Tokens]
    is_truncated: bool  # whether the length limit removed any trained token
    notes: set[str]


class _Turn(NamedTuple):
    message_index: int
    context: str  # its prompt, or with `extends` what that adds to the turn before
    extends: bool
    reply: str
    stop: str  # the token that `reply` ends with
    notes: list[str]


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # each turn's context and reply
    last_turn: int = 0
    stop: str = ""  # its last token, if a later prompt would be tokenised to these very ids


def training_sequences(chat: ChatFormat, conversation: Conversation, limit: int) -> Trained:
    """No sequence is longer than `limit` tokens. Replies from the first prompt that is too long on are dropped."""
    notes = set(chat.spelled.notes(conversation))
    conversation = chat.spelled.with_replies_as_text(chat.spelled.with_results_as_text(conversation))
    sequences, is_truncated = _build(chat, conversation, limit, notes, shorten=True)
    if not all(_has_true_prompt(chat, conversation, one) for one in sequences if one.last_turn > _WINDOW):
        # The template depends on the skipped messages, as one that numbers its turns does.
        sequences, is_truncated = _build(chat, conversation, limit, notes, shorten=False)
    return Trained([Tokens.of(one.ids, one.loss_mask) for one in sequences], is_truncated, notes)


def _has_true_prompt(chat: ChatFormat, conversation: Conversation, sequence: _Sequence) -> bool:
    history = replace(conversation, messages=conversation.messages[: sequence.last_turn])
    return "".join(sequence.texts[:-1]) == chat.template.render(history, add_generation_prompt=True)


def _build(
    chat: ChatFormat, conversation: Conversation, limit: int, notes: set[str], shorten: bool
) -> tuple[list[_Sequence], bool]:
    sequences: list[_Sequence] = []
    is_truncated = False
    for turn in _turns(chat, conversation, shorten):
        if turn.extends and sequences[-1].stop:
            sequence = sequences[-1]
            context = turn.context
        else:
            earlier = sequences[-1].texts if turn.extends else []
            sequence = _Sequence()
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
        notes.add(left_out.AFTER_LAST_REPLY)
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


def _turns(chat: ChatFormat, conversation: Conversation, shorten: bool) -> Iterator[_Turn]:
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
        if (
            closing
            and closing in chat.template.source
            and not thinking.ANY_TAG.search(messages[index]["content"] + text)
        ):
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
        notes = list(_notes(chat, conversation, previous, index, writer, context, reply))
        yield _Turn(index, context, extends, reply, stop, notes)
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


def _notes(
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
    left_out.require_reply(template, reply, message, bool(writer.closes_thinking), by_choice)
    if previous < 0:
        yield from left_out.conversation_notes(template, conversation, context)
    yield from left_out.context_notes(template, context, conversation.messages[:index], previous + 1, is_prompt=True)
    if writer.opens_thinking and not thinking.split_thinking(reply)[0]:
        yield left_out.THINKING_STAYS_OPEN
