"""Reads a ZeRO preset or a user's DeepSpeed JSON, and refuses what contradicts the run's settings."""

import json
from pathlib import Path
from typing import Any

from dsrlhf.config import shipped
from dsrlhf.config.sections import EngineSettings
from dsrlhf.config.stages import StageSettings
from dsrlhf.errors import InputError

DEFAULT_BUCKET = 5e8  # DeepSpeed's reduce_bucket_size, in elements
_SET_ELSEWHERE = {
    "train_batch_size": "data.train_batch_size",
    "train_micro_batch_size_per_gpu": "engine.max_tokens_per_rank",
    "gradient_accumulation_steps": "engine.max_tokens_per_rank",
    "managed_gradient_accumulation": "engine.max_tokens_per_rank",
    "gradient_clipping": "optim.clip_grad",
    "optimizer": "the optim.* settings",
    "scheduler": "optim.schedule and optim.warmup_ratio",
    "fp16": "engine.dtype (bf16 or fp32)",
    "amp": "engine.dtype (bf16 or fp32)",
    "torch_autocast": "engine.dtype (bf16 or fp32)",
    "activation_checkpointing": "model.gradient_checkpointing",
    "sequence_parallel_size": "engine.sequence_parallel_size",
    "expert_parallel": "engine.expert_parallel_size",
}
# These change which ranks see which data, and the engine would then average the wrong gradients.
_UNSUPPORTED = ("tensor_parallel", "pipeline", "hybrid_engine")
# Of zero_optimization, with the value that turns each off. They take every weight to be sharded over all ranks.
_NOT_WITH_EXPERT_GROUPS = {
    "zero_hpz_partition_size": 1,
    "mics_shard_size": -1,
    "zero_quantized_gradients": False,
    "zero_quantized_weights": False,
    "zero_quantized_nontrainable_weights": False,
}


def read_deepspeed_json(engine: EngineSettings, training: StageSettings | None = None) -> dict[str, Any]:
    """The file's content without the keys that the engine fills in. Values of "auto" are left to it too.

    `training` is the stage that it must agree with. Without one, its entries about training are dropped unread.
    """
    name = engine.ds_config
    presets = shipped.presets()
    try:
        config = json.loads(presets.get(name, Path(name)).read_bytes(), object_hook=_without_auto)
    except OSError:
        raise InputError(f"engine.ds_config={name} is neither a file nor one of {', '.join(presets)}.") from None
    except ValueError as error:
        raise InputError(f"engine.ds_config: {name} is not valid JSON: {error}.") from None

    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (0, 1, 2, 3):
        raise InputError(f'{name} must name a ZeRO stage from 0 to 3: {{"zero_optimization": {{"stage": 3}}}}.')
    for key, needed in (("param_offload", 3), ("optimizer_offload", 1)):
        if getattr(engine, key) and zero["stage"] < needed:
            raise InputError(f"engine.{key} does not work with ZeRO-{zero['stage']}. Use engine.ds_config=zero3.")
    if engine.expert_parallel_size > 1:
        _require_suits_expert_groups(zero, name)
    for key in _UNSUPPORTED:
        if key in config:
            raise InputError(f'{name}: "{key}" is not supported. Remove it.')
    for key, setting in _SET_ELSEWHERE.items():
        if key in config and not _agrees(key, config.pop(key), engine, training):
            raise InputError(f'{name}: dsrlhf sets "{key}" itself. Remove it, and use {setting}.')

    bf16 = config.get("bf16", {})
    if not isinstance(bf16, dict):
        raise InputError(f'{name}: "bf16" must be an object, such as {{"enabled": true}}.')
    if "enabled" in bf16 and engine.dtype not in ("auto", "bf16" if bf16["enabled"] else "fp32"):
        raise InputError(f'{name}: "bf16" contradicts engine.dtype={engine.dtype}. Remove one.')
    return config


def _require_suits_expert_groups(zero: dict[str, Any], name: str) -> None:
    if zero["stage"] < 3:
        raise InputError(
            f"engine.expert_parallel_size does not work with ZeRO-{zero['stage']}. Use engine.ds_config=zero3."
        )
    keys = [key for key, off in _NOT_WITH_EXPERT_GROUPS.items() if zero.get(key, off) != off]
    if keys := keys + (["nvme"] if keeps_weights_on_nvme(zero) else []):
        raise InputError(f'{name}: "{keys[0]}" does not work with engine.expert_parallel_size. Remove one.')


def keeps_weights_on_nvme(zero: dict[str, Any]) -> bool:
    return bool(zero.get("offload_param", {}).get("device") == "nvme")


def for_ranks(
    config: dict[str, Any], engine: EngineSettings, ranks: int, bf16: bool, trains_in_full: bool
) -> dict[str, Any]:
    """On one rank, the `zero3` preset would only cost time, with hooks that gather nothing.

    ZeRO-2 stands in where gradients must be summed in fp32. Full fine-tuning keeps ZeRO-3, which steps in parts.
    """
    has_offload = engine.param_offload or engine.optimizer_offload
    if engine.ds_config != "zero3" or ranks > 1 or has_offload or trains_in_full:
        return config
    zero = {"stage": 2, "reduce_bucket_size": 50_000_000} if bf16 else {"stage": 0}
    return config | {"zero_optimization": zero}


def _without_auto(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value != "auto"}


def offloads(zero: dict[str, Any], what: str) -> bool:
    """Whether a `zero_optimization` section moves the `param`s, or the `optimizer`, off the device."""
    return bool(zero.get(f"offload_{what}", {}).get("device", "none") != "none")


def with_offload(config: dict[str, Any], role: str, settings: EngineSettings, pinned: bool = True) -> dict[str, Any]:
    """For that role. Where the JSON file has an offload of its own, that applies to every role."""
    zero = dict(config["zero_optimization"])
    for what, roles in (("param", settings.param_offload), ("optimizer", settings.optimizer_offload)):
        if {role, "all"}.intersection(roles) and not offloads(zero, what):
            zero[f"offload_{what}"] = {"device": "cpu", "pin_memory": pinned}
    return config | {"zero_optimization": zero}


def _agrees(key: str, value: Any, engine: EngineSettings, training: StageSettings | None) -> bool:
    """Whether the run does what this entry asks for anyway."""
    if key == "sequence_parallel_size":
        return value == engine.sequence_parallel_size
    if key in ("fp16", "amp", "torch_autocast"):
        return isinstance(value, dict) and not value.get("enabled")
    if training is None:
        return True
    match key:
        case "train_batch_size":
            return value == training.data.train_batch_size
        case "train_micro_batch_size_per_gpu" | "gradient_accumulation_steps":
            return value == 1  # a micro-batch is one packed row
        case "gradient_clipping":
            return all(value == optim.clip_grad for optim in training.optimizers())
        case "optimizer":
            return value in ({"type": "AdamW"}, {"type": "AdamW", "params": {}})
    return not value
