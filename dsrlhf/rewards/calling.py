"""Users' reward functions, in the process that holds them. Each pool of workers imports this, so it imports little."""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from dsrlhf.data.images import opened
from dsrlhf.data.rows import IMAGE_COLUMNS
from dsrlhf.data.user_fingerprint import values_fingerprint
from dsrlhf.errors import InputError
from dsrlhf.user_code import describe_error, function_in, import_file, import_module, seed_libraries
from dsrlhf.workers.serving import Program, awaited

Numbers = dict[str, float]  # of one response: its `score`, and any components
LOGGERS = ("log_metric", "log_extra")  # TRL's
WITH_TURNS = ("prompt", "prompts", "messages", "completions")  # the arguments that may hold them


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # by **kwargs
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return cls(
            frozenset(p.name for p in named),
            frozenset(p.name for p in named if p.default is p.empty),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
            any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__))),
        )


class Loaded(NamedTuple):
    """What the trainer must know of a function."""

    signature: Signature
    file: str = ""  # that was imported for it
    values: str = ""  # a fingerprint of the globals that it reads


class Results(NamedTuple):
    """Of one call."""

    numbers: list[Numbers]  # a score is NaN where the function does not apply
    extras: dict[str, list[str | None]]


class _Log:
    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[str | None]] = defaultdict(list)

    def log_metric(self, name: str, value: Any) -> None:
        if math.isfinite(number := float(value)):
            self.metrics["logged_score" if name == "score" else str(name)].append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        # A table cannot hold half a surrogate pair.
        texts = (None if value is None else str(value).encode(errors="replace").decode() for value in values)
        self.extras[str(column)].extend(texts)


class FunctionProgram(Program):
    """The functions of one file, which share its globals. They go by their label, which is for messages too."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], file: str) -> None:
        self._functions = functions
        self._file = file

    @classmethod
    def imported(cls, source: Path | str, names: Mapping[str, str]) -> Self:
        """`source` is a file, or a module's name."""
        first = next(iter(names))
        module = import_file(source, first) if isinstance(source, Path) else import_module(source, first)
        functions = {label: function_in(module, name, label) for label, name in names.items()}
        return cls(functions, getattr(module, "__file__", None) or "")

    async def describe(self) -> dict[str, Loaded]:
        return {
            label: Loaded(Signature.of(function), self._file, values_fingerprint(function))
            for label, function in self._functions.items()
        }

    async def score(
        self,
        label: str,
        arguments: dict[str, Any],
        responses: list[str] | str,
        seed: int | None,
        loggers: Iterable[str] = (),
    ) -> Results:
        """`responses` is a list if the function is batched. `loggers` are those of `LOGGERS` that it takes."""
        if seed is not None:
            seed_libraries(seed)
        log = _Log()
        arguments |= opened({name: arguments[name] for name in (*IMAGE_COLUMNS, *WITH_TURNS) if name in arguments}, {})
        try:
            returned = await awaited(
                self._functions[label](**arguments | {name: getattr(log, name) for name in loggers})
            )
            is_many = hasattr(returned, "__iter__") and not isinstance(returned, Mapping | str)
            results = [returned] if isinstance(responses, str) else [*returned] if is_many else None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise InputError(f"{label} raised {describe_error(error, self._file)}") from None
        is_batched = not isinstance(responses, str)
        responses = [responses] if isinstance(responses, str) else responses
        if results is None or len(results) != len(responses):
            found = f"{returned!r:.60}" if results is None else f"{len(results)} result(s)"
            raise InputError(f"{label} returned {found} for {len(responses)} responses. Return one for each.")
        for column, texts in log.extras.items():
            if len(texts) != len(responses):
                raise InputError(
                    f"{label} gave log_extra {len(texts)} value(s) of {column!r:.60} for {len(responses)} responses. "
                    "Give one for each."
                )
        logged = {name: fmean(values) for name, values in log.metrics.items()}
        numbers = [logged | _numbers(label, *pair, is_batched) for pair in zip(results, responses, strict=True)]
        return Results(numbers, dict(log.extras))


def _numbers(label: str, result: Any, response: str, may_be_none: bool) -> Numbers:
    """A result is a number, or a dict with `score`. From a per-sample function, None is a forgotten `return`."""
    parts = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(name): number for name, value in parts.items() if (number := _number(value)) is not None}
    if may_be_none and parts.get("score", 0) is None:
        numbers["score"] = math.nan
    if "score" not in numbers:
        raise InputError(
            f"{label} returned {result!r:.60} for the response {response!r:.60}. Return a finite number, or a dict "
            f"with one under `score`{', or None where it does not apply' * may_be_none}."
        )
    return numbers


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) else None
