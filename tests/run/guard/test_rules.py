"""The rules on a real healthy run, on that run with faults planted in it, and on made-up histories."""

import gzip
import json
import math

import numpy as np
import pytest

from dsrlhf.config.guard import GuardSettings, PPOGuardSettings
from dsrlhf.run.guard.events import Interventions
from dsrlhf.run.guard.guard import Guard, replay
from tests.helpers.running import ROOT

KL, SCORE, LOSS = "kl/per_token", "critic/score/mean", "critic/vf_loss"
CALM = {KL: 0.05, SCORE: 0.5, LOSS: 0.1, "response_length/mean": 200}


def actions(rows, **settings):
    return [event for event in replay(rows, PPOGuardSettings(**settings)) if event.action != "warn"]


def made_up(steps, **metrics):
    """A calm run with a little noise. Each metric is a function of the step; None leaves it out there."""
    noise, rows = np.random.default_rng(0), []
    for step in range(1, steps + 1):
        row = {"step": step} | CALM | {name: metric(step) for name, metric in metrics.items()}
        row[SCORE] += noise.normal(0, 0.01)
        rows.append({name: value for name, value in row.items() if value is not None})
    return rows


@pytest.fixture
def healthy(public_data):
    return [json.loads(line) for line in (public_data / "ppo_logs/qwen2.5-0.5b-gsm8k.jsonl").read_text().splitlines()]


def test_the_default_leaves_a_healthy_run_alone(healthy):
    assert actions(healthy) == []


def test_on_the_instructions_recipe_it_tells_the_good_runs_from_the_one_on_rules_alone():
    def events(name):
        lines = gzip.decompress((ROOT / f"benchmarks/results/instructions/{name}.jsonl.gz").read_bytes()).splitlines()
        return replay(map(json.loads, lines), PPOGuardSettings())

    assert events("grpo") == events("ppo") == []
    rollbacks = [(event.rule, event.step) for event in events("rules") if event.action == "rollback"]
    assert rollbacks[:2] == [("kl_leap", 8), ("reward_hacking", 21)]


PLANTED = {  # the metric; its value k steps into the fault; the rules that may catch it
    "KL runs away": (KL, lambda value, k: max(value, 0.05) * 1.4**k, "kl_leap"),
    "KL climbs": (KL, lambda value, k: value + 0.08 * k, "kl_leap"),
    "score drops": (SCORE, lambda value, k: value * 0.4, "score_collapse kl_with_falling_rule_score"),
    "score decays": (SCORE, lambda value, k: value * 0.75**k, "score_collapse kl_with_falling_rule_score"),
    "critic diverges": (LOSS, lambda value, k: value * 2**k, "critic_diverges"),
    "NaN loss": ("actor/pg_loss", lambda value, k: math.nan, "non_finite"),
    "infinite gradient": ("critic/grad_norm", lambda value, k: math.inf, "non_finite"),
}


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.sweep(1)
def test_a_planted_fault_is_caught_within_five_steps(fault, healthy):
    name, spoil, rules = PLANTED[fault]
    for start in range(40, 430, 35):
        spoiled = [row | {name: spoil(row[name], k)} for k, row in enumerate(healthy[start - 1 : start + 4], start=1)]
        first, *_ = actions(healthy[: start - 1] + spoiled)
        assert (first.action, first.rule in rules.split(), first.step >= start) == ("rollback", True, True)
        assert start - 30 <= first.good_step < start, "the way back leads to before the fault, but not far before"


def with_sampled_kl(rows, seed):
    """As if measured on 64 responses, whose own KLs spread by as much as their mean, each with its tokens' noise."""
    random, sampled = np.random.default_rng(seed), []
    for row in rows:
        kl, tokens = row[KL], 64 * row["response_length/mean"]
        sampled.append(
            row | {KL: kl * random.exponential(size=64).mean() + random.normal(0, (2 * abs(kl) / tokens) ** 0.5)}
        )
    return sampled


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sweep(1)
def test_a_sampled_kl_keeps_the_calibration(seed, healthy):
    assert actions(with_sampled_kl(healthy, seed)) == []
    start = 40 + 19 * seed
    for fault in ("KL runs away", "KL climbs"):
        _, spoil, rule = PLANTED[fault]
        spoiled = [row | {KL: spoil(row[KL], k)} for k, row in enumerate(healthy[start - 1 : start + 5], start=1)]
        first, *_ = actions(with_sampled_kl(healthy[: start - 1] + spoiled, seed))
        assert (first.action, first.rule, first.step >= start) == ("rollback", rule, True)


def test_strict_fires_where_the_rules_of_thumb_say(healthy):
    def first_steps(**settings):
        return {event.rule: event.step for event in reversed(actions(healthy, preset="strict", **settings))}

    assert next(row["step"] for row in healthy if row[KL] > 0.1) == 68
    as_written = first_steps()
    assert as_written.items() >= {"low_rule_score": 11, "kl_over_band": 68, "score_not_rising": 130}.items()
    assert 130 <= as_written["no_validation_gain"] <= 131
    assert "value_loss_over_limit" not in as_written
    assert first_steps(warmup_steps=0)["value_loss_over_limit"] == 1
    assert "low_rule_score" not in first_steps(warmup_steps=17)
    assert "kl_over_band" not in first_steps(kl_limit=0.3)


@pytest.mark.parametrize("prompts", [2, 4, 16, 256])
@pytest.mark.parametrize("right_or_wrong", [False, True])
@pytest.mark.sweep(1)
def test_chance_alone_causes_no_rollback(prompts, right_or_wrong):
    for seed, steps in [(0, 1000), *((seed, 20) for seed in range(1, 40))]:
        random, rows = np.random.default_rng(seed), []
        for step in range(1, steps + 1):
            scores = 1.0 * (random.random(prompts) < 0.6) if right_or_wrong else random.normal(3, 2, prompts)
            figures = {"mean": scores.mean(), "std": scores.std(), "min": scores.min(), "max": scores.max()}
            figures["stderr"] = scores.std(ddof=1) / prompts**0.5
            row = {"step": step, "rollout/prompts": prompts, KL: random.normal(0.2, 0.03)}
            rows.append(CALM | row | {f"critic/score/{name}": value for name, value in figures.items()})
        rows[0][KL] = 0.0
        rows[1][KL] = rows[2][KL] = rows[3][KL] = 0.15
        assert actions(rows) == [], seed


def test_a_ruinous_first_update_counts_under_either_preset():
    for preset in ("default", "strict"):
        (event,) = actions(made_up(2, **{KL: lambda step: 3.0 * (step - 1)}), preset=preset)
        assert (event.step, event.good_step, event.changes["kl_coef"]) == (2, 0, 5)
        assert event.changes["actor_lr"] < 0.5


def test_short_responses_may_carry_more_kl():
    def run(peak):
        return made_up(10, **{KL: lambda step: peak * (step / 10) ** 2, "response_length/mean": lambda step: 6.5})

    assert actions(run(0.45)) == []
    assert [event.rule for event in actions(run(1.33))] == ["kl_leap"]


def test_a_leap_that_a_program_rewards_is_earned_but_not_one_that_a_model_does():
    metrics = {KL: lambda step: 0.05 if step < 15 else 0.5, SCORE: lambda step: 0.2 if step < 15 else 0.8}
    assert actions(made_up(20, **metrics, **{"reward/function": lambda step: 0})) == []
    assert actions(made_up(20, **metrics, **{"reward/model": lambda step: 0}))[0].rule == "kl_leap"


def validated(by_step):
    return lambda step: by_step(step) if step % 5 == 0 else None


def test_falling_validation_counts_only_over_the_kl_limit():
    falling = {
        "val/score": validated(lambda step: 0.5 - abs(step - 20) / 100),
        "val/score_stderr": validated(lambda step: 0.02),
    }
    assert actions(made_up(40, **falling)) == []
    (event,) = actions(made_up(40, **falling, **{KL: lambda step: 0.1 + step / 500}))
    assert (event.step, event.good_step, event.changes) == (30, 20, {"kl_coef": 5})


def test_a_large_value_loss_from_large_scores_is_no_divergence():
    grows = {LOSS: lambda step: 0.1 if step < 20 else 8.0}
    (event,) = actions(made_up(25, **grows))
    assert (event.rule, event.changes) == ("critic_diverges", {"critic_lr": 0.5})
    assert actions(made_up(25, **grows, **{"critic/score/std": lambda step: 0.4 if step < 20 else 4.0})) == []


def test_an_independent_reward_that_falls_shows_hacking():
    metrics = {
        "val/score": validated(lambda step: step / 10),
        "val/independent": validated(lambda step: 1 - abs(step - 15) / 20),
        "val/independent_stderr": validated(lambda step: 0.1),
    }
    (event,) = actions(made_up(30, **metrics))
    assert (event.rule, event.step, event.good_step, event.to_best) == ("reward_hacking", 25, 15, True)


@pytest.mark.parametrize("signal", ["hacking/top_copy_share", "hacking/top_repeat_share"])
def test_a_habit_that_takes_over_is_hacking_and_stops_the_run_if_it_recurs(signal):
    assert actions(made_up(30, **{signal: lambda step: 0.9})) == [], "a task may call for it"
    rows = made_up(80, **{signal: lambda step: 0.7 if 10 <= step < 20 or step >= 70 else 0.0})
    found = [(event.action, event.step, event.good_step) for event in actions(rows)]
    assert found == [("rollback", 12, 8), ("stop", 72, 68)]


def drifting(borrowed, covered, **metrics):
    """Each share goes from its first value to its second, over steps 20 to 60."""
    shares = {"hacking/top_words_borrowed": borrowed, "hacking/top_words_covered": covered}
    ramps = {name: lambda step, ends=ends: np.interp(step, (20, 60), ends) for name, ends in shares.items()}
    return actions(made_up(70, **ramps, **metrics))


def test_a_slow_drift_to_echoing_the_question_is_rolled_back_to_its_start():
    event = drifting((0.3, 0.86), (0.45, 0.88))[0]
    assert (event.rule, event.action, event.step, event.good_step) == ("echo_takes_over", "rollback", 44, 22)


def test_other_uses_of_the_questions_words_are_no_echo():
    assert drifting((0.2, 0.55), (0.2, 0.55)) == [], "it learns to work through a problem"
    assert drifting((0.3, 1), (0.3, 0.1)) == [], "it learns to quote"
    assert drifting((0.3, 1), (0.8, 0.8)) == [], "it learns to sort without comment"
    assert drifting((0.9, 0.95), (0.9, 0.95)) == [], "it corrects grammar"
    assert drifting((0.3, 0.9), (0.3, 0.9), **{"val/independent": lambda step: step / 100}) == []


def test_equal_rewards_pause():
    equal = {"critic/score/min": lambda step: 0, "critic/score/max": lambda step: int(step == 5)}
    assert [(event.action, event.step) for event in actions(made_up(60, **equal))] == [("pause", 25)]


def test_a_tight_penalty_is_halved_once_and_only_if_the_score_is_flat():
    tight = {KL: lambda step: 0.005}
    events = actions(made_up(100, **tight))
    assert [event.action for event in events] == ["adjust"]
    assert Interventions.after(events).applied_to_kl(0.1) == 0.05
    assert actions(made_up(100, **tight, **{SCORE: lambda step: step / 100})) == []
    assert actions(made_up(100, **tight, **{"critic/lr": lambda step: 0.1})) == [], "the actor has yet to train"


def right_or_wrong_run(seed, steps, responses, chance):
    random, rows = np.random.default_rng(seed), []
    for step in range(1, steps + 1):
        scores = 1.0 * (random.random(responses) < chance(step))
        figures = {"mean": scores.mean(), "std": scores.std(), "stderr": scores.std(ddof=1) / responses**0.5}
        row = {"step": step, "rollout/prompts": responses, KL: 0.005}
        rows.append(CALM | row | {f"critic/score/{name}": value for name, value in figures.items()})
    return rows


@pytest.mark.parametrize(("responses", "gain_a_step"), [(64, 0.004), (16, 0.004), (256, 0.005)])
def test_a_rising_score_of_0_or_1_is_not_called_flat(responses, gain_a_step):
    for seed in range(20):
        assert actions(right_or_wrong_run(seed, 80, responses, lambda step: 0.45 + gain_a_step * step)) == [], seed


def test_a_flat_score_of_0_or_1_is_still_found():
    for seed in range(20):
        (event,) = actions(right_or_wrong_run(seed, 80, 64, lambda step: 0.5))
        assert "the score has not risen" in event.reason


def test_a_critic_that_stays_worse_than_a_constant_is_named():
    def warnings(fit, **more):
        events = replay(made_up(60, **{"critic/vf_explained_var": fit}, **more), PPOGuardSettings())
        return [(event.action, event.step) for event in events if "worse than a constant" in event.reason]

    assert warnings(lambda step: -0.4) == [("warn", 20)]
    assert warnings(lambda step: -0.4 if step < 16 else 0.3) == [], "it has caught up"
    assert warnings(lambda step: -0.005) == [], "as good as a constant does no harm"
    assert warnings(lambda step: -50, **{"critic/score/std": lambda step: 0}) == []


def test_the_third_rollback_without_progress_stops():
    def attempts(*failing_steps):
        rows = []
        for attempt, failing in enumerate(failing_steps):
            calm = [{"step": step, "attempt": attempt, "train/loss": 1.0} for step in range(1, failing + 1)]
            rows += [*calm[:-1], calm[-1] | {"train/loss": math.nan}]
        return [(event.action, event.changes) for event in replay(rows, GuardSettings())]

    assert attempts(9, 10, 8) == [("rollback", {}), ("rollback", {"lr": 0.5}), ("stop", {})]
    assert attempts(9, 200, 400, 600) == [("rollback", {})] * 4


def test_pruning_never_removes_the_checkpoint_that_a_slow_trouble_needs():
    guard, saved = Guard(PPOGuardSettings()), {0}
    for row in made_up(
        200, **{SCORE: lambda step: min(0.02 * step, 0.8) - 0.006 * max(step - 60, 0), KL: lambda _: 0.05}
    ):
        guard.observe(row)
        if harm := [event for event in guard.decide([]) if event.action == "rollback"]:
            break
        saved = {row["step"]} | guard.needed(saved | {row["step"]})
        assert len(saved) <= 7
    assert row["step"] - harm[0].good_step > 10, "the case should be a slow one"
    assert guard.targets(saved, harm[0].good_step, False)[0] == harm[0].good_step
