"""Drawn pictures of one to five shapes, to be counted, and the reward for that."""

import random
import re
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

QUESTION = "<image>How many shapes are there? Answer with a number."
SIDE, GRID, MOST = 256, 4, 5
COLOURS = ("crimson", "forestgreen", "royalblue", "darkorange", "purple")


def draw(count: int, chance: random.Random) -> Image.Image:
    """Circles and squares, each in a cell of its own."""
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen, cell = ImageDraw.Draw(picture), SIDE // GRID
    for place in chance.sample(range(GRID**2), count):
        x, y = (cell * at + cell // 2 + chance.randint(-6, 6) for at in divmod(place, GRID))
        radius = chance.randint(16, 23)
        shape = chance.choice([pen.ellipse, pen.rectangle])
        shape((x - radius, y - radius, x + radius, y + radius), fill=chance.choice(COLOURS))
    return picture


def rows(count: int, seed: str) -> list[dict[str, Any]]:
    """Each answer is equally common, so a model that does not look gets one in five."""
    chance = random.Random(seed)
    answers = [row % MOST + 1 for row in range(count)]
    return [{"prompt": QUESTION, "image": draw(answer, chance), "ground_truth": str(answer)} for answer in answers]


def training() -> list[dict[str, Any]]:
    return rows(1000, "training")


def held_out() -> Iterator[dict[str, Any]]:
    """Each question twice: with its own picture, and with another's, which by design has its answer once in five."""
    own = rows(200, "held out")
    yield from (row | {"data_source": "pictures"} for row in own)
    for index, row in enumerate(own):
        other = own[(index // MOST - 1) * MOST + (index + index // MOST) % MOST]
        yield row | {"image": other["image"], "data_source": "shuffled"}


def right(responses: list[str], ground_truth: list[str]) -> list[float]:
    """By the first number, whatever stands around it. So no gain comes from a format."""
    firsts = (re.findall(r"\d+", response)[:1] for response in responses)
    return [float(first == [truth]) for first, truth in zip(firsts, ground_truth, strict=True)]
