"""The HTTP server that a rank's agents ask. A request's key says which episode it belongs to."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Protocol

from aiohttp import web

from dsrlhf.data.rows import parse_json
from dsrlhf.envs.agents.chat_completions import ChatCompletion
from dsrlhf.envs.agents.protocol import MODEL, AgentReply, AgentRequest, Dialect, Json, Refusal, cleaned
from dsrlhf.envs.agents.responses import Response, Store
from dsrlhf.errors import InputError
from dsrlhf.redaction import EPISODE_KEY

MAX_MIB = 32  # of a request
HEARTBEAT_SECONDS = 5.0  # a reply can wait for whole training steps, and a client gives up on a silent server
_BACKLOG = 4096


@dataclass(eq=False)
class Pending:
    """The replies to one request, and to its retries."""

    replies: Future[list[AgentReply] | None] = field(default_factory=Future)  # None if the episode ends first
    listeners: int = 0  # connections that wait for them
    is_delivered: bool = False


class Guest(Protocol):
    """An episode, as the server's thread calls it."""

    max_length: int
    store: Store

    def admit(self, request: AgentRequest, is_retry: bool) -> Pending: ...

    def note(self, refusal: Refusal) -> None: ...


class Endpoint:
    """It serves from a thread of its own, on a port that the system chooses."""

    def __init__(self, host: str) -> None:
        self._guests: dict[str, Guest] = {}
        try:
            family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            raise InputError(f"env.agent_host={host} is no address of this machine: {error}.") from None
        bound, port = listener.getsockname()[:2]
        self.host = socket.gethostname() if ip_address(bound).is_unspecified else bound
        self._origin = f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{port}"

        app = web.Application(client_max_size=MAX_MIB * 2**20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="dsrlhf-endpoint", daemon=True)
        self._thread.start()

        async def start() -> None:
            await self._runner.setup()
            await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def base_url(self, key: str = "") -> str:
        """With a key in it, a client may send any other as its own."""
        return "/".join(filter(None, [self._origin, key, "v1"]))

    def grant(self, guest: Guest) -> str:
        key = EPISODE_KEY + secrets.token_hex(16)
        self._guests[key] = guest
        return key

    def revoke(self, key: str) -> None:
        self._guests.pop(key, None)

    def close(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        first, _, rest = request.path.removeprefix("/").partition("/")
        in_header = request.headers.get("Authorization", "").partition(" ")[2].strip()
        key, path = (first, f"/{rest}") if first.startswith(EPISODE_KEY) else (in_header, request.path)
        if not (guest := self._guests.get(key)):
            return _refused(wrong_key())
        try:
            return await _route(request, path.removesuffix("/"), guest)
        except InputError as error:
            refusal = Refusal(f"Invalid request: {error}", "invalid_value")
        except Refusal as raised:
            refusal = raised
        guest.note(refusal)
        return _refused(refusal)


def wrong_key() -> Refusal:
    return Refusal(
        "Incorrect API key provided. A key holds for one episode, until that ends.", "invalid_api_key", status=401
    )


async def _route(request: web.Request, path: str, guest: Guest) -> web.StreamResponse:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL, "max_model_len": guest.max_length}
    match request.method, path.split("/")[1:]:
        case "POST", ["v1", "chat", "completions"]:
            return await _answer(request, ChatCompletion(await _body(request)), guest)
        case "POST", ["v1", "responses"]:
            return await _answer(request, Response(await _body(request), guest.store), guest)
        case "GET", ["v1", "models"]:
            return _json({"object": "list", "data": [model]})
        case "GET", ["v1", "models", *name]:
            return _json(model | {"id": "/".join(name)})
    served = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
    raise Refusal(f"Unknown request URL: {request.method} {path:.100}. There are {served}.", "unknown_url", status=404)


async def _body(request: web.Request) -> Json:
    too_large = Refusal(f"The request is over the limit of {MAX_MIB} MiB.", "request_too_large", status=413)
    if (request.content_length or 0) > request.client_max_size:
        raise too_large
    try:
        body = parse_json((await request.read()).decode())
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (ValueError, web.RequestPayloadError):
        body = None
    if not isinstance(body, dict):
        raise Refusal("The request's body is no JSON object.", "invalid_json")
    return cleaned(body)


async def _answer(request: web.Request, dialect: Dialect, guest: Guest) -> web.StreamResponse:
    # OpenAI's clients count their retries in that header.
    pending = guest.admit(dialect.request, request.headers.get("x-stainless-retry-count", "0") != "0")
    response = web.StreamResponse(headers={"Cache-Control": "no-cache"})
    response.content_type = "text/event-stream" if dialect.streams else "application/json"
    response.force_close()

    async def write(text: str) -> None:
        await response.prepare(request)
        await response.write(text.encode())

    pending.listeners += 1
    try:
        replies = await _awaited(pending, lambda: write(": waiting\n\n" if dialect.streams else "\n"))
        if replies is None and not response.prepared:
            return _refused(wrong_key())
        if replies is not None:
            text = "".join(dialect.events(replies)) if dialect.streams else json.dumps(dialect.response(replies))
            await response.prepare(request)
            pending.is_delivered = True  # first, as the agent may end the moment that it has them
            await write(text)
    except ConnectionError:  # the client has left
        pass
    finally:
        pending.listeners -= 1
    return response


async def _awaited(pending: Pending, heartbeat: Callable[[], Awaitable[None]]) -> list[AgentReply] | None:
    replies = asyncio.wrap_future(pending.replies)
    while not (await asyncio.wait([replies], timeout=HEARTBEAT_SECONDS))[0]:
        await heartbeat()
    return replies.result()


def _json(body: Json, status: int = 200) -> web.Response:
    """No connection outlives its request, so none is left to an episode that has ended."""
    response = web.json_response(body, status=status)
    response.force_close()
    return response


def _refused(refusal: Refusal) -> web.Response:
    return _json(refusal.body, refusal.status)
