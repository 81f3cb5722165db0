"""Gives a model its vision tower, once it is to read images. A run on text pays nothing for one."""

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError
from dsrlhf.models.checkpointing import CheckpointedBlocks
from dsrlhf.models.multimodal import has_encoders
from dsrlhf.models.network import Network
from dsrlhf.models.path_check import WhyNot, check_images
from dsrlhf.models.quantization import packing_of
from dsrlhf.models.sharding import is_sharded
from dsrlhf.models.vision import FrozenTower, Tower, tower_modules, tower_weights


def require_tower(network: Network, cause: str) -> None:
    source = network.source
    if reason := source.chat.why_blind or (not has_encoders(network.model) and f"{source} is loaded for text alone"):
        raise InputError(f"{cause}, and {reason}. Use a model that reads images.")


def start_tower(network: Network, setup: EngineSetup, why_not: WhyNot) -> None:
    """Collective. Raises unless it agrees with the model's own forward pass."""
    require_tower(network, "A sequence has an image")
    model, chat, device = network.model, network.source.chat, setup.world.device
    if network.trains_vision:
        network.tower = Tower(model, chat, network.own_attention, device)
        blocks = [module for module in tower_modules(model).values() if isinstance(module, GradientCheckpointingLayer)]
        if setup.model and setup.model.gradient_checkpointing:  # `auto` too, as the plan does not know their size
            CheckpointedBlocks(blocks, len(blocks))
    else:
        network.tower = FrozenTower.shared(model, chat, network.own_attention, _whole_weights(network, setup))
    if reason := check_images(network, why_not, device, setup.dtype):
        raise InputError(f"{network.source} cannot train on images: {reason}. Use another model, or text alone.")


def _whole_weights(network: Network, setup: EngineSetup) -> dict[str, Tensor]:
    weights = tower_weights(network.model)
    whole = {}
    with setup.mesh.full_tensors(dict.fromkeys(weights.values())):
        for name, weight in weights.items():
            packing = packing_of(weight)
            plain = packing.unpack(weight) if packing else weight.detach()
            whole[name] = plain.to(setup.world.device, copy=is_sharded(weight))
    return whole
