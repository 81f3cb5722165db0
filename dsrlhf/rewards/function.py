"""A user's reward function, named as FILE.py:NAME or handed over by a script."""

import asyncio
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
from dsrlhf.rewards.time_limit import BATCH_SECONDS, SAMPLE_SECONDS, Late, time_limit, too_slow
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
        self._label, self._file = f"{key}={spec}", Path(file).resolve()
        if file == CALLABLE and (function is None or workers):
            why = f"cannot run in workers. Remove {key.removesuffix('function')}workers"
            why = why if workers else "came from a script. Run that script again, or name the function as FILE.py:NAME"
            raise InputError(f"{self._label} {why}.")
        self._state = OwnState()
        with self._state.entered():
            self._function = import_function(self._file, name, self._label) if function is None else function
        self._is_async = _is_async(self._function)
        self._concurrency = concurrency
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # which is then not the thread's own
        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = {p.name for p in named}
        self._per_sample = "solution_str" in self._names and "responses" not in self._names
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            self._names |= set(_VERL if self._per_sample else _TEXTS)
        self._required = {p.name for p in named if p.default is p.empty}
        if "responses" not in self._names and not self._per_sample:
            raise InputError(
                f"{self._label} takes no `responses`. Declare it as {name}(prompts, responses) or, per sample, as "
                f"{name}({', '.join(_VERL)})."
            )
        self._seconds = seconds or (SAMPLE_SECONDS if self._per_sample else BATCH_SECONDS)
        needs_workers = self._per_sample and not self._is_async and function is None
        self._count = workers or (min(cores_per_rank(), 8) if needs_workers else 0)
        load = partial(FunctionReward, spec, key, seconds=self._seconds, concurrency=concurrency)
        self._workers = Workers(load, self._label, self._count)

    @property
    def takes_whole_batch(self) -> bool:
        """It may compare responses, unless its settings split the batch anyway."""
        return not self._per_sample and not self._count

    @property
    def columns(self) -> frozenset[str]:
        """The data columns that it reads."""
        return frozenset(self._names - {*_TEXTS, "solution_str"}) | (
            GROUND_TRUTH_COLUMNS if "ground_truth" in self._names else set()
        )

    def check_columns(self, file: object, present: Collection[str]) -> None:
        offered = {*present, *_TEXTS, *(["ground_truth"] if "reward_model" in present else [])}
        if missing := sorted(self._required - offered - set(_VERL if self._per_sample else ())):
            raise InputError(
                f"{self._label} takes `{missing[0]}`, but {file} has no such column. It has: {', '.join(present)}."
            )

    def __call__(self, samples: Sequence[Sample]) -> Scores:
        if not self._count:
            return self.call_here(samples)
        size = max(math.ceil(len(samples) / self._count), 1)
        seconds = self._seconds
        if self._per_sample and self._is_async:
            seconds = (seconds + 1) * math.ceil(size / self._concurrency)  # the worker times each call
        elif self._per_sample:
            size = 1
        tasks = [samples[at : at + size] for at in range(0, len(samples), size)]
        return Scores.joined(self._workers.map(tasks, seconds))

    def close(self) -> None:
        self._workers.close()
        with suppress(Late):  # a task that the time limit cut short raises it again
            self._runner.close()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def _results(self, samples: Sequence[Sample], renew: Callable[[], None]) -> Any:
        """`renew` starts the time limit anew."""
        rows = [
            {**sample.columns, "prompts": sample.prompt.last_user_text, "responses": sample.response}
            | ({} if (truth := ground_truth(sample.columns)) is None else {"ground_truth": truth})
            for sample in samples
        ]
        given = [name for name in self._names if name in self._required or any(name in row for row in rows)]
        if not self._per_sample:
            return self._awaited(self._function(**{name: [row.get(name) for row in rows] for name in given}))
        calls = [{name: row.get(name) for name in given} | {"solution_str": row["responses"]} for row in rows]
        if self._is_async:
            return self._awaited(self._at_once(calls, renew))
        results = []
        for arguments in calls:
            renew()
            results.append(self._awaited(self._function(**arguments)))
        return results

    def _awaited(self, returned: Any) -> Any:
        """On one loop for the whole run, to which the function may tie a session or a semaphore."""
        return self._runner.get_loop().run_until_complete(returned) if inspect.isawaitable(returned) else returned

    async def _at_once(self, calls: Sequence[dict[str, Any]], renew: Callable[[], None]) -> list[Any]:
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


def _is_async(function: Callable[..., Any]) -> bool:
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) else None
