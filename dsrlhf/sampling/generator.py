"""Chooses and starts a sampler, and pairs it with the model whose weights it takes."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from dsrlhf.config.deepspeed_json import keeps_weights_on_nvme
from dsrlhf.config.rollout import SERVERS, RolloutSettings
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError, ServerError, ServerRefusal, first_line
from dsrlhf.memory.shape import is_mixture, shape_of
from dsrlhf.models.network import count_weights
from dsrlhf.models.policy import Policy
from dsrlhf.models.quantization import is_packed
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.choices import choose_sampler, sends_adapter
from dsrlhf.sampling.direct_sync import DirectSync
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
    weights: WeightSync | DirectSync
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
        why_dense = None if is_mixture(source) else "it is not a mixture of experts"
        self._require_unless_auto(rollout, source, why_dense)
        wants_routing = bool(model and rollout.routing_replay and not why_dense)
        limit = source.length_limit(max_length)
        self._options = SamplerSetup(rollout, limit, adapter_rank, has_images, wants_routing, setup.world.device)
        self._servers = []
        self._why_not_direct: str | None = None
        if rollout.name in SERVERS:
            self._servers = [_SERVER_KINDS[rollout.name](url, source, self._options) for url in rollout.url]
            connect_all(self._servers, setup.world)
            self._why_not_direct = self._check_offers(rollout, setup)

    @staticmethod
    def _require_unless_auto(rollout: RolloutSettings, source: ModelSource, why_no_replay: str | None) -> None:
        if why_no_replay and rollout.routing_replay is True:
            raise InputError(f"rollout.routing_replay=true cannot apply to {source}: {why_no_replay}. Remove it.")

    def _check_offers(self, rollout: RolloutSettings, setup: EngineSetup) -> str | None:
        """Refuses servers that lack what the settings ask for. Returns why weights cannot go to them directly."""
        why_not_direct = None
        for server in self._servers:
            if server.why_no_routing and rollout.routing_replay is True:
                raise server.client.error(f"{server.why_no_routing}, which rollout.routing_replay=true cannot use.")
            if server.why_not_direct and rollout.weight_sync == "direct":
                raise server.client.error(f"takes no weights directly, as it {server.why_not_direct}.")
            why_not_direct = why_not_direct or (
                server.why_not_direct and f"{server.client.url} {server.why_not_direct}"
            )
        if rollout.max_staleness and keeps_weights_on_nvme(setup.base_config["zero_optimization"]):
            why_not_direct = "weights on NVMe cannot be kept for a sampler that lags"
            if rollout.weight_sync == "direct":
                raise InputError(f"rollout.weight_sync=direct: {why_not_direct}. Set it to files.")
        return why_not_direct

    def _start_replay(self, engine: Engine[Policy]) -> str | None:
        """Returns why there is none, for a mixture that was to have one."""
        if not self._options.wants_routing:
            return None
        silent = next((server for server in self._servers if server.why_no_routing), None)
        reason = f"{silent.client.url} {silent.why_no_routing}" if silent else engine.start_replay()
        self._require_unless_auto(self._options.rollout, engine.network.source, reason)
        return reason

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
        takes_adapter = all(server.takes_adapter for server in self._servers)
        if options.adapter_rank and (outgrew_adapter(policy) or not takes_adapter):
            options = replace(options, adapter_rank=0)
        name, reason = self._choose(is_packed(policy.model))
        line = f"Sampler: {name}{f', as {reason}' if reason else ''}."
        sends = f"Each sync sends {'the adapter' if options.adapter_rank else 'all weights'}."

        why_no_replay = self._start_replay(engine)

        sampler: Sampler
        weights: WeightSync | DirectSync | None = None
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
            routing = policy.replay.form if policy.replay else None
            sampler = ServerSampler(self._servers, world, options, policy.source.embedding_rows, routing)
        at_end(sampler.close)
        if isinstance(sampler, ServerSampler) and not options.adapter_rank:
            weights = self._direct_sync(engine, sampler, folder, say)

        why_no_replay = why_no_replay or sampler.why_no_routing
        self._require_unless_auto(rollout, policy.source, why_no_replay)
        if options.wants_routing:
            say(f"No routing replay: {why_no_replay}." if why_no_replay else "Updates replay the sampler's experts.")

        through_files = WeightSync(engine, sampler, folder, is_adapter=bool(options.adapter_rank))
        through_files.clear()
        at_end(through_files.clear)
        limits = LengthLimits(options.max_length, rollout.max_new_tokens)
        return Generator(policy.source, world, sampler, weights or through_files, limits)

    def _direct_sync(
        self, engine: Engine[Policy], sampler: ServerSampler, folder: Path, say: Callable[[str], None]
    ) -> DirectSync | None:
        """None where all weights go through files."""
        gigabytes = count_weights(engine.network.model.parameters()) * engine.setup.dtype.itemsize / 1e9
        choice, why_not = self._options.rollout.weight_sync, self._why_not_direct
        if choice != "files" and not why_not:
            direct = DirectSync(engine, sampler)
            has_joined = False
            try:
                sampler.join()
                has_joined = True
                if choice == "auto":
                    direct.send()  # NCCL connects only now, and refuses a server on one of the trainer's GPUs
            except ServerError as error:
                # A server that has not answered may still be waiting for the broadcast, and would load no file.
                if choice == "direct" or (has_joined and not isinstance(error, ServerRefusal)):
                    raise
                why_not = first_line(error).removesuffix(".")
            else:
                say(f"At each step rank 0 broadcasts {gigabytes:.3g} GB to each server.")
                return direct
        reason = f" Not directly: {why_not}." if choice == "auto" else ""
        say(
            f"At each step rank 0 writes {gigabytes:.3g} GB to {folder / '.sampler'}, and each server reads it.{reason}"
        )
        return None
