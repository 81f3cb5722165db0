"""OpenAI's Responses API: messages, images, functions and reasoning, and none of the tools that OpenAI hosts."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field

from dsrlhf.data.conversations import Message
from dsrlhf.data.thinking import REASONING_KEYS
from dsrlhf.envs.agents.protocol import (
    MODEL,
    AgentReply,
    Body,
    Count,
    Json,
    Refusal,
    as_json,
    call_in_history,
    require_free_text,
    text_of,
    unsupported,
    validated,
)
from dsrlhf.envs.agents.tree import digest


class _Body(Body):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{"background": (False,), "top_logprobs": (0,), "truncation": ("disabled",), "context_management": ([],)},
        **{"conversation": (), "prompt": (), "max_tool_calls": (), "moderation": (), "image": ()},
        **{"access_programs": (), "background_options": (), "storage_routing": ()},
    }

    class Reasoning(BaseModel):
        effort: str | None = None

    input: str | list[Json] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    text: Json = Field({})
    store: bool = True
    include: list[str] = Field([])


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _Call(BaseModel):
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    call_id: str
    output: str | list[Json]


class _Reasoning(BaseModel):
    content: list[Json] | None = None
    summary: list[Json] | None = None


class Stored(NamedTuple):
    """What `previous_response_id` names."""

    earlier: "Stored | None"
    items: list[Json]


class Store:
    """An episode's responses. Most agents send their whole history each time, so an item is kept once."""

    def __init__(self) -> None:
        self.by_id: dict[str, Stored] = {}
        self._items: dict[str, Json] = {}

    def add(self, response_id: str, earlier: Stored | None, items: list[Json]) -> None:
        self.by_id[response_id] = Stored(earlier, [self._items.setdefault(digest(item), item) for item in items])


class Response:
    def __init__(self, given: Json, store: Store) -> None:
        self._body = body = _Body.read(given)
        self._store = store
        self.streams = body.stream
        require_free_text(body.text.get("format"), "text.format")
        if "message.output_text.logprobs" in body.include:
            raise unsupported("include", "Remove the logprobs from it.")
        self._earlier = earlier = store.by_id.get(body.previous_response_id or "")
        if body.previous_response_id and not earlier:
            message = f"Previous response with id '{body.previous_response_id:.100}' not found."
            raise Refusal(message, "previous_response_not_found", "previous_response_id")
        self._items = items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        while earlier:
            items, earlier = earlier.items + items, earlier.earlier
        instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
        self.request = body.as_request(
            instructions + _messages(items),
            list(map(_as_chat_tool, body.tools)),
            max_tokens=body.max_output_tokens,
            reasoning_effort=body.reasoning.effort,
        )

    def response(self, replies: list[AgentReply]) -> Json:
        (reply,) = replies
        body = self._body
        response_id, output = f"resp_{reply.id}", _output(reply)
        if body.store:
            self._store.add(response_id, self._earlier, self._items + output)
        return {
            **{"id": response_id, "object": "response", "created_at": int(time.time()), "model": MODEL},
            "status": "incomplete" if reply.is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut else None,
            "output": output,
            **dict.fromkeys(("error", "metadata", "temperature", "top_p")),
            **body.model_dump(include={"instructions", "tool_choice", "parallel_tool_calls", "previous_response_id"}),
            "tools": [{"parameters": None, "strict": None} | tool for tool in body.tools],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.tokens,
            },
        }

    def events(self, replies: list[AgentReply]) -> Iterator[str]:
        for number, (kind, fields) in enumerate(_events(self.response(replies))):
            event = {"type": f"response.{kind}", "sequence_number": number, **fields}
            yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _as_chat_tool(tool: Json) -> Json:
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": tool.get("type"), "function": function}


def _messages(items: list[Json]) -> list[Message]:
    """A reply's reasoning, text and calls are items of their own, and become one turn."""
    messages: list[Message] = []

    def reply(*unless_it_has: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        param = f"input[{index}]"
        match item.get("type") or "message":
            case "message":
                message = validated(_Message, item, param)
                if message.role == "assistant":
                    reply("content", "tool_calls")["content"] = text_of(message.content, param)
                else:
                    messages.append({"role": message.role, "content": text_of(message.content, param)})
            case "reasoning":
                reasoning = validated(_Reasoning, item, param)
                if text := text_of(reasoning.content or reasoning.summary, param):
                    reply("content", "tool_calls", *REASONING_KEYS).update(dict.fromkeys(REASONING_KEYS, text))
            case "function_call":
                call = validated(_Call, item, param)
                calls = reply().setdefault("tool_calls", [])
                calls.append(call_in_history(call.call_id, call.name, call.arguments, param))
            case "function_call_output":
                result = validated(_Result, item, param)
                messages.append(
                    {"role": "tool", "tool_call_id": result.call_id, "content": text_of(result.output, param)}
                )
            case _:
                raise unsupported(f"{param}.type", "Send messages, reasoning, function calls and their outputs.")
    return messages


def _output(reply: AgentReply) -> list[Json]:
    status = {"status": "incomplete" if reply.is_cut else "completed"}
    items: list[Json] = []
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": [thought]})
    if reply.content or not reply.calls:
        text = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
        items.append({"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": [text]})
    for call in reply.calls:
        function = {"call_id": call.id, "name": call.name, "arguments": as_json(call.arguments)}
        items.append({"type": "function_call", "id": f"fc_{call.id}", **function})
    return [item | status for item in items]


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun = {key: value for key, value in response.items() if key != "usage"}
    begun |= {"status": "in_progress", "incomplete_details": None, "output": []}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if "arguments" in item:
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
        else:
            (part,) = item["content"]
            place["content_index"] = 0
            log_probs: Json = {"logprobs": []} if "logprobs" in part else {}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | log_probs | {"delta": part["text"]}
            yield f"{part['type']}.done", place | log_probs | {"text": part["text"]}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
