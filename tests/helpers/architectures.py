"""What any architecture must pass, as checked against plain transformers. architecture_sweep.py uses it too."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from benchmarks import tiny_architectures
from tests.helpers import plain, running, tiny

# Relative errors against plain transformers in fp32, and the log-prob gap.
TOLERANCES = {
    "fp32": {"loss": 1e-4, "gradient": 1e-4, "update": 1e-3, "sampler": 1e-4},
    "bf16": {"loss": 0.01, "gradient": 0.1, "update": 0.4, "sampler": 0.1},
}
IS_OLDER = Version(transformers.__version__) < Version("5.27")  # than the release that the tiny configs are for
_EMBEDDING = (tiny_architectures.VOCABULARY, 64)
_COMMON = {"engine.dtype": "fp32", "trainer.logger": "console", "trainer.report": False}


def add_tokenizer(model):
    """Its ids stay below those that the model treats apart."""
    tokenizer = tiny.make_tokenizer(words=tiny.WORDS[:13])
    assert len(tokenizer) <= tiny_architectures.FIRST_SPECIAL_ID
    tokenizer.save_pretrained(model)


def save(model_type, folder):
    reason = tiny_architectures.save_tiny(model_type, folder)
    if reason and IS_OLDER:
        pytest.skip(f"transformers {transformers.__version__} lacks this form of {model_type}")
    assert reason is None
    add_tokenizer(folder)
    return folder


def load(model):
    auto = tiny_architectures.auto_class(json.loads((Path(model) / "config.json").read_text())["model_type"])
    return auto.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


def sft_settings(model, out):
    chats = tiny.write(Path(model) / "chats.parquet", [{"messages": chat} for chat in tiny.CHATS])
    own = {"model.lora_rank": 0, "model.router_aux_loss_coef": 0, "data.train_files": chats, "trainer.max_steps": 1}
    return _COMMON | plain.optim_settings() | own | {"model.path": str(model), "trainer.output_dir": str(out)}


def check_sft(model, out, dtype="fp32"):
    """The loss of packed sequences, the gradient's norm, and each exported weight after one update."""
    tolerance, start = TOLERANCES[dtype], load(model)
    for weight in start.parameters() if dtype == "bf16" else ():
        weight.data.copy_(weight.bfloat16())
    expected = plain.Trained(start)
    loss = plain.sft_loss(expected.model, AutoTokenizer.from_pretrained(model), tiny.CHATS)
    (found,) = running.metrics(out)
    assert found["train/loss"] == pytest.approx(loss.item(), rel=tolerance["loss"]), "loss"
    assert found["train/grad_norm"] == pytest.approx(expected.step(loss), rel=tolerance["gradient"]), "gradient"
    check_same_kind(model, out / "final")

    exported = load(out / "final").state_dict()
    stored = load_file(out / "final/model.safetensors")  # transformers zeroes Youtu's padding row as it loads
    exported |= {name: tensor for name, tensor in stored.items() if tensor.shape == _EMBEDDING}
    # Weights that the text never reaches get no gradient from plain torch, and so no weight decay either.
    reached = {name: weight for name, weight in expected.model.named_parameters() if weight.grad is not None}
    error = torch.stack([(exported[name] - weight).norm() for name, weight in reached.items()]).norm()
    change = torch.stack([(expected.start[name] - weight).norm() for name, weight in reached.items()]).norm()
    rounding = torch.stack([(weight.bfloat16() - weight).norm() for weight in reached.values()]).norm()
    assert error <= tolerance["update"] * change + (rounding if dtype == "bf16" else 0), f"update: {error / change:.1e}"


def check_same_kind(model, export):
    assert AutoConfig.from_pretrained(export).architectures == AutoConfig.from_pretrained(model).architectures, "class"
    before, after = (tensor_shapes(folder) for folder in (model, export))
    assert before == after, f"exported tensors: {sorted(before.items() ^ after.items())[:3]}"


def tensor_shapes(folder):
    """Tied embeddings are stored under either of their names."""
    tensors = (item for file in Path(folder).glob("model*.safetensors") for item in load_file(file).items())
    return {"embedding" if tensor.shape == _EMBEDDING else name: tensor.shape for name, tensor in tensors}


def ppo_settings(model, out):
    """With LoRA and a critic."""
    prompts = tiny.write(Path(model) / "prompts.parquet", [{"prompt": prompt} for prompt in tiny.PROMPTS])
    reward = Path(model) / "reward.py"
    reward.write_text("def reward(responses): return [sum(map(ord, text)) % 101 / 16 for text in responses]")
    return _COMMON | {
        "model.path": str(model),
        "model.lora_rank": 4,
        "data.train_files": prompts,
        "reward.function": f"{reward}:reward",
        "rollout.max_new_tokens": 6,
        "actor.optim.lr": 0.003,
        "guard.enabled": False,
        "trainer.max_steps": 2,
        "trainer.output_dir": str(out),
    }


def check_ppo(model, out, dtype="fp32"):
    """The sampler has the trainer's log-probs, before an update and after it."""
    first, second = running.metrics(out)
    gap = max(first["rollout/logprob_gap"], second["rollout/logprob_gap"])
    assert gap < TOLERANCES[dtype]["sampler"], f"sampler: {gap:.1e}"
    # The reference chooses its own experts, so it starts as far off as the trainer would be without replay.
    at_start = TOLERANCES[dtype]["sampler"] if first.get("rollout/routing_mismatch") else 1e-6
    assert abs(first["kl/per_token"]) < at_start and abs(second["kl/per_token"]) > 1e-6, "KL from the reference"
    check_same_kind(model, out / "final")
