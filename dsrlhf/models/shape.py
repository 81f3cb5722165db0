"""The sizes of a model that decide its memory. They come from its config; no weight is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from dsrlhf.config import shipped
from dsrlhf.errors import InputError, first_line
from dsrlhf.models.network import backbone_of, count_weights, find_blocks, full_shape
from dsrlhf.models.source import ModelSource


@dataclass(frozen=True)
class Shape:
    """Counts of elements."""

    weights: int
    linears: tuple[tuple[str, int, int], ...]  # in the blocks: name, inputs, outputs
    blocks: int
    block_weights: int  # of the largest
    vocabulary: int
    is_tied: bool  # the head is the embedding
    width: int
    heads: int
    key_heads: int
    head_size: int
    inner_width: int  # of the feed-forward layers that one token passes in a block
    inner_tensors: int  # how many of that width the backward pass needs
    is_gated_and_dense: bool  # such models have the layers that can be fused
    has_experts: bool
    context: int | None

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.width

    def adapted(self, targets: Sequence[str]) -> list[tuple[int, int]]:
        endings = tuple(f".{target}" for target in targets) or ""
        return [(inputs, outputs) for name, inputs, outputs in self.linears if name.endswith(endings)]

    def cache(self, tokens: float) -> float:
        """Keys and values."""
        return tokens * self.blocks * 2 * self.key_heads * self.head_size

    def forward(self, tokens: float) -> float:
        """What a block holds at once in a pass without gradients."""
        return tokens * (5 * self.width + 3 * self.inner_width)


@cache
def shape_of(key: str, path: str, generates: bool, trust_remote_code: bool = False) -> Shape:
    """Of the language model or, unless it `generates`, of its backbone: a scalar head is too small to count."""
    known = None if Path(path).exists() else shipped.shapes().get(path)
    source = ModelSource(key, str(known or path), trust_remote_code)
    try:
        with torch.device("meta"):
            auto = AutoModelForCausalLM if generates else AutoModel
            model = auto.from_config(source.config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise InputError(f"{source} is not a model for this role: {first_line(error)}") from None
    return shape_of_model(model, source)


def shape_of_model(model: Any, source: ModelSource) -> Shape:
    """Before it has adapters. Its weights may be sharded, or absent."""
    config, blocks = source.config.get_text_config(), find_blocks(model)

    def size(*names: str, default: int = 0) -> int:
        found = next(filter(None, (getattr(config, name, None) for name in names)), default)
        return int(max(found) if isinstance(found, Sequence) else found)  # some have one for each layer

    width, heads = size("hidden_size"), size("num_attention_heads", default=1)
    head_size, experts = size("head_dim", default=width // heads), size("num_experts_per_tok", default=1)
    inner = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim", default=4 * width)
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation_function", None)
    is_gated = any("gate" in name for name, _ in model.named_parameters())
    weights = count_weights(model.parameters())
    return Shape(
        weights=weights,
        linears=tuple(_linears(blocks)),
        blocks=len(blocks) or size("num_hidden_layers", default=1),
        block_weights=max((count_weights(block.parameters()) for block in blocks.values()), default=weights),
        vocabulary=source.embedding_rows,
        is_tied=weights - count_weights(backbone_of(model).parameters()) < source.embedding_rows * width,
        width=width,
        heads=heads,
        key_heads=size("num_key_value_heads", default=heads),
        head_size=head_size,
        # Each expert also gets a copy of the token, and returns one.
        inner_width=experts * (inner + width // 2 * (experts > 1)) + size("shared_expert_intermediate_size"),
        inner_tensors=4 if is_gated else 5 if activation == "gelu_new" else 2,
        is_gated_and_dense=is_gated and experts == 1,
        has_experts=experts > 1,
        context=size("max_position_embeddings") or None,
    )


def _linears(blocks: dict[str, nn.Module]) -> Iterable[tuple[str, int, int]]:
    for prefix, block in blocks.items():
        for name, layer in block.named_modules(prefix=prefix):
            if isinstance(layer, nn.Linear | Conv1D):
                rows, columns = full_shape(layer.weight)
                yield name, rows, columns
