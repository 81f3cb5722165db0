"""The few names of verl's that a tool imports, for where verl itself cannot be: it needs Ray and much else."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

FUNCTION_TOOL_REGISTRY: dict[str, Any] = {}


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
        FUNCTION_TOOL_REGISTRY[key] = SimpleNamespace(fn=function, tool_schema=schema)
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
    "verl.tools.function_tool": {"function_tool": function_tool, "FUNCTION_TOOL_REGISTRY": FUNCTION_TOOL_REGISTRY},
    "verl.utils.rollout_trace": {"rollout_trace_op": lambda function: function},
}


def install_if_needed() -> None:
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
