"""Detects images, video and audio in a row, whose text would otherwise be trained on without them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from dsrlhf.errors import InputError

_KINDS = {"image": "an image", "video": "a video", "audio": "audio"}
MEDIA_COLUMNS = tuple(f"{kind}{ending}" for kind in _KINDS for ending in ("", "s"))
TEXT_ONLY = "dsrlhf trains on text alone, and none of its commands takes such rows. Remove them."
_NOTHING = ("", "[]", "none", "null", "nan")  # an empty cell, as tables are saved
# An address, a list or a decoded image as Python prints it, or a file's name.
_FILE = re.compile(
    r"^(data:|\w+://|[\[{<])|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\b"
)
_LONGEST_NAME = 255  # characters; longer text without a space is a file in base64


def medium_in(turn: Mapping[str, Any]) -> str | None:
    """What a turn holds beside text, such as "an image": in its parts, or under a key of its own as in Ollama."""
    content = turn.get("content") or turn.get("value")
    parts = [part for part in (content if isinstance(content, list) else []) if isinstance(part, dict)]
    types = [str(part.get("type") or [key for key, value in part.items() if value]) for part in parts]
    types += [key for key in MEDIA_COLUMNS if turn.get(key)]
    return next((name for kind, name in _KINDS.items() if any(kind in found for found in types)), None)


def refuse_media_columns(values: Mapping[str, Any], model_sees_media: bool, claimed: Collection[str] = ()) -> None:
    """For a text model, one may be a note such as a container's name, or be `claimed` by a reward or an environment."""
    for column in MEDIA_COLUMNS:
        cell = values.get(column)
        if not cell or (isinstance(cell, str | float) and str(cell).strip().lower() in _NOTHING):
            continue
        if model_sees_media or not (column in claimed or _is_note(cell)):
            raise InputError(
                f"`{column}` holds {_KINDS[column.removesuffix('s')]}. {TEXT_ONLY} "
                "If the model need not see it, rename the column."
            )


def _is_note(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    return not _FILE.search(cell.lower()) and (len(cell) <= _LONGEST_NAME or " " in cell)
