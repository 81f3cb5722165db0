"""Tools that were written for verl: calling them as verl does, loading them, and standing in for verl's modules."""

import copy
import importlib
import importlib.util
import json
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

from dsrlhf.config.env import EnvSettings
from dsrlhf.data.images import opened
from dsrlhf.envs.protocol import Call, CallResult
from dsrlhf.envs.tools import FunctionTool, MCPServer, Tool, as_result, servers_in
from dsrlhf.errors import InputError
from dsrlhf.redaction import redact, remember
from dsrlhf.user_code import describe_error, import_file
from dsrlhf.workers.serving import awaited

_CUT = "(truncated)"
_FUNCTION_TOOLS: dict[str, Any] = {}  # verl's FUNCTION_TOOL_REGISTRY, where verl is not installed


@dataclass(frozen=True)
class VerlResult:
    """To one call under env.verl_agent."""

    result: CallResult
    reward: float | None
    fields: dict[str, Any]  # what the episode's tools have left for the reward


class AgentData(SimpleNamespace):
    """verl's record of an episode, in which its tools keep their state."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        extra_info = columns.get("extra_info")
        tools_kwargs = extra_info.get("tools_kwargs") if isinstance(extra_info, dict) else None
        super().__init__(request_id=uuid4().hex, tools_kwargs=copy.deepcopy(tools_kwargs) or {}, metrics={})
        vars(self).update(image_data=None, video_data=None, audio_data=None)
        vars(self).update(extra_fields={}, turn_scores=[], tool_rewards=[])

    def catch_up(self, calls: list[Call], state: dict[str, Any], fields: dict[str, Any]) -> None:
        """With the trainer's part of the record. Its `fields` outlast a worker that a call has hung."""
        vars(self).update(state, tool_rewards=fields.pop("tool_rewards"), turn_scores=fields.pop("turn_scores", []))
        self.image_data = opened(state["image_data"], {}) or None
        self.tool_calls = [
            SimpleNamespace(name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False)) for call in calls
        ]
        for name, value in fields.items():
            self.extra_fields.setdefault(name, value)

    def for_reward(self) -> dict[str, Any]:
        """Without what cannot leave this process, such as a connection."""
        fields = self.extra_fields | {"turn_scores": self.turn_scores, "tool_rewards": self.tool_rewards}
        return {name: value for name, value in fields.items() if _can_pickle(value)}


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # an object's own methods decide, and may raise anything
        return False
    return True


@dataclass(frozen=True)
class _VerlTool:
    tool: Any  # a BaseTool
    agent_data: Any = None  # of one episode

    @property
    def name(self) -> str:
        return str(self.tool.name)

    def schema(self) -> dict[str, Any]:
        return _printed(self.tool.tool_schema)

    async def call(self, arguments: dict[str, Any]) -> CallResult:
        result, reward = await self.execute(arguments)
        return replace(result, reward=float(reward or 0))

    async def execute(self, arguments: Any) -> tuple[CallResult, float | None]:
        """As in verl, each call has an instance of its own."""
        own = self.agent_data.tools_kwargs.get(self.name) or {}
        created = await awaited(self.tool.create(create_kwargs=copy.deepcopy(own.get("create_kwargs") or {})))
        instance_id = created[0] if isinstance(created, tuple) else created
        try:
            returned = await awaited(self.tool.execute(instance_id, arguments, agent_data=self.agent_data))
        finally:
            await awaited(self.tool.release(instance_id))
        response, reward, *_ = (*returned, None) if isinstance(returned, tuple) else (returned, None)
        return _result_of(response), reward


class _VerlFunction(FunctionTool):
    def schema(self) -> dict[str, Any]:
        return _printed(_verl_schema(super().schema()))

    async def call(self, arguments: dict[str, Any]) -> CallResult:
        returned = await awaited(self.function(**arguments))
        if not isinstance(returned, tuple):
            return _result_of(returned)
        if not 1 <= len(returned) <= 3:
            raise TypeError(f"a tool's tuple is (response, reward, metrics), and this one has {len(returned)} values")
        return replace(_result_of(returned[0]), reward=float((*returned, 0)[1] or 0))


def _verl_schema(schema: Any) -> Any:
    return importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)


def _printed(schema: Any) -> dict[str, Any]:
    return dict(schema.model_dump(exclude_unset=True, exclude_none=True))


def _result_of(response: Any) -> CallResult:
    """As in verl, the images come first."""
    if getattr(response, "video", None):
        raise NotImplementedError("the tool returned a video, and dsrlhf trains on text and images alone")
    if pictures := [each for each in getattr(response, "image", None) or () if each is not None]:
        result = as_result([*pictures, str(response.text or "")])
        if len(result.images) < len(pictures):
            raise NotImplementedError("the tool's `image` must be a list of Pillow's images")
        return result
    if isinstance(response, dict) or type(response).__module__.startswith("PIL."):
        return as_result(response)
    return CallResult("ok", str(response.text or "") if hasattr(response, "text") else str(response))


def for_episode(tools: list[Tool], agent_data: AgentData) -> list[Tool]:
    return [replace(tool, agent_data=agent_data) if isinstance(tool, _VerlTool) else tool for tool in tools]


async def result_and_reward(tool: Tool, arguments: Any) -> tuple[CallResult, float | None]:
    """Only a BaseTool can give no reward at all."""
    if isinstance(tool, _VerlTool):
        return await tool.execute(arguments)
    result = await tool.call(arguments)
    return replace(result, reward=0.0), result.reward


def cut_as_verl(text: str, settings: EnvSettings) -> str:
    most = settings.max_observation_length
    if len(text) <= most:
        return text
    if settings.observation_cut == "middle":
        return f"{text[: most // 2]}...{_CUT}...{text[-(most // 2) :]}"
    return f"{_CUT}...{text[-most:]}" if settings.observation_cut == "left" else f"{text[:most]}...{_CUT}"


def load_tool_yaml(file: Path, label: str) -> tuple[list[Tool], list[MCPServer]]:
    from omegaconf import OmegaConf

    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
        entries = [(entry["class_name"], entry.get("config") or {}, entry) for entry in config["tools"]]
    except Exception as error:  # YAML's, OmegaConf's, or a lookup's
        cause = " ".join(redact(str(error)).split())  # YAML's has the line
        raise InputError(
            f"{label} is not verl's tool YAML, a list `tools` whose entries have a `class_name`: {cause:.400}"
        ) from None
    for _, options, _ in entries:
        remember(options)
    _stand_in_for_verl()
    sys.path.append(str(file.parent))
    tools: list[Tool] = []
    servers: list[MCPServer] = []
    for class_name, options, entry in entries:
        if options.get("type") == "mcp":
            mcp = entry.get("mcp") or {}
            servers += servers_in(Path(mcp.get("mcp_servers_config_path", "")), label, mcp.get("tool_selected_list"))
        else:
            tools.append(_VerlTool(_instance(class_name, options, entry.get("tool_schema"), label)))
    return tools, servers


def _instance(class_name: str, config: dict[str, Any], schema: dict[str, Any] | None, label: str) -> Any:
    module, _, name = class_name.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
        return kind(config=config, tool_schema=_verl_schema(schema) if schema else None)
    except ModuleNotFoundError as error:
        fix = "pip install --no-deps verl" if str(error.name).startswith("verl") else "Install it, or set PYTHONPATH."
        raise InputError(f"{label}: {class_name} needs the module {error.name}. {fix}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{label}: {class_name} fails to load: {describe_error(error, '')}") from None


def load_function_tools(file: Path, label: str) -> list[Tool]:
    _stand_in_for_verl()
    registry = importlib.import_module("verl.tools.function_tool").FUNCTION_TOOL_REGISTRY
    earlier = set(registry)
    import_file(file, label)
    tools: list[Tool] = [
        _VerlFunction(name, entry.fn, label, entry.tool_schema)
        for name, entry in registry.items()
        if name not in earlier
    ]
    if not tools:
        raise InputError(f"{label} has none of verl's @function_tool. Name a plain function as {file.name}:NAME.")
    return tools


# The few names of verl's that tools import, for where it is not installed.
# A template prints a schema's fields in order. As in verl, any that is not declared here is dropped.
class _Property(BaseModel):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class _Parameters(BaseModel):
    type: str = "object"
    properties: dict[str, _Property] = {}
    required: list[str] = []


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: _Parameters | None = None
    strict: bool = False


class _ToolSchema(BaseModel):
    type: str = "function"
    function: _Function


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: _ToolSchema | None) -> None:
        self.config = config
        self.tool_schema = tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> _ToolSchema:
        if self.tool_schema is None:
            raise ValueError("it has no `tool_schema`")
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **options: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid4().hex, ToolResponse()

    async def calc_reward(self, instance_id: str, **options: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **options: Any) -> None:
        """A subclass frees what `create` took."""


def function_tool(name: str | Callable[..., Any] | None = None, *, schema: Any = None) -> Any:
    """With or without parentheses."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        key = name if isinstance(name, str) else function.__name__
        _FUNCTION_TOOLS[key] = SimpleNamespace(fn=function, tool_schema=schema)
        return function

    return register(name) if callable(name) else register


_SCHEMAS = {
    "OpenAIFunctionToolSchema": _ToolSchema,
    "OpenAIFunctionSchema": _Function,
    "OpenAIFunctionParametersSchema": _Parameters,
    "OpenAIFunctionPropertySchema": _Property,
    "ToolResponse": ToolResponse,
}
_MODULES: dict[str, dict[str, Any]] = {
    "verl.tools.schemas": _SCHEMAS,
    "verl.tools.base_tool": {"BaseTool": BaseTool, **_SCHEMAS},
    "verl.tools.function_tool": {"function_tool": function_tool, "FUNCTION_TOOL_REGISTRY": _FUNCTION_TOOLS},
    "verl.utils.rollout_trace": {"rollout_trace_op": lambda function: function},
}


def _stand_in_for_verl() -> None:
    """A verl that is installed without its dependencies still lends its other modules, such as its own tools."""
    try:
        importlib.import_module("verl.tools.base_tool")
        return
    except ImportError:
        for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
            del sys.modules[name]
    installed = importlib.util.find_spec("verl")
    roots = list(installed.submodule_search_locations or []) if installed else []
    for package in ("verl", "verl.tools", "verl.utils"):
        _add_module(package, {"__path__": [str(Path(root, *package.split(".")[1:])) for root in roots]})
    for name, contents in _MODULES.items():
        _add_module(name, contents)


def _add_module(name: str, contents: dict[str, Any]) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents)
    parent, _, leaf = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], leaf, module)
