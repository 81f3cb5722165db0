"""The trainer's side of a worker: calls with a time limit, and who is to blame when it hangs or crashes."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import psutil

from dsrlhf.errors import DsrlhfError
from dsrlhf.redaction import relay, remember_known
from dsrlhf.workers.host import GRACE_SECONDS, end
from dsrlhf.workers.serving import LOAD, Program, Report, WorkerCall

LOAD_SECONDS = 600  # for the user's imports
_SLACK_SECONDS = 0.5  # in which a worker that still runs reports an `async` call's timeout itself
_LONGEST_POLL_SECONDS = 2

# "bystander": the worker has ended over another owner's call.
Cause = Literal["timeout", "crash", "bystander"]


class NoResult(Exception):
    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Preload(NamedTuple):
    """The libraries that the user's code imports, and the state that it has set up for them."""

    modules: list[str]
    path: list[str]
    environment: dict[str, str]


class Host:
    """Starts workers. They end when it is closed or dropped, or when this process ends, however that happens."""

    def __init__(self, module: str, label: str, preload: Preload | None = None) -> None:
        """Its workers share that module of ours. `label` is for `ps`."""
        self._control, theirs = socket.socketpair()
        arguments = [label, str(theirs.fileno()), module, json.dumps(list(map(str, sys.path)))]
        environment = preload.environment if preload else os.environ
        with theirs:
            # In a session of its own, so that a signal to the job spares it until the step is saved.
            process = subprocess.Popen(
                [sys.executable, "-m", "dsrlhf.workers.host", *arguments],
                env={"PYTHONHASHSEED": "0", **environment},  # for a set's order, on each rank and after a resume
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        assert process.stdin and process.stdout and process.stderr
        relays = [relay(process.stdout, 1), relay(process.stderr, 2)]
        self.close = weakref.finalize(self, _close, self._control, process, relays)
        with suppress(OSError), process.stdin:  # its workers then count as crashed
            process.stdin.write(json.dumps([preload.path, preload.modules] if preload else None).encode())

    def start(self, make: Callable[[], Program]) -> "Worker":
        ours, theirs = socket.socketpair()
        with ours, theirs:
            with suppress(OSError):  # the worker then counts as crashed
                socket.send_fds(self._control, [b"w"], [theirs.fileno()])
            return Worker(Connection(ours.detach()), make)


def _close(control: socket.socket, process: subprocess.Popen[bytes], relays: list[threading.Thread]) -> None:
    with control, suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold a copy of it
    process.wait()
    for thread in set(relays) - {threading.current_thread()}:  # a collection may run in any thread
        thread.join(GRACE_SECONDS)


class Worker:
    """Any thread may call it."""

    def __init__(self, connection: Connection, make: Callable[[], Program]) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._calls: dict[int, tuple[WorkerCall, Future[Any]]] = {}  # those without an answer, by number
        self._running: int | None = None
        self._silent_since = time.monotonic()
        self._cause: Cause | None = None  # once it has ended, what further calls are told
        self._process: psutil.Process | None = None
        self._listener = threading.Thread(target=self._listen, name="dsrlhf-worker", daemon=True)
        self._listener.start()
        self.loaded = self.call(LOAD, make, seconds=LOAD_SECONDS)

    @property
    def has_ended(self) -> bool:
        return self._cause is not None

    def call(self, method: str, *arguments: Any, seconds: float, owner: int = 0) -> Future[Any]:
        """Of its program. The limit counts from when it begins. The future may raise `NoResult` or a `DsrlhfError`."""
        future: Future[Any] = Future()
        with self._sending:  # calls arrive in the order in which they are noted
            with self._lock:
                if self._cause:
                    future.set_exception(NoResult(self._cause))
                    return future
                is_alone = not self._calls and method != LOAD  # whose report has the process id
                request = WorkerCall(next(self._numbers), owner, seconds, method, arguments, is_alone)
                if is_alone:
                    self._running, self._silent_since = request.number, time.monotonic()
                self._calls[request.number] = request, future
            with suppress(OSError):  # the listener finds that it has ended
                self._connection.send(request)
        return future

    def end(self) -> None:
        """Returns at once, as do the calls that are under way."""
        self._fail_calls("crash", blames_one=False)
        with suppress(OSError), self._lock:
            if not self._connection.closed:
                with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
                    same.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        """Until the process of a worker that has ended is gone."""
        self._listener.join()

    def _listen(self) -> None:
        cause: Cause = "timeout"
        try:
            while (left := self._seconds_left()) > 0 or self._connection.poll():
                if self._connection.poll(min(max(left, 0), _LONGEST_POLL_SECONDS)):
                    self._take(self._connection.recv())
        except (EOFError, OSError):
            cause = "crash"
        finally:
            self._fail_calls(cause, blames_one=True)
            if self._process:
                end(self._process)
            with self._sending, self._lock:
                self._connection.close()

    def _seconds_left(self) -> float:
        """Until its silence means that it hangs."""
        with self._lock:
            calls = [self._calls[self._running]] if self._running in self._calls else self._calls.values()
            limit = max((request.seconds for request, _ in calls), default=float("inf"))
            return self._silent_since + limit + _SLACK_SECONDS - time.monotonic()

    def _take(self, report: Report) -> None:
        with self._lock:
            self._silent_since = time.monotonic()
            if report.kind == "running":
                self._running = report.number
                if self._process is None:
                    with suppress(psutil.Error):
                        self._process = psutil.Process(report.value)
                return
            if report.number not in self._calls:  # it has been ended
                return
            request, future = self._calls.pop(report.number)
        if report.kind == "result":
            if request.method == LOAD:
                remember_known(report.value)
            future.set_result(report.value)
        else:
            future.set_exception(report.value if isinstance(report.value, DsrlhfError) else NoResult("timeout"))

    def _fail_calls(self, cause: Cause, blames_one: bool) -> None:
        """The call that was running is to blame, or else all that were under way."""
        with self._lock:
            calls, self._calls = self._calls, {}
            self._cause = self._cause or ("bystander" if calls and blames_one else "crash")
            culprits = [self._running] if blames_one and self._running in calls else list(calls)
        for number, (_, future) in calls.items():
            future.set_exception(NoResult(cause if number in culprits else "bystander"))
