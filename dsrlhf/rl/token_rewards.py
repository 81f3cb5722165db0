"""From an episode's score to a reward for each of its actions, less the penalties on length and on the KL."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsrlhf.algorithms.advantages import overlong_share
from dsrlhf.algorithms.kl import KLController, kl_estimate
from dsrlhf.algorithms.losses import token_rewards
from dsrlhf.algorithms.schedule import ramp
from dsrlhf.config.ppo import ActorSettings, AlgorithmSettings, RewardSettings
from dsrlhf.rl.types import Episode, LogProbs, Rollout
from dsrlhf.run.guard.events import Interventions


def action_rewards(rollout: Rollout, penalties: Tensor, kl: Tensor, kl_coef: float) -> Tensor:
    """[actions]. A turn's reward is on its last action, and the rest of the score on the episode's."""
    turns = [turn for episode in rollout.episodes for turn in episode.turns]
    of_turns = torch.zeros_like(kl)
    last_actions = torch.tensor([turn.length for turn in turns]).cumsum(0) - 1
    of_turns[last_actions] = torch.tensor([turn.reward for turn in turns], dtype=kl.dtype)
    rest = torch.tensor(rollout.scores.total, dtype=torch.float64) - rollout.sums(of_turns)
    return of_turns + token_rewards(rest.float() - penalties, kl, rollout.lengths, kl_coef)


def trajectory_rewards(rollout: Rollout, rewards: Tensor, penalties: Tensor) -> Tensor:
    """[actions]. Each of an episode's trajectories ends with its score, which `rewards` has only for the last."""
    outcomes = rollout.for_actions(torch.tensor(rollout.scores.total) - penalties)
    ends_early = torch.zeros_like(rewards, dtype=torch.bool)
    ends_early[rollout.by_trajectory.last_actions] = True
    ends_early[rollout.by_episode.last_actions] = False
    return (rewards + outcomes).where(ends_early, rewards)


def length_penalties(rollout: Rollout, settings: RewardSettings, max_new_tokens: int) -> Tensor:
    """[episodes]"""

    def limited_length(episode: Episode) -> int:
        """Our limit is on each reply, and verl's on all that follows the prompt."""
        return len(episode.ids_after_prompt) if settings.verl_manager else max(turn.length for turn in episode.turns)

    penalties = settings.missing_eos_penalty * rollout.unfinished
    if buffer := settings.overlong_buffer:
        lengths = torch.tensor(list(map(limited_length, rollout.episodes)))
        penalties += settings.overlong_penalty * overlong_share(lengths, max_new_tokens, buffer)
    return penalties


class KLCoefs(NamedTuple):
    penalty: float
    loss: float

    @property
    def metrics(self) -> dict[str, float]:
        return {"kl/coef": self.penalty or self.loss} | ({"actor/kl_coef": self.loss} if self.loss else {})


class KLControl:
    def __init__(
        self, algorithm: AlgorithmSettings, actor: ActorSettings, total_steps: int, has_reference: bool
    ) -> None:
        control = algorithm.kl_ctrl
        self._algorithm = algorithm
        self._actor = actor
        self._has_reference = has_reference
        self._ramp_steps = control.ramp_steps or total_steps
        self._final = control.final_coef if algorithm.use_kl_in_reward else None
        first = control.kl_coef if algorithm.use_kl_in_reward else None
        target = control.target_kl if control.type == "adaptive" else None
        self.controller = KLController(first or 0.0, target, control.horizon)

    def at(self, step: int, guard: Interventions) -> KLCoefs:
        """The guard scales the terms that are on. With neither, it can switch the penalty on."""
        if not self._has_reference:
            return KLCoefs(0.0, 0.0)
        actor = self._actor
        penalty = guard.applied_to_kl(ramp(self.controller.coef, self._final, step, self._ramp_steps))
        if not actor.use_kl_loss:
            return KLCoefs(penalty, 0.0)
        loss = guard.applied_to_kl(ramp(actor.kl_loss_coef or 0.0, actor.kl_loss_final_coef, step, self._ramp_steps))
        return KLCoefs(penalty if self._algorithm.use_kl_in_reward else 0.0, loss)

    def estimate(self, log_probs: LogProbs) -> Tensor:
        """[actions]"""
        return kl_estimate(log_probs.policy, log_probs.reference, self._algorithm.kl_penalty, self._algorithm.clip_kl)

    def adapt(self, rollout: Rollout, log_probs: LogProbs) -> None:
        mean_kls = rollout.sums(self.estimate(log_probs)) / rollout.lengths
        self.controller.update(mean_kls[log_probs.has_reference])
