"""One tokenised sequence, and several of them packed into a row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsrlhf.data.prefixes import SharedPrefixes


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: NDArray[np.int32]  # [length]
    loss_mask: NDArray[np.bool_]  # [length]; true for the tokens that the model is to predict, never the first

    @classmethod
    def of(
        cls, ids: Sequence[int] | NDArray[np.int32], loss_mask: Sequence[bool] | NDArray[np.bool_] | None = None
    ) -> "Tokens":
        mask = np.zeros(len(ids), bool) if loss_mask is None else np.array(loss_mask, bool)
        mask[:1] = False  # nothing precedes it to predict it from
        return cls(np.array(ids, np.int32), mask)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def loss_count(self) -> int:
        return int(self.loss_mask.sum())

    def first(self, count: int) -> "Tokens":
        return Tokens(self.ids[:count], self.loss_mask[:count])


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """Sequences end to end, without padding.

    Whatever is computed per loss token (a log-prob, a value) has one entry for each, in order, and is read from the
    position just before that token.
    """

    indices: list[int]  # [sequences]; where each stands in the global batch
    lengths: list[int]  # [sequences]
    loss_counts: list[int]  # [sequences]
    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]; from 0 in each sequence
    boundaries: Tensor  # [sequences + 1], int32; where each sequence starts, and the total
    loss_positions: Tensor  # [loss tokens]; the position before each
    shared: SharedPrefixes | None = None  # set if sharing the neighbours' common prefixes saves enough tokens

    @classmethod
    def pack(cls, batch: Sequence[Tokens], indices: Sequence[int], device: torch.device) -> "PackedBatch":
        chosen = [batch[index] for index in indices]
        lengths = [len(tokens) for tokens in chosen]

        def tensor(array: NDArray[np.integer], dtype: torch.dtype = torch.long) -> Tensor:
            return torch.as_tensor(array, dtype=dtype).to(device, non_blocking=True)

        return cls(
            indices=list(indices),
            lengths=lengths,
            loss_counts=[tokens.loss_count for tokens in chosen],
            input_ids=tensor(np.concatenate([tokens.ids for tokens in chosen])),
            position_ids=tensor(np.concatenate([np.arange(length) for length in lengths])),
            boundaries=tensor(np.cumsum([0, *lengths]), torch.int32),
            loss_positions=tensor(np.flatnonzero(np.concatenate([tokens.loss_mask for tokens in chosen])) - 1),
            shared=SharedPrefixes.of([tokens.ids for tokens in chosen], device),
        )

    @property
    def targets(self) -> Tensor:
        """[loss tokens]"""
        return self.input_ids[self.loss_positions + 1]

    @property
    def last_positions(self) -> Tensor:
        """[sequences]"""
        return self.boundaries[1:].long() - 1

    def select(self, table: Tensor) -> Tensor:
        """[loss tokens] of this row, from a global batch's right-padded [sequences, most loss tokens]."""
        rows = [table[index, :count] for index, count in zip(self.indices, self.loss_counts, strict=True)]
        return torch.cat(rows).to(self.input_ids.device, non_blocking=True)

    def select_pairs(self, table: Tensor) -> Tensor:
        """This row's entries in a table that has one for each pair of the global batch."""
        return table[[index // 2 for index in self.indices[::2]]].to(self.input_ids.device, non_blocking=True)

    def padded(self, pad_id: int) -> tuple[Tensor, Tensor]:
        """Right-padded ids and their mask, both [sequences, longest]. Indexing by the mask packs them again."""
        mask = torch.arange(max(self.lengths), device=self.input_ids.device) < self.boundaries.diff()[:, None]
        return torch.full_like(mask, pad_id, dtype=torch.long).masked_scatter(mask, self.input_ids), mask
