"""Errors that the command line reports as a message, without a traceback."""

import difflib
import re
from collections.abc import Iterable


class DsrlhfError(Exception):
    """A run cannot go on, for a reason that the message explains."""

    exit_code = 1


class InputError(DsrlhfError):
    """Bad settings, data or model. The message names the file, row or key, and the fix."""

    exit_code = 2


class Diverged(DsrlhfError):
    """An update's loss or gradient was not finite, and the weights may be ruined."""

    def __init__(self, message: str, figures: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.figures = figures or {}  # as metrics


class JudgeUnavailable(DsrlhfError):
    """A judge's endpoint gave no answer, or refused."""


class Interrupted(DsrlhfError):
    """A signal asked the run to end."""


class GuardStop(DsrlhfError):
    """The guard stopped or paused the run."""

    exit_code = 3


def nearest(word: str, known: Iterable[str]) -> str:
    """The known name that `word` most resembles."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def without_secrets(text: str) -> str:
    """Without the login and the query that a URL may hold."""
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1", re.sub(r"//[^/\s]*@", "//", text))
