"""What holds for a row of data, whichever way it comes in.

It is within limits of size and depth. Users' code gets its columns as they were before any conversion. It has no
video or audio, without which its text would be trained on.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dsrlhf.errors import InputError

Values = dict[str, Any]  # a row, by column

MAX_ROW_MIB = 8
MAX_DEPTH = 64  # lists and objects within one another

ORIGINAL = "dsrlhf_original/"  # before the column's name in the user's file
# Rewards know these by the meaning that conversion gives them: the episode's turns, and where the truth is.
_NEVER_KEPT = ("messages", "reward_model")

_KINDS = {"video": "a video", "audio": "audio"}
IMAGE_COLUMNS = ("image", "images")
_REFUSED_COLUMNS = tuple(f"{kind}{ending}" for kind in _KINDS for ending in ("", "s"))
MEDIA_COLUMNS = (*IMAGE_COLUMNS, *_REFUSED_COLUMNS)
NO_SUCH_MEDIA = "dsrlhf trains on text and images alone, and none of its commands takes such rows. Remove them."
_NOTHING = ("", "[]", "none", "null", "nan")  # an empty cell, as tables are saved
# An address, a list or a decoded image as Python prints it, or a file's name.
_FILE = re.compile(
    r"^(data:|\w+://|[\[{<])|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\b"
)
_LONGEST_NAME = 255  # characters; longer text without a space is a file in base64
# A template prints these whole, with any null in them.
_PRINTED = ("tool_calls", "function_call", "tools", "functions", "chat_template_kwargs")


class TooDeep(InputError):
    def __init__(self, where: str = "it") -> None:
        super().__init__(f"{where} is nested over the limit of {MAX_DEPTH} levels. Remove it, or flatten it.")


def too_large(where: str, max_row_mib: float) -> InputError:
    return InputError(
        f"{where} is over the limit of {max_row_mib:g} MiB a row. Remove it, or raise the limit with "
        "`dsrlhf data prepare --max-row-mib`."
    )


def require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise TooDeep


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        require_shallow(value)
    return value


def without_nulls(value: Any) -> Any:
    """Parquet gives each struct every field that any row has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def without_padding(value: Any, feature: Any, is_printed: bool = False) -> Any:
    """Arrow gives each object all the keys of its column, so that a call would have other tools' arguments, as None."""
    if type(feature).__name__ == "Json":  # it is stored as text, so its nulls are the user's
        return value
    if isinstance(value, list):
        return [without_padding(item, getattr(feature, "feature", None), is_printed) for item in value]
    if not isinstance(value, dict):
        return value
    fields = feature if isinstance(feature, dict) else {}
    return {
        key: without_padding(item, fields.get(key), is_printed or key in _PRINTED)
        for key, item in value.items()
        if item is not None or not is_printed
    }


@contextmanager
def naming_row(source: object, number: int) -> Iterator[None]:
    """Says in which row an `InputError` was raised."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}, row {number}: {error}") from None


def with_originals(row: dict[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Adds what `row` has lost of `before`. An original from an earlier conversion stays."""
    earlier = {name: value for name, value in before.items() if name.startswith(ORIGINAL)}
    lost = {
        ORIGINAL + name: value
        for name, value in before.items()
        if name not in earlier and name not in _NEVER_KEPT and (name not in row or _differs(row[name], value))
    }
    return row | lost | earlier


def _differs(now: Any, before: Any) -> bool:
    return now is not before and now != before  # NaN is unequal to itself


def without_originals(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith(ORIGINAL)}


def as_in_file(values: Mapping[str, Any], columns: Collection[str] | None = None) -> dict[str, Any]:
    """The row with its originals in their places: all of them, or those among `columns`."""
    originals = {name.removeprefix(ORIGINAL): value for name, value in values.items() if name.startswith(ORIGINAL)}
    wanted = {name: value for name, value in originals.items() if columns is None or name in columns}
    return without_originals(values) | wanted


def cell_for_code(values: Mapping[str, Any], column: str) -> Any:
    """None where the row lacks it, but a row of text has an empty list of images."""
    cell = values.get(column)
    return [] if cell is None and column == "images" else cell


def medium_in(turn: Mapping[str, Any]) -> str | None:
    """What a turn holds beside text and images, such as "a video": in its parts, or under a key of its own."""
    content = turn.get("content") or turn.get("value")
    parts = [part for part in (content if isinstance(content, list) else []) if isinstance(part, dict)]
    types = [str(part.get("type") or [key for key, value in part.items() if value]) for part in parts]
    types += [key for key in _REFUSED_COLUMNS if turn.get(key)]
    return next((name for kind, name in _KINDS.items() if any(kind in found for found in types)), None)


def refuse_video_and_audio(values: Mapping[str, Any], has_encoders: bool, claimed: Collection[str] = ()) -> None:
    """For a text model, such a column may hold a note, or be `claimed` by a reward or an environment."""
    for column in _REFUSED_COLUMNS:
        if not is_empty(cell := values.get(column)) and (has_encoders or not (column in claimed or is_note(cell))):
            raise InputError(
                f"`{column}` holds {_KINDS[column.removesuffix('s')]}. {NO_SUCH_MEDIA} "
                "If the model need not see it, rename the column."
            )


def is_empty(cell: Any) -> bool:
    if isinstance(cell, dict):
        return not any(cell.values())
    return not cell or (isinstance(cell, str | float) and str(cell).strip().lower() in _NOTHING)


def is_note(cell: Any) -> bool:
    """Such as a container's name, and no file."""
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    return not _FILE.search(cell.lower()) and (len(cell) <= _LONGEST_NAME or " " in cell)
