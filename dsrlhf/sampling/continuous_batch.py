"""The batch that the built-in sampler decodes: each slot holds a request, and a finished one makes room."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dsrlhf.algorithms.truncation import truncated
from dsrlhf.data.chat import ChatFormat
from dsrlhf.sampling.decoders import Decoder
from dsrlhf.sampling.sampler import Completion, Request, cut_at_stop, has_just_stopped

_BLOCK = 128  # tokens of the vocabulary


@dataclass(frozen=True)
class Slots:
    """They change in place, as a CUDA graph needs. A finished row keeps its count, and writes only past it."""

    active: Tensor  # [rows]; false once it has finished
    tokens: Tensor  # [rows]; the latest, which the model has yet to read
    positions: Tensor  # [rows]; of those tokens. A finished row stays there until the host has looked, and then at 0
    counts: Tensor  # [rows]; tokens sampled
    limits: Tensor  # [rows]; the most that they may be
    temperatures: Tensor  # [rows]
    draws: Tensor  # [rows, columns]; uniform, from each request's seed
    ids: Tensor  # [rows, columns]
    log_probs: Tensor  # [rows, columns]

    @classmethod
    def of(cls, requests: list[Request], limits: Sequence[int], columns: int, device: torch.device) -> Self:
        """Before their first token. `columns` is above every limit."""
        rows = len(requests)
        draws = np.stack(
            [np.random.default_rng(each.seed).random(each.offset + columns)[each.offset :] for each in requests]
        )
        return cls(
            active=torch.ones(rows, dtype=torch.bool, device=device),
            tokens=torch.zeros(rows, dtype=torch.long, device=device),
            positions=torch.tensor([len(request.prompt) - 1 for request in requests], device=device),
            counts=torch.zeros(rows, dtype=torch.long, device=device),
            limits=torch.tensor(limits, device=device),
            temperatures=torch.tensor(
                [request.temperature for request in requests], dtype=torch.float32, device=device
            ),
            draws=torch.as_tensor(draws, device=device),
            ids=torch.zeros(rows, columns, dtype=torch.long, device=device),
            log_probs=torch.zeros(rows, columns, dtype=torch.float32, device=device),
        )

    def select(self, rows: list[int]) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def put(self, rows: list[int], new: Self) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(new, field.name)

    def sample(self, logits: Tensor, top_k: int, top_p: float, stop_ids: Tensor, banned: Tensor | None = None) -> None:
        """A token for each row, from [rows, vocabulary]. Its log-prob is among all tokens."""
        if banned is not None:
            logits = logits.index_fill(1, banned, -torch.inf)
        column = self.counts[:, None]
        greedy = self.temperatures == 0
        log_probs = (logits / self.temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)  # in fp32
        probs = truncated(log_probs.exp(), top_k, top_p, waits=logits.is_cpu)
        tokens = torch.where(greedy, logits.argmax(-1), _invert(probs, self.draws.gather(1, column)))

        self.ids.scatter_(1, column, tokens[:, None])
        self.log_probs.scatter_(1, column, log_probs.gather(1, tokens[:, None]))
        self.tokens.copy_(tokens)
        self.counts.add_(self.active)
        self.positions.add_(self.active)
        is_stop = (tokens[:, None] == stop_ids).any(1)
        self.active.logical_and_(~is_stop & (self.counts < self.limits))

    def finish(self, rows: list[int]) -> None:
        self.active[rows] = False
        self.positions[rows] = 0


def _invert(probs: Tensor, draws: Tensor) -> Tensor:
    """[rows]: where each cumulative distribution passes its draw, which is [rows, 1].

    It finds a block of tokens and then a token in it, which spares a running sum in fp64 over the whole vocabulary.
    """
    rows, vocabulary = probs.shape
    if vocabulary % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, -vocabulary % _BLOCK))
    blocks = probs.view(rows, -1, _BLOCK)
    block, within = _passing(blocks.sum(2), draws)
    token, _ = _passing(blocks.gather(1, block[:, :, None].expand(rows, 1, _BLOCK))[:, 0], within)
    return (block * _BLOCK + token)[:, 0].clamp(max=vocabulary - 1)


def _passing(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which the running sum passes that share of the total, and how far into it, from 0 to below 1."""
    cumulative = weights.cumsum(1, dtype=torch.float64)
    target = draws * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, target, right=True).clamp(max=weights.shape[1] - 1)
    left_over = (cumulative.gather(1, index) - target) / weights.gather(1, index)
    return index, (1 - left_over).clamp(0, 1 - 1e-12)


Step = Callable[[], None]
GROWTH = 128  # the fewest columns that a full cache gains
STEPS_UNSEEN = {"cuda": 16}  # between the host's looks at the slots. Each look waits for the device
_REFILL_SHARE = 8  # a prefill reads all the weights, so it waits until one slot in so many is free


@dataclass
class Job:
    index: int  # the caller's
    request: Request
    limit: int  # of its tokens
    count: int = 0  # its tokens, when the host last looked

    @property
    def length(self) -> int:
        return len(self.request.prompt) + self.count


class BatchLimits(NamedTuple):
    rows: int
    tokens: int  # of a prompt with its response
    new_tokens: int

    @classmethod
    def of(cls, jobs: Sequence[Job], rows: int) -> Self:
        return cls(rows, max(job.length + job.limit for job in jobs), max(job.limit for job in jobs))

    def allow(self, job: Job) -> bool:
        return job.length + job.limit <= self.tokens and job.limit <= self.new_tokens


class ContinuousBatch:
    def __init__(
        self,
        jobs: Sequence[Job],
        limits: BatchLimits,
        decoder: Decoder,
        record: Callable[[Step], Step] | None,
        chat: ChatFormat,
        stop_ids: Sequence[int],
        banned_ids: Sequence[int],
        device: torch.device,
    ) -> None:
        """The jobs have one top-k and top-p. `record` makes of a step a faster one, for tensors that stay in place."""
        self._waiting = deque(jobs)
        self._running: list[Job | None] = [None] * min(limits.rows, len(jobs))  # by row
        self._limits = limits
        self._decoder = decoder
        self._record = record
        self._recorded: Step | None = None
        self._chat = chat
        self._stop_ids = stop_ids
        self._device = device
        self._capacity = 0
        first = jobs[0].request
        stops = torch.tensor(list(stop_ids), dtype=torch.long, device=device)
        banned = torch.tensor(banned_ids, device=device) if banned_ids else None
        self._sample = partial(Slots.sample, top_k=first.top_k, top_p=first.top_p, stop_ids=stops, banned=banned)

    def run(self, arrivals: Callable[[], list[Job]] = list) -> Iterator[tuple[int, Completion]]:
        """Each job's index and response, as they end. It asks for further jobs whenever the host looks."""
        try:
            yield from self._run(arrivals)
        finally:
            self._recorded = None  # it refers back to this batch, whose cache would wait for the garbage collector

    def _run(self, arrivals: Callable[[], list[Job]]) -> Iterator[tuple[int, Completion]]:
        self._slots = self._start(list(range(len(self._running))))
        while True:
            yield from self._collect()
            if not (self._waiting or any(self._running)):
                return  # the caller may wait for a fuller batch
            self._waiting += arrivals()
            free = [row for row, job in enumerate(self._running) if job is None]
            room = self._limits.rows - len(self._running) + len(free)
            if self._waiting and room * _REFILL_SHARE >= self._limits.rows:
                count = min(room, len(self._waiting))
                rows = (free + self._add_rows(count - len(free)))[:count]
                self._slots.put(rows, self._start(rows))
            else:
                # A recorded step has a fixed shape, so finished rows stay until recording again pays.
                if free and not self._waiting and (not self._record or 2 * len(free) >= len(self._running)):
                    self._drop(free)
                self._advance()

    def _start(self, rows: list[int]) -> Slots:
        """Gives these rows the next jobs, and returns their slots after one token."""
        jobs = [self._waiting.popleft() for _ in rows]
        for row, job in zip(rows, jobs, strict=True):
            self._running[row] = job
        self._reserve(max(job.length for job in jobs))
        requests = [job.request for job in jobs]
        logits = self._decoder.prefill(dict(zip(rows, requests, strict=True)))
        slots = Slots.of(requests, [job.limit for job in jobs], self._limits.new_tokens + 1, self._device)
        self._sample(slots, logits)
        return slots

    def _add_rows(self, missing: int) -> list[int]:
        """Returns the new ones, which are free."""
        if missing <= 0:
            return []
        count = len(self._running)
        wanted = max(missing, count // 2) if self._record else missing
        rows = list(range(count, min(count + wanted, self._limits.rows)))
        self._recorded = None
        self._running += [None] * len(rows)
        self._slots = self._slots.select([*range(count), *[0] * len(rows)])
        self._slots.finish(rows)
        self._decoder.reserve(len(self._running), self._capacity, self._limits.rows)
        return rows

    def _reserve(self, tokens: int) -> None:
        if tokens > self._capacity:
            self._recorded = None
            self._capacity = min(max(tokens + GROWTH, self._capacity * 3 // 2), self._limits.tokens)
            self._decoder.reserve(len(self._running), self._capacity, self._limits.rows)

    def _advance(self) -> None:
        jobs = [job for job in self._running if job]
        steps = min(STEPS_UNSEEN.get(self._device.type, 1), max(job.limit - job.count for job in jobs))
        longest = max(job.length for job in jobs)
        spans = [min(longest + step, self._limits.tokens) for step in range(steps)]
        self._reserve(spans[-1])
        if self._record and not self._recorded:
            self._recorded = self._record(partial(self._step, self._capacity))
        for span in spans:
            if self._recorded:
                self._recorded()
            else:
                self._step(span)

    def _step(self, span: int) -> None:
        slots = self._slots
        self._sample(slots, self._decoder.step(slots.tokens, slots.positions, span))

    def _collect(self) -> Iterator[tuple[int, Completion]]:
        """Looks at the slots, and frees those that have finished."""
        slots = self._slots
        counts, active = torch.stack([slots.counts, slots.active]).tolist()
        at_string = self._rows_at_stop_string(counts)
        for row, job in enumerate(self._running):
            if job:
                job.count = counts[row]
        ended = [row for row, job in enumerate(self._running) if job and (not active[row] or row in at_string)]
        if not ended:
            return
        slots.finish(ended)
        for row, ids, log_probs in zip(ended, slots.ids[ended].cpu(), slots.log_probs[ended].cpu(), strict=True):
            job = self._running[row]
            assert job
            self._running[row] = None
            tokens = ids[: job.count].tolist()
            routing = self._decoder.finish(row, job.request, tokens)
            has_stopped = tokens[-1] in self._stop_ids or row in at_string
            completion = Completion(tokens, log_probs[: job.count].tolist(), "stop" if has_stopped else "length")
            if routing is not None and job.request.routing_from is not None:
                completion = replace(completion, routing=routing[job.request.routing_from :].numpy())
            yield job.index, cut_at_stop(self._chat, completion, job.request.stop)

    def _rows_at_stop_string(self, counts: list[int]) -> set[int]:
        jobs = {row: job for row, job in enumerate(self._running) if job and job.request.stop}
        if not jobs:
            return set()
        ids = self._slots.ids[:, : max(counts)].cpu()
        return {
            row
            for row, job in jobs.items()
            if has_just_stopped(self._chat, ids[row, : counts[row]].tolist(), job.request.stop, counts[row] - job.count)
        }

    def _drop(self, free: list[int]) -> None:
        """The last rows move into the free ones, and the others stay where they are."""
        count = len(self._running) - len(free)
        last = [row for row in range(count, len(self._running)) if self._running[row]]
        rows = [row if self._running[row] else last.pop() for row in range(count)]
        self._recorded = None
        self._running = [self._running[row] for row in rows]
        self._slots = self._slots.select(rows)
        self._decoder.keep(rows, max(job.length for job in self._running if job))
