"""A table's header, and the rows below it. Every cell is text."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from dsrlhf.data.importing.records import Record, Unusable, plain_name
from dsrlhf.errors import InputError

TITLE = "above the header"
SAMPLE_ROWS, TITLE_ROWS = 200, 10
Line = tuple[int, list[str]]  # a row's cells, after the number of its first line
IsKnown = Callable[[str], bool]  # tells the column names by which a header is found below a title


def header_fit(sample: list[Line], place: int, given: Sequence[str], is_known: IsKnown) -> tuple[int, bool, int, int]:
    """How well that row serves as the header or, with names given, as the first row."""
    header = given or sample[place][1]
    alike = sum(len(cells) == len(header) for _, cells in sample[place:])
    return sum(is_known(plain_name(cell)) for cell in header), len(header) > 1 and alike > 1, alike, len(header)


def table_records(rows: Iterable[Line], header: Line, name: str, is_known: IsKnown) -> Iterator[Record]:
    start, names = header[0], [cell.strip() for cell in header[1]]
    plain = list(map(plain_name, names))
    if any(map(is_known, twice := [n for n in plain if n and plain.count(n) > 1])):
        raise InputError(f"{name} has two columns named {twice[0]}. Rename one.")
    for line, cells in rows:
        if line < start:
            yield line, cells, Unusable(TITLE)
        elif line == start:
            continue
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            yield line, cells, Unusable("wrong number of cells", f"{len(cells)}, for {len(names)} columns")
        elif cells[0].lstrip("\ufeff").strip().lower() == names[0].lower() and [*map(plain_name, cells)] == plain:
            yield line, cells, Unusable("repeats the header")
        else:
            yield line, {column: cell for column, cell in zip(names, cells, strict=False) if column}, None
