"""A metric's level and trend, with enough steps behind them that one odd batch raises no alarm."""

import math
from statistics import fmean, median, variance
from typing import NamedTuple

from dsrlhf.evaluation.report.record import Record

_FEWEST_STEPS = 3
_WINDOW = 10


class Shift(NamedTuple):
    before: float
    after: float
    standard_error: float  # of the difference

    @classmethod
    def between(cls, before: list[float], after: list[float]) -> "Shift | None":
        if min(len(before), len(after)) < _FEWEST_STEPS:
            return None
        error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
        return cls(fmean(before), fmean(after), error)

    def rose(self, standard_errors: float) -> bool:
        return self.after - self.before > standard_errors * self.standard_error

    def fell(self, standard_errors: float) -> bool:
        return self.before - self.after > standard_errors * self.standard_error


def values(record: Record, name: str) -> list[float]:
    return [value for _, value in record.series(name)]


def last_level(record: Record, name: str) -> float | None:
    """The median of the last steps."""
    every = values(record, name)
    return median(every[-_WINDOW:]) if len(every) >= _FEWEST_STEPS else None


def first_level(record: Record, name: str) -> float:
    return median(values(record, name)[:_FEWEST_STEPS])


def trend(record: Record, name: str) -> Shift | None:
    """The first third of the values against the last."""
    every = values(record, name)
    count = len(every) // 3
    return Shift.between(every[:count], every[len(every) - count :])
