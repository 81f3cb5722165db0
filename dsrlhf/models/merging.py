"""Merges any peft adapter into the weights of a whole model on the CPU."""

import warnings
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from dsrlhf.config.adapter import Adapter
from dsrlhf.errors import InputError
from dsrlhf.models.lora import round_without_bias
from dsrlhf.models.tied_head import untie


def merge_adapter(model: Any, adapter: Adapter, dtype: torch.dtype) -> Any:
    """Each layer is merged in fp32 and then rounded to `dtype`, so the whole model is never held in fp32 for it."""
    if _changes_tied_layers_apart(model, adapter):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
        untie(model.config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = PeftConfig.from_pretrained(str(adapter.folder))
        if adapter.expert_targets and adapter.layers:  # mere endings of names may be taken for the experts' too
            config.target_modules = set(adapter.layers)
        adapted = PeftModel.from_pretrained(model, str(adapter.folder), config=config, torch_device="cpu")
    for warning in caught:
        if "missing adapter keys" in str(warning.message):  # peft would go on with those layers as they start
            raise ValueError(str(warning.message))
    if not hasattr(adapted.base_model, "merge_and_unload"):
        raise InputError(f"{adapter.folder} is a {adapter.config['peft_type']} adapter, which has no merged form.")

    with warnings.catch_warnings(action="ignore"):
        for layer in [module for module in adapted.modules() if isinstance(module, BaseTunerLayer)]:
            layer.float().merge()
            for parameter in layer.parameters():
                merged = parameter.data
                parameter.data = round_without_bias(merged) if dtype == torch.bfloat16 else merged.to(dtype)
        return adapted.merge_and_unload()


def _changes_tied_layers_apart(model: Any, adapter: Adapter) -> bool:
    """In training, LoRA on one of the two, or a copy of one, leaves the other as it was."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None or head.weight is not embedding.weight or adapter.config.get("ensure_weight_tying"):
        return False
    names = tuple(f"{name}." for name, layer in model.named_modules() if layer is head or layer is embedding)
    return any(name.startswith(names) and ".token_adapter." not in name for name in adapter.shapes)
