"""Small copies of the images that a report's texts name, as data URLs."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dsrlhf.data import images
from dsrlhf.errors import InputError

_EDGE = 160  # pixels
_MOST = 500  # in one page. Each takes about 5 kB


class Thumbnails:
    def __init__(self, folders: Sequence[Path]) -> None:
        """Of runs and evaluations."""
        self._stores = [folder / images.FOLDER for folder in folders]
        self.urls: dict[str, str] = {}  # by key

    def of(self, text: str) -> list[str]:
        """Without those that are gone, or past the limit."""
        keys = images.keys_in(text)
        for key in keys:
            files = (images.path_in(store, key) for store in self._stores)
            if key not in self.urls and len(self.urls) < _MOST and (file := next(filter(Path.exists, files), None)):
                with suppress(InputError):
                    self.urls[key] = _small(images.ImageFile(file))
        return [self.urls[key] for key in keys if key in self.urls]


def _small(file: images.ImageFile) -> str:
    image = file.open()
    image.thumbnail((_EDGE, _EDGE))
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=80)
    return images.data_url(stream.getvalue(), "jpeg")
