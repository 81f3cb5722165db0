"""Reads a run's folder: its status, settings, events and metrics. The run may be in progress or have failed."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from dsrlhf.algorithms.advantages import ESTIMATORS
from dsrlhf.config.guard import PPOGuardSettings
from dsrlhf.config.stages import STAGES
from dsrlhf.config.syntax import read_yaml
from dsrlhf.data.tables import read_rows
from dsrlhf.errors import InputError
from dsrlhf.eval.summary import Summary
from dsrlhf.redaction import redact, redact_addresses
from dsrlhf.run.folder import PIPELINE, Responses, responses_file
from dsrlhf.run.guard.events import RETURNS, Event, pending_ending
from dsrlhf.run.guard.history import SCORE, TEACHER_KL, History, Row, lineage
from dsrlhf.run.journal import Journal

Series = list[tuple[float, float]]  # steps and values
_SWEEP_DEPTH = 4  # folders


# Those of the guard's settings that the report, or a rule that it asks, depends on.
_THRESHOLDS = (
    "window",
    "kl_floor",
    "kl_limit",
    "kl_sequence_limit",
    "fall_share",
    "fall_noise",
    "hacking_share",
    "min_distinct_share",
    "length_correlation_limit",
)


def series(rows: Iterable[Row], name: str) -> Series:
    """A metric's finite values. One measured before training, such as val_start/loss for val/loss, is at step 0."""
    group, _, rest = name.partition("/")
    points: list[tuple[float, float | None]] = []
    for row in rows:
        points.append((0, row.get(f"{group}_start/{rest}")))
        points.append((row["step"], row.get(name)))
    return [(step, value) for step, value in points if value is not None and math.isfinite(value)]


def has_score(row: dict[str, Any]) -> bool:
    """An episode whose environment failed has no score, and must not count as a low one."""
    return row.get("score") is not None and not math.isnan(row["score"])


def is_overlapped(row: Row) -> bool:
    """Whether generation overlapped training. It can vary, as a run may resume with another rollout.max_staleness."""
    return "timing_s/wait_for_sampler" in row or "timing_s/wait_for_trainer" in row


def is_undone(step: float, attempt: float, returns: Iterable[Event]) -> bool:
    """Whether the run has since gone back to a checkpoint from before that step."""
    return any(event.to_step is not None and event.to_step < step and event.attempt >= attempt for event in returns)


class StoredEvaluation(NamedTuple):
    folder: Path
    summary: Summary


@dataclass(frozen=True)
class Record:
    folder: Path
    name: str
    status: dict[str, Any]
    settings: dict[str, Any]  # by dotted key; values are strings, as in config.yaml
    guard: PPOGuardSettings  # the run's own thresholds
    events: list[Event]
    rows: list[Row]  # the metrics of the steps that led to the current weights
    abandoned: list[list[Row]]  # the metrics of the steps that were rolled back, by attempt

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        journal = Journal(folder)
        config = folder / "config.yaml"
        events = journal.events() if journal.events_file.exists() else []
        all_rows = journal.rows() if journal.metrics_file.exists() else []
        returns = [event for event in events if event.action in RETURNS]
        rows = [row for row in lineage(all_rows) if not is_undone(row["step"], row.get("attempt", 0), returns)]
        kept = set(map(id, rows))
        undone = [row for row in all_rows if id(row) not in kept]
        abandoned = [list(group) for _, group in groupby(undone, key=lambda row: row.get("attempt"))]
        settings = redact_addresses(read_yaml(config)) if config.exists() else {}  # earlier releases stored some
        try:
            guard = PPOGuardSettings(**{key: value for key in _THRESHOLDS if (value := settings.get(f"guard.{key}"))})
        except ValueError:
            raise InputError(f"{config} has a guard.* setting that is out of range. Correct it.") from None
        return cls(folder, name, redact(_status(folder)), settings, guard, events, rows, abandoned)

    @property
    def step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def has_finished(self) -> bool:
        """A bare log has no status, and counts as finished."""
        return self.status.get("state") in (None, "finished")

    @property
    def ending(self) -> Event | None:
        """The stop, early or not, after which the run went back to the weights that it exported."""
        return pending_ending(self.events)

    @property
    def was_stopped(self) -> bool:
        """By the guard, for something that went wrong."""
        return self.ending is not None and self.ending.action == "stop"

    @cached_property
    def stage(self) -> str:
        """Inferred from the metrics if there is no status.json."""
        if self.status.get("stage") in STAGES:
            return str(self.status["stage"])
        if not self.rows:
            return "eval"
        if self.series(SCORE) or self.series(TEACHER_KL):
            return "ppo"
        if self.series("train/desirable_reward") or self.series("train/undesirable_reward"):
            return "kto"
        return "rm" if self.series("val/accuracy") else "sft"

    def series(self, name: str) -> Series:
        return series(self.rows, name)

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.series(name)]

    def ends(self, name: str) -> tuple[float, float] | None:
        """A metric's first and last value, if it has two."""
        points = self.series(name)
        return (points[0][1], points[-1][1]) if len(points) > 1 else None

    def sources(self, metric: str) -> list[str]:
        """The data sources for which training or validation logged that metric."""
        pattern = re.compile(f"(?:val/)?source/(.*)/{metric}", re.DOTALL)
        return sorted({match[1] for name in self._metric_names if (match := pattern.fullmatch(name))})

    @property
    def reward_parts(self) -> list[str]:
        """Their metrics, in the attempts that were abandoned too."""
        rows = chain(self.rows, *self.abandoned)
        return sorted({name for row in rows for name in row if name.startswith("reward/")})

    @property
    def has_only_a_teacher(self) -> bool:
        """Whether it distils without a reward. Its responses then all have a score of 0, which means nothing."""
        return TEACHER_KL in self._metric_names and SCORE not in self._metric_names

    @property
    def compares_groups(self) -> bool:
        """Whether a response's advantage comes from the others to its prompt."""
        estimator = ESTIMATORS.get(self.settings.get("algorithm.adv_estimator") or "")
        return estimator is not None and "groups" in estimator.needs

    @cached_property
    def _metric_names(self) -> set[str]:
        return {name for row in self.rows for name in row}

    @cached_property
    def history(self) -> History:
        """The rows as the guard's rules read them."""
        return History(self.rows, in_hindsight=True)

    @cached_property
    def evaluations(self) -> dict[int, Path]:
        """Their folders by step, the latest first, without the steps that were rolled back."""
        if Summary.read(self.folder):
            return {0: self.folder}
        steps = {0, self.step, *(int(step) for step, _ in self.series("eval/responses"))}
        folders = {step: self.folder / "eval" / f"step_{step:06}" for step in sorted(steps, reverse=True)}
        return {step: folder for step, folder in folders.items() if (folder / "summary.json").is_file()}

    @cached_property
    def evaluation(self) -> StoredEvaluation | None:
        """The latest."""
        for folder in self.evaluations.values():
            if summary := Summary.read(folder):
                return StoredEvaluation(folder, summary)
        return None

    def table(
        self, kind: Responses, step: int, columns: Collection[str] | None = None, attempt: int | None = None
    ) -> list[dict[str, Any]]:
        """A step's rollouts or validation, by default of the attempt that was kept. Empty if none can be read."""
        if attempt is None:
            attempt = next((int(row.get("attempt", 0)) for row in reversed(self.rows) if row["step"] == step), 0)
        file = responses_file(self.folder, kind, f"{step:06}", attempt)
        try:
            return [row.values for row in read_rows([file], columns)] if file.exists() else []
        except InputError:
            return []


def _status(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "status.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def find_runs(folder: Path, depth: int = _SWEEP_DEPTH) -> Iterator[list[Path]]:
    """Each run, evaluation or pipeline at or under that folder, as the folders of its stages."""

    def has_results(path: Path) -> bool:
        return "state" in _status(path) or (path / "metrics.jsonl").is_file() or bool(Summary.read(path))

    if has_results(folder):
        yield [folder]
        return
    stages = [folder / stage for stage in (*STAGES, "eval") if has_results(folder / stage)]
    others: list[list[Path]] = []
    if depth and not (folder / PIPELINE).exists():
        inner = sorted((path for path in folder.glob("[!.]*/") if os.access(path, os.X_OK)), key=_in_natural_order)
        others = [run for path in inner if path not in stages for run in find_runs(path, depth - 1)]
    if others:  # then a run with a stage's name is only one more
        yield from [*([stage] for stage in stages), *others]
    elif stages:
        yield stages


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def read_runs(folders: Sequence[Path]) -> tuple[list[list[Record]], list[str]]:
    """The stages of each, and why any could not be read. A sweep's runs keep their names as it grows."""
    runs: dict[Path, tuple[Path, list[Path]]] = {}  # by the real folder, as a link may name one again
    for given in folders:
        if not (found := list(find_runs(given.resolve()))):
            raise InputError(f"{given} holds no run, pipeline or evaluation. Name a folder with metrics.jsonl in it.")
        for stages in found:
            home = stages[0].parent if len(stages) > 1 else stages[0]
            if home.resolve() not in runs or home == home.resolve():
                runs[home.resolve()] = home, stages
    homes = {home for home, _ in runs.values()}
    root = os.path.commonpath([path.parent if path in homes else path for path in map(Path.resolve, folders)])
    records, errors = [], []
    for _, stages in runs.values():
        try:
            records.append([Record.read(stage, str(stage.relative_to(root))) for stage in stages])
        except InputError as error:
            errors.append(str(error))
    if not records:
        raise InputError(errors[0])
    return records, errors
