"""What training has changed in an engine, to and from safetensors files. Both directions are collective.

Tensors are whole and in fp32, so the files do not depend on the rank count, the ZeRO stage or the precision.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from dsrlhf.config.adapter import CONFIG, WEIGHTS
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.export import adapter_config, adapter_metadata
from dsrlhf.engine.optimizer import MOMENTS, Part
from dsrlhf.errors import InputError
from dsrlhf.files import writing
from dsrlhf.models import lora
from dsrlhf.models.model_folder import save_tensors
from dsrlhf.models.sharding import full_shape

_FILE_VALUES = 2**29  # 2 GiB, which is also about what a rank holds in host memory while saving


class Entry(NamedTuple):
    key: str  # in the file
    parameter: nn.Parameter
    part: Part


def _entries(engine: Engine[Any], parts: Sequence[Part]) -> list[Entry]:
    network = engine.network
    entries = []
    for name, parameter in network.model.named_parameters():
        if not parameter.requires_grad:
            continue
        saved_name = lora.saved_adapter_name(name) if network.lora else name
        for part in parts:
            key = saved_name if part == "weight" else f"{part}.{saved_name}"
            entries.append(Entry(key, parameter, part))
    return entries


def _split(stem: str, entries: Sequence[Entry]) -> Iterator[tuple[str, list[Entry]]]:
    """Each file's name and entries."""
    files: list[list[Entry]] = []
    values_left = 0  # in the last file
    for entry in entries:
        size = math.prod(full_shape(entry.parameter))
        if size > values_left:
            files.append([])
            values_left = _FILE_VALUES
        files[-1].append(entry)
        values_left -= size
    return ((f"{stem}-{number:05}.safetensors", members) for number, members in enumerate(files, start=1))


def save_state(engine: Engine[Any], folder: Path) -> list[Path]:
    """Ranks take the files in turn. Returns those that this one wrote."""
    world = engine.world
    optimizer = engine.optimizer
    weights = _entries(engine, ["weight"])
    files = [(WEIGHTS, weights)] if engine.network.lora else list(_split("model", weights))
    if steps := optimizer.steps:
        files += _split("optimizer", _entries(engine, MOMENTS))
    written: list[Path] = []

    def write(mine: dict[str, dict[str, Tensor]]) -> None:
        for name, tensors in mine.items():
            with writing(folder / name):
                folder.mkdir(parents=True, exist_ok=True)
                metadata = adapter_metadata(engine.network) | {"optimizer_steps": str(steps)}
                save_tensors(tensors, folder / name, metadata)
                written.append(folder / name)
                if name == WEIGHTS:
                    adapter_config(engine.network).save_pretrained(folder)
                    written.append(folder / CONFIG)

    for first in range(0, len(files), world.size):
        mine: dict[str, dict[str, Tensor]] = {}
        for rank, (name, entries) in enumerate(files[first : first + world.size]):
            for key, parameter, part in entries:
                tensor = optimizer.read(parameter, part)
                if rank == world.rank:
                    mine.setdefault(name, {})[key] = tensor.to("cpu", copy=True).contiguous()
        world.on_each(partial(write, mine))
    return written


def load_state(engine: Engine[Any], folder: Path) -> None:
    optimizer = engine.optimizer
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, "pt")) for file in sorted(folder.glob("*.safetensors"))]
        file_of = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        weights = _entries(engine, ["weight"])
        for key, parameter, _ in weights:
            if key not in file_of or file_of[key].get_slice(key).get_shape() != list(full_shape(parameter)):
                raise InputError(f"{folder} was saved from another model: its {key} is missing or of another shape.")
        engine.release()
        for key, parameter, part in weights:
            optimizer.write(parameter, part, file_of[key].get_tensor(key))

        steps = int(opened[0].metadata()["optimizer_steps"])
        if steps and not optimizer.has_stepped:
            engine.idle_step()
        if optimizer.has_stepped:
            for key, parameter, part in _entries(engine, MOMENTS):
                moment = file_of[key].get_tensor(key) if steps else torch.zeros(full_shape(parameter))
                optimizer.write(parameter, part, moment)
            optimizer.steps = steps
