"""A sampler whose work is done by servers, over HTTP."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self
from uuid import uuid4

import urllib3
from torch import Tensor

from dsrlhf.config.rollout import API_KEY, RolloutSettings
from dsrlhf.connections import CONNECT_SECONDS, Connections, ask_each
from dsrlhf.engine.world import World
from dsrlhf.errors import ServerError, ServerRefusal, first_line
from dsrlhf.models.routing import RoutingForm
from dsrlhf.redaction import redact
from dsrlhf.sampling.broadcast import Broadcaster, BroadcastFailed
from dsrlhf.sampling.sampler import WITHOUT_REPLAY, Completion, Request, Sampler, SamplerSetup

_DIRECT_FIX = (
    "It must reach this node, on GPUs other than the trainer's. Restart it, and the same command resumes. "
    "With rollout.weight_sync=files, weights go through the run folder instead."
)


class HttpResponse(NamedTuple):
    status: int
    text: str
    json: Any  # None unless the body is JSON


class Client:
    def __init__(
        self, url: str, section: str, key_variable: str, how_to_start: str, at_once: int, seconds: float, retries: int
    ) -> None:
        """`section` is that of its settings."""
        self.url = url.rstrip("/").removesuffix("/v1")
        self._section = section
        self._how_to_start = how_to_start
        self._key_variable = key_variable
        self._tries = retries + 1
        self._pool = Connections(key_variable, at_once, seconds, retries)
        # A request that is not tried again must not take an open connection, which the server may just be closing.
        self._fresh = Connections(key_variable, 1, seconds, retries)
        self._fresh.headers = {**self._fresh.headers, "Connection": "close"}

    @classmethod
    def of_sampler(cls, url: str, settings: RolloutSettings, how_to_start: str, key_variable: str = API_KEY) -> Self:
        at_once = settings.sequences_at_once(settings.name)
        return cls(url, "rollout", key_variable, how_to_start, at_once, settings.timeout_seconds, settings.retries)

    def ask(
        self, route: str, body: dict[str, Any] | None = None, unless: str | None = None, once: bool = False
    ) -> HttpResponse:
        """POST `body`, or without one GET. A refusal raises, unless its text holds `unless`.

        `once` is for work that the server may still be doing after a request has timed out.
        """
        method = "GET" if body is None else "POST"
        retries: dict[str, Any] = {"retries": False} if once else {}
        pool = self._fresh if once else self._pool
        try:
            response = pool.request(method, self.url + route, json=body, redirect=False, **retries)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            slow = isinstance(cause, urllib3.exceptions.ReadTimeoutError)
            tries = "" if once else f" in {self._tries} tries"
            raise self.error(
                f"did not answer {route}{tries}: {first_line(cause)}",
                f"Raise {self._section}.timeout_seconds if it is only slow." if slow else None,
            ) from None
        reply = HttpResponse(response.status, response.data.decode(errors="replace"), None)
        with suppress(ValueError, RecursionError):
            reply = reply._replace(json=response.json())
        if reply.status == 200 or (unless is not None and unless in reply.text):
            return reply
        put_key = f"Put its key in {self._key_variable}."
        fixes = {401: put_key, 403: f"{put_key} It must run as: {self._how_to_start}"}
        said = " ".join(redact(reply.text).split())
        problem = f"answered {route} with status {reply.status}: {said[:400]}"
        raise self.error(problem, fixes.get(reply.status), ServerRefusal)

    def tell(self, route: str, body: dict[str, Any]) -> None:
        """Once and briefly, for tidying up: a failure does not matter."""
        with suppress(urllib3.exceptions.HTTPError):
            self._fresh.request("POST", self.url + route, json=body, retries=False, timeout=CONNECT_SECONDS)

    @contextmanager
    def parsing_response(self) -> Iterator[None]:
        """Around code that would trip over an answer of another form."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            fix = " Check rollout.name." if self._section == "rollout" else ""
            raise self.error(f"gave an answer of an unknown form ({error!r:.200}).{fix}") from None

    def holds_other_weights(self) -> ServerError:
        problem = "holds the weights of an earlier run, and this run sends only an adapter."
        return self.error(problem, "Restart it, and the same command resumes.")

    def error(self, problem: str, fix: str | None = None, kind: type[ServerError] = ServerError) -> ServerError:
        fix = fix or f"It must run as: {self._how_to_start}"
        return kind(f"The server at {self._section}.url={self.url} {problem}\n{fix}")


class Server(Protocol):
    """One server, in its project's routes and fields. An adapter is named after its folder."""

    client: Client
    takes_adapter: bool  # of this run's rank, as far as it says
    why_no_routing: str | None  # a clause, unless it tells the experts that it chose
    why_not_direct: str | None  # a clause, unless it offers direct transfer

    def connect(self) -> None:
        """Refuse a server that cannot serve this run, and find out the above."""

    def join(self) -> Broadcaster:
        """For direct transfer, as are the next four."""

    def begin_update(self, version: str) -> None:
        """It then answers no request until the update has ended, and so never with half a model."""

    def receive(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None: ...

    def end_update(self) -> None: ...

    def leave(self) -> None: ...

    def load_model(self, folder: Path) -> None: ...

    def load_adapter(self, folder: Path) -> None: ...

    def unload_adapter(self, name: str) -> None: ...

    def clear_cache(self) -> None: ...

    def complete(self, request: Request, adapter: str | None) -> Completion: ...


def connect_all(servers: Sequence[Server], world: World) -> None:
    """Collective, as each rank must reach each server."""

    def connect() -> None:
        for server in servers:
            with server.client.parsing_response():
                server.connect()

    world.on_each(connect)


class ServerSampler(Sampler):
    takes_tensors = False

    def __init__(
        self,
        servers: Sequence[Server],
        world: World,
        options: SamplerSetup,
        vocabulary: int,
        routing: RoutingForm | None,
    ) -> None:
        self.routing = routing
        self._servers = servers
        self._broadcasters: dict[Server, Broadcaster] = {}  # rank 0's
        self._world = world
        self._settings = options.rollout
        self._takes_adapter = bool(options.adapter_rank)
        self._vocabulary = vocabulary
        self._adapter: str | None = None

    def load_folder(self, folder: Path, world: World) -> None:
        """No rank may have a request under way."""
        self._unload_adapter()
        self._adapter = folder.name if self._takes_adapter else None

        def load(server: Server) -> None:
            (server.load_adapter if self._adapter else server.load_model)(folder)
            with server.client.parsing_response():
                server.clear_cache()

        world.on_main(lambda: self._on_each_server(load))

    def _on_each_server(self, work: Callable[[Server], None]) -> None:
        def explained(server: Server) -> None:
            try:
                work(server)
            except BroadcastFailed as error:
                raise server.client.error(f"takes no weights from this rank: {error}.", _DIRECT_FIX) from None

        with ThreadPool(len(self._servers)) as threads:
            threads.map(explained, self._servers)

    def join(self) -> None:
        """Collective, before `load_blocks`."""

        def join(server: Server) -> None:
            self._broadcasters[server] = server.join()

        self._world.on_main(lambda: self._on_each_server(join))

    def load_blocks(self, blocks: Iterator[dict[str, Tensor]]) -> None:
        """Collective, as each block is. No rank may have a request under way."""
        version = f"dsrlhf-{uuid4().hex[:12]}"

        def send(block: dict[str, Tensor], server: Server) -> None:
            dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in block.values()]
            shapes = [list(tensor.shape) for tensor in block.values()]
            self._broadcasters[server].send(block.values(), partial(server.receive, list(block), dtypes, shapes))

        def end(server: Server) -> None:
            server.end_update()
            with server.client.parsing_response():
                server.clear_cache()

        def load() -> None:
            try:
                if self._world.is_main:
                    self._on_each_server(lambda server: server.begin_update(version))
                    for block in filter(None, blocks):
                        self._on_each_server(partial(send, {name: each.contiguous() for name, each in block.items()}))
                    self._on_each_server(end)
            except ServerError:
                deque(blocks, maxlen=0)  # every rank must take part in every gather
                raise
            deque(blocks, maxlen=0)

        self._world.on_each(load)

    def generate(self, requests: list[Request]) -> list[Completion]:
        def complete(job: tuple[Request, Server]) -> Completion:
            request, server = job
            with server.client.parsing_response():
                return self._checked(server, request, server.complete(request, self._adapter))

        servers = islice(cycle(self._servers), self._world.rank, None)
        jobs = list(zip(requests, servers, strict=False))
        return ask_each(complete, jobs, self._settings.sequences_at_once(self._settings.name))

    def _checked(self, server: Server, request: Request, completion: Completion) -> Completion:
        ids = completion.ids
        log_probs = completion.log_probs
        most = self._settings.max_new_tokens
        for token in ids:
            if type(token) is not int or not 0 <= token < self._vocabulary:
                problem = f"returned the token id {token!r:.40}, and the model has {self._vocabulary} tokens."
                raise server.client.error(problem)
        if not 0 < len(ids) <= most:
            raise server.client.error(f"returned {len(ids)} tokens, where 1 to {most} were asked for.")
        if len(log_probs) != len(ids) or not all(isinstance(value, int | float) for value in log_probs):
            raise server.client.error("did not return a number as the log-prob of each token.")
        try:
            return completion.with_routing(request, self.routing)
        except ValueError as error:
            raise server.client.error(f"chose experts that cannot be replayed: {error}.", WITHOUT_REPLAY) from None

    def _unload_adapter(self) -> None:
        for server in self._servers:
            if self._adapter and self._world.is_main:
                server.unload_adapter(self._adapter)

    def close(self) -> None:
        self._unload_adapter()
        while self._broadcasters:
            server, broadcaster = self._broadcasters.popitem()
            server.leave()
            broadcaster.close()
