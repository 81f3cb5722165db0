"""Changes to a saved model that real checkpoints have."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.helpers import plain, tiny

END = tiny.SPECIAL.index("<|im_end|>")


def wrongly_tied(folder, as_bin=False):
    """Its config says that the head is the embedding, and its weights have another."""
    path = Path(folder)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    if as_bin:
        torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
        (path / "model.safetensors").unlink()
    return folder


def with_unused_rows(folder):
    """The end of a turn has the embedding of 15 other tokens."""
    model = plain.load(folder)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[-15:] = layer.weight[END]
    model.save_pretrained(folder)
    return folder
