"""Each family's images with a GPU's defaults: the paths taken, and the results against plain transformers."""

import math
from functools import cache

import pytest

from tests.helpers import layouts, on_gpu, pictures, plain, running, tiny
from tests.helpers.pictures import FAMILIES
from tests.helpers.running import recorded_job, run_jobs

TRAINED = {"model.train_vision": True, "model.lora_rank": 0}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda family: pictures.save(family, folder / family))


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        *((family, 1, {}) for family in FAMILIES),
        ("qwen2_5_vl", 1, TRAINED),
        ("gemma3", 2, TRAINED),
        ("qwen3_vl", 2, {}),
    ],
    ids=str,
)
def test_sft_is_packed_and_has_the_plain_loss(family, ranks, changes, model_of, sft, tmp_path):
    running.require_gpus(ranks)
    path, rows = model_of(family), tiny.write(tmp_path / "chats.parquet", pictures.stored(pictures.CHATS))
    settings = sft | changes | {"model.path": path, "data.train_files": rows}
    settings |= layouts.sharded(tmp_path) if ranks == 2 else {}
    run_jobs(ranks, [recorded_job("sft", settings, tmp_path / "run")], tmp_path)
    record = on_gpu.record_of(tmp_path / "run.record")
    assert "runs with packed sequences, flash attention" in record["output"] and not record["warnings"]
    model = pictures.load(path)
    loss = pictures.sft_loss(model, pictures.processor_of(path))
    (found,) = running.metrics(tmp_path / "run")
    assert found["train/loss"] == pytest.approx(loss.item(), rel=0.01)
    if changes:
        assert found["train/grad_norm"] == pytest.approx(plain.Trained(model).step(loss), rel=0.05)


@pytest.mark.parametrize(
    ("family", "changes"), [*((family, {}) for family in FAMILIES), ("qwen3_vl", TRAINED)], ids=str
)
def test_ppo_samples_what_it_trains(family, changes, model_of, ppo, reward_function, tmp_path):
    rows = tiny.write(tmp_path / "prompts.parquet", pictures.stored(pictures.PROMPTS))
    settings = ppo | reward_function("def reward(responses): return [sum(map(ord, text)) % 7 for text in responses]")
    settings |= {"model.path": model_of(family), "data.train_files": rows, "trainer.max_steps": 2, "rollout.n": 2}
    run_jobs(1, [recorded_job("ppo", settings | changes, tmp_path / "run")], tmp_path)
    record = on_gpu.record_of(tmp_path / "run.record")
    assert not record["warnings"]
    assert family in ("qwen3_5", "gemma4") or "decodes in a CUDA graph" in record["output"], record["output"]
    for step in running.metrics(tmp_path / "run"):
        assert step["rollout/logprob_gap"] < 0.03 and 0 < step["actor/grad_norm"] < math.inf
