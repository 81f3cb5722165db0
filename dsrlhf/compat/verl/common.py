"""The native settings for the parts that verl's PPO and SFT have in common."""

import math
from pathlib import Path
from typing import Any

from dsrlhf.compat.table import Flat
from dsrlhf.compat.values import LAYER_NAME, CommandValues, Hardware, with_checkpoint_limit, without_unset
from dsrlhf.errors import InputError

_DTYPES = {"bfloat16": None, "bf16": None, "float32": "fp32", "fp32": "fp32"}  # None is bf16 where the hardware has it


def positive(number: int) -> int | None:
    """verl writes -1 for none."""
    return number if number > 0 else None


def model_settings(verl: CommandValues, prefix: str, path: Any, max_length: int) -> Flat:
    if verl[f"{prefix}.tokenizer_path"] not in (None, path):
        verl.lack(f"{prefix}.tokenizer_path", "a tokenizer from another folder; save it beside the weights")
    recomputes = verl.is_on(f"{prefix}.enable_gradient_checkpointing")
    settings = {
        "model.path": path,
        "model.chat_template": verl[f"{prefix}.custom_chat_template"],
        "model.max_position_embeddings": verl[f"{prefix}.override_config.max_position_embeddings"],
        "model.trust_remote_code": verl.is_on(f"{prefix}.trust_remote_code") or None,
        "model.gradient_checkpointing": None if recomputes else False,  # by default, as much as memory requires
        "model.router_aux_loss_coef": 0,
    }
    if recomputes and verl.is_on(f"{prefix}.enable_activation_offload"):
        settings["engine.activation_offload"] = True
    if verl.is_on(f"{prefix}.tiled_mlp.enabled"):
        tiles = max(verl.typed(int, f"{prefix}.tiled_mlp.num_shards"), 1)
        settings["engine.mlp_tile_tokens"] = math.ceil(max_length / tiles)
    if adapter := verl[f"{prefix}.lora_adapter_path"]:  # which has its own rank, alpha and layers
        return without_unset(settings) | {"model.adapter": adapter, "model.train_token_rows": False}
    settings |= lora_settings(verl, prefix, "model")
    if settings["model.lora_rank"]:
        settings |= {"model.lora_targets": lora_targets(verl, prefix), "model.train_token_rows": False}
        excluded = f"{prefix}.exclude_modules"
        if excluded in verl.given and verl.resolved(excluded):  # the table allows only the pattern for the tower
            settings["model.train_vision"] = False
    return without_unset(settings)


def lora_settings(verl: CommandValues, prefix: str, native: str) -> Flat:
    """FSDP's keys, or else Megatron's."""
    for rank_key, alpha_key in (("lora_rank", "lora_alpha"), ("lora.rank", "lora.alpha")):
        if rank := positive(verl.typed(int, f"{prefix}.{rank_key}")):
            return {f"{native}.lora_rank": rank, f"{native}.lora_alpha": verl[f"{prefix}.{alpha_key}"]}
    return {f"{native}.lora_rank": 0}


def lora_targets(verl: CommandValues, prefix: str) -> list[str] | None:
    """None for every linear layer."""
    targets = verl.texts(f"{prefix}.target_modules")
    if targets in ([], ["all-linear"]):
        return None
    if not all(LAYER_NAME.fullmatch(target) for target in targets):
        verl.lack(f"{prefix}.target_modules", "a pattern for the layers; list their names")
    return targets


def optim_settings(verl: CommandValues, prefix: str, native: str, schedule: Any = None, clip_grad: Any = None) -> Flat:
    """`schedule` and `clip_grad` are from the keys that some trainers have in place of the optimizer's own."""
    lr = verl.typed(float, f"{prefix}.lr")
    schedule = schedule or verl.first(
        *(f"{prefix}.{key}" for key in ("lr_scheduler_type", "warmup_style", "lr_decay_style"))
    )
    settings = {
        "lr": lr,
        "betas": verl[f"{prefix}.betas"],
        "eps": verl.first(f"{prefix}.eps", f"{prefix}.override_optimizer_config.eps"),
        "weight_decay": verl[f"{prefix}.weight_decay"],
        "decay_vectors": True,
        "clip_grad": verl[f"{prefix}.clip_grad"] if clip_grad is None else clip_grad,
        "schedule": schedule,
    }
    if schedule != "constant":
        settings["min_lr_ratio"] = verl.first(f"{prefix}.min_lr_ratio")
        if lr and verl[f"{prefix}.min_lr"]:
            settings["min_lr_ratio"] = verl.typed(float, f"{prefix}.min_lr") / lr
    steps_key = f"{prefix}.lr_warmup_steps"
    warmup_steps = None if verl[steps_key] is None else positive(verl.typed(int, steps_key))
    if warmup_steps:
        settings["warmup_steps"] = warmup_steps
    else:
        settings["warmup_ratio"] = verl[f"{prefix}.lr_warmup_steps_ratio"]
    if warmup_steps or settings["warmup_ratio"]:
        settings["warmup_from_zero"] = True
    return {f"{native}.{key}": value for key, value in without_unset(settings).items()}


def data_settings(verl: CommandValues) -> Flat:
    val_files = verl["data.val_files"]
    if val_files and "data.val_files" not in verl.given and not Path(val_files).expanduser().exists():
        val_files = None  # verl's default names a file
    settings = {
        "data.train_files": verl["data.train_files"],
        "data.val_files": val_files,
        "data.train_batch_size": verl["data.train_batch_size"],
        "data.drop_last": True,
        "data.max_train_rows": positive(verl.typed(int, "data.train_max_samples")),
        "data.max_val_rows": positive(verl.typed(int, "data.val_max_samples")),
    }
    variables = verl.under("data.apply_chat_template_kwargs")
    return without_unset(settings) | {f"data.chat_template_kwargs.{name}": value for name, value in variables.items()}


def precision(verl: CommandValues, *keys: str) -> Flat:
    dtype = str(verl.first(*keys))
    if dtype not in _DTYPES:
        verl.lack(verl.origin(*keys), "precisions other than bf16 and fp32")
    return without_unset({"engine.dtype": _DTYPES.get(dtype)})


def trainer_settings(verl: CommandValues, keep_key: str) -> Flat:
    mode = verl["trainer.resume_mode"]
    if mode not in ("auto", "disable", "resume_path"):
        raise InputError(f"trainer.resume_mode={mode}: it takes auto, disable or resume_path.")
    if mode == "resume_path" and not verl["trainer.resume_from_path"]:
        raise InputError("trainer.resume_mode=resume_path needs trainer.resume_from_path. Set that.")
    settings = {
        "trainer.output_dir": verl["trainer.default_local_dir"],
        "trainer.project_name": verl["trainer.project_name"],
        "trainer.experiment_name": verl["trainer.experiment_name"],
        "trainer.total_epochs": verl["trainer.total_epochs"],
        "trainer.max_steps": verl["trainer.total_training_steps"],
        "trainer.save_freq": _frequency(verl, "trainer.save_freq"),
        "trainer.val_freq": _frequency(verl, "trainer.test_freq"),
        "trainer.resume": False if mode == "disable" else None,
        "trainer.resume_from_path": verl["trainer.resume_from_path"] if mode == "resume_path" else None,
        "trainer.logger": verl.loggers("trainer.logger", verl.texts("trainer.logger")),
        "guard.enabled": False,
    }
    return with_checkpoint_limit(settings, verl[keep_key])


def _frequency(verl: CommandValues, key: str) -> int | None:
    if verl[key] == "after_each_epoch":
        verl.notices.append(f"{key}=after_each_epoch: dsrlhf counts in steps, and keeps its own frequency.")
        return None
    return positive(verl.typed(int, key)) or 0


def rank_settings(verl: CommandValues, hardware: Hardware) -> tuple[Flat, int]:
    """With the number of ranks. What the command leaves at verl's default gives way to the launcher or the machine."""
    nodes = verl.typed(int, "trainer.nnodes")
    per_node = verl.typed(int, "trainer.n_gpus_per_node")
    if "trainer.n_gpus_per_node" not in verl.given:
        if hardware.launched_ranks:
            return {}, hardware.launched_ranks
        if nodes == 1 and per_node > 1:
            per_node = min(per_node, max(hardware.count_gpus(), 1))
    elif hardware.launched_ranks and "trainer.nnodes" not in verl.given and per_node > 0:
        nodes = max(hardware.launched_ranks // per_node, 1)
    return {"trainer.n_gpus_per_node": per_node, "trainer.nnodes": nodes}, max(per_node * nodes, 1)


def group_size(verl: CommandValues, ranks: int, *keys: str) -> int | None:
    """Of a group of ranks, which must divide them. None for 1, and where the command does not ask for one."""
    asked = [key for key in keys if key in verl.given]
    wanted = verl.typed(int, *asked) if asked else 1
    size = math.gcd(max(wanted, 1), ranks)
    if size < wanted:
        verl.notices.append(f"{asked[0]}={wanted} does not divide the {ranks} rank(s), so it is {size} here.")
    return size if size > 1 else None
