"""Writing rows of any number and any mix of types to Parquet, so that `tables.py` reads back the same values."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dsrlhf.data.tables import FORMAT_METADATA, JSON_FIELD, PADDED_FIELD, depth_of, is_marked, without_nulls

Values = Mapping[str, Any]
SizedRows = Iterable[tuple[Values, int]]  # each with its rough size in bytes

_GROUP_ROWS = 4096
_GROUP_BYTES = 16 * 2**20
_DEEPEST_TYPE = 24  # Parquet readers refuse a much deeper schema
_TYPE_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)


def write_rows(
    file: Path, rows: Callable[[], SizedRows], known: Iterable[pa.Field] = (), conversations: Collection[str] = ()
) -> None:
    """Goes through the rows several times: first to find the type of each column that is not `known`.

    A column that no Parquet type holds exactly, such as 42 beside 0.5 or objects whose keys differ, becomes JSON text.
    The columns of `conversations` stay lists of structs, as other programs expect.
    """
    schema = pa.schema(_fields(rows, {field.name: field for field in known}, conversations), FORMAT_METADATA)
    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(rows()):
            writer.write_table(pa.table([_cells(group, field) for field in schema], schema=schema))


def _groups(rows: SizedRows) -> Iterator[list[Values]]:
    group: list[Values] = []
    filled = 0
    for row, size in rows:
        group.append(row)
        filled += size
        if len(group) == _GROUP_ROWS or filled >= _GROUP_BYTES:
            yield group
            group = []
            filled = 0
    if group:
        yield group


def _fields(
    rows: Callable[[], SizedRows], known: dict[str, pa.Field], conversations: Collection[str]
) -> list[pa.Field]:
    types: dict[str, pa.DataType | None] = {}  # None where no type fits
    having: Counter[str] = Counter()  # rows, by column
    count = 0
    for group in _groups(rows()):
        count += len(group)
        names = Counter(name for row in group for name in row)
        having += names
        for name in names:
            values = [row.get(name) for row in group]
            types[name] = None if name in known else _widened(types.get(name, pa.null()), values)

    padded = {name for name in types if having[name] < count or name in conversations}
    # Parquet cannot store a struct without fields.
    fitting = {name: kind for name, kind in types.items() if kind is not None and "struct<>" not in str(kind)}
    if unchecked := fitting.keys() - set(conversations):
        for group in _groups(rows()):
            for name in unchecked & fitting.keys():
                if not _holds_exactly(fitting[name], [row[name] for row in group if name in row], name in padded):
                    del fitting[name]

    def field(name: str) -> pa.Field:
        marks = ({} if name in fitting else JSON_FIELD) | (PADDED_FIELD if name in padded else {})
        return pa.field(name, fitting.get(name, pa.string()), metadata=marks or None)

    return [known[name] if name in known else field(name) for name in types]


def _widened(so_far: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    if so_far is None:
        return None
    try:
        schemas = [pa.schema([("value", kind)]) for kind in (so_far, pa.array(values).type)]
        widened = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _TYPE_ERRORS:
        return None
    # Objects whose keys differ from row to row would make a struct with a field for each.
    return widened if len(str(widened)) < 10_000 and depth_of(widened) <= _DEEPEST_TYPE else None


def _holds_exactly(kind: pa.DataType, values: list[Any], is_padded: bool) -> bool:
    try:
        read = pa.array(values, kind).to_pylist()
    except _TYPE_ERRORS:
        return False
    if is_padded:
        read = [without_nulls(value) for value in read if value is not None]
    if repr(read) == repr(values):  # unlike ==, that tells 1 from 1.0 and True, and one order of keys from another
        return True
    # pandas' times come back as Python's, which are equal but print otherwise.
    return read == values and json.dumps(read, default=bool) == json.dumps(values, default=bool)


def _cells(group: list[Values], field: pa.Field) -> list[Any]:
    if not is_marked(field, JSON_FIELD):
        return [row.get(field.name) for row in group]
    return [_json_text(row[field.name]) if field.name in row else None for row in group]


def _json_text(value: Any) -> str:
    # Half of a surrogate pair is no UTF-8, and Python's escape for it is JSON's too.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()
