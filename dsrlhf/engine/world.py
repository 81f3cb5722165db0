"""The ranks of a job, and the few collectives that code outside the engine needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dsrlhf.errors import DsrlhfError

T = TypeVar("T")
OWN_GROUP = "dsrlhf"


@dataclass(frozen=True)
class World:
    """Every rank holds the same batch and reaches the same decisions; only the heavy work is divided."""

    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None  # reaches the other ranks without a collective
    timeout: timedelta | None = None  # of a collective

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. One rank's DsrlhfError is raised on all, so that none is left waiting."""
        outcome: T | DsrlhfError
        try:
            outcome = work()
        except DsrlhfError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, DsrlhfError):
                raise result
            results.append(result)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0's result, on every rank."""
        return self.on_each(lambda: [work()] if self.is_main else [])[0][0]

    def neighbours(self, size: int) -> dist.ProcessGroup:
        """This rank's group, when the job is cut into runs of `size` ranks. Collective the first time."""
        return _subgroup(size, self.timeout)

    def interleave(self, shares: Sequence[Sequence[T]]) -> list[T]:
        """Undo `items[rank::size]`."""
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]


@cache
def _subgroup(size: int, timeout: timedelta | None) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_subgroups(size, timeout=timeout, group_desc=OWN_GROUP)[0]
    return group
