"""`dsrlhf eval`: each model answers in turn, and the marker loads only after the last has gone."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dsrlhf.config.eval_section import EvalCommandSettings
from dsrlhf.data.conversations import Question, Reply
from dsrlhf.data.tables import read_rows, write_table
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.launch import start
from dsrlhf.engine.memory import free_memory
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.evaluation.answers import Answer, Markers, Task
from dsrlhf.evaluation.marking import compare, mark
from dsrlhf.evaluation.summary import Summary, summarise, write_results
from dsrlhf.files import remove_folder, writing
from dsrlhf.models.policy import Policy
from dsrlhf.models.saved import SavedModel
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rewards.programs import Programs
from dsrlhf.rollout.generator import LengthLimits
from dsrlhf.rollout.sampler import SamplingParams
from dsrlhf.rollout.start import connect_servers, start_generator
from dsrlhf.runs.console import Console


@dataclass(frozen=True)
class Evaluation:
    """Under a launcher, every rank makes the same calls."""

    settings: EvalCommandSettings
    task: Task
    programs: Programs
    out: Path
    console: Console
    trust_remote_code: bool = False

    def run(self, names: Sequence[str]) -> Summary:
        world, options, task = start(self.settings.engine.timeout_minutes), self.settings.eval, self.task
        variables = self.settings.data.chat_template_kwargs
        models = [SavedModel.find(name, self.trust_remote_code, variables) for name in names]
        for notice in dict.fromkeys(line for model in models for line in model.base.chat.template.idle_variables()):
            self.console.say(notice)
        limits = [
            LengthLimits.of(m.base, options.max_length, options.max_new_tokens, "eval.max_new_tokens") for m in models
        ]
        longest_reply = min(own.reply for own in limits)  # for all, or length would be unfair
        assembly = Assembly(options.parts(), self.programs, self.trust_remote_code, self.out)
        groups = {"rollout.tensor_model_parallel_size": self.settings.rollout.tensor_model_parallel_size}
        setup = EngineSetup.frozen(self.settings.engine, world, groups)
        answers = {
            model.name: self._answers(model, LengthLimits(own.total, longest_reply), setup)
            for model, own in zip(models, limits, strict=True)
        }

        with ExitStack() as engines:
            reward = assembly.start(
                options.parts(), world, partial(_engine, setup, engines), self.console.say, raw=True
            )
            markers = Markers(reward, assembly.judges.get("eval.judge"))
            self.console.say(f"Marking {sum(map(len, answers.values()))} responses with {options.parts()[0]}")
            answers = {name: mark(task, of_model, markers) for name, of_model in answers.items()}
            matches = compare(task, answers[names[0]], answers[names[1]], markers) if len(names) == 2 else []
        for judge in assembly.judges.values():
            for notice in judge.notices():
                self.console.say(notice)
        summary = summarise(task, options, task.identity, answers, matches)
        world.on_main(lambda: write_results(self.out, summary, answers, matches))
        return summary

    def _answers(self, model: SavedModel, limits: LengthLimits, setup: EngineSetup) -> list[Answer]:
        """They are kept, as a sampler may not repeat itself exactly, and a judge would then be paid again."""
        options, rollout, world = self.settings.eval, self.settings.rollout, setup.world
        decisive = [model.fingerprint, self.task.identity, limits, options.n, options.temperature, options.seed]
        decisive += [str(setup.dtype), rollout.name]
        decisive += [[key, getattr(rollout, key)] for key in rollout.changed("top_p", "top_k", "stop")]
        file = self.out / "answers" / f"{hashlib.sha256(json.dumps(decisive).encode()).hexdigest()[:16]}.parquet"
        if kept := world.on_main(
            lambda: [Answer.of_row(row.values) for row in read_rows([file])] if file.exists() else []
        ):
            self.console.say(f"{model.name}: its responses are in {file} already.")
            return kept
        answers = self._generate(model, limits, setup)
        free_memory()

        def keep() -> None:
            with writing(file):
                write_table(file, [answer.row() for answer in answers])

        world.on_main(keep)
        return answers

    def _generate(self, model: SavedModel, limits: LengthLimits, setup: EngineSetup) -> list[Answer]:
        world, console, source, merged = setup.world, self.console, model.base, self.out / ".merged"

        def merge() -> None:
            with writing(merged):
                remove_folder(merged)
                model.save(merged, setup.dtype)

        console.say(f"{model.name} answers {self.task.name}", bold=True)
        with ExitStack() as stack:
            if model.changes:
                if world.is_main:
                    stack.callback(remove_folder, merged)
                world.on_main(merge)
                variables = source.template_variables
                source = ModelSource(model.name, str(merged), self.trust_remote_code, template_variables=variables)
            rollout = self.settings.rollout.model_copy(update={"max_new_tokens": limits.reply})
            servers = connect_servers(rollout, source, limits.total, lora_rank=0, world=world)
            engine = _engine(setup, stack, partial(Policy, source))
            generator = start_generator(rollout, engine, servers, limits.total, self.out, stack.callback, console.say)

            def ask(questions: Sequence[Question]) -> list[Reply]:
                with console.progress("responses", len(questions)):
                    return generator.reply(questions, console.reach, SamplingParams.of(rollout))

            return self.task.answer(ask)


def _engine(setup: EngineSetup, stack: ExitStack, load: Any) -> Engine[Any]:
    engine = Engine(setup, load)
    stack.callback(engine.close)
    return engine
