"""A list that lives in a scratch file, so that memory does not grow with the data."""

import os
import pickle
from array import array
from pathlib import Path
from typing import Generic, TypeVar

from dsrlhf.files import writing

T = TypeVar("T")


class Spool(Generic[T]):
    """It reads only what this job has just written: no pickle from an earlier run or a user is ever loaded."""

    def __init__(self, file: Path) -> None:
        self.file, self.offsets = file, array("q", [0])
        with writing(file):
            self._stream = file.open("w+b")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def append(self, item: T) -> None:
        self.offsets.append(self.offsets[-1] + self._stream.write(pickle.dumps(item)))

    def size_of(self, index: int) -> int:
        return self.offsets[index + 1] - self.offsets[index]

    def __getitem__(self, index: int) -> T:
        self.flush()
        item: T = pickle.loads(os.pread(self._stream.fileno(), self.size_of(index), self.offsets[index]))
        return item

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        try:
            self._stream.close()
        except OSError:  # a full disk, which the write that met it has reported
            return
