"""A program that forks workers, and ends them with all that they started when the trainer closes its socket or dies.

It runs none of the user's code. So workers start in milliseconds and share the interpreter's memory, but no socket,
thread or generator, and none shares a process with the trainer's CUDA.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from dsrlhf.workers.serving import in_session, serve

GRACE_SECONDS = 5  # for a worker's `finally` blocks, `close` methods and exit handlers
_PR_SET_CHILD_SUBREAPER = 36
_ENDED_AT_ONCE = 32  # an interpreter that exits writes to most of the memory that it shared


def end(worker: psutil.Process) -> None:
    """With the programs that it has started. Some have a session of their own, as an MCP server does."""
    started = []
    with suppress(psutil.Error):
        started = worker.children(recursive=True)
    _end_groups([worker])
    _kill(started)
    for orphan in in_session(worker.pid):
        with suppress(OSError):
            os.kill(orphan, signal.SIGKILL)


def _end_groups(workers: Sequence[psutil.Process]) -> None:
    for worker in workers:
        with suppress(psutil.Error):
            worker.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(_is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.005)
    for worker in workers:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _fork_workers(control: socket.socket) -> int | None:
    """One for each socket that the trainer sends. In a worker it returns that socket."""
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if not os.fork():
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors[0]
        os.close(descriptors[0])
    return None


def _end_all() -> None:
    host = psutil.Process()
    descendants = host.children(recursive=True)
    workers = host.children()
    for first in range(0, len(workers), _ENDED_AT_ONCE):
        _end_groups(workers[first : first + _ENDED_AT_ONCE])
    descendants += host.children(recursive=True)
    _kill(descendants)
    psutil.wait_procs(descendants, GRACE_SECONDS)


def main() -> None:
    descriptor, module, path = sys.argv[2:]
    del sys.argv[1:]  # the user's file may read them as it is imported
    sys.path += [entry for entry in json.loads(path) if entry not in sys.path]  # what a script has added
    importlib.import_module(module)
    if preload := json.load(sys.stdin):
        sys.path[:], libraries = preload
        for library in libraries:
            with suppress(Exception):  # some are made by another, and cannot be imported by name
                importlib.import_module(library)
    if sys.platform == "linux":  # a program whose parent has ended becomes the host's child, whatever its session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    gc.freeze()  # a collection in a worker would copy each page that it visits
    trainer = _fork_workers(socket.socket(fileno=int(descriptor)))
    if trainer is None:
        _end_all()
    else:
        serve(Connection(trainer))


if __name__ == "__main__":
    main()
