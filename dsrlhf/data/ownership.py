"""The rule for deleting, replacing or moving a file: only what dsrlhf wrote, and never a command's own input.

A command checks its outputs here before it changes anything.
"""

import json
import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dsrlhf.data.tables import FORMAT_METADATA
from dsrlhf.errors import InputError

_HEAD_BYTES = 2**16
# The keys by which each of our JSON files is known: an evaluation's summary, verdicts, and rejected rows.
_OWN_KEYS = ({"format_version", "marker"}, {"key", "reply"}, {"file", "row", "reason"})


def require_own(paths: Iterable[Path], fix: str) -> None:
    """Refuses if any holds something that its content does not show to be ours."""
    for path in paths:
        if not _is_own_or_empty(path):
            raise InputError(f"{path} was not written by dsrlhf, which would change it. Move it away. {fix}")


def require_outside(inputs: Mapping[str, Path], outputs: Iterable[Path], fix: str) -> None:
    """`inputs` are by a label for the message."""
    resolved = [output.resolve() for output in outputs if output.exists()]
    for label, path in inputs.items():
        for output in resolved:
            if Path(os.path.realpath(path)).is_relative_to(output):
                raise InputError(f"{label} is an input, but {output} may be replaced or moved. {fix}")


def _is_own_or_empty(path: Path) -> bool:
    try:
        if path.is_dir():
            return not any(path.iterdir())
        if not path.exists() or not path.stat().st_size:
            return True
        if path.suffix == ".parquet":
            return FORMAT_METADATA.keys() <= (pq.read_schema(path).metadata or {}).keys()
        with path.open("rb") as file:
            if path.suffix in (".html", ".htm"):
                return b": dsrlhf report</title>" in file.read(_HEAD_BYTES)
            if path.suffix == ".jsonl":  # a crash may have cut a line short
                return any(map(_has_own_keys, islice(file, 4)))
            return path.suffix == ".json" and _has_own_keys(file.read())
    except (OSError, ValueError, pa.ArrowException):
        return False


def _has_own_keys(text: bytes) -> bool:
    try:
        entries = json.loads(text)
    except ValueError:
        return False
    return isinstance(entries, dict) and any(keys <= entries.keys() for keys in _OWN_KEYS)
