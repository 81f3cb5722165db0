"""Settings that make a run fit. Those that cost the least speed are tried first, and LoRA and 4 bits last."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from dsrlhf.config.stages import PPOSettings, StageSettings
from dsrlhf.config.syntax import Flat
from dsrlhf.errors import InputError
from dsrlhf.models.role import USABLE
from dsrlhf.planning.estimate import Machine, Plan, uses_vllm

# The settings and plan that a run would have, on that machine and with those changes. Impossible ones raise.
Planner = Callable[[Machine, Flat], tuple[StageSettings, Plan]]

_MOST_RANKS, _NODE, _FEWEST_TOKENS = 1024, 8, 1024
_TILE = 4096
_SHARE = "rollout.gpu_memory_utilization"


class Advice(NamedTuple):
    changes: Flat
    plan: Plan  # with them. Its machine may have more ranks


class _Trial(NamedTuple):
    changes: Flat
    settings: StageSettings
    plan: Plan


def advise(planner: Planner, machine: Machine) -> Advice | None:
    while machine.ranks <= _MOST_RANKS:
        if (trial := _search(planner, machine)).plan.fits:
            return Advice(trial.changes, trial.plan)
        machine = replace(machine, ranks=2 * machine.ranks)
    return None


def _search(planner: Planner, machine: Machine) -> _Trial:
    def tried(changes: Flat) -> _Trial | None:
        try:
            trial = _with_best_share(planner, machine, {key: changes[key] for key in changes if key != _SHARE})
        except InputError:
            return None
        return None if trial.plan.obstacles else trial

    best = _with_best_share(planner, machine, {})
    while not best.plan.fits:
        trials = (tried(best.changes | step) for step in _steps(best.settings, machine))
        if not (better := next((t for t in trials if t and t.plan.excess < 0.99 * best.plan.excess), None)):
            return best
        best = better
    for key in list(best.changes):  # a later change may have made an earlier one needless
        fewer = tried({other: value for other, value in best.changes.items() if other != key})
        best = fewer if fewer and fewer.plan.fits else best
    return best


def _with_best_share(planner: Planner, machine: Machine, changes: Flat) -> _Trial:
    """vLLM gets what the trainer leaves, unless its share is right already."""
    settings, plan = planner(machine, changes)
    peak = max(plan.phases.values()) if "vLLM" in plan.at_rest else plan.phases.get("generate", 0)
    room = machine.memory * USABLE - (peak - plan.vllm_share)
    if not plan.vllm_need or plan.vllm_need <= plan.vllm_share <= room:
        return _Trial(changes, settings, plan)
    percent = max(math.floor(100 * room / machine.memory), math.ceil(100 * plan.vllm_need / machine.memory))
    changes = changes | {_SHARE: min(percent, 99) / 100}
    return _Trial(changes, *planner(machine, changes))


def _steps(settings: StageSettings, machine: Machine) -> Iterator[Flat]:
    engine, budget = settings.engine, settings.engine.token_budget(machine.device)
    yield {"model.gradient_checkpointing": "auto"}
    yield {"engine.fused_layers": "auto"}
    yield {"engine.ds_config": "zero3"}
    yield {"engine.dtype": "bf16"}
    while (budget := budget // 2) >= _FEWEST_TOKENS:
        yield {"engine.max_tokens_per_rank": budget}
    if isinstance(settings, PPOSettings):
        rollout = settings.rollout
        if uses_vllm(settings, machine):
            yield {"rollout.sleep_level": None}
            yield from _doubled("rollout.tensor_model_parallel_size", rollout.tensor_model_parallel_size)
            at_once = rollout.sequences_at_once("vllm", machine.device)
            yield from ({"rollout.max_num_seqs": count} for count in (256, 128, 64, 32, 16, 8) if count < at_once)
    yield {"engine.mlp_tile_tokens": _TILE}
    yield {"engine.activation_offload": True}
    frozen = [role for role, trains in settings.roles().items() if not trains]
    yield {"engine.param_offload": list(dict.fromkeys([*engine.param_offload, *frozen]))}
    yield from _doubled("engine.sequence_parallel_size", engine.sequence_parallel_size)
    yield {"engine.optimizer_offload": ["all"]}
    yield {"engine.param_offload": ["all"]}
    yield {"model.lora_rank": settings.model.lora_rank or 32, "engine.param_offload": ["all"]}
    yield {"model.lora_rank": settings.model.lora_rank or 32, "model.quantization": "nf4"}


def _doubled(key: str, size: int) -> Iterator[Flat]:
    while (size := 2 * size) <= _NODE:
        yield {key: size}
