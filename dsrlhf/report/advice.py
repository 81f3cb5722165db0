"""Fits a problem's advice to a run: to its stage, to what it has set already, and to what its folder shows."""

import re
from collections.abc import Collection, Iterable

from dsrlhf.config.loading import fields
from dsrlhf.config.stages import STAGES
from dsrlhf.report.outcome import pair_accuracy
from dsrlhf.report.record import Record
from dsrlhf.run.guard.events import Interventions
from dsrlhf.run.guard.problems import (
    CHECK_REWARD,
    FEWER_STEPS,
    LOOSER_KL,
    LOWER_LR,
    MORE_STEPS,
    RAISE_LR,
    TIGHTER_KL,
    Problem,
    Suggestion,
)
from dsrlhf.run.guard.rules import CUT_OFF

_MAX_SUGGESTIONS = 3
_REWARD_KEYS = ("reward.model", "reward.judge", "reward.function", "reward.rule")
_KINDS = "(model|judge|function|rule)"
_NEEDING_A_REWARD = ("reward.", "algorithm.use_kl_in_reward")
_NO_LIMIT_IF_UNSET = ("guard.patience", "eval.limit", "teacher.clip")
_SERVICES = {"teacher": "teacher.", "sampler": "rollout.", "environment": "env."}  # and how their keys begin
_FACTORS = {  # the guard's, by the setting that each multiplies
    "algorithm.kl_ctrl.kl_coef": "kl_coef",
    "actor.kl_loss_coef": "kl_coef",
    "actor.optim.lr": "actor_lr",
    "critic.optim.lr": "critic_lr",
    "optim.lr": "lr",
    "rollout.max_staleness": "staleness",
}
_FEW_HELD_OUT_ROWS = 100
_IDLE_SHARE = 0.1  # of the steps' time
_CUT_OFF_FROM_THE_START = 0.1  # share of responses


def ruled_out(problems: Iterable[Problem], record: Record) -> set[Suggestion]:
    """A run that has gone too far is not told to go further, whichever of its problems is the graver."""
    advised = {advice for problem in problems for advice in problem.advice}
    found = {RAISE_LR, LOOSER_KL} if advised & {LOWER_LR, TIGHTER_KL} else set()
    return found | ({MORE_STEPS} if FEWER_STEPS in advised or record.ending else set())


def advice_for(problem: Problem, record: Record, without: Collection[Suggestion] = ()) -> list[Suggestion]:
    """What applies to the run's stage and is not done yet, with the values in force."""
    fitted = [_with_the_runs_key(advice, record) for advice in _candidates(problem, record) if advice not in without]
    valued = [advice._replace(now=_current_value(record, advice.key)) for advice in fitted]
    keys = _keys(record)
    applicable = [advice for advice in valued if advice.key in keys and not _is_done(advice)]
    if record.has_only_a_teacher:
        applicable = [advice for advice in applicable if not advice.key.startswith(_NEEDING_A_REWARD)] or applicable
    return applicable[:_MAX_SUGGESTIONS]


def _with_the_runs_key(advice: Suggestion, record: Record) -> Suggestion:
    """A problem names the usual setting. In this run another may do that job."""
    settings = record.settings
    if advice == TIGHTER_KL and settings.get("actor.use_kl_loss") != "true":
        if settings.get("algorithm.use_kl_in_reward") == "false":
            return Suggestion("set", "algorithm.use_kl_in_reward", "to true")
        if settings.get("algorithm.kl_ctrl.type") == "adaptive":  # it would undo a higher coefficient
            return Suggestion("lower", "algorithm.kl_ctrl.target_kl")
    match advice.key:
        case "reward.*":
            return advice._replace(key=_reward_key(record))
        case "env.*":
            return advice._replace(key=_env_key(record))
        case "actor.optim.lr" if record.stage != "ppo":
            return advice._replace(key="optim.lr")
        case "algorithm.kl_ctrl.kl_coef" if settings.get("actor.use_kl_loss") == "true":
            return advice._replace(key="actor.kl_loss_coef")
        case "trainer.total_epochs" if settings.get("trainer.max_steps"):
            return advice._replace(key="trainer.max_steps")
        case "eval.every_steps" if settings.get("eval.every_epochs"):
            return advice._replace(key="eval.every_epochs")
        case key if key in _NO_LIMIT_IF_UNSET and not settings.get(key):
            return advice._replace(verb="set")
    return advice


def _candidates(problem: Problem, record: Record) -> list[Suggestion]:
    """The problem's usual advice, unless the run shows a likelier cause."""
    usual = list(problem.advice)
    match problem:
        case Problem.FAILURE:
            return _for_failure(record) or usual
        case Problem.UNAVAILABLE:
            return _for_the_service_that_was_down(record, usual)
        case Problem.DEAD_REWARD:
            return [CHECK_REWARD._replace(key=_dead_part_key(record))]
        case Problem.HACKING if record.history.has_model_reward:
            return usual[::-1]  # a rule can be fixed, but any reward model is wrong far from its training data
        case Problem.LEFT_TEACHER if record.has_only_a_teacher:
            return [LOWER_LR, Suggestion("lower", "teacher.clip")]
        case Problem.WORSE if record.settings.get("algorithm.loss") in ("simpo", "orpo"):
            return [LOWER_LR]  # they have no reference for a higher beta to hold the model to
        case Problem.COLLAPSE if not _number(record, "actor.entropy_coeff"):
            return [advice for advice in usual if advice.key != "actor.entropy_coeff"]
        case Problem.CUT_OFF if record.history.has(CUT_OFF) and record.history.start(CUT_OFF) < _CUT_OFF_FROM_THE_START:
            return usual[::-1]  # responses that have grown need a penalty, more than a higher limit
        case Problem.EQUAL_SCORES if record.compares_groups and record.values("critic/score/std")[-1:] != [0]:
            return [
                Suggestion("raise", "rollout.n"),
                Suggestion("set", "algorithm.filter_groups.enable", "to true"),
                usual[-1],
            ]
        case Problem.LOGPROB_GAP:
            return [*_causes_of_a_log_prob_gap(record), *usual]
        case Problem.OVERSHOOT if (_number(record, "actor.ppo_epochs") or 1) > 1:
            return [Suggestion("lower", "actor.ppo_epochs"), LOWER_LR]
        case Problem.NO_GAIN:
            *more_training, more_rows = usual
            if record.evaluation:
                more_rows = more_rows._replace(key="eval.files")
            has_few_rows = 0 < _held_out_rows(record) < _FEW_HELD_OUT_ROWS
            return [more_rows, *more_training] if has_few_rows else [*more_training, more_rows]
        case Problem.UNCONFIRMED_GAIN | Problem.LENGTH_DECIDES if _has_an_independent_reward(record):
            return [CHECK_REWARD]
        case Problem.OUT_OF_MEMORY:
            return _for_memory(record, usual)
        case Problem.SLOW_GENERATION if _number(record, "rollout.max_staleness"):
            return _for_slow_overlapped_generation(record)
    return usual


def _for_failure(record: Record) -> list[Suggestion]:
    """An error may name its setting, or else the file or model that a setting gave."""
    reason = str(record.status.get("reason"))
    if reason.startswith("Cannot write"):
        return [Suggestion("free disk space in", "trainer.output_dir"), Suggestion("lower", "trainer.keep_checkpoints")]
    named = [key for key in re.findall(r"\w+(?:\.\w+)+", reason) if key in _keys(record)]
    for key in ("model.path", *_REWARD_KEYS[:3], "reward.validation.function", "reward.judge_url"):
        value = record.settings.get(key) or ""
        if "/" in value and value in reason:  # a bare name may be an ordinary word
            named.append(key)
    return [Suggestion("check", key) for key in dict.fromkeys(named)]


def _for_the_service_that_was_down(record: Record, usual: list[Suggestion]) -> list[Suggestion]:
    """The one that the last pause names, or else each one that the run has."""
    fitted = [_with_the_runs_key(advice, record) for advice in usual]
    services = {name: [one for one in fitted if one.key.startswith(start)] for name, start in _SERVICES.items()}
    in_use = {name: advice for name, advice in services.items() if record.settings.get(advice[0].key)} or services
    reasons = [event.reason.lower() for event in record.events if event.rule == "unavailable"]
    for name, advice in in_use.items():
        if reasons and (name in reasons[-1] or any(one.key in reasons[-1] for one in advice)):
            return advice
    if len(in_use) == 1:
        return next(iter(in_use.values()))
    return [advice[0] for advice in in_use.values()]


def _causes_of_a_log_prob_gap(record: Record) -> list[Suggestion]:
    advice = []
    if _number(record, "rollout.max_staleness"):
        advice.append(Suggestion("lower", "rollout.max_staleness"))
    if _number(record, "rollout.importance_cap") == 0:
        advice.append(Suggestion("set", "rollout.importance_cap", "to 2"))
    if record.settings.get("rollout.merge_lora") == "true":
        advice.append(Suggestion("set", "rollout.merge_lora", "to false"))
    return advice


def _for_memory(record: Record, usual: list[Suggestion]) -> list[Suggestion]:
    reason = str(record.status.get("reason")) if record.status.get("state") == "failed" else ""
    if "one sequence" in reason:  # no budget is smaller than that
        return [Suggestion("lower", "data.max_length"), Suggestion("set", "engine.activation_offload", "to true")]
    smaller_budget, *others = usual
    budgets = [
        event.figures["max_tokens_per_rank"] for event in record.events if "max_tokens_per_rank" in event.figures
    ]
    return [smaller_budget._replace(how=f"to {min(budgets):.0f}" if budgets else ""), *others]


def _for_slow_overlapped_generation(record: Record) -> list[Suggestion]:
    advice = [Suggestion("raise", "rollout.max_num_seqs"), Suggestion("lower", "rollout.max_new_tokens")]
    if record.settings.get("rollout.url"):
        advice.insert(0, Suggestion("add servers to", "rollout.url"))
    # More staleness helps only if the sampler is sometimes idle.
    if sum(record.values("timing_s/wait_for_trainer")) > _IDLE_SHARE * sum(record.values("timing_s/step")):
        advice.insert(0, Suggestion("raise", "rollout.max_staleness"))
    return advice


def _has_an_independent_reward(record: Record) -> bool:
    return any(record.settings.get(key.replace("reward.", "reward.validation.")) for key in _REWARD_KEYS)


def _held_out_rows(record: Record) -> int:
    """0 if unknown."""
    if accuracy := pair_accuracy(record):
        return accuracy.pairs
    return int(max(record.values("val/prompts"), default=0))


def _reward_key(record: Record) -> str:
    """With no reward named, the data's sources select a rule."""
    parts = [key for key in record.settings if re.fullmatch(rf"reward\.parts\.[^.]+\.{_KINDS}", key)]
    keys = (*_REWARD_KEYS, *parts, "env.factory", "env.agent")
    return next((key for key in keys if record.settings.get(key)), "reward.rule")


def _dead_part_key(record: Record) -> str:
    metrics = [name for event in record.events if event.rule == "reward_part_dies" for name in event.figures]
    part = next((name.split("/")[1] for name in reversed(metrics) if name.startswith("reward/")), "")
    named = (key for key in record.settings if re.fullmatch(rf"reward\.parts\.{re.escape(part)}\.{_KINDS}", key))
    keys = [_env_key(record)] if part == "env" else [*named, f"reward.{part}"]
    return next((key for key in keys if record.settings.get(key)), _reward_key(record))


def _env_key(record: Record) -> str:
    return next(filter(record.settings.get, ("env.agent", "env.factory")), "env.tools")


def _number(record: Record, key: str) -> float | None:
    value = record.settings.get(key)
    return None if value is None else float(value)


def _current_value(record: Record, key: str) -> str | None:
    if key not in record.settings:
        return None
    value = record.settings[key]
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    if value and (in_force := _as_the_guard_left_it(record, key)) is not None:
        return f"{in_force:.3g}, to which the guard took it from {value}"
    return str(value) if value else "unset"


def _as_the_guard_left_it(record: Record, key: str) -> float | None:
    """None unless it has changed that setting."""
    if key not in _FACTORS:
        return None
    guard = Interventions.after(record.events)
    if (factor := guard.in_force().get(_FACTORS[key])) is None:
        return None
    value = float(record.settings[key])
    if _FACTORS[key] == "kl_coef":
        return guard.applied_to_kl(value)
    return int(value * factor) if _FACTORS[key] == "staleness" else value * factor


def _is_done(advice: Suggestion) -> bool:
    return advice.verb == "set" and advice.how == f"to {advice.now}"


def _keys(record: Record) -> set[str]:
    return set(fields(STAGES[record.stage], given=record.settings))
