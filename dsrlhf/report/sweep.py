"""Compares runs: which of them can share an axis, how they rank on held-out data, and the settings that differ."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from dsrlhf.eval.summary import Z_95, mean_interval
from dsrlhf.report.record import Record, series
from dsrlhf.run.guard.history import INDEPENDENT, VAL_TEACHER_KL

# By stage: the first that a run has is the one that it is ranked by.
_MEASURES = {
    "ppo": {INDEPENDENT: "independent reward", "val/score": "reward", VAL_TEACHER_KL: "KL to the teacher"},
    "sft": {"val/loss": "loss"},
    "rm": {"val/accuracy": "accuracy"},
    "dpo": {"val/accuracy": "accuracy"},
    "kto": {"val/auc": "AUC"},
}
_LOWER_IS_BETTER = ("val/loss", VAL_TEACHER_KL)
# The beginnings of the keys that decide what a figure means.
_DATA = ("data.", "env.")
_TRAINING = ("data.train_files", "data.train_weights", "data.max_train_rows")
_INDEPENDENT = "reward.validation."
_TEACHER = "teacher.model"
# The ends of those among them that change no score. Length penalties apply after it.
_IMMATERIAL = (
    *("workers", "concurrency", "retries", "timeout_seconds", "cache", "lockstep", "agent_host"),
    *("max_failure_share", "missing_eos_penalty", "overlong_buffer", "overlong_penalty"),
    *("batch_size", "batch_ramp_steps", "shuffle", "drop_last", "packing", "cache_dir", "fetch_images"),
)
_SAMPLING = ("rollout.val_", "rollout.temperature", "rollout.top_", "rollout.max_new_tokens", "rollout.stop")
_NAMES = ("trainer.output_dir", "trainer.experiment_name")  # they differ in any sweep


class Standing(NamedTuple):
    """At a run's last validation that was not rolled back."""

    record: Record
    step: int
    value: float
    interval: tuple[float, float] | None  # 95%

    @property
    def margin(self) -> float | None:
        return None if self.interval is None else (self.interval[1] - self.interval[0]) / 2

    def is_clearly_apart(self, other: "Standing") -> bool | None:
        """As if they had been validated on different prompts, which errs towards no. None without intervals."""
        if self.margin is None or other.margin is None:
            return None
        return abs(self.value - other.value) > math.hypot(self.margin, other.margin)


class Ranking(NamedTuple):
    measure: str
    standings: list[Standing]  # the best first
    settings: dict[str, list[str]]  # those that differ, with a value for each standing

    @property
    def samples_differently(self) -> bool:
        return any(key.startswith(_SAMPLING) for key in self.settings)

    @property
    def headline(self) -> str:
        best, *others = self.standings
        if not others:
            return f"No other run has the held-out data and the reward of {best.record.name}."
        if tied := [one.record.name for one in others if one.value == best.value]:
            return f"{best.record.name} ties with {', '.join(tied)} for the best {self.measure}."
        near = [one.record.name for one in others if best.is_clearly_apart(one) is False]
        claim = f"{best.record.name} has the best {self.measure}"
        if near:
            return f"{claim}, but is not clearly ahead of {', '.join(near)}."
        return f"{claim}, and is clearly ahead." if all(map(best.is_clearly_apart, others)) else f"{claim}."


def _decided_by(record: Record, is_relevant: Callable[[str], bool]) -> frozenset[tuple[str, str]]:
    """Files and models count by their contents, where the run has recorded those."""
    values = record.settings | (record.status.get("inputs") or {})
    relevant = (key for key, value in values.items() if value and is_relevant(key) and not key.endswith(_IMMATERIAL))
    return frozenset((key, str(values[key])) for key in relevant)


def _task(record: Record) -> frozenset[tuple[str, str]]:
    if record.evaluation and record.stage == "eval":
        return frozenset({("its prompts, sampling or scorer", record.evaluation.summary.identity)})
    return _decided_by(record, lambda key: key.startswith((*_DATA, "reward.", _TEACHER)))


def _grouped(records: Iterable[Record], key: Callable[[Record], Hashable]) -> list[list[Record]]:
    groups: dict[Hashable, list[Record]] = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return list(groups.values())


def comparable(records: Sequence[Record]) -> list[list[Record]]:
    """Runs of one stage, in groups with the same rewards and data."""
    return _grouped(records, _task)


def what_sets_apart(records: Sequence[Record]) -> list[str]:
    """The keys by which `comparable` divides them."""
    tasks = list(map(_task, records))
    return sorted({key for key, _ in frozenset.union(*tasks) - frozenset.intersection(*tasks)})


def _validations(record: Record, name: str) -> list[tuple[float, float]]:
    """A run that went back to its start has that validation in an abandoned row."""
    return record.series(name) or [point for point in series(chain(*record.abandoned), name) if not point[0]]


def _measure(record: Record) -> str | None:
    if record.stage == "eval":
        figures = record.evaluation.summary.models[-1].figures if record.evaluation else {}
        return next((name for name in ("accuracy", "score") if name in figures), None)
    name = next((name for name in _MEASURES[record.stage] if _validations(record, name)), None)
    last = next((row[name] for row in reversed(record.rows) if name in row), 0) if name else 0
    return name if math.isfinite(last) else None


def _yardstick(record: Record) -> Hashable:
    """Runs that trained on other data, or against other rewards, can still be held to the same one."""
    name = _measure(record)
    if record.stage == "eval":
        return name, _task(record)
    scorers = {INDEPENDENT: (_INDEPENDENT,), "val/score": ("reward.",), VAL_TEACHER_KL: (_TEACHER,)}
    reference = ("model.path", "ref.model.path") if record.stage in ("dpo", "kto") else ()  # their rewards are from it
    keys = (*_DATA, *scorers.get(name or "", ()), *reference)
    return record.stage, name, _decided_by(record, lambda key: key.startswith(keys) and not key.startswith(_TRAINING))


def _standing(record: Record, name: str) -> Standing:
    if record.evaluation and record.stage == "eval":
        value, low, high, _ = record.evaluation.summary.models[-1].figures[name]
        return Standing(record, 0, value, None if low is None or high is None else (low, high))
    step, value = _validations(record, name)[-1]
    interval = None
    if error := dict(_validations(record, f"{name}_stderr")).get(step):  # 0 would claim too much
        interval = (value - Z_95 * error, value + Z_95 * error)
    elif name == "val/accuracy" and (pairs := len(record.table("validation", int(step)))):
        right = round(value * pairs)
        _, low, high, _ = mean_interval([1] * right + [0] * (pairs - right), (0, 1))
        interval = (low or 0, high or 0)
    return Standing(record, int(step), value, interval)


def rankings(pipelines: Sequence[Sequence[Record]]) -> list[Ranking]:
    """Of their last stages, the largest first. A run whose last validation is missing or not finite is in none."""
    settings = {stages[-1].folder: _with_earlier_stages(stages) for stages in pipelines}
    found = []
    for group in _grouped(filter(_measure, (stages[-1] for stages in pipelines)), _yardstick):
        name, stage = str(_measure(group[0])), group[0].stage
        standings = [_standing(record, name) for record in group]
        standings.sort(key=lambda one: one.value, reverse=name not in _LOWER_IS_BETTER)
        differing, _ = settings_of([settings[one.record.folder] for one in standings])
        measure = name if stage == "eval" else f"held-out {_MEASURES[stage][name]}"
        columns = {key: row for key, row in differing.items() if not key.endswith(_NAMES)}
        found.append(Ranking(measure, standings, columns))
    return sorted(found, key=lambda ranking: -len(ranking.standings))


def _with_earlier_stages(stages: Sequence[Record]) -> dict[str, Any]:
    earlier = {f"{record.stage}.{key}": value for record in stages[:-1] for key, value in record.settings.items()}
    return earlier | stages[-1].settings


def settings_of(runs: Sequence[dict[str, Any]]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Those that differ, with each run's value, and those that are shared."""

    def shown(value: object) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value or "")

    keys = dict.fromkeys(key for settings in runs for key, value in settings.items() if value)
    rows = {key: [shown(settings.get(key)) for settings in runs] for key in keys}
    differing = {key: row for key, row in rows.items() if len(set(row)) > 1}
    return differing, {key: row[0] for key, row in rows.items() if key not in differing}
