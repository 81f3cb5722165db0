"""A user's reward function, named as FILE.py:NAME or handed over by a script."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dsrlhf.config.reward_sections import CALLABLE
from dsrlhf.errors import InputError
from dsrlhf.node import cores_per_rank
from dsrlhf.own_state import OwnState
from dsrlhf.rewards.reward import GROUND_TRUTH_COLUMNS, Sample, Scores, ground_truth
from dsrlhf.rewards.time_limit import BATCH_SECONDS, SAMPLE_SECONDS, TimeLimitExceeded, time_limit, too_slow
from dsrlhf.rewards.workers import Workers
from dsrlhf.user_code import describe_error, import_function

_TEXTS = ("prompts", "responses")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")  # None where the data lacks them


class FunctionReward:
    """Batched, with `responses`; or per sample as in verl, with `solution_str`."""

    def __init__(
        self,
        spec: str,
        key: str = "reward.function",
        workers: int | None = None,
        seconds: float | None = None,
        function: Callable[..., Any] | None = None,
        concurrency: int = 128,
    ) -> None:
        file, _, name = spec.rpartition(":")
        self.callable = function  # if a script gave it
        self._label = f"{key}={spec}"
        self._file = Path(file).resolve()
        if file == CALLABLE and workers:
            raise InputError(f"{self._label} cannot run in workers. Remove {key.removesuffix('function')}workers.")
        if file == CALLABLE and function is None:
            raise InputError(
                f"{self._label} came from a script. Run that script again, or name the function as FILE.py:NAME."
            )
        self._state = OwnState()
        with self._state.entered():
            self._function = import_function(self._file, name, self._label) if function is None else function
        self._is_async = _is_async(self._function)
        self._concurrency = concurrency
        self._runner = _new_runner()

        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._parameters = {p.name for p in named}
        self._per_sample = "solution_str" in self._parameters and "responses" not in self._parameters
        self.takes_every_column = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if self.takes_every_column:
            self._parameters |= set(_VERL if self._per_sample else _TEXTS)
        self._required = {p.name for p in named if p.default is p.empty}
        if "responses" not in self._parameters and not self._per_sample:
            raise InputError(
                f"{self._label} takes no `responses`. Declare it as {name}(prompts, responses) or, per sample, as "
                f"{name}({', '.join(_VERL)})."
            )

        self._seconds = seconds or (SAMPLE_SECONDS if self._per_sample else BATCH_SECONDS)
        needs_workers = self._per_sample and not self._is_async and function is None
        self._worker_count = workers or (min(cores_per_rank(), 8) if needs_workers else 0)
        self._load = partial(FunctionReward, spec, key, seconds=self._seconds, concurrency=concurrency)
        self._workers = Workers(self._load, self._label, self._worker_count)
        # A batched function may compare responses, so it gets them all, unless `workers` splits the batch anyway.
        self.takes_whole_batch = not self._per_sample and not self._worker_count

    def in_worker(self) -> "FunctionReward":
        """For a caller outside the main thread, which could not interrupt it. A script's function has to stay here."""
        if self._worker_count or self.callable:
            return self
        moved = copy.copy(self)
        moved._worker_count = 1
        moved._workers = Workers(self._load, self._label, 1)
        moved._runner = _new_runner()
        return moved

    @property
    def columns(self) -> frozenset[str]:
        """The data columns that it names."""
        columns = frozenset(self._parameters - {*_TEXTS, "solution_str"})
        if "ground_truth" in self._parameters:
            columns |= GROUND_TRUTH_COLUMNS
        return columns

    def check_columns(self, file: object, present: Collection[str]) -> None:
        offered = {*present, *_TEXTS, "messages"}
        if "reward_model" in present:
            offered.add("ground_truth")
        if self._per_sample:
            offered.update(_VERL)
        if missing := sorted(self._required - offered):
            raise InputError(
                f"{self._label} takes `{missing[0]}`, but {file} has no such column. It has: {', '.join(present)}."
            )

    def __call__(self, samples: Sequence[Sample]) -> Scores:
        if not self._worker_count:
            return self.call_here(samples)
        size = max(math.ceil(len(samples) / self._worker_count), 1)
        seconds = self._seconds
        if self._per_sample and self._is_async:
            seconds = (seconds + 1) * math.ceil(size / self._concurrency)  # the worker times each call
        elif self._per_sample:
            size = 1
        tasks = [samples[at : at + size] for at in range(0, len(samples), size)]
        return Scores.joined(self._workers.map(tasks, seconds))

    def close(self) -> None:
        self._workers.close()
        with suppress(TimeLimitExceeded):  # a task that the time limit cut short raises it again
            self._runner.close()
        self._runner = _new_runner()

    def _results(self, samples: Sequence[Sample], renew: Callable[[], None]) -> Any:
        """Calls the function. `renew` restarts the time limit."""
        rows = [_available_arguments(sample) for sample in samples]
        given = [name for name in self._parameters if name in self._required or any(name in row for row in rows)]
        if self.takes_every_column:
            given = list(dict.fromkeys([*given, *(name for sample in samples for name in sample.columns)]))
        if not self._per_sample:
            return self._awaited(self._function(**{name: [row.get(name) for row in rows] for name in given}))
        calls = [
            {name: row.get(name) for name in given} | {"solution_str": sample.episode_text or sample.response}
            for row, sample in zip(rows, samples, strict=True)
        ]
        if self._is_async:
            return self._awaited(self._call_concurrently(calls, renew))
        results = []
        for arguments in calls:
            renew()
            results.append(self._awaited(self._function(**arguments)))
        return results

    def _awaited(self, returned: Any) -> Any:
        """On one loop for the whole run, to which the function may tie a session or a semaphore."""
        return self._runner.get_loop().run_until_complete(returned) if inspect.isawaitable(returned) else returned

    async def _call_concurrently(self, calls: Sequence[dict[str, Any]], renew: Callable[[], None]) -> list[Any]:
        slots = asyncio.Semaphore(self._concurrency)

        async def call(arguments: dict[str, Any]) -> Any:
            async with slots:
                renew()
                limit = asyncio.timeout(self._seconds)
                try:
                    async with limit:
                        return await self._function(**arguments)
                except TimeoutError:
                    if limit.expired():
                        raise _TooSlow(too_slow(self._label, self._seconds, arguments["solution_str"])) from None
                    raise
                finally:
                    renew()

        return await asyncio.gather(*map(call, calls))

    def call_here(self, samples: Sequence[Sample]) -> Scores:
        """Scores in this process, which may be a worker."""
        with self._state.entered(), time_limit(self._seconds, self._label) as renew:
            try:
                returned = self._results(samples, renew)
                is_many = hasattr(returned, "__iter__") and not isinstance(returned, Mapping | str)
                results = [*returned] if is_many else None
            except _TooSlow as late:
                raise late.args[0] from None
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                raise InputError(f"{self._label} raised {self._describe(error)}") from None
        if results is None or len(results) != len(samples):
            found = f"{returned!r:.60}" if results is None else f"{len(results)} result(s)"
            raise InputError(f"{self._label} returned {found} for {len(samples)} responses. Return one for each.")
        return self._scores(results, samples)

    def _scores(self, results: Sequence[Any], samples: Sequence[Sample]) -> Scores:
        """Each result is a number, or a dict with `score`, whose other numbers become components."""
        parts = [dict(result) if isinstance(result, Mapping) else {"score": result} for result in results]
        total = []
        for part, result, sample in zip(parts, results, samples, strict=True):
            if (score := _number(part.pop("score", None))) is None:
                raise InputError(
                    f"{self._label} returned {result!r:.60} for the response {sample.response!r:.60}. "
                    "Return a finite number, or a dict with one under `score`."
                )
            total.append(score)
        names = dict.fromkeys(name for part in parts for name, value in part.items() if _number(value) is not None)
        return Scores(total, {str(name): [_number(part.get(name)) for part in parts] for name in names})

    def _describe(self, error: BaseException) -> str:
        file = getattr(getattr(self.callable, "__code__", None), "co_filename", str(self._file))
        return describe_error(error, file)


class _TooSlow(Exception):
    """Carries the message past the handler for the function's own errors."""


def _available_arguments(sample: Sample) -> dict[str, Any]:
    arguments = {
        "messages": sample.conversation.messages,  # unless the data has a column of that name
        **sample.columns,
        "prompts": sample.prompt.last_user_text,
        "responses": sample.response,
    }
    if (truth := ground_truth(sample.columns)) is not None:
        arguments["ground_truth"] = truth
    return arguments


def _new_runner() -> asyncio.Runner:
    """With a loop factory, the runner leaves the thread's current event loop as it is."""
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


def _is_async(function: Callable[..., Any]) -> bool:
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) else None
