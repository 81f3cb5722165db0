"""The sizes of a model that decide its memory. They come from its config; no weight is read."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from dsrlhf.config import shipped
from dsrlhf.config.adapter import plain_model
from dsrlhf.config.model import ModelSettings
from dsrlhf.errors import InputError, first_line
from dsrlhf.models.experts import divisible_experts
from dsrlhf.models.lora import target_names
from dsrlhf.models.multimodal import is_multimodal
from dsrlhf.models.network import backbone_of, count_weights, find_blocks
from dsrlhf.models.quantization import (
    BY_THE_WEIGHT,
    FOUR_BITS,
    expert_weights,
    packable,
    stored_parameters,
    unpacked_shape,
)
from dsrlhf.models.source import ModelSource

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")  # its names in configs


@dataclass(frozen=True)
class Shape:
    """Counts of elements."""

    model_type: str
    weights: int
    linears: tuple[tuple[str, int, int], ...]  # in the blocks: name, inputs, outputs
    experts: tuple[tuple[str, int, int], ...]  # the same, for each of the fused experts
    blocks: int
    block_weights: int  # of the largest
    dense_block_weights: int  # the most that a block has apart from its fused experts
    vocabulary: int
    is_tied: bool  # the head is the embedding
    width: int
    heads: int
    key_heads: int
    head_size: int
    latent_width: int  # what vLLM and SGLang cache of a token in place of keys and values, or 0
    inner_width: int  # of the feed-forward layers that one token passes in a block
    inner_tensors: int  # how many of that width the backward pass needs
    is_gated_and_dense: bool  # such models have the layers that can be fused
    experts_per_token: int  # 1 in a dense model
    expert_blocks: int  # those with fused experts
    context: int | None
    packable: tuple[int, ...]  # the sizes of the weights that can be quantised to 4 bits
    expert_layer: int  # the most weights that one module of fused experts has
    expert_count: int  # in each such module; 0 unless all have as many, in a form that ranks can divide
    is_stored_packed: bool
    is_plain: bool  # neither multimodal nor stored quantised

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.width

    @property
    def has_experts(self) -> bool:
        return self.experts_per_token > 1

    @cached_property
    def expert_weights(self) -> int:
        return sum(inputs * outputs for _, inputs, outputs in self.experts)

    @property
    def active_weights(self) -> float:
        """Those that one token passes."""
        idle = 1 - self.experts_per_token / self.expert_count if self.expert_count else 0
        return self.weights - idle * self.expert_weights

    def adapted(self, model: ModelSettings, only_experts: bool = False) -> list[tuple[int, int]]:
        endings = tuple(f".{target}" for target in target_names(model, self.model_type)) or ""
        matrices = (*(() if only_experts else self.linears), *(self.experts if model.lora_experts else ()))
        return [(inputs, outputs) for name, inputs, outputs in matrices if name.endswith(endings)]

    def adapts_experts(self, model: ModelSettings) -> bool:
        """Whether LoRA would be on fused experts, which hold the gate and up projections in one weight."""
        fused = {name.rpartition(".")[2] for name, _, _ in self.experts} if model.lora_experts else set()
        fused |= {"gate_proj", "up_proj"} if "gate_up_proj" in fused else set()
        targets = {target.rpartition(".")[2] for target in target_names(model, self.model_type)}
        return bool(fused & targets if targets else fused)

    def why_undivided(self, ranks: int) -> str | None:
        """A clause that says why so many ranks cannot divide its experts among them."""
        if not (self.experts or self.has_experts):
            return "it is not a mixture of experts"
        if not self.expert_count:
            return "its experts are not in transformers' common form, or are stored in 4 bits or compressed"
        return f"{ranks} ranks cannot share its {self.expert_count} experts" if self.expert_count % ranks else None

    def cache(self, tokens: float) -> float:
        """Keys and values."""
        return tokens * self.blocks * 2 * self.key_heads * self.head_size

    def served_cache(self, tokens: float, tp_size: int = 1) -> float:
        """The same in vLLM or SGLang, on each of so many GPUs."""
        return tokens * self.blocks * self.latent_width or self.cache(tokens) / min(tp_size, self.key_heads)

    def forward(self, tokens: float) -> float:
        """What a block holds at once in a pass without gradients."""
        return tokens * (5 * self.width + 3 * self.inner_width)


@cache
def shape_of(key: str, path: str, generates: bool, trust_remote_code: bool = False) -> Shape:
    """Of the language model or, unless it `generates`, of its backbone: a scalar head is too small to count."""
    path = plain_model(path)
    known = None if Path(path).exists() else shipped.shapes().get(path)
    source = ModelSource(key, str(known or path), trust_remote_code)
    try:
        with torch.device("meta"):
            auto = source.language_class if generates else AutoModel
            model = auto.from_config(source.config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise InputError(f"{source} is not a model for this role: {first_line(error)}") from None
    return shape_of_model(model, source)


def shape_of_model(model: Any, source: ModelSource) -> Shape:
    """Before it has adapters. Its weights may be sharded, or absent."""
    config = source.config.get_text_config()
    blocks = find_blocks(model)
    size = partial(size_in, config)
    experts_of = [
        _experts(name, module) for at, block in blocks.items() for name, module in block.named_modules(prefix=at)
    ]
    width = size("hidden_size")
    heads = size("num_attention_heads", default=1)
    head_size = size("qk_head_dim", "head_dim", default=width // heads)
    experts = size("num_experts_per_tok", default=1)
    inner = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim", default=4 * width)
    shared = size("shared_expert_intermediate_size") or size("n_shared_experts") * inner
    if experts > 1:
        inner += width // 2  # each expert also gets a copy of the token, and returns one
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation_function", None)
    is_gated = any("gate" in name for name, _ in model.named_parameters())
    ungated_tensors = 5 if activation == "gelu_new" else 2
    weights = count_weights(model.parameters())
    return Shape(
        model_type=source.config.model_type,
        weights=weights,
        linears=tuple(_linears(blocks)),
        experts=tuple(chain(*experts_of)),
        blocks=len(blocks) or size("num_hidden_layers", default=1),
        block_weights=max((count_weights(block.parameters()) for block in blocks.values()), default=weights),
        dense_block_weights=max(map(_dense_weights, blocks.values()), default=weights),
        vocabulary=source.embedding_rows,
        is_tied=weights - count_weights(backbone_of(model).parameters()) < source.embedding_rows * width,
        width=width,
        heads=heads,
        key_heads=size("num_key_value_heads", default=heads),
        head_size=head_size,
        latent_width=size("kv_lora_rank") and size("kv_lora_rank") + size("qk_rope_head_dim"),
        inner_width=experts * inner + shared,
        inner_tensors=4 if is_gated else ungated_tensors,
        is_gated_and_dense=is_gated and experts == 1,
        experts_per_token=experts,
        expert_blocks=sum(map(bool, experts_of)),
        context=size("max_position_embeddings") or None,
        packable=tuple(count_weights([stored_parameters(module)[name]]) for module, name in packable(blocks)),
        expert_layer=max((sum(rows * columns for _, rows, columns in own) for own in experts_of), default=0),
        expert_count=divisible_experts(model) if source.stored_format in (None, *BY_THE_WEIGHT) else 0,
        is_stored_packed=source.stored_format == FOUR_BITS,
        is_plain=not (source.stored_format or is_multimodal(source.config)),
    )


def is_mixture(source: ModelSource) -> bool:
    return size_in(source.config.get_text_config(), *EXPERT_COUNTS) > 1


def size_in(config: Any, *names: str, default: int = 0) -> int:
    """The config's value under the first of those names that it has. Where layers differ, the largest."""
    for name in names:
        found = getattr(config, name, None) if name not in _varying(config) else _by_layer(config, name)
        if isinstance(found, Sequence) and not isinstance(found, str):
            found = max(filter(None, found), default=0)
        if found:
            return int(found)
    return default


def _varying(config: Any) -> Collection[str]:
    """transformers refuses to give one value for these."""
    return getattr(config, "per_layer_attributes", None) or ()


def _by_layer(config: Any, name: str) -> list[Any]:
    return [getattr(layer, name, None) for layer in config.per_layer_config]


def _experts(name: str, module: nn.Module) -> list[tuple[str, int, int]]:
    shapes = {leaf: unpacked_shape(stored_parameters(module)[leaf]) for leaf in expert_weights(module)}
    return [(f"{name}.{leaf}", rows, columns) for leaf, (count, rows, columns) in shapes.items() for _ in range(count)]


def _dense_weights(block: nn.Module) -> int:
    fused = (stored_parameters(module)[name] for module in block.modules() for name in expert_weights(module))
    return count_weights(block.parameters()) - count_weights(fused)


def _linears(blocks: dict[str, nn.Module]) -> Iterable[tuple[str, int, int]]:
    for prefix, block in blocks.items():
        for name, layer in block.named_modules(prefix=prefix):
            if isinstance(layer, nn.Linear | Conv1D):
                rows, columns = unpacked_shape(stored_parameters(layer)["weight"])
                yield name, rows, columns
