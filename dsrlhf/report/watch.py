"""Keeps a report current. An open page looks at a small file beside it, and reloads when that names another version."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from dsrlhf.errors import DsrlhfError
from dsrlhf.files import replace_text
from dsrlhf.report.page import page_path, version_file, write_report
from dsrlhf.report.record import find_runs

_WATCHED = ("status.json", "metrics.jsonl", "events.jsonl", "config.yaml", "summary.json")
_PAUSE_SECONDS = 2
_BUSY_SHARE = 0.2  # of the time, at most, as it may share its machine with the runs


def watch(folders: Sequence[Path], out: Path | None, say: Callable[[str], None]) -> None:
    """Until Ctrl-C, since a sweep may start another run at any time. It leaves an ordinary page."""
    page = page_path(folders, out)
    say(f"Keeping {page} current, once there is a run. Ctrl-C ends it.")
    seen = None
    try:
        while True:
            started = time.monotonic()
            results = _changed_at(_results(folders))
            # A run that ends writes its own page, which would not follow a resume.
            if results and (results, _changed_at([page])) != seen:
                try:
                    _publish(folders, page)
                except (DsrlhfError, OSError) as error:  # a run may be moving its files
                    say(f"{error} The page stays as it is until the next change.")
                seen = results, _changed_at([page])
            time.sleep(max(_PAUSE_SECONDS, (time.monotonic() - started) * (1 / _BUSY_SHARE - 1)))
    except KeyboardInterrupt:
        if seen:
            write_report(folders, page)
    finally:
        version_file(page).unlink(missing_ok=True)


def _publish(folders: Sequence[Path], page: Path) -> None:
    version = uuid4().hex
    write_report(folders, page, version)
    replace_text(version_file(page), f'.page-version {{ content: "{version}" }}\n')


def _results(folders: Sequence[Path]) -> list[Path]:
    stages = [stage for folder in folders for run in find_runs(folder) for stage in run]
    return [stage / name for stage in stages for name in _WATCHED]


def _changed_at(files: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    found = {}
    for file in files:
        with suppress(OSError):
            found[file] = file.stat().st_mtime_ns, file.stat().st_size
    return found
