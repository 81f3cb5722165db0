"""The records of an evaluation, and what a task must do to produce them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from dsrlhf.data.conversations import Conversation, Message, Question
from dsrlhf.data.rows import Values
from dsrlhf.envs.protocol import FAILURES
from dsrlhf.rewards.reward import Reward, Sample

T = TypeVar("T")
LENIENT = "right_in_any_format"  # the one component of a score whose name does not start with reward/
# The first character of a verdict, or of what marks a reply's ends in our prompts and in MT-Bench's.
_LOOK_ALIKE = re.compile(
    r"\[(?=\[\s*([ABC]|-?[\d.]+\s*(/\s*\d+)?)\s*\]\]|The (Start|End) of )"
    r"|<(?=(?i:/?(request|reply(_\w+)?)>)|\|The (Start|End) of )"
)


class PlainPrompt(Conversation):
    """Text that the model continues as it is, with no chat template."""


class Played(NamedTuple):
    """An episode, as an evaluation keeps it."""

    messages: list[Message]
    prompt_turns: int  # how many of those are the prompt's
    text: str  # its replies and observations, if it has several
    reward: float  # the environment's


class Sampled(NamedTuple):
    """What a reward in TRL's form reads besides the text. It is never stored, as no secret could be removed from it."""

    ids: Sequence[int] | None = None
    completion: str | list[Message] | None = None
    snapshot: bytes | None = None


class Reply(NamedTuple):
    text: str | None  # None where the prompt left no room
    tokens: int
    finish_reason: str
    reply_start: str = ""  # the prefill, which the prompt already had
    episode: Played | None = None  # with an environment. `text` is then its last reply
    sampled: Sampled = Sampled()


Ask = Callable[[list[Question]], list[Reply]]


@dataclass(frozen=True)
class Answer:
    """One response, and a row of responses.parquet. Every model's answers to a task are in the same order."""

    prompt_id: int  # the first row with this prompt, counted from 1, or MT-Bench's question_id
    sample: int
    turn: int
    category: str | None
    prompt: str
    response: str | None  # None where the prompt was too long, or the environment failed
    tokens: int
    finish_reason: str
    reply_start: str = ""  # the prefix of the response that was already in the prompt
    earlier_response: str | None = None  # in MT-Bench's second turn: the response to the first
    history: str | None = None  # the prompt's messages as JSON text, unless it is one message alone
    score: float | None = None  # None if there is no response, or the reward gives it no score
    verdict: str | None = None  # a judge's whole reply
    parts: dict[str, float | None] = field(default_factory=dict)  # the score's components, each stored as a column
    # Set only for an episode in an environment:
    messages: str | None = None  # as JSON text
    prompt_turns: int | None = None  # how many of the messages are the prompt's
    episode_text: str | None = None
    env_reward: float | None = None
    sampled: Sampled = field(default=Sampled(), repr=False, compare=False)

    @classmethod
    def of_reply(
        cls, reply: Reply, *, prompt_id: int, sample: int, turn: int, category: str | None, prompt: str
    ) -> Self:
        return cls(
            prompt_id=prompt_id,
            sample=sample,
            turn=turn,
            category=category,
            prompt=prompt,
            response=reply.text,
            tokens=reply.tokens,
            finish_reason=reply.finish_reason,
            reply_start=reply.reply_start,
            sampled=reply.sampled,
        )

    @property
    def has_failed(self) -> bool:
        return self.finish_reason in FAILURES

    @property
    def counts(self) -> bool:
        """Towards the metrics. Only a prompt that was too long does not."""
        return self.response is not None or self.has_failed

    def with_history(self, prompt: Conversation) -> Self:
        if len(prompt.messages) < 2:
            return self
        return replace(self, history=json.dumps(prompt.messages, ensure_ascii=False, default=str))

    def with_episode(self, episode: Played | None) -> Self:
        if episode is None:
            return self
        return replace(
            self,
            messages=json.dumps(episode.messages, ensure_ascii=False, default=str),
            prompt_turns=episode.prompt_turns,
            episode_text=episode.text,
            env_reward=episode.reward,
        )

    def row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED} | self.parts

    @classmethod
    def of_row(cls, row: dict[str, Any]) -> Self:
        parts = {name: value for name, value in row.items() if is_part(name)}
        return cls(**{name: row[name] for name in _STORED if name in row}, parts=parts)


_STORED = [known.name for known in fields(Answer) if known.name not in ("parts", "sampled")]


@dataclass(frozen=True)
class Match:
    """A model's response to a prompt, compared with the first model's. A row of comparisons.parquet."""

    prompt_id: int
    sample: int
    turn: int
    category: str | None
    win: float | None  # 1 if the second model wins, 0 if the first does, 0.5 for a tie; None without a verdict
    verdict: str | None = None
    swapped_verdict: str | None = None  # with the second model shown first
    orders_agree: bool | None = None


class Judge(Protocol):
    """An LLM judge. With `ask=False` it gives only the replies that it has cached."""

    def replies(self, prompts: Sequence[list[Message]], ask: bool = True) -> list[str]: ...

    def rating_replies(self, samples: list[Sample], ask: bool = True) -> list[str]: ...


@dataclass(frozen=True)
class Scorers:
    reward: Reward
    judge: Judge | None
    judge_compares: bool = True  # or two responses are compared by their scores


class Task(Protocol):
    name: str  # for messages and the report
    identity: str  # a digest of its prompts
    notes: list[str]

    def answer(self, ask: Ask) -> list[Answer]: ...

    def score(self, answers: Sequence[Answer], scorers: Scorers) -> list[Answer]:
        """Every answer that is passed has a response."""

    def pair_prompt(self, a: Answer, b: Answer) -> list[Message]: ...

    def columns_of(self, answer: Answer) -> Values:
        """Those of the data's row that it answers."""


def for_a_judge(response: str | None) -> str:
    """A space breaks up its look-alikes of a verdict, which would count if the judge quoted them, and of a tag."""
    return _LOOK_ALIKE.sub(r"\g<0> ", response or "")


def is_part(column: str) -> bool:
    """Whether a column of responses.parquet is a component of the score."""
    return column.startswith("reward/") or column == LENIENT


def answered_pairs(firsts: Sequence[Answer], seconds: Sequence[Answer]) -> list[tuple[Answer, Answer]]:
    """Two models' answers, side by side, where both count."""
    return [(a, b) for a, b in zip(firsts, seconds, strict=True) if a.counts and b.counts]


def with_failures_scored(*of_models: Sequence[Answer]) -> list[list[Answer]]:
    """As 0, or as any model's lowest score if that is less. Left out, they would pay a model for causing them."""
    every = [answer for answers in of_models for answer in answers]
    worst = min([0.0, *(answer.score for answer in every if answer.score is not None)])
    parts: dict[str, float | None] = {name: 0.0 for a in every for name, value in a.parts.items() if value is not None}
    return [[replace(a, score=worst, parts=parts) if a.has_failed else a for a in answers] for answers in of_models]


def evenly(items: Sequence[T], limit: int | None) -> list[T]:
    """At most `limit` items, evenly spaced. Files are often sorted, so the first few would not be representative."""
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]
