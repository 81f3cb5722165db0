"""Saving and restoring a run's state. A checkpoint gets its name only when it is whole."""

import json
import random
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from dsrlhf.engine.engine import Engine
from dsrlhf.engine.state import load_state, save_state
from dsrlhf.engine.world import World
from dsrlhf.errors import DsrlhfError
from dsrlhf.files import remove_folder, sync, unused_name, writing
from dsrlhf.run.checkpoint_files import MANIFEST, Damaged, Manifest, checkpoint_path, digest, saved_steps
from dsrlhf.run.folder import RunFolder


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """A copy that suits JSON."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It is empty where the checkpoint is from a release without this part."""


class HasFiles(Protocol):
    """State that is too large for JSON."""

    def save_files(self, checkpoint: Path, step: int) -> list[Path]:
        """Collective. Returns what this rank has written."""

    def load_files(self, checkpoint: Path) -> None:
        """Collective. The checkpoint may have none."""


class GlobalRandom:
    """The libraries' global generators. Training draws nothing from them, but a user's reward or model may."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._on_gpu = device.type == "cuda"
        self.reseed(0)

    def reseed(self, attempt: int) -> None:
        seed = (self._seed + attempt * 1_000_003) % 2**63
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        kind, keys, *rest = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": [kind, np.asarray(keys).tolist(), *rest],
            "torch": torch.get_rng_state().numpy().tobytes().hex(),
            "cuda": torch.cuda.get_rng_state().numpy().tobytes().hex() if self._on_gpu else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, keys, gauss = state["python"]
        random.setstate((version, tuple(keys), gauss))
        np.random.set_state(tuple(state["numpy"]))
        torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
        if self._on_gpu and state["cuda"]:
            torch.cuda.set_rng_state(torch.frombuffer(bytearray.fromhex(state["cuda"]), dtype=torch.uint8))


@dataclass(frozen=True)
class Checkpoints:
    """Methods are collective, unless they say otherwise."""

    folder: RunFolder
    world: World
    engines: Mapping[str, Engine[Any]]  # those that train, by role
    others: Sequence[HasFiles] = ()

    def path(self, step: int) -> Path:
        return checkpoint_path(self.folder.path, step)

    @property
    def _critic_base(self) -> str | None:
        if "critic" not in self.engines:
            return None
        path: str = self.engines["critic"].network.source.path
        return str(Path(path).resolve()) if Path(path).is_dir() else path

    def steps(self) -> list[int]:
        """For rank 0 alone."""
        return saved_steps(self.folder.path)

    def save(self, step: int, attempt: int, state: Mapping[str, Any]) -> None:
        """`state` is this rank's, and must suit JSON."""
        world = self.world
        target = self.path(step)
        partial = target.with_name(f".{target.name}.partial")
        states = world.gather(state)

        def begin() -> list[Path]:
            with writing(target):
                for leftover in target.parent.glob(".global_step_*"):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir(parents=True)
                (partial / "state.json").write_text(json.dumps(states))
                # So that the guard's interventions go along if the checkpoint starts a run elsewhere.
                shutil.copyfile(self.folder.journal.events_file, partial / "events.jsonl")
            return [partial / "state.json", partial / "events.jsonl"]

        def seal(files: list[Path]) -> dict[str, str]:
            with writing(target):
                for path in {*files, *(file.parent for file in files)}:
                    sync(path)
                return {file.relative_to(partial).as_posix(): digest(file) for file in files}

        def publish(digests: dict[str, str]) -> None:
            with writing(target):
                manifest = self.folder.manifest(step, attempt, digests)
                sync(replace(manifest, critic_base=self._critic_base).write(partial))
                sync(partial)
                partial.rename(target)
                sync(target.parent)
                self.folder.forget_earlier_settings()

        try:
            common = world.on_main(begin)
            mine = [file for role, engine in self.engines.items() for file in save_state(engine, partial / role)]
            mine += [file for other in self.others for file in other.save_files(partial, step)]
            shares = world.on_each(lambda: seal(mine + common if world.is_main else mine))
            world.on_main(lambda: publish({name: found for share in shares for name, found in share.items()}))
        except DsrlhfError:
            if world.is_main:
                shutil.rmtree(partial, ignore_errors=True)  # gives the space back
            raise

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything. A damaged one is renamed, and so out of the way."""
        path = self.path(step)
        world = self.world

        def look() -> str | None:
            try:
                Manifest.read(path).check(path, world.rank, world.size)
            except Damaged as damaged:
                return str(damaged)
            return None

        def set_aside() -> Path:
            with writing(path):
                return path.rename(unused_name(path.parent, f"damaged_step_{step}"))

        if not (found := next(filter(None, world.on_each(look)), None)):
            return None
        return f"{path} is damaged: {found}. It is now {world.on_main(set_aside).name}."

    def state(self, step: int) -> dict[str, Any]:
        states: list[dict[str, Any]] = json.loads((self.path(step) / "state.json").read_bytes())
        return states[self.world.rank % len(states)]

    def load(self, step: int) -> None:
        for role, engine in self.engines.items():
            load_state(engine, self.path(step) / role)
        for other in self.others:
            other.load_files(self.path(step))
        self.world.gather(None)  # nothing is pruned while a rank still reads it

    def holds_more(self, step: int) -> bool:
        """Whether someone has put files of their own in it. For rank 0 alone."""
        path = self.path(step)
        try:
            own = Manifest.read(path).files.keys() | {MANIFEST}
        except Damaged:
            return False
        return any(file.is_file() and file.relative_to(path).as_posix() not in own for file in path.rglob("*"))

    def remove(self, steps: Collection[int]) -> None:
        """For rank 0 alone."""
        for step in sorted(steps, reverse=True):
            with writing(self.path(step)):
                remove_folder(self.path(step))

    def remove_abandoned(self, after: int, attempt: int) -> None:
        """Those later than `after` from that attempt or an earlier one. For rank 0 alone."""

        def is_abandoned(step: int) -> bool:
            try:
                return step > after and Manifest.read(self.path(step)).attempt <= attempt
            except Damaged:
                return False  # it will be named

        self.remove(list(filter(is_abandoned, self.steps())))
