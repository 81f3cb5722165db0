"""CSV and TSV as people save them. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dsrlhf.data.importing.header import SAMPLE_ROWS, TITLE_ROWS, IsKnown, Line, header_fit, table_records
from dsrlhf.data.importing.records import Reading, Record
from dsrlhf.errors import InputError


class _Table:
    def __init__(self, file: Path, name: str, reading: Reading) -> None:
        self._file, self._name, self._reading = file, name, reading
        self.spaced = False  # whether a blank follows each delimiter, as in a table that was typed
        csv.field_size_limit(max(csv.field_size_limit(), reading.row_limit))

    def rows(self, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Line]:
        """Without the empty ones."""
        with self._reading.text(self._file, self._name) as stream:
            lines, begins = self._reading.lines(stream, self._name), 1
            quote = '"' if quoted else None
            reader = csv.reader(
                lines, delimiter=delimiter, quotechar=quote, strict=strict, skipinitialspace=self.spaced
            )
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield begins, cells
                    begins = reader.line_num + 1
            except csv.Error as error:
                raise csv.Error(f"row {begins} has a quote that is not closed properly ({error})") from None

    def sample(self, delimiter: str) -> list[Line]:
        rows: list[Line] = []
        with suppress(csv.Error):
            rows.extend(islice(self.rows(delimiter, self._reading.quoting != "none", strict=False), SAMPLE_ROWS))
        return rows

    def is_quoted(self, delimiter: str, width: int, start: int) -> bool:
        """Spreadsheets quote a TSV's cells. Other programs do not, and a stray quote would then swallow rows."""
        if self._reading.quoting != "auto" or delimiter != "\t":
            return self._reading.quoting != "none"

        def merit(quoted: bool) -> tuple[int, int]:
            """Fewer rows of the wrong width, and then more of the right one."""
            fitting = Counter(len(cells) == width for line, cells in self.rows(delimiter, quoted) if line >= start)
            return -fitting[False], fitting[True]

        try:
            return merit(True) >= merit(False)
        except csv.Error:
            return False


def delimited_records(file: Path, name: str, reading: Reading, form: str, is_known: IsKnown) -> Iterator[Record]:
    table, given = _Table(file, name, reading), list(reading.columns)
    samples = {mark: table.sample(mark) for mark in reading.delimiter or ("\t,;|" if form == "tsv" else ",;\t|")}
    options = [(mark, at) for mark, rows in samples.items() for at in range(min(len(rows), TITLE_ROWS))]
    if not options:
        return
    delimiter, place = max(options, key=lambda option: header_fit(samples[option[0]], option[1], given, is_known))
    start, header = (0, given) if given else samples[delimiter][place]
    first, *later = ([cell.startswith(" ") for cell in cells[1:]] for _, cells in samples[delimiter][place:])
    table.spaced = bool(first) and all(first) and 2 * sum(map(any, later)) >= len(later)
    try:
        rows = table.rows(delimiter, table.is_quoted(delimiter, len(header), start))
        yield from table_records(rows, (start, header), name, is_known)
    except csv.Error as error:
        raise InputError(
            f"{name}, {error}. Mend it or, if quotes are ordinary text there, use `dsrlhf data prepare --quoting none`."
        ) from None
