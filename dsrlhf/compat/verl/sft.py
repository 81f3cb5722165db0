"""verl's SFT trainers as native settings."""

from dsrlhf.compat.table import Flat
from dsrlhf.compat.values import CommandValues, Hardware, without_unset
from dsrlhf.compat.verl import common

_OVERLONG = {"error": "error", "right": "truncate"}


def sft_settings(verl: CommandValues, hardware: Hardware) -> Flat:
    path = verl["model.partial_pretrain"] or verl["model.path"]
    max_length = verl.typed(int, "data.max_length")
    settings = common.model_settings(verl, "model", path, max_length)
    settings |= common.data_settings(verl) | {"data.max_length": max_length} | _columns(verl)
    if (truncation := str(verl["data.truncation"])) not in _OVERLONG:
        verl.lack("data.truncation", "cutting a conversation anywhere but at its end; use right")
    settings["data.overlong"] = _OVERLONG.get(truncation, "error")

    settings |= common.optim_settings(verl, "optim", "optim", schedule=verl["optim.lr_scheduler"])
    if "optim.warmup_ratio" in settings and (ratio := verl["optim.warmup_steps_ratio"]) is not None:
        settings |= {"optim.warmup_ratio": ratio, "optim.warmup_from_zero": True}

    launch, ranks = common.rank_settings(verl, hardware)
    settings |= common.trainer_settings(verl, "trainer.max_ckpt_to_keep") | {"trainer.seed": verl["trainer.seed"]}
    return settings | launch | _engine(verl, ranks)


def _columns(verl: CommandValues) -> Flat:
    """fsdp_sft_trainer reads a prompt and a response, unless its data.multiturn.enable is on."""
    if verl["model.partial_pretrain"] and not verl.is_on("data.multiturn.enable"):
        return {f"data.{side}_key": _nested_column(verl, side) for side in ("prompt", "response")}
    settings = {
        "data.messages_key": verl.first("data.messages_key", "data.multiturn.messages_key"),
        "data.template_columns": ["enable_thinking"],
    }
    if (tools := verl.first("data.tools_key", "data.multiturn.tools_key")) != "tools":  # which a file may lack
        settings["data.tools_key"] = tools
    if str(verl["data.enable_thinking_default"]).lower() != "none":
        settings["data.chat_template_kwargs.enable_thinking"] = verl.is_on("data.enable_thinking_default")
    return settings


def _nested_column(verl: CommandValues, side: str) -> str:
    return ".".join(verl.texts(f"data.{side}_key") + verl.texts(f"data.{side}_dict_keys"))


def _engine(verl: CommandValues, ranks: int) -> Flat:
    offloads_both = verl.is_on("engine.offload_policy", "model.fsdp_config.cpu_offload")
    sharing = common.group_size(verl, ranks, "engine.ulysses_sequence_parallel_size", "ulysses_sequence_parallel_size")
    settings = {
        "engine.param_offload": "all" if verl.is_on("engine.param_offload") or offloads_both else None,
        "engine.optimizer_offload": "all" if verl.is_on("engine.optimizer_offload") or offloads_both else None,
        "engine.sequence_parallel_size": sharing,
        "engine.expert_parallel_size": common.group_size(verl, ranks, "engine.expert_parallel_size"),
    }
    return without_unset(settings) | common.precision(verl, "engine.dtype")
