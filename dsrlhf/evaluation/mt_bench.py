"""MT-Bench (Zheng et al., 2023), from its official files: two turns a question, marked by a judge."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from dsrlhf.config.eval_section import EvalSettings
from dsrlhf.data.conversations import Conversation, Message, Question
from dsrlhf.errors import InputError
from dsrlhf.evaluation.answers import Answer, Ask, Markers, evenly
from dsrlhf.json_lines import read_objects
from dsrlhf.rewards.verdicts import filled, read_rating

# As in the official runs.
_TEMPERATURES = {"extraction": 0.0, "math": 0.0, "coding": 0.0, "reasoning": 0.0, "stem": 0.1, "humanities": 0.1}
_OTHER_TEMPERATURE = 0.7
_WITH_REFERENCE = ("math", "reasoning", "coding")
_PROMPT_NAMES = {"single": ("single-v1", "single-math-v1"), "pair": ("pair-v2", "pair-math-v1")}
_REFERENCES = "reference_answer/gpt-4.jsonl"


class _Turns(BaseModel):
    turns: list[str] = Field(min_length=2, max_length=2)


class _Question(_Turns):
    question_id: int
    category: str
    reference: list[str] = []


class _Reference(BaseModel):
    question_id: int
    choices: list[_Turns] = Field(min_length=1)


class _JudgePrompt(BaseModel):
    name: str
    system_prompt: str
    prompt_template: str


M = TypeVar("M", bound=BaseModel)


def _read(file: Path, kind: type[M]) -> list[M]:
    if not file.is_file():
        raise InputError(f"eval.mt_bench: there is no {file}. Copy it from fastchat/llm_judge/data in lm-sys/FastChat.")
    found = []
    for number, entries in read_objects(file, may_be_cut=False):
        try:
            found.append(kind.model_validate(entries))
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(f"{file}, line {number}: `{detail['loc'][0]}`: {detail['msg']}.") from None
    return found


class MTBench:
    name = "MT-Bench"

    def __init__(self, settings: EvalSettings) -> None:
        folder, self._settings = Path(str(settings.mt_bench)), settings
        questions = _read(folder / "question.jsonl", _Question)
        if not questions or len({question.question_id for question in questions}) < len(questions):
            raise InputError(f"{folder / 'question.jsonl'} must have questions, each with its own question_id.")
        self._questions = {question.question_id: question for question in evenly(questions, settings.limit)}
        self._prompts = {prompt.name: prompt for prompt in _read(folder / "judge_prompts.jsonl", _JudgePrompt)}
        for name in (
            stem + ending for stems in _PROMPT_NAMES.values() for stem in stems for ending in ("", "-multi-turn")
        ):
            if name not in self._prompts:
                raise InputError(f"{folder / 'judge_prompts.jsonl'} has no prompt named {name}. Use the official file.")
        self._references = {question.question_id: question.reference for question in questions}
        self.notes = []
        if (folder / _REFERENCES).exists():
            self._references |= {
                row.question_id: row.choices[0].turns for row in _read(folder / _REFERENCES, _Reference)
            }
        else:
            self.notes.append(
                f"There is no {_REFERENCES}, so the judge gets the questions' own short references. Scores for math, "
                "reasoning and coding then do not compare with published ones."
            )
        self.identity = hashlib.sha256(repr(self._questions).encode()).hexdigest()

    def answer(self, ask: Ask) -> list[Answer]:
        settings, questions = self._settings, list(self._questions.values())

        def asked(question: _Question, first_reply: str | None = None) -> Question:
            texts = [question.turns[0]] if first_reply is None else [question.turns[0], first_reply, question.turns[1]]
            messages = [
                {"role": role, "content": text}
                for role, text in zip(("user", "assistant", "user"), texts, strict=False)
            ]
            usual = _TEMPERATURES.get(question.category, _OTHER_TEMPERATURE)
            temperature = usual if settings.temperature is None else settings.temperature
            return Question(Conversation(messages), temperature, (settings.seed, len(texts), abs(question.question_id)))

        firsts = ask([asked(question) for question in questions])
        # A first turn that was too long is asked again, and so is again too long.
        seconds = ask([asked(question, first.text) for question, first in zip(questions, firsts, strict=True)])
        return [
            Answer(question.question_id, 0, turn, question.category, question.turns[turn - 1], *reply, earlier)
            for question, first, second in zip(questions, firsts, seconds, strict=True)
            for turn, reply, earlier in ((1, first, None), (2, second, first.text))
        ]

    def mark(self, answers: Sequence[Answer], markers: Markers) -> list[Answer]:
        assert markers.judge
        replies = markers.judge.replies([self._prompt("single", {"answer": answer}) for answer in answers])
        return [replace(a, score=read_rating(reply), verdict=reply) for a, reply in zip(answers, replies, strict=True)]

    def pair_prompt(self, a: Answer, b: Answer) -> list[Message]:
        return self._prompt("pair", {"answer_a": a, "answer_b": b})

    def _prompt(self, kind: str, answers: dict[str, Answer]) -> list[Message]:
        one = next(iter(answers.values()))
        question = self._questions[one.prompt_id]
        references = self._references[one.prompt_id] if question.category in _WITH_REFERENCE else []
        has_reference = any(references[one.turn - 1 : one.turn])
        prompt = self._prompts[_PROMPT_NAMES[kind][has_reference] + "-multi-turn" * (one.turn == 2)]
        values = {"question": question.turns[0], "question_1": question.turns[0], "question_2": question.turns[1]}
        values |= {f"ref_answer_{turn}": text for turn, text in enumerate(references, start=1)}
        for name, answer in answers.items():
            response = answer.response or ""
            values |= {name: response, f"{name}_1": answer.earlier_response or "", f"{name}_2": response}
        user = filled(prompt.prompt_template, values)
        return [{"role": "system", "content": prompt.system_prompt}, {"role": "user", "content": user}]
