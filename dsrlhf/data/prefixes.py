"""In a causal model, equal prefixes have equal states. So each is computed once, and its sequences are kept together.

In lexicographic order, a sequence has as much in common with the one before it as with any earlier one. That order is
all that is needed of a prefix tree.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsrlhf.data.image_tokens import is_within_an_image

Ids = NDArray[np.int32]
Keys = NDArray[np.integer]  # ids, or `Sequence.prefix_keys`
Places = NDArray[np.int64]

_LEAST_SHARE = 1 / 16  # of a sequence. A shorter prefix saves less than gathering its keys costs
_GATHERED = 4  # the keys that one call of attention gathers, as a multiple of the micro-batch's tokens
STRETCH = 8  # a micro-batch may pass the token budget until it is this many times the prefix that a cut would repeat


def common_length(one: Keys, other: Keys) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    length = int(differing[0]) if len(differing) else length
    ids = [keys[: length + 1].astype(np.int32, copy=False) for keys in (one, other)]
    while any(is_within_an_image(each, length) for each in ids):  # whose tokens may attend both ways
        length -= 1
    return length


def lexicographic_order(sequences: list[Keys]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def _shared_length(before: Keys, ids: Keys) -> int:
    length = common_length(before, ids)
    return length if length >= max(2, _LEAST_SHARE * len(ids)) else 0


def on_device(array: NDArray[np.integer], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    return torch.as_tensor(array, dtype=dtype).to(device, non_blocking=True)


def rows_at(states: Tensor, places: Tensor) -> Tensor:
    """For places that repeat: on each device, the form whose backward pass adds in a fixed order."""
    return states.index_select(0, places) if states.is_cpu else states[places]


@dataclass(frozen=True, eq=False)
class Segments:
    """The sequences of one call of attention. Each has keys for all its tokens, and queries for the last ones."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_starts: Tensor  # [sequences + 1], int32; with the total
    key_starts: Tensor
    key_places: Tensor | None = None  # [keys]; None where they are the queries' own, at the start of the row

    @classmethod
    def whole(cls, lengths: list[int], device: torch.device) -> Self:
        starts = _starts(lengths, device)
        return cls(lengths, lengths, starts, starts)

    @classmethod
    def gathered(cls, query_lengths: list[int], key_places: list[Places], device: torch.device) -> Self:
        key_lengths = list(map(len, key_places))
        places = on_device(np.concatenate(key_places), device)
        return cls(query_lengths, key_lengths, _starts(query_lengths, device), _starts(key_lengths, device), places)

    @classmethod
    def in_calls(
        cls, query_lengths: list[int], key_places: list[Places], tokens: int, device: torch.device
    ) -> list[Self]:
        """As many as keep the gathered keys in proportion to a pass over that many `tokens`."""
        chunks = chunks_within(list(map(len, key_places)), _GATHERED * tokens)
        return [cls.gathered(query_lengths[chunk], key_places[chunk], device) for chunk in chunks]


def _starts(lengths: list[int], device: torch.device) -> Tensor:
    return on_device(np.cumsum([0, *lengths]), device, torch.int32)


def chunks_within(sizes: list[int], limit: int) -> list[slice]:
    """Of neighbours whose sizes add up to no more than that, or of one alone."""
    starts: list[int] = []
    load = 0
    for index, size in enumerate(sizes):
        if not starts or load + size > limit:
            starts.append(index)
            load = 0
        load += size
    return [slice(start, end) for start, end in pairwise([*starts, len(sizes)])]


@dataclass(frozen=True, eq=False)
class SharedPrefixes:
    """The distinct tokens of a packed row: first the sequences that borrow nothing, then what the others add."""

    firsts: Tensor  # [distinct tokens]; a position of the row that holds each
    sources: Tensor  # [tokens]; which distinct token each position of the row holds
    segments: list[Segments]  # whose queries are the distinct tokens, in order

    @classmethod
    def of(cls, sequences: list[Keys], device: torch.device) -> Self | None:
        order = lexicographic_order(sequences)
        lenders = {index: before for before, index in pairwise(order)}
        shared = {index: _shared_length(sequences[before], sequences[index]) for index, before in lenders.items()}
        roots = [index for index in range(len(sequences)) if not shared.get(index)]
        branches = [index for index in order if shared.get(index)]
        if not branches:
            return None

        sources: dict[int, Places] = {}
        count = 0
        for index in roots + branches:
            borrowed = shared.get(index, 0)
            own = count + np.arange(len(sequences[index]) - borrowed)
            count += len(own)
            sources[index] = np.concatenate([sources[lenders[index]][:borrowed], own]) if borrowed else own

        segments = [Segments.whole([len(sequences[index]) for index in roots], device)]
        adding = [index for index in branches if shared[index] < len(sequences[index])]
        added = [len(sequences[index]) - shared[index] for index in adding]
        segments += Segments.in_calls(added, [sources[index] for index in adding], count, device)

        every = np.concatenate([sources[index] for index in range(len(sequences))])
        firsts = np.empty(count, np.int64)
        firsts[every] = np.arange(len(every))
        return cls(on_device(firsts, device), on_device(every, device), segments)

    def distinct(self, row: Tensor) -> Tensor:
        return row.index_select(0, self.firsts)

    def whole(self, distinct: Tensor) -> Tensor:
        return rows_at(distinct, self.sources)


class Bundle(NamedTuple):
    """Items that are to share a micro-batch."""

    items: list[int]
    tokens: int


class PrefixTree:
    """Of a batch's items. An item is one sequence, or several that stay together, such as a preference pair."""

    def __init__(self, items: list[list[Keys]], saving: float = 1.0) -> None:
        """`saving` is how much of a token's cost sharing spares."""

        def saved(before: Keys, ids: Keys) -> int:
            return int(saving * _shared_length(before, ids))

        items = [[item[index] for index in lexicographic_order(item)] for item in items]
        self.sizes = [sum(map(len, item)) - sum(saved(*pair) for pair in pairwise(item)) for item in items]
        self._order = lexicographic_order([item[0] for item in items])
        # By each item but the first, in that order, if it stays with the one before.
        self._saved = [saved(items[before][0], items[index][0]) for before, index in pairwise(self._order)]
        self.tokens = sum(self.sizes) - sum(self._saved)

    def bundles(self, budget: int, ceiling: float, ranks: int) -> list[Bundle]:
        """Joins neighbours, from the longest prefix down, so a cut falls where it repeats the least.

        Only for a long prefix does a bundle pass the budget, and never the `ceiling`.
        """
        of_rank = math.ceil(self.tokens / ranks)
        # With half an item to spare, or whole items would leave a remainder that takes a further micro-batch.
        even_load = of_rank / math.ceil(of_rank / budget) + self.tokens / len(self.sizes) / 2
        # A bundle is a range of the order. These hold at both of its ends.
        other_end = list(range(len(self._order)))
        tokens = [self.sizes[item] for item in self._order]
        # Prefixes of about one length are joined from left to right, which fills each bundle before the next begins.
        for left in sorted(range(len(self._saved)), key=lambda place: -(self._saved[place] ** 2).bit_length()):
            saved = self._saved[left]
            joined = tokens[left] + tokens[left + 1] - saved
            usual = min(budget, saved + even_load)
            stretched = min(ceiling, STRETCH * saved, saved + of_rank)
            if saved and joined <= max(usual, stretched):
                first, last = other_end[left], other_end[left + 1]
                other_end[first], other_end[last] = last, first
                tokens[first] = tokens[last] = joined

        bundles = []
        first = 0
        while first < len(self._order):
            bundles.append(Bundle(sorted(self._order[first : other_end[first] + 1]), tokens[first]))
            first = other_end[first] + 1
        return sorted(bundles)
