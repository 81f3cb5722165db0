"""Held-out prompts. Every validation makes the same draws, so a change in its score is a change in the policy."""

from dataclasses import dataclass, field

from dsrlhf.config.rollout import RolloutSettings
from dsrlhf.data.examples import Prompt
from dsrlhf.engine.engine import Engine
from dsrlhf.models.policy import Policy
from dsrlhf.rl.episode import Envs, group_starts
from dsrlhf.rl.log_probs import infer_log_probs
from dsrlhf.rl.metrics import episode_metrics, response_rows, validation_metrics
from dsrlhf.rl.playing import play
from dsrlhf.rl.scoring import Scoring
from dsrlhf.rl.teacher import Teacher
from dsrlhf.rl.types import Rollout
from dsrlhf.run.run import Run
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.sampler import SamplingParams

_SHOWN = 6  # prompts
_STREAM = 2  # the second number of its seeds. Training's are odd


@dataclass
class Validation:
    prompts: list[Prompt]
    generator: Generator
    envs: Envs
    scoring: Scoring
    settings: RolloutSettings
    seed: int
    actor: Engine[Policy]
    teacher: Teacher | None
    run: Run
    _to_show: dict[int, Rollout] = field(default_factory=dict)  # the first and the last, by step

    def __call__(self, step: int) -> dict[str, float]:
        params = SamplingParams.for_validation(self.settings)
        starts = group_starts(self.prompts, self.settings.val_n, params, (self.seed, _STREAM, 0), step)
        with self.generator.awake():
            episodes = play(self.generator, self.envs, starts)
        self.envs.require_working(episodes)
        rollout = self.scoring.for_validation(episodes, self.run.log, step)
        self.run.save_responses("validation", step, response_rows(rollout, has_env=bool(self.envs.user)))
        if failed := rollout.failed:
            self.run.console.say(
                f"{len(failed)} of {len(episodes)} validation episodes failed, and count as no better than the worst. "
                f"The first: {_one_line(failed[0].error)}"
            )
        if step in (0, self.run.total_steps):
            self._to_show[step] = rollout
        of_episodes = episode_metrics(rollout) if self.envs.user else {}
        metrics = validation_metrics(rollout, self.scoring.gives_scores) | self._teacher_metrics(rollout)
        return metrics | {f"val/{name}": value for name, value in of_episodes.items()}

    def _teacher_metrics(self, rollout: Rollout) -> dict[str, float]:
        if self.teacher is None:
            return {}
        student = infer_log_probs(self.actor, rollout.sequences, self.settings.temperature)
        return {"val/teacher_kl_per_token": (student - self.teacher.log_probs(rollout)).mean().item()}

    def show_replies(self) -> None:
        if len(self._to_show) < 2 or self.run.ending or not self.scoring.gives_scores:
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
        replies.setdefault(episode.group, f"{score:+.2f}  {_one_line(episode.response)}")
    return replies


def _one_line(text: str) -> str:
    flat = " ".join(text.split())
    return flat if len(flat) <= 160 else f"{flat[:157]}..."
