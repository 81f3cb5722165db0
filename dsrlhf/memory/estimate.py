"""Each phase's peak memory, and what a step sends, with every sequence as long as the settings allow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dsrlhf.config.adapter import adapted_base
from dsrlhf.config.deepspeed_json import for_ranks, offloads, read_deepspeed_json, with_offload
from dsrlhf.config.rollout import SERVERS
from dsrlhf.config.stages import PPOSettings, StageSettings
from dsrlhf.data.prefixes import STRETCH
from dsrlhf.memory.role import KEPT_BESIDE_TRAINING, USABLE, Role, SamplerMemory, scoring_ceiling
from dsrlhf.memory.shape import Shape, shape_of
from dsrlhf.memory.traffic import Traffic
from dsrlhf.sampling.choices import choose_sampler, sends_adapter

GIB = 2**30
GPUS_PER_NODE = 8

# What an H100 can be expected to sustain. Only their ratio matters, and that is similar on other GPUs.
_FLOPS_PER_SECOND = 400e12
_BYTES_PER_SECOND = 2e12
_SERVER_SHARE = 0.85  # of a GPU's memory, for weights and KV cache

_VLLM_SEQUENCES = 8  # vLLM's share must hold the KV cache of this many sequences, at full length
_MIN_SLOTS = 8  # the built-in sampler decodes at least this many at once, unless its settings ask for fewer
_CUDA_GRAPH_BYTES = GIB


@dataclass(frozen=True)
class Machine:
    ranks: int
    memory: float  # bytes of one device
    device: str = "cuda"
    has_vllm: bool = True
    per_node: int = GPUS_PER_NODE

    @property
    def usable_memory(self) -> float:
        return self.memory * USABLE


class StepCost(NamedTuple):
    """For dividing GPUs between the trainer and servers that generate meanwhile: a roofline model, not measured."""

    training_seconds: float  # on one GPU
    sequences: int
    prompt_tokens: float  # of the whole batch, with each prompt counted once
    new_tokens: int  # per sequence
    weights: float  # that a token passes
    weight_bytes: float
    cache_bytes: float  # the KV cache of one sequence

    @classmethod
    def of(cls, settings: PPOSettings, roles: dict[str, Role], length: float) -> "StepCost":
        actor = roles["actor"]
        rollout = settings.rollout
        sequences = settings.data.largest_batch * rollout.n
        flops_per_token = sum(
            role.shape.active_weights * _flops_per_weight(role, settings.actor.ppo_epochs)
            for name, role in roles.items()
            if not name.startswith("eval")
        )
        if "reference" not in roles and (settings.actor.use_kl_loss or settings.algorithm.use_kl_in_reward):
            flops_per_token += 2 * actor.shape.active_weights
        return cls(
            training_seconds=flops_per_token * sequences * length / _FLOPS_PER_SECOND,
            sequences=sequences,
            prompt_tokens=settings.data.largest_batch * (length - rollout.max_new_tokens),
            new_tokens=rollout.max_new_tokens,
            weights=actor.shape.active_weights,
            weight_bytes=actor.shape.weights * actor.size,
            cache_bytes=actor.shape.served_cache(length) * actor.size,
        )

    def generation_seconds(self, gpus: int, memory: float) -> float:
        """Infinite if the model does not fit on that many GPUs."""
        gpus_needed = max((self.weight_bytes + self.cache_bytes) / (_SERVER_SHARE * memory), 1)
        tp_size = 2 ** math.ceil(math.log2(gpus_needed))
        servers = gpus // tp_size
        if not servers:
            return math.inf
        per_server = math.ceil(self.sequences / servers)
        at_once = (tp_size * _SERVER_SHARE * memory - self.weight_bytes) // self.cache_bytes
        batches = math.ceil(per_server / max(at_once, 1))
        # Each new token reads the weights once per batch, and each sequence's KV cache.
        bytes_read = batches * self.weight_bytes + per_server * self.cache_bytes
        flops = 2 * self.weights * per_server
        decoding = self.new_tokens * max(bytes_read / _BYTES_PER_SECOND, flops / _FLOPS_PER_SECOND)
        prefill = 2 * self.weights * self.prompt_tokens / servers / _FLOPS_PER_SECOND
        return (decoding + prefill) / tp_size


def _flops_per_weight(role: Role, epochs: int) -> int:
    """Per token. The forward pass takes 2, the activations' gradients 2 more, and the weights' gradients 2 more."""
    if not role.trains:
        return 2
    return (6 if role.is_full else 4) * epochs


class Recomputation(NamedTuple):
    """The token budget and the gradient checkpointing that a run would choose for one role."""

    tokens_per_micro_batch: int
    recomputed_blocks: int
    blocks: int


@dataclass(frozen=True)
class Plan:
    """In bytes, for one rank."""

    machine: Machine
    at_rest: dict[str, float]  # by role: what stays resident, and so is part of every phase
    phases: dict[str, float]  # each phase's peak
    host: float  # CPU memory for offloaded state, a replay's experts, and vLLM's weights while it sleeps
    traffic: Traffic  # of one step
    to_servers: float = 0  # what rank 0 sends to each server in a step, or writes for them
    vllm_share: float = 0  # what rollout.gpu_memory_utilization gives vLLM
    vllm_need: float = 0
    obstacles: list[str] = field(default_factory=list)  # reasons other than memory why the run cannot start
    updates: dict[str, Recomputation] = field(default_factory=dict)  # by role
    slots: int = 0  # responses that the built-in sampler decodes at once
    step_cost: StepCost | None = None  # only for a run whose servers generate during training

    @property
    def excess(self) -> float:
        """The bytes that do not fit, summed over the phases and vLLM's share."""
        over = sum(max(0, peak - self.machine.usable_memory) for peak in self.phases.values())
        return over + max(0, self.vllm_need - self.vllm_share)

    @property
    def fits(self) -> bool:
        return not self.excess and not self.obstacles


class _Training(NamedTuple):
    """Bytes beyond the resident ones, for the role that needs the most."""

    backward: float
    optimizer: float
    host: float
    updates: dict[str, Recomputation]  # by role


@dataclass(frozen=True)
class _Generation:
    """In bytes, for one rank. The last four fields are as in `Plan`."""

    peak: float = 0.0  # during the generate phase only
    resident: float = 0.0  # during every phase: a built-in sampler that generates while the trainer works
    host: float = 0
    vllm_share: float = 0.0
    vllm_need: float = 0.0
    slots: int = 0
    step_cost: StepCost | None = None


def estimate(
    settings: StageSettings,
    machine: Machine,
    stand_ins: Mapping[str, str] | None = None,
    bases: Mapping[str, str] | None = None,
) -> Plan:
    """For a model that an earlier stage has yet to write, `stand_ins` maps its path to a model of the same shape.

    `bases` maps that path to the base model, if the earlier stage trains with LoRA.
    """
    roles = _build_roles(settings, machine, stand_ins or {}, bases or {})
    shape = next(iter(roles.values())).shape
    length = min(settings.data.max_length, shape.context or math.inf)
    at_rest = {name: role.at_rest() for name, role in roles.items()}

    def scored_batch(name: str) -> tuple[int, int, int]:
        role = roles[name]
        ceiling = scoring_ceiling(role.shape, role.size, machine.usable_memory - sum(at_rest.values()))
        return _micro_batch(settings, machine, length, name, settings.data.largest_batch, ceiling=ceiling)

    def scoring(name: str) -> float:
        return roles[name].scoring(*scored_batch(name)[:2])

    traffic = Traffic(machine.per_node)
    to_servers = routing = 0.0

    phases: dict[str, float] = {}
    if isinstance(settings, PPOSettings):
        at_rest |= _resident_vllm(settings, machine) | _kept_versions(settings, roles["actor"])
    elif frozen := [name for name, role in roles.items() if not role.trains and not name.startswith("eval")]:
        # A teacher, or the reference of DPO or KTO, scores the data and is unloaded before training starts.
        phases["score"] = sum(at_rest[name] for name in frozen) + max(map(scoring, frozen))
        at_rest = {name: size for name, size in at_rest.items() if name not in frozen}
    free = machine.usable_memory - sum(at_rest.values())

    transient: dict[str, float] = {}  # by phase: bytes beyond the resident ones
    generation = _Generation()
    if isinstance(settings, PPOSettings):
        generation = _generation_memory(settings, machine, roles, length, free)
        if generation.resident:
            at_rest["sampler"] = generation.resident
        if loading := max(role.loading() for role in roles.values()):
            transient["load"] = loading
        transient["generate"] = generation.peak
        transient["score"] = max(map(scoring, roles))
        for name in _scoring_passes(settings, roles):
            traffic.score(roles[name], *_passes(settings, *scored_batch(name)))
        to_servers = _sync(settings, machine, roles["actor"], traffic)
        routing = _routing_bytes(settings, shape, length)
    training = _training_memory(settings, machine, roles, length, free, traffic)
    transient["backward"] = training.backward
    transient["optimizer"] = training.optimizer
    phases |= {phase: sum(at_rest.values()) + size for phase, size in transient.items()}

    return Plan(
        machine=machine,
        at_rest=at_rest,
        phases=phases,
        host=sum(role.at_rest(on_host=True) for role in roles.values()) + training.host + generation.host + routing,
        traffic=traffic,
        to_servers=to_servers,
        vllm_share=generation.vllm_share,
        vllm_need=generation.vllm_need,
        obstacles=_obstacles(settings, shape),
        updates=training.updates,
        slots=generation.slots,
        step_cost=generation.step_cost,
    )


def _training_memory(
    settings: StageSettings, machine: Machine, roles: Mapping[str, Role], length: float, free: float, traffic: Traffic
) -> _Training:
    """It adds the updates to `traffic`."""
    trained = {name: role for name, role in roles.items() if role.trains}
    updates: dict[str, Recomputation] = {}
    backward = 0.0
    host = 0.0
    for name, role in trained.items():
        rows, steps = _updates(settings, name)
        micro_batch = partial(_micro_batch, settings, machine, length, name, rows)
        budgets = settings.engine.update_budgets(settings.token_budget(name, machine.device), machine.device)
        budget, ceiling, recomputed = role.fit(budgets, micro_batch, free)
        updates[name] = Recomputation(budget, recomputed, role.shape.blocks)
        tokens, loss_tokens, total = micro_batch(budget, ceiling)
        count, of_rank = _passes(settings, tokens, loss_tokens, total)
        traffic.update(role, steps * count, steps * of_rank, recomputed, steps)
        backward = max(backward, role.backward(tokens, loss_tokens, recomputed))
        offloaded = role.block_inputs(tokens, recomputed) if settings.engine.activation_offload else 0
        host = max(host, role.stepping(on_host=True), offloaded)
    optimizer = max(role.stepping() for role in trained.values())
    return _Training(backward, optimizer, host, updates)


def _updates(settings: StageSettings, role: str) -> tuple[int, int]:
    """The rows of one update, and how many updates a step has."""
    batch = settings.data.largest_batch
    if not isinstance(settings, PPOSettings):
        return batch, 1
    own = settings.critic if role == "critic" else settings.actor
    rows = own.ppo_mini_batch_size or settings.actor.ppo_mini_batch_size or batch
    return rows, math.ceil(batch / rows) * (own.ppo_epochs or settings.actor.ppo_epochs)


def _passes(settings: StageSettings, tokens: int, _loss_tokens: int, total: int) -> tuple[int, float]:
    """From `_micro_batch`'s figures: how many micro-batches a rank runs, and its tokens in all of them."""
    of_rank = total / settings.engine.sequence_parallel_size
    return math.ceil(of_rank / tokens), of_rank


def _scoring_passes(settings: PPOSettings, roles: Mapping[str, Role]) -> list[str]:
    """The roles that read a step's episodes before the updates. A role's only update gives its own values."""
    names = [name for name, role in roles.items() if not role.trains or _updates(settings, name)[1] > 1]
    if settings.has_reference and "reference" not in roles:
        names.append("actor")  # without its adapter
    return [name for name in names if not name.startswith("eval")]


def _sends_adapter(settings: PPOSettings, actor: Role) -> bool:
    return sends_adapter(settings.rollout, settings.model, actor.shape, in_fp32_on_gpu=actor.size > 2)


def _sync(settings: PPOSettings, machine: Machine, actor: Role, traffic: Traffic) -> float:
    """Adds it to `traffic`, and returns the bytes that each server gets."""
    is_served = settings.rollout.name in SERVERS
    only_adapter = (is_served or uses_vllm(settings, machine)) and _sends_adapter(settings, actor)
    traffic.sync(actor, only_adapter)
    return (actor.trained if only_adapter else actor.shape.weights) * actor.size if is_served else 0


def _kept_versions(settings: PPOSettings, actor: Role) -> dict[str, float]:
    """An entry in `Plan.at_rest`: the shards that a direct transfer keeps for servers that lag."""
    rollout = settings.rollout
    is_direct = rollout.name in SERVERS and rollout.weight_sync != "files" and not _sends_adapter(settings, actor)
    if not (is_direct and rollout.max_staleness) or offloads(actor.zero, "param"):
        return {}
    shard = actor.trained * actor.size / (actor.ranks if actor.stage == 3 else 1)
    return {"versions for the servers": (rollout.max_staleness + 1) * shard}


def _routing_bytes(settings: PPOSettings, shape: Shape, length: float) -> float:
    """Every rank holds the experts of every episode, and two more copies while they arrive."""
    if not (shape.has_experts and settings.rollout.routing_replay):
        return 0
    tokens = settings.data.largest_batch * settings.rollout.n * length
    return 3 * tokens * shape.expert_blocks * shape.experts_per_token * (1 if shape.expert_count <= 256 else 2)


def _micro_batch(
    settings: StageSettings,
    machine: Machine,
    length: float,
    role: str,
    rows: int,
    budget: int | None = None,
    ceiling: int = 0,
) -> tuple[int, int, int]:
    """A role's tokens on one rank, those that carry loss, and those of all its micro-batches, for `rows` rows."""
    role = role.partition(".")[0]
    sp_size = settings.engine.sequence_parallel_size
    budget = (budget or settings.token_budget(role, machine.device)) * sp_size
    most_items = settings.micro_batch_size(role)
    # An item is what cannot be split between micro-batches: a sequence, or both sequences of a pair.
    item_tokens = int(length) * (2 if settings.data_kind == "preference" else 1)
    n, reply = 1, item_tokens
    if isinstance(settings, PPOSettings):
        n, reply = settings.rollout.n, min(settings.rollout.max_new_tokens, item_tokens)
    of_rank = math.ceil(rows * n * sp_size / machine.ranks)

    # A group's responses share their prompt. An episode's may be a small part of it, which is the worse case.
    is_shared = isinstance(settings, PPOSettings) and not (most_items or settings.env.is_set)
    prompt = item_tokens - reply if is_shared else 0
    own = item_tokens - prompt
    limit = max(budget, min(ceiling * sp_size, STRETCH * prompt))
    together = max(1, min(n, of_rank, (limit - prompt) // own)) if prompt else 1
    bundle = prompt + together * own
    bundles = math.ceil(of_rank / together)
    at_once = min(bundles, max(1, budget // bundle), most_items or bundles)
    tokens = math.ceil(at_once * bundle / sp_size)
    return tokens, min(tokens, at_once * together * reply), bundles * bundle


def _obstacles(settings: StageSettings, shape: Shape) -> list[str]:
    sizes = settings.group_sizes()
    experts = sizes.pop("engine.expert_parallel_size", 1)
    found = [
        f"{key}={size} does not divide the model's {shape.heads} attention heads."
        for key, size in sizes.items()
        if shape.heads % size
    ]
    if experts > 1 and (reason := shape.why_undivided(experts)):
        found.append(f"engine.expert_parallel_size={experts} cannot apply to the model: {reason}.")
    return found


def _build_roles(
    settings: StageSettings, machine: Machine, stand_ins: Mapping[str, str], bases: Mapping[str, str]
) -> dict[str, Role]:
    """The models that a stage would load, by name. The first is the one that it trains."""
    builder = _RoleBuilder(settings, machine, stand_ins, bases)
    roles = builder.policies()
    ppo = settings if isinstance(settings, PPOSettings) else None
    if ppo and ppo.loads_teacher:
        roles["teacher"] = builder.teacher(str(ppo.teacher.model), roles)

    scorers: dict[str, Role] = {}  # by setting
    for name, parts in (("reward" if ppo else "teacher", settings.reward_parts()), ("eval", settings.eval_parts())):
        for part in parts:
            if part.loads_weights:
                role = builder.role(name, part.key, part.value, generates=part.kind == "judge")
                if name == "reward" and not role.generates:
                    role = builder.on_shared_base(role, part.value, roles)
                scorers[part.key] = role

    if ppo and ppo.algorithm.has_critic:
        path = _critic_path(ppo, roles["actor"], scorers.get("reward.model"))
        critic = builder.role("critic", "critic.model.path", path, generates=False)
        roles["critic"] = builder.on_shared_base(critic, path, roles)
    return roles | {key.removesuffix(".model"): role for key, role in scorers.items()}


def _critic_path(settings: PPOSettings, actor: Role, reward_model: Role | None) -> str:
    path = settings.critic.model.path
    if not path and reward_model and reward_model.shape.vocabulary == actor.shape.vocabulary:
        path = settings.reward.model
    return path or settings.model.path


class _RoleBuilder:
    def __init__(
        self, settings: StageSettings, machine: Machine, stand_ins: Mapping[str, str], bases: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._machine = machine
        self._stand_ins = stand_ins
        self._bases = bases
        config = read_deepspeed_json(settings.engine, settings)
        is_bf16 = bool(config.get("bf16", {}).get("enabled", settings.engine.dtype != "fp32"))
        self._element_bytes = 2 if is_bf16 else 4
        self._deepspeed_config = for_ranks(config, settings.engine, machine.ranks, is_bf16, settings.trains_in_full)

    def role(self, name: str, key: str, path: str, generates: bool) -> Role:
        """`key` is the setting that gave `path`, for messages."""
        settings = self._settings
        return Role(
            shape=shape_of(key, self._stand_ins.get(path, path), generates, settings.model.trust_remote_code),
            trains=settings.roles().get(name, False),
            generates=generates,
            model=settings.model_of(name),
            engine=settings.engine,
            zero=with_offload(self._deepspeed_config, name, settings.engine)["zero_optimization"],
            ranks=self._machine.ranks,
            device=self._machine.device,
            size=self._element_bytes,
            has_entropy=name == "actor",
            quantizes=settings.quantizes(name),
        )

    def policies(self) -> dict[str, Role]:
        """The model that trains, and its reference if that is a separate copy."""
        settings = self._settings
        roles: dict[str, Role] = {}
        for name in ("model", "actor", "reference"):
            if name in settings.roles():
                roles[name] = self.role(name, "model.path", settings.model.path, generates=settings.stage != "rm")
        if path := settings.model_paths().get("ref.model.path"):
            roles["reference"] = self.role("reference", "ref.model.path", path, generates=True)
        return roles

    def teacher(self, path: str, policies: Mapping[str, Role]) -> Role:
        """For on-policy distillation."""
        teacher = self.role("teacher", "teacher.model", path, generates=True)
        if teacher.quantizes != policies["actor"].quantizes:
            return teacher
        return self.on_shared_base(teacher, path, policies)

    def on_shared_base(self, role: Role, path: str, policies: Mapping[str, Role]) -> Role:
        """A role needs no frozen weights of its own if the LoRA actor or the reference already holds its base."""
        model = self._settings.model
        if model.lora_rank:
            owner = policies.get("actor")
            owner_path = model.path
        else:
            owner = policies.get("reference")
            owner_path = self._settings.model_paths().get("ref.model.path", model.path)
        origins = {Path(path).resolve()}
        if base := self._bases.get(path) or adapted_base(path):
            origins.add(Path(base).resolve())
        if owner and owner.can_share and role.can_share and Path(owner_path).resolve() in origins:
            return replace(role, borrows=True)
        return role


def uses_vllm(settings: PPOSettings, machine: Machine) -> bool:
    """Whether vLLM runs on the training GPUs."""
    return choose_sampler(settings.rollout, True, machine.has_vllm, bool(settings.model.quantization))[0] == "vllm"


def _resident_vllm(settings: PPOSettings, machine: Machine) -> dict[str, float]:
    """vLLM's entry in `Plan.at_rest`, if it never sleeps."""
    if uses_vllm(settings, machine) and settings.rollout.sleep_level == 0:
        return {"vLLM": settings.rollout.gpu_memory_utilization * machine.memory}
    return {}


def _generation_memory(
    settings: PPOSettings, machine: Machine, roles: dict[str, Role], length: float, free: float
) -> _Generation:
    """`length` is in tokens, and `free` is the bytes that the resident models leave."""
    if uses_vllm(settings, machine):
        return _vllm(settings, machine, roles["actor"], length)
    if settings.rollout.name in ("auto", "builtin"):
        return _builtin(settings, roles["actor"], length, free)
    assert settings.rollout.name in SERVERS, "a sampler on the trainer's devices needs an estimate"
    if settings.rollout.max_staleness:
        return _Generation(step_cost=StepCost.of(settings, roles, length))
    return _Generation()  # servers take no memory here


def _vllm(settings: PPOSettings, machine: Machine, actor: Role, length: float) -> _Generation:
    rollout = settings.rollout
    weights = actor.shape.weights * actor.size / rollout.tensor_model_parallel_size
    share = rollout.gpu_memory_utilization * machine.memory
    need = weights + _vllm_workspace(settings, actor, length)
    if rollout.sleep_level == 0:  # `_resident_vllm` has counted its share
        return _Generation(vllm_share=share, vllm_need=need)
    keeps_base = _sends_adapter(settings, actor)
    host = weights if keeps_base or rollout.sleep_level == 1 else 0.0
    return _Generation(peak=share, host=host, vllm_share=share, vllm_need=need)


def _vllm_workspace(settings: PPOSettings, actor: Role, length: float) -> float:
    rollout = settings.rollout
    shape = actor.shape
    tp_size = rollout.tensor_model_parallel_size
    activations = rollout.max_num_batched_tokens * actor.size * (4 * shape.width + 3 * shape.inner_width / tp_size)
    logits = rollout.sequences_at_once("vllm", actor.device) * tp_size * shape.vocabulary * 16
    kv_cache = actor.size * shape.served_cache(_VLLM_SEQUENCES * length, tp_size)
    cuda_graphs = 0 if rollout.enforce_eager else _CUDA_GRAPH_BYTES
    return activations + logits + kv_cache + cuda_graphs


def _builtin(settings: PPOSettings, actor: Role, length: float, free: float) -> _Generation:
    """As in a run, the number of slots follows from the free memory."""
    rollout = settings.rollout
    memory = SamplerMemory(actor.shape, actor.size)
    copy = _builtin_weight_copy(actor, memory, free)
    responses = math.ceil(settings.data.largest_batch * rollout.n / actor.ranks)
    prompt_tokens = length - rollout.max_new_tokens
    prefill_tokens = min(responses * prompt_tokens, max(prompt_tokens, settings.engine.token_budget(actor.device)))
    sorts_logits = rollout.top_p < 1
    affordable = max(_MIN_SLOTS, memory.slots(free - copy, prefill_tokens, length, sorts_logits))
    slots = min(responses, rollout.sequences_at_once("builtin", actor.device), affordable)
    total = copy + memory.prefill(prefill_tokens) + slots * memory.slot(length, sorts_logits)
    if settings.env.is_set:  # what is left holds the episodes' keys and values between turns
        room = (free - total) * (KEPT_BESIDE_TRAINING if rollout.max_staleness else 1)
        total += max(0, min(room, responses * actor.size * actor.shape.cache(length)))
    if not rollout.max_staleness:
        return _Generation(peak=total, slots=slots)
    if actor.is_full:  # the trainer changes its weights while the sampler decodes, so it cannot share them
        total += actor.shape.weights * actor.size
    return _Generation(resident=total, slots=slots)


def _builtin_weight_copy(actor: Role, memory: SamplerMemory, free: float) -> float:
    """The sampler shares the trainer's weights, except those that it must gather, dequantise or merge."""
    if actor.is_packed:
        gathered = actor.weights * actor.size if actor.gathers else 0
        return actor.made_weights + gathered
    if actor.gathers:
        return actor.shape.weights * actor.size
    if not actor.is_full and memory.should_merge(actor.model, free):
        return memory.merged(actor.model)
    return 0.0
