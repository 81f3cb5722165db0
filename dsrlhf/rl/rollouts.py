"""Each step's scored episodes. Step n is sampled by the weights of step n - 1 - staleness.

With a staleness of 0 that happens when the step asks. With more, a second thread samples and scores later steps while
this one trains, and the schedule holds whichever side is faster. The thread has a process group of its own, and on
every rank it runs every job that was submitted, in order. So no collective waits for another's.
"""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dsrlhf.config.stages import PPOSettings
from dsrlhf.engine.engine import Engine
from dsrlhf.errors import DsrlhfError, InputError
from dsrlhf.models.policy import Policy
from dsrlhf.rewards.reward import Scores
from dsrlhf.rl.episode import Envs, EpisodeStart, group_starts
from dsrlhf.rl.partial import PartialRollouts
from dsrlhf.rl.playing import Interruptible, play
from dsrlhf.rl.scoring import Scoring
from dsrlhf.rl.token_rewards import length_penalties
from dsrlhf.rl.types import Episode, Prompts, Rollout
from dsrlhf.run.guard.events import Interventions
from dsrlhf.run.run import Run, StepLog
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.gap import GapCheck, Probe
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.sampler import SamplingParams
from dsrlhf.sampling.weight_sync import WeightSync

_CLOSING_SECONDS = 20  # after which a thread that still waits for a server is left behind


def training_seed(seed: int, attempt: int, step: int, batch: int) -> tuple[int, ...]:
    """After a rollback the attempt differs, or the same failure would come again. Validation has the even stream."""
    return seed, 1 + 2 * attempt, step + batch * 2**24


class _Cancelled(DsrlhfError):
    """It reaches every rank, as any error of ours does."""


@dataclass
class _StepJob:
    """One step's sampling."""

    step: int
    attempt: int
    version: int  # of the weights that sample it
    tokens: int | None  # that it may add to an episode, under partial rollouts
    log: StepLog = field(default_factory=StepLog)
    is_ahead: bool = False  # the thread's, which the rest is for
    load_weights: Callable[[], None] = lambda: None  # unless the trainer's thread has sent them
    expected: Tensor | None = (
        None  # by the probe. None for a version from a checkpoint, which the trainer no longer has
    )
    result: Future[Rollout] = field(default_factory=Future)
    is_cancelled: bool = False

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise _Cancelled

    def unless_cancelled(self) -> AbstractContextManager[None]:
        self.raise_if_cancelled()
        return nullcontext()


class RolloutQueue:
    """Methods are collective, unless they say otherwise."""

    def __init__(
        self,
        settings: PPOSettings,
        prompts: Prompts,
        generator: Generator,
        envs: Envs,
        scoring: Scoring,
        late_scoring: Scoring | None,
        actor: Engine[Policy],
        run: Run,
    ) -> None:
        """With staleness, `generator` and `scoring` are the thread's, and `late_scoring` adds what needs a device."""
        self._settings = settings.rollout
        self._algorithm = settings.algorithm
        self._reward_settings = settings.reward
        self._prompts = prompts.train
        self._order = prompts.order
        self._generator = generator
        self._weights = generator.weights
        self._envs = envs
        self._scoring = scoring
        self._late_scoring = late_scoring
        self._actor = actor
        self._run = run
        check_gap = GapCheck.of(settings.rollout, actor.setup.dtype)
        self._probe = Probe.on(prompts.train[0].tokens, generator.limits.total, check_gap)
        # Importance weights read the sampler's log-probs, in fp32 down to their last bits. Those would follow the
        # timing of the tools, which decides what shares a batch.
        self._timing_shows = bool(envs.user and not envs.user.settings.lockstep) and actor.setup.dtype == torch.float32
        self._timing_shows &= isinstance(generator.sampler, BuiltinSampler)
        self._params = replace(SamplingParams.of(settings.rollout), with_routing=bool(generator.sampler.routing))
        self._partial = PartialRollouts(generator, envs, prompts.train, self._params, lockstep=self._timing_shows)
        self._jobs: dict[int, _StepJob] = {}  # by step
        self._expected: dict[int, Tensor] = {}  # by version
        self._failure: BaseException | None = None  # of a job, which the later ones then share
        self._submitted: queue.SimpleQueue[_StepJob | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="dsrlhf-sampler", daemon=True)
        if self._settings.max_staleness:
            self._thread.start()

    def get(self, step: int, guard: Interventions) -> Rollout:
        """The episodes of that step (from 1). The actor has the weights of the one before, also after a rollback."""
        run = self._run
        self._partial.forget_before(step - 1)
        if self._settings.max_staleness:
            self._submit_from(step, guard)
            rollout = self._result_of(step)
        else:
            rollout = self._collect(_StepJob(step, run.attempt, step - 1, self._tokens(step, guard), run.log))
        return replace(rollout, policy_version=step - 1)

    def _tokens(self, step: int, guard: Interventions) -> int | None:
        """The last step finishes every episode. The guard lowers the staleness by letting each go further."""
        tokens = self._settings.partial_tokens
        return round(tokens / guard.staleness) if tokens and step < self._run.total_steps else None

    # One step's episodes.

    def _collect(self, job: _StepJob) -> Rollout:
        with self._partial.during(job.step):
            rollout = self._enough_batches(job)
        if self._settings.partial_tokens:
            job.log.record({"rollout/unfinished_prompts": self._partial.unfinished_groups})
        return rollout

    def _enough_batches(self, job: _StepJob) -> Rollout:
        rows = self._order.batch(job.step)
        first = self._batch(job, rows, 0, first_group=0)
        if not self._algorithm.filter_groups.enable:
            return first

        # DAPO's dynamic sampling: further batches, until enough groups have scores that differ.
        rollout = first
        batches = 1
        spare_rows = self._order.spare_batches(job.step)
        most_batches = self._algorithm.filter_groups.max_num_gen_batches or 0
        while len(self._differing_groups(rollout)) < len(rows) and batches < most_batches:
            first_group = 1 + max(episode.group for episode in rollout.episodes + rollout.failed)
            rollout = rollout.followed_by(self._batch(job, next(spare_rows), batches, first_group))
            batches += 1
        groups = self._differing_groups(rollout)
        if not self._settings.partial_tokens:  # with them, the surplus may be a step's own prompts, which took longer
            groups = groups[: max(len(rows), first.group_count)]
        job.log.record({"train/num_gen_batches": batches, "rollout/kept_prompts": len(groups)})
        kept = [row for group in groups for row in group]
        # With none, the step goes on as it would without the filter. If that lasts, the guard pauses the run.
        return replace(rollout, kept=kept or list(range(len(first.episodes))))

    def _batch(self, job: _StepJob, rows: list[int], number: int, first_group: int) -> Rollout:
        seed = training_seed(self._order.seed, job.attempt, job.step, number)
        prompts = [self._prompts[row] for row in rows]
        n = self._settings.n
        starts = group_starts(prompts, n, self._params, seed, job.version)
        # A signal cuts generation short, which can take longer than a scheduler's grace period.
        interruptible: Interruptible = job.unless_cancelled if job.is_ahead else self._run.signals.interruptible

        with job.log.timed("gen"), ExitStack() as awake:
            if not job.is_ahead:
                with job.log.timed("sync"):
                    awake.enter_context(self._generator.awake())
            if self._settings.partial_tokens or self._partial.unfinished_groups:
                starts, episodes = self._partial.play(starts, rows, job.tokens, interruptible)
            else:
                episodes = play(self._generator, self._envs, starts, interruptible, self._rescored)
            self._envs.require_working(episodes)
            greedy = self._greedy(starts, interruptible) if "greedy_scores" in self._algorithm.estimator.needs else []
        episodes, greedy = (
            [replace(episode, group=first_group + episode.group) for episode in each] for each in (episodes, greedy)
        )
        with job.log.timed("reward"):
            return self._scored(job, episodes, greedy)

    def _greedy(self, starts: list[EpisodeStart], interruptible: Interruptible) -> list[Episode]:
        """One for each group."""
        of_groups = {start.group: start for start in starts}.values()
        params = replace(self._params, temperature=0, with_routing=False)
        greedy = [replace(each, params=params, seed=each.task_seed) for each in of_groups]
        episodes = play(self._generator, self._envs, greedy, interruptible)
        self._envs.require_working(episodes)
        return episodes

    def _rescored(self, episode: Episode) -> Episode:
        """A stale episode gets log-probs whose rounding depends on no other."""
        sampler = self._generator.sampler
        if not (self._settings.max_staleness and self._timing_shows and isinstance(sampler, BuiltinSampler)):
            return episode
        sequences = [
            sequence.with_per_token(sampler_log_probs=sampler.log_probs_alone(sequence, self._settings.temperature))
            for sequence in episode.sequences
        ]
        return replace(episode, sequences=sequences)

    def _scored(self, job: _StepJob, episodes: list[Episode], greedy: list[Episode]) -> Rollout:
        score = partial(self._scoring.for_training, step=job.step, log=job.log)
        if not greedy:
            return score(episodes)
        baselines = score(greedy)
        row_of = {episode.group: row for row, episode in enumerate(baselines.episodes)}
        # A greedy episode may have failed or got no verdict, and its group then has no baseline.
        rollout = score([episode for episode in episodes if episode.group in row_of])
        rows = [row_of[episode.group] for episode in rollout.episodes]
        return replace(rollout, greedy=baselines.scores.of_rows(rows))

    def _differing_groups(self, rollout: Rollout) -> list[list[int]]:
        """The rows of each group whose episodes are not all alike in `filter_groups.metric`."""
        metric = self._algorithm.filter_groups.metric
        values = rollout.scores.total
        if metric == "reward":
            penalties = length_penalties(rollout, self._reward_settings, self._settings.max_new_tokens).tolist()
            values = [score - penalty for score, penalty in zip(values, penalties, strict=True)]
        elif metric != "score":
            values = [_part(rollout.scores, row, metric) for row in range(len(values))]
        groups: dict[int, list[int]] = defaultdict(list)
        for row, episode in enumerate(rollout.episodes):
            groups[episode.group].append(row)
        return [rows for rows in groups.values() if len({values[row] for row in rows}) > 1]

    # Working ahead.

    def _submit_from(self, step: int, guard: Interventions) -> None:
        """Keeps the actor's weights as a version, and has the thread work on this step and the next few."""
        staleness = int(self._settings.max_staleness * guard.staleness)
        run = self._run
        weights = self._weights
        with run.timed("sync"):
            weights.keep(step - 1)
            self._expected[step - 1] = self._probe.expected(self._actor)
        steps = range(step, min(step + staleness, run.total_steps) + 1)
        # Early in a run, or after a change of settings, the scheduled version does not exist. The next one serves.
        schedule = {later: min(v for v in weights.versions if v >= later - 1 - staleness) for later in steps}
        jobs = self._jobs.values()
        if any((job.version, job.tokens) != (schedule.get(job.step), self._tokens(job.step, guard)) for job in jobs):
            self._cancel()
        sent = None
        for later, version in [(later, version) for later, version in schedule.items() if later not in self._jobs]:
            job = _StepJob(later, run.attempt, version, self._tokens(later, guard), is_ahead=True)
            job.expected = self._expected.get(version)
            if isinstance(weights, WeightSync):
                job.load_weights = partial(weights.send_kept, weights.versions[version], self._generator.world)
            elif version != sent:
                self._wait_for(list(self._jobs.values()))
                with run.timed("sync"):
                    weights.send_version(sent := version)
            self._jobs[later] = job
            self._submitted.put(job)
        weights.drop(version for version in weights.versions if version < schedule[step])
        self._expected = {version: table for version, table in self._expected.items() if version in weights.versions}

    def _wait_for(self, jobs: list[_StepJob]) -> None:
        run = self._run

        def wait_for_jobs() -> None:
            with run.signals.interruptible():
                for job in jobs:
                    job.result.result()

        with run.timed("wait_for_sampler"):
            run.world.on_each(wait_for_jobs)

    def _result_of(self, step: int) -> Rollout:
        run = self._run
        job = self._jobs[step]
        self._wait_for([job])
        del self._jobs[step]
        rollout = job.result.result()
        if self._late_scoring:
            with run.timed("reward_model"):
                rollout = self._late_scoring.completed(rollout, step, run.log)
        run.record(job.log.metrics | job.log.timings)
        return rollout

    def _work(self) -> None:
        if (device := self._actor.world.device).type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own
        world = self._generator.world
        idle_since = None
        while job := self._submitted.get():
            job.log.record({"timing_s/wait_for_trainer": time.monotonic() - idle_since if idle_since else 0.0})
            try:
                world.on_each(job.raise_if_cancelled)
                if self._failure:  # a server that is down would take as long again to say so
                    raise self._failure
                with job.log.timed("gen"):
                    job.load_weights()
                    if job.expected is not None:
                        job.log.record({"rollout/probe_gap": self._probe.check(self._generator, job.expected)})
                job.result.set_result(self._collect(job))
            except BaseException as error:
                if not isinstance(error, _Cancelled):
                    self._failure = error
                job.result.set_exception(error)
            idle_since = time.monotonic()

    def wait_until_idle(self) -> None:
        """Then the trainer's thread may use the sampler, as each later job is sent its own weights."""
        if self._settings.max_staleness:
            wait([job.result for job in self._jobs.values()])
            self._run.world.gather(None)

    def _cancel(self) -> None:
        for job in self._jobs.values():
            job.is_cancelled = True
        self.wait_until_idle()
        self._jobs.clear()
        self._failure = None

    def close(self) -> None:
        """Not collective."""
        for job in self._jobs.values():
            job.is_cancelled = True
        if self._thread.is_alive():
            self._submitted.put(None)
            self._thread.join(_CLOSING_SECONDS)
        self._partial.close()

    # Its state in a checkpoint. Seeds follow from the step, so that is only the weights that sample later steps,
    # and the replies of unfinished groups.

    def save_files(self, checkpoint: Path, step: int) -> list[Path]:
        world = self._run.world
        unfinished = world.on_main(lambda: self._partial.save_files(checkpoint, step))
        versions = [v for v in self._weights.versions if step - self._settings.max_staleness <= v < step]
        return self._weights.save_into(checkpoint, versions) + (unfinished if world.is_main else [])

    def load_files(self, checkpoint: Path) -> None:
        """After a rollback, that drops the episodes of the abandoned weights."""
        if self._settings.max_staleness:
            self._cancel()
            self._expected.clear()
            self._weights.restore_from(checkpoint)
            if not self._weights.versions and any(checkpoint.glob("sampler/*/version_*")):
                self._run.console.say(
                    "The checkpoint's earlier weights are for another sampler or rollout.weight_sync, so the next "
                    "steps are sampled with the current ones."
                )
        self._partial.load_files(checkpoint)


def _part(scores: Scores, row: int, metric: str) -> float:
    parts = {name: value for name, values in scores.components.items() if (value := values[row]) is not None}
    for name in (metric, f"function/{metric}", f"rule/{metric}"):
        if name in parts:
            return parts[name]
    if metric == "acc" and not any(name.startswith("function/") for name in parts):
        return scores.total[row]  # verl's name for a score that comes as a bare number
    raise InputError(
        f"algorithm.filter_groups.metric={metric}, which the reward does not give for every response. "
        f"Choose among: {', '.join(['score', 'reward', *parts])}."
    )
