"""The `eval.*` evaluation during training: of the starting model, and then of each later one against it."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dsrlhf.config.eval import TrainingEvalSettings
from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.fingerprint import is_intact, seal
from dsrlhf.engine.engine import Engine
from dsrlhf.errors import JudgeUnavailable, first_line
from dsrlhf.eval.answers import Answer, Scorers
from dsrlhf.eval.asking import replies_to
from dsrlhf.eval.scoring import compare, load_task, score_answers
from dsrlhf.eval.summary import Summary, conclusion, read_answers, summarise, write_results
from dsrlhf.models.policy import Policy
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rl.episode import Envs
from dsrlhf.run.guard.events import Event
from dsrlhf.run.loop import Evaluate
from dsrlhf.sampling.generator import Generator, LengthLimits
from dsrlhf.sampling.sampler import SamplingParams
from dsrlhf.train.stage import Stage

_START = "the starting model"
_INCIDENTAL = {"enabled", "every_steps", "every_epochs", "files", "concurrency"}
_INCIDENTAL |= {"judge_url", "judge_retries", "judge_concurrency"}
# Stored evaluations are known by these. Any other option counts only off its default, so that adding one keeps them.
_FIRST_OPTIONS = (
    "model rule function judge judge_prompt judge_max_tokens judge_temperature judge_cache label input probability "
    "threshold patterns sources signed_sources free_length workers timeout_seconds mt_bench limit n temperature "
    "max_new_tokens max_length seed"
).split()


class Evaluator:
    def __init__(
        self, options: TrainingEvalSettings, stage: Stage, generator: Generator, envs: Envs, stop: Sequence[str] = ()
    ) -> None:
        assert stage.inputs.task
        self._options = options
        self._run = stage.run
        self._task = stage.inputs.task
        self._reply = partial(replies_to, generator, envs, SamplingParams(stop=tuple(stop)))
        settings = stage.settings
        parts = options.parts()
        reward_fns = stage.inputs.reward_fns.of(parts)
        self._can_rescore = not reward_fns.reads_sampling
        if envs.user:  # only it knows which columns it reads
            variables = settings.data.chat_template_kwargs
            self._task = load_task(
                options, reward_fns, variables, stage.data.image_rules, envs.user, convention=settings.data.convention
            )
            envs.user.takes_snapshots |= reward_fns.reads_environments
        assembly = Assembly(parts, stage.inputs.reward_fns, stage.models.resolver.source, settings.output_dir)
        reward = assembly.start(
            parts, stage.run.world, partial(stage.models.engine, role="eval"), stage.run.console.say, raw=True
        )
        self._scorers = Scorers(reward, assembly.judges.get("eval.judge"), options.judge_mode == "score")
        self._first: list[Answer] | None = None  # the starting model's
        changed = options.model_dump(exclude=_INCIDENTAL, exclude_defaults=True)
        decisive = {name: getattr(options, name) for name in _FIRST_OPTIONS} | changed
        self._identity = hashlib.sha256(
            json.dumps([self._task.identity, generator.limits, decisive, *stop]).encode()
        ).hexdigest()

    def when_due(self, order: BatchOrder) -> Evaluate:
        steps = self._options.every_steps
        epochs = self._options.every_epochs

        def is_due(step: int, is_last: bool) -> bool:
            ends_epochs = epochs and order.epochs_after(step) // epochs > order.epochs_after(step - 1) // epochs
            return bool(is_last or ends_epochs or (steps and step % steps == 0))

        def evaluate(step: int, is_last: bool) -> dict[str, float]:
            if step == 0:
                return self._evaluate(0, is_last).metrics("eval_start")
            try:
                return self._evaluate(step, is_last).metrics("eval")
            except JudgeUnavailable as error:  # raised on every rank, and not worth the run
                event = Event(step, "warn", f"No evaluation: {first_line(error)}", self._run.attempt)
                self._run.world.on_main(lambda: self._run.log_event(event))
                return {}

        return Evaluate(is_due, evaluate)

    def _folder(self, step: int) -> Path:
        return self._run.folder.path / "eval" / f"step_{step:06}"

    def _at_start(self) -> list[Answer]:
        """Empty if the evaluation has been changed since, or its files have."""
        responses = self._folder(0) / "responses.parquet"
        summary = Summary.read(self._folder(0))
        is_same = summary and summary.identity == self._identity and is_intact(responses, if_unsealed=True)
        return read_answers(self._folder(0))[_START] if is_same else []

    def _evaluate(self, step: int, is_last: bool) -> Summary:
        world = self._run.world
        task = self._task
        latest = score_answers(task, task.answer(self._reply), self._scorers)
        if self._first is None:
            self._first = world.on_main(self._at_start) if step else latest
            if step and self._can_rescore:  # after a resume the scorer may be another, under the same name
                self._first = score_answers(task, self._first, self._scorers)
        first = self._first if step else []
        name = f"the model of step {step}" if step else _START
        answers = ({_START: first} if first else {}) | {name: latest}
        matches = {name: compare(task, first, latest, self._scorers)} if first else {}
        summary = summarise(task, self._options.parts(), self._options.n, self._identity, answers, matches)
        world.on_main(lambda: write_results(self._folder(step), summary, task, answers, matches))
        if not step:
            world.on_main(lambda: seal(self._folder(0) / "responses.parquet"))
        said = conclusion(summary)
        self._run.console.say("\n  ".join([f"Evaluation: {said.headline}", *(said.details if is_last else [])]))
        return summary


def evaluator_for(options: TrainingEvalSettings, stage: Stage, engine: Engine[Policy]) -> Evaluator | None:
    """For a stage that has no sampler of its own."""
    if not options.parts():
        return None
    limits = LengthLimits.of(stage.source, options.max_length, options.max_new_tokens, "eval.max_new_tokens")
    generator = Generator.builtin(engine, limits, stage.run.console.say)
    return Evaluator(options, stage, generator, Envs(stage.source.chat, limits))
