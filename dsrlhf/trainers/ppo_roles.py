"""Starts PPO's roles: actor, reference, reward and, for GAE, critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.tokens import PackedBatch, Tokens
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.frozen_base import FrozenBase
from dsrlhf.errors import InputError
from dsrlhf.models.lora import adapters_off
from dsrlhf.models.policy import Policy
from dsrlhf.models.scorer import NewCritic, Scorer, ScoreScale, require_reward_model
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rewards.model import ModelReward
from dsrlhf.rewards.reward import Reward, WeightedSum
from dsrlhf.trainers.stage import Stage

_RAW = ScoreScale(0.0, 1.0)


@dataclass(frozen=True)
class Critic:
    engine: Engine[Scorer]
    scale: ScoreScale = _RAW
    weight: float = 1.0

    def values(self, batch: PackedBatch) -> Tensor:
        """[actions]. One that starts from the reward model is standardised and weighted as that model's scores are."""
        return self.weight * self.scale.standardise(self.engine.network.values(batch))


@dataclass(frozen=True)
class Roles:
    actor: Engine[Policy]
    reference: Engine[Policy] | None  # None where it is the actor without its adapter
    reward: WeightedSum
    critic: Critic | None
    temperature: float
    independent_reward: Reward | None = None  # for validation only

    @property
    def in_training(self) -> dict[str, Engine[Any]]:
        return {"actor": self.actor} | ({"critic": self.critic.engine} if self.critic else {})

    def log_probs(self, sequences: Sequence[Tokens], engine: Engine[Policy] | None = None) -> Tensor:
        """[responses, actions], under the actor unless another engine is given."""
        role = engine or self.actor
        return role.infer(sequences, lambda batch: role.network.log_probs(batch, self.temperature).log_probs)

    def reference_log_probs(self, sequences: Sequence[Tokens]) -> Tensor:
        if self.reference:
            return self.log_probs(sequences, self.reference)
        with adapters_off(self.actor.network):
            return self.log_probs(sequences)


def start_roles(settings: PPOSettings, stage: Stage) -> Roles:
    # Whatever configs and tokenizers can rule out is refused before any weights load.
    trust, critic_path = settings.model.trust_remote_code, settings.model_paths().get("critic.model.path")
    rewards = Assembly(settings.reward_parts(), stage.inputs.programs, trust, settings.output_dir)
    critic_source = ModelSource("critic.model.path", critic_path, trust) if critic_path else None
    if critic_source and critic_source.is_classifier:
        require_reward_model(critic_source)
    if critic_source:
        stage.require_same_tokens(critic_source)
    reference_source = stage.reference_source(settings.other_reference)

    actor = stage.engine(partial(Policy, stage.source), settings.actor.optim, "actor")
    reference = stage.engine(partial(Policy, reference_source), role="reference") if settings.loads_reference else None
    lender = actor if settings.model.lora_rank or not reference else reference
    base = FrozenBase(lender.network, lender.setup)
    place = (stage.run.world, partial(stage.engine, role="reward", base=base), stage.run.console.say)
    reward = rewards.start(settings.reward.training_parts(), *place)
    # Halfway, as a weight that starts from 0 would leave the critic with no gradient.
    weight = reward.weights(0.5).get("model") or 1.0
    critic = None
    if settings.algorithm.has_critic:
        critic = _start_critic(settings, stage, critic_source, rewards.models.get("reward.model"), weight, base)
    judges = settings.reward.validation_parts()
    independent = rewards.start(judges, *place) if judges else None
    return Roles(actor, reference, reward, critic, settings.rollout.temperature, independent)


def _start_critic(
    settings: PPOSettings,
    stage: Stage,
    source: ModelSource | None,
    reward: ModelReward | None,
    weight: float,
    base: FrozenBase,
) -> Critic:
    start = partial(stage.engine, optim=settings.critic.optim, role="critic", base=base)
    scorer = reward.engine.network if reward else None
    if reward and scorer and (source is None or source.path == scorer.source.path):
        if reward.can_seed_critic and stage.same_tokens(scorer.source) and stage.long_enough(scorer.source):
            return Critic(start(partial(Scorer.trained, scorer.source)), reward.scale or _RAW, weight)
        if source is None:
            stage.run.console.say(
                "The reward model cannot value the policy's tokens, so the critic starts from the actor."
            )

    source = source or stage.source
    if source.is_classifier:
        critic = Critic(start(partial(Scorer.trained, source)), ScoreScale.stored_in(source.config) or _RAW)
    else:
        critic = Critic(start(partial(NewCritic, source, seed=settings.trainer.seed)))
    if not critic.engine.network.has_values:
        raise InputError(f"{source} cannot give a value at each token. Set critic.model.path to a causal model.")
    return critic
