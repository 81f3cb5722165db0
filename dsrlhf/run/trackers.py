"""What a tracker is, and the three: MLflow, and Weights & Biases and TensorBoard, which are optional installs."""

import logging
import os
import re
import shlex
import sqlite3
import stat
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from filelock import FileLock

from dsrlhf.config.loading import flatten
from dsrlhf.config.stages import StageSettings
from dsrlhf.files import replace_text
from dsrlhf.redaction import redact
from dsrlhf.run.folder import PIPELINE, TRACKING, State
from dsrlhf.run.guard.events import Event
from dsrlhf.run.guard.history import Row

_STORE = "mlflow.db"
_SHARED = ".dsrlhf-mlflow"  # marks the store beside it as ours
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}  # others count as KILLED
_SQLITE = "sqlite:///"
_ARTIFACTS = "mlartifacts"
_FOLDER_TAG = "dsrlhf.folder"


@dataclass(frozen=True)
class Point:
    """A step's metrics."""

    step: int
    attempt: int
    time: float
    metrics: dict[str, float]  # under clean names

    @classmethod
    def of(cls, row: Row, time: float) -> "Point":
        metrics: dict[str, float] = {}
        for name in sorted(row.keys() - {"step"}, key=lambda name: (clean_name(name) != name, name)):
            clean = clean_name(name)
            metrics[f"{clean}_{zlib.crc32(ascii(name).encode()):08x}" if clean in metrics else clean] = float(row[name])
        return cls(int(row["step"]), int(row.get("attempt", 0)), time, metrics)


def clean_name(name: str) -> str:
    """One that all the trackers take. MLflow is the strictest: a name must also be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:230].split("/")
    return "/".join(re.sub(r"^\.+", "_", part) for part in parts if part) or "_"


@dataclass(frozen=True)
class ResponseTable:
    """A few of a step's responses."""

    kind: str  # rollouts or validation
    step: int
    attempt: int
    columns: list[str]
    rows: list[list[Any]]


class Tracker(Protocol):
    name: str
    hint: str  # how to look at it

    def open(self, run_id: str | None) -> str:
        """Continue that run if the tracker knows it, or else start one. Returns the id."""

    def log_points(self, points: Sequence[Point]) -> None: ...

    def log_events(self, events: Sequence[Event]) -> None:
        """All of them so far."""

    def log_responses(self, table: ResponseTable) -> None: ...

    def close(self, state: State) -> None: ...


def mark_as_pipeline(folder: Path) -> None:
    with suppress(OSError):  # opening the stage's folder reports that
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PIPELINE).touch()


def _store_for(folder: Path) -> Path:
    """A run or a pipeline shares one with its neighbours, where the folder around them is the user's own."""
    folder = folder.resolve()
    around = folder.parent
    if (folder / _STORE).exists() or folder == Path.cwd().resolve():
        return folder / _STORE
    is_private = around.stat().st_uid == os.getuid() and not around.stat().st_mode & stat.S_ISVTX  # unlike /tmp
    is_private &= not around.stat().st_mode & ~folder.stat().st_mode & 0o055  # the store gets responses too
    is_taken = any((around / name).exists() for name in (_STORE, _ARTIFACTS)) and not (around / _SHARED).exists()
    return (around if is_private and os.access(around, os.W_OK) and not is_taken else folder) / _STORE


def _store_uri(file: Path) -> str:
    """A ? or % in a path would otherwise name another file."""
    from sqlalchemy import URL

    return str(URL.create("sqlite", database=str(file)))


def _move_artifacts_beside(store: Path) -> None:
    """A store that has been moved or copied still names its old folder, and MLflow has no call that changes that."""
    here = store.with_name(_ARTIFACTS).as_uri()
    with closing(sqlite3.connect(store, timeout=30)) as database, database:
        for (old,) in database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old != here and str(old).endswith(f"/{_ARTIFACTS}"):
                for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                    database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, here))
    _forget_artifact_folders()


def _forget_artifact_folders() -> None:
    """MLflow remembers each run's folder for the life of the process, in a private table."""
    from mlflow.tracking._tracking_service import utils

    utils._artifact_repos_cache.clear()


class MLflow:
    name = "MLflow"

    def __init__(self, settings: StageSettings) -> None:
        # The background logger retries. MLflow's own retries would take minutes, and so outlast the end of a run.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        import mlflow

        for library in ("mlflow", "alembic"):
            logging.getLogger(library).setLevel(logging.CRITICAL)  # the background logger reports failures, and once
        self._mlflow = mlflow
        self._settings = settings
        self._folder = settings.output_dir.absolute()
        self._pipeline = self._folder.parent if (self._folder.parent / PIPELINE).exists() else None
        self._local_store = _store_for(self._pipeline or self._folder)
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or _store_uri(self._local_store)
        local = self._uri.startswith(_SQLITE)
        self.hint = f"mlflow ui --backend-store-uri {shlex.quote(self._uri)}" if local else self._uri
        self._client: Any = None
        self._run_ids: list[str] = []  # the stage's, and the pipeline's if there is one

    def open(self, run_id: str | None) -> str:
        if self._uri == _store_uri(self._local_store):
            if not self._local_store.exists():
                self._create_store()
            _move_artifacts_beside(self._local_store)
        self._client = client = self._mlflow.MlflowClient(self._uri)
        name = self._settings.trainer.experiment_name
        parents = []
        if self._pipeline:
            marker = self._pipeline / PIPELINE
            own_folder = {_FOLDER_TAG: str(self._pipeline)}
            parents = [self._continue_or_start(marker.read_text(), name or self._pipeline.name, own_folder).info.run_id]
            replace_text(marker, parents[0])
        tags = {"dsrlhf.stage": self._settings.stage, _FOLDER_TAG: str(self._folder)}
        tags |= {"mlflow.parentRunId": parents[0]} if parents else {}
        run = self._continue_or_start(
            self._run_ids[0] if self._run_ids else run_id,
            self._settings.stage if parents else name or self._folder.name,
            tags,
        )
        self._run_ids = [run.info.run_id, *parents]

        # MLflow refuses to change a parameter, so a setting that a resumed run has changed becomes a tag.
        entities = self._mlflow.entities
        stored = run.data.params
        values = {key: str(value)[:5000] for key, value in flatten(self._settings).items()}
        client.log_batch(
            run.info.run_id,
            params=[entities.Param(key, value) for key, value in values.items() if key not in stored],
            tags=[entities.RunTag(f"changed.{key}", v) for key, v in values.items() if stored.get(key, v) != v],
        )
        return self._run_ids[0]

    def _create_store(self) -> None:
        """Apart, and then moved into place: MLflow can never open a store whose creation a kill has cut short."""
        store = self._local_store
        store.with_name(_SHARED).touch()
        with TemporaryDirectory(prefix=".mlflow-", dir=store.parent) as scratch:
            self._mlflow.MlflowClient(_store_uri(Path(scratch, _STORE))).search_experiments()
            with FileLock(store.with_name(f"{_SHARED}.lock")):
                if not store.exists():  # a sweep's runs may start together
                    Path(scratch, _STORE).rename(store)

    def _continue_or_start(self, run_id: str | None, name: str, tags: dict[str, str]) -> Any:
        try:
            run = self._client.get_run(run_id) if run_id else None
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run = None  # another store than before
        if run and run.info.lifecycle_stage == "active" and not self._is_the_originals(run, tags[_FOLDER_TAG]):
            self._client.update_run(run_id, status="RUNNING")
            self._client.set_tag(run_id, _FOLDER_TAG, tags[_FOLDER_TAG])
            return run
        return self._client.create_run(self._experiment(), run_name=name, tags=tags)

    def _is_the_originals(self, run: Any, folder: str) -> bool:
        """Whether `folder` is a copy, and this run in a shared store is that of the folder it was copied from."""
        first = Path(run.data.tags.get(_FOLDER_TAG, folder))
        own_store = (self._pipeline or self._folder).resolve() / _STORE
        return self._uri != _store_uri(own_store) and first.exists() and not first.samefile(folder)

    def _experiment(self) -> str:
        """A deleted one keeps its name and takes no runs, so the next is NAME-2."""
        project = self._settings.trainer.project_name
        name, number = project, 1
        while (known := self._client.get_experiment_by_name(name)) and known.lifecycle_stage != "active":
            number += 1
            name = f"{project}-{number}"
        if known:
            return str(known.experiment_id)
        try:
            return self._create_experiment(name)
        except self._mlflow.MlflowException:
            if known := self._client.get_experiment_by_name(name):  # a run that started at the same time has made it
                return str(known.experiment_id)
            raise

    def _create_experiment(self, project: str) -> str:
        if not self._uri.startswith(_SQLITE):
            return str(self._client.create_experiment(project))
        from sqlalchemy import make_url

        # MLflow would put artifacts under whatever the current folder is.
        beside = Path(str(make_url(self._uri).database)).absolute().with_name(_ARTIFACTS)
        return str(self._client.create_experiment(project, beside.as_uri()))

    def log_points(self, points: Sequence[Point]) -> None:
        metric = self._mlflow.entities.Metric
        metrics = [metric(name, v, int(p.time * 1000), p.step) for p in points for name, v in p.metrics.items()]
        self._client.log_batch(self._run_ids[0], metrics=metrics)

    def log_events(self, events: Sequence[Event]) -> None:
        self._client.set_tag(self._run_ids[0], "dsrlhf.last_event", str(events[-1])[:5000])
        self._client.log_dict(self._run_ids[0], {"events": [event.to_json() for event in events]}, "events.json")

    def log_responses(self, table: ResponseTable) -> None:
        file = f"{table.kind}/step_{table.step:06}_attempt_{table.attempt}.json"
        self._client.log_dict(self._run_ids[0], {"columns": table.columns, "data": table.rows}, file)

    def close(self, state: State) -> None:
        for run_id in self._run_ids:  # a pipeline is in the state of its latest stage
            self._client.set_tag(run_id, "dsrlhf.state", state)
            self._client.set_terminated(run_id, _STATUSES.get(state, "KILLED"))


class WeightsAndBiases:
    name = "W&B"

    def __init__(self, settings: StageSettings) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._wandb = wandb
        self._settings = settings
        self._run: Any = None
        self.hint = f"project {settings.trainer.project_name}"

    def open(self, run_id: str | None) -> str:
        settings = self._settings
        folder = self._settings.output_dir.absolute()
        home = folder / TRACKING / "wandb-folder"
        first = Path(home.read_text()) if home.exists() else folder
        if first.exists() and not first.samefile(folder):
            run_id = None  # this folder is a copy, and the run is the original's
        # Left alone, it would take over the console and upload code, the Git state, the package list and, with
        # the metadata, the command line.
        quiet = self._wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            save_code=False,
            x_save_requirements=False,
            x_disable_meta=True,
            x_disable_machine_info=True,
        )
        with self._redacting_logs():
            self._run = self._wandb.init(
                project=settings.trainer.project_name,
                name=settings.trainer.experiment_name or folder.name,
                job_type=settings.stage,
                id=run_id,
                resume="allow",
                reinit="create_new",
                dir=folder,
                config=flatten(settings),
                settings=quiet,
            )
        home.parent.mkdir(exist_ok=True)
        replace_text(home, str(folder))
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a rollback does
        return str(self._run.id)

    def log_points(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({"step": point.step, **point.metrics})

    def log_events(self, events: Sequence[Event]) -> None:
        rows = [[event.step, event.attempt, event.action, str(event)] for event in events]
        self._run.log({"events": self._wandb.Table(["step", "attempt", "action", "text"], rows)})

    def log_responses(self, table: ResponseTable) -> None:
        self._run.log({"step": table.step, table.kind: self._wandb.Table(table.columns, table.rows)})

    def close(self, state: State) -> None:
        with self._redacting_logs():
            self._run.finish(exit_code=int(state != "finished"))

    @contextmanager
    def _redacting_logs(self) -> Iterator[None]:
        """W&B's own process writes its server's answers into the run folder."""
        try:
            yield
        finally:
            for log in self._settings.output_dir.glob("wandb/*run-*/logs/*.log"):
                with suppress(OSError):  # one is a link to a file that W&B may have removed
                    if (clean := redact(text := log.read_text(errors="replace"))) != text:
                        log.write_text(clean)


class TensorBoard:
    name = "TensorBoard"

    def __init__(self, settings: StageSettings) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._make_writer = SummaryWriter
        self._settings = settings
        self._folder = settings.output_dir / "tensorboard"
        self._writer: Any = None
        self.hint = str(self._folder)

    def open(self, run_id: str | None) -> str:
        self._writer = self._make_writer(str(self._folder))
        self._text("settings", [f"{key}: {value}" for key, value in flatten(self._settings).items()], 0)
        return self._folder.name

    def _text(self, tag: str, lines: Sequence[str], step: int) -> None:
        # TensorBoard reads Markdown, in which indented lines stay as they are.
        self._writer.add_text(tag, textwrap.indent("\n".join(lines), "    "), step)

    def log_points(self, points: Sequence[Point]) -> None:
        for point in points:
            for name, value in point.metrics.items():
                self._writer.add_scalar(name, value, point.step, point.time)
        self._writer.flush()

    def log_events(self, events: Sequence[Event]) -> None:
        self._text("events", list(map(str, events)), events[-1].step)

    def log_responses(self, table: ResponseTable) -> None:
        lines = [f"{name}: {value}" for row in table.rows for name, value in zip(table.columns, row, strict=True)]
        self._text(table.kind, lines, table.step)

    def close(self, state: State) -> None:
        self._writer.close()
