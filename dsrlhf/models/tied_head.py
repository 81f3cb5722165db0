"""Checkpoints whose config ties the output head to the embedding, but which hold a head of their own.

transformers keeps such a head once it has compared the two, which it cannot do while they are sharded.
"""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from dsrlhf.models.sharding import is_sharded


def has_own_head(model: Any, path: str) -> bool:
    """`model` has just been loaded from `path`, so that a hub model's files are at hand."""
    head = model.get_output_embeddings()
    if head is None or not any(getattr(part, "tie_word_embeddings", False) for part in _configs(model.config)):
        return False
    embedding = model.get_input_embeddings()
    if head.weight is not embedding.weight:
        return True
    if not is_sharded(head.weight):
        return False
    stored = stored_tensors(path)
    names = [name for name, layer in model.named_modules() if layer is head or layer is embedding]
    endings = [f".{name.rpartition('.')[2]}.weight" for name in names]  # a checkpoint may lack the backbone's prefix
    loaders = [load for name, load in stored.items() if f".{name}".endswith(tuple(endings))]
    return len(loaders) == 2 and not torch.equal(loaders[0](), loaders[1]())


def set_tied(config: Any, tied: bool) -> None:
    for part in _configs(config):
        part.tie_word_embeddings = tied


def _configs(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def stored_tensors(path: str) -> dict[str, Callable[[], Tensor]]:
    """By name, a function that reads it. A hub model must have been loaded."""
    folder = Path(cached_file(path, "config.json")).parent
    stored: dict[str, Callable[[], Tensor]] = {}
    for file in folder.glob("model*.safetensors"):
        opened = safe_open(file, "pt")
        stored |= {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
    if stored:
        return stored
    for file in folder.glob("pytorch_model*.bin"):
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        stored |= {name: tensor.detach for name, tensor in tensors.items()}
    return stored
