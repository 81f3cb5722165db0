"""Loads a model, and brings its weights into the form that they are run in. Collective, before DeepSpeed wraps it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from deepspeed import zero

from dsrlhf.config.adapter import is_4bit_merge
from dsrlhf.config.sections import OptimSettings
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError
from dsrlhf.models.experts import unpack_experts_once
from dsrlhf.models.fallback import Unsupported, why_not
from dsrlhf.models.network import Network
from dsrlhf.models.nf4 import pack_blocks, unpack_model
from dsrlhf.models.stored_formats import FOUR_BITS

N = TypeVar("N", bound=Network)


def load_network(
    load: Callable[[torch.dtype], N], setup: EngineSetup, optim: OptimSettings | None
) -> tuple[N, list[str]]:
    """Returns it, and notes for the user."""
    notes = []
    shards_now = setup.zero_stage == 3 and not setup.quantizes  # weights are quantised whole
    sharded: list[N] = []
    failure = why_not(lambda: sharded.append(_load_sharded(load, setup, optim))) if shards_now else None
    network = sharded[0] if sharded else load(setup.dtype)
    source = network.source
    trains_in_full = bool(optim and setup.model and not setup.model.lora_rank)
    if source.stored_format == FOUR_BITS and not trains_in_full:
        return network, [f"{source} is stored in 4 bits, and its frozen weights stay so."]
    if source.stored_format:
        unpack_model(network.model)
        notes.append(f"{source} is stored in {source.stored_format}. It is dequantised, and so is what is exported.")

    if shards_now and (failure or source.stored_format):
        cause = failure or "it is quantised"
        notes.append(f"transformers cannot shard {source} as it loads, so each rank has read all of it: {cause}.")
        # Left to itself, DeepSpeed would first move all of it to the device.
        zero.Init(module=network.model, config_dict_or_path=setup.config(optim=None), dtype=setup.dtype)
    return network, notes


def _load_sharded(load: Callable[[torch.dtype], N], setup: EngineSetup, optim: OptimSettings | None) -> N:
    """Some models fail at this. They read their weights' shapes as they are built, which ZeRO-3 has emptied."""
    try:
        with setup.sharded_loading(optim):
            return load(setup.dtype)
    except InputError as error:  # if the checkpoint is at fault, loading it whole says so
        raise Unsupported(str(error).removesuffix(".")) from None


def quantize_frozen(network: Network, setup: EngineSetup, is_scorer: bool) -> None:
    """Call it after roles share weights. A model that QLoRA made would lose its training in 4 bits."""
    packs = setup.quantizes and network.source.stored_format != FOUR_BITS
    is_policy_in_training = network.lora and not is_scorer  # its adapter was fitted to the quantised weights
    if packs and (is_policy_in_training or not is_4bit_merge(network.source.weights)):
        pack_blocks(network.blocks, setup.world.device)
    unpack_experts_once(network.model)


@contextmanager
def keeping_fp32_weights(network: Network, setup: EngineSetup, config: dict[str, Any]) -> Iterator[None]:
    """Around `deepspeed.initialize`, which below ZeRO-3 rounds the frozen weights that a model needs in fp32."""
    in_fp32 = [weight for weight in network.model.parameters() if weight.dtype == torch.float32]
    applies = setup.dtype != torch.float32 and setup.zero_stage < 3
    kept = {weight: weight.data for weight in in_fp32 if applies and not weight.requires_grad}
    if kept and len(kept) == len(in_fp32):
        config.setdefault("data_types", {}).setdefault("keep_in_fp32_modules", [])  # or it warns that they are lost
    yield
    for weight, data in kept.items():
        weight.data = data


def move_buffers(network: Network, device: torch.device) -> None:
    """DeepSpeed takes a model with any sharded weight to be in place, and a checkpoint's buffers load into the host."""
    for buffer in network.model.buffers():
        buffer.data = buffer.data.to(device)
