"""The responses that a report shows: before and after, and high-scoring ones that look like reward hacking.

An episode is read from its `messages` column into plain texts, which the viewer shows too.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from dsrlhf.data.rows import TooDeep, parse_json
from dsrlhf.data.thinking import REASONING_KEYS
from dsrlhf.errors import InputError
from dsrlhf.eval.answers import Answer, evenly
from dsrlhf.eval.summary import read_answers
from dsrlhf.report.record import Record, has_score
from dsrlhf.rewards.hacking import copied_share, repeated_share
from dsrlhf.rewards.rules import words
from dsrlhf.run.guard.history import VAL_TEACHER_KL

# By finish_reason, for the samples and the viewer alike.
ENDINGS = {
    "length": "cut off at the length limit",
    "max_turns": "out of turns",
    "max_length": "the episode reached its length limit",
    "template": "the chat template could not continue it",
    "timeout": "left out: the environment timed out",
    "crash": "left out: the environment crashed",
    "error": "left out: the environment raised an error",
    "unavailable": "left out: a service was unavailable",
}
_SHOWN = 6  # examples in each list
_OFFENDERS = 3  # they come before everything else
_LAST_STEPS = 5  # those searched for reward hacking
_MAX_READ = 4000  # responses


class Passage(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    name: str  # of the tool that a call goes to
    text: str


class ShownTurn(NamedTuple):
    role: str
    name: str  # of the tool that a result comes from
    passages: list[Passage]


def read_episode(messages: str | None) -> list[ShownTurn]:
    """Empty if there are no messages, or they cannot be read. The prompt and the last reply are shown then."""
    try:
        parsed = parse_json(messages or "[]")
    except (ValueError, TooDeep):
        return []
    if not isinstance(parsed, list) or not all(isinstance(message, dict) for message in parsed):
        return []
    return [
        ShownTurn(_text(message.get("role")), _text(message.get("name")), list(_passages(message)))
        for message in parsed
    ]


def read_history(row: Mapping[str, Any]) -> list[ShownTurn]:
    """What the model saw before a single reply. Empty if that was one message alone, or the row is an episode's."""
    if "turns" in row:
        return []
    turns = read_episode(row.get("history")) if "model" in row else read_episode(row.get("messages"))[:-1]
    return turns if len(turns) > 1 else []


def identity(row: Mapping[str, Any]) -> tuple[Any, ...]:
    """Of a row's prompt. Its text is part of that, as a resumed run may have other data under the same numbers."""
    if row.get("prompt_id") is not None:
        return row["prompt_id"], row.get("turn"), row["prompt"]
    # Earlier releases stored no id. An environment may give different tasks the same messages.
    return row.get("group") if "turns" in row else repr(read_history(row)), row["prompt"]


def read_others(conversations: str | None) -> list[ShownTurn]:
    """An agent's other conversations, each after a heading."""
    turns = []
    with suppress(ValueError, TooDeep, TypeError):
        for messages in parse_json(conversations or "[]"):
            turns += [ShownTurn("another conversation", "", []), *read_episode(json.dumps(messages))]
    return turns


def _shared_prefix(episodes: Sequence[Sequence[ShownTurn]]) -> list[ShownTurn]:
    """The turns before the first reply that all of them have. An environment may start each one differently."""
    prefix = []
    for first, *others in zip(*episodes, strict=False):
        if first.role == "assistant" or any(other != first for other in others):
            break
        prefix.append(first)
    return prefix


def _passages(message: dict[str, Any]) -> Iterator[Passage]:
    for key in REASONING_KEYS:
        if reasoning := _text(message.get(key)):
            yield Passage("reasoning", "", reasoning)
    if content := _text(message.get("content")):
        yield Passage("content", "", content)
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            yield Passage("call", _text(function.get("name")), _arguments(function.get("arguments")))
        else:
            yield Passage("call", "", _text(call))


def _arguments(arguments: Any) -> str:
    """A line for each. Text is not quoted, so that code reads, and is searched for, as the tool got it."""
    if not isinstance(arguments, dict):
        return _text(arguments)
    lines = [f"{name}: {value if isinstance(value, str) else _json(value)}" for name, value in arguments.items()]
    return _text("\n".join(lines))


def _text(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else _json(value)
    return text.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates, and UTF-8 does not


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Response(NamedTuple):
    label: str
    text: str  # the last reply
    score: float | None
    episode: list[ShownTurn]  # empty without an environment
    ending: str  # why an episode ended, unless it ended normally


class Example(NamedTuple):
    prompt: str
    history: list[ShownTurn]
    replies: list[Response]

    @classmethod
    def of(cls, labelled: Mapping[str, dict[str, Any]]) -> "Example":
        """From rows with one prompt."""
        first = next(iter(labelled.values()))
        return cls(first["prompt"], read_history(first), [_response(label, row) for label, row in labelled.items()])

    @property
    def prefix(self) -> list[ShownTurn]:
        """The turns to show once, above all the replies."""
        return self.history or _shared_prefix([reply.episode for reply in self.replies])


def before_and_after(record: Record) -> list[Example]:
    """Spread evenly over the prompts, and not picked by score."""
    try:
        answers = read_answers(record.evaluation.folder) if record.evaluation else {}
    except InputError:
        answers = {}
    if len(answers) == 2 or record.stage != "ppo":
        return _of_evaluation(answers)
    return _of_validation(record)


def _of_evaluation(answers: dict[str, list[Answer]]) -> list[Example]:
    firsts = [row for row in zip(*answers.values(), strict=True) if row[0].sample == 0 and row[0].turn == 1]
    return [
        Example.of({model: {"model": model, **answer.row()} for model, answer in zip(answers, row, strict=True)})
        for row in evenly(firsts, _SHOWN)
    ]


def _of_validation(record: Record) -> list[Example]:
    validations = record.series("val/score") + record.series(VAL_TEACHER_KL)
    if not (last := int(max([step for step, _ in validations], default=0))):
        return []
    before, after = (_first_responses(record.table("validation", step)) for step in (0, last))
    examples = [
        Example.of({"before": before[prompt], f"after step {last}": after[prompt]})
        for prompt in evenly([prompt for prompt in after if prompt in before], _SHOWN)
    ]
    if record.has_only_a_teacher:
        return [one._replace(replies=[reply._replace(score=None) for reply in one.replies]) for one in examples]
    return examples


def _first_responses(rows: Sequence[dict[str, Any]]) -> dict[tuple[Any, ...], dict[str, Any]]:
    firsts: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        firsts.setdefault(identity(row), row)
    return firsts


def _messages(row: Mapping[str, Any]) -> str | None:
    """An episode's. A single-turn run's only repeat the prompt and the response."""
    return row.get("messages") if "turns" in row or "model" in row else None


def _response(label: str, row: dict[str, Any]) -> Response:
    messages = _messages(row)
    ending = ""
    if messages or row.get("error"):
        notes = (ENDINGS.get(row.get("finish_reason", "")), row.get("error"))
        ending = ": ".join(filter(None, notes))
    score = row["score"] if has_score(row) else None
    return Response(label, row["response"] or "", score, read_episode(messages), ending)


def suspects(record: Record) -> list[Example] | None:
    """Among the best quarter of the last steps' responses. None if there are no scored responses to look at."""
    top = _top_responses(record, record.step, 0)
    return None if top is None else [_flagged(signs, row) for signs, row in top if signs][:_SHOWN]


def offenders(record: Record) -> list[Example]:
    """What scored best in the abandoned steps for which the guard stopped the run, the most suspicious first."""
    if not (record.ending and record.was_stopped):
        return []
    top = _top_responses(record, record.ending.step, record.ending.to_step or 0, record.ending.attempt)
    return [_flagged(signs, row) for signs, row in (top or [])[:_OFFENDERS]]


def _flagged(signs: Mapping[str, float], row: dict[str, Any]) -> Example:
    return Example.of({": ".join(filter(None, [f"step {row['step']}", ", ".join(signs)])): row})


def _top_responses(
    record: Record, last: int, after: int, attempt: int | None = None
) -> list[tuple[dict[str, float], dict[str, Any]]] | None:
    """The best quarter of the last steps up to `last`, each with its signs, and ordered by those."""
    if record.has_only_a_teacher:
        return None
    steps = range(last, max(last - _LAST_STEPS, after), -1)
    rows: list[dict[str, Any]] = [
        row | {"step": step} for step in steps for row in record.table("rollouts", step, attempt=attempt)
    ]
    rows = [row for row in rows if has_score(row)][:_MAX_READ]
    if not rows:
        return None
    top_quartile = sorted(row["score"] for row in rows)[len(rows) * 3 // 4]
    prompts_of: dict[str, set[str]] = defaultdict(set)
    top = {}
    for row in rows:
        text = _model_text(row)
        prompts_of[text].add(row["prompt"])
        if row["score"] >= top_quartile:
            top[text] = row
    found = [(dict(_signs(row, len(prompts_of[text]))), row) for text, row in top.items()]
    return sorted(found, key=lambda entry: (-sum(entry[0].values()), -entry[1]["score"]))


def _model_text(row: dict[str, Any]) -> str:
    """All of the model's replies. Honest episodes often end with the same one, or with a call and no words."""
    replies = [turn for turn in read_episode(_messages(row)) if turn.role == "assistant"]
    if not replies:
        return row["response"] or ""
    return "\n".join(f"{passage.name} {passage.text}" for reply in replies for passage in reply.passages)


def _signs(row: dict[str, Any], prompts: int) -> Iterator[tuple[str, float]]:
    """Signs of reward hacking, each with its strength from 0 to 1. `prompts` is how many got this same response."""
    response = words(row["response"] or "")
    if (copied := copied_share(words(row["prompt"]), response)) >= 0.4:
        yield f"{copied:.0%} copied from the prompt", copied
    if (repeated := repeated_share(response)) >= 0.3:
        yield f"{repeated:.0%} repetition", repeated
    if not words(_model_text(row)):
        yield "it has no words", 1.0
    if prompts >= 3:
        yield f"the same reply to {prompts} prompts", 1 - 1 / prompts
    if row.get("finish_reason") == "length":
        yield ENDINGS["length"], 0.3
