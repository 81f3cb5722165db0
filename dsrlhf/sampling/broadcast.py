"""A broadcast from rank 0's device to a server's workers, in a group that is outside the job's own.

The server takes its part while it answers a request. NCCL never notices that the other side has died, but that
request does. So both run in threads, and the caller waits for whichever fails first.
"""

import os
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from dsrlhf.connections import CONNECT_SECONDS


class Meeting(NamedTuple):
    """Where the workers find rank 0. The fields have the names that both servers use."""

    master_address: str
    master_port: int
    world_size: int  # rank 0 with the workers
    rank_offset: int = 1

    @classmethod
    def with_server(cls, url: str, workers: int) -> "Meeting":
        """At the address that leads to it, and so on loopback for a server on loopback."""
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route, socket.socket() as probe:
                route.connect((urlsplit(url).hostname, 9))  # which sends nothing
                probe.bind((route.getsockname()[0], 0))
                address, port = probe.getsockname()
        except OSError as error:
            raise BroadcastFailed(f"no IPv4 address leads to it ({error})") from None
        return cls(address, port, 1 + workers)


class Group(NamedTuple):
    broadcast: Callable[[Tensor], object]  # on the current stream
    abort: Callable[[], object]


def vllm_group(meeting: Meeting) -> Group:
    """vLLM meets and calls NCCL in its own way, so this side runs its code too."""
    from vllm.distributed.weight_transfer.nccl_common import trainer_init

    communicator = trainer_init(meeting._asdict())
    if communicator.disabled:  # it would then send nothing, without a word
        raise RuntimeError("vLLM has found no NCCL here")

    def broadcast(tensor: Tensor) -> None:
        communicator.broadcast(tensor, src=0, stream=torch.cuda.current_stream() if tensor.is_cuda else None)

    return Group(broadcast, communicator.destroy)


def torch_group(meeting: Meeting, name: str, on_gpu: bool, seconds: float) -> Group:
    """One of torch's that SGLang has joined under that name. torch must not list it among the job's groups."""
    address, port, size, _ = meeting
    timeout = timedelta(seconds=seconds)
    listening = socket.create_server((address, port)).detach()  # the store would listen on every interface
    store: dist.Store = dist.TCPStore(address, port, size, True, timeout, False, master_listen_fd=listening)
    for prefix in (name, f"{name}/", "cuda/" if on_gpu else "cpu/"):  # SGLang's, and the two that torch adds there
        store = dist.PrefixStore(prefix, store)
    backend: Any
    if on_gpu:  # by default a failed broadcast ends the process, which could then not save
        with patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):
            backend = dist.ProcessGroupNCCL(store, 0, size, dist.ProcessGroupNCCL.Options())
    else:
        backend = dist.ProcessGroupGloo(store, 0, size, timeout)
    return Group(lambda tensor: backend.broadcast([tensor]).wait(), backend.abort)


class BroadcastFailed(Exception):
    """On this side. The server's own errors are raised as they are."""


class Broadcaster:
    def __init__(self, device: torch.device, join: Callable[[], Group], ask_to_join: Callable[[], object]) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # training must not queue behind it
        self._group: Group | None = None
        self._together(lambda: setattr(self, "_group", join()), ask_to_join)

    def send(self, tensors: Iterable[Tensor], ask_to_receive: Callable[[], object]) -> None:
        """On return the server has loaded them. After an error the group is of no more use."""
        group = self._group
        assert group
        ready = [tensor.contiguous() for tensor in tensors]
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

        def broadcast() -> None:
            for tensor in ready:
                group.broadcast(tensor)
            if self._stream:
                self._stream.synchronize()

        self._together(broadcast, ask_to_receive)

    def _together(self, own_part: Callable[[], None], request: Callable[[], object]) -> None:
        def on_device() -> None:
            if self._stream:
                torch.cuda.set_device(self._device)  # each thread has its own
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                own_part()

        own, answer = _in_background(on_device), _in_background(request)
        try:
            while not answer.done() and not (own.done() and own.exception()):
                wait([own, answer], 1, FIRST_EXCEPTION)
            if wait([answer], CONNECT_SECONDS).done:  # if both fail, the server's account is the better one
                answer.result()
            if not wait([own], CONNECT_SECONDS).done:
                raise BroadcastFailed("it has answered without taking part")
            if error := own.exception():
                raise BroadcastFailed(" ".join(str(error).split())[:400].removesuffix("."))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            with suppress(TimeoutError, RuntimeError):
                _in_background(group.abort).result(CONNECT_SECONDS)


def _in_background(work: Callable[[], object]) -> Future[object]:
    """In a daemon, as it may never return."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="dsrlhf-broadcast", daemon=True).start()
    return outcome
