"""What the user's code keeps between calls, where several workers each have a copy of it.

It is found by looking at the globals of the user's modules, and at the source of the environment's class.
"""

import ast
import gc
import inspect
import io
import os
import pickle
import random
import sys
import textwrap
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import _lru_cache_wrapper, lru_cache
from itertools import islice, takewhile
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy.random

from dsrlhf.user_code import USER_PREFIX, is_library, seed_libraries

_DEEPEST = 4  # levels of containers and attributes that are looked into
_WIDEST = 100  # entries of each


class ModuleState:
    """The globals of the user's own modules: those that are not installed."""

    def __init__(self, last_of_ours: str, copies: Mapping[str, object]) -> None:
        """`last_of_ours` is the module that was imported just before the user's code. `copies` stand for a script's."""
        self._last_of_ours = last_of_ours
        self._copies = copies
        self._modules = {**_users_modules(last_of_ours), **copies}
        walk = _Walk(self._modules)
        walk.globals()
        self._generators = walk.generators
        self._seen = _Walk(self._modules, self._generators).globals()
        self._has_reset = False
        self._folder = Path.cwd()

    def moved_on(self, read_in_turns: Collection[str]) -> str | None:
        """After a `reset`: a global by which the next may give another task, or "". None if only the next can tell.

        One that the turns go on to read is the episode's state, for which episodes must not share a worker.
        """
        walk = _Walk({**_users_modules(self._last_of_ours), **self._copies}, self._generators)
        before, self._seen = self._seen, walk.globals()
        is_first, self._has_reset = not self._has_reset, True
        changed = [name for name, value in before.items() if value is not None and self._seen.get(name) != value]
        changed = [name for name in changed if name.rpartition(".")[2] not in read_in_turns]
        has_loaded = any(isinstance(value, tuple) and before.get(name) is None for name, value in self._seen.items())
        return next(iter(walk.iterators + changed), None if is_first and has_loaded else "")

    def begin_episode(self, seed: int) -> None:
        """Each worker's copy of a generator would give the same draws, and go on from whichever episodes it served."""
        os.chdir(self._folder)
        seed_libraries(seed)
        _seed_all(self._generators.values(), seed, "module")

    def seed_instance(self, instance: Any, seed: int) -> None:
        """TRL resets one instance again and again. A new one would repeat the first draws of what `__init__` seeds."""
        walk = _Walk(self._modules, self._generators)
        walk.summary(instance, "", 2)
        _seed_all(walk.generators.values(), seed, "instance")

    def save(self) -> tuple[Path, list[tuple[Any, Any]]]:
        """The current folder and the generators, which belong to the episode."""
        generators = [random, numpy.random, *self._generators.values()]
        if torch := sys.modules.get("torch"):
            generators.append(torch.default_generator)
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


class _Walk:
    """Through the user's values. It notes the iterators that it meets, and the generators that are not yet seeded."""

    def __init__(self, modules: Mapping[str, object], seeded: Collection[int] = ()) -> None:
        self._modules = modules
        self._seeded = seeded
        self.generators: dict[int, Any] = {}
        self.iterators: list[str] = []

    def globals(self) -> dict[str, Any]:
        summaries = {}
        for module_name, module in self._modules.items():
            for name, value in vars(module).copy().items():
                if not name.startswith("__"):
                    key = f"{module_name.removeprefix(USER_PREFIX)}.{name}"
                    summaries[key] = self.summary(value, name, _DEEPEST)
                    if self._has_cached(value):
                        summaries[f"{key}()"] = self.summary(value(), name, _DEEPEST)
        return summaries

    def summary(self, value: Any, name: str, depth: int) -> Any:
        """Plain values that change when `value` does. A tuple for what can change in place."""
        kind = type(value)  # isinstance would run a proxy's code
        if kind in (type(None), bool, int, str, bytes):
            return value
        if kind is float:
            return repr(value)
        if _is_generator(kind):
            if id(value) in self._seeded:
                return "generator"
            self.generators[id(value)] = value
            return (pickle.dumps(_state_of(value)),)
        if issubclass(kind, io.IOBase):
            return _position(value)
        if inspect.isgenerator(value) or (issubclass(kind, Iterator) and not hasattr(kind, "close")):
            self.iterators.append(name)  # a cursor has a `close`
            return "iterator"
        if issubclass(kind, dict | list | tuple | set | deque):
            size, parts = len(value), value.values() if isinstance(value, Mapping) else value
        elif kind is FunctionType and value.__module__ in self._modules:
            closed_over = gc.get_referents(*value.__closure__ or ())
            size, parts = 0, [*closed_over, *(value.__defaults__ or ()), *vars(value).values()]
        elif inspect.isroutine(value):
            size, parts = 0, [getattr(value, "__self__", None)]
        elif (value if issubclass(kind, type) else kind).__module__ in self._modules:
            attributes = [part for key, part in getattr(value, "__dict__", {}).items() if not key.startswith("__")]
            size, parts = 0, attributes
        elif kind.__module__ == "queue" and hasattr(value, "qsize"):
            return (value.qsize(),)
        else:
            return "other"
        return size, [self.summary(part, name, depth - 1) for part in list(islice(parts, _WIDEST)) if depth]

    def _has_cached(self, value: Any) -> bool:
        """Whether it is a loader under `functools.cache` that has run."""
        if type(value) is not _lru_cache_wrapper or value.__module__ not in self._modules:
            return False
        return bool(value.cache_info().currsize) and not inspect.signature(value).parameters


def _users_modules(last_of_ours: str) -> dict[str, ModuleType]:
    """A look at the earlier ones would copy 3 MB of the memory that workers share."""
    names = list(takewhile(last_of_ours.__ne__, reversed(sys.modules)))
    return {name: sys.modules[name] for name in reversed(names) if _is_users(name, sys.modules.get(name))}


def libraries_after(last_of_ours: str) -> list[str]:
    """The installed modules that the user's code has imported, in that order."""
    names = list(takewhile(last_of_ours.__ne__, reversed(sys.modules)))
    return [name for name in reversed(names) if not _is_users(name, sys.modules.get(name))]


def _is_users(name: str, module: ModuleType | None) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return (isinstance(file, str) and is_users_file(file)) or name.startswith(USER_PREFIX)


def is_users_file(file: str) -> bool:
    return not is_library(file) and "-packages" not in file


def _position(file: io.IOBase) -> Any:
    """Of one that is open for reading alone."""
    try:
        return (file.tell(),) if file.seekable() and not file.writable() else "other"
    except ValueError:
        return "other"
    except OSError:  # it is in the middle of `next`, and hides its position
        return object()


def _is_generator(kind: type) -> bool:
    is_torchs = (kind.__module__, kind.__name__) == ("torch._C", "Generator")
    return is_torchs or kind in (random.Random, numpy.random.Generator, numpy.random.RandomState)


def _seed_all(generators: Iterable[Any], seed: int, whose: str) -> None:
    """By their place and not by their state, which differs between workers if the user gave no seed."""
    for place, generator in enumerate(generators):
        own = zlib.crc32(f"{whose} {place}".encode(), seed)
        if isinstance(generator, numpy.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(own)
        else:
            generator.seed(own)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def returns_a_tuple(function: Callable[..., Any]) -> bool:
    annotation = inspect.signature(function).return_annotation
    if "tuple" in str(annotation).lower() or hasattr(annotation, "_fields"):  # a named one
        return True
    return any(isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) for node in _nodes(function))


def returns_a_value(function: Callable[..., Any]) -> bool:
    """True also where its source is not known."""
    nodes = list(_nodes(function))
    return not nodes or any(
        isinstance(node, ast.Lambda) or (isinstance(node, ast.Return) and node.value) for node in nodes
    )


@lru_cache(maxsize=1)
def reset_moves_on(reset: Callable[..., Any] | None) -> bool:
    """Whether `reset` goes on from the instance's last, as by `self.count += 1`. TRL resets one again and again."""
    fresh: set[str] = set()
    for node in sorted(_nodes(reset), key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case (
                ast.AugAssign(target=moved)
                | ast.Call(func=ast.Name(id="next"), args=[moved, *_])
                | ast.Call(func=ast.Attribute(value=moved, attr="pop" | "popleft" | "popitem"))
            ):
                if _attributes(moved) - fresh:
                    return True
            case ast.Assign(targets=targets, value=value):
                assigned = {name for target in targets for name in _attributes(target)}
                if isinstance(value, ast.BinOp) and assigned & _attributes(value) - fresh:
                    return True
                fresh |= assigned
    return False


def names_read_in_turns(kind: type) -> set[str]:
    """The globals that its tools, `step` and `get_reward` name."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    of_turns = (method for name, method in methods if not name.startswith("_") and name != "reset")
    return {node.id for method in of_turns for node in _nodes(method) if isinstance(node, ast.Name)}


def _attributes(expression: ast.AST) -> set[str]:
    """Those of `self` in it."""
    found = (node for node in ast.walk(expression) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if isinstance(node.value, ast.Name) and node.value.id == "self"}


def _nodes(function: Any) -> Iterator[ast.AST]:
    with suppress(OSError, TypeError, SyntaxError):  # it has no source
        yield from ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
