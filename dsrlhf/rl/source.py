"""The episode source that generates when it is asked to, from the actor's current weights."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from dsrlhf.config.algorithm_section import AlgorithmSettings
from dsrlhf.config.rollout_section import RolloutSettings
from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.examples import Prompt
from dsrlhf.envs.single_turn import SingleTurn
from dsrlhf.rl.episodes import play_episodes, training_stream
from dsrlhf.rl.scoring import Scoring
from dsrlhf.rl.types import Episode, Rollout
from dsrlhf.rollout.generator import Generator
from dsrlhf.rollout.sampler import SamplingParams
from dsrlhf.runs.run import Run

_MOST_STEPS = 2**24  # keeps the seeds of a step's further batches apart from those of other steps' first


@dataclass
class OnDemandSource:
    prompts: Sequence[Prompt]
    order: BatchOrder
    generator: Generator
    scoring: Scoring
    settings: RolloutSettings
    algorithm: AlgorithmSettings
    run: Run
    _version: int = 0

    def take_weights(self, version: int) -> None:
        """They are streamed to the sampler before each batch, as it sleeps in between."""
        self._version = version

    def rollout(self, step: int) -> Rollout:
        rows = self.order.batch(step)
        first = self._batch(rows, step, batch_number=0)
        return self._filled_up(first, len(rows), step) if self.algorithm.filter_groups.enable else first

    def _filled_up(self, first: Rollout, wanted: int, step: int) -> Rollout:
        """DAPO's dynamic sampling: further batches, until that many groups have scores that differ."""
        rollout = first
        batches = 1
        spare_rows = self.order.spare_batches(step)
        most_batches = self.algorithm.filter_groups.max_num_gen_batches or 0
        while len(_differing_groups(rollout)) < wanted and batches < most_batches:
            rollout = rollout.followed_by(self._batch(next(spare_rows), step, batches))
            batches += 1
        groups = _differing_groups(rollout)[:wanted]
        self.run.record({"train/num_gen_batches": batches, "rollout/kept_prompts": len(groups)})
        kept = [row for group in groups for row in group]
        # With none, the step goes on as it would without the filter. If that lasts, the guard pauses the run.
        return replace(rollout, kept=kept or list(range(len(first.episodes))))

    def _batch(self, rows: Sequence[int], step: int, batch_number: int) -> Rollout:
        run, n = self.run, self.settings.n
        prompts = [self.prompts[row] for row in rows]
        envs = [SingleTurn(prompt) for prompt in prompts for _ in range(n)]
        first_group = batch_number * self.order.size(step)
        groups = [first_group + index // n for index in range(len(envs))]
        seed = (self.order.seed, training_stream(run.attempt), step + batch_number * _MOST_STEPS)
        # A signal cuts generation short, which can take longer than a scheduler's grace period. But a rank that left
        # a tensor-parallel group would leave the others waiting.
        interruptible = run.signals.interruptible if self.settings.tensor_model_parallel_size == 1 else nullcontext
        params = SamplingParams.of(self.settings)
        play = partial(play_episodes, self.generator, seed=seed, policy_version=self._version)
        greedy: list[Episode] = []
        with run.timed("gen"):
            with run.timed("sync"):
                self.generator.sync()
            episodes = play(envs, groups, params, while_generating=interruptible)
            if "greedy_scores" in self.algorithm.estimator.needs:
                once_each = [SingleTurn(prompt) for prompt in prompts]
                greedy = play(once_each, groups[::n], replace(params, temperature=0), while_generating=interruptible)
            self.generator.sleep()
        with run.timed("reward"):
            return self._scored(episodes, greedy, step)

    def _scored(self, episodes: list[Episode], greedy: list[Episode], step: int) -> Rollout:
        if not greedy:
            return self.scoring.for_training(episodes, step)
        baselines = self.scoring.for_training(greedy, step)
        row_of = {episode.group: row for row, episode in enumerate(baselines.episodes)}
        # A judge may have given a greedy response no verdict, and its group then has no baseline.
        rollout = self.scoring.for_training([episode for episode in episodes if episode.group in row_of], step)
        rows = [row_of[episode.group] for episode in rollout.episodes]
        return replace(rollout, greedy=baselines.scores.of_rows(rows))


def _differing_groups(rollout: Rollout) -> list[list[int]]:
    """The rows of each group whose episodes do not all score alike."""
    groups: dict[int, list[int]] = defaultdict(list)
    for row, episode in enumerate(rollout.episodes):
        groups[episode.group].append(row)
    return [rows for rows in groups.values() if len({rollout.scores.total[row] for row in rows}) > 1]
