"""Held-out prompts. Every validation makes the same draws, so a change in its score is a change in the policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dsrlhf.config.rollout_section import RolloutSettings
from dsrlhf.data.examples import Prompt
from dsrlhf.envs.single_turn import SingleTurn
from dsrlhf.rl.episodes import VALIDATION_STREAM, play_episodes
from dsrlhf.rl.metrics import response_rows, validation_metrics
from dsrlhf.rl.scoring import Scoring
from dsrlhf.rl.types import Rollout
from dsrlhf.rollout.generator import Generator
from dsrlhf.rollout.sampler import SamplingParams
from dsrlhf.runs.run import Run

_SHOWN = 6  # prompts


@dataclass
class Validation:
    prompts: Sequence[Prompt]
    generator: Generator
    scoring: Scoring
    settings: RolloutSettings
    seed: int
    run: Run
    _to_show: dict[int, Rollout] = field(default_factory=dict)  # the first and the last, by step

    def __call__(self, step: int) -> dict[str, float]:
        n = self.settings.val_n
        envs = [SingleTurn(prompt) for prompt in self.prompts for _ in range(n)]
        groups = [index // n for index in range(len(envs))]
        params = SamplingParams.for_validation(self.settings)
        self.generator.sync()
        episodes = play_episodes(self.generator, envs, groups, params, (self.seed, VALIDATION_STREAM, 0), step)
        self.generator.sleep()
        rollout = self.scoring.for_validation(episodes)
        self.run.save_responses("validation", step, response_rows(rollout))
        if step in (0, self.run.total_steps):
            self._to_show[step] = rollout
        return validation_metrics(rollout)

    def show_replies(self) -> None:
        if len(self._to_show) < 2 or self.run.ending:
            return
        before, after = (_first_replies(self._to_show[step]) for step in sorted(self._to_show))
        say = self.run.console.say
        say("\nHeld-out prompts, before and after PPO, with their scores", bold=True)
        for group in [group for group in before if group in after][:_SHOWN]:
            say(f"  {_one_line(self.prompts[group].conversation.last_user_text)}")
            say(f"    before {before[group]}")
            say(f"    after  {after[group]}")


def _first_replies(rollout: Rollout) -> dict[int, str]:
    """Each group's first, after its score."""
    replies: dict[int, str] = {}
    for episode, score in zip(rollout.episodes, rollout.scores.total, strict=True):
        replies.setdefault(episode.group, f"{score:+.2f}  {_one_line(episode.turns[-1].text)}")
    return replies


def _one_line(text: str) -> str:
    flat = " ".join(text.split())
    return flat if len(flat) <= 160 else f"{flat[:157]}..."
