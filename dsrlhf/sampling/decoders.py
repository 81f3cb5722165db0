"""The ways in which the built-in sampler runs a model for one more token."""

import inspect
import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dsrlhf.data.prefixes import Ids, Places, Segments, chunks_within, common_length, on_device
from dsrlhf.models.attention import packed_inputs
from dsrlhf.models.fallback import Unsupported
from dsrlhf.models.routing import Mixture, watching
from dsrlhf.models.vision import ImageInputs, Tower, next_position
from dsrlhf.sampling.kv_cache import KeptRow, KeptRows, KVCache, NextToken, Prefill
from dsrlhf.sampling.sampler import Request


def _capture_stream() -> torch.cuda.Stream:
    """cuBLAS has a workspace of 32 MiB for each stream. torch 2.11 keeps them all, so its graphs share one stream.

    torch 2.13 frees a stream's workspace with any graph that was captured on it, so there they must not.
    """
    return _shared_stream(torch.cuda.current_device()) if torch.__version__ < "2.12" else torch.cuda.Stream()


@cache
def _shared_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaGraph:
    """Each call takes the step once. It must work in place, on tensors and shapes that never change."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        self._stream = _capture_stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 1:
            self._step()  # compiles and tunes kernels, which waits for the GPU
        elif self._calls == 2:
            self._rehearse()
        else:
            if self._calls == 3:
                self._capture()
            self._graph.replay()

    def _rehearse(self) -> None:
        """Libraries set themselves up for the stream. A step that waits for the GPU raises here, not in a capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                self._step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self) -> None:
        # NCCL's watchdog makes CUDA calls from a thread of its own.
        capture = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
        # Ending a spoiled capture raises a second error, which hides the cause and skips the return to this stream.
        try:
            with torch.cuda.stream(torch.cuda.current_stream()), capture:
                self._step()
        except RuntimeError as error:
            raise error.__context__ or error from None


class Decoder:
    def __init__(self, model: Any, tower: Tower | None, mixtures: list[Mixture]) -> None:
        """It notes the experts that those `mixtures` choose."""
        self._model = model
        self._tower = tower
        self._mixtures = mixtures

    def _run(self, **inputs: Any) -> tuple[Any, Tensor | None]:
        """The model's output, and its routing: [rows, tokens, mixtures, top k]."""
        with watching(self._mixtures) as calls:
            output = self._model(**inputs)
        if not calls:
            return output, None
        return output, torch.stack([experts for experts, _ in calls], 1).short().unflatten(0, inputs["input_ids"].shape)

    def reserve(self, rows: int, capacity: int, most_rows: int) -> None:
        """Room for so many tokens in each row. Only a `PackedDecoder` takes more rows later."""

    def prefill(self, requests: Mapping[int, Request]) -> Tensor:
        """Starts these rows afresh. Returns [rows, vocabulary]. Equal prompts are computed once."""
        raise NotImplementedError

    def finish(self, row: int, request: Request, ids: list[int]) -> Tensor | None:
        """The row has sampled those, and has read all but the last. Returns the routing of all that it has read."""
        raise NotImplementedError

    def keep(self, rows: list[int], span: int) -> None:
        """Goes on with these rows alone, in this order. None holds more than `span` tokens."""
        raise NotImplementedError

    def step(self, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        """[rows, vocabulary], after a token for each row. `span` is above the position of each that goes on."""
        raise NotImplementedError


class _Prompt(NamedTuple):
    """In a prefill."""

    row: int
    ids: Ids
    places: Places  # in the cache, of all its tokens. Those of a prefix may lie in other rows
    known: int  # how many of them need not be computed


class PackedDecoder(Decoder):
    """For models that suit packed sequences. It computes no padding, and no prefix that the cache has."""

    def __init__(
        self,
        model: Any,
        tower: Tower | None,
        mixtures: list[Mixture],
        budget: int,
        next_token: type[NextToken],
        kept: KeptRows,
    ) -> None:
        super().__init__(model, tower, mixtures)
        self._offsets: Tensor | None = None  # [most rows]; of each one's positions, as an image may take fewer
        self._budget = budget
        self._next_token = next_token
        self._kept = kept
        self._cache = KVCache()
        self._running: dict[int, Ids] = {}  # each row's prompt

    def reserve(self, rows: int, capacity: int, most_rows: int) -> None:
        self._cache.reserve(rows, capacity, most_rows)
        if self._tower and self._offsets is None:
            self._offsets = torch.zeros(most_rows, dtype=torch.long, device=self._model.device)

    def prefill(self, requests: Mapping[int, Request]) -> Tensor:
        prompts = self._with_known_prefixes(requests)
        computed = [prompt for prompt in prompts if prompt.known < len(prompt.ids)]
        logits: dict[int, Tensor] = {}  # by the place of the last token
        for chunk in chunks_within([len(prompt.ids) - prompt.known for prompt in computed], self._budget):
            lasts = [prompt.places[-1] for prompt in computed[chunk]]
            logits.update(zip(lasts, self._compute(computed[chunk]), strict=True))

        sources = np.concatenate([prompt.places for prompt in prompts])
        targets = np.concatenate([self._places(prompt.row, len(prompt.ids)) for prompt in prompts])
        if (is_borrowed := sources != targets).any():
            device = self._model.device
            self._cache.copy_places(on_device(sources[is_borrowed], device), on_device(targets[is_borrowed], device))
        if self._tower and self._offsets is not None:
            self._offsets[list(requests)] = self._offsets.new_tensor(
                [next_position(request.prompt, self._tower) - len(request.prompt) for request in requests.values()]
            )
        self._running |= {prompt.row: prompt.ids for prompt in prompts}
        by_row = {prompt.row: logits[prompt.places[-1]] for prompt in prompts}
        return torch.stack([by_row[row] for row in requests])

    def _with_known_prefixes(self, requests: Mapping[int, Request]) -> list[_Prompt]:
        """In lexicographic order, in which the longest common prefix is a neighbour's.

        Each takes the longest of: its episode's earlier turns, a running row's prompt, and the prompt before it.
        """
        running = sorted(self._running.items(), key=lambda entry: entry[1].tobytes())
        new = {row: np.array(request.prompt, np.int32) for row, request in requests.items()}
        prompts: list[_Prompt] = []
        for row, ids in sorted(new.items(), key=lambda entry: entry[1].tobytes()):
            places = self._places(row, len(ids))
            if prompts and np.array_equal(prompts[-1].ids, ids):
                prompts.append(_Prompt(row, ids, prompts[-1].places, len(ids)))
                continue
            needed = ids[:-1]  # the last token gives the logits
            known = self._restore(row, requests[row], needed)
            at = bisect_left(running, ids.tobytes(), key=lambda entry: entry[1].tobytes())
            lenders = [(held, self._places(other, len(held))) for other, held in running[max(at - 1, 0) : at + 1]]
            for held, theirs in lenders + [(before.ids, before.places) for before in prompts[-1:]]:
                if (common := common_length(held, needed)) > known:
                    places[known:common] = theirs[known:common]
                    known = common
            prompts.append(_Prompt(row, ids, places, known))
        return prompts

    def _restore(self, row: int, request: Request, ids: Ids) -> int:
        """Puts into the row what its episode has kept of those. Returns how many that is."""
        kept = self._kept.pop(request.episode) if request.episode else None
        if kept is None:
            return 0
        common = common_length(kept.ids, ids)
        self._cache.fill(row, common, kept.layers)
        if kept.routing is not None:
            routing = kept.routing[:common].to(self._model.device)
            self._cache.routing_like(routing)[row, :common] = routing
        return common

    def _places(self, row: int, count: int) -> Places:
        return row * self._cache.capacity + np.arange(count)

    def _compute(self, prompts: list[_Prompt]) -> Tensor:
        """[prompts, vocabulary]"""
        device = self._model.device
        counts = [len(prompt.ids) - prompt.known for prompt in prompts]
        ids = on_device(np.concatenate([prompt.ids[prompt.known :] for prompt in prompts]), device)
        places = on_device(np.concatenate([prompt.places[prompt.known :] for prompt in prompts]), device)
        rows, positions = places // self._cache.capacity, places % self._cache.capacity
        segments = Segments.in_calls(counts, [prompt.places for prompt in prompts], self._budget, device)
        attention = Prefill(self._cache, rows, positions, segments)
        images = self._images(prompts)
        wanted = on_device(np.cumsum(counts) - 1, device)
        with images.given_to(self._model) if images else nullcontext():
            return self._forward(images.ids if images else ids[None], positions[None], attention, wanted)[0]

    def _images(self, prompts: list[_Prompt]) -> ImageInputs | None:
        """For their tokens that are computed."""
        images = ImageInputs.of([prompt.ids for prompt in prompts], self._tower) if self._tower else None
        if images is None:
            return None
        is_computed = np.concatenate([np.arange(len(prompt.ids)) >= prompt.known for prompt in prompts])
        if images.both_ways:
            queries = np.where(is_computed, is_computed.cumsum() - 1, -1)
            by_prompt = np.split(queries, np.cumsum([len(prompt.ids) for prompt in prompts])[:-1])
            images = images.with_blocks(by_prompt, [prompt.places for prompt in prompts], self._budget)
        computed = on_device(np.flatnonzero(is_computed), self._model.device)
        return images.arranged(lambda values: values[computed][None])

    def finish(self, row: int, request: Request, ids: list[int]) -> Tensor | None:
        prompt = self._running.pop(row)
        routing = self._cache.routing
        if routing is not None:
            routing = routing[row, : len(prompt) + len(ids) - 1].to("cpu", copy=True)
        if request.episode:
            read = np.concatenate([prompt, np.array(ids[:-1], np.int32)])
            self._kept.keep(request.episode, KeptRow(read, self._cache.start_of(row, len(read)), routing))
        return routing

    def keep(self, rows: list[int], span: int) -> None:
        moved = [place for place, row in enumerate(rows) if place != row]
        self._cache.copy_rows([rows[place] for place in moved], moved, span)
        self._cache.rows = len(rows)
        if self._offsets is not None:
            self._offsets[: len(rows)] = self._offsets[rows]
        self._running = {place: self._running[row] for place, row in enumerate(rows)}

    def step(self, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        attention = self._next_token(self._cache, positions, span)
        if self._offsets is not None:
            positions = positions + self._offsets[: len(positions)]
        return self._forward(tokens[:, None], positions[:, None], attention, 1)[:, 0]

    def _forward(self, ids: Tensor, positions: Tensor, attention: Prefill | NextToken, wanted: Tensor | int) -> Tensor:
        inputs = packed_inputs(ids, positions)
        output, routing = self._run(**inputs, use_cache=False, logits_to_keep=wanted, decoding=attention)
        if routing is not None:
            self._cache.routing_like(routing)[attention.rows, attention.positions] = routing.flatten(0, 1)
        logits: Tensor = output.logits
        if isinstance(wanted, Tensor) and logits.shape[1] != len(wanted):
            raise Unsupported("it cannot give the logits of chosen tokens alone")
        return logits


class _WaveDecoder(Decoder):
    """Its rows start together, with their prompts padded on the left to one width."""

    _width = 0
    _routing: Tensor | None = None  # [rows, tokens read, mixtures, top k]

    def _run_and_note(self, **inputs: Any) -> Any:
        output, routing = self._run(**inputs)
        if routing is not None:
            self._routing = routing if self._routing is None else torch.cat([self._routing, routing[:, -1:]], 1)
        return output

    def finish(self, row: int, request: Request, ids: list[int]) -> Tensor | None:
        if self._routing is None:
            return None
        return self._routing[row, self._width - len(request.prompt) : self._width + len(ids) - 1].cpu()

    def keep(self, rows: list[int], span: int) -> None:
        self._routing = None if self._routing is None else self._routing[rows]


class OwnDecoder(_WaveDecoder):
    """With the model's own attention and cache, which take one prefill of all rows.

    Without `pads`, the prompts must be of one length.
    """

    def __init__(self, model: Any, tower: Tower | None, mixtures: list[Mixture], pads: bool) -> None:
        super().__init__(model, tower, mixtures)
        self._pads = pads
        self._cache: Any = None
        self._accepted = inspect.signature(model.forward).parameters
        # The name depends on the family and on the version of transformers.
        self._cache_name = next((n for n in ("cache", "past_key_values", "cache_params") if n in self._accepted), "")

    def prefill(self, requests: Mapping[int, Request]) -> Tensor:
        prompts = [request.prompt for request in requests.values()]
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        width = self._width = max(map(len, places))
        tensor = partial(torch.tensor, device=self._model.device)
        self._mask = tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in places])
        self._offsets = tensor([0] * len(places))  # of each row's positions, as an image may take fewer
        ids = tensor([(0,) * (width - len(prompt)) + prompt for prompt in places])
        images = _padded_images(list(places), self._mask, self._tower)
        with images.given_to(self._model) if images else nullcontext():
            logits = self._forward(images.ids if images else ids)
        if self._tower:
            self._offsets = tensor([next_position(prompt, self._tower) - len(prompt) for prompt in places])
        rows = [places[prompt] for prompt in prompts]
        self.keep(rows, width)
        return logits[rows]

    def keep(self, rows: list[int], span: int) -> None:
        if rows != list(range(len(self._mask))):
            super().keep(rows, span)
            self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
            self._mask, self._offsets = self._mask[rows], self._offsets[rows]

    def step(self, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        optional: dict[str, Any] = {"logits_to_keep": 1}
        if self._pads or self._tower:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :] + self._offsets[:, None]
            optional |= {"attention_mask": self._mask, "position_ids": positions}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        output = self._run_and_note(input_ids=ids, use_cache=True, **{self._cache_name: self._cache}, **arguments)
        self._cache = getattr(output, self._cache_name, None)
        if not hasattr(self._cache, "reorder_cache"):
            raise Unsupported("it has no cache whose rows can be reordered")
        return output.logits[:, -1]


class UncachedDecoder(_WaveDecoder):
    """For a model whose cache does not give what its plain forward pass does. The prompts must be of one length."""

    def __init__(self, model: Any, tower: Tower | None, mixtures: list[Mixture]) -> None:
        super().__init__(model, tower, mixtures)
        usual = {"logits_to_keep": 1, "use_cache": False}
        self._options = {
            name: value for name, value in usual.items() if name in inspect.signature(model.forward).parameters
        }

    def prefill(self, requests: Mapping[int, Request]) -> Tensor:
        self._ids = torch.tensor([request.prompt for request in requests.values()], device=self._model.device)
        self._width = self._ids.shape[1]
        return self._last_logits()

    def keep(self, rows: list[int], span: int) -> None:
        super().keep(rows, span)
        self._ids = self._ids[rows]

    def step(self, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        return self._last_logits()

    def _last_logits(self) -> Tensor:
        images = _padded_images(self._ids.tolist(), torch.ones_like(self._ids), self._tower) if self._tower else None
        with images.given_to(self._model) if images else nullcontext():
            return self._run_and_note(input_ids=images.ids if images else self._ids, **self._options).logits[:, -1]


def _padded_images(sequences: list[Any], mask: Tensor, tower: Tower | None) -> ImageInputs | None:
    images = ImageInputs.of(sequences, tower) if tower else None
    return images and images.padded(mask.bool())
