"""verl's main_ppo as native settings: the run as a whole, then its algorithm, its tool agent and its distillation."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dsrlhf.algorithms.advantages import ESTIMATORS
from dsrlhf.algorithms.policy_losses import POLICY_LOSSES
from dsrlhf.compat.table import Flat
from dsrlhf.compat.values import CommandValues, Hardware, without_unset
from dsrlhf.compat.verl import common
from dsrlhf.compat.verl.common import positive
from dsrlhf.compat.verl.table import (
    AGENT_LOOP,
    CORRECTIONS,
    DISTILLATION_LOSS,
    MULTI_TURN,
    NAMED_TEACHERS,
    OVERLONG_BUFFERS,
    TEACHER_PATHS,
    A,
)
from dsrlhf.errors import InputError

_MANAGER_KEYS = ("reward.reward_manager.name", "reward_manager.name", "reward_model.reward_manager")
# These call the function once for each response. Some differ only in the process that they call it in.
_MANAGERS = {"naive": "naive", "prime": "naive", "remote": "naive", "dapo": "dapo", "gdpo": "gdpo"}
_RAW_SCORES: Flat = {"reward.mean": 0, "reward.std": 1, "reward.clip": None}

_LOSS_MODE = f"{A}actor.policy_loss.loss_mode"
_BY_SEQUENCE = "seq-mean-token-mean"
_MOST_BATCHES = 100  # of dynamic sampling, where verl has no limit
# The names of verl 0.6 and 0.7, whose bounds are on the trainer's probability over the sampler's.
_RATIO_SCOPES = {"token": "token", "sequence": "seq_sum", "geometric": "seq_mean"}

# env.tools tells the kind of a file by its ending, and verl by its key.
_ENDINGS = {"tool_config_path": (".yaml", ".yml"), "function_tool_path": (".py",)}
_MOST_TURNS = 1000  # that env.max_turns takes

_DISTILLATION_MODE = f"{DISTILLATION_LOSS}.loss_mode"
_DISTILLATION_CLAMP = f"{DISTILLATION_LOSS}.loss_max_clamp"
_BESIDE_REWARDS = f"{DISTILLATION_LOSS}.use_task_rewards"
_WHAT_WORKS = f"set {_DISTILLATION_MODE}=k1 and {DISTILLATION_LOSS}.use_policy_gradient=True"
_DUAL_CLIP = 3.0  # verl's distillation loss has no key for it


def has_critic(verl: CommandValues) -> bool:
    return not _learns_from_teacher_alone(verl) and verl["algorithm.adv_estimator"] == "gae"


def ppo_settings(verl: CommandValues, hardware: Hardware) -> Flat:
    prompt_length = verl.typed(int, "data.max_prompt_length")
    response_length = verl.typed(int, f"{A}rollout.response_length")
    verl.read.add("data.max_response_length")  # through that key's default
    launch, ranks = common.rank_settings(verl, hardware)

    settings = common.model_settings(verl, f"{A}model", verl[f"{A}model.path"], prompt_length + response_length)
    if verl.is_on("data.trust_remote_code", "reward_model.model.trust_remote_code"):
        settings["model.trust_remote_code"] = True
    if verl.is_on(f"{A}actor.freeze_vision_tower"):
        settings["model.train_vision"] = False
    has_lora = bool(settings.get("model.lora_rank") or settings.get("model.adapter"))
    settings |= _reference(verl, settings)
    settings |= common.data_settings(verl) | _prompts(verl, prompt_length, response_length)
    settings |= _sampling(verl, response_length, validates="data.val_files" in settings)
    settings |= _sampler(verl, ranks, has_lora)
    settings |= _env(verl)
    if _learns_from_teacher_alone(verl):
        settings |= _validation_reward(verl, validates="data.val_files" in settings)
        settings |= _teacher_alone(verl) | _dynamic_sampling(verl)
        settings |= _aggregation(verl, "vanilla", has_critic=False)
    else:
        settings |= _reward(verl)
        settings |= _overlong_penalty(verl, response_length, settings)
        settings |= _estimator(verl) | _dynamic_sampling(verl) | _kl(verl)
        settings |= _loss(verl, has_critic(verl))
    if verl.given.get("env.factory") or verl.given.get("env.agent"):  # its episodes are dsrlhf's, and are read as such
        settings.pop("reward.verl_manager", None)
    settings |= _rollout_correction(verl) | _actor(verl)
    settings |= _distillation(verl, settings)
    if has_critic(verl):
        settings |= _critic(verl, settings)
    settings |= common.trainer_settings(verl, "trainer.max_actor_ckpt_to_keep") | _trainer(verl) | launch
    return settings | _engine(verl, settings, ranks, has_lora)


def _reference(verl: CommandValues, settings: Flat) -> Flat:
    """Under LoRA, verl's is the base, even where training starts from an adapter."""
    if "model.adapter" in settings:
        return {"ref.model.path": settings["model.path"]}
    return {} if settings["model.lora_rank"] else without_unset({"ref.model.path": verl[f"{A}ref.model.path"]})


def _prompts(verl: CommandValues, prompt_length: int, response_length: int) -> Flat:
    if verl.typed(int, f"{A}rollout.prompt_length") < prompt_length:
        verl.lack(f"{A}rollout.prompt_length", "a second limit on prompts; set data.max_prompt_length")
    limit_key = f"{A}rollout.max_model_len"
    if verl[limit_key] and verl.typed(int, limit_key) < prompt_length + response_length:
        verl.lack(limit_key, "a limit below the longest prompt and response; lower one of those")
    column = verl["data.prompt_key"]
    settings = {
        "data.max_prompt_length": prompt_length,
        "data.overlong": "drop" if verl.is_on("data.filter_overlong_prompts") else "left",
        "data.prompt_key": None if column == "prompt" else column,
        "data.shuffle": verl["data.shuffle"],
    }
    return without_unset(settings)


def _sampling(verl: CommandValues, response_length: int, validates: bool) -> Flat:
    settings = {f"rollout.{key}": verl[f"{A}rollout.{key}"] for key in ("n", "temperature", "top_p", "top_k")}
    settings["rollout.max_new_tokens"] = response_length
    # One key has the sampler report its experts, and another has the actor take them.
    takes_them = any(key.endswith("router_replay.mode") and mode == "R3" for key, mode in verl.given.items())
    settings["rollout.routing_replay"] = verl.is_on(f"{A}rollout.enable_rollout_routing_replay") and takes_them
    if not validates:
        return settings
    validation = f"{A}rollout.val_kwargs"
    if verl.if_given(f"{validation}.do_sample") is False or not verl[f"{validation}.temperature"]:
        return settings | {"rollout.val_temperature": 0}
    return settings | {
        f"rollout.val_{key}": verl[f"{validation}.{key}"] for key in ("temperature", "top_p", "top_k", "n")
    }


def _sampler(verl: CommandValues, ranks: int, has_lora: bool) -> Flat:
    """These change only memory and speed, so verl's defaults for them do not apply."""
    keys = ("gpu_memory_utilization", "max_num_batched_tokens", "max_num_seqs", "enforce_eager")
    settings = {f"rollout.{key}": verl.if_given(f"{A}rollout.{key}") for key in keys}
    split = common.group_size(verl, ranks, f"{A}rollout.tensor_model_parallel_size")
    settings["rollout.tensor_model_parallel_size"] = split
    if has_lora and verl.is_on(f"{A}model.lora.merge"):
        settings["rollout.merge_lora"] = True
    return without_unset(settings)


def _reward(verl: CommandValues) -> Flat:
    if not (manager := _MANAGERS.get(str(verl.first(*_MANAGER_KEYS)))):
        verl.lack(verl.origin(*_MANAGER_KEYS), "that manager; write a reward function")
    function_keys = ("reward.custom_reward_function.path", "custom_reward_function.path")
    file = verl.first(*function_keys)
    if verl.is_on("reward.reward_model.enable", "reward_model.enable"):
        if file:
            key = verl.origin(*function_keys)
            verl.lack(key, "serving a reward model to a function; `dsrlhf ppo` can sum the two, or ask a judge")
        path = verl.first("reward.reward_model.model_path", "reward_model.model.path")
        return {"reward.model": path or "~/models/FsfairX-LLaMA3-RM-v0.1"} | _RAW_SCORES
    if file:
        name = verl.first("reward.custom_reward_function.name", "custom_reward_function.name")
        return {"reward.function": f"{file}:{name}", "reward.verl_manager": manager}
    return {"reward.rule": "verl", "reward.verl_manager": manager}


def _validation_reward(verl: CommandValues, validates: bool) -> Flat:
    """verl still validates with a reward that it does not train on."""
    settings: Flat = {"reward.rule": None}
    if not validates:
        return settings
    for key, value in _reward(verl).items():
        if key == "reward.verl_manager":
            settings[key] = value
        elif key not in _RAW_SCORES:
            settings[key.replace("reward.", "reward.validation.")] = value
    return settings


def _overlong_penalty(verl: CommandValues, response_length: int, settings: Flat) -> Flat:
    if "reward.model" in settings or verl.first(*_MANAGER_KEYS) != "dapo":
        return {}
    switches = [f"{group}.enable" for group in OVERLONG_BUFFERS]
    if not verl.is_on(*switches):
        return {}
    for key in filter(verl.given.get, ("env.factory", "env.agent")):
        verl.lack(verl.origin(*switches), f"a penalty on the whole length of an episode of {key}")
    for key in ("reward.reward_kwargs.max_resp_len", "reward_model.reward_kwargs.max_resp_len"):
        if verl[key] not in (None, response_length):
            verl.lack(key, "a penalty that ends anywhere but at data.max_response_length")
    return {
        "reward.overlong_buffer": verl.typed(int, *(f"{group}.len" for group in OVERLONG_BUFFERS)),
        "reward.overlong_penalty": verl.first(*(f"{group}.penalty_factor" for group in OVERLONG_BUFFERS)),
    }


def _actor(verl: CommandValues) -> Flat:
    key = f"{A}actor.ppo_mini_batch_size"
    size = verl.typed(int, key)
    if key not in verl.given:
        size = min(size, verl.typed(int, "data.train_batch_size"))
    clip_grad = verl.first(f"{A}actor.optim.clip_grad", f"{A}actor.grad_clip")
    settings = {"actor.ppo_mini_batch_size": size, "actor.ppo_epochs": verl[f"{A}actor.ppo_epochs"]}
    return settings | common.optim_settings(verl, f"{A}actor.optim", "actor.optim", clip_grad=clip_grad)


def _critic(verl: CommandValues, actor: Flat) -> Flat:
    """`actor` has the settings that the two share."""
    settings = {
        "critic.model.path": verl["critic.model.path"] or actor["model.path"],
        "critic.ppo_mini_batch_size": verl["critic.ppo_mini_batch_size"],
        "critic.ppo_epochs": verl["critic.ppo_epochs"],
        "critic.cliprange_value": verl["critic.cliprange_value"],
    }
    settings |= common.lora_settings(verl, "critic.model", "critic.model")
    has_lora = settings["critic.model.lora_rank"]
    if has_lora and common.lora_targets(verl, "critic.model") != actor.get("model.lora_targets"):
        verl.lack("critic.model.target_modules", "other layers for the critic's adapter than for the actor's")
    context_key = "critic.model.override_config.max_position_embeddings"
    if verl[context_key] not in (None, actor.get("model.max_position_embeddings")):
        verl.lack(context_key, "another context length for the critic than for the actor")
    clip_grad = verl.first("critic.optim.clip_grad", "critic.grad_clip")
    return without_unset(settings) | common.optim_settings(verl, "critic.optim", "critic.optim", clip_grad=clip_grad)


def _trainer(verl: CommandValues) -> Flat:
    settings = {
        # verl updates the actor from the step of that number on, and counts from 1.
        "trainer.critic_warmup": positive(verl.typed(int, "trainer.critic_warmup") - 1),
        "trainer.val_before_train": verl["trainer.val_before_train"],
        "trainer.seed": verl["data.seed"],
    }
    return without_unset(settings)


def _engine(verl: CommandValues, settings: Flat, ranks: int, has_lora: bool) -> Flat:
    """Scripts that offload count on that memory for vLLM, so the same roles offload here."""
    actor = f"{A}actor.fsdp_config"
    weights = {"actor": [f"{actor}.param_offload", f"{actor}.offload_policy"]}
    optimizers = {"actor": [f"{actor}.optimizer_offload", f"{actor}.offload_policy"]}
    if has_critic(verl):
        weights["critic"] = ["critic.fsdp.param_offload", "critic.model.fsdp_config.param_offload"]
        optimizers["critic"] = ["critic.fsdp.optimizer_offload", "critic.model.fsdp_config.optimizer_offload"]
    if not has_lora and ("ref.model.path" in settings or not _learns_from_teacher_alone(verl)):
        weights["reference"] = [f"{A}ref.fsdp_config.param_offload"]
    if "reward.model" in settings:
        weights["reward"] = ["reward_model.model.fsdp_config.param_offload"]
    sharing = (f"{A}actor.ulysses_sequence_parallel_size", f"{actor}.ulysses_sequence_parallel_size")
    engine = {
        "engine.param_offload": [role for role, keys in weights.items() if verl.is_on(*keys)] or None,
        "engine.optimizer_offload": [role for role, keys in optimizers.items() if verl.is_on(*keys)] or None,
        "engine.sequence_parallel_size": common.group_size(verl, ranks, *sharing),
    }
    return without_unset(engine) | common.precision(verl, f"{actor}.dtype", f"{actor}.mixed_precision.param_dtype")


def _estimator(verl: CommandValues) -> Flat:
    name = str(verl["algorithm.adv_estimator"]).removesuffix("_vectorized")
    if name not in ESTIMATORS:
        verl.lack("algorithm.adv_estimator", "that estimator; it can be written as FILE.py:NAME for `dsrlhf ppo`")
        return {}
    needs = ESTIMATORS[name].needs
    if "groups" in needs and verl[f"{A}rollout.n"] == 1 and name not in ("gpg", "gdpo"):
        verl.notices.append(f"With one response to a prompt, verl's {name} has no baseline. That is `reinforce` here.")
        return {"algorithm.adv_estimator": "reinforce", "algorithm.normalize_advantages": ESTIMATORS[name].whiten}
    settings: Flat = {"algorithm.adv_estimator": name}
    for argument, key in (("gamma", "gamma"), ("lam", "lam"), ("by_deviation", "norm_adv_by_std_in_grpo")):
        if argument in needs:
            settings[f"algorithm.{key}"] = verl[f"algorithm.{key}"]
    if "part_scores" in needs:
        parts = verl.texts("algorithm.gdpo_reward_keys")
        settings["algorithm.gdpo_parts"] = ["function" if part == "score" else f"function/{part}" for part in parts]
        settings["algorithm.gdpo_weights"] = verl["algorithm.gdpo_reward_weights"]
    return without_unset(settings)


def _dynamic_sampling(verl: CommandValues) -> Flat:
    if not verl.is_on("algorithm.filter_groups.enable"):
        if verl["data.gen_batch_size"] not in (None, verl["data.train_batch_size"]):
            verl.lack("data.gen_batch_size", "a second batch size without dynamic sampling; set data.train_batch_size")
        return {}
    metric = verl["algorithm.filter_groups.metric"]
    if metric == "seq_final_reward" and verl.is_on("algorithm.use_kl_in_reward"):
        verl.lack("algorithm.filter_groups.metric", "filtering groups by a reward with the KL penalty in it")
    batches = positive(verl.typed(int, "algorithm.filter_groups.max_num_gen_batches")) or _MOST_BATCHES
    return {
        "algorithm.filter_groups.enable": True,
        "algorithm.filter_groups.max_num_gen_batches": batches,
        "algorithm.filter_groups.metric": "reward" if metric in ("seq_reward", "seq_final_reward") else metric,
    }


def _kl(verl: CommandValues) -> Flat:
    """In verl a coefficient does nothing without its switch."""
    settings: Flat = {
        "algorithm.use_kl_in_reward": verl.is_on("algorithm.use_kl_in_reward"),
        "actor.use_kl_loss": verl.is_on(f"{A}actor.use_kl_loss"),
    }
    if settings["algorithm.use_kl_in_reward"]:
        settings["algorithm.kl_penalty"] = str(verl["algorithm.kl_penalty"]).removesuffix("+")  # it has no gradient
        adaptive = ("horizon", "target_kl") if verl["algorithm.kl_ctrl.type"] == "adaptive" else ()
        keys = [f"algorithm.kl_ctrl.{key}" for key in ("type", "kl_coef", *adaptive)]
        settings |= {key: verl[key] for key in keys}
    if settings["actor.use_kl_loss"]:
        estimator = str(verl[f"{A}actor.kl_loss_type"])
        settings["actor.kl_loss_type"] = "k2" if estimator in ("k2+", "mse+") else estimator
        settings["actor.kl_loss_coef"] = verl[f"{A}actor.kl_loss_coef"]
    return settings


def _loss(verl: CommandValues, has_critic: bool) -> Flat:
    name = str(verl[_LOSS_MODE])
    if _bypasses(verl):
        if (loss_type := _correction_key(verl, "loss_type")) not in ("ppo_clip", "reinforce"):
            raise InputError(f"algorithm.rollout_correction.loss_type={loss_type}: it takes ppo_clip or reinforce.")
        is_reinforce = loss_type == "reinforce" or _correction_key(verl, "use_policy_gradient")
        name = "gpg" if is_reinforce else "vanilla"
    if name not in POLICY_LOSSES:
        verl.lack(_LOSS_MODE, "that loss; it can be written as FILE.py:NAME for `dsrlhf ppo`")
        return {}
    needs = POLICY_LOSSES[name].needs
    settings: Flat = {"actor.loss_mode": name, "actor.entropy_coeff": verl[f"{A}actor.entropy_coeff"]}
    for side in ("low", "high") if "clip_low" in needs else ():
        # Both sides have a default of their own, so in verl too clip_ratio acts only where they are null.
        own = verl[f"{A}actor.clip_ratio_{side}"]
        settings[f"actor.clip_ratio_{side}"] = verl[f"{A}actor.clip_ratio"] if own is None else own
    for argument, key in (("dual_clip", "clip_ratio_c"), ("tau_pos", "tau_pos"), ("tau_neg", "tau_neg")):
        if argument in needs:
            settings[f"actor.{key}"] = verl[f"{A}actor.{key}"]
    return settings | _aggregation(verl, name, has_critic)


def _aggregation(verl: CommandValues, loss: str, has_critic: bool) -> Flat:
    """Here the actor's mode is the critic's too."""
    mode = verl[f"{A}actor.loss_agg_mode"]
    if has_critic and verl["critic.loss_agg_mode"] not in (None, mode):
        verl.lack("critic.loss_agg_mode", "another mode for the critic than for the actor")
    settings: Flat = {"actor.loss_agg_mode": mode}
    if loss in ("sapo", "geo_mean") and mode != _BY_SEQUENCE:  # verl averages these by sequence, whatever the mode
        settings["actor.policy_agg_mode"] = _BY_SEQUENCE
    if mode != "seq-mean-token-sum-norm":
        return settings
    scale = verl[f"{A}actor.loss_scale_factor"]
    if has_critic and verl["critic.loss_scale_factor"] not in (None, scale):
        verl.lack("critic.loss_scale_factor", "another factor for the critic than for the actor")
    return settings | without_unset({"actor.loss_scale_factor": scale})


def _correction_key(verl: CommandValues, name: str) -> Any:
    return verl.first(*(f"{group}.{name}" for group in CORRECTIONS))


def _bypasses(verl: CommandValues) -> bool:
    return verl.is_on(*(f"{group}.bypass_mode" for group in CORRECTIONS)) or verl[_LOSS_MODE] == "bypass_mode"


def _rollout_correction(verl: CommandValues) -> Flat:
    settings: Flat = {"rollout.importance_cap": 0}
    if level := _correction_key(verl, "rollout_is"):
        *floor, cap = _numbers(_correction_key(verl, "rollout_is_threshold"), "rollout_is_threshold")
        settings = {
            "rollout.importance_level": level,
            "rollout.importance_cap": cap,
            "rollout.importance_floor": floor[0] if floor else None,
            "rollout.normalize_importance": _correction_key(verl, "rollout_is_batch_normalize") or None,
        }
    settings["rollout.reject"] = _rejections(verl) or None
    settings["rollout.bypass_old_log_probs"] = _bypasses(verl) or None
    if settings["rollout.reject"] and not _bypasses(verl):
        settings["algorithm.skip_rejected"] = True
    return without_unset(settings)


def _rejections(verl: CommandValues) -> list[str]:
    bounds = []
    if veto := _correction_key(verl, "rollout_token_veto_threshold"):
        bounds.append(f"seq_max_k1:0:{1 / _numbers(veto, 'rollout_token_veto_threshold')[0]}")
    if not (given := _correction_key(verl, "rollout_rs")):
        return bounds
    statistics = [name.strip() for name in str(given).split(",")]
    thresholds = str(_correction_key(verl, "rollout_rs_threshold")).split(",")
    if len(thresholds) not in (1, len(statistics)):
        raise InputError("rollout_rs_threshold needs one entry, or one for each of rollout_rs.")
    for statistic, threshold in zip(statistics, thresholds * len(statistics), strict=False):
        *low, high = _numbers(threshold, "rollout_rs_threshold")
        if statistic in _RATIO_SCOPES:
            (lowest,) = _numbers(
                _correction_key(verl, "rollout_rs_threshold_lower") or 1 / high, "rollout_rs_threshold_lower"
            )
            bounds.append(f"{_RATIO_SCOPES[statistic]}_k1:{1 / high}:{1 / lowest}")
        elif statistic.endswith("k1"):
            bounds.append(f"{statistic}:{low[0] if low else 1 / high}:{high}")
        else:
            bounds.append(f"{statistic}:{high}")
    return bounds


def _numbers(threshold: Any, name: str) -> list[float]:
    """HIGH, or LOW_HIGH."""
    try:
        numbers = [float(part) for part in str(threshold).split("_", 1)]
    except ValueError:
        numbers = [0]
    if min(numbers) <= 0:
        raise InputError(f"algorithm.rollout_correction.{name}={threshold}: it takes a number above 0, or LOW_HIGH.")
    return numbers


def _env(verl: CommandValues) -> Flat:
    files = _tool_files(verl)
    agent = verl.first(AGENT_LOOP)
    if agent not in ("single_turn_agent", "tool_agent"):
        verl.lack(AGENT_LOOP, "agent loops of your own; write a class for env.factory, or a function for env.agent")
    if not (files or verl.given.get("env.tools") or verl.given.get("env.factory")):
        if agent == "tool_agent":
            verl.notices.append(f"{AGENT_LOOP} has no effect: no tools are named, so an episode is one reply.")
        return {}
    settings: Flat = {"env.tools": list(files.values())} if files else {}
    if not verl.given.get("env.factory"):  # which verl has no loop for
        is_hermes = verl.first(f"{MULTI_TURN}.format") == "hermes" and not verl.given.get("env.response_template")
        settings |= {"env.verl_agent": agent, "env.hermes_calls": is_hermes}
    return settings | {
        "env.max_turns": _max_turns(verl),
        "env.max_calls_per_turn": verl[f"{MULTI_TURN}.max_parallel_calls"],
        "env.max_observation_length": verl[f"{MULTI_TURN}.max_tool_response_length"],
        "env.observation_cut": _observation_cut(verl),
    }


def _tool_files(verl: CommandValues) -> dict[str, str]:
    """By verl's key."""
    files = {}
    for name, endings in _ENDINGS.items():
        key = f"{MULTI_TURN}.{name}"
        file = verl[key]
        if verl[f"data.{name}"] not in (None, file):
            verl.lack(f"data.{name}", f"measuring prompts with other tools than those of {key}")
        if not file:
            continue
        if Path(str(file)).suffix.lower() not in endings:
            raise InputError(f"{key}={file}: it takes a file that ends in {' or '.join(endings)}.")
        files[key] = file
    return files


def _max_turns(verl: CommandValues) -> int:
    limits = []
    if replies := _turn_limit(verl, f"{MULTI_TURN}.max_assistant_turns", f"{MULTI_TURN}.max_turns"):
        limits.append(replies)
    if results := _turn_limit(verl, f"{MULTI_TURN}.max_user_turns"):
        limits.append(results + 1)  # verl counts the turns of tools' results, and a reply follows the last
    turns = min(limits, default=_MOST_TURNS)
    if turns > _MOST_TURNS:
        verl.notices.append(f"An episode has at most {_MOST_TURNS} replies here, where verl would allow {turns}.")
    return min(turns, _MOST_TURNS)


def _turn_limit(verl: CommandValues, *keys: str) -> int | None:
    """To verl, null and 0 mean none."""
    if verl.first(*keys) is None:
        return None
    limit = verl.typed(int, *keys)
    if limit < 0:
        raise InputError(f"{verl.origin(*keys)}={limit}: it takes a number of turns, or null for no limit.")
    return positive(limit)


def _observation_cut(verl: CommandValues) -> str:
    key = f"{MULTI_TURN}.tool_response_truncate_side"
    side = str(verl.first(key))
    if side in ("left", "right"):
        verl.notices.append(
            f"{key}={side} is the part that is cut, as in verl 0.9. In 0.7 it is the part that is kept."
        )
    return side


def _learns_from_teacher_alone(verl: CommandValues) -> bool:
    """verl then drops the actor's whole loss, with its KL and entropy terms."""
    return verl.is_on("distillation.enabled") and not verl.is_on(_BESIDE_REWARDS)


def _teacher_alone(verl: CommandValues) -> Flat:
    """In place of the estimator, the KL terms and the actor's loss."""
    if verl.is_on("algorithm.filter_groups.enable"):
        verl.lack("algorithm.filter_groups.enable", "filtering groups by a reward that is not trained on")
    settings: Flat = {
        "algorithm.adv_estimator": "reinforce",
        "algorithm.use_kl_in_reward": False,
        "actor.use_kl_loss": False,
        "actor.loss_mode": "vanilla",
    }
    return settings | _teacher_clips(verl)


def _distillation(verl: CommandValues, run: Flat) -> Flat:
    """`run` has the native settings of the batch, sampling, the actor and rollout correction.

    verl adds a second loss to the actor's, and dsrlhf adds the teacher's term to the advantages. The gradients are
    equal while no probability ratio has left 1, which is in a batch's first update. For later ones there is
    `teacher.own_loss`.
    """
    if not verl.is_on("distillation.enabled"):
        return {}
    updates_once = _updates_once(run)
    _check_distillation_mode(verl, updates_once, weights_tokens=bool(run["rollout.importance_cap"]))
    if run.get("rollout.bypass_old_log_probs"):
        verl.lack("distillation.enabled", "a teacher under rollout correction's bypass_mode; turn that off")
    if run["rollout.temperature"] != 1:
        verl.lack(f"{A}rollout.temperature", "a teacher at temperature 1 for a student at another; set it to 1")
    settings = {"teacher.model": _teacher_path(verl), "teacher.clip": verl[_DISTILLATION_CLAMP]}
    if verl.is_on(_BESIDE_REWARDS):
        _check_shared_loss(verl, run, updates_once)
        settings["teacher.weight"] = verl[f"{DISTILLATION_LOSS}.distillation_loss_coef"]
    if not updates_once:
        settings["teacher.own_loss"] = True
    return without_unset(settings)


def _updates_once(run: Flat) -> bool:
    return bool(run["actor.ppo_epochs"] == 1 and run["actor.ppo_mini_batch_size"] == run["data.train_batch_size"])


def _teacher_path(verl: CommandValues) -> str:
    named = [key for key in verl.given if fnmatchcase(key, NAMED_TEACHERS) and key not in TEACHER_PATHS]
    verl.read.update(named)
    for key in named[1:]:
        verl.lack(key, "more than one teacher")
    # A teacher under any other name takes the place of verl's own entry.
    path = verl.resolved(named[0]) if named else verl.first(*TEACHER_PATHS)
    if not path:
        raise InputError(f"distillation.enabled=True needs {TEACHER_PATHS[0]}. Set that.")
    return str(path)


def _check_distillation_mode(verl: CommandValues, updates_once: bool, weights_tokens: bool) -> None:
    mode = verl[_DISTILLATION_MODE]
    if verl.is_on(f"{DISTILLATION_LOSS}.use_policy_gradient"):
        if mode not in ("k1", "kl"):
            verl.lack(_DISTILLATION_MODE, f"that divergence as an advantage; set {_DISTILLATION_MODE}=k1")
    elif mode not in ("k2", "mse"):
        verl.lack(_DISTILLATION_MODE, f"backpropagating that divergence; {_WHAT_WORKS}")
    # The gradient of half the squared difference is k1's policy gradient, with no ratio, weight or clamp.
    elif not updates_once or weights_tokens or verl[_DISTILLATION_CLAMP] is not None:
        verl.lack(
            _DISTILLATION_MODE,
            f"backpropagating it with loss_max_clamp, rollout_is or several updates to a batch; {_WHAT_WORKS}",
        )


def _check_shared_loss(verl: CommandValues, run: Flat, updates_once: bool) -> None:
    """Here the teacher's term goes through the actor's loss, and in verl through a vanilla one of its own."""
    loss = run.get("actor.loss_mode", "vanilla")
    if loss != "vanilla":
        verl.lack(_BESIDE_REWARDS, f"a vanilla loss for the teacher beside {loss} for the rewards; use vanilla")
        return
    if updates_once:
        return
    for key, value in _teacher_clips(verl).items():
        if run.get(key, value) != value:
            verl.lack(
                _BESIDE_REWARDS,
                f"a {key.removeprefix('actor.')} of {value} for the teacher and {run[key]} for the rewards; make "
                "them equal",
            )


def _teacher_clips(verl: CommandValues) -> Flat:
    clips: Flat = {"actor.clip_ratio_c": _DUAL_CLIP}
    for side in ("low", "high"):
        own = verl[f"{DISTILLATION_LOSS}.clip_ratio_{side}"]
        clips[f"actor.clip_ratio_{side}"] = verl[f"{DISTILLATION_LOSS}.clip_ratio"] if own is None else own
    return clips
