"""Tiny mixtures of experts."""

from contextlib import ExitStack, contextmanager
from functools import partial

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


def gate_weights(config, logits, experts):
    """What each family's paper gives those experts, from its router's logits."""
    scores = logits.sigmoid() if config.model_type == "deepseek_v3" else logits.softmax(-1)
    weights = scores.gather(-1, experts)
    if config.model_type == "mixtral" or (config.norm_topk_prob and config.model_type != "deepseek_v2"):
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * getattr(config, "routed_scaling_factor", 1)


@contextmanager
def choosing(model, choose):
    """A plain model takes `choose(block, its own choice)` for its experts. Gives a dict of them, by block."""
    taken = {}

    def route(block, router, inputs, outputs):
        logits, _, own = outputs
        taken[block] = experts = choose(block, own)
        return logits, gate_weights(model.config, logits, experts), experts

    with ExitStack() as hooks:
        for block, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(route, block)))
        yield taken


def logits_and_routing(model, ids, perturbs=None):
    """As a sampler reports it: [tokens - 1, blocks, top k], with zeros for a dense block.

    With `perturbs`, a seed, one decision in four is another. Equal prefixes get the same, as from a prefix cache.
    """
    config = model.config
    if not hasattr(config, "num_experts_per_tok"):
        return model(input_ids=torch.tensor([ids])).logits[0], None

    def choose(block, own):
        if perturbs is None:
            return own
        draws = torch.tensor([hash((perturbs, block, *ids[: end + 1])) % 4 for end in range(len(ids))])
        return (own + (draws == 0)[:, None] * 5) % config.num_local_experts

    with choosing(model, choose) as taken:
        logits = model(input_ids=torch.tensor([ids])).logits[0]
    none = torch.zeros(len(ids), config.num_experts_per_tok, dtype=torch.long)
    return logits, torch.stack([taken.get(block, none) for block in range(config.num_hidden_layers)], 1)[:-1].numpy()
