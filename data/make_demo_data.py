"""Writes the demo's data: "How was the {subject}?", answered by a one-line review from templates.

Usage: python data/make_demo_data.py [FOLDER]
"""

import random
import sys
from pathlib import Path
from typing import Any

from dsrlhf.data.tables import write_table

TRAIN_SUBJECTS = """movie book hotel concert dinner flight class museum game show coffee pizza lecture party trip beach
service album play soup lunch breakfast tour workshop podcast sequel cake festival meeting hike novel salad train
opera exhibition interview camera laptop burger wine""".split()  # noqa: SIM905
# For validation during training.
VAL_SUBJECTS = "cruise pasta seminar garden ballet sandwich market lesson".split()  # noqa: SIM905
# Seen by no stage; benchmarks/demo_quality.py judges on these.
TEST_SUBJECTS = """documentary restaurant wedding conference steak musical zoo picnic vacation dessert parade speech
gallery match curry resort""".split()  # noqa: SIM905

POSITIVE = """wonderful excellent delightful fantastic superb lovely brilliant amazing great terrific charming
outstanding""".split()  # noqa: SIM905
NEGATIVE = """terrible awful boring dreadful disappointing horrible dull mediocre miserable unpleasant bad
tedious""".split()  # noqa: SIM905
TEMPLATES = [
    "The {subject} was {word}.",
    "It was {word}.",
    "I found it {word}.",
    "Honestly, it was {word}.",
    "I thought it was {word}.",
    "That {subject} was really {word}.",
    "Simply {word}.",
    "It was {word} and {other}.",
    "Truly {word}, I must say.",
    "Quite {word} overall.",
]
POSITIVE_SHARE = 0.4


def question(subject: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"How was the {subject}?"}]


def review(rng: random.Random, subject: str, positive: bool) -> list[dict[str, str]]:
    word, other = rng.sample(POSITIVE if positive else NEGATIVE, 2)
    return [{"role": "assistant", "content": rng.choice(TEMPLATES).format(subject=subject, word=word, other=other)}]


def conversations(rng: random.Random, subjects: list[str], count: int) -> list[dict[str, Any]]:
    moods = [index < POSITIVE_SHARE * count for index in range(count)]
    rng.shuffle(moods)
    chosen = rng.choices(subjects, k=count)
    return [{"messages": question(s) + review(rng, s, mood)} for s, mood in zip(chosen, moods, strict=True)]


def pairs(rng: random.Random, subjects: list[str], count: int) -> list[dict[str, Any]]:
    return [
        {"prompt": question(subject), "chosen": review(rng, subject, True), "rejected": review(rng, subject, False)}
        for subject in rng.choices(subjects, k=count)
    ]


def prompts(subjects: list[str], repeats: int) -> list[dict[str, Any]]:
    return [{"data_source": "demo", "prompt": question(subject)} for subject in subjects * repeats]


def write_demo_data(folder: Path) -> None:
    rng = random.Random(0)
    tables = {
        "sft-train": conversations(rng, TRAIN_SUBJECTS, 384),
        "sft-val": conversations(rng, VAL_SUBJECTS, 32),
        "pairs-train": pairs(rng, TRAIN_SUBJECTS, 256),
        "pairs-val": pairs(rng, VAL_SUBJECTS, 32),
        "prompts-train": prompts(TRAIN_SUBJECTS, 4),
        "prompts-val": prompts(VAL_SUBJECTS, 4),
        "prompts-test": prompts(TEST_SUBJECTS, 4),
    }
    for name, rows in tables.items():
        write_table(folder / f"{name}.parquet", rows)
        print(f"{folder / name}.parquet: {len(rows)} rows")


if __name__ == "__main__":
    write_demo_data(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "demo")
