"""One copy of the frozen weights for several roles.

A scorer or a teacher takes a weight from the policy only once their values have been compared: it must be equal, or
be the policy's with its own saved adapter merged in.
"""

from collections.abc import Iterator, Mapping
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dsrlhf.engine.setup import EngineSetup
from dsrlhf.models import lora
from dsrlhf.models.experts import Experts, fits, for_own_experts
from dsrlhf.models.lora_linear import FixedAdapter, adapters_beside
from dsrlhf.models.multimodal import has_encoders
from dsrlhf.models.network import Network, backbone_of, count_weights
from dsrlhf.models.quantization import expert_weights, packing_of, set_weight, stored_parameters, unpacked_shape
from dsrlhf.models.sharding import ExpertShare, share_of
from dsrlhf.models.vision import tower_modules

_LINEAR = (nn.Linear, Conv1D)
# Relative. Another device sums an adapter's product in another order, and now and then rounds the other way.
_MERGE_TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 1e-4}


class FrozenBase:
    def __init__(self, lender: Network, setup: EngineSetup) -> None:
        self._setup = setup
        # Each engine moves offloaded weights by itself.
        self.weights = {} if setup.offloads_weights else {name: weight for name, _, _, weight in _frozen(lender)}
        self._adapters = cache(partial(adapters_beside, dtype=setup.dtype, device=setup.world.device))

    def lend_to(self, network: Network, setup: EngineSetup) -> float:
        """Collective, before DeepSpeed wraps that network. Returns the share of its weights that it no longer holds."""
        if setup.offloads_weights:
            return 0.0
        adapters = self._adapters(network.source.weights)
        shared = 0
        total = count_weights(backbone_of(network.model).parameters())
        names = {module: lora.plain_name(f"{name}.")[:-1] for name, module in network.model.named_modules()}
        of_tower = set(tower_modules(network.model).values() if has_encoders(network.model) else ())
        for name, layer, leaf, own in list(_frozen(network)):
            base = self.weights.get(name)
            if base is None or unpacked_shape(base) != unpacked_shape(own) or share_of(base) != share_of(own):
                continue
            # A frozen tower is run from a copy of its weights, which would lack an adapter beside them.
            candidates = _candidate_adapters({} if layer in of_tower else adapters, names[layer], layer, leaf)
            with setup.mesh.full_tensors([base, own]):
                matches = [adapter for adapter in candidates if self._reproduces(own, base, adapter, layer)]
            adapter = matches[0] if matches else None
            # Ranks may round differently, and must all take the same decision.
            outcomes = set(setup.world.gather((bool(matches), adapter is None)))
            if not matches or len(outcomes) > 1:
                continue
            set_weight(layer, leaf, base)
            shared += count_weights([base])
            if adapter and leaf in expert_weights(layer):
                Experts.of(layer).merged[leaf] = adapter
            elif adapter:
                adapter.attach(layer)
        return shared / total

    def _reproduces(self, own: Tensor, lent: Tensor, adapter: FixedAdapter | None, layer: nn.Module) -> bool:
        """Whether `lent`, with the adapter merged in if there is one, equals `own`. Both must be gathered."""
        wanted = own.detach().to(lent.device)
        base = lent.detach()
        packing = packing_of(lent)
        if packing_of(own):
            return packing_of(own) == packing and adapter is None and _same_bytes(wanted, base)
        if packing and adapter is None and _same_bytes(packing.pack(wanted), base):
            return True
        if packing:
            base = packing.unpack(base)
        if adapter is None:
            return wanted.equal(base)
        merged = _merged(layer, base, adapter, share_of(lent))
        allowed = _MERGE_TOLERANCE[self._setup.dtype] * wanted.float().norm()
        return merged is not None and bool((merged.float() - wanted).norm() <= allowed)


def _candidate_adapters(
    adapters: Mapping[str, FixedAdapter], name: str, layer: nn.Module, leaf: str
) -> list[FixedAdapter | None]:
    """What may have been merged into that weight; None is no adapter. peft only numbers those of fused experts."""
    if leaf in expert_weights(layer):
        keys = [name + ".base_layer" * depth for depth in range(len(expert_weights(layer)))]
        weight = stored_parameters(layer)[leaf]
        fitting = (adapters[key] for key in keys if key in adapters and fits(layer, weight, adapters[key]))
        return [None, *(for_own_experts(weight, adapter) for adapter in fitting)]
    return [adapters.get(name) if leaf == "weight" and type(layer) in _LINEAR else None]


def _merged(layer: nn.Module, weight: Tensor, adapter: FixedAdapter, share: ExpertShare | None) -> Tensor | None:
    """None if their shapes do not fit."""
    if weight.ndim == 3:
        return lora.merge_experts(layer, weight, adapter, share)
    down, up, scale = adapter
    transposed = type(layer) is Conv1D
    if (len(up), down.shape[1]) != (weight.T if transposed else weight).shape:
        return None
    return lora.merge(weight, down, up, scale, transposed)


def _same_bytes(one: Tensor, other: Tensor) -> bool:
    """Quantised weights are compared as bytes, since some of them read as NaN."""
    return one.view(torch.uint8).equal(other.view(torch.uint8))


def _frozen(network: Network) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """The backbone's weights that do not train: each one's name without adapters, its layer, and its name there."""
    for prefix, layer in backbone_of(network.model).named_modules():
        for leaf, parameter in layer.named_parameters(recurse=False):
            if not parameter.requires_grad:
                yield lora.plain_name(f"{prefix}.{leaf}"), layer, leaf, parameter
