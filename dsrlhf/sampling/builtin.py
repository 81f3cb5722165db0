"""The built-in sampler. It decodes on a plain copy of the policy, so ranks need not talk or stop together.

The copy exists only between `load_tensors` and `sleep`. Nothing comes from the checkpoint's generation_config.json
but its stop tokens: responses follow the distribution that the trainer computes, truncated only as a request asks.
"""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsrlhf.config.model import ModelSettings
from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.data.image_tokens import has_images
from dsrlhf.data.sequence import Sequence
from dsrlhf.engine.memory import free_bytes, free_memory
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import DsrlhfError, InputError, is_out_of_memory
from dsrlhf.memory.role import KEPT_BESIDE_TRAINING, SamplerMemory
from dsrlhf.memory.shape import shape_of_model
from dsrlhf.models.fallback import Expected, random_ids, reasons_against, why_not
from dsrlhf.models.multimodal import has_encoders, set_attention
from dsrlhf.models.network import ForwardPath, find_blocks
from dsrlhf.models.policy import Policy
from dsrlhf.models.routing import mixtures_in
from dsrlhf.models.vision import FrozenTower, own_inputs, probe_keys, probe_prompt, tower_weights
from dsrlhf.sampling.continuous_batch import BatchLimits, ContinuousBatch, Job
from dsrlhf.sampling.decoders import CudaGraph, Decoder, OwnDecoder, PackedDecoder, UncachedDecoder
from dsrlhf.sampling.kv_cache import CACHED, FlashNextToken, KeptRows, NextToken
from dsrlhf.sampling.policy_copy import PolicyCopy
from dsrlhf.sampling.sampler import Completion, NamedTensors, Request, Sampler, Seed

# The start-up check's prompts and responses, in tokens. Half of the rows end at once and give way to the others, which
# are the most padded. The last tokens come from a replayed graph.
_PROMPT_LENGTHS = sorted([*range(5, 13)] * 3, reverse=True)
_RESPONSE_LENGTHS = [1] * 12 + [3] * 3 + [6] * 9
_TOKENS_AFTER_AN_IMAGE = 24  # in that check
_HEADROOM = 2  # the length that a batch allows later requests, as a multiple of its first ones' longest


class DecodeMode(Enum):
    """Fastest first. The start-up check picks the first that matches the model's own forward."""

    FLASH = "in a CUDA graph with flash attention"
    GRAPHED = "in a CUDA graph"
    PACKED = "packed"
    PADDED = "in padded waves"
    BY_LENGTH = "in waves of one length"
    UNCACHED = "without a cache, slowly"  # in waves of one length too

    @property
    def is_graphed(self) -> bool:
        return self in (DecodeMode.FLASH, DecodeMode.GRAPHED)

    @property
    def packs(self) -> bool:
        return self.is_graphed or self is DecodeMode.PACKED

    @property
    def needs_one_length(self) -> bool:
        return self in (DecodeMode.BY_LENGTH, DecodeMode.UNCACHED)


class BuiltinSampler(Sampler):
    def __init__(
        self, policy: Policy, setup: EngineSetup, settings: RolloutSettings, say: Callable[[str], None]
    ) -> None:
        self._source = policy.source
        self._own_attention = policy.own_attention
        self._settings = settings
        self._setup = setup
        self._say = say
        self._device = device = setup.world.device
        self._copy = PolicyCopy(policy, device, setup.dtype)
        self._model = self._copy.model
        self._memory = SamplerMemory(shape_of_model(self._model, policy.source), setup.dtype.itemsize)
        self._most_slots = settings.sequences_at_once("builtin", device.type)
        modes = [mode for mode in DecodeMode if device.type == "cuda" or not mode.is_graphed]
        self._ruled_out = {mode: _rules_out(mode, policy, settings) for mode in modes}  # fastest first
        self.mode = modes[0]
        self.routing = policy.replay.form if policy.replay else None
        self._mixtures = mixtures_in(find_blocks(self._model)) if self.routing else []
        self._is_checked = False
        self._trains_vision = policy.trains_vision
        self._tower: FrozenTower | None = None  # from the first image on
        self._has_checked_images = False
        self._kept = KeptRows()
        self._most_kept = math.inf  # bytes

    @property
    def admits_requests(self) -> bool:
        return self.mode.packs

    def has_room_to_merge(self, model: ModelSettings) -> bool:
        """Merged weights decode faster, and are a second copy of the frozen ones."""
        return self._memory.should_merge(model, free_bytes(self._device))

    def load_tensors(self, named_tensors: NamedTensors) -> None:
        self.sleep()
        self._copy.load(named_tensors)
        if not self._is_checked:
            self._choose_mode()
            self._is_checked = True

    def forget(self, episode: Seed) -> None:
        self._kept.pop(episode)

    def sleep(self) -> None:
        self._kept.limit(0)
        self._copy.unload()
        if self._trains_vision:
            self._tower = None

    def generate(self, requests: list[Request]) -> list[Completion]:
        done = dict(self._answers(requests, None, len(requests)))
        return [done[index] for index in range(len(requests))]

    def stream(
        self, requests: list[Request], arrivals: Callable[[], list[Request]], at_once: int
    ) -> Iterator[tuple[int, Completion]]:
        return self._answers(requests, arrivals, at_once)

    def _answers(
        self, requests: list[Request], arrivals: Callable[[], list[Request]] | None, at_once: int
    ) -> Iterator[tuple[int, Completion]]:
        left = dict(enumerate(requests))
        numbers = count(len(left))
        most_new = self._settings.max_new_tokens
        is_asking = False  # an error is then an episode's, which smaller batches would not bring back

        def job_of(index: int) -> Job:
            return Job(index, left[index], left[index].limit(most_new))

        def admitting(first: Job, limits: BatchLimits) -> Callable[[], list[Job]]:
            """From the first request that does not suit the batch, all wait for the next."""
            is_open = True

            def admit() -> list[Job]:
                nonlocal is_open, is_asking
                is_asking = True
                arrived = arrivals() if arrivals else []
                is_asking = False
                admitted = []
                for request in arrived:
                    left[index := next(numbers)] = request
                    job = job_of(index)
                    is_open &= limits.allow(job) and self._kind(job) == self._kind(first)
                    is_open &= bool(self._tower) or not has_images(request.prompt)
                    admitted += [job] if is_open else []
                return admitted

            return admit

        while left:
            jobs = list(map(job_of, left))
            if not self._tower and any(has_images(job.request.prompt) for job in jobs):
                self._start_tower()
            limits = self._limits_for(jobs, at_once if arrivals else len(jobs), is_open=bool(arrivals))
            try:
                for batch in self._batches(jobs, limits.rows):
                    own = limits if arrivals else BatchLimits.of(batch, min(limits.rows, len(batch)))
                    for index, done in self._decode(batch, own, self._source.chat.stop_ids, admitting(batch[0], own)):
                        yield index, done.with_routing(left.pop(index), self.routing)
                continue
            except Exception as error:
                if is_asking or not is_out_of_memory(error):
                    raise
            self._use_less_memory(limits.rows)

    @torch.inference_mode()
    def log_probs_alone(self, tokens: Sequence, temperature: float) -> NDArray[np.float32]:
        """Of its actions, by a forward pass of its own. So their rounding depends on no other sequence."""
        return self._own_log_probs(tokens, temperature).numpy()

    def _own_log_probs(self, tokens: Sequence, temperature: float) -> Tensor:
        inputs = own_inputs(self._source.chat, tokens.ids, self._device, self._setup.dtype)
        actions = torch.as_tensor(np.flatnonzero(tokens.loss_mask), device=self._device)
        self._use_attention(own=True)
        try:
            if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
                logits = self._model(**inputs, use_cache=False, logits_to_keep=actions - 1).logits[0]
            else:
                logits = self._model(**inputs, use_cache=False).logits[0, actions - 1]
        finally:
            self._use_attention()
        return self._log_probs_of(logits.float() / temperature, inputs["input_ids"][0, actions])

    def _log_probs_of(self, logits: Tensor, ids: Tensor) -> Tensor:
        logits[:, self._source.placeholder_ids] = -torch.inf
        return logits.log_softmax(-1).gather(1, ids[:, None])[:, 0].cpu()

    def _start_tower(self) -> None:
        source = self._source
        if source.chat.why_blind or not has_encoders(self._model):
            raise InputError(f"A prompt has an image, and {source.chat.why_blind}. Use a model that reads images.")
        weights = {name: weight.detach() for name, weight in tower_weights(self._model).items()}
        make = FrozenTower if self._trains_vision else FrozenTower.shared
        self._tower = make(self._model, source.chat, self._own_attention, weights)
        if not self._has_checked_images and (reason := why_not(self._check_images)):
            self._tower = None
            raise InputError(f"The built-in sampler cannot decode {source} after an image: {reason}. Use vLLM.")
        self._has_checked_images = True

    @torch.no_grad()
    def _check_images(self) -> None:
        chat = self._source.chat
        prompt = chat.encoder.encode(probe_prompt(chat, probe_keys()[:1]))
        jobs = [Job(0, Request(tuple(prompt), (0,), 1.0), _TOKENS_AFTER_AN_IMAGE)]
        ((_, done),) = self._decode(jobs, BatchLimits.of(jobs, 1), stop_ids=[])
        tokens = Sequence.of(prompt + done.ids, [False] * len(prompt) + [True] * len(done.ids))
        own = partial(self._own_log_probs, tokens, 1.0)
        expected = Expected.of(own, self._model, self._setup.dtype, are_log_probs=True)
        expected.require(torch.tensor(done.log_probs), "its log-probs and a plain forward pass's")

    def _limits_for(self, jobs: list[Job], at_once: int, is_open: bool) -> BatchLimits:
        """As many rows as the free memory holds at full length. What is left may keep episodes between turns."""
        limits = BatchLimits.of(jobs, min(self._most_slots, at_once))
        prefill = min(sum(job.length for job in jobs), self._setup.tokens_per_micro_batch)
        sorts = any(job.request.top_p < 1 for job in jobs)
        free = free_bytes(self._device) + self._kept.nbytes
        rows = min(limits.rows, self._memory.slots(free, prefill, limits.tokens, sorts))

        def spare(tokens: int) -> float:
            return free - self._memory.prefill(prefill) - rows * self._memory.slot(tokens, sorts)

        if is_open:
            # Half of the memory stays for the episodes that wait.
            roomy = _HEADROOM * limits.tokens
            tokens = roomy if spare(roomy) > free / 2 else limits.tokens
            limits = limits._replace(tokens=tokens, new_tokens=self._settings.max_new_tokens)
        share = KEPT_BESIDE_TRAINING if self._settings.max_staleness else 1
        self._kept.limit(min(share * spare(limits.tokens), self._most_kept))
        return limits._replace(rows=rows)

    def _use_less_memory(self, slots: int) -> None:
        """Decoding makes no collective call, so a rank that runs out of memory there recovers by itself."""
        reason = f"Out of memory while rank {self._setup.world.rank} decoded {slots} responses at once."
        if self._kept.nbytes:
            self._most_kept = self._kept.nbytes // 2
            self._kept.limit(0)
            change = "fewer episodes' caches kept between turns"
        elif slots > 1:
            self._most_slots = slots // 2
            change = str(self._most_slots)
        else:
            raise DsrlhfError("Out of memory while generating one response. Lower rollout.max_new_tokens.")
        self._setup.memory.report(f"{reason} Going on with {change}.", False, False)
        free_memory()

    def _kind(self, job: Job) -> tuple[float, ...]:
        """Jobs of one kind can be decoded together."""
        return job.request.top_k, job.request.top_p, job.length if self.mode.needs_one_length else 0

    def _batches(self, jobs: list[Job], slots: int) -> Iterator[list[Job]]:
        """Long prompts first, and equal ones side by side."""
        alike: dict[tuple[float, ...], list[Job]] = defaultdict(list)
        for job in sorted(jobs, key=lambda job: (-job.length, job.request.prompt)):
            alike[self._kind(job)].append(job)
        for members in alike.values():
            yield from [members] if self.mode.packs else _waves(members, slots, self._setup.tokens_per_micro_batch)

    @torch.inference_mode()
    def _decode(
        self, jobs: list[Job], limits: BatchLimits, stop_ids: list[int], arrivals: Callable[[], list[Job]] = list
    ) -> Iterator[tuple[int, Completion]]:
        decoder: Decoder
        parts = self._model, self._tower, self._mixtures
        if self.mode.packs:
            next_token = FlashNextToken if self.mode is DecodeMode.FLASH else NextToken
            decoder = PackedDecoder(*parts, self._setup.tokens_per_micro_batch, next_token, self._kept)
        elif self.mode is DecodeMode.UNCACHED:
            decoder = UncachedDecoder(*parts)
        else:
            decoder = OwnDecoder(*parts, pads=self.mode is DecodeMode.PADDED)
        record = CudaGraph if self.mode.is_graphed else None
        chat, banned = self._source.chat, self._source.placeholder_ids
        batch = ContinuousBatch(jobs, limits, decoder, record, chat, stop_ids, banned, self._device)
        yield from batch.run(arrivals)

    def _choose_mode(self) -> None:
        failed = {}
        for mode, ruled_out in self._ruled_out.items():
            self.mode = mode
            reason = ruled_out or why_not(self._check_mode)
            if not reason:
                break
            failed[mode.value] = reason
        reasons = reasons_against("Not", failed)
        if reason:
            raise InputError(f"The built-in sampler cannot decode {self._source}.{reasons} Use vLLM or a server.")
        self._use_attention()
        self._say(f"The built-in sampler decodes {self.mode.value}.{reasons}")

    def _use_attention(self, own: bool = False) -> None:
        set_attention(self._model, CACHED if self.mode.packs and not own else self._own_attention)

    @torch.no_grad()
    def _check_mode(self) -> None:
        """Raises `Unsupported` unless a few responses have the log-probs of the model's plain forward."""
        lengths = [6] * len(_PROMPT_LENGTHS) if self.mode.needs_one_length else _PROMPT_LENGTHS
        # Each repeats two tokens. What follows then depends on the cache far more than after random ones.
        pairs = np.reshape(random_ids(self._source, 2 * len(lengths)), (-1, 2))
        prompts = [tuple(np.resize(pair, length).tolist()) for pair, length in zip(pairs, lengths, strict=True)]
        jobs = [Job(row, Request(prompts[row], (row,), 1.0), limit) for row, limit in enumerate(_RESPONSE_LENGTHS)]
        self._use_attention()
        done = dict(self._decode(jobs, BatchLimits.of(jobs, len(jobs)), stop_ids=[]))

        # Each column is compared apart, as the prefill, a plain step, a capture and a replay can each be at fault.
        places = sorted((column, row) for row in done for column in range(len(done[row].ids)))
        found = torch.tensor([done[row].log_probs[column] for column, row in places])
        rows, positions = torch.tensor([(row, lengths[row] + column) for column, row in places]).to(self._device).T
        sequences = [torch.tensor([*prompt, *done[row].ids]) for row, prompt in enumerate(prompts)]
        padded = torch.nn.utils.rnn.pad_sequence(sequences, True, prompts[0][0]).to(self._device)

        def own_log_probs() -> Tensor:
            logits = self._model(input_ids=padded, use_cache=False).logits[rows, positions - 1]
            return self._log_probs_of(logits.float(), padded[rows, positions])

        self._use_attention(own=True)
        expected = Expected.of(own_log_probs, self._model, self._setup.dtype, are_log_probs=True)
        columns = Counter(column for column, _ in places)
        expected.require(found, "its log-probs and a plain forward pass's", list(columns.values()))


def _rules_out(mode: DecodeMode, policy: Policy, settings: RolloutSettings) -> str | None:
    if mode.packs and policy.path is not ForwardPath.PACKED:
        return "the model does not run with packed sequences"
    if mode.packs and (policy.tells_boundaries or policy.separate_layers):
        return "the model carries more state than keys and values"
    # Which tokens such a layer picks matters only past the start-up check's length.
    layer_types = getattr(policy.source.config.get_text_config(), "layer_types", None) or ()
    if mode is DecodeMode.PADDED and "indexed_attention" in layer_types:
        return "padding on the left may change which tokens its sparse attention picks"
    if mode.is_graphed and settings.enforce_eager:
        return "rollout.enforce_eager is set"
    if mode.is_graphed and settings.max_staleness:
        return "under rollout.max_staleness the trainer would use the device during a capture"
    return None


def _waves(jobs: list[Job], slots: int, budget: int) -> Iterator[list[Job]]:
    """For a decoder that cannot refill. In its padded prefill, each distinct prompt is as long as the first."""
    wave: list[Job] = []
    prompts: set[tuple[int, ...]] = set()
    for job in jobs:
        prompts.add(job.request.prompt)
        is_over_budget = len(prompts) > 1 and len(prompts) * wave[0].length > budget
        if is_over_budget or len(wave) == slots:
            yield wave
            wave = []
            prompts = {job.request.prompt}
        wave.append(job)
    yield wave
