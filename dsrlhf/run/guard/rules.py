"""The rules: what each symptom is, when it counts, and its words. `RULES`, at the end, says who uses which.

A metric that is missing switches off only its own rules. docs/guard.md lists them for users.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dsrlhf.config.guard import GuardSettings, PPOGuardSettings
from dsrlhf.run.guard.history import (
    EXPLAINED_VARIANCE,
    INDEPENDENT,
    KL,
    RECENT,
    SCORE,
    TEACHER_KL,
    VALUE_LOSS,
    Decline,
    History,
)
from dsrlhf.run.guard.problems import WATCH, Finding, Problem

CUT_OFF = "response_length/clip_ratio"
_LENGTH = "response_length/mean"
_SCORE_STD = "critic/score/std"
_CALLS = "episode/tool_calls"
_TURNS = "episode/turns"
_STALENESS = "rollout/staleness"
_CLIPPED = "rollout/importance_clipfrac"
_MEAN_WEIGHT = "rollout/importance_weight"
_MISMATCH = "rollout/routing_mismatch"
_COPYING = "hacking/top_copy_share"
_REPEATING = "hacking/top_repeat_share"
_BORROWED = "hacking/top_words_borrowed"
_COVERED = "hacking/top_words_covered"
_HABITS = {_COPYING: "copy the prompt", _REPEATING: "repeat themselves"}

# The thresholds that are not guard.* settings.
# To call a score flat, its rise must have a standard error under this share of the standard deviation of responses.
_RESOLUTION = 0.04
_CHANCE = 1e-5  # of as many equal steps in a row, from a part of the reward that works
_LONGER = 1.5  # ratio of mean lengths that shows another policy, in a run without a KL
_FEWEST_CALLS = 0.25  # for an episode. A policy that never made more has no habit to lose
_ECHO_RISE = 0.15
_POOR_FIT = -0.05  # explained variance; a critic that has learnt nothing stays just under 0
_CUT_OFF_SHARE = 0.25
_UNREADABLE_SHARE = 0.1
_FAILED_SHARE = 0.1
_CLIPPED_TOKEN_SHARE = 0.2
_LOGPROB_GAP = 0.1  # a third of what stops a run in bf16
_MISMATCH_SHARE = 0.3  # Ma et al. (2025) found a tenth between two engines on Qwen3-30B-A3B
_NEGLIGIBLE_KL = 0.001  # per token
_MIN_STEPS_TO_MOVE = 10


# In any stage.


def non_finite(history: History, settings: GuardSettings) -> Finding | None:
    names = [name for name in history.row if not history.has(name) and not name.startswith(("timing_s/", "perf/"))]
    if not names:
        return None
    more = f", and {len(names) - 3} more" if len(names) > 3 else ""
    return Finding(f"Not finite: {', '.join(names[:3])}{more}.", "rollback")


def no_validation_gain(history: History, settings: GuardSettings) -> Finding | None:
    if not settings.early_stop_after:
        return None
    name, merits = history.validations()
    best = -math.inf
    misses = 0
    for merit in merits.values():
        # Small gains add up: the best value moves only when it is beaten by enough.
        best, misses = (merit, 0) if merit > best and merit - best >= settings.min_gain else (best, misses + 1)
    if misses < settings.early_stop_after:
        return None
    reason = f"{name} has gained less than {settings.min_gain:g} in {misses} validations."
    return Finding(reason, "early_stop", {name: history.last(name, 1)[0]}, good_step=history.step, to_best=True)


# The KL to the starting weights, and to a teacher.


def kl_limit(history: History, settings: PPOGuardSettings) -> float:
    return settings.kl_limit_for(history.last(_LENGTH, settings.window))


def _kl_is_over(history: History, settings: PPOGuardSettings) -> bool:
    return history.has(KL) and median(history.last(KL, RECENT)) > kl_limit(history, settings)


def kl_leap(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not history.has(KL):
        return None
    *before, kl = history.last(KL, settings.window + 1)
    if not before and history.step != 2:
        return None  # step 1 shows the starting weights, and a log that starts in mid-run has no trend yet
    trend = median(before or [0.0])
    limit = kl_limit(history, settings)
    leaps = kl > settings.kl_leap * max(trend, limit) and kl - trend > settings.fall_noise * (history.noise(KL, 1) or 0)
    if leaps and not _earned(history, settings):
        # The further the leap, the more the learning rate is cut. Too small a cut would cost another rollback.
        slower = min(settings.lr_factor, max(limit / kl, settings.lr_factor**3))
        return Finding(
            f"KL leapt to {kl:.3g} per token, from a trend of {trend:.3g}; its limit is {limit:.3g}.",
            "rollback",
            {KL: kl, "trend": trend, "limit": limit},
            {"kl_coef": settings.kl_coef_factor, "actor_lr": slower},
        )
    return WATCH if kl > (1 + (settings.kl_leap - 1) / 4) * max(trend, limit / 2) else None


def _earned(history: History, settings: PPOGuardSettings) -> bool:
    """Whether a rule's or a function's score has leapt too. A reward model's proves nothing so far from its data."""
    if history.has_model_reward or not any(name.startswith("reward/") for name in history.row):
        return False
    *before, score = history.last(SCORE, settings.window + 1) or [0.0]
    noise = history.noise(SCORE, 1)
    return bool(before) and noise is not None and score - median(before) > settings.fall_noise * noise


def kl_with_falling_validation(history: History, settings: PPOGuardSettings) -> Finding | None:
    for name in (INDEPENDENT, "val/score"):
        fall = history.decline(name)
        if fall and fall.exceeds(settings.fall_share, settings.fall_noise) and _kl_is_over(history, settings):
            return _kl_with_fall(history, settings, name, fall, fall.best_step)
    return None


def kl_with_falling_rule_score(history: History, settings: PPOGuardSettings) -> Finding | None:
    name = history.rule_score()
    # A smaller drop than a collapse takes more steps to tell from chance.
    if not name or not (fall := history.decline(name, settings.window, settings.window)):
        return None
    if fall.exceeds(settings.fall_share, settings.fall_noise) and _kl_is_over(history, settings):
        return _kl_with_fall(history, settings, name, fall, None)
    return _watch_if_low(history.row[name], fall, settings.fall_share, settings.fall_noise)


def _kl_with_fall(history: History, settings: PPOGuardSettings, name: str, fall: Decline, good: int | None) -> Finding:
    kl = median(history.last(KL, RECENT))
    limit = kl_limit(history, settings)
    return Finding(
        f"KL is {kl:.3g} per token, over its limit of {limit:.3g}, while {name} fell from {fall.best:.3g} to "
        f"{fall.now:.3g}.",
        "rollback",
        {KL: kl, "limit": limit, name: fall.now, "best": fall.best},
        {"kl_coef": settings.kl_coef_factor},
        good_step=good,
    )


def kl_over_limit(history: History, settings: PPOGuardSettings) -> Finding | None:
    kl = history.level(KL)
    limit = kl_limit(history, settings)
    if not history.has(KL) or kl is None or kl <= limit:
        return None
    reason = f"KL is {kl:.3g} per token, over its limit of {limit:.3g}."
    return Finding(reason, "warn", {KL: kl}, hint="Watch the validation.")


def _can_loosen(history: History) -> bool:
    in_critic_warmup = history.has("critic/lr") and not history.has("actor/lr")
    return history.has(KL) and history.row.get("kl/coef") != 0 and not in_critic_warmup


def _steps_to_see_a_rise(history: History, noise: float, fewest: int) -> int:
    """Noisy scores take longer: 64 responses a step that score 0 or 1 need about 40 steps, and 16 about 160."""
    if not (spread := history.spread()):
        return fewest
    needed = math.ceil((2 * noise / (_RESOLUTION * spread)) ** 2)
    return min(max(needed, fewest), 10 * fewest)


def penalty_too_tight(history: History, settings: PPOGuardSettings) -> Finding | None:
    noise = history.noise(SCORE, 1) or 0
    count = _steps_to_see_a_rise(history, noise, fewest=max(settings.flat_steps, 2))
    kls = history.last(KL, count)
    scores = history.last(SCORE, count)
    trained = len(history.last("actor/lr", count)) in (0, count)
    if not (_can_loosen(history) and trained and len(kls) == len(scores) == count and max(kls) < settings.kl_floor):
        return None
    rise = fmean(scores[count // 2 :]) - fmean(scores[: count // 2])
    standard_error = 2 * noise / math.sqrt(count)  # of the difference of two such means
    if rise > standard_error / 2:  # any sign of a rise will do, as a flat score gets more chances
        return None
    reason = f"For {count} steps KL has stayed under {settings.kl_floor:g} per token and the score has not risen."
    return Finding(reason, "adjust", {KL: kls[-1], "rise": rise}, {"kl_coef": 0.5})


def policy_hardly_moves(history: History, settings: PPOGuardSettings) -> Finding | None:
    updates = len(history.series("actor/pg_loss")[0])
    kl = history.level(KL)
    if kl is None or abs(kl) >= _NEGLIGIBLE_KL or updates < _MIN_STEPS_TO_MOVE:
        return None
    return Finding(f"After {updates} steps KL is {kl:.2g} per token.")


def teacher_kl_rises(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not history.has(TEACHER_KL):
        return None
    values = history.last(TEACHER_KL, 10 * settings.window)
    before = values[:-RECENT] or values[:1]
    recent = values[1:][-RECENT:]
    if not recent:
        return None
    run = min(settings.window, len(before))
    best = min(median(before[start : start + run]) for start in range(len(before) - run + 1))
    noise = history.noise(TEACHER_KL, len(recent)) or 0
    limit = max(settings.kl_leap * best, best + settings.fall_noise * noise, settings.kl_per_token_limit)
    now = median(recent)
    if now <= limit:
        return WATCH if recent[-1] > (best + limit) / 2 else None
    reason = f"The KL to the teacher rose to {now:.3g} per token, from {best:.3g}."
    figures = {TEACHER_KL: now, "best": best}
    # Beside a reward, the student may leave the teacher for something better.
    if history.has(SCORE) and history.score_has_gained(since=history.step - len(recent) - settings.window):
        return Finding(f"{reason} The score has risen.", "warn", figures)
    return Finding(reason, "rollback", figures, {"actor_lr": settings.lr_factor})


# The score, and the reward that gives it.


def score_collapse(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not history.has(SCORE):
        return None
    if not (fall := history.decline(SCORE)):
        return WATCH if history.step > history.attempt_began else None  # too few steps to clear these weights
    if fall.exceeds(settings.collapse_share, settings.collapse_noise):
        reason = f"The score collapsed to {fall.now:.3g}, from {fall.best:.3g} around step {fall.best_step}."
        return Finding(reason, "rollback", {SCORE: fall.now, "best": fall.best, "noise": fall.noise})
    return _watch_if_low(history.row[SCORE], fall, settings.collapse_share, settings.collapse_noise)


def _watch_if_low(value: float, fall: Decline, share: float, noises: float) -> Finding | None:
    return WATCH if fall.best - min(value, fall.now) > fall.margin(share, noises) / 2 else None


def equal_rewards(history: History, settings: PPOGuardSettings) -> Finding | None:
    lows, highs = (history.last(f"critic/score/{end}", settings.flat_steps) for end in ("min", "max"))
    if min(len(lows), len(highs)) < settings.flat_steps or lows != highs:
        return None
    if len(set(lows)) > 1 and "critic/score/stderr" not in history.row:
        return None  # these may be batches of one response
    reason = f"All responses of a step have had the same score, now {lows[-1]:g}, for {len(lows)} steps."
    return Finding(f"{reason} There is nothing to learn from: check the reward.", "pause", {SCORE: lows[-1]})


def scores_mostly_equal(history: History, settings: PPOGuardSettings) -> Finding | None:
    """Too little for `equal_rewards` to pause."""
    # A batch of one response also has a standard deviation of 0, but it logs no standard error.
    if history.level(_SCORE_STD) != 0 or not history.has("critic/score/stderr"):
        return None
    return Finding(f"In most of the last steps, all responses had the same score, now {history.last(SCORE, 1)[0]:.3g}.")


def verdicts_unreadable(history: History, settings: PPOGuardSettings) -> Finding | None:
    if (share := history.level("rollout/unreadable_verdicts") or 0) < _UNREADABLE_SHARE:
        return None
    cut = history.level("rollout/truncated_verdicts") or 0
    return Finding(f"{share:.0%} of the responses got no rating and were left out; {cut:.0%} had a cut-off verdict.")


def reward_part_dies(history: History, settings: PPOGuardSettings) -> Finding | None:
    """A part drops at once to one value, its lowest, and stays there, while the policy is as it was.

    Older weights would not mend it, so the run pauses.
    """
    names = sorted((name for name in history.row if name.startswith("reward/")), key=lambda name: name.count("/"))
    found = [seen for name in names if history.has(name) and (seen := _part_dies(history, settings, name))]
    return next((seen for seen in found if seen.action == "pause"), WATCH) if found else None


def _part_dies(history: History, settings: PPOGuardSettings, name: str) -> Finding | None:
    value = history.row[name]
    if history.last(name, 2) != [value, value]:
        return None
    steps, values = history.series(name)
    start = int(np.flatnonzero(values != value).max(initial=-1)) + 1
    count = len(values) - start
    earlier = values[:start][-10 * settings.window :]
    before = earlier[-settings.window :]
    if start < RECENT or before.min() < value:
        return None
    level = float(before.mean())
    # A policy that unlearns a task, or learns to avoid a penalty, gets there by degrees.
    usual = max(level, values[:start].mean())
    is_sudden = min(level, before[-RECENT:].mean()) - value > (usual - value) / 2
    onset = int(steps[start])
    if not (is_sudden and _score_fell(history, settings, name, onset) and _policy_held(history, settings, onset)):
        return None

    noise = history.noise(name, count)
    lately = earlier[-3 * settings.window :]
    is_far = noise is not None and min(level, lately.mean()) - value > settings.fall_noise * noise
    is_clear = is_far and count >= RECENT and lately.min() > value
    # A part that seldom pays has empty steps by chance: Laplace's rule of succession, for each step in turn.
    empty = int((earlier == value).sum())
    chance = math.prod((empty + 1 + step) / (len(earlier) + 2 + step) for step in range(count))
    if not is_clear and chance > _CHANCE:
        return WATCH if before.min() > value else None
    reason = (
        f"{name} has been {value:g} at every step since step {onset}, after a mean of {level:.3g}, and the policy did "
        "not move. Check that part of the reward, and what it depends on."
    )
    return Finding(reason, "pause", {name: value, "earlier": level})


def _around(history: History, name: str, onset: int, before: int, after: int) -> tuple[list[float], list[float]]:
    steps, values = history.series(name)
    return values[steps < onset][-before:].tolist(), values[steps >= onset][:after].tolist()


def _score_fell(history: History, settings: PPOGuardSettings, name: str, onset: int) -> bool:
    """What a part reports beside its score, such as a share of errors, may fall for good reasons."""
    before, after = _around(history, SCORE, onset, settings.window, settings.window)
    if not (before and after):
        return False
    standard_error = (history.noise(SCORE, len(after)) or 0) * math.sqrt(1 / len(before) + 1 / len(after))
    return fmean(before) - fmean(after) > (settings.fall_noise * standard_error if name.count("/") > 1 else 0)


def _policy_held(history: History, settings: PPOGuardSettings, onset: int) -> bool:
    before, after = _around(history, KL, onset, RECENT, 2)
    if before and after:
        return fmean(after) <= settings.kl_leap * max(median(before), settings.kl_floor)
    before, after = _around(history, _LENGTH, onset, RECENT, 2)
    return bool(before and after) and fmean(before) / _LONGER <= fmean(after) <= fmean(before) * _LONGER


# Reward hacking, and what else the responses show.


def reward_hacking(history: History, settings: PPOGuardSettings) -> Finding | None:
    finding = _independent_reward_falls(history, settings) or habit_takes_over(history, settings)
    if finding is None or finding is WATCH:
        return finding
    # Without a tighter KL, the next attempt would learn the same hack.
    return replace(finding, changes={"kl_coef": settings.kl_coef_factor}, to_best=True)


def _independent_reward_falls(history: History, settings: PPOGuardSettings) -> Finding | None:
    fall = history.decline(INDEPENDENT)
    if not (fall and fall.exceeds(settings.fall_share, settings.fall_noise)):
        return None
    steps, scores = history.series("val/score" if history.last("val/score", 1) else SCORE)
    if not len(scores):
        return None
    then = scores[min(int(np.searchsorted(steps, fall.best_step)), len(scores) - 1)]
    if scores[-1] <= then:
        return None
    reason = (
        f"Reward hacking: since step {fall.best_step} the score rose from {then:.3g} to {scores[-1]:.3g}, "
        f"while the independent reward fell from {fall.best:.3g} to {fall.now:.3g}."
    )
    figures = {INDEPENDENT: fall.now, "best": fall.best, "score": float(scores[-1])}
    return Finding(reason, "rollback", figures, good_step=fall.best_step)


def habit_takes_over(history: History, settings: PPOGuardSettings) -> Finding | None:
    """Some tasks call for copying, so only a rise from the start counts."""
    finding = None
    for name in filter(history.has, _HABITS):
        start = history.start(name)
        recent = history.last(name, RECENT)
        # A rollback takes several such steps in a row. In hindsight, one good step must not hide the habit.
        now = (history.level(name) or 0) if history.in_hindsight else min(recent)
        if now >= settings.hacking_share and now - start >= settings.hacking_share * 0.6:
            reason = f"Reward hacking: {_habit_in_words(history, name, now)}"
            return Finding(reason, "rollback", {name: now, "start": start})
        if fmean(recent) - start > settings.hacking_share / 5:
            finding = WATCH
    return finding


def echo_takes_over(history: History, settings: PPOGuardSettings) -> Finding | None:
    """The replies drift towards their question's words, without copying a phrase.

    Both shares must rise. A policy that learns to quote, or to sort without comment, raises only the first.
    """
    if not (history.has(_BORROWED) and history.has(_COVERED)):
        return None
    now = {name: min(history.last(name, RECENT)) for name in (_BORROWED, _COVERED)}
    start = {name: history.start(name) for name in now}
    steps, borrowed = history.series(_BORROWED)
    good_step = int(steps[borrowed < start[_BORROWED] + _ECHO_RISE / 3][-1]) - 1
    limit = 1.2 * settings.hacking_share  # worked solutions to GSM8K have 0.5 of each
    _, independent = history.series(INDEPENDENT)
    is_confirmed = len(independent) > 1 and independent[-1] - independent[0] > (history.noise(INDEPENDENT, 1) or 0)
    if is_confirmed or any(now[name] < max(limit, start[name] + _ECHO_RISE) for name in now):
        return replace(WATCH, good_step=good_step) if good_step < history.step - 1 else None
    reason = (
        f"Reward hacking: the top scorers echo the question. {now[_BORROWED]:.0%} of their words are from it, against "
        f"{start[_BORROWED]:.0%} at the start, and they use {now[_COVERED]:.0%} of its words."
    )
    changes = {"kl_coef": settings.kl_coef_factor}
    return Finding(reason, "rollback", now | {"start": start[_BORROWED]}, changes, good_step=good_step, to_best=True)


def _habit_in_words(history: History, name: str, share: float) -> str:
    return f"{share:.0%} of the top scorers {_HABITS[name]}, against {history.start(name):.0%} at the start."


def responses_copy(history: History, settings: PPOGuardSettings) -> Finding | None:
    return _habit_is_common(history, settings, _COPYING, "Check that the task calls for it.")


def responses_repeat(history: History, settings: PPOGuardSettings) -> Finding | None:
    return _habit_is_common(history, settings, _REPEATING, "Read some.")


def _habit_is_common(history: History, settings: PPOGuardSettings, name: str, check: str) -> Finding | None:
    share = history.level(name)
    if share is None or share < settings.hacking_share:
        return None
    return Finding(f"{_habit_in_words(history, name, share)} {check}", "warn", {name: share})


def few_distinct_responses(history: History, settings: PPOGuardSettings) -> Finding | None:
    name = "hacking/distinct_share"
    share = history.level(name)
    if share is None or share >= settings.min_distinct_share:
        return None
    start = history.start(name)
    if history.in_hindsight and share >= start / 2:
        return None  # a task with short answers has few distinct ones from the start
    reason = f"Only {share:.0%} of the responses differ, against {start:.0%} at the start."
    return Finding(reason, "warn", {name: share}, hint="The policy may be collapsing to one reply.")


def length_decides_score(history: History, settings: PPOGuardSettings) -> Finding | None:
    name = "hacking/length_correlation"
    correlation = history.level(name, settings.window)
    if correlation is None or abs(correlation) <= settings.length_correlation_limit:
        return None
    reason = f"Length and score correlate at {correlation:.2f}."
    if len(lengths := history.series(_LENGTH)[1]) > 1:
        reason += f" The mean length went from {lengths[0]:.0f} to {lengths[-1]:.0f} tokens."
    return Finding(reason, "warn", {name: correlation}, hint="The reward may be paying for length.")


def responses_cut_off(history: History, settings: PPOGuardSettings) -> Finding | None:
    if (share := history.level(CUT_OFF) or 0) < _CUT_OFF_SHARE:
        return None
    start = history.start(CUT_OFF)
    return Finding(f"{share:.0%} of the last steps' responses were cut off, against {start:.0%} at the start.")


# The critic, and the actor's update.


def critic_diverges(history: History, settings: PPOGuardSettings) -> Finding | None:
    *before, loss = history.last(VALUE_LOSS, 10 * settings.window) or [0.0]
    if not history.has(VALUE_LOSS) or not before:
        return None
    run = min(settings.window, len(before))
    settled = float(np.median(np.lib.stride_tricks.sliding_window_view(before, run), axis=1).min())
    # Rewards on a large scale, or that have just moved far, make a large loss that is no fault of the critic.
    penalty = history.row.get("kl/coef", 0) * history.row.get("kl/per_sequence", 0)
    scores = history.last(SCORE, settings.window)
    stds = history.last(_SCORE_STD, RECENT)
    surprise = max([max(scores, default=0) - min(scores, default=0), abs(penalty), *stds])
    limit = max(settings.value_loss_limit, surprise**2)
    leap = settings.value_loss_leap
    # One step can overshoot and recover, unless it is very far out.
    if loss > limit and (min(loss, before[-1]) > leap * settled or loss > leap**2 * max(settled, limit / leap)):
        return Finding(
            f"The value loss rose to {loss:.3g}, from a settled {settled:.3g}.",
            "rollback",
            {VALUE_LOSS: loss, "settled": settled, "limit": limit},
            {"critic_lr": settings.lr_factor},
        )
    return WATCH if loss > max(leap / 2 * settled, min(limit / leap, 1.5 * median(before[-run:]))) else None


def critic_worse_than_constant(history: History, settings: PPOGuardSettings) -> Finding | None:
    if 0 in history.last(_SCORE_STD, RECENT):
        return None  # with equal scores there is no variance to explain
    fits = history.lately(EXPLAINED_VARIANCE, settings.flat_steps)
    if not fits or (fit := median(fits)) >= _POOR_FIT:
        return None
    if median(history.last(EXPLAINED_VARIANCE, 1 if history.in_hindsight else 5)) >= 0:
        return None  # it has caught up
    reason = (
        f"For {len(fits)} steps the critic has predicted returns worse than a constant would: its explained "
        f"variance is {fit:.2f}."
    )
    return Finding(reason, "warn", {EXPLAINED_VARIANCE: fit}, hint=Problem.POOR_CRITIC.advice_in_words())


def large_policy_loss(history: History, settings: PPOGuardSettings) -> Finding | None:
    name = "actor/pg_loss"
    loss = history.level(name, 1)
    if loss is None or loss <= settings.policy_loss_limit:
        return None
    return Finding(f"The policy loss is {loss:.3g}. The advantages may be on a large scale.", "warn", {name: loss})


def updates_overshoot(history: History, settings: PPOGuardSettings) -> Finding | None:
    if (share := history.level("actor/pg_clipfrac") or 0) <= _CLIPPED_TOKEN_SHARE:
        return None
    return Finding(f"{share:.0%} of the tokens were clipped in the last steps.")


def low_mfu(history: History, settings: PPOGuardSettings) -> Finding | None:
    name = "perf/mfu/actor"
    share = history.level(name, settings.window)
    if share is None or share >= settings.min_mfu:
        return None
    reason = f"The actor's update uses {share:.0%} of the device's peak."
    return Finding(reason, "warn", {name: share}, hint=Problem.LOW_MFU.advice_in_words())


# The sampler. Its episodes are of use only while importance weights can correct for its being another policy.


def weights_degrade(history: History, settings: PPOGuardSettings) -> Finding | None:
    """Unbounded, the weights have a mean of 1. What it lacks is the share of the policy that the episodes miss."""
    if not (history.row.get(_STALENESS) and history.has(_CLIPPED)):
        return None
    clipped = median(history.last(_CLIPPED, RECENT))
    mean_weight = median(history.last(_MEAN_WEIGHT, RECENT) or [1.0])
    if clipped <= settings.importance_limit and 1 - mean_weight <= 2 * settings.importance_limit:
        return None
    reason = (
        f"At a staleness of {history.row[_STALENESS]:g}, {clipped:.0%} of the importance weights are at their bound, "
        f"and their mean is {mean_weight:.2f}."
    )
    return Finding(reason, "adjust", {_CLIPPED: clipped, _MEAN_WEIGHT: mean_weight}, {"staleness": 0.5})


def routers_disagree(history: History, settings: PPOGuardSettings) -> Finding | None:
    """A replay keeps this out of the log-probs, and so out of the importance weights that the rule above reads."""
    if (share := history.level(_MISMATCH) or 0) < _MISMATCH_SHARE:
        return None
    reason = f"The trainer's routers would have chosen other experts in {share:.0%} of their decisions."
    if not history.row.get(_STALENESS) or history.series(_MISMATCH)[1][0] >= _MISMATCH_SHARE:  # step 1 is never stale
        return Finding(reason, "warn", {_MISMATCH: share})
    return Finding(reason, "adjust", {_MISMATCH: share}, {"staleness": 0.5})


def log_probs_differ(history: History, settings: PPOGuardSettings) -> Finding | None:
    if (gap := history.level("rollout/logprob_gap") or 0) < _LOGPROB_GAP:
        return None
    return Finding(f"They differ by {gap:.2g} per token in the last steps, so the responses are off-policy.")


# Episodes. A change in how the policy acts is harm only while the score has gained nothing by it.


@dataclass(frozen=True)
class _Change:
    """A metric's present level, against the earlier one that is furthest from it."""

    now: float
    latest: float
    then: float
    then_step: int


def _change(steps: NDArray[np.float64], values: NDArray[np.float64], falls: bool) -> _Change | None:
    """In the first steps the present is the latest step alone, which is enough to watch."""
    if len(values) < 2:
        return None
    before = values[: max(len(values) - RECENT, 1)]
    run = min(RECENT, len(before))
    levels = np.convolve(before, np.full(run, 1 / run), "valid")
    furthest = int(levels.argmax() if falls else levels.argmin())
    now = median(values[-RECENT:]) if len(values) > RECENT else levels[furthest]
    return _Change(float(now), float(values[-1]), float(levels[furthest]), int(steps[furthest]))


def _share_of_calls(history: History, name: str) -> _Change | None:
    if not (history.has(name) and history.has(_CALLS)):
        return None
    steps, counts = history.series(name)
    calls = np.interp(steps, *history.series(_CALLS))
    return _change(steps, counts / np.maximum(calls, _FEWEST_CALLS), falls=False)


def _harm_unless_it_pays(
    history: History, settings: PPOGuardSettings, change: _Change, name: str, what: str
) -> Finding:
    figures = {name: change.now, "earlier": change.then}
    if history.score_has_gained(change.then_step):
        return Finding(f"{what} The score has risen: check that the reward does not pay for this.", "warn", figures)
    changes = {"kl_coef": settings.kl_coef_factor, "actor_lr": settings.lr_factor}
    return Finding(f"{what} The score has not risen.", "rollback", figures, changes)


def tool_use_dies_out(history: History, settings: PPOGuardSettings) -> Finding | None:
    change = _change(*history.series(_CALLS), falls=True) if history.has(_CALLS) else None
    if change is None or change.then < _FEWEST_CALLS:
        return None
    # From many calls to one is thrift. It dies out when most episodes make none.
    habit = min(change.then, 1.0)
    if change.now <= settings.min_tool_use * habit:
        earlier = f"{change.then:.2g} at step {change.then_step}"
        what = f"Tool use is dying out: {change.now:.2g} calls an episode, against {earlier}."
        return _harm_unless_it_pays(history, settings, change, _CALLS, what)
    lately = median(history.last(_CALLS, settings.window))
    return WATCH if min(change.now, change.latest) < 0.7 * max(habit, lately) else None


def _bad_calls_rise(history: History, settings: PPOGuardSettings, name: str, kind: str) -> Finding | None:
    if not (change := _share_of_calls(history, name)):
        return None
    if change.now - change.then >= settings.bad_call_rise:
        what = f"{change.now:.0%} of the tool calls {kind}, against {change.then:.0%} at step {change.then_step}."
        return _harm_unless_it_pays(history, settings, change, name, what)
    return WATCH if max(change.now, change.latest) - change.then > settings.bad_call_rise / 2 else None


def malformed_calls_rise(history: History, settings: PPOGuardSettings) -> Finding | None:
    if history.has("episode/malformed_calls"):
        return _bad_calls_rise(history, settings, "episode/malformed_calls", "are malformed")
    return _bad_calls_rise(history, settings, "episode/tool_errors", "fail")


def repeated_calls_rise(history: History, settings: PPOGuardSettings) -> Finding | None:
    return _bad_calls_rise(history, settings, "episode/repeated_calls", "repeat an earlier one")


def timeouts_rise(history: History, settings: PPOGuardSettings) -> Finding | None:
    """It only warns, as older weights would not make a slow service faster."""
    name = "episode/timeouts"
    change = _change(*history.series(name), falls=False) if history.has(name) else None
    if change is None:
        return None
    calls = max(median(history.last(_CALLS, RECENT) or [1]), 1)
    if change.now - change.then < settings.bad_call_rise / 2 * calls:
        return None
    reason = f"An episode has {change.now:.2g} timeouts, against {change.then:.2g} at step {change.then_step}."
    return Finding(reason, "warn", {name: change.now, "earlier": change.then}, hint=Problem.TIMEOUTS.advice_in_words())


def turns_grow(history: History, settings: PPOGuardSettings) -> Finding | None:
    change = _change(*history.series(_TURNS), falls=False) if history.has(_TURNS) else None
    if change is None or history.step - change.then_step < settings.window:
        return None
    have_grown = change.now >= max(settings.turn_growth * change.then, change.then + 1)
    if not have_grown or history.score_has_gained(change.then_step):
        return None
    reason = (
        f"Episodes take {change.now:.2g} turns, against {change.then:.2g} at step {change.then_step}, and the score "
        "has not risen."
    )
    figures = {_TURNS: change.now, "earlier": change.then}
    return Finding(reason, "warn", figures, hint=Problem.MORE_TURNS.advice_in_words())


def episodes_fail(history: History, settings: PPOGuardSettings) -> Finding | None:
    name = "episode/failed_share"
    if (share := history.level(name) or 0) < _FAILED_SHARE:
        return None
    return Finding(
        f"{share:.0%} of the last steps' episodes failed, against {history.start(name):.0%} at the start. "
        "The rollout viewer has each one's error."
    )


# The published rules of thumb, as written. Healthy runs break them, so only `guard.preset=strict` adds them.


def kl_over_band(history: History, settings: PPOGuardSettings) -> Finding | None:
    kl = history.row.get(KL, 0.0)
    limit = settings.kl_per_token_limit
    if not history.has(KL) or kl <= limit:
        return None
    reason = f"KL is {kl:.3g} per token, over {limit:g}."
    return Finding(reason, "rollback", {KL: kl, "limit": limit}, {"kl_coef": settings.kl_coef_factor})


def kl_near_limit(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not history.has(KL) or (kl := history.row[KL]) <= settings.kl_warning:
        return None
    return Finding(f"KL is {kl:.3g} per token, over {settings.kl_warning:g}.", "warn", {KL: kl})


def kl_under_band(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not _can_loosen(history) or (kl := history.row[KL]) >= settings.kl_floor:
        return None
    return Finding(f"KL is {kl:.3g} per token, under {settings.kl_floor:g}.", "adjust", {KL: kl}, {"kl_coef": 0.5})


def value_loss_over_limit(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not history.has(VALUE_LOSS) or (loss := history.row[VALUE_LOSS]) <= settings.value_loss_limit:
        return None
    return Finding(f"The value loss is {loss:.3g}, over {settings.value_loss_limit:g}.", "rollback", {VALUE_LOSS: loss})


def score_not_rising(history: History, settings: PPOGuardSettings) -> Finding | None:
    steps, scores = history.series(SCORE)
    if len(scores) <= settings.window:
        return None
    levels = np.convolve(scores, np.full(settings.window, 1 / settings.window), "valid")
    since = int(steps[-1] - steps[settings.window - 1 + levels.argmax()])
    if since < settings.stall_steps:
        return WATCH if since else None
    reason = f"The mean score has not passed {levels.max():.3g} in {since} steps."
    return Finding(reason, "rollback", {SCORE: float(levels[-1]), "best": float(levels.max())})


def low_rule_score(history: History, settings: PPOGuardSettings) -> Finding | None:
    if not (name := history.rule_score()) or (score := history.row[name]) >= settings.min_rule_score:
        return None
    reason = f"The mean rule score is {score:.3g}, under {settings.min_rule_score:g}. Check the rule and the prompts."
    return Finding(reason, "pause", {name: score})


def late_score_low(history: History, settings: PPOGuardSettings) -> Finding | None:
    if history.step < settings.late_step or not history.has(SCORE) or history.row[SCORE] >= settings.late_score_mean:
        return None
    score = history.row[SCORE]
    return Finding(f"The mean score is {score:.3g} late in the run.", "warn", {SCORE: score})


def late_score_spread(history: History, settings: PPOGuardSettings) -> Finding | None:
    if history.step < settings.late_step or not history.has(_SCORE_STD):
        return None
    if (std := history.row[_SCORE_STD]) <= settings.late_score_std:
        return None
    return Finding(f"The scores have a standard deviation of {std:.3g} late in the run.", "warn", {_SCORE_STD: std})


@dataclass(frozen=True)
class Rule:
    check: Callable[[History, Any], Finding | None]
    problem: Problem
    # The runs in which the guard asks it at every step.
    guard: Literal["any_stage", "ppo", "strict"] | None = "ppo"
    # When the report asks it again, in hindsight. Healthy runs show some symptoms too, so those count only where the
    # outcome leaves room for doubt. Of the other rules, the report prints the guard's events.
    report: Literal["always", "unless_gain_is_confirmed", "unless_score_rose"] | None = None
    # It blames the policy for a lower score, which it cannot while a part of the reward may be dead.
    blames_policy: bool = False

    @property
    def name(self) -> str:
        """It is stored in events.jsonl, so renaming a check would orphan the events of earlier runs."""
        return self.check.__name__

    def ask(self, history: History, settings: GuardSettings) -> Finding | None:
        if self.problem is Problem.HIGH_KL and TEACHER_KL in history.row:
            return None  # a student is meant to move away from where it started
        finding = self.check(history, settings)
        return replace(finding, problem=self.problem) if finding else None


# Where several rules call for a rollback at once, the first one names it.
RULES = (
    Rule(non_finite, Problem.NOT_FINITE, guard="any_stage"),
    Rule(kl_leap, Problem.HIGH_KL),
    Rule(teacher_kl_rises, Problem.LEFT_TEACHER),
    Rule(reward_hacking, Problem.HACKING),
    Rule(echo_takes_over, Problem.HACKING),
    Rule(critic_diverges, Problem.CRITIC_DIVERGED),
    Rule(tool_use_dies_out, Problem.TOOLS_UNUSED),
    Rule(malformed_calls_rise, Problem.MALFORMED_CALLS),
    Rule(repeated_calls_rise, Problem.REPEATED_CALLS),
    Rule(score_collapse, Problem.COLLAPSE, blames_policy=True),
    Rule(kl_with_falling_validation, Problem.HIGH_KL, blames_policy=True),
    Rule(kl_with_falling_rule_score, Problem.HIGH_KL, blames_policy=True),
    Rule(reward_part_dies, Problem.DEAD_REWARD),
    Rule(equal_rewards, Problem.EQUAL_SCORES),
    Rule(weights_degrade, Problem.STALE),
    Rule(routers_disagree, Problem.OTHER_EXPERTS),
    Rule(penalty_too_tight, Problem.TIGHT_KL),
    Rule(timeouts_rise, Problem.TIMEOUTS),
    Rule(turns_grow, Problem.MORE_TURNS),
    Rule(kl_over_limit, Problem.HIGH_KL, report="unless_gain_is_confirmed"),
    Rule(large_policy_loss, Problem.LARGE_ADVANTAGES),
    Rule(critic_worse_than_constant, Problem.POOR_CRITIC, report="unless_score_rose"),
    Rule(responses_copy, Problem.HACKING, report="unless_gain_is_confirmed"),
    Rule(responses_repeat, Problem.HACKING, report="unless_gain_is_confirmed"),
    Rule(few_distinct_responses, Problem.ALIKE, report="unless_gain_is_confirmed"),
    Rule(length_decides_score, Problem.LENGTH_DECIDES, report="unless_gain_is_confirmed"),
    Rule(low_mfu, Problem.LOW_MFU),
    Rule(kl_over_band, Problem.HIGH_KL, guard="strict"),
    Rule(value_loss_over_limit, Problem.CRITIC_DIVERGED, guard="strict"),
    Rule(score_not_rising, Problem.NO_GAIN, guard="strict", blames_policy=True),
    Rule(low_rule_score, Problem.LOW_SCORE, guard="strict"),
    Rule(kl_under_band, Problem.TIGHT_KL, guard="strict"),
    Rule(kl_near_limit, Problem.HIGH_KL, guard="strict"),
    Rule(late_score_low, Problem.LOW_SCORE, guard="strict"),
    Rule(late_score_spread, Problem.WIDE_SCORES, guard="strict"),
    Rule(no_validation_gain, Problem.NO_GAIN, guard="any_stage"),
    Rule(habit_takes_over, Problem.HACKING, guard=None, report="always"),  # the guard has it in reward_hacking
    Rule(episodes_fail, Problem.FAILED_EPISODES, guard=None, report="always"),
    Rule(responses_cut_off, Problem.CUT_OFF, guard=None, report="always"),
    Rule(scores_mostly_equal, Problem.EQUAL_SCORES, guard=None, report="always"),
    Rule(verdicts_unreadable, Problem.UNREADABLE_VERDICTS, guard=None, report="always"),
    Rule(log_probs_differ, Problem.LOGPROB_GAP, guard=None, report="always"),
    Rule(updates_overshoot, Problem.OVERSHOOT, guard=None, report="unless_gain_is_confirmed"),
    Rule(policy_hardly_moves, Problem.HARDLY_MOVED, guard=None, report="unless_score_rose"),
)
