"""`dsrlhf plan` against counted weights and measured tensors, and `dsrlhf doctor`."""

import json
import re
import shutil
import sys

import pytest
import torch

from dsrlhf.memory.shape import shape_of
from tests.helpers import faults, running, tiny

GIB = 2**30
FULL_7B = ("ppo", "model.path=Qwen/Qwen2.5-7B", "model.lora_rank=0")


def plans(*words, exit_code=0):
    result = running.invoke("plan", "--json", *words)
    assert result.exit_code == exit_code, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("Qwen/Qwen2.5-0.5B", 0.49, 0.49),
        ("Qwen/Qwen2.5-7B", 7.61, 7.61),
        ("Qwen/Qwen2.5-72B", 72.7, 72.7),
        ("Qwen/Qwen3-30B-A3B", 30.5, 3.3),
        ("deepseek-ai/DeepSeek-V3", 671, 37),
    ],
)
def test_the_shipped_shapes_have_the_published_weight_counts(name, billions, active):
    shape = shape_of("model.path", name, True)
    assert shape.weights / 1e9 == pytest.approx(billions, rel=0.01)
    assert shape.active_weights / 1e9 == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize(("recipe", "gpus"), [("qwen3-30b-a3b", 8), ("deepseek-v3", 64)])
def test_each_mixtures_recipe_fits_with_the_best_layout(recipe, gpus):
    found = [(row["gpus"], row["fits"], row["layout"]) for row in plans(f"--recipe={recipe}", "--gpu-memory=80")]
    assert found == [(gpus, True, None)] * 2


def test_it_suggests_dividing_the_experts_and_then_sends_less():
    words = ("sft", "model.path=Qwen/Qwen3-30B-A3B", "--gpus=8", "--gpu-memory=80")
    (plain,), (divided,) = plans(*words), plans(*words, "engine.expert_parallel_size=8")
    assert plain["layout"]["settings"] == {"engine.expert_parallel_size": 8}
    assert "experts" not in plain["sent"] and sum(divided["sent"].values()) < sum(plain["sent"].values())
    (found,) = plans(*words[:2], "--gpus=6", "engine.expert_parallel_size=3", exit_code=1)
    assert "3 ranks cannot share its 128 experts" in found["obstacles"][0]


@pytest.mark.parametrize(("recipe", "gpus", "gib"), [("0.5b", 1, 24), ("7b", 8, 80), ("72b", 32, 80)])
def test_each_recipe_fits_its_hardware(recipe, gpus, gib):
    found = plans(f"--recipe=qwen2.5-{recipe}", f"--gpu-memory={gib}")
    assert [(row["stage"], row["gpus"], row["fits"]) for row in found] == [
        (stage, gpus, True) for stage in ("sft", "train-rm", "ppo")
    ]


@pytest.mark.parametrize(("gpus", "gib"), [(8, 40), (2, 80), (1, 24), (1, 8)])
@pytest.mark.sweep(1)
def test_the_advice_as_printed_makes_the_run_fit(gpus, gib):
    result = running.invoke("plan", *FULL_7B, f"--gpus={gpus}", f"--gpu-memory={gib}")
    assert result.exit_code == 1
    *_, verdict, words = result.stdout.splitlines()
    more = re.search(r"on (\d+) GPUs", verdict)
    (found,) = plans(*FULL_7B, *words.split(), f"--gpus={more[1] if more else gpus}", f"--gpu-memory={gib}")
    assert max(found["phases"].values()) < gib * GIB


def test_full_fine_tuning_takes_18_bytes_a_weight_shared_by_the_ranks():
    # 2 for the weight, and 4 each for its master copy, its gradient and Adam's two moments.
    (found,) = plans("sft", *FULL_7B[1:], "--gpus=8", "--gpu-memory=80")
    assert found["at_rest"]["model"] == pytest.approx(7.61e9 * 18 / 8, rel=0.02)


def test_it_recomputes_only_as_many_blocks_as_the_gpu_needs():
    def update(gib, *more):
        (found,) = plans("sft", "model.path=Qwen/Qwen2.5-7B", "--gpus=1", f"--gpu-memory={gib}", *more)
        return found["updates"]["model"]["tokens_per_micro_batch"], found["updates"]["model"]["recomputed_blocks"]

    assert update(80) == (8192, 0)
    assert 0 < update(32)[1] < update(24)[1] < 28
    assert 0 < update(80, "engine.max_tokens_per_rank=16384")[1] < 28
    assert update(80, "model.gradient_checkpointing=true") == (16384, 28)


def test_a_long_row_is_advised_tiles_and_offload():
    long_row = ("sft", "model.path=Qwen/Qwen2.5-7B", "data.max_length=32768", "--gpus=1", "--gpu-memory=24")
    (found,) = plans(*long_row, exit_code=1)
    assert found["advice"] == {
        "gpus": 1,
        "settings": {"engine.mlp_tile_tokens": 4096, "engine.activation_offload": True},
    }


def test_the_built_in_sampler_takes_the_slots_that_fit():
    words = ("ppo", "model.path=Qwen/Qwen2.5-7B", "rollout.name=builtin", "rollout.n=16", "--gpus=1")
    words += ("algorithm.adv_estimator=grpo", "reward.rule=gsm8k")
    (small,), (large,) = (plans(*words, f"--gpu-memory={gib}") for gib in (32, 80))
    assert 8 < small["slots"] < large["slots"] < 1024


def test_a_layout_that_cannot_work_is_named():
    (found,) = plans(*FULL_7B, "--gpus=8", "rollout.tensor_model_parallel_size=8", exit_code=1)
    assert "does not divide the model's 28 attention heads" in found["obstacles"][0]


@pytest.mark.parametrize("zero", [pytest.param("zero0", marks=running.extra), "zero3"])
@pytest.mark.slow
def test_plans_are_near_the_tensors_that_runs_hold(zero, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 4000}
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=True, **sizes)
    if zero == "zero3":  # the preset's buffer would dwarf this model
        zero = tmp_path / "small.json"
        zero.write_text(json.dumps({"zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000}}))
    if torch.cuda.is_available():
        pytest.skip("cuBLAS's workspace dwarfs this model; benchmarks/plan_accuracy.py covers GPUs")
    exit_code, output = running.launch(sys.executable, "benchmarks/plan_accuracy.py", model, f"engine.ds_config={zero}")
    assert (exit_code, output.count("GiB planned")) == (0, 8), output


@pytest.mark.slow
def test_doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = running.run("doctor", {"rollout.name": "builtin"})
    assert f"torch {torch.__version__.partition('+')[0]}" in output
    assert "Weight sync: ok" in output
    assert f"Sandbox for code: {'ok' if shutil.which('bwrap') else 'unavailable'}" in output
    with faults.stale_weights():
        assert "stale" in running.refusal("doctor", {"rollout.name": "builtin"}, exit_code=1)
    assert not list(tmp_path.iterdir())
