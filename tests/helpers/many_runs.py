"""Runs a JSON list of command lines in one job, since starting its ranks takes longer than a tiny run."""

import json
import sys
from pathlib import Path

from dsrlhf.cli.main import main

if __name__ == "__main__":
    for command in json.loads(Path(sys.argv[1]).read_text()):
        if exit_code := main(command, standalone_mode=False):
            sys.exit(exit_code)
