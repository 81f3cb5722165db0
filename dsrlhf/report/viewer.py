"""The rollout viewer's data: every response of a run, packed into compressed blocks that assets/viewer.js reads.

Rows are numbered in the order of `_step_files`. Index blocks have the columns to filter and sort by, and the page reads
them all when it opens. Text blocks have the other columns, and it reads one only to show or search it.
"""

import base64
import gzip
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa
import xxhash
from pydantic_core import to_json

from dsrlhf.data.tables import column_names, read_batches
from dsrlhf.errors import InputError
from dsrlhf.eval.summary import RESPONSES
from dsrlhf.files import replace_text, writing
from dsrlhf.report.record import Record, is_undone
from dsrlhf.report.samples import identity, read_episode, read_history, read_others
from dsrlhf.run.guard.events import RETURNS

_Columns = dict[str, list[Any]]
_FILE_NAME = re.compile(r"step_(\d+)(?:_attempt_(\d+))?\.parquet")
_INDEXED = ("group", "source", "model", "score")
_COLUMNS = (*_INDEXED, "prompt", "response", "finish_reason", "advantage", "independent", "kept", "verdict")
_SCRIPTS = ("viewer.js", "address.js", "page.js")
_SLICE_ROWS = 128  # a block ends only between slices
MAX_INLINE_BYTES = 15_000_000
_BLOCK_FILE = re.compile(r"[0-9a-f]{32}\.css")
INDEX_BLOCK_ROWS = 100_000
TEXT_BLOCK_ROWS = 4096
TEXT_BLOCK_CHARACTERS = 1_000_000  # few enough to unpack while a page turns


class _Kind(IntEnum):
    TRAINING = 0
    VALIDATION = 1
    ABANDONED_TRAINING = 2
    ABANDONED_VALIDATION = 3
    EVALUATION = 4


class _StepFile(NamedTuple):
    kind: _Kind
    step: int
    attempt: int
    path: Path


def _step_files(record: Record) -> list[_StepFile]:
    """By kind, and then by step."""
    returns = [event for event in record.events if event.action in RETURNS]
    kept_attempts = {row["step"]: row.get("attempt", 0) for row in record.rows}
    folders = {
        "rollouts": (_Kind.TRAINING, _Kind.ABANDONED_TRAINING),
        "validation": (_Kind.VALIDATION, _Kind.ABANDONED_VALIDATION),
    }
    evaluated = {step: folder / RESPONSES for step, folder in record.evaluations.items()}
    files = [_StepFile(_Kind.EVALUATION, step, 0, path) for step, path in evaluated.items() if path.exists()]
    for folder, (kept, abandoned) in folders.items() if record.stage == "ppo" else ():
        for path in (record.folder / folder).glob("step_*.parquet"):
            if match := _FILE_NAME.fullmatch(path.name):
                step = int(match[1])
                attempt = int(match[2] or 0)
                is_abandoned = is_undone(step, attempt, returns) or attempt < kept_attempts.get(step, 0)
                files.append(_StepFile(abandoned if is_abandoned else kept, step, attempt, path))
    return sorted(files)


def _read_columns(file: _StepFile) -> Iterator[_Columns]:
    """Batches with all of `_COLUMNS`, which are None where the file lacks them, and its reward parts.

    They also have each prompt's `identity` and `history`, and for episodes `turns` and `episode`.
    """
    names = column_names(file.path)
    wanted = {*_COLUMNS, "prompt_id", "messages", *(name for name in names if name.startswith("reward/"))}
    if is_evaluation := file.kind == _Kind.EVALUATION:  # its other columns are the user's, with any name
        wanted = wanted - {"group", "source", "advantage", "independent", "kept"} | {"category", "turn", "history"}
    else:
        wanted |= {"error", "turns", "other_conversations"}
    for batch in read_batches([file.path], [name for name in names if name in wanted]):
        for first in range(0, len(batch.data), _SLICE_ROWS):
            yield _columns(batch.data.slice(first, _SLICE_ROWS), is_evaluation)


def _columns(data: pa.RecordBatch, is_evaluation: bool) -> _Columns:
    stored = data.to_pydict()
    columns: _Columns = {name: [None] * len(data) for name in _COLUMNS} | stored
    columns |= _prompt_columns(stored, len(data))
    if is_evaluation:
        columns |= {"group": columns["identity"], "source": columns.pop("category")}
    messages, others = (columns.pop(name, [None] * len(data)) for name in ("messages", "other_conversations"))
    if "turns" in columns or (is_evaluation and any(messages)):
        pairs = zip(messages, others, strict=True)
        columns["episode"] = [read_episode(own) + read_others(more) for own, more in pairs]
    return columns


def _prompt_columns(stored: _Columns, rows: int) -> _Columns:
    """None stands for the text or the history of the row before, so that a group's is stored and searched once."""
    columns: _Columns = {"identity": [], "prompt": [], "history": []}
    names = ("prompt_id", "group", "turn", "prompt", "history")
    keys = zip(*(stored.get(name, [None] * rows) for name in names), strict=True)
    for _, of_prompt in groupby(enumerate(keys), key=lambda entry: entry[1]):
        first, *repeats = (index for index, _ in of_prompt)
        row = {"prompt": None} | {name: column[first] for name, column in stored.items()}
        number = xxhash.xxh3_64_intdigest(ascii(identity(row)).encode()) >> 12  # JavaScript's numbers have 53 bits
        columns["identity"] += [number] * (1 + len(repeats))
        columns["prompt"] += [row["prompt"] or "", *[None] * len(repeats)]
        columns["history"] += [read_history(row), *[None] * len(repeats)]
    return columns


class BlockStore:
    """A block is JSON, gzipped, in base64, so user text cannot close the element or string that holds it.

    Its name is its hash. A later report therefore compresses only the blocks that are new.
    """

    def __init__(self, page: Path) -> None:
        self.folder = page.with_name(f"{page.stem}_rollouts")
        self.inline: dict[str, str] = {}  # by name
        self._inline_bytes = 0
        self._files: set[str] = set()

    @property
    def uses_folder(self) -> bool:
        return bool(self._files)

    @property
    def folder_url(self) -> str:
        """Relative to the page."""
        return quote(os.fsencode(self.folder.name))

    def add(self, content: Any) -> str:
        """Returns the block's name."""
        data = to_json(content, inf_nan_mode="null")  # several times as fast as json.dumps
        name = xxhash.xxh3_128_hexdigest(data)
        if self.uses_folder:
            self._files.add(f"{name}.css")
            if not (self.folder / f"{name}.css").exists():
                self._write(name, _encode(data))
        else:
            self.inline[name] = _encode(data)
            self._inline_bytes += len(self.inline[name])
            if self._inline_bytes > MAX_INLINE_BYTES:
                self._move_to_folder()
        return name

    def remove_stale_files(self) -> None:
        """Those of earlier reports. Call it once the new page is in place. A user's own files there stay."""
        for file in self.folder.glob("*.css"):
            if _BLOCK_FILE.fullmatch(file.name) and file.name not in self._files:
                file.unlink(missing_ok=True)
        with suppress(OSError):  # it is absent, or in use
            self.folder.rmdir()

    def _move_to_folder(self) -> None:
        with writing(self.folder, resumes=False):
            self.folder.mkdir(exist_ok=True)
        for name, encoded in self.inline.items():
            self._files.add(f"{name}.css")
            self._write(name, encoded)
        self.inline = {}

    def _write(self, name: str, encoded: str) -> None:
        # A page opened from a disk may not fetch() its neighbours, but it may load them as scripts or as styles.
        # A style runs no code, and Chromium frees it after use, while it caches gigabytes of scripts.
        replace_text(self.folder / f"{name}.css", f'.block-{name} {{ content: "{encoded}" }}\n')


def _encode(data: bytes) -> str:
    # The fastest level, as the end of a run waits for it.
    return base64.b64encode(gzip.compress(data, compresslevel=1, mtime=0)).decode()


def pack(record: Record, store: BlockStore) -> dict[str, Any] | None:
    """Returns the list of blocks for the page's script, or None if the run has no responses."""
    index = _Packer(store)
    texts = _Packer(store)
    characters = 0
    has_episodes = False
    unreadable = []
    for file in _step_files(record):
        try:
            for batch in _read_columns(file):
                rows = len(batch["response"])
                position: _Columns = {
                    "kind": [file.kind] * rows,
                    "step": [file.step] * rows,
                    "attempt": [file.attempt] * rows,
                }
                index.add(position | {name: batch.pop(name) for name in (*_INDEXED, "identity")}, rows)
                if index.rows >= INDEX_BLOCK_ROWS:
                    index.end_block()

                texts.add(batch, rows)
                characters += _characters(batch)
                has_episodes |= "episode" in batch
                if characters >= TEXT_BLOCK_CHARACTERS or texts.rows >= TEXT_BLOCK_ROWS:
                    texts.end_block()
                    characters = 0
        except InputError:
            unreadable.append(str(file.path.relative_to(record.folder)))
    index.end_block()
    texts.end_block()
    if not index.blocks and not unreadable:
        return None
    manifest = {"index": index.blocks, "texts": texts.blocks, "unreadable": unreadable, "has_episodes": has_episodes}
    return manifest | {"run": record.name, "has_steps": record.stage != "eval", "was_stopped": record.was_stopped}


def _characters(batch: _Columns) -> int:
    turns = [turn for episode in batch.get("episode", []) + batch["history"] for turn in episode or ()]
    passages = [passage.text for turn in turns for passage in turn.passages]
    return sum(len(text) for text in batch["prompt"] + batch["response"] + passages if text)


class _Packer:
    def __init__(self, store: BlockStore) -> None:
        self.blocks: list[dict[str, Any]] = []  # each one's name and rows
        self.rows = 0  # of the block being filled
        self._columns: _Columns = {}
        self._store = store

    def add(self, batch: _Columns, rows: int) -> None:
        """A column that only some steps have is None in the others."""
        for name in batch:
            if name not in self._columns:
                self._columns[name] = [None] * self.rows
        for name, column in self._columns.items():
            column.extend(batch.get(name) or [None] * rows)
        self.rows += rows

    def end_block(self) -> None:
        if self.rows:
            self.blocks.append({"name": self._store.add(self._columns), "rows": self.rows})
        self.rows = 0
        self._columns = {}


class Script(NamedTuple):
    """With the hash by which the page's policy lets it run, and no other."""

    code: str
    sha256: str  # in base64


def page_script() -> Script:
    code = "\n".join((files(__package__) / "assets" / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return Script(code, base64.b64encode(hashlib.sha256(code.encode()).digest()).decode())
