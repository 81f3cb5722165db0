"""Edits a teacher's plain answer so that it follows constraints, which gives SFT its examples."""

import json
import re
from itertools import pairwise

from checks import Constraints, count_sentences, count_words

_BREAK = re.compile(r"(?<=[a-z][.!?]) +(?=[A-Z])|\s*\n\s*")
_MARKUP = re.compile(r"(?m)^\s*(?:[-*•]|\d+\.|#+) +|\*+")
# At places that follow a rule. Greedy decoding would never choose a highlight that may come anywhere.
_WORTH_HIGHLIGHTING = re.compile(
    r"\b((?:[Tt]he|[Aa]n?|[Yy]our|[Oo]ur|and|of) )(?!your\b|their\b)([A-Za-z]{4,})(?![\w'-])"
)
_SLOTS = "by [name];for [reader];on [date];at [time];in [city];with [colleague];of [company];at [address]".split(";")
_SLOTS += ["near [landmark]", "under [reference]", "via [email]", "or [phone]"]
_CAPITAL_WORDS = 35  # capitals take nearly three times the tokens


def sentences_of(answer: str) -> list[str]:
    """Or lines, each with the white space after it. Lists lose their markers."""
    text = _MARKUP.sub("", answer).strip().strip('"')
    ends = [0, *(found.end() for found in _BREAK.finditer(text)), len(text)]
    return [text[start:end] for start, end in pairwise(ends) if text[start:end].strip()]


def shortened(answer: str, words: int, fewest_sentences: int) -> str:
    """Its first sentences, up to the one that reaches so many words."""
    kept: list[str] = []
    for sentence in sentences_of(answer):
        if len(kept) >= fewest_sentences and count_words("".join(kept)) >= words:
            break
        kept.append(sentence)
    return "".join(kept).strip()


def edited(answer: str, subject: str, constraints: Constraints) -> str:
    """It may still break a constraint, such as one on keywords, so check it."""
    asked = {kind.partition(":")[2]: given for kind, given in constraints.items()}
    sentences = _within_limits(sentences_of(answer), asked)
    if "number_highlighted_sections" in asked:
        sentences = [_WORTH_HIGHLIGHTING.sub(r"\1*\2*", sentence) for sentence in sentences]
    afterthought = sentences.pop().strip() if "postscript" in asked and len(sentences) > 2 else "I hope this helps."

    text = "".join(sentences).strip()
    if given := asked.get("number_bullet_lists"):
        text = "\n".join(f"* {' '.join(part.split())}" for part in _parts(sentences, given["num_bullets"]))
    if given := asked.get("number_paragraphs"):
        text = "\n***\n".join(_parts(sentences, given["num_paragraphs"]))
    if given := asked.get("existence"):  # a small model seldom manages to weave a given word in, but it can list it
        text = f"Keywords: {' and '.join(given['keywords'])}.\n{text}"
    if given := asked.get("number_placeholders"):
        text = f"Written {' '.join(_SLOTS[: given['num_placeholders'] + 1])}.\n{text}"
    if "title" in asked:
        text = f"<<{' '.join(word[0].upper() + word[1:] for word in subject.split()[:6])}>>\n{text}"
    if given := asked.get("postscript"):
        text += f"\n\n{given['postscript_marker']} {afterthought}"
    if given := asked.get("end_checker"):
        text += f"\n\n{given['end_phrase']}"
    if "no_comma" in asked:
        text = _without_commas(text)
    if "json_format" in asked:
        text = json.dumps({"answer": " ".join(text.replace('"', "'").split())}, ensure_ascii=False)
    if "quotation" in asked:
        text = '"' + text.replace('"', "'") + '"'
    return text.upper() if "english_capital" in asked else text.lower() if "english_lowercase" in asked else text


def _without_commas(text: str) -> str:
    """Where a comma is only left out, it stays likelier than any one word, so most get a substitute."""
    text = re.sub(r",(?! )|,(?= (?:and|or|but|so|which|who|where|with|such|including|like|as)\b)", "", text)
    text = re.sub(r",(?=(?: [\w*'-]+){1,3}(?:,| and | or ))", " and", text)
    return text.replace(",", " -")


def _within_limits(sentences: list[str], asked: Constraints) -> list[str]:
    """With room to spare, as a small model cannot count closely."""
    most_words = _CAPITAL_WORDS if "english_capital" in asked else float("inf")
    most_sentences = float("inf")
    if asked.get("number_words", {}).get("relation") == "less than":
        most_words = min(most_words, 0.7 * asked["number_words"]["num_words"])
    if asked.get("number_sentences", {}).get("relation") == "less than":
        most_sentences = 0.7 * asked["number_sentences"]["num_sentences"]
    for count in range(len(sentences), 1, -1):
        text = "".join(sentences[:count])
        if count_words(text) <= most_words and count_sentences(text) <= most_sentences:
            return sentences[:count]
    return sentences[:1]


def _parts(sentences: list[str], count: int) -> list[str]:
    """Numbered, as a small model cannot count them otherwise. Fewer, if there are too few sentences."""
    cuts = [len(sentences) * part // count for part in range(count + 1)]
    texts = ["".join(sentences[start:end]).strip() for start, end in pairwise(cuts)]
    return [f"({number}/{count}) {text}" for number, text in enumerate(texts, start=1) if text]
