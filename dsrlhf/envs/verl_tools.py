"""Tools that were written for verl: the classes of its tool YAML, and a file of `@function_tool`s."""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from dsrlhf.envs import verl_stand_in
from dsrlhf.envs.mcp_tools import MCPServer, servers_in
from dsrlhf.envs.protocol import Result
from dsrlhf.envs.tools import FunctionTool, Tool, as_text
from dsrlhf.errors import InputError
from dsrlhf.user_code import describe_error, import_file
from dsrlhf.workers.serving import awaited


@dataclass(frozen=True)
class VerlTool:
    tool: Any  # a BaseTool

    @property
    def name(self) -> str:
        return str(self.tool.name)

    def schema(self) -> dict[str, Any]:
        return _as_dict(self.tool.tool_schema)

    async def call(self, arguments: dict[str, Any], columns: Mapping[str, Any]) -> Result:
        """As in verl, each call has an instance of its own."""
        of_tools = (columns.get("extra_info") or {}).get("tools_kwargs") or {}
        own = of_tools.get(self.name) or {}
        created = await awaited(self.tool.create(create_kwargs=own.get("create_kwargs") or {}))
        instance_id = created[0] if isinstance(created, tuple) else created
        try:
            return _result_of(await awaited(self.tool.execute(instance_id, arguments)))
        finally:
            await awaited(self.tool.release(instance_id))


class _VerlFunction(FunctionTool):
    def _result_of(self, returned: Any) -> Result:
        return _result_of(returned)


def _result_of(returned: Any) -> Result:
    """Of a response, or of a tuple that has a reward after it."""
    response, reward, *_ = (*returned, None) if isinstance(returned, tuple) else (returned, None)
    if getattr(response, "image", None) or getattr(response, "video", None):
        raise NotImplementedError("the tool returned an image or a video, and dsrlhf trains on text alone")
    return Result("ok", as_text(getattr(response, "text", response)), float(reward or 0))


def _as_dict(schema: Any) -> dict[str, Any]:
    return dict(schema) if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)


def load_tool_yaml(file: Path, label: str) -> tuple[list[Tool], list[MCPServer]]:
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
        entries = [(entry["class_name"], entry.get("config") or {}, entry) for entry in config["tools"]]
    except Exception as error:  # YAML's, OmegaConf's, or a lookup's
        cause = " ".join(str(error).split())  # YAML's has the line
        raise InputError(
            f"{label} is not verl's tool YAML, a list `tools` whose entries have a `class_name`: {cause:.400}"
        ) from None
    verl_stand_in.install_if_needed()
    sys.path.append(str(file.parent))
    tools: list[Tool] = []
    servers: list[MCPServer] = []
    for class_name, options, entry in entries:
        if options.get("type") == "mcp":
            mcp = entry.get("mcp") or {}
            servers += servers_in(Path(mcp.get("mcp_servers_config_path", "")), label, mcp.get("tool_selected_list"))
        else:
            tools.append(VerlTool(_instance(class_name, options, entry.get("tool_schema"), label)))
    return tools, servers


def _instance(class_name: str, config: dict[str, Any], schema: dict[str, Any] | None, label: str) -> Any:
    schema_class = importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema
    module, _, name = class_name.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
        return kind(config=config, tool_schema=schema_class.model_validate(schema) if schema else None)
    except ModuleNotFoundError as error:
        fix = "pip install --no-deps verl" if str(error.name).startswith("verl") else "Install it, or set PYTHONPATH."
        raise InputError(f"{label}: {class_name} needs the module {error.name}. {fix}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{label}: {class_name} fails to load: {describe_error(error, '')}") from None


def load_function_tools(file: Path, label: str) -> list[Tool]:
    verl_stand_in.install_if_needed()
    registry = importlib.import_module("verl.tools.function_tool").FUNCTION_TOOL_REGISTRY
    earlier = set(registry)
    import_file(file, label)
    tools: list[Tool] = [
        _VerlFunction(name, entry.fn, label, _as_dict(entry.tool_schema) if entry.tool_schema else None)
        for name, entry in registry.items()
        if name not in earlier
    ]
    if not tools:
        raise InputError(f"{label} has none of verl's @function_tool. Name a plain function as {file.name}:NAME.")
    return tools
