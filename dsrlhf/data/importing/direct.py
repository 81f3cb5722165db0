"""A stage's data files. Parquet in its schema is read as it is, and anything else is converted first."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from dsrlhf.config.sections import DataSettings, SFTDataSettings
from dsrlhf.data.conversations import CONVERSATION_COLUMNS, SFT_LOSS_COLUMNS, parse_conversation
from dsrlhf.data.fingerprint import code_fingerprint, is_intact, seal
from dsrlhf.data.image_rows import has_lost_images
from dsrlhf.data.importing import verbatim
from dsrlhf.data.importing.cells import Choices
from dsrlhf.data.importing.conversion import HEAD_ROWS, Conversion, open_source
from dsrlhf.data.importing.layouts import Layouts
from dsrlhf.data.importing.prepare import Output, describe, examine, report, require_rows, write_chosen
from dsrlhf.data.importing.readers import NOTHING_TO_LEARN, Reading, partition_columns, plain_name
from dsrlhf.data.importing.sources import Source, shown
from dsrlhf.data.rows import IMAGE_COLUMNS, MEDIA_COLUMNS, Values
from dsrlhf.data.tables import REQUIRED_COLUMNS, TURN_COLUMNS, column_names, format_of, is_own, read_rows, write_origins
from dsrlhf.errors import InputError
from dsrlhf.files import replace_text, writing

_CONTEXT = {"system", "system_prompt", "history"}  # columns that a conversion merges into the prompt
_KNOWN = {*_CONTEXT, *CONVERSATION_COLUMNS, *SFT_LOSS_COLUMNS, *MEDIA_COLUMNS, "margin"}
_FEWEST_LOST = 10  # rows; fewer are quickly looked at
_MOST_LOST = 0.2  # share of the rows


def stage_choices(kind: str, named_columns: Mapping[str, str]) -> Choices:
    """`named_columns` maps a field to its column."""
    return Choices(kind, {field: plain_name(column) for field, column in named_columns.items()}, from_settings=True)


def choices_of(kind: str, data: DataSettings) -> Choices:
    if data.convention == "native":
        return stage_choices(kind, data.named_columns)
    mapping = {"text": data.text_key} if isinstance(data, SFTDataSettings) else {}
    return Choices(kind, mapping, from_settings=True, verbatim=True)


def is_ready(source: Source, choices: Choices, claimed: Collection[str] = ()) -> bool:
    """Whether it can be read without conversion. `claimed` are the columns that rewards read, which stay as is."""
    if not isinstance(source, Path) or format_of(source.name) not in ("parquet", None):
        return False
    if choices.verbatim:
        return verbatim.is_ready(source, choices)
    kind = choices.kind
    if any(field != column or field not in REQUIRED_COLUMNS[kind] for field, column in choices.mapping.items()):
        return False
    columns = set(column_names(source))
    if not set(REQUIRED_COLUMNS[kind]) <= columns:
        return False
    only_in_folder_names = partition_columns(source).keys() - columns
    if only_in_folder_names & {*claimed, *_CONTEXT}:
        return False
    if is_own(source):
        return True
    # A stage merges no context, and knows a column only by its usual name.
    unread = {name for name in columns if name in _CONTEXT or (name not in _KNOWN and plain_name(name) in _KNOWN)}
    unread |= {"functions"} & columns if "tools" not in columns else set()
    return not _are_filled(source, unread - set(claimed)) and _conversion_changes_nothing(source, kind)


def _are_filled(file: Path, columns: Collection[str]) -> bool:
    cells = (cell for row in read_rows([file], columns) for cell in row.values.values()) if columns else ()
    return any(cell not in (None, "", []) for cell in cells)


def _conversion_changes_nothing(file: Path, kind: str) -> bool:
    """The right columns may still hold another layout, such as transcripts."""
    layouts = Layouts(Choices(kind))
    names = TURN_COLUMNS[kind]
    head = [layouts.cells(row.values) for row in islice(read_rows([file], REQUIRED_COLUMNS[kind]), HEAD_ROWS)]
    if not head:
        return True
    layouts.study(head)

    cells = head[0]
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
    if choices.verbatim:
        verbatim.check_source(source, choices)
    elif not open_source(source, Reading(), Layouts(choices))[0]:
        raise InputError(f"{source} has no rows.")


def _require_most_rows(data: Conversion) -> None:
    """So many unusable rows point to a layout that was misread, and the rest would be a skewed sample."""
    require_rows(data)
    lost = sum(count for reason, count in data.rejected.items() if reason not in NOTHING_TO_LEARN)
    if lost >= _FEWEST_LOST and lost > _MOST_LOST * data.read:
        advice = (
            f"The first is {data.first_reject()}. Mend those rows or, to go on without them, give the file that "
            "`dsrlhf data prepare` writes."
        )
        raise InputError("\n".join(["Too many rows cannot be used.", *describe(data), advice]))


def convert(sources: Sequence[Source], choices: Choices, file: Path) -> list[str]:
    """As `dsrlhf data prepare` without options. Returns its report."""
    with Conversion.of(sources, Reading(), choices, file.parent) as data:
        _require_most_rows(data)
        lines = report(data, examine(data), Output(file))
        _note_origins(data, file)
    return [line.replace("(--drop", "(dsrlhf data prepare --drop") for line in lines]


def convert_briefly(sources: Sequence[Source], choices: Choices, file: Path) -> list[str]:
    """For a file that is not kept. Returns how the columns were read, and what was rejected."""
    with Conversion.of(sources, Reading(), choices, file.parent) as data:
        _require_most_rows(data)
        write_chosen(data, np.ones(len(data.rows), bool), file)
        _note_origins(data, file)
        if not data.rejected:
            return list(data.notes)
        return [*data.notes, f"{describe(data)[0]}. The first is {data.first_reject()}."]


def _note_origins(data: Conversion, file: Path) -> None:
    with writing(file):
        write_origins(file, (data.rows[row][:2] for row in range(len(data.rows))))


def _has_lost_images(file: Path) -> bool:
    """Its paths are whole ones, so it must be made again once the images have moved, or have arrived."""
    has_images = not set(IMAGE_COLUMNS).isdisjoint(column_names(file))
    return has_images and any(has_lost_images(row.values) for row in read_rows([file], IMAGE_COLUMNS))


def convert_once(sources: Sequence[Source], choices: Choices, file: Path, contents: str) -> list[str]:
    """As `convert`, unless `file` was made from sources with that digest of their `contents`."""
    manifest = file.with_name(f".{file.stem}.json")
    made_from = [
        contents,
        list(map(shown, sources)),
        choices.kind,
        choices.mapping,
        choices.verbatim,
        code_fingerprint(),
    ]
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads(manifest.read_bytes())
        if stored["made_from"] == made_from and is_intact(file) and not _has_lost_images(file):
            return list(stored["report"])
    manifest.unlink(missing_ok=True)
    report = (verbatim.copy if choices.verbatim else convert)(sources, choices, file)
    seal(file)
    replace_text(manifest, json.dumps({"made_from": made_from, "report": report}))
    return report
