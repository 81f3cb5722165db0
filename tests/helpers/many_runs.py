"""Runs a JSON list of jobs in one process or on each rank, since starting takes longer than a tiny run.

A job is a command line, or an object with a "command", the "fault" to plant ([name, *arguments]), an "exit" status, and
the folder for a "record" (see on_gpu.py).
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[2]))

from dsrlhf.cli import main as cli
from tests.helpers import faults, on_gpu


def run_jobs(entries):
    for entry in entries:
        job = entry if isinstance(entry, dict) else {"command": entry}
        name, *arguments = job.get("fault", [None])
        # A rank other than 0 would wait to be ended after an error.
        fault = getattr(faults, name)(*arguments) if name else nullcontext()
        record = on_gpu.recording(job["record"]) if "record" in job else nullcontext()
        with fault, record, patch.object(cli, "time"):
            exit_code = cli.main(job["command"], standalone_mode=False) or 0
        if exit_code != job.get("exit", 0):
            sys.exit(exit_code or f"{job} succeeded")


if __name__ == "__main__":
    run_jobs(json.loads(Path(sys.argv[1]).read_text()))
