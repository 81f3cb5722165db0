"""One sequence of tokens, and several packed into a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsrlhf.data.prefixes import Ids, Segments, SharedPrefixes, on_device

# [tokens, mixtures, top k]: the experts that a sampler has sent each token to, in ascending order.
Routing = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Sequence:
    """What a model reads and trains on, flat from the sampler to the loss."""

    ids: Ids  # [length]; negative for the tokens of an image, which they name. See images.py
    loss_mask: NDArray[np.bool_]  # [length]; true for the tokens that the model is to predict, never the first
    # By name, [loss tokens, ...]. An episode's sequences get `sampler_log_probs` and `policy_versions` as they are
    # sampled, and an update adds what its loss reads. Each follows its tokens to every rank and micro-batch.
    per_token: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    routing: Routing | None = None  # of all tokens but the last, which no sampler reads. A policy then replays it

    def __post_init__(self) -> None:
        if self.per_token:
            count = self.loss_count
            assert all(len(values) == count for values in self.per_token.values()), "one entry for each loss token"

    @classmethod
    def of(cls, ids: list[int] | Ids, loss_mask: list[bool] | NDArray[np.bool_] | None = None) -> Self:
        mask = np.zeros(len(ids), bool) if loss_mask is None else np.array(loss_mask, bool)
        mask[:1] = False  # nothing precedes it to predict it from
        array = np.array(ids, np.int32)
        return cls(array, mask & (array >= 0))  # nor is an image predicted

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def loss_count(self) -> int:
        return int(self.loss_mask.sum())

    @cached_property
    def prefix_keys(self) -> NDArray[np.integer]:
        """[length]. Two sequences have the same states for as long as they agree in these."""
        if self.routing is None:
            return self.ids
        choices = np.ascontiguousarray(self.routing).reshape(len(self.routing), -1).view(np.uint8)
        words = np.pad(choices, ((0, 1), (0, -choices.shape[1] % 4))).view(np.uint32)  # the last token has none
        factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
        digests: NDArray[np.int64] = (words @ factors).view(np.int64) >> 32  # a multiply-shift hash
        return digests << 32 | self.ids.view(np.uint32)  # the id stays in the lower half

    def first(self, count: int) -> "Sequence":
        """For data, which has no per-token values."""
        return Sequence(self.ids[:count], self.loss_mask[:count])

    def with_per_token(self, **values: NDArray[Any]) -> Self:
        return replace(self, per_token={**self.per_token, **values})


def joined_routing(parts: list[Routing | None]) -> Routing | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if known else None


def per_token(sequences: list[Sequence], name: str) -> Tensor:
    """[loss tokens] of all of them, end to end."""
    return torch.from_numpy(np.concatenate([sequence.per_token[name] for sequence in sequences]))


def with_per_token(sequences: list[Sequence], **values: Tensor) -> list[Sequence]:
    """The reverse: each sequence gets its part of values that lie end to end."""
    ends = np.cumsum([sequence.loss_count for sequence in sequences])
    parts = {name: np.split(tensor.numpy(), ends[:-1]) for name, tensor in values.items()}
    return [
        sequence.with_per_token(**{name: split[index] for name, split in parts.items()})
        for index, sequence in enumerate(sequences)
    ]


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """Sequences end to end, without padding.

    Whatever is computed per loss token (a log-prob, a value) has one entry for each, in order, and is read from the
    position just before that token.
    """

    sequences: list[Sequence]
    indices: list[int]  # [sequences]; where each stands in the global batch
    lengths: list[int]  # [sequences]
    loss_counts: list[int]  # [sequences]
    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]; from 0 in each sequence
    boundaries: Tensor  # [sequences + 1], int32; where each sequence starts, and the total
    loss_positions: Tensor  # [loss tokens]; the position before each
    shared: SharedPrefixes | None = None  # where some of them have a prefix in common

    @classmethod
    def pack(cls, batch: list[Sequence], indices: list[int], device: torch.device) -> "PackedBatch":
        chosen = [batch[index] for index in indices]
        lengths = [len(tokens) for tokens in chosen]
        tensor = partial(on_device, device=device)
        return cls(
            sequences=chosen,
            indices=list(indices),
            lengths=lengths,
            loss_counts=[tokens.loss_count for tokens in chosen],
            input_ids=tensor(np.concatenate([tokens.ids for tokens in chosen])),
            position_ids=tensor(np.concatenate([np.arange(length) for length in lengths])),
            boundaries=tensor(np.cumsum([0, *lengths]), dtype=torch.int32),
            loss_positions=tensor(np.flatnonzero(np.concatenate([tokens.loss_mask for tokens in chosen])) - 1),
            shared=SharedPrefixes.of([tokens.prefix_keys for tokens in chosen], device),
        )

    @property
    def segments(self) -> list[Segments]:
        """How attention reads the tokens that are computed."""
        if self.shared:
            return self.shared.segments
        return [Segments(self.lengths, self.lengths, self.boundaries, self.boundaries)]

    @property
    def targets(self) -> Tensor:
        """[loss tokens]"""
        return self.input_ids[self.loss_positions + 1]

    @property
    def last_positions(self) -> Tensor:
        """[sequences]"""
        return self.boundaries[1:].long() - 1

    def per_token(self, name: str) -> Tensor:
        """[loss tokens], on the row's device."""
        return per_token(self.sequences, name).to(self.input_ids.device, non_blocking=True)

    def select_pairs(self, table: Tensor) -> Tensor:
        """This row's entries in a table that has one for each pair of the global batch."""
        return table[[index // 2 for index in self.indices[::2]]].to(self.input_ids.device, non_blocking=True)

    def padded(self, pad_id: int) -> tuple[Tensor, Tensor]:
        """Right-padded ids and their mask, both [sequences, longest]. Indexing by the mask packs them again."""
        mask = torch.arange(max(self.lengths), device=self.input_ids.device) < self.boundaries.diff()[:, None]
        return torch.full_like(mask, pad_id, dtype=torch.long).masked_scatter(mask, self.input_ids), mask
