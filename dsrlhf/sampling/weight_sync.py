"""How the trainer's weights reach a sampler: in which form, and by which way.

| Sampler | Is sent | As |
| --- | --- | --- |
| Built-in | The plain model, with an adapter merged or beside it | Tensors, the trainer's own where possible |
| vLLM in the process | The adapter, or every weight | A folder, or tensors |
| A server | The same | A folder, or see direct_sync.py |

A sampler that lags behind the trainer takes each version some steps after the trainer had it, so versions wait on disk.
Rank 0 writes every folder, into the run folder, which all nodes see.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from safetensors.torch import load_file
from torch import Tensor

from dsrlhf.engine.engine import Engine
from dsrlhf.engine.export import adapter_tensors, checkpoint_tensors, consume_on_main, plain_tensors, save_adapter
from dsrlhf.engine.world import World
from dsrlhf.files import writing
from dsrlhf.models import lora
from dsrlhf.models.model_folder import Stream, save_weights
from dsrlhf.models.policy import Policy
from dsrlhf.models.quantization import is_packed
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.sampler import NamedTensors, Sampler


def outgrew_adapter(policy: Policy) -> bool:
    """What only the weights could show, such as a stop token that is untrained and so gets a row of its own."""
    return bool(policy.lora.trainable_token_indices or policy.lora.target_parameters or policy.source.is_resized)


class WeightSync:
    """Methods are collective, unless they say otherwise."""

    def __init__(self, engine: Engine[Policy], sampler: Sampler, folder: Path | None, is_adapter: bool = False) -> None:
        """`folder` is the run's; a built-in sampler that never lags needs none. `is_adapter` is `sends_adapter`."""
        self._engine = engine
        self._policy = engine.network
        self._world = engine.world
        self._sampler = sampler
        self._folder = folder
        self._is_builtin = isinstance(sampler, BuiltinSampler)
        self._is_adapter = is_adapter
        self.versions: dict[int, Path] = {}  # those on disk, by the steps that they were trained for

    def send(self) -> None:
        """Wakes the sampler, with the trainer's weights as they are now."""
        if self._sampler.takes_tensors and not self._is_adapter:
            self._sampler.load_tensors(self._tensors())
            return
        folder = self._new_folder(".sampler")
        self._remove(folder.parent)
        self._write(self._tensors(), folder)
        self._sampler.load_folder(folder, self._world)

    def _tensors(self) -> NamedTensors:
        engine = self._engine
        if not isinstance(self._sampler, BuiltinSampler):
            return adapter_tensors(engine) if self._is_adapter else checkpoint_tensors(engine)
        if is_packed(self._policy.model):
            return plain_tensors(engine, merged=False)
        model = engine.setup.model
        if not (model and self._policy.lora) or engine.setup.gathers:  # gathered weights are a copy in any case
            return plain_tensors(engine)
        return plain_tensors(engine, merged=self._sampler.has_room_to_merge(model))

    def _write(self, named_tensors: NamedTensors, folder: Path) -> None:
        def write(stream: Stream) -> None:
            with writing(folder):
                folder.mkdir(parents=True)
                if self._is_adapter:
                    save_adapter(self._policy, dict(stream), folder)
                    return
                if not self._is_builtin:
                    self._policy.source.config.save_pretrained(folder)
                save_weights(stream, folder)

        consume_on_main(self._world, named_tensors, write)

    def keep(self, version: int) -> None:
        """Writes the trainer's weights as they are now, for `send_kept`."""
        folder = self._new_folder(".versions")
        if self._is_builtin:
            frozen = self._frozen
            every = plain_tensors(self._engine, merged=not self._policy.lora)
            self._write(((name, tensor) for name, tensor in every if name not in frozen), folder)
        else:
            self._write(self._tensors(), folder)
        self.versions[version] = folder

    def send_kept(self, folder: Path, world: World) -> None:
        """One of `versions`. It touches no engine, and is collective over `world`, so it suits another thread."""

        def read() -> Iterator[tuple[str, Tensor]]:
            yield from self._frozen.items()
            for file in sorted(folder.glob("*.safetensors")):
                yield from load_file(file).items()

        if self._is_builtin:
            world.on_each(lambda: self._sampler.load_tensors(read()))
        else:
            self._sampler.load_folder(folder, world)

    @cached_property
    def _frozen(self) -> dict[str, Tensor]:
        """What LoRA leaves as it is. For the built-in sampler that stays in memory, and only the rest goes to disk."""
        if not self._policy.lora:
            return {}
        blocks = tuple(f"{block}." for block in self._policy.blocks)
        trained = (name for name, weight in self._policy.model.named_parameters() if weight.requires_grad)
        # Outside the blocks, an adapter and trained token rows come merged into their weights.
        trains_only_blocks = all(name.startswith(blocks) for name in trained)
        return {
            name: tensor.clone() if self._engine.setup.gathers else tensor
            for name, tensor in plain_tensors(self._engine, merged=False)
            if not lora.is_adapter(name) and (trains_only_blocks or name.startswith(blocks))
        }

    def drop(self, versions: Iterable[int]) -> None:
        """Not collective."""
        for version in list(versions):
            self._remove(self.versions.pop(version))

    def clear(self) -> None:
        """Not collective. Removes every folder, with those that a killed run has left."""
        self.versions.clear()
        if self._folder:
            self._remove(self._folder / ".sampler")
            self._remove(self._folder / ".versions")

    def save_into(self, checkpoint: Path, versions: Iterable[int]) -> list[Path]:
        """Returns the files that this rank has written."""
        links = [(self.versions[version], self._folder_in(checkpoint) / f"version_{version}") for version in versions]
        files = self._world.on_main(lambda: [file for source, target in links for file in _link(source, target)])
        return files if self._world.is_main else []

    def restore_from(self, checkpoint: Path) -> None:
        self.drop(self.versions)
        for source in self._world.on_main(lambda: sorted(self._folder_in(checkpoint).glob("version_*"))):
            folder = self._new_folder(".versions")
            self._world.on_main(lambda: _link(source, folder))  # noqa: B023 (called at once)
            self.versions[int(source.name.removeprefix("version_"))] = folder

    def _folder_in(self, checkpoint: Path) -> Path:
        """Named by its form, as the versions that another kind of sampler has left are of no use."""
        if self._is_builtin:
            form = "builtin-adapter" if self._policy.lora else "builtin-model"
        else:
            form = "server-adapter" if self._is_adapter else "server-model"
        return checkpoint / "sampler" / form

    def _new_folder(self, parent: str) -> Path:
        """Samplers and NFS clients both cache by name."""
        assert self._folder
        return (self._folder / parent).resolve() / self._world.on_main(lambda: f"dsrlhf-{uuid4().hex[:12]}")

    def _remove(self, folder: Path) -> None:
        if self._world.is_main:
            shutil.rmtree(folder, ignore_errors=True)


def _link(source: Path, target: Path) -> list[Path]:
    """A copy that takes no space, where the file system has hard links."""
    with writing(target):
        target.mkdir(parents=True)
        for file in source.iterdir():
            try:
                os.link(file, target / file.name)
            except OSError:
                shutil.copyfile(file, target / file.name)
        return sorted(target.iterdir())
