"""Which forward passes a step needs, and the log-probs that they give: the actor's, the reference's and a teacher's."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.sequence import PackedBatch, Sequence
from dsrlhf.engine.engine import Engine
from dsrlhf.models.lora import as_reference
from dsrlhf.models.policy import Policy
from dsrlhf.rl.teacher import Teacher
from dsrlhf.rl.types import LogProbs, Rollout
from dsrlhf.rl.update import MiniBatches
from dsrlhf.run.run import Run
from dsrlhf.sampling.gap import GapCheck


class StepPlan(NamedTuple):
    """No pass runs whose result is known, or comes from an update's own forward pass."""

    infers_old: bool  # the actor's log-probs, ahead of its update
    reference_is_old: bool  # as the actor is still the reference
    reference_rows: Tensor  # [episodes]; those that get the reference's log-probs
    infers_values: bool  # ahead of the critic's update
    updates_actor: bool


def plan_step(
    settings: PPOSettings, step: int, rollout: Rollout, kl_penalty: float, sampler_is_exact: bool
) -> StepPlan:
    """`sampler_is_exact` is whether it computes what the trainer does, to fp32's rounding."""
    algorithm = settings.algorithm
    warmup = settings.trainer.critic_warmup
    is_replayed = any(sequence.routing is not None for sequence in rollout.as_sampled)  # the reference is not
    reference_is_old = (
        settings.has_reference and settings.starts_as_reference and step <= warmup + 1 and not is_replayed
    )

    update_gives_old = step > warmup and MiniBatches.of_actor(settings).is_one_update(rollout)
    needs_old_first = reference_is_old or settings.rollout.normalize_importance or algorithm.skip_rejected
    # The advantages can read the sampler's in their place, unless its rounding would act as a penalty on length.
    advantages_read_old = kl_penalty > 0 or bool(settings.teacher.model)
    can_skip_old = (
        update_gives_old
        and not settings.model.lora_dropout
        and not needs_old_first
        and not (advantages_read_old and (rollout.staleness or not sampler_is_exact))
        and not _is_renormalised(rollout)
        and bool(rollout.per_token("sampler_log_probs").isfinite().all())  # or the update would take the blame
    )

    count = len(rollout.episodes)
    loss_reads_reference = settings.actor.use_kl_loss or "ref_log_probs" in settings.actor.loss.needs
    if not settings.has_reference:  # as in distillation alone
        rows = torch.zeros(count, dtype=torch.bool)
    elif reference_is_old or kl_penalty or loss_reads_reference:
        rows = torch.ones(count, dtype=torch.bool)
    else:  # it is only logged
        rows = kl_sample(count, algorithm.kl_sample_size, (settings.trainer.seed, step))

    # The critic's own pass can give the returns only if each micro-batch holds whole episodes.
    has_whole_episodes = len(rollout.sequences) == count and not algorithm.skip_rejected
    can_skip_values = has_whole_episodes and MiniBatches.of_critic(settings).is_one_update(rollout)
    return StepPlan(not can_skip_old, reference_is_old, rows, not can_skip_values, updates_actor=step > warmup)


def kl_sample(episodes: int, size: int, seed: tuple[int, ...]) -> Tensor:
    """[episodes]; true for `size` of them. They are evenly spaced, and so have as many different prompts as can be."""
    if not 0 < size < episodes:
        return torch.ones(episodes, dtype=torch.bool)
    offset = int(np.random.default_rng(seed).integers(episodes))
    rows = (torch.arange(size) * episodes + offset) // size
    return torch.zeros(episodes, dtype=torch.bool).index_fill(0, rows, True)


@dataclass(frozen=True)
class LogProbPasses:
    actor: Engine[Policy]
    reference: Engine[Policy] | None  # None where it is the actor without its adapter
    teacher: Teacher | None
    settings: RolloutSettings
    run: Run

    def __call__(self, rollout: Rollout, plan: StepPlan) -> LogProbs:
        """Raises if the sampler's are too far from the actor's."""
        sampler = rollout.per_token("sampler_log_probs")
        old = None  # the update computes it
        with self.run.timed("old_log_prob"):
            if plan.infers_old and _is_renormalised(rollout):
                # The sampler has divided by the mass that top-k and top-p kept. That is no gap to correct for.
                old, log_kept_mass = self.actor.infer(rollout.as_sampled, self._with_kept_mass).unbind(1)
                sampler = sampler + log_kept_mass
            elif plan.infers_old:
                old = infer_log_probs(self.actor, rollout.as_sampled, self.settings.temperature)
        with self.run.timed("ref"):
            reference = old if plan.reference_is_old else self._of_reference(rollout, plan.reference_rows)
        assert reference is not None
        log_probs = LogProbs(sampler, old, reference, plan.reference_rows)
        self.check_sampler(rollout, log_probs)
        if self.teacher is None:
            return log_probs
        with self.run.timed("teacher"):
            return replace(log_probs, teacher=self.teacher.log_probs(rollout))

    def check_sampler(self, rollout: Rollout, log_probs: LogProbs) -> None:
        """Once the actor's are known. Stale tokens differ by design, and with staleness a probe checks the sampler."""
        fresh = rollout.fresh
        if log_probs.old is None or not fresh.any():
            return
        ranks = rollout.for_actions(torch.tensor([episode.sampled_by for episode in rollout.episodes]))
        has_reference = rollout.for_actions(log_probs.has_reference)
        by_token = (log_probs.sampler, log_probs.old, log_probs.reference, has_reference, ranks)
        GapCheck.of(self.settings, self.actor.setup.dtype)(*(values[fresh] for values in by_token))

    def _with_kept_mass(self, batch: PackedBatch) -> Tensor:
        settings = self.settings
        return self.actor.network.log_probs_and_kept_mass(batch, settings.temperature, settings.top_k, settings.top_p)

    def _of_reference(self, rollout: Rollout, rows: Tensor) -> Tensor:
        actions = rollout.for_actions(rows)
        reference = torch.zeros(len(actions))
        if rows.any():
            chosen = rollout.of_rows(rows.nonzero()[:, 0].tolist()).sequences
            with nullcontext() if self.reference else as_reference(self.actor.network):
                reference[actions] = infer_log_probs(self.reference or self.actor, chosen, self.settings.temperature)
        return reference


def infer_log_probs(engine: Engine[Policy], sequences: list[Sequence], temperature: float) -> Tensor:
    """[actions]"""
    return engine.infer(sequences, lambda batch: engine.network.log_probs(batch, temperature).log_probs)


def _is_renormalised(rollout: Rollout) -> bool:
    return any(episode.renormalised for episode in rollout.episodes)
