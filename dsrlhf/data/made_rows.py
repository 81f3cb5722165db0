"""The rows that a user's function makes, for `dsrlhf data make`."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dsrlhf.config import shipped
from dsrlhf.data.given_rows import json_line
from dsrlhf.data.image_rows import gathered
from dsrlhf.data.importing.readers import Reading, read_records
from dsrlhf.data.importing.sources import Source, folder_of, shown
from dsrlhf.data.rows import naming_row
from dsrlhf.errors import InputError
from dsrlhf.files import writing
from dsrlhf.user_code import ProcessState, describe_error, import_function, names_a_function, seed_libraries


def write_made_rows(named: str, inputs: Sequence[Sequence[Source]], seed: int, folder: Path) -> Path:
    """`named` is FILE.py:NAME. It gets an argument for each of the `inputs`."""
    if not names_a_function(named):
        raise InputError(f"{named} must look like FILE.py:NAME. To convert a file, use `dsrlhf data prepare`.")
    path, _, name = shipped.resolved(named).rpartition(":")
    file = folder / f"{name}.jsonl"
    state = ProcessState.current()
    try:
        with writing(file, resumes=False), file.open("w", encoding="ascii") as stream:
            rows = _made(named, Path(path).expanduser().resolve(), name, list(map(_rows_of, inputs)), seed)
            stream.writelines(json_line(row, f"{named}, row {number}") for number, row in enumerate(rows, start=1))
            if not stream.tell():
                raise InputError(f"{named} made no rows.")
    finally:
        state.restore()
    return file


def _made(label: str, code: Path, name: str, arguments: list[Iterator[Any]], seed: int) -> Iterator[Any]:
    seed_libraries(seed % 2**32)
    function = import_function(code, name, label)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise InputError(f"{label} gets one argument for each INPUT, here {len(arguments)}: {error}.") from None
    seed_libraries(seed % 2**32)  # also those that it has imported
    try:
        rows = function(*arguments)
        if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
            raise InputError(f"{label} gave {rows!r:.60}. Yield dicts, or return a list of them.")
        yield from rows
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{label} failed with {describe_error(error, str(code))}") from None


def _rows_of(sources: Sequence[Source]) -> Iterator[dict[str, Any]]:
    for source in sources:
        for number, row, problem in read_records(source, Reading(), lambda _: True):
            if problem or not isinstance(row, dict):
                raise InputError(f"{shown(source)}, row {number}: {problem or 'it has no columns'}. Mend or remove it.")
            with naming_row(shown(source), number):
                movable = gathered(row, folder_of(source))
            yield movable
