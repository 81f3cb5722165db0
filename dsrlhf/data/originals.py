"""The columns of a row that conversion consumed, renamed or rewrote. Users' code gets them as they were."""

from collections.abc import Collection, Mapping
from typing import Any

ORIGINAL = "dsrlhf_original/"  # before the column's name in the user's file
# Rewards know these by the meaning that conversion gives them: the episode's turns, and where the truth is.
_NEVER_KEPT = ("messages", "reward_model")


def with_originals(row: dict[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Adds what `row` has lost of `before`. An original from an earlier conversion stays."""
    earlier = {name: value for name, value in before.items() if name.startswith(ORIGINAL)}
    lost = {
        ORIGINAL + name: value
        for name, value in before.items()
        if name not in earlier and name not in _NEVER_KEPT and (name not in row or _differs(row[name], value))
    }
    return row | lost | earlier


def _differs(now: Any, before: Any) -> bool:
    return now is not before and now != before  # NaN is unequal to itself


def without_originals(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith(ORIGINAL)}


def as_in_file(values: Mapping[str, Any], columns: Collection[str] | None = None) -> dict[str, Any]:
    """The row with its originals in their places: all of them, or those among `columns`."""
    originals = {name.removeprefix(ORIGINAL): value for name, value in values.items() if name.startswith(ORIGINAL)}
    wanted = {name: value for name, value in originals.items() if columns is None or name in columns}
    return without_originals(values) | wanted
