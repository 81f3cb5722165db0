"""The workers of one program: a reward function's, a rule's, or an environment's."""

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from dsrlhf.errors import DsrlhfError, InputError
from dsrlhf.workers.serving import Program
from dsrlhf.workers.worker import LOAD_SECONDS, Host, NoResult, Preload, Worker


class Pool:
    """Workers start when they are first needed, and again after `close`. Any thread may use it.

    A reward spreads its calls over them with `map`. An episode takes one, and keeps it until it is over.
    """

    def __init__(
        self,
        make: Callable[[], Program],
        module: str,
        label: str,
        size: int = 1,
        on_full: Callable[[int, str], None] | None = None,
        shares: bool = True,
    ) -> None:
        """`module` is that of the program, and is imported once for all workers. `label` is for messages and `ps`.

        `on_full` gets the size and the reason for it, when a worker first has to be shared. Unless it `shares`, each
        user gets one of its own, whatever the size.
        """
        self._make = make
        self._module = module
        self._label = label
        self._on_full = on_full
        self._shares = shares
        self._preload: Preload | None = None
        self._lock = threading.Lock()
        self._mapping = threading.Lock()
        self._host: Host | None = None
        self._users: Counter[Worker] = Counter()
        self._reason = ""  # until `on_full` has been told
        self.size = size

    def resize(self, size: int, reason: str = "") -> None:
        """Workers that run go on. At 0, no further one starts."""
        self.size = size
        self._reason = reason

    def restart(self, preload: Preload) -> None:
        """From now on, workers begin with those libraries loaded, and share their memory."""
        self.close()
        self._preload = preload

    def take(self, may_add: bool = True) -> Worker:
        """The least busy worker, or with `may_add` a further one if all are busy. It waits for the worker's imports."""
        while True:
            worker = self._least_busy(may_add)
            try:
                self._wait_for_import(worker)
                return worker
            except DsrlhfError as error:  # code that takes a port or a lock can be imported only once
                worker.end()
                with self._lock:
                    if not (others := sum(not other.has_ended for other in self._users)):
                        raise
                    if not self._shares:
                        raise InputError(
                            f"{error}\nEach episode under way has a process that imports the file. Move what can be "
                            "done only once, such as taking a port, out of the import."
                        ) from None
                    self.resize(others, f"a further one failed ({error})")

    def give_back(self, worker: Worker, has_strays: bool = False) -> None:
        """`has_strays`: programs that its user started still run. They end with the worker, which is replaced."""
        with self._lock:
            if worker in self._users:
                self._users[worker] -= 1
                if has_strays and not self._users[worker] and self.size > 1:
                    worker.end()

    def ask(self, method: str) -> Any:
        """Something about the program, which any one worker knows."""
        worker = self.take(may_add=False)
        try:
            return worker.call(method, seconds=LOAD_SECONDS).result()
        finally:
            self.give_back(worker)

    def map(
        self, method: str, calls: Sequence[tuple[Any, ...]], seconds: float, at_once: int = 1, about: Sequence[str] = ()
    ) -> list[Any]:
        """Each worker has up to `at_once` calls under way, and `seconds` for each. Any failure ends all the workers.

        `about` has the words by which a message names each call. Threads take turns, so none fails for another's call.
        """
        with self._mapping:
            try:
                return self._map(method, calls, seconds, at_once, about)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._lock:
            host, self._host = self._host, None
            self._users.clear()
        if host:
            host.close()

    def _map(
        self, method: str, calls: Sequence[tuple[Any, ...]], seconds: float, at_once: int, about: Sequence[str]
    ) -> list[Any]:
        self._start_all()
        waiting = deque(range(len(calls)))
        under_way: dict[Future[Any], tuple[int, Worker]] = {}
        returned: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        results: list[Any] = [None] * len(calls)
        while waiting or under_way:
            if waiting and len(under_way) < at_once * self.size:
                index, worker = waiting.popleft(), self.take()
                call = worker.call(method, *calls[index], seconds=seconds)
                under_way[call] = index, worker
                call.add_done_callback(returned.put)
                continue
            call = returned.get()
            index, worker = under_way.pop(call)
            self.give_back(worker)
            try:
                results[index] = call.result()
            except NoResult as lost:
                if lost.cause == "timeout":
                    raise too_slow(self._label, seconds, about[index] if about else "") from None
                if lost.cause == "crash" or not under_way:
                    raise InputError(f"{self._label} ended its process, by a crash or an exit. Fix it.") from None
                waiting.clear()  # the call that is to blame follows
        return results

    def _start_all(self) -> None:
        """So that they import at the same time."""
        with self._lock:
            started = [self._start() for _ in range(self.size - len(self._users))]
        for worker in started:
            self._wait_for_import(worker)

    def _least_busy(self, may_add: bool) -> Worker:
        with self._lock:
            for ended in [worker for worker in self._users if worker.has_ended]:
                del self._users[ended]
                if not self._users:
                    ended.wait()  # the next one may need its port or its lock
            worker = min(self._users, key=self._users.__getitem__, default=None)
            has_room = not self._shares or (may_add and len(self._users) < self.size)
            if worker is None or (self._users[worker] and has_room):
                worker = self._start()
            elif may_add and self._users[worker] and self._reason and self._on_full:
                self._on_full(self.size, self._reason)
                self._reason = ""
            self._users[worker] += 1
            return worker

    def _start(self) -> Worker:
        if not self.size:
            raise DsrlhfError(f"The workers of {self._label} have been ended.")
        self._host = self._host or Host(self._module, self._label, self._preload)
        worker = self._host.start(self._make)
        self._users[worker] = 0
        return worker

    def _wait_for_import(self, worker: Worker) -> None:
        try:
            worker.loaded.result()
        except NoResult as lost:
            how = f"has not finished in {LOAD_SECONDS} seconds" if lost.cause == "timeout" else "has ended its process"
            raise InputError(f"The import of {self._label} {how}.") from None


def too_slow(label: str, seconds: float, about: str = "") -> InputError:
    """`label` is a setting with its value. The limit is set beside it."""
    section = label.partition("=")[0].rpartition(".")[0]
    which = f" for {about}" if about else ""
    return InputError(
        f"{label} gave no result within {seconds:g} seconds{which}. Fix it, or raise {section}.timeout_seconds."
    )
