"""The spelling to which the MATH benchmark brings an answer before it compares two as text."""

import re
from collections.abc import Iterable

_INTEGER = "(0|-?[1-9][0-9]*)"


def without(text: str, pieces: Iterable[str]) -> str:
    for piece in pieces:
        text = text.replace(piece, "")
    return text


def math_spelling(text: str) -> str | None:
    """None for a text that has none."""
    text = without(text, ("\n", r"\!")).replace("\\\\", "\\").replace("tfrac", "frac").replace("dfrac", "frac")
    text, *units = without(text, (r"\left", r"\right", r"^{\circ}", r"^\circ", r"\$")).split("\\text{ ")
    if len(units) > 1:
        return None
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", without(text, (r"\\%", r"\%")))
    if assigned := re.fullmatch("[^=]{0,2}=([^=]*)", text):
        text = assigned[1]
    start, *radicands = text.split("\\sqrt")
    if "" in radicands:
        return None
    text = "\\sqrt".join([start, *map(_braced, radicands)]).replace(" ", "")
    start, *fractions = text.split("\\frac")
    too_short = [fraction for fraction in fractions if len(fraction) < 2 and fraction != "{"]
    if too_short[:1] == [""]:
        return None
    if not too_short:
        text = "\\frac".join([start, *(_braced(fraction, arguments=2) for fraction in fractions)])
    ratio = re.fullmatch(f"{_INTEGER}/{_INTEGER}", "1/2" if text == "0.5" else text)
    return f"\\frac{{{ratio[1]}}}{{{ratio[2]}}}" if ratio else text


def _braced(text: str, arguments: int = 1) -> str:
    """TeX's one-character arguments in braces, up to the first that has its own."""
    if not arguments or text.startswith("{"):
        return text
    return f"{{{text[0]}}}{_braced(text[1:], arguments - 1)}"
