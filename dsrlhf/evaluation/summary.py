"""An evaluation's figures, each with its interval, and the files that hold them."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from dsrlhf.config.eval_section import EvalSettings
from dsrlhf.data.tables import read_rows, write_table
from dsrlhf.errors import InputError
from dsrlhf.evaluation.answers import Answer, Match, Task
from dsrlhf.evaluation.statistics import Estimate, mean_interval, pass_at_k
from dsrlhf.files import replace_text, writing

FORMAT_VERSION = 1
SHARES = ("accuracy", "format_rate", "pass@", "win_rate", "cut_short", "orders_agree")  # figures from 0 to 1
_RIGHT_OR_WRONG = ("gsm8k", "math", "exact", "auto")
_MOST_CATEGORIES = 20

R = TypeVar("R", Answer, Match)
Figures = dict[str, Estimate]


class Side(BaseModel):
    """One model, or the comparison of two."""

    name: str
    figures: Figures
    counts: dict[str, int]


class Summary(BaseModel):
    task: str
    marker: str
    identity: str  # of the prompts, the sampling and the marker
    notes: list[str]
    models: list[Side]
    comparison: Side | None  # of the second model with the first
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        file = folder / "summary.json"
        try:
            entries = json.loads(file.read_bytes())
            if entries["format_version"] > FORMAT_VERSION:
                raise InputError(f"{file} is from a newer dsrlhf. Upgrade to use it.")
            return cls.model_validate(entries)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def metrics(self, prefix: str) -> dict[str, float]:
        """Of the last model, and of the comparison."""
        last, versus = self.models[-1], self.comparison.figures if self.comparison else {}
        found = {name: estimate.value for name, estimate in (last.figures | versus).items()} | last.counts
        return {f"{prefix}/{name}": value for name, value in found.items()}


def summarise(
    task: Task, settings: EvalSettings, identity: str, answers: Mapping[str, Sequence[Answer]], matches: Sequence[Match]
) -> Summary:
    scores = {answer.score for of_model in answers.values() for answer in of_model}
    is_accuracy = (settings.rule in _RIGHT_OR_WRONG or settings.threshold is not None) and scores <= {0, 1, None}
    main = "accuracy" if is_accuracy else "score"
    models = [_side(name, of_model, main, settings.n) for name, of_model in answers.items()]
    comparison = _comparison(*answers.values(), matches=matches, main=main) if len(answers) == 2 else None
    (part,) = settings.parts()
    marker = f"the {part.value} rule" if part.kind == "rule" else part.value
    return Summary(
        task=task.name, marker=marker, identity=identity, notes=task.notes, models=models, comparison=comparison
    )


def _by_prompt(values: Iterable[tuple[int, float | None]]) -> list[list[float]]:
    groups: dict[int, list[float]] = defaultdict(list)
    for prompt, value in values:
        if value is not None:
            groups[prompt].append(value)
    return list(groups.values())


def _figure(name: str, values: Iterable[tuple[int, float | None]]) -> Figures:
    """A prompt's samples and turns count as one draw. With no value there is no figure."""
    bounds = None if not name.startswith(SHARES) else (-1.0, 1.0) if name.endswith("_gain") else (0.0, 1.0)
    means = list(map(fmean, _by_prompt(values)))
    if not means:
        return {}
    estimate = mean_interval(means, bounds)
    return {name: estimate._replace(low=max(estimate.low, 0.0)) if name == "length" and estimate.low else estimate}


def _with_breakdown(name: str, records: Sequence[R], value: Callable[[R], float | None]) -> Figures:
    figures = _figure(name, ((record.prompt_id, value(record)) for record in records))
    for labels in ([f"turn_{record.turn}" for record in records], [record.category for record in records]):
        for label in dict.fromkeys(labels) if 1 < len(set(labels)) <= _MOST_CATEGORIES else ():
            own = (record for record, its in zip(records, labels, strict=True) if its == label)
            figures |= _figure(f"{name}/{label}", ((record.prompt_id, value(record)) for record in own))
    return figures


def _measures(main: str) -> dict[str, Callable[[Answer], float | None]]:
    return {
        main: lambda answer: answer.score,
        "format_rate": lambda answer: answer.parts.get("reward/rule/format"),
        "accuracy_in_any_format": lambda answer: answer.parts.get("right_in_any_format"),
        "length": lambda answer: answer.tokens,
        "cut_short": lambda answer: float(answer.finish_reason == "length"),
    }


def _side(name: str, answers: Sequence[Answer], main: str, n: int) -> Side:
    given, measures = [answer for answer in answers if answer.response is not None], _measures(main)
    figures = _with_breakdown(main, given, measures.pop(main))
    marks = _by_prompt((answer.prompt_id, answer.score) for answer in given)
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}) if main == "accuracy" and n > 1 else ():
        chances = (pass_at_k(len(group), int(sum(group)), k) for group in marks if len(group) >= k)
        figures |= _figure(f"pass@{k}", enumerate(chances))
    for figure, measure in measures.items():
        figures |= _figure(figure, ((answer.prompt_id, measure(answer)) for answer in given))
    unreadable = sum(answer.score is None for answer in given)
    counts = {"responses": len(given), "unreadable_verdicts": unreadable, "too_long": len(answers) - len(given)}
    return Side(name=name, figures=figures, counts=counts)


def _comparison(firsts: Sequence[Answer], seconds: Sequence[Answer], *, matches: Sequence[Match], main: str) -> Side:
    figures = _with_breakdown("win_rate", matches, lambda match: match.win)
    pairs = [(a, b) for a, b in zip(firsts, seconds, strict=True) if a.response is not None and b.response is not None]
    for name, measure in _measures(main).items():
        both = ((a.prompt_id, measure(a), measure(b)) for a, b in pairs)
        figures |= _figure(f"{name}_gain", ((p, b - a) for p, a, b in both if a is not None and b is not None))
    figures |= _figure("orders_agree", ((match.prompt_id, match.orders_agree) for match in matches))
    outcomes = {"wins": 1, "ties": 0.5, "losses": 0, "unreadable_verdicts": None}
    counts = {name: sum(match.win == win for match in matches) for name, win in outcomes.items()}
    return Side(name="comparison", figures=figures, counts=counts)


def write_results(
    folder: Path, summary: Summary, answers: Mapping[str, Sequence[Answer]], matches: Sequence[Match]
) -> None:
    """The summary goes last, so a folder that has one is whole."""
    rows: list[dict[str, Any]] = [{"model": name, **a.row()} for name, of_model in answers.items() for a in of_model]
    with writing(folder):
        for name in ("summary.json", "comparisons.parquet"):
            (folder / name).unlink(missing_ok=True)
        write_table(folder / "responses.parquet", rows)
        if matches:
            write_table(folder / "comparisons.parquet", list(map(asdict, matches)))
    entries = summary.model_dump()
    for side in filter(None, (*entries["models"], entries["comparison"])):
        side["figures"] = {name: Estimate(*estimate)._asdict() for name, estimate in side["figures"].items()}
    replace_text(folder / "summary.json", json.dumps(entries, indent=2))


def read_answers(folder: Path) -> dict[str, list[Answer]]:
    answers: dict[str, list[Answer]] = defaultdict(list)
    for row in read_rows([folder / "responses.parquet"]):
        answers[row.values["model"]].append(Answer.of_row(row.values))
    return answers
