"""What training has changed in an engine, to and from safetensors files. Both directions are collective.

Tensors are whole and in fp32, so the files do not depend on the rank count, the ZeRO stage or the precision.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dsrlhf.engine.engine import Engine
from dsrlhf.engine.export import adapter_config, adapter_metadata
from dsrlhf.engine.optimizer import MOMENTS, Part
from dsrlhf.errors import InputError
from dsrlhf.files import writing
from dsrlhf.models import lora
from dsrlhf.models.network import full_shape

_FILE_VALUES = 2**29  # 2 GiB, which is also about what a rank holds in host memory while saving

Entry = tuple[str, nn.Parameter, Part]  # the first is its key in the file


def _entries(engine: Engine[Any], parts: Sequence[Part]) -> list[Entry]:
    network = engine.network
    return [
        (("" if part == "weight" else f"{part}.") + (lora.saved_adapter_name(name) if network.lora else name), p, part)
        for name, p in network.model.named_parameters()
        if p.requires_grad
        for part in parts
    ]


def _split(stem: str, entries: Sequence[Entry]) -> Iterator[tuple[str, list[Entry]]]:
    files: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if (size := math.prod(full_shape(entry[1]))) > room:
            files.append([])
            room = _FILE_VALUES
        files[-1].append(entry)
        room -= size
    return ((f"{stem}-{number:05}.safetensors", members) for number, members in enumerate(files, start=1))


def save_state(engine: Engine[Any], folder: Path) -> list[Path]:
    """Ranks take the files in turn. Returns those that this one wrote."""
    world, optimizer, weights = engine.world, engine.optimizer, _entries(engine, ["weight"])
    files = [("adapter_model.safetensors", weights)] if engine.network.lora else list(_split("model", weights))
    if steps := optimizer.steps:
        files += _split("optimizer", _entries(engine, MOMENTS))
    written: list[Path] = []

    def write(mine: dict[str, dict[str, Tensor]]) -> None:
        for name, tensors in mine.items():
            with writing(folder / name):
                folder.mkdir(parents=True, exist_ok=True)
                save_file(
                    tensors, folder / name, metadata=adapter_metadata(engine.network) | {"optimizer_steps": str(steps)}
                )
                written.append(folder / name)
                if name.startswith("adapter"):
                    adapter_config(engine.network).save_pretrained(folder)
                    written.append(folder / "adapter_config.json")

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
                optimizer.write(
                    parameter, part, file_of[key].get_tensor(key) if steps else torch.zeros(full_shape(parameter))
                )
            optimizer.steps = steps
