"""Sampling responses from the current actor and scoring them, for training and for validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.examples import Prompt
from dsrlhf.engine.export import merged_tensors
from dsrlhf.rewards.reward import Sample, Scores
from dsrlhf.rollout.rollout import Rollout, collect_rollout
from dsrlhf.rollout.sampler import Sampler
from dsrlhf.runs.console import Console
from dsrlhf.runs.run import Run
from dsrlhf.trainers.ppo_roles import Roles

_TRAINING, _VALIDATION = 1, 2  # keep the two streams of seeds apart


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    samples: list[Sample]
    scores: Scores

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "group": self.rollout.group_ids[index],
                "prompt": sample.prompt.last_user_text,
                "response": sample.response,
                "finish_reason": self.rollout.finish_reasons[index],
                "score": self.scores.total[index],
                **{f"reward/{name}": values[index] for name, values in self.scores.components.items()},
            }
            for index, sample in enumerate(self.samples)
        ]

    def component_means(self, prefix: str = "") -> dict[str, float]:
        return {
            f"{prefix}reward/{name}": fmean(value for value in values if value is not None)
            for name, values in self.scores.components.items()
        }

    def validation_metrics(self) -> dict[str, float]:
        return {"val/score": fmean(self.scores.total), **self.component_means("val/")}


@dataclass(frozen=True)
class Responder:
    settings: PPOSettings
    roles: Roles
    sampler: Sampler
    run: Run

    def generate(self, prompts: Sequence[Prompt], step: int) -> Rollout:
        rollout = self.settings.rollout
        return self._sample(prompts, rollout.n, rollout.temperature, (_TRAINING, step), step - 1)

    def score(self, rollout: Rollout) -> Scored:
        decode = self.roles.actor.network.source.chat.decode_reply
        samples = [
            Sample(prompt.conversation, decode(rollout.response_ids(index)), prompt.columns)
            for index, prompt in enumerate(rollout.prompts)
        ]
        return Scored(rollout, samples, self.roles.reward(samples))

    def validate(self, prompts: Sequence[Prompt], step: int) -> Scored:
        """Every validation makes the same draws, so a change in its score is a change in the policy."""
        rollout = self.settings.rollout
        temperature = rollout.temperature if rollout.val_temperature is None else rollout.val_temperature
        scored = self.score(self._sample(prompts, 1, temperature, (_VALIDATION, 0), step))
        self.run.save_responses("validation", step, scored.rows())
        return scored

    def _sample(
        self, prompts: Sequence[Prompt], n: int, temperature: float, stream: tuple[int, int], version: int
    ) -> Rollout:
        self.sampler.sync(merged_tensors(self.roles.actor))
        seed = (self.settings.trainer.seed, *stream)
        rollout = collect_rollout(
            self.sampler, self.run.world, prompts, n=n, temperature=temperature, seed=seed, policy_version=version
        )
        self.sampler.sleep()
        return rollout


def show_replies(console: Console, before: Scored, after: Scored, count: int = 6) -> None:
    def line(text: str) -> str:
        flat = " ".join(text.split())
        return flat if len(flat) <= 160 else f"{flat[:157]}..."

    console.say("\nHeld-out prompts, before and after PPO, with their scores", bold=True)
    for index, sample in enumerate(before.samples[:count]):
        console.say(f"  {line(sample.prompt.last_user_text)}")
        for label, scored in (("before", before), ("after", after)):
            console.say(f"    {label:<7}{scored.scores.total[index]:+.2f}  {line(scored.samples[index].response)}")
