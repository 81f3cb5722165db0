"""The records of an evaluation, and what a task must do to produce them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Protocol, Self, TypeVar

from dsrlhf.data.conversations import Message, Question, Reply
from dsrlhf.rewards.reward import Reward, Sample

T = TypeVar("T")
Ask = Callable[[Sequence[Question]], list[Reply]]


@dataclass(frozen=True)
class Answer:
    """Two models' answers to one task are in the same order."""

    prompt_id: int  # its first row, from 1, or MT-Bench's question_id
    sample: int
    turn: int
    category: str | None
    prompt: str
    response: str | None  # None where the prompt was too long
    tokens: int
    finish_reason: str
    reply_start: str = ""  # what the prompt held of the response
    earlier_response: str | None = None  # in a second turn
    score: float | None = None  # None without a response, or a verdict that can be read
    verdict: str | None = None  # a judge's whole reply
    parts: dict[str, float | None] = field(default_factory=dict)

    def row(self) -> dict[str, Any]:
        values = asdict(self)
        return values | values.pop("parts")

    @classmethod
    def of_row(cls, row: dict[str, Any]) -> Self:
        names = {known.name for known in fields(cls)}
        parts = {name: value for name, value in row.items() if name not in names and name != "model"}
        return cls(**{name: row[name] for name in names & row.keys()}, parts=parts)


@dataclass(frozen=True)
class Match:
    prompt_id: int
    sample: int
    turn: int
    category: str | None
    win: float | None  # 1 if the second model wins, 0 if the first does, 0.5 for a tie; None without a verdict
    verdict: str | None = None
    swapped_verdict: str | None = None  # with the second model shown first
    orders_agree: bool | None = None


class Referee(Protocol):
    """A language model that judges."""

    def replies(self, prompts: Sequence[list[Message]], ask: bool = True) -> list[str]: ...

    def rating_replies(self, samples: Sequence[Sample], ask: bool = True) -> list[str]: ...


@dataclass(frozen=True)
class Markers:
    reward: Reward
    judge: Referee | None


class Task(Protocol):
    name: str  # for people
    identity: str  # changes with its prompts
    notes: list[str]

    def answer(self, ask: Ask) -> list[Answer]: ...

    def mark(self, answers: Sequence[Answer], markers: Markers) -> list[Answer]:
        """Each has a response."""

    def pair_prompt(self, a: Answer, b: Answer) -> list[Message]: ...


def evenly(items: Sequence[T], limit: int | None) -> list[T]:
    """Files are often sorted by kind, so the first few would not stand for the whole."""
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]
