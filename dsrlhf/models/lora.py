"""LoRA adapters: adding them, switching them off, and merging them into plain weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dsrlhf.config.adapter import PREFIX, TOKEN_ROWS, Adapter
from dsrlhf.config.sections import ModelSettings
from dsrlhf.errors import InputError, first_line, nearest
from dsrlhf.models.network import Network
from dsrlhf.models.token_rows import ROWS, rows_of, switch_token_rows

_ADAPTER = "default"


def add_lora(
    network: Network, settings: ModelSettings, dtype: torch.dtype, seed: int, adapter: Adapter | None = None
) -> None:
    """Freeze the model but for its adapters and its scalar head. With `adapter`, on the layers that it has."""
    linear = {
        name: module
        for prefix, block in network.blocks.items()
        for name, module in block.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear | Conv1D) and not name.endswith(".router")  # Llama 4's is linear in name only
    }
    for layer in adapter.layers if adapter else ():
        if layer not in linear:
            raise InputError(f"model.adapter={settings.adapter} is for another model: {network.source} has no {layer}.")
    kinds = sorted({name.rpartition(".")[2] for name in linear})
    for target in settings.lora_targets:
        if not any(name.endswith(f".{target}") for name in linear):
            hint = f"Did you mean {nearest(target, kinds)}? It has: {', '.join(kinds)}." if kinds else ""
            raise InputError(f"model.lora_targets: {network.source} has no linear layer named {target}. {hint}")
    endings = tuple(f".{target}" for target in settings.lora_targets or kinds)
    targets = adapter.layers if adapter else [name for name in linear if name.endswith(endings)]

    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or settings.lora_rank,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(linear[name], Conv1D) for name in targets),
    )
    torch.manual_seed(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, network.model, adapter_name=_ADAPTER)
    except ValueError as error:
        raise InputError(
            f"Cannot add LoRA to {network.source}: {first_line(error)} Set model.lora_targets, or model.lora_rank=0."
        ) from None
    for name, parameter in network.model.named_parameters():
        if is_adapter(name):
            # Computing adapters in bf16 is twice as fast as in fp32; the optimizer keeps fp32 master weights.
            parameter.data = parameter.data.to(dtype)
    for name in network.heads_to_train:
        network.model.get_submodule(name).requires_grad_(True)
    network.model.eval()
    network.lora = config


@contextmanager
def as_reference(network: Network) -> Iterator[None]:
    """Without what it has learnt: with no adapter, or with the one that it started from."""
    hooks = [layer.register_forward_hook(adapter.add) for layer, adapter in network.starting_adapter.items()]
    layers = [module for module in network.model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    switch_token_rows(network.model, on=False)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        switch_token_rows(network.model, on=True)
        for layer in layers:
            layer.enable_adapters(True)


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name or name.endswith(f".{ROWS}")


def is_of_adapted_layer(name: str) -> bool:
    """Whether it is a LoRA matrix, or a frozen parameter of the layer that has one."""
    return ".lora_A." in name or ".lora_B." in name or ".base_layer." in name


def plain_name(name: str) -> str:
    """A parameter's name in the model without adapters."""
    return name.replace(".base_layer.", ".")


def saved_adapter_name(name: str) -> str:
    """A trained parameter's name in peft's adapter file."""
    name = name.replace(f".{ROWS}", TOKEN_ROWS)
    return PREFIX + name.replace(f".{_ADAPTER}.", ".")


def merged_weight(model: nn.Module, name: str, weight: Tensor) -> Tensor:
    """The parameter with its layer's adapter added, if it has one. Both must be gathered."""
    layer_name, adapted, leaf = name.partition(".base_layer.")
    if not adapted or leaf != "weight":
        layer_name, _, leaf = name.rpartition(".")
        rows = rows_of(model.get_submodule(layer_name)) if leaf == "weight" else None
        return weight.detach().index_copy(0, rows.ids, rows.values.detach()) if rows else weight.detach()
    layer = model.get_submodule(layer_name)
    assert isinstance(layer, LoraLayer)
    down, up = (side[_ADAPTER].weight.detach() for side in (layer.lora_A, layer.lora_B))
    return merge(weight.detach(), down, up, layer.scaling[_ADAPTER], layer.fan_in_fan_out)


def merge(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    left, right = (down.T, up.T) if transposed else (up, down)
    merged = torch.addmm(weight.float(), left.float(), right.float(), alpha=scale)
    return round_without_bias(merged) if weight.dtype == torch.bfloat16 else merged


def round_without_bias(values: Tensor) -> Tensor:
    """fp32 to bf16, up or down in proportion to the distance, by a fixed random pattern.

    An adapter often moves a weight by less than half of bf16's spacing. Rounding to the nearest would put that weight
    back where it was, and so undo much of the training.
    """
    dither = _dither(values.device)
    bits = values.flatten().view(torch.int32)
    bits += dither.repeat(len(bits) // len(dither) + 1)[: len(bits)]
    return bits.bitwise_and_(-(2**16)).view(torch.float32).view_as(values).bfloat16()  # bf16 is fp32's upper half


@cache
def _dither(device: torch.device) -> Tensor:
    """Of a prime length, so that it does not line up with a matrix's rows."""
    return torch.randint(2**16, (65521,), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(device)
