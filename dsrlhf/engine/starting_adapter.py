"""Puts a saved adapter's weights into the one that is about to train. Collective, before DeepSpeed starts."""

import torch
from deepspeed import zero
from safetensors.torch import load_file
from torch import Tensor

from dsrlhf.config.adapter import PREFIX, TOKEN_ROWS, WEIGHTS, Adapter
from dsrlhf.errors import InputError
from dsrlhf.models import lora
from dsrlhf.models.experts import Experts
from dsrlhf.models.fixed_adapter import FixedAdapter
from dsrlhf.models.network import Network
from dsrlhf.models.sharding import full_shape
from dsrlhf.models.token_rows import keep_starting_rows, rows_of


@torch.no_grad()
def load_adapter(network: Network, adapter: Adapter) -> None:
    modules = dict(network.model.named_modules())
    trained = {lora.saved_adapter_name(name): weight for name, weight in network.model.named_parameters()}
    for key, tensor in load_file(adapter.folder / WEIGHTS).items():
        if key.endswith(TOKEN_ROWS):
            layer = key.removeprefix(PREFIX).removesuffix(TOKEN_ROWS)
            rows = rows_of(modules[layer]) if layer in modules else None  # a scorer has no output head
            if layer in modules and not rows:
                raise InputError(f"{adapter.folder} holds rows of {layer}. Merge it first, with `dsrlhf export`.")
            if rows and (ids := adapter.token_ids(layer)):
                places = [rows.ids.tolist().index(token) for token in ids]
                rows.values[places] = tensor.to(rows.values)
            continue
        if key not in trained or full_shape(trained[key]) != tensor.shape:
            raise InputError(f"{adapter.folder} is for another model: its {key} does not fit {network.source}.")
        with zero.GatheredParameters([trained[key]], modifier_rank=0):
            trained[key].copy_(tensor)


def keep_as_reference(network: Network, adapter: Adapter, device: torch.device) -> None:
    """Every rank keeps a whole copy of the adapter as it is now."""

    def copy_of(matrices: torch.nn.ModuleDict) -> Tensor:
        (weight,) = matrices.parameters()
        return weight.detach().to(device, copy=True)

    for name in adapter.layers:
        layer = network.model.get_submodule(name)
        scale = adapter.alpha / adapter.rank
        network.starting_adapter[layer] = FixedAdapter(copy_of(layer.lora_A), copy_of(layer.lora_B), scale)
    for _, experts in Experts.within(network.model):
        for name in experts.adapted:
            if own := experts.adapter(name):
                down, up = (matrix.detach().to(device, copy=True) for matrix in (own.down, own.up))
                experts.fixed[name] = FixedAdapter(down, up, own.scale)
    keep_starting_rows(network.model, device)
