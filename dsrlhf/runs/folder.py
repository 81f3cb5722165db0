"""The files of a run folder. Only rank 0 writes them."""

import json
import math
from collections.abc import Mapping
from itertools import count
from typing import Any, Literal

from filelock import FileLock, Timeout

from dsrlhf.config.loading import build_settings, fields, read_yaml, to_yaml
from dsrlhf.config.stages import StageSettings
from dsrlhf.data.tables import write_table
from dsrlhf.errors import InputError

FORMAT_VERSION = 1
State = Literal["running", "finished", "paused", "stopped", "failed"]

_CONTENTS = (
    "config.yaml",
    "metrics.jsonl",
    "events.jsonl",
    "rollouts",
    "validation",
    "final",
    "adapter",
    "status.json",
)
_ELSEWHERE = "Choose another folder (trainer.output_dir, or --out for a pipeline), or delete this one."


class RunFolder:
    def __init__(self, settings: StageSettings, inputs: Mapping[str, str]) -> None:
        self.path = settings.output_dir
        self._settings = settings
        self._inputs = dict(inputs)  # fingerprints of data and models, by key
        self._lock = FileLock(self.path / ".lock")

    def is_finished(self) -> bool:
        """Whether this very run has been completed here. Refuses a folder that holds another run's results."""
        status = self._read_status()
        if status is None:
            if taken := [name for name in _CONTENTS if (self.path / name).exists()]:
                raise InputError(f"{self.path} is not a run folder, but holds {taken[0]}. {_ELSEWHERE}")
            return False
        if status["step"] == 0:
            return False
        if status["stage"] != self._settings.stage:
            raise InputError(f"{self.path} holds a run of the {status['stage']} stage. {_ELSEWHERE}")
        finished = status["state"] == "finished" and any((self.path / name).is_dir() for name in ("final", "adapter"))
        for key in sorted(self._inputs.keys() | status["inputs"].keys()):
            # Mending the reward function is the way to go on from a run that it ended.
            if self._inputs.get(key) != status["inputs"].get(key) and (finished or key != "reward.function"):
                raise InputError(f"{self.path} holds a run with other contents of {key}. {_ELSEWHERE}")
        if finished and (changes := self._changed_settings()):
            raise InputError(f"{self.path} holds a finished run with {', '.join(changes)}. {_ELSEWHERE}")
        return finished

    def _changed_settings(self) -> list[str]:
        def value(settings: Any, key: str) -> Any:
            for part in key.split("."):
                settings = getattr(settings, part)
            return settings

        kind = type(self._settings)
        stored = build_settings(kind, read_yaml(self.path / "config.yaml") | {"engine.ds_config": "zero3"})
        # Inputs are compared by content, and the engine's settings change only how the work is split.
        compared = [
            key
            for key in fields(kind)
            if key not in self._inputs and key != "trainer.output_dir" and not key.startswith("engine.")
        ]
        return [
            f"{key}={value(stored, key)} (now {value(self._settings, key)})"
            for key in compared
            if value(stored, key) != value(self._settings, key)
        ]

    def _read_status(self) -> dict[str, Any] | None:
        file = self.path / "status.json"
        try:
            status: dict[str, Any] = json.loads(file.read_bytes())
            version = status["format_version"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged or was not written by dsrlhf. {_ELSEWHERE}") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, from a newer dsrlhf. Upgrade to use it.")
        return status

    def open(self) -> str | None:
        """Claim the folder and start its files. Returns where an unfinished run was moved, if there was one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from None

        status, earlier = self._read_status(), None
        if status and status["step"]:
            earlier = next(path for number in count(1) if not (path := self.path / f"unfinished_{number}").exists())
            earlier.mkdir()
            for name in _CONTENTS:
                if (self.path / name).exists():
                    (self.path / name).rename(earlier / name)
        self.write_status("running", 0)
        (self.path / "config.yaml").write_text(to_yaml(self._settings.model_dump(mode="json")), encoding="utf-8")
        for name in ("metrics.jsonl", "events.jsonl"):
            (self.path / name).write_bytes(b"")
        return str(earlier) if earlier else None

    def close(self) -> None:
        self._lock.release()

    def write_status(self, state: State, step: int, reason: str | None = None) -> None:
        status = {"state": state, "step": step, "reason": reason, "stage": self._settings.stage}
        partial = self.path / ".status.json.partial"
        partial.write_text(json.dumps(status | {"inputs": self._inputs, "format_version": FORMAT_VERSION}, indent=2))
        partial.replace(self.path / "status.json")

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN.
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "attempt": 0, **values}) + "\n")

    def write_responses(self, kind: Literal["rollouts", "validation"], step: int, rows: list[dict[str, Any]]) -> None:
        write_table(self.path / kind / f"step_{step:06}.parquet", [{"step": step, **row} for row in rows])
