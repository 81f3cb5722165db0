"""Attention for decoding, over keys and values that are written in place.

transformers' cache copies itself for each token, and its masked attention repeats the keys for every query head.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from dsrlhf.data.prefixes import Ids, Segments
from dsrlhf.models.attention import (
    PACKED,
    Window,
    attend,
    checked_output,
    flash_kernel,
    masked_attention,
    why_not_flash,
)
from dsrlhf.models.fallback import Unsupported
from dsrlhf.sampling.cpu_attention import Bags, keys_in_lines
from dsrlhf.sampling.sampler import Seed

CACHED = "dsrlhf_cached"


Layers = list[tuple[Tensor, Tensor]]  # each one's keys and values


class KVCache:
    """A row for each sequence, in which a token's column is its position. Only the first `rows` are in use.

    A token's place counts through the rows.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.capacity = 0
        self._allocated_rows = 0
        self._layers: Layers = []  # [allocated rows, capacity, key heads, head size]
        self.routing: Tensor | None = None  # [allocated rows, capacity, mixtures, top k]; it goes where they go

    def reserve(self, rows: int, capacity: int, most_rows: int) -> None:
        """Only one layer at a time is held twice. Rows that may come one by one are allocated ahead."""
        if rows > self._allocated_rows or capacity > self.capacity:
            self._allocated_rows = max(rows, min(2 * self.rows, most_rows)) if rows > self.rows else rows
            kept = slice(min(rows, self.rows)), slice(min(capacity, self.capacity))
            self.capacity = capacity
            for layer, held in enumerate(self._layers):
                self._layers[layer] = self._zeros(*held)
                for states, old in zip(self._layers[layer], held, strict=True):
                    states[kept] = old[kept]
            if (routing := self.routing) is not None:
                self.routing = None
                self.routing_like(routing)[kept] = routing[kept]
        self.rows = rows

    def copy_rows(self, sources: list[int], targets: list[int], columns: int) -> None:
        if not sources:
            return
        from_rows, to_rows = torch.tensor([sources, targets], device=self._layers[0][0].device)
        for states in self._tensors():
            states[to_rows, :columns] = states[from_rows, :columns]

    def copy_places(self, sources: Tensor, targets: Tensor) -> None:
        for states in self._tensors():
            by_place = states.flatten(0, 1)
            by_place.index_copy_(0, targets, by_place.index_select(0, sources))

    def _tensors(self) -> Iterator[Tensor]:
        yield from (states for held in self._layers for states in held)
        yield from () if self.routing is None else [self.routing]

    def routing_like(self, example: Tensor) -> Tensor:
        """To write into."""
        if self.routing is None:
            self.routing = example.new_zeros(self._allocated_rows, self.capacity, *example.shape[-2:])
        return self.routing

    def write(self, layer: int, rows: Tensor, positions: Tensor, *new: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's keys and values, [tokens, key heads, head size]. Returns all that it has."""
        keys, values = self._layer(layer, *new)
        keys[rows, positions], values[rows, positions] = new
        return keys[: self.rows], values[: self.rows]

    def start_of(self, row: int, columns: int) -> Layers:
        """Views."""
        return [(keys[row, :columns], values[row, :columns]) for keys, values in self._layers]

    def fill(self, row: int, columns: int, layers: Layers) -> None:
        for layer, new in enumerate(layers):
            for states, source in zip(self._layer(layer, *new), new, strict=True):
                states[row, :columns] = source[:columns]

    def _layer(self, layer: int, *like: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self._layers):
            self._layers.append(self._zeros(*like))
        return self._layers[layer]

    def _zeros(self, *like: Tensor) -> tuple[Tensor, Tensor]:
        key, value = like
        shape = self._allocated_rows, self.capacity
        keys = keys_in_lines(key, *shape) if key.is_cpu else key.new_zeros(*shape, *key.shape[-2:])
        return keys, value.new_zeros(*shape, *value.shape[-2:])


class KeptRow(NamedTuple):
    ids: Ids
    layers: Layers  # [ids, key heads, head size]
    routing: Tensor | None = None  # [ids, mixtures, top k], in host memory

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for held in self.layers for states in held)


class KeptRows:
    """Each episode's keys and values, from the end of one reply to the request for the next.

    When there is no room, the newest is not kept: episodes come back in turn, so the oldest is the next to be needed.
    """

    def __init__(self) -> None:
        self._rows: dict[Seed, KeptRow] = {}
        self._room = 0.0
        self.nbytes = 0

    def limit(self, room: float) -> None:
        """In bytes."""
        self._room = room
        while self._rows and self.nbytes > room:
            self.pop(next(reversed(self._rows)))

    def keep(self, episode: Seed, row: KeptRow) -> None:
        """It makes a copy."""
        self.pop(episode)
        if self.nbytes + row.nbytes <= self._room:
            self._rows[episode] = row._replace(layers=[(keys.clone(), values.clone()) for keys, values in row.layers])
            self.nbytes += row.nbytes

    def pop(self, episode: Seed) -> KeptRow | None:
        if row := self._rows.pop(episode, None):
            self.nbytes -= row.nbytes
        return row


class Prefill:
    """One forward pass over the tokens of prompts that the cache lacks. They go to these rows and positions."""

    def __init__(self, cache: KVCache, rows: Tensor, positions: Tensor, segments: list[Segments]) -> None:
        self._cache = cache
        self.rows = rows
        self.positions = positions
        self._segments = segments
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: Window, module: Any, **options: Any) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        keys, values = self._cache.write(self._layer, self.rows, self.positions, key, value)
        self._layer += 1
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
        return attend(module, query, keys, values, window, self._segments, **options)[None]


class NextToken:
    """One forward pass over a token for each row. No position reaches `span`, and no column from there on is read."""

    def __init__(self, cache: KVCache, positions: Tensor, span: int) -> None:
        self._cache = cache
        self.positions = positions
        self._span = span
        self._layer = 0
        self.rows = torch.arange(len(positions), device=positions.device)
        self._visible: dict[Window, Tensor] = {}
        self._bags: dict[tuple[Window, torch.Size, torch.Size], Bags] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: Window, **options: Any) -> Tensor:
        """Returns [rows, 1, heads, head size]."""
        keys, values = self._cache.write(self._layer, self.rows, self.positions, key[:, :, 0], value[:, :, 0])
        self._layer += 1
        scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
        cap, sinks = options.get("softcap"), options.get("s_aux")
        if query.is_cpu:
            kind = window, query.shape, key.shape
            if kind not in self._bags:
                self._bags[kind] = Bags.of(self.positions, window.size, query.shape[1], keys)
            output = self._bags[kind].attend(query[:, :, 0], key[:, :, 0], keys, values, scale, cap, sinks)
        else:
            output = self._read(query[:, :, 0], keys, values, window, scale, cap, sinks)
        return checked_output(output, query, value)[:, None]

    def _read(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: Window,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        keys, values = (states[:, : self._span].transpose(1, 2) for states in (keys, values))
        if window not in self._visible:
            ages = self.positions[:, None, None, None] - torch.arange(self._span, device=query.device)
            self._visible[window] = (ages >= 0) & (ages < (window.size or self._span))
        # The query heads that share a key head are treated as that many tokens, so the keys need no copies.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        sinks = None if sinks is None else sinks.view(keys.shape[1], -1)
        return masked_attention(grouped, keys, values, self._visible[window], scale, cap, sinks).flatten(1, 2)


class FlashNextToken(NextToken):
    """A CUDA kernel takes each row's length from the device. So even in a graph it reads only that row's tokens.

    It is given just the keys that a token sees, and no mask. Only then does it read a key head once for all its query
    heads, and divide a long row among its processors: up to nine times as fast.
    """

    def __init__(self, cache: KVCache, positions: Tensor, span: int) -> None:
        super().__init__(cache, positions, span)
        self._query_starts = torch.arange(len(positions) + 1, dtype=torch.int32, device=positions.device)
        self._seen: dict[Window, tuple[Tensor, Tensor]] = {}  # each row's first place, and how many from there

    def _read(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: Window,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        if reason := why_not_flash(query, values, cap, sinks):
            raise Unsupported(reason)
        longest = min(window.size or self._span, self._span)
        if window not in self._seen:
            held = (self.positions + 1).int()
            lengths = held.clamp(max=longest)
            self._seen[window] = self._query_starts * self._cache.capacity + pad(held - lengths, (0, 1)), lengths
        key_starts, lengths = self._seen[window]
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
        starts = self._query_starts, key_starts
        return flash_kernel(query, keys, values, starts, (1, longest), scale, key_lengths=lengths)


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
