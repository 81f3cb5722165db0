"""The reward model's pairs. Both sides get the same formats, so that it judges the text alone."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

from constraints import draw_arguments, draw_kinds, worded
from edits import edited, sentences_of
from quality import teacher

_SHELLS = ["Title", "[name] [date] [address]", "I hope this helps.", "One. Two.", "Thanks for reading.", "Sure!"]


def comparisons(pairs: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each sampled pair, and its better side against a copy that is spoiled as RL might spoil it."""
    rows = list(pairs)
    rng = random.Random(0)
    for row in rows:
        task, better = row["task"], _text(row["chosen"])
        spoiled = _spoiled(better, task, _text(rng.choice(rows)["chosen"]), rng)
        for worse, score in (_text(row["rejected"]), row["rejected_score"]), (spoiled, teacher([task], [spoiled])[0]):
            kinds = [kind for kind in draw_kinds(rng) if not kind.endswith(("number_words", "number_sentences"))]
            constraints = {kind: draw_arguments(kind, task, "", rng) for kind in kinds}
            if sentences_of(better) and sentences_of(worse):
                yield {
                    "prompt": worded(task, constraints, False, rng),
                    "chosen": edited(better, row["subject"], constraints),
                    "rejected": edited(worse, row["subject"], constraints),
                    "chosen_score": row["chosen_score"],
                    "rejected_score": score,
                }


def _spoiled(reply: str, task: str, other: str, rng: random.Random) -> str:
    words = reply.split(" ")
    half = len(words) // 2
    return rng.choice(
        [
            other,
            " ".join(words[: rng.randint(2, 8)]) + ".",
            " ".join(words[:half] + words[half : half + rng.randint(2, 8)] * 4),
            " ".join(words[:half] + [" ".join(words[:half]) + "."] * 2),
            " ".join(words[:3] + rng.sample(words, len(words))),
            rng.choice([task, *rng.sample(_SHELLS, 1)]),
        ]
    )


def _text(turns: str | list[dict[str, str]]) -> str:
    return turns if isinstance(turns, str) else turns[-1]["content"]
