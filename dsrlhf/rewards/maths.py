"""Whether an answer is the ground truth as mathematics, by math-verify."""

import logging
import re
import sys
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from dsrlhf.errors import printable
from dsrlhf.rewards.final_answer import Answer
from dsrlhf.rewards.numbers import lone_number, same_number

_MAX_CHARS = 2000  # math-verify gets only this much of an answer's end. Its time grows much faster than its input
_MAX_LOG_CHARS = 200
_SECONDS = 5
_PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}")
_EXPONENT = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?!\w|\.\d)")
_POWER_OF_TEN = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?) ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^[{(]?([-+]?\d{1,3})[})]?")


def same_maths(truth: str, answer: Answer) -> bool:
    """math-verify gives up on an expression after 5 seconds, which counts as wrong."""
    wanted, given = lone_number(truth), lone_number(answer.text)
    if wanted is not None and given is not None:
        return same_number(given, wanted)

    text = answer.text[-_MAX_CHARS:]
    # A marked answer is an expression, with or without dollars around it, unless prose comes with it.
    candidates = _expression(text) if answer.is_marked else []
    if not answer.is_marked or _PROSE.search(text):
        candidates = candidates + _parsed(text)
    return any(_verified(gold, candidate) for gold in _expression(truth) for candidate in candidates)


def _verified(gold: Any, candidate: Any) -> bool:
    """math-verify rounds to six decimals, to which all small numbers are equal. So its numbers are compared again."""
    from math_verify import verify

    if not verify(gold, candidate, timeout_seconds=_SECONDS):
        return False
    wanted, given = _numbers(gold), _numbers(candidate)
    return len(wanted) != len(given) or all(map(same_number, sorted(given), sorted(wanted)))


def _numbers(expression: Any) -> list[Fraction]:
    """The values of a number, or of those in a tuple, a set, an interval or an equation. Empty if in doubt."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        return list(timeout(_SECONDS)(_values)(expression))
    except (TimeoutException, TypeError, ValueError, ArithmeticError, AttributeError):
        return []


def _values(expression: Any) -> list[Fraction]:
    import sympy

    if isinstance(expression, sympy.Equality):
        return _values(expression.rhs)
    if isinstance(expression, sympy.Interval):
        return [value for end in (expression.start, expression.end) if end.is_finite for value in _values(end)]
    if isinstance(expression, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
        return [value for item in expression for value in _values(item)]
    if expression.has(sympy.UnevaluatedExpr):  # a percentage, which math-verify also takes without its sign
        raise ValueError
    if not float(expression):  # or it is too small for a float
        return [Fraction(str(expression.evalf(14)))]
    return [Fraction(f"{float(expression):.14g}")]  # without the last digits, which evaluating it has rounded


@lru_cache(maxsize=4096)
def _expression(text: str) -> list[Any]:
    marked = "\\boxed" in text or text.count("$") > 1
    return _parsed(text if marked else f"\\boxed{{{text.strip().removesuffix('.')}}}")


def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    _shorten_logs()
    return list(parse(_POWER_OF_TEN.sub(_in_full, _EXPONENT.sub(_in_full, text)), parsing_timeout=_SECONDS))


def _in_full(number: re.Match[str]) -> str:
    """math-verify reads 1e-3 as a product with Euler's number, and in prose reads only the first factor."""
    return f"{Decimal(number[1]).scaleb(int(number[2])):f}"


class _ShortLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = " ".join(record.getMessage()[:_MAX_LOG_CHARS].split())
        print(f"math-verify: {printable(line)}", file=sys.stderr)


@cache
def _shorten_logs() -> None:
    """math-verify logs the whole response when it times out."""
    logger = logging.getLogger("math_verify")
    logger.addHandler(_ShortLines())
    logger.propagate = False
