"""Every field of TRL 1.20's configs, scripts and launcher: what `dsrlhf trl` makes of it.

docs/trl-keys.md is written from this table.
"""

from dsrlhf.compat.table import DEPENDENT, MEMORY, SAMPLER, Idle, Lacking, Mapped, Rule, Table

STAGE_OF = {"sft": "sft", "dpo": "dpo", "kto": "kto", "reward": "rm", "grpo": "ppo", "rloo": "ppo"}
# On the command line, these take every word up to the next flag.
LISTS = ("reward_funcs", "reward_weights", "lora_target_modules", "lora_modules_to_save", "report_to", "loss_weights")
# These may stand without a value, as may those whose default is True or False.
UNSET_SWITCHES = ("gradient_checkpointing", "activation_checkpointing", "completion_only_loss")
# What to tell the user of a native command, where the setting that a key maps to is not what it is written for.
WRITTEN_FOR = {
    "logging_steps": "every step is logged here",
    "use_vllm": "rollout.name chooses the sampler here",
    "use_cpu": "an empty CUDA_VISIBLE_DEVICES does that here",
}

_MACHINERY = Idle("Accelerate, DDP, FSDP and their launchers: DeepSpeed runs in their place")
_OUTPUT = Idle("Logging, evaluation's batches and the layout of checkpoints: the run folder has its own")
_HUB = Idle("Uploads: nothing is sent to the hub")
_UNREAD = Idle("TRL's script does not read it, or it concerns only padding or how images are batched")


def _each(rule: Rule, names: str) -> Table:
    return dict.fromkeys(names.split(), rule)


_LAUNCHER: Table = {
    **_each(Mapped("trainer.n_gpus_per_node"), "nproc_per_node num_processes accelerate_config config_file"),
    **_each(Mapped("trainer.nnodes"), "nnodes num_machines"),
    **_each(Lacking("starting one node of several; use `torchrun ... -m dsrlhf trl`", (0,)), "node_rank machine_rank"),
    "mixed_precision": Lacking("fp16 and fp8", ("bf16", "no")),
    "env.*": Mapped("environment variables"),
    **_each(
        _MACHINERY,
        "multi_gpu standalone master_addr master_port main_process_ip main_process_port rdzv_* dynamo_* use_deepspeed "
        "use_fsdp zero_stage fsdp fsdp_* ddp_* accelerator_config.* local_rank ignore_bias_buffers",
    ),
    "accelerator_config": Lacking("a file of Accelerate's options; write them out as a mapping"),
    "accelerator_config.split_batches": Lacking("a batch size for all devices together", (False,)),
    "accelerator_config.gradient_accumulation_kwargs.num_steps": Lacking("this name for gradient_accumulation_steps"),
    **_each(Lacking("TRL's parallel layouts; set engine.sequence_parallel_size"), "parallelism_config*"),
    "deepspeed": Mapped("engine.ds_config"),
    "deepspeed.*": Lacking("a DeepSpeed config within this one; name its JSON file"),
    "use_cpu": Mapped("trainer.n_gpus_per_node", False),
}

_MODEL: Table = {
    "model_name_or_path": Mapped("model.path"),
    **_each(
        Lacking("a revision by name; download it, and give its folder", ("main",)),
        "model_revision model_init_kwargs.revision",
    ),
    "trust_remote_code": Mapped("model.trust_remote_code", False),
    "dtype": Mapped("engine.dtype", "float32"),
    "bf16": Mapped("engine.dtype", True),
    "fp16": Lacking("fp16; remove it for bf16", (False,)),
    **_each(Mapped("engine.dtype"), "torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype"),
    "model_init_kwargs.trust_remote_code": Mapped("model.trust_remote_code"),
    **_each(MEMORY, "model_init_kwargs.attn_implementation model_init_kwargs.use_cache model_init_kwargs.device_map"),
    **_each(Lacking("other arguments for loading the model"), "model_init_kwargs model_init_kwargs.*"),
    "use_peft": Mapped("model.lora_rank", False),
    "lora_r": Mapped("model.lora_rank", 16),
    "lora_alpha": Mapped("model.lora_alpha", 32),
    "use_rslora": Mapped("model.lora_alpha", False),
    "lora_dropout": Mapped("model.lora_dropout", 0.05),
    "lora_target_modules": Mapped("model.lora_targets"),
    "lora_target_parameters": Lacking("parameters by name; list the experts' layers in lora_target_modules"),
    "lora_modules_to_save": Lacking("whole layers that train beside an adapter", (["score"],)),
    "lora_task_type": Idle("The stage decides the model's head, and a reward model's always trains"),
    "use_dora": Lacking("DoRA", (False,)),
    "load_in_4bit": Mapped("model.quantization", False),
    "bnb_4bit_quant_type": Lacking("4-bit types other than nf4", ("nf4",)),
    "load_in_8bit": Lacking("8-bit weights; use load_in_4bit", (False,)),
    **_each(Mapped("model.gradient_checkpointing"), "gradient_checkpointing activation_checkpointing"),
    **_each(Idle("Rounding: dsrlhf chooses its own"), "use_bnb_nested_quant tf32"),
    **_each(
        MEMORY,
        "attn_implementation bnb_4bit_quant_storage gradient_checkpointing_kwargs* "
        "activation_checkpointing_kwargs* torch_compile* use_liger_kernel liger_kernel_config* use_cache "
        "torch_empty_cache_steps pad_to_multiple_of full_determinism",
    ),
}

_DATA: Table = {
    **_each(Mapped("data.train_files"), "dataset_name dataset_config datasets"),
    "dataset_train_split": Mapped("data.train_files", "train"),
    "dataset_test_split": Mapped("data.val_files", "test"),
    **_each(Lacking("streaming; name a part, as in the split train[:100000]", (False,)), "dataset_streaming streaming"),
    "test_split_size": Lacking("a split at random; make one with `dsrlhf data prepare --val-share`"),
    "per_device_train_batch_size": Mapped("data.train_batch_size", 8),
    "gradient_accumulation_steps": Mapped("data.train_batch_size", 1),
    "auto_find_batch_size": Lacking("a batch that shrinks; remove it, as micro-batches shrink by themselves", (False,)),
    "seed": Mapped("trainer.seed", 42),
    "data_seed": Mapped("trainer.seed"),
    "group_by_length": Lacking("batches of like lengths; remove it, as nothing is padded", (False,)),
    "ignore_data_skip": Lacking("a resume that repeats rows", (False,)),
    **_each(
        MEMORY,
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order",
    ),
    **_each(_UNREAD, "remove_unused_columns label_names do_train do_eval do_predict"),
    "length_column_name": DEPENDENT,
}

_TRAINER: Table = {
    "output_dir": Mapped("trainer.output_dir", "trainer_output"),
    "num_train_epochs": Mapped("trainer.total_epochs", 3),
    "max_steps": Mapped("trainer.max_steps", -1),
    "resume_from_checkpoint": Mapped("trainer.resume_from_path"),
    "eval_strategy": Mapped("data.val_files", "no"),
    "eval_steps": Mapped("trainer.val_freq"),
    "logging_steps": Mapped("trainer.val_freq", 10),
    "eval_on_start": Mapped("trainer.val_before_train", False),
    "save_strategy": Mapped("trainer.save_freq", "steps"),
    "save_steps": Mapped("trainer.save_freq", 500),
    "save_total_limit": Mapped("trainer.keep_checkpoints"),
    "report_to": Mapped("trainer.logger", "none"),
    "run_name": Mapped("trainer.experiment_name"),
    "project": Mapped("trainer.project_name"),
    "load_best_model_at_end": Lacking("ending on the best checkpoint; export the one that the run keeps", (False,)),
    **_each(DEPENDENT, "metric_for_best_model greater_is_better"),
    **_each(_HUB, "push_to_hub hub_*"),
    **_each(
        _OUTPUT,
        "logging_* log_* include_num_input_tokens_seen disable_tqdm trackio_* eval_delay per_device_eval_batch_size "
        "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
        "include_for_metrics batch_eval_metrics bf16_full_eval fp16_full_eval save_only_model save_on_each_node "
        "save_safetensors overwrite_output_dir enable_jit_checkpoint restore_callback_states_from_checkpoint debug "
        "skip_memory_metrics",
    ),
}


def _training(optim: str, lr: float) -> Table:
    """What every trainer has. `optim` is the native section of its optimizer."""
    adamw = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
    return {
        "learning_rate": Mapped(f"{optim}.lr", lr),
        "lr_scheduler_type": Mapped(f"{optim}.schedule", "linear"),
        **_each(Mapped(f"{optim}.min_lr_ratio"), "lr_scheduler_kwargs.min_lr lr_scheduler_kwargs.min_lr_rate"),
        **_each(Lacking("other options of the schedule"), "lr_scheduler_kwargs lr_scheduler_kwargs.*"),
        "warmup_steps": Mapped(f"{optim}.warmup_steps", 0),
        "warmup_ratio": Mapped(f"{optim}.warmup_ratio"),
        "weight_decay": Mapped(f"{optim}.weight_decay", 0.0),
        "adam_beta1": Mapped(f"{optim}.betas", 0.9),
        "adam_beta2": Mapped(f"{optim}.betas", 0.999),
        "adam_epsilon": Mapped(f"{optim}.eps", 1e-8),
        "max_grad_norm": Mapped(f"{optim}.clip_grad", 1.0),
        "optim": Lacking("optimizers other than AdamW in 32 bits", adamw),
        **_each(Lacking("arguments for other optimizers"), "optim_args optim_target_modules"),
        "average_tokens_across_devices": Lacking("a loss that depends on the number of devices", (True,)),
        "label_smoothing_factor": Lacking("smoothing of the tokens' labels", (0,)),
        "neftune_noise_alpha": Lacking("NEFTune"),
        **_MODEL,
        **_DATA,
        **_TRAINER,
        **_LAUNCHER,
    }


_ROUTER: Table = {"router_aux_loss_coef": Mapped("model.router_aux_loss_coef")}
_TOKENIZER: Table = {"chat_template_path": Mapped("model.chat_template"), "eos_token": Mapped("data.eos_token")}
_MOVING_REFERENCE: Table = {
    "sync_ref_model": Lacking("a reference that follows the policy", (False,)),
    **_each(DEPENDENT, "ref_model_mixup_alpha ref_model_sync_steps"),
}


def _supervised(lr: float) -> Table:
    return _training("optim", lr) | {
        "max_length": Mapped("data.max_length", 1024),
        "dataloader_drop_last": Mapped("data.drop_last", False),
        "train_sampling_strategy": Mapped("data.shuffle", "random"),
        "activation_offloading": Mapped("engine.activation_offload", False),
        "dataset_num_proc": MEMORY,
        "pad_token": _UNREAD,
    }


_CUT: Table = {"truncation_mode": Lacking("cutting a row at its start", ("keep_start",)), "padding_free": MEMORY}

SFT: Table = {
    **_supervised(2e-5),
    **_ROUTER,
    **_TOKENIZER,
    **_CUT,
    "max_seq_length": Mapped("data.max_length"),
    "dataset_text_field": Mapped("data.text_key", "text"),
    "dataset_kwargs.skip_prepare_dataset": Lacking("rows that only a collator can read", (False,)),
    "dataset_kwargs*": Lacking("other options for preparing rows"),
    "shuffle_dataset": Mapped("data.shuffle", False),
    "packing": Mapped("data.packing", False),
    "packing_strategy": Lacking("ways to pack other than bfd", ("bfd",)),
    "eval_packing": _OUTPUT,
    "completion_only_loss": Mapped("data.loss_on"),
    "assistant_only_loss": Mapped("data.loss_on", False),
    "loss_type": Lacking("losses other than the tokens' log-likelihood", ("nll", "chunked_nll")),
}

_PREFERENCE: Table = {
    **_supervised(1e-6),
    **_ROUTER,
    **_MOVING_REFERENCE,
    "disable_dropout": Mapped("model.lora_dropout", True),
    "beta": Mapped("algorithm.beta", 0.1),
    **_each(MEMORY, "precompute_ref_log_probs precompute_ref_batch_size"),
}

DPO: Table = {
    **_PREFERENCE,
    **_CUT,
    "loss_type": Mapped("algorithm.loss", "sigmoid"),
    "loss_weights": Mapped("algorithm.loss_weights"),
    "label_smoothing": Mapped("algorithm.label_smoothing", 0.0),
    "discopop_tau": Mapped("algorithm.discopop_tau", 0.05),
    "ld_alpha": Lacking("LD-DPO"),
    "use_weighting": Lacking("WPO's weights", (False,)),
    "f_divergence_type": Lacking("divergences other than the reverse KL", ("reverse_kl",)),
    "f_alpha_divergence_coef": DEPENDENT,
}

KTO: Table = {
    **_PREFERENCE,
    "train_sampling_strategy": Lacking("another order for KTO's rows", ("sequential",)),
    "loss_type": Mapped("algorithm.loss", "kto"),
    "desirable_weight": Mapped("algorithm.desirable_weight", 1.0),
    "undesirable_weight": Mapped("algorithm.undesirable_weight", 1.0),
}

REWARD: Table = {
    **_supervised(1e-4),
    **_TOKENIZER,
    "disable_dropout": Mapped("model.lora_dropout", True),
    "pad_token": Idle("A new head gets a pad token that ends no chat, and a trained one keeps its own"),
    "center_rewards_coefficient": Mapped("algorithm.center_rewards"),
}

_ONLINE: Table = {
    **_training("actor.optim", 1e-6),
    **_ROUTER,
    **_MOVING_REFERENCE,
    "disable_dropout": Mapped("model.lora_dropout", False),
    "reward_funcs": Mapped("reward.function"),
    "reward_model_name_or_path": Mapped("reward.model"),
    "reward_weights": Mapped("reward.function_weights"),
    "shuffle_dataset": Mapped("data.shuffle", True),
    "chat_template_kwargs.*": Mapped("data.chat_template_kwargs"),
    "chat_template_kwargs": Lacking("variables that are not a mapping"),
    "max_prompt_length": Mapped("data.max_prompt_length"),
    "vllm_max_model_length": Mapped("data.max_length"),
    "max_completion_length": Mapped("rollout.max_new_tokens", 512),
    "num_generations_eval": Mapped("rollout.val_n"),
    **_each(Mapped("data.train_batch_size"), "generation_batch_size steps_per_generation"),
    "num_iterations": Mapped("actor.ppo_epochs", 1),
    "temperature": Mapped("rollout.temperature", 1.0),
    "top_p": Mapped("rollout.top_p", 1.0),
    "top_k": Mapped("rollout.top_k", 0),
    "min_p": Lacking("min-p sampling", (0,)),
    "repetition_penalty": Lacking("a penalty on repetition", (1,)),
    "generation_kwargs*": Lacking("other arguments for generating"),
    "vllm_structured_outputs_regex": Lacking("structured outputs"),
    "epsilon": Mapped("actor.clip_ratio", 0.2),
    "epsilon_high": Mapped("actor.clip_ratio_high"),
    "mask_truncated_completions": Mapped("actor.mask_truncated_completions", False),
    **_each(_UNREAD, "dataloader_drop_last train_sampling_strategy"),
    "remove_unused_columns": Lacking("hiding columns from the reward functions", (False,)),
    "num_completions_to_print": _OUTPUT,
    **_each(
        SAMPLER,
        "use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_* vllm_group_port "
        "vllm_gpu_memory_utilization vllm_tensor_parallel_size ds3_gather_for_generation cache_implementation "
        "use_transformers_* transformers_continuous_batching_config*",
    ),
}

GRPO: Table = {
    **_ONLINE,
    "num_generations": Mapped("rollout.n", 8),
    "beta": Mapped("actor.kl_loss_coef", 0.0),
    "use_bias_correction_kl": Mapped("actor.kl_loss_by_ratio", True),
    "loss_type": Mapped("actor.loss_agg_mode", "dapo"),
    "importance_sampling_level": Mapped("actor.loss_mode", "token"),
    "delta": Mapped("actor.clip_ratio_c"),
    "sapo_temperature_pos": Mapped("actor.tau_pos", 1.0),
    "sapo_temperature_neg": Mapped("actor.tau_neg", 1.05),
    "scale_rewards": Mapped("algorithm.norm_adv_by_std_in_grpo", "group"),
    "multi_objective_aggregation": Lacking("TRL's GDPO; see algorithm.gdpo_parts for verl's", ("sum_then_normalize",)),
    "entropy_coef": Mapped("actor.entropy_coeff", 0.0),
    "use_adaptive_entropy": Lacking("an entropy bonus that adapts", (False,)),
    "top_entropy_quantile": Lacking("training only on the tokens of high entropy", (1,)),
    "off_policy_mask_threshold": Lacking("TRL's off-policy mask; see rollout.reject"),
    "use_vllm": Mapped("rollout.importance_cap", False),
    "vllm_importance_sampling_correction": Mapped("rollout.importance_cap", True),
    "vllm_importance_sampling_mode": Mapped("rollout.importance_level", "sequence_mask"),
    "vllm_importance_sampling_clip_max": Mapped("rollout.importance_cap", 3.0),
    "vllm_importance_sampling_cap": Mapped("rollout.importance_cap"),
    "vllm_importance_sampling_clip_min": Mapped("rollout.importance_floor"),
    "cast_lm_head_to_fp32": Idle("Rounding: log-probs are taken in fp32, and the gap to the sampler's is checked"),
    "max_tool_calling_iterations": _UNREAD,
    **_each(DEPENDENT, "vespo_* entropy_coef_* entropy_target"),
}

RLOO: Table = {
    **_ONLINE,
    "num_generations": Mapped("rollout.n", 2),
    "beta": Mapped("algorithm.kl_ctrl.kl_coef", 0.05),
    "normalize_advantages": Lacking(
        "whitening over responses; algorithm.normalize_advantages is over tokens", (False,)
    ),
    "reward_clip_range": Lacking("bounds on the summed reward"),
}

TABLES = {"sft": SFT, "dpo": DPO, "kto": KTO, "reward": REWARD, "grpo": GRPO, "rloo": RLOO}
