"""The actor's update from a step's experience, and the mini-batches that the critic's takes too."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dsrlhf.algorithms.kl import kl_loss
from dsrlhf.algorithms.losses import aggregation_weights
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.sequence import PackedBatch, Sequence, per_token, with_per_token
from dsrlhf.engine.engine import Engine, LossOutput
from dsrlhf.models.policy import Policy
from dsrlhf.rl.correction import Correction
from dsrlhf.rl.metrics import update_metrics
from dsrlhf.rl.teacher import Teacher
from dsrlhf.rl.types import Experience, LogProbs, LossInputs, Rollout
from dsrlhf.rl.user_functions import UserLoss
from dsrlhf.run.run import Run
from dsrlhf.user_code import UserFunction, call_by_name

_MISMATCH = "routing_mismatch"


@dataclass(frozen=True)
class MiniBatches:
    """How a rollout is divided into updates."""

    size: int | None  # in prompts; None is all of them
    epochs: int
    aggregations: dict[str, str]  # for each of the loss's weights, by its name on the sequences
    norm: float  # for `seq-mean-token-sum-norm`
    seed: int
    masks_truncated: bool = False
    replays_routing: bool = True

    @classmethod
    def of_actor(cls, settings: PPOSettings) -> Self:
        actor = settings.actor
        mode = str(actor.loss_agg_mode)
        aggregations = {"weights": mode, "policy_weights": actor.policy_agg_mode or mode}
        norm = actor.loss_scale_factor or settings.rollout.max_new_tokens
        seed = settings.trainer.seed
        return cls(
            actor.ppo_mini_batch_size, actor.ppo_epochs, aggregations, norm, seed, actor.mask_truncated_completions
        )

    @classmethod
    def of_critic(cls, settings: PPOSettings) -> Self:
        actors = cls.of_actor(settings)
        return replace(
            actors,
            size=settings.critic.ppo_mini_batch_size or actors.size,
            epochs=settings.critic.ppo_epochs or actors.epochs,
            aggregations={"weights": actors.aggregations["weights"]},
            masks_truncated=False,
            replays_routing=False,
        )

    def is_one_update(self, rollout: Rollout) -> bool:
        """Then that update's forward pass sees the weights from before the step, and no other pass need do so."""
        return self.count(rollout) == 1

    def count(self, rollout: Rollout) -> int:
        return self.epochs * math.ceil(rollout.group_count / (self.size or rollout.group_count))

    def of(self, rollout: Rollout, step: int, **values: Tensor) -> Iterator[list[Sequence]]:
        """Each one's sequences, with their part of those [actions] and their weights.

        The first epoch takes the groups as they came; later ones reshuffle.
        """
        count = rollout.group_count
        masked = rollout.for_actions(rollout.unfinished & self.masks_truncated)
        every = rollout.as_sampled if self.replays_routing else rollout.sequences
        sequences = iter(with_per_token(every, counted=rollout.counted & ~masked, masked=masked, **values))
        of_groups: list[list[list[Sequence]]] = [[] for _ in range(count)]  # each episode's
        for group, episode in zip(rollout.groups.tolist(), rollout.episodes, strict=True):
            of_groups[group].append(list(islice(sequences, len(episode.sequences))))
        for epoch in range(self.epochs):
            random = np.random.default_rng([self.seed, step - 1, epoch])
            order = torch.from_numpy(random.permutation(count)) if epoch else torch.arange(count)
            for groups in order.split(self.size or count):
                episodes = [episode for group in sorted(groups.tolist()) for episode in of_groups[group]]
                weights = {name: self._weights(episodes, mode) for name, mode in self.aggregations.items()}
                yield with_per_token(list(chain(*episodes)), **weights)

    def _weights(self, episodes: list[list[Sequence]], mode: str) -> Tensor:
        """As in verl, a rejected token stays in a mean over the mini-batch, and leaves one over its response.

        As in TRL, a masked response leaves a mean over tokens, and stays in one over responses.
        """
        counted = [per_token(sequences, "counted") for sequences in episodes]
        lengths = torch.tensor(list(map(len, counted)))
        weights = aggregation_weights(lengths, mode, self.norm) * torch.cat(counted)
        if mode == "token-mean":
            unmasked = ~per_token(list(chain(*episodes)), "masked")
            return weights * (len(unmasked) / unmasked.sum().clamp(min=1))
        if mode != "seq-mean-token-mean":
            return weights
        counts = torch.stack([own.sum() for own in counted])
        return weights * (lengths / counts.clamp(min=1)).repeat_interleave(lengths)


class Actor:
    def __init__(
        self, engine: Engine[Policy], settings: PPOSettings, correction: Correction, teacher: Teacher | None, run: Run
    ) -> None:
        self.engine = engine
        self._settings = settings.actor
        self._temperature = settings.rollout.temperature
        self._has_dropout = bool(settings.model.lora_dropout)
        self._clip_kl = settings.algorithm.clip_kl
        self._warmup_steps = settings.trainer.critic_warmup  # after which the actor's schedule begins
        self._mini_batches = MiniBatches.of_actor(settings)
        self._correction = correction
        self._own_loss_teacher = teacher if teacher and teacher.settings.own_loss else None
        self._run = run
        loss = settings.actor.loss
        self._user_loss = UserLoss(loss, engine.world) if isinstance(loss, UserFunction) else None

    def update(self, experience: Experience, step: int, kl_coef: float, lr_factor: float) -> LogProbs:
        """`kl_coef` weighs the KL loss. Returns the log-probs, with the old ones as the trainer computed them."""
        rollout = experience.rollout
        log_probs = experience.log_probs
        run = self._run
        values = {
            "advantages": experience.advantages,
            "sampler": log_probs.sampler,
            "reference": log_probs.reference,
        }
        if log_probs.teacher is not None:
            values["teacher"] = log_probs.teacher
        # The forward pass of a step's only update sees the old weights, and so gives the old log-probs exactly.
        is_only_update = self._mini_batches.is_one_update(rollout)
        gives_old = is_only_update and not self._has_dropout
        if not gives_old:
            assert log_probs.old is not None
            values["old"] = log_probs.old
        loss = partial(self._loss, kl_coef, self._correction.divisor(rollout, log_probs), is_only_update)

        updates = []
        with run.updating("actor", self.engine):
            for number, sequences in enumerate(self._mini_batches.of(rollout, step, **values)):
                run.record({"actor/lr": self.engine.set_lr(*self._place_in_schedule(rollout, step, number), lr_factor)})
                with self._user_loss.checked() if self._user_loss else nullcontext():
                    no_gradient = self._without_gradient(sequences, kl_coef)
                    updates.append(self.engine.update(sequences, loss, no_gradient=no_gradient))
        if gives_old:
            log_probs = replace(log_probs, old=updates[0].outputs)
        mismatches = [update.metrics.pop(_MISMATCH) for update in updates if _MISMATCH in update.metrics]
        if mismatches:
            run.record({f"rollout/{_MISMATCH}": mismatches[0]})  # before any update has moved the routers
        run.record(update_metrics("actor", updates) | self._correction.metrics(rollout, log_probs))
        return log_probs

    def _place_in_schedule(self, rollout: Rollout, step: int, update: int) -> tuple[int, int]:
        """From 1, with the schedule's length. `update` is from 0, within the step."""
        step -= self._warmup_steps
        steps = self._run.total_steps - self._warmup_steps
        if not self._settings.schedule_by_update:
            return step, steps
        updates = self._mini_batches.count(rollout)
        return (step - 1) * updates + update + 1, steps * updates

    def _without_gradient(self, sequences: list[Sequence], kl_coef: float) -> list[int]:
        """Each of our policy losses is a multiple of the advantage. Any other term teaches every unmasked sequence."""
        has_other_term = kl_coef or self._settings.entropy_coeff or self._own_loss_teacher or self._user_loss
        return [
            index
            for index, sequence in enumerate(sequences)
            if sequence.per_token["masked"].any() or not (has_other_term or sequence.per_token["advantages"].any())
        ]

    def _loss(self, kl_coef: float, importance_divisor: float, is_only_update: bool, batch: PackedBatch) -> LossOutput:
        settings = self._settings
        correction = self._correction
        log_probs, entropy = self.engine.network.log_probs(batch, self._temperature, with_entropy=True)
        sampler = batch.per_token("sampler")
        old = log_probs.detach() if is_only_update else batch.per_token("old")
        inputs = LossInputs(
            log_probs=log_probs,
            old_log_probs=sampler if correction.bypasses else old,
            ref_log_probs=batch.per_token("reference"),
            advantages=batch.per_token("advantages"),
            counts=batch.loss_counts,
        )
        losses, metrics = self._policy_loss(inputs)
        if teacher := self._own_loss_teacher:
            gain = teacher.gain(batch.per_token("teacher"), log_probs.detach())
            losses = losses + self._policy_loss(replace(inputs, advantages=gain))[0]

        without_dropout = batch.per_token("old") if self._has_dropout else old
        gap = (log_probs.detach() if correction.bypasses else without_dropout) - sampler
        accepted = correction.accepted(gap, inputs.counts)
        losses = losses * correction.weights(gap, inputs.counts) / importance_divisor
        losses = batch.per_token("policy_weights") * accepted * losses
        metrics |= {"pg_loss": losses, "entropy": entropy, "ppo_kl": inputs.old_log_probs - log_probs}
        if batch.sequences[0].routing is not None:
            metrics[_MISMATCH] = self.engine.network.routing_mismatch(batch)

        weights = batch.per_token("weights") * accepted
        if settings.use_kl_loss:
            kl = kl_loss(log_probs, inputs.ref_log_probs, settings.kl_loss_type, self._clip_kl)
            if settings.kl_loss_by_ratio:
                kl = kl * (log_probs - old).clamp(-20, 20).exp()
            losses = losses + weights * kl_coef * kl
            metrics["kl_loss"] = weights * kl
        losses = losses - weights * settings.entropy_coeff * entropy
        return LossOutput(losses, metrics, outputs=old if is_only_update else None)

    def _policy_loss(self, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        settings = self._settings
        if self._user_loss:
            return self._user_loss(inputs), {}
        options = {
            "clip_low": settings.clip_ratio_low or settings.clip_ratio,
            "clip_high": settings.clip_ratio_high or settings.clip_ratio,
            "dual_clip": settings.clip_ratio_c,
            "tau_pos": settings.tau_pos,
            "tau_neg": settings.tau_neg,
        }
        losses, clipped = call_by_name(settings.loss.function, vars(inputs) | options)
        return losses, {"pg_clipfrac": clipped}
