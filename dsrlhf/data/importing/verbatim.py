"""Sources as Parquet with their rows unchanged, for data.convention=trl. Only KTO's pairs become two rows each."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from dsrlhf.data.image_rows import gathered
from dsrlhf.data.importing.cells import Choices
from dsrlhf.data.importing.readers import Reading, partition_columns, read_records
from dsrlhf.data.importing.sources import Source, folder_of, shown
from dsrlhf.data.rows import Values, naming_row
from dsrlhf.data.tables import column_names, write_rows
from dsrlhf.errors import InputError
from dsrlhf.files import Spool, sync, writing

SIDES = ("chosen", "rejected")
_UNPAIRED_TOGETHER = 1000  # rows; TRL unpairs a batch of `Dataset.map` at a time


def _layouts(choices: Choices) -> Sequence[Sequence[str]]:
    """The sets of columns that TRL's trainer for that kind takes."""
    if choices.kind == "sft":
        return [["messages"], ["prompt", "completion"], [choices.mapping["text"]], ["conversations"], ["input_ids"]]
    if choices.kind == "feedback":
        return [["prompt", "completion", "label"], SIDES]
    return [SIDES] if choices.kind == "preference" else [["prompt"]]


def _fits(columns: Collection[str], choices: Choices) -> bool:
    return any(all(name in columns for name in layout) for layout in _layouts(choices))


def is_ready(parquet: Path, choices: Choices) -> bool:
    columns = set(column_names(parquet))
    has_pairs_to_unpair = choices.kind == "feedback" and columns.issuperset(SIDES)
    return _fits(columns, choices) and not has_pairs_to_unpair and not partition_columns(parquet).keys() - columns


def check_source(source: Source, choices: Choices) -> None:
    """Checks the first row only."""
    if not list(islice(_rows(source, choices), 1)):
        raise InputError(f"{shown(source)} has no rows.")


def copy(sources: Sequence[Source], choices: Choices, file: Path) -> list[str]:
    """Returns the report."""
    rows: Iterator[Values] = chain.from_iterable(_rows(source, choices) for source in sources)
    partial = file.with_name(f".{file.name}.partial")
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with (
            TemporaryDirectory(prefix=".dsrlhf-", dir=file.parent) as scratch,
            closing(Spool[Values](Path(scratch, "rows"))) as spool,
        ):
            for row in _unpaired(rows) if choices.kind == "feedback" else rows:
                spool.append(row)
            if not len(spool):
                raise InputError(f"{', '.join(map(shown, sources))} has no rows.")
            write_rows(partial, lambda: ((spool[index], spool.size_of(index)) for index in range(len(spool))))
        sync(partial)
        partial.replace(file)
    return [f"Wrote {len(spool)} rows to {file}, in TRL's columns"]


def _rows(source: Source, choices: Choices) -> Iterator[Values]:
    folder = folder_of(source)
    for number, values, problem in read_records(source, Reading(), choices.is_known):
        with naming_row(shown(source), number):
            if problem:
                raise InputError(f"{problem}. Mend that row, or remove it.")
            if not _fits(values, choices):
                wanted = ", or ".join(" with ".join(layout) for layout in _layouts(choices))
                raise InputError(
                    f"TRL's trainer reads {wanted}, and it has: {', '.join(name[:40] for name in list(values)[:30])}. "
                    "Rename the columns, or convert the file with `dsrlhf data prepare`."
                )
            is_pair = choices.kind == "feedback" and _is_pair(values)
            row = gathered(with_prompt(values) if is_pair else values, folder)
        yield row


def _is_pair(values: Values) -> bool:
    return all(values.get(side) is not None for side in SIDES)


def _unpaired(rows: Iterable[Values]) -> Iterator[Values]:
    """Of each thousand rows, the chosen sides come before the rejected ones."""
    rest = iter(rows)
    while group := list(islice(rest, _UNPAIRED_TOGETHER)):
        yield from (_one_side(row, "chosen") if _is_pair(row) else row for row in group)
        yield from (_one_side(row, "rejected") for row in group if _is_pair(row))


def _one_side(pair: Values, side: str) -> Values:
    others = {name: value for name, value in pair.items() if name not in SIDES}
    return others | {"completion": pair[side], "label": side == "chosen"}


def has_own_prompt(pair: Values) -> bool:
    """A prompt in plain text beside two whole chats only repeats their question."""
    prompt = pair.get("prompt")
    return prompt is not None and not (isinstance(prompt, str) and isinstance(pair.get("chosen"), list))


def with_prompt(pair: Values) -> Values:
    """A pair without a prompt gets the turns or the characters that both its sides start with."""
    if has_own_prompt(pair):
        return pair
    chosen, rejected = pair.get("chosen"), pair.get("rejected")
    if not (chosen and rejected and isinstance(chosen, str | list) and type(chosen) is type(rejected)):
        raise InputError("it has no `prompt`, so `chosen` and `rejected` must both be whole chats, or whole texts.")
    differing = (index for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    shared = next(differing, None)
    if shared is None:
        shared = min(len(chosen), len(rejected)) - 1
    elif shared and chosen[shared - 1] == " ":
        shared -= 1  # the space goes with the first word of the reply
    return pair | {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
