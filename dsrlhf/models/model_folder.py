"""A model's folder, written from a stream of weights without ever holding all of it."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import cached_file

from dsrlhf.config.adapter import BASE_QUANTIZATION
from dsrlhf.models.folder_settings import save_config
from dsrlhf.models.multimodal import PROCESSOR_FILES, is_multimodal
from dsrlhf.models.scalar_head import SCORE_FILE
from dsrlhf.models.source import ModelSource, has_scalar_head
from dsrlhf.models.tied_head import stored_tensors
from dsrlhf.models.token_rows import vocabulary_layers

Stream = Iterator[tuple[str, Tensor]]

FILE_BYTES = 2 * 2**30  # also about the most that is held in host memory
_DERIVED = ("inv_freq", "attn.bias", "attention.bias", "masked_bias", "position_ids")  # old checkpoints store these


def write_model(
    model: Any, source: ModelSource, stream: Stream, folder: Path, is_scorer: bool, quantization: str | None
) -> None:
    """`stream` has its weights under the checkpoint's names. A language model keeps whatever else that came with.

    `quantization` is that of the weights which an adapter was merged into.
    """
    metadata = {"format": "pt"} | ({BASE_QUANTIZATION: quantization} if quantization else {})
    generation = None if is_scorer else model.generation_config
    if model.can_generate():
        # transformers loads generation configs that it refuses to save, such as a temperature without do_sample.
        model.generation_config = GenerationConfig()
    model.save_pretrained(folder, state_dict={})  # completes its config, and copies any code of its own
    save_config(model.config, source, folder)
    if generation is None:
        save_weights(
            _without_scalar_head(stream, folder) if has_scalar_head(model.config) else stream, folder, metadata
        )
        return
    model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    is_whole = is_multimodal(model.config) == is_multimodal(source.config)
    if is_whole and not source.stored_format:
        stream = _with_unloaded(stream, model, source)
    save_weights(stream, folder, metadata)
    for name in PROCESSOR_FILES if is_multimodal(model.config) else ():
        with suppress(OSError):  # few have them all
            shutil.copyfile(cached_file(source.weights, name), folder / name)


def _without_scalar_head(stream: Stream, folder: Path) -> Stream:
    for name, tensor in stream:
        if name == "score.weight":
            save_tensors({name: tensor}, folder / SCORE_FILE)
        else:
            yield name, tensor


def _with_unloaded(stream: Stream, model: Any, source: ModelSource) -> Stream:
    """The stream, and then the checkpoint's tensors that transformers has no module for, such as a multi-token head."""
    written = set()
    for name, tensor in stream:
        written.add(name)
        yield name, tensor
    stored = stored_tensors(source.weights)
    if not written <= stored.keys():
        return  # they are named otherwise, and a stale weight could pass for an unloaded one
    tied = tuple(
        f"{name.rpartition('.')[2]}.weight"
        for name, layer in model.named_modules()
        if layer in vocabulary_layers(model)
    )
    first_parts = {name.partition(".")[0] for name in written}
    for name in sorted(stored.keys() - written):
        is_unloaded = name.partition(".")[0] not in first_parts or _matches(name, ignored_key_patterns(model))
        if is_unloaded and not name.endswith((*tied, *_DERIVED)):
            yield name, stored[name]()


def ignored_key_patterns(model: nn.Module) -> Collection[str]:
    """Only a private attribute says which of a checkpoint's tensors a class skips on purpose."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def save_tensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    """With the permissions of any new file. safetensors alone would let only the owner read it."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, metadata or {"format": "pt"})
    file.chmod(mode)


def save_weights(stream: Stream, folder: Path, metadata: dict[str, str] | None = None) -> None:
    """Laid out as transformers does it: one file, or several with an index."""
    parts: dict[Path, list[str]] = {}
    total = 0
    for shard in _shards(stream):
        part = folder / f"part-{len(parts)}"
        save_tensors(shard, part, metadata)
        parts[part] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(parts) == 1:
        next(iter(parts)).rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, (part, names) in enumerate(parts.items(), start=1):
        file = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        places |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(stream: Stream) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in stream:
        shard[name] = tensor
        size += tensor.nbytes
        if size >= FILE_BYTES:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard
