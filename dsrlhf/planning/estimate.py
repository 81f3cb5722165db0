"""The peak of each phase of a stage, where every sequence is as long as the settings allow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dsrlhf.config.deepspeed_json import for_ranks, read_deepspeed_json, with_offload
from dsrlhf.config.stages import PPOSettings, StageSettings
from dsrlhf.models.fixed_adapter import base_beside
from dsrlhf.models.role import USABLE, Role
from dsrlhf.models.sampler_memory import SamplerMemory
from dsrlhf.models.shape import shape_of

GIB = 2**30
_VLLM_SEQUENCES = 8  # vLLM's share must hold the cache of this many, at full length
_FEWEST_SLOTS = 8  # and so must the built-in sampler, unless its settings ask for fewer


@dataclass(frozen=True)
class Machine:
    ranks: int
    memory: float  # bytes of one device
    device: str = "cuda"
    has_vllm: bool = True


class Recomputation(NamedTuple):
    """What a role's updates settle on."""

    tokens_per_micro_batch: int
    recomputed_blocks: int
    blocks: int


@dataclass(frozen=True)
class Plan:
    """In bytes, for one rank."""

    machine: Machine
    at_rest: dict[str, float]  # by role; part of every phase
    phases: dict[str, float]
    host: float  # offloaded state and sleeping weights
    vllm_share: float = 0  # part of `generate`
    vllm_need: float = 0
    obstacles: list[str] = field(default_factory=list)
    updates: dict[str, Recomputation] = field(default_factory=dict)  # by role
    slots: int = 0  # responses that the built-in sampler decodes at once

    @property
    def excess(self) -> float:
        over = sum(max(0, peak - self.machine.memory * USABLE) for peak in self.phases.values())
        return over + max(0, self.vllm_need - self.vllm_share)

    @property
    def fits(self) -> bool:
        return not self.excess and not self.obstacles


def estimate(
    settings: StageSettings,
    machine: Machine,
    stand_ins: Mapping[str, str] | None = None,
    bases: Mapping[str, str] | None = None,
) -> Plan:
    """For a model that is not trained yet, `stand_ins` names one of its shape, and `bases` what it will adapt."""
    roles = _roles(settings, machine, stand_ins or {}, bases or {})
    first, sharing = next(iter(roles.values())), settings.engine.sequence_parallel_size
    length = min(settings.data.max_length, first.shape.context or math.inf)
    ppo = settings if isinstance(settings, PPOSettings) else None

    def micro_batch(name: str, rows: int, budget: int | None = None) -> tuple[int, int]:
        """A role's tokens on one rank, and how many of them carry loss."""
        name = name.partition(".")[0]
        budget = budget or settings.token_budget(name, machine.device)
        item = int(length) * (2 if settings.data_kind == "preference" else 1)
        items = math.ceil(rows * (ppo.rollout.n if ppo else 1) * sharing / machine.ranks)
        items = min(items, max(1, budget * sharing // item))
        items = min(items, settings.micro_batch_size(name) or items)
        tokens = math.ceil(items * item / sharing)
        return tokens, min(tokens, items * ppo.rollout.max_new_tokens) if ppo else tokens

    batch = settings.data.largest_batch
    mini_batch = (ppo and ppo.actor.ppo_mini_batch_size) or batch
    training = {name: role for name, role in roles.items() if role.trains}
    scoring = {name: role.scoring(*micro_batch(name, batch)) for name, role in roles.items()}
    at_rest = {name: role.at_rest() for name, role in roles.items()}
    # A teacher, and DPO's reference, have gone before the model that trains is loaded.
    gone = [name for name, role in roles.items() if not (ppo or role.trains or name.startswith("eval"))]
    before = {"score": sum(map(at_rest.pop, gone)) + max(scoring[name] for name in gone)} if gone else {}
    if ppo and uses_vllm(ppo, machine) and ppo.rollout.sleep_level == 0:
        at_rest["vLLM"] = ppo.rollout.gpu_memory_utilization * machine.memory
    room = machine.memory * USABLE - sum(at_rest.values())

    updates: dict[str, Recomputation] = {}
    backward = on_host = 0.0
    for name, role in training.items():
        load = partial(micro_batch, name, mini_batch)
        budgets = settings.engine.update_budgets(settings.token_budget(name, machine.device), machine.device)
        budget, recomputed = role.fit(budgets, load, room)
        updates[name] = Recomputation(budget, recomputed, role.shape.blocks)
        tokens, loss_tokens = load(budget)
        backward = max(backward, role.backward(tokens, loss_tokens, recomputed))
        offloaded = role.block_inputs(tokens, recomputed) if settings.engine.activation_offload else 0
        on_host = max(on_host, role.stepping(on_host=True), offloaded)
    working = {"backward": backward, "optimizer": max(role.stepping() for role in training.values())}
    host = sum(role.at_rest(on_host=True) for role in roles.values()) + on_host
    share = need = 0.0
    slots = 0
    obstacles = [
        f"{key}={size} does not divide the model's {first.shape.heads} attention heads."
        for key, size in settings.group_sizes().items()
        if first.shape.heads % size
    ]
    if ppo:
        rollout, generating = ppo.rollout, 0.0
        if uses_vllm(ppo, machine):
            weights = first.shape.weights * first.size / rollout.tensor_model_parallel_size
            share, need = rollout.gpu_memory_utilization * machine.memory, weights + _vllm_work(ppo, first, length)
            if rollout.sleep_level != 0:
                keeps_base = ppo.syncs_adapter and first.shape.is_plain and not first.shape.expert_layer
                generating, host = share, host + weights * (keeps_base or rollout.sleep_level == 1)
        elif rollout.name in ("auto", "builtin"):
            generating, slots = _builtin_work(ppo, first, length, room)
        loading = max(role.loading() for role in roles.values())
        working = {"generate": generating, "score": max(scoring.values())} | working
        working = {"load": loading} | working if loading else working
    phases = before | {name: sum(at_rest.values()) + amount for name, amount in working.items()}
    return Plan(machine, at_rest, phases, host, share, need, obstacles, updates, slots)


def uses_vllm(settings: PPOSettings, machine: Machine) -> bool:
    chooses_it = settings.rollout.name == "auto" and machine.has_vllm and not settings.model.quantization
    return settings.rollout.name == "vllm" or chooses_it


def _roles(
    settings: StageSettings, machine: Machine, stand_ins: Mapping[str, str], bases: Mapping[str, str]
) -> dict[str, Role]:
    config, model = read_deepspeed_json(settings.engine, settings), settings.model
    size = 2 if config.get("bf16", {}).get("enabled", settings.engine.dtype != "fp32") else 4
    config = for_ranks(config, settings.engine, machine.ranks, size == 2, settings.trains_in_full)
    lender = model.path if model.lora_rank else settings.model_paths().get("ref.model.path", model.path)
    roles: dict[str, Role] = {}

    def role(name: str, key: str, path: str, generates: bool = False) -> Role:
        shape = shape_of(key, stand_ins.get(path, path), generates, model.trust_remote_code)
        zero, trains = (
            with_offload(config, name, settings.engine)["zero_optimization"],
            settings.roles().get(name, False),
        )
        own = settings.model_of(name)
        found = Role(
            shape, trains, generates, own, settings.engine, zero, machine.ranks, machine.device, size, name == "actor"
        )
        found = replace(found, quantizes=settings.quantizes(name))
        if name not in ("reward", "critic") or generates:
            return found
        lends = roles.get("actor" if model.lora_rank else "reference")
        origins = {Path(each).resolve() for each in (path, bases.get(path) or base_beside(path)) if each}
        shares = bool(lends and lends.can_share and found.can_share and Path(lender).resolve() in origins)
        return replace(found, borrows=shares)

    policies: list[str] = [name for name in ("model", "actor", "reference") if name in settings.roles()]
    roles |= {name: role(name, "model.path", model.path, settings.stage != "rm") for name in policies}
    if other := settings.model_paths().get("ref.model.path"):
        roles["reference"] = role("reference", "ref.model.path", other, generates=True)
    judge = "reward" if isinstance(settings, PPOSettings) else "teacher"
    judges = {
        part.key: role(judge, part.key, part.value, part.kind == "judge")
        for part in settings.reward_parts()
        if part.loads_weights
    }
    judges |= {
        part.key: role("eval", part.key, part.value, part.kind == "judge")
        for part in settings.eval_parts()
        if part.loads_weights
    }
    if isinstance(settings, PPOSettings) and settings.algorithm.has_critic:
        path, reward = settings.critic.model.path, judges.get("reward.model")
        if not path and reward and reward.shape.vocabulary == roles["actor"].shape.vocabulary:
            path = settings.reward.model
        roles["critic"] = role("critic", "critic.model.path", path or model.path)
    return roles | {key.removesuffix(".model"): found for key, found in judges.items()}


def _vllm_work(settings: PPOSettings, actor: Role, length: float) -> float:
    rollout, shape = settings.rollout, actor.shape
    split = rollout.tensor_model_parallel_size
    forward = rollout.max_num_batched_tokens * actor.size * (4 * shape.width + 3 * shape.inner_width / split)
    sampling = rollout.sequences_at_once("vllm", actor.device) * split * shape.vocabulary * 16
    cache = actor.size * shape.cache(_VLLM_SEQUENCES * length) / min(split, shape.key_heads)
    return forward + sampling + cache + (0 if rollout.enforce_eager else GIB)  # CUDA graphs


def _builtin_work(settings: PPOSettings, actor: Role, length: float, room: float) -> tuple[float, int]:
    """Its bytes and its slots. As in a run, they follow from the room that the models leave."""
    rollout = settings.rollout
    memory = SamplerMemory(actor.shape, actor.size)
    # Its copy shares the weights that need neither gathering nor merging.
    copy = 0.0
    if actor.is_packed:
        copy = actor.made_weights + actor.gathers * actor.weights * actor.size
    elif actor.gathers:
        copy = actor.shape.weights * actor.size
    elif not actor.is_full and memory.should_merge(actor.model, room):
        copy = memory.merged(actor.model)
    responses = math.ceil(settings.data.largest_batch * rollout.n / actor.ranks)
    prompt = length - rollout.max_new_tokens
    prefill = min(responses * prompt, max(prompt, settings.engine.token_budget(actor.device)))
    sorts = rollout.top_p < 1
    slots = min(responses, rollout.sequences_at_once("builtin", actor.device))
    slots = min(slots, max(_FEWEST_SLOTS, memory.slots(room - copy, prefill, length, sorts)))
    return copy + memory.prefill(prefill) + slots * memory.slot(length, sorts), slots
