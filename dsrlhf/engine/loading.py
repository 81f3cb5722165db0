"""Loads a model, and makes it ready for DeepSpeed: its weights' form, new tokens, a saved adapter, whole blocks."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from deepspeed import zero
from deepspeed.utils import set_z3_leaf_module
from safetensors.torch import load_file
from torch import Tensor, nn

from dsrlhf.config.adapter import PREFIX, TOKEN_ROWS, WEIGHTS, Adapter, is_4bit_merge
from dsrlhf.config.sections import OptimSettings
from dsrlhf.engine.expert_parallel import loading_own_experts
from dsrlhf.engine.mesh import Mesh
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import InputError
from dsrlhf.memory.shape import Shape, is_mixture, shape_of
from dsrlhf.models import lora
from dsrlhf.models.experts import Experts, unpack_experts_once
from dsrlhf.models.fallback import Unsupported, why_not
from dsrlhf.models.lora_linear import FixedAdapter
from dsrlhf.models.network import Network
from dsrlhf.models.quantization import FOUR_BITS, pack_blocks, unpack_model
from dsrlhf.models.sharding import full_shape, own_experts
from dsrlhf.models.source import ModelSource
from dsrlhf.models.token_rows import (
    add_token_rows,
    fill_with_mean,
    keep_starting_rows,
    rows_of,
    untrained_among,
    vocabulary_layers,
)

N = TypeVar("N", bound=Network)
Kind = Callable[[ModelSource, torch.dtype], N]  # loads a model for its part, as `Policy` or `Scorer.trained` does
_MAX_LISTED = 8  # tokens that a note lists


def load_network(
    kind: Kind[N], source: ModelSource, setup: EngineSetup, optim: OptimSettings | None
) -> tuple[N, list[str]]:
    """Returns it, and notes for the user."""
    notes = []
    load = partial(kind, source, setup.dtype)
    config = setup.config(optim=None)
    group = setup.mesh.experts
    if group and (reason := why_undivided(source, group.size)):
        group = None
        if is_mixture(source) or not setup.model:  # a dense model beside a mixture that trains is no surprise
            notes.append(f"engine.expert_parallel_size does not apply to {source}: {reason}. ZeRO-3 alone shards it.")

    shards_now = setup.zero_stage == 3 and not setup.quantizes  # weights are quantised whole
    sharded: list[N] = []
    failure = None
    if group:
        count = _shape(source).expert_count
        with loading_own_experts(group, count, config, setup.dtype, bool(source.stored_format)):
            sharded.append(load())
    elif shards_now:
        failure = why_not(lambda: sharded.append(_load_sharded(load, setup, optim)))
    network = sharded[0] if sharded else load()
    trains_in_full = bool(optim and setup.model and not setup.model.lora_rank)
    if source.stored_format == FOUR_BITS and not trains_in_full:
        return network, [f"{source} is stored in 4 bits, and its frozen weights stay so."]
    if source.stored_format:
        unpack_model(network.model)
        notes.append(f"{source} is stored in {source.stored_format}. It is dequantised, and so is what is exported.")

    is_whole = shards_now and not group and (failure or source.stored_format)
    if is_whole:
        cause = failure or "it is quantised"
        notes.append(f"transformers cannot shard {source} as it loads, so each rank has read all of it: {cause}.")
    if is_whole or group:  # left to itself, DeepSpeed would first move all that is left to the device
        zero.Init(module=network.model, config_dict_or_path=config, dtype=setup.dtype)
    return network, notes


def why_undivided(source: ModelSource, ranks: int) -> str | None:
    """A clause that says why an expert group of so many cannot take the model. It reads no weights."""
    if not is_mixture(source):
        return "it is not a mixture of experts"
    if any(Path(source.weights).glob("pytorch_model*.bin")) and not any(Path(source.weights).glob("*.safetensors")):
        return "its weights are not in safetensors"
    return _shape(source).why_undivided(ranks)


def _shape(source: ModelSource) -> Shape:
    return shape_of(source.key, source.path, True, source.trust_remote_code)


def _load_sharded(load: Callable[[], N], setup: EngineSetup, optim: OptimSettings | None) -> N:
    """Some models fail at this. They read their weights' shapes as they are built, which ZeRO-3 has emptied."""
    try:
        with setup.sharded_loading(optim):
            return load()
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


def fill_fresh_rows(network: Network, mesh: Mesh) -> None:
    if network.source.fresh_rows:
        with mesh.full_tensors(_vocabulary_weights(network), write=True):
            fill_with_mean(network.model, network.source.fresh_rows)


def train_token_rows(
    network: Network, targets: Collection[int], adapter: Adapter | None, mesh: Mesh, finds_untrained: bool
) -> list[str]:
    """Makes embedding rows train beside a LoRA adapter. Returns notes for the user.

    They are those of model.add_tokens, the starting adapter's and, if it `finds_untrained`, untrained `targets`.
    """
    tokenizer = network.source.chat.tokenizer
    model = network.model
    ids = set(tokenizer.convert_tokens_to_ids(network.source.added_tokens))
    if adapter:
        ids.update(adapter.token_ids())
    candidates = (tokenizer.added_tokens_decoder.keys() & set(targets)) - ids
    if not (ids or candidates):
        return []
    if max(ids, default=0) >= len(tokenizer):
        raise InputError("model.adapter has rows for tokens that it has no tokenizer for. Repeat its model.add_tokens.")
    can_train = network.head is not None or model.get_output_embeddings() is None
    if ids and not can_train:
        raise InputError(f"The output head of {network.source} cannot train by the row. Set model.lora_rank=0.")

    notes = []
    with mesh.full_tensors(_vocabulary_weights(network)):
        if untrained := mesh.world.on_main(lambda: untrained_among(model, candidates) if candidates else []):
            more = f" and {len(untrained) - _MAX_LISTED} more" if len(untrained) > _MAX_LISTED else ""
            names = ", ".join(tokenizer.convert_ids_to_tokens(untrained[:_MAX_LISTED]))
            found = f"The embeddings of {names}{more} are untrained"
            if finds_untrained and can_train:
                ids.update(untrained)
                notes.append(f"{found}, so their rows train beside the adapter.")
            elif finds_untrained:
                raise InputError(
                    f"{found}, and the output head of {network.source} cannot train by the row. So LoRA cannot teach "
                    "it to write such a token. Set model.lora_rank=0."
                )
            else:
                notes.append(f"{found}. With model.train_token_rows=false, LoRA cannot teach the model to write them.")
        if ids:
            network.lora.trainable_token_indices = add_token_rows(model, sorted(ids), mesh.world.device)
    return notes


def _vocabulary_weights(network: Network) -> list[nn.Parameter]:
    layers = vocabulary_layers(network.model)
    return list(dict.fromkeys(table for layer in layers for table in layer.parameters(recurse=False)))


@torch.no_grad()
def load_adapter(network: Network, adapter: Adapter, mesh: Mesh) -> None:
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
        with mesh.full_tensors([trained[key]], write=True):
            trained[key].copy_(own_experts(trained[key], tensor))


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


def gather_by_block(network: Network) -> bool:
    """Makes each block a ZeRO-3 leaf module. Returns false, and changes nothing, if the model does not allow that.

    A block then takes one collective in place of one per layer, and the same on every rank whichever experts it uses.
    """
    # A block must take and return tensors, as under transformers' current conventions, and run once per forward pass.
    layers = getattr(network.model.config.get_text_config(), "num_hidden_layers", None)
    if not (network.model.is_backend_compatible() and layers and len(network.blocks) >= layers):
        return False
    for block in network.blocks.values():
        set_z3_leaf_module(block, True)
        block.register_forward_pre_hook(_track_input, with_kwargs=True)
    return True


def _track_input(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DeepSpeed reduces such a block's gradients once its positional inputs have theirs.

    With no such input that needs one, as after a frozen embedding, it would reduce them before they exist.
    """
    if not torch.is_grad_enabled():
        return None
    if not args:
        kwargs = dict(kwargs)
        _self, first, *_ = inspect.signature(type(block).forward).parameters
        args = (kwargs.pop(first),)
    hidden, *rest = args
    return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *rest), kwargs
