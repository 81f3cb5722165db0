"""Requests to a user's server, with a key from the environment, a time limit and bounded retries."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from dsrlhf.errors import InputError

CONNECT_SECONDS = 10
_LONGEST_PAUSE = 30
_LONGEST_WAIT = 10**6  # seconds; a socket takes little more
_PASSING = (408, 429, 500, 502, 503, 504, 529)

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Servers send fractions of a second, which the standard lacks. One that makes no sense is ignored."""
        with suppress(ValueError):
            return min(max(0.0, float(retry_after)), self.retry_after_max)
        with suppress(urllib3.exceptions.InvalidHeader):
            return super().parse_retry_after(retry_after)
        return 0.0


class _TimedConnection(HTTPConnection):
    """Its limit is for the whole answer. urllib3's is for each read, so a server that trickles bytes never meets it."""

    def getresponse(self) -> Any:
        is_late = threading.Event()
        connection = self.sock

        def hang_up() -> None:
            is_late.set()
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

        timer = threading.Timer(self.timeout, hang_up)  # type: ignore[arg-type]
        timer.daemon = True
        timer.start()
        try:
            return super().getresponse()
        finally:
            timer.cancel()
            if is_late.is_set():
                raise TimeoutError


class _TimedSecureConnection(_TimedConnection, HTTPSConnection):
    pass


class _TimedHTTPPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _TimedConnection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TimedSecureConnection


class Connections(urllib3.PoolManager):
    """Only for requests that do no harm when they are sent twice."""

    def __init__(
        self, key_variable: str, at_once: int, seconds: float, retries: int, longest_asked_pause: int = _LONGEST_PAUSE
    ) -> None:
        key = os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{key_variable} holds a line break or another character that no key has. Set it again.")
        super().__init__(
            maxsize=at_once,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=min(seconds, _LONGEST_WAIT)),
            retries=_Retry(
                retries,
                allowed_methods=None,
                status_forcelist=_PASSING,
                raise_on_status=False,
                backoff_factor=0.5,
                backoff_max=_LONGEST_PAUSE,
                retry_after_max=longest_asked_pause,
            ),
        )
        self.pool_classes_by_scheme = {"http": _TimedHTTPPool, "https": _SecurePool}


def ask_each(ask: Callable[[Asked], Answer], requests: Sequence[Asked], at_once: int) -> list[Answer]:
    """The answers, in order. No request starts after a failure, which raises without waiting for the others."""
    errors: list[Exception] = []

    def answer(index: int) -> tuple[int, Answer]:
        if errors:
            raise errors[0]
        try:
            return index, ask(requests[index])
        except Exception as error:
            errors.append(error)
            raise

    with ThreadPool(max(1, min(at_once, len(requests)))) as threads:  # daemons, so a signal does not wait either
        done = dict(threads.imap_unordered(answer, range(len(requests))))
    return [done[index] for index in range(len(requests))]
