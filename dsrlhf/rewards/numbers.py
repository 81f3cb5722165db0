"""Numbers as people and models write them, and when two are the same."""

import re
from fractions import Fraction

RELATIVE_TOLERANCE = Fraction(101, 10**8)  # a little over 1e-6, so that 0.333333 is a third
# A small number that is rounded to six decimals passes too, if that keeps four digits of it.
_SIX_DECIMALS = Fraction(1, 2 * 10**6)
_FOUR_DIGITS = Fraction(1, 10**4)

_NUMBER = re.compile(
    r"""[\s*]* (?P<sign>[-+\u2212]?) \s* \\?[$€£]? \s* (?P<late_sign>-?)
    (?P<number> (?: \d{1,3} (?:,\d{3}){1,30} | \d{1,99} ) (?:\.\d{1,99})? | \.\d{1,99} )
    (?: (?: [eE] | [ ]? (?:\\times|\\cdot|[x*\u00d7\u00b7]) [ ]? 10 \^ [{(]? ) (?P<exponent>[-+]?\d{1,3}) [})]? )?
    (?: [ ]?/[ ]? (?P<divisor>\d{1,99}) )?
    (?! [.,]?\d | [ ]?/[ ]?\d | [eE][-+]?\d | \^ )  # "1,8" and "1^2" are not the number 1""",
    re.VERBOSE | re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MAX_CHARS = 512  # the rest of a text is ignored


def leading_number(text: str) -> Fraction | None:
    """The number that the text starts with. Words may follow it, such as a unit."""
    return _value(_NUMBER.match(_tidy(text)))


def lone_number(text: str) -> Fraction | None:
    """The number that is the whole text, but for a full stop."""
    return _value(_NUMBER.fullmatch(_tidy(text).removesuffix("."))) if len(text) <= _MAX_CHARS else None


def last_number(text: str) -> Fraction | None:
    numbers = re.findall(r"(?:(?<!\w)-)?\d[\d,]*(?:\.\d+)?(?:[eE][-+]?\d+)?", text, re.ASCII)
    return leading_number(numbers[-1]) if numbers else None


def same_number(given: Fraction, truth: Fraction) -> bool:
    """A whole number must be met exactly. Another may be rounded, relative to its size."""
    if truth.denominator == 1:
        return given == truth
    difference = abs(given - truth)
    size = max(abs(given), abs(truth))
    return difference <= max(RELATIVE_TOLERANCE * size, min(_SIX_DECIMALS, _FOUR_DIGITS * size))


def _tidy(text: str) -> str:
    text = " ".join(text.lstrip()[:_MAX_CHARS].split()).replace("{,}", ",").replace(",\\!", ",")
    if re.search(r"\d ?\\[dt]?frac", text):  # a mixed number: 1\frac{1}{2} must not become 11/2
        return text
    return _LATEX_FRACTION.sub(r"\1/\2", text)


def _value(match: re.Match[str] | None) -> Fraction | None:
    if not match or not int(match["divisor"] or 1):
        return None
    number = Fraction(match["number"].replace(",", "")) * Fraction(10) ** int(match["exponent"] or 0)
    number /= int(match["divisor"] or 1)
    return -number if match["sign"] in ("-", "\u2212") or match["late_sign"] else number
