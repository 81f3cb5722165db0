"""Reads sources into one schema, on disk, and accounts for every row."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dsrlhf.data.importing import fields
from dsrlhf.data.importing.cells import Cells, Choices, Values
from dsrlhf.data.importing.gsm8k import gsm8k_row, looks_like_gsm8k
from dsrlhf.data.importing.judgements import rated_pairs
from dsrlhf.data.importing.keys import Keys, digest
from dsrlhf.data.importing.layouts import Layouts
from dsrlhf.data.importing.readers import read_records
from dsrlhf.data.importing.records import Reading, Record, Unusable
from dsrlhf.data.importing.sources import Source, shown
from dsrlhf.data.importing.turns import unread_turn_keys
from dsrlhf.data.limits import TooDeep
from dsrlhf.data.spool import Spool
from dsrlhf.data.tables import REQUIRED_COLUMNS
from dsrlhf.errors import InputError
from dsrlhf.files import writing

HEAD_ROWS = 100
_FLAGS = {
    "sft": "--map prompt=COLUMN --map response=COLUMN, or --map messages=COLUMN",
    "preference": "--map prompt=COLUMN (or --prompt TEXT) with --map chosen=COLUMN --map rejected=COLUMN, or with "
    "response_a, response_b and label, or with response and score",
    "prompt": "--map prompt=COLUMN",
}
Placed = tuple[str, int, Values]  # after the source's name and the row's number there


def _records(source: Source, reading: Reading, choices: Choices) -> Iterator[Record]:
    return read_records(source, reading, lambda column: fields.is_known(column) or column in choices.mapping.values())


def guess_kind(source: Source, reading: Reading, choices: Choices) -> str:
    head = [values for _, values, problem in islice(_records(source, reading, choices), HEAD_ROWS) if not problem]
    each = (Layouts(replace(choices, kind=kind)) for kind in ("preference", "sft", "prompt"))
    return next((one.choices.kind for one in each if any(one.layout_of(one.cells(row)) for row in head)), "sft")


def opened(source: Source, reading: Reading, layouts: Layouts) -> tuple[list[Cells], Iterator[Record]]:
    """The first rows, and all the records. Refuses a source whose first rows fit no layout."""
    name, choices = shown(source), layouts.choices
    records = _records(source, reading, choices)
    first = list(islice(records, HEAD_ROWS))
    head = [layouts.cells(values) for _, values, problem in first if not problem]
    if first and not head:
        raise InputError(f"{name}, row {first[0][0]}: {first[0][2]}. Its next rows are no better. Check its format.")
    columns = list(dict.fromkeys(column for cells in head for column in cells.values))
    has = f"It has: {', '.join(column[:40] for column in columns[:30])}."
    for field in choices.mapping if head else ():
        if not any(field in cells for cells in head):
            raise InputError(f"{choices.as_given(field)}: {name} has no such column. {has}")
    layouts.study(head)
    if head and not any(map(layouts.layout_of, head)):
        missing = ", ".join(n for n in REQUIRED_COLUMNS[choices.kind] if n not in columns)
        raise InputError(
            f"{name} lacks the column {missing}. {has} That is no known layout of {choices.kind} data. Name the "
            f"columns for `dsrlhf data prepare`: {_FLAGS[choices.kind]}. A table without a header needs --columns A,B."
        )
    return head, chain(first, records)


class Conversion:
    def __init__(self, scratch: Path, closing: ExitStack, reading: Reading, choices: Choices) -> None:
        self.kind, self.scratch, self.layouts = choices.kind, scratch, Layouts(choices)
        self.rows: Spool[Placed] = Spool(scratch / "rows")
        self.keys = Keys(choices.kind)
        self.read = 0
        self.reported: Counter[str] = Counter()  # rows read, by reason
        self.unread_keys: Counter[str] = Counter()  # rows, by a key of their turns that is left behind
        self.notes: dict[str, None] = {}  # how the columns were taken
        self.rejects_file = scratch / "rejects"
        self._rejects = closing.enter_context(self.rejects_file.open("w", encoding="utf-8", errors="backslashreplace"))
        self._reading, self._rated, self._rated_keys = reading, Spool[Placed](scratch / "rated"), array("Q")
        self._closing = closing
        closing.callback(self.rows.close)
        closing.callback(self._rated.close)

    @classmethod
    @contextmanager
    def of(cls, sources: Sequence[Source], reading: Reading, choices: Choices, near: Path) -> Iterator["Conversion"]:
        """Scratch files go into the folder `near`, as the system's own may be small or in memory."""
        with writing(near, resumes=False), ExitStack() as closing:
            near.mkdir(parents=True, exist_ok=True)
            scratch = Path(closing.enter_context(TemporaryDirectory(prefix=".dsrlhf-", dir=near)))
            conversion = cls(scratch, closing, reading, choices)
            for source in sources:
                conversion._take(source)
            conversion._pair_rated()
            if not conversion.read:
                raise InputError(f"{', '.join(map(shown, sources))} has no rows.")
            yield conversion

    @property
    def kept(self) -> int:
        """Of the rows read. Rated responses may make more pairs than that, or fewer."""
        return self.read - self.reported.total()

    def _take(self, source: Source) -> None:
        name, layouts, preset = shown(source), self.layouts, self.layouts.choices.preset
        head, records = opened(source, self._reading, layouts)
        guesses = preset == "auto" and self.kind == "prompt" and not layouts.choices.mapping
        is_gsm8k = preset == "gsm8k" or (guesses and 2 * sum(map(looks_like_gsm8k, head)) > len(head))
        if is_gsm8k:
            self.notes["GSM8K preset: each question gets the instruction to end with #### and the answer"] = None
        index, described = 0, set[object]()
        for number, values, problem in records:
            self.read += 1
            try:
                if problem:
                    raise problem
                cells, index = layouts.cells(values), index + 1
                for row in [gsm8k_row(cells, self.kind, name, index - 1)] if is_gsm8k else layouts.convert(cells):
                    self._add((name, number, row))
            except UnicodeEncodeError:
                self.report((name, number, values), Unusable("broken Unicode", "half of a surrogate pair"))
            except TooDeep:
                raise TooDeep(f"{name}, row {number}") from None
            except Unusable as unusable:
                self.report((name, number, values), unusable)
            else:
                self.unread_keys.update(
                    {key for column in cells.used for key in unread_turn_keys(cells.values[column])}
                )
                if not is_gsm8k and len(described) < 4 and (used := tuple(cells.used.items())) not in described:
                    described.add(used)
                    self._describe(cells, name)
        layouts.pairs.ballot.check(name)

    def _describe(self, cells: Cells, name: str) -> None:
        choices = self.layouts.choices
        for field in choices.mapping.keys() & cells.fields.keys() - cells.read:
            raise InputError(f"{choices.as_given(field)} does nothing for {self.kind} data in {name}. Remove it.")
        taken = ", ".join(column if column == field else f"{column} as {field}" for column, field in cells.used.items())
        rest = ", ".join(list(cells.rest())[:20])
        self.notes[f"Columns: {taken}" + f"; only carried over: {rest}" * bool(rest)] = None

    def _add(self, placed: Placed) -> None:
        row = placed[2]
        if self.kind == "preference" and row["prompt"] == [{"role": "user", "content": ""}]:
            self.notes["There is no prompt, so it is left empty. To give one, use --prompt TEXT"] = None
        if self.kind == "preference" and "chosen" not in row:
            digest(row["response"])  # broken text is refused here, with its own row
            self._rated_keys.append(digest(row["prompt"], row.get("tools")))
            spool = self._rated
        else:
            self.keys.add(row)
            spool = self.rows
        spool.append(placed)
        if spool.size_of(len(spool) - 1) > self._reading.row_limit:
            raise self._reading.too_large(f"{placed[0]}, row {placed[1]}")

    def _pair_rated(self) -> None:
        keys = np.frombuffer(self._rated_keys, np.uint64)
        order = np.argsort(keys, kind="stable")
        bounds = [0, *np.flatnonzero(np.diff(keys[order])) + 1, len(order)] if len(order) else [0]
        for group in sorted(range(len(bounds) - 1), key=lambda group: order[bounds[group]]):
            members = order[bounds[group] : bounds[group + 1]].tolist()
            scores, paired = [self._rated[member][2]["score"] for member in members], set()
            for a, b in rated_pairs(scores, self.layouts.choices.min_gap):
                (name, number, better), worse = self._rated[members[a]], self._rated[members[b]][2]
                if better["response"] != worse["response"]:
                    paired |= {a, b}
                    pair = {"prompt": better["prompt"], "chosen": better["response"], "rejected": worse["response"]}
                    shared = {k: v for k, v in better.items() if k in worse and worse[k] == v and k != "score"}
                    self._add((name, number, pair | {"chosen_score": scores[a], "rejected_score": scores[b]} | shared))
            for place, member in enumerate(members):
                if place not in paired:
                    reason = "a tie" if len(members) > 1 else "the only response to its prompt"
                    self.report(self._rated[member], Unusable(reason))

    def become_pairs(self, pairs: Iterable[Placed]) -> None:
        """Replaces its prompts by pairs that are made from them."""
        rows, keys = Spool[Placed](self.scratch / "pairs"), Keys("preference")
        self._closing.callback(rows.close)
        for placed in pairs:
            keys.add(placed[2])
            rows.append(placed)
        self.kind, self.rows, self.keys = "preference", rows, keys

    def report(self, placed: tuple[str, int, Any], problem: Unusable) -> None:
        self.reported[problem.reason] += 1
        self.reject(placed, problem)

    def reject(self, placed: tuple[str, int, Any], problem: Unusable) -> None:
        entry = {"file": placed[0], "row": placed[1], "reason": problem.reason, "detail": problem.detail or None}
        self._rejects.write(json.dumps(entry | {"values": placed[2]}, ensure_ascii=False, default=str) + "\n")

    def finish_rejects(self) -> None:
        self._rejects.flush()

    def first_reject(self) -> str:
        self.finish_rejects()
        with self.rejects_file.open(encoding="utf-8") as stream:
            entry = json.loads(stream.readline())
        return f"{entry['file']}, row {entry['row']}: {entry['reason']}" + f" ({entry['detail']})" * bool(
            entry["detail"]
        )
