"""The user's tools and environment, as a worker runs them. `user_env.py` is the trainer's side."""

import asyncio
import copy
import gc
import inspect
import math
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import psutil

from dsrlhf.config.env import EnvSettings, tools_kind
from dsrlhf.data.images import opened
from dsrlhf.data.rows import cell_for_code
from dsrlhf.envs.module_state import ModuleState, names_read_in_turns, reset_moves_on, returns_a_tuple
from dsrlhf.envs.packing import Callables, unpack
from dsrlhf.envs.protocol import Call, CallResult, Description, Outcome
from dsrlhf.envs.tools import (
    FunctionTool,
    MCPServer,
    MCPSession,
    Tool,
    as_result,
    server_at,
    servers_in,
    without_loading_torch,
)
from dsrlhf.envs.verl_tools import (
    AgentData,
    VerlResult,
    cut_as_verl,
    for_episode,
    load_function_tools,
    load_tool_yaml,
    result_and_reward,
)
from dsrlhf.errors import InputError
from dsrlhf.redaction import redact, redact_data
from dsrlhf.user_code import describe_error, function_in, import_file, seed_libraries
from dsrlhf.workers.serving import Program, awaited, in_session
from dsrlhf.workers.snapshot import take_snapshot

# A tool raises these for arguments that it cannot use, which is the model's doing.
_REJECTIONS = (ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, AssertionError, NameError)
_FILE_REJECTIONS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_NO_TOOLS = ("reset", "get_reward")  # among the public methods of a class in TRL's shape
_LONGEST_TASK = 10**6  # characters from `reset`. A task is never cut


@dataclass
class _UserCode:
    """Loaded once in each worker."""

    settings: EnvSettings
    tools: list[Tool] = field(default_factory=list)
    servers: list[MCPServer] = field(default_factory=list)
    factory: Callable[[], Any] | None = None
    factory_file: str = ""  # whose line numbers an error names
    has_verl_tools: bool = False
    spare: list[Any] = field(default_factory=list)  # instances whose next `reset` goes on from their last

    @classmethod
    def load(cls, settings: EnvSettings, callables: Callables) -> Self:
        code = cls(settings)
        modules: dict[Path, Any] = {}  # so that the tools of one file share its globals

        def function(spec: str, label: str) -> Callable[..., Any]:
            if spec in callables:
                return callables[spec]
            path, _, name = spec.rpartition(":")
            file = Path(path).resolve()
            if file not in modules:
                modules[file] = import_file(file, label)
            return function_in(modules[file], name, label)

        for entry in settings.tools:
            label = f"env.tools={entry}"
            match tools_kind(entry):
                case "function" | "callable":
                    code.tools.append(FunctionTool(entry.rpartition(":")[2], function(entry, label), label))
                case "mcp_url":
                    code.servers.append(server_at(entry, label))
                case "mcp_config":
                    code.servers += servers_in(Path(entry), label)
                case kind:
                    code._add_verl_tools(Path(entry).resolve(), label, is_yaml=kind == "verl_yaml")
        if settings.factory:
            code.factory = function(settings.factory, f"env.factory={settings.factory}")
            code.factory_file = str(Path(settings.factory.rpartition(":")[0]).resolve())
            if settings.factory in callables:
                function_code = getattr(getattr(code.factory, "reset", code.factory), "__code__", None)
                code.factory_file = function_code.co_filename if function_code else ""
        return code

    def _add_verl_tools(self, file: Path, label: str, is_yaml: bool) -> None:
        tools, servers = load_tool_yaml(file, label) if is_yaml else (load_function_tools(file, label), [])
        self.tools += tools
        self.servers += servers
        self.has_verl_tools = True


class UserProgram(Program):
    """Knows what the import of the user's code has taken, which bounds the number of workers."""

    def __init__(self) -> None:
        self._imported_at = time.time() - 0.02  # files are stamped by a coarse clock

    async def own_memory(self) -> int:
        """Bytes that it shares with no other worker."""
        return int(psutil.Process().memory_full_info().uss)

    async def written_file(self) -> str | None:
        """One that the import has written and holds open, such as a database. Another import would write it again."""
        for file in psutil.Process().open_files():
            with suppress(OSError):
                is_appended = file.fd <= 2 or getattr(file, "mode", "") in ("a", "a+", "r")
                if not is_appended and Path(file.path).stat().st_mtime >= self._imported_at:
                    return str(file.path)
        return None


class Sessions(UserProgram):
    """A worker's episodes, by their owner's number."""

    def __init__(self, settings: EnvSettings, packed: bytes | None = None) -> None:
        """`packed` has the tools and the class that a script has handed over."""
        super().__init__()
        seed_libraries(0)  # so that a shuffle at import is the same in every worker
        last_of_ours = next(reversed(sys.modules))
        callables, copies = unpack(packed) if packed else ({}, {})
        self._code = _UserCode.load(settings, callables)
        self._modules = ModuleState(last_of_ours, copies)
        self._programs = started_programs()
        self._sessions: dict[int, Session] = {}
        self._saved: dict[int, Any] = {}  # each episode's folder and generators, while another runs
        self._owner = -1

    def switch_to(self, owner: int) -> None:
        if owner != self._owner:
            if self._owner in self._sessions:
                self._saved[self._owner] = self._modules.save()
            if owner in self._saved:
                self._modules.restore(self._saved.pop(owner))
            self._owner = owner

    async def start(self, columns: Mapping[str, Any], seed: int, has_step: bool | None) -> CallResult | Description:
        self._modules.begin_episode(seed)
        session = self._sessions[self._owner] = Session(self._code, columns, seed, has_step)
        started = await session.answer("start")
        self._modules.seed_instance(session.instance, seed)
        return started

    async def ask(self, method: str, *arguments: Any) -> CallResult | Description:
        return await self._sessions[self._owner].answer(method, *arguments)

    async def end(self) -> tuple[CallResult | Description, bool]:
        """Returns how closing went, and whether programs that episodes have started still run."""
        session = self._sessions.pop(self._owner, None)
        closed = await session.answer("close") if session else CallResult("ok")
        del session
        gc.collect()  # which removes a TemporaryDirectory that the instance held
        return closed, bool(started_programs() - self._programs)

    async def shut_down(self) -> None:
        for owner, session in list(self._sessions.items()):
            self.switch_to(owner)
            await session.answer("close")

    async def moved_on(self) -> str | None:
        return self._modules.moved_on(names_read_in_turns(type(self._sessions[self._owner].instance)))


def started_programs() -> set[int]:
    """Those that this worker has started. Finding children is slow, so the kernel is first asked if there are any."""
    programs = in_session(os.getpid())
    with suppress(ChildProcessError):
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        programs.update(child.pid for child in psutil.Process().children())
    return programs


class Session:
    """One episode. The trainer calls its `async` methods by name, through `answer`."""

    def __init__(self, code: _UserCode, columns: Mapping[str, Any], seed: int, has_step: bool | None) -> None:
        """`has_step` is None until the class has been described."""
        self._code = code
        self._columns = columns
        self._seed = seed
        self._has_step = has_step
        self._label = f"env.factory={code.settings.factory}"
        self._agent_data = AgentData(columns)
        self._tools = for_episode(code.tools, self._agent_data)
        self._servers: list[MCPSession] = []
        self.instance: Any = None

    async def answer(self, method: str, *arguments: Any) -> CallResult | Description:
        run: Callable[..., Awaitable[CallResult | Description]] = getattr(self, method)
        try:
            answer = await run(*arguments)
        except InputError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # The model reads a tool's error, and has no use for a line number.
            file = "" if method == "call" else self._code.factory_file
            outcome = outcome_of(error)
            is_refusal = outcome == "rejected" and method != "call"
            answer = CallResult("error" if is_refusal else outcome, f"Error: {describe_error(error, file)}")
        if not isinstance(answer, CallResult):
            return answer
        if not math.isfinite(answer.reward):
            return CallResult("error", f"Error: the reward is {answer.reward}")
        is_ok = answer.outcome == "ok"
        text = redact_data(answer.text) if is_ok else redact(answer.text)
        return replace(
            answer, text=valid_text(text) if method == "reset" and is_ok else _cut(text, self._code.settings)
        )

    async def start(self) -> CallResult:
        if self._code.factory:
            self.instance = self._code.spare.pop() if self._code.spare else self._code.factory()
            self._tools += self._methods() if self._has_step is False else []
        return CallResult("ok")

    async def connect(self) -> CallResult:
        tools = []
        for server in self._code.servers:
            self._servers.append(MCPSession(server))
            tools += await awaited(self._servers[-1].open())
        self._tools[len(self._code.tools) : len(self._code.tools)] = tools  # before the class's own
        return CallResult("ok")

    async def describe(self) -> Description:
        description = without_loading_torch(self._description)
        self._has_step = description.has_step
        return description

    def _description(self) -> Description:
        self._has_step = self._steps_by_reply()
        self._tools += [] if self._has_step else self._methods()
        names = [tool.name for tool in self._tools]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"env: two tools are named {name}. Rename one.")
        if self._code.factory and not callable(getattr(self.instance, "reset", None)):
            raise InputError(f"{self._label} has no method `reset`. Give it one, even if that does nothing.")
        columns = [p.name for p in self._named_parameters()]
        has_paying_tools = self._code.has_verl_tools and not self._code.settings.verl_agent
        return Description(
            tools=[redact_data(tool.schema()) for tool in self._tools],
            has_step=self._has_step,
            gives_rewards=self._has_step or hasattr(self.instance, "get_reward") or has_paying_tools,
            columns=None if self._takes_all_columns else columns,
            required_columns=self._required_columns(),
            has_servers=bool(self._servers),
        )

    async def reset(self) -> CallResult:
        names = {parameter.name for parameter in self._named_parameters()}
        present = (name for name in self._columns if name in names or self._takes_all_columns)
        given = {name: cell_for_code(self._columns, name) for name in (*self._required_columns(), *present)}
        if "seed" in names and given.get("seed") is None:
            given["seed"] = self._seed
        returned = await awaited(self.instance.reset(**opened(copy.deepcopy(given), {})))
        result = as_result(returned[0] if isinstance(returned, tuple) else returned)
        text = result.text
        if len(text) > (most := max(_LONGEST_TASK, self._code.settings.max_observation_length)):
            return CallResult("error", f"Error: `reset` returned {len(text):,} characters, and the limit is {most:,}")
        return replace(result, text=f"\n\n{text}" if text and self._has_step else text)  # TRL adds it without a break

    async def call(self, name: str, arguments: dict[str, Any]) -> CallResult:
        (tool,) = (tool for tool in self._tools if tool.name == name)
        return await tool.call(arguments)

    async def call_as_verl(
        self, call: Call, calls: list[Call], state: dict[str, Any], fields: dict[str, Any]
    ) -> VerlResult:
        """The model reads any error, in verl's words."""
        (tool,) = (tool for tool in self._tools if tool.name == call.name)
        self._agent_data.catch_up(calls, state, fields)
        try:
            result, reward = await result_and_reward(tool, copy.deepcopy(call.arguments))
            text = cut_as_verl(redact_data(result.text), self._code.settings)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            result, reward = CallResult(outcome_of(error)), 0.0
            text = redact(f"Error executing tool '{call.name}': {error}")
        return VerlResult(replace(result, text=valid_text(text)), reward, self._agent_data.for_reward())

    async def step(self, reply: str) -> CallResult:
        returned = await awaited(self.instance.step(reply))
        if not isinstance(returned, tuple | list) or len(returned) not in (3, 5):
            raise InputError(
                f"{self._label}: `step` returned {returned!r:.60}. Return (text, reward, done), or Gymnasium's five "
                "values. If it is a tool, annotate what it returns."
            )
        text, reward, *ends = returned[:4]
        return replace(as_result(text), reward=float(reward or 0), done=any(ends))

    async def snapshot(self) -> CallResult:
        return CallResult("ok", snapshot=take_snapshot(self.instance))

    async def get_reward(self) -> CallResult:
        reward = await awaited(self.instance.get_reward()) if hasattr(self.instance, "get_reward") else 0
        return CallResult("ok", reward=float(reward))

    async def close(self) -> CallResult:
        instance, self.instance = self.instance, None
        try:
            if self._has_step and hasattr(instance, "close"):
                await awaited(instance.close())
            if reset_moves_on(getattr(type(instance), "reset", None)):
                self._code.spare.append(instance)
        finally:
            while self._servers:
                await awaited(self._servers.pop().close())
        return CallResult("ok")

    @property
    def _takes_all_columns(self) -> bool:
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._reset_parameters())

    def _reset_parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.instance.reset).parameters.values()) if self._code.factory else []

    def _named_parameters(self) -> list[inspect.Parameter]:
        return [p for p in self._reset_parameters() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    def _required_columns(self) -> list[str]:
        return [p.name for p in self._named_parameters() if p.default is p.empty and p.name != "seed"]

    def _methods(self) -> Iterator[Tool]:
        """Looked up on the class, as the instance would run its properties."""
        for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction):
            if not name.startswith("_") and name not in _NO_TOOLS:
                yield FunctionTool(name, getattr(self.instance, name), self._label)

    def _steps_by_reply(self) -> bool:
        """Whether `step` answers replies. In TRL's shape a tool may have that name, and then returns no tuple."""
        step: Any = getattr(self.instance, "step", None)
        if not callable(step):
            return False
        if not inspect.getdoc(step) or returns_a_tuple(step):
            return True
        try:
            tools = {tool.schema()["function"]["name"] for tool in self._methods()} - {"close", "render"}  # Gym's
        except InputError:  # TRL would refuse it
            return True
        signature = inspect.signature(step)
        could_answer_replies = len(signature.parameters) == 1 and signature.return_annotation is signature.empty
        return could_answer_replies and len(tools) <= 1 and not hasattr(self.instance, "get_reward")


def _cut(text: str, settings: EnvSettings) -> str:
    most = settings.max_observation_length
    if len(text) > most:
        first = {"left": 0, "middle": most // 2, "right": most}[settings.observation_cut]
        text = f"{text[:first]}[{len(text) - most} characters cut]{text[len(text) - most + first :]}"
    return valid_text(text)


def valid_text(text: str) -> str:
    """A tokenizer refuses half a surrogate pair."""
    return text.encode(errors="replace").decode()


def outcome_of(error: BaseException) -> Outcome:
    """HTTP clients wrap a socket's error in their own."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in seen:
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    if any(isinstance(cause, ConnectionError | socket.gaierror) for cause in seen):
        return "unavailable"
    if isinstance(error, TimeoutError):
        return "timeout"
    return "rejected" if isinstance(error, _REJECTIONS + _FILE_REJECTIONS) else "error"
