"""Images through real vLLM, which expands their placeholders and runs the tower by code of its own."""

import os

import pytest

from tests.helpers import pictures, running, tiny
from tests.vllm.serving import DTYPE, GAP, KEY, serving

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"model.processor_kwargs.do_image_splitting": False}
FAMILY = os.environ.get("FAMILY", "idefics3")  # vLLM's code for the others needs torchvision
WIDE = {"text_config": {"hidden_size": 256, "head_dim": 64}}
if "qwen" in FAMILY:
    WIDE["text_config"]["rope_parameters"] = {
        "mrope_section": [12, 10, 10],
        "mrope_interleaved": FAMILY != "qwen2_5_vl",
    }
TOWER = {"model.train_vision": True, "actor.optim.lr": 0.01}
FULL = {"model.lora_rank": 0, "actor.optim.lr": 0.0005}
IN_PROCESS = {
    "SmolVLM": ONE_TILE | {"model.path": SMOL, "actor.optim.lr": 0.002},
    "lora": {},
    "tower": TOWER,
    "tower-full-awake": TOWER | FULL | {"rollout.sleep_level": 0},
}


@pytest.fixture(scope="module")
def settings(large_updates, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "mine.py").write_text("def reward(responses): return [sum(map(ord, text)) % 7 for text in responses]")
    return large_updates | {
        "model.path": pictures.save(FAMILY, folder / "model", **WIDE),
        "data.train_files": tiny.write(folder / "prompts.parquet", pictures.stored(pictures.PROMPTS)),
        "data.val_files": "null",
        "reward.model": "null",
        "reward.function": f"{folder}/mine.py:reward",
        "algorithm.adv_estimator": "grpo",
        "rollout.n": 2,
        "rollout.max_new_tokens": 6,
        "trainer.max_steps": 2,
    }


def assert_follows_a_large_update(out, gap):
    rows = running.metrics(out)
    assert len(rows) == 2 and max(row["rollout/logprob_gap"] for row in rows) < gap
    assert abs(rows[-1]["kl/per_token"]) > 0.02


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    common = settings | {"rollout.name": "vllm", "rollout.enforce_eager": True, "rollout.gpu_memory_utilization": 0.1}
    jobs = [
        running.arguments("ppo", common | own | {"trainer.output_dir": root / name}) for name, own in IN_PROCESS.items()
    ]
    running.under_deepspeed(1, jobs, root)
    return root


@pytest.mark.parametrize("name", IN_PROCESS)
def test_in_the_process(name, runs):
    assert_follows_a_large_update(runs / name, 1e-3)


@pytest.fixture(scope="module")
def url(settings, tmp_path_factory):
    with serving(
        settings["model.path"], tmp_path_factory.mktemp("server"), "--enable-scale-out", "--max-model-len", 256
    ) as address:
        yield address


def test_a_server_as_the_teacher(settings, url, tmp_path, monkeypatch):
    monkeypatch.setenv("DSRLHF_TEACHER_API_KEY", KEY)
    own = {"teacher.model": settings["model.path"], "rollout.name": "builtin", "rollout.temperature": 1}
    own |= {"model.path": pictures.save(FAMILY, tmp_path / "student", seed=1, **WIDE), "trainer.max_steps": 1}
    for name, more in {"local": {}, "served": {"teacher.url": url}}.items():
        running.run("ppo", settings | own | more | {"data.max_length": 255, "trainer.output_dir": tmp_path / name})
    local, served = (running.metrics(tmp_path / name)[-1]["teacher/kl_per_token"] for name in ("local", "served"))
    assert abs(local) > 0.02 and served == pytest.approx(local, abs=GAP + 0.01)  # its softmax has the placeholders


@pytest.mark.parametrize("changes", [{}, TOWER | FULL], ids=["lora", "tower"])
def test_a_server_as_the_sampler(changes, settings, url, out, monkeypatch):
    monkeypatch.setenv("DSRLHF_ROLLOUT_API_KEY", KEY)
    where = {"rollout.name": "vllm-server", "rollout.url": url, "engine.dtype": DTYPE, "trainer.output_dir": out}
    running.run("ppo", settings | where | changes)
    assert_follows_a_large_update(out, GAP)
