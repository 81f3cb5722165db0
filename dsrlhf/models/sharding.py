"""Which part of a parameter a rank holds: its own experts, and a ZeRO-3 shard of those.

DeepSpeed has no public functions to read the attributes that it records on a sharded parameter.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, eq=False)
class ExpertGroup:
    """Ranks that have all experts between them, each a run of equal length."""

    ranks: dist.ProcessGroup
    replicas: dist.ProcessGroup  # those with this rank's experts, one from each group. ZeRO shards over them
    rank: int  # within the group
    size: int

    def in_turn(self, own: Tensor) -> Iterator[Tensor]:
        """Collective. Each rank's tensor, one at a time."""
        for rank in range(self.size):
            tensor = own.detach().contiguous() if rank == self.rank else own.new_empty(own.shape)
            dist.broadcast(tensor, group=self.ranks, group_src=rank)
            yield tensor


@dataclass(frozen=True)
class ExpertShare:
    """Marks a parameter that holds only this rank's experts."""

    group: ExpertGroup
    shape: torch.Size  # with all experts
    rounds: int = 1  # how often that goes through the experts, if it is flattened. More than once in LoRA's B

    def own(self, whole: Tensor) -> Tensor:
        part = whole.reshape(self.rounds, self.group.size, -1)[:, self.group.rank]
        return part.reshape(-1, *self.shape[1:]) if self.rounds == 1 else part.reshape(self.shape[0], -1)

    def joined(self, own: Tensor) -> Tensor:
        """Collective."""
        whole = own.new_empty(self.shape)
        parts = whole.view(self.rounds, self.group.size, -1).unbind(1)
        for part, tensor in zip(parts, self.group.in_turn(own), strict=True):
            part.copy_(tensor.view_as(part))
        return whole

    def mark(self, parameter: Tensor) -> None:
        vars(parameter)["expert_share"] = self


def share_of(parameter: Tensor) -> ExpertShare | None:
    return getattr(parameter, "expert_share", None)


def own_experts(parameter: Tensor, whole: Tensor) -> Tensor:
    """Of a tensor that has the parameter's full shape. All of it, unless the parameter has only some experts."""
    share = share_of(parameter)
    return share.own(whole) if share else whole


def with_all_experts(parameter: Tensor, own: Tensor) -> Tensor:
    """Collective. The reverse."""
    share = share_of(parameter)
    return share.joined(own) if share else own


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_shape")


def full_shape(parameter: Tensor) -> torch.Size:
    """Its shape before sharding, with all experts. A sharded parameter's own shape is empty."""
    share = share_of(parameter)
    return share.shape if share else torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def stored_part(parameter: Tensor) -> Tensor:
    """What this rank keeps of it: the flat shard, padding included, or all of one that is not sharded."""
    return getattr(parameter, "ds_tensor", parameter).detach()
