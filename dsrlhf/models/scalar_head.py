"""A language model's backbone under a scalar head. It works for families that transformers has no classifier for."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from dsrlhf.models.multimodal import holds
from dsrlhf.models.network import backbone_of

SCORE_FILE = "score.safetensors"  # in such a reward model's folder


def head_width(model: Any) -> int:
    head = model.get_output_embeddings()
    return int(getattr(head, "in_features", None) or model.config.get_text_config().hidden_size)


def put_scalar_head(model: Any, score: nn.Linear) -> None:
    """In place of its own. It is then called as a sequence classifier with one label is."""
    backbone = backbone_of(model)
    for name, child in list(model.named_children()):
        if not holds(child, backbone):
            delattr(model, name)
    model.score = score
    model.forward = partial(_forward, model, backbone)
    model.get_output_embeddings = lambda: None
    model.config.dsrlhf_scalar_head = True
    model.config.num_labels = 1


def compute_in_fp32(layer: nn.Linear) -> None:
    """bf16 has 32 values between 7 and 8, so scores that are near each other would tie."""
    layer.forward = partial(_linear_in_fp32, layer)  # type: ignore[method-assign]


def _linear_in_fp32(layer: nn.Linear, hidden: Tensor) -> Tensor:
    scores = hidden.float() @ layer.weight.float().T
    return scores if layer.bias is None else scores + layer.bias


def _forward(model: Any, backbone: nn.Module, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
    """For rows that are padded on the right."""
    hidden = backbone(input_ids=input_ids, attention_mask=attention_mask, **options)[0]
    every = model.score(hidden)
    rows = torch.arange(len(every), device=every.device)
    return SequenceClassifierOutput(logits=every[rows, attention_mask.sum(1) - 1])
