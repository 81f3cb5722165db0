"""The default critic: a lambda that follows the length, Monte Carlo targets, and a calibrated head."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsrlhf.algorithms.advantages import calibration, length_adaptive_lam
from dsrlhf.config.loading import load_settings
from dsrlhf.config.stages import PPOSettings
from tests.helpers import faults, plain_ppo, running, tiny
from tests.helpers.layouts import Layout, assert_matches, settings_of

NEW_TOKENS = 16
AUTO = {"algorithm.lam": "auto", "rollout.max_new_tokens": NEW_TOKENS, "guard.enabled": False}
ONCE = {"actor.ppo_mini_batch_size": "null", "actor.ppo_epochs": 1}
CASES = [
    (Layout(1, 4, 100, False), {}),
    (Layout(1, 0, 4096, True), ONCE),
    (Layout(2, 0, 50, True, "sharded"), ONCE | {"engine.sequence_parallel_size": 2}),
    (Layout(2, 4, 100, False, "zero2"), {}),
]


@pytest.fixture(scope="module")
def inputs(files, tmp_path_factory):
    """With a policy that seldom stops, so that lambda rises above its floor."""
    policy = tiny.save_model(tmp_path_factory.mktemp("critic") / "policy", eos_token_id=[0, 20, 21])
    return type(files)(**vars(files) | {"policy": policy})


@pytest.fixture(scope="module")
def two_rank_runs(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("critic-runs")
    jobs = [settings_of("ppo", layout, inputs, folder) | AUTO | more for layout, more in CASES if layout.ranks == 2]
    running.on_ranks(2, [running.arguments("ppo", job) for job in jobs], folder)
    return folder


@cache
def truth(policy, reward, lora, once):
    updates = {"mini_batch": 99, "epochs": 1} if once else {}
    return plain_ppo.ppo(policy, reward, tiny.PROMPTS, lora, auto=True, new_tokens=NEW_TOKENS, **updates)


@pytest.mark.parametrize(("layout", "more"), CASES, ids=str)
@pytest.mark.sweep(1)
def test_run_matches_plain_pytorch(layout, more, inputs, tmp_path, request):
    folder = request.getfixturevalue("two_rank_runs") if layout.ranks == 2 else tmp_path
    settings = settings_of("ppo", layout, inputs, folder) | AUTO | more
    if layout.ranks == 1:
        running.run("ppo", settings)
    expected = truth(inputs.policy, inputs.reward, layout.lora, bool(more))
    assert all(0 < factor < 1 for factor in expected.calibration), "the case should exercise the slope and the gain"
    assert expected.log[0]["gae/lam"] > 0.95
    assert_matches(settings["trainer.output_dir"], expected)


@given(st.integers(0, 99), st.floats(-2, 3))
def test_calibration_is_the_least_squares_line_with_its_slope_bounded(seed, true_slope):
    values, noise = torch.randn(2, 4, 9, generator=torch.Generator().manual_seed(seed))
    returns, mask = true_slope * values + noise + 3, torch.arange(9) < torch.tensor([[9], [2], [5], [7]])
    slope = np.clip(np.polyfit(values[mask], returns[mask], 1)[0], 0, 1)
    offset = (returns - slope * values)[mask].mean().item()
    assert calibration(values, returns, mask) == pytest.approx((slope, offset), abs=1e-4)


@pytest.mark.parametrize("length", [1, 10, 100, 10_000])
def test_the_first_token_keeps_over_half_of_the_final_reward(length):
    assert length_adaptive_lam(length) ** (length - 1) > 0.6


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.sweep(1)
def test_a_new_head_starts_at_the_mean_return_and_keeps_it_over_a_resume(dtype, ppo, reward_function, out, tmp_path):
    settings = ppo | reward_function("def reward(responses): return [100 + len(text) % 2 for text in responses]")
    settings |= {"trainer.max_steps": 3, "engine.dtype": dtype}
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "alone"})
    with faults.signal_after(1):
        running.refusal("ppo", settings, exit_code=1)
    running.run("ppo", settings)
    first = running.metrics(out)[0]
    assert first["critic/values/mean"] == pytest.approx(first["critic/returns/mean"], abs=1e-2)
    assert first["critic/vf_explained_var"] > -1e-2
    assert running.results(out) == running.results(tmp_path / "alone")


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("", (1, True, 5e-4)),
        ("model.lora_rank=0", (1, True, 1e-5)),
        ("algorithm.lam=0.9", (0.9, False, 5e-4)),
        ("algorithm.lam=0.9 critic.lam=1 critic.calibrate=true", (1, True, 5e-4)),
        ("actor.optim.lr=7e-5", (1, True, 7e-4)),
        ("actor.optim.lr=1e-7", (1, True, 1e-4)),
        ("actor.optim.lr=0.01", (1, True, 3e-3)),
        ("actor.optim.lr=0.01 critic.optim.lr=1e-6", (1, True, 1e-6)),
    ],
)
def test_the_critics_defaults(words, wanted):
    critic = load_settings(PPOSettings, None, ["model.path=m", "data.train_files=d", *words.split()]).critic
    assert (critic.lam, critic.calibrate, critic.optim.lr) == wanted


def test_a_lambda_that_is_neither(ppo):
    assert "a number from 0 to 1, or auto" in running.refusal("ppo", ppo | {"algorithm.lam": "adaptive"})
