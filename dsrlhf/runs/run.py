"""A run in progress: its steps, their timings and metrics, and how it ends."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Literal, Self

from dsrlhf.config.stages import StageSettings
from dsrlhf.engine.world import World
from dsrlhf.errors import first_line
from dsrlhf.runs.console import Console, duration
from dsrlhf.runs.folder import RunFolder


class Run:
    """Every rank has one; only rank 0's writes and prints. Leaving it records how the run ended."""

    def __init__(self, settings: StageSettings, folder: RunFolder, world: World, headline: Mapping[str, str]) -> None:
        """`headline` names the metrics to show while training, each with its label."""
        self.folder, self.world = folder, world
        self.console = Console(enabled=world.is_main)
        self.step = 0  # the last one completed
        self.total_steps = 0
        self._settings, self._headline = settings, headline
        self._timings: dict[str, float] = defaultdict(float)
        self._start_validation: dict[str, float] = {}
        self._last: Mapping[str, float] = {}
        self._started = self._step_started = time.monotonic()

    def __enter__(self) -> Self:
        self.world.gather(None)  # every rank has looked at the folder before rank 0 changes it
        if earlier := self.world.on_main(self.folder.open):
            self.console.say(f"Starting from step 1. The unfinished run that was here is now in {earlier}.")
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                self.world.on_main(lambda: self.folder.write_status("finished", self.step))
            elif self.world.is_main and isinstance(error, KeyboardInterrupt):
                self.folder.write_status("stopped", self.step, "interrupted")
            elif self.world.is_main:
                self.folder.write_status("failed", self.step, first_line(error))
        finally:
            self.folder.close()

    @contextmanager
    def training(self, total_steps: int) -> Iterator[range]:
        """Shows progress over the steps that it yields."""
        self.total_steps = total_steps
        self._timings.clear()
        self._step_started = time.monotonic()
        with self.console.progress(self._settings.stage, total_steps):
            yield range(1, total_steps + 1)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        # Every phase ends by bringing its results to the host, so a GPU has finished by then.
        started = time.monotonic()
        yield
        self._timings[f"timing_s/{phase}"] += time.monotonic() - started

    def validation_due(self, step: int) -> bool:
        every = self._settings.trainer.val_freq
        return bool(self._settings.data.val_files) and (step == self.total_steps or (every > 0 and step % every == 0))

    def record_start(self, validation: Mapping[str, float]) -> None:
        """Validation before any training. It is logged with step 1, under `val_start/`."""
        self._start_validation = dict(validation)
        self.console.say(f"Before training: {self._figures(validation)}")

    def end_step(self, step: int, metrics: Mapping[str, float], tokens: int) -> None:
        now = time.monotonic()
        seconds = now - self._step_started - self._timings.get("timing_s/testing", 0.0)
        self._last = {
            **{f"val_start/{name.removeprefix('val/')}": v for name, v in self._start_validation.items() if step == 1},
            **metrics,
            **self._timings,
            "timing_s/step": seconds,
            "perf/total_num_tokens": tokens,
            "perf/throughput": tokens / seconds / self.world.size,
        }
        self.step, self._step_started = step, now
        self._timings.clear()
        if self.world.is_main:
            self.folder.append_metrics(step, self._last)
            self.folder.write_status("running", step)
        self.console.advance(step, self._figures(self._last))

    def save_responses(self, kind: Literal["rollouts", "validation"], step: int, rows: list[dict[str, Any]]) -> None:
        if self.world.is_main:
            self.folder.write_responses(kind, step, rows)

    def summarise(self) -> None:
        say = self.console.say
        elapsed = duration(time.monotonic() - self._started)
        say(f"\n{self._settings.command} finished {self.step} step{'s' * (self.step != 1)} in {elapsed}.", bold=True)
        for name in self._headline:
            if name in self._last:
                start = f"{self._start_validation[name]:.4g} -> " if name in self._start_validation else ""
                say(f"  {name:<22}{start}{self._last[name]:.4g}")
        for label, name in (("model", "final"), ("adapter", "adapter"), ("metrics", "metrics.jsonl")):
            if (self.folder.path / name).exists():
                say(f"  {label:<22}{self.folder.path / name}")

    def _figures(self, metrics: Mapping[str, float]) -> str:
        return "  ".join(f"{label} {metrics[name]:.3f}" for name, label in self._headline.items() if name in metrics)
