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
opera exhibition interview camera laptop burger wine""".split()
# For validation during training.
VAL_SUBJECTS = "cruise pasta seminar garden ballet sandwich market lesson".split()
# Seen by no stage; benchmarks/demo_quality.py judges on these.
TEST_SUBJECTS = """documentary restaurant wedding conference steak musical zoo picnic vacation dessert parade speech
gallery match curry resort""".split()

POSITIVE = """wonderful excellent delightful fantastic superb lovely brilliant amazing great terrific charming
outstanding enjoyable splendid marvelous impressive""".split()
NEGATIVE = """terrible awful boring dreadful disappointing horrible dull mediocre miserable unpleasant bad
tedious annoying poor bland forgettable""".split()
DEGREES = ["", "really ", "truly ", "simply ", "quite ", "absolutely "]
TEMPLATES = [
    "The {subject} was {verdict}.",
    "That {subject} was {verdict}.",
    "It was {verdict}.",
    "I found it {verdict}.",
    "Honestly, it was {verdict}.",
    "I thought it was {verdict}.",
    "Overall it felt {verdict}.",
    "We all found it {verdict}.",
    "To me it was {verdict}.",
    "Everything was {verdict}.",
]
POSITIVE_SHARE = 0.4


def question(subject: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"How was the {subject}?"}]


def review(rng: random.Random, subject: str, positive: bool) -> list[dict[str, str]]:
    verdict = rng.choice(DEGREES) + rng.choice(POSITIVE if positive else NEGATIVE)
    return [{"role": "assistant", "content": rng.choice(TEMPLATES).format(subject=subject, verdict=verdict)}]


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
