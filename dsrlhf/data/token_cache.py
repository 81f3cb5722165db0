"""Tokenised rows as Arrow streams on disk, with counts of what was cut or dropped. Ranks share them by memory-mapping.

A folder has a file for each rank that wrote it, with a chunk for each batch of rows, and an index that is written last.
`datasets.Dataset.map` takes as long, but it copies its input, which doubles the disk space and adds 60% to the peak
memory at 200,000 pairs, and its workers outlive a killed run.
"""

import copy
import json
import multiprocessing
import os
import signal
import sys
import threading
from collections import abc, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dsrlhf.data.examples import Dropped, Kept
from dsrlhf.data.fingerprint import is_intact, seal
from dsrlhf.data.image_tokens import has_images, spans_of
from dsrlhf.data.prefixes import Ids
from dsrlhf.data.rows import Values, naming_row
from dsrlhf.data.sequence import Sequence
from dsrlhf.data.tables import Batch, Row, as_record_batch
from dsrlhf.errors import WARNING_SIGNALS, DsrlhfError
from dsrlhf.files import replace_text, sync, writing

_MAX_WARNINGS = 20
_FEWEST_LOST = 10  # rows

T = TypeVar("T")
Convert = Callable[[Row], tuple[Kept | Dropped, Values]]  # with the row as it is to be kept
DATA_SOURCE = "data_source"
_INDEX = "index.json"


_work: Callable[[Batch], "_Chunk"]  # in a forked worker, which inherits it with the tokenizer


@dataclass
class Tally:
    rows: int = 0
    kept: int = 0
    cut: int = 0  # kept rows that were truncated
    sequences: int = 0
    images: int = 0  # in the kept rows
    image_tokens: int = 0
    overlong: int = 0  # dropped rows that a higher length limit would keep
    dropped: dict[str, int] = field(default_factory=dict)  # rows, by reason
    noted: dict[str, int] = field(default_factory=dict)  # kept rows, by note
    first_noted: dict[str, str] = field(default_factory=dict)  # by note: the file and row

    def count(self, result: Kept | Dropped, where: str) -> None:
        self.rows += 1
        if isinstance(result, Dropped):
            self.dropped[result.reason] = self.dropped.get(result.reason, 0) + 1
            self.overlong += result.is_overlong
            return
        self.kept += 1
        if result.truncated:
            self.cut += 1
        self.sequences += len(result.sequences)
        spans = {
            span.key: span for tokens in result.sequences if has_images(tokens.ids) for span in spans_of(tokens.ids)
        }
        self.images += len(spans)
        self.image_tokens += sum(end - start for start, end, _ in spans.values())
        for note in sorted(result.notes):
            self._note(note, 1, where)

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.kept += later.kept
        self.cut += later.cut
        self.overlong += later.overlong
        self.sequences += later.sequences
        self.images += later.images
        self.image_tokens += later.image_tokens
        for reason, count in later.dropped.items():
            self.dropped[reason] = self.dropped.get(reason, 0) + count
        for note, count in later.noted.items():
            self._note(note, count, later.first_noted[note])

    def _note(self, note: str, count: int, where: str) -> None:
        self.noted[note] = self.noted.get(note, 0) + count
        self.first_noted.setdefault(note, where)

    def loses_most(self, but_overlong: bool) -> bool:
        """What is left would then be a skewed sample, such as the shortest rows."""
        lost = self.rows - self.kept - (self.overlong if but_overlong else 0)
        return lost >= _FEWEST_LOST and lost > self.kept

    @property
    def summary(self) -> str:
        parts = [f"{self.kept} of {self.rows} rows kept"]
        if self.images:
            parts[0] += f", with {self.images} image(s) of {self.image_tokens / self.images:.0f} tokens on average"
        parts += [f"{count} dropped: {reason}" for reason, count in self.dropped.items()]
        if self.cut:
            parts.append(f"{self.cut} truncated at the length limit")
        return "; ".join(parts)

    @property
    def warnings(self) -> list[str]:
        commonest = sorted(self.noted.items(), key=lambda entry: -entry[1])[:_MAX_WARNINGS]
        return [
            f"Warning: in {count} {'row' if count == 1 else 'rows'}, {note}. The first is {self.first_noted[note]}."
            for note, count in commonest
        ]


class _Chunk(NamedTuple):
    content: bytes  # a stream of the kept rows' tokens, and then one of the columns that are kept with them
    tally: Tally
    targets: list[int]  # the distinct ids that carry loss


@dataclass(frozen=True)
class Share:
    """One rank's chunks."""

    file: str
    places: list[tuple[int, int]]  # each chunk's start and length in the file
    tallies: list[Tally]
    targets: set[int]


class _IndexEntry(NamedTuple):
    """Where a chunk is in its file, and in the data set."""

    file: str
    start: int  # bytes
    length: int  # bytes
    rows_before: int
    kept_before: int


def write_share(file: Path, batches: Iterable[Batch], convert: Convert, keeps_columns: bool, processes: int) -> Share:
    """Tokenises one rank's batches. `convert` must not use a GPU. With `keeps_columns`, the rows are stored too."""
    share = Share(file.name, [], [], set())
    work = partial(_tokenise, convert=convert, keeps_columns=keeps_columns)
    can_fork = processes > 1 and sys.platform == "linux"  # elsewhere, forking is not safe
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            for chunk in _forked_map(work, batches, processes) if can_fork else map(work, batches):
                share.places.append((stream.tell(), stream.write(chunk.content)))
                share.tallies.append(chunk.tally)
                share.targets.update(chunk.targets)
        sync(file)
    return share


def _tokenise(batch: Batch, convert: Convert, keeps_columns: bool) -> _Chunk:
    tally = Tally()
    kept: dict[int, Kept] = {}  # by index in the batch
    data_sources = []
    rows: list[Values] = []
    has_markers = False  # in place of images, which the cache must not hold
    for place, row in enumerate(batch.rows()):
        with naming_row(*row.origin):
            result, values = convert(row)
        rows.append(values)
        has_markers |= values is not row.values
        tally.count(result, row.where)
        if isinstance(result, Kept):
            kept[place] = result
            data_sources.append(str(row.values.get(DATA_SOURCE) or ""))

    sequences = [tokens for example in kept.values() for tokens in example.sequences]
    ids = np.concatenate([np.zeros(0, np.int32), *(tokens.ids for tokens in sequences)])
    loss_mask = np.concatenate([np.zeros(0, bool), *(tokens.loss_mask for tokens in sequences)])
    token_starts = pa.array(np.cumsum([0, *map(len, sequences)]), pa.int32())
    sequence_starts = pa.array(np.cumsum([0, *(len(example.sequences) for example in kept.values())]), pa.int32())

    def nested(values: NDArray[Any]) -> pa.Array:
        return pa.ListArray.from_arrays(sequence_starts, pa.ListArray.from_arrays(token_starts, pa.array(values)))

    columns = {
        "place": pa.array(list(kept), pa.int32()),
        "ids": nested(ids),  # [kept rows, sequences, tokens]
        "loss_mask": nested(loss_mask.view(np.uint8)),  # bytes, since Arrow's packed bits cannot be viewed in NumPy
        "reply_start": pa.array([example.reply_start for example in kept.values()], pa.string()),
        "label": pa.array([example.label for example in kept.values()], pa.bool_()),
        "overflow": pa.array([list(example.overflow) for example in kept.values()], pa.list_(pa.int32())),
        DATA_SOURCE: pa.array(data_sources, pa.string()),
    }
    tables = [pa.record_batch(columns)]
    if keeps_columns:
        tables.append(as_record_batch(rows) if has_markers else batch.data)
    sink = pa.BufferOutputStream()
    for data in tables:
        with pa.ipc.new_stream(sink, data.schema) as stream:
            stream.write_batch(data)
    return _Chunk(sink.getvalue().to_pybytes(), tally, np.unique(ids[loss_mask]).tolist())


def _forked_map(work: Callable[[Batch], _Chunk], batches: Iterable[Batch], processes: int) -> Iterator[_Chunk]:
    """In order, with few batches in memory at once."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or it warns in each worker
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (work,))
    running: deque[Future[_Chunk]] = deque()
    try:
        for batch in batches:
            running.append(pool.submit(_work_on, batch))
            if len(running) > 2 * processes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise DsrlhfError("A process that tokenises the data was killed, perhaps for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Batch], _Chunk]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its thread pool does not survive the fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in (signal.SIGTERM, *WARNING_SIGNALS):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would go on holding the run folder's lock."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work_on(batch: Batch) -> _Chunk:
    return _work(batch)


def write_index(folder: Path, shares: list[Share]) -> None:
    """Lists the chunks in row order, and seals the folder. The ranks took the batches round-robin."""
    tally = Tally()
    chunks = []
    for number in range(sum(len(share.places) for share in shares)):
        turn, rank = divmod(number, len(shares))
        share = shares[rank]
        chunks.append(_IndexEntry(share.file, *share.places[turn], tally.rows, tally.kept))
        tally.add(share.tallies[turn])
    targets = sorted(set[int]().union(*(share.targets for share in shares)))
    index = {"chunks": chunks, "files": [share.file for share in shares], "tally": asdict(tally), "targets": targets}
    replace_text(folder / _INDEX, json.dumps(index))
    seal(folder)


def read_index(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is complete, and as it was written."""
    return json.loads((folder / _INDEX).read_bytes()) if is_intact(folder) else None


class _MappedChunk:
    """A chunk, as views of the file."""

    def __init__(self, content: pa.Buffer) -> None:
        source = pa.BufferReader(content)
        (data,) = pa.ipc.open_stream(source)
        self.places = data["place"].to_numpy()
        self.columns = pa.ipc.open_stream(source).read_next_batch() if source.tell() < content.size else None
        self.data_sources = data[DATA_SOURCE]
        self.labels = data["label"].to_numpy(zero_copy_only=False)
        self._overflows = data["overflow"]
        self._reply_starts = data["reply_start"]
        self._sequence_starts = data["ids"].offsets.to_numpy()
        self._token_starts = data["ids"].values.offsets.to_numpy()
        self._ids = data["ids"].values.values.to_numpy()
        self._loss_mask = data["loss_mask"].values.values.to_numpy().view(bool)

    def sequences(self, row: int) -> list[Sequence]:
        starts = self._token_starts[self._sequence_starts[row] : self._sequence_starts[row + 1] + 1].tolist()
        spans = map(slice, starts, starts[1:])
        return [Sequence(self._ids[span].copy(), self._loss_mask[span].copy()) for span in spans]

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.diff(self._token_starts[self._sequence_starts])

    @property
    def images(self) -> set[str]:
        return {span.key for span in spans_of(self._ids)}

    def overflow(self, row: int) -> Ids:
        return np.array(self._overflows[row].as_py(), np.int32)

    def reply_start(self, row: int) -> str:
        return str(self._reply_starts[row].as_py())


class View(abc.Sequence[T]):
    """A sequence whose items are computed on access."""

    def __init__(self, length: int, item: Callable[[int], T]) -> None:
        self._rows = range(length)
        self._item = item

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return [self._item(row) for row in rows] if isinstance(rows, range) else self._item(rows)


class Examples(View[list[Sequence]]):
    """The kept rows' sequences, in the order of the rows, whatever the rank count."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder = folder
        self.tally = Tally(**index["tally"])
        self.targets: Collection[int] = index["targets"]  # the distinct ids that carry loss
        self._files = {name: pa.memory_map(str(folder / name)).read_buffer() for name in index["files"]}
        self._chunks = [_IndexEntry(*entry) for entry in index["chunks"]]
        self._first_rows = np.array([entry.kept_before for entry in self._chunks], np.int64)
        self._mapped: dict[int, _MappedChunk] = {}
        self._chosen: NDArray[np.int64] | None = None  # among the kept rows; None is all
        super().__init__(self.tally.kept, self._sequences)

    def only(self, rows: NDArray[np.int64]) -> Self:
        """A subset. `rows` index all the kept rows, even if this is a subset already."""
        subset = copy.copy(self)
        subset._chosen = rows
        View.__init__(subset, len(rows), subset._sequences)
        return subset

    @classmethod
    def empty(cls) -> Self:
        return cls(Path(), {"chunks": [], "files": [], "tally": {}, "targets": []})

    @property
    def origins(self) -> NDArray[np.int64]:
        """Each example's index among all the rows, dropped ones included."""
        places = (self._chunk(number).places + entry.rows_before for number, entry in enumerate(self._chunks))
        return self._by_example(places, np.int64)

    @property
    def labels(self) -> NDArray[np.bool_]:
        """Of feedback: whether each example is desirable."""
        return self._by_example((self._chunk(number).labels for number in range(len(self._chunks))), np.bool_)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each example's tokens, over all its sequences."""
        return self._by_example((self._chunk(number).lengths for number in range(len(self._chunks))), np.int64)

    @property
    def images(self) -> set[str]:
        """The keys of all the kept rows' images."""
        return set[str]().union(*(self._chunk(n).images for n in range(len(self._chunks)) if self.tally.images))

    def _by_example(self, by_chunk: Iterable[NDArray[Any]], dtype: type) -> NDArray[Any]:
        every = np.concatenate([np.zeros(0, dtype), *by_chunk])
        return every if self._chosen is None else every[self._chosen]

    def overflow(self, index: int) -> Ids:
        """The ids that the length limit cut off a completion. Only feedback under data.convention=trl has any."""
        chunk, row = self._locate(index)
        return chunk.overflow(row)

    @property
    def data_sources(self) -> pa.ChunkedArray:
        """Each example's `data_source`, or an empty text."""
        every = pa.chunked_array([self._chunk(number).data_sources for number in range(len(self._chunks))], pa.string())
        return every if self._chosen is None else every.take(self._chosen)

    def with_columns(self, make: Callable[[Kept, Values], T]) -> View[T]:
        """For rows that were tokenised with `keeps_columns`."""

        def item(index: int) -> T:
            chunk, row = self._locate(index)
            assert chunk.columns is not None
            (source,) = Batch(chunk.columns.slice(chunk.places[row], 1), self.folder, 1).rows()
            return make(Kept(chunk.sequences(row), reply_start=chunk.reply_start(row)), source.values)

        return View(len(self), item)

    def _sequences(self, index: int) -> list[Sequence]:
        chunk, row = self._locate(index)
        return chunk.sequences(row)

    def _locate(self, index: int) -> tuple[_MappedChunk, int]:
        index = index if self._chosen is None else int(self._chosen[index])
        number = int(self._first_rows.searchsorted(index, side="right")) - 1
        return self._chunk(number), index - int(self._first_rows[number])

    def _chunk(self, number: int) -> _MappedChunk:
        if number not in self._mapped:
            entry = self._chunks[number]
            self._mapped[number] = _MappedChunk(self._files[entry.file].slice(entry.start, entry.length))
        return self._mapped[number]
