"""Updates of the critic and the actor from a step's experience."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsrlhf.algorithms.advantages import masked_mean, packed_returns
from dsrlhf.algorithms.kl import kl_loss
from dsrlhf.algorithms.losses import aggregation_weights, gspo_loss, importance_weights, policy_loss, value_loss
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.engine.engine import Update
from dsrlhf.rollout.rollout import Rollout
from dsrlhf.trainers.ppo_experience import Experience as Experience
from dsrlhf.trainers.ppo_experience import estimate_advantages as estimate_advantages
from dsrlhf.trainers.ppo_roles import Roles

Loss = tuple[Tensor, dict[str, Tensor]]


class Trained(NamedTuple):
    experience: Experience  # with whatever it was waiting for from this role
    metrics: dict[str, float]


def train_critic(experience: Experience, roles: Roles, settings: PPOSettings) -> Trained:
    critic, options, algorithm, rollout = roles.critic, settings.critic, settings.algorithm, experience.rollout
    assert critic

    def loss(shares: Tensor, values: Tensor, old: Tensor, returns: Tensor) -> Loss:
        error, clipped = value_loss(values, old, returns, options.cliprange_value)
        return options.vf_coef * shares * error, {"vf_loss": error, "vf_clipfrac": clipped}

    def against_tables(tables: Sequence[Tensor], batch: PackedBatch) -> Loss:
        shares, old, returns = map(batch.select, tables)
        return loss(shares, critic.values(batch), old, returns)

    def against_itself(tables: Sequence[Tensor], batch: PackedBatch) -> Loss:
        shares, rewards, goes_on = map(batch.select, tables)
        old = (values := critic.values(batch)).detach()
        losses, figures = loss(
            shares, values, old, packed_returns(rewards, old, goes_on, algorithm.gamma, algorithm.lam)
        )
        return losses, figures | {"values": old}

    if experience.values is None or experience.returns is None:
        goes_on = torch.nn.functional.pad(rollout.mask[:, 1:], (0, 1))
        ((batch, tables),) = _mini_batches(rollout, settings, 1, experience.rewards, goes_on)
        update = critic.engine.update(batch, partial(against_itself, tables), "token", "values")
        return Trained(experience.with_values(update.kept, algorithm), _averaged("critic", [update]))
    epochs = options.ppo_epochs or settings.actor.ppo_epochs
    batches = _mini_batches(rollout, settings, epochs, experience.values, experience.returns)
    updates = [critic.engine.update(batch, partial(against_tables, tables)) for batch, tables in batches]
    return Trained(experience, _averaged("critic", updates))


def train_actor(experience: Experience, roles: Roles, settings: PPOSettings, kl_coef: float = 0.0) -> Trained:
    """`kl_coef` weighs the KL loss."""
    actor, rollout, cap = settings.actor, experience.rollout, settings.rollout.importance_cap
    clips = (actor.clip_ratio_low or actor.clip_ratio, actor.clip_ratio_high or actor.clip_ratio)
    keep = "old" if experience.is_provisional else ""

    def loss_fn(tables: Sequence[Tensor], batch: PackedBatch) -> Loss:
        shares, sampled, old, reference, advantages = map(batch.select, tables)
        log_probs, entropy = roles.actor.network.log_probs(batch, roles.temperature, with_entropy=True)
        old = log_probs.detach() if keep else old
        # The surrogate is linear in the advantage, so weighting that weights the token's loss.
        advantages = importance_weights(old, sampled, cap) * advantages
        if actor.loss_mode == "gspo":
            loss, clipped = gspo_loss(log_probs, old, advantages, batch.loss_counts, *clips)
        else:
            loss, clipped = policy_loss(log_probs, old, advantages, *clips, actor.clip_ratio_c)
        figures = {"pg_loss": shares * loss, "pg_clipfrac": clipped, "entropy": entropy, "ppo_kl": old - log_probs}
        if actor.use_kl_loss:
            kl = kl_loss(log_probs, reference, actor.kl_loss_type, settings.algorithm.clip_kl)
            loss, figures["kl_loss"] = loss + kl_coef * kl, shares * kl
        return shares * (loss - actor.entropy_coeff * entropy), figures | ({keep: old} if keep else {})

    known = (rollout.sampler_log_probs, experience.log_probs, experience.ref_log_probs, experience.advantages)
    batches = _mini_batches(rollout, settings, actor.ppo_epochs, *known)
    updates = [roles.actor.update(batch, partial(loss_fn, tables), "token", keep) for batch, tables in batches]
    if updates[0].kept is not None:
        experience = experience.with_log_probs(updates[0].kept, roles, settings)
    weights = importance_weights(experience.log_probs, rollout.sampler_log_probs, cap)
    metrics = {
        "rollout/importance_weight": masked_mean(weights, rollout.mask).item(),
        "rollout/importance_clipfrac": masked_mean((weights == cap).float(), rollout.mask).item(),
    }
    return Trained(experience, _averaged("actor", updates) | metrics)


def update_critic(experience: Experience, roles: Roles, settings: PPOSettings) -> dict[str, float]:
    """For a loop that spares no pass, and so needs only the metrics."""
    return train_critic(experience, roles, settings).metrics


def update_actor(experience: Experience, roles: Roles, settings: PPOSettings, kl_coef: float = 0.0) -> dict[str, float]:
    """For a loop that spares no pass, and so needs only the metrics."""
    return train_actor(experience, roles, settings, kl_coef).metrics


def _mini_batches(
    rollout: Rollout, settings: PPOSettings, epochs: int, *tables: Tensor
) -> Iterator[tuple[list[Tokens], list[Tensor]]]:
    """Sequences, with their tokens' weights in the loss and their rows of each table.

    The first pass takes the prompts as they came; later ones reshuffle.
    """
    groups, mask = torch.tensor(rollout.group_ids), rollout.mask
    prompts = len(set(rollout.group_ids))
    for epoch in range(epochs):
        random = np.random.default_rng([settings.trainer.seed, rollout.policy_version, epoch])
        order = torch.from_numpy(random.permutation(prompts)) if epoch else torch.arange(prompts)
        for chosen in order.split(settings.actor.ppo_mini_batch_size or prompts):
            rows = torch.isin(groups, chosen).nonzero()[:, 0]
            shares = aggregation_weights(mask[rows], str(settings.actor.loss_agg_mode))
            yield [rollout.sequences[row] for row in rows.tolist()], [shares, *(table[rows] for table in tables)]


def _averaged(role: str, updates: Sequence[Update]) -> dict[str, float]:
    rows = [update.figures | {"grad_norm": update.grad_norm} for update in updates if update.figures]
    return {f"{role}/{name}": fmean(row[name] for row in rows) for name in (rows[0] if rows else ())}
