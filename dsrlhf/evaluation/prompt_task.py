"""A file of prompts as a task, marked by a rule, a reward model, a function or a judge."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from dsrlhf.config.eval_section import EvalSettings
from dsrlhf.data.conversations import CONVERSATION_COLUMNS, Message, Question, parse_conversation, with_variable_columns
from dsrlhf.data.importing import direct
from dsrlhf.data.importing.cells import Choices
from dsrlhf.data.importing.sources import find_sources, shown
from dsrlhf.data.tables import Row, column_names, read_rows
from dsrlhf.errors import InputError
from dsrlhf.evaluation.answers import Answer, Ask, Markers, evenly
from dsrlhf.rewards.programs import Programs
from dsrlhf.rewards.reward import Sample
from dsrlhf.rewards.rules import RuleReward, ends_in_right_number
from dsrlhf.rewards.verdicts import PAIR_PROMPT, as_text, filled


class PromptTask:
    def __init__(self, settings: EvalSettings, programs: Programs, variables: Collection[str]) -> None:
        """Every row is checked here."""
        self._settings, self._programs = settings, programs
        self._variables = variables
        self.notes: list[str] = []
        sources = find_sources(settings.files, "eval.files", "test", self.notes.append)
        self.name = ", ".join(map(shown, sources))
        with TemporaryDirectory() as scratch:
            files = [source for source in sources if isinstance(source, Path)]
            if files != sources or not all(
                direct.is_ready(file, Choices("prompt"), programs.columns) for file in files
            ):
                files = [Path(scratch, "prompts.parquet")]
                self.notes.append(direct.convert(sources, Choices("prompt"), files[0])[0])
            for file in files:
                programs.check_columns(self.name, column_names(file))
            columns = {"prompt", "data_source", *CONVERSATION_COLUMNS, *variables, *programs.columns}
            rows = list(enumerate(read_rows(files, columns), start=1))
        if not rows:
            raise InputError(f"eval.files: {self.name} has no rows.")
        self._samples = {number: self._checked(number, row) for number, row in evenly(rows, settings.limit)}
        self._copies: dict[int, list[int]] = {}  # by a prompt's first row; a repeat is no new evidence
        firsts: dict[str, int] = {}
        for number, sample in self._samples.items():
            self._copies.setdefault(firsts.setdefault(repr(sample), number), []).append(number)
        self.identity = hashlib.sha256(repr(self._samples).encode()).hexdigest()

    def _checked(self, number: int, row: Row) -> Sample:
        try:
            self._programs.check_row(row.values)
            conversation = parse_conversation(with_variable_columns(row.values, self._variables), "prompt", "user")
        except InputError as error:
            raise InputError(f"{self.name}, row {number}: {error}") from None
        return Sample(conversation, "", row.values)

    def answer(self, ask: Ask) -> list[Answer]:
        settings, samples = self._settings, self._samples
        temperature = float(settings.n > 1) if settings.temperature is None else settings.temperature
        places = [
            (first, index, (settings.seed, 0, *draw))
            for first, rows in self._copies.items()
            for index, draw in enumerate(product(rows, range(settings.n)))
        ]
        replies = ask([Question(samples[n].prompt, temperature, seed) for n, _, seed in places])
        sources = {n: None if (name := s.columns.get("data_source")) is None else str(name) for n, s in samples.items()}
        return [
            Answer(n, index, 1, sources[n], samples[n].prompt.last_user_text, *reply)
            for (n, index, _), reply in zip(places, replies, strict=True)
        ]

    def mark(self, answers: Sequence[Answer], markers: Markers) -> list[Answer]:
        samples = [
            replace(self._samples[answer.prompt_id], response=answer.response or "", reply_start=answer.reply_start)
            for answer in answers
        ]
        scores = markers.reward(samples)
        verdicts = markers.judge.rating_replies(samples, ask=False) if markers.judge else [None] * len(samples)
        marked = []
        for index, (answer, sample) in enumerate(zip(answers, samples, strict=True)):
            parts = {f"reward/{name}": values[index] for name, values in scores.components.items() if "/" in name}
            score = None if math.isnan(scores.total[index]) else scores.total[index]
            marked.append(
                replace(answer, score=score, verdict=verdicts[index], parts=parts | self._lenient(sample, score))
            )
        return marked

    def _lenient(self, sample: Sample, score: float | None) -> dict[str, float | None]:
        """A model may know the answer and not the format. Learning only the format then looks like a gain."""
        rule = self._programs.by_key.get("eval.rule")
        if not isinstance(rule, RuleReward) or rule.rule_for(sample.columns) != "gsm8k":
            return {}
        return {"right_in_any_format": float(bool(score) or ends_in_right_number(sample))}

    def pair_prompt(self, a: Answer, b: Answer) -> list[Message]:
        question = as_text(self._samples[a.prompt_id].prompt)
        text = filled(PAIR_PROMPT, {"question": question, "answer_a": a.response or "", "answer_b": b.response or ""})
        return [{"role": "user", "content": text}]
