"""An endless order of rows in which each of several data sets has a set share."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Mixture:
    """The data sets lie end to end. Each goes through its own rows before it repeats any.

    A set with the share p has its j-th turn at the time (j + 1/2) / p. So every batch has each set's share to within
    a row or two, and any stretch of the order follows from its place alone.
    """

    sizes: list[int]
    weights: list[float]
    seed: int
    shuffle: bool = True
    _orders: dict[int, tuple[int, NDArray[np.int64]]] = field(default_factory=dict)  # by set: its latest epoch's

    @cached_property
    def shares(self) -> dict[int, Fraction]:
        """By set, of those that have any."""
        total = sum(map(Fraction, self.weights))
        return {index: Fraction(weight) / total for index, weight in enumerate(self.weights) if weight}

    @property
    def epoch_rows(self) -> int:
        return sum(self.sizes[index] for index in self.shares)

    def rows(self, start: int, count: int) -> list[int]:
        """Those at the places from `start` on."""
        time = max(start - len(self.shares), 0)  # fewer than `start` turns lie before it
        turns = {index: math.floor(time * share + Fraction(1, 2)) for index, share in self.shares.items()}
        rows = []
        for place in range(sum(turns.values()), start + count):
            index = min(turns, key=lambda index: (turns[index] + Fraction(1, 2)) / self.shares[index])
            if place >= start:
                rows.append(self._row(index, turns[index]))
            turns[index] += 1
        return rows

    def random_rows(self, random: np.random.Generator, count: int) -> list[int]:
        sets = random.choice(list(self.shares), count, p=[float(share) for share in self.shares.values()])
        return [sum(self.sizes[:index]) + int(random.integers(self.sizes[index])) for index in sets]

    def _row(self, index: int, turn: int) -> int:
        epoch, place = divmod(turn, self.sizes[index])
        first_row = sum(self.sizes[:index])
        if not self.shuffle:
            return first_row + place
        if index not in self._orders or self._orders[index][0] != epoch:
            random = np.random.default_rng([self.seed, epoch, 2, index])
            self._orders[index] = epoch, random.permutation(self.sizes[index])
        return first_row + int(self._orders[index][1][place])
