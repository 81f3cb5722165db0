"""A stage's data files. Parquet in its schema is read as it is, and anything else is converted first."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from dsrlhf.data.conversations import parse_conversation
from dsrlhf.data.data_files import format_of
from dsrlhf.data.fingerprint import code_fingerprint
from dsrlhf.data.importing.cells import Choices, Values
from dsrlhf.data.importing.cleaning import examine
from dsrlhf.data.importing.conversion import HEAD_ROWS, Conversion, open_source
from dsrlhf.data.importing.layouts import Layouts
from dsrlhf.data.importing.prepare import Output, describe, report, require_rows, write_chosen
from dsrlhf.data.importing.readers import partition_columns
from dsrlhf.data.importing.records import Reading, plain_name
from dsrlhf.data.importing.sources import Source, shown
from dsrlhf.data.tables import REQUIRED_COLUMNS, column_names, is_own, read_rows
from dsrlhf.errors import InputError
from dsrlhf.files import replace_text

_CONTEXT = {"system", "system_prompt", "history"}  # columns that a conversion merges into the prompt


def stage_choices(kind: str, named_columns: Mapping[str, str]) -> Choices:
    """`named_columns` maps a field to its column."""
    return Choices(kind, {field: plain_name(column) for field, column in named_columns.items()}, from_settings=True)


def is_ready(source: Source, choices: Choices, claimed: Collection[str] = ()) -> bool:
    """Whether it can be read without conversion. `claimed` are the columns that rewards read, which stay as is."""
    kind = choices.kind
    if any(field != column or field not in REQUIRED_COLUMNS[kind] for field, column in choices.mapping.items()):
        return False
    if not isinstance(source, Path) or format_of(source.name) not in ("parquet", None):
        return False
    columns = set(column_names(source))
    if not set(REQUIRED_COLUMNS[kind]) <= columns:
        return False
    only_in_folder_names = partition_columns(source).keys() - columns
    if only_in_folder_names & {*claimed, *_CONTEXT}:
        return False
    return is_own(source) or _conversion_changes_nothing(source, kind, _CONTEXT - set(claimed))


def _conversion_changes_nothing(file: Path, kind: str, context: Collection[str]) -> bool:
    """The right columns may still hold another layout, such as transcripts, or have a system prompt beside them."""
    layouts = Layouts(Choices(kind))
    names = REQUIRED_COLUMNS[kind]
    head = [layouts.cells(row.values) for row in islice(read_rows([file], {*names, *context}), HEAD_ROWS)]
    if not head:
        return True
    layouts.study(head)

    # One row is tried: if possible, one that fills a context column.
    cells = next((cells for cells in head if any(map(cells.values.get, context))), head[0])
    try:
        converted = layouts.convert(cells)[0]
    except InputError:
        return True  # the stage will name that row in an error, or count it as dropped
    try:
        before = [_turn_texts(cells.values, name) for name in names]
        after = [_turn_texts(converted, name) for name in names]
    except InputError:
        return False
    # A reply column may repeat the prompt, which the conversion strips and the stage strips too.
    return before[0] == after[0] and all(old[-len(new) :] == new for old, new in zip(before, after, strict=True))


def _turn_texts(values: Values, column: str) -> list[str]:
    return [turn["content"] for turn in parse_conversation(values, column, "user").messages]


def check_source(source: Path, choices: Choices) -> None:
    """Checks the first rows only."""
    if not open_source(source, Reading(), Layouts(choices))[0]:
        raise InputError(f"{source} has no rows.")


def convert(sources: Sequence[Source], choices: Choices, file: Path) -> list[str]:
    """As `dsrlhf data prepare` without options. Returns its report."""
    with Conversion.of(sources, Reading(), choices, file.parent) as data:
        require_rows(data)
        lines = report(data, examine(data), Output(file))
    return [line.replace("(--drop", "(dsrlhf data prepare --drop") for line in lines]


def convert_briefly(sources: Sequence[Source], choices: Choices, file: Path) -> list[str]:
    """For a file that is not kept. Returns how the columns were read, and what was rejected."""
    with Conversion.of(sources, Reading(), choices, file.parent) as data:
        require_rows(data)
        write_chosen(data, np.ones(len(data.rows), bool), file)
        if not data.rejected:
            return list(data.notes)
        return [*data.notes, f"{describe(data)[0]}. The first is {data.first_reject()}."]


def convert_once(sources: Sequence[Source], choices: Choices, file: Path, contents: str) -> list[str]:
    """As `convert`, unless `file` was made from sources with that digest of their `contents`."""
    manifest = file.with_name(f".{file.stem}.json")
    made_from = [contents, list(map(shown, sources)), choices.kind, choices.mapping, code_fingerprint()]
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads(manifest.read_bytes())
        if stored["made_from"] == made_from and stored["size"] == file.stat().st_size:
            return list(stored["report"])
    manifest.unlink(missing_ok=True)
    report = convert(sources, choices, file)
    replace_text(manifest, json.dumps({"made_from": made_from, "size": file.stat().st_size, "report": report}))
    return report
