"""Rows as the ids and loss masks that TRL's trainers make of them, and in their order: data.convention=trl.

Unlike in `examples.py`, plain text gets no chat template, and a chat is one sequence, rendered as a finished chat.
"""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dsrlhf.config.sections import DataSettings, SFTDataSettings
from dsrlhf.data import examples, thinking
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import VARIABLES, Conversation, Message, is_desirable, parse_conversation
from dsrlhf.data.examples import Dropped, Kept, cuts_an_image, kept_from_start, too_long, too_long_a_prompt, within
from dsrlhf.data.image_tokens import is_within_an_image
from dsrlhf.data.images import keys_in
from dsrlhf.data.importing.verbatim import SIDES, has_own_prompt, with_prompt
from dsrlhf.data.replies import PIECES
from dsrlhf.data.rows import NO_SUCH_MEDIA, Values, medium_in, parse_json
from dsrlhf.data.sequence import Sequence
from dsrlhf.data.template import MARKER
from dsrlhf.errors import InputError, first_line

Make = Callable[..., Kept | Dropped]
Mask = NDArray[np.bool_]
Content = str | list[Message]  # plain text, or turns

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # the last is verl's
_COLUMNS = {"prompt", "completion", "conversations", "input_ids", "labels", "seq_lengths", "attention_mask"}
_IGNORED = -100  # in `labels`
_MARKS_REPLIES = re.compile(r"\{%-?\s*generation\s*-?%\}")
_SHAREGPT = {"from": "role", "value": "content"}
_MERGES = "the prompt's last tokens are others once the reply follows, so the loss starts before the reply does"
_NO_EOS = "the completion gets no EOS, as TRL adds that to the column of plain text. Remove that column"


def in_place_of(make: Make, data: DataSettings) -> tuple[Make, dict[str, int | bool | str]]:
    """TRL's counterpart of a function of `examples.py`, and its further options.

    A prompt with an environment's tools has none: it must be rendered as the episode's later turns will be.
    """
    if isinstance(data, SFTDataSettings) and make is examples.sft_example:
        return sft_row, {"loss_on": data.loss_on, "text_key": data.text_key, "packing": data.packing}
    counterparts: dict[Make, Make] = {
        examples.preference_example: reward_row,
        examples.dpo_example: dpo_row,
        examples.kto_example: kto_row,
        examples.prompt_example: prompt_row,
    }
    return counterparts.get(make, make), {}


def columns_read(data: DataSettings) -> set[str]:
    """Besides those of the stage's schema."""
    return {*_COLUMNS, *_LOSS_MASKS, data.text_key} if isinstance(data, SFTDataSettings) else set()


@lru_cache(maxsize=1)
def trainers_order(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """That of transformers' Trainer, whose sampler is seeded anew in each epoch."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed + epoch)).numpy()


@lru_cache(maxsize=1)
def shuffled_once(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """KTO's: `Dataset.shuffle`, and the same order in every epoch."""
    return np.random.default_rng(seed).permutation(rows)


class _Row:
    def __init__(self, values: Values, chat: ChatFormat) -> None:
        self.values = values
        self.chat = chat
        self.notes: set[str] = set()

    def has(self, *columns: str) -> bool:
        return all(self.values.get(column) is not None for column in columns)

    def content(self, column: str, like: Content | None = None) -> Content:
        """`like` is what it will be joined to."""
        cell: Any = self.values.get(column)
        is_chat = isinstance(cell, list) and all(isinstance(turn, dict) and "role" in turn for turn in cell)
        if not (is_chat or isinstance(cell, str)):
            raise InputError(f"`{column}` must be text or a list of {{role, content}}, but is {cell!r:.60}.")
        if like is not None and type(like) is not type(cell):
            raise InputError(f"of `prompt` and `{column}`, one is text and one a list of turns. Make them alike.")
        if isinstance(cell, list) and (medium := next(filter(None, map(medium_in, cell)), None)):
            raise InputError(f"a turn in `{column}` has {medium}. {NO_SUCH_MEDIA}")
        content: Content = cell
        return content

    def joined(self, prompt: Content | None, column: str, adds_eos: bool = True) -> Content:
        """The prompt and then that column. Plain text ends with EOS."""
        reply = self.content(column, like=prompt)
        if isinstance(reply, list):
            return [*prompt, *reply] if isinstance(prompt, list) else reply
        if adds_eos and not reply.endswith(self.eos):
            reply += self.eos
        return f"{prompt or ''}{reply}"

    @property
    def eos(self) -> str:
        if not (token := self.chat.tokenizer.eos_token):
            raise InputError("plain text ends with EOS, and the tokenizer has none. Give it one.")
        return str(token)

    def conversation(self, turns: list[Message]) -> Conversation:
        tools, variables = self._structured("tools", list), self._structured(VARIABLES, dict)
        return Conversation(turns, tools or None, variables or {})

    def _structured(self, column: str, kind: type) -> Any:
        cell = self.values.get(column)
        try:
            cell = parse_json(cell) if cell and isinstance(cell, str) else cell
        except ValueError as error:
            raise InputError(f"`{column}` is text but not valid JSON: {error}.") from None
        if cell and not isinstance(cell, kind):
            raise InputError(f"`{column}` must be a {kind.__name__}, but is {cell!r:.60}.")
        return cell

    def text(self, content: Content, is_prompt: bool = False) -> str:
        if isinstance(content, str):
            return content
        if not content:
            raise InputError("it has no turn before the reply. Give it a `prompt`, or both sides the same first turn.")
        return self.chat.template.render_as_given(self.conversation(content), is_prompt)

    def ids(self, content: Content, is_prompt: bool = False) -> list[int]:
        """The tokenizer adds BOS and the like to plain text. A template has placed them itself."""
        text = self.text(content, is_prompt)
        if keys_in(text) and isinstance(content, list):
            return self.chat.encoder.encode(text)
        return list(self.encoded(text, add_special_tokens=isinstance(content, str))["input_ids"])

    def encoded(self, text: str, **options: bool) -> Any:
        if keys_in(text):
            raise InputError(
                "it has an image in plain text. Give `prompt` and `completion` as lists of turns, without the template."
            )
        try:
            text.encode()
        except UnicodeError:
            raise InputError("its text has half of a surrogate pair. Remove that character.") from None
        return self.chat.tokenizer(text, verbose=False, **options)

    def prompt_length(self, prompt: Content, *wholes: list[int]) -> int:
        """A reply starts at the first token in which any of the whole sequences differs from the prompt alone."""
        alone = self.ids(prompt, is_prompt=True)
        length = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(alone, *wholes, strict=False)))
        if length < len(alone):
            self.notes.add(_MERGES)
        return length

    def sequence(self, ids: list[int], mask: Mask | None, limit: int) -> Sequence:
        return Sequence.of(self.chat.encoder.embeddable(ids[:limit]), None if mask is None else mask[:limit])


def _from(start: int, ids: list[int]) -> Mask:
    return np.arange(len(ids)) >= start


def sft_row(
    values: Values, chat: ChatFormat, limit: int, truncate: bool, loss_on: str, text_key: str, packing: bool
) -> Kept | Dropped:
    row = _Row(values, chat)
    ids, mask = _as_tokenised(row, loss_on) if row.has("input_ids") else _sft_tokens(row, loss_on, text_key)
    is_truncated = len(ids) > limit
    if not mask[:limit].any() and not (packing and ids):  # in a pack, TRL lets such a row take up room
        return Dropped(f"no trained token {within(limit)}", is_overlong=is_truncated)
    if is_truncated and (not truncate or cuts_an_image(limit, ids)):
        return too_long(limit)
    return Kept([row.sequence(ids, mask, limit)], is_truncated, row.notes)


def _sft_tokens(row: _Row, loss_on: str, text_key: str) -> tuple[list[int], Mask]:
    _refuse_masks_of_text(row)
    prompt = row.content("prompt") if row.has("prompt", "completion") else None
    if prompt is not None:
        text = row.values.get(text_key)
        eos_goes_astray = isinstance(prompt, str) and isinstance(text, str) and not text.endswith(row.eos)
        whole = row.joined(prompt, "completion", adds_eos=not eos_goes_astray)
        if eos_goes_astray:
            row.notes.add(_NO_EOS)
    elif loss_on == "completion":
        raise InputError("data.loss_on=completion (completion_only_loss) needs the columns `prompt` and `completion`.")
    else:
        whole = _whole_row(row, text_key)

    if loss_on != "assistant":
        ids = row.ids(whole)
        mask = _from(0, ids)
    elif isinstance(whole, str):
        raise InputError("data.loss_on=assistant (assistant_only_loss) needs chats, and this row is plain text.")
    else:
        ids, mask = _with_assistant_mask(row, whole)
    if prompt is not None and loss_on != "all":
        mask &= _from(row.prompt_length(prompt, ids), ids)
    return ids, mask


def _whole_row(row: _Row, text_key: str) -> Content:
    """A chat, also in ShareGPT's keys, or else the plain text."""
    turns = row.values.get("conversations")
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        renamed = [{_SHAREGPT.get(key, key): value for key, value in turn.items()} for turn in turns]
        row.values = row.values | {"messages": renamed}
    if isinstance(row.values.get("messages"), list):
        return row.content("messages")
    if not row.has(text_key):
        raise InputError(f"it has no list of `messages`, no `prompt` with `completion`, and no `{text_key}`.")
    return row.joined(None, text_key)


def _as_tokenised(row: _Row, loss_on: str) -> tuple[list[int], Mask]:
    if row.has("seq_lengths"):
        raise InputError("`seq_lengths` marks it as packed. Give the rows unpacked, and set data.packing=true.")
    ids = _integers(row, "input_ids")
    if min(ids, default=0) < 0 or max(ids, default=0) >= len(row.chat.tokenizer):
        raise InputError("`input_ids` has an id that the tokenizer lacks. Tokenise the data with this model's.")
    only_completion = loss_on == "completion" or (loss_on != "all" and row.has("prompt", "completion"))
    if row.has("labels"):
        labels = np.array(_integers(row, "labels", len(ids)))
        if not ((labels == ids) | (labels == _IGNORED)).all():
            raise InputError(f"each of `labels` must be its token's id, unshifted, or {_IGNORED}.")
        mask = labels != _IGNORED
    else:
        wanted = {"completion": "completion_mask", "assistant": "assistant_masks"}.get(loss_on)
        if wanted and not row.has(wanted):
            raise InputError(f"data.loss_on={loss_on} needs `{wanted}` beside `input_ids`.")
        mask = _from(0, ids)
        for column in filter(row.has, ["assistant_masks", *(["completion_mask"] if only_completion else [])]):
            mask &= _bits(row, column, len(ids))
    _refuse_ignored_masks(row, mask, loss_on)
    return ids, mask


def _refuse_ignored_masks(row: _Row, trained: Mask, loss_on: str) -> None:
    """TRL passes over these in silence, and trains on what they leave out."""
    for column in filter(row.has, _LOSS_MASKS):
        is_declined = column == "completion_mask" and loss_on == "all"
        if is_declined or not (trained & ~_bits(row, column, len(trained)))[1:].any():
            continue
        if row.has("labels"):
            fix = f"It reads `labels` alone: put {_IGNORED} there, or remove one of the two columns."
        elif column == "completion_mask":
            fix = (
                "To use the mask, set data.loss_on=completion (completion_only_loss=True alone); to ignore it, "
                "data.loss_on=all (False). Any `assistant_masks` applies in both cases."
            )
        else:
            fix = "Rename it to `completion_mask` and set data.loss_on=completion, or remove it."
        raise InputError(f"TRL would ignore its `{column}`, and train on tokens that it masks. {fix}")
    if row.has("attention_mask"):
        from_padding_on = np.logical_or.accumulate(~_bits(row, "attention_mask", len(trained)))
        if (trained & from_padding_on).any():
            raise InputError(
                "TRL would ignore its `attention_mask`, and take the padding for text. Tokenise without padding."
            )


def _refuse_masks_of_text(row: _Row) -> None:
    for column, masked in (dict.fromkeys(_LOSS_MASKS, 0) | {"labels": _IGNORED}).items():
        if isinstance(cell := row.values.get(column), list) and masked in cell:
            raise InputError(f"`{column}` masks tokens, and the row has no `input_ids`. Add those, or remove it.")


def _bits(row: _Row, column: str, length: int) -> Mask:
    cell = _integers(row, column, length)
    if others := set(cell) - {0, 1}:
        raise InputError(f"`{column}` must be 0 or 1 for each token, but has {min(others)}.")
    return np.array(cell, bool)


def _integers(row: _Row, column: str, length: int | None = None) -> list[int]:
    cell = row.values[column]
    if not isinstance(cell, list) or not all(isinstance(item, int) for item in cell) or length not in (None, len(cell)):
        raise InputError(f"`{column}` must be a list with a whole number for each token, but is {cell!r:.60}.")
    return cell


def _with_assistant_mask(row: _Row, turns: list[Message]) -> tuple[list[int], Mask]:
    chat = row.chat
    if not _MARKS_REPLIES.search(chat.template.source) or row.conversation(turns).images:
        ids, mask = _turn_by_turn(row, turns)
    else:
        conversation = row.conversation(turns)
        try:
            encoded = chat.tokenizer.apply_chat_template(
                turns,
                tools=conversation.tools,
                return_dict=True,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"verbose": False},
                **chat.template.variables | conversation.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template fails: {first_line(error)}") from None
        ids, mask = encoded["input_ids"], np.array(encoded["assistant_masks"], bool)
    if not mask.any():
        raise InputError(
            "data.loss_on=assistant (assistant_only_loss) finds no assistant's turn in it. Remove the row."
        )
    return ids, mask


def _turn_by_turn(row: _Row, turns: list[Message]) -> tuple[list[int], Mask]:
    """For a template that marks no replies. TRL swaps in one of its own that does, and that rewrites no earlier turn.

    So each reply is printed as the chat's last turn would be, and is trained from the end of its generation prompt.
    """
    if not row.chat.tokenizer.is_fast:
        raise InputError("data.loss_on=assistant needs a tokenizer with a tokenizer.json.")
    replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index]
    text = ""
    spans: list[tuple[int, int]] = []  # in characters
    done = 0  # turns
    for end in dict.fromkeys([*(index + 1 for index in replies), len(turns)]):
        taken_back, added = _added_text(row, turns[:end], done)
        text = text[: len(text) - taken_back]
        if spans:
            start = spans[-1][0]
            # Some templates end a reply with the next turn's first token, which the model must learn to write.
            closing = "" if _has_stop(row, text[start:]) else next(iter(PIECES.findall(added[:64])), "")
            spans[-1] = (start, len(text) + len(closing))
        if end - 1 in replies:
            _, prompt = _added_text(row, turns[: end - 1], done, is_prompt=True)
            reply = added[_shared_length(prompt, added) :]
            reply = reply.lstrip() if thinking.opening_tag_at_end(prompt) else reply
            spans.append((len(text + added) - len(reply), len(text + added)))
            if end == len(turns) and not _has_stop(row, reply):
                added += row.chat.stops.cut(reply, bool(turns[-1].get("tool_calls")))[0].removeprefix(reply)
                spans[-1] = (spans[-1][0], len(text + added))
        text += added
        done = end
    if keys := keys_in(text):
        form = row.chat.require_images()
        spans = [(len(form.with_placeholders(text[:a])), len(form.with_placeholders(text[:b]))) for a, b in spans]
        text = form.with_placeholders(text)
    encoded = row.encoded(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for start, end in spans:
        mask |= (ends > start) & (starts < end)
    if not keys:
        return encoded["input_ids"], mask
    ids = form.expanded(encoded["input_ids"], keys)
    # An image's first token stands where its placeholder did, and its others go with that.
    return ids, mask[np.cumsum([not is_within_an_image(ids, place) for place in range(len(ids))]) - 1]


def _has_stop(row: _Row, reply: str) -> bool:
    return any(stop in reply for stop in row.chat.stops.texts)


def _added_text(row: _Row, turns: list[Message], done: int, is_prompt: bool = False) -> tuple[int, str]:
    """What the template prints after the first `done` turns, the last of which is a reply.

    Before that comes the number of characters that close the reply only if it is the last, such as an EOS.
    """
    text = row.text(turns, is_prompt)
    earlier = row.text(turns[:done]) if done else ""
    if text.startswith(earlier):
        return 0, text[len(earlier) :]
    marked = [*turns[: done - 1], {"role": "assistant", "content": MARKER}]
    if calls := turns[done - 1].get("tool_calls"):
        marked[-1]["tool_calls"] = calls
    _, found, closing = row.text(marked).partition(MARKER)
    _, found_again, following = row.text(marked + turns[done:], is_prompt).partition(MARKER)
    shared = len(closing) if following.startswith(closing) else _shared_length(closing, following)
    if not (found and found_again and earlier.endswith(closing[shared:])):
        raise InputError(
            "data.loss_on=assistant cannot tell where its replies end under this chat template. Set "
            "model.chat_template to one with {% generation %}, or use data.convention=native."
        )
    return len(closing) - shared, following[shared:]


def _shared_length(one: str, other: str) -> int:
    """In characters, of the whole tags and words that both start with."""
    pieces = [PIECES.findall(one), PIECES.findall(other[: len(one) + 64])]
    return sum(map(len, os.path.commonprefix(pieces)))  # noqa: RUF071 (text)


def reward_row(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    row = _Row(values, chat)
    prompt = row.content("prompt") if has_own_prompt(values) else None
    sides = [row.ids(row.joined(prompt, side)) for side in SIDES]
    is_truncated = max(map(len, sides)) > limit
    if is_truncated and (not truncate or cuts_an_image(limit, *sides)):
        return too_long(limit)
    for ids in sides:
        del ids[limit:]
        while len(ids) > 1 and ids[-1] == chat.tokenizer.pad_token_id:  # transformers reads the score before those
            ids.pop()
    return Kept([row.sequence(ids, None, limit) for ids in sides], is_truncated)


def dpo_row(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    return _replies(_Row(with_prompt(values), chat), SIDES, limit, truncate)[0]


def kto_row(values: Values, chat: ChatFormat, limit: int, truncate: bool) -> Kept | Dropped:
    label = is_desirable(values.get("label"))
    made, ids = _replies(_Row(values, chat), ("completion",), limit, truncate)
    if isinstance(made, Dropped):
        return made
    # TRL also puts a completion after another row's prompt, which may leave it more room.
    return replace(made, label=label, overflow=chat.encoder.embeddable(ids[limit : 2 * limit]))


def _replies(row: _Row, columns: tuple[str, ...], limit: int, truncate: bool) -> tuple[Kept | Dropped, list[int]]:
    """A sequence of the prompt with each of those columns, and the first one's uncut ids."""
    prompt = row.content("prompt")
    wholes = [row.ids(row.joined(prompt, column)) for column in columns]
    start = row.prompt_length(prompt, *wholes)
    is_truncated = max(map(len, wholes)) > limit
    if start >= limit:
        return Dropped(f"no reply {within(limit)}", is_overlong=True), []
    if is_truncated and (not truncate or cuts_an_image(limit, *wholes)):
        return too_long(limit), []
    return Kept([row.sequence(ids, _from(start, ids), limit) for ids in wholes], is_truncated, row.notes), wholes[0]


def prompt_row(values: Values, chat: ChatFormat, limit: int, overlong: str, tools: str) -> Kept | Dropped:
    """TRL shows the model neither a row's own `tools` nor its `chat_template_kwargs`."""
    row = _Row({"prompt": values.get("prompt"), "tools": tools}, chat)
    prompt = row.content("prompt")
    conversation = parse_conversation(values, "prompt", "user")  # as rewards will read it
    if isinstance(prompt, list) and conversation.messages[-1]["role"] == "assistant":
        raise InputError(
            "`prompt` ends with an assistant's turn, after which TRL would open another. Remove that turn or, for "
            "the model to continue it, use data.convention=native."
        )
    if not (ids := row.ids(prompt, is_prompt=True)):
        return Dropped("empty prompt")
    reply_start = thinking.opening_tag_at_end(row.text(prompt, is_prompt=True))
    if len(ids) <= limit:
        return Kept([row.sequence(ids, None, limit)], reply_start=reply_start)
    if overlong in ("drop", "error") or conversation.images:
        return too_long_a_prompt(limit)
    first = kept_from_start(overlong, limit)
    ids = ids[:first] + ids[len(ids) - (limit - first) :]
    return Kept([row.sequence(ids, None, limit)], True, reply_start="" if overlong == "right" else reply_start)
