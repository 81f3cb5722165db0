"""The ranks of a job, and the few collectives that code outside the engine needs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dsrlhf.errors import DsrlhfError

T = TypeVar("T")
U = TypeVar("U")
OWN_GROUP = "dsrlhf"
_HEARTBEAT = timedelta(seconds=30)


@dataclass(frozen=True)
class World:
    """Every rank holds the same batch and reaches the same decisions; only the heavy work is divided."""

    rank: int
    size: int
    device: torch.device
    store: dist.Store | None = None  # reaches the other ranks without a collective
    timeout: timedelta | None = None  # of a collective
    group: dist.ProcessGroup | None = None  # None is the default one
    # For long work of one rank's own, within `on_each`. A signal to a run may end it, with Interrupted.
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext

    def for_another_thread(self) -> "World":
        """Collective. The same ranks over the CPU, so that its collectives and this one's may come in any order."""
        group = dist.new_group(backend="gloo", timeout=self.timeout, group_desc=OWN_GROUP) if self.size > 1 else None
        return replace(self, device=torch.device("cpu"), group=group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def gather_rows(self, rows: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Every rank's one-dimensional rows, in rank order, on the CPU. They travel as tensors, and are not pickled."""
        lengths = [len(row) for row in rows]
        mine = torch.cat(list(rows)).to(dtype) if rows else torch.empty(0, dtype=dtype)
        if self.size == 1:
            return list(mine.cpu().split(lengths))
        totals = self._all_gather(torch.tensor([len(lengths), sum(lengths)]), 2).tolist()
        most_rows, most_values = map(max, zip(*totals, strict=True))
        if not most_rows:
            return []
        all_lengths = self._all_gather(torch.tensor(lengths, dtype=torch.long), most_rows)
        all_values = self._all_gather(mine, max(most_values, 1))
        gathered: list[Tensor] = []
        for rank, (count, total) in enumerate(totals):
            if count:
                gathered += all_values[rank, :total].split(all_lengths[rank, :count].tolist())
        return gathered

    def _all_gather(self, values: Tensor, width: int) -> Tensor:
        """[ranks, width], padded with zeros."""
        mine = torch.nn.functional.pad(values, (0, width - len(values))).to(self.device)
        every = mine.new_empty(self.size, width)
        dist.all_gather(list(every), mine, self.group)
        return every.cpu()

    def share(self, count: int) -> range:
        """This rank's indices among `count`. They are contiguous, so a prompt's responses mostly stay on one rank."""
        return range(math.ceil(count * self.rank / self.size), math.ceil(count * (self.rank + 1) / self.size))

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

    def map(self, work: Callable[[U], T], items: Sequence[U]) -> list[T]:
        """Each rank works on its share of the items, and gets all the results in order."""
        shares = self.on_each(lambda: [work(items[index]) for index in self.share(len(items))])
        return [result for share in shares for result in share]

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0's result, on every rank."""
        return self.on_each(lambda: [work()] if self.is_main else [])[0][0]

    def on_main_without_timeout(self, work: Callable[[], T]) -> T:
        """For work that may take longer than a collective may wait. Rank 0 sends the others a heartbeat."""
        if self.size == 1:
            with self.interruptible():
                return work()
        seconds = min(_HEARTBEAT, self.timeout / 4 if self.timeout else _HEARTBEAT).total_seconds()
        with ThreadPool(1) as thread:  # a daemon, so a signal does not wait for it
            result: Any = thread.apply_async(work) if self.is_main else None

            def is_done() -> bool:
                with self.interruptible():
                    result.wait(seconds)
                return bool(result.ready())

            while not self.on_main(is_done):
                pass
            return self.on_main(lambda: result.get())

    def neighbours(self, size: int) -> dist.ProcessGroup:
        """This rank's group, among groups of `size` consecutive ranks. Collective the first time."""
        return _subgroup(size, self.timeout)


@cache
def _subgroup(size: int, timeout: timedelta | None) -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_subgroups(size, timeout=timeout, group_desc=OWN_GROUP)[0]
    return group
