"""A limit on how long a reward may take in this process."""

import faulthandler
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from dsrlhf.errors import InputError

SAMPLE_SECONDS, BATCH_SECONDS = 60.0, 1800.0
GRACE_SECONDS = 30.0


class Late(KeyboardInterrupt):
    """It gets past the function's own `except Exception`, and out of an event loop."""


def too_slow(label: str, seconds: float, response: str | None = None) -> InputError:
    prefix = label.partition("=")[0].rpartition(".")[0]
    which = "" if response is None else f" for the response {response!r:.60}"
    return InputError(
        f"{label} gave no result within {seconds:g} seconds{which}. Mend it, or raise {prefix}.timeout_seconds."
    )


@contextmanager
def time_limit(seconds: float, label: str) -> Iterator[Callable[[], None]]:
    """Code that no signal can interrupt ends the process a little later, with a traceback that names it.

    It yields a function that starts the time anew.
    """
    due = 0.0
    is_over = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        if time.monotonic() < due and callable(handler):
            handler(number, frame)  # an alarm of the function's own
        else:
            raise Late

    def renew() -> None:
        nonlocal due
        if is_over:  # a task that is cancelled later
            return
        due = time.monotonic() + seconds - 0.01
        if may_signal:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)
        faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=2)

    may_signal = threading.current_thread() is threading.main_thread()
    if may_signal:
        handler, timer = signal.signal(signal.SIGALRM, interrupt), signal.getitimer(signal.ITIMER_REAL)
    renew()
    try:
        yield renew
    except Late:
        raise too_slow(label, seconds) from None
    finally:
        is_over = True
        faulthandler.cancel_dump_traceback_later()
        if may_signal:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
