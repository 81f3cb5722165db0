"""The files of a run folder. Rank 0 writes them, but for checkpoint shares and a lone rank's out-of-memory event."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from dsrlhf.config.adapter import CRITIC_START, START
from dsrlhf.config.loading import flatten
from dsrlhf.config.own_runs import remember_run
from dsrlhf.config.stages import StageSettings
from dsrlhf.config.stored import AS_WRITTEN, AT_CHECKPOINT, GIVEN_KEYS, settings_file, trained_settings_file
from dsrlhf.config.syntax import to_yaml
from dsrlhf.data.branching import Branch
from dsrlhf.data.fingerprint import contents_digest, forget_work
from dsrlhf.data.ownership import require_outside, require_own
from dsrlhf.data.tables import write_table
from dsrlhf.errors import InputError
from dsrlhf.files import claim, read_objects, remove_folder, replace_text, unused_name, writing
from dsrlhf.redaction import redact, redact_data
from dsrlhf.run.checkpoint_files import UNFINISHED, Damaged, Manifest, checkpoint_path, saved_steps
from dsrlhf.run.guard.events import Event, attempt_after, pending_ending
from dsrlhf.run.guard.history import Row
from dsrlhf.run.journal import Journal
from dsrlhf.run.rerun import ELSEWHERE, Rerun, branches_from, chosen_checkpoint, fixed_settings

FORMAT_VERSION = 1
State = Literal["running", "finished", "paused", "stopped", "failed"]
Responses = Literal["rollouts", "validation"]

PIPELINE = ".pipeline"  # marks the folder around a pipeline's stages, and holds its MLflow run's id
TRACKING = ".tracking"  # each tracker's run id, and how far it has been told
_UNVALIDATED = ".unvalidated.json"
_LOGS = ("config.yaml", "metrics.jsonl", "events.jsonl")
_EXPORTS = ("final", "adapter")
# What an export may hold, for a run whose release stored no digests of them.
_EXPORTED = re.compile(
    r"(final|adapter)/((adapter_|generation_|tokenizer_|\w*processor_)?config\.json|(modeling|configuration"
    r"|tokenization)\w*\.py|(adapter_model|score|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?|tokenizer\.json"
    r"|special_tokens_map\.json|added_tokens\.json|vocab\.\w+|merges\.txt|[^/]+\.(model|tiktoken)"
    r"|chat_template\.jinja|additional_chat_templates/.+)"
)
_CONTENTS = (
    "checkpoints",
    *_LOGS,
    START,
    CRITIC_START,
    "prepared",
    "rollouts",
    "validation",
    "eval",
    "images",
    *_EXPORTS,
)
_SCRATCH = (".cache/train", ".cache/val", ".versions", ".sampler", ".merged", ".initial", _UNVALIDATED)
_OWN = (*_CONTENTS, "status.json", TRACKING, "tensorboard", *_SCRATCH)  # all that a run may replace or move
_IMPORT = ".dsrlhf-import"
_WRITTEN_TO = ("output_dir", "cache_dir", "judge_cache", "resume_from_path")  # that checkpoint is copied first
_PATH_KEYS = ("path", "model", "adapter", "tokenizer", "files", "judge", "mt_bench")  # for these a bare word is one too


def responses_file(folder: Path, kind: Responses, step: str, attempt: int) -> Path:
    return folder / kind / f"step_{step}{f'_attempt_{attempt}' if attempt else ''}.parquet"


def _names_an_input(key: str, value: object) -> bool:
    """A text may also be a choice, a template or a stop string."""
    if not isinstance(value, str) or key.endswith(_WRITTEN_TO):
        return False
    return ("/" in value or key.endswith(_PATH_KEYS)) and value.isprintable()


class RunFolder:
    def __init__(self, settings: StageSettings, inputs: Mapping[str, str]) -> None:
        self.path = settings.output_dir
        self.journal = Journal(self.path)
        self.changes = ""  # once open: how this command differs from the one that it resumes
        self.branches: list[Branch] = []  # once open: those that led to this run, oldest first
        self._settings = settings
        self.inputs = dict(inputs)  # fingerprints of data and models, by key
        self._held = ExitStack()
        self._exports: dict[str, str] | None = None  # each file's digest, by its path in the folder, if that is known

    def is_finished(self) -> bool:
        """Whether this very run has been completed here. Refuses a folder that this command must not go on in."""
        finished, rerun, chosen = self._look()
        if rerun and finished:
            self._require_exported_weights(rerun.status.get("exports"))
        elif rerun and not (chosen or rerun.starts_anew):
            self._require_replaceable_exports(rerun.status.get("exports"))
        return finished

    def resumed_inputs(self) -> dict[str, str]:
        """The fingerprints of the run that this command would go on with, if any."""
        trainer = self._settings.trainer
        if trainer.resume_from_path:
            with suppress(Damaged):
                return Manifest.read(Path(trainer.resume_from_path)).inputs
        status = self.read_status() if trainer.resume and any(saved_steps(self.path)) else None
        return dict(status["inputs"]) if status else {}

    def require_own(self, readers: Sequence[StageSettings]) -> None:
        """Refuses if the run could change a file of the user's, or an input of any of those stages."""
        was_emptied = (self.path / AS_WRITTEN).exists()  # as by `rm -r RUN/*`, which leaves a run's hidden files
        names = [name for name in _OWN if not (was_emptied and name.startswith("."))]
        if self.read_status() is None and (taken := [name for name in names if os.path.lexists(self.path / name)]):
            raise InputError(f"{self.path} is not a run folder, but holds {taken[0]}. {ELSEWHERE}")
        settings = self._settings
        has_judge = any(part.kind == "judge" for part in (*settings.reward_parts(), *settings.eval_parts()))
        is_written = {".lock": True, "report.html": settings.trainer.report, "verdicts.jsonl": has_judge}
        require_own((self.path / name for name in is_written if is_written[name]), ELSEWHERE)
        inputs = {
            f"{key}={entry}": Path(entry)
            for reader in readers
            for key, value in flatten(reader).items()
            for entry in (value if isinstance(value, list) else [value])
            if _names_an_input(key, entry)
        }
        require_outside(inputs, (self.path / name for name in _OWN), "Copy it elsewhere, or choose another folder.")

    def _export_digests(self) -> dict[str, str]:
        files = (file for name in _EXPORTS for file in (self.path / name).rglob("*") if file.is_file())
        return {file.relative_to(self.path).as_posix(): contents_digest([file]) for file in sorted(files)}

    def _require_replaceable_exports(self, written: Mapping[str, str] | None) -> None:
        """They must hold nothing of the user's."""
        found = self._export_digests()
        if written is None:
            written = {name: digest for name, digest in found.items() if _EXPORTED.fullmatch(name)}
        for name, digest in found.items():
            if digest != written.get(name):
                raise InputError(
                    f"{self.path / name} is not as the run wrote it, and the run's next export would replace that "
                    "folder. Move the folder away, and the same command goes on."
                )

    def _require_exported_weights(self, written: Mapping[str, str] | None) -> None:
        """To stand for a finished run, the exports must still hold its weights."""
        if written is None:
            return
        found = self._export_digests()
        for name, digest in written.items():
            is_needed = name.endswith(".safetensors") and (self.path / name).parent.exists()
            if is_needed and found.get(name) != digest:
                raise InputError(
                    f"{self.path / name} has changed since the run wrote it. Move final/ and adapter/ away, and the "
                    "same command writes them again."
                )

    def release_exports(self, step: int) -> None:
        """Before they are replaced."""
        self._require_replaceable_exports(self._exports)
        if self._exports is not None:
            self._exports = None
            self.write_status("running", step)

    def record_exports(self) -> None:
        self._exports = self._export_digests()

    def _look(self) -> tuple[bool, Rerun | None, tuple[Path, int] | None]:
        """Also returns the comparison with the run that is here, and the checkpoint to go back to, if any."""
        self.require_own([self._settings])
        status = self.read_status()
        rerun = Rerun.of(self._settings, self.inputs, status) if status else None
        finished = bool(rerun and rerun.is_finished())
        goes_back = rerun.goes_back if rerun else self._settings.trainer.resume_from_path
        return finished, rerun, chosen_checkpoint(self._settings, self.inputs) if goes_back else None

    def read_status(self) -> dict[str, Any] | None:
        file = self.path / "status.json"
        try:
            status: dict[str, Any] = json.loads(file.read_bytes())
            version = int(status["format_version"])
            if version <= FORMAT_VERSION and not status.keys() >= {"state", "step", "reason", "stage", "inputs"}:
                raise KeyError
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged or was not written by dsrlhf. {ELSEWHERE}") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, from a newer dsrlhf. Upgrade to use it.")
        return status

    @contextmanager
    def first_write(self) -> Iterator[None]:
        """Makes the folder. A failure is then a bad setting, and not a run that has broken down."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from None

    def open(self) -> str | None:
        """Claim the folder and make it ready to train in. Returns where earlier results were moved, if any were."""
        with self.first_write():
            self._held.callback(claim(self.path).release)
        try:
            with writing(self.path):
                earlier = self._prepare()
        except BaseException:
            self.close()
            raise
        return str(earlier) if earlier else None

    def _prepare(self) -> Path | None:
        _, rerun, chosen = self._look()  # again, as another run may have held the lock meanwhile
        imported = chosen if chosen and chosen[0] != checkpoint_path(self.path, chosen[1]) else None
        staged = self._stage_import(imported[0]) if imported else None
        earlier = None
        step = 0
        if rerun and chosen and not imported:
            earlier = self._go_back(chosen[1])
            step = chosen[1]
        elif rerun and not (imported or rerun.starts_anew):
            step = rerun.status["step"]
        elif rerun:
            earlier = self._clear(keep=rerun.status["step"] > 0 or any(saved_steps(self.path)))
            rerun = None
        if rerun:
            self._exports = rerun.status.get("exports")
            self.branches = [Branch(**entries) for entries in rerun.status.get("branches", ())]
            if settings_file(self.path).exists():
                replace_text(self.path / AT_CHECKPOINT, trained_settings_file(self.path).read_text(encoding="utf-8"))
        else:
            self.forget_earlier_settings()
            forget_work(self.path)
            self.write_unvalidated(None)
        if rerun and (rerun.material or chosen):
            self.changes = rerun.describe(rerun.material) or "trainer.resume_from_path"

        self.write_status("running", step)
        if staged and imported:
            shutil.copyfile(staged / "events.jsonl", self.journal.events_file)
            (self.path / "checkpoints").mkdir()
            staged.rename(checkpoint_path(self.path, imported[1]))
        self.journal.open()
        if self.changes and (ending := pending_ending(events := self.journal.events())):
            reason = f"Going on after the {ending.action}, with {self.changes}."
            self.journal.append_event(Event(ending.to_step or 0, "resume", reason, attempt_after(events)))
        resolved = self._settings.model_dump(mode="json")
        replace_text(self.path / AS_WRITTEN, to_yaml(resolved | {GIVEN_KEYS: sorted(self._settings.provenance.given)}))
        replace_text(self.path / "config.yaml", to_yaml(resolved))
        remember_run(flatten(self._settings))
        return earlier

    def forget_earlier_settings(self) -> None:
        """Once the latest checkpoint is this command's."""
        (self.path / AT_CHECKPOINT).unlink(missing_ok=True)

    def _stage_import(self, checkpoint: Path) -> Path:
        """A copy of another run's checkpoint, so that this run has one to fall back on whatever that run prunes."""
        try:
            manifest = Manifest.read(checkpoint)
            manifest.check(checkpoint)
        except Damaged as damaged:
            raise InputError(f"{checkpoint} is damaged: {damaged}. Choose another checkpoint.") from None
        remove_folder(self.path / _IMPORT)
        staged = Path(shutil.copytree(checkpoint, self.path / _IMPORT))
        self.branches = branches_from(manifest, self._settings, self.inputs)
        if any(branch.step == manifest.step and not branch.keeps_rows for branch in self.branches):
            manifest.drop(staged, UNFINISHED)  # their prompts are rows of the parent's data
        return staged

    def _clear(self, keep: bool) -> Path | None:
        names = (TRACKING, "tensorboard", *_CONTENTS)
        if not keep:
            for name in (TRACKING, "checkpoints", START, CRITIC_START):
                remove_folder(self.path / name)
            for file in (self.journal.metrics_file, self.journal.events_file):
                file.unlink(missing_ok=True)
            return None
        return self._set_aside("unfinished", (self.path / name for name in names), copies=["status.json"])

    def _go_back(self, step: int) -> Path | None:
        later = [checkpoint_path(self.path, saved) for saved in saved_steps(self.path) if saved > step]
        if not later:
            return None
        return self._set_aside("replaced", [*later, *(self.path / name for name in _EXPORTS)], copies=_LOGS)

    def _set_aside(self, stem: str, moves: Iterable[Path], copies: Iterable[str]) -> Path:
        aside = unused_name(self.path, stem)
        aside.mkdir()
        for name in copies:
            shutil.copyfile(self.path / name, aside / name)
        for path in filter(Path.exists, moves):
            path.rename(aside / path.name)
        return aside

    def close(self) -> None:
        self._held.close()

    def write_status(self, state: State, step: int, reason: str | None = None) -> None:
        status = {
            "state": state,
            "step": step,
            "reason": reason and redact(reason),
            "stage": self._settings.stage,
            "inputs": self.inputs,
            "exports": self._exports,
            "branches": list(map(asdict, self.branches)),
            "format_version": FORMAT_VERSION,
        }
        replace_text(self.path / "status.json", json.dumps(status, indent=2))

    def manifest(self, step: int, attempt: int, files: dict[str, str]) -> Manifest:
        settings = self._settings
        branches = list(map(asdict, self.branches))
        return Manifest(step, attempt, settings.stage, self.inputs, fixed_settings(settings), files, branches=branches)

    def append_metrics(self, step: int, metrics: Mapping[str, float], attempt: int = 0) -> None:
        self.journal.append_metrics({"step": step, "attempt": attempt, **metrics})

    def write_responses(self, kind: Responses, step: int, rows: list[dict[str, Any]], attempt: int = 0) -> None:
        file = responses_file(self.path, kind, f"{step:06}", attempt)
        with writing(file):
            write_table(file, [{"step": step, "attempt": attempt, **row} for row in redact_data(rows)])

    def write_unvalidated(self, row: Row | None) -> None:
        """The metrics of the step whose validation is under way, if any. They join the journal when it is done."""
        if row:
            replace_text(self.path / _UNVALIDATED, json.dumps(row))
        else:
            (self.path / _UNVALIDATED).unlink(missing_ok=True)

    def take_unvalidated(self, step: int, attempt: int, must_validate: bool) -> Row | None:
        """Those metrics, if a run that resumes from `step` has its validation still to do."""
        row: Row = {}
        with suppress(OSError, ValueError):
            row = json.loads((self.path / _UNVALIDATED).read_bytes())
        if (row.get("step"), row.get("attempt")) != (step, attempt):
            row = next((row for row in self.journal.rows_up_to(step) if row["step"] == step), {})
            if not must_validate or "timing_s/testing" in row or row.get("attempt") != attempt:
                row = {}
        self.write_unvalidated(row)
        if row:
            lines = [entries for _, entries in read_objects(self.journal.metrics_file)]
            kept = [entries for entries in lines if (entries["step"], entries.get("attempt")) != (step, attempt)]
            replace_text(self.journal.metrics_file, "".join(f"{json.dumps(entries)}\n" for entries in kept))
        return row or None

    def rewind(self, step: int, attempt: int) -> None:
        """Forget what this attempt wrote after `step`."""
        self.journal.rewind(step)
        for pattern in (responses_file(self.path, kind, "?" * 6, attempt) for kind in ("rollouts", "validation")):
            for file in pattern.parent.glob(pattern.name):
                if int(file.stem.split("_")[1]) > step:
                    file.unlink()
