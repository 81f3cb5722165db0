"""Reading a small JSON Lines file whole: metrics, events, or MT-Bench's questions."""

import json
from pathlib import Path
from typing import Any

from dsrlhf.errors import InputError


def read_objects(file: Path, may_be_cut: bool = True) -> list[tuple[int, dict[str, Any]]]:
    """The objects of a JSON Lines file, with their line numbers. A last line that a crash cut short is left out."""
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8, with a JSON object on each line.") from None
    objects: list[tuple[int, dict[str, Any]]] = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            parsed = json.loads(line)
        except (ValueError, RecursionError):
            if may_be_cut and number == len(lines) and line.startswith("{"):
                break
            parsed = None
        if not isinstance(parsed, dict):
            raise InputError(f"{file}, line {number} is not a JSON object. Mend or delete that line.")
        objects.append((number, parsed))
    return objects
