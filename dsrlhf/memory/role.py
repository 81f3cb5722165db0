"""The memory that one role, or the built-in sampler, takes on one rank. Runs and `dsrlhf plan` both go by it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from dsrlhf.config.deepspeed_json import DEFAULT_BUCKET, offloads
from dsrlhf.config.model import ModelSettings
from dsrlhf.config.sections import EngineSettings
from dsrlhf.memory.shape import Shape
from dsrlhf.models.log_probs import CHUNK_ELEMENTS
from dsrlhf.models.quantization import BYTES_PER_WEIGHT

USABLE = 0.9  # of a GPU. The rest is for CUDA itself, NCCL and fragmentation
_FP32 = 4
# DeepSpeed's defaults, in elements, for what a JSON file leaves out.
_ZERO_DEFAULTS = {
    "reduce_bucket_size": DEFAULT_BUCKET,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}

_MERGED_SHARE = 0.25  # of the free memory, at most. The rest is better spent on the KV cache
KEPT_BESIDE_TRAINING = 0.25  # of it, for episodes' caches between turns, while the trainer uses the device too
_STRETCHED_SHARE = 0.75  # of it, for a micro-batch past the token budget. Attention gathers the prefix's keys besides
_FORWARD_SHARE = 0.4  # of an update's time
_MOST_TOKENS = 2**24

# Under a token budget and a ceiling: the largest micro-batch's tokens, those of them that carry loss, and all tokens.
MicroBatchTokens = Callable[[int, int], tuple[int, int, int]]


class Fit(NamedTuple):
    budget: int  # in tokens
    ceiling: int  # up to which a micro-batch may pass the budget, so as not to repeat a long prefix
    recomputed: int  # blocks


def scoring_ceiling(shape: Shape, size: int, free: float) -> int:
    """For a pass without gradients. Half of the memory is left for logits, gathered weights and the prefix's keys."""
    return int(free / 2 / max(size * shape.forward(1), 1))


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
    has_entropy: bool = False  # its update computes the entropy
    borrows: bool = False  # its frozen weights are another role's
    quantizes: bool = False

    @cached_property
    def trained(self) -> int:
        """The number of trainable weights."""
        if not self.trains:
            return 0
        return self._adapter if self.model.lora_rank else self.shape.weights

    @cached_property
    def trained_in_experts(self) -> int:
        if not self.trains or self.is_full:
            return self.shape.expert_weights if self.trains else 0
        return self.model.lora_rank * sum(map(sum, self.shape.adapted(self.model, only_experts=True)))

    @cached_property
    def _adapter(self) -> int:
        return self.model.lora_rank * sum(map(sum, self.shape.adapted(self.model)))

    @property
    def expert_group(self) -> int:
        """How many ranks divide its experts."""
        size = self.engine.expert_parallel_size
        return 1 if self.shape.why_undivided(size) else size

    @property
    def _own_experts(self) -> float:
        """A block's, on one rank of the group."""
        return self.shape.expert_layer / self.expert_group

    @property
    def _block_weights(self) -> float:
        """What one rank computes with."""
        shape = self.shape
        return max(shape.dense_block_weights, shape.block_weights - shape.expert_layer + self._own_experts)

    @property
    def own_weights(self) -> float:
        """`weights`, without other ranks' experts."""
        of_experts = self.shape.expert_weights + (0 if self.is_full else self.trained_in_experts)
        return self.weights - of_experts * (1 - 1 / self.expert_group)

    @property
    def is_full(self) -> bool:
        return self.trains and not self.model.lora_rank

    @property
    def is_packed(self) -> bool:
        return self.quantizes or (self.shape.is_stored_packed and not self.is_full)

    @cached_property
    def base(self) -> float:
        """The model's own weights, in elements of `size` bytes."""
        if not self.is_packed:
            return self.shape.weights
        return self.shape.weights - sum(self.shape.packable) * (1 - BYTES_PER_WEIGHT / self.size)

    @property
    def weights(self) -> float:
        """With the adapter, in elements of `size` bytes."""
        return self.base + (0 if self.is_full else self.trained)

    @cached_property
    def made_weights(self) -> float:
        """The bytes of the weights that are dequantised, or have an adapter added, while their layer runs."""
        experts = 0.0
        largest_linear = 0
        if self.is_packed:
            experts += self.shape.expert_layer
            largest_linear = max(self.shape.packable, default=0)
        if self.trains and not self.is_full and self.model.lora_experts:
            experts += self._own_experts
        return self.size * max(experts, largest_linear)

    @property
    def gathers(self) -> bool:
        """Whether weights are gathered before use. A single rank's shard is already the whole weight."""
        return self.stage == 3 and (self.ranks > 1 or offloads(self.zero, "param"))

    @property
    def _is_half_precision(self) -> bool:
        return self.size < _FP32

    @property
    def stage(self) -> int:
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
        if not self.borrows or self.stage != 3 or self.is_packed:
            return 0
        return self._shard(self.shape.weights, 3) * self.size

    def _shard(self, elements: float, from_stage: int) -> float:
        return elements / self.ranks if self.stage >= from_stage else elements

    def at_rest(self, on_host: bool = False) -> float:
        """The bytes held between passes, on the device or in host memory."""
        total = 0.0
        if offloads(self.zero, "param") == on_host:
            total += self._weight_bytes()
        if offloads(self.zero, "optimizer") == on_host:
            total += self._optimizer_bytes()
        if self.trains and self.stage == 3 and not on_host:
            total += self._bucket * _FP32
        return total

    def _weight_bytes(self) -> float:
        own = self.weights - self.base if self.borrows else self.weights
        total = self._shard(own, 3) * self.size
        if self.borrows and not self.trains:
            total += self._adapter * self.size  # its own adapter, assumed to have the policy's LoRA rank
        return total

    def _optimizer_bytes(self) -> float:
        is_offloaded = offloads(self.zero, "optimizer")
        copies = 2  # Adam's moments
        if self._is_half_precision or self.stage in (1, 2) or is_offloaded:
            copies += 1  # master weights
        if self.stage == 3 or is_offloaded:
            copies += 1  # gradients
        return self._shard(self.trained, 1) * copies * _FP32

    def scoring(self, tokens: int, loss_tokens: int) -> float:
        """The peak bytes of a forward pass without gradients."""
        shape = self.shape
        block = self.size * shape.forward(tokens) - self._saved_by_tiling(tokens, 3) + self.made_weights
        per_logit = self.size + _FP32  # itself, and its log-prob
        if self._is_half_precision:
            per_logit += _FP32
        head = tokens * self.size * shape.width + self._logits(loss_tokens) * per_logit
        return self._gathered(0) + max(block, head)

    def backward(self, tokens: int, loss_tokens: int, recomputed: int) -> float:
        """The peak bytes of a forward and backward pass, in which `recomputed` blocks keep only their input."""
        shape = self.shape
        block = self._block_activations(tokens)
        inputs = 0 if self.engine.activation_offload else self.block_inputs(tokens, recomputed)
        kept = inputs + (shape.blocks - recomputed) * block
        in_head = self._head_backward(loss_tokens)
        in_block = self._block_backward(tokens, block if recomputed == shape.blocks else 0)
        if self.gathers:  # the buffer in which the experts arrived has gone by then
            in_block -= self.size * self._own_experts
        in_embedding = shape.embedding * (self.size + 2 * _FP32) if self.is_full else 0
        gathered = self._gathered(self.kept_for_backward)
        return self._gradients() + max(gathered + kept + max(in_head, in_block), self._gathered(0) + in_embedding)

    @property
    def _is_fused(self) -> bool:
        return self.engine.fuses_layers(self.device) and self.shape.is_gated_and_dense

    @property
    def _inner_tensors(self) -> int:
        """How many tensors of an MLP's inner width the backward pass needs."""
        return 3 if self._is_fused else self.shape.inner_tensors

    def _block_activations(self, tokens: int) -> int:
        """The bytes that a block keeps for the backward pass, unless it is recomputed."""
        shape = self.shape
        if self._is_fused:
            attention = (2 * shape.heads + 2 * shape.key_heads) * shape.head_size
            per_norm_element = 2 * self.size
        else:
            attention = (3 * shape.heads + 2 * shape.key_heads) * shape.head_size
            per_norm_element = _FP32 + self.size  # its input in fp32, and its output
            if self.is_full:
                per_norm_element += self.size  # the normalised input, for its weight's gradient
        norms = 2 * shape.width * per_norm_element
        is_tiled = self._tile(tokens) < tokens
        inner = 0 if is_tiled else self._inner_tensors * shape.inner_width
        return tokens * (norms + self.size * (attention + inner))

    @property
    def _head_gradient(self) -> int:
        """In elements."""
        return self.shape.embedding if self.is_full and self.generates else 0

    def _head_backward(self, loss_tokens: int) -> int:
        """The larger of its two phases: the gradient of the logits, and then that of the weight, summed in fp32."""
        logits = self._logits(loss_tokens)
        per_logit = self.size + _FP32
        if self.has_entropy:
            per_logit += _FP32
        if self._is_half_precision:
            per_logit += self.size
        of_logits = logits * per_logit + self._head_gradient * _FP32
        of_weight = (logits + self._head_gradient) * (_FP32 + self.size)
        return max(of_logits, of_weight)

    def _block_backward(self, tokens: int, recomputed_bytes: int) -> float:
        """What one block adds while its gradients are computed."""
        shape = self.shape
        total: float = recomputed_bytes + tokens * self.size * 2 * shape.inner_width
        if saved := self._saved_by_tiling(tokens, 2):
            total += self._tile(tokens) * self.size * shape.inner_width * self._inner_tensors - saved
        total += self.made_weights * (2 if shape.expert_layer else 1)  # those of experts have a gradient too
        gradients = self._block_weights if self.is_full else 0
        if shape.is_tied:
            gradients += self._head_gradient  # it waits for the embedding's, at the end of the pass
        return total + self.size * gradients

    def block_inputs(self, tokens: int, blocks: int) -> int:
        return blocks * tokens * self.size * self.shape.width

    def fit(self, budgets: Sequence[int], tokens: MicroBatchTokens, free: float) -> Fit:
        """So that the backward pass fits into `free` bytes. `budgets` descend."""
        blocks = self.shape.blocks
        is_auto = self.model.gradient_checkpointing == "auto"
        counts = range(blocks + 1) if is_auto else [blocks if self.model.gradient_checkpointing else 0]

        def within(budget: int, ceiling: int) -> Fit:
            largest = tokens(budget, ceiling)[:2]
            return Fit(budget, ceiling, next((n for n in counts if self.backward(*largest, n) <= free), counts[-1]))

        def work(fit: Fit) -> float:
            return tokens(fit.budget, fit.ceiling)[2] * (1 + _FORWARD_SHARE * fit.recomputed / max(blocks, 1))

        # Small micro-batches need the least recomputed, but each one gathers all the weights.
        strict = (within(budget, 0) for budget in budgets)
        usual = next((fit for fit in strict if fit.recomputed == counts[0]), None)
        usual = usual or within(budgets[0] if self.gathers else budgets[-1], 0)
        # To keep a long prefix's sequences together may be worth recomputing more.
        stretched = [within(usual.budget, self._ceiling(count, free)) for count in (usual.recomputed, counts[-1])]
        return min([usual, *stretched], key=work)

    def _ceiling(self, recomputed: int, free: float) -> int:
        sizes = range(1, _MOST_TOKENS)
        return bisect_right(sizes, _STRETCHED_SHARE * free, key=lambda size: self.backward(size, size, recomputed))

    def _tile(self, tokens: int) -> int:
        """How many tokens an MLP works on at once."""
        return tokens if self.shape.has_experts else min(tokens, self.engine.mlp_tile_tokens or tokens)

    def _saved_by_tiling(self, tokens: int, tensors: int) -> int:
        return (tokens - self._tile(tokens)) * self.size * self.shape.inner_width * tensors

    def stepping(self, on_host: bool = False) -> float:
        """The bytes that an optimizer step adds: a flat copy of the gradients. Fused AdamW makes no temporary."""
        is_offloaded = offloads(self.zero, "optimizer")
        if is_offloaded != on_host:
            return 0
        at_once = self._shard(self.trained, 1)
        if self.stage == 3:
            at_once = min(at_once, self._elements("sub_group_size"))
        if self.stage == 0 and not is_offloaded:
            return self._gradients() + (at_once * _FP32 if self._is_half_precision else 0)
        return at_once * _FP32

    def _gradients(self) -> float:
        if self.stage == 3:
            return 0  # counted at rest
        if self.stage == 0:
            return self.trained * self.size
        buckets = (2 if self.zero.get("overlap_comm") else 1) * self._bucket * self.size
        if offloads(self.zero, "optimizer"):
            return buckets
        return buckets + self._shard(self.trained, 2) * _FP32

    def _gathered(self, kept: float) -> float:
        if not self.gathers:
            return 0
        in_use = max(self._block_weights, self.shape.embedding)
        at_once = min(self.own_weights, kept + self._elements("stage3_prefetch_bucket_size") + in_use)
        return self.size * (at_once + in_use)  # a gather arrives in one buffer, and is copied from there

    @property
    def kept_for_backward(self) -> float:
        """ZeRO-3 keeps so many of the last weights gathered, as the backward pass soon needs them again."""
        return self._elements("stage3_max_reuse_distance") / 2

    def _logits(self, loss_tokens: int) -> int:
        """The elements in one chunk of them."""
        if not self.generates:
            return 0
        rows = math.floor(CHUNK_ELEMENTS[self.device] / self.shape.vocabulary)
        return min(loss_tokens, rows) * self.shape.vocabulary


@dataclass(frozen=True)
class SamplerMemory:
    shape: Shape
    size: int  # bytes of a weight or an activation

    def merged(self, model: ModelSettings) -> int:
        """The adapted layers' weights."""
        return self.size * sum(inputs * outputs for inputs, outputs in self.shape.adapted(model))

    def should_merge(self, model: ModelSettings, free: float) -> bool:
        return self.merged(model) <= _MERGED_SHARE * free

    def prefill(self, tokens: float) -> float:
        return self.size * self.shape.forward(tokens)

    def slot(self, tokens: float, sorts: bool) -> float:
        """For one sequence: its KV cache, its logits, three fp32 tensors of their size, and top-p's sort of them."""
        per_logit = self.size + 3 * 4
        if sorts:
            per_logit += 32
        return self.size * self.shape.cache(tokens) + self.shape.vocabulary * per_logit

    def slots(self, free: float, prefill_tokens: float, tokens: float, sorts: bool) -> int:
        return max(1, int((free - self.prefill(prefill_tokens)) / self.slot(tokens, sorts)))
