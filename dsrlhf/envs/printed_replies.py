"""What a chat template prints for example replies, and so where a sampled reply has its reasoning and its text."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from dsrlhf.data import thinking
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, Message
from dsrlhf.data.replies import PIECES, ReplyWriter
from dsrlhf.data.template import QUESTION
from dsrlhf.errors import InputError

# Placeholders, which no template trims or escapes. Mistral's want ids of nine letters and digits.
NAMES = ("qzxfirst", "qzxsecond")
IDS = ("qzxidonee", "qzxidtwoo")
TEXT, REASONING = "qzxtext", "qzxreasoning"

_THINKING_ON = {"enable_thinking": True, "thinking": True}
_LONGEST_HEADER = 80  # characters between a reply's text and its first call, which a model may word in its own way
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


class Printed(NamedTuple):
    writer: ReplyWriter
    text: str  # as a model would sample it, without the stop token
    stop: str


def example(*arguments: dict[str, Any], content: str = "", **more: str) -> Message:
    """A reply with a call for each of `arguments`."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": values}}
        for call_id, name, values in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, **more} | ({"tool_calls": calls} if calls else {})


def tools_for(reply: Message) -> list[dict[str, Any]]:
    values = {
        key: value for call in reply.get("tool_calls", ()) for key, value in call["function"]["arguments"].items()
    }
    properties = {key: {"type": _TYPE_NAMES[type(value)], "description": "x"} for key, value in values.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return [{"type": "function", "function": {"name": n, "description": "f", "parameters": parameters}} for n in NAMES]


def printed(chat: ChatFormat, reply: Message, variables: Mapping[str, Any] = {}) -> Printed | None:
    """None if the template refuses that reply."""
    with suppress(InputError):
        writer = ReplyWriter(chat.template, Conversation([QUESTION], tools_for(reply), dict(variables)))
        text, stop = chat.stops.cut(writer.whole(reply), "tool_calls" in reply)
        return Printed(writer, text.removesuffix(stop), stop)
    return None


def pieces_of(text: str) -> list[str]:
    return [piece for piece in PIECES.findall(text) if not piece.isspace()]


def loosely(text: str) -> str:
    """A pattern for that text with any blanks within it, and with any call's id and number."""
    patterns = dict.fromkeys(IDS, r"[\w-]*")
    pieces = (r"\d+" if piece.isdigit() else patterns.get(piece, re.escape(piece)) for piece in pieces_of(text))
    return r"\s*".join(pieces)


class Frames:
    """What the template puts around a reply's reasoning and text, such as the headers of channels."""

    def __init__(self, chat: ChatFormat, opener: re.Pattern[str] | None) -> None:
        """`opener` finds where the calls start, if the template prints any."""
        self._chat = chat
        self._frames: dict[bool, dict[str, None]] = {False: {}, True: {}}  # patterns, by whether calls follow
        self._thoughts: dict[str, str] = {}  # opening -> the first token after the reasoning
        self.are_needed = False  # whether the template prints a reply otherwise if all of it is given as content
        reasoning = {self._reasoning_key: REASONING} if self._reasoning_key else {}
        for parts in ({"content": TEXT, **reasoning}, reasoning, {"content": TEXT}):
            for variables in ({}, _THINKING_ON) if parts else ():
                self._learn(example(**parts), variables, None)
                if opener:
                    self._learn(example({"x": 1}, **parts), variables, opener)

    def split(self, text: str, has_calls: bool) -> Message | None:
        """`text` is all of a reply but its calls, after any tag with which the prompt has opened the thinking."""
        for frame in self._frames[has_calls]:
            if found := re.fullmatch(frame, text.strip(), re.DOTALL):
                parts = {name: part.strip() for name, part in found.groupdict().items()}
                reasoning = {self._reasoning_key: parts[REASONING]} if parts.get(REASONING) else {}
                return {"role": "assistant", "content": parts.get(TEXT, ""), **reasoning}
        return None

    def end_of_thinking(self, text: str) -> int:
        """0 unless that reply starts by thinking. All that never stops thinking is thought."""
        for opening, closing in self._thoughts.items():
            if opened := re.match(rf"\s*{opening}", text):
                end = text.find(closing, opened.end())
                return len(text) if end < 0 else end + len(closing)
        return 0

    @cached_property
    def _reasoning_key(self) -> str:
        """The key of a turn whose value the template prints as reasoning, if any."""
        for key in thinking.REASONING_KEYS:
            for reply in (example(content=TEXT, **{key: REASONING}), example({"x": 1}, **{key: REASONING})):
                if REASONING in self._chat.template.try_render(Conversation([QUESTION, reply], None, _THINKING_ON)):
                    return key
        return ""

    def _learn(self, reply: Message, variables: Mapping[str, Any], opener: re.Pattern[str] | None) -> None:
        if not (whole := printed(self._chat, reply, variables)):
            return
        text = whole.text
        if opener:
            calls = [found.start() for found in opener.finditer(text) if found.start() <= text.find(NAMES[0])]
            text = text[: max(calls, default=0)]
        *before, tail = re.split(f"({REASONING}|{TEXT})", whole.writer.opens_thinking + text)
        gaps, parts = [*before[::2], tail], before[1::2]
        if sorted(parts) != sorted(value for value in reply.values() if value in (TEXT, REASONING)):
            return
        # The parts take the blanks around them. A pattern for those would take quadratic time on a long run of blanks.
        frame = "".join(f"{loosely(gap)}(?P<{part}>.*?)" for gap, part in zip(gaps, parts, strict=False))
        closing = pieces_of(tail)
        frame += f"{re.escape(closing[0])}.{{0,{_LONGEST_HEADER}}}" if closing and opener else loosely(tail)
        self._frames[bool(opener)][frame] = None
        if parts[0] == REASONING and gaps[0].strip() and gaps[1].strip():
            self._thoughts.setdefault(loosely(gaps[0]), pieces_of(gaps[1])[0])
        inline = {key: value for key, value in reply.items() if key != self._reasoning_key} | {"content": text}
        self.are_needed |= self._as_history(reply, variables) != self._as_history(inline, variables)

    def _as_history(self, reply: Message, variables: Mapping[str, Any]) -> list[str]:
        result = {"role": "tool", "name": NAMES[0], "tool_call_id": IDS[0], "content": "!"}
        turns = [QUESTION, reply, result if "tool_calls" in reply else QUESTION]
        return pieces_of(self._chat.template.try_render(Conversation(turns, tools_for(reply), dict(variables)), True))
