"""Sequences that open alike, such as a pair or a prompt's responses, so that their opening is computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsrlhf.data.batching import plan_micro_batches

Ids = NDArray[np.int32]
LEAST_SAVING = 0.1  # of a row's tokens; less does not pay for the copying around attention
_LEAST_SHARED = 0.25  # of a sequence's tokens, for it to be kept with the one before
_SHARED_COST = 0.25  # of a token's memory, for one that passes only through attention


def common_length(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


@dataclass(frozen=True, eq=False)
class SharedPrefixes:
    """In a causal model, equal openings have equal states. All layers but attention then need only the first."""

    firsts: Tensor  # [distinct tokens]; each one's first place in the row
    sources: Tensor  # [tokens]; which distinct token each place of the row is

    @classmethod
    def of(cls, sequences: Sequence[Ids], device: torch.device) -> Self | None:
        sources: list[NDArray[np.int64]] = []
        count = 0
        for index, ids in enumerate(sequences):
            shared = common_length(sequences[index - 1], ids) if index else 0
            own = count + np.arange(len(ids) - shared)
            count += len(own)
            sources.append(np.concatenate([sources[-1][:shared], own]) if shared else own)
        every = np.concatenate(sources)
        if count > (1 - LEAST_SAVING) * len(every):
            return None
        firsts = np.unique(every, return_index=True)[1]
        return cls(*(torch.as_tensor(array).to(device, non_blocking=True) for array in (firsts, every)))

    def distinct(self, row: Tensor) -> Tensor:
        return row.index_select(0, self.firsts)

    def whole(self, distinct: Tensor) -> Tensor:
        # On each device, the form whose backward pass adds in a fixed order.
        return distinct.index_select(0, self.sources) if distinct.is_cpu else distinct[self.sources]


def plan_with_shared_openings(
    openings: Sequence[Ids], sizes: Sequence[int], budget: int, ranks: int
) -> list[list[list[int]]]:
    """As `plan_micro_batches`, but neighbours that open alike stay together."""
    costs = _costs_after_neighbour(openings, sizes)
    runs = runs_that_open_alike(openings, sizes, min(budget, math.ceil(sum(costs) / ranks)))
    plan = plan_micro_batches([sizes[run[0]] + sum(costs[item] for item in run[1:]) for run in runs], budget, ranks)
    return [[[item for run in members for item in runs[run]] for members in share] for share in plan]


def runs_that_open_alike(openings: Sequence[Ids], sizes: Sequence[int], most_tokens: int) -> list[list[int]]:
    """Item numbers, in runs of neighbours that should share a micro-batch."""
    runs: list[list[int]] = []
    load = 0
    for item, (size, cost) in enumerate(zip(sizes, _costs_after_neighbour(openings, sizes), strict=True)):
        if cost == size or load + cost > most_tokens:
            runs.append([])
            load, cost = 0, size
        runs[-1].append(item)
        load += cost
    return runs


def _costs_after_neighbour(openings: Sequence[Ids], sizes: Sequence[int]) -> list[int]:
    """What each item takes of the token budget, if it follows the one before it in a micro-batch."""
    shared = [common_length(openings[item - 1], ids) if item else 0 for item, ids in enumerate(openings)]
    return [
        size - math.ceil((1 - _SHARED_COST) * length) * (length >= _LEAST_SHARED * len(ids))
        for ids, size, length in zip(openings, sizes, shared, strict=True)
    ]
