"""Counts of the rows that tokenising kept, truncated, dropped or warned about."""

from dataclasses import dataclass, field

from dsrlhf.data.examples import Dropped, Kept

_MAX_WARNINGS = 20
_FEWEST_LOST = 10  # rows


@dataclass
class Tally:
    rows: int = 0
    kept: int = 0
    cut: int = 0  # kept rows that were truncated
    sequences: int = 0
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
        for note in sorted(result.notes):
            self._note(note, 1, where)

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.kept += later.kept
        self.cut += later.cut
        self.overlong += later.overlong
        self.sequences += later.sequences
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
