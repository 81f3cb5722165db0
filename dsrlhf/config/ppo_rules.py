"""What follows from a PPO run's settings together: defaults, keys left without effect, and refused combinations.

A refusal is a ValueError, for pydantic to report.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dsrlhf.algorithms.advantages import Estimator
from dsrlhf.config.ppo import ActorSettings, AlgorithmSettings, CriticSettings, RewardSettings
from dsrlhf.config.sections import MOST_RESPONSES_A_STEP

if TYPE_CHECKING:
    from dsrlhf.config.stages import PPOSettings

_PENALTY_KEYS = ("kl_penalty", "kl_ctrl.type", "kl_ctrl.kl_coef")
_LOSS_KEYS = ("kl_loss_coef", "kl_loss_final_coef", "kl_loss_type", "kl_loss_by_ratio")
# The argument by which an estimator, or a loss, reads each of these keys.
_ESTIMATOR_ARGUMENTS = {
    "lam": "lam",
    "gamma": "gamma",
    "norm_adv_by_std_in_grpo": "by_deviation",
    "std_epsilon": "epsilon",
    "gdpo_parts": "part_scores",
    "gdpo_weights": "part_weights",
}
_CLIP_ARGUMENTS = {
    "clip_ratio": "clip_low",
    "clip_ratio_low": "clip_low",
    "clip_ratio_high": "clip_high",
    "clip_ratio_c": "dual_clip",
    "tau_pos": "tau_pos",
    "tau_neg": "tau_neg",
}
_HIGHEST_CRITIC_LR = 3e-3  # of those that follow from the actor's


def with_reward_and_estimator(given: dict[str, Any]) -> dict[str, Any]:
    """PPO's settings as typed, with the default reward and, for distillation, an estimator without a critic."""
    reward, env, teacher, algorithm = (given.get(name, {}) for name in ("reward", "env", "teacher", "algorithm"))
    names_a_reward = any(map(reward.get, ("model", "rule", "function", "judge", "parts")))
    has_reward = names_a_reward or env.get("factory") or env.get("agent")
    if not (has_reward or teacher.get("model")):
        reward = {"rule": "auto"} | reward
    if teacher.get("model"):
        algorithm = {"adv_estimator": "grpo" if has_reward else "reinforce"} | algorithm
    return given | {"reward": reward, "algorithm": algorithm}


def choose_critic(critic: CriticSettings, algorithm: AlgorithmSettings, actor_lr: float, lowest_lr: float) -> None:
    """A number for algorithm.lam gives verl's critic: the same lambda for its targets, and its head as it comes."""
    if critic.lam is None:
        critic.lam = 1.0 if algorithm.lam == "auto" else algorithm.lam
    if critic.calibrate is None:
        critic.calibrate = algorithm.lam == "auto"
    if critic.optim.lr is None:
        # A critic that learns no faster than the policy changes never catches up with it.
        tenfold = float(f"{10 * actor_lr:.6g}")  # rounded, so that config.yaml shows no floating-point error
        critic.optim.lr = min(max(tenfold, lowest_lr), _HIGHEST_CRITIC_LR)


def choose_kl(actor: ActorSettings, algorithm: AlgorithmSettings, reward: RewardSettings, by_default: bool) -> None:
    """Sets algorithm.use_kl_in_reward and actor.use_kl_loss where the user has not.

    A term is on if any of its own settings is given. With `by_default`, and neither on, the estimator's usual
    term is on, unless the user has turned it off. Under rules alone the usual loss is not: it gains nothing, and costs
    the reference's pass and a backward pass for the groups of equal scores.
    """
    # A learned reward can be exploited far from the reference; a rule or a program mostly cannot.
    is_learned = any(not part.is_program for part in reward.training_parts())
    use_penalty = algorithm.use_kl_in_reward
    use_loss = actor.use_kl_loss
    if use_penalty is None and algorithm.changed(*_PENALTY_KEYS):
        use_penalty = True
    if use_loss is None and actor.changed(*_LOSS_KEYS):
        use_loss = True
    if by_default and not (use_penalty or use_loss):
        if algorithm.usually_has_kl_loss and use_loss is None:
            use_loss = is_learned or "rewards" not in algorithm.estimator.needs  # the guard's penalty could not act
        if not algorithm.usually_has_kl_loss and use_penalty is None:
            use_penalty = True
    algorithm.use_kl_in_reward = bool(use_penalty)
    actor.use_kl_loss = bool(use_loss)

    usual = 0.05 if is_learned else 0.001
    if algorithm.use_kl_in_reward and algorithm.kl_ctrl.kl_coef is None:
        algorithm.kl_ctrl.kl_coef = usual
    if actor.use_kl_loss and actor.kl_loss_coef is None:
        actor.kl_loss_coef = usual
    if algorithm.kl_ctrl.ramp_steps and algorithm.kl_ctrl.final_coef is None and actor.kl_loss_final_coef is None:
        raise ValueError(
            "algorithm.kl_ctrl.ramp_steps does nothing without algorithm.kl_ctrl.final_coef or "
            "actor.kl_loss_final_coef. Set one, or remove it."
        )


def notices(
    actor: ActorSettings, critic: CriticSettings, algorithm: AlgorithmSettings, reward: RewardSettings
) -> Iterator[str]:
    """These keys are not refused, so that one switch can turn a whole command line into another algorithm."""
    estimator = algorithm.adv_estimator
    control = algorithm.kl_ctrl
    read = {*algorithm.estimator.needs, *(("gamma", "lam") if algorithm.has_critic else ())}
    unread = [key for key in algorithm.changed(*_ESTIMATOR_ARGUMENTS) if _ESTIMATOR_ARGUMENTS[key] not in read]
    unread_clips = [key for key in actor.changed(*_CLIP_ARGUMENTS) if _CLIP_ARGUMENTS[key] not in actor.loss.needs]
    unused = [
        ("critic", [] if algorithm.has_critic else critic.changed(), f"{estimator} has no critic"),
        ("algorithm", unread, f"the estimator is {estimator}"),
        ("algorithm", [] if algorithm.use_kl_in_reward else algorithm.changed(*_PENALTY_KEYS), "the penalty is off"),
        ("actor", [] if actor.use_kl_loss else actor.changed(*_LOSS_KEYS), "the KL loss is off"),
        ("actor", unread_clips, f"the loss is {actor.loss_mode}"),
    ]
    if actor.loss_agg_mode != "seq-mean-token-sum-norm":
        unused.append(("actor", actor.changed("loss_scale_factor"), f"the loss is a {actor.loss_agg_mode}"))
    if "rewards" not in algorithm.estimator.needs and algorithm.use_kl_in_reward:
        unused.append(("algorithm", ["use_kl_in_reward"], f"{estimator} does not read the tokens' rewards"))
    if control.type != "adaptive":
        unused.append(("algorithm.kl_ctrl", control.changed("horizon"), f"the coefficient is {control.type}"))
    if not (algorithm.use_kl_in_reward or actor.use_kl_loss):
        unused.append(("algorithm", algorithm.changed("clip_kl"), "no KL term is on"))
    if actor.use_kl_loss or (algorithm.use_kl_in_reward and control.kl_coef):
        unused.append(("algorithm", algorithm.changed("kl_sample_size"), "a KL term needs every response's"))
    if not algorithm.filter_groups.enable:
        keys = algorithm.changed("filter_groups.max_num_gen_batches", "filter_groups.metric")
        unused.append(("algorithm", keys, "dynamic sampling is off"))
    if not any(part.loads_weights for part in reward.training_parts() + reward.validation_parts()):
        unused.append(("reward", reward.changed("micro_batch_size"), "there is no reward model"))
    for section, keys, reason in unused:
        if keys:
            names = ", ".join(f"{section}.{key}" for key in keys)
            yield f"{names} {'has' if len(keys) == 1 else 'have'} no effect: {reason}."
    if algorithm.use_kl_in_reward and control.kl_coef and actor.use_kl_loss and actor.kl_loss_coef:
        yield "The KL counts twice: as a penalty (algorithm.use_kl_in_reward) and as a loss (actor.use_kl_loss)."
    whitens_unusually = algorithm.normalize_advantages and not algorithm.usually_whitens
    if isinstance(algorithm.estimator, Estimator) and whitens_unusually and estimator != "reinforce":
        yield f"algorithm.normalize_advantages whitens {estimator}'s advantages over the batch, which verl does not."


def check_combinations(settings: PPOSettings) -> None:
    """Call it once the defaults are filled in."""
    _check_mini_batches(settings)
    _check_lengths(settings)
    _check_estimator(settings)
    _check_sampler(settings)
    _check_validation(settings)
    _check_responses_per_step(settings)
    _check_teacher(settings)
    _check_staleness(settings)
    _check_ranking(settings)


def _check_mini_batches(settings: PPOSettings) -> None:
    batch = settings.data.largest_batch
    sizes = {"actor": settings.actor.ppo_mini_batch_size, "critic": settings.critic.ppo_mini_batch_size}
    for role, size in sizes.items():
        if size and size > batch:
            raise ValueError(f"{role}.ppo_mini_batch_size={size} is over data.train_batch_size={batch}. Lower it.")


def _check_lengths(settings: PPOSettings) -> None:
    data = settings.data
    max_new_tokens = settings.rollout.max_new_tokens
    if max_new_tokens >= data.max_length:
        raise ValueError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in "
            f"data.max_length={data.max_length}. Lower the first or raise the second."
        )
    if (data.max_prompt_length or 0) + max_new_tokens > data.max_length:
        raise ValueError(
            f"data.max_prompt_length={data.max_prompt_length} and rollout.max_new_tokens={max_new_tokens} "
            f"are over data.max_length={data.max_length}. Raise that."
        )
    if (settings.reward.overlong_buffer or 0) > max_new_tokens:
        raise ValueError(f"reward.overlong_buffer is over rollout.max_new_tokens={max_new_tokens}. Lower it.")


def _check_estimator(settings: PPOSettings) -> None:
    algorithm = settings.algorithm
    needs_groups = algorithm.compares_groups and "algorithm.adv_estimator" not in settings.user_functions()
    if settings.rollout.n == 1 and (needs_groups or algorithm.filter_groups.enable):
        method = algorithm.adv_estimator if needs_groups else "Dynamic sampling"
        raise ValueError(f"{method} compares the responses to a prompt. Set rollout.n to 2 or more.")
    if settings.model.lora_dropout and algorithm.has_critic:
        raise ValueError("model.lora_dropout would add noise to the critic's values. Remove it, or use no critic.")
    if settings.trainer.critic_warmup and not algorithm.has_critic:
        raise ValueError(f"{algorithm.adv_estimator} has no critic to warm up. Set trainer.critic_warmup=0.")


def _check_sampler(settings: PPOSettings) -> None:
    settings.rollout.require_another_server("teacher.url", settings.teacher.url)
    for part in (*settings.reward.training_parts(), *settings.reward.validation_parts(), *settings.eval.parts()):
        settings.rollout.require_another_server(f"{part.prefix}.judge_url", part.options.judge_url)
    if settings.eval.parts():
        settings.rollout.allow_temperature("eval.temperature", settings.eval.temperature)
    if keys := settings.eval.changed("max_new_tokens", "max_length"):
        raise ValueError(f"PPO evaluates with its own sampler, and so its own length limits. Remove eval.{keys[0]}.")
    if settings.rollout.merge_lora and not settings.model.lora_rank:
        raise ValueError("rollout.merge_lora does nothing with model.lora_rank=0. Remove it.")


def _check_validation(settings: PPOSettings) -> None:
    if settings.reward.validation.is_set and not settings.data.val_files:
        raise ValueError("reward.validation.* scores the validation prompts. Set data.val_files.")
    if keys := settings.rollout.changed("val_top_p", "val_top_k", "val_n"):
        if not settings.data.val_files:
            raise ValueError(f"rollout.{keys[0]} does nothing without data.val_files. Set that, or remove it.")
        if settings.rollout.val_temperature == 0:
            raise ValueError(f"rollout.{keys[0]} does nothing with rollout.val_temperature=0. Remove one.")


def _check_responses_per_step(settings: PPOSettings) -> None:
    responses = settings.data.largest_batch * settings.rollout.n
    if responses > MOST_RESPONSES_A_STEP and settings.rollout.n > 1:
        raise ValueError(
            f"data.train_batch_size and rollout.n make {responses} responses a step, over the limit of "
            f"{MOST_RESPONSES_A_STEP}. Lower one."
        )
    control = settings.algorithm.kl_ctrl
    # One step may multiply an adaptive coefficient by as little as 1 - 0.2 * responses / horizon.
    if control.type == "adaptive" and control.horizon and 0.2 * responses >= control.horizon:
        raise ValueError(
            f"With {responses} responses a step, algorithm.kl_ctrl.horizon={control.horizon} could take the KL "
            f"coefficient to zero or below. Raise it to {responses} or more."
        )


def _check_teacher(settings: PPOSettings) -> None:
    if settings.teacher.url and settings.rollout.temperature != 1:
        raise ValueError("A server gives the teacher's log-probs at a temperature of 1. Set rollout.temperature=1.")
    if not settings.has_reward and settings.algorithm.filter_groups.enable:
        raise ValueError("Dynamic sampling compares scores, and a teacher alone gives none. Set a reward.")


def _check_staleness(settings: PPOSettings) -> None:
    algorithm = settings.algorithm
    samples_by_score = algorithm.filter_groups.enable or "greedy_scores" in algorithm.estimator.needs
    if not (samples_by_score and settings.rollout.max_staleness):
        return
    for part in settings.reward.training_parts():
        if part.loads_weights:
            raise ValueError(
                f"Dynamic sampling and remax need scores while they sample, and {part.key} runs on the trainer's "
                "devices. Set rollout.max_staleness=0."
            )


def _check_ranking(settings: PPOSettings) -> None:
    parts = settings.reward.training_parts()
    if not (ranking := [part for part in parts if part.ranks]):
        return
    key = f"{ranking[0].prefix}.judge_mode=rank"
    if settings.rollout.n == 1:
        raise ValueError(f"{key} compares the responses to a prompt. Set rollout.n to 2 or more.")
    if (
        settings.data.val_files
        and ranking == parts
        and not (settings.reward.validation.is_set or settings.env.own_code)
    ):
        raise ValueError(
            f"Under {key} every mean score is 0.5, so validation needs a reward of its own. Set reward.validation.*."
        )
