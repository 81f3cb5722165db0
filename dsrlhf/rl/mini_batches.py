"""How a rollout is divided into updates, for the actor and the critic alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dsrlhf.algorithms.losses import aggregation_weights
from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.rl.types import Rollout


@dataclass(frozen=True)
class MiniBatch:
    rows: list[int]  # in the rollout
    sequences: list[Tokens]
    weights: Tensor  # [rows, actions]; each token's in the loss

    def select(self, table: Tensor, packed: PackedBatch) -> Tensor:
        """[tokens] of one of its micro-batches, from the whole rollout's [episodes, actions]."""
        return replace(packed, indices=[self.rows[index] for index in packed.indices]).select(table)


@dataclass(frozen=True)
class MiniBatches:
    size: int | None  # in prompts; None is all of them
    epochs: int
    aggregation: str  # actor.loss_agg_mode
    seed: int
    norm: float = 1.0  # for `seq-mean-token-sum-norm`

    def is_one_update(self, rollout: Rollout) -> bool:
        """Then that update's forward pass sees the weights from before the step, and no other pass need do so."""
        return self.epochs == 1 and (self.size is None or self.size >= rollout.group_count)

    def of(self, rollout: Rollout, step: int) -> Iterator[MiniBatch]:
        """The first epoch takes the groups as they came; later ones reshuffle."""
        count, sequences = rollout.group_count, rollout.sequences
        for epoch in range(self.epochs):
            random = np.random.default_rng([self.seed, step - 1, epoch])
            order = torch.from_numpy(random.permutation(count)) if epoch else torch.arange(count)
            for groups in order.split(self.size or count):
                rows = torch.isin(rollout.groups, groups).nonzero()[:, 0].tolist()
                weights = aggregation_weights(rollout.mask[rows], self.aggregation, self.norm)
                yield MiniBatch(rows, [sequences[row] for row in rows], weights)
