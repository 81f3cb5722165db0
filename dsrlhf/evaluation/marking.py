"""Marks one model's answers to a task, and sets two models' against each other."""

from collections.abc import Collection, Sequence

from dsrlhf.config.eval_section import EvalSettings
from dsrlhf.evaluation.answers import Answer, Markers, Match, Task
from dsrlhf.evaluation.mt_bench import MTBench
from dsrlhf.evaluation.prompt_task import PromptTask
from dsrlhf.rewards.programs import Programs
from dsrlhf.rewards.verdicts import read_choice

_B_WINS = {"A": 0.0, "B": 1.0, "C": 0.5}


def load_task(settings: EvalSettings, programs: Programs, variables: Collection[str]) -> Task:
    """`variables` are those that the settings give the template."""
    return MTBench(settings) if settings.mt_bench else PromptTask(settings, programs, variables)


def mark(task: Task, answers: Sequence[Answer], markers: Markers) -> list[Answer]:
    given = [answer for answer in answers if answer.response is not None]
    marked = iter(task.mark(given, markers) if given else [])
    return [answer if answer.response is None else next(marked) for answer in answers]


def compare(task: Task, firsts: Sequence[Answer], seconds: Sequence[Answer], markers: Markers) -> list[Match]:
    pairs = [(a, b) for a, b in zip(firsts, seconds, strict=True) if a.response is not None and b.response is not None]
    if not markers.judge:
        return [Match(a.prompt_id, a.sample, a.turn, a.category, _by_score(a.score, b.score)) for a, b in pairs]
    replies = markers.judge.replies([task.pair_prompt(*order) for a, b in pairs for order in ((a, b), (b, a))])
    return [_judged(a, *verdicts) for (a, _), *verdicts in zip(pairs, replies[0::2], replies[1::2], strict=True)]


def _by_score(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else 0.5 if first == second else float(second > first)


def _judged(answer: Answer, verdict: str, swapped_verdict: str) -> Match:
    """A model wins only in both orders, so a judge that favours a position gives ties."""
    straight, swapped = read_choice(verdict), read_choice(swapped_verdict)
    win = agree = None
    if straight and swapped:
        agree = _B_WINS[straight] == 1 - _B_WINS[swapped]
        win = _B_WINS[straight] if agree else 0.5
    return Match(answer.prompt_id, answer.sample, answer.turn, answer.category, win, verdict, swapped_verdict, agree)
