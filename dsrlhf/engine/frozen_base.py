"""One copy of the frozen weights for several roles.

A scorer takes a weight from the policy only once their values have been compared: it must be equal, or be the policy's
with the scorer's own saved adapter merged in.
"""

import math
from collections.abc import Iterator
from functools import cache, partial

import torch
from deepspeed import zero
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dsrlhf.engine.setup import EngineSetup
from dsrlhf.models import lora
from dsrlhf.models.fixed_adapter import FixedAdapter, adapters_beside
from dsrlhf.models.network import Network, count_weights, full_shape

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
        adapters, shared = self._adapters(network.source.weights), 0
        total = count_weights(network.backbone.parameters())
        names = {module: lora.plain_name(f"{name}.")[:-1] for name, module in network.model.named_modules()}
        for name, layer, leaf, own in list(_frozen(network)):
            if (base := self.weights.get(name)) is None or full_shape(base) != full_shape(own):
                continue
            adapter = adapters.get(names[layer]) if leaf == "weight" and type(layer) in (nn.Linear, Conv1D) else None
            with zero.GatheredParameters([base, own]):
                agrees = self._gives(own.detach().to(base.device), base.detach(), adapter, type(layer) is Conv1D)
            if set(setup.world.gather((agrees, adapter is None))) == {(True, adapter is None)}:
                setattr(layer, leaf, base)
                shared += math.prod(full_shape(base))
                if adapter:
                    adapter.attach(layer)
        return shared / total

    def _gives(self, wanted: Tensor, base: Tensor, adapter: FixedAdapter | None, transposed: bool) -> bool:
        if adapter is None:
            return wanted.equal(base)
        down, up, scale = adapter
        if (len(up), down.shape[1]) != (base.T if transposed else base).shape:
            return False
        error = lora.merge(base, down, up, scale, transposed).float() - wanted
        return bool(error.norm() <= _MERGE_TOLERANCE[self._setup.dtype] * wanted.float().norm())


def _frozen(network: Network) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """The backbone's weights that do not train: each one's name without adapters, its layer, and its name there."""
    for prefix, layer in network.backbone.named_modules():
        for leaf, parameter in layer.named_parameters(recurse=False):
            if not parameter.requires_grad:
                yield lora.plain_name(f"{prefix}.{leaf}"), layer, leaf, parameter
