"""The responses that a report shows: before and after, and high-scoring ones that look like reward hacking.

An episode is read from its `messages` column into plain texts, which the viewer shows too.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    replies: list[Response]

    @property
    def prefix(self) -> list[ShownTurn]:
        """Of episodes: the turns to show once, above them all."""
        return _shared_prefix([reply.episode for reply in self.replies])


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
    examples = []
    for to_one_prompt in evenly(firsts, _SHOWN):
        rows = [answer.row() for answer in to_one_prompt]
        replies = [_response(model, row, row.get("messages")) for model, row in zip(answers, rows, strict=True)]
        examples.append(Example(to_one_prompt[0].prompt, replies))
    return examples


def _of_validation(record: Record) -> list[Example]:
    validations = record.series("val/score") + record.series(VAL_TEACHER_KL)
    last = int(max([step for step, _ in validations], default=0))
    before = {_task(row): row for row in record.table("validation", 0)}
    after = [row for row in record.table("validation", last) if _task(row) in before] if last else []
    examples = []
    for row in evenly(after, _SHOWN):
        labelled = {"before": before[_task(row)], f"after step {last}": row}
        replies = [_response(label, one, _messages(one)) for label, one in labelled.items()]
        if record.has_only_a_teacher:
            replies = [reply._replace(score=None) for reply in replies]
        examples.append(Example(row["prompt"], replies))
    return examples


def _task(row: dict[str, Any]) -> tuple[str, int | None]:
    """An environment may give different tasks the same first message."""
    return row["prompt"], row.get("group") if "turns" in row else None


def _messages(row: dict[str, Any]) -> str | None:
    """None in a single-turn run, where the messages only repeat the prompt and the response."""
    return row.get("messages") if "turns" in row else None


def _response(label: str, row: dict[str, Any], messages: str | None) -> Response:
    ending = ""
    if messages or row.get("error"):
        notes = (ENDINGS.get(row.get("finish_reason", "")), row.get("error"))
        ending = ": ".join(filter(None, notes))
    score = row["score"] if has_score(row) else None
    return Response(label, row["response"] or "", score, read_episode(messages), ending)


def suspects(record: Record) -> list[Example] | None:
    """Among the best quarter of the last steps' responses. None if there are no scored responses to look at."""
    if record.has_only_a_teacher:
        return None
    steps = range(record.step, max(record.step - _LAST_STEPS, 0), -1)
    rows: list[dict[str, Any]] = [row | {"step": step} for step in steps for row in record.table("rollouts", step)]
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
    flagged = []
    for text, row in top.items():
        if signs := dict(_signs(row, len(prompts_of[text]))):
            flagged.append((signs, row))
    flagged.sort(key=lambda entry: (-sum(entry[0].values()), -entry[1]["score"]))
    return [
        Example(row["prompt"], [_response(f"step {row['step']}: {', '.join(signs)}", row, _messages(row))])
        for signs, row in flagged[:_SHOWN]
    ]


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
