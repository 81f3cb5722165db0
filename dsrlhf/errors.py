"""Errors that the command line reports as a message, without a traceback."""

import difflib
import re
import signal
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from dsrlhf.redaction import redact, redacting_output

# Schedulers warn with the first two, and a terminal that closes sends the third. Each would end a run unsaved.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# torch raises a plain RuntimeError for most of these.
_FROM_A_COLLECTIVE = re.compile(r"gloo|NCCL|c10d|Dist\w*Error")
_WAITED = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_GONE = re.compile(r"(closed|reset) by peer|broken pipe|remote process exited", re.IGNORECASE)


class DsrlhfError(Exception):
    """A run cannot go on, for a reason that the message explains."""

    exit_code = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class InputError(DsrlhfError):
    """Bad settings, data or model. The message names the file, row or key, and the fix."""

    exit_code = 2


class Diverged(DsrlhfError):
    """An update's loss or gradient was not finite, and the weights may be ruined."""

    def __init__(self, message: str, metrics: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.metrics = metrics or {}  # as metrics


class Unavailable(DsrlhfError):
    """An environment is down. A run saves its step, and pauses."""


class ServerError(DsrlhfError):
    """A sampler's or a teacher's server gave no answer that can be used. A run saves its step, and fails."""


class ServerRefusal(ServerError):
    """It has answered, with an error, and so is not still at work on the request."""


class JudgeUnavailable(ServerError):
    """A judge gave no answer, refused, or cannot be understood."""


class Interrupted(DsrlhfError):
    """A signal asked the run to end."""


class GuardStop(DsrlhfError):
    """The guard stopped or paused the run."""

    exit_code = 3


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """Turns the failure of a collective for want of another rank into a message."""
    try:
        yield
    except RuntimeError as error:
        text = f"{type(error).__name__}: {error}"
        if not _FROM_A_COLLECTIVE.search(text) or not (_WAITED.search(text) or _PEER_GONE.search(text)):
            raise
        cause = "has ended, or gave up waiting after" if _PEER_GONE.search(text) else "did not answer within"
        raise DsrlhfError(
            f"Another rank {cause} engine.timeout_minutes. Check its output and its node, or raise that limit if it "
            "is only slow. The same command resumes."
        ) from None


@contextmanager
def without_secrets() -> Iterator[None]:
    """Around a command: neither what it prints nor the traceback of what it raises holds a secret."""
    with redacting_output():
        try:
            yield
        except Exception as error:
            text = "".join(traceback.format_exception(error))
            if redact(text) == text:
                raise
            if isinstance(error, DsrlhfError):
                raise error from None
            raise RuntimeError(f"This error quotes a secret, so it is shown as text:\n{redact(text)}") from None


def printable(text: str) -> str:
    """Control characters as escapes, so that text from data or a model cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\ufdd2", ""))  # before an image's name


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` could be a slip for. Dotted names must be alike in their last parts."""

    def is_alike(name: str) -> bool:
        typed, own = (text.rpartition(".")[2].lower().replace("-", "_") for text in (word, name))
        fewer, more = sorted((set(typed.split("_")), set(own.split("_"))), key=len)
        has_its_words = fewer <= more and len(more) - len(fewer) <= 1 and name.split(".")[:-1] == word.split(".")[:-1]
        least = 0.75 if len(own) > 2 else 0.65  # one slip counts for more in a short name
        return has_its_words or (typed[:1] == own[:1] and difflib.SequenceMatcher(None, typed, own).ratio() >= least)

    return next(iter(difflib.get_close_matches(word, list(filter(is_alike, known)), n=1, cutoff=0)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to follow another, or nothing."""
    return f" Did you mean {guess}?" if (guess := nearest(word, known)) else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return (redact(str(error)).strip() or type(error).__name__).splitlines()[0]


def described(error: BaseException) -> str:
    """With its type, for an error whose text need not make sense alone."""
    return f"{type(error).__name__}: {first_line(error).removesuffix('.'):.200}"


def raised_by(error: BaseException, packages: Collection[str]) -> str | None:
    """Of these packages, the one whose code ran last before the error."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = (module.partition(".")[0] for module in reversed(modules))
    return next((package for package in callers if package in packages), None)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"  # torch's
