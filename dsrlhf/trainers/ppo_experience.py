"""From a scored rollout to advantages.

A role that takes one update from a batch computes, in that update, what a pass of its own would have given. The
experience then goes without it until that update hands it in.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dsrlhf.algorithms import advantages as estimators
from dsrlhf.algorithms.advantages import explained_variance, masked_mean, overlong_share, token_rewards, whiten
from dsrlhf.algorithms.kl import kl_estimate
from dsrlhf.config.algorithm_section import AlgorithmSettings
from dsrlhf.config.stages import PPOSettings
from dsrlhf.rollout.builtin import BuiltinSampler
from dsrlhf.rollout.gap import check_gap
from dsrlhf.rollout.rollout import Rollout
from dsrlhf.rollout.sampler import Sampler
from dsrlhf.runs.run import Run
from dsrlhf.trainers.ppo_roles import Roles
from dsrlhf.trainers.ppo_scored import score_metrics


class Spared(NamedTuple):
    """The forward passes that a step's updates make needless."""

    log_probs: bool = False
    values: bool = False

    @classmethod
    def at(cls, rollout: Rollout, kl_coef: float, roles: Roles, sampler: Sampler, settings: PPOSettings) -> Self:
        actor, prompts = settings.actor, len(set(rollout.group_ids))
        whole = (actor.ppo_mini_batch_size or prompts) >= prompts
        # The penalty is needed before the update. From a sampler that rounds otherwise, it would punish length.
        known = kl_coef == 0 or (isinstance(sampler, BuiltinSampler) and roles.actor.setup.dtype == torch.float32)
        known &= bool(rollout.sampler_log_probs.isfinite().all())  # or the update would take the blame
        trains = rollout.policy_version >= settings.trainer.critic_warmup
        return cls(
            whole and actor.ppo_epochs == 1 and known and trains and not _is_reference(rollout, settings),
            whole and (settings.critic.ppo_epochs or actor.ppo_epochs) == 1,
        )


_NOTHING = Spared()


@dataclass(frozen=True)
class Experience:
    """Tensors are [responses, actions], aligned as in the rollout, unless noted."""

    rollout: Rollout
    scores: Tensor  # [responses]; what the reward gave, before any penalty
    log_probs: Tensor  # under the policy that sampled
    ref_log_probs: Tensor
    kl: Tensor  # the chosen estimator
    values: Tensor | None  # the critic's
    rewards: Tensor  # with the penalties
    returns: Tensor | None  # its targets
    advantages: Tensor  # NaN while GAE waits for values
    is_provisional: bool = False  # the sampler's log-probs stand in for the actor's

    def with_values(self, values: Tensor | None, algorithm: AlgorithmSettings) -> Self:
        advantages, returns = _estimate(self.rewards, values, self.rollout, algorithm)
        if algorithm.normalize_advantages:
            advantages = whiten(advantages, self.rollout.mask)
        return replace(self, values=values, returns=returns, advantages=advantages)

    def with_log_probs(self, log_probs: Tensor, roles: Roles, settings: PPOSettings) -> Self:
        """The actor's own. Raises if the sampler's are too far from them."""
        algorithm, actor, reference = settings.algorithm, roles.actor, self.ref_log_probs
        check_gap(self.rollout, log_probs, reference, settings.rollout, actor.setup.dtype, actor.world.size)
        kl = kl_estimate(log_probs, reference, algorithm.kl_penalty, algorithm.clip_kl)
        return replace(self, log_probs=log_probs, kl=kl, is_provisional=False)

    def metrics(self) -> dict[str, float]:
        mask = self.rollout.mask
        lengths, log_ratio = mask.sum(1).float(), self.log_probs - self.ref_log_probs
        figures = {
            "critic/rewards/mean": self.rewards.sum(1).mean(),
            "kl/per_token": masked_mean(log_ratio, mask),
            "kl/per_sequence": log_ratio.sum(1).mean(),
            "response_length/mean": lengths.mean(),
            "response_length/max": lengths.max(),
            "response_length/clip_ratio": self.rollout.unfinished.float().mean(),
        }
        if not self.is_provisional:
            figures["rollout/logprob_gap"] = masked_mean((self.log_probs - self.rollout.sampler_log_probs).abs(), mask)
        if self.values is not None and self.returns is not None:
            figures |= {
                "critic/values/mean": masked_mean(self.values, mask),
                "critic/returns/mean": masked_mean(self.returns, mask),
                "critic/vf_explained_var": explained_variance(self.values, self.returns, mask),
            }
        return score_metrics(self.scores) | {name: value.item() for name, value in figures.items()}


def estimate_advantages(
    rollout: Rollout,
    scores: Tensor,
    kl_coef: float,
    roles: Roles,
    settings: PPOSettings,
    run: Run,
    spared: Spared = _NOTHING,
) -> Experience:
    algorithm, values = settings.algorithm, None
    with run.timed("old_log_prob"):
        log_probs = rollout.sampler_log_probs if spared.log_probs else roles.log_probs(rollout.sequences)
    with run.timed("ref"):
        reference = log_probs if _is_reference(rollout, settings) else roles.reference_log_probs(rollout.sequences)
    if not spared.log_probs:
        check_gap(rollout, log_probs, reference, settings.rollout, roles.actor.setup.dtype, run.world.size)
    if roles.critic:
        with run.timed("values"):
            values = None if spared.values else roles.critic.engine.infer(rollout.sequences, roles.critic.values)
    with run.timed("adv"):
        kl = kl_estimate(log_probs, reference, algorithm.kl_penalty, algorithm.clip_kl)
        rewards = token_rewards(scores - _length_penalties(rollout, settings), kl, rollout.mask, kl_coef)
        unknown = torch.full_like(rewards, torch.nan)
        experience = Experience(
            rollout, scores, log_probs, reference, kl, None, rewards, None, unknown, spared.log_probs
        )
        return experience if roles.critic and spared.values else experience.with_values(values, algorithm)


def _is_reference(rollout: Rollout, settings: PPOSettings) -> bool:
    """Whether the policy that sampled was still the reference."""
    return rollout.policy_version <= settings.trainer.critic_warmup and not settings.other_reference


def _length_penalties(rollout: Rollout, settings: PPOSettings) -> Tensor:
    reward, limit = settings.reward, settings.rollout.max_new_tokens
    overlong = overlong_share(rollout.mask.sum(1), limit, reward.overlong_buffer) if reward.overlong_buffer else 0
    return reward.missing_eos_penalty * rollout.unfinished + reward.overlong_penalty * overlong


def _estimate(
    rewards: Tensor, values: Tensor | None, rollout: Rollout, algorithm: AlgorithmSettings
) -> tuple[Tensor, Tensor | None]:
    """Every rank has the whole rollout, so a group is never split."""
    mask, groups = rollout.mask, torch.tensor(rollout.group_ids)
    match algorithm.adv_estimator:
        case "gae":
            assert values is not None
            return estimators.gae(rewards, values, mask, algorithm.gamma, algorithm.lam)
        case "grpo":
            return estimators.grpo(rewards, groups, mask, algorithm.norm_adv_by_std_in_grpo), None
        case "rloo":
            return estimators.rloo(rewards, groups, mask), None
        case "reinforce_plus_plus":
            return estimators.discounted_returns(rewards, mask, algorithm.gamma), None
