"""Attention for decoding, over keys and values that are written in place.

transformers' cache copies itself for each token, and its masked attention repeats the keys for every query head.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from dsrlhf.data.tokens import PackedBatch
from dsrlhf.models.attention import PACKED, Window, masked_attention, packed_attention

CACHED = "dsrlhf_cached"


class KVCache:
    """A row for each sequence, in which a token's column is its position."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        self._layers: list[tuple[Tensor, Tensor]] = []  # keys and values, [rows, key heads, capacity, head size]

    def resize(self, kept: Tensor, capacity: int) -> None:
        """Keep these rows, which may repeat. Only one layer at a time is held twice."""
        columns = min(capacity, self.capacity)

        def moved(states: Tensor) -> Tensor:
            room = states.new_zeros(len(kept), states.shape[1], capacity, states.shape[3])
            room[:, :, :columns] = states[kept, :, :columns]
            return room

        for layer, (keys, values) in enumerate(self._layers):
            self._layers[layer] = moved(keys), moved(values)
        self.rows, self.capacity = len(kept), capacity

    def write(self, layer: int, rows: Tensor, positions: Tensor, *new: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's keys and values, [tokens, key heads, head size]. Returns all that it has."""
        if layer == len(self._layers):
            keys, values = (each.new_zeros(self.rows, each.shape[1], self.capacity, each.shape[2]) for each in new)
            self._layers.append((keys, values))
        for held, states in zip(self._layers[layer], new, strict=True):
            held[rows, :, positions] = states
        return self._layers[layer]


class Prefill:
    """One forward pass over packed prompts, each of which fills the row of its index."""

    def __init__(self, cache: KVCache, batch: PackedBatch) -> None:
        self._cache, self._batch, self._layer = cache, batch, 0
        rows = torch.tensor(batch.indices).repeat_interleave(torch.tensor(batch.lengths))
        self._rows = rows.to(batch.input_ids.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: Window, **options: Any) -> Tensor:
        batch, new = self._batch, [states[0].transpose(0, 1) for states in (key, value)]
        whole = map(batch.shared.whole, new) if batch.shared else new
        self._cache.write(self._layer, self._rows, batch.position_ids, *whole)
        self._layer += 1
        return packed_attention(
            query=query, key=key, value=value, attention_mask=window, packed_batch=batch, **options
        )[0]


class NextToken:
    """One forward pass over a token for each row. No position reaches `span`."""

    def __init__(self, cache: KVCache, positions: Tensor, span: int) -> None:
        self._cache, self._positions, self._span, self._layer = cache, positions, span, 0
        self._rows = torch.arange(len(positions), device=positions.device)
        self._ages = positions[:, None, None, None] - torch.arange(span, device=positions.device)
        self._visible: dict[Window, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: Window, **options: Any) -> Tensor:
        held = self._cache.write(self._layer, self._rows, self._positions, key[:, :, 0], value[:, :, 0])
        self._layer += 1
        keys, values = (states[:, :, : self._span] for states in held)
        if window not in self._visible:
            self._visible[window] = (self._ages >= 0) & (self._ages < (window.size or self._span))
        visible, scale, cap = self._visible[window], options.get("scaling"), options.get("softcap")
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        # The query heads that share a key head pass for that many tokens.
        grouped = query[:, :, 0].unflatten(1, (keys.shape[1], -1))
        return masked_attention(grouped, keys, values, visible, scale, cap).flatten(1, 2)[:, None]


def _cached_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    *,
    decoding: Prefill | NextToken,
    **options: Any,
) -> tuple[Tensor, None]:
    return decoding.attend(query, key, value, attention_mask, module=module, **options), None


AttentionInterface.register(CACHED, _cached_attention)
AttentionMaskInterface.register(CACHED, AttentionMaskInterface()[PACKED])
