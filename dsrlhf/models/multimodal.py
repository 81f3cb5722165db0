"""Checkpoints that hold a language model beside encoders for images or audio."""

from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def whole_class(config: Any) -> Any:
    """The auto class that loads all of a checkpoint. For some, `AutoModelForCausalLM` loads only the language model."""
    is_text_export = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and (is_text_export or not is_multimodal(config)):
        return AutoModelForCausalLM
    own_classes = getattr(config, "auto_map", {})
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in own_classes:
        return AutoModelForImageTextToText
    return AutoModelForMultimodalLM if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING else AutoModelForCausalLM


def names_a_wrapper(tensor_names: Collection[str]) -> bool:
    """Whether weights were saved from a whole multimodal model, and not from its language model alone."""
    return any(part in name for name in tensor_names for part in ("language_model.", "text_model."))


def models_of_text(model: Any) -> list[Any]:
    """The models around the tokens' embedding, from the outermost in."""
    embedding = model.get_input_embeddings()
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and holds(part, embedding)]


def decoder_of(model: Any) -> Any:
    return models_of_text(model)[-1]


def holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(module is inner for module in outer.modules())


def wrapper_of(model: Any) -> Any:
    """The model that holds both the encoders and the language model."""
    return models_of_text(model)[-2]


def has_encoders(model: Any) -> bool:
    return is_multimodal(model.config) and len(models_of_text(model)) > 1


def attention_implementation(model: Any) -> str:
    """transformers has a public setter for this, but only a private attribute to read it from."""
    return str(model.config.get_text_config()._attn_implementation)


def set_attention(model: Any, name: str) -> None:
    """For the language model alone. An image encoder may not have that implementation."""
    (decoder_of(model) if is_multimodal(model.config) else model).set_attn_implementation(name)
