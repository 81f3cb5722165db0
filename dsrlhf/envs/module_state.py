"""What the user's modules keep between calls, where several workers each have a copy of it."""

import inspect
import os
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from dsrlhf.user_code import USER_PREFIX, seed_libraries

_DEEPEST = 4  # levels of containers and attributes that are looked into
_WIDEST = 100  # entries of each
_INSTALLED = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


class ModuleState:
    """The globals of the user's own modules: those that are not installed."""

    def __init__(self) -> None:
        self._generators: dict[int, Any] = {}
        self._iterators: list[str] = []
        self._at_import = self._values()
        self._own = [(generator, _draw(generator)) for generator in self._generators.values()]
        self._folder = Path.cwd()

    def moved_on(self) -> str | None:
        """The name of a global by which a later `reset` may give another task than a worker's first."""
        now = self._values()
        # What was None has been loaded on first use.
        changed = [name for name, value in self._at_import.items() if value is not None and now.get(name) != value]
        return next(iter(self._iterators + changed), None)

    def begin_episode(self, seed: int) -> None:
        """Each worker's copy of a generator would give the same draws, and go on from whichever episodes it served."""
        os.chdir(self._folder)
        seed_libraries(seed)
        for generator, first_draw in self._own:
            _seed(generator, first_draw ^ seed)

    def save(self) -> tuple[Path, list[tuple[Any, Any]]]:
        """The current folder and the generators, which belong to the episode."""
        generators = [random, *(generator for generator, _ in self._own)]
        if numpy := sys.modules.get("numpy.random"):
            generators.append(numpy)
        folder = self._folder
        with suppress(FileNotFoundError):
            folder = Path.cwd()
        return folder, [(generator, _state_of(generator)) for generator in generators]

    def restore(self, saved: tuple[Path, list[tuple[Any, Any]]]) -> None:
        folder, states = saved
        with suppress(FileNotFoundError):
            os.chdir(folder)
        for generator, state in states:
            _set_state(generator, state)

    def _values(self) -> dict[str, Any]:
        modules = {name: module for name, module in sys.modules.copy().items() if _is_users(name, module)}
        return {
            f"{module_name.removeprefix(USER_PREFIX)}.{name}": self._summary(value, name, modules.keys(), _DEEPEST)
            for module_name, module in modules.items()
            for name, value in vars(module).copy().items()
            if not name.startswith("__")
        }

    def _summary(self, value: Any, name: str, modules: Any, depth: int) -> Any:
        """Plain values that change when `value` does. It notes the generators and iterators that it meets."""
        kind = type(value)  # isinstance would run a proxy's code
        if kind in (type(None), bool, int, str, bytes):
            return value
        if kind is float:
            return repr(value)
        if _is_generator(kind):
            self._generators[id(value)] = value
            return "generator"
        if inspect.isgenerator(value) or (issubclass(kind, Iterator) and not hasattr(kind, "close")):
            self._iterators.append(name)  # files and cursors have a `close`
            return "iterator"
        if issubclass(kind, dict | list | tuple | set | deque):
            size, parts = len(value), value.values() if isinstance(value, Mapping) else value
        elif inspect.isroutine(value):
            size, parts = 0, [getattr(value, "__self__", None)]
        elif (value if issubclass(kind, type) else kind).__module__ in modules:
            attributes = [part for key, part in getattr(value, "__dict__", {}).items() if not key.startswith("__")]
            size, parts = 0, attributes
        elif kind.__module__ == "queue":
            return value.qsize()
        else:
            return "other"
        return size, [self._summary(part, name, modules, depth - 1) for part in list(islice(parts, _WIDEST)) if depth]


def _is_users(name: str, module: ModuleType) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    is_own_file = isinstance(file, str) and not file.startswith(_INSTALLED) and "-packages" not in file
    return is_own_file or name.startswith(USER_PREFIX)


def _is_generator(kind: type) -> bool:
    return kind is random.Random or (
        kind.__module__.startswith("numpy.random") and kind.__name__ in ("Generator", "RandomState")
    )


def _draw(generator: Any) -> int:
    return int(generator.random() * 2**32)


def _seed(generator: Any, seed: int) -> None:
    if type(generator).__name__ == "Generator":
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _state_of(generator: Any) -> Any:
    if type(generator).__name__ == "Generator":
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(state, dict):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
