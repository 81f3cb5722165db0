"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from dsrlhf.data.conversations import Message
from dsrlhf.data.thinking import REASONING_KEYS
from dsrlhf.envs.agents.protocol import (
    MODEL,
    AgentReply,
    Body,
    Count,
    Json,
    as_json,
    call_in_history,
    require_free_text,
    text_of,
    unsupported,
)

_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Call(BaseModel):
    class Function(BaseModel):
        name: str
        arguments: str | Json = ""

    id: str = ""
    function: Function


class _Message(BaseModel):
    """Clients send a reply back with keys of their own, which are left out."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: Json | None = None

    def for_template(self, param: str) -> Message:
        if self.function_call:
            raise unsupported(f"{param}.function_call", "Use 'tool_calls'.")
        calls = [call_in_history(c.id, c.function.name, c.function.arguments, param) for c in self.tool_calls or ()]
        reasoning = dict.fromkeys(REASONING_KEYS, self.reasoning_content or self.reasoning)
        optional = {"name": self.name, "tool_call_id": self.tool_call_id, "tool_calls": calls, **reasoning}
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": text_of(self.content, param), **given}


class _Body(Body):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{"logprobs": (False,), "top_logprobs": (0,), "modalities": (["text"],), "functions": ([],)},
        **{"function_call": ("none",), "audio": (), "web_search_options": (), "moderation": (), "storage_routing": ()},
    }

    messages: list[_Message]
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field([])
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[Count, Field(le=128)] = 1
    seed: int | None = None
    reasoning_effort: str | None = None
    response_format: Json | None = None


class ChatCompletion:
    def __init__(self, given: Json) -> None:
        body = _Body.read(given)
        require_free_text(body.response_format, "response_format")
        self.streams = body.stream
        self._streams_usage = bool(body.stream_options.get("include_usage"))
        self.request = body.as_request(
            [message.for_template(f"messages[{index}]") for index, message in enumerate(body.messages)],
            body.tools,
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            n=body.n,
            seed=body.seed,
            reasoning_effort=body.reasoning_effort,
        )

    def response(self, replies: list[AgentReply]) -> Json:
        choices = [
            _choice(index, _finish_reason(reply), message=_message(reply)) for index, reply in enumerate(replies)
        ]
        return _head(replies, "chat.completion") | {"choices": choices, "usage": _usage(replies)}

    def events(self, replies: list[AgentReply]) -> Iterator[str]:
        head = _head(replies, "chat.completion.chunk")
        chunks: list[Json] = []
        for index, reply in enumerate(replies):
            message = _message(reply)
            calls = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.get("tool_calls", ()))]
            texts = [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
            opening = {"role": "assistant", "content": None if message["content"] is None else ""}
            chunks += [{"choices": [_choice(index, None, delta=delta)]} for delta in (opening, *texts, *calls)]
            chunks.append({"choices": [_choice(index, _finish_reason(reply), delta={})]})
        if self._streams_usage:
            chunks.append({"choices": [], "usage": _usage(replies)})
        for chunk in chunks:
            yield f"data: {json.dumps(head | chunk)}\n\n"
        yield "data: [DONE]\n\n"


def _head(replies: list[AgentReply], kind: str) -> Json:
    return {"id": f"chatcmpl-{replies[0].id}", "object": kind, "created": int(time.time()), "model": MODEL}


def _choice(index: int, finish_reason: str | None, **message: Json) -> Json:
    return {"index": index, **message, "logprobs": None, "finish_reason": finish_reason}


def _message(reply: AgentReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": as_json(call.arguments)}}
            for call in reply.calls
        ]
    return message


def _finish_reason(reply: AgentReply) -> str:
    return "length" if reply.is_cut else "tool_calls" if reply.calls else "stop"


def _usage(replies: list[AgentReply]) -> Json:
    prompt, completion = replies[0].prompt_tokens, sum(reply.tokens for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
