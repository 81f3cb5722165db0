"""A tokenizer with its chat template: conversations to ids and back, stop tokens, and text that spells a token."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from dsrlhf.config.syntax import texts_in
from dsrlhf.data import images, thinking
from dsrlhf.data.conversations import TOOL_ROLES, Conversation, Message
from dsrlhf.data.image_tokens import ImageFormat, has_images, spans_of
from dsrlhf.data.replies import ReplyWriter
from dsrlhf.data.template import (
    BREAK,
    MARKER,
    QUESTION,
    SECOND_MARKER,
    Template,
    broken_up,
    calling_chat,
    plain_template,
)
from dsrlhf.errors import InputError

_BREAKS = re.compile(rf"{BREAK}|\\ufdd0")  # a template's `tojson` may escape it
_ANCHOR = "\ufdd1"  # another noncharacter, which merges with no neighbour into one token
_MARGIN = 64  # tokens to discard next to a cut in the text, as the uncut text might tokenise differently there
_CHARS_PER_TOKEN = 6  # a first guess

_REPLY = {"role": "assistant", "content": MARKER}

T = TypeVar("T")
# How templates spell the tokens between turns, for a model whose own tokens are not known.
_USUAL_TOKENS = re.compile(r"<[|\uff5c][^<>]{1,40}>|<[^<>\s]{1,40}\|>|<\w+_of_\w+>|</s>|\[/?(INST|SYSTEM_PROMPT)\]")
_ZERO_WIDTH_SPACE = "\u200b"


class PromptText(NamedTuple):
    text: str
    reply_start: str  # the prefill that `text` ends with: a tag such as <think>, or the data's first words of the reply


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        eos_ids: Sequence[int] = (),
        embedding_rows: int | None = None,
        variables: Mapping[str, Any] | None = None,
        image_format: ImageFormat | str = "the model reads only text",
    ) -> None:
        """In place of an `image_format`, a clause says why there is none."""
        self.tokenizer = tokenizer
        self.images = None if isinstance(image_format, str) else image_format
        self.why_blind = image_format if isinstance(image_format, str) else None
        self._embedding_rows = embedding_rows
        self.has_own_template = bool(tokenizer.chat_template)
        if not self.has_own_template:
            tokenizer.chat_template = plain_template(tokenizer)
        self.template = Template(tokenizer, variables or {}, partial(_required, image_format))
        self.encoder = Encoder(tokenizer, embedding_rows, image_format)
        self.stops = StopTokens(self.template, tokenizer, eos_ids)
        self.stop_ids = self.stops.ids
        self.spelled = SpelledTokens(self.template, tokenizer, self.stops)

    @cached_property
    def identity(self) -> str:
        """A digest of everything here that could change a row's tokens."""
        tokenizer = self.tokenizer
        vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        template = [self.template.source, self.template.variables, tokenizer.special_tokens_map]
        parts = [vocabulary, template, self.stop_ids, self._embedding_rows]
        parts += [self.images.identity] if self.images else []
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    def require_sight(self, observation: Iterable[Message]) -> None:
        if self.why_blind and Conversation(list(observation)).images:
            raise InputError(f"A tool or the environment returned an image, and {self.why_blind}. Return text.")

    def require_images(self) -> ImageFormat:
        return _required(self.images or str(self.why_blind))

    @property
    def closing_ids(self) -> list[int]:
        """The tokens that follow the last reply of a conversation."""
        return self.encoder.encode(self.stops.after_last_reply)

    def render(self, conversation: Conversation) -> str:
        """A finished conversation, as a reward model reads it. No text in it can start or end a turn."""
        return self.template.render(self.template.with_calls_printed(self.spelled.with_turns_as_text(conversation)))

    def prompt(self, conversation: Conversation) -> PromptText:
        """If the conversation ends with an assistant's turn, the model continues that turn."""
        conversation = self.spelled.with_results_as_text(conversation)
        *history, last = conversation.messages
        if last["role"] != "assistant":
            writer = ReplyWriter(self.template, conversation)
            return PromptText(writer.prompt, writer.opens_thinking)
        if "tool_calls" in last:
            raise InputError("`prompt` ends with a tool call. Add its result, or remove it.")
        writer = ReplyWriter(self.template, replace(conversation, messages=history))
        start = writer.start(last["content"]) if last["content"] else ""
        return PromptText(writer.prompt + start, writer.opens_thinking + start)

    def decode_reply(self, ids: Sequence[int]) -> str:
        """A sampled reply as text. Only its stop token is removed: a reward may look for other special tokens."""
        if len(ids) and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return images.without_keys(self.encoder.decode(list(ids)))  # it cannot call up an image


def _required(image_format: ImageFormat | str) -> ImageFormat:
    if isinstance(image_format, str):
        raise InputError(f"it is given an image, and {image_format}. Use a model that reads images.")
    return image_format


class Encoder:
    def __init__(self, tokenizer: Any, embedding_rows: int | None, image_format: ImageFormat | str) -> None:
        self._image_format = image_format
        self._tokenizer = tokenizer
        self._embedding_rows = embedding_rows

    def encode(self, text: str, most: int | None = None, continues: bool = False, from_end: bool = False) -> list[int]:
        """Its first `most` tokens, or its last. Time and memory follow those, however long the text is.

        Text that `continues` other text does not get the space that some tokenizers put before a first word.
        """
        if most is None:
            return self.embeddable(self._whole(text, continues))
        length = _CHARS_PER_TOKEN * (most + _MARGIN)
        while True:
            ids = self._whole(text[-length:] if from_end else text[:length], continues)
            if length >= len(text) or len(ids) >= most + _MARGIN:
                return self.embeddable(ids[max(len(ids) - most, 0) :] if from_end else ids[:most])
            length *= 2

    def _whole(self, text: str, continues: bool) -> list[int]:
        """Text that spells an image's placeholder stays text."""
        keys = images.keys_in(text)
        if isinstance(self._image_format, str) and not keys:
            return self._pieces(text, continues)
        form = _required(self._image_format)
        ids = self._pieces(form.with_placeholders(broken_up(text, form.spelled)), continues)
        return form.expanded(ids, keys) if keys else ids

    def _pieces(self, text: str, continues: bool) -> list[int]:
        first, *later = _BREAKS.split(text)
        ids = self._continuation(first) if continues else self._plain(first)
        for piece in later:
            ids += self._continuation(piece)
        return ids

    def _plain(self, text: str) -> list[int]:
        # The template has placed BOS already, if the model wants one.
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _continuation(self, text: str) -> list[int]:
        """Ids that decode to exactly `text` when they follow other tokens."""
        anchor = self._plain(_ANCHOR)
        for ids in (self._plain(text), self._plain(_ANCHOR + text)[len(anchor) :]):
            if self.decode(anchor + ids) == self.decode(anchor) + text:
                return ids
        return self._plain(text)  # this tokenizer does not round-trip text

    def decode(self, ids: list[int]) -> str:
        """An image comes as its marker, and part of one not at all."""
        if has_images(ids):
            keys = {span.start: span.key for span in spans_of(ids)}
            runs = (list(run) for _, run in groupby(range(len(ids)), lambda at: keys.get(at) or ids[at] < 0))
            return "".join(
                images.marker(keys[run[0]]) if run[0] in keys else self.decode([ids[at] for at in run if ids[at] >= 0])
                for run in runs
            )
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def embeddable(self, ids: list[int]) -> list[int]:
        if self._embedding_rows and max(ids, default=0) >= self._embedding_rows:
            token = self._tokenizer.convert_ids_to_tokens(max(ids))
            raise InputError(f"the model has no embedding for the token {token!r}. Resize its embeddings first.")
        return ids


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that prefers the longest text, as a tokenizer does. With no texts it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class StopTokens:
    def __init__(self, template: Template, tokenizer: Any, eos_ids: Sequence[int]) -> None:
        self._template = template
        one_turn = template.render(Conversation([QUESTION, _REPLY]))
        if MARKER not in one_turn:
            raise InputError("the chat template leaves out the assistant's replies. Set model.chat_template.")
        self.after_last_reply = one_turn.rpartition(MARKER)[2]
        two_turns = Conversation([QUESTION, _REPLY, {"role": "user", "content": SECOND_MARKER}])
        self.two_turns = template.try_render(two_turns, add_generation_prompt=True)
        between_turns = _between(self.two_turns, MARKER, SECOND_MARKER)

        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
        declared = [index for index in (tokenizer.eos_token_id, *eos_ids) if index is not None]
        self._controls = _control_tokens(tokenizer, self.after_last_reply)
        self.texts = {added[index] for index in declared if index in added}
        end_of_turn = self._end_of_turn(between_turns)
        if end_of_turn:
            self.texts.add(end_of_turn)

        # Some templates end no turn. Sampling then stops at the marker of the role that speaks next.
        self._after_reply = self._stop_that_follows(self.after_last_reply, between_turns)
        after_last_call = template.try_render(calling_chat()).partition(MARKER)[2]
        with_result = template.try_render(calling_chat(with_result=True), add_generation_prompt=True)
        self._after_call = self._stop_that_follows(after_last_call, _between(with_result, MARKER, SECOND_MARKER))
        end_of_call = "" if self._after_call else self._end_of_call(after_last_call)
        if end_of_call:
            self.texts.add(end_of_call)

        ids = list(declared)
        if end_of_turn:
            ids.insert(0, self._controls[end_of_turn])
        if end_of_call:
            ids.append(self._controls[end_of_call])
        self.ids: list[int] = list(dict.fromkeys(ids))
        self.template_ends_turns = bool(end_of_turn or self._after_reply)
        self._eos = tokenizer.eos_token or ""
        self._pattern = _any_of(self.texts)

    def cut(self, text: str, has_calls: bool) -> tuple[str, str]:
        """A rendered turn as far as sampling would go, and the token that stops it there, which is part of it."""
        if not self._pattern.search(text):
            text += (self._after_call if has_calls else self._after_reply) or self._eos
        stop = self._pattern.search(text)
        return (text[: stop.end()], stop[0]) if stop else (text, "")

    def _controls_in(self, text: str) -> list[str]:
        return _any_of(token for token in self._controls if token in text).findall(text)

    def _end_of_turn(self, between_turns: str) -> str:
        closing = self._controls_in(self.after_last_reply)
        after_every_reply = os.path.commonprefix([self.after_last_reply, between_turns])  # noqa: RUF071 (text)
        for token in closing:
            if token in self.texts and token in after_every_reply:
                return token
        # A token that also ends the thinking would stop a reply halfway.
        reasoned = _REPLY | dict.fromkeys(thinking.REASONING_KEYS, SECOND_MARKER)
        within_reply = _between(self._template.try_render(Conversation([QUESTION, reasoned])), SECOND_MARKER, MARKER)
        return next((token for token in closing if token not in within_reply), "")

    def _stop_that_follows(self, as_last_turn: str, as_earlier_turn: str) -> str:
        """The next turn's start, if it is a stop token. Both arguments are what the template prints after a turn."""
        following = as_earlier_turn.removeprefix(as_last_turn)
        stop = _any_of(self.texts).search(following)
        return following[: stop.end()] if stop and not following[: stop.start()].strip() else ""

    def _end_of_call(self, after_last_call: str) -> str:
        """A token of its own that closes a turn of tool calls, and not each call."""
        closing = self._controls_in(after_last_call)
        if not closing or self.texts.intersection(closing) or not after_last_call.rstrip().endswith(closing[-1]):
            return ""
        two_calls = self._template.try_render(calling_chat(calls=2)).partition(MARKER)[2]
        return closing[-1] if two_calls.count(closing[-1]) <= 1 else ""


def _control_tokens(tokenizer: Any, after_last_reply: str) -> dict[str, int]:
    added = tokenizer.added_tokens_decoder.items()
    special = {token.content: index for index, token in added if token.special}
    if any(token in after_last_reply for token in special):
        return special
    # Some tokenizers add their end-of-turn token without flagging it as special.
    return {token.content: index for index, token in added if token.content.strip()}


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def as_text_for_a_server(messages: T) -> T:
    """A server tokenises for itself, so an invisible character goes into whatever looks like a special token."""
    escaped: T = broken_up(messages, _USUAL_TOKENS, _ZERO_WIDTH_SPACE)
    return escaped


class SpelledTokens:
    def __init__(self, template: Template, tokenizer: Any, stops: StopTokens) -> None:
        added = [token for token in tokenizer.added_tokens_decoder.values() if re.search(r"[^\w\s]", token.content)]
        tags = " ".join([*thinking.TAGS, *thinking.TAGS.values()])
        turns = stops.two_turns + template.try_render(Conversation([QUESTION | {"role": "system"}, QUESTION]))
        between_turns = {token.content for token in added if token.content in turns and token.content not in tags}
        structural = {token.content for token in added if token.special or token.content in template.source}
        self._stops = tuple(stops.texts)
        self._turn_tokens = _any_of(between_turns | stops.texts)
        self._all_tokens = _any_of(structural | between_turns | stops.texts)

    def notes(self, conversation: Conversation) -> Iterator[str]:
        for message in conversation.messages:
            for text in texts_in(message):
                if spelled := self._turn_tokens.search(text):
                    yield f"a turn of role {message['role']} spells the token {spelled[0]}"

    def with_turns_as_text(self, conversation: Conversation) -> Conversation:
        """Escapes turn tokens in every turn, and all special tokens in tool results."""
        escaped = self.with_replies_as_text(self.with_results_as_text(conversation))
        return replace(escaped, messages=broken_up(escaped.messages, self._turn_tokens))

    def with_results_as_text(self, conversation: Conversation) -> Conversation:
        """Escapes special tokens in tool results, which can then neither end its turn nor pose as another role."""
        messages = [broken_up(m, self._all_tokens) if m["role"] in TOOL_ROLES else m for m in conversation.messages]
        return replace(conversation, messages=messages)

    def as_text(self, value: T) -> T:
        """Escapes every special token in a text, or in messages."""
        escaped: T = broken_up(value, self._all_tokens)
        return escaped

    def with_replies_as_text(self, conversation: Conversation) -> Conversation:
        """Escapes turn tokens in replies, as sampling would never get past a real stop token."""
        messages = [self._reply(m) if m["role"] == "assistant" else m for m in conversation.messages]
        return replace(conversation, messages=messages)

    def _reply(self, message: Message) -> Message:
        content = message["content"]
        for stop in self._stops:
            if content.rstrip().endswith(stop):  # the template adds its own
                content = content.rstrip().removesuffix(stop)
        reply: Message = broken_up(message | {"content": content}, self._turn_tokens)
        return reply
