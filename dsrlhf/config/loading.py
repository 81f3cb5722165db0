"""Defaults, then the settings of a run that resumes, then YAML, then `key=value`, into typed and frozen settings."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from dsrlhf.compat.table import Idle, Lacking, Mapped, Translation, aliases, rule_for
from dsrlhf.compat.trl.table import STAGE_OF, WRITTEN_FOR
from dsrlhf.compat.trl.table import TABLES as TRL_TABLES
from dsrlhf.compat.verl.table import ALIASES_OF, PPO, A, other_defaults
from dsrlhf.config.deepspeed_json import read_deepspeed_json
from dsrlhf.config.env import EnvSettings
from dsrlhf.config.guard import PPOGuardSettings
from dsrlhf.config.marks import Mark
from dsrlhf.config.model import PROCESSOR_KWARGS
from dsrlhf.config.rollout import ENGINE_KWARGS
from dsrlhf.config.sections import LIMITS, TEMPLATE_KWARGS, Section, TemplateSettings
from dsrlhf.config.stages import STAGES, PPOSettings, Provenance, StageSettings
from dsrlhf.config.stored import given_keys, is_finished, read_stored, run_to_resume, trained_settings_file
from dsrlhf.config.syntax import Flat, parse_overrides, read_yaml
from dsrlhf.errors import InputError, nearest

S = TypeVar("S", bound=StageSettings)
AnySection = TypeVar("AnySection", bound=Section)


def load_settings(kind: type[S], config: Path | None = None, overrides: Iterable[str] = ()) -> S:
    return settings_for_run(kind, *read_config(kind, config), parse_overrides(overrides))


def settings_for_command(command: str, config: Path | None, given: Flat) -> StageSettings:
    """`command` is a stage's, or grpo."""
    if command != "grpo":
        kind = next(kind for kind in STAGES.values() if kind.command == command)
        return settings_for_run(kind, *read_config(kind, config), given)
    layers = ({"algorithm.adv_estimator": "grpo"}, *read_config(PPOSettings, config), given)
    try:
        settings = settings_for_run(PPOSettings, *layers)
    except InputError as error:
        raise InputError(str(error).replace("`ppo` has no setting", "`grpo` has no setting")) from None
    if (estimator := settings.algorithm.adv_estimator) != "grpo":
        raise InputError(f"algorithm.adv_estimator={estimator} is not GRPO. Remove it, or run `ppo`.")
    return settings


def read_config(kind: type[StageSettings], config: Path | None) -> list[Flat]:
    """The layers of a stage's YAML file, which may be a recipe of that stage alone."""
    flat = read_yaml(config) if config else {}
    sections = {key.partition(".")[0] for key in flat}
    if not sections or not sections <= {"common", "files", *STAGES}:
        return [flat]
    if "files" in sections:
        raise InputError(f"{config} is a recipe that makes files. Run it with: dsrlhf pipeline --recipe {config}")
    if sections - {"common", kind.stage}:
        raise InputError(f"{config} is a recipe with other stages. Run it with: dsrlhf pipeline --recipe {config}")
    return [
        {key.removeprefix(prefix): value for key, value in flat.items() if key.startswith(prefix)}
        for prefix in ("common.", f"{kind.stage}.")
    ]


def fields(section: type[Section], prefix: str = "", given: Collection[str] = ()) -> dict[str, FieldInfo]:
    """Every setting of a section, by dotted key. Keys with a user-chosen name in them are listed if `given`."""
    return {key: field for key, field, _ in _walk(section, prefix, given)}


def known_part(section: type[Section], stored: Flat) -> Flat:
    """Without the keys that only another release has."""
    known = fields(section, given=stored)
    return {key: value for key, value in stored.items() if key in known}


def marked(section: type[Section], mark: Mark, given: Collection[str] = ()) -> list[str]:
    """The keys of `fields` that have this mark, or lie in a section that has it."""
    return [key for key, _, metadata in _walk(section, "", given) if mark in metadata]


def common_keys(kind: type[StageSettings]) -> list[str]:
    rare = marked(kind, Mark.RARE)
    return [key for key in marked(kind, Mark.COMMON) if key not in rare]


def _walk(
    section: type[Section], prefix: str, given: Collection[str], outer: Sequence[Any] = ()
) -> Iterator[tuple[str, FieldInfo, list[Any]]]:
    """Each setting's key and field, with the metadata of that field and of the sections around it."""
    for name, field in section.model_fields.items():
        inner = f"{prefix}{name}."
        metadata = [*outer, *field.metadata]
        if name.endswith("_kwargs"):  # whose names are another program's
            yield from ((key, field, metadata) for key in given if key.startswith(inner))
        elif get_origin(field.annotation) is dict:
            groups = (key.removeprefix(inner).partition(".")[0] for key in given if key.startswith(inner))
            for group in dict.fromkeys(groups):
                yield from _walk(get_args(field.annotation)[1], f"{inner}{group}.", given, metadata)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, inner, given, metadata)
        else:
            yield prefix + name, field, metadata


def flatten(settings: Section, given_only: bool = False) -> Flat:
    return dotted(settings.model_dump(exclude_unset=given_only))


def dotted(tree: Mapping[str, Any], prefix: str = "") -> Flat:
    """Paths become text."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return str(value) if isinstance(value, Path) else value

    flat: Flat = {}
    for name, value in tree.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": plain(value)}
    return flat


def build_settings(kind: type[S], *layers: Mapping[str, Any]) -> S:
    """Each later layer overrides those before it. No run folder has a say."""
    return _resolve(kind, _translate(kind, layers), kept={})


def settings_for_run(kind: type[S], *layers: Mapping[str, Any]) -> S:
    """As `build_settings`. Where they resume a run, it keeps the defaults that it has trained with."""
    command = _translate(kind, layers)
    kept = _kept_from_run(kind, command.flat)
    while True:
        try:
            return _resolve(kind, command, kept)
        except InputError as error:
            # A kept value gives way where the command contradicts it, or has removed what it was an option of.
            if not (key := _first_named(kept, str(error))):
                raise
            del kept[key]


def _translate(kind: type[StageSettings], layers: Iterable[Mapping[str, Any]]) -> Translation:
    translation = Translation(ALIASES_OF[kind.command], fields(kind))
    for layer in layers:
        translation.add(layer)
    return translation


def _resolve(kind: type[S], command: Translation, kept: Flat) -> S:
    try:
        settings = _build(kind, kind.command, kept | command.flat)
        read_deepspeed_json(settings.engine, settings)
    except InputError as error:
        raise command.explained(error) from None
    settings.set_provenance(
        Provenance(set(command.flat), kept, command.notices + other_defaults(command, flatten(settings)))
    )
    return settings


def _first_named(keys: Collection[str], message: str) -> str | None:
    """A message may name a key by its ending, or name its section."""
    names = re.findall(r"\w+(?:\.[\w-]+)+", message)
    return next((key for name in names for key in keys if f".{name}." in f".{key}."), None)


def _kept_from_run(kind: type[StageSettings], given: Flat) -> Flat:
    """Empty for a new run, and for a command that by itself comes to the settings of the run that it resumes."""
    try:
        if not TypeAdapter(bool).validate_python(given.get("trainer.resume", True)):
            return {}
        output_dir = Path(str(given.get("trainer.output_dir") or kind.default_output_dir())).expanduser()
        checkpoint = given.get("trainer.resume_from_path")
        if not (folder := run_to_resume(kind.stage, output_dir, checkpoint and str(checkpoint))):
            return {}
        file = trained_settings_file(folder)
        stored = known_part(kind, read_stored(file, fields(kind)))
        run = flatten(_build(kind, kind.command, stored))
    except (ValidationError, InputError):  # reported with the command's other mistakes, or as the run starts
        return {}

    # To take a key out of the command is to change it, back to its default.
    not_kept = {*given, *given_keys(file), *marked(kind, Mark.NOT_KEPT, given=stored)}
    if is_finished(folder) or not given.keys().isdisjoint(LIMITS):  # the old limit would stand in the way of a new one
        not_kept.update(LIMITS)
    open_keys = [key for key in run if key not in not_kept]
    with suppress(InputError):
        alone = flatten(_build(kind, kind.command, given))
        if all(alone.get(key) == run[key] for key in open_keys):
            return {}
    derived = _derived(kind, stored, run, open_keys)
    return {key: run[key] for key in open_keys if key not in derived}


def _derived(kind: type[StageSettings], stored: Flat, run: Flat, keys: list[str]) -> set[str]:
    """Those of `keys` without which `stored` still resolves to `run`.

    They are derived anew, so that the critic's learning rate, say, still follows an actor's that the command changes.
    """

    def can_spare(spared: set[str]) -> bool:
        with suppress(InputError):
            return flatten(_build(kind, kind.command, {k: v for k, v in stored.items() if k not in spared})) == run
        return False

    known = fields(kind, given=stored)
    at_default = {key for key in keys if run[key] == known[key].default}
    derived = at_default if can_spare(at_default) else set()  # most keys, in one try
    for key in reversed(keys):  # of a switch and a coefficient that imply each other, the switch stays
        if key not in derived and can_spare(derived | {key}):
            derived.add(key)
    return derived


class _GuardAlone(Section):
    guard: PPOGuardSettings


def load_guard_settings(config: Path | None = None, overrides: Iterable[str] = ()) -> PPOGuardSettings:
    """`config` may hold a whole stage's settings; only the guard's are read."""
    stored = {key: value for key, value in (read_yaml(config) if config else {}).items() if key.startswith("guard.")}
    return _build(_GuardAlone, "diagnose", stored | parse_overrides(overrides)).guard


class _EnvAlone(Section):
    env: EnvSettings


def load_env_settings(command: str, overrides: Iterable[str]) -> EnvSettings:
    return _build(_EnvAlone, command, parse_overrides(overrides)).env


class _TemplateAlone(Section):
    data: TemplateSettings = TemplateSettings()


def load_template_variables(command: str, overrides: Iterable[str]) -> dict[str, Any]:
    flat = parse_overrides(overrides)
    for key in flat:
        if not key.startswith(f"{TEMPLATE_KWARGS}."):
            raise InputError(f"{key}: `{command}` takes no settings but {TEMPLATE_KWARGS}.NAME.")
    return _build(_TemplateAlone, command, flat).data.chat_template_kwargs


def load_command_settings(kind: type[AnySection], command: str, given: Flat) -> AnySection:
    """Of a command that runs models and trains none."""
    settings = _build(kind, command, given)
    read_deepspeed_json(dict(settings)["engine"])
    return settings


def _build(kind: type[AnySection], command: str, flat: Mapping[str, Any]) -> AnySection:
    known = fields(kind, given=flat)
    tree: dict[str, Any] = {}
    for key in known:
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {}) if isinstance(branch, dict) else branch
        if not isinstance(branch, dict) or (key in flat and name in branch):
            raise InputError(f"{key} is set both as a whole and by its parts. Keep one of the two.")
        if key in flat:
            branch[name] = flat[key]

    # A YAML section whose lines are all commented out reads as null.
    unknown = [key for key in flat if key not in known and not (flat[key] is None and _is_group(key, known))]
    if unknown:
        raise InputError("\n".join(_explain_unknown(key, command, known) for key in unknown))
    try:
        settings = kind.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain_invalid(detail, known) for detail in error.errors())) from None
    settings.freeze()
    return settings


def _is_group(key: str, known: Iterable[str]) -> bool:
    return key in (TEMPLATE_KWARGS, ENGINE_KWARGS, PROCESSOR_KWARGS) or bool(_below(key, known))


def _below(section: str, known: Iterable[str]) -> list[str]:
    return [key for key in known if key.startswith(f"{section}.")]


def _explain_unknown(key: str, command: str, known: Mapping[str, FieldInfo]) -> str:
    if key == TEMPLATE_KWARGS:
        return f"Set each variable by itself, as in {key}.enable_thinking=false."
    if key == ENGINE_KWARGS:
        return f"Set each argument by itself, as in {key}.kv_cache_dtype=fp8."
    if key == PROCESSOR_KWARGS:
        return f"Set each by itself, as in {key}.max_pixels=200000."
    if inner := _below(key, known):
        return f"{key} is a group of settings. Set one of them, such as {inner[0]}."
    if translation := in_trls_terms(key, command):
        return f"`{command}` has no setting {key}. {translation}"
    same_ending = [name for name in known if name.endswith(f".{key}")]
    owners = [f"`{stage.command}`" for stage in STAGES.values() if key in fields(stage)]
    elsewhere = f" (it belongs to {' and '.join(owners)})" if owners else ""
    guess = " or ".join(same_ending) or _meant_by(key, known)
    hint = f" Did you mean {guess}?" if guess else ""
    verl = " `dsrlhf verl ppo` takes all of verl's keys." if key.startswith(A) else ""
    return f"`{command}` has no setting {key}{elsewhere}.{hint}{verl}"


def in_trls_terms(key: str, command: str) -> str | None:
    """What to do with one of TRL's keys that was given to a native command."""
    stage = next((kind.stage for kind in STAGES.values() if kind.command == command), None)
    for trainer in (trainer for trainer, own in STAGE_OF.items() if own == stage):
        rule = rule_for(TRL_TABLES[trainer], key)
        takes_all = f"`dsrlhf trl {trainer}` takes TRL's flags and configs as they are."
        if isinstance(rule, Mapped) and "." in rule.native:
            here = WRITTEN_FOR.get(key, f"{rule.native} decides that here")
            return f"It is TRL's, and {here}. {takes_all}"
        if isinstance(rule, Lacking):
            return f"It is TRL's, and dsrlhf lacks {rule.what}."
        if isinstance(rule, Idle):
            return f"It is TRL's, and is not needed here. {takes_all}"
    return None


def _meant_by(key: str, known: Collection[str]) -> str | None:
    """The counterpart of one of verl's keys, or else a setting or an alias that is spelt nearly so."""
    for rule in (rule_for(PPO, key), rule_for(PPO, A + key)):
        if isinstance(rule, Mapped | Idle) and rule.native in known:
            return rule.native
    named = {name: native for table in ALIASES_OF.values() for name, (native, _) in aliases(table).items()}
    spellings = {name: native for name, native in named.items() if native in known and not name.startswith(A)}
    nearby = nearest(key.removeprefix(A), [*known, *spellings])
    return nearby and spellings.get(nearby, nearby)


def _explain_invalid(detail: Mapping[str, Any], known: Mapping[str, FieldInfo]) -> str:
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "missing" and isinstance(detail["input"], dict):
        return f"{key} is required. {known[key].description}."
    if detail["type"] == "less_than_equal" and detail["ctx"]["le"] >= 1000:
        return f"{key}={detail['input']!s:.60} is over the limit of {detail['ctx']['le']:,.0f}. Lower it."
    return f"{key}={detail['input']!r:.200}: {detail['msg']}."
