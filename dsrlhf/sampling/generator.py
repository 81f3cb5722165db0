"""Chooses and starts a sampler, and pairs it with the model whose weights it takes."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from dsrlhf.config.rollout import SERVERS, RolloutSettings
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError
from dsrlhf.memory.shape import shape_of
from dsrlhf.models.network import count_weights
from dsrlhf.models.policy import Policy
from dsrlhf.models.quantization import is_packed
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.choices import choose_sampler, sends_adapter
from dsrlhf.sampling.sampler import Completion, Request, Sampler, SamplerSetup, cut_at_stop
from dsrlhf.sampling.server import Server, ServerSampler, connect_all
from dsrlhf.sampling.sglang_server import SGLangServer
from dsrlhf.sampling.vllm import VLLMSampler
from dsrlhf.sampling.vllm_server import VLLMServer
from dsrlhf.sampling.weight_sync import WeightSync, outgrew_adapter

_SERVER_KINDS: dict[str, Callable[[str, ModelSource, SamplerSetup], Server]] = {
    "vllm-server": VLLMServer,
    "sglang": SGLangServer,
}


class LengthLimits(NamedTuple):
    """In tokens."""

    total: int
    reply: int

    @classmethod
    def of(cls, source: ModelSource, total: int | None, reply: int | None, key: str) -> Self:
        total = source.length_limit(total or 8192)
        if reply and reply >= total:
            raise InputError(f"{key}={reply} leaves {source} no room for a prompt in {total} tokens. Lower it.")
        return cls(total, reply or min(1024, total // 2))

    @property
    def prompt(self) -> int:
        return self.total - self.reply


@dataclass(frozen=True)
class Generator:
    source: ModelSource
    world: World
    sampler: Sampler
    weights: WeightSync
    limits: LengthLimits
    wait_until_free: Callable[[], None] = lambda: None  # where another thread uses the sampler too

    @classmethod
    def builtin(cls, engine: Engine[Policy], limits: LengthLimits, say: Callable[[str], None]) -> Self:
        """For work that has no `rollout.*` settings."""
        sampler = BuiltinSampler(engine.network, engine.setup, RolloutSettings(max_new_tokens=limits.reply), say)
        return cls(engine.network.source, engine.world, sampler, WeightSync(engine, sampler, None), limits)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Collective. Within it the sampler has the engine's weights as they are now."""
        self.wait_until_free()
        self.weights.send()
        yield
        self.sampler.sleep()

    def generate(self, requests: list[Request]) -> list[Completion]:
        """For this rank's own requests."""
        pairs = zip(requests, self.sampler.generate(requests), strict=True)
        return [self._ended(done, request) for request, done in pairs]

    def _ended(self, completion: Completion, request: Request) -> Completion:
        """A sampler need not read a request's own limit. SGLang may say "length" of a stop token at the limit."""
        chat = self.source.chat
        most = request.limit(len(completion.ids))
        if most < len(completion.ids):
            completion = completion.first(most, "length")
        if completion.ids and completion.ids[-1] in chat.stop_ids:
            completion = replace(completion, finish_reason="stop")
        return cut_at_stop(chat, completion, request.stop)


class GeneratorLoader:
    def __init__(
        self, rollout: RolloutSettings, source: ModelSource, max_length: int, setup: EngineSetup, has_images: bool
    ) -> None:
        """Collective. It needs no weights, so a server that cannot serve the run is refused before any are loaded.

        `has_images` is whether a prompt may have any.
        """
        self._on_gpu = setup.world.device.type == "cuda"
        self._choose = partial(choose_sampler, rollout, self._on_gpu, bool(importlib.util.find_spec("vllm")))
        model = setup.model
        adapter_rank = 0
        if model and model.lora_rank and self._choose(bool(model.quantization))[0] != "builtin":
            shape = shape_of(source.key, source.path, True, source.trust_remote_code)
            if sends_adapter(rollout, model, shape, self._on_gpu and setup.dtype.itemsize > 2, source.adapter):
                adapter_rank = model.lora_rank
        has_images = has_images and bool(source.chat.images)
        self._options = SamplerSetup(rollout, source.length_limit(max_length), adapter_rank, has_images)
        self._servers = []
        if rollout.name in SERVERS:
            self._servers = [_SERVER_KINDS[rollout.name](url, source, self._options) for url in rollout.url]
            connect_all(self._servers, setup.world)

    def load(
        self,
        engine: Engine[Policy],
        folder: Path,
        at_end: Callable[[Callable[[], None]], object],
        say: Callable[[str], None],
    ) -> Generator:
        """A sampler that reads weights from disk gets them through `folder`."""
        policy = engine.network
        world = engine.world
        options = self._options
        rollout = options.rollout
        if options.adapter_rank and outgrew_adapter(policy):
            options = replace(options, adapter_rank=0)
        name, reason = self._choose(is_packed(policy.model))
        line = f"Sampler: {name}{f', as {reason}' if reason else ''}."
        sends = f"Each sync sends {'the adapter' if options.adapter_rank else 'all weights'}."

        sampler: Sampler
        if name == "builtin":
            unused = ", ".join(f"rollout.{key}" for key in rollout.unused_by(name))
            say(line + (f" It does not use {unused}." if unused else ""))
            sampler = BuiltinSampler(policy, engine.setup, rollout, say)
        elif name == "vllm":
            size = rollout.tensor_model_parallel_size
            say(f"{line} TP {size} x DP {world.size // size}. {sends}")
            if self._on_gpu:
                say("Starting vLLM. The first time, it may download and compile kernels for several minutes.")
            sampler = VLLMSampler(policy, engine.setup, options)
        else:
            assert name in SERVERS
            say(f"{line} {sends}")
            if not options.adapter_rank:
                gigabytes = count_weights(policy.model.parameters()) * engine.setup.dtype.itemsize / 1e9
                say(
                    f"At each step rank 0 writes {gigabytes:.3g} GB to {folder / '.sampler'}, and each server reads it."
                )
            sampler = ServerSampler(self._servers, world, options, policy.source.embedding_rows)

        weights = WeightSync(engine, sampler, folder, is_adapter=bool(options.adapter_rank))
        weights.clear()
        at_end(weights.clear)
        at_end(sampler.close)
        limits = LengthLimits(options.max_length, rollout.max_new_tokens)
        return Generator(policy.source, world, sampler, weights, limits)
