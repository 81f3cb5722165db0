"""An argument's value, from the way a chat template spells it."""

import ast
import json
import re
import warnings
from typing import Any

from dsrlhf.data.limits import MAX_DEPTH

_BLANKS = re.compile(r"\s*")
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:{}\[\],]+")
_PYTHONS_WORDS = {"True": True, "False": False, "None": None}
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
}
_ANY_TYPE = set[str]().union(*_JSON_TYPES.values())


def _no_constant(word: str) -> Any:
    raise ValueError(f"{word} is no JSON value")


_JSON = json.JSONDecoder(parse_constant=_no_constant, strict=False)  # models write real line breaks in strings


def read_json(text: str, start: int) -> tuple[Any, int]:
    """The value that starts there, and where it ends. Raises ValueError if there is none."""
    try:
        return _JSON.raw_decode(text, _skip(text, start))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_literal(text: str, start: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """As `read_json`, but also in Python's spelling, with bare keys, and with unescaped strings between two `quote`."""
    at = _skip(text, start)
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if quoted := _QUOTED.match(text, at):
        return _unquoted(quoted[0]), quoted.end()
    if text.startswith(("[", "{"), at):
        return _read_container(text, at, quote, depth + 1)
    if word := _WORD.match(text, at):
        return _PYTHONS_WORDS[word[0]] if word[0] in _PYTHONS_WORDS else _JSON.decode(word[0]), word.end()
    raise ValueError("a value is missing")


def by_schema(text: str, schema: Any, quote: str = "") -> Any:
    """A value that is printed without quotes, whatever its type. Only the parameter's schema tells "12" from 12."""
    types = _types_of(schema)
    try:
        value, end = read_literal(text, 0, quote)
    except ValueError:
        return text
    if text[end:].strip():
        return text
    if "string" not in types:
        return value
    return value if not isinstance(value, str) and text == text.strip() and types & _JSON_TYPES[type(value)] else text


def _types_of(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return _ANY_TYPE
    if declared := schema.get("type"):
        types = {declared} if isinstance(declared, str) else set(declared)
    elif choices := schema.get("anyOf") or schema.get("oneOf"):
        types = set[str]().union(*map(_types_of, choices))
    elif values := schema.get("enum"):
        types = set[str]().union(*(_JSON_TYPES.get(type(value), ()) for value in values))
    else:
        return _ANY_TYPE
    return types | {"null"} if schema.get("nullable") else types


def _read_container(text: str, start: int, quote: str, depth: int) -> tuple[Any, int]:
    closing = "]" if text[start] == "[" else "}"
    keys, values = [], []
    at = _skip(text, start + 1)
    while not text.startswith(closing, at):
        if closing == "}":
            key, at = _read_key(text, at, quote)
            keys.append(key)
        value, at = read_literal(text, at, quote, depth)
        values.append(value)
        at = _skip(text, at)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
        elif not text.startswith(closing, at):
            raise ValueError(f"{closing} is missing")
    return values if closing == "]" else dict(zip(keys, values, strict=True)), at + 1


def _read_key(text: str, start: int, quote: str) -> tuple[str, int]:
    if text.startswith(('"', "'", quote or '"'), start):
        key, end = read_literal(text, start, quote)
    elif bare := _BARE_KEY.match(text, start):
        key, end = bare[0].rstrip(), bare.end()
    else:
        raise ValueError("a key is missing")
    end = _skip(text, end)
    if not text.startswith(":", end):
        raise ValueError("a colon is missing")
    return key, end + 1


def _unquoted(quoted: str) -> Any:
    try:
        return _JSON.decode(quoted)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an unknown escape, which Python keeps as it is
            return ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r"))
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def _skip(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return blanks.end() if blanks else start
