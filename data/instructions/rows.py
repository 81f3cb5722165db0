"""The prompts of the `instructions` recipe, for `dsrlhf data make`."""

import json
import random
from collections.abc import Iterator

from constraints import draw_arguments, draw_kinds, worded
from tasks import tasks

Row = dict[str, str]

_ANSWERED = 1000  # tasks go to the teacher and to SFT, and the others to the reward model and RL


def questions() -> Iterator[Row]:
    """For the teacher. Short answers keep training quick."""
    for task, subject in tasks(held_out=False)[:_ANSWERED]:
        yield {"prompt": f"{task} Answer in under 100 words.", "task": task, "subject": subject}


def prompts_to_compare() -> Iterator[Row]:
    """For the reward model."""
    for task, subject in tasks(held_out=False)[_ANSWERED:][:400]:
        yield {"prompt": f"{task} Answer in under 50 words.", "task": task, "subject": subject}


def prompts() -> Iterator[Row]:
    """For RL."""
    return _constrained(tasks(held_out=False)[_ANSWERED:] * 4, False, random.Random(2))


def validation() -> Iterator[Row]:
    """With subjects and wordings that training never sees."""
    return _constrained(tasks(held_out=True)[:128], True, random.Random(4))


def _constrained(chosen: list[tuple[str, str]], held_out: bool, rng: random.Random) -> Iterator[Row]:
    for task, _ in chosen:
        constraints = {kind: draw_arguments(kind, task, "", rng) for kind in draw_kinds(rng)}
        prompt = worded(task, constraints, held_out, rng)
        yield {"prompt": prompt, "task": task, "constraints": json.dumps(constraints)}
