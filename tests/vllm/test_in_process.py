"""PPO against real vLLM inside the training processes."""

from collections import defaultdict

import pytest
import torch

from tests.helpers import running, truncating

FULL = {"model.lora_rank": 0, "actor.optim.lr": 0.0005}
TP2 = {"rollout.tensor_model_parallel_size": 2}
AWAKE = {"rollout.sleep_level": 0}
BF16 = {"engine.dtype": "bf16"}
EPISODES = {"env.factory": f"{running.ROOT}/tests/vllm/game.py:Game", "env.max_turns": 3}
SPECULATION = {
    "rollout.engine_kwargs.speculative_config.method": "ngram",
    "rollout.engine_kwargs.speculative_config.num_speculative_tokens": 3,
    "rollout.engine_kwargs.speculative_config.prompt_lookup_min": 1,
    "rollout.engine_kwargs.speculative_config.prompt_lookup_max": 2,
}

# By rank count and name: settings, and the fault to plant.
HEALTHY = {
    (1, "lora"): ({}, ["discarding_sleep"]),
    (1, "full"): (FULL, ["discarding_sleep"]),
    (1, "lora-deep-sleep"): ({"rollout.sleep_level": 2}, ["discarding_sleep"]),
    (1, "lora-awake"): (AWAKE, None),
    (1, "full-awake"): (FULL | AWAKE, None),
    (1, "untied-full"): (FULL | {"model.path": "llama"}, None),
    (1, "qwen3-moe-lora"): ({"model.path": "qwen3_moe"}, ["repacked_experts"]),
    (1, "qwen3-moe-full"): (FULL | {"model.path": "qwen3_moe"}, ["repacked_experts"]),
    (1, "own-head-lora"): ({"model.path": "own_head"}, None),
    (1, "token-rows"): ({"model.path": "unused_rows"}, None),
    (1, "new-tokens"): ({"model.add_tokens": "[<a>,<b>]", "rollout.stop": "<b>"}, None),
    (2, "tp2-new-tokens"): (TP2 | {"model.path": "llama", "model.add_tokens": "[<a>,<b>]"}, None),
    (1, "qlora"): ({"model.quantization": "nf4"}, None),
    (1, "fp8-checkpoint"): ({"model.path": "fp8"}, None),
    (1, "prompts-over-one-pass"): ({"rollout.max_num_batched_tokens": 64}, None),
    (1, "bf16-lora"): (BF16, None),
    (1, "truncated"): (truncating.SETTINGS, None),
    (2, "tp2-truncated"): (truncating.SETTINGS | TP2 | {"engine.sequence_parallel_size": 2}, None),
    (1, "episodes"): (EPISODES, None),
    (2, "tp2-episodes"): (EPISODES | TP2, None),
    (1, "partial"): ({"rollout.partial_tokens": 8, "rollout.n": 1}, None),
    (2, "tp2-partial-episodes"): (EPISODES | TP2 | {"rollout.partial_tokens": 16, "rollout.n": 1}, None),
    (2, "lora"): ({}, None),
    (2, "full"): (FULL, None),
    (2, "tp2-lora"): (TP2, None),
    (2, "tp2-full"): (FULL | TP2, None),
    (2, "tp2-ulysses-offload"): (
        FULL | TP2 | {"engine.sequence_parallel_size": 2, "engine.param_offload": "all"},
        None,
    ),
    (2, "tp2-mixtral-full"): (FULL | TP2 | {"model.path": "mixtral"}, ["repacked_experts"]),
}
# With what the message must say.
BROKEN = {
    (1, "stale-adapter"): ({}, ["stale_weights"], "the updates do not reach it"),
    (1, "stale-adapter-bf16"): (BF16, ["stale_weights"], "the updates do not reach it"),
    (1, "stale-layer"): (FULL, ["stale_weights", "layers.1.mlp.up_proj"], "only partly updated"),
    (1, "kept-prefix-cache"): (FULL | AWAKE, ["kept_prefix_cache"], "only partly updated"),
    (1, "discarded-base"): ({}, ["discarding_sleep", 2], "only partly updated"),
    # On a CPU, vLLM's n-gram speculation gives wrong log-probs.
    (1, "speculation"): (SPECULATION, None, "differ by"),
    (2, "stale-rank"): (FULL, ["stale_weights", "", [1]], "stale"),
    (2, "stale-tp-shard"): (FULL | TP2, ["stale_weights", "", [1]], "stale"),
}
EXTRA = {(1, name) for name in ("lora-awake", "untied-full", "qwen3-moe-full", "new-tokens", "partial")}
EXTRA |= {(1, "stale-adapter-bf16"), (2, "tp2-ulysses-offload"), (2, "tp2-truncated"), (2, "stale-rank")}
EXTRA |= {(1, "episodes"), (1, "speculation"), (2, "tp2-episodes"), (2, "tp2-full")}
if not running.ALL_CASES:
    HEALTHY, BROKEN = ({key: case for key, case in cases.items() if key not in EXTRA} for cases in (HEALTHY, BROKEN))


@pytest.fixture(scope="module")
def runs(large_updates, models, tmp_path_factory):
    """Starts each rank count's jobs when first asked for one. Gives that job's folder, and the launch's output."""
    root, outputs = tmp_path_factory.mktemp("runs"), {}

    def job(ranks, name, changes, fault, *message):
        settings = large_updates | changes | {"trainer.output_dir": root / f"{ranks}-{name}"}
        settings |= {"rollout.name": "vllm", "rollout.enforce_eager": True, "rollout.gpu_memory_utilization": 0.1}
        settings["model.path"] = vars(models).get(settings["model.path"], settings["model.path"])
        return {"command": running.arguments("ppo", settings), "fault": fault or [None], "exit": len(message)}

    def of(ranks, name):
        if ranks not in outputs:
            outputs[ranks] = None  # a launch that fails is not tried again
            jobs = [job(*key, *case) for key, case in (HEALTHY | BROKEN).items() if key[0] == ranks and suits(*case)]
            outputs[ranks] = running.under_deepspeed(ranks, jobs, root)
        if 0 < torch.cuda.device_count() < ranks:
            pytest.skip(f"{ranks} ranks need {ranks} GPUs, or none")
        if not suits(*(HEALTHY | BROKEN)[ranks, name]):
            pytest.skip("only a CPU has this fault")
        return root / f"{ranks}-{name}", outputs[ranks]

    return of


def suits(changes, fault, *_):
    """On a GPU, an fp32 run sends merged weights and not an adapter, and speculation is no fault."""
    return not (torch.cuda.is_available() and (fault == ["discarding_sleep", 2] or changes is SPECULATION))


@pytest.mark.parametrize(("ranks", "name"), HEALTHY)
def test_the_gap_stays_small_after_large_updates(ranks, name, runs):
    out, _ = runs(ranks, name)
    rows, in_bf16 = running.metrics(out), BF16.items() <= HEALTHY[ranks, name][0].items()
    assert running.status(out)["state"] == "finished"
    assert len(rows) == 3
    assert max(row["rollout/logprob_gap"] for row in rows) < (0.06 if in_bf16 else 1e-3)
    assert rows[-1]["kl/per_token"] > 0.1, "the updates should be large"
    assert not (out / ".sampler").exists()


@pytest.mark.parametrize(("ranks", "name"), BROKEN)
def test_a_broken_sync_stops_the_run_before_it_trains(ranks, name, runs):
    out, _ = runs(ranks, name)
    status = running.status(out)
    assert (status["state"], status["step"]) == ("failed", 0 if name in ("discarded-base", "speculation") else 1)
    assert BROKEN[ranks, name][2] in status["reason"]
    assert not (out / "final").exists()


@pytest.mark.parametrize(
    "name", [name for name in ("lora", "full", "tp2-lora", "tp2-full", "tp2-episodes") if (2, name) in HEALTHY]
)
def test_the_layout_does_not_change_the_responses(name, runs):
    alone, together = (running.responses(runs(*key)[0]) for key in ((1, name.removeprefix("tp2-")), (2, name)))
    assert [row["response"] for row in together] == [row["response"] for row in alone]


def test_each_sample_has_its_own_draws_and_ends_as_it_should(runs):
    groups = defaultdict(set)
    for row in (rows := running.responses(runs(2, "tp2-lora")[0])):
        groups[row["step"], row["group"]].add(row["response"])
    assert sum(map(len, groups.values())) > 0.8 * len(rows)
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}


@pytest.mark.parametrize(("ranks", "name"), [key for key in HEALTHY if key[1].endswith("truncated")])
def test_top_k_top_p_and_stop_strings(ranks, name, runs):
    truncating.assert_acted(runs(ranks, name)[0], gap=1e-3)


def test_the_run_says_how_it_samples(runs):
    output = runs(2, "lora")[1]
    assert "Sampler: vllm. TP 1 x DP 2." in output
    assert "Sampler: vllm. TP 2 x DP 1. Each sync sends all weights." in output
    assert "Traceback" not in output
