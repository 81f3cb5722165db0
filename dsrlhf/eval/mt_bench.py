"""MT-Bench (Zheng et al., 2023), from its official files: two turns a question, scored by an LLM judge."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from dsrlhf.config.eval import EvalSettings
from dsrlhf.data.conversations import Conversation, Message, Question, sampled_turn
from dsrlhf.data.rows import Values
from dsrlhf.errors import InputError
from dsrlhf.eval.answers import Answer, Ask, Reply, Scorers, evenly, for_a_judge
from dsrlhf.files import read_objects
from dsrlhf.rewards.verdicts import filled, read_rating

# As in the official runs.
_TEMPERATURES = {"extraction": 0.0, "math": 0.0, "coding": 0.0, "reasoning": 0.0, "stem": 0.1, "humanities": 0.1}
_OTHER_TEMPERATURE = 0.7
_WITH_REFERENCE = ("math", "reasoning", "coding")
# Names in judge_prompts.jsonl, by kind: without a reference answer, and with one.
_PROMPT_NAMES = {"single": ("single-v1", "single-math-v1"), "pair": ("pair-v2", "pair-math-v1")}
_SECOND_TURN_SUFFIX = "-multi-turn"
_REFERENCES = "reference_answer/gpt-4.jsonl"


class _Turns(BaseModel):
    turns: list[str] = Field(min_length=2, max_length=2)


class _Question(_Turns):
    """Its repr goes into `MTBench.identity`, so renaming it or a field would invalidate stored responses."""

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


def _read_judge_prompts(file: Path) -> dict[str, _JudgePrompt]:
    prompts = {prompt.name: prompt for prompt in _read(file, _JudgePrompt)}
    for stem in chain(*_PROMPT_NAMES.values()):
        for name in (stem, stem + _SECOND_TURN_SUFFIX):
            if name not in prompts:
                raise InputError(f"{file} has no prompt named {name}. Use the official file.")
    return prompts


class MTBench:
    name = "MT-Bench"

    def __init__(self, settings: EvalSettings) -> None:
        self._settings = settings
        folder = Path(str(settings.mt_bench))
        questions = _read(folder / "question.jsonl", _Question)
        if not questions or len({question.question_id for question in questions}) < len(questions):
            raise InputError(f"{folder / 'question.jsonl'} must have questions, each with its own question_id.")
        self._questions = {question.question_id: question for question in evenly(questions, settings.limit)}
        self._prompts = _read_judge_prompts(folder / "judge_prompts.jsonl")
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
        questions = list(self._questions.values())
        firsts = ask([self._question(question) for question in questions])
        # Where the first turn was too long there is no reply, so it is asked again and is again too long.
        seconds = ask([self._question(question, first.text) for question, first in zip(questions, firsts, strict=True)])
        answers = []
        for question, first, second in zip(questions, firsts, seconds, strict=True):
            answers.append(_answer(question, 1, first))
            later = replace(_answer(question, 2, second), earlier_response=first.text)
            answers.append(later.with_history(self._question(question, first.text).conversation))
        return answers

    def _question(self, question: _Question, first_reply: str | None = None) -> Question:
        """The second turn if there is a reply to the first."""
        messages: list[Message] = [{"role": "user", "content": question.turns[0]}]
        if first_reply is not None:
            messages.append(sampled_turn(first_reply))
            messages.append({"role": "user", "content": question.turns[1]})
        temperature = self._settings.temperature
        if temperature is None:
            temperature = _TEMPERATURES.get(question.category, _OTHER_TEMPERATURE)
        seed = (self._settings.seed, len(messages), abs(question.question_id))
        return Question(Conversation(messages), temperature, seed)

    def score(self, answers: Sequence[Answer], scorers: Scorers) -> list[Answer]:
        assert scorers.judge
        replies = scorers.judge.replies([self._prompt("single", {"answer": answer}) for answer in answers])
        return [replace(a, score=read_rating(reply), verdict=reply) for a, reply in zip(answers, replies, strict=True)]

    def pair_prompt(self, a: Answer, b: Answer) -> list[Message]:
        return self._prompt("pair", {"answer_a": a, "answer_b": b})

    def columns_of(self, answer: Answer) -> Values:
        return {}

    def _prompt(self, kind: str, answers: dict[str, Answer]) -> list[Message]:
        one = next(iter(answers.values()))
        question = self._questions[one.prompt_id]
        references = self._references[one.prompt_id] if question.category in _WITH_REFERENCE else []
        has_reference = any(references[one.turn - 1 : one.turn])
        without_reference, with_reference = _PROMPT_NAMES[kind]
        prompt_name = with_reference if has_reference else without_reference
        if one.turn == 2:
            prompt_name += _SECOND_TURN_SUFFIX
        prompt = self._prompts[prompt_name]
        values = {"question": question.turns[0], "question_1": question.turns[0], "question_2": question.turns[1]}
        values |= {f"ref_answer_{turn}": text for turn, text in enumerate(references, start=1)}
        for name, answer in answers.items():
            response = for_a_judge(answer.response)
            values |= {name: response, f"{name}_1": for_a_judge(answer.earlier_response), f"{name}_2": response}
        user = filled(prompt.prompt_template, values)
        return [{"role": "system", "content": prompt.system_prompt}, {"role": "user", "content": user}]


def _answer(question: _Question, turn: int, reply: Reply) -> Answer:
    prompt = question.turns[turn - 1]
    return Answer.of_reply(
        reply, prompt_id=question.question_id, sample=0, turn=turn, category=question.category, prompt=prompt
    )
