"""With one update per batch, no pass computes what that update does. The results are still plain PyTorch's."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsrlhf.algorithms.advantages import packed_returns
from dsrlhf.engine.engine import Engine
from tests.helpers import faults, plain_ppo, plain_variants, running, tiny
from tests.helpers.layouts import Layout, assert_matches, settings_of

ONCE = {"actor.ppo_mini_batch_size": "null", "actor.ppo_epochs": 1}
ULYSSES = {"engine.sequence_parallel_size": 2}
CASES = [
    ("ppo", Layout(1, 4, 100, False), {}),
    ("ppo", Layout(1, 0, 4096, True), {}),
    ("ppo", Layout(2, 4, 1, True, "sharded"), {}),
    ("ppo", Layout(2, 0, 100, False, "sharded"), ULYSSES),
    *((name, Layout(ranks, 4, 100, False), {}) for name in ("grpo", "rloo", "gspo") for ranks in (1, 2)),
]
CASES = [case for case in CASES if running.ALL_CASES or case[1].ranks == 1 or case[0] in ("ppo", "grpo")]


def job(name, layout, more, files, folder):
    settings = settings_of("ppo", layout, files, folder)
    if name != "ppo":
        (folder / "reward.py").write_text(plain_variants.REWARD)
        settings = {key: value for key, value in settings.items() if key not in (*plain_ppo.SETTINGS, "reward.model")}
        settings |= plain_variants.SHARED | plain_variants.VARIANTS[name] | {"trainer.max_steps": 3}
        settings["reward.function"] = f"{folder}/reward.py:reward"
    return settings | ONCE | more | {"trainer.output_dir": folder / f"{name}-{layout}"}


@pytest.fixture(scope="module")
def two_rank_runs(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spared")
    running.on_ranks(2, [running.arguments("ppo", job(*c, files, folder)) for c in CASES if c[1].ranks == 2], folder)
    return folder


@cache
def truth(name, policy, reward, lora):
    if name == "ppo":
        return plain_ppo.ppo(policy, reward, tiny.PROMPTS, lora, mini_batch=99, epochs=1)
    return plain_variants.critic_free(name, policy, tiny.PROMPTS, lora, mini_batch=99)


@pytest.mark.parametrize(("name", "layout", "more"), CASES, ids=str)
@pytest.mark.sweep(1)
def test_run_matches_plain_pytorch(name, layout, more, files, tmp_path, request):
    settings = job(
        name, layout, more, files, request.getfixturevalue("two_rank_runs") if layout.ranks == 2 else tmp_path
    )
    if layout.ranks == 1:
        running.run("ppo", settings)
    out = settings["trainer.output_dir"]
    assert_matches(out, truth(name, files.policy, files.reward, layout.lora))
    assert all(0 < row["rollout/logprob_gap"] < 1e-5 for row in running.metrics(out))
    assert running.metrics(out)[-1]["actor/ppo_kl"] == 0


def passes_in_the_last_step(settings):
    with (
        patch.object(Engine, "infer", autospec=True, side_effect=Engine.infer) as infer,
        faults.after_step(settings["trainer.max_steps"] - 1, infer.reset_mock),
    ):
        running.run("ppo", settings)
    return infer.call_count


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, 2),  # the reward's and the reference's
        ({"algorithm.adv_estimator": "grpo", "rollout.n": 2, "engine.dtype": "bf16"}, 2),
        ({"engine.dtype": "bf16"}, 3),  # the penalty needs the trainer's log-probs
        ({"critic.ppo_epochs": 2}, 3),
        ({"trainer.critic_warmup": 1}, 2),  # the actor's log-probs are the reference's
        ({"actor.ppo_epochs": 2}, 4),
        ({"actor.ppo_mini_batch_size": 2}, 4),
    ],
)
@pytest.mark.sweep(2)
def test_forward_passes_in_a_step(changes, passes, ppo):
    assert passes_in_the_last_step(ppo | changes | {"trainer.max_steps": 2}) == passes


def test_an_update_that_runs_out_of_memory_still_hands_back_every_row(files, tmp_path):
    settings = job("ppo", Layout(1, 4, 4096, False), {}, files, tmp_path)
    with faults.small_memory(80, "backward"):
        running.run("ppo", settings)
    assert any("Out of memory" in event["reason"] for event in running.events(settings["trainer.output_dir"]))
    assert_matches(settings["trainer.output_dir"], truth("ppo", files.policy, files.reward, 4))


def test_a_step_that_spares_nothing_trains_alike(files, tmp_path):
    # To look for tokens to reject, of which there are none, it needs every pass ahead of the updates.
    looking = {"rollout.reject": "[token_k2:2]", "algorithm.skip_rejected": True}
    settings = job("ppo", Layout(1, 4, 100, False), looking, files, tmp_path)
    assert passes_in_the_last_step(settings) == 4
    assert_matches(settings["trainer.output_dir"], truth("ppo", files.policy, files.reward, 4))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1))
def test_packed_returns_are_the_sums_that_define_them(lengths, gamma, lam):
    rewards, values = torch.randn(2, sum(lengths), generator=torch.Generator().manual_seed(0))
    wanted = []
    for own_rewards, own_values in zip(rewards.split(lengths), values.split(lengths), strict=True):
        deltas = own_rewards + gamma * torch.cat([own_values[1:], torch.zeros(1)]) - own_values
        wanted += [
            value + sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:]))
            for t, value in enumerate(own_values)
        ]
    goes_on = torch.tensor([t + 1 < length for length in lengths for t in range(length)])
    torch.testing.assert_close(packed_returns(rewards, values, goes_on, gamma, lam), torch.stack(wanted))
