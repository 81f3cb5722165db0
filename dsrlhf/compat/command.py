"""Another tool's command as a native one. Each of its keys acts, is listed as unused, or stops the run."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from dsrlhf.compat.table import Flat, Lacking, Mapped, rule_for
from dsrlhf.compat.values import CommandValues
from dsrlhf.config.loading import build_settings, fields, flatten, settings_for_run
from dsrlhf.config.stages import StageSettings
from dsrlhf.config.stored import BEFORE_THE_KEY_EXISTED, read_stored, run_to_resume, trained_settings_file
from dsrlhf.config.syntax import parse_overrides, to_overrides
from dsrlhf.errors import InputError, did_you_mean


@dataclass(frozen=True)
class NativeCommand:
    words: list[str]  # after `dsrlhf`
    settings: StageSettings  # what those words come to
    notices: list[str]


def native_keys(kind: type[StageSettings], values: CommandValues) -> Flat:
    """A native key that is none of the other tool's passes through, and wins."""
    known = fields(kind, given=values.given)
    return {key: values.resolved(key) for key in values.given if key in known and key not in values.table}


def native_command(
    tool: str, trainer: str, kind: type[StageSettings], values: CommandValues, flat: Flat, moot: Collection[str] = ()
) -> NativeCommand:
    """`flat` is what a translation has made of `values`. The `moot` keys cannot matter to this run."""
    table = values.table
    native = native_keys(kind, values)
    unread = [key for key in values.given if key not in values.read and key not in native]
    names = [*(name for name in table if "*" not in name and rule_for(table, name)), *fields(kind)]
    unused, unknown = [], []
    for key in unread:
        rule = rule_for(table, key)
        if rule is None:
            unknown.append(f"Neither {tool}'s {trainer} nor dsrlhf has the key {key}.{did_you_mean(key, names)}")
        elif key in moot or not isinstance(rule, Lacking):
            unused.append(key)
        elif values.given[key] is not None and values.resolved(key) not in (None, *rule.harmless):
            values.lack(key, rule.what)
    if problems := [*values.lacking, *unknown]:
        raise InputError("\n".join(problems))

    overrides = to_overrides(flat | native)
    try:
        overrides += _tower_as_theirs(kind, parse_overrides(overrides))
        overrides += _back_to_defaults(kind, parse_overrides(overrides))
        settings = settings_for_run(kind, parse_overrides(overrides))
    except InputError as error:
        raise InputError("\n".join([str(error), *_origins(str(error), values)])) from None
    notices = []
    if unused:
        notices.append(f"These keys cannot change what is learnt here, and are left out: {', '.join(unused)}.")
    notices += values.notices
    if not settings.guard.enabled:
        notices.append(f"As in {tool}, nothing rolls back a run that goes wrong. For that, add guard.enabled=true.")
    return NativeCommand([kind.command, *overrides], settings, notices)


def _tower_as_theirs(kind: type[StageSettings], native: Flat) -> list[str]:
    """verl and TRL train the vision tower too. A run that goes on keeps its own choice."""
    if "model.train_vision" in native:
        return []
    settings = settings_for_run(kind, native)
    if folder := run_to_resume(settings.stage, settings.output_dir, settings.trainer.resume_from_path):
        is_theirs = read_stored(trained_settings_file(folder), ()).get("model.train_vision") == "auto"
    else:
        is_theirs = not settings.model.language_model_only
    return ["model.train_vision=auto"] if is_theirs else []


def _back_to_defaults(kind: type[StageSettings], native: Flat) -> list[str]:
    """Such a command says everything, so a resumed run must not keep what it has turned off by leaving it out."""
    kept = settings_for_run(kind, native).provenance.kept
    if not kept:
        return []
    alone = flatten(build_settings(kind, native))
    not_its_choice = (*BEFORE_THE_KEY_EXISTED, "model.lora_rank", "model.quantization")  # the last two: an adapter's
    return to_overrides({key: alone.get(key) for key in kept if key not in not_its_choice})


def _origins(message: str, values: CommandValues) -> Iterator[str]:
    """The keys that the user wrote, for the native ones that a message names."""
    mentioned = set(re.findall(r"\w+(?:\.\w+)+", message))
    for key in values.given:
        rule = values.table.get(key)
        if isinstance(rule, Mapped) and rule.native in mentioned and rule.native != key:
            yield f"{rule.native} comes from {key}."
