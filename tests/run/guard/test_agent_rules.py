"""The rules for episodes, a teacher and stale weights, on made-up histories."""

import numpy as np
import pytest

from dsrlhf.config.guard import PPOGuardSettings
from dsrlhf.run.guard.guard import replay

CALM = {"turns": 3, "tool_calls": 2, "tool_errors": 0.1, "timeouts": 0.1, "malformed_calls": 0.1, "repeated_calls": 0.1}


def events(name=None, level=0, gain=0.0, seed=0):
    """From step 20 to 24 that metric moves to `level`, and the score gains so much. A step has 64 episodes."""
    noise, rows = np.random.default_rng(seed), []
    for step in range(1, 61):
        share = float(np.clip((step - 20) / 4, 0, 1))
        means = CALM | ({name: CALM[name] + share * (level - CALM[name])} if name else {})
        row = {f"episode/{key}": noise.poisson(64 * mean) / 64 for key, mean in means.items()}
        rows.append(row | {"step": step, "critic/score/mean": 0.4 + share * gain + noise.normal(0, 0.03)})
    return replay(rows, PPOGuardSettings())


@pytest.mark.parametrize(
    ("name", "level", "rule", "action"),
    [
        ("tool_calls", 0.1, "tool_use_dies_out", "rollback"),
        ("malformed_calls", 1.5, "malformed_calls_rise", "rollback"),
        ("repeated_calls", 1.5, "repeated_calls_rise", "rollback"),
        ("timeouts", 0.8, "timeouts_rise", "warn"),
        ("turns", 6, "turns_grow", "warn"),
    ],
)
def test_a_planted_change_is_caught(name, level, rule, action):
    found = next(event for event in events(name, level) if (event.rule, event.action) == (rule, action))
    assert 20 < found.step <= 31
    assert action == "warn" or 15 <= found.good_step <= 21


def test_a_change_that_pays_is_no_harm():
    assert {event.action for event in events("tool_calls", 0.1, gain=0.4)} == {"warn"}
    assert events("turns", 6, gain=0.4) == []


def test_noise_and_thrift_raise_no_alarm():
    assert [event for seed in range(20) for event in events(seed=seed)] == []
    assert events("tool_calls", 0.9) == []


def distilling(teacher_kl):
    """The student leaps away from its start at step 5."""
    noise = np.random.default_rng(0)
    rows = [
        {
            "step": step,
            "kl/per_token": 0.01 if step < 5 else 2,
            "teacher/kl_per_token": teacher_kl(step) + noise.normal(0, 0.02),
        }
        for step in range(1, 61)
    ]
    return replay(rows, PPOGuardSettings())


def test_nearing_the_teacher_is_progress_and_leaving_it_is_harm():
    assert distilling(lambda step: 0.1 + 3 * 0.8**step) == []
    (found,) = distilling(lambda step: 0.1 + 3 * 0.8**step + (step > 40))
    assert (found.rule, found.action, found.step, found.good_step) == ("teacher_kl_rises", "rollback", 42, 39)


def test_with_degraded_importance_weights_a_rollback_lowers_only_the_staleness():
    def last_event(clipped):
        calm = {"kl/per_token": 0.05, "rollout/staleness": 4, "rollout/importance_clipfrac": clipped}
        rows = [calm | {"step": step} for step in range(1, 20)] + [calm | {"step": 20, "kl/per_token": 1}]
        return replay(rows, PPOGuardSettings())[-1]

    assert (last_event(0.2).action, last_event(0.2).changes) == ("rollback", {"staleness": 0.5})
    assert last_event(0.0).changes.keys() == {"kl_coef", "actor_lr"}


@pytest.mark.parametrize(
    ("first", "later", "staleness", "actions"),
    [(0.1, 0.1, 2, set()), (0.1, 0.4, 2, {"adjust"}), (0.4, 0.4, 2, {"warn"}), (0.1, 0.4, 0, {"warn"})],
)
def test_routers_that_disagree_lower_the_staleness_only_if_that_is_the_cause(first, later, staleness, actions):
    rows = [
        {"step": step, "rollout/routing_mismatch": later if step > 3 else first, "rollout/staleness": staleness}
        for step in range(1, 20)
    ]
    assert {event.action for event in replay(rows, PPOGuardSettings())} == actions
