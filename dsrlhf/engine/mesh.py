"""How the ranks divide a model's work and its weights. Nothing else derives a rank's part from its number."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from deepspeed import zero
from torch import Tensor, nn

from dsrlhf.engine.expert_parallel import expert_group
from dsrlhf.engine.world import World
from dsrlhf.models.sequence_parallel import SequenceGroup
from dsrlhf.models.sharding import ExpertGroup, is_sharded, own_experts, share_of, stored_part


@dataclass(frozen=True)
class Mesh:
    """Neighbouring ranks form a sequence group, which works on the same micro-batches. The groups divide the data.

    ZeRO shards the weights over all ranks. In an expert group, again of neighbours, each rank has other experts, and
    ZeRO shards those over the ranks that have the same.
    """

    world: World
    sequence: SequenceGroup | None = None  # None where each rank runs whole sequences
    experts: ExpertGroup | None = None  # None where each rank runs all experts

    @classmethod
    def of(cls, world: World, sequence_size: int, expert_size: int) -> Self:
        """Collective."""
        sequence = None
        if sequence_size > 1:
            sequence = SequenceGroup(world.neighbours(sequence_size), world.rank % sequence_size, sequence_size)
        return cls(world, sequence, expert_group(expert_size) if expert_size > 1 else None)

    def with_whole_sequences(self) -> Self:
        """For a model that cannot split them."""
        return replace(self, sequence=None)

    @property
    def sequence_size(self) -> int:
        return self.sequence.size if self.sequence else 1

    @property
    def sequence_rank(self) -> int:
        return self.sequence.rank if self.sequence else 0

    @property
    def data_size(self) -> int:
        return self.world.size // self.sequence_size

    @property
    def data_rank(self) -> int:
        return self.world.rank // self.sequence_size

    @contextmanager
    def full_tensors(self, parameters: Iterable[nn.Parameter], write: bool = False) -> Iterator[None]:
        """Collective. They are whole within it, by one gather, but for other ranks' experts.

        With `write`, changes go into the shards. Every rank must make the same, each to its own experts.
        """
        with zero.GatheredParameters(list(parameters), modifier_rank=0 if write else None):
            yield

    def shard_of(self, full: Tensor, parameter: nn.Parameter) -> Tensor:
        """What this rank would keep of a tensor that has the parameter's full shape."""
        if not is_sharded(parameter):
            return full
        share = share_of(parameter)
        place = self.world.rank // (share.group.size if share else 1)
        size = len(stored_part(parameter))
        shard = own_experts(parameter, full).flatten()[place * size : (place + 1) * size]
        return nn.functional.pad(shard, (0, size - len(shard)))
