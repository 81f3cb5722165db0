"""Mixtures of experts: fused experts in 4 bits or with LoRA, and the load-balancing loss (Fedus et al., 2021).

Fused experts multiply by their weights in kernels of their own, so an adapter cannot be applied beside them. Their
weights are computed on each call instead.

The loss is taken within each sequence. Over a micro-batch, as transformers takes it, it would depend on the split.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dsrlhf.data.sequence import PackedBatch
from dsrlhf.errors import InputError
from dsrlhf.models.lora_linear import FixedAdapter
from dsrlhf.models.quantization import expert_weights, packing_of, stored_parameters, unpacked_shape
from dsrlhf.models.sequence_parallel import SequenceGroup
from dsrlhf.models.sharding import ExpertShare, share_of
from dsrlhf.models.source import ModelSource

# A parameter's name. peft wraps the module once for each weight, and the number says how deep this one's wrapper lies.
LORA_MATRIX = re.compile(r"(?P<module>.+)\.expert_lora_(?P<side>[AB])_(?P<depth>\d+)")


class Experts:
    """Its adapters' matrices are as in peft's file: [experts x rank, inputs] and [outputs, rank x experts]."""

    def __init__(self, module: nn.Module) -> None:
        self.adapted: list[str] = []  # the weights' names, by depth
        self.scale = 1.0
        self.trains = False  # whether the module's own LoRA matrices apply
        self.fixed: dict[str, FixedAdapter] = {}  # by weight; these apply otherwise
        self.merged: dict[str, FixedAdapter] = {}  # by weight; what a borrowed one lacks, which always applies
        self._module = module
        self._forward = module.forward
        module.forward = self._run
        vars(module)["made_weights"] = self

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        return cls.found_on(module) or cls(module)

    @classmethod
    def found_on(cls, module: nn.Module) -> Self | None:
        return vars(module).get("made_weights")

    @classmethod
    def within(cls, model: nn.Module) -> Iterator[tuple[str, Self]]:
        return ((name, cls.of(module)) for name, module in model.named_modules() if cls.found_on(module))

    def add_lora(self, names: list[str], rank: int, alpha: float, dtype: torch.dtype) -> None:
        """Each expert gets matrices of its own. `names` are in the module's order."""
        self.adapted = names[::-1]
        self.scale = alpha / rank
        self.trains = True
        for name in names:
            weight = stored_parameters(self._module)[name]
            count, outputs, inputs = unpacked_shape(weight)
            if _is_transposed(self._module):
                outputs, inputs = inputs, outputs
            down = nn.init.kaiming_uniform_(torch.empty(count * rank, inputs), a=math.sqrt(5))
            whole = FixedAdapter(down, torch.zeros(outputs, rank * count), self.scale)
            for side, matrix, share in zip("AB", whole[:2], _shares(weight, whole), strict=True):
                parameter = nn.Parameter((share.own(matrix) if share else matrix).to(dtype, copy=True))
                self._module.register_parameter(f"expert_lora_{side}_{self.adapted.index(name)}", parameter)
                if share:
                    share.mark(parameter)

    def adapter(self, name: str) -> FixedAdapter | None:
        """The one that now applies to that weight."""
        if not (self.trains and name in self.adapted):
            return self.fixed.get(name)
        down, up = (getattr(self._module, f"expert_lora_{side}_{self.adapted.index(name)}") for side in "AB")
        return FixedAdapter(down, up, self.scale)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """Checkpointed, as the backward pass would otherwise keep every layer's computed weights."""
        if not torch.is_grad_enabled():
            return self._with_weights(*args, **kwargs)
        return checkpoint(partial(self._with_weights, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    def _with_weights(self, *args: Any, **kwargs: Any) -> Any:
        made = {name: getattr(self._module, name) for name in expert_weights(self._module)}
        for name in made:
            for adapter in filter(None, (self.merged.get(name), self.adapter(name))):
                made[name] = with_adapter(self._module, made[name], adapter)
        vars(self._module).update(made)
        try:
            return self._forward(*args, **kwargs)
        finally:
            for name in made:
                del vars(self._module)[name]


def _is_transposed(module: nn.Module) -> bool:
    return bool(getattr(module, "is_transposed", False))


def _shares(weight: Tensor, adapter: FixedAdapter) -> list[ExpertShare | None]:
    """How the two matrices of an adapter on all experts are divided, if that weight is."""
    share = share_of(weight)
    if not share:
        return [None, None]
    rounds = adapter.up.numel() // share.shape[0]
    return [ExpertShare(share.group, adapter.down.shape), ExpertShare(share.group, adapter.up.shape, rounds)]


def for_own_experts(weight: Tensor, adapter: FixedAdapter) -> FixedAdapter:
    """The part of an adapter on all experts that goes with this rank's part of that weight."""
    of_down, of_up = _shares(weight, adapter)
    if not (of_down and of_up):
        return adapter
    return FixedAdapter(of_down.own(adapter.down).clone(), of_up.own(adapter.up).clone(), adapter.scale)


def with_adapter(module: nn.Module, weight: Tensor, adapter: FixedAdapter) -> Tensor:
    """In the weight's dtype."""
    down = adapter.down.unflatten(0, (len(weight), -1)).to(weight.dtype)  # [experts, rank, inputs]
    up = adapter.up.unflatten(1, (-1, len(weight))).permute(2, 0, 1).to(weight.dtype)  # [experts, outputs, rank]
    left, right = (down.mT, up.mT) if _is_transposed(module) else (up, down)
    return torch.baddbmm(weight, left, right, alpha=adapter.scale)


def fits(module: nn.Module, weight: Tensor, adapter: FixedAdapter) -> bool:
    sizes = (len(adapter.up), adapter.down.shape[1])
    if _is_transposed(module):
        sizes = sizes[::-1]
    shape = unpacked_shape(weight)
    return shape[1:] == sizes and len(adapter.down) % shape[0] == 0


def divisible_experts(model: nn.Module) -> int:
    """How many each module of fused experts has. 0 unless all take transformers' common form, and have as many.

    In that form a module is given the routing, and has nothing but an entry for each expert in every weight.
    """
    counts = set()
    for module in filter(expert_weights, model.modules()):
        is_common = hasattr(module, "has_gate") and not any(True for _ in module.buffers())
        is_common &= not any(True for child in module.children() for _ in child.parameters())
        counts |= {unpacked_shape(weight)[0] if is_common else 0 for weight in module.parameters()}
    return counts.pop() if len(counts) == 1 else 0


def unpack_experts_once(model: nn.Module) -> None:
    """A module that loops over its experts would unpack all of them for each."""
    for module in model.modules():
        if any(packing_of(stored_parameters(module)[name]) for name in expert_weights(module)):
            Experts.of(module)


@dataclass
class RouterLoss:
    coef: float
    experts_per_token: int
    terms: list[Tensor] | None = None  # while recording

    @classmethod
    def of(cls, source: ModelSource, coef: float | None) -> Self | None:
        """None for a dense model, and where the coefficient is 0."""
        config = source.config.get_text_config()
        own = getattr(config, "router_aux_loss_coef", None)
        per_token = getattr(config, "num_experts_per_tok", None)
        if own is None or not per_token:
            return None
        weight = own if coef is None else coef
        return cls(weight, per_token) if weight else None

    def record(self, logits: Sequence[Tensor], batch: PackedBatch, group: SequenceGroup | None) -> None:
        """`logits` are each layer's, [tokens, experts], for the row or for this rank's slice of it."""
        lengths = batch.boundaries.diff().long()
        # Numbered from 1, so that a slice's padding belongs to sequence 0.
        owners = torch.repeat_interleave(lengths, output_size=len(batch.input_ids)) + 1
        owners = group.my_slice(owners) if group else owners
        layers = [layer.float().softmax(-1) for layer in logits]
        chosen = torch.zeros_like(layers[0])
        for layer in layers:
            picks = layer.detach().topk(self.experts_per_token).indices
            chosen.scatter_add_(1, picks, torch.ones_like(picks, dtype=chosen.dtype))
        experts = chosen.shape[1]
        by_token = torch.stack([chosen, reduce(torch.add, layers)]) / len(layers)  # [2, tokens, experts]
        sums = by_token.new_zeros(2, len(lengths) + 1, experts).index_add(1, owners, by_token)
        counts, probabilities = (group.sum(sums) if group else sums)[:, 1:]
        assert self.terms is not None
        self.terms.append(experts * (counts.detach() * probabilities / lengths[:, None]).sum())


@contextmanager
def recording(loss: RouterLoss | None) -> Iterator[list[Tensor]]:
    """The list gets a term for each forward pass: the sum over sequences of loss times length."""
    terms: list[Tensor] = []
    if loss:
        loss.terms = terms
    try:
        yield terms
    finally:
        if loss:
            loss.terms = None


def require_router(source: ModelSource) -> None:
    if RouterLoss.of(source, 1.0) is None:
        raise InputError(f"{source} has no router with an auxiliary loss. Remove model.router_aux_loss_coef.")
