"""Rows that a script hands over, as a file that is named by its contents.

From there on they are any other data file. So the same rows resume a run, and other rows are refused.
"""

import datetime
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock

from dsrlhf.data.fingerprint import contents_digest
from dsrlhf.data.image_rows import undecoded
from dsrlhf.data.images import as_png, data_url, is_image
from dsrlhf.data.rows import without_padding
from dsrlhf.errors import InputError, first_line
from dsrlhf.files import sync, writing

_OTHER_KINDS = {
    "DatasetDict": 'Choose a split, as in rows["train"].',
    "IterableDataset": "A stream has no fixed rows: give list(rows.take(N)).",
    "DataFrame": 'Give rows.to_dict("records").',
}


def write_given_rows(rows: Any, argument: str, folder: Path) -> tuple[Path, bool]:
    """Any number of ranks may do so at once. Returns the file, and whether it is new. `argument` is for messages."""
    plain = _plain_rows(rows, argument)
    partial = folder / f".{uuid4().hex}.partial"
    with writing(folder, resumes=False):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="ascii") as stream:
                stream.writelines(json_line(row, f"`{argument}`, row {n}") for n, row in enumerate(plain, start=1))
            digest = contents_digest([partial])
            file = folder / f"{argument}-{digest}.jsonl"
            with FileLock(folder / ".lock"):  # no rank replaces the file that another already reads
                is_new = not file.is_file() or contents_digest([file]) != digest
                if is_new:
                    sync(partial)
                    partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    return file, is_new


def _plain_rows(rows: Any, argument: str) -> Iterable[Any]:
    datasets = sys.modules.get("datasets")
    is_data_set = datasets and isinstance(rows, datasets.Dataset)
    if not is_data_set and (not isinstance(rows, Sequence) or isinstance(rows, str | bytes)):
        kind = type(rows).__name__
        fix = _OTHER_KINDS.get(kind, "Give a list of dicts, or a datasets.Dataset.")
        raise InputError(f"`{argument}` cannot be of the type {kind}. {fix}")
    if not len(rows):
        raise InputError(f"`{argument}` has no rows.")
    if is_data_set and rows.format["type"] not in (None, "custom"):  # tensors would round numbers; a transform stays
        columns = None if rows.format["output_all_columns"] else rows.format["columns"]
        rows = rows.with_format(None, columns=columns)
    if not is_data_set:
        return iter(rows)
    rows = undecoded(rows)
    features = rows.features
    return (without_padding(row, features) for row in rows)


def json_line(row: Any, where: str) -> str:
    if not isinstance(row, Mapping):
        raise InputError(f"{where} is {row!r:.60}. Each row must be a dict, by column.")
    try:
        return _json_text(row) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        column = next((name for name, value in row.items() if not _suits_json({name: value})), None)
        raise InputError(
            f"{where}, column {column}: {first_line(error).removesuffix('.')}. A column may hold text, numbers, "
            "dates, images, lists and dicts. Convert it or remove it."
        ) from None


def _suits_json(value: Any) -> bool:
    try:
        return bool(_json_text(value))
    except (TypeError, ValueError, RecursionError):
        return False


def _json_text(value: Any) -> str:
    _require_text_keys(value)
    return json.dumps(value, default=_as_json)


def _require_text_keys(value: Any) -> None:
    """JSON would turn the key 1 into "1", and a reward would then find nothing under it."""
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"it has the key {others[0]!r:.60}, which is not text")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _require_text_keys(item)


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if type(value).__module__.startswith("PIL."):
        return data_url(as_png(value))
    if isinstance(value, bytes) and is_image(value):
        return data_url(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")
