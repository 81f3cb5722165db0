"""Merges any peft adapter into the weights of a whole model on the CPU."""

import re
import warnings
from collections import Counter
from dataclasses import fields
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from dsrlhf.config.adapter import CONFIG, TOKEN_ROWS, Adapter
from dsrlhf.errors import InputError, first_line
from dsrlhf.models.lora import round_without_bias
from dsrlhf.models.tied_head import set_tied

_WITHOUT_MERGED_FORM = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
# They change the base's weights by data or by chance, and the adapter does not hold that change.
_UNREPEATABLE_INIT = re.compile("corda|astra|lora_ga|pissa_niter_.*")
_SECOND_COPY = re.compile(r"\.(modules_to_save|original_module)\.")  # peft saves these of a resized embedding
_NOTES = ("unsloth_", "lorap_")  # what Unsloth and ms-swift add to the config about their training


def merge_adapter(model: Any, adapter: Adapter, dtype: torch.dtype) -> Any:
    """Each layer is merged in fp32 and then rounded to `dtype`, so the whole model is never held in fp32 for it."""
    _require_mergeable(adapter)
    tied = _tied_weight(model)
    with warnings.catch_warnings(action="ignore"):
        adapted = _with_adapter(model, adapter)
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


def _with_adapter(model: Any, adapter: Adapter) -> Any:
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
