"""Checking, reading and writing Parquet files."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dsrlhf.data.rows import (
    IMAGE_COLUMNS,
    MAX_DEPTH,
    MAX_ROW_MIB,
    ORIGINAL,
    TooDeep,
    Values,
    parse_json,
    too_large,
    without_nulls,
)
from dsrlhf.errors import InputError, first_line

FORMAT_VERSION = 1
_VERSION_KEY = b"dsrlhf.format_version"
FORMAT_METADATA = {_VERSION_KEY: str(FORMAT_VERSION)}
_JSON_FIELD = {b"dsrlhf.encoding": b"json"}  # marks a column whose values no one Parquet type fits
_PADDED_FIELD = {b"dsrlhf.nulls": b"padding"}  # marks one whose nulls stand for keys that a row or an object lacks

# In a column of JSON text, a Parquet value that JSON lacks is {TAG: its JSON form}. A map's form is a list of pairs.
_TAG_START = "dsrlhf/"
_MAP = "dsrlhf/map"
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {  # type, to its form, and back
    "dsrlhf/bytes": (bytes, bytes.hex, bytes.fromhex),
    "dsrlhf/decimal": (Decimal, str, Decimal),
    "dsrlhf/datetime": (datetime, str, datetime.fromisoformat),  # before date, its base class
    "dsrlhf/date": (date, str, date.fromisoformat),
    "dsrlhf/time": (time, str, time.fromisoformat),
    "dsrlhf/microseconds": (timedelta, lambda span: span // timedelta.resolution, lambda n: n * timedelta.resolution),
}

_BATCH_ROWS = 1024
_BATCH_BYTES = 16 * 2**20

_FORMATS = {"parquet": "parquet", "pq": "parquet", "json": "json", "jsonl": "json", "ndjson": "json"}
_FORMATS |= {"csv": "csv", "tsv": "tsv", "tab": "tsv", "txt": "tsv", "arrow": "arrow", "feather": "arrow"}
_FORMATS |= dict.fromkeys(("xlsx", "xlsm", "xls", "ods"), "sheet")

TURN_COLUMNS: dict[str, tuple[str, ...]] = {  # those that hold a conversation, by kind of data
    "sft": ("messages",),
    "preference": ("prompt", "chosen", "rejected"),
    "feedback": ("prompt", "completion"),
    "prompt": ("prompt",),
}
REQUIRED_COLUMNS = TURN_COLUMNS | {"feedback": (*TURN_COLUMNS["feedback"], "label")}

SizedRows = Iterable[tuple[Values, int]]  # each with its rough size in bytes

_GROUP_ROWS = 4096
_GROUP_BYTES = 16 * 2**20
_DEEPEST_TYPE = 24  # Parquet readers refuse a much deeper schema
_TYPE_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)


@dataclass(frozen=True)
class Row:
    values: Values
    file: Path
    number: int  # from 1
    origin: tuple[object, int]  # for messages: the file and row that it was converted from, or else those above

    @property
    def where(self) -> str:
        return "{}, row {}".format(*self.origin)


@dataclass(frozen=True)
class Batch:
    """Neighbouring rows of a file."""

    data: pa.RecordBatch
    file: Path
    first_number: int  # from 1
    origins: Sequence[tuple[str, int]] = ()

    def rows(self) -> Iterator[Row]:
        encoded = [field for field in self.data.schema if is_encoded(field)]
        padded = [field.name for field in self.data.schema if _is_marked(field, _PADDED_FIELD)]
        try:
            stored = self.data.to_pylist(maps_as_pydicts="strict")
        except KeyError as error:
            raise InputError(f"{self.file} has a map that holds one key twice. Remove one: {error}") from None
        for number, values in enumerate(stored, start=self.first_number):
            for name in padded:
                if values[name] is None:
                    del values[name]
                else:
                    values[name] = without_nulls(values[name])
            try:
                values |= {f.name: _decoded_cell(values[f.name], f) for f in encoded if f.name in values}
            except (ValueError, TypeError, ArithmeticError, TooDeep) as error:
                raise InputError(f"{self.file}, row {number} has JSON text that cannot be read: {error}") from None
            origin = self.origins[number - self.first_number] if self.origins else (self.file, number)
            yield Row(values, self.file, number, origin)

    def require_within_limits(self, max_row_mib: float) -> None:
        """Images have limits of their own."""
        for field in self.data.schema:
            if _depth_of(field.type) >= MAX_DEPTH:
                raise TooDeep(f"The column {field.name} of {self.file}")
        limit = max_row_mib * 2**20
        data = self.data.select([at for at, name in enumerate(self.data.schema.names) if name not in IMAGE_COLUMNS])
        if data.nbytes <= limit:
            return
        for index in range(len(data)):
            row = data.slice(index, 1)
            # A slice of a dictionary-encoded column counts every row's values.
            columns = (one.dictionary_decode() if pa.types.is_dictionary(one.type) else one for one in row.columns)
            if sum(column.nbytes for column in columns) > limit:
                raise too_large(f"{self.file}, row {self.first_number + index}", max_row_mib)


def _depth_of(kind: pa.DataType) -> int:
    return max((1 + _depth_of(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _is_marked(field: pa.Field, mark: dict[bytes, bytes]) -> bool:
    return mark.items() <= (field.metadata or {}).items()


def is_encoded(field: pa.Field) -> bool:
    """Whether its values, or parts of them, are stored as JSON text."""
    return _is_marked(field, _JSON_FIELD) or _holds_json(field.type)


def _holds_json(kind: pa.DataType) -> bool:
    """`datasets` stores objects whose keys differ, such as turns with and without tool calls, as Arrow's JSON type."""
    return "extension<arrow.json>" in str(kind)


def _decoded_cell(cell: Any, field: pa.Field) -> Any:
    value = _decoded(cell, field.type)
    return _untagged(value) if cell and _is_marked(field, _JSON_FIELD) and _TAG_START in cell else value


def _decoded(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, str):
        return parse_json(value)
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_map(kind):
        return {key: _decoded(item, kind.item_type) for key, item in value.items()}
    if isinstance(value, dict):
        return value | {
            field.name: _decoded(value[field.name], field.type) for field in kind if _holds_json(field.type)
        }
    return value


def format_of(name: str) -> str | None:
    """By the file extension, ignoring a compression suffix such as .gz."""
    ending = re.search(r"\.(\w+?)(\.(gz|bz2|xz|zst))?$", name.lower())
    return _FORMATS.get(ending[1]) if ending else None


def column_names(file: Path) -> list[str]:
    """With those that the file had before its conversion."""
    return list(dict.fromkeys(name.removeprefix(ORIGINAL) for name in _open(file).schema_arrow.names))


def fields_of(file: Path) -> list[pa.Field]:
    return list(_open(file).schema_arrow)


def is_own(file: Path) -> bool:
    """Whether dsrlhf wrote it."""
    return _VERSION_KEY in (_open(file).schema_arrow.metadata or {})


def count_rows(files: Sequence[Path]) -> int:
    return sum(_open(file).metadata.num_rows for file in files)


def read_batches(
    files: Sequence[Path],
    columns: Collection[str] | None = None,
    max_row_mib: float = MAX_ROW_MIB,
    most_rows: int | None = None,
) -> Iterator[Batch]:
    """Reads those of `columns` that each file has. Files that dsrlhf wrote have passed the row limits already."""
    for file in files:
        table = _open(file)
        is_checked = is_own(file)
        number = 1
        names = table.schema_arrow.names
        present = [
            name for name in names if columns is None or name in columns or name.removeprefix(ORIGINAL) in columns
        ]
        size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
        batch_rows = max(1, min(most_rows or _BATCH_ROWS, _BATCH_BYTES * table.metadata.num_rows // max(size, 1)))
        try:
            origins = _read_origins(file)
            for data in table.iter_batches(batch_rows, columns=present, use_threads=False):
                data.validate(full=True)
                batch = Batch(data, file, number, list(islice(origins, len(data))))
                if not is_checked:
                    batch.require_within_limits(max_row_mib)
                yield batch
                number += len(data)
        except (OSError, pa.ArrowException, ValueError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}. Write or copy it again.") from None


def write_origins(file: Path, origins: Iterable[tuple[str, int]]) -> None:
    """Beside a file that was converted for one command: for each row, the user's file and the row there."""
    with _origins_of(file).open("w") as stream:
        stream.writelines(json.dumps(origin) + "\n" for origin in origins)


def _read_origins(file: Path) -> Iterator[tuple[str, int]]:
    with suppress(FileNotFoundError), _origins_of(file).open() as stream:
        yield from map(json.loads, stream)


def _origins_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.origins")


def read_rows(files: Sequence[Path], columns: Collection[str] | None = None) -> Iterator[Row]:
    return (row for batch in read_batches(files, columns) for row in batch.rows())


def write_table(file: Path, rows: list[Values]) -> None:
    """Write atomically, with the format version. A column that a row lacks is null there."""
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    pq.write_table(table.replace_schema_metadata(FORMAT_METADATA), partial)
    partial.replace(file)


def _open(file: Path) -> pq.ParquetFile:
    try:
        table = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20)  # or memory grows with the file
    except (OSError, pa.ArrowException) as error:
        other = " Other formats are known by their extensions, or by `dsrlhf data prepare --format`."
        hint = "" if format_of(file.name) else other
        raise InputError(f"Cannot read {file} as Parquet: {first_line(error)}{hint}") from None
    version = int((table.schema_arrow.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format version {version}, from a newer dsrlhf. Upgrade to read it.")
    return table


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


def as_record_batch(rows: list[Values]) -> pa.RecordBatch:
    """From which `Batch.rows` gives them again."""
    schema = pa.schema(_fields(lambda: ((row, 0) for row in rows), {}, ()))
    return pa.record_batch([_cells(rows, field) for field in schema], schema=schema)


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
        marks = ({} if name in fitting else _JSON_FIELD) | (_PADDED_FIELD if name in padded else {})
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
    return widened if len(str(widened)) < 10_000 and _depth_of(widened) <= _DEEPEST_TYPE else None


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
    if not _is_marked(field, _JSON_FIELD):
        return [row.get(field.name) for row in group]
    return [_json_text(row[field.name]) if field.name in row else None for row in group]


def _json_text(value: Any) -> str:
    # Half of a surrogate pair is no UTF-8, and Python's escape for it is JSON's too.
    return json.dumps(_tagged(value), ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith(_TAG_START) for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {_MAP: [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return list(map(_tagged, value))
    for tag, (kind, to_form, _) in _SCALARS.items():
        if isinstance(value, kind):
            return {tag: to_form(value)}
    return value


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_untagged, value))
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), None)
    if tag == _MAP:
        return {_untagged(key): _untagged(item) for key, item in value[tag]}
    if tag in _SCALARS:
        _, _, from_form = _SCALARS[tag]
        return from_form(value[tag])
    return {key: _untagged(item) for key, item in value.items()}
