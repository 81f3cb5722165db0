"""The user's agent, as a worker runs it: one episode at a time, which has the whole process to itself."""

import asyncio
import copy
import gc
import inspect
import math
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple, SupportsFloat

from dsrlhf.config.env import EnvSettings
from dsrlhf.data.images import opened, without_keys
from dsrlhf.data.rows import cell_for_code
from dsrlhf.envs.module_state import ModuleState, is_users_file, libraries_after, returns_a_value
from dsrlhf.envs.packing import unpack
from dsrlhf.envs.protocol import Description, Failure
from dsrlhf.envs.session import UserProgram, outcome_of, started_programs, valid_text
from dsrlhf.errors import InputError
from dsrlhf.redaction import redact, redact_data
from dsrlhf.user_code import describe_error, import_function, seed_libraries
from dsrlhf.workers.serving import awaited
from dsrlhf.workers.worker import Preload

_OFFERED = ("base_url", "api_key", "model", "seed")
_LONGEST_ANSWER = 10**6  # characters
_LONGEST_ERROR = 2000
_CLOSING_SECONDS = 0.1  # clients and streams close in tasks of their own


class Address(NamedTuple):
    base_url: str
    url_with_key: str
    api_key: str
    model: str


class Returned(NamedTuple):
    failure: Failure | None = None
    reward: float | None = None
    answer: str | None = None
    error: str = ""
    has_strays: bool = False  # programs, threads or tasks that it has started still run


class AgentProgram(UserProgram):
    def __init__(self, settings: EnvSettings, packed: bytes | None, host: str) -> None:
        assert settings.agent
        super().__init__()
        self._label = f"env.agent={settings.agent}"
        # A proxy cannot reach the endpoint, and would read the key. The Agents SDK would send traces to OpenAI.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if direct != "*" and host not in direct.split(","):
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{host}".removeprefix(",")
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")

        seed_libraries(0)  # so that a shuffle at import is the same in every worker
        self._last_of_ours = next(reversed(sys.modules))
        callables, copies = unpack(packed) if packed else ({}, {})
        path, _, name = settings.agent.rpartition(":")
        self._agent = callables.get(settings.agent) or import_function(Path(path).resolve(), name, self._label)
        code = getattr(self._agent, "__code__", None)
        self._file = code.co_filename if code and callables else str(Path(path).resolve())
        self._modules = ModuleState(self._last_of_ours, copies)
        self._programs = started_programs()
        self._threads = set(threading.enumerate())

        parameters = inspect.signature(self._agent).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._required = [name for name, p in self._named.items() if p.default is p.empty and name not in _OFFERED]

    async def describe(self) -> Description:
        agent = self._agent
        if inspect.isclass(agent) or inspect.isgeneratorfunction(agent) or inspect.isasyncgenfunction(agent):
            raise InputError(f"{self._label} must be a function that plays one episode and returns.")
        returns = str(inspect.signature(agent).return_annotation)
        gives_rewards = returns not in ("None", "str", str(str)) and ("float" in returns or returns_a_value(agent))
        columns = [name for name in self._named if name not in ("base_url", "api_key", "model")]
        return Description([], False, gives_rewards, None if self._takes_all else columns, self._required, False)

    async def preload(self) -> Preload | None:
        """What further workers can share. Neither a library's thread nor its hold on a GPU survives their fork."""
        torch = sys.modules.get("torch")
        if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
            return None
        if openai := sys.modules.get("openai"):  # most of it loads only when it is first used
            with suppress(Exception):
                for client in (openai.OpenAI(api_key="-"), openai.AsyncOpenAI(api_key="-")):
                    client.chat.completions, client.responses  # noqa: B018
        return Preload(libraries_after(self._last_of_ours), list(map(str, sys.path)), dict(os.environ))

    async def play(self, address: Address, columns: Mapping[str, Any], seed: int) -> Returned:
        self._modules.begin_episode(seed)
        variables = dict(os.environ)
        own_tasks: set[asyncio.Task[Any]] = set()
        try:
            value = self._agent(**self._arguments(address, columns, seed))
            if inspect.isawaitable(value):
                own_tasks = await awaited(_tasks_of_loop())
            returned = self._understood(await awaited(value))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            outcome = outcome_of(error)
            text = valid_text(redact(describe_error(error, self._file))[:_LONGEST_ERROR])
            returned = Returned(outcome if outcome in ("unavailable", "timeout") else "error", error=text)
        finally:
            for name in os.environ.keys() - variables.keys():  # so that no later episode finds this one's address
                del os.environ[name]
            os.environ.update(variables)
        # What goes on working would find the next episode's key in a global, and train there.
        is_busy = await _has_tasks_left(own_tasks) or self._has_threads_left()
        gc.collect()
        return returned._replace(has_strays=is_busy or bool(started_programs() - self._programs))

    def _has_threads_left(self) -> bool:
        """In the user's code. Libraries keep idle ones."""
        tops = sys._current_frames()
        new = (thread.ident for thread in set(threading.enumerate()) - self._threads)
        files = {frame.f_code.co_filename for ident in new if ident in tops for frame, _ in walk_stack(tops[ident])}
        return any(map(is_users_file, files))

    def _arguments(self, address: Address, columns: Mapping[str, Any], seed: int) -> dict[str, Any]:
        present = (name for name in columns if name in self._named or self._takes_all)
        given = {name: cell_for_code(columns, name) for name in (*self._required, *present)}
        offered = {
            "base_url": address.base_url if "api_key" in self._named else address.url_with_key,
            "api_key": address.api_key,
            "model": address.model,
            "seed": seed if given.get("seed") is None else given["seed"],
        }
        if "base_url" not in self._named:  # it can find the endpoint in no other way
            # Without the key in the address, or a judge's client with a key of its own would get in, and be trained.
            os.environ.update(OPENAI_BASE_URL=address.base_url, OPENAI_API_KEY=address.api_key)
            os.environ["OPENAI_API_BASE"] = address.base_url  # LangChain reads this one first
        arguments: dict[str, Any] = opened(copy.deepcopy(given), {})
        return arguments | {name: value for name, value in offered.items() if name in self._named}

    def _understood(self, value: Any) -> Returned:
        if value is None:
            return Returned()
        if isinstance(value, str):
            if len(value) > _LONGEST_ANSWER:
                return Returned("error", error=f"its answer is over the limit of {_LONGEST_ANSWER:,} characters")
            return Returned(answer=valid_text(without_keys(redact_data(str(value)))))
        if not isinstance(value, SupportsFloat):
            kind = type(value).__name__
            return Returned("error", error=f"it returned a {kind}. Return a reward, its answer as text, or nothing")
        reward = float(value)
        return Returned(reward=reward) if math.isfinite(reward) else Returned("error", error=f"the reward is {reward}")


async def _tasks_of_loop() -> set[asyncio.Task[Any]]:
    return asyncio.all_tasks()


async def _has_tasks_left(own: set[asyncio.Task[Any]]) -> bool:
    """On any loop, as a library may keep one for its synchronous calls. Only an `async` agent has `own` tasks."""
    if own and (closing := asyncio.all_tasks() - own):
        await asyncio.wait(closing, timeout=_CLOSING_SECONDS)
    return any(type(each) is asyncio.Task and not each.done() and each not in own for each in gc.get_objects())
