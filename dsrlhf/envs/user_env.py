"""`env.tools` and `env.factory` as an environment, whose code runs in a pool of workers."""

import itertools
import resource
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dsrlhf.config.env import EnvSettings
from dsrlhf.data import images
from dsrlhf.data.conversations import Conversation
from dsrlhf.data.rows import IMAGE_COLUMNS
from dsrlhf.envs import session
from dsrlhf.envs.arguments import Arguments
from dsrlhf.envs.packing import Callables, pack_env
from dsrlhf.envs.protocol import IMAGE, Call, CallRecord, CallResult, Description, EpisodeLost, ParsedReply, Step
from dsrlhf.envs.verl_tools import VerlResult
from dsrlhf.errors import InputError
from dsrlhf.workers.pool import Pool
from dsrlhf.workers.worker import LOAD_SECONDS, NoResult, Worker

_BYTES_PER_EPISODE = 3 * 2**19  # times env.concurrency, it is the memory that further workers may take by default
_FILES_PER_WORKER = 4  # it takes one of the trainer's open files, and leaves the others to the run
_LONGEST_NAME = 100  # characters of an unknown tool's, in the answer to it


class UserEnvs:
    """Makes each episode's environment. Close it to end their workers."""

    def __init__(
        self, settings: EnvSettings, say: Callable[[str], None] = print, callables: Callables | None = None
    ) -> None:
        self.settings = settings
        self._say = say
        self.pool = self._new_pool(pack_env(settings, callables or {}))
        self.at_once = settings.concurrency  # episodes
        self.takes_snapshots = False  # set where a reward reads `environments`
        self.is_only_reward = False  # set where nothing else scores an episode
        self.owners = itertools.count()
        # Whether `reset` draws from the globals of its file, as from a counter. None until that is known.
        self.resets_in_order: bool | None = None if settings.factory and not settings.workers else settings.workers == 1
        self._last_reset: threading.Event | None = None
        try:
            self.description = self._describe()
            self._size_pool()
        except BaseException:
            self.close()
            raise
        self.tools = self.description.tools
        self.arguments = {
            tool["function"]["name"]: Arguments(tool["function"].get("parameters")) for tool in self.tools
        }
        self.tool_names = list(self.arguments)

    def _new_pool(self, packed: bytes | None) -> Pool:
        """An episode stays with one worker, and has it to itself for as long as there may be more workers."""
        label = " ".join(str(file) for files in self.settings.files().values() for file in files) or "env.tools"
        return Pool(partial(session.Sessions, self.settings, packed), session.__name__, label, on_full=self._say_shared)

    def _describe(self) -> Description:
        session = _RemoteSession(self)
        answer = session.open({}, 0, None)
        if answer.outcome == "ok":
            answer = session.ask("describe", seconds=LOAD_SECONDS)
        if not isinstance(answer, Description):
            raise InputError(f"The environment fails to start: {answer.text.removeprefix('Error: ')}")
        session.end()
        return answer

    def _size_pool(self) -> None:
        self.pool.resize(*self._pool_size())

    def _size_by_memory(self) -> tuple[int, int]:
        """With the bytes that each takes."""
        memory = self.pool.ask("own_memory")
        return 1 + self.settings.concurrency * _BYTES_PER_EPISODE // memory, memory

    def _pool_size(self) -> tuple[int, str]:
        """By what the first worker has loaded. With the reason, unless the user has set it."""
        if self.settings.workers:
            size, reason = self.settings.workers, ""
        elif file := self.pool.ask("written_file"):
            size, reason = 1, f"its import writes to {file}"
        else:
            size, memory = self._size_by_memory()
            reason = f"each takes {memory / 2**20:.0f} MB"
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if files != resource.RLIM_INFINITY and files // _FILES_PER_WORKER < size:
            return files // _FILES_PER_WORKER, f"`ulimit -n` is {files}"
        return size, reason

    def _say_shared(self, workers: int, reason: str) -> None:
        self._say(
            f"The environment has {workers} worker(s), as {reason}. Episodes that share one take turns at calls that "
            "are not `async`. env.workers sets their number, and each has its own globals."
        )

    @property
    def summary(self) -> str:
        tools = [f"the tools {', '.join(self.tool_names)}"] if self.tools else []
        steps = [f"`step` of {self.settings.factory}"] if self.description.has_step else []
        settings = self.settings
        return (
            f"{' and '.join(tools + steps) or 'no tools'}. Up to {settings.max_turns} turns, "
            f"{settings.timeout_seconds:g} seconds a call and {settings.max_observation_length} characters a result."
        )

    def columns_among(self, present: Collection[str], file: object) -> set[str]:
        """Those of a file that it reads. Raises if one that it needs is missing."""
        offered = {*present, "images"} if "image" in present else present
        for name in self.description.required_columns:
            if name not in offered:
                settings = self.settings
                reader = f"env.agent={settings.agent}" if settings.agent else f"env.factory={settings.factory}: `reset`"
                raise InputError(
                    f"{reader} takes `{name}`, but {file} has no such column. It has: {', '.join(present)}."
                )
        wanted = self.description.columns
        chooses_tools = ("agent_name", "extra_info") if self.tools else ()
        return {name for name in offered if wanted is None or name in wanted or name in chooses_tools}

    def make(self, columns: Mapping[str, Any], task_seed: int, episode_seed: int) -> "UserEnv":
        """The episodes of a group have one `task_seed`, and so get the same task from a `reset` that draws one."""
        env = UserEnv(self, columns, task_seed if self.settings.factory else episode_seed, self._last_reset)
        self._last_reset = env.has_reset
        return env

    def close(self) -> None:
        self.pool.resize(0)  # an episode may still be under way in another thread
        self.pool.close()


class _RemoteSession:
    """The trainer's side of a `Session` in a worker."""

    def __init__(self, envs: UserEnvs) -> None:
        self._pool = envs.pool
        self._seconds = envs.settings.timeout_seconds
        self._owner = next(envs.owners)
        self._worker: Worker | None = self._pool.take(may_add=envs.resets_in_order is not None)
        self._lock = threading.Lock()
        self._is_busy = False

    @property
    def is_open(self) -> bool:
        return self._worker is not None

    def open(self, columns: Mapping[str, Any], seed: int, description: Description | None) -> CallResult:
        started: CallResult = self.call("start", columns, seed, description and description.has_step)
        if started.outcome == "ok" and (description is None or description.has_servers):
            started = self.ask("connect", seconds=LOAD_SECONDS)
        return started

    def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Calls that method of the `Session`."""
        return self.call("ask", method, *arguments, seconds=seconds)

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Calls that method of the worker's `Sessions`. After a timeout or a crash, the session is over."""
        seconds = seconds or self._seconds
        if (worker := self._worker) is None:
            return CallResult("crash", "Error: the episode has been ended")
        self._is_busy = True
        try:
            return worker.call(method, *arguments, seconds=seconds, owner=self._owner).result()
        except NoResult as lost:
            self._is_busy = False
            self.abandon()
            if lost.cause == "bystander":
                raise EpisodeLost from None
            if lost.cause == "timeout":
                return CallResult("timeout", f"Error: no result within {seconds:g} seconds")
            return CallResult("crash", "Error: its process has ended, by a crash or an exit")
        finally:
            self._is_busy = False

    def end(self) -> CallResult:
        """Closes the instance and its connections. Returns how that went."""
        if (worker := self._leave()) is None:
            return CallResult("ok")
        closed, has_strays = CallResult("ok"), False
        with suppress(NoResult):  # the episode is whole, and its worker is ended
            closed, has_strays = worker.call("end", seconds=self._seconds, owner=self._owner).result()
        self._pool.give_back(worker, has_strays)
        return closed

    def abandon(self) -> None:
        """From any thread, without waiting. A call that is under way ends with its worker."""
        if worker := self._leave():
            if self._is_busy:
                worker.end()
            worker.call("end", seconds=self._seconds, owner=self._owner)
            self._pool.give_back(worker)

    def _leave(self) -> Worker | None:
        with self._lock:
            worker, self._worker = self._worker, None
        return worker


class UserEnv:
    def __init__(
        self, envs: UserEnvs, columns: Mapping[str, Any], seed: int, earlier_reset: threading.Event | None
    ) -> None:
        """`earlier_reset` is that of the episode before it."""
        self._envs = envs
        self._settings = envs.settings
        self._columns = {name: for_worker(name, cell) for name, cell in columns.items()}
        self._seed = seed
        self._earlier_reset = earlier_reset
        self._has_state = bool(envs.settings.factory)  # which would be lost with its session
        self._session: _RemoteSession | None = None
        self._is_closed = False
        self.has_reset = threading.Event()

    def reset(self) -> CallResult:
        try:
            return self._reset_in_turn() if self._has_state else CallResult("ok")
        finally:
            self.has_reset.set()

    def _reset_in_turn(self) -> CallResult:
        """The first resets go alone. If one has moved a global on, each further worker would repeat its task."""
        envs = self._envs
        if self._earlier_reset and envs.resets_in_order is not False:
            self._earlier_reset.wait()
        if envs.resets_in_order is False:
            self.has_reset.set()
        began = self._ask("reset")
        if envs.resets_in_order is None:
            name = self._session.call("moved_on") if self._session else began
            if isinstance(name, str):
                if name:
                    envs.pool.resize(1, f"`reset` may draw its tasks from the global {name}")
                envs.resets_in_order = bool(name)
        return self._ending_if_failed(began)

    def _ending_if_failed(self, result: CallResult) -> CallResult:
        if result.outcome != "ok" and self._session:
            self._session.end()
        return result

    def step(self, reply: ParsedReply) -> Step:
        started = time.monotonic()
        return replace(self._answer(reply), seconds=time.monotonic() - started)

    def _answer(self, reply: ParsedReply) -> Step:
        if reply.calls:
            return self._run_calls(reply.calls)
        if not self._envs.description.has_step:
            return Step(done=True)
        result = self._ending_if_failed(self._ask("step", reply.text.removeprefix(" ")))
        if result.outcome != "ok":
            return Step(failure=result)
        observation = [{"role": "user", "content": result.text}] if result.text or not result.done else []
        return Step(observation, result.reward, result.done)

    def finish(self) -> CallResult:
        taken = self._ask("snapshot") if self._has_state and self._envs.takes_snapshots else CallResult("ok")
        scored = self._ask("get_reward") if self._has_state and taken.outcome == "ok" else taken
        closed = self._session.end() if self._session else scored
        return closed if scored.outcome == "ok" and closed.outcome != "ok" else replace(scored, snapshot=taken.snapshot)

    def close(self) -> None:
        self._is_closed = True
        self.has_reset.set()
        if self._session:
            self._session.abandon()

    def _run_calls(self, calls: list[Call]) -> Step:
        """In order, since one may depend on what another has changed."""
        most = self._settings.max_calls_per_turn
        records: list[CallRecord] = []
        failure = None
        for call in calls[:most]:
            started = time.monotonic()
            result = self._run(call)
            records.append(CallRecord(call, result, time.monotonic() - started))
            has_lost_state = self._has_state and self._session is not None and not self._session.is_open
            if result.outcome == "unavailable" or has_lost_state:
                failure = self._ending_if_failed(result)
                break
        if len(calls) > most and not failure:
            refusal = CallResult("rejected", f"Error: only the first {most} call(s) of a reply are run")
            records.append(CallRecord(calls[most], refusal, 0.0))
        observation = [
            {"role": "tool", "name": record.call.name, "tool_call_id": record.call.id, "content": record.result.text}
            for record in records
        ]
        reward = sum(record.result.reward for record in records)
        return Step(observation, reward, done=failure is not None, calls=records, failure=failure)

    def _run(self, call: Call) -> CallResult:
        names = self._envs.tool_names
        if call.problem:
            return CallResult("malformed", f"Error: the call cannot be read: {call.problem:.200}")
        if call.name not in names:
            return CallResult(
                "malformed", f"Error: there is no tool {call.name[:_LONGEST_NAME]}. Use: {', '.join(names)}"
            )
        try:
            arguments = self._envs.arguments[call.name].converted(call.arguments)
        except ValueError as error:
            return CallResult("malformed", f"Error: {call.name}: {error!s:.500}")
        return self._ask("call", call.name, arguments)

    def call_as_verl(
        self, call: Call, calls: list[Call], state: dict[str, Any], fields: dict[str, Any]
    ) -> VerlResult | CallResult:
        """The arguments go unchecked. If the tool fails on some that its schema rules out, the model is at fault."""
        answer: VerlResult | CallResult = self._ask("call_as_verl", call, calls, state, fields)
        if isinstance(answer, VerlResult) and answer.result.outcome != "ok" and not self._fits_schema(call):
            return replace(answer, result=replace(answer.result, outcome="malformed"))
        return answer

    def _fits_schema(self, call: Call) -> bool:
        with suppress(ValueError):
            arguments = self._envs.arguments[call.name]
            return isinstance(call.arguments, dict) and arguments.converted(call.arguments) == call.arguments
        return False

    def _ask(self, method: str, *arguments: Any) -> CallResult:
        if self._is_closed:
            return CallResult("crash", "Error: the episode has been ended")
        if self._session is None or not self._session.is_open:
            if self._session:
                self._seed = (self._seed + 1) % 2**32  # the same draws could bring the same hang
            self._session = _RemoteSession(self._envs)
            if self._is_closed:
                self._session.abandon()
            started = self._session.open(self._columns, self._seed, self._envs.description)
            if started.outcome != "ok":
                self._session.end()
                return replace(started, outcome="timeout" if started.outcome == "timeout" else "unavailable")
        answer: Any = self._session.ask(method, *arguments)
        if isinstance(answer, VerlResult):
            answer = replace(answer, result=_with_markers(answer.result))
        result: CallResult = _with_markers(answer) if isinstance(answer, CallResult) else answer
        return result


def for_worker(column: str, cell: Any) -> Any:
    if column == "prompt" and isinstance(cell, list) and Conversation(cell).images:
        return list(map(images.with_files, cell))
    return images.as_files(cell) if column in IMAGE_COLUMNS else cell


def _with_markers(result: CallResult) -> CallResult:
    """Where a cut in the text has taken an image's place, they all come first."""
    text = images.without_keys(result.text)  # no text calls up an image
    if not result.images:
        return replace(result, text=text)
    try:
        markers = [images.marker(images.add(file)) for file in result.images]
    except InputError as error:
        return CallResult("error", f"Error: {error}")
    pieces = text.split(IMAGE)
    if len(pieces) != len(markers) + 1:
        pieces = [*[""] * len(markers), "".join(pieces)]
    return replace(result, text="".join(map(str.__add__, pieces, [*markers, ""])), images=())
