"""LoRA adapters: adding them, switching them off, and merging them, or any adapter of peft's, into plain weights."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, PeftConfig, PeftModel, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_TARGETS
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dsrlhf.config.adapter import CONFIG, PREFIX, TOKEN_ROWS, Adapter
from dsrlhf.config.model import PEFT_DEFAULT, ModelSettings
from dsrlhf.errors import InputError, did_you_mean, first_line
from dsrlhf.models.experts import LORA_MATRIX, Experts, with_adapter
from dsrlhf.models.lora_linear import FeatureMask, FixedAdapter
from dsrlhf.models.network import Network
from dsrlhf.models.quantization import expert_weights, packing_of, stored_parameters
from dsrlhf.models.sharding import ExpertShare, share_of
from dsrlhf.models.source import set_tied
from dsrlhf.models.token_rows import ROWS, rows_of, switch_token_rows
from dsrlhf.models.vision import tower_modules

_ADAPTER = "default"

_WITHOUT_MERGED_FORM = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
# They change the base's weights by data or by chance, and the adapter does not hold that change.
_UNREPEATABLE_INIT = re.compile("corda|astra|lora_ga|pissa_niter_.*")
_SECOND_COPY = re.compile(r"\.(modules_to_save|original_module)\.")  # peft saves these of a resized embedding
_NOTES = ("unsloth_", "lorap_")  # what Unsloth and ms-swift add to the config about their training


def add_lora(
    network: Network, settings: ModelSettings, dtype: torch.dtype, seed: int, adapter: Adapter | None = None
) -> None:
    """Freeze the model but for its adapters and its scalar head. With `adapter`, on the layers that it has."""
    modules = {
        name: module for prefix, block in network.blocks.items() for name, module in block.named_modules(prefix=prefix)
    }
    modules |= tower_modules(network.model) if network.trains_vision else {}
    linear = _adaptable(modules)
    fused = [f"{name}.{leaf}" for name, module in modules.items() for leaf in expert_weights(module)]
    if adapter:
        layers, weights = _targets_of(adapter, linear, fused, network)
    else:
        asked = target_names(settings, network.model.config.model_type)
        layers, weights = _targets(asked, linear, fused if settings.lora_experts else [], network)
    if network.trains_vision and not tower_modules(network.model).keys() & set(layers):
        if settings.train_vision != "auto":
            culprit = f"{adapter.folder} has" if adapter else "model.lora_targets names"
            raise InputError(f"{culprit} no layer of the tower, so model.train_vision does nothing. Change either.")
        network.trains_vision = False

    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or settings.lora_rank,
        target_modules=layers,
        fan_in_fan_out=any(isinstance(modules[name], Conv1D) for name in layers),
    )
    torch.manual_seed(seed)
    network.model.requires_grad_(False)
    if layers:
        _inject(config, network)
        config.target_modules = set(layers)  # peft has cut them to endings, which it would take for fused experts' too
    for name, parameter in network.model.named_parameters():
        if is_adapter(name):
            # Computing adapters in bf16 is twice as fast as in fp32; the optimizer keeps fp32 master weights.
            parameter.data = parameter.data.to(dtype)
    for name, module in modules.items():
        if leaves := [leaf for leaf in expert_weights(module) if f"{name}.{leaf}" in weights]:
            Experts.of(module).add_lora(leaves, config.r, config.lora_alpha, dtype)
    config.target_parameters = weights or None
    for name in network.heads_to_train:
        network.model.get_submodule(name).requires_grad_(True)
    network.model.eval()
    network.lora = config


def target_names(settings: ModelSettings, model_type: str) -> list[str]:
    if settings.lora_targets != [PEFT_DEFAULT]:
        return settings.lora_targets
    if model_type not in PEFT_TARGETS:
        raise InputError(
            f"peft has no default layers for {model_type}. Name them in model.lora_targets, or for TRL's command "
            "line in --lora_target_modules."
        )
    return list(PEFT_TARGETS[model_type])


def _adaptable(modules: Mapping[str, nn.Module]) -> list[str]:
    """The linear layers, but for those that share a weight, into which only one adapter could be merged."""
    layers = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
    users = Counter(stored_parameters(layer)["weight"] for layer in set(layers.values()))
    return [
        name
        for name, layer in layers.items()
        if users[stored_parameters(layer)["weight"]] == 1
        and not name.endswith(".router")  # Llama 4's is linear in name only
        and "Grouped" not in type(layer).__name__  # several matrices side by side
    ]


def _targets(asked: list[str], linear: list[str], fused: list[str], network: Network) -> tuple[list[str], list[str]]:
    """The linear layers and the fused experts' weights that the `asked` names match; all of them if it is empty."""
    if not (linear or fused):
        raise InputError(f"{network.source} has no linear layers in blocks to adapt. Set model.lora_rank=0.")
    if not asked:
        return [name for name in linear if not _peft_refuses(name, network)], fused
    chosen = set()
    for target in asked:
        ending = f".{target}"
        # Fused experts hold the gate and up projections in one weight.
        fused_endings = (ending, ".gate_up_proj") if target in ("gate_proj", "up_proj") else (ending,)
        found = [name for name in linear if name.endswith(ending)]
        found += [name for name in fused if name.endswith(fused_endings)]
        if not found:
            kinds = sorted({name.rpartition(".")[2] for name in (*linear, *fused)})
            hint = f"{did_you_mean(target, kinds)} It has: {', '.join(kinds)}."
            raise InputError(f"model.lora_targets: {network.source} has no linear layer named {target}.{hint}")
        chosen.update(found)
    return [name for name in linear if name in chosen], [name for name in fused if name in chosen]


def _peft_refuses(name: str, network: Network) -> bool:
    """Mamba's kernels read that layer's weight, and would bypass its adapter."""
    parent, _, leaf = name.rpartition(".")
    return leaf == "out_proj" and "mamba" in f"{parent} {type(network.model.get_submodule(parent))}".lower()


def _targets_of(adapter: Adapter, linear: list[str], fused: list[str], network: Network) -> tuple[list[str], list[str]]:
    if missing := set(adapter.layers) - set(linear):
        raise InputError(f"{adapter.folder} is for another model: {network.source} has no {min(missing)}.")
    endings = tuple(f".{target}" for target in adapter.expert_targets)
    return adapter.layers, [name for name in fused if f".{name}".endswith(endings)]


def _inject(config: LoraConfig, network: Network) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, network.model, adapter_name=_ADAPTER)
    except ValueError as error:
        raise InputError(
            f"Cannot add LoRA to {network.source}: {first_line(error)} Set model.lora_targets, or model.lora_rank=0."
        ) from None


@contextmanager
def as_reference(network: Network) -> Iterator[None]:
    """Runs the model as the KL reference: with no adapter, or with the one that it started from."""
    hooks = [layer.register_forward_hook(adapter.add) for layer, adapter in network.starting_adapter.items()]
    layers = [module for module in network.model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    experts = [experts for _, experts in Experts.within(network.model) if experts.trains]
    for own in experts:
        own.trains = False
    switch_token_rows(network.model, on=False)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        switch_token_rows(network.model, on=True)
        for own in experts:
            own.trains = True
        for layer in layers:
            layer.enable_adapters(True)


@contextmanager
def dropping_out(network: Network, share: float, seed: tuple[int, ...], device: torch.device) -> Iterator[None]:
    """Each linear layer's adapter loses that share of its input features, the same ones at every token.

    With a mask for each token, the gradient would depend on how a batch is split. (Gal and Ghahramani, 2016)
    """
    layers: list[Any] = [module for module in network.model.modules() if isinstance(module, LoraLayer)]
    widths = [layer.in_features for layer in layers]
    kept = np.random.default_rng(seed).random(sum(widths)) >= share
    masks = torch.from_numpy(kept / (1 - share)).float().to(device)
    for layer, mask in zip(layers, masks.split(widths) if layers else (), strict=True):
        layer.lora_dropout[_ADAPTER] = FeatureMask(mask)
    try:
        yield
    finally:
        for layer in layers:
            layer.lora_dropout[_ADAPTER] = nn.Identity()


def is_adapter(name: str) -> bool:
    return _is_lora_matrix(name) or name.endswith(f".{ROWS}")


def _is_lora_matrix(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name or bool(LORA_MATRIX.fullmatch(name))


def plain_name(name: str) -> str:
    """A parameter's name in the model without adapters."""
    return name.replace(".base_layer.", ".")


def saved_adapter_name(name: str) -> str:
    """A trained parameter's name in peft's adapter file."""
    if found := LORA_MATRIX.fullmatch(name):
        name = f"{found['module']}.{'base_layer.' * int(found['depth'])}lora_{found['side']}.weight"
    name = name.replace(f".{ROWS}", TOKEN_ROWS)
    return PREFIX + name.replace(f".{_ADAPTER}.", ".")


def merged_weight(model: nn.Module, name: str, parameter: Tensor) -> Tensor:
    """The parameter in floating point, with its layer's adapter added if it has one. Both must be gathered."""
    packing = packing_of(parameter)
    weight = packing.unpack(parameter) if packing else parameter.detach()
    owner_name, _, leaf = name.rpartition(".")
    owner = model.get_submodule(owner_name.removesuffix(".base_layer"))
    if isinstance(owner, LoraLayer) and leaf == "weight":
        down, up = (side[_ADAPTER].weight.detach() for side in (owner.lora_A, owner.lora_B))
        return merge(weight, down, up, owner.scaling[_ADAPTER], owner.fan_in_fan_out)
    if leaf in expert_weights(owner) and (experts := Experts.found_on(owner)) and (adapter := experts.adapter(leaf)):
        return merge_experts(owner, weight, adapter, share_of(parameter))
    rows = rows_of(owner) if leaf == "weight" else None
    return weight.index_copy(0, rows.ids, rows.values.detach()) if rows else weight


def merge(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    left, right = (down.T, up.T) if transposed else (up, down)
    merged = torch.addmm(weight.float(), left.float(), right.float(), alpha=scale)
    return round_without_bias(merged) if weight.dtype == torch.bfloat16 else merged


def merge_experts(module: nn.Module, weight: Tensor, adapter: FixedAdapter, share: ExpertShare | None) -> Tensor:
    """A share is rounded as it would be within the whole weight."""
    merged = with_adapter(module, weight.float(), adapter).detach()
    start = share.group.rank * merged.numel() if share else 0
    return round_without_bias(merged, start) if weight.dtype == torch.bfloat16 else merged


def merge_adapter(model: Any, adapter: Adapter, dtype: torch.dtype) -> Any:
    """Each layer is merged in fp32 and then rounded to `dtype`, so the whole model is never held in fp32 for it."""
    _require_mergeable(adapter)
    tied = _tied_weight(model)
    with warnings.catch_warnings(action="ignore"):
        adapted = _as_peft_model(model, adapter)
        if not hasattr(adapted.base_model, "merge_and_unload"):
            raise InputError(f"{adapter.folder} is a {adapter.config['peft_type']} adapter, which has no merged form.")
        layers = [module for module in adapted.modules() if isinstance(module, BaseTunerLayer)]
        _unshare(model, layers, tied, adapter)
        try:
            for layer in layers:
                layer.float().merge()
                for parameter in layer.get_base_layer().parameters():
                    merged = parameter.data
                    parameter.data = round_without_bias(merged) if dtype == torch.bfloat16 else merged.to(dtype)
            model = adapted.merge_and_unload()
        except (RuntimeError, ValueError, TypeError) as error:
            raise InputError(f"peft cannot merge {adapter.folder}: {first_line(error)}") from None
    if tied is not None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if head.weight.equal(embedding.weight):
            head.weight = embedding.weight
        set_tied(model.config, head.weight is embedding.weight)
    return model


def _require_mergeable(adapter: Adapter) -> None:
    if options := [name for name in _WITHOUT_MERGED_FORM if adapter.config.get(name)]:
        raise InputError(f"{adapter.folder} has {options[0]}, and so no merged form. Only peft itself can run it.")
    if _UNREPEATABLE_INIT.fullmatch(init := str(adapter.config.get("init_lora_weights"))):
        raise InputError(
            f"{adapter.folder} has init_lora_weights={init}, which changed its base in a way that cannot be repeated. "
            "Save it with peft's path_initial_model_for_weight_conversion, or merged."
        )


def _as_peft_model(model: Any, adapter: Adapter) -> Any:
    config = PeftConfig.from_pretrained(str(adapter.folder))
    known = {field.name for field in fields(config)}
    options_set = [name for name, value in adapter.config.items() if value and not name.startswith(_NOTES)]
    if unknown := [name for name in options_set if name not in known]:
        raise InputError(
            f"{adapter.folder} has {unknown[0]}, which the installed peft does not know. Upgrade peft or, if that key "
            f"changes no output, remove it from {CONFIG}."
        )
    if adapter.expert_targets and adapter.layers:  # mere endings of names may be taken for the experts' too
        config.target_modules = {*adapter.layers, *adapter.embeddings}
    options = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    adapted = PeftModel.from_pretrained(model, str(adapter.folder), config=config, **options)
    report = adapted.load_adapter(str(adapter.folder), adapted.active_adapter, **options)  # only this call gives one
    if report.missing_keys:  # peft would go on with those layers as they start
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    # Of a resized embedding, peft also saves its trained rows again under the tied head.
    rows = {name + TOKEN_ROWS for name, module in adapted.named_modules() if hasattr(module, "token_adapter")}
    if unused := [name for name in report.unexpected_keys if name not in rows and not _SECOND_COPY.search(name)]:
        raise ValueError(f"its config has no place for {unused[0]}")
    return adapted


def _tied_weight(model: Any) -> nn.Parameter | None:
    """The one weight of the embedding and the output head."""
    head = model.get_output_embeddings()
    return head.weight if head is not None and head.weight is model.get_input_embeddings().weight else None


def _unshare(model: nn.Module, layers: list[Any], tied: Any, adapter: Adapter) -> None:
    """An adapter on one layer leaves the others that have its weight as they were. Merged into it, it would not."""
    users = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for base in {layer.get_base_layer() for layer in layers}:
        weight = dict(base.named_parameters(recurse=False)).get("weight")
        if weight is None or users[weight] == 1:
            continue
        if weight is not tied:
            raise InputError(f"{adapter.folder} adapts a layer that shares its weight, and so has no merged form.")
        base.weight = nn.Parameter(weight.detach().clone())


def round_without_bias(values: Tensor, start: int = 0) -> Tensor:
    """Stochastic rounding from fp32 to bf16: up or down in proportion to the distance, by a fixed random pattern.

    An adapter often moves a weight by less than half of bf16's spacing. Rounding to the nearest would put that weight
    back where it was, and so undo much of the training. `start` is the first value's place in the pattern.
    """
    dither = _dither(values.device)
    dither = dither.roll(-start % len(dither)) if start else dither
    bits = values.flatten().view(torch.int32)
    bits += dither.repeat(len(bits) // len(dither) + 1)[: len(bits)]
    return bits.bitwise_and_(-(2**16)).view(torch.float32).view_as(values).bfloat16()  # bf16 is fp32's upper half


@cache
def _dither(device: torch.device) -> Tensor:
    """Of a prime length, so that it does not line up with a matrix's rows."""
    return torch.randint(2**16, (65521,), generator=torch.Generator().manual_seed(0), dtype=torch.int32).to(device)
