"""Checks of a stage's files that need no torch, so that a mistake is reported at once."""

import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from dsrlhf.config.adapter import (
    Adapter,
    changes_of,
    is_adapter_folder,
    plain_model,
    settings_of_checkpoint,
    settle_adapter,
)
from dsrlhf.config.env import EnvSettings
from dsrlhf.config.model_paths import check_model_folder, is_unfinished, weights_folder
from dsrlhf.config.sections import as_list
from dsrlhf.config.stages import PolicySettings, PPOSettings, StageSettings
from dsrlhf.data.fingerprint import contents_digest, fingerprint, model_fingerprint
from dsrlhf.data.image_rows import ImageRules
from dsrlhf.data.importing.direct import check_source, choices_of, is_ready
from dsrlhf.data.importing.sources import Source, Split, find_sources, sources_fingerprint
from dsrlhf.data.ownership import require_own
from dsrlhf.data.tables import column_names, count_rows
from dsrlhf.data.user_fingerprint import callables_fingerprint, function_fingerprint, imports_digest
from dsrlhf.envs.packing import Callables, given_to
from dsrlhf.errors import InputError
from dsrlhf.eval.answers import Task
from dsrlhf.eval.scoring import load_task
from dsrlhf.rewards.functions import RewardFunctions, check_parts
from dsrlhf.run.folder import RunFolder
from dsrlhf.run.rerun import ELSEWHERE
from dsrlhf.user_code import names_a_function


@dataclass(frozen=True)
class Inputs:
    entries: dict[str, list[list[Source]]]  # by key (data.train_files, and data.val_files if set): each entry's files
    reward_fns: RewardFunctions = field(default_factory=RewardFunctions)
    to_convert: Collection[str] = ()  # the keys whose files are not all Parquet in the stage's schema
    task: Task | None = None  # the evaluation's
    notes: Sequence[str] = ()  # which files were taken from folders and globs
    adapter: Adapter | None = None  # the one that the run starts from
    callables: Callables = field(default_factory=dict)  # that a script has handed over

    @property
    def files(self) -> dict[str, list[Source]]:
        return {key: list(chain(*entries)) for key, entries in self.entries.items()}


def check_inputs(
    settings: StageSettings,
    still_to_come: Collection[str] = (),
    callables: Callables | None = None,
    first_model: str = "",
) -> Inputs:
    """`still_to_come` are the models and files that a pipeline will write first. The result lacks those files.

    `first_model` is the one that the pipeline starts from.
    """
    notes: list[str] = []

    def find(patterns: Sequence[str], key: str, split: Split) -> list[list[Source]]:
        present = [pattern for pattern in patterns if pattern not in still_to_come]
        return [find_sources([pattern], key, split, notes.append) for pattern in present]

    entries = {"data.train_files": find(settings.data.train_files, "data.train_files", "train")}
    if settings.data.val_files:
        entries["data.val_files"] = find(settings.data.val_files, "data.val_files", "validation")
    parts = [*settings.reward_parts(), *settings.eval_parts()]
    reward_fns = RewardFunctions.load(parts, callables)
    task = None
    check_parts(part for part in parts if part.value not in still_to_come)
    if isinstance(settings, PolicySettings) and settings.eval_parts():
        if any(file in still_to_come for file in settings.eval.files):
            find(settings.eval.files, "eval.files", "test")
        else:
            data = settings.data
            own = reward_fns.of(settings.eval_parts())
            like = first_model if settings.model.path in still_to_come else settings.model.path
            images = ImageRules.of_models(like, fetches=data.fetch_images)
            task = load_task(settings.eval, own, data.chat_template_kwargs, images, convention=data.convention)
    to_convert = {
        key for key, found in entries.items() if not _are_ready(key, list(chain(*found)), settings, reward_fns)
    }
    for key, name in settings.model_paths().items():
        if name not in still_to_come and is_unfinished(Path(name)):
            notes.append(f"{key}={name} is not finished, and stands for {weights_folder(name, f'{key}={name}')}.")
    adapter = settle_adapter(settings.model, ask_hub=settings.model.path not in still_to_come)
    if adapter and adapter.is_scorer and settings.stage != "rm":
        raise InputError(
            f"{settings.model.adapter} is a reward model's or a critic's adapter. Name a language model's."
        )
    eos = settings_of_checkpoint(adapter.folder).get("data.eos_token") if adapter else None
    if eos and not settings.model.merge_reason and not getattr(settings.data, "eos_token", None):
        raise InputError(
            f"{settings.model.adapter} holds no tokenizer, and its run had data.eos_token={eos}. Repeat that, or give "
            "the checkpoint's own folder as model.path."
        )
    _check_models(settings, still_to_come)
    _check_extras(settings)
    if isinstance(settings, PPOSettings):
        settings.env.require_files()
        given_to(settings.env, callables or {})
    return Inputs(entries, reward_fns, to_convert, task, notes, adapter, callables or {})


def _are_ready(key: str, sources: Sequence[Source], settings: StageSettings, reward_fns: RewardFunctions) -> bool:
    """Whether the stage can read them as they are. Raises for a local file that it could not convert either."""
    local = [s for s in sources if isinstance(s, Path)]
    claimed = reward_fns.of(settings.reward_parts()).named_columns
    choices = choices_of(settings.data_kind, settings.data)
    others = [file for file in local if not is_ready(file, choices, claimed)]
    for file in others:
        check_source(file, choices)
    if others or local != sources:
        return False
    if local and not count_rows(local):
        raise InputError(f"{key}: {', '.join(map(str, local))} has no rows.")
    for file in local:
        reward_fns.of(settings.reward_parts(key)).check_columns(file, column_names(file))
    return True


def _check_models(settings: StageSettings, still_to_come: Collection[str]) -> None:
    """Other than those of rewards."""
    rewards = {part.key for part in settings.reward_parts()}
    for key, path in settings.model_paths().items():
        if key not in rewards and path not in still_to_come:
            check_model_folder(key, path, config_will_do=key == "model.path" and settings.stage == "rm")
    template = settings.model.template_file
    if template and not template.is_file():
        raise InputError(f"model.chat_template: there is no file {template}.")


def _check_extras(settings: StageSettings) -> None:
    for tracker in {"wandb", "tensorboard"}.intersection(settings.trainer.logger):
        if not importlib.util.find_spec(tracker):
            raise InputError(f"trainer.logger names {tracker}, which is not installed: pip install 'dsrlhf[{tracker}]'")
    if isinstance(settings, PPOSettings) and settings.rollout.name == "vllm" and not importlib.util.find_spec("vllm"):
        raise InputError("rollout.name=vllm, but vLLM is not installed: pip install 'dsrlhf[vllm]'")


def check_pipeline(stages: Sequence[StageSettings], files_to_come: Sequence[str] = ()) -> list[Inputs]:
    """A wrong path in the last stage should not surface only after the first has trained."""
    finals = [str(settings.output_dir / "final") for settings in stages]
    checked = [
        check_inputs(settings, [*finals[:index], *files_to_come], first_model=stages[0].model.path)
        for index, settings in enumerate(stages)
    ]
    if any(settings.trainer.report for settings in stages):
        require_own([stages[0].output_dir.parent / "report.html"], ELSEWHERE)
    for index, settings in enumerate(stages):
        RunFolder(settings, {}).require_own(stages[: index + 1])
    return checked


def run_folder(settings: StageSettings, inputs: Inputs) -> RunFolder:
    digests = {key: sources_fingerprint(sources) for key, sources in inputs.files.items()}
    digests |= {key: _named_fingerprint(key, name) for key, name in settings.model_paths().items()}
    if tokenizer := getattr(settings.model, "tokenizer", None):
        digests["model.tokenizer"] = model_fingerprint(tokenizer)
    if inputs.adapter:
        digests["model.adapter"] = model_fingerprint(str(inputs.adapter.folder))
    if template := settings.model.template_file:
        digests["model.chat_template"] = fingerprint([template])
    digests |= inputs.reward_fns.fingerprints(settings.reward_parts())
    for part in settings.reward_parts():
        if part.kind == "judge" and part.options.judge_prompt:
            digests[f"{part.prefix}.judge_prompt"] = fingerprint([Path(part.options.judge_prompt)])
    digests |= {key: function_fingerprint(value) for key, value in settings.user_functions().items()}
    if isinstance(settings, PPOSettings):
        digests |= {key: _env_fingerprint(settings.env, key) for key in settings.env.files()}
        for key, entries in settings.env.callables().items():
            given = callables_fingerprint([inputs.callables[entry] for entry in entries])
            digests[key] = digests.get(key, "") + given
    return RunFolder(settings, digests)


def _named_fingerprint(key: str, name: str) -> str:
    """Of the weights that the name stands for, and of an adapter's base."""
    changes = changes_of(name)
    weights = str(changes or plain_model(name))
    parts = [model_fingerprint(weights)]
    if key == "teacher.model" and Path(weights) != Path(name):  # as stored runs have it
        parts.insert(0, model_fingerprint(name) if Path(name).exists() else name)
    if changes and is_adapter_folder(weights):
        parts += [f"+{model_fingerprint(base)}" for base in [Adapter.read(weights).base] if base]
    return "/".join(parts)


def _env_fingerprint(env: EnvSettings, key: str) -> str:
    """Of the files, and of the names in them. Their folders may move."""
    value = getattr(env, key.removeprefix("env."))
    names = [entry.rpartition(":")[2] for entry in as_list(value) if names_a_function(entry)]
    return f"{','.join(names)}/{contents_digest(env.files()[key])}/{imports_digest(env.files()[key])}"
