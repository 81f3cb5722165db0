"""The rows of a file, one at a time: CSV and TSV, spreadsheets, JSON, Parquet and Arrow. A table's cells stay text."""

import csv
import json
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import unquote

import fsspec
import ijson
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from dsrlhf.data.conversations import KNOWN_TURN_KEYS
from dsrlhf.data.image_rows import undecoded
from dsrlhf.data.images import MAX_MIB
from dsrlhf.data.importing.sources import Source, hub_data_set, is_url, local_copy, shown
from dsrlhf.data.rows import IMAGE_COLUMNS, MAX_DEPTH, MAX_ROW_MIB, TooDeep, parse_json, too_large, without_padding
from dsrlhf.data.tables import Batch, format_of, is_own, read_batches
from dsrlhf.errors import InputError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
READ_TURN_KEYS = KNOWN_TURN_KEYS | {"from", "value", "function_call", *IMAGE_COLUMNS}  # ShareGPT's, OpenAI's, Ollama's

TIE = "a tie"
IDENTICAL = "the two responses are identical"
ONLY_RESPONSE = "the only response to its prompt"
NOTHING_TO_LEARN = (TIE, IDENTICAL, ONLY_RESPONSE)  # reasons to reject a row that was read as it was meant

TITLE = "above the header"
_SAMPLE_ROWS = 200  # read to guess the header and the delimiter
_TITLE_ROWS = 10  # the header is looked for among so many first rows
Line = tuple[int, list[str]]  # the number of a row's first line, and its cells
IsKnown = Callable[[str], bool]  # recognises column names, by which a header is found below a title

_OPENS = ("start_map", "start_array")
_CLOSES = ("end_map", "end_array")
_TURN_KEYS = ("role", "content", "from", "value")

_ARROW_ROWS = 256  # converted to Python objects at a time


class Unusable(InputError):
    """One row cannot be used. Rows are counted by `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail


# A row's number (in a text file, that of its first line), its values by column, and any reason to reject it.
Record = tuple[int, Any, Unusable | None]


@dataclass(frozen=True)
class Reading:
    """The user's options for parsing a file."""

    format: str | None = None  # default: by the file's ending
    encoding: str = "utf-8-sig"
    columns: tuple[str, ...] = ()  # for a table without a header
    delimiter: str | None = None
    quoting: Literal["auto", "csv", "none"] = "auto"
    max_row_mib: float = MAX_ROW_MIB

    @property
    def row_limit(self) -> int:
        return int(self.max_row_mib * 2**20)

    def too_large(self, where: str) -> InputError:
        return too_large(where, self.max_row_mib)

    @contextmanager
    def text(self, file: Path, name: str) -> Iterator[IO[str]]:
        """Lines end at CR, LF or CRLF only, and arrive with LF."""
        try:
            with fsspec.filesystem("file").open(str(file), "rt", encoding=self.encoding, compression="infer") as stream:
                yield stream
        except UnicodeError:
            raise InputError(
                f"{name} is not {self.encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or name its "
                "encoding, as in `dsrlhf data prepare --encoding utf-16` or `cp1252`."
            ) from None
        except _DAMAGED as error:
            raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or first_line(error)}.") from None

    def lines(self, stream: IO[str], name: str) -> Iterator[str]:
        limit = self.row_limit
        for number, line in enumerate(iter(lambda: stream.readline(limit + 1), ""), start=1):
            room = _room_for_images(line)
            if len(line) > limit and not line.endswith("\n"):
                line += stream.readline(room)
            if len(line) > limit + room:
                raise self.too_large(f"{name}, row {number}")
            yield line


def _room_for_images(text: str) -> int:
    """In characters, beyond a row's limit. A conversion measures the row again without its images."""
    return 2 * MAX_MIB * 2**20 if "data:image/" in text else 0


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """A column's name without regard to case, spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", column.replace("\ufeff", "").strip()).lower()


def is_turn(value: Any, strictly: bool = False) -> bool:
    """Whether it is an object with a speaker and, `strictly`, with no key that a turn does not have."""
    has_speaker = isinstance(value, dict) and ("role" in value or "from" in value)
    return has_speaker and (not strictly or value.keys() <= READ_TURN_KEYS)


def read_records(source: Source, reading: Reading, is_known: IsKnown) -> Iterator[Record]:
    name = shown(source)
    if isinstance(source, str) and not is_url(source):
        _refuse_table_options(reading, name)
        rows = undecoded(hub_data_set(source))
        features = rows.features
        yield from ((number, without_padding(row, features), None) for number, row in enumerate(rows, start=1))
        return
    with local_copy(source) as file:
        form = reading.format or format_of(file.name) or "parquet"
        if form in ("csv", "tsv"):
            yield from _delimited_records(file, name, reading, form, is_known)
        elif form == "sheet":
            yield from _sheet_records(file, name, reading, is_known)
        elif form in ("parquet", "arrow"):
            _refuse_table_options(reading, name)
            limit = reading.max_row_mib
            batches = read_batches([file], None, limit) if form == "parquet" else _arrow_batches(file, limit)
            yield from _batch_records(batches, file, name, is_padded=form == "arrow" or not is_own(file))
        else:
            _refuse_table_options(reading, name)
            yield from _json_records(file, name, reading, is_known)


def partition_columns(file: Path) -> dict[str, str]:
    """A partitioned data set keeps some columns in the names of its folders, such as lang=en/."""
    columns = {}
    for folder in reversed(file.parts[:-1]):
        column, equals, value = folder.partition("=")
        if not equals or not column.isidentifier():
            break
        columns[column] = unquote(value)
    return columns


def _refuse_table_options(reading: Reading, name: str) -> None:
    if reading.columns or reading.delimiter or reading.quoting != "auto":
        raise InputError(f"--columns, --delimiter and --quoting are for CSV and TSV, which {name} is not. Use --map.")


def _header_fit(sample: list[Line], index: int, given: Sequence[str], is_known: IsKnown) -> tuple[int, bool, int, int]:
    """A sort key: how well that row serves as the header or, with column names given, as the first row."""
    header = given or sample[index][1]
    known_names = sum(is_known(plain_name(cell)) for cell in header)
    same_width_rows = sum(len(cells) == len(header) for _, cells in sample[index:])
    looks_like_table = len(header) > 1 and same_width_rows > 1
    return known_names, looks_like_table, same_width_rows, len(header)


def _table_records(rows: Iterable[Line], header: Line, name: str, is_known: IsKnown) -> Iterator[Record]:
    start, header_cells = header
    names = [cell.strip() for cell in header_cells]
    plain = list(map(plain_name, names))
    repeated = [column for column in plain if column and plain.count(column) > 1]
    if any(map(is_known, repeated)):
        raise InputError(f"{name} has two columns named {repeated[0]}. Rename one.")
    for line, cells in rows:
        if line < start:
            yield line, cells, Unusable(TITLE)
        elif line == start:
            continue
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            yield line, cells, Unusable("wrong number of cells", f"{len(cells)}, for {len(names)} columns")
        elif cells[0].lstrip("\ufeff").strip().lower() == names[0].lower() and [*map(plain_name, cells)] == plain:
            yield line, cells, Unusable("repeats the header")
        else:
            yield line, {column: cell for column, cell in zip(names, cells, strict=False) if column}, None


class _DelimitedFile:
    def __init__(self, file: Path, name: str, reading: Reading) -> None:
        self._file = file
        self._name = name
        self._reading = reading
        self.spaced = False  # whether a space follows each delimiter, as in a table typed by hand
        csv.field_size_limit(max(csv.field_size_limit(), reading.row_limit))

    def rows(self, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Line]:
        """Skips empty rows."""
        with self._reading.text(self._file, self._name) as stream:
            lines = self._reading.lines(stream, self._name)
            first_line = 1  # of the next row; a quoted cell can span lines
            quote = '"' if quoted else None
            reader = csv.reader(
                lines, delimiter=delimiter, quotechar=quote, strict=strict, skipinitialspace=self.spaced
            )
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield first_line, cells
                    first_line = reader.line_num + 1
            except csv.Error as error:
                raise csv.Error(f"row {first_line} has a quote that is not closed properly ({error})") from None

    def sample(self, delimiter: str) -> list[Line]:
        rows: list[Line] = []
        with suppress(csv.Error):
            rows.extend(islice(self.rows(delimiter, self._reading.quoting != "none", strict=False), _SAMPLE_ROWS))
        return rows

    def is_quoted(self, delimiter: str, width: int, start: int) -> bool:
        """Spreadsheets quote a TSV's cells. Other programs do not, and a stray quote would then swallow rows."""
        if self._reading.quoting != "auto" or delimiter != "\t":
            return self._reading.quoting != "none"

        def fit(quoted: bool) -> tuple[int, int]:
            """Fewer rows of the wrong width, and then more of the right one."""
            fitting = Counter(len(cells) == width for line, cells in self.rows(delimiter, quoted) if line >= start)
            return -fitting[False], fitting[True]

        try:
            return fit(True) >= fit(False)
        except csv.Error:
            return False


def _has_spaces_after_delimiters(rows: list[Line]) -> bool:
    """True if the first row has one after every delimiter, and at least half of the other rows after some."""
    first, *later = ([cell.startswith(" ") for cell in cells[1:]] for _, cells in rows)
    return bool(first) and all(first) and sum(map(any, later)) >= len(later) / 2


def _delimited_records(file: Path, name: str, reading: Reading, form: str, is_known: IsKnown) -> Iterator[Record]:
    table = _DelimitedFile(file, name, reading)
    given = list(reading.columns)

    # The delimiter and the header's position are guessed together. Ties go to the format's usual delimiter.
    delimiters = reading.delimiter or ("\t,;|" if form == "tsv" else ",;\t|")
    samples = {delimiter: table.sample(delimiter) for delimiter in delimiters}
    guesses = [
        (delimiter, index) for delimiter, rows in samples.items() for index in range(min(len(rows), _TITLE_ROWS))
    ]
    if not guesses:
        return
    delimiter, index = max(guesses, key=lambda guess: _header_fit(samples[guess[0]], guess[1], given, is_known))
    start, header = (0, given) if given else samples[delimiter][index]
    table.spaced = _has_spaces_after_delimiters(samples[delimiter][index:])
    try:
        rows = table.rows(delimiter, table.is_quoted(delimiter, len(header), start))
        yield from _table_records(rows, (start, header), name, is_known)
    except csv.Error as error:
        raise InputError(
            f"{name}, {error}. Fix it or, if quotes are ordinary text there, use `dsrlhf data prepare --quoting none`."
        ) from None


def _sheet_records(file: Path, name: str, reading: Reading, is_known: IsKnown) -> Iterator[Record]:
    try:
        with CalamineWorkbook.from_path(file) as book:
            sheets = {
                title: book.get_sheet_by_name(title).to_python(skip_empty_area=False) for title in book.sheet_names
            }
    except (CalamineError, OSError) as error:
        raise InputError(f"Cannot read {name} as a spreadsheet: {first_line(error)}. Save it again.") from None
    tables = {title: rows for title, cells in sheets.items() if (rows := _sheet_rows(cells))}
    if len(tables) > 1:
        raise InputError(f"{name} has several sheets: {', '.join(tables)}. Save each that you want as a file.")
    if not tables:
        return
    (rows,) = tables.values()
    sample = rows[:_SAMPLE_ROWS]
    given = list(reading.columns)
    index = max(range(min(len(rows), _TITLE_ROWS)), key=lambda index: _header_fit(sample, index, given, is_known))
    yield from _table_records(rows, (0, given) if given else rows[index], name, is_known)


def _sheet_rows(cells: Sequence[Sequence[object]]) -> list[Line]:
    """Skips empty rows."""
    rows = ((number, list(map(_cell_text, row))) for number, row in enumerate(cells, start=1))
    return [(number, row) for number, row in rows if any(cell.strip() for cell in row)]


def _cell_text(cell: object) -> str:
    """A spreadsheet stores 7 as 7.0."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


class _Member(NamedTuple):
    """How a value of the outermost object starts, in the parser's events."""

    kind: str
    first_event: str
    first_value: Any  # in an object, its first key


class _JsonParser:
    """Stops at a row that is too deep or too large, before it fills the memory."""

    def __init__(self, stream: IO[str], name: str, reading: Reading) -> None:
        self._stream = stream
        self._name = name
        self._reading = reading
        self.rows = 0
        self.pending = 0  # characters read since the caller last reset it, at a row's end
        self._room = 0

    def read(self, size: int) -> bytes:
        if self.pending > self._reading.row_limit + self._room + size:
            raise self._reading.too_large(f"{self._name}, row {self.rows + 1}")
        self.pending += size
        text = self._stream.read(size)
        self._room = self._room or _room_for_images(text)
        return text.encode()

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


def _json_records(file: Path, name: str, reading: Reading, is_known: IsKnown) -> Iterator[Record]:
    for number, values, problem in _json_values(file, name, reading, is_known):
        if isinstance(values, list) and values and is_turn(values[0]):
            values = {"messages": values}
        not_an_object = not problem and not isinstance(values, dict)
        yield number, values, Unusable("not a JSON object") if not_an_object else problem


def _json_values(file: Path, name: str, reading: Reading, is_known: IsKnown) -> Iterator[Record]:
    """People mix up .json and .jsonl, so the content decides."""
    with reading.text(file, name) as stream:
        first, _, rest = map(str.strip, stream.read(2**16).lstrip().partition("\n"))
    with reading.text(file, name) as stream:
        members = _lone_object(_JsonParser(stream, name, reading)) if first.startswith("{") else {}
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
        elif _is_pandas_table(members):
            rows = _pandas_rows(json.load(stream), is_known)
            yield from ((number, row, None) for number, row in enumerate(rows, start=1))
        elif first == "{" or (members and not first.endswith("}")):  # objects that are spread over several lines
            yield from _document_records(stream, name, reading, row_depth=0)
        else:
            yield from _line_records(stream, name, reading)


def _lone_object(parser: _JsonParser) -> dict[str, _Member]:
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


def _is_pandas_table(members: dict[str, _Member]) -> bool:
    """A pandas table, unlike a single row, has only objects with the same labels, or only lists of non-objects."""
    kinds = {member.kind for member in members.values()}
    if kinds == {"start_array"}:
        if "input_ids" in members and members["input_ids"].first_event == "number":
            return False  # one row of tokens; a column would hold lists
        return all(member.first_event != "start_map" for member in members.values())
    labels = {member.first_value for member in members.values()}
    return kinds == {"start_map"} and len(labels) == 1 and labels.isdisjoint(_TURN_KEYS)


def _pandas_rows(table: dict[str, Any], is_known: IsKnown) -> list[Any]:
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
    parser = _JsonParser(stream, name, reading)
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


def _batch_records(batches: Iterable[Batch], file: Path, name: str, is_padded: bool) -> Iterator[Record]:
    partition = partition_columns(file)
    try:
        for row in (row for batch in batches for row in batch.rows()):
            yield row.number, partition | (without_padding(row.values, None) if is_padded else row.values), None
    except InputError as error:
        raise InputError(str(error).replace(str(file), name)) from None


def _arrow_batches(file: Path, max_row_mib: float) -> Iterator[Batch]:
    """`save_to_disk` writes Arrow's stream format, and Feather is its file format."""
    try:
        with pa.memory_map(str(file)) as source:
            is_stream = source.read_at(6, 0) != b"ARROW1"
            reader = pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)
            number = 1
            stored_batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            for whole in stored_batches:
                whole.validate(full=True)
                for start in range(0, len(whole), _ARROW_ROWS):
                    batch = Batch(whole.slice(start, _ARROW_ROWS), file, number + start)
                    batch.require_within_limits(max_row_mib)
                    yield batch
                number += len(whole)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {file} as Arrow: {first_line(error)}. Write or copy it again.") from None
