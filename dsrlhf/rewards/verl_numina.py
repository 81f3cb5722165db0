"""verl's score on the numina_* data sources. It is lenient: any of three comparisons may accept the answer."""

import math
import re
from contextlib import suppress
from typing import Any

from dsrlhf.rewards.math_spelling import math_spelling, without

_SECONDS = 10  # for one computation
_LONGEST = 1000  # characters of an answer that are compared loosely
_UNITS = "degree cm centimeter meter mile second minute hour day week month year foot feet inch yard liter".split()
_WORDS = {" or ": " , ", " and ": " , ", "million": "*10^6", "billion": "*10^9", "trillion": "*10^12"}
_SYMBOLS = str.maketrans({"√": "sqrt", "π": "pi", "∞": "inf", "\u222a": "U", "·": "*", "\u00d7": "*"})
_INTERVALS = {"": "[]", ".Ropen": "[)", ".Lopen": "(]", ".open": "()"}  # as SymPy prints them
_FRACTION = re.compile("-?[0-9]+.?/0*[1-9][0-9]*.?$")


def numina_score(response: str, truth: Any) -> float:
    answer, truth = _answer_in(response), str(truth)
    if _spelling(answer) == _spelling(truth) or _same_algebra(_plain(answer), _plain(truth)):
        return 1.0
    try:
        return float(any(_loosely_same(answer, truth, pi) for pi in (math.pi, 3.14)))
    except (ValueError, IndexError, OverflowError):  # a subscript on no number, or an empty truth
        return 0.0


def _answer_in(text: str) -> str:
    """Each phrase narrows the text further."""
    for phrase in ("answer:", "answer is", "answers are"):
        text = _after_last(phrase, text)
    for phrase in ("is answer", "is the answer", "are answers", "are the answers"):
        text = _before_last(phrase, text)
    text = _before_last(". ", _boxed(text) or text)
    for phrase in ("be ", "is ", "are ", "=", ": ", "get ", "be\n", "is\n", "are\n", ":\n", "get\n"):
        text = _after_last(phrase, text)
    return text


def _after_last(phrase: str, text: str) -> str:
    at = text.lower().rfind(phrase)
    return text if at < 0 else text[at + len(phrase) :].strip()


def _before_last(phrase: str, text: str) -> str:
    at = text.lower().rfind(phrase)
    return text if at < 0 else text[:at].strip()


def _boxed(text: str) -> str:
    _, found, rest = text.rpartition("\\boxed" if "\\boxed" in text else "\\fbox")
    depth = 0
    for brace in re.finditer("[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth and brace[0] == "}":
            return rest[rest.index("{") + 1 : brace.start()].strip()
    return ""


def _out_of_text(text: str) -> str:
    found = re.match(r"\\text\{(.+)\}$", text)
    return found[1] if found else text


def _spelling(text: str) -> str:
    text = _out_of_text(text.strip()).strip()
    spelling = math_spelling(text)
    return text if spelling is None else spelling


def _plain(text: str) -> str:
    """In lower case, without LaTeX and units."""
    from pylatexenc.latex2text import LatexNodes2Text

    text = re.sub(r"\\?[%$]", "", _out_of_text(text))
    for word, meaning in _WORDS.items():
        text = text.replace(word, meaning)
    for unit in _UNITS:
        text = re.sub(rf"{unit}(es)?s? *(\^[0-9]+)?", "", text)
    text = re.sub(r"\^ *\\circ", "", text)
    text = re.sub(r",\\! *", "", text[1:-1] if text[:1] + text[-1:] == "{}" else text)
    if (number := _nearly_whole(text)) is not None:
        text = str(round(number))
    if "\\" in text:
        with suppress(Exception):  # on broken LaTeX the library raises anything
            spaced = re.sub(r"\\[td]?frac", r" \\frac", text)  # so that a mixed number keeps its two parts
            text = LatexNodes2Text().latex_to_text(spaced).translate(_SYMBOLS).strip()
    text = re.sub("([0-9]) +([0-9])", r"\1+\2", re.sub("- *", "-", text)).lower()
    return str(int(float(text.replace(",", "")))) if _is_whole(text) else text


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _nearly_whole(text: str) -> float | None:
    number = _number(text)
    return number if number is not None and math.isfinite(number) and abs(number - round(number)) <= 1e-7 else None


def _is_whole(text: str) -> bool:
    return _nearly_whole(_ungrouped(text)) is not None


def _ungrouped(text: str) -> str:
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)


def _same_algebra(answer: str, truth: str) -> bool:
    if answer == truth or not answer:
        return answer == truth
    given, wanted = _elements(answer), _elements(truth)
    if len(given) != len(wanted) or (len(wanted) > 1 and answer[0] + answer[-1] != truth[0] + truth[-1]):
        return False
    return all(map(_same_element, given, wanted))


def _elements(text: str) -> list[str]:
    text = _ungrouped(text)
    if re.fullmatch(r"[][()][^][()]+[][()]", text):
        return [element.strip() for element in text[1:-1].split(",")]
    return [text] if text else []


def _same_element(answer: str, truth: str) -> bool:
    """A fraction must be reduced, and a whole number worked out."""
    if _FRACTION.match(answer) and _FRACTION.match(truth):
        return answer == truth
    difference = f"({truth})-({answer})"
    # SymPy evaluates the text as Python. With two letters and no quotes, it can spell no name that does harm.
    letters = set(filter(str.isalpha, without(difference, ("sqrt", "frac"))))
    has_quote_or_large_power = re.search(r"""['"]|\^([{(]|[0-9][0-9^])""", difference)
    if _is_whole(answer) != _is_whole(truth) or len(letters) > 2 or has_quote_or_large_power:
        return False
    return _computed(_is_zero, difference.replace("^", "**")) is True


def _is_zero(expression: str) -> bool:
    import sympy
    from sympy.parsing.sympy_parser import implicit_multiplication_application, standard_transformations

    rules = (*standard_transformations, implicit_multiplication_application)
    return bool(sympy.simplify(sympy.parse_expr(expression, transformations=rules)) == 0)


def _computed(function: Any, text: str) -> Any:
    """None where it fails or takes too long."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    with suppress(Exception, TimeoutException):
        return timeout(_SECONDS)(function)(text)
    return None


def _loosely_same(answer: str, truth: str, pi: float = math.pi) -> bool:
    """Brackets do not count, and a number may be off by a ten-thousandth, or by a factor of 100."""
    answer, truth = _evaluated(answer, pi)[:_LONGEST], _evaluated(truth, pi)
    if answer.strip().lower() == truth.strip().lower() or answer.replace(" ", "") == truth.replace(" ", ""):
        return True
    given, wanted = (_number(text.replace("{,}" if "{,}" in text else ",", "")) for text in (answer, truth))
    if given is not None and wanted is not None:
        return any(math.isclose(value, given, rel_tol=1e-4) for value in (wanted / 100, wanted, wanted * 100))
    if not answer:
        return False
    answer, truth = answer.strip(), truth.strip()
    if (interval := re.fullmatch(r"Interval([.\w]*)\((.*)\)", answer)) and interval[1] in _INTERVALS:
        answer = interval[2].join(_INTERVALS[interval[1]])
    ends = answer[:1] + answer[-1:]
    loose = "[]()" if ends + truth[:1] not in ("[](", "()[") and ends in ("[]", "()") else ""
    if without(answer.strip(loose), "{}()") == without(truth.strip(loose), "{}()"):
        return True
    if ends in _INTERVALS.values() and ends == truth[0] + truth[-1] and _same_lists(answer[1:-1], truth[1:-1]):
        return True
    if "," in answer and answer.count(",") == truth.count(","):
        return _same_lists(*(re.sub(r"\s*,\s*", ",", text) for text in (answer, truth)))
    is_point = answer.startswith("Point") and truth[0] + truth[-1] == "()"
    return is_point and _same_lists(answer[answer.find("(") + 1 : -1], truth[1:-1])


def _same_lists(answer: str, truth: str) -> bool:
    given, wanted = answer.split(","), truth.split(",")
    return len(given) == len(wanted) and all(map(_loosely_same, given, wanted))


def _evaluated(text: str, pi: float) -> str:
    """Without a dollar, a percent sign or a base, and as a number where it is arithmetic with pi."""
    if re.match(r"\$\d", text):
        return text[1:]
    if re.match(r"\d+(\.\d+)?\\?%$", text):
        return without(text, "\\%")
    if "_" in text:
        return str(int(float(text.partition("_")[0])))
    if "\\pi" not in text:
        return text
    text, *pieces = text.split("\\pi")
    for piece in pieces:
        text += f"{'' if text[-1:].isdigit() else '1'}*{pi}{piece}"
    # Python reads what follows a # as a comment.
    is_arithmetic = re.fullmatch(r"[-+*/0-9.,()[\]{}\s]+", re.sub(r"#[^\r\n]*", "", text).replace("**", "^"))
    value = _computed(eval, text) if is_arithmetic else None
    return text if value is None else str(value)
