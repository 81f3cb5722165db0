"""A request to the policy and its reply, in whichever of OpenAI's APIs they travel. Also what those have in common."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dsrlhf.data import images
from dsrlhf.data.conversations import Conversation, Message
from dsrlhf.data.image_rows import source_of
from dsrlhf.data.rows import parse_json
from dsrlhf.envs.protocol import Call, Ending
from dsrlhf.envs.session import valid_text
from dsrlhf.redaction import redact_data

MODEL = "dsrlhf"  # the policy's name. A request may give any other
# A request's own are not followed. Each has the value that asks for nothing.
SAMPLING_SETTINGS = {
    **{"temperature": None, "top_p": None, "top_k": None, "min_p": 0, "logit_bias": {}},
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "verbosity": "medium"},
}
# These change no reply.
_BOOKKEEPING = frozenset(
    "model metadata user store safety_identifier service_tier prediction client_metadata "
    "prompt_cache_key prompt_cache_retention prompt_cache_options".split()
)

Json = dict[str, Any]
Count = Annotated[int, Field(gt=0)]


class Refusal(Exception):
    """An error in OpenAI's form. With a `limit`, the request was sound, and the episode has reached that limit."""

    def __init__(
        self,
        message: str,
        code: str,
        param: str | None = None,
        status: int = 400,
        limit: Ending | None = None,
    ) -> None:
        super().__init__(message)
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}
        self.code = code
        self.status = status
        self.limit = limit


def unsupported(param: str, fix: str = "Remove it.") -> Refusal:
    return Refusal(
        f"Unsupported parameter: '{param}' is not supported in training. {fix}", "unsupported_parameter", param
    )


@dataclass(frozen=True)
class AgentRequest:
    conversation: Conversation
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str = ""
    parallel_calls: bool = True
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    n: int = 1
    seed: int | None = None  # it only tells requests apart
    reasoning_effort: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # those of `SAMPLING_SETTINGS` that it sets


class AgentReply(NamedTuple):
    id: str
    content: str
    reasoning: str
    calls: list[Call]
    is_cut: bool
    prompt_tokens: int
    tokens: int


class Dialect(Protocol):
    """One request's body, in one API."""

    request: AgentRequest
    streams: bool

    def response(self, replies: list[AgentReply]) -> Json: ...

    def events(self, replies: list[AgentReply]) -> Iterable[str]:
        """The same as server-sent events."""


class Function(BaseModel):
    class Parameters(BaseModel):
        properties: Json = {}
        required: list[str] = []

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Parameters | None = None


class Body(BaseModel):
    """As at OpenAI, a field that is not known is refused."""

    model_config = ConfigDict(extra="allow")
    # Those that cannot be honoured, each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    stream: bool = False
    stream_options: Json = {}
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}  # as vLLM takes them

    @classmethod
    def read(cls, given: Json) -> Self:
        body = validated(cls, {name: value for name, value in given.items() if value is not None})
        for name, value in (body.model_extra or {}).items():
            if name in cls.UNSUPPORTED:
                if value not in cls.UNSUPPORTED[name]:
                    raise unsupported(name)
            elif name not in _BOOKKEEPING and name not in SAMPLING_SETTINGS:
                raise Refusal(f"Unknown parameter: '{name:.100}'.", "unknown_parameter", name[:100])
        return body

    def as_request(self, messages: list[Message], tools: list[Json], **more: Any) -> AgentRequest:
        """`tools` are in the form of Chat Completions."""
        if not messages:
            raise Refusal("The request has no messages.", "empty_array", "messages")
        names = []
        for index, tool in enumerate(tools):
            if tool.get("type") != "function":
                raise unsupported(f"tools[{index}].type", "Only functions are.")
            names.append(validated(Function, tool.get("function"), f"tools[{index}]").name)

        choice, name = self.tool_choice, ""
        if isinstance(choice, dict):
            if choice.get("type") != "function":
                raise unsupported("tool_choice.type", "Name a function, or give only the tools that are allowed.")
            name = validated(Function, choice.get("function", choice), "tool_choice").name
            choice = "required"
        if choice == "required" and not (name in names if name else names):
            raise Refusal("'tool_choice' asks for a tool that is not in 'tools'.", "invalid_value", "tool_choice")

        extra = self.model_extra or {}
        sampling = {key: extra[key] for key, idle in SAMPLING_SETTINGS.items() if extra.get(key, idle) != idle}
        conversation = Conversation(_with_tool_names(messages), tools or None, self.chat_template_kwargs)
        return AgentRequest(conversation, choice, name, self.parallel_tool_calls, sampling=sampling, **more)


def validated(model: type[Any], given: Any, param: str = "") -> Any:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(filter(None, [param, *map(str, problem["loc"])]))[:100]
        if problem["type"] == "missing":
            raise Refusal(f"Missing required parameter: '{param}'.", "missing_required_parameter", param) from None
        raise Refusal(f"Invalid '{param}': {problem['msg']:.200}.", "invalid_value", param) from None


def require_free_text(form: Any, param: str) -> None:
    if form not in (None, {"type": "text"}):
        raise unsupported(param, "Ask for the format in the prompt, or as a tool's arguments with 'tool_choice'.")


def cleaned(given: Json) -> Json:
    """No text holds a secret or half a surrogate pair, or calls up an image."""

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return valid_text(images.without_keys(value))
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        return list(map(clean, value)) if isinstance(value, list) else value

    found: Json = redact_data(clean(given))
    return found


def text_of(content: str | list[Json] | None, param: str) -> str:
    """With a marker for each image. Texts are joined as vLLM joins them."""
    if not isinstance(content, list):
        return content or ""
    pieces = []
    for part in content:
        kind = str(part.get("type"))
        if kind in ("image_url", "input_image"):
            pieces.append(_marker(part.get("image_url"), param))
        elif kind in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            if not isinstance(part.get("text"), str):
                raise Refusal(f"A part of '{param}' has no 'text'.", "invalid_value", param)
            pieces.append(part["text"])
        else:
            raise unsupported(param, f"It has a part of type {kind:.40}, and may have only text and images.")
    return ("" if any(map(images.keys_in, pieces)) else "\n").join(pieces)


def _marker(image: Any, param: str) -> str:
    """The endpoint opens no file and no address for a request."""
    url = image.get("url") if isinstance(image, dict) else image
    content = source_of(url) if isinstance(url, str) and url.startswith("data:") else None
    if not isinstance(content, bytes):
        raise Refusal("Send an image as a base64 data URL. No address is fetched.", "invalid_image_url", param)
    return images.marker(images.add(content))


def call_in_history(call_id: str, name: str, arguments: str | Json, param: str) -> Json:
    """Templates take the arguments as an object. Their escapes have hidden them from the cleaning of the body."""
    try:
        parsed = parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise Refusal(f"The arguments of a call in '{param}' are no JSON object.", "invalid_value", param)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": cleaned(parsed)}}


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Some templates print the name of the tool that a result comes from."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id", ""))
        named.append(message | {"name": name} if name and message["role"] == "tool" else message)
    return named


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
