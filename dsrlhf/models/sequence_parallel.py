"""Ulysses sequence parallelism (Jacobs et al., 2023).

Each rank of a group holds a slice of a packed row. For attention it trades that for the whole row of some heads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from dsrlhf.data.prefixes import rows_at


@dataclass(frozen=True)
class SequenceGroup:
    ranks: dist.ProcessGroup
    rank: int  # within the group
    size: int

    def width(self, tokens: int) -> int:
        """Of each slice. The last ones may be padded."""
        return math.ceil(tokens / self.size)

    def my_slice(self, row: Tensor) -> Tensor:
        width = self.width(len(row))
        padded = pad(row, (*(0, 0) * (row.ndim - 1), 0, width * self.size - len(row)))
        return padded.unflatten(0, (self.size, width))[self.rank]

    def attend(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, tokens: int
    ) -> Tensor:
        """`attention` over the whole row of `tokens`. Tensors are [slice, heads, head size]."""
        repeats = self.size // math.gcd(key.shape[1], self.size)
        if repeats > 1:  # the key heads do not divide among the ranks
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        width = len(query)

        def whole_row(states: Tensor) -> Tensor:
            by_rank = states.unflatten(1, (self.size, -1)).transpose(0, 1)
            return _AllToAll.apply(by_rank, self).flatten(0, 1)[:tokens]

        output = attention(whole_row(query), whole_row(key), whole_row(value))
        by_rank = pad(output, (0, 0, 0, 0, 0, width * self.size - tokens)).unflatten(0, (self.size, width))
        return _AllToAll.apply(by_rank, self).transpose(0, 1).flatten(1, 2)

    def read(self, hidden: Tensor, positions: Tensor, head: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`head` at positions of the row, each computed by the rank that holds it, and known to all."""
        width = len(hidden)
        mine = (positions // width == self.rank).nonzero()[:, 0]
        outputs = head(rows_at(hidden, positions[mine] % width), mine)
        every = outputs.new_zeros(*outputs.shape[:-1], len(positions))
        return _Sum.apply(every.index_copy(-1, mine, outputs), self)

    def sum(self, values: Tensor) -> Tensor:
        return _Sum.apply(values, self)


class _AllToAll(torch.autograd.Function):
    """Entry r of the first dimension goes to rank r. The same exchange takes gradients back."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, group: SequenceGroup) -> Tensor:
        ctx.group = group
        states = states.contiguous()
        received = torch.empty_like(states)
        dist.all_to_all_single(received, states, group=group.ranks)
        return received

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grads[0], ctx.group), None


class _Sum(torch.autograd.Function):
    """Every rank goes on to compute the same loss, so each already has the whole gradient for its own term."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: SequenceGroup) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group.ranks)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
