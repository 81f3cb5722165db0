"""Stands between transformers and a checkpoint's files, to leave out other ranks' experts or to mend FP8 scales."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any
from unittest.mock import patch

from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils

_NUMBERED_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_SCALES = "_scale_inv"


def expert_number(name: str) -> int | None:
    """Of a tensor in a checkpoint that stores each expert by itself."""
    found = _NUMBERED_EXPERT.search(name)
    return int(found[0]) if found else None


def renumbered(name: str, first: int) -> str:
    return _NUMBERED_EXPERT.sub(lambda number: str(first + int(number[0])), name)


@dataclass(frozen=True)
class _Stored:
    """A tensor that is yet to be read, as transformers knows those of safetensors."""

    original: Any
    read: Callable[[], Tensor]

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.read()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


@dataclass(frozen=True, eq=False)
class _File:
    tensors: dict[str, Any]

    def keys(self) -> list[str]:
        return list(self.tensors)

    def get_slice(self, name: str) -> Any:
        return self.tensors[name]

    def __exit__(self, *_: object) -> None:
        """The file closes once nothing refers to its tensors."""


@contextmanager
def _opening(open_file: Callable[..., _File]) -> Iterator[None]:
    """`from_pretrained` has no argument for this, so it takes the place of the name that it opens files by."""
    with patch.object(modeling_utils, "safe_open", open_file):
        yield


@contextmanager
def reading_only(experts: range, count: int) -> Iterator[None]:
    """`from_pretrained` then sees only those of `count` experts, and holds one weight at a time that it has not set."""

    def open_file(path: str, **_: Any) -> _File:
        file = safe_open(path, "pt", backend="pread")  # the pages of a mapped file stay until all files are read
        tensors: dict[str, Any] = {}
        for name in file.keys():  # noqa: SIM118
            stored = file.get_slice(name)
            shape = stored.get_shape()
            if (number := expert_number(name)) is not None:
                tensors |= {name: stored} if number in experts else {}
            elif shape[:1] == [count] and (len(shape) > 2 or ".experts." in name):
                tensors[name] = _Stored(stored, partial(stored.__getitem__, slice(experts.start, experts.stop)))
            else:
                tensors[name] = stored
        return _File(tensors)

    with _opening(open_file), patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # its threads would read ahead
        yield


@contextmanager
def with_even_scales(block: Sequence[int]) -> Iterator[None]:
    """For FP8 in blocks of that size. transformers takes the size from the number of scales instead.

    That is wrong where the last block is cut short, as in DeepSeek-V3's 576 rows. So such a weight gets more scales.
    """
    opener = modeling_utils.safe_open
    every: dict[str, Any] = {}  # scales may lie in another file than their weight

    def read(name: str) -> Tensor:
        scales: Tensor = every[name][...]
        shape = every[name.removesuffix(_SCALES)].get_shape()
        for dim in (-2, -1) if scales.ndim > 1 else ():
            if shape[dim] % block[dim] and 1 < scales.shape[dim] == math.ceil(shape[dim] / block[dim]):
                step = math.gcd(shape[dim], block[dim])
                scales = scales.repeat_interleave(block[dim] // step, dim).narrow(dim, 0, shape[dim] // step)
        return scales

    def open_file(path: str, **options: Any) -> _File:
        file = opener(path, **options)
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        every.update(tensors)
        scales = (name for name in tensors if name.endswith(f".weight{_SCALES}"))
        return _File(tensors | {name: _Stored(tensors[name], partial(read, name)) for name in scales})

    with _opening(open_file):
        yield
