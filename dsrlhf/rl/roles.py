"""Loads an RL run's models: actor, reference, rewards and, where it has them, a critic and a teacher."""

from dataclasses import dataclass
from functools import partial

from dsrlhf.config.ppo import CriticSettings
from dsrlhf.config.stages import PPOSettings
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.frozen_base import FrozenBase
from dsrlhf.errors import InputError
from dsrlhf.models.policy import Policy
from dsrlhf.models.scorer import NewCritic, Scorer, ScoreScale, require_reward_model
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rewards.functions import RewardFunctions
from dsrlhf.rewards.model import ModelReward
from dsrlhf.rewards.reward import Reward, WeightedSum
from dsrlhf.rl.critic import UNSCALED, ValueModel
from dsrlhf.rl.scoring import HALFWAY
from dsrlhf.rl.teacher import Teacher, TeacherLoader
from dsrlhf.run.model_loader import ModelLoader


@dataclass(frozen=True)
class Roles:
    actor: Engine[Policy]
    reference: Engine[Policy] | None  # None where it is the actor without its adapter
    reward: WeightedSum
    independent_reward: Reward | None  # for validation only
    critic: ValueModel | None
    teacher: Teacher | None


def load_roles(settings: PPOSettings, models: ModelLoader, reward_fns: RewardFunctions) -> Roles:
    # Whatever configs and tokenizers can rule out is refused before any weights load.
    rewards = Assembly(settings.reward_parts(), reward_fns, models.resolver.source, settings.output_dir)
    critic_source = None
    if critic_path := settings.model_paths().get("critic.model.path"):
        critic_source = models.reader_of_tokens("critic.model.path", critic_path)
        if critic_source.is_classifier:
            require_reward_model(critic_source)
    reference_source = models.reference_source(settings.other_reference)
    teacher_loader = TeacherLoader(settings.teacher, models) if settings.teacher.model else None

    actor = models.policy(models.source.chat.stop_ids[:1], settings.actor.optim, "actor")
    reference = models.engine(Policy, reference_source, role="reference") if settings.loads_reference else None
    for policy in filter(None, (actor, reference)):
        policy.network.ban_placeholders(actor.world.device)
    lender = actor if settings.model.lora_rank or not reference else reference
    base = FrozenBase(lender.network, lender.setup)
    reward_engine = partial(models.engine, role="reward", base=base)
    reward = rewards.start(settings.reward.training_parts(), actor.world, reward_engine, models.console.say)
    critic = None
    if settings.algorithm.has_critic:
        # Halfway, as a weight that starts from 0 would leave the critic with no gradient.
        weight = reward.weights(HALFWAY).get("model") or 1.0
        critic = _load_critic(settings.critic, models, critic_source, rewards.models.get("reward.model"), weight, base)
    independent = None
    if judges := settings.reward.validation_parts():
        independent = rewards.start(judges, actor.world, reward_engine, models.console.say)
    teacher = teacher_loader.load(base, settings.rollout.temperature) if teacher_loader else None
    return Roles(actor, reference, reward, independent, critic, teacher)


def _load_critic(
    settings: CriticSettings,
    models: ModelLoader,
    source: ModelSource | None,
    reward: ModelReward | None,
    weight: float,
    base: FrozenBase,
) -> ValueModel:
    start = partial(models.engine, optim=settings.optim, role="critic", base=base)
    scorer = reward.engine.network if reward else None
    if reward and scorer and (source is None or source.path == scorer.source.path):
        if reward.can_seed_critic and models.same_tokens(scorer.source) and models.long_enough(scorer.source):
            return ValueModel(start(Scorer.trained, scorer.source), reward.scale or UNSCALED, weight)
        if source is None:
            models.console.say(
                "The reward model cannot value the policy's tokens, so the critic starts from the actor."
            )

    source = source or models.source
    if source.is_classifier:
        critic = ValueModel(start(Scorer.trained, source), ScoreScale.stored_in(source.config) or UNSCALED)
    else:
        critic = ValueModel(start(partial(NewCritic, seed=models.setup.seed), source))
    if not critic.engine.network.has_values:
        raise InputError(f"{source} cannot give a value at each token. Set critic.model.path to a causal model.")
    return critic
