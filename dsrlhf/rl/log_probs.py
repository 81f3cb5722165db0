"""A rollout's log-probs under the actor before its update, and under the reference."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from dsrlhf.data.tokens import PackedBatch
from dsrlhf.engine.engine import Engine
from dsrlhf.models.lora import adapters_off
from dsrlhf.models.policy import Policy
from dsrlhf.rl.mini_batches import MiniBatches
from dsrlhf.rl.types import LogProbs, Rollout
from dsrlhf.rollout.gap import GapCheck
from dsrlhf.rollout.sampler import SamplingParams
from dsrlhf.runs.run import Run


@dataclass(frozen=True)
class LogProbPasses:
    actor: Engine[Policy]
    reference: Engine[Policy] | None  # None where it is the actor without its adapter
    starts_as_reference: bool  # whether the actor does
    first_actor_step: int  # the first in which the actor is updated
    mini_batches: MiniBatches  # the actor's
    params: SamplingParams
    sampler_is_exact: bool  # whether it computes what the trainer does, to fp32's rounding
    check_gap: GapCheck
    run: Run

    def __call__(self, rollout: Rollout, step: int, has_kl_penalty: bool) -> LogProbs:
        """Raises if the sampler's are too far from the actor's."""
        is_reference = self.starts_as_reference and step <= self.first_actor_step
        skips_actor = not is_reference and self._samplers_will_do(rollout, step, has_kl_penalty)
        with self.run.timed("old_log_prob"):
            if skips_actor:
                sampler = old = rollout.sampler_log_probs
            else:
                sampler, old = self._of_sampler_and_actor(rollout)
        with self.run.timed("ref"):
            reference = old if is_reference else self._of_reference(rollout)
        if not skips_actor:
            self.check_gap(sampler, old, reference, rollout.mask, [episode.sampled_by for episode in rollout.episodes])
        return LogProbs(sampler, old, reference)

    def _samplers_will_do(self, rollout: Rollout, step: int, has_kl_penalty: bool) -> bool:
        """Until the actor's update, which then has the actor's own from its forward pass, and checks the gap."""
        if step < self.first_actor_step or not self.mini_batches.is_one_update(rollout):
            return False
        if has_kl_penalty and not self.sampler_is_exact:
            return False  # the sampler's rounding would act as a penalty on length
        if _is_renormalised(rollout):
            return False
        return bool(rollout.sampler_log_probs.isfinite().all())  # or the update would take the blame

    def _of_sampler_and_actor(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        if not _is_renormalised(rollout):
            return rollout.sampler_log_probs, self._infer(self.actor, rollout)

        def with_kept_mass(batch: PackedBatch) -> Tensor:
            params = self.params
            return self.actor.network.log_probs_and_kept_mass(batch, params.temperature, params.top_k, params.top_p)

        # The sampler has divided by the mass that top-k and top-p kept. That is no gap, and needs no correction.
        old, log_kept_mass = torch.unbind(self.actor.infer(rollout.sequences, with_kept_mass), dim=2)
        return rollout.sampler_log_probs + log_kept_mass, old

    def _of_reference(self, rollout: Rollout) -> Tensor:
        with nullcontext() if self.reference else adapters_off(self.actor.network):
            return self._infer(self.reference or self.actor, rollout)

    def _infer(self, engine: Engine[Policy], rollout: Rollout) -> Tensor:
        temperature = self.params.temperature
        return engine.infer(rollout.sequences, lambda batch: engine.network.log_probs(batch, temperature).log_probs)


def _is_renormalised(rollout: Rollout) -> bool:
    return any(turn.completion.renormalised for episode in rollout.episodes for turn in episode.turns)
