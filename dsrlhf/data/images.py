"""An image is known by a key, a digest of its file. Only that travels, and the pixels are read where they are needed.

In text, a marker with the key stands for it. Among token ids, each of its tokens is a negative number that is made from
the key. So whatever compares texts or ids tells two images apart, and whatever forgets about images fails.

The files lie in a folder that all ranks see, each under its key. One that the user has on disk is only linked.
"""

import atexit
import base64
import io
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import gettempdir
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import xxhash

from dsrlhf.errors import InputError, first_line
from dsrlhf.files import writing

if TYPE_CHECKING:  # workers import this file, and few of them see an image
    from PIL.Image import Image

MAX_PIXELS = 64_000_000
MAX_MIB = 256  # of a file
FOLDER = "images"  # in a run's folder, or an evaluation's
MARK = "<image>"  # where users' text places one
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # for some others, Pillow starts a program
_ORIENTATION = 0x0112  # EXIF's tag. From 5 on, the image lies on its side

# It starts with a Unicode noncharacter, so text that only looks like one stays text.
MARKER_START = "\ufdd2"
MARKER = re.compile(MARKER_START + r"<image:([0-9a-f]{15})>")

# For commands without a folder, and for what is read before a run has one.
_SCRATCH = Path(gettempdir(), f"dsrlhf-images-{uuid4().hex[:12]}")
_folders = [_SCRATCH]
_OWNER = os.getpid()


@atexit.register
def _remove_scratch() -> None:
    if os.getpid() == _OWNER:  # and not a fork
        shutil.rmtree(_SCRATCH, ignore_errors=True)


def marker(key: str) -> str:
    return f"{MARKER_START}<image:{key}>"


def keys_in(text: str) -> list[str]:
    return MARKER.findall(text) if MARKER_START in text else []


def without_keys(text: str) -> str:
    return MARKER.sub(MARK, text)


def as_parts(text: str) -> list[dict[str, Any]]:
    """Typed parts, as chat templates take them. An image's has its key."""
    pieces = enumerate(MARKER.split(text))
    return [
        {"type": "image", "image": piece} if index % 2 else {"type": "text", "text": piece}
        for index, piece in pieces
        if piece
    ]


@contextmanager
def kept_in(folder: Path) -> Iterator[None]:
    """The process keeps images there, where other ranks and the report find them."""
    _folders.append(folder.absolute())
    try:
        yield
    finally:
        _folders.pop()


def add(source: Path | bytes) -> str:
    """Returns its key. Raises unless it can be decoded."""
    content = _read(source) if isinstance(source, Path) else source
    key = _key_of(content)
    if not is_intact(key):
        decoded(content)
        _write(key, source)
    return key


def is_intact(key: str) -> bool:
    try:
        return _key_of(_read(path_in(_folders[-1], key))) == key
    except InputError:
        return False


def path_in(folder: Path, key: str) -> Path:
    return folder / key[:2] / key


def file_of(key: str) -> Path:
    file, early = path_in(_folders[-1], key), path_in(_SCRATCH, key)
    if not file.exists() and early.exists():
        _write(key, early.resolve() if early.is_symlink() else early.read_bytes())
    return file


def _key_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)[:15]


def _read(file: Path) -> bytes:
    try:
        if not file.is_file():
            raise InputError(f"there is no image file {os.path.realpath(file):.300}.")
        if file.stat().st_size > MAX_MIB * 2**20:
            raise InputError(f"{file} is over the limit of {MAX_MIB} MiB for an image. Scale it down.")
        return file.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"an image file cannot be read: {first_line(error):.300}") from None


def _write(key: str, source: Path | bytes) -> None:
    """Any number of processes may do so at once."""
    file = path_in(_folders[-1], key)
    partial = file.with_name(f".{uuid4().hex}")
    with writing(file):
        if _folders[-1] == _SCRATCH:
            _SCRATCH.mkdir(0o700, exist_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            partial.symlink_to(source.absolute())
        else:
            partial.write_bytes(source)
        partial.replace(file)


def _header(content: bytes) -> "Image":
    from PIL import Image

    limit = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InputError(f"an image is {limit}") from None
    except Exception:  # each format's reader has errors of its own
        raise InputError(f"an image is damaged, or in none of the formats {', '.join(_FORMATS)}.") from None
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"an image of {image.width} x {image.height} is {limit}")
    return image


def is_image(content: bytes) -> bool:
    try:
        return bool(_header(content))
    except InputError as error:
        return "limit" in str(error)


def decoded(content: bytes) -> "Image":
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    import datasets
    from PIL import Image

    _header(content)
    try:
        image: Image.Image = datasets.Image().decode_example({"bytes": content, "path": None})
    except Exception as error:
        raise InputError(f"an image is damaged: {first_line(error).removesuffix('.')}. Save it again.") from None
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        tops = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)  # the others do not say what white is
        image = image.convert("F")
        darkest, brightest = image.getextrema()
        white = next((top for top in tops if darkest >= 0 and brightest <= top), None)  # type: ignore[operator]
        if white is None:
            raise InputError(f"an image has values from {darkest} to {brightest}. Save it with 8 or 16 bits.")
        image = image.point(lambda value: value * (255 / white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class ImageFile:
    """An image on its way to users' code, which gets it from `opened`."""

    path: Path

    def open(self) -> "Image":
        content = _read(self.path)
        if _key_of(content) != self.path.name:
            raise InputError(f"The image {self.path.resolve()} has changed since it was first read. Restore it.")
        return decoded(content)


def open_image(key: str) -> "Image":
    return ImageFile(file_of(key)).open()


@lru_cache(maxsize=2**14)
def size_of(key: str) -> tuple[int, int]:
    """Width and height, once it is upright."""
    image = _header(_read(file_of(key)))
    is_on_its_side = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
    return image.size[::-1] if is_on_its_side and image.format != "TIFF" else image.size  # whose reader has turned it


def as_png(image: "Image") -> bytes:
    """Without loss, and with its EXIF tag applied."""
    from PIL import ImageOps

    stream = io.BytesIO()
    upright = ImageOps.exif_transpose(image)
    if upright.mode in ("I", "F"):  # which PNG lacks
        upright.save(stream, "TIFF")
    else:
        is_colour = upright.mode in ("CMYK", "YCbCr", "LAB", "HSV", "RGBX")
        (upright.convert("RGB") if is_colour else upright).save(stream, "PNG", compress_level=3)
    return stream.getvalue()


def data_url(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@lru_cache(maxsize=32)  # a group's requests follow each other
def url_of(key: str) -> str:
    """For a server, which then sees the same pixels."""
    return data_url(as_png(open_image(key)))


def as_files(cell: Any) -> Any:
    """A cell of markers, as `image_rows.with_images` leaves it, for users' code. Any other stays as it is."""
    if isinstance(cell, list):
        return list(map(as_files, cell))
    found = MARKER.fullmatch(cell) if isinstance(cell, str) else None
    return ImageFile(file_of(found[1])) if found else cell


def with_files(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn in typed parts, for users' code."""
    parts = as_parts(turn["content"])
    files = [part | {"image": ImageFile(file_of(part["image"]))} if "image" in part else part for part in parts]
    return turn | {"content": files}


def opened(value: Any, known: dict[ImageFile, "Image"]) -> Any:
    """With Pillow's images in place of the `ImageFile`s, at any depth. Each is decoded once."""
    if isinstance(value, ImageFile):
        if value not in known:
            known[value] = value.open()
        return known[value]
    if type(value) is dict:
        return {key: opened(item, known) for key, item in value.items()}
    return [opened(item, known) for item in value] if type(value) is list else value
