"""These need vLLM: `make test-vllm` on a CPU, `make test-gpu` on a GPU."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.helpers import few_bits, odd_models, tiny

# vLLM's attention kernels need heads of 32 or more, and on a GPU of 64.
SIZES = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.06, "stops_early": True}


@pytest.fixture(scope="session", autouse=True)
def needs_vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed; `make test-vllm` installs it")


@pytest.fixture(scope="session")
def models(needs_vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    experts = {"moe_intermediate_size": 64}
    found = {
        family: tiny.save_model(folder / family, family, **SIZES | more)
        for family, more in {"llama": {}, "qwen2": {}, "qwen3_moe": experts, "mixtral": experts}.items()
    }
    found["own_head"] = odd_models.wrongly_tied(tiny.save_model(folder / "own_head", **SIZES))
    found["unused_rows"] = odd_models.with_unused_rows(tiny.save_model(folder / "unused_rows", "qwen2", **SIZES))
    stored, _, quantization = few_bits.in_fp8(load_file(f"{found['llama']}/model.safetensors"))
    found["fp8"] = few_bits.rewrite(found["llama"], folder / "fp8", stored, quantization)
    for path in found.values():  # none of this may reach the rollouts
        file = Path(path, "generation_config.json")
        leaks = {"do_sample": True, "repetition_penalty": 1.5, "top_k": 3, "top_p": 0.5, "temperature": 0.2}
        file.write_text(json.dumps(json.loads(file.read_text()) | leaks))
    # The last one fills a block of the prefix cache, which on a CPU has 128 tokens.
    prompts = [{"prompt": prompt} for prompt in [*tiny.PROMPTS[:4], [tiny.user(tiny.words(110))]]]
    return SimpleNamespace(**found, prompts=tiny.write(folder / "prompts.parquet", prompts))


@pytest.fixture(scope="session")
def large_updates(models, files):
    """Three steps, each of which moves the log-probs by far more than the gap that the tests allow."""
    return {
        "model.path": models.qwen2,
        "model.lora_rank": 4,
        "reward.model": files.reward,
        "data.train_files": models.prompts,
        "data.val_files": models.prompts,
        "data.max_length": 256,
        "rollout.n": 4,
        "rollout.max_new_tokens": 12,
        "rollout.temperature": 0.7,
        "actor.optim.lr": 0.03,
        "engine.dtype": "fp32",
        "guard.enabled": False,
        "trainer.max_steps": 3,
        "trainer.logger": "console",
        "trainer.report": False,
    }
