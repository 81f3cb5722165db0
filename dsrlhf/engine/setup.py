"""From settings and hardware to the configuration that DeepSpeed is given."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from deepspeed.runtime.config import DeepSpeedConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from dsrlhf.config.deepspeed_json import DEFAULT_BUCKET, for_ranks, offloads, read_deepspeed_json, with_offload
from dsrlhf.config.model import ModelSettings
from dsrlhf.config.sections import EngineSettings, OptimSettings, require_groups_divide
from dsrlhf.config.stages import StageSettings
from dsrlhf.engine.flops import peak_flops
from dsrlhf.engine.memory import MemoryLimit
from dsrlhf.engine.mesh import Mesh
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError


@dataclass(frozen=True)
class EngineSetup:
    """What all the engines of a run have in common."""

    mesh: Mesh
    dtype: torch.dtype
    token_budget: int
    base_config: dict[str, Any]
    model: ModelSettings | None  # None where nothing trains
    seed: int
    engine: EngineSettings
    memory: MemoryLimit = field(default_factory=MemoryLimit)
    peak_flops: float | None = None  # of one device, if known
    micro_batch_size: int | None = None  # most sequences, or pairs
    quantizes: bool = False  # this role's frozen weights

    @classmethod
    def of(cls, settings: StageSettings, world: World) -> Self:
        """For a stage."""
        with _as_input_error():
            settings.require_ranks(world.size)
        config = read_deepspeed_json(settings.engine, settings)
        setup = cls._on_hardware(settings.engine, config, world, settings.trains_in_full)
        setup = replace(setup, model=settings.model, seed=settings.trainer.seed)
        setup._require_accepted(settings.engine, settings.optimizers()[0])
        return setup

    @classmethod
    def frozen(cls, engine: EngineSettings, world: World, groups: Mapping[str, int] | None = None) -> Self:
        """For models that only score or generate. `groups` are a sampler's sizes of groups of ranks, by key."""
        with _as_input_error():
            require_groups_divide({**engine.group_sizes(), **(groups or {})}, world.size)
        setup = cls._on_hardware(engine, read_deepspeed_json(engine), world, trains_in_full=False)
        setup._require_accepted(engine, optim=None)
        return setup.for_role("reward", engine)  # the one role that these commands' engine.param_offload can name

    @classmethod
    def _on_hardware(cls, engine: EngineSettings, config: dict[str, Any], world: World, trains_in_full: bool) -> Self:
        from_settings = None if engine.dtype == "auto" else engine.dtype == "bf16"
        bf16 = config.get("bf16", {}).get("enabled", from_settings)
        if bf16 is None:
            bf16 = all(world.gather(_has_fast_bf16(world.device)))
        config = for_ranks(config, engine, world.size, bf16, trains_in_full)
        dtype = torch.bfloat16 if bf16 else torch.float32
        device_name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else ""
        peak = engine.peak_tflops * 1e12 if engine.peak_tflops else peak_flops(device_name, dtype)
        mesh = Mesh.of(world, engine.sequence_parallel_size, engine.expert_parallel_size)
        budget = engine.token_budget(world.device.type)
        return cls(mesh, dtype, budget, config, model=None, seed=0, engine=engine, peak_flops=peak)

    def _require_accepted(self, engine: EngineSettings, optim: OptimSettings | None) -> None:
        try:
            DeepSpeedConfig(self.config(optim))
        except (ValueError, AssertionError) as error:
            raise InputError(f"DeepSpeed refuses engine.ds_config={engine.ds_config}: {error}") from None

    def for_role(self, role: str, settings: EngineSettings) -> Self:
        pinned = self.world.device.type != "cpu"
        config = with_offload(self.base_config, role, settings, pinned)
        return replace(self, base_config=config, micro_batch_size=settings.micro_batch_size)

    @property
    def world(self) -> World:
        return self.mesh.world

    @property
    def tokens_per_micro_batch(self) -> int:
        """The token budget, or less once that has run out of memory."""
        return self.memory.tokens or self.token_budget

    @property
    def zero_stage(self) -> int:
        return int(self.base_config["zero_optimization"]["stage"])

    @property
    def offloads_weights(self) -> bool:
        return offloads(self.base_config["zero_optimization"], "param")

    @property
    def gathers(self) -> bool:
        """Whether weights are gathered before use. A single rank's shard is already the whole weight."""
        return self.zero_stage == 3 and (self.world.size > 1 or self.offloads_weights)

    @property
    def clips_itself(self) -> bool:
        """Without ZeRO and in fp32, DeepSpeed does not report the gradient norm, so the engine clips and measures."""
        return self.zero_stage == 0 and self.dtype == torch.float32

    def config(self, optim: OptimSettings | None, trained: int = 0) -> dict[str, Any]:
        """For an engine that trains with `optim`, or for a frozen one. `trained` counts its trainable weights."""
        config = copy.deepcopy(self.base_config)
        config |= {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "managed_gradient_accumulation": False,  # the number of micro-batches changes from step to step
            "gradient_clipping": optim.clip_grad if optim and not self.clips_itself else 0.0,
            "bf16": config.get("bf16", {}) | {"enabled": self.dtype == torch.bfloat16},
        }
        config.setdefault("zero_force_ds_cpu_optimizer", False)  # DeepSpeed's own optimizers need a compiler
        config.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the device in each micro-batch
        zero = config["zero_optimization"]
        if optim is None:
            # Stages 1 and 2 shard only what training adds.
            if self.zero_stage < 3:
                zero = config["zero_optimization"] = {"stage": 0}
            zero.pop("offload_optimizer", None)
        elif self.dtype == torch.bfloat16 and self.zero_stage > 0:
            # Summing micro-batches and ranks in bf16 loses about 1% of the gradient.
            config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
            config.setdefault("communication_data_type", "fp32")
        if trained and self.zero_stage > 0:
            # An adapter's gradients are often far fewer than the bucket that DeepSpeed keeps for them.
            zero["reduce_bucket_size"] = min(zero.get("reduce_bucket_size", DEFAULT_BUCKET), trained)
        if self.zero_stage == 3:
            # Swaps torch's linear for a slower one that lets go of gathered weights. A recomputed block holds none.
            keeps_activations = self.model is not None and self.model.gradient_checkpointing is not True
            zero.setdefault("memory_efficient_linear", self.gathers and keeps_activations)
            if not self.gathers:
                # A single rank's shard is the whole weight, so prefetching would only cost time.
                zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
        return config

    @contextmanager
    def sharded_loading(self, optim: OptimSettings | None) -> Iterator[None]:
        """Under ZeRO-3, `from_pretrained` then shards each layer as it is built."""
        held = HfDeepSpeedConfig(self.config(optim))  # transformers keeps only a weak reference
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
            del held


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without these instructions bf16 is several times slower than fp32; with them, several times faster.
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
