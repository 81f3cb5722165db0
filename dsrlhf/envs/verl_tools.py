"""Tools that were written for verl: the classes of its tool YAML, and a file of `@function_tool`s."""

import importlib
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from dsrlhf.envs import verl_stand_in
from dsrlhf.envs.mcp_tools import MCPServer, servers_in
from dsrlhf.envs.tools import Tool
from dsrlhf.envs.verl_calls import VerlFunction, VerlTool, verl_schema
from dsrlhf.errors import InputError
from dsrlhf.redaction import redact, remember
from dsrlhf.user_code import describe_error, import_file


def load_tool_yaml(file: Path, label: str) -> tuple[list[Tool], list[MCPServer]]:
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
    module, _, name = class_name.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
        return kind(config=config, tool_schema=verl_schema(schema) if schema else None)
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
        VerlFunction(name, entry.fn, label, entry.tool_schema)
        for name, entry in registry.items()
        if name not in earlier
    ]
    if not tools:
        raise InputError(f"{label} has none of verl's @function_tool. Name a plain function as {file.name}:NAME.")
    return tools
