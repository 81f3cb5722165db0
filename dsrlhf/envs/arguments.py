"""A call's arguments: read from the way a chat template spells them, then validated by their tool's JSON schema."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any, NotRequired, Union

from pydantic import AfterValidator, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from dsrlhf.data.rows import MAX_DEPTH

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

_SCALARS: dict[str, Any] = {
    "string": Annotated[str, Field(coerce_numbers_to_str=True)],
    "integer": int,
    "number": int | FiniteFloat,  # 2 stays 2
    "boolean": bool,
    "null": type(None),
}
_BOUNDS = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_DEEPEST = 8  # a schema may refer to itself. Below that, any value passes
_MOST_PROBLEMS = 5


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
        types = set(map(str, declared if isinstance(declared, list | tuple) else [declared]))
    elif (choices := schema.get("anyOf") or schema.get("oneOf")) and isinstance(choices, Iterable):
        types = set[str]().union(*map(_types_of, choices))
    elif (values := schema.get("enum")) and isinstance(values, Iterable):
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


class Arguments:
    """Validates and converts those of one tool, as pydantic would."""

    def __init__(self, parameters: Mapping[str, Any] | None) -> None:
        self._schema = {**(parameters or {}), "type": "object"}
        self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(self._type(self._schema, _DEEPEST))

    def converted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Raises a ValueError that the model can read."""
        try:
            return self._adapter.validate_python(arguments)
        except ValidationError as error:
            problems = error.errors()
        # Models write null for a parameter that they mean to leave out.
        required = self._schema.get("required") or ()
        unset = {p["loc"][0] for p in problems if p["loc"] and arguments.get(str(p["loc"][0]), 0) is None}
        if unset := unset.difference(required):
            return self.converted({name: value for name, value in arguments.items() if name not in unset})
        lines = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems[:_MOST_PROBLEMS])
        raise ValueError("; ".join(lines))

    def _type(self, schema: Any, depth: int) -> Any:
        if not isinstance(schema, Mapping) or not depth:
            return Any
        if reference := schema.get("$ref"):
            definitions = self._schema.get("$defs") or self._schema.get("definitions") or {}
            return self._type(definitions.get(reference.rpartition("/")[2]), depth - 1)
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            kinds = [self._type(choice, depth - 1) for choice in choices]
        else:
            names = schema.get("type")
            kinds = [self._named(name, schema, depth) for name in (names if isinstance(names, list) else [names])]
        kind = Union[tuple(kinds)]  # type: ignore[valid-type] # noqa: UP007
        if allowed := [schema["const"]] if "const" in schema else schema.get("enum"):
            kind = Annotated[kind, AfterValidator(partial(_among, allowed))]
        return Union[kind, None] if schema.get("nullable") else kind  # noqa: UP007

    def _named(self, name: Any, schema: Mapping[str, Any], depth: int) -> Any:
        inner = partial(self._type, depth=depth - 1)
        if name == "array" and (items := schema.get("prefixItems")):
            return Annotated[tuple[tuple(map(inner, items))], AfterValidator(list)]  # type: ignore[misc]
        if name == "array":
            return list[inner(schema.get("items"))]  # type: ignore[misc]
        if name == "object" and (properties := schema.get("properties")):
            required = schema.get("required") or ()
            fields = {key: inner(of) if key in required else NotRequired[inner(of)] for key, of in properties.items()}
            config = ConfigDict(extra="forbid" if schema.get("additionalProperties") is False else "allow")
            return with_config(config)(TypedDict("object", fields))  # type: ignore[operator]
        if name == "object":
            return dict[str, inner(schema.get("additionalProperties"))]  # type: ignore[misc]
        bounds: dict[str, Any] = {
            ours: schema[key] for key, ours in _BOUNDS.items() if type(schema.get(key)) in (int, float)
        }
        if name in ("integer", "number") and bounds:
            return Annotated[_SCALARS[name], Field(**bounds)]
        return _SCALARS.get(name, Any)


def _among(allowed: list[Any], value: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"it must be one of {allowed}")
    return value
