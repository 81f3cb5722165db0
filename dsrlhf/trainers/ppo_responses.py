"""Sampling responses from the current actor and scoring them, for training and for validation."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from dsrlhf.algorithms.schedule import ramp
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.examples import Prompt
from dsrlhf.engine.export import merged_tensors
from dsrlhf.errors import InputError
from dsrlhf.rewards.reward import Sample
from dsrlhf.rollout.rollout import Rollout, collect_rollout
from dsrlhf.rollout.sampler import Completion, Request, Sampler
from dsrlhf.rollout.speaker import Room, Speaker
from dsrlhf.rollout.start import Weights
from dsrlhf.runs.run import Run
from dsrlhf.runs.signals import Signals
from dsrlhf.trainers.ppo_roles import Roles
from dsrlhf.trainers.ppo_scored import Scored
from dsrlhf.trainers.ppo_scored import show_replies as show_replies

_TRAINING, _VALIDATION = 1, 2  # keep the two streams of seeds apart
_STREAMS = 2
_MOST_STEPS = 2**24  # keeps a step's further batches apart from other steps' first


@dataclass(frozen=True)
class _Interruptible:
    """A signal cuts its generation short, which can take longer than a scheduler's grace period."""

    sampler: Sampler
    signals: Signals

    def sync(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        self.sampler.sync(named_tensors)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        with self.signals.interruptible():
            return self.sampler.generate(requests)

    def sleep(self) -> None:
        self.sampler.sleep()


@dataclass(frozen=True)
class Responder:
    settings: PPOSettings
    roles: Roles
    sampler: Sampler
    run: Run
    weights: Weights = merged_tensors  # the stream that the sampler takes

    @property
    def speaker(self) -> Speaker:
        actor, settings = self.roles.actor, self.settings
        room = Room(actor.network.source.length_limit(settings.data.max_length), settings.rollout.max_new_tokens)
        return Speaker(actor.network.source, actor.world, self.sampler, partial(self.weights, actor), room)

    def rated(self, scored: Scored, prefix: str) -> Scored:
        if not (rated := scored.rated()):
            raise InputError(
                f"None of the judge's {len(scored.samples)} verdicts could be read. See verdicts.jsonl; it must end "
                "with a rating such as [[7]]. Raise its judge_max_tokens, or choose another judge."
            )
        if any(part.kind == "judge" for part in self.settings.reward_parts()):
            self.run.record({f"{prefix}/unreadable_verdicts": 1 - len(rated.samples) / len(scored.samples)})
        return rated

    def generate(self, prompts: Sequence[Prompt], step: int, retry: int = 0) -> Rollout:
        """After a rollback the draws differ, or the same failure would come again."""
        rollout = self.settings.rollout
        stream = (_TRAINING + _STREAMS * self.run.attempt, step + retry * _MOST_STEPS)
        # A rank that left a tensor-parallel group would leave the others waiting.
        alone = rollout.tensor_model_parallel_size == 1
        sampler = _Interruptible(self.sampler, self.run.signals) if alone else self.sampler
        return self._sample(sampler, prompts, rollout.n, rollout.temperature, stream, step - 1)

    def score(self, rollout: Rollout, step: int | None = None) -> Scored:
        """Weights that move are those of `step` or, for a score that compares across steps, of halfway."""
        decode, reward = self.roles.actor.network.source.chat.decode_reply, self.roles.reward
        samples = [
            Sample(prompt.conversation, decode(rollout.response_ids(index)), prompt.columns)
            for index, prompt in enumerate(rollout.prompts)
        ]
        steady = reward(samples, 0.5)
        if step is None or not reward.final_weights:
            return Scored(rollout, samples, steady)
        progress = ramp(0.0, 1.0, step, self.settings.reward.ramp_steps or self.run.total_steps)
        self.run.record({f"reward_weight/{name}": weight for name, weight in reward.weights(progress).items()})
        return Scored(rollout, samples, reward.weighed(steady.components, progress), steady=steady)

    def validate(self, prompts: Sequence[Prompt], step: int) -> Scored:
        """Every validation makes the same draws, so a change in its score is a change in the policy."""
        rollout = self.settings.rollout
        temperature = rollout.temperature if rollout.val_temperature is None else rollout.val_temperature
        scored = self.score(self._sample(self.sampler, prompts, 1, temperature, (_VALIDATION, 0), step))
        if self.roles.independent_reward:
            scored = replace(scored, independent=self.roles.independent_reward(scored.samples))
        self.run.save_responses("validation", step, self.rated(scored, "val").rows())
        return scored

    def _sample(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        n: int,
        temperature: float,
        stream: tuple[int, int],
        version: int,
    ) -> Rollout:
        with self.run.timed("sync") if stream[0] != _VALIDATION else nullcontext():
            sampler.sync(self.weights(self.roles.actor))
        seed = (self.settings.trainer.seed, *stream)
        rollout = collect_rollout(
            sampler, self.run.world, prompts, n=n, temperature=temperature, seed=seed, policy_version=version
        )
        sampler.sleep()
        return rollout
