"""Settings that make a run fit, or send less. The cheapest are tried first, and LoRA and 4 bits last."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dsrlhf.config.loading import build_settings, flatten
from dsrlhf.config.stages import PPOSettings, StageSettings
from dsrlhf.config.syntax import Flat
from dsrlhf.errors import InputError
from dsrlhf.memory.estimate import Machine, Plan, StepCost, estimate, uses_vllm

# Gives a run's settings and plan on a machine, with some settings changed. Invalid settings raise InputError.
Planner = Callable[[Machine, Flat], tuple[StageSettings, Plan]]

_MAX_RANKS = 1024
_MIN_TOKEN_BUDGET = 1024
_MLP_TILE_TOKENS = 4096
_LORA_RANK = 32
_VLLM_SHARE = "rollout.gpu_memory_utilization"
_EXPERT_GROUP = "engine.expert_parallel_size"
_WORTH_A_CHANGE = 0.9  # of the time that a step spends sending


class Advice(NamedTuple):
    changes: Flat
    plan: Plan  # with those changes. Its machine may have more ranks than the user's


class GpuSplit(NamedTuple):
    trainer_gpus: int
    sampler_gpus: int
    speedup: float  # over generating and training in turn on all the GPUs


class _Trial(NamedTuple):
    changes: Flat
    settings: StageSettings
    plan: Plan


def planner_of(settings: StageSettings, stand_ins: Mapping[str, str], bases: Mapping[str, str]) -> Planner:
    """`stand_ins` and `bases` are as for `estimate`."""
    given = flatten(settings, given_only=True)

    def planner(machine: Machine, changes: Flat) -> tuple[StageSettings, Plan]:
        ranks = {"trainer.n_gpus_per_node": machine.ranks, "trainer.nnodes": 1, "trainer.hostfile": None}
        changed = build_settings(type(settings), given | changes | ranks)
        return changed, estimate(changed, machine, stand_ins, bases)

    return planner


def advise(planner: Planner, machine: Machine) -> Advice | None:
    while machine.ranks <= _MAX_RANKS:
        trial = _search(planner, machine)
        if trial.plan.fits:
            return better_layout(planner, trial.plan, trial.changes) or Advice(trial.changes, trial.plan)
        machine = replace(machine, ranks=2 * machine.ranks)
    return None


def better_layout(planner: Planner, plan: Plan, changes: Flat) -> Advice | None:
    """The expert groups that fit and spend the least time sending, unless `plan`, which has `changes`, is near them."""
    trials = (_try(planner, plan.machine, changes | size) for size in _expert_groups(plan.machine))
    fitting = [trial for trial in trials if trial and trial.plan.fits]
    best = min(fitting, key=lambda trial: trial.plan.traffic.seconds, default=None)
    if not best or best.plan.traffic.seconds >= _WORTH_A_CHANGE * plan.traffic.seconds:
        return None
    return Advice(best.changes, best.plan)


def divide_gpus(planner: Planner, plan: Plan) -> GpuSplit | None:
    """The fastest split of the GPUs on which the trainer fits. None unless servers generate during training."""
    if not plan.step_cost:
        return None
    machine = plan.machine
    for split in _splits(plan.step_cost, machine.ranks, machine.memory):
        with suppress(InputError):
            _, trainer_plan = planner(replace(machine, ranks=split.trainer_gpus), {})
            if trainer_plan.fits:
                return split
    return None


def _splits(cost: StepCost, gpus: int, memory: float) -> list[GpuSplit]:
    """The fastest first."""
    synchronous_seconds = cost.training_seconds / gpus + cost.generation_seconds(gpus, memory)
    found = []
    for sampler_gpus in range(1, gpus):
        trainer_gpus = gpus - sampler_gpus
        seconds = max(cost.training_seconds / trainer_gpus, cost.generation_seconds(sampler_gpus, memory))
        if math.isfinite(seconds):
            found.append(GpuSplit(trainer_gpus, sampler_gpus, synchronous_seconds / seconds))
    return sorted(found, key=lambda split: -split.speedup)


def _search(planner: Planner, machine: Machine) -> _Trial:
    """Greedy: adds the cheapest change that helps, until the run fits or none does."""
    best = _with_best_share(planner, machine, {})
    while not best.plan.fits:
        better = _first_improvement(planner, machine, best)
        if not better:
            return best
        best = better
    for key in list(best.changes):  # a later change may have made an earlier one needless
        fewer = _try(planner, machine, _without(best.changes, key))
        if fewer and fewer.plan.fits:
            best = fewer
    return best


def _first_improvement(planner: Planner, machine: Machine, best: _Trial) -> _Trial | None:
    for change in _candidates(best.settings, machine):
        trial = _try(planner, machine, best.changes | change)
        if trial and trial.plan.excess < 0.99 * best.plan.excess:
            return trial
    return None


def _try(planner: Planner, machine: Machine, changes: Flat) -> _Trial | None:
    """None if a run cannot have those settings."""
    try:
        trial = _with_best_share(planner, machine, _without(changes, _VLLM_SHARE))
    except InputError:
        return None
    return None if trial.plan.obstacles else trial


def _without(changes: Flat, key: str) -> Flat:
    return {other: value for other, value in changes.items() if other != key}


def _with_best_share(planner: Planner, machine: Machine, changes: Flat) -> _Trial:
    """Gives vLLM the memory that the trainer leaves, unless its present share works."""
    settings, plan = planner(machine, changes)
    peak = max(plan.phases.values()) if "vLLM" in plan.at_rest else plan.phases.get("generate", 0)
    free = machine.usable_memory - (peak - plan.vllm_share)
    if not plan.vllm_need or plan.vllm_need <= plan.vllm_share <= free:
        return _Trial(changes, settings, plan)
    percent = max(math.floor(100 * free / machine.memory), math.ceil(100 * plan.vllm_need / machine.memory))
    changes = changes | {_VLLM_SHARE: min(percent, 99) / 100}
    settings, plan = planner(machine, changes)
    return _Trial(changes, settings, plan)


def _candidates(settings: StageSettings, machine: Machine) -> Iterator[Flat]:
    """Changes that save memory, the cheapest first."""
    engine = settings.engine
    yield {"model.gradient_checkpointing": "auto"}
    yield {"engine.fused_layers": "auto"}
    yield {"engine.ds_config": "zero3"}
    yield {"engine.dtype": "bf16"}
    yield from _expert_groups(machine)
    budget = engine.token_budget(machine.device) // 2
    while budget >= _MIN_TOKEN_BUDGET:
        yield {"engine.max_tokens_per_rank": budget}
        budget //= 2
    if isinstance(settings, PPOSettings) and uses_vllm(settings, machine):
        rollout = settings.rollout
        yield {"rollout.sleep_level": None}
        yield from _doubled("rollout.tensor_model_parallel_size", rollout.tensor_model_parallel_size, machine)
        at_once = rollout.sequences_at_once("vllm", machine.device)
        yield from ({"rollout.max_num_seqs": count} for count in (256, 128, 64, 32, 16, 8) if count < at_once)
    yield {"engine.mlp_tile_tokens": _MLP_TILE_TOKENS}
    yield {"engine.activation_offload": True}
    frozen = [role for role, trains in settings.roles().items() if not trains]
    yield {"engine.param_offload": list(dict.fromkeys([*engine.param_offload, *frozen]))}
    yield from _doubled("engine.sequence_parallel_size", engine.sequence_parallel_size, machine)
    yield {"engine.optimizer_offload": ["all"]}
    yield {"engine.param_offload": ["all"]}
    yield {"model.lora_rank": settings.model.lora_rank or _LORA_RANK, "engine.param_offload": ["all"]}
    yield {"model.lora_rank": settings.model.lora_rank or _LORA_RANK, "model.quantization": "nf4"}


def _expert_groups(machine: Machine) -> Iterator[Flat]:
    """The smallest first."""
    return ({_EXPERT_GROUP: size} for size in range(1, machine.ranks + 1) if machine.ranks % size == 0)


def _doubled(key: str, size: int, machine: Machine) -> Iterator[Flat]:
    while 2 * size <= machine.per_node:  # such a group should stay within one node
        size *= 2
        yield {key: size}
