"""A row's images, as the users of TRL, verl and LLaMA-Factory have them.

They are in the column `images` or `image`, or within turns. A typed part or `<image>` says where each one goes.
"""

import ast
import base64
import binascii
import copy
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import urllib3

from dsrlhf.config import adapter
from dsrlhf.data import images
from dsrlhf.data.images import MARK
from dsrlhf.data.rows import (
    IMAGE_COLUMNS,
    MEDIA_COLUMNS,
    ORIGINAL,
    Values,
    is_empty,
    is_note,
    parse_json,
    refuse_video_and_audio,
)
from dsrlhf.errors import InputError, first_line
from dsrlhf.redaction import redact_address

# Those that may hold turns, in the order in which they take the row's images.
_TURN_COLUMNS = ("messages", "conversations", "prompt", "completion", "response", "chosen", "rejected")
_OPENING = ("messages", "conversations", "prompt")
_SOURCES = ("bytes", "image", "image_url", "url", "path", "base64", "data", "source")  # an object's keys, best first
_OTHER_KEYS = {"type", "text", "index", "detail", "media_type", "mimeType"}
_BASE64 = re.compile(r"(iVBORw0K|/9j/|R0lGOD|UklGR)[\w+/=\s]{40,}")  # PNG, JPEG, GIF or WebP
_NAMES_IMAGES = re.compile(r"(^|[\W_])(image|img|picture|photo)s?([\W_\d]|$)", re.IGNORECASE)
_OF_ONE_SIDE = re.compile(r"chosen|rejected", re.IGNORECASE)  # as in ms-swift's `rejected_images`
_FETCH_SECONDS = 30
PLACE = {"type": "image"}  # for one of the column's images

Source = str | bytes  # a path, an address, or a file's content


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return "image" in str(part["type"]) if part.get("type") else bool(part.get("image") or part.get("image_url"))


def flattened(turn: Mapping[str, Any], content: Any) -> tuple[Any, list[Any]]:
    """The turn's content with a mark for each image, and those images. One that only the row's column has is None."""
    own = _listed(turn.get("images")) + _listed(turn.get("image"))  # as in Ollama
    own = [None if cell == PLACE else cell for cell in own]
    if isinstance(content, str) and own:
        return (content if MARK in content else MARK * len(own) + content), own
    if not isinstance(content, list) or not all(is_image_part(part) or _is_text_part(part) for part in content):
        return content, own
    cells: list[Any] = []
    for part in content:
        if is_image_part(part):
            cells.append(part if any(part.get(key) for key in _SOURCES) else None)
        else:
            cells += [None] * part["text"].count(MARK)
    text = "".join(MARK if is_image_part(part) else part["text"] for part in content)
    return MARK * len(own) + text, own + cells if own or any(map(is_image_part, content)) else []


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _listed(cell: Any) -> list[Any]:
    """A table may hold a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            cell = parse_json(cell) if '"' in cell else ast.literal_eval(cell.strip())
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), list):  # a sequence of images, stored by field
        cell = [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
    return [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(item)]


def source_of(cell: Any) -> Source:
    if isinstance(cell, dict):
        if options := [
            key for key, value in cell.items() if value is not None and key not in {*_SOURCES, *_OTHER_KEYS}
        ]:
            raise InputError(
                f"an image has `{options[0]:.40}`, which nothing reads. Remove it. model.processor_kwargs sets the "
                "size of all images."
            )
        if key := next((key for key in _SOURCES if cell.get(key)), None):
            return source_of(cell[key])
    elif isinstance(cell, bytes):
        return cell
    elif isinstance(cell, str) and (cell.startswith("data:") or _BASE64.fullmatch(cell)):
        try:
            return base64.b64decode(cell.rpartition(",")[2])
        except (binascii.Error, ValueError):
            raise InputError("an image's base64 text is damaged. Write it again.") from None
    elif isinstance(cell, str) and not re.match(r"\s*(<PIL|\{|b['\"])", cell):
        return unquote(cell.removeprefix("file://")) if cell.startswith("file://") else cell.strip()
    raise InputError(f"an image is {cell!r:.60}. Give its path or its bytes, or save the data as Parquet.")


def _found(path: str, folder: Path | None) -> Path | None:
    """Beside the data file, or else from the current folder."""
    spellings = (os.path.expanduser(each) for each in (path, path.replace("\\", "/")))  # noqa: PTH111 (never raises)
    places = (base / spelled for spelled in spellings for base in (folder or Path(), Path()))
    return next((place.absolute() for place in places if os.path.isfile(place)), None)  # noqa: PTH113 (nor does this)


def gathered(row: Values, folder: Path | None) -> Values:
    """For a row that moves to another file: turns as text with marks, and one column of images with whole paths.

    It reads no image, as the model may turn out to need none.
    """
    row = _with_flat_turns(row)
    for column in IMAGE_COLUMNS:
        if cell := row.get(column):
            cells = _listed(cell)
            anchored = [_anchored(each, folder) for each in cells]
            if anchored != cells:
                row = row | {column: anchored[0] if cells == [cell] else anchored}
    return row


def _anchored(cell: Any, folder: Path | None) -> Any:
    with suppress(InputError):
        source = source_of(cell)
        if isinstance(source, str) and (file := _found(source, folder)):
            return {"bytes": None, "path": str(file)} if isinstance(cell, dict) else str(file)
    return cell


def _turns(row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for column in _TURN_COLUMNS:
        if isinstance(cell := row.get(column), list):
            yield from (turn for turn in cell if isinstance(turn, dict))


def _text_key(turn: Mapping[str, Any]) -> str:
    return "value" if "value" in turn and turn.get("content") is None else "content"


def _role(turn: Any) -> str:
    role = str(turn.get("role") or turn.get("from")).strip().lower() if isinstance(turn, dict) else ""
    return {"human": "user", "gpt": "assistant"}.get(role, role)


def _has_own_images(turn: Mapping[str, Any]) -> bool:
    content = turn.get(_text_key(turn))
    return bool(turn.get("images") or turn.get("image")) or (
        isinstance(content, list) and any(map(is_image_part, content))
    )


def _of_columns(row: Mapping[str, Any]) -> list[Any]:
    several, one = (_listed(row.get(column)) for column in ("images", "image"))
    if several and one and several != one:
        raise InputError("it has both `images` and `image`. Keep one, or rename the other.")
    return several or one


def _starts_anew(column: str, cell: Any) -> bool:
    """Whether it holds a conversation from its beginning, as a reply does that repeats its prompt."""
    return column in _OPENING or (isinstance(cell, list) and bool(cell) and _role(cell[0]) != "assistant")


def _with_flat_turns(row: Values) -> Values:
    """The images within its turns join those of its column, in the order in which `_placed` takes them."""
    if not any(map(_has_own_images, _turns(row))):
        return row
    of_columns = _of_columns(row)
    waiting = iter(of_columns)
    cells: list[Any] = []
    taken = 0
    flat = {name: value for name, value in row.items() if name not in IMAGE_COLUMNS}
    for column in _TURN_COLUMNS:
        if not isinstance(row.get(column), list):
            continue
        taken = 0 if _starts_anew(column, row[column]) else taken
        flat[column] = list(row[column])
        for index, turn in enumerate(row[column]):
            if not isinstance(turn, dict):
                continue
            text, own = flattened(turn, turn.get(_text_key(turn)))
            flat[column][index] = {k: v for k, v in turn.items() if k not in IMAGE_COLUMNS} | {_text_key(turn): text}
            for cell in own or [None] * (text.count(MARK) if isinstance(text, str) else 0):
                if taken == len(cells):
                    cells.append(cell or next(waiting, None))
                elif cell and source_of(cell) != source_of(cells[taken]):
                    raise InputError("its two conversations have different images. A pair must have one prompt.")
                taken += 1
    is_repeated = len(of_columns) == len(cells) and all(cell not in of_columns for cell in cells)
    if None in cells or (next(waiting, None) and not is_repeated):
        raise _mismatch(len(cells), len(of_columns) + sum(cell not in (None, *of_columns) for cell in cells))
    return flat | {"images": [_as_stored(source_of(cell)) for cell in cells]}


def _as_stored(source: Source) -> dict[str, Any]:
    """As `datasets` stores an image."""
    return {"bytes": source, "path": None} if isinstance(source, bytes) else {"bytes": None, "path": source}


def _mismatch(places: int, count: int) -> InputError:
    return InputError(
        f"its turns have {places} place(s) for an image, as {MARK} or as a part, and it has {count} image(s). Give "
        "one for each, in the column `images`."
    )


def identity_of(row: Mapping[str, Any]) -> list[Any]:
    """What tells a `gathered` row from one with the same text and other images."""
    return [row[column] for column in IMAGE_COLUMNS if not is_empty(row.get(column))]


class ImageRules(NamedTuple):
    # Says why the model reads no image, or None. Such a column may then hold a note, or be for a reward.
    why_blind: Callable[[], str | None]
    fetches: bool = False  # those that have a web address

    @classmethod
    def of_models(cls, *names: str, fetches: bool = False) -> "ImageRules":
        """Before they are loaded. Their configs are read once a row has an image."""
        return cls(cache(partial(adapter.why_blind, *names)), fetches)


def with_images(values: Values, folder: Path | None, rules: ImageRules, claimed: Collection[str] = ()) -> Values:
    """The row with a marker for each image, in its turns and in its column. Relative paths start from `folder`.

    `claimed` are the columns that a reward or an environment asks for.
    """
    row = _with_flat_turns(values)
    _refuse_stray_images(row, rules, claimed)
    if not any(column in row for column in MEDIA_COLUMNS):
        return values
    why_blind = rules.why_blind()
    refuse_video_and_audio(values, not why_blind, claimed)
    if not any(column in row for column in IMAGE_COLUMNS):
        return values
    has_marks = any(MARK in text for text in _texts(row))
    if why_blind:
        for column in IMAGE_COLUMNS:
            if not is_empty(cell := row.get(column)) and (has_marks or column not in claimed) and not is_note(cell):
                raise InputError(
                    f"`{column}` holds an image, and {why_blind}. If the model need not see it, rename the column."
                )
        return values
    cells = _of_columns(row)
    if not (cells or has_marks):
        return values
    markers = [images.marker(_stored(source_of(cell), folder, rules.fetches)) for cell in cells]
    columns = {"images": markers} | ({"image": markers[0]} if "image" in values and len(markers) == 1 else {})
    # What the file had in those columns holds the images once more.
    replaced = {ORIGINAL + name for name in (*IMAGE_COLUMNS, *_TURN_COLUMNS)}
    kept = {
        name: value
        for name, value in _placed(row, markers, has_marks).items()
        if name not in IMAGE_COLUMNS and (name not in replaced or name.removeprefix(ORIGINAL) not in row)
    }
    return kept | columns


def stray_columns(present: Collection[str]) -> list[str]:
    """Those whose names suggest images that no model would get. Beside `images`, most only say where those are from."""
    has_own = any(column in present for column in IMAGE_COLUMNS)
    return [
        name
        for name in present
        if _NAMES_IMAGES.search(name) and name not in IMAGE_COLUMNS and not name.startswith(ORIGINAL)
        if not has_own or _OF_ONE_SIDE.search(name)
    ]


def _refuse_stray_images(row: Values, rules: ImageRules, claimed: Collection[str]) -> None:
    for column in stray_columns(row):
        cells = _listed(row[column])
        is_for_code = column in claimed and not places_images(row)
        if is_for_code or not any(map(_is_a_file, cells)) or cells == _of_columns(row) or rules.why_blind():
            continue
        if _OF_ONE_SIDE.search(column):
            raise InputError(f"`{column}` gives one side its own images. A pair must have one prompt, with `images`.")
        raise InputError(
            f"`{column}` holds an image, and the model gets only those of `images` or `image`. Rename it to that, or "
            "remove it to train on the text alone."
        )


def _is_a_file(cell: Any) -> bool:
    with suppress(InputError):
        return not is_note(source_of(cell))
    return False


def has_lost_images(row: Values) -> bool:
    """Whether a `gathered` row has a path that was not found then, or is not now."""
    sources = (source_of(cell) for column in IMAGE_COLUMNS for cell in _listed(row.get(column)) if _is_a_file(cell))
    paths = (source for source in sources if isinstance(source, str) and "://" not in source)
    return not all(Path(path).is_absolute() and _found(path, None) for path in paths)


def places_images(values: Values) -> bool:
    """Whether its turns say where an image goes."""
    return any(map(_has_own_images, _turns(values))) or any(MARK in text for text in _texts(values))


def _texts(row: Mapping[str, Any]) -> Iterator[str]:
    cells = (*(row.get(column) for column in _TURN_COLUMNS), *(turn.get(_text_key(turn)) for turn in _turns(row)))
    return (cell for cell in cells if isinstance(cell, str))


def _placed(row: Values, markers: list[str], has_marks: bool) -> Values:
    """Without any mark, the images go before the user's first words, as in TRL."""
    placed = dict(row)
    taken = most = 0

    def fill(_: re.Match[str]) -> str:
        nonlocal taken
        taken += 1
        return markers[taken - 1] if taken <= len(markers) else ""

    for column in _TURN_COLUMNS:
        cell = row.get(column)
        is_text = isinstance(cell, str)
        if not (is_text or isinstance(cell, list)):
            continue
        turns = [{"role": "user" if column == "prompt" else "assistant", "content": cell}] if is_text else cell
        turns = [copy.copy(turn) for turn in turns or ()]
        taken = 0 if _starts_anew(column, cell) else taken
        for turn in turns:
            key = _text_key(turn) if isinstance(turn, dict) else ""
            text = flattened(turn, turn.get(key))[0] if key else None
            if not isinstance(text, str):
                continue
            if not (has_marks or taken) and _role(turn) == "user" and _starts_anew(column, cell):
                text = MARK * len(markers) + text
            if MARK in text and _role(turn) == "assistant":
                raise InputError(f"an assistant's turn has {MARK}, and a model writes only text. Remove it.")
            turn[key] = re.sub(MARK, fill, text)
        most = max(most, taken)
        placed[column] = turns[0]["content"] if is_text else turns
    if most != len(markers):
        raise _mismatch(most, len(markers))
    return placed


def _stored(source: Source, folder: Path | None, fetches: bool) -> str:
    """Returns its key."""
    if isinstance(source, bytes):
        return images.add(source)
    if re.match(r"\w+://", source):
        return images.add(_fetched(source, fetches))
    if not (file := _found(source, folder)):
        raise InputError(f"there is no image file {source:.300}. A relative path starts from the data file's folder.")
    try:
        return images.add(file)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _fetched(url: str, is_allowed: bool) -> bytes:
    shown = f"{redact_address(url):.300}"
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"an image is at {shown}, and only web addresses are fetched. Download it, and give its path.")
    if not is_allowed:
        raise InputError(f"an image is at {shown}. To fetch the data's addresses, set data.fetch_images=true.")
    most = images.MAX_MIB * 2**20
    try:
        with urllib3.PoolManager() as pool:
            response = pool.request("GET", url, timeout=_FETCH_SECONDS, preload_content=False)
            content = response.read(most + 1) if response.status == 200 else b""
    except urllib3.exceptions.HTTPError as error:
        cause = first_line(getattr(error, "reason", error))
        raise InputError(f"the image at {shown} cannot be fetched: {cause}") from None
    if response.status != 200:
        raise InputError(f"the image at {shown} cannot be fetched: the status is {response.status}.")
    if len(content) > most:
        raise InputError(f"the image at {shown} is over the limit of {images.MAX_MIB} MiB. Scale it down.")
    return content


def undecoded(data_set: Any) -> Any:
    """The `datasets.Dataset`, whose images come as they are stored. Decoding and encoding them would only cost time."""

    def turn_off(feature: Any) -> None:
        if type(feature).__name__ == "Image":
            feature.decode = False
        for inner in (
            feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)])
        ):
            turn_off(inner)

    if data_set.format["type"] == "custom" or "Image(" not in repr(data_set.features):  # a transform takes Pillow's
        return data_set
    plain = copy.deepcopy(data_set)  # which shares its table
    turn_off(plain.info.features)
    return plain
