"""TRL's GRPO and RLOO trainers as native settings."""

from dsrlhf.compat.table import Flat
from dsrlhf.compat.trl import common
from dsrlhf.compat.trl.arguments import meaning
from dsrlhf.compat.values import CommandValues, without_unset
from dsrlhf.errors import InputError

_LONGEST_PROMPT = 4096  # TRL has no limit, and a sampler sizes its memory by one. A longer prompt stops the run
_NO_BOUND = 1e9  # over any ratio
_NO_FLOOR = 1e-30  # under any ratio
_SHIPPED_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")  # in trl.rewards
_AGGREGATIONS = {
    "dapo": "token-mean",
    "bnpo": "token-mean",
    "cispo": "token-mean",
    "grpo": "seq-mean-token-mean",
    "sapo": "seq-mean-token-mean",
    "dr_grpo": "seq-mean-token-sum-norm",
    "luspo": "seq-mean-token-sum",
}


def online_settings(trainer: str, trl: CommandValues, ranks: int) -> Flat:
    batches, updates = _batches(trl, ranks)
    settings = common.model_settings(trl, has_dropout=not trl.is_on("disable_dropout"))
    settings |= common.data_settings(trl) | common.optim_settings(trl, "actor.optim")
    settings |= batches | _sampling(trl)
    if "data.val_files" in settings:
        settings["rollout.val_n"] = trl["num_generations_eval"] or trl["num_generations"]
    settings["actor.mask_truncated_completions"] = trl.is_on("mask_truncated_completions") or None
    settings |= _grpo(trl, ranks) | _correction(trl) if trainer == "grpo" else _rloo(trl)
    return without_unset(settings) | _rewards(trl) | common.trainer_settings(trl, updates)


def _batches(trl: CommandValues, ranks: int) -> tuple[Flat, int]:
    """With the number of updates on each batch that is sampled. TRL's sizes count responses, and ours prompts."""
    group = trl.typed(int, "num_generations")
    epochs = trl.typed(int, "num_iterations")
    micro_batch = trl.typed(int, "per_device_train_batch_size") * ranks
    update = micro_batch * trl.typed(int, "gradient_accumulation_steps")
    sampled = update
    if trl["generation_batch_size"] and trl["steps_per_generation"]:
        raise InputError("generation_batch_size and steps_per_generation both set the batch. Keep one.")
    if trl["generation_batch_size"]:
        sampled = trl.typed(int, "generation_batch_size")
    elif trl["steps_per_generation"]:
        sampled = micro_batch * trl.typed(int, "steps_per_generation")
    if min(group, epochs, update, sampled) < 1 or sampled % group:
        raise InputError(
            f"A batch of {sampled} responses on {ranks} rank(s) is not whole groups of num_generations={group}. Change "
            "per_device_train_batch_size or gradient_accumulation_steps."
        )
    if update % sampled == 0 and epochs == 1:
        if sampled < update and trl.given.get("scale_rewards") == "batch":
            trl.lack("scale_rewards", "a deviation over a part of an update's responses")
        sampled = update  # batches that one update takes together come from the same weights
    elif sampled % update or update % group:
        key = "generation_batch_size" if trl["generation_batch_size"] else "steps_per_generation"
        trl.lack(key, f"updates of {update} responses that split a batch or a group of {group}")
    updates = epochs * max(sampled // update, 1)
    settings = {
        "data.train_batch_size": sampled // group,
        "data.drop_last": True,
        "data.shuffle": trl["shuffle_dataset"] is not None and trl.is_on("shuffle_dataset"),
        "rollout.n": group,
        "actor.ppo_mini_batch_size": update // group if update < sampled else None,
        "actor.ppo_epochs": epochs if epochs > 1 else None,
        "actor.schedule_by_update": updates > 1 or None,
    }
    return settings, updates


def _sampling(trl: CommandValues) -> Flat:
    if trl["max_completion_length"] is None:
        trl.lack("max_completion_length", "responses without a limit")
    longest = trl.typed(int, "max_completion_length")
    settings = {
        "rollout.max_new_tokens": longest,
        "rollout.temperature": trl["temperature"],
        "rollout.top_p": trl["top_p"],
        "rollout.top_k": trl["top_k"],
        "rollout.routing_replay": False,
    }
    if trl["max_prompt_length"]:
        settings |= {"data.max_prompt_length": trl["max_prompt_length"], "data.overlong": "left"}
    else:
        limit = trl["vllm_max_model_length"] or _LONGEST_PROMPT + longest
        settings |= {"data.max_length": limit, "data.overlong": "error"}
    variables = trl.under("chat_template_kwargs")
    return settings | {f"data.chat_template_kwargs.{name}": value for name, value in variables.items()}


def _rewards(trl: CommandValues) -> Flat:
    model = trl["reward_model_name_or_path"]
    functions = [f"trl.rewards.{name}" if name in _SHIPPED_REWARDS else name for name in trl.texts("reward_funcs")]
    if any("." not in name for name in functions):
        trl.lack("reward_funcs", f"functions other than {', '.join(_SHIPPED_REWARDS)} and yours, as MODULE.NAME")
    if not (model or functions or any(key.startswith(("reward.", "env.")) for key in trl.given)):
        trl.lacking.append("Name a reward, with --reward_funcs or --reward_model_name_or_path.")
    weights = trl.texts("reward_weights")  # the model's comes first
    if weights and len(weights) != bool(model) + len(functions):
        raise InputError("reward_weights needs a weight for the reward model, if any, and for each of reward_funcs.")
    settings = {
        "reward.model": model,
        "reward.weights.model": weights.pop(0) if model and weights else None,
        "reward.function": functions or None,
        "reward.function_weights": weights or None,
    }
    as_it_comes = {"reward.mean": 0, "reward.std": 1, "reward.clip": None, "reward.input": "trl"}
    return without_unset(settings) | (as_it_comes if model else {})


def _clip(trl: CommandValues) -> Flat:
    return {"actor.clip_ratio": trl["epsilon"], "actor.clip_ratio_high": trl["epsilon_high"]}


def _grpo(trl: CommandValues, ranks: int) -> Flat:
    scale = meaning(trl["scale_rewards"])
    if scale not in ("group", "batch", "none", None, True, False):
        raise InputError(f"scale_rewards={scale}: it takes group, batch or none.")
    settings: Flat = {"algorithm.adv_estimator": "lite_ppo" if scale == "batch" else "grpo"}
    if scale in ("none", None, False):
        settings["algorithm.norm_adv_by_std_in_grpo"] = False
    else:
        settings["algorithm.std_epsilon"] = 1e-4

    beta = trl.typed(float, "beta")
    settings |= {"algorithm.use_kl_in_reward": False, "actor.use_kl_loss": bool(beta)}
    if beta:
        by_ratio = trl.is_on("use_bias_correction_kl")
        settings |= {"actor.kl_loss_coef": beta, "actor.kl_loss_by_ratio": by_ratio, "algorithm.clip_kl": False}
    return settings | _grpo_loss(trl, ranks)


def _grpo_loss(trl: CommandValues, ranks: int) -> Flat:
    kind = str(trl["loss_type"])
    level = trl["importance_sampling_level"]
    if kind not in _AGGREGATIONS:
        trl.lack("loss_type", f"losses other than {', '.join(_AGGREGATIONS)}")
    if kind == "bnpo" and ranks * trl.typed(int, "gradient_accumulation_steps") > 1:
        trl.lack("loss_type", "a loss that depends on how the batch is split; use dapo, its mean over the whole")
    if level != "token" and (level != "sequence" or kind in ("cispo", "sapo") or trl["delta"]):
        trl.lack("importance_sampling_level", "ratios of whole responses with cispo, sapo or delta")
    aggregation = _AGGREGATIONS.get(kind)
    entropy = trl.typed(float, "entropy_coef")
    if entropy and aggregation != "token-mean":
        trl.lack("entropy_coef", f"a mean over tokens beside the loss {kind}")

    settings: Flat = {"actor.loss_agg_mode": aggregation, "actor.entropy_coeff": entropy or None}
    if kind == "sapo":
        taus = {f"actor.tau_{side}": trl[f"sapo_temperature_{side}"] for side in ("pos", "neg")}
        return settings | {"actor.loss_mode": "sapo"} | taus
    if kind == "cispo":  # its bound is on the ratio itself, and only from above
        bound = 5.0 if trl["epsilon_high"] is None else trl.typed(float, "epsilon_high")
        if bound <= 1:
            trl.lack("epsilon_high", "a bound of 1 or less on the ratio, as cispo reads this key; its default is 5")
        return settings | {"actor.loss_mode": "cispo", "actor.clip_ratio_low": 1, "actor.clip_ratio_high": bound - 1}
    if level == "sequence":
        return settings | {"actor.loss_mode": "gspo"} | _clip(trl)
    return settings | _clip(trl) | {"actor.clip_ratio_c": trl["delta"] or _NO_BOUND}


def _correction(trl: CommandValues) -> Flat:
    """Without use_vllm TRL samples from the trainer itself, which our default correction stands in for."""
    if not trl.is_on("use_vllm"):
        return {}
    if not trl.is_on("vllm_importance_sampling_correction"):
        return {"rollout.importance_cap": 0}
    level, _, treatment = str(trl["vllm_importance_sampling_mode"]).partition("_")
    floor = trl["vllm_importance_sampling_clip_min"]
    if treatment not in ("mask", "truncate"):
        trl.lack("vllm_importance_sampling_mode", "modes other than masking and truncating")
    if treatment == "truncate" and floor is not None:
        trl.lack("vllm_importance_sampling_clip_min", "truncating from below")
    cap = trl["vllm_importance_sampling_cap"] or trl["vllm_importance_sampling_clip_max"] or _NO_BOUND
    return {
        "rollout.importance_level": level,
        "rollout.importance_cap": cap,
        "rollout.importance_floor": (meaning(floor) or _NO_FLOOR) if treatment == "mask" else None,
    }


def _rloo(trl: CommandValues) -> Flat:
    beta = trl.typed(float, "beta")
    return _clip(trl) | {
        "algorithm.adv_estimator": "rloo",
        "actor.loss_mode": "sequence",
        "actor.use_kl_loss": False,
        "algorithm.use_kl_in_reward": bool(beta),
        "algorithm.kl_ctrl.kl_coef": beta or None,
    }
