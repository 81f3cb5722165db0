"""Every key of verl 0.6.1 to 0.9.1: what `dsrlhf verl` makes of it, and whether the native commands take it too.

docs/verl-keys.md is written from this table.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from dsrlhf.compat.table import (
    DEPENDENT,
    MEMORY,
    SAMPLER,
    Alias,
    Flat,
    Idle,
    Lacking,
    Mapped,
    Noted,
    Rule,
    Table,
    Translation,
    Unofficial,
)

A = "actor_rollout_ref."
CORRECTIONS = (f"{A}actor.policy_loss.rollout_correction", "algorithm.rollout_correction")
OVERLONG_BUFFERS = (
    "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.reward_kwargs.overlong_buffer_cfg",
    "reward_model.overlong_buffer",
)
MULTI_TURN = f"{A}rollout.multi_turn"
AGENT_LOOP = f"{A}rollout.agent.default_agent_loop"
DISTILLATION_LOSS = "distillation.distillation_loss"
TEACHER_PATHS = ("distillation.teacher_models.teacher_model.model_path", "distillation.teacher_model.model_path")
NAMED_TEACHERS = "distillation.teacher_models.*.model_path"

_MACHINERY = Idle("Ray, FSDP, Megatron and their like: DeepSpeed runs in their place")
_OUTPUT = Idle("Logging, profiling and the layout of checkpoints: the run folder has its own")
_CHANCE = Idle("The order of random draws")
_IMAGES = Idle("The model's processor prepares each image, and video and audio are refused")
_UNREAD = Idle("verl itself overwrites it, or does not read it")

_AS_IS = Alias()
_EVERY_ROLE = Alias("For every role")
_SWITCH = TypeAdapter(bool)


def as_roles(value: Any) -> Any:
    """A list of roles. In verl an offload is a boolean, which here stands for every role or for none."""
    if value is None or str(value).lower() == "false":
        return []
    if str(value).lower() == "true":
        return ["all"]
    return [value] if isinstance(value, str) else value


def _offload(native: str, role: str) -> Alias:
    def convert(value: Any, flat: Flat) -> Any:
        roles = as_roles(flat.get(native))
        if not _SWITCH.validate_python(value):
            if "all" in roles:
                raise ValueError(f"{native} is `all`. List its roles instead")
            return [other for other in roles if other != role]
        if role == "reward" and not any(v for k, v in flat.items() if k.startswith("reward.") and k.endswith(".model")):
            return Noted(roles, "reward_model.param_offload has no effect: there is no reward model.")
        return roles if {role, "all"}.intersection(roles) else [*roles, role]

    return Alias(f"Adds `{role}` to the list", convert, "part")


def _enable(group: str, native: str, needs: str) -> Mapped:
    """The key `GROUP.enable`, without which verl does not read `GROUP.NEEDS`."""

    def convert(value: Any, flat: Flat) -> Any:
        if not _SWITCH.validate_python(value):
            return Noted(None, f"{group}.{needs} has no effect: {group}.enable is off.") if flat.get(native) else None
        if not flat.get(native):
            raise ValueError(f"it needs {group}.{needs}. Set that")
        return flat[native]

    return Mapped(native, False, Alias("False unsets it", convert, "switch"))


def _strategy(value: Any, flat: Flat) -> Noted:
    if value not in ("fsdp", "fsdp2"):
        raise ValueError("only fsdp and fsdp2 have a counterpart, which is ZeRO-3. Remove it")
    return Noted("zero3", f"DeepSpeed ZeRO-3 runs in place of {value}.")


def _function_path(path: Any, flat: Flat) -> str | None:
    earlier = flat.get("reward.function")
    name = earlier.rpartition(":")[2] if earlier else "compute_score"
    return path and f"{path}:{name}"


def _function_name(name: Any, flat: Flat) -> str:
    if not flat.get("reward.function"):
        raise ValueError("it needs custom_reward_function.path. Set that")
    return f"{flat['reward.function'].rpartition(':')[0]}:{name}"


def _frequency(value: Any, flat: Flat) -> Any:
    return 0 if str(value) == "-1" else value


def _resume_mode(mode: Any, flat: Flat) -> bool:
    if mode not in ("auto", "disable", "resume_path"):
        raise ValueError("it takes auto, disable or resume_path")
    if mode == "resume_path" and not flat.get("trainer.resume_from_path"):
        raise ValueError("it needs trainer.resume_from_path. Set that")
    return bool(mode != "disable")


def _each(prefixes: str | tuple[str, ...], table: Mapping[str, Rule]) -> Table:
    prefixes = (prefixes,) if isinstance(prefixes, str) else prefixes
    return {f"{prefix}.{key}": rule for prefix in prefixes for key, rule in table.items()}


def _idle(rule: Idle, keys: str) -> Table:
    return dict.fromkeys(keys.split(), rule)


def _optim(native: str, lr: float) -> Table:
    schedule = "other learning-rate schedules"
    return {
        "lr": Mapped(f"{native}.lr", lr, alias=_AS_IS),
        "betas": Mapped(f"{native}.betas", [0.9, 0.999]),
        "eps": Mapped(f"{native}.eps"),
        "override_optimizer_config.eps": Mapped(f"{native}.eps"),
        "weight_decay": Mapped(f"{native}.weight_decay", 0.01),
        "clip_grad": Mapped(f"{native}.clip_grad", 1.0),
        "lr_warmup_steps": Mapped(f"{native}.warmup_steps", -1),
        "lr_warmup_steps_ratio": Mapped(f"{native}.warmup_ratio", 0.0),
        "lr_scheduler_type": Mapped(f"{native}.schedule", "constant"),
        "warmup_style": Mapped(f"{native}.schedule"),
        "lr_decay_style": Mapped(f"{native}.schedule"),
        "min_lr_ratio": Mapped(f"{native}.min_lr_ratio", 0.0),
        "min_lr": Mapped(f"{native}.min_lr_ratio"),
        **dict.fromkeys(("optimizer", "name"), Lacking("optimizers other than AdamW", ("AdamW", "adamw", "adam"))),
        "optimizer_impl": Lacking("optimizers other than AdamW", ("torch.optim",)),
        "num_cycles": Lacking(schedule, (0.5,)),
        "zero_indexed_step": Lacking(schedule, (True,)),
        "lr_decay_steps": Lacking(schedule),
        "lr_decay_ratio": Lacking(schedule, (1.0,)),
        "decay_type": Lacking(schedule, ("linear",)),
        "init_lr_ratio": Lacking(schedule, (0.1,)),
        **dict.fromkeys(("lr_warmup_init", "lr_start", "lr_min", "min_lr_factor"), Lacking(schedule, (0,))),
        **dict.fromkeys(("weight_decay_incr_style", "wd_incr_style"), Lacking("a moving weight decay", ("constant",))),
        **_idle(_UNREAD, "total_training_steps"),
        **_idle(DEPENDENT, "muon_* lr_wsd_*"),
        **_idle(
            _MACHINERY,
            """*_dtype master_weights store_param_remainders use_checkpoint_opt_param_scheduler
            use_layer_wise_distributed_optimizer *use_precision_aware_optimizer override_optimizer_config.foreach
            override_optimizer_config.fused override_optimizer_config.*offload* override_optimizer_config.overlap_*""",
        ),
        "override_optimizer_config*": Lacking("further options for the optimizer"),
    }


def _lora(native: str) -> Table:
    return {
        "lora_rank": Mapped(f"{native}.lora_rank", 0, alias=_AS_IS),
        "lora_alpha": Mapped(f"{native}.lora_alpha", 16),
        "lora.rank": Mapped(f"{native}.lora_rank", 0),
        "lora.alpha": Mapped(f"{native}.lora_alpha", 32),
        "exclude_modules": Lacking("a list of layers not to adapt; name those to adapt", ([], ".*visual.*")),
        "lora.exclude_modules": Lacking("a list of layers not to adapt; name those to adapt", ([],)),
        "lora.type": Lacking("adapters other than LoRA", ("lora",)),
        "lora.dropout": Lacking("dropout", (0,)),
        "lora.adapter_path": Lacking("Megatron's adapter files; convert it, and set lora_adapter_path"),
        "lora.target_modules": Lacking(
            "Megatron's layer names; set target_modules", (["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],)
        ),
        "lora.lora_A_init_method": Lacking("other starts for an adapter", ("xavier", "kaiming")),
        "lora.lora_B_init_method": Lacking("other starts for an adapter", ("zero",)),
        **_idle(DEPENDENT, "lora.dropout_position"),
        **_idle(_MACHINERY, "lora.a2a_experimental lora.dtype lora.freeze_*"),
    }


_ANY_MODEL: Table = {
    "hf_config_path": Lacking("a config from another folder; save it beside the weights"),
    "external_lib": Lacking("importing a package first; use model.trust_remote_code"),
    "mtp.enable_train": Lacking("multi-token prediction", (False,)),
    **_idle(DEPENDENT, "mtp.*"),
    **_idle(
        MEMORY,
        """use_shm use_liger use_fused_kernels fused_kernel_options.*
        override_config.*attn_implementation override_config._experts_implementation""",
    ),
    **_idle(_UNREAD, "enable_activation_offloading"),
    **dict.fromkeys(("override_config.*dropout", "override_config.*pdrop"), Lacking("dropout", (0,))),
    "override_config.*": Lacking("this change to a model's config; edit its config.json", (False,)),
}

_POLICY: Table = {
    "path": Mapped("model.path", "~/models/deepseek-llm-7b-chat", alias=_AS_IS),
    "tokenizer_path": Mapped("model.path"),
    "trust_remote_code": Mapped("model.trust_remote_code", False),
    "custom_chat_template": Mapped("model.chat_template"),
    "override_config.max_position_embeddings": Mapped("model.max_position_embeddings"),
    "enable_gradient_checkpointing": Mapped("model.gradient_checkpointing", True, alias=_AS_IS),
    "enable_activation_offload": Mapped("engine.activation_offload", False),
    "tiled_mlp.enabled": Mapped("engine.mlp_tile_tokens", False),
    "tiled_mlp.num_shards": Mapped("engine.mlp_tile_tokens", 4),
    "target_modules": Mapped("model.lora_targets", "all-linear"),
    "lora_adapter_path": Mapped("model.adapter"),
    **_lora("model"),
    **_ANY_MODEL,
}

_DATA: Table = {
    "train_max_samples": Mapped("data.max_train_rows", -1),
    "val_max_samples": Mapped("data.max_val_rows", -1),
    "truncation": Mapped("data.overlong", "error"),
    "apply_chat_template_kwargs.*": Mapped("data.chat_template_kwargs.*"),
    "custom_cls.path": Lacking("data set classes of your own; write their rows to a file"),
    **_idle(DEPENDENT, "custom_cls.name"),
    **_idle(MEMORY, "use_shm val_batch_size"),
}

_TRAINER: Table = {
    "total_training_steps": Mapped("trainer.max_steps"),
    "logger": Mapped("trainer.logger", ["console", "wandb"]),
    "save_freq": Mapped("trainer.save_freq", -1, alias=Alias("-1 means 0", _frequency)),
    "test_freq": Mapped("trainer.val_freq", -1, alias=Alias("-1 means 0", _frequency)),
    "resume_mode": Mapped("trainer.resume", "auto", alias=Alias("`disable` means false", _resume_mode)),
    "resume_from_path": Mapped("trainer.resume_from_path"),
    "default_local_dir": Mapped(
        "trainer.output_dir", "checkpoints/${trainer.project_name}/${trainer.experiment_name}", alias=_AS_IS
    ),
    "nnodes": Mapped("trainer.nnodes", 1),
    **_idle(_MACHINERY, "device"),
    **_idle(MEMORY, "balance_batch"),
    **_idle(_OUTPUT, "default_hdfs_dir"),
}

_EVERYWHERE: Table = {
    "*.qat.enable": Lacking("quantisation-aware training", (False,)),
    "*.router_replay.mode": Lacking("replaying the trainer's own choice of experts (R2)", ("disabled", "R3")),
    **_idle(DEPENDENT, "*.qat *.qat.* *.router_replay.*"),
    **_idle(_OUTPUT, "*profiler.* *npu_profile.* *checkpoint.* hydra.*"),
    **_idle(_MACHINERY, "*_target_ *@* *.strategy *nccl_timeout *.load_weight"),
    "*.fsdp_config.param_offload": Idle(_MACHINERY.reason, "engine.param_offload"),
    "*.fsdp_config.optimizer_offload": Idle(_MACHINERY.reason, "engine.optimizer_offload"),
    **_idle(_MACHINERY, "*.fsdp_config.* *.fsdp.* *.megatron.* *.veomni.* *.torchtitan.*"),
    "*micro_batch_size_per_gpu": Idle(MEMORY.reason, "engine.micro_batch_size"),
    "*max_token_len_per_gpu": Idle(MEMORY.reason, "engine.max_tokens_per_rank"),
    "*use_remove_padding": Idle(MEMORY.reason, "engine.max_tokens_per_rank"),
    "*use_dynamic_bsz": Idle(MEMORY.reason, "engine.use_token_budget"),
    **_idle(
        MEMORY,
        """*micro_batch_size *use_torch_compile *use_fused_kernels *.entropy_checkpointing *.entropy_from_logits_*
        *.pad_to_length *.ulysses_sequence_parallel_size""",
    ),
}

_ACTOR: Table = {
    "ppo_mini_batch_size": Mapped("actor.ppo_mini_batch_size", 256, alias=_AS_IS),
    "ppo_epochs": Mapped("actor.ppo_epochs", 1, alias=_AS_IS),
    "grad_clip": Mapped("actor.optim.clip_grad", 1.0),
    "clip_ratio": Mapped("actor.clip_ratio", 0.2, alias=_AS_IS),
    "clip_ratio_low": Mapped("actor.clip_ratio_low", 0.2, alias=_AS_IS),
    "clip_ratio_high": Mapped("actor.clip_ratio_high", 0.2, alias=_AS_IS),
    "clip_ratio_c": Mapped("actor.clip_ratio_c", 3.0, alias=_AS_IS),
    "tau_pos": Mapped("actor.tau_pos", 1.0),
    "tau_neg": Mapped("actor.tau_neg", 1.05),
    "policy_loss.loss_mode": Mapped("actor.loss_mode", "vanilla", alias=_AS_IS),
    "loss_agg_mode": Mapped("actor.loss_agg_mode", "token-mean", alias=_AS_IS),
    "loss_scale_factor": Mapped("actor.loss_scale_factor"),
    "entropy_coeff": Mapped("actor.entropy_coeff", 0, alias=_AS_IS),
    "use_kl_loss": Mapped("actor.use_kl_loss", False, alias=_AS_IS),
    "kl_loss_coef": Mapped("actor.kl_loss_coef", 0.001, alias=_AS_IS),
    "kl_loss_type": Mapped("actor.kl_loss_type", "low_var_kl", alias=_AS_IS),
    "ulysses_sequence_parallel_size": Mapped("engine.sequence_parallel_size", 1, alias=_EVERY_ROLE),
    "fsdp_config.ulysses_sequence_parallel_size": Mapped("engine.sequence_parallel_size", 1),
    "fsdp_config.dtype": Mapped("engine.dtype", "bfloat16"),
    "fsdp_config.mixed_precision.param_dtype": Mapped("engine.dtype"),
    "fsdp_config.param_offload": Mapped("engine.param_offload", False, alias=_offload("engine.param_offload", "actor")),
    "fsdp_config.optimizer_offload": Mapped(
        "engine.optimizer_offload", False, alias=_offload("engine.optimizer_offload", "actor")
    ),
    "fsdp_config.offload_policy": Mapped("engine.param_offload", False),
    "ppo_micro_batch_size_per_gpu": Idle(
        MEMORY.reason, "actor.micro_batch_size", Alias("A cap, beside the token budget")
    ),
    "use_dynamic_bsz": Idle(MEMORY.reason, "engine.use_token_budget", _EVERY_ROLE),
    "ppo_max_token_len_per_gpu": Idle(MEMORY.reason, "engine.max_tokens_per_rank", _EVERY_ROLE),
    **_each("optim", _optim("actor.optim", lr=1e-6)),
    **_idle(DEPENDENT, "policy_loss.clip_cov_* policy_loss.kl_cov_ratio policy_loss.ppo_kl_coef policy_loss.dro_beta"),
    **_idle(DEPENDENT, "calculate_sum_pi_squared"),
    **_idle(_UNREAD, "rollout_n policy_loss.tau_*"),
    **_idle(_CHANCE, "shuffle data_loader_seed"),
    **_idle(MEMORY, "use_prefix_grouper"),
    **_idle(_OUTPUT, "calculate_entropy"),
    "freeze_vision_tower": Mapped("model.train_vision", False),
}

_CRITIC: Table = {
    "model.path": Mapped("critic.model.path"),
    "ppo_mini_batch_size": Mapped("critic.ppo_mini_batch_size"),
    "ppo_epochs": Mapped("critic.ppo_epochs"),
    "grad_clip": Mapped("critic.optim.clip_grad", 1.0),
    "cliprange_value": Mapped("critic.cliprange_value", 0.5),
    "loss_agg_mode": Mapped("actor.loss_agg_mode"),
    "loss_scale_factor": Mapped("actor.loss_scale_factor"),
    "model.target_modules": Mapped("model.lora_targets", "all-linear"),
    "model.override_config.max_position_embeddings": Mapped("model.max_position_embeddings"),
    "model.lora_adapter_path": Lacking("an adapter for the critic; merge it with `dsrlhf export`"),
    **_each(
        ("fsdp", "model.fsdp_config"),
        {
            "param_offload": Mapped("engine.param_offload", False),
            "optimizer_offload": Mapped("engine.optimizer_offload", False),
        },
    ),
    **_each("optim", _optim("critic.optim", lr=1e-5)),
    **_each("model", _lora("critic.model") | _ANY_MODEL),
    **_idle(_UNREAD, "rollout_n model.tokenizer_path model.custom_chat_template model.lora.merge"),
    **_idle(_MACHINERY, "enable model.trust_remote_code"),
    **_idle(_CHANCE, "shuffle data_loader_seed"),
    "ppo_micro_batch_size_per_gpu": Idle(MEMORY.reason, "critic.micro_batch_size", _AS_IS),
    "model.enable_gradient_checkpointing": Idle(MEMORY.reason, "model.gradient_checkpointing"),
    **_idle(MEMORY, "model.enable_activation_offload model.tiled_mlp.*"),
}

_ROLLOUT: Table = {
    "name": Idle(SAMPLER.reason, "rollout.name", _AS_IS),
    "n": Mapped("rollout.n", 1, alias=_AS_IS),
    "temperature": Mapped("rollout.temperature", 1.0, alias=_AS_IS),
    "top_p": Mapped("rollout.top_p", 1, alias=_AS_IS),
    "top_k": Mapped("rollout.top_k", -1, alias=_AS_IS),
    "response_length": Mapped("rollout.max_new_tokens", "${data.max_response_length}"),
    "prompt_length": Mapped("data.max_prompt_length", "${data.max_prompt_length}"),
    "max_model_len": Mapped("data.max_length"),
    "val_kwargs.n": Mapped("rollout.val_n", 1),
    "val_kwargs.temperature": Mapped("rollout.val_temperature", 0),
    "val_kwargs.do_sample": Mapped("rollout.val_temperature", False),
    "val_kwargs.top_p": Mapped("rollout.val_top_p", 1.0),
    "val_kwargs.top_k": Mapped("rollout.val_top_k", -1),
    "tensor_model_parallel_size": Mapped("rollout.tensor_model_parallel_size", 2, alias=_AS_IS),
    "gpu_memory_utilization": Mapped("rollout.gpu_memory_utilization", 0.5, alias=_AS_IS),
    "max_num_batched_tokens": Mapped("rollout.max_num_batched_tokens", 8192, alias=_AS_IS),
    "max_num_seqs": Mapped("rollout.max_num_seqs", 256),
    "enforce_eager": Mapped("rollout.enforce_eager", False),
    "do_sample": Lacking("training on greedy responses", (True,)),
    "ignore_eos": Lacking("responses that go on past their end", (False,)),
    "over_sample_rate": Idle("verl 0.7 and later do not read it: no response is dropped for being slow"),
    "enable_rollout_routing_replay": Mapped("rollout.routing_replay", False),
    "skip_rollout": Lacking("training on stored responses", (False,)),
    "agent.default_agent_loop": Mapped("env.verl_agent", "single_turn_agent"),
    "agent.agent_loop_config_path": Lacking(
        "agent loops of your own; write a class for env.factory, or a function for env.agent"
    ),
    **_idle(DEPENDENT, "skip_dump_dir"),
    **_idle(_OUTPUT, "trace.* prometheus.* disable_log_stats moe_load_balance_metrics_interval"),
    **_idle(_CHANCE, "seed full_determinism"),
    **_idle(
        SAMPLER,
        """mode dtype nnodes n_gpus_per_node cudagraph_capture_sizes free_cache_engine data_parallel_size
        expert_parallel_size pipeline_model_parallel_size enable_chunked_prefill enable_prefix_caching logprobs_mode
        scheduling_policy load_format layered_summon multi_stage_wake_up engine_kwargs engine_kwargs.* mtp
        router_config_path calculate_log_probs agent.num_workers agent.custom_async_server.* checkpoint_engine.*
        skip_tokenizer_init update_weights_bucket_megabytes disaggregation.* quantization quantization_config_file
        layer_name_map.* enable_sleep_mode server.* sglang_engine_mode sglang_rollout_mode""",
    ),
    **_idle(_IMAGES, "limit_images"),
}

_MULTI_TURN: Table = {
    "enable": Idle("verl 0.7 and later go by each row's `agent_name`, or else by `default_agent_loop`"),
    "tool_config_path": Mapped("env.tools"),
    "function_tool_path": Mapped("env.tools"),
    "max_assistant_turns": Mapped("env.max_turns"),
    "max_turns": Mapped("env.max_turns"),  # its earlier name, which config files still have
    "max_user_turns": Mapped("env.max_turns"),
    "max_parallel_calls": Mapped("env.max_calls_per_turn", 1),
    "max_tool_response_length": Mapped("env.max_observation_length", 256),
    "tool_response_truncate_side": Mapped("env.observation_cut", "middle"),
    "format": Mapped("env.hermes_calls", "hermes"),
    "interaction_config_path": Lacking("verl's interactions; write a class with reset and step for env.factory"),
    "use_inference_chat_template": Lacking("rendering the whole chat again for each turn", (False,)),
    **_idle(_OUTPUT, "tokenization_sanity_check_mode"),
    **_idle(_UNREAD, "num_repeat_rollouts"),
}

_DISTILLATION: Table = {
    "distillation.enabled": Mapped("teacher.model", False),
    **dict.fromkeys((*TEACHER_PATHS, NAMED_TEACHERS), Mapped("teacher.model")),
    **_each(
        DISTILLATION_LOSS,
        {
            "loss_mode": Mapped("teacher.model", "k3"),
            "use_policy_gradient": Mapped("teacher.model", False),
            "use_task_rewards": Mapped("reward.rule", True),
            "distillation_loss_coef": Mapped("teacher.weight", 1.0),
            "loss_max_clamp": Mapped("teacher.clip"),
            "clip_ratio": Mapped("actor.clip_ratio", 0.2),
            "clip_ratio_low": Mapped("actor.clip_ratio_low", 0.2),
            "clip_ratio_high": Mapped("actor.clip_ratio_high", 0.2),
            "policy_loss_mode": Lacking("another loss than vanilla for the teacher's term", ("vanilla",)),
            **_idle(DEPENDENT, "topk log_prob_min_clamp use_chunked_topk chunked_topk_chunk_size"),
        },
    ),
    **_each(
        ("distillation.teacher_models.*", "distillation.teacher_model"),
        _idle(DEPENDENT, "key") | _idle(_MACHINERY, "inference.* num_replicas n_gpus_per_node nnodes"),
    ),
    **_idle(DEPENDENT, "distillation.teacher_key"),
    **_idle(_MACHINERY, "distillation.n_gpus_per_node distillation.nnodes distillation.num_workers"),
}

_CORRECTION: Table = {
    "rollout_is": Mapped("rollout.importance_level"),
    "rollout_is_threshold": Mapped("rollout.importance_cap", 2.0),
    "rollout_is_batch_normalize": Mapped("rollout.normalize_importance", False),
    "rollout_rs": Mapped("rollout.reject"),
    "rollout_rs_threshold": Mapped("rollout.reject"),
    "rollout_rs_threshold_lower": Mapped("rollout.reject"),
    "rollout_token_veto_threshold": Mapped("rollout.reject"),
    "bypass_mode": Mapped("rollout.bypass_old_log_probs", False),
    "loss_type": Mapped("actor.loss_mode", "ppo_clip"),
    "use_policy_gradient": Mapped("actor.loss_mode", False),
}

_ALGORITHM: Table = {
    "adv_estimator": Mapped("algorithm.adv_estimator", "gae"),
    "gamma": Mapped("algorithm.gamma", 1.0),
    "lam": Mapped("algorithm.lam", 1.0),
    "norm_adv_by_std_in_grpo": Mapped("algorithm.norm_adv_by_std_in_grpo", True),
    "gdpo_reward_keys": Mapped("algorithm.gdpo_parts"),
    "gdpo_reward_weights": Mapped("algorithm.gdpo_weights"),
    "use_kl_in_reward": Mapped("algorithm.use_kl_in_reward", False),
    "kl_penalty": Mapped("algorithm.kl_penalty", "kl"),
    "kl_ctrl.type": Mapped("algorithm.kl_ctrl.type", "fixed"),
    "kl_ctrl.kl_coef": Mapped("algorithm.kl_ctrl.kl_coef", 0.001),
    "kl_ctrl.horizon": Mapped("algorithm.kl_ctrl.horizon", 10000),
    "kl_ctrl.target_kl": Mapped("algorithm.kl_ctrl.target_kl", 0.1),
    "filter_groups.enable": Mapped("algorithm.filter_groups.enable", False),
    "filter_groups.metric": Mapped("algorithm.filter_groups.metric", "reward"),
    "filter_groups.max_num_gen_batches": Mapped("algorithm.filter_groups.max_num_gen_batches", 0),
    "use_pf_ppo": Lacking("PF-PPO's resampling", (False,)),
    **_idle(DEPENDENT, "pf_ppo.*"),
    **_idle(MEMORY, "filter_groups.max_inflight_gen_batches"),
}

_OWN_MANAGER = Lacking("reward managers of your own; write a reward function")
_REWARD: Table = {
    "reward.custom_reward_function.path": Mapped("reward.function"),
    "reward.custom_reward_function.name": Mapped("reward.function", "compute_score"),
    "custom_reward_function.path": Mapped("reward.function", alias=Alias("The file", _function_path, "part")),
    "custom_reward_function.name": Mapped(
        "reward.function", "compute_score", alias=Alias("Default: `compute_score`", _function_name, "part")
    ),
    **_each(
        ("reward.custom_reward_function", "custom_reward_function"),
        {"reward_kwargs.*": Lacking("further arguments for the function; give them as its defaults")},
    ),
    "reward.reward_model.enable": Mapped("reward.model", False),
    "reward.reward_model.model_path": Mapped("reward.model"),
    "reward_model.enable": _enable("reward_model", "reward.model", "model.path"),
    "reward_model.path": Unofficial("reward.model", _AS_IS),
    "reward_model.model.path": Mapped("reward.model", alias=_AS_IS),
    "reward_model.param_offload": Unofficial("engine.param_offload", _offload("engine.param_offload", "reward")),
    **dict.fromkeys(
        ("reward_model.micro_batch_size_per_gpu", "reward_micro_batch_size_per_gpu"),
        Idle(MEMORY.reason, "reward.micro_batch_size", _AS_IS),
    ),
    "reward_manager": Unofficial("reward.rule", Alias("With no reward named, each row's `data_source` selects a rule")),
    "reward_model.model.trust_remote_code": Mapped("model.trust_remote_code", False),
    "reward_model.model.fsdp_config.param_offload": Mapped("engine.param_offload", False),
    **dict.fromkeys(
        ("reward.reward_manager.name", "reward_manager.name", "reward_model.reward_manager"),
        Mapped("reward.verl_manager", "naive"),
    ),
    **_each(
        OVERLONG_BUFFERS[:-1],
        {
            "enable": Mapped("reward.overlong_buffer", False),
            "len": Mapped("reward.overlong_buffer"),
            "penalty_factor": Mapped("reward.overlong_penalty", 1.0),
            "log": _OUTPUT,
        },
    ),
    "reward_model.overlong_buffer.enable": _enable("reward_model.overlong_buffer", "reward.overlong_buffer", "len"),
    "reward_model.overlong_buffer.len": Mapped("reward.overlong_buffer", alias=_AS_IS),
    "reward_model.overlong_buffer.penalty_factor": Mapped("reward.overlong_penalty", 1.0, alias=_AS_IS),
    "reward_model.overlong_buffer.log": _OUTPUT,
    **_each(("reward", "reward_model"), {"reward_kwargs.max_resp_len": Mapped("rollout.max_new_tokens")}),
    **dict.fromkeys(("*reward_manager.module.path", "reward_model.reward_loop_module_path"), _OWN_MANAGER),
    "*sandbox_fusion.url": Lacking("scoring code in a sandbox; call it from a reward function"),
    "reward_model.max_length": Lacking("a length limit of the reward model's own"),
    **_idle(
        DEPENDENT,
        """*sandbox_fusion.* *reward_manager.module.name *reward_manager.source reward_model.reward_loop_source
        reward_model.reward_loop_class_name""",
    ),
    **_idle(
        _MACHINERY,
        """reward.num_workers reward_model.num_workers *reward_model.enable_resource_pool *reward_model.nnodes
        *reward_model.n_gpus_per_node *reward_model.rollout.* reward_model.launch_reward_fn_async
        reward_model.use_reward_loop reward_model.model.input_tokenizer""",
    ),
    **_each("reward_model.model", _ANY_MODEL),
}

_OWN_SAMPLER = Lacking("an order of rows of your own; see data.shuffle and data.train_weights")
PPO: Table = {
    **_each(
        "data",
        {
            "train_files": Mapped("data.train_files", "~/data/rlhf/gsm8k/train.parquet"),
            "val_files": Mapped("data.val_files", "~/data/rlhf/gsm8k/test.parquet"),
            "train_batch_size": Mapped("data.train_batch_size", 1024),
            "gen_batch_size": Mapped("data.train_batch_size"),
            "max_prompt_length": Mapped("data.max_prompt_length", 512),
            "max_response_length": Mapped("rollout.max_new_tokens", 512, alias=_AS_IS),
            "filter_overlong_prompts": Mapped("data.overlong", False),
            "prompt_key": Mapped("data.prompt_key", "prompt"),
            "shuffle": Mapped("data.shuffle", True),
            "seed": Mapped("trainer.seed"),
            "trust_remote_code": Mapped("model.trust_remote_code", False),
            "reward_fn_key": Lacking("another column than data_source to choose the rule by", ("data_source",)),
            "sampler.class_path": _OWN_SAMPLER,
            "datagen.path": Lacking("generating prompts while training"),
            **dict.fromkeys(("tool_config_path", "function_tool_path"), Mapped("env.tools")),
            **_DATA,
            "truncation": Idle(
                "verl 0.9 does not read it: a prompt that is too long is cut on the left", "data.overlong"
            ),
            **_idle(DEPENDENT, "sampler.class_name datagen.name"),
            **_idle(_UNREAD, "tokenizer"),
            **_idle(_CHANCE, "validation_shuffle"),
            **_idle(_MACHINERY, "return_raw_chat return_raw_input_ids return_full_prompt"),
            **_idle(MEMORY, "dataloader_num_workers filter_overlong_prompts_workers"),
            "image_key": Lacking("another column for images; rename it to `images`", ("images", "image")),
            "mm_processor_kwargs*": Lacking("that key; set model.processor_kwargs.NAME", ({},)),
            **_idle(_IMAGES, "image_patch_size video_key audio_key return_multi_modal_inputs"),
        },
    ),
    f"{A}model.lora.merge": Mapped("rollout.merge_lora", False),
    **_each(f"{A}model", _POLICY),
    **_each(f"{A}actor", _ACTOR),
    f"{A}ref.model.path": Mapped("ref.model.path", alias=_AS_IS),
    f"{A}ref.fsdp_config.param_offload": Mapped("engine.param_offload", False),
    **_each(f"{A}ref", _idle(_UNREAD, "model rollout_n optim.*")),
    **_each(f"{A}rollout", _ROLLOUT),
    **_each(MULTI_TURN, _MULTI_TURN),
    **_each("critic", _CRITIC),
    **_each("algorithm", _ALGORITHM),
    **_each(CORRECTIONS, _CORRECTION),
    **_REWARD,
    **dict.fromkeys(
        (f"{A}actor.strategy", "actor.strategy", "critic.strategy"),
        Idle(_MACHINERY.reason, "engine.ds_config", Alias("`fsdp` and `fsdp2` mean `zero3`", _strategy)),
    ),
    **_each(
        "trainer",
        {
            "total_epochs": Mapped("trainer.total_epochs", 30),
            "project_name": Mapped("trainer.project_name", "verl_examples"),
            "experiment_name": Mapped("trainer.experiment_name", "gsm8k"),
            "n_gpus_per_node": Mapped("trainer.n_gpus_per_node", 8),
            "critic_warmup": Mapped("trainer.critic_warmup", 0),
            "val_before_train": Mapped("trainer.val_before_train", True),
            "max_actor_ckpt_to_keep": Mapped("trainer.keep_checkpoints"),
            "val_only": Lacking("validating without training here; use `dsrlhf eval`", (False,)),
            "v1.trainer_mode": Lacking("verl's asynchronous trainers; see rollout.max_staleness", ("sync",)),
            "v1.sampler.custom_sampler.path": _OWN_SAMPLER,
            **_TRAINER,
            **_idle(DEPENDENT, "v1.*"),
            **_idle(_MACHINERY, "use_v1 use_legacy_worker_impl ray_wait_register_center_timeout esi_redundant_time"),
            **_idle(
                _OUTPUT,
                """log_val_generations rollout_data_dir validation_data_dir max_critic_ckpt_to_keep profile_*
                del_local_ckpt_after_load checkpoint_callback_class""",
            ),
        },
    ),
    **_DISTILLATION,
    "skip.*.enable": Lacking("training on stored responses", (False,)),
    **_idle(DEPENDENT, "skip.*"),
    **_idle(_MACHINERY, f"{A}hybrid_engine model_engine ray_kwargs.* ray_init.* transfer_queue.*"),
    **_EVERYWHERE,
}

SFT: Table = {
    **_each(
        "data",
        {
            "train_files": Mapped("data.train_files", "~/data/gsm8k/train.parquet"),
            "val_files": Mapped("data.val_files"),
            "train_batch_size": Mapped("data.train_batch_size", 256),
            "max_length": Mapped("data.max_length", 1024),
            **dict.fromkeys(("messages_key", "multiturn.messages_key"), Mapped("data.messages_key", "messages")),
            **dict.fromkeys(("tools_key", "multiturn.tools_key"), Mapped("data.tools_key", "tools")),
            "multiturn.enable": Mapped("data.messages_key", False),
            "prompt_key": Mapped("data.prompt_key", "question"),
            "prompt_dict_keys": Mapped("data.prompt_key"),
            "response_key": Mapped("data.response_key", "answer"),
            "response_dict_keys": Mapped("data.response_key"),
            "enable_thinking_default": Mapped("data.chat_template_kwargs.enable_thinking", "none"),
            "*enable_thinking_key": Lacking("another name for that column; rename it", ("enable_thinking",)),
            **_DATA,
            **_idle(_UNREAD, "chat_template balance_dp_token"),
            **_idle(MEMORY, "pad_mode num_workers"),
            **_idle(_OUTPUT, "ignore_input_ids_mismatch"),
        },
    ),
    "model.partial_pretrain": Mapped("model.path"),
    "model.lora.merge": _UNREAD,
    **_each("model", _POLICY),
    "optim.lr_scheduler": Mapped("optim.schedule"),
    "optim.warmup_steps_ratio": Mapped("optim.warmup_ratio"),
    **_each("optim", _optim("optim", lr=1e-3)),
    "engine.dtype": Mapped("engine.dtype", "bfloat16"),
    **dict.fromkeys(("engine.param_offload", "engine.offload_policy"), Mapped("engine.param_offload", False)),
    "engine.optimizer_offload": Mapped("engine.optimizer_offload", False),
    "engine.expert_parallel_size": Mapped("engine.expert_parallel_size", 1),
    "model.fsdp_config.cpu_offload": Mapped("engine.param_offload", False),
    **dict.fromkeys(
        ("engine.ulysses_sequence_parallel_size", "ulysses_sequence_parallel_size"),
        Mapped("engine.sequence_parallel_size", 1),
    ),
    **_each(
        "trainer",
        {
            "total_epochs": Mapped("trainer.total_epochs", 4),
            "project_name": Mapped("trainer.project_name", "gsm8k-sft"),
            "experiment_name": Mapped("trainer.experiment_name", "test"),
            "n_gpus_per_node": Mapped("trainer.n_gpus_per_node", 1),
            "seed": Mapped("trainer.seed", 1),
            "max_ckpt_to_keep": Mapped("trainer.keep_checkpoints"),
            **_TRAINER,
            **_idle(_OUTPUT, "profile_interval"),
        },
    ),
    **_EVERYWHERE,
    **_idle(_MACHINERY, "engine optim model engine.*"),
}

# Where fsdp_sft_trainer, which verl had until 0.7, differs from sft_trainer. It names its model partial_pretrain.
FSDP_SFT_DEFAULTS = {
    "optim.lr": 1e-5,
    "optim.betas": [0.9, 0.95],
    "optim.lr_warmup_steps_ratio": 0.1,
    "optim.lr_scheduler": "cosine",
    "data.val_files": "~/data/gsm8k/test.parquet",
    "trainer.n_gpus_per_node": 8,
}

TABLES = {"ppo": PPO, "sft": SFT}  # of `dsrlhf verl`, by trainer

_SUPERVISED = _each("trainer", _TRAINER)
# The table from which each native command takes its aliases.
ALIASES_OF: dict[str, Table] = {
    "ppo": PPO,
    "sft": _SUPERVISED,
    "dpo": _SUPERVISED,
    "kto": _SUPERVISED,
    "train-rm": {
        **_SUPERVISED,
        "global_batch_size": Unofficial("data.train_batch_size", Alias("In `train-rm`")),
        "micro_batch_size": Unofficial("engine.micro_batch_size", Alias("In `train-rm`; in pairs")),
    },
}

# Where a command line that leaves one of these out would train something else than in verl.
_TELLING_KEYS = f"""{A}model.lora_rank algorithm.lam algorithm.use_kl_in_reward {A}actor.use_kl_loss
data.train_batch_size {A}actor.ppo_mini_batch_size data.max_response_length {A}actor.optim.weight_decay critic.optim.lr
critic.optim.weight_decay""".split()
VERL_DEFAULTS = {
    **{rule.native: rule.default for key in _TELLING_KEYS if isinstance(rule := PPO[key], Mapped)},
    "rollout.importance_cap": 0,  # verl corrects nothing without rollout_is
}


def other_defaults(command: Translation, resolved: Flat) -> list[str]:
    """For a native command in verl's terms, a notice of the defaults that make it another run here."""
    if not any(name.startswith(A) for name in command.given_as.values()):
        return []
    implied = {"algorithm.use_kl_in_reward": "algorithm.kl_ctrl.kl_coef", "actor.use_kl_loss": "actor.kl_loss_coef"}
    of_critic = {"algorithm.lam", "critic.optim.lr", "critic.optim.weight_decay"}
    unused = set() if resolved["algorithm.adv_estimator"] == "gae" else of_critic
    differing = [
        f"{key}={'null' if resolved[key] is None else resolved[key]} (verl: {theirs})"
        for key, theirs in VERL_DEFAULTS.items()
        if resolved[key] != theirs and key not in unused and command.flat.keys().isdisjoint({key, implied.get(key)})
    ]
    if not differing:
        return []
    return [f"These defaults are not verl's: {', '.join(differing)}. `dsrlhf verl ppo` has verl's."]
