"""`dsrlhf eval`: the models generate one at a time, and the scorer loads after the last one is unloaded."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dsrlhf.config.eval import EvalCommandSettings
from dsrlhf.data.conversations import Question
from dsrlhf.data.fingerprint import contents_digest, forget_work, is_intact, result_name, seal, unfinished_work
from dsrlhf.data.tables import read_rows, write_table
from dsrlhf.data.user_fingerprint import imports_digest
from dsrlhf.engine.launch import start
from dsrlhf.engine.memory import free_memory
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.eval.answers import Answer, Match, Reply, Scorers, Task
from dsrlhf.eval.asking import frozen_engine, loaded_generator, replies_to
from dsrlhf.eval.offline import scorer_identity
from dsrlhf.eval.scoring import compare, score_answers
from dsrlhf.eval.summary import Summary, summarise, write_results
from dsrlhf.files import remove_folder, writing
from dsrlhf.models.saved import SavedModel
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rewards.functions import RewardFunctions
from dsrlhf.run.console import Console
from dsrlhf.run.resolver import ModelResolver
from dsrlhf.sampling.generator import LengthLimits
from dsrlhf.sampling.sampler import SamplingParams
from dsrlhf.sampling.sglang_server import match_servers_nccl


@dataclass(frozen=True)
class Evaluation:
    """Under a launcher, every rank makes the same calls."""

    settings: EvalCommandSettings
    task: Task
    reward_fns: RewardFunctions
    out: Path
    console: Console
    trust_remote_code: bool = False
    envs: UserEnvs | None = None

    def run(self, names: Sequence[str]) -> Summary:
        match_servers_nccl(self.settings.rollout)
        world = start(self.settings.engine.timeout_minutes)
        options = self.settings.eval
        models = self._find_models(names)
        limits = self._length_limits(models)
        parts = self.settings.parts()
        groups = {"rollout.tensor_model_parallel_size": self.settings.rollout.tensor_model_parallel_size}
        setup = EngineSetup.frozen(self.settings.engine, world, groups)
        with ExitStack() as merges:
            resolver = ModelResolver(setup, merges, self.trust_remote_code, self.out)
            assembly = Assembly(parts, self.reward_fns, resolver.source, self.out)
            answers = {model.name: self._answers(model, own, setup) for model, own in zip(models, limits, strict=True)}
            answers, matches = self._score(answers, assembly, setup)
        summary = summarise(self.task, parts, options.n, self._identity(limits[0].reply), answers, matches)
        world.on_main(lambda: write_results(self.out, summary, self.task, answers, matches))
        world.on_main(partial(forget_work, self.out))
        return summary

    def _identity(self, reply_limit: int) -> str:
        """Of how the models are measured. A report ranks evaluations together only if they agree in it."""
        settings = self.settings
        scoring = scorer_identity(settings.parts(), self.reward_fns, self.trust_remote_code)
        rollout = settings.rollout
        sampling = [reply_limit, settings.eval.n, settings.eval.temperature, rollout.top_k, rollout.top_p, rollout.stop]
        return result_name(self.task.identity, scoring, sampling, settings.env.model_dump_json())

    def _find_models(self, names: Sequence[str]) -> list[SavedModel]:
        variables = self.settings.data.chat_template_kwargs
        models = [SavedModel.find(name, self.trust_remote_code, variables) for name in names]
        for notice in dict.fromkeys(line for model in models for line in model.base.chat.template.idle_variables()):
            self.console.say(notice)
        return models

    def _length_limits(self, models: Sequence[SavedModel]) -> list[LengthLimits]:
        """All get the same limit on a reply, so that the comparison is fair."""
        options = self.settings.eval
        limits = [
            LengthLimits.of(model.base, options.max_length, options.max_new_tokens, "eval.max_new_tokens")
            for model in models
        ]
        max_reply = min(own.reply for own in limits)
        return [LengthLimits(own.total, max_reply) for own in limits]

    def _score(
        self, answers: dict[str, list[Answer]], assembly: Assembly, setup: EngineSetup
    ) -> tuple[dict[str, list[Answer]], dict[str, list[Match]]]:
        parts = self.settings.parts()
        options = self.settings.eval
        with ExitStack() as engines:
            make_engine = partial(frozen_engine, setup, engines, self.console)
            # The weights of `reward.*` are meant for standardised scores, as in training.
            reward = assembly.start(parts, setup.world, make_engine, self.console.say, raw=options.is_set)
            scorers = Scorers(reward, assembly.judges.get("eval.judge"), options.judge_mode == "score")
            for part in parts:
                self.console.say(f"Scoring {sum(map(len, answers.values()))} responses with {part}")
            scored = {name: score_answers(self.task, of_model, scorers) for name, of_model in answers.items()}
            first, *others = scored
            matches = {name: compare(self.task, scored[first], scored[name], scorers) for name in others}
        for judge in assembly.judges.values():
            for notice in judge.notices():
                self.console.say(notice)
        return scored, matches

    def _answers(self, model: SavedModel, limits: LengthLimits, setup: EngineSetup) -> list[Answer]:
        """Cached on disk: sampling may not be deterministic, and new responses would cost new calls to a judge."""
        file = self._cache_file(model, limits, setup)

        def read_cache() -> list[Answer]:
            return [Answer.of_row(row.values) for row in read_rows([file])] if is_intact(file) else []

        is_reusable = not self.reward_fns.reads_sampling
        if is_reusable and (cached := setup.world.on_main(read_cache)):
            self.console.say(f"{model.name}: reusing the responses in {file}.")
            return cached
        answers = self._generate(model, limits, setup)
        free_memory()

        def write_cache() -> None:
            with writing(file):
                write_table(file, [answer.row() for answer in answers])
            seal(file)

        if is_reusable:
            setup.world.on_main(write_cache)
        return answers

    def _cache_file(self, model: SavedModel, limits: LengthLimits, setup: EngineSetup) -> Path:
        """Named by a digest of everything that determines the responses."""
        options = self.settings.eval
        rollout = self.settings.rollout
        inputs = [model.fingerprint, self.task.identity, limits, options.n, options.temperature, options.seed]
        inputs += [setup.dtype, rollout.name, rollout.engine_kwargs, SamplingParams.of(rollout)]
        if self.envs:  # its tools may answer otherwise at any time
            env = self.settings.env
            code = [(contents_digest(files), imports_digest(files)) for files in env.files().values()]
            inputs += [env.model_dump(), code, setup.world.on_main(partial(unfinished_work, self.out))]
        return self.out / "answers" / f"{result_name(*inputs)}.parquet"

    def _generate(self, model: SavedModel, limits: LengthLimits, setup: EngineSetup) -> list[Answer]:
        console = self.console
        rollout = self.settings.rollout
        console.say(f"Generating with {model.name} on {self.task.name}", bold=True)
        scratch = self.out / ".dsrlhf-scratch"
        with ExitStack() as stack:
            if setup.world.is_main:
                stack.callback(remove_folder, scratch)
            generator, envs = stack.enter_context(
                loaded_generator(model, rollout, self.envs, limits, setup, scratch, console)
            )

            def ask_with_progress(questions: list[Question]) -> list[Reply]:
                with console.progress("responses", len(questions)):
                    return replies_to(generator, envs, SamplingParams.of(rollout), questions, console.reach)

            return self.task.answer(ask_with_progress)
