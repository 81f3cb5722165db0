"""From episodes to a rollout: what the run's rewards make of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dsrlhf.algorithms.schedule import ramp
from dsrlhf.errors import InputError
from dsrlhf.rewards.llm_judge import TRUNCATED
from dsrlhf.rewards.reward import Reward, Sample, Scores, WeightedSum
from dsrlhf.rl.types import Episode, Rollout
from dsrlhf.runs.run import Run

HALFWAY = 0.5  # where weights move, scores under those of this point compare across steps


@dataclass(frozen=True)
class Scoring:
    reward: WeightedSum
    independent: Reward | None  # for validation only
    ramp_steps: int | None  # over which the weights move. Default: the whole run
    has_judge: bool
    run: Run

    def for_training(self, episodes: list[Episode], step: int) -> Rollout:
        steady = self.reward(_samples(episodes), HALFWAY)
        if not self.reward.final_weights:
            return self._rated(Rollout(episodes, _with_env_rewards(steady, episodes)), "rollout")
        progress = ramp(0.0, 1.0, step, self.ramp_steps or self.run.total_steps)
        self.run.record({f"reward_weight/{name}": weight for name, weight in self.reward.weights(progress).items()})
        scores = self.reward.weighed(steady.components, progress)
        rollout = Rollout(episodes, _with_env_rewards(scores, episodes), _with_env_rewards(steady, episodes))
        return self._rated(rollout, "rollout")

    def for_validation(self, episodes: list[Episode]) -> Rollout:
        samples = _samples(episodes)
        scores = _with_env_rewards(self.reward(samples, HALFWAY), episodes)
        independent = self.independent(samples) if self.independent else None
        return self._rated(Rollout(episodes, scores, independent=independent), "val")

    def _rated(self, rollout: Rollout, prefix: str) -> Rollout:
        """Without the episodes for which a judge gave no verdict that can be read."""
        totals = [scores.total for scores in (rollout.scores, rollout.independent) if scores]
        count = len(rollout.episodes)
        rows = [row for row in range(count) if not any(math.isnan(total[row]) for total in totals)]
        truncated = _truncated_verdicts(rollout)
        if not rows:
            raise InputError(
                f"None of the judge's {count} verdicts could be read, and {truncated} were cut short. See "
                "verdicts.jsonl; it must end with a rating such as [[7]]. Raise its judge_max_tokens, or choose "
                "another judge."
            )
        if self.has_judge:
            self.run.record({f"{prefix}/unreadable_verdicts": 1 - len(rows) / count})
            self.run.record({f"{prefix}/truncated_verdicts": truncated / count})
        return rollout.of_rows(rows)


def _truncated_verdicts(rollout: Rollout) -> int:
    """How many episodes have a verdict that judge_max_tokens ended."""
    every = (scores.components for scores in (rollout.scores, rollout.independent) if scores)
    flags = [values for components in every for name, values in components.items() if name.endswith(f"/{TRUNCATED}")]
    return sum(any(row) for row in zip(*flags, strict=True))


def _samples(episodes: Sequence[Episode]) -> list[Sample]:
    """A reward reads an episode's last reply."""
    return [Sample.of(episode.prompt, episode.turns[-1].text) for episode in episodes]


def _with_env_rewards(scores: Scores, episodes: Sequence[Episode]) -> Scores:
    pairs = zip(scores.total, episodes, strict=True)
    return replace(scores, total=[score + episode.env_reward for score, episode in pairs])
