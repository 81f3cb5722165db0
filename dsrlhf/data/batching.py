"""Which rows make a step's batch, and how a batch is split into micro-batches over the ranks."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BatchOrder:
    """A function of the seed and the step. Each row comes once per epoch, so an epoch's last batch may be short."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def total_steps(self, max_steps: int | None, total_epochs: int | None) -> int:
        limits = (max_steps, total_epochs and total_epochs * self.steps_per_epoch)
        return min(limit for limit in limits if limit)

    def batch(self, step: int) -> list[int]:
        """The row numbers of `step` (from 1)."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        order = _permutation(self.rows, self.seed, epoch) if self.shuffle else range(self.rows)
        return [int(row) for row in order[position * self.batch_size : (position + 1) * self.batch_size]]


@lru_cache(maxsize=1)
def _permutation(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def plan_micro_batches(sizes: Sequence[int], budget: int, ranks: int, padded: bool = False) -> list[list[list[int]]]:
    """Item numbers by rank and micro-batch.

    Every rank gets the same number of micro-batches; some may be empty. Each is within the token budget unless it is
    a single item. With `padded`, a micro-batch costs its longest item times its item count.
    """
    longest_first = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    bins = (_by_similar_length if padded else _by_equal_load)(longest_first, sizes, budget, ranks)
    bins += [[] for _ in range(-len(bins) % ranks)]
    # ZeRO-3 ranks advance in lockstep, so micro-batches that run at the same time should be alike in size.
    bins.sort(key=lambda items: -sum(sizes[item] for item in items))
    return [bins[rank::ranks] for rank in range(ranks)]


def _by_equal_load(longest_first: list[int], sizes: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    rounds = math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks))
    while True:
        bins: list[list[int]] = [[] for _ in range(rounds * ranks)]
        loads = [(0, index) for index in range(len(bins))]
        for item in longest_first:
            load, index = loads[0]
            if load and load + sizes[item] > budget:
                break
            bins[index].append(item)
            heapq.heapreplace(loads, (load + sizes[item], index))
        else:
            return bins
        rounds += max(1, rounds // 20)


def _by_similar_length(longest_first: list[int], sizes: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    most_items = math.ceil(len(sizes) / ranks)
    bins: list[list[int]] = []
    for item in longest_first:
        if not bins or len(bins[-1]) == most_items or (len(bins[-1]) + 1) * sizes[bins[-1][0]] > budget:
            bins.append([])
        bins[-1].append(item)
    return bins
