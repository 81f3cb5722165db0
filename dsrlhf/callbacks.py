"""What a script gives a stage's function, to follow the run and to end it."""

from collections.abc import Mapping
from pathlib import Path


class Callback:
    """Override any of these. They run on rank 0 alone, and may raise `StopTraining`."""

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """After each step, with its row of metrics.jsonl."""

    def on_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        """After each validation, with its `val/*` metrics. Step 0 is the one before training."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """Once a checkpoint is whole. Later pruning may remove it."""


class StopTraining(Exception):
    """For a callback to raise, with a reason if it likes. The run saves and exports the current step, and returns."""
