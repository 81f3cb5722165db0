"""The one place that removes secrets.

It knows those that the process was given: in its environment, and whatever was passed to a `remember` function.
Messages also lose the credentials of any address. Data loses only known secrets that could not be ordinary text.
"""

import base64
import functools
import html
import io
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import IO, Any, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

T = TypeVar("T")
Secrets = frozenset[tuple[str, bool]]
Environment = tuple[tuple[bytes, bytes], ...]

HIDDEN = "<hidden>"
EPISODE_KEY = "dsrlhf-episode-"  # how the keys begin with which agents ask the policy. They are known by their form
_EPISODE_KEY = re.compile(EPISODE_KEY + r"[\da-f]+")
_SHORTEST = 6  # characters. Placeholders such as EMPTY are shorter
_LONGEST_LINE = 2**20  # characters that are relayed at once
_HEAD = 10  # characters of a secret by which it is known in a message that has cut it short

_SECRET_NAME = re.compile(
    r"(api.?key|(access|account|admin|private|subscription).?key|(access|api|auth|session).?token|secret|passw(or)?d"
    r"|passphrase|authorization|cookie|signature|connection.?string)(.?\d+)?$",
    re.IGNORECASE,
)
# PROMPT_KEY and EOS_TOKEN have such names too.
_VAGUE_NAME = re.compile(r"(key|token|credentials?|(\b|_)(auth|jwt|pass|pat|sas|sig))(.?\d+)?$", re.IGNORECASE)
_ORDINARY = re.compile(r"[A-Z]?[a-z_ ]{,15}|[\d.]{,11}|[<\[].*[>\]]")
_ONE_WORD = re.compile(r"(?=.*[A-Za-z])[\w.~+=-]{8,}")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w-]{,99}[A-Za-z\d]{16}[\w=-]*|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")

# A password may hold / and @, and fsspec's github://OWNER:REPO@COMMIT has no login. Digits after a colon are a port,
# unless they follow a name without a dot and lead straight to a host, as in me:12345/abc@host. HDFS has no passwords.
_NUMBER = r":\d{1,5}(?![^/?#\s,;)])"
_FILE_NAME = r"[\w.-]+\.(?:jsonl?|parquet|arrow|[ct]sv|txt|xlsx|zip|tar|gz|bz2|xz|zst)(?![\w/-]|[.:]\w)"
_REST_OF_PASSWORD = rf"[/?#][^\s/=@]{{1,512}}@(?!{_FILE_NAME})"
_PORT = (
    rf"(?:localhost|[\w-]*\.[\w.-]*|(?<=\bhdfs://)[\w-]*){_NUMBER}|(?<!ftp://)[\w-]*{_NUMBER}(?!{_REST_OF_PASSWORD})"
)
_LOGIN = (
    rf"(?<=://)(?<!github://)(?!{_PORT})[^\s/?#:\[\"']*:(?!:)(?:(?!://)%s){{,512}}(?=@)"
    r"|(?:(?<=http://)|(?<=https://))[^\s/?#\"']+(?=@)"
)
_LOGIN_IN_TEXT = re.compile(_LOGIN % r"[^\s\"]")
_LOGIN_IN_ADDRESS = re.compile(_LOGIN % ".")
_ADDRESS = re.compile(r"([\w+.-]+::)*[\w+.-]+://")  # fsspec chains file systems with ::
_WEB_QUERY = re.compile(r"(https?://[^?]*\?)(.+)")  # elsewhere ? is a wildcard
_PARAMETER = re.compile(r"(?<=[?&])((?:amp;)?[\w.-]+)=([^\s&#\"'<>]*[^\s&#\"'<>.,:;)\]])")
_AUTHORIZATION = re.compile(r"(?:(?<=\bBearer )|(?<=\bBasic ))(?=[\w.~+/=-]*\d|\w*[a-z][A-Z]\w{8})[\w.~+/=-]{7,}[\w=]")

_remembered: set[tuple[str, bool]] = set()  # each with whether it is also removed from data


def redact(value: T) -> T:
    """A message, or a tree of them, without known secrets and the credentials of any address."""
    by_head: dict[str, list[str]] = {}
    for secret in _known(in_data=False):
        by_head.setdefault(secret[:_HEAD], []).append(secret)

    def clean(text: str) -> str:
        text = _LOGIN_IN_TEXT.sub(HIDDEN, _EPISODE_KEY.sub(HIDDEN, text))
        for head, secrets in by_head.items():
            if head in text:
                text = _without(secrets, text)
        text = _PARAMETER.sub(lambda pair: f"{pair[1]}={HIDDEN}" if _is_credential(*pair.groups()) else pair[0], text)
        return _AUTHORIZATION.sub(HIDDEN, text)

    return cast(T, _map_texts(clean, value))


def redact_data(value: T) -> T:
    """A text that a model reads or has written, or a tree of them, without known secrets."""
    secrets = _known(in_data=True)

    def clean(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, HIDDEN)
        return _EPISODE_KEY.sub(HIDDEN, text) if EPISODE_KEY in text else text

    return cast(T, _map_texts(clean, value))


def redact_address(text: str) -> str:
    """A whole address without its login, its query and known secrets. A path or any other text stays as it is."""
    if not _ADDRESS.match(text):
        return text
    return redact_data(_WEB_QUERY.sub(rf"\1{HIDDEN}", _LOGIN_IN_ADDRESS.sub(HIDDEN, text)))


def redact_addresses(tree: T) -> T:
    return cast(T, _map_texts(redact_address, tree))


def logins_in(address: str) -> list[str]:
    """USER:PASSWORD, or a token in their place, for each link of a chain."""
    return _LOGIN_IN_ADDRESS.findall(address)


def remember(value: Any, name: str = "") -> None:
    """Learn the secrets in a tree of options: the credentials of addresses, and values with names such as `api_key`."""
    _remembered.update(_secrets_in(value, name))


def holds_secret(options: Any) -> bool:
    """For a tree of options, by the rules of `remember`."""
    return any(_secrets_in(options))


def remember_mcp_server(options: Mapping[str, Any]) -> None:
    """An entry of `mcpServers`, whose headers, variables and arguments can have any name."""
    remember(options)
    arguments = list(map(str, options.get("args") or []))
    named = [*pairwise(arguments), *(word.partition("=")[::2] for word in arguments)]
    named += [word.partition(": ")[::2] for word in arguments]  # --header "Authorization: ..."
    for name, value in named:
        remember(value, name)
    for group in ("headers", "env"):
        for name, value in dict(options.get(group) or {}).items():
            remember(value, name)
            if _ONE_WORD.fullmatch(str(value)) and not _ORDINARY.fullmatch(str(value)):
                _remembered.add((str(value), False))  # it may be an id that the model has to read in results
    _remembered.update((part, True) for part in str(options.get("url")).split("/")[3:] if _RANDOM.fullmatch(part))


def known_secrets() -> Secrets:
    """For `remember_known` in another process."""
    return frozenset({*_remembered, *_secrets_in_environment(_environment())})


def remember_known(secrets: Secrets) -> None:
    _remembered.update(secrets)


@contextmanager
def redacting_output() -> Iterator[None]:
    """Covers all that Python code prints or logs. What was remembered inside is forgotten on leaving."""
    earlier = set(_remembered)
    with ExitStack() as stack:
        stack.callback(_remembered.intersection_update, earlier)
        # Data is shown on the first, and logs and tracebacks on the second.
        for stream, clean in ((sys.stdout, redact_data), (sys.stderr, redact)):
            if "write" not in getattr(stream, "__dict__", {"write"}):
                # On the stream itself, which log handlers already hold.
                vars(stream)["write"] = functools.partial(_write, stream.write, clean)
                stack.callback(vars(stream).pop, "write")
        yield


def relay(pipe: IO[bytes], descriptor: int) -> threading.Thread:
    """Passes on what other programs write, without secrets, until the last of them closes the pipe."""

    def copy() -> None:
        with io.TextIOWrapper(pipe, "utf-8", "replace", newline="") as lines:  # a progress bar's lines end in \r
            while line := lines.readline(_LONGEST_LINE):
                with suppress(OSError), open(descriptor, "wb", closefd=False) as console:  # it may be closed
                    console.write(redact(line).encode())

    thread = threading.Thread(target=copy, name="dsrlhf-child-output", daemon=True)
    thread.start()
    return thread


def _write(write: Callable[[str], int], clean: Callable[[str], str], text: str) -> int:
    write(clean(text))
    return len(text)


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_texts(change, member) for key, member in value.items()}
    if isinstance(value, list):
        return [member if isinstance(member, int | float) else _map_texts(change, member) for member in value]
    return value


def _without(secrets: list[str], text: str) -> str:
    """These all begin alike. Where the text has cut one short, what is left of it goes too."""
    kept, start = "", 0
    for head in re.finditer(re.escape(secrets[0][:_HEAD]), text):
        at = head.start()
        shared = (os.path.commonprefix([secret, text[at : at + len(secret)]]) for secret in secrets)  # noqa: RUF071
        found = max(shared, key=len)
        is_word = not re.search(r"[\w.<]$", text[at - 1 : at]) and not text[at + len(found) :][:1].isalnum()
        if at >= start and (not _ORDINARY.fullmatch(found) or (found in secrets and is_word)):
            kept, start = kept + text[start:at] + HIDDEN, at + len(found)
    return kept + text[start:]


def _is_credential(name: str, value: str) -> bool:
    """Of an address's query."""
    is_vague = _VAGUE_NAME.search(name) and not _ORDINARY.fullmatch(value)
    return bool(_SECRET_NAME.search(name) or is_vague or name.lower() in ("sig", "token") or _RANDOM.fullmatch(value))


def _environment() -> Environment:
    """A snapshot, taken for each text. `os.environ.items()` would decode every variable, and fail if one went."""
    return tuple(os.environ._data.items())  # type: ignore[attr-defined]


def _known(in_data: bool) -> tuple[str, ...]:
    return _spellings(_environment(), frozenset(_remembered), in_data)


@functools.lru_cache(maxsize=4)
def _spellings(environment: Environment, remembered: Secrets, in_data: bool) -> tuple[str, ...]:
    """As addresses, JSON, Python and HTML quote them. The longest come first, as one may hold another."""
    found: set[str] = set()
    for secret, is_distinct in {*remembered, *_secrets_in_environment(environment)}:
        if len(secret) >= _SHORTEST and (is_distinct or not in_data):
            raw = secret.encode(errors="replace")
            in_json = json.dumps(secret)[1:-1]
            found |= {secret, unquote(secret), quote(raw), quote(raw, safe=""), quote_plus(raw), html.escape(secret)}
            found |= {in_json, in_json.replace("/", r"\/"), repr(secret)[1:-1]}
    return tuple(sorted(found, key=lambda secret: (-len(secret), secret)))


def _secrets_in_environment(environment: Environment) -> Iterator[tuple[str, bool]]:
    return _secrets_in({os.fsdecode(name): os.fsdecode(value) for name, value in environment})


def _secrets_in(value: Any, name: str = "") -> Iterator[tuple[str, bool]]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _secrets_in(member, str(key))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _secrets_in(member, name)
    elif isinstance(value, str) and HIDDEN not in value:
        value = value.strip()
        if "://" in value and not _SECRET_NAME.search(name):
            yield from _secrets_in_address(value)
        elif _SECRET_NAME.search(name) or (_VAGUE_NAME.search(name) and not _ORDINARY.fullmatch(value)):
            for line in value.splitlines():
                secret = re.sub(r"(?i)^(bearer|basic|token) +", "", line.strip())
                if not (secret.startswith("/") and os.access(secret, os.F_OK)):  # a file that holds the secret
                    yield secret, not _ORDINARY.fullmatch(secret)


def _secrets_in_address(address: str) -> Iterator[tuple[str, bool]]:
    for login in logins_in(address):
        password = login.partition(":")[2] or login
        yield from ((secret, not _ORDINARY.fullmatch(secret)) for secret in (login, password))
        yield base64.b64encode(unquote(login).encode(errors="replace")).decode(), True  # as HTTP sends it
    if query := _ADDRESS.match(address) and _WEB_QUERY.search(address):
        yield f"?{query[2]}", not all(_ORDINARY.fullmatch(pair.partition("=")[2]) for pair in query[2].split("&"))
    for name, value in _PARAMETER.findall(address):
        if _is_credential(name, value):
            yield value, not _ORDINARY.fullmatch(value)
