"""Ways to get a batch of sequences' next logits, one token after another. A decoder serves one batch."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dsrlhf.data.batching import plan_micro_batches
from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.models.attention import packed_inputs
from dsrlhf.models.kv_cache import KVCache, NextToken, Prefill

Prompts = Sequence[tuple[int, ...]]
Step = Callable[[], Tensor]
GROWTH = 128  # columns that a full cache gains


class Decoder(Protocol):
    """Both methods return [rows, vocabulary]."""

    def start(self, prompts: Prompts) -> Tensor:
        """A row for each prompt."""

    def advance(self, kept: list[int], tokens: Tensor) -> Tensor:
        """Go on with these rows of the last result, which may repeat, and a token for each."""


class PackedDecoder:
    """For models that suit packed sequences. It computes no padding, and a shared opening once."""

    def __init__(self, model: Any, budget: int, longest_reply: int, record: Callable[[Step], Step] | None) -> None:
        """`record` turns a step into a faster one that repeats its operations on the same tensors."""
        self._model, self._budget, self._steps_left, self._record = model, budget, longest_reply - 1, record
        self._replay: Step | None = None
        self._tokens = self._positions = torch.empty(0)  # [cache rows]; the latest of each

    def start(self, prompts: Prompts) -> Tensor:
        sequences, lengths = [Tokens.of(prompt) for prompt in prompts], [len(prompt) for prompt in prompts]
        self._cache, self._rows, self._lengths = KVCache(len(prompts), max(lengths)), list(range(len(prompts))), lengths
        logits: dict[int, Tensor] = {}
        for members in plan_micro_batches(lengths, self._budget, 1)[0]:
            batch = PackedBatch.pack(sequences, sorted(members, key=prompts.__getitem__), self._model.device)
            ids, positions, lasts = batch.input_ids, batch.position_ids, batch.last_positions
            if shared := batch.shared:
                ids, positions, lasts = shared.distinct(ids), shared.distinct(positions), shared.sources[lasts]
            found = self._forward(ids[None], positions[None], Prefill(self._cache, batch), lasts)[0]
            logits.update(zip(batch.indices, found, strict=True))
        return torch.stack([logits[row] for row in self._rows])

    def advance(self, kept: list[int], tokens: Tensor) -> Tensor:
        self._rows, self._lengths = [self._rows[row] for row in kept], [self._lengths[row] + 1 for row in kept]
        span = max(self._lengths)
        # A recorded step keeps its shape, so under it finished rows stay until the cache is full.
        fits = self._replay or self._rows == list(range(len(self._tokens)))
        if span > self._cache.capacity or not fits:
            self._make_room(span - 1 + min(GROWTH, self._steps_left), tokens.device)
        self._steps_left -= 1
        self._tokens[self._rows] = tokens
        self._positions[self._rows] += 1
        if not self._record:
            return self._step(span)
        self._replay = self._replay or self._record(partial(self._step, self._cache.capacity))
        return self._replay()[self._rows]

    def _make_room(self, capacity: int, device: torch.device) -> None:
        self._replay = None
        self._cache.resize(torch.tensor(self._rows, device=device), capacity)
        self._rows = list(range(len(self._rows)))
        self._positions = torch.tensor(self._lengths, device=device) - 2
        self._tokens = torch.zeros_like(self._positions)

    def _step(self, span: int) -> Tensor:
        attention = NextToken(self._cache, self._positions, span)
        return self._forward(self._tokens[:, None], self._positions[:, None], attention, 1)[:, 0]

    def _forward(self, ids: Tensor, positions: Tensor, attention: Prefill | NextToken, wanted: Tensor | int) -> Tensor:
        inputs = packed_inputs(ids, positions)
        return self._model(**inputs, use_cache=False, logits_to_keep=wanted, decoding=attention).logits


class OwnDecoder:
    """With the model's own attention and cache. Without `pads`, the prompts must be of one length."""

    def __init__(self, model: Any, pads: bool) -> None:
        self._model, self._pads = model, pads
        self._cache: Any = None
        self._accepted = inspect.signature(model.forward).parameters
        # The name depends on the family and on the version of transformers.
        self._cache_name = next((n for n in ("cache", "past_key_values", "cache_params") if n in self._accepted), "")

    def start(self, prompts: Prompts) -> Tensor:
        width, tensor = max(map(len, prompts)), partial(torch.tensor, device=self._model.device)
        self._mask = tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return self._forward(tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts]))

    def advance(self, kept: list[int], tokens: Tensor) -> Tensor:
        if kept != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(kept, device=tokens.device))
        self._mask = nn.functional.pad(self._mask[kept], (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        optional: dict[str, Any] = {"logits_to_keep": 1}
        if self._pads:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            optional |= {"attention_mask": self._mask, "position_ids": positions}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._model(input_ids=ids, use_cache=True, **{self._cache_name: self._cache}, **arguments)
        self._cache = output[self._cache_name]
        return output.logits[:, -1]


def cuda_graph(step: Step) -> Step:
    """One launch in place of some thousand. It raises, before any capture, if the step waits for the GPU."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            step()  # libraries set themselves up, which a capture does not allow
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(stream)
    # NCCL's watchdog makes CUDA calls from a thread of its own.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
