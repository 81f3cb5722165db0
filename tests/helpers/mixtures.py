"""Tiny mixtures of experts."""

import torch
from safetensors.torch import load_file, save_file

from tests.helpers import tiny

FAMILIES = ("qwen3_moe", "mixtral", "deepseek_v3")


def save(folder, family, experts=16, idle=(), **changes):
    """DeepSeek's routers get a bias, which keeps every token from the `idle` experts."""
    counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts)
    tiny.save_model(folder, family, stops_early="labels" not in changes, **counts | changes)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.endswith("e_score_correction_bias")):
        tensors[name] = 0.05 * torch.randn(experts).index_fill(0, torch.tensor(idle, dtype=torch.long), -1000)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
