"""A stage's data files. Parquet in its schema is read as it is, and anything else is converted first."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dsrlhf.data.conversations import parse_conversation
from dsrlhf.data.data_files import format_of
from dsrlhf.data.fingerprint import code_fingerprint
from dsrlhf.data.importing.cells import Choices
from dsrlhf.data.importing.cleaning import examine
from dsrlhf.data.importing.conversion import HEAD_ROWS, Conversion, opened
from dsrlhf.data.importing.layouts import Layouts
from dsrlhf.data.importing.prepare import Output, report, require_rows
from dsrlhf.data.importing.readers import partition_columns
from dsrlhf.data.importing.records import Reading, plain_name
from dsrlhf.data.importing.sources import Source, shown
from dsrlhf.data.tables import REQUIRED_COLUMNS, column_names, is_own, read_rows
from dsrlhf.errors import InputError
from dsrlhf.files import replace_text

_CONTEXT = {"system", "system_prompt", "history"}


def stage_choices(kind: str, named_columns: Mapping[str, str]) -> Choices:
    """`named_columns` are by field."""
    return Choices(kind, {field: plain_name(column) for field, column in named_columns.items()}, from_settings=True)


def is_ready(source: Source, choices: Choices, claimed: Collection[str] = ()) -> bool:
    """`claimed` are the columns that rewards read, which must stay as they are."""
    kind = choices.kind
    if any(field != column or field not in REQUIRED_COLUMNS[kind] for field, column in choices.mapping.items()):
        return False
    if not isinstance(source, Path) or format_of(source.name) not in ("parquet", None):
        return False
    if not set(REQUIRED_COLUMNS[kind]) <= set(column_names(source)):
        return False
    if partition_columns(source).keys() & {*claimed, *_CONTEXT} - set(column_names(source)):
        return False
    return is_own(source) or _reads_alike(source, kind, _CONTEXT - set(claimed))


def _reads_alike(file: Path, kind: str, context: Collection[str]) -> bool:
    """The right columns may still hold another layout, such as transcripts, or have a system prompt beside them."""
    layouts, names = Layouts(Choices(kind)), REQUIRED_COLUMNS[kind]
    head = [layouts.cells(row.values) for row in islice(read_rows([file], {*names, *context}), HEAD_ROWS)]
    layouts.study(head)
    for cells in sorted(head, key=lambda cells: not any(map(cells.values.get, context)))[:1]:
        try:
            converted = layouts.convert(cells)[0]
        except InputError:
            return True  # the stage names that row, or counts it
        try:
            own, other = (
                [[turn["content"] for turn in parse_conversation(values, name, "user").messages] for name in names]
                for values in (cells.values, converted)
            )
        except InputError:
            return False
        return own[0] == other[0] and all(a[-len(b) :] == b for a, b in zip(own, other, strict=True))
    return True


def check_source(source: Path, choices: Choices) -> None:
    """From its first rows alone."""
    if not opened(source, Reading(), Layouts(choices))[0]:
        raise InputError(f"{source} has no rows.")


def convert(sources: Sequence[Source], choices: Choices, file: Path) -> list[str]:
    """As `dsrlhf data prepare` without options. Returns its report."""
    with Conversion.of(sources, Reading(), choices, file.parent) as data:
        require_rows(data)
        return [
            line.replace("(--drop", "(dsrlhf data prepare --drop") for line in report(data, examine(data), Output(file))
        ]


def convert_once(sources: Sequence[Source], choices: Choices, file: Path, contents: str) -> list[str]:
    """As `convert`, unless `file` was made from sources with that digest of their `contents`."""
    receipt = file.with_name(f".{file.stem}.json")
    made_from = [contents, list(map(shown, sources)), choices.kind, choices.mapping, code_fingerprint()]
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads(receipt.read_bytes())
        if stored["made_from"] == made_from and stored["size"] == file.stat().st_size:
            return list(stored["report"])
    receipt.unlink(missing_ok=True)
    report = convert(sources, choices, file)
    replace_text(receipt, json.dumps({"made_from": made_from, "size": file.stat().st_size, "report": report}))
    return report
