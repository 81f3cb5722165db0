"""Weights out of the shards: as a stream for a sampler, and as folders that transformers and peft load.

Every function here is collective: all ranks call it.
"""

import copy
import re
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from dsrlhf.config.adapter import BASE_QUANTIZATION, BASE_WEIGHTS, WEIGHTS
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.world import World
from dsrlhf.files import remove_folder, writing
from dsrlhf.models import lora
from dsrlhf.models.model_folder import Stream, save_tensors, save_tokenizer, write_model
from dsrlhf.models.network import Network
from dsrlhf.models.policy import Policy
from dsrlhf.models.quantization import FOUR_BITS, is_packed
from dsrlhf.models.sharding import ExpertShare, share_of, with_all_experts
from dsrlhf.models.weight_files import expert_number, renumbered


def consume_on_main(world: World, named_tensors: Iterable[tuple[str, Tensor]], use: Callable[[Stream], None]) -> None:
    """Collective. Rank 0's `use` gets copies in host memory."""
    stream = iter(named_tensors)

    def consume() -> None:
        try:
            if world.is_main:
                use((name, tensor.detach().to("cpu", copy=True).contiguous()) for name, tensor in stream)
        finally:
            deque(stream, maxlen=0)  # every rank must take part in every gather

    world.on_each(consume)


def plain_tensors(engine: Engine[Any], merged: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The state of the plain model. Only one block at a time is gathered.

    Unless they are `merged`, the blocks' weights come as they are, packed or not, and LoRA's matrices beside them.
    """
    in_blocks = tuple(f"{name}." for name in engine.network.blocks)
    model = engine.network.model
    for names_of in _gathered_groups(engine, lambda _: True):
        for parameter, names in names_of.items():
            if not merged and names[0].startswith(in_blocks):
                tensor = with_all_experts(parameter, parameter.detach())
                yield from ((lora.plain_name(name), tensor) for name in names)
            elif not lora.is_adapter(names[0]):
                tensor = with_all_experts(parameter, lora.merged_weight(model, names[0], parameter))
                yield from ((lora.plain_name(name), tensor) for name in names)  # tied weights stay one tensor
    yield from _saved_buffers(model).items()


def checkpoint_tensors(engine: Engine[Any]) -> Iterator[tuple[str, Tensor]]:
    """The merged weights in the checkpoint's layout, which other programs read: experts unfused, tied weights once."""
    return (entry for block in checkpoint_blocks(engine) for entry in block.items())


def checkpoint_blocks(engine: Engine[Any]) -> Iterator[dict[str, Tensor]]:
    """The same, as they are gathered: a block, or one rank's experts of it. Each lasts until the next is asked for."""
    model = engine.network.model
    buffers = _saved_buffers(model)
    for names_of in _gathered_groups(engine, lambda _: True):
        weights = {name: parameter for parameter, (name, *_) in names_of.items() if not lora.is_adapter(name)}
        block = {lora.plain_name(name): lora.merged_weight(model, name, weight) for name, weight in weights.items()}
        shares = {name: share for name, weight in weights.items() if (share := share_of(weight))}
        experts = {name: block.pop(name) for name in shares}
        # vLLM holds back a layer's weights until it has them all, so a router's bias must not come at the end.
        owner = tuple(f"{name}." for name in engine.network.blocks if next(iter(weights), "").startswith(f"{name}."))
        block |= {name: buffers.pop(name) for name in list(buffers) if name.startswith(owner)}
        yield revert_weight_conversion(model, block)
        if shares:
            yield from _all_experts(model, experts, next(iter(shares.values())))
    if buffers:
        yield revert_weight_conversion(model, buffers)


def _all_experts(model: nn.Module, own: dict[str, Tensor], share: ExpertShare) -> Iterator[dict[str, Tensor]]:
    """In the checkpoint's layout. Only where that has all experts in one tensor does a rank hold them all at once."""
    group = share.group
    fused: dict[str, list[Tensor]] = defaultdict(list)
    for rank, tensors in enumerate(zip(*map(group.in_turn, own.values()), strict=True)):
        stored = revert_weight_conversion(model, dict(zip(own, tensors, strict=True)))
        for name in [name for name in stored if expert_number(name) is None]:
            fused[name].append(stored.pop(name))
        if stored:
            yield {renumbered(name, rank * share.shape[0] // group.size): tensor for name, tensor in stored.items()}
    for name in list(fused):
        yield {name: torch.cat(fused.pop(name))}


def adapter_tensors(engine: Engine[Any]) -> Iterator[tuple[str, Tensor]]:
    """What a LoRA run trains, named as in peft's file."""
    return ((lora.saved_adapter_name(name), tensor) for name, tensor in trained_tensors(engine))


def trained_tensors(engine: Engine[Any]) -> Iterator[tuple[str, Tensor]]:
    for group in _gathered_groups(engine, lambda parameter: parameter.requires_grad):
        yield from ((names[0], with_all_experts(parameter, parameter.detach())) for parameter, names in group.items())


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in saved}


def _gathered_groups(
    engine: Engine[Any], wanted: Callable[[nn.Parameter], bool]
) -> Iterator[dict[nn.Parameter, list[str]]]:
    """Each block's parameters, or another module's, with their names. They are whole until the next is asked for."""
    engine.release()
    network: Network = engine.network
    names_of: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in network.model.named_parameters(remove_duplicate=False):
        if wanted(parameter):
            names_of[parameter].append(name)
    owners = {parameter: name for name, block in network.blocks.items() for parameter in block.parameters()}
    groups: dict[str, dict[nn.Parameter, list[str]]] = defaultdict(dict)
    for parameter, names in names_of.items():
        groups[owners.get(parameter) or _group_of(names[0])][parameter] = names
    for group in groups.values():
        with engine.mesh.full_tensors(group):
            yield group


def _group_of(name: str) -> str:
    """An encoder's numbered layer goes whole, as a checkpoint may store several of its weights as one."""
    numbered = re.match(r".+?\.\d+\.", name)
    return numbered[0] if numbered else re.sub(r"\.(base_layer|lora_\w+)\..*|\.\w+$", "", name)


def export(engine: Engine[Any], folder: Path, merged: bool = True) -> None:
    """Write `adapter/` for a LoRA run, and `final/` unless `merged` is off. Each appears atomically."""
    network = engine.network
    world = engine.world

    def adapter(stream: Stream) -> None:
        _publish(folder / "adapter", network, lambda to: save_adapter(network, dict(stream), to))

    def final(stream: Stream) -> None:
        is_scorer = not isinstance(network, Policy)
        quantization = adapter_metadata(network).get(BASE_QUANTIZATION)
        _publish(
            folder / "final",
            network,
            lambda to: write_model(network.model, network.source, stream, to, is_scorer, quantization),
        )

    if not merged:  # an earlier end of this run may have left one, which would pass for these weights
        world.on_main(lambda: remove_folder(folder / "final"))
    if network.lora:
        consume_on_main(world, adapter_tensors(engine), adapter)
    if merged:
        consume_on_main(world, checkpoint_tensors(engine), final)


def _publish(target: Path, network: Network, save: Callable[[Path], None]) -> None:
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(target):
            partial.mkdir(parents=True)
            save(partial)
            save_tokenizer(network.source, partial)
            remove_folder(target)  # the export of a run that has been given more steps
            partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def adapter_config(network: Network) -> Any:
    config = copy.deepcopy(network.lora)
    base = Path(network.source.path)
    config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else network.source.path
    config.task_type = "CAUSAL_LM" if isinstance(network, Policy) else "SEQ_CLS"
    config.modules_to_save = network.heads_to_train or None
    config.inference_mode = True
    return config


def save_adapter(network: Network, tensors: dict[str, Tensor], folder: Path) -> None:
    adapter_config(network).save_pretrained(folder)
    save_tensors(tensors, folder / WEIGHTS, adapter_metadata(network))


def adapter_metadata(network: Network) -> dict[str, str]:
    """peft's config has no place to say which weights the adapter was fitted to, or that they were quantised."""
    metadata = {"format": "pt"}
    if network.source.weights_digest:
        metadata[BASE_WEIGHTS] = network.source.weights_digest
    if is_packed(network.model) and network.source.stored_format != FOUR_BITS:
        metadata[BASE_QUANTIZATION] = "nf4"
    return metadata
