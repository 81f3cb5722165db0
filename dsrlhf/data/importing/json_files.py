"""JSON: a row on each line, a list of rows, an object around such a list, or a table as pandas writes it."""

import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson

from dsrlhf.data.importing.header import IsKnown
from dsrlhf.data.importing.records import Reading, Record, Unusable, plain_name
from dsrlhf.data.importing.turns import is_turn
from dsrlhf.data.limits import MAX_DEPTH, TooDeep, parse_json
from dsrlhf.errors import InputError, first_line

_OPENS = ("start_map", "start_array")
_CLOSES = ("end_map", "end_array")
_TURN_KEYS = ("role", "content", "from", "value")


class _Member(NamedTuple):
    """How a value of the outermost object starts, in the parser's events."""

    kind: str
    first_event: str
    first_value: Any  # in an object, its first key


class _Parser:
    """Stops at a row that is too deep or too large, before it fills the memory."""

    def __init__(self, stream: IO[str], name: str, reading: Reading) -> None:
        self._stream = stream
        self._name = name
        self._reading = reading
        self.rows = 0
        self.pending = 0  # characters read since the caller last reset it, at a row's end

    def read(self, size: int) -> bytes:
        if self.pending > self._reading.row_limit + size:
            raise self._reading.too_large(f"{self._name}, row {self.rows + 1}")
        self.pending += size
        return self._stream.read(size).encode()

    def events(self, row_depth: int) -> Iterator[tuple[int, str, Any]]:
        """Yields (depth, event, value), where depth counts the enclosing lists and objects."""
        depth = 0
        # With `use_float`, ijson refuses an integer over 64 bits.
        for event, value in ijson.basic_parse(self, multiple_values=True):
            if event in _CLOSES:
                depth -= 1
            yield depth, event, float(value) if isinstance(value, Decimal) else value
            if event in _OPENS:
                depth += 1
                if depth > MAX_DEPTH + row_depth:
                    raise TooDeep(f"{self._name}, row {self.rows + 1}")


def json_records(file: Path, name: str, reading: Reading, is_known: IsKnown) -> Iterator[Record]:
    for number, values, problem in _records(file, name, reading, is_known):
        if isinstance(values, list) and values and is_turn(values[0]):
            values = {"messages": values}
        not_an_object = not problem and not isinstance(values, dict)
        yield number, values, Unusable("not a JSON object") if not_an_object else problem


def _records(file: Path, name: str, reading: Reading, is_known: IsKnown) -> Iterator[Record]:
    """People mix up .json and .jsonl, so the content decides."""
    with reading.text(file, name) as stream:
        first, _, rest = map(str.strip, stream.read(2**16).lstrip().partition("\n"))
    with reading.text(file, name) as stream:
        members = _lone_object(_Parser(stream, name, reading)) if first.startswith("{") else {}
    with reading.text(file, name) as stream:
        items = _document_records(stream, name, reading, row_depth=1) if first.startswith("[") else ()
        # In a lone list, an object with further keys is the row of a table, which may hold many conversations.
        is_lone = not (first.endswith("]") and rest)
        has_bare_turns = any(is_turn(item, strictly=is_lone) for _, item, _ in islice(items, 1))
    has_fields = any(is_known(plain_name(key)) for key in members)
    lists = [key for key, member in members.items() if member[:2] == ("start_array", "start_map")]
    with reading.text(file, name) as stream:
        if first.startswith("["):  # a list of turns is one row, and a file may have one on each line
            yield from _document_records(stream, name, reading, row_depth=0 if has_bare_turns else 1)
        elif lists and not has_fields:
            if len(lists) > 1:
                raise InputError(f"{name} holds several lists: {', '.join(lists[:9])}. Save each as a file of its own.")
            yield from _document_records(stream, name, reading, row_depth=2, within=lists[0])
        elif _is_table(members):
            rows = _table_rows(json.load(stream), is_known)
            yield from ((number, row, None) for number, row in enumerate(rows, start=1))
        elif first == "{" or (members and not first.endswith("}")):  # objects that are spread over several lines
            yield from _document_records(stream, name, reading, row_depth=0)
        else:
            yield from _line_records(stream, name, reading)


def _lone_object(parser: _Parser) -> dict[str, _Member]:
    """Empty unless the whole file is one valid object."""
    members: dict[str, _Member] = {}
    key = ""
    try:
        for (depth, event, value), (_, next_event, next_value) in pairwise(parser.events(row_depth=2)):
            parser.pending = 0
            if depth == 0 and event in _CLOSES:
                return {}  # something follows it
            if depth == 1 and event == "map_key":
                key = value
            elif depth == 1 and event not in _CLOSES:
                members[key] = _Member(event, next_event, next_value)
    except (ijson.JSONError, UnicodeError):
        return {}
    return members


def _is_table(members: dict[str, _Member]) -> bool:
    """A pandas table, unlike a single row, has only objects with the same labels, or only lists of non-objects."""
    kinds = {member.kind for member in members.values()}
    if kinds == {"start_array"}:
        return all(member.first_event != "start_map" for member in members.values())
    labels = {member.first_value for member in members.values()}
    return kinds == {"start_map"} and len(labels) == 1 and labels.isdisjoint(_TURN_KEYS)


def _table_rows(table: dict[str, Any], is_known: IsKnown) -> list[Any]:
    """pandas calls these orientations split, index and columns."""
    if {"columns", "data"} <= table.keys():
        return [dict(zip(table["columns"], cells, strict=False)) for cells in table["data"]]
    first = next(iter(table.values()))
    has_columns_within = isinstance(first, dict) and any(is_known(plain_name(key)) for key in first)
    if has_columns_within and not any(is_known(plain_name(key)) for key in table):
        return list(table.values())
    rows: dict[Any, dict[str, Any]] = {}
    for column, cells in table.items():
        for label, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(label, {})[column] = cell
    return list(rows.values())


def _line_records(stream: IO[str], name: str, reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(reading.lines(stream, name), start=1):
        if line := line.lstrip("\ufeff").strip():  # concatenated files have a byte order mark in the middle
            try:
                yield number, parse_json(line), None
            except TooDeep:
                raise TooDeep(f"{name}, row {number}") from None
            except ValueError as error:
                yield number, line, Unusable("not valid JSON", first_line(error))


def _document_records(
    stream: IO[str], name: str, reading: Reading, row_depth: int, within: str | None = None
) -> Iterator[Record]:
    """`within` is the key of the outermost object that holds the rows."""
    parser = _Parser(stream, name, reading)
    row = ijson.ObjectBuilder()
    key = None
    try:
        for depth, event, value in parser.events(row_depth):
            if within is not None and depth == 1 and event == "map_key":
                key = value
            if depth < row_depth or key != within:
                parser.pending = 0
                continue
            row.event(event, value)
            if depth == row_depth and event not in _OPENS:
                parser.rows += 1
                parser.pending = 0
                yield parser.rows, row.value, None
                row = ijson.ObjectBuilder()
    except ijson.JSONError as error:
        cause = first_line(error).rstrip(".")
        hint = " If it holds NaN, write null." if "invalid char" in cause else ""
        raise InputError(f"{name} is not valid JSON after row {parser.rows}: {cause}. Fix it there.{hint}") from None
