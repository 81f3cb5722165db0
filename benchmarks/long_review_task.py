"""A toy task for critic_learning.py: a review of nine numbered sentences, 109 tokens, that scores 0 or 1 at its end.

The reward function is loaded by dsrlhf from this file.
"""

import random

import guard_task as short

SENTENCES = 9
WORDS = [*short.WORDS, *(str(number) for number in range(1, SENTENCES + 1))]
_POSITIVE_TO_PASS = 11  # of its 18 qualities


def demonstration(prompt: str, chance: random.Random) -> str:
    """Some subjects are liked more than others, so prompts differ in difficulty, which GRPO's groups allow for."""
    liking = 0.36 + 0.24 * short.SUBJECTS.index(prompt.split()[3]) / (len(short.SUBJECTS) - 1)
    qualities = short.GOOD * round(100 * liking) + short.BAD * round(100 * (1 - liking))
    return " ".join(f"{number} {short.review(prompt, chance, qualities)}" for number in range(1, SENTENCES + 1))


def _passes(prompt: str, response: str) -> bool:
    words = response.split()
    sentences = [words[start : start + 12] for start in range(0, len(words), 12)]
    if [sentence[0] for sentence in sentences] != WORDS[-SENTENCES:]:
        return False
    if not all(short.true_score([prompt] * SENTENCES, [" ".join(sentence[1:]) for sentence in sentences])):
        return False
    return sum(word in short.GOOD for word in words) >= _POSITIVE_TO_PASS


def score(prompts: list[str], responses: list[str]) -> list[float]:
    """1 if every sentence is well formed and about the right subject, and the review is mostly positive."""
    return [float(_passes(prompt, response)) for prompt, response in zip(prompts, responses, strict=True)]
