"""Text that spells a special token, such as a reply about `<|im_end|>` or a web page that a tool returns."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from dsrlhf.data import thinking
from dsrlhf.data.conversations import TOOL_ROLES, Conversation, Message
from dsrlhf.data.encoder import BREAK
from dsrlhf.data.stop_tokens import StopTokens, any_of
from dsrlhf.data.template import QUESTION, Template

T = TypeVar("T")
# How templates spell the tokens between turns, for a model whose own tokens are not known.
_USUAL_TOKENS = re.compile(r"<[|\uff5c][^<>]{1,40}>|<[^<>\s]{1,40}\|>|<\w+_of_\w+>|</s>|\[/?(INST|SYSTEM_PROMPT)\]")
_ZERO_WIDTH_SPACE = "\u200b"


def as_text_for_a_server(messages: T) -> T:
    """A server tokenises for itself, so an invisible character goes into whatever looks like a special token."""
    escaped: T = _as_text(messages, _USUAL_TOKENS, _ZERO_WIDTH_SPACE)
    return escaped


class SpelledTokens:
    def __init__(self, template: Template, tokenizer: Any, stops: StopTokens) -> None:
        added = [token for token in tokenizer.added_tokens_decoder.values() if re.search(r"[^\w\s]", token.content)]
        tags = " ".join([*thinking.TAGS, *thinking.TAGS.values()])
        turns = stops.two_turns + template.try_render(Conversation([QUESTION | {"role": "system"}, QUESTION]))
        between_turns = {token.content for token in added if token.content in turns and token.content not in tags}
        structural = {token.content for token in added if token.special or token.content in template.source}
        self._stops = tuple(stops.texts)
        self._turn_tokens = any_of(between_turns | stops.texts)
        self._all_tokens = any_of(structural | between_turns | stops.texts)

    def notes(self, conversation: Conversation) -> Iterator[str]:
        for message in conversation.messages:
            for text in _texts(message):
                if spelled := self._turn_tokens.search(text):
                    yield f"a turn of role {message['role']} spells the token {spelled[0]}"

    def with_turns_as_text(self, conversation: Conversation) -> Conversation:
        """Escapes turn tokens in every turn, and all special tokens in tool results."""
        escaped = self.with_replies_as_text(self.with_results_as_text(conversation))
        return replace(escaped, messages=_as_text(escaped.messages, self._turn_tokens))

    def with_results_as_text(self, conversation: Conversation) -> Conversation:
        """Escapes special tokens in tool results, which can then neither end its turn nor pose as another role."""
        messages = [_as_text(m, self._all_tokens) if m["role"] in TOOL_ROLES else m for m in conversation.messages]
        return replace(conversation, messages=messages)

    def as_text(self, value: T) -> T:
        """Escapes every special token in a text, or in messages."""
        escaped: T = _as_text(value, self._all_tokens)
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
        reply: Message = _as_text(message | {"content": content}, self._turn_tokens)
        return reply


def _as_text(value: Any, tokens: re.Pattern[str], separator: str = BREAK) -> Any:
    if isinstance(value, dict):
        return {key: _as_text(item, tokens, separator) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item, tokens, separator) for item in value]
    if isinstance(value, str):
        return tokens.sub(lambda token: token[0][0] + separator + token[0][1:], value)
    return value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
