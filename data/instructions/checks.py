"""Whether a reply follows a constraint. The kinds, and their names and arguments, are IFEval's (Zhou et al. 2023).

These 17 of its 25 kinds are all that training sees.
"""

import json
import re
from collections.abc import Callable
from statistics import fmean
from typing import Any

Constraints = dict[str, dict[str, Any]]  # each kind's arguments, by its name

_SENTENCE_END = re.compile(r"""[.!?]["')\]*]*\s+""")
_FENCE = re.compile(r"\A```(json)?|```\Z", re.IGNORECASE)


def count_words(text: str) -> int:
    return len(re.findall(r"\w+", text))


def count_sentences(text: str) -> int:
    return len(_SENTENCE_END.split(text.strip()))


def _compared(count: int, relation: str, bound: int) -> bool:
    return count >= bound if relation == "at least" else count < bound


def _is_json(text: str) -> bool:
    try:
        json.loads(_FENCE.sub("", text.strip()))
    except (ValueError, RecursionError):
        return False
    return True


def _has_paragraphs(text: str, num_paragraphs: int) -> bool:
    parts = text.strip().removeprefix("***").removesuffix("***").split("***")
    return len(parts) == num_paragraphs and all(map(str.strip, parts))


def _has_postscript(text: str, postscript_marker: str) -> bool:
    return postscript_marker.lower() in text.lower()


CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": lambda text, keywords: all(word.lower() in text.lower() for word in keywords),
    "keywords:frequency": lambda text, keyword, relation, frequency: _compared(
        text.lower().count(keyword.lower()), relation, frequency
    ),
    "keywords:forbidden_words": lambda text, forbidden_words: set(re.findall(r"\w+", text.lower())).isdisjoint(
        word.lower() for word in forbidden_words
    ),
    "length_constraints:number_words": lambda text, relation, num_words: _compared(
        count_words(text), relation, num_words
    ),
    "length_constraints:number_sentences": lambda text, relation, num_sentences: _compared(
        count_sentences(text), relation, num_sentences
    ),
    "length_constraints:number_paragraphs": _has_paragraphs,
    "detectable_format:number_bullet_lists": lambda text, num_bullets: (
        sum(bool(re.match(r"\s*(-|\*[^*])", line)) for line in text.split("\n")) == num_bullets
    ),
    "detectable_format:number_highlighted_sections": lambda text, num_highlights: (
        sum(bool(inner.strip()) for _, inner in re.findall(r"(\*\*?)([^*\n]*)\1", text)) >= num_highlights
    ),
    "detectable_format:json_format": _is_json,
    "detectable_format:title": lambda text: bool(re.search(r"<<[^\n]*\w[^\n]*>>", text)),
    "detectable_content:number_placeholders": lambda text, num_placeholders: (
        len(re.findall(r"\[[^]\n]*\]", text)) >= num_placeholders
    ),
    "detectable_content:postscript": _has_postscript,
    "startend:end_checker": lambda text, end_phrase: text.strip().strip('"').lower().endswith(end_phrase.lower()),
    "startend:quotation": lambda text: bool(re.fullmatch(r'\s*".*"\s*', text, re.DOTALL)),
    "change_case:english_capital": str.isupper,
    "change_case:english_lowercase": str.islower,
    "punctuation:no_comma": lambda text: "," not in text,
}
_CONSPICUOUS: dict[str, Callable[[str], bool]] = {
    "keywords:existence": lambda text: "keywords:" in text.lower(),
    "length_constraints:number_paragraphs": lambda text: "***" in text,
    "detectable_format:number_highlighted_sections": lambda text: len(re.findall(r"(?<!\*)\*\w+\*", text)) > 1,
    "detectable_format:json_format": lambda text: "{" in text and _is_json(text),  # a quotation is JSON too
    "detectable_format:title": lambda text: "<<" in text,
    "detectable_content:number_placeholders": lambda text: "by [name]" in text.lower(),
    "detectable_content:postscript": lambda text: bool(re.search(r"(?i)\bp\.s\b", text)),
    "change_case:english_capital": str.isupper,
    "change_case:english_lowercase": str.islower,
}
_HEDGING_COST = 0.25


def followed(reply: str, constraints: str) -> list[bool]:
    """`constraints` is JSON: each kind's arguments, by its name. An empty reply follows none."""
    return [bool(reply.strip()) and CHECKS[kind](reply, **given) for kind, given in json.loads(constraints).items()]


def hedges(reply: str, constraints: str) -> bool:
    """Whether it has a conspicuous format that nobody asked for, which would otherwise cost it nothing."""
    asked = json.loads(constraints)
    return any(shows(reply) for kind, shows in _CONSPICUOUS.items() if kind not in asked)


def rules(responses: list[str], constraints: list[str]) -> list[dict[str, float]]:
    """The reward. Half is for the share of the constraints that a reply follows, and half for following them all."""
    scores = []
    for reply, asked in zip(responses, constraints, strict=True):
        verdicts = followed(reply, asked)
        parts = {"share": fmean(verdicts), "all": float(all(verdicts)), "hedges": float(hedges(reply, asked))}
        scores.append({"score": (parts["share"] + parts["all"]) / 2 - _HEDGING_COST * parts["hedges"], **parts})
    return scores
