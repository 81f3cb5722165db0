"""What `dsrlhf eval RUN` takes from the run: its reward, its environment and its held-out data."""

from collections.abc import Sequence
from pathlib import Path

from dsrlhf.config.eval import EvalCommandSettings
from dsrlhf.config.loading import fields, known_part
from dsrlhf.config.model_paths import run_of
from dsrlhf.config.own_runs import is_own_run, named_inputs, needs_trust
from dsrlhf.config.reward import CALLABLE, KINDS, RewardOptions
from dsrlhf.config.stored import read_stored, settings_file
from dsrlhf.config.syntax import Flat
from dsrlhf.errors import InputError

_SCORER_KEYS = [f"eval.{name}" for name in RewardOptions.model_fields]
_INSTEAD = {
    "reward": "a reward with --rule, --function, --model or --judge",
    "eval": "a reward with --rule, --function, --model or --judge",
    "env": "an environment with env.tools, env.factory or env.agent (env.tools=[] for none)",
    "data": "the prompts with --data",
}


def with_run_settings(names: Sequence[str], given: Flat, trust_run: bool) -> tuple[Flat, list[str]]:
    """`given` over what it leaves to the run, and lines that say what that is. All models get one run's settings."""
    runs = list(filter(None, (run_of(Path(name)) for name in names if Path(name).exists())))
    known = fields(EvalCommandSettings)
    stored = {run: read_stored(settings_file(run), known) for run in reversed(runs) if settings_file(run).is_file()}
    if not stored or given.get("eval.mt_bench"):
        return given, []
    run = max(stored, key=lambda run: _offers(stored[run]))  # among equals, the last that was named
    own = stored[run]
    taken = {} if _names_a_reward(given) else _reward(run, own)
    if any(map(_is_a_reward, taken)):  # an option such as --judge-url then adjusts that reward
        given = {key.replace("eval.", "reward.") if key in _SCORER_KEYS else key: given[key] for key in given}
    if own.get("data.convention") == "trl":
        taken["data.convention"] = "trl"
    if not given.keys() & {"env.tools", "env.factory", "env.agent"}:
        taken |= known_part(EvalCommandSettings, {key: own[key] for key in own if key.startswith("env.")})
    if not given.get("eval.files"):
        taken |= _data(own, prefers_eval="eval.rule" in taken)
    taken = {key: value for key, value in taken.items() if key not in given}

    named = named_inputs(taken)
    _require_usable(run, named, trust_run or is_own_run(own))
    if data := taken.pop("data.val_files", None):
        taken["eval.files"] = data
    notes = [f"From the run {run}, as no other is named: {_shown(named)}"] if named else []
    if any(key.startswith("reward.") and key.endswith(".model") for key in named):
        notes.append(f"{run} was trained against that reward model. Confirm a gain with another reward.")
    return taken | given, notes


def _offers(stored: Flat) -> tuple[bool, bool, bool]:
    """Most telling first."""
    named = named_inputs(stored)
    return any(key.startswith(("reward.", "env.")) for key in named), "eval.files" in named, "data.val_files" in named


def _is_a_reward(key: str) -> bool:
    return key.startswith("reward.") and key.rpartition(".")[2] in KINDS and not key.startswith("reward.weights.")


def _names_a_reward(given: Flat) -> bool:
    """Other `reward.*` and `eval.*` keys adjust the run's."""
    return any(key.removeprefix("eval.") in KINDS or _is_a_reward(key) for key in given)


def _reward(run: Path, stored: Flat) -> Flat:
    """As validation applies it. A stage without a reward has the scorer of its own evaluation."""
    taken = known_part(EvalCommandSettings, {key: stored[key] for key in stored if key.startswith("reward.")})
    if not any(_is_a_reward(key) and value for key, value in taken.items()):
        taken = {key: stored[key] for key in _SCORER_KEYS if key in stored} if stored.get("eval.files") else {}
    elif stored.get("reward.verl_manager"):
        raise InputError(
            f"{run} has reward.verl_manager, by which only training reads episodes. Name {_INSTEAD['reward']}."
        )
    for key in [key for key in taken if key.startswith("reward.weights.") or key.endswith(".weight")]:
        final_key = "final_weight".join(key.rsplit("weight", 1))
        taken.pop(final_key, None)
        if stored.get(final_key) is not None:
            try:
                taken[key] = (float(taken[key]) + float(stored[final_key])) / 2
            except (TypeError, ValueError):
                raise InputError(f"{settings_file(run)}: {key} and {final_key} must be numbers.") from None
    return {key: value for key, value in taken.items() if not key.endswith(".judge_cache")}  # it is written to


def _data(stored: Flat, prefers_eval: bool) -> Flat:
    if stored.get("eval.files") and (prefers_eval or not stored.get("data.val_files")):
        return {"eval.files": stored["eval.files"]}
    return {
        key: stored[key]
        for key in ("data.val_files", "data.prompt_key")
        if stored.get("data.val_files") and key in stored
    }


def _require_usable(run: Path, named: dict[str, list[str]], is_trusted: bool) -> None:
    for key, entries in named.items():
        if any(entry.startswith(f"{CALLABLE}:") for entry in entries):
            instead = _INSTEAD[key.partition(".")[0]]
            raise InputError(f"{run} got its {key} from a script. Give it to dsrlhf.evaluate too, or name {instead}.")
    risky = {key: entries for key, entries in named.items() if any(needs_trust(key, entry) for entry in entries)}
    if risky and not is_trusted:
        others = dict.fromkeys(_INSTEAD["data" if key.endswith("files") else key.partition(".")[0]] for key in risky)
        raise InputError(
            f"{run} names code to run or an address to ask, and you did not start it from this folder on this machine: "
            f"{_shown(risky)}\nIf you trust those, add --trust-run. Or name {', and '.join(others)}."
        )


def _shown(named: dict[str, list[str]]) -> str:
    return " ".join(f"{key}={one[0] if len(one) == 1 else '[' + ','.join(one) + ']'}" for key, one in named.items())
