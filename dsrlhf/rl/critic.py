"""The critic: a scalar head's outputs on the scale of the returns, and its update towards them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsrlhf.algorithms.advantages import (
    calibration,
    discounted_returns,
    explained_variance,
    gae,
    masked_mean,
    masked_variance,
    packed_returns,
)
from dsrlhf.algorithms.losses import value_loss
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.sequence import PackedBatch
from dsrlhf.engine.engine import Engine, LossOutput
from dsrlhf.models.scorer import Scorer, ScoreScale
from dsrlhf.rl.metrics import update_metrics
from dsrlhf.rl.types import Rollout
from dsrlhf.rl.update import MiniBatches
from dsrlhf.run.run import Run

UNSCALED = ScoreScale(0.0, 1.0)
# One step of the head may move a value by this share of the returns' standard deviation. At 1.5 it fits worse than a
# constant. A first batch whose returns happen to be alike counts as having the standard deviation of a coin.
_LARGEST_STEP = 0.5
_SMALLEST_STD = 0.5


@dataclass
class ValueModel:
    """One that starts from the reward model is standardised and weighted as that model's scores are."""

    engine: Engine[Scorer]
    scale: ScoreScale = UNSCALED
    weight: float = 1.0
    # These two come from `calibrate`.
    gain: float = 1.0
    offset: float = 0.0

    def values(self, batch: PackedBatch) -> Tensor:
        """[actions]"""
        return self._from_head(self.engine.network.values(batch))

    def _from_head(self, outputs: Tensor) -> Tensor:
        return self.weight * self.scale.standardise(self.gain * outputs) + self.offset

    def calibrate(self, rollout: Rollout, returns: Tensor, lr: float) -> None:
        """Collective, before the first update. `returns` are [actions].

        A new head is noise, and a reward model's was only ever read at the last token. This keeps as much of it as
        predicts the returns, and starts from their mean. The rest goes from its weights, so that it can be learnt.
        """
        network = self.engine.network
        every = torch.ones_like(returns, dtype=torch.bool)
        outputs, input_norms = self.engine.infer(rollout.sequences, network.values_and_input_norms).unbind(1)
        slope, offset = calibration(self._from_head(outputs), returns, every)
        self.offset = offset - (1 - slope) * self._from_head(torch.zeros(())).item()

        # Adam moves each weight by about the learning rate, so a wider model's values jump further.
        step = lr * input_norms.mean().item() * abs(self.weight) / self.scale.std
        largest_step = _LARGEST_STEP * max(masked_variance(returns, every).sqrt().item(), _SMALLEST_STD)
        self.gain = largest_step / max(step, largest_step)
        assert network.head is not None
        self.engine.scale_weights(network.head, slope / self.gain)

    def state_dict(self) -> dict[str, Any]:
        return {"gain": self.gain, "offset": self.offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gain = state.get("gain", 1.0)
        self.offset = state.get("offset", 0.0)


class Critic:
    def __init__(self, model: ValueModel, settings: PPOSettings, run: Run) -> None:
        assert settings.critic.lam is not None, "PPO's settings fill in the default"
        self.model = model
        self._settings = settings.critic
        self._gamma = settings.algorithm.gamma
        self._lam = settings.critic.lam
        self._mini_batches = MiniBatches.of_critic(settings)
        self._run = run

    def update(self, rollout: Rollout, rewards: Tensor, step: int, lr_factor: float, infers_values: bool) -> Tensor:
        """Returns the values from before the update. They and the rewards are [actions]."""
        engine = self.model.engine
        run = self._run
        rows = rollout.by_trajectory
        with run.timed("values"):
            if step == 1 and self._settings.calibrate:
                returns = discounted_returns(rows.padded(rewards), rows.mask, self._gamma)[rows.mask]
                self.model.calibrate(rollout, returns, self._settings.optim.peak_lr)
            values = engine.infer(rollout.sequences, self.model.values) if infers_values else None

        with run.updating("critic", engine):
            run.record({"critic/lr": engine.set_lr(step, run.total_steps, lr_factor)})
            if values is None:
                goes_on = torch.ones_like(rollout.counted).index_fill(0, rows.last_actions, False)
                (sequences,) = self._mini_batches.of(rollout, step, rewards=rewards, goes_on=goes_on)
                updates = [engine.update(sequences, self._loss_with_own_values)]
                values = updates[0].outputs
                assert values is not None
                returns = self._returns(rollout, rewards, values)
            else:
                returns = self._returns(rollout, rewards, values)
                mini_batches = self._mini_batches.of(rollout, step, old_values=values, returns=returns)
                updates = [engine.update(sequences, self._loss_with_known_values) for sequences in mini_batches]
        run.record(update_metrics("critic", updates) | _fit_metrics(values, returns, rollout.counted))
        return values

    def _returns(self, rollout: Rollout, rewards: Tensor, values: Tensor) -> Tensor:
        padded = rollout.by_trajectory.padded
        _, returns = gae(padded(rewards), padded(values), padded(rollout.counted), self._gamma, self._lam)
        return returns[rollout.by_trajectory.mask]

    def _loss_with_known_values(self, batch: PackedBatch) -> LossOutput:
        return self._loss(batch, self.model.values(batch), batch.per_token("old_values"), batch.per_token("returns"))

    def _loss_with_own_values(self, batch: PackedBatch) -> LossOutput:
        """The forward pass of a step's only update gives the old values."""
        values = self.model.values(batch)
        old = values.detach()
        returns = packed_returns(batch.per_token("rewards"), old, batch.per_token("goes_on"), self._gamma, self._lam)
        return self._loss(batch, values, old, returns)._replace(outputs=old)

    def _loss(self, batch: PackedBatch, values: Tensor, old_values: Tensor, returns: Tensor) -> LossOutput:
        error, clipped = value_loss(values, old_values, returns, self._settings.cliprange_value)
        losses = self._settings.vf_coef * batch.per_token("weights") * error
        return LossOutput(losses, {"vf_loss": error, "vf_clipfrac": clipped})


def _fit_metrics(values: Tensor, returns: Tensor, counted: Tensor) -> dict[str, float]:
    return {
        "critic/values/mean": masked_mean(values, counted).item(),
        "critic/returns/mean": masked_mean(returns, counted).item(),
        "critic/vf_explained_var": explained_variance(values, returns, counted).item(),
    }
