"""The commands as functions. `settings` are the command line's, as a dict with dotted or nested keys."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from dsrlhf.callbacks import Callback
from dsrlhf.errors import InputError, without_secrets

if TYPE_CHECKING:
    from dsrlhf.run.console import Console

Settings = Mapping[str, Any]
File = str | os.PathLike[str]
Callbacks = Callback | Sequence[Callback]
Rows = Any  # a datasets.Dataset, a list of dicts, or a path
Function = Callable[..., Any] | str  # as text, it is what the setting takes, such as FILE.py:NAME
Functions = Function | Sequence[Function]

_EXPORT_MINUTES = 60  # for which the other ranks wait


@dataclass(frozen=True)
class Result:
    """What a finished run has left."""

    folder: Path
    model: Path | None  # final/, unless trainer.export_merged is off
    adapter: Path | None  # of a LoRA run
    metrics: list[Mapping[str, float]]  # a row for each step, without those that a rollback abandoned


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` has measured."""

    folder: Path
    metrics: dict[str, dict[str, float]]  # by model, and then by figure
    intervals: dict[str, dict[str, tuple[float | None, float | None]]]  # likewise, at 95%
    rows: list[dict[str, Any]]  # each response, or each pair, with its score


def sft(
    settings: Settings | None = None,
    *,
    data: Rows = None,
    val_data: Rows = None,
    config: File | None = None,
    callbacks: Callbacks = (),
) -> Result:
    """Run `dsrlhf sft`. `settings` override the YAML file `config`. Data is a Dataset or a list of dicts."""
    return _train("sft", _Call(settings), data, val_data, config, callbacks)


def train_rm(
    settings: Settings | None = None,
    *,
    data: Rows = None,
    val_data: Rows = None,
    config: File | None = None,
    callbacks: Callbacks = (),
) -> Result:
    """Run `dsrlhf train-rm`, with the arguments of `sft`."""
    return _train("train-rm", _Call(settings), data, val_data, config, callbacks)


def dpo(
    settings: Settings | None = None,
    *,
    data: Rows = None,
    val_data: Rows = None,
    config: File | None = None,
    callbacks: Callbacks = (),
) -> Result:
    """Run `dsrlhf dpo`, with the arguments of `sft`."""
    return _train("dpo", _Call(settings), data, val_data, config, callbacks)


def kto(
    settings: Settings | None = None,
    *,
    data: Rows = None,
    val_data: Rows = None,
    config: File | None = None,
    callbacks: Callbacks = (),
) -> Result:
    """Run `dsrlhf kto`, with the arguments of `sft`."""
    return _train("kto", _Call(settings), data, val_data, config, callbacks)


def ppo(
    settings: Settings | None = None,
    *,
    data: Rows = None,
    val_data: Rows = None,
    reward: Functions = (),
    tools: Functions = (),
    env: Function | None = None,
    agent: Function | None = None,
    config: File | None = None,
    callbacks: Callbacks = (),
) -> Result:
    """Run `dsrlhf ppo`, with the arguments of `sft`.

    `reward` takes the place of `reward.function`, `tools` of `env.tools`, the class `env` of `env.factory`, and the
    function `agent` of `env.agent`.
    """
    return _train("ppo", _Call(settings, reward, tools, env, agent), data, val_data, config, callbacks)


def grpo(
    settings: Settings | None = None,
    *,
    data: Rows = None,
    val_data: Rows = None,
    reward: Functions = (),
    tools: Functions = (),
    env: Function | None = None,
    agent: Function | None = None,
    config: File | None = None,
    callbacks: Callbacks = (),
) -> Result:
    """Run `dsrlhf grpo`, with the arguments of `ppo`."""
    return _train("grpo", _Call(settings, reward, tools, env, agent), data, val_data, config, callbacks)


@without_secrets()
def evaluate(
    models: File | Result | Sequence[File | Result],
    settings: Settings | None = None,
    *,
    data: Rows = None,
    reward: Functions = (),
    tools: Functions = (),
    env: Function | None = None,
    agent: Function | None = None,
    out: File = "outputs/eval",
    config: File | None = None,
    trust_remote_code: bool = False,
    trust_run: bool = False,
) -> Evaluation:
    """Run `dsrlhf eval` on one model or several. `data` and `reward` are `eval.files` and `eval.function`."""
    from dsrlhf.data.tables import read_rows
    from dsrlhf.eval import commands

    names = list(map(_name_of, _listed(models)))
    call = _Call(settings, reward, tools, env, agent, reward_key="eval.function")
    folder = Path(out).expanduser()
    with call.with_rows({"eval.files": data}, folder):
        summary = commands.evaluate(
            names, call.given, _path(config), folder, _console(), trust_remote_code, call.callables, trust_run=trust_run
        )
    figures = {model.name: model.figures.items() for model in summary.models}
    return Evaluation(
        folder,
        {model: {name: figure.value for name, figure in found} for model, found in figures.items()},
        {model: {name: (figure.low, figure.high) for name, figure in found} for model, found in figures.items()},
        [row.values for row in read_rows([folder / summary.rows_file])],
    )


@without_secrets()
def score(
    data: Rows,
    settings: Settings | None = None,
    *,
    reward: Functions = (),
    standardise: bool = False,
    config: File | None = None,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Run `dsrlhf score` on rows of `prompt` and `response`. Returns them in order, with `score` and its parts."""
    from dsrlhf.data.importing.sources import find_sources
    from dsrlhf.data.tables import read_rows
    from dsrlhf.eval import commands

    call = _Call(settings, reward)
    if data is None:
        raise InputError("`data` is None. Give the rows to score.")
    with TemporaryDirectory(prefix="dsrlhf-") as scratch, call.with_rows({"INPUT": data}, Path(scratch)):
        sources = find_sources([call.given.pop("INPUT")], "data")
        out = Path(scratch, "scored.parquet")
        options = (_path(config), out, _console(), trust_remote_code, standardise, call.callables)
        commands.score(sources, call.given, *options, each_rank_writes=True)
        return [row.values for row in read_rows([out])]


@without_secrets()
def export(
    model: File | Result,
    out: File,
    *,
    dtype: str = "auto",
    best: bool = False,
    base: File | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Run `dsrlhf export` on a run, a checkpoint or an adapter. Returns `out`."""
    from dsrlhf.run.export import export_model

    folder = Path(out).expanduser()
    other_base = _name_of(base) if base else None
    write = partial(export_model, _name_of(model), folder, dtype, best, other_base, trust_remote_code, _console().say)
    if _is_alone():
        write()
    else:
        from dsrlhf.engine.launch import start

        start(_EXPORT_MINUTES).on_main(write)
    return folder


class _Call:
    """A call's settings by dotted key, among them those that its other arguments stand for."""

    def __init__(
        self,
        settings: Settings | None,
        reward: Functions = (),
        tools: Functions = (),
        env: Function | None = None,
        agent: Function | None = None,
        reward_key: str = "reward.function",
    ) -> None:
        from dsrlhf.config.loading import dotted

        if not isinstance(settings, Mapping | None):
            raise InputError(f"`settings` is {settings!r:.60}. Give a dict, and a YAML file as `config`.")
        flat = dotted(settings or {})
        self.given = {key: _name_of(value) if isinstance(value, Result) else value for key, value in flat.items()}
        self.callables: dict[str, Callable[..., Any]] = {}  # by their entry in a setting
        self._reward_key = reward_key
        if rewards := [self._entry(function, "reward") for function in _listed(reward)]:
            self._set(reward_key, "reward", rewards if len(rewards) > 1 else rewards[0])
        if entries := [self._entry(tool, "tools") for tool in _listed(tools)]:
            self._set("env.tools", "tools", entries)
        if env is not None:
            self._set("env.factory", "env", self._entry(env, "env"))
        if agent is not None:
            self._set("env.agent", "agent", self._entry(agent, "agent"))

    def _set(self, key: str, argument: str, value: Any) -> None:
        if self.given.get(key):
            raise InputError(f"`{argument}` replaces the setting {key}. Give one of them.")
        self.given[key] = value

    def _entry(self, function: Function, argument: str) -> str:
        from dsrlhf.config.reward import CALLABLE

        is_path = isinstance(function, str) and "/" in function and ":" not in function and not function.endswith(".py")
        if argument == "reward" and (is_path or isinstance(function, Result) or hasattr(function, "state_dict")):
            key = self._reward_key.replace(".function", ".model")
            raise InputError(f"`reward` takes functions. Give a reward model's name or folder as the setting {key}.")
        if isinstance(function, str):
            return function
        if not callable(function):
            wanted = "a class, and not an instance" if argument == "env" else "functions"
            raise InputError(f"`{argument}` holds {function!r:.60}. Give {wanted}.")
        if argument == "tools" and not hasattr(function, "__name__"):
            raise InputError(
                f"`tools` holds {function!r:.60}, which has no name, types and docstring to show the model. Give a "
                "function that calls it."
            )
        named = getattr(function, "func", function)  # of a partial
        name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
        # A tool is called by its name, so a second one is refused, while rewards only need telling apart.
        names = (f"{CALLABLE}:{name}{f'_{number}' * (number > 1)}" for number in count(1))
        entry = next(entry for entry in names if entry not in self.callables)
        if argument == "tools" and entry != f"{CALLABLE}:{name}":
            raise InputError(f"`tools`: two functions are named {name}. Rename one.")
        self.callables[entry] = function
        return entry

    @contextmanager
    def with_rows(self, rows_by_key: Mapping[str, Rows], folder: Path) -> Iterator[None]:
        """Those keys name the rows, as files in that folder. A call that is refused leaves none there."""
        from dsrlhf.data.given_rows import write_given_rows

        added: list[Path] = []
        try:
            for key, rows in rows_by_key.items():
                argument = "val_data" if key == "data.val_files" else "data"
                if isinstance(rows, str | os.PathLike):
                    self._set(key, argument, os.fspath(rows))
                elif rows is not None:
                    file, is_new = write_given_rows(rows, argument, folder / "rows")
                    added += [file] * is_new
                    self._set(key, argument, str(file))
            yield
        except InputError:
            stored = folder / "config.yaml"
            in_use = stored.read_text(encoding="utf-8") if stored.is_file() else ""
            for file in added:
                if file.name not in in_use and _is_alone():  # other ranks may read it
                    file.unlink(missing_ok=True)
            raise


@without_secrets()
def _train(command: str, call: _Call, data: Rows, val_data: Rows, config: File | None, callbacks: Callbacks) -> Result:
    from dsrlhf.config.loading import settings_for_command
    from dsrlhf.run.guard.history import lineage
    from dsrlhf.run.journal import Journal
    from dsrlhf.train.dispatch import run_stage
    from dsrlhf.train.preflight import check_inputs

    callbacks = _listed(callbacks)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"`callbacks` holds {callback!r:.60}. Give instances of a subclass of dsrlhf.Callback.")
    rows = {"data.train_files": data, "data.val_files": val_data}
    unwritten = {key: "rows" for key in rows if rows[key] is not None}
    folder = settings_for_command(command, _path(config), call.given | unwritten).output_dir
    with call.with_rows(rows, folder):
        settings = settings_for_command(command, _path(config), call.given)
        run_stage(settings, _console(), check_inputs(settings, callables=call.callables), callbacks)
    model, adapter = (path if path.is_dir() else None for path in (folder / "final", folder / "adapter"))
    return Result(folder, model, adapter, lineage(Journal(folder).rows()))


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def _name_of(model: File | Result) -> str:
    if not isinstance(model, str | os.PathLike | Result):
        raise InputError(f"A model is given by its name or its folder, and not as a {type(model).__name__}. Save it.")
    return os.path.expanduser(model.folder if isinstance(model, Result) else model)  # noqa: PTH111


def _path(file: File | None) -> Path | None:
    return Path(file).expanduser() if file else None


def _is_alone() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1"


def _console() -> "Console":
    from dsrlhf.run.console import Console

    return Console(enabled=os.environ.get("RANK", "0") == "0")
