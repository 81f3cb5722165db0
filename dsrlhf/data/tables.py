"""Finding, checking, reading and writing Parquet files."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dsrlhf.config import shipped
from dsrlhf.errors import InputError, first_line

FORMAT_VERSION = 1
_VERSION_KEY = b"dsrlhf.format_version"

REQUIRED_COLUMNS = {"sft": ("messages",), "preference": ("prompt", "chosen", "rejected"), "prompt": ("prompt",)}


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    file: Path
    number: int  # from 1

    @property
    def where(self) -> str:
        return f"{self.file}, row {self.number}"


def find_files(patterns: Sequence[str], key: str) -> list[Path]:
    """The files that a setting's paths, folders and globs name, in a fixed order."""
    files: list[Path] = []
    for pattern in patterns:
        if pattern.startswith(shipped.DATA_PREFIX):
            pattern = str(shipped.DATA / pattern.removeprefix(shipped.DATA_PREFIX))
        path = Path(pattern)
        if path.is_dir():
            found = sorted(path.glob("*.parquet"))
        else:
            found = [path] if path.exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        if not found:
            hint = "Write several files as [a,b]." if "," in pattern else f"The current folder is {Path.cwd()}."
            raise InputError(f"{key}: found no Parquet file at {pattern}. {hint}")
        files += found
    return files


def column_names(file: Path) -> list[str]:
    return list(_open(file).schema_arrow.names)


def check_table(file: Path, kind: str) -> None:
    """Refuse a file that is not of this schema, from its footer alone."""
    found = column_names(file)
    if missing := [name for name in REQUIRED_COLUMNS[kind] if name not in found]:
        raise InputError(
            f"{file} lacks the column {', '.join(missing)}. It has: {', '.join(found)}. "
            f"This stage reads {kind} data, with the columns {', '.join(REQUIRED_COLUMNS[kind])}."
        )


def count_rows(files: Sequence[Path]) -> int:
    return sum(_open(file).metadata.num_rows for file in files)


def read_rows(files: Sequence[Path], columns: Sequence[str]) -> Iterator[Row]:
    """Each row, with those of `columns` that its file has."""
    for file in files:
        table = _open(file)
        present = [name for name in table.schema_arrow.names if name in columns]
        try:
            rows = (values for batch in table.iter_batches(1024, columns=present) for values in batch.to_pylist())
            for number, values in enumerate(rows, start=1):
                yield Row(values, file, number)
        except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}. Write or copy it again.") from None


def write_table(file: Path, rows: list[dict[str, Any]]) -> None:
    """Write atomically, with the format version. A column that a row lacks is null there."""
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    pq.write_table(table.replace_schema_metadata({_VERSION_KEY: str(FORMAT_VERSION)}), partial)
    partial.replace(file)


def _open(file: Path) -> pq.ParquetFile:
    try:
        table = pq.ParquetFile(file)
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {file} as Parquet: {first_line(error)} Convert other formats first; see docs/data.md."
        ) from None
    version = int((table.schema_arrow.metadata or {}).get(_VERSION_KEY, FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise InputError(f"{file} has format version {version}, from a newer dsrlhf. Upgrade to read it.")
    return table
