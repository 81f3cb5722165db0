"""What a sampler is: token ids in, token ids and log-probs out."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.sequence import Routing
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError
from dsrlhf.models.routing import RoutingForm
from dsrlhf.models.source import ModelSource

FinishReason = Literal["stop", "length"]
NamedTensors = Iterable[tuple[str, Tensor]]
Seed = tuple[int, ...]
WITHOUT_REPLAY = "To train with the trainer's own choice of experts, set rollout.routing_replay=false."
_LOWEST_BIAS = -100.0  # that vLLM takes


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    seed: tuple[int, ...]  # decides this sample's draws, wherever and beside whatever it is generated
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    stop: tuple[str, ...] = ()  # the token that completes one of these texts is the last
    max_new_tokens: int | None = None  # where it is to be shorter than the sampler's own limit
    offset: int = 0  # how many of the prompt's last tokens this seed has already drawn, in an earlier request
    episode: Seed | None = None  # where a later request may go on from this one: what those two have in common
    routing_from: int | None = None  # the prompt's first token whose experts are wanted, if any are

    def routed_tokens(self, new_tokens: int) -> int:
        """How many of them a completion of that length has the experts of."""
        assert self.routing_from is not None
        return len(self.prompt) - self.routing_from + new_tokens - 1

    def limit(self, samplers_own: int) -> int:
        return min(samplers_own, self.max_new_tokens or samplers_own)

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def integer_seed(self) -> int:
        """Another for each offset. The same draws again would make the rest of a reply depend on its start."""
        return integer_seed(self.seed, self.offset)


def integer_seed(seed: tuple[int, ...], index: int = 0) -> int:
    """In 63 bits, for whatever takes one number."""
    return int(np.random.default_rng(seed).integers(2**63, size=index + 1)[-1])


@dataclass(frozen=True)
class SamplingParams:
    """What a batch's requests have in common."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    with_routing: bool = field(default=False, repr=False)  # stored evaluations are known by the rest

    @classmethod
    def of(cls, settings: RolloutSettings) -> Self:
        return cls(settings.temperature, settings.top_p, settings.top_k, tuple(settings.stop))

    @classmethod
    def for_validation(cls, settings: RolloutSettings) -> Self:
        own = {"temperature": settings.val_temperature, "top_p": settings.val_top_p, "top_k": settings.val_top_k}
        given: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
        return replace(cls.of(settings), **given)

    def request(self, prompt: Sequence[int], seed: tuple[int, ...], max_new_tokens: int | None = None) -> Request:
        return Request(tuple(prompt), seed, self.temperature, self.top_p, self.top_k, self.stop, max_new_tokens)


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # ends with the stop token, if one came
    log_probs: list[float]  # of each id, at the request's temperature
    finish_reason: FinishReason
    renormalised: bool = False  # whether the log-probs are among what top-k and top-p keep, and not among all tokens
    routing: Routing | None = field(default=None, compare=False)  # from `routing_from` on, without the last id's

    def first(self, count: int, finish_reason: FinishReason) -> Self:
        """Every field that has an entry for each id must be cut here."""
        ids = self.ids[:count]
        routing = None if self.routing is None else self.routing[: len(self.routing) - len(self.ids) + len(ids)]
        return replace(self, ids=ids, log_probs=self.log_probs[:count], finish_reason=finish_reason, routing=routing)

    def with_routing(self, request: Request, form: RoutingForm | None) -> Self:
        """Checks and trims what a sampler has put in `routing`. A ValueError's message is a clause."""
        if request.routing_from is None:
            return replace(self, routing=None)
        assert form
        return replace(self, routing=form.read(self.routing, request.routed_tokens(len(self.ids))))


class Sampler:
    """`WeightSync` wakes it with the policy's weights, by one of the two `load` methods."""

    takes_tensors = True  # whether it has `load_tensors`. An adapter alone always comes as a folder
    is_collective = False  # whether every rank must call `generate` together, as under tensor parallelism
    routing: RoutingForm | None = None  # where it tells the experts that it chose
    why_no_routing = ""  # a clause, where it was to and cannot

    @property
    def admits_requests(self) -> bool:
        """Whether it has `stream`."""
        return False

    def load_tensors(self, named_tensors: NamedTensors) -> None:
        """Every weight, a block at a time. It must read the stream to its end, as each block is a collective."""
        raise NotImplementedError

    def load_folder(self, folder: Path, world: World) -> None:
        """Collective over `world`. A peft adapter if `SamplerSetup.adapter_rank` is set, and otherwise a model."""
        raise NotImplementedError

    def generate(self, requests: list[Request]) -> list[Completion]:
        """Answers this rank's requests, in order. There may be none."""
        raise NotImplementedError

    def stream(
        self, requests: list[Request], arrivals: Callable[[], list[Request]], at_once: int
    ) -> Iterator[tuple[int, Completion]]:
        """Answers each as it ends, and meanwhile takes up those that arrive. They are numbered as they came.

        Each is cut at its limit and its stop strings. `arrivals` does not wait, and `at_once` is the most episodes
        that are under way.
        """
        raise NotImplementedError

    def forget(self, episode: Seed) -> None:
        """No further request of it will come."""

    def sleep(self) -> None:
        """Frees memory for training, until the next weights come."""

    def close(self) -> None:
        """At the end of the run."""


@dataclass(frozen=True)
class SamplerSetup:
    """What vLLM or a server must be ready for."""

    rollout: RolloutSettings
    max_length: int  # of a prompt with its response
    adapter_rank: int  # of the adapter that each sync sends; 0 where it sends all weights
    has_images: bool = False  # whether a prompt may have any
    wants_routing: bool = False  # whether it is to tell a mixture's experts, if it can
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it cannot change); the trainer's


def vllm_sampling(request: Request, max_new_tokens: int, source: ModelSource) -> dict[str, Any]:
    """For vLLM, in the process or as a server. A field that is left out could come from the checkpoint."""
    # Where it reports experts and none are wanted, it is told to skip the prompt's.
    skipped = len(request.prompt) - 1 if request.routing_from is None else request.routing_from
    return {
        "routed_experts_prompt_start": skipped,
        "max_tokens": request.limit(max_new_tokens),
        "temperature": request.temperature,
        "seed": request.integer_seed,
        "logprobs": 0,  # of the sampled token, and no other
        "stop_token_ids": source.chat.stop_ids,
        "logit_bias": dict.fromkeys(source.placeholder_ids, _LOWEST_BIAS) or None,
        "ignore_eos": True,  # no stop tokens but those
        "stop": list(request.stop),
        "skip_special_tokens": False,  # a stop string may hold one
        "spaces_between_special_tokens": False,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "min_p": 0.0,
        **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    }


def require_same_prompt(theirs: Sequence[int], prompt: Sequence[int], source: ModelSource, fix: str) -> None:
    """vLLM takes one placeholder for each image, and expands it with a processor of its own."""
    ours = source.chat.require_images().model_ids(prompt).tolist()
    if list(theirs) != ours:
        raise InputError(
            f"vLLM makes other tokens of a prompt with images than the processor of {source} does: {len(theirs)} "
            f"against {len(ours)}. {fix}"
        )


def _holds_stop(chat: ChatFormat, ids: Sequence[int], stop: Sequence[str]) -> bool:
    text = chat.decode_reply(ids)
    return any(string in text for string in stop)


def has_just_stopped(chat: ChatFormat, ids: Sequence[int], stop: Sequence[str], new: int = 1) -> bool:
    """For a response that held no stop string before its last `new` tokens."""
    if not stop:
        return False
    # A token has at least one byte. One more goes in front, as decoding may drop a leading blank.
    window = max(len(string.encode()) for string in stop) + new
    return _holds_stop(chat, ids[-window:], stop)


def cut_at_stop(chat: ChatFormat, completion: Completion, stop: Sequence[str]) -> Completion:
    """Up to the token that completes the first stop string, wherever the sampler itself has ended."""
    ids = completion.ids
    if not stop or not _holds_stop(chat, ids, stop):
        return completion
    length = bisect_left(range(len(ids) + 1), True, key=lambda count: _holds_stop(chat, ids[:count], stop))
    return completion.first(length, "stop")
