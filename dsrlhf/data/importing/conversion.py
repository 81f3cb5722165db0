"""Reads sources into one schema, on disk, and accounts for every row."""

import json
import math
import pickle
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from hashlib import blake2b
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsrlhf.data.conversations import VARIABLES, Message
from dsrlhf.data.image_rows import gathered, identity_of
from dsrlhf.data.importing.cells import Cells, Choices, text_of, unread_turn_keys
from dsrlhf.data.importing.layouts import Layouts, rated_pairs
from dsrlhf.data.importing.readers import ONLY_RESPONSE, TIE, Reading, Record, Unusable, plain_name, read_records
from dsrlhf.data.importing.sources import Source, folder_of, shown
from dsrlhf.data.rows import IMAGE_COLUMNS, ORIGINAL, TooDeep, Values, with_originals, without_originals
from dsrlhf.data.tables import REQUIRED_COLUMNS
from dsrlhf.errors import InputError
from dsrlhf.files import Spool, writing

_GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'
_GSM8K_ANSWER = re.compile(r"#### *(-?[\d,]*\.?\d+)\s*\Z")

HEAD_ROWS = 100
_FLAGS = {
    "sft": "--map prompt=COLUMN --map response=COLUMN, or --map messages=COLUMN",
    "preference": "--map prompt=COLUMN (or --prompt TEXT) with --map chosen=COLUMN --map rejected=COLUMN, or with "
    "response_a, response_b and label, or with response and score",
    "feedback": "--map prompt=COLUMN --map completion=COLUMN --map label=COLUMN",
    "prompt": "--map prompt=COLUMN",
}
_MAX_COLUMN_NOTES = 4  # distinct column mappings that are described for one source
Placed = tuple[str, int, Values]  # the source's name, the row's number there, and the row


def _digest(turns: Sequence[Message], *more: Any) -> int:
    """64 bits: among ten million rows, two share one by chance once in 370,000 data sets."""
    text = "\0".join([*(str(part) for turn in turns for part in turn.values()), *map(str, more)])
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


class Keys:
    """By name, a value for each row:

    prompt: what the row asks, whatever its case, spacing and system prompt; of a conversation, its first question.
    row: all its text. swapped: that of the pair with its sides exchanged, or of the opposite label.
    longer: by how many characters `chosen` is longer. margin: the difference of its scores, or NaN.
    won, lost: the votes for `chosen` and against it. label: 1 for a desirable completion.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._digests = {name: array("Q") for name in ("prompt", "row", "swapped")}
        self._stats = {name: array("f") for name in ("longer", "margin", "won", "lost", "label")}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.array(self._digests[name] if name in self._digests else self._stats[name])

    def add(self, row: Mapping[str, Any]) -> None:
        turns = row["messages" if self._kind == "sft" else "prompt"]
        prompt = [turn for turn in turns if turn["role"] not in ("system", "developer")]
        if self._kind == "sft":
            prompt = prompt[:1]
        normalised = (" ".join(turn["content"].casefold().split()) for turn in prompt)
        pictures = identity_of(row)
        whole = _digest(turns, row.get("tools"), row.get("reward_model"), row.get(VARIABLES), *pictures)
        digests = {"prompt": _digest((), *normalised, *pictures), "row": whole}
        stats = {}
        if self._kind == "preference":
            chosen, rejected = _digest(row["chosen"]), _digest(row["rejected"])
            digests["row"] = _digest((), whole, chosen, rejected)
            digests["swapped"] = _digest((), whole, rejected, chosen)
            stats = {
                "longer": _length(row["chosen"]) - _length(row["rejected"]),
                "margin": row.get("chosen_score", math.nan) - row.get("rejected_score", math.nan),
                "won": _count(row.get("chosen_votes")),
                "lost": _count(row.get("rejected_votes")),
            }
        elif self._kind == "feedback":
            digests["row"] = _digest(row["completion"], whole, row["label"])
            digests["swapped"] = _digest(row["completion"], whole, not row["label"])
            stats = {"label": row["label"]}
        # Nothing is appended until all is computed, so a row that raises leaves the arrays aligned.
        for name, value in digests.items():
            self._digests[name].append(value)
        for name, stat in stats.items():
            self._stats[name].append(stat)


def _length(turns: Sequence[Message]) -> int:
    return sum(len(turn["content"]) for turn in turns)


def _count(votes: Any) -> int:
    return int(votes) if str(votes).isdecimal() else 0


def guess_kind(source: Source, reading: Reading, choices: Choices) -> str:
    head = [
        values
        for _, values, problem in islice(read_records(source, reading, choices.is_known), HEAD_ROWS)
        if not problem
    ]
    for kind in ("preference", "feedback", "sft", "prompt"):
        layouts = Layouts(replace(choices, kind=kind))
        fitting = filter(layouts.layout_of, map(layouts.cells, head))
        if any(kind != "feedback" or _has_a_verdict(cells) for cells in fitting):
            return kind
    return "sft"


def _has_a_verdict(cells: Cells) -> bool:
    """Outside KTO's own layouts, a `label` of 0 or 1 is more often the number of a class."""
    is_ktos = cells.fields.get("response") == "completion" or cells.fields.get("label") != "label"
    label = str(cells["label"]).strip().lower()
    return label in ("true", "false") or (is_ktos and label in ("0", "1", "yes", "no"))


def open_source(source: Source, reading: Reading, layouts: Layouts) -> tuple[list[Cells], Iterator[Record]]:
    """Returns the first rows, and all the records. Refuses a source whose first rows fit no layout."""
    name = shown(source)
    choices = layouts.choices
    records = read_records(source, reading, choices.is_known)
    first = list(islice(records, HEAD_ROWS))
    head = [layouts.cells(values) for _, values, problem in first if not problem]
    if first and not head:
        number, _, problem = first[0]
        raise InputError(f"{name}, row {number}: {problem}. The next rows cannot be read either. Check its format.")
    columns = list(dict.fromkeys(column for cells in head for column in cells.values))
    has = f"It has: {', '.join(column[:40] for column in columns[:30])}."
    for field in choices.mapping:
        if head and not any(field in cells for cells in head):
            raise InputError(f"{choices.as_given(field)}: {name} has no such column. {has}")
    layouts.study(head)
    if head and not any(map(layouts.layout_of, head)):
        if choices.kind == "sft" and "input_ids" in columns:
            raise InputError(
                f"{name} holds tokens, in `input_ids`. To train on those, set data.convention=trl. To write them "
                "with `dsrlhf data make`, add --convention trl."
            )
        missing = ", ".join(n for n in REQUIRED_COLUMNS[choices.kind] if n not in columns)
        raise InputError(
            f"{name} lacks the column {missing}. {has} That is no known layout of {choices.kind} data. Name the "
            f"columns for `dsrlhf data prepare`: {_FLAGS[choices.kind]}. A table without a header needs --columns A,B."
            + (" In a run, data.prompt_key=COLUMN names the prompt's." if choices.kind == "prompt" else "")
        )
    return head, chain(first, records)


class Conversion:
    """The converted rows and the rejected ones, both in scratch files."""

    def __init__(self, scratch: Path, closing: ExitStack, reading: Reading, choices: Choices) -> None:
        self.kind = choices.kind
        self.scratch = scratch
        self.layouts = Layouts(choices)
        self.rows: Spool[Placed] = Spool(scratch / "rows")
        self.keys = Keys(choices.kind)
        self.read = 0
        self.rejected: Counter[str] = Counter()  # input rows, by reason
        self.unread_keys: Counter[str] = Counter()  # rows, by a key of their turns that is ignored
        self.notes: dict[str, None] = {}  # an ordered set of lines on how the columns were interpreted
        self.rejects_file = scratch / "rejects"
        self._rejects = closing.enter_context(self.rejects_file.open("w", encoding="utf-8", errors="backslashreplace"))
        self._reading = reading
        self._rated: Spool[Placed] = Spool(scratch / "rated")  # single rated responses, paired once all are read
        self._rated_keys = array("Q")  # the digest of each one's prompt
        self._closing = closing
        closing.callback(self.rows.close)
        closing.callback(self._rated.close)

    @classmethod
    @contextmanager
    def of(cls, sources: Sequence[Source], reading: Reading, choices: Choices, near: Path) -> Iterator["Conversion"]:
        """Scratch files go into the folder `near`, because the system's temp folder may be small or in RAM."""
        with writing(near, resumes=False), ExitStack() as closing:
            near.mkdir(parents=True, exist_ok=True)
            scratch = Path(closing.enter_context(TemporaryDirectory(prefix=".dsrlhf-", dir=near)))
            conversion = cls(scratch, closing, reading, choices)
            for source in sources:
                conversion._read_source(source)
            conversion._pair_rated()
            if not conversion.read:
                raise InputError(f"{', '.join(map(shown, sources))} has no rows.")
            yield conversion

    @property
    def kept(self) -> int:
        """Input rows that were not rejected. Rated responses may make more pairs than that, or fewer."""
        return self.read - self.rejected.total()

    def _read_source(self, source: Source) -> None:
        name = shown(source)
        folder = folder_of(source)
        head, records = open_source(source, self._reading, self.layouts)
        is_gsm8k = self._uses_gsm8k_preset(head)
        if is_gsm8k:
            self.notes["GSM8K preset: each question gets the instruction to end with #### and the answer"] = None
        index = -1  # among the rows that could be parsed
        described: set[object] = set()
        for number, values, problem in records:
            self.read += 1
            try:
                if problem:
                    raise problem
                cells = self.layouts.cells(values)
                index += 1
                if is_gsm8k:
                    rows = [_gsm8k_row(cells, self.kind, name, index)]
                else:
                    rows = self._converted(cells, name, number, folder)
                for_code = self._for_users_code(values, cells, is_gsm8k)
                for row in rows:
                    self._add((name, number, with_originals(row, for_code)))
            except UnicodeEncodeError:
                self.reject((name, number, values), Unusable("broken Unicode", "half of a surrogate pair"))
            except TooDeep:
                raise TooDeep(f"{name}, row {number}") from None
            except Unusable as unusable:
                self.reject((name, number, values), unusable)
            else:
                unread = {key for column in cells.used for key in unread_turn_keys(cells.values[column])}
                self.unread_keys.update(unread)
                used = tuple(cells.used.items())
                if not is_gsm8k and used not in described and len(described) < _MAX_COLUMN_NOTES:
                    described.add(used)
                    self._describe_columns(cells, name)
        self.layouts.pairs.votes.check(name)

    def _for_users_code(self, values: Values, cells: Cells, is_gsm8k: bool) -> Values:
        """The columns that it may ask for: all of a prompt's, and a pair's extra ones."""
        if self.kind == "preference":
            renamed = (name for name in values if plain_name(name) not in {name, *cells.used})
            return {name: values[name] for name in renamed}
        # What `data prepare` writes with the preset is verl's file, with no column more.
        is_verls = is_gsm8k and not self.layouts.choices.from_settings
        if self.kind != "prompt" or is_verls:
            return {}
        # Where the user names another column for a field, rewards must not get the one with the field's name.
        replaced = {field for field, column in self.layouts.choices.mapping.items() if column != field}
        replaced &= {"prompt", "data_source", "ground_truth"}
        return {name: value for name, value in values.items() if name.removeprefix(ORIGINAL) not in replaced}

    def _converted(self, cells: Cells, name: str, number: int, folder: Path | None) -> list[Values]:
        try:
            return [gathered(row, folder) for row in self.layouts.convert(cells)]
        except (Unusable, TooDeep):
            raise
        except InputError as error:
            raise InputError(f"{name}, row {number}: {error}") from None

    def _uses_gsm8k_preset(self, head: Sequence[Cells]) -> bool:
        choices = self.layouts.choices
        if choices.preset == "auto" and self.kind == "prompt" and not choices.mapping:
            return sum(map(_looks_like_gsm8k, head)) > len(head) / 2
        return choices.preset == "gsm8k"

    def _describe_columns(self, cells: Cells, name: str) -> None:
        choices = self.layouts.choices
        unused = [field for field in choices.mapping if field in cells and field not in cells.read]
        if unused:
            raise InputError(f"{choices.as_given(unused[0])} does nothing for {self.kind} data in {name}. Remove it.")
        used = (column if column == field else f"{column} as {field}" for column, field in cells.used.items())
        note = f"Columns: {', '.join(used)}"
        if extra := ", ".join(list(cells.extra_columns())[:20]):
            note += f"; extra columns: {extra}"
        self.notes[note] = None

    def _add(self, placed: Placed) -> None:
        name, number, row = placed
        limit = self._reading.row_limit
        "".join(row).encode()  # a column's name must be Unicode
        if self.kind == "preference" and row["prompt"] == [{"role": "user", "content": ""}]:
            self.notes["There is no prompt, so it is left empty. To give one, use --prompt TEXT"] = None
        if self.kind == "preference" and "chosen" not in row:
            _digest(row["response"])  # raises on broken Unicode now, while the error can be tied to this row
            self._rated_keys.append(_digest(row["prompt"], row.get("tools"), *identity_of(row)))
            spool = self._rated
        else:
            self.keys.add(row)
            spool = self.rows
        spool.append(placed)
        if spool.size_of(len(spool) - 1) > limit:
            # The originals repeat what the row has, and images have limits of their own.
            counted = without_originals(row) | dict.fromkeys(IMAGE_COLUMNS)
            if len(pickle.dumps(counted)) > limit:
                raise self._reading.too_large(f"{name}, row {number}")

    def _pair_rated(self) -> None:
        """Groups the rated responses by prompt, in order of first appearance, and pairs them within each group."""
        if not self._rated_keys:
            return
        keys = np.frombuffer(self._rated_keys, np.uint64)
        order = np.argsort(keys, kind="stable")
        bounds = [0, *np.flatnonzero(np.diff(keys[order])) + 1, len(order)]
        for group in sorted(range(len(bounds) - 1), key=lambda group: order[bounds[group]]):
            self._pair_group(order[bounds[group] : bounds[group + 1]].tolist())

    def _pair_group(self, members: list[int]) -> None:
        scores = [self._rated[member][2]["score"] for member in members]
        paired: set[int] = set()
        for winner, loser in rated_pairs(scores, self.layouts.choices.min_gap):
            name, number, better = self._rated[members[winner]]
            _, _, worse = self._rated[members[loser]]
            if better["response"] == worse["response"]:
                continue
            paired |= {winner, loser}
            pair = {
                "prompt": better["prompt"],
                "chosen": better["response"],
                "rejected": worse["response"],
                "chosen_score": scores[winner],
                "rejected_score": scores[loser],
            }
            shared = {k: v for k, v in better.items() if k in worse and worse[k] == v and k != "score"}
            self._add((name, number, pair | shared))
        reason = TIE if len(members) > 1 else ONLY_RESPONSE
        for index, member in enumerate(members):
            if index not in paired:
                self.reject(self._rated[member], Unusable(reason))

    def become(self, kind: str, made: Iterable[Placed]) -> None:
        """Replaces its prompts by rows that are made from them."""
        rows: Spool[Placed] = Spool(self.scratch / "made")
        self._closing.callback(rows.close)
        keys = Keys(kind)
        for placed in made:
            keys.add(placed[2])
            rows.append(placed)
        self.kind = kind
        self.rows = rows
        self.keys = keys

    def reject(self, placed: tuple[str, int, Any], problem: Unusable) -> None:
        """Counts an input row as rejected, and writes it to the rejects file."""
        self.rejected[problem.reason] += 1
        self.write_reject(placed, problem)

    def write_reject(self, placed: tuple[str, int, Any], problem: Unusable) -> None:
        name, number, values = placed
        detail = problem.detail or None
        entry = {"file": name, "row": number, "reason": problem.reason, "detail": detail, "values": values}
        self._rejects.write(json.dumps(entry, ensure_ascii=False, default=str) + "\n")

    def flush_rejects(self) -> None:
        self._rejects.flush()

    def first_reject(self) -> str:
        self.flush_rejects()
        with self.rejects_file.open(encoding="utf-8") as stream:
            entry = json.loads(stream.readline())
        detail = f" ({entry['detail']})" if entry["detail"] else ""
        return f"{entry['file']}, row {entry['row']}: {entry['reason']}{detail}"


def _looks_like_gsm8k(cells: Cells) -> bool:
    answer = cells.values.get("answer")
    return (
        cells.values.keys() == {"question", "answer"} and isinstance(answer, str) and bool(_GSM8K_ANSWER.search(answer))
    )


def _gsm8k_row(cells: Cells, kind: str, source: str, index: int) -> dict[str, Any]:
    question = text_of(cells["prompt"], "question")
    answer = text_of(cells["response"], "answer")
    if not question.strip():
        raise Unusable("empty prompt")
    if not (final := _GSM8K_ANSWER.search(answer)):
        raise Unusable("the answer does not end in #### and a number")
    has_instruction = question.endswith(_GSM8K_INSTRUCTION)
    prompt = [{"role": "user", "content": question if has_instruction else f"{question} {_GSM8K_INSTRUCTION}"}]
    if kind == "sft":
        return {"messages": [*prompt, {"role": "assistant", "content": answer}]}
    split = "test" if "test" in PurePosixPath(source).name else "train"
    return {
        "data_source": "openai/gsm8k",
        "prompt": prompt,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": final[1].replace(",", "")},
        "extra_info": {"split": split, "index": index, "answer": answer, "question": question},
    }
