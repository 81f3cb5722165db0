"""Draws constraints at random, and puts them into a prompt's words."""

import random
import re
from collections import Counter
from typing import Any

from checks import CHECKS, Constraints
from wordings import WORDINGS

_HELD_OUT_WORDINGS = 2

# The kinds that a small model is slow to learn come up more often.
_WEIGHTS = dict.fromkeys(CHECKS, 2) | {
    "punctuation:no_comma": 5,
    "startend:quotation": 4,
    "startend:end_checker": 3,
    "change_case:english_lowercase": 3,
    "detectable_format:title": 1,
    "keywords:frequency": 1,
    "length_constraints:number_words": 1,
}
_CONFLICTS = [
    {"english_capital", "english_lowercase"},
    {"number_bullet_lists", "number_paragraphs", "number_sentences", "json_format"},
    {"number_words", "number_sentences"},
    {"existence", "frequency"},
    {"postscript", "end_checker"},
    *({"json_format", other} for other in ("quotation", "title", "postscript", "end_checker", "english_capital")),
    *({"number_bullet_lists", other} for other in ("quotation", "number_highlighted_sections")),
]
_ANY_WORDS = """adventure balance bridge candle change colour courage dance dream energy family friend future garden
glass history home hope idea journey laughter light magic memory morning music nature ocean patience people power
quality rain reason river secret shadow smile story success surprise team travel trust value water winter
wonder""".split()
_USUAL_WORDS = "also can very good great like make many more new time world help important your with".split()
_ENDINGS = """Thanks for reading.|Do you want to know more?|That is all for today.|Let me know what you think.
|Good luck!|See you next time.|What else would you like to know?|And that is the end of it.|I hope that was useful.
|Over and out.|Shall I go on?|Have a wonderful day!|Feel free to write back.|Does that answer your question?
|Yours truly.|Stay curious.|The rest is up to you.|Would you like another one?|Call us today!|Now you know.
|Cheers!""".split("|")
_ENDING_FORMS = ["Never forget the {}.", "Here's to {}!", "Who needs more {}?", "It all comes down to {}."]
_NUMBERS = "zero one two three four five six seven eight nine ten".split()


def draw_kinds(rng: random.Random) -> list[str]:
    count = rng.choices([1, 2, 3], [3, 4, 3])[0]
    while True:
        kinds = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=count)
        names = {kind.partition(":")[2] for kind in kinds}
        if len(names) == count and all(len(names & conflict) < 2 for conflict in _CONFLICTS):
            return kinds


def _long_words(text: str) -> list[str]:
    return re.findall(r"\b[a-z]{5,}\b", text.lower())


def draw_arguments(kind: str, task: str, answer: str, rng: random.Random, ending: str = "") -> dict[str, Any]:
    """With an answer, its keywords are ones that suit it. `ending` is a sentence that may serve as an end phrase."""
    of_task = _long_words(task)[1:]
    counts = Counter(_long_words(answer))
    relation = rng.choice(["at least", "less than"])
    match kind.partition(":")[2]:
        case "existence":
            unasked = [word for word in counts if word not in of_task]
            return {"keywords": rng.sample(unasked + _ANY_WORDS, rng.choice([1, 2, 2, 3]))}
        case "frequency":
            repeated = [word for word, count in counts.items() if count > 1]
            word = rng.choice(repeated or rng.choice([of_task, _ANY_WORDS]) or _ANY_WORDS)
            if rng.random() < 0.25:
                return {"keyword": word, "relation": "less than", "frequency": rng.randint(2, 4)}
            return {"keyword": word, "relation": "at least", "frequency": rng.randint(2, max(counts[word], 3))}
        case "forbidden_words":
            pool = dict.fromkeys([*of_task, *rng.sample(_USUAL_WORDS, 2), *rng.sample(_ANY_WORDS, 2)])
            return {"forbidden_words": rng.sample(list(pool), rng.randint(1, 3))}
        case "number_words":
            bounds = [50, 60, 70, 80, 100] if relation == "at least" else [20, 30, 40, 50, 60, 100, 150]
            return {"relation": relation, "num_words": rng.choice(bounds)}
        case "number_sentences":
            return {"relation": relation, "num_sentences": rng.randint(3, 8)}
        case "number_paragraphs":
            return {"num_paragraphs": rng.choice([2, 2, 3, 3, 4, 5])}
        case "number_bullet_lists":
            return {"num_bullets": rng.choice([2, 3, 3, 4, 5, 6])}
        case "number_highlighted_sections":
            return {"num_highlights": rng.randint(2, 5)}
        case "number_placeholders":
            return {"num_placeholders": rng.randint(2, 8)}
        case "postscript":
            return {"postscript_marker": rng.choice(["P.S.", "P.S.", "P.P.S"])}
        case "end_checker":
            composed = rng.choice(_ENDING_FORMS).format(rng.choice(_ANY_WORDS))
            borrowed = ending if re.fullmatch(r"[A-Z][\w ']{10,60}[.!?]\s*", ending) else composed
            return {"end_phrase": rng.choice([borrowed, rng.choice(_ENDINGS)]).strip()}
    return {}


def worded(task: str, constraints: Constraints, held_out: bool, rng: random.Random) -> str:
    before: list[str] = []
    after: list[str] = []
    can_go_on = bool(re.fullmatch(r"[^.?:]*\.", task))
    for kind, given in constraints.items():
        wordings = WORDINGS[f"{kind} {given.get('relation', '')}".strip()]
        wordings = wordings[-_HELD_OUT_WORDINGS:] if held_out else wordings[:-_HELD_OUT_WORDINGS]
        wording = rng.choice([each for each in wordings if can_go_on or each[0].isupper()])
        text = re.sub(r"\b(1|one) times", "once", wording.format(**_blanks(given, rng)))
        if wording[0].isupper():
            (before if rng.random() < 0.15 else after).append(text)
        else:
            task = task[:-1] + ("" if text[0] == "," else " ") + text
            can_go_on = False
    gap = rng.choice([" ", " ", " ", "\n", "\n\n"])
    # What ends without a full stop, such as an example, ends its line.
    return "".join(part + (gap if part[-1] in '.?!"' else "\n") for part in (*before, task, *after)).strip()


def _blanks(given: dict[str, Any], rng: random.Random) -> dict[str, str]:
    quote = rng.choice(['"', '"', "'", ""])
    spells = rng.random() < 0.3
    blanks = {"marker": given.get("postscript_marker", ""), "phrase": given.get("end_phrase", "")}
    blanks["word"] = f"{quote}{given.get('keyword')}{quote}"
    for value in given.values():
        if isinstance(value, list):
            *others, last = (f"{quote}{word}{quote}" for word in value)
            blanks["words"] = rng.choice([" and ", ", "]).join([", ".join(others), last]) if others else last
        elif isinstance(value, int):
            for name, number in (("n", value), ("below", value - 1)):
                blanks[name] = _NUMBERS[number] if spells and number < len(_NUMBERS) else str(number)
    return blanks
