"""Checks of a stage's files that need no torch, so that a mistake is reported at once."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dsrlhf.config.stages import PPOSettings, StageSettings
from dsrlhf.data.tables import check_table, column_names, count_rows, find_files
from dsrlhf.errors import InputError
from dsrlhf.rewards.function import FunctionReward
from dsrlhf.rewards.reward import GROUND_TRUTH_COLUMNS
from dsrlhf.runs.fingerprint import fingerprint, model_fingerprint
from dsrlhf.runs.folder import RunFolder

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Inputs:
    files: dict[str, list[Path]]  # by key: data.train_files, and data.val_files if set
    function: FunctionReward | None


def check_inputs(settings: StageSettings, still_to_come: Collection[str] = ()) -> Inputs:
    """`still_to_come` are the model folders that earlier stages of a pipeline will write."""
    patterns = {"data.train_files": settings.data.train_files, "data.val_files": settings.data.val_files}
    files = {key: find_files(found, key) for key, found in patterns.items() if found}
    for key, found in files.items():
        for file in found:
            check_table(file, settings.data_kind)
        if not count_rows(found):
            raise InputError(f"{key}: {', '.join(map(str, found))} has no rows.")

    for key, path in settings.model_paths().items():
        if path not in still_to_come:
            _check_model_folder(key, path)
    template = settings.model.chat_template
    if template and not Path(template).is_file():
        raise InputError(f"model.chat_template: there is no file {template}.")

    function = None
    if isinstance(settings, PPOSettings):
        function = FunctionReward(settings.reward.function) if settings.reward.function else None
        for file in (file for found in files.values() for file in found):
            columns = column_names(file)
            if function:
                function.check_columns(file, columns)
            if settings.reward.rule and GROUND_TRUTH_COLUMNS.isdisjoint(columns):
                raise InputError(
                    f"reward.rule={settings.reward.rule} needs the column `reward_model` (with `ground_truth` in it) "
                    f"or `ground_truth`, but {file} has: {', '.join(columns)}."
                )
    return Inputs(files, function)


def _check_model_folder(key: str, path: str) -> None:
    folder = Path(path)
    if (folder / "config.json").is_file():
        return
    if (folder / "final").is_dir():
        raise InputError(f"{key}={path} is a run folder. Its model is {folder / 'final'}.")
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{key}={path} is only an adapter. Use the merged model, such as its run's final/.")
    if folder.exists():
        raise InputError(f"{key}={path} has no config.json. Name a Hugging Face model folder.")
    if not _HUB_NAME.fullmatch(path):
        raise InputError(f"{key}: there is no folder {path}. The current folder is {Path.cwd()}.")


def run_folder(settings: StageSettings, inputs: Inputs) -> RunFolder:
    digests = {key: fingerprint(files) for key, files in inputs.files.items()}
    digests |= {key: model_fingerprint(path) for key, path in settings.model_paths().items()}
    if settings.model.chat_template:
        digests["model.chat_template"] = fingerprint([Path(settings.model.chat_template)])
    if isinstance(settings, PPOSettings) and settings.reward.function:
        file, _, name = settings.reward.function.rpartition(":")
        digests["reward.function"] = f"{fingerprint([Path(file)])}:{name}"
    return RunFolder(settings, digests)
