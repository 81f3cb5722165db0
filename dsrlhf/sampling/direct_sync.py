"""Weights from the shards straight to servers, a block at a time, with no file and no copy in host memory.

Each block is gathered by all ranks, and so only the trainer's thread can send. For a sampler that lags, each rank keeps
a copy of its own shards of what trains. Those are written only into a checkpoint.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from dsrlhf.engine.engine import Engine
from dsrlhf.engine.export import checkpoint_blocks, consume_on_main, trained_tensors
from dsrlhf.files import writing
from dsrlhf.models.model_folder import Stream, save_weights
from dsrlhf.models.policy import Policy
from dsrlhf.models.sharding import stored_part
from dsrlhf.sampling.server import ServerSampler

Shards = dict[str, Tensor]  # by the parameter's name
_IN_A_CHECKPOINT = Path("sampler", "trained")


class DirectSync:
    """Methods are collective, unless they say otherwise. They are those of `WeightSync`."""

    def __init__(self, engine: Engine[Policy], sampler: ServerSampler) -> None:
        self._engine = engine
        self._sampler = sampler
        self._trained = {name: each for name, each in engine.network.model.named_parameters() if each.requires_grad}
        self.versions: dict[int, Shards] = {}  # by the steps that they were trained for

    def send(self) -> None:
        self._sampler.load_blocks(checkpoint_blocks(self._engine))

    def keep(self, version: int) -> None:
        self.versions[version] = {name: stored_part(weight).clone() for name, weight in self._trained.items()}

    def send_version(self, version: int) -> None:
        with self._swapped_in(version):
            self.send()

    @contextmanager
    def _swapped_in(self, version: int) -> Iterator[None]:
        shards = self.versions[version]

        def swap() -> None:
            self._engine.release()
            for name, weight in self._trained.items():
                held = stored_part(weight).clone()
                stored_part(weight).copy_(shards[name])
                shards[name] = held

        swap()
        try:
            yield
        finally:
            swap()

    def drop(self, versions: Iterable[int]) -> None:
        """Not collective."""
        for version in list(versions):
            del self.versions[version]

    def save_into(self, checkpoint: Path, versions: Iterable[int]) -> list[Path]:
        """Returns the files that this rank has written."""
        written: list[Path] = []
        for version in versions:
            folder = checkpoint / _IN_A_CHECKPOINT / f"version_{version}"

            def write(stream: Stream, folder: Path = folder) -> None:
                with writing(folder):
                    folder.mkdir(parents=True)
                    save_weights(stream, folder)
                    written.extend(sorted(folder.iterdir()))

            with self._swapped_in(version):
                consume_on_main(self._engine.world, trained_tensors(self._engine), write)
        return written

    def restore_from(self, checkpoint: Path) -> None:
        engine = self._engine
        self.versions.clear()
        for folder in engine.world.on_main(lambda: sorted((checkpoint / _IN_A_CHECKPOINT).glob("version_*"))):
            shards = self.versions[int(folder.name.removeprefix("version_"))] = {}
            for path in folder.glob("*.safetensors"):
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        weight = self._trained[name]
                        shard = engine.mesh.shard_of(file.get_tensor(name), weight)
                        shards[name] = shard.to(stored_part(weight), copy=True)
