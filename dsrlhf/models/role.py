"""The bytes that one role takes on one rank: all the time, and in addition while it works."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dsrlhf.config.deepspeed_json import DEFAULT_BUCKET, offloads
from dsrlhf.config.sections import EngineSettings, ModelSettings
from dsrlhf.models.log_probs import CHUNK_ELEMENTS
from dsrlhf.models.nf4 import BYTES_A_WEIGHT
from dsrlhf.models.shape import Shape

USABLE = 0.9  # of a GPU. The rest is for CUDA itself, NCCL and fragmentation
_FP32 = 4
# DeepSpeed's, in elements, for what a JSON file leaves out.
_ZERO_DEFAULTS = {
    "reduce_bucket_size": DEFAULT_BUCKET,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}


@dataclass(frozen=True)
class Role:
    shape: Shape
    trains: bool
    generates: bool  # its head has the vocabulary's width
    model: ModelSettings
    engine: EngineSettings
    zero: dict[str, Any]  # DeepSpeed's zero_optimization, with this role's offload
    ranks: int
    device: str
    size: int  # bytes of a weight or an activation
    has_entropy: bool = False  # its update computes that
    borrows: bool = False  # its frozen weights are another role's
    quantizes: bool = False

    @cached_property
    def trained(self) -> int:
        if not self.trains or not self.model.lora_rank:
            return self.shape.weights * self.trains
        return self._adapter

    @property
    def _adapter(self) -> int:
        return self.model.lora_rank * sum(map(sum, self.shape.adapted(self.model)))

    @property
    def is_full(self) -> bool:
        return self.trains and not self.model.lora_rank

    @property
    def is_packed(self) -> bool:
        return self.quantizes or (self.shape.is_stored_packed and not self.is_full)

    @cached_property
    def base(self) -> float:
        """The model's own weights, in elements of `size` bytes."""
        return self.shape.weights - self.is_packed * sum(self.shape.packable) * (1 - BYTES_A_WEIGHT / self.size)

    @property
    def weights(self) -> float:
        return self.base + (0 if self.is_full else self.trained)

    @cached_property
    def made_weights(self) -> float:
        """What is unpacked, or has an adapter added, while its layer runs."""
        adapts_experts = self.trains and not self.is_full and self.model.lora_experts
        experts = self.shape.expert_layer * (self.is_packed + adapts_experts)
        return self.size * max(experts, self.is_packed * max(self.shape.packable, default=0))

    @property
    def gathers(self) -> bool:
        """A lone rank computes with its shard itself."""
        return self._stage == 3 and (self.ranks > 1 or offloads(self.zero, "param"))

    @property
    def _stage(self) -> int:
        return int(self.zero["stage"])

    @property
    def can_share(self) -> bool:
        return not (self.is_full or offloads(self.zero, "param"))

    def _elements(self, key: str) -> float:
        return float(self.zero.get(key, _ZERO_DEFAULTS[key]))

    @property
    def _bucket(self) -> float:
        return min(self._elements("reduce_bucket_size"), self.trained)

    def loading(self) -> float:
        """Under ZeRO-3, a role that borrows first loads its own shard, to compare it."""
        return (
            self._shard(self.shape.weights, 3) * self.size * (self.borrows and self._stage == 3 and not self.is_packed)
        )

    def _shard(self, elements: float, from_stage: int) -> float:
        return elements / self.ranks if self._stage >= from_stage else elements

    def at_rest(self, on_host: bool = False) -> float:
        """Weights; fp32 master weights and two moments; and ZeRO-3's room for gradients."""
        weights = self._shard(self.weights - self.base * self.borrows, 3) * self.size
        weights += self._adapter * self.size * (self.borrows and not self.trains)  # its own, taken to be of this rank
        has_master = self.size < _FP32 or self._stage in (1, 2) or offloads(self.zero, "optimizer")
        copies = 2 + has_master + (self._stage == 3 or offloads(self.zero, "optimizer"))
        state = self._shard(self.trained, 1) * copies * _FP32
        bucket = self._bucket * _FP32 * (self.trains and self._stage == 3)
        placed = ((weights, offloads(self.zero, "param")), (state, offloads(self.zero, "optimizer")), (bucket, False))
        return sum(amount for amount, offloaded in placed if offloaded == on_host)

    def scoring(self, tokens: int, loss_tokens: int) -> float:
        shape = self.shape
        block = self.size * shape.forward(tokens) - self._spared_by_tiles(tokens, 3) + self.made_weights
        head = tokens * self.size * shape.width + self._logits(loss_tokens) * (
            self.size + _FP32 + _FP32 * (self.size < _FP32)
        )
        return self._gathered(0) + max(block, head)

    def backward(self, tokens: int, loss_tokens: int, recomputed: int) -> float:
        """So many blocks keep only their input."""
        shape, size = self.shape, self.size
        if self.engine.fuses_layers(self.device) and shape.is_gated_and_dense:
            attention = (2 * shape.heads + 2 * shape.key_heads) * shape.head_size
            norms = 2 * shape.width * 2 * size
            inner_tensors = 3
        else:
            attention = (3 * shape.heads + 2 * shape.key_heads) * shape.head_size
            # A norm keeps its input in fp32 and its output, and the step between if its weight trains.
            norms = 2 * shape.width * (_FP32 + size * (1 + self.is_full))
            inner_tensors = shape.inner_tensors
        inner = inner_tensors * shape.inner_width if self._tile(tokens) == tokens else 0
        block = tokens * (norms + size * (attention + inner))
        inputs = 0 if self.engine.activation_offload else self.block_inputs(tokens, recomputed)
        kept = inputs + (shape.blocks - recomputed) * block

        # The head's gradient is summed in fp32. Where it is also the embedding's, it waits for the whole pass.
        head_gradient = shape.embedding * self.is_full * self.generates
        in_head = max(
            self._logits(loss_tokens) * (size + _FP32 * (1 + self.has_entropy) + size * (size < _FP32))
            + head_gradient * _FP32,
            self._logits(loss_tokens) * (_FP32 + size) + head_gradient * (_FP32 + size),
        )
        in_block: float = block * (recomputed == shape.blocks) + tokens * size * 2 * shape.inner_width
        if spared := self._spared_by_tiles(tokens, 2):
            in_block += self._tile(tokens) * size * shape.inner_width * inner_tensors - spared
        in_block += self.made_weights * (2 if shape.expert_layer else 1)  # experts' have a gradient too
        in_block += size * (head_gradient * shape.is_tied + shape.block_weights * self.is_full)
        in_embedding = shape.embedding * self.is_full * (size + 2 * _FP32)
        # ZeRO-3 keeps the last weights gathered, as the backward pass soon needs them again.
        gathered = self._gathered(self._elements("stage3_max_reuse_distance") / 2)
        return self._gradients() + max(gathered + kept + max(in_head, in_block), self._gathered(0) + in_embedding)

    def block_inputs(self, tokens: int, blocks: int) -> int:
        return blocks * tokens * self.size * self.shape.width

    def fit(self, budgets: Sequence[int], load: Callable[[int], tuple[int, int]], room: float) -> tuple[int, int]:
        """A token budget, and how many blocks to recompute so that the backward pass fits into `room`.

        `budgets` descend. `load` gives the tokens of the largest micro-batch under one, and how many carry loss.
        """
        blocks = self.shape.blocks
        if self.model.gradient_checkpointing != "auto":
            return budgets[0], blocks if self.model.gradient_checkpointing else 0
        for budget in budgets:
            if self.backward(*load(budget), recomputed=0) <= room:
                return budget, 0
        # Small micro-batches need the least recomputed, but each one gathers all the weights.
        budget = budgets[0] if self.gathers else budgets[-1]
        enough = (count for count in range(blocks) if self.backward(*load(budget), count) <= room)
        return budget, next(enough, blocks)

    def _tile(self, tokens: int) -> int:
        """How many tokens an MLP works on at once."""
        return tokens if self.shape.has_experts else min(tokens, self.engine.mlp_tile_tokens or tokens)

    def _spared_by_tiles(self, tokens: int, tensors: int) -> int:
        return (tokens - self._tile(tokens)) * self.size * self.shape.inner_width * tensors

    def stepping(self, on_host: bool = False) -> float:
        """A flat copy of the gradients. Fused AdamW makes no temporary."""
        at_once = self._shard(self.trained, 1)
        if self._stage == 3:
            at_once = min(at_once, self._elements("sub_group_size"))
        if offloads(self.zero, "optimizer"):
            return at_once * _FP32 * on_host
        if self._stage == 0:
            return (self._gradients() + at_once * _FP32 * (self.size < _FP32)) * (not on_host)
        return at_once * _FP32 * (not on_host)

    def _gradients(self) -> float:
        if self._stage == 3:
            return 0  # counted at rest
        if self._stage == 0:
            return self.trained * self.size
        buckets = (1 + bool(self.zero.get("overlap_comm"))) * self._bucket * self.size
        return buckets + self._shard(self.trained, 2) * _FP32 * (not offloads(self.zero, "optimizer"))

    def _gathered(self, kept: float) -> float:
        if not self.gathers:
            return 0
        shape = self.shape
        in_use = max(shape.block_weights, shape.embedding)
        # A gather arrives in one buffer, and is copied from there.
        return self.size * (min(self.weights, kept + self._elements("stage3_prefetch_bucket_size") + in_use) + in_use)

    def _logits(self, loss_tokens: int) -> int:
        rows = math.floor(CHUNK_ELEMENTS[self.device] / self.shape.vocabulary)
        return min(loss_tokens, rows) * self.shape.vocabulary * self.generates
