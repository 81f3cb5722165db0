"""From rewards and values to advantages. Every rank has the whole rollout, so a group is never split."""

import torch
from torch import Tensor

from dsrlhf.algorithms.advantages import length_adaptive_lam, whiten
from dsrlhf.config.ppo import AlgorithmSettings
from dsrlhf.errors import InputError
from dsrlhf.rewards.reward import Scores
from dsrlhf.rl.teacher import Teacher
from dsrlhf.rl.types import Experience, LogProbs, Rollout
from dsrlhf.rl.user_functions import user_advantages
from dsrlhf.run.run import Run
from dsrlhf.user_code import UserFunction, call_by_name


def make_experience(
    rollout: Rollout,
    log_probs: LogProbs,
    rewards: Tensor,
    trajectory_rewards: Tensor,
    values: Tensor | None,
    algorithm: AlgorithmSettings,
    teacher: Teacher | None,
    run: Run,
) -> Experience:
    estimator = algorithm.estimator
    rows = rollout.by_episode
    if "gamma" in estimator.needs and not isinstance(estimator, UserFunction):  # whose rows go with `groups`
        rows, rewards = rollout.by_trajectory, trajectory_rewards
    mask = rows.padded(rollout.counted)
    tensors = {"rewards": rows.padded(rewards), "mask": mask, "groups": rollout.groups}
    if values is not None:
        tensors["values"] = rows.padded(values)
    if rollout.greedy:
        tensors["greedy_scores"] = torch.tensor(rollout.greedy.total)
    if "part_scores" in estimator.needs:
        tensors["part_scores"] = _part_scores(rollout.scores, algorithm.gdpo_parts)
        tensors["part_weights"] = torch.tensor(algorithm.gdpo_weights or [1.0] * len(algorithm.gdpo_parts))
    with run.timed("adv"):
        if isinstance(estimator, UserFunction):
            advantages = run.world.on_main(lambda: user_advantages(estimator, tensors))  # ranks agree even if it draws
        else:
            lam = length_adaptive_lam(mask.sum().item() / len(mask)) if algorithm.lam == "auto" else algorithm.lam
            if "lam" in estimator.needs:
                run.record({"gae/lam": lam})
            options = {"gamma": algorithm.gamma, "lam": lam, "by_deviation": algorithm.norm_adv_by_std_in_grpo}
            advantages = call_by_name(estimator.function, tensors | options | {"epsilon": algorithm.std_epsilon})
        advantages = advantages.where(mask, 0)  # a group of which nothing counts has no baseline
        if algorithm.normalize_advantages:
            advantages = whiten(advantages, mask)
        advantages = advantages[rows.mask]
        if teacher and log_probs.teacher is not None and not teacher.settings.own_loss:
            advantages = advantages + teacher.gain(log_probs.teacher, log_probs.policy).where(rollout.counted, 0)
    return Experience(rollout, log_probs, advantages)


def _part_scores(scores: Scores, names: list[str]) -> Tensor:
    """[parts, episodes]"""
    complete = {name: values for name, values in scores.components.items() if None not in values}
    for name in names:
        if name not in complete:
            raise InputError(
                f"algorithm.gdpo_parts names {name}, which the reward does not give for every response. "
                f"Choose among: {', '.join(complete)}."
            )
    return torch.tensor([complete[name] for name in names])
