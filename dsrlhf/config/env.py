"""The settings of an environment: the tools that a model may call, a class that answers its replies, or an agent."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dsrlhf.config import shipped
from dsrlhf.config.marks import Common, Free, NotKept
from dsrlhf.config.reward import CALLABLE
from dsrlhf.config.sections import Location, Locations, Processes, Repeats, Seconds, Section, Share, check_address
from dsrlhf.errors import InputError
from dsrlhf.redaction import remember_mcp_server
from dsrlhf.sandbox.bubblewrap import require_sandbox
from dsrlhf.user_code import names_a_function

MCP_KEY = "DSRLHF_MCP_API_KEY"  # the environment variable that holds an MCP server's bearer token
_AGENT_TURNS = 100
_NOT_FOR_AGENTS = ("tools", "factory", "verl_agent", "max_calls_per_turn", "max_observation_length", "observation_cut")
ToolsKind = Literal["function", "callable", "verl_yaml", "verl_functions", "mcp_config", "mcp_url"]
_KIND_BY_ENDING: dict[str, ToolsKind] = {
    ".yaml": "verl_yaml",
    ".yml": "verl_yaml",
    ".py": "verl_functions",
    ".json": "mcp_config",
}


def is_callable(entry: str) -> bool:
    """Whether it stands for a function or a class that a script hands over."""
    return entry.startswith(f"{CALLABLE}:")


def tools_kind(entry: str) -> ToolsKind:
    """Of one entry of `env.tools`."""
    if "://" in entry:
        check_address("env.tools", entry, MCP_KEY)
        remember_mcp_server({"url": entry})
        return "mcp_url"
    if is_callable(entry):
        return "callable"
    if names_a_function(entry):
        return "function"
    if kind := _KIND_BY_ENDING.get(Path(entry).suffix.lower()):
        return kind
    raise ValueError(
        f"env.tools: {entry!r} is none of FILE.py:NAME, `python`, verl's tool YAML, a JSON file of `mcpServers` and "
        "an MCP server's address. Write several as [a,b]."
    )


class EnvSettings(Section):
    tools: Common[NotKept[Locations]] = Field(
        [],
        description="`FILE.py:NAME`, `python`, verl's tool YAML, an MCP server's address or JSON file; or a list",
    )
    factory: Common[NotKept[Location | None]] = Field(
        None, description="`FILE.py:NAME` of a class, in TRL's shape or with `reset` and `step`"
    )
    agent: Common[NotKept[Location | None]] = Field(
        None, description="`FILE.py:NAME` of a function that [plays an episode through OpenAI's API](own-agent.md)"
    )
    agent_host: Free[NotKept[Location | None]] = Field(
        None, description="The address at which agents reach the policy. Default: loopback"
    )
    max_turns: Repeats = Field(
        10, description=f"Most replies in an episode. With `agent`, the default is {_AGENT_TURNS}"
    )
    timeout_seconds: Seconds = Field(
        60, description="For one call of a tool, the factory or a method of its class, or between an agent's requests"
    )
    max_calls_per_turn: Repeats = Field(8, description="Further calls in one reply are answered with an error")
    max_observation_length: Annotated[int, Field(gt=0, le=2**24)] = Field(
        4096, description="In characters. A longer result of a tool or a step is truncated"
    )
    observation_cut: Literal["middle", "left", "right"] = Field("middle", description="The part that is cut")
    max_failure_share: Share = Field(
        0.5, description="If more of a step's episodes or of one tool's calls fail, the environment is down"
    )
    concurrency: Free[Processes] = Field(256, description="Concurrent episodes on each rank")
    workers: Free[Processes | None] = Field(
        None,
        description="Most [processes for your code](agents-reference.md#how-your-code-runs) on each rank. "
        "Default: chosen",
    )
    lockstep: bool = Field(
        False,
        description="Sample all episodes turn by turn: slower, and "
        "[always repeatable](agents-reference.md#repeating-a-run)",
    )
    response_template: NotKept[Location | None] = Field(
        None, description="A JSON file with transformers' `response_template`, in place of the tokenizer's"
    )
    verl_agent: Literal["tool_agent", "single_turn_agent"] | None = Field(
        None, description="Play [as verl does](verl.md#tools), with this loop for the rows that have no `agent_name`"
    )
    hermes_calls: bool = Field(False, description="With `verl_agent`: read calls only as verl's `hermes` format does")

    @property
    def is_set(self) -> bool:
        return bool(self.tools or self.own_code)

    @property
    def own_code(self) -> dict[str, str]:
        """The class or the agent, by key. Either may give rewards."""
        return {key: entry for key, entry in (("env.factory", self.factory), ("env.agent", self.agent)) if entry}

    def callables(self) -> dict[str, list[str]]:
        """The entries that stand for a script's, by key."""
        named = {"env.tools": self.tools, **{key: [entry] for key, entry in self.own_code.items()}}
        return {key: found for key, entries in named.items() if (found := list(filter(is_callable, entries)))}

    def files(self) -> dict[str, list[Path]]:
        """Those that its settings name, by key."""
        named = {
            "env.tools": [entry for entry in self.tools if tools_kind(entry) not in ("mcp_url", "callable")],
            **{key: [entry] for key, entry in self.own_code.items() if not is_callable(entry)},
            "env.response_template": [self.response_template] if self.response_template else [],
        }
        return {key: list(map(_file_of, entries)) for key, entries in named.items() if entries}

    def require_files(self) -> None:
        for key, files in self.files().items():
            for file in files:
                if not file.is_file():
                    raise InputError(f"{key}: there is no file {file}.")
        if shipped.PYTHON_TOOL in self.tools:
            require_sandbox("env.tools=python")

    @model_validator(mode="before")
    @classmethod
    def _turns_of_an_agent(cls, given: Any) -> Any:
        """It has a limit of its own, and its sub-agents' replies count too."""
        return {"max_turns": _AGENT_TURNS} | given if isinstance(given, dict) and given.get("agent") else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.tools = list(map(shipped.tool, self.tools))
        self.factory, self.agent = (entry and shipped.resolved(entry) for entry in (self.factory, self.agent))
        for entry in self.tools:
            tools_kind(entry)
        for key, entry in self.own_code.items():
            if not (names_a_function(entry) or is_callable(entry)):
                raise ValueError(f"{key} must look like FILE.py:NAME, not {entry!r}.")
        if self.agent and (keys := self.changed(*_NOT_FOR_AGENTS)):
            raise ValueError(f"env.{keys[0]} does nothing beside env.agent, which runs its own tools. Remove one.")
        if not self.agent and self.changed("agent_host"):
            raise ValueError("env.agent_host does nothing without env.agent. Set that, or remove it.")
        if self.verl_agent and self.factory:
            raise ValueError("verl's loops have no place for env.factory. Remove env.verl_agent.")
        if self.hermes_calls and (self.response_template or not self.verl_agent):
            raise ValueError("env.hermes_calls needs env.verl_agent, and no env.response_template. Remove it.")
        if not self.is_set and (keys := self.changed()):
            raise ValueError(
                f"env.{keys[0]} does nothing without env.tools, env.factory or env.agent. Set one, or remove it."
            )
        return self


def _file_of(entry: str) -> Path:
    return Path(entry.rpartition(":")[0] if names_a_function(entry) else entry)
