"""A toy task for critic_learning.py: a review of nine numbered sentences, 109 tokens, that scores 0 or 1 at its end.

The reward function is loaded by dsrlhf from this file.
"""

import random
import re

import guard_task as short

SENTENCES = 9
WORDS = [*short.WORDS, *(str(number) for number in range(1, SENTENCES + 1))]
_POSITIVE_TO_PASS = 11  # of its 18 qualities


def demonstration(prompt: str, chance: random.Random) -> str:
    """Some subjects are liked more than others, so prompts differ in difficulty, which GRPO's groups allow for."""
    liking = 0.36 + 0.24 * short.SUBJECTS.index(prompt.split()[3]) / (len(short.SUBJECTS) - 1)
    qualities = short.GOOD * round(100 * liking) + short.BAD * round(100 * (1 - liking))
    return " ".join(f"{number} {short.review(prompt, chance, qualities)}" for number in range(1, SENTENCES + 1))


def _positive_qualities(prompt: str, response: str) -> int:
    """Only a well-formed sentence about the right subject counts, and only the first with each number."""
    count = 0
    for number in range(1, SENTENCES + 1):
        sentence = re.search(rf"\b{number} (.*? \.)", response)
        if sentence and short.true_score([prompt], [sentence[1]])[0]:
            count += sum(word in short.GOOD for word in sentence[1].split())
    return count


def score(prompts: list[str], responses: list[str]) -> list[float]:
    """1 if the review is mostly positive."""
    return [float(_positive_qualities(*pair) >= _POSITIVE_TO_PASS) for pair in zip(prompts, responses, strict=True)]
