"""Takes a sampled reply apart into its reasoning, its text and its tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dsrlhf.data import thinking
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Conversation, Message, sampled_turn
from dsrlhf.data.image_tokens import without_images
from dsrlhf.data.template import QUESTION
from dsrlhf.envs.call_grammar import (
    AWKWARD,
    IDS,
    NAMES,
    REASONING,
    TEXT,
    CallGrammar,
    Schemas,
    Span,
    call_of,
    example,
    hermes_grammar,
    learn_grammar,
    loosely,
    pieces_of,
    printed,
    tools_for,
)
from dsrlhf.envs.protocol import Call, ParsedReply
from dsrlhf.errors import InputError, first_line

_LONGEST_TAG = 32  # tokens, with the blanks after it
_LONGEST_HEADER = 80  # characters between a reply's text and its first call, which a model may word in its own way
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # what Mistral's templates take
_HERMES_CALL = f'<tool_call>\n{{"name": "{NAMES[0]}", "arguments": {{}}}}\n</tool_call>'
# A template's calls can be read if these are.
_EXAMPLES: list[dict[str, Any]] = [
    {"words": f"two words, {AWKWARD}", "digits": "12", "number": 12, "share": -0.5, "flag": False},
    {"items": ["a b", 1, {"key": [True, "12"]}], "fields": {"key": "a, b"}},
]


class CallParser:
    """Reads calls as the chat template prints them or as Hermes-style JSON, and failing that by a response template.

    Raises if there are tools, and the chat template prints calls that none of these reads.
    """

    def __init__(self, chat: ChatFormat, tools: list[dict[str, Any]], template_file: str | None = None) -> None:
        self._chat = chat
        self._tools = tools
        self._response_template = getattr(chat.tokenizer, "response_template", None)
        if template_file:
            self._response_template = _read_response_template(template_file, chat)
        self.reads_template = bool(tools and chat.template.call_form)
        own = learn_grammar(chat) if self.reads_template else None
        self._frames = _Frames(chat, own.opener if own else None)
        # Some templates open the thinking in the prompt, and print calls without closing it.
        call = printed(chat, example({"x": 1})) if self.reads_template else None
        self._calls_unclosed = bool(call and call.writer.opens_thinking and not thinking.ANY_TAG.search(call.text))
        self._grammars = [own, hermes_grammar()] if own else [hermes_grammar()]
        if self.reads_template and not self._reads_examples():
            self._grammars = self._grammars[-1:]
            if not self._reads_examples():
                raise InputError(
                    "The chat template prints tool calls in a form that cannot be read back, so no call would run. "
                    "Set env.response_template to a file that describes it, or model.chat_template to another template."
                )

    def parse(
        self,
        context: Sequence[int],
        ids: Sequence[int],
        turn: int,
        reply_start: str = "",
        tools: list[dict[str, Any]] | None = None,
    ) -> ParsedReply:
        """`ids` were sampled after `context`, which ends with `reply_start`. Nothing that a model writes raises.

        `tools` take the place of its own.
        """
        text = self._chat.decode_reply(ids)
        message, calls = self._read(context, ids, reply_start + text, self._tools if tools is None else tools)
        calls = _with_ids(calls, turn)
        if any(call.problem for call in calls):
            message = sampled_turn(reply_start + text)
        elif calls:
            message["tool_calls"] = list(map(as_message_part, calls))
        return ParsedReply(text, message, calls, self.thinking_tag(context))

    def call_start(self, variables: Mapping[str, Any], name: str = "") -> list[int]:
        """The ids with which a reply that calls a tool begins, or that one. They end between two of such a reply's."""
        found = printed(self._chat, example({"x": 1}), variables) if self.reads_template else None
        text = (found.text if found else _HERMES_CALL).replace(IDS[0], numbered_call_id(0, 0))
        before, _, after = text.partition(NAMES[0])
        encoder = self._chat.encoder
        ids = encoder.encode(before + (name or NAMES[0]) + after, continues=True)
        while len(encoder.decode(ids).lstrip()) > len((before + name).lstrip()):
            ids.pop()
        return ids

    def thinking_tag(self, context: Sequence[int]) -> str:
        """The tag with which that prompt leaves the model in its thinking, if it does."""
        return thinking.opening_tag_at_end(self._chat.encoder.decode(list(context[-_LONGEST_TAG:])))

    def _read(
        self, context: Sequence[int], ids: Sequence[int], text: str, tools: list[dict[str, Any]]
    ) -> tuple[Message, list[Call]]:
        tag = self.thinking_tag(context)
        tag = "" if text.lstrip().startswith(tag) or self._calls_unclosed else tag
        whole = tag + text
        readings = [self._spans(grammar, whole, _schemas_of(tools)) for grammar in self._grammars if tools]
        # What starts later may lie within a string of what starts first.
        spans = min(filter(None, readings), key=lambda spans: (spans[0].start, _has_problem(spans)), default=[])
        calls = [call for span in spans for call in span.calls]
        if self._response_template and (not spans or _has_problem(spans)):
            message, others = self._by_response_template(context, ids, text, tools)
            if not spans or (others and not any(call.problem for call in others)):
                return message, others

        starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(whole)]
        rest = "".join(whole[start:end] for start, end in zip(starts, ends, strict=True))
        is_split = self._frames.are_needed or self._response_template
        split = self._frames.split(rest, bool(calls)) if is_split else None
        return split or sampled_turn(rest[len(tag) :].rstrip() if calls else text), calls

    def _spans(self, grammar: CallGrammar, text: str, schemas: Schemas) -> list[Span]:
        """A call that the model only thinks about is none, and a tag within a call is no thinking."""
        spans: list[Span] = []
        at = self._frames.end_of_thinking(text)
        tag, opener = thinking.ANY_TAG.search(text, at), grammar.opener.search(text, at)
        while at < len(text):
            if opener and opener.start() < at:
                opener = grammar.opener.search(text, at)
            if tag and tag.start() < at:
                tag = thinking.ANY_TAG.search(text, at)
            if tag and (not opener or tag.start() < opener.start()):
                if tag[0] in thinking.TAGS:
                    closing = text.find(thinking.TAGS[tag[0]], tag.end())
                    at = len(text) if closing < 0 else closing + len(thinking.TAGS[tag[0]])
                else:  # all before it was thinking
                    spans, at = [], tag.end()
            elif not opener:
                break
            elif span := grammar.read(text, opener.start(), schemas):
                spans.append(span)
                at = span.end
            else:
                at = opener.start() + 1
        return spans

    def _by_response_template(
        self, context: Sequence[int], ids: Sequence[int], text: str, tools: list[dict[str, Any]]
    ) -> tuple[Message, list[Call]]:
        try:
            parsed = self._chat.tokenizer.parse_response(
                list(ids), self._response_template, prefix=without_images(context), tools=tools or None
            )
        except Exception as error:  # a response template is a program, and may raise anything
            return sampled_turn(text), [Call("", problem=first_line(error))] if tools else []
        entries = parsed.get("tool_calls") or []
        if entries and not tools:
            return sampled_turn(text), []
        reasoning = {key: parsed[key] for key in thinking.REASONING_KEYS if isinstance(parsed.get(key), str)}
        message = {"role": "assistant", "content": str(parsed.get("content") or ""), **reasoning}
        return message, list(map(call_of, entries if isinstance(entries, list) else [entries]))

    def _reads_examples(self) -> bool:
        return all(map(self._reads_back, _EXAMPLES))

    def _reads_back(self, arguments: dict[str, Any]) -> bool:
        reply = example(arguments)
        if not (found := printed(self._chat, reply)):
            return False
        encode = self._chat.encoder.encode
        ids = encode(found.text + found.stop, continues=True)
        _, calls = self._read(encode(found.writer.prompt), ids, found.text, tools_for(reply))
        return [{"name": call.name, "arguments": call.arguments} for call in calls] == [
            call["function"] for call in reply["tool_calls"]
        ]


class _Frames:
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


def _read_response_template(file: str, chat: ChatFormat) -> dict[str, Any]:
    try:
        template: dict[str, Any] = json.loads(Path(file).read_bytes())
        chat.tokenizer.parse_response("", template, prefix="")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"env.response_template={file} is no response template: {first_line(error)}") from None
    return template


def _schemas_of(tools: list[dict[str, Any]]) -> Schemas:
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: (function.get("parameters") or {}).get("properties") or {} for function in functions}


def _has_problem(spans: list[Span]) -> bool:
    return any(call.problem for span in spans for call in span.calls)


def numbered_call_id(turn: int, index: int) -> str:
    """Mistral's templates want nine letters and digits."""
    return f"c{turn:04}{index % 10_000:04}"


def _with_ids(calls: list[Call], turn: int) -> list[Call]:
    """A result names its call by the id that the model has written, if there is one that templates take."""
    if all(_CALL_ID.fullmatch(call.id) for call in calls) and len({call.id for call in calls}) == len(calls):
        return calls
    return [replace(call, id=numbered_call_id(turn, index)) for index, call in enumerate(calls)]


def as_message_part(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
