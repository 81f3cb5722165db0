"""A tool as a worker calls it: a Python function, or one of an MCP server's, through the official client."""

import asyncio
import base64
import importlib
import inspect
import json
import multiprocessing
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, MappingView
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast
from urllib.parse import urlsplit

from dsrlhf.config.env import MCP_KEY
from dsrlhf.data.image_rows import source_of
from dsrlhf.data.images import as_png
from dsrlhf.envs.protocol import IMAGE, CallResult
from dsrlhf.errors import InputError, described, first_line
from dsrlhf.redaction import remember_mcp_server
from dsrlhf.workers.serving import awaited

T = TypeVar("T")

# JSON-RPC's codes.
_INVALID_PARAMETERS = -32602
_TIMED_OUT = -32001
# How the MCP client words a failure of its transport, which it reports as if the server had returned it.
_TRANSPORT_ERROR = re.compile(
    r"Server returned an error response|Session terminated|Not Found|Connection closed"
    r"|(SSE stream|HTTP request) failed:.*"
)


class Tool(Protocol):
    @property
    def name(self) -> str: ...

    def schema(self) -> dict[str, Any]:
        """In OpenAI's form."""

    async def call(self, arguments: dict[str, Any]) -> CallResult:
        """It awaits only through `awaited`."""


@dataclass(frozen=True)
class FunctionTool:
    name: str
    function: Callable[..., Any]
    label: str  # its setting, for messages
    given_schema: dict[str, Any] | None = None

    def schema(self) -> dict[str, Any]:
        if self.given_schema:
            return self.given_schema
        from transformers.utils import get_json_schema

        try:
            schema: dict[str, Any] = get_json_schema(self.function)
        except Exception as error:  # transformers has a class of its own for each flaw
            raise InputError(
                f"{self.label}: {first_line(error).removesuffix('.')}. A tool needs a type for each parameter, and a "
                "docstring that describes each under `Args:`."
            ) from None
        schema["function"]["name"] = self.name
        return schema

    async def call(self, arguments: dict[str, Any]) -> CallResult:
        try:
            inspect.signature(self.function).bind(**arguments)
        except TypeError as error:
            return CallResult("malformed", f"Error: {self.name}: {error}")
        returned = await awaited(self.function(**arguments))
        if isinstance(returned, AsyncIterator):
            returned = await awaited(_collected(returned))
        return as_result(returned)


@dataclass(frozen=True)
class MCPServer:
    label: str
    options: Mapping[str, Any]  # an entry of `mcpServers`: a `command`, or a `url`
    selected: Collection[str] | None = None  # of its tools

    def __post_init__(self) -> None:
        remember_mcp_server(self.options)
        try:
            importlib.import_module("mcp")
        except ImportError:
            raise InputError(f"{self.label} needs the MCP client: pip install 'dsrlhf[mcp]'") from None


def server_at(url: str, label: str) -> MCPServer:
    key = os.environ.get(MCP_KEY, "").strip()
    return MCPServer(label, {"url": url, "headers": {"Authorization": f"Bearer {key}"} if key else {}})


def servers_in(file: Path, label: str, selected: Collection[str] | None = None) -> list[MCPServer]:
    try:
        entries = json.loads(file.read_bytes())["mcpServers"].items()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{label}: {file} is no JSON file with `mcpServers`: {first_line(error)}") from None
    for name, options in entries:
        if not isinstance(options, dict) or not {"command", "url"} & options.keys():
            raise InputError(f"{label}: the server {name} needs a `command` or a `url`.")
    return [MCPServer(f"{label}: the server {name}", options, selected) for name, options in entries]


class MCPSession:
    """One episode's. The client must be entered and left by one task, which therefore lives as long as the session."""

    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._is_over = asyncio.Event()

    async def open(self) -> list[Tool]:
        connected: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(connected))
        await asyncio.wait([connected, self._task], return_when=asyncio.FIRST_COMPLETED)
        if error := self._task.done() and self._task.exception():
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise ConnectionError(f"{self._server.label} cannot be reached: {first_line(error)}")
        client = connected.result()
        selected = self._server.selected
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        return [_MCPTool(client, tool) for tool in listed if not selected or tool.name in selected]

    async def close(self) -> None:
        self._is_over.set()
        await asyncio.gather(self._task, return_exceptions=True)  # a call has already reported a lost connection

    async def _hold(self, connected: asyncio.Future[Any]) -> None:
        import httpx2
        import mcp
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        options = self._server.options
        async with AsyncExitStack() as stack:
            if "url" in options:
                headers = dict(options.get("headers") or {})
                if token := options.get("auth_token"):  # as verl's files have it
                    headers["Authorization"] = f"Bearer {token}"
                # env.timeout_seconds is the limit.
                if _is_sse(options):
                    transport = sse_client(options["url"], headers, timeout=None, sse_read_timeout=None)
                else:
                    http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                    transport = streamable_http_client(options["url"], http_client=http)
            else:
                known = {key: options[key] for key in ("command", "args", "env", "cwd") if key in options}
                transport = mcp.stdio_client(mcp.StdioServerParameters(**known))
            connected.set_result(await stack.enter_async_context(mcp.Client(transport)))
            await self._is_over.wait()


def _is_sse(options: Mapping[str, Any]) -> bool:
    """The older transport. Clients differ in the key that names it, and without one go by the address."""
    named = options.get("type") or options.get("transport")
    return named == "sse" if named else urlsplit(options["url"]).path.rstrip("/").endswith("/sse")


@dataclass(frozen=True)
class _MCPTool:
    client: Any
    listed: Any  # as the server describes it

    @property
    def name(self) -> str:
        return str(self.listed.name)

    def schema(self) -> dict[str, Any]:
        listed = self.listed
        function = {"name": listed.name, "description": listed.description or "", "parameters": listed.input_schema}
        return {"type": "function", "function": function}

    async def call(self, arguments: dict[str, Any]) -> CallResult:
        try:
            returned = await awaited(self.client.call_tool(self.name, arguments))
        except Exception as error:
            if _is_outage(error):
                raise ConnectionError(f"the MCP server gave no result: {first_line(error)}") from None
            is_malformed = getattr(error, "code", None) == _INVALID_PARAMETERS
            return CallResult("malformed" if is_malformed else "rejected", f"Error: {first_line(error)}")
        text = "\n".join(map(_text_of, returned.content)) or as_text(returned.structured_content)
        files = tuple(filter(None, map(_image_of, returned.content)))
        return CallResult("rejected" if returned.is_error else "ok", text, images=files)


def _is_outage(error: Exception) -> bool:
    """The code -32000 tells nothing: the client uses it for a lost connection, and servers for any error of theirs."""
    from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError | SessionNotFoundError):
        return True
    return error.code == _TIMED_OUT or _TRANSPORT_ERROR.fullmatch(first_line(error)) is not None


def _image_of(part: Any) -> bytes | None:
    if part.type == "resource" and str(part.resource.mime_type).startswith("image/") and hasattr(part.resource, "blob"):
        return base64.b64decode(part.resource.blob)
    return base64.b64decode(part.data) if part.type == "image" else None


def _text_of(part: Any) -> str:
    if _image_of(part):
        return IMAGE
    if part.type == "resource_link":
        return f"{part.name}: {part.uri}"
    text = getattr(part.resource if part.type == "resource" else part, "text", None)
    return f"[{part.type} left out]" if text is None else str(text).replace(IMAGE, "")


def without_loading_torch(describe: Callable[[], T]) -> T:
    """Runs it in a fork. For a schema transformers would import torch, which takes seconds and stays in memory."""
    reading, writing = multiprocessing.Pipe(duplex=False)
    if not (fork := os.fork()):
        try:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
            os.environ["TRANSFORMERS_VERBOSITY"] = "error"
            writing.send(describe())
        except Exception as error:
            writing.send(error if isinstance(error, InputError) else RuntimeError(described(error)))
        finally:
            os._exit(0)
    writing.close()
    with reading:
        answer: T | Exception = reading.recv()
    os.waitpid(fork, 0)
    if isinstance(answer, Exception):
        raise answer
    return answer


async def _collected(values: AsyncIterator[Any]) -> list[Any]:
    return [value async for value in values]


def as_result(value: Any) -> CallResult:
    """What users' code has returned. That may be one of Pillow's images, or a list of images, texts and typed parts.

    A dict's images follow its text.
    """
    files: list[bytes] = []

    def printed(part: Any) -> str:
        image: Any = part.get("image") if isinstance(part, dict) else part
        if _is_image(image):
            files.append(as_png(image))
        elif _is_typed_image(part):
            files.append(cast(bytes, source_of(part)))
        else:
            text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
            return as_text(text).replace(IMAGE, "")
        return IMAGE

    if isinstance(value, dict) and not _is_typed_image(value) and any(map(_is_image, value.values())):
        others = {key: part for key, part in value.items() if not _is_image(part)}
        value = [others or None, *filter(_is_image, value.values())]
    has_parts = isinstance(value, list | tuple) and any(_is_image(part) or _is_typed_image(part) for part in value)
    if not (has_parts or _is_image(value) or _is_typed_image(value)):
        return CallResult("ok", as_text(value))
    return CallResult("ok", "".join(map(printed, value if has_parts else [value])), images=tuple(files))


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return bool(pillow and isinstance(value, pillow.Image))


def _is_typed_image(part: Any) -> bool:
    """A search result may be of the type "image" too, and have only an address."""
    if not isinstance(part, dict) or part.get("type") not in ("image", "image_url"):
        return False
    with suppress(InputError):
        return _is_image(part.get("image")) or isinstance(source_of(part), bytes)
    return False


def as_text(value: Any) -> str:
    value = _plain(value)
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)


def _plain(value: Any) -> Any:
    """The values of generators, sets, arrays and NumPy's numbers, which `json` does not take."""
    if _is_image(value):
        raise RuntimeError("an image must be returned by itself, in a list or in a dict, and not within those")
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else _key(key): _plain(part) for key, part in value.items()}
    if isinstance(value, set | frozenset):  # whose order differs from one process to the next
        return sorted(map(_plain, value), key=str)
    if isinstance(value, list | tuple | range | Iterator | MappingView):
        return [_plain(part) for part in value]  # type: ignore[union-attr]
    if not hasattr(value, "tolist") or hasattr(value, "to_dict"):  # a pandas Series would lose its labels
        return value
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")  # which would become nanoseconds
    return (value.astype(str) if is_time else value).tolist()


def _key(key: Any) -> Any:
    key = _plain(key)
    return key if isinstance(key, int | float | None) else as_text(key)
