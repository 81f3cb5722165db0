"""The limits on one row of data, whichever way it comes in."""

import json
from typing import Any

from dsrlhf.errors import InputError

MAX_ROW_MIB = 8
MAX_DEPTH = 64  # lists and objects within one another


class TooDeep(InputError):
    def __init__(self, where: str = "it") -> None:
        super().__init__(f"{where} is nested over the limit of {MAX_DEPTH} levels. Remove it, or flatten it.")


def too_large(where: str, max_row_mib: float) -> InputError:
    return InputError(
        f"{where} is over the limit of {max_row_mib:g} MiB a row. Remove it, or raise the limit with "
        "`dsrlhf data prepare --max-row-mib`."
    )


def require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise TooDeep


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        require_shallow(value)
    return value
