"""Resident memory over 2,000 PPO steps of a tiny model, with validation, checkpoints, the guard and MLflow.

Usage: python benchmarks/long_run.py [KEY=VALUE ...]
It exits with 1 if the last tenth of the run takes over 3% more memory than the second, or more open files.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from harness import random_rows, write_random_model

from dsrlhf.data.tables import write_table

STEPS, TOLERANCE = 2000, 0.03
SETTINGS = f"""model.path=policy model.lora_rank=4 data.train_files=rows.parquet data.val_files=val.parquet
data.train_batch_size=4 rollout.max_new_tokens=6 reward.function=reward.py:reward trainer.output_dir=run
trainer.max_steps={STEPS} trainer.val_freq=20""".split()
REWARD = "def reward(responses): return [sum(map(ord, text)) % 7 / 7 for text in responses]"


def watch(folder: Path, overrides: list[str]) -> dict[int, list[tuple[float, int]]]:
    """Readings of MiB and of open files, by tenth of the run."""
    readings = defaultdict(list)
    with psutil.Popen(
        [sys.executable, "-m", "dsrlhf", "ppo", *SETTINGS, *overrides], cwd=folder, stdout=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with suppress(FileNotFoundError, psutil.Error):
                if 0 < (step := json.loads((folder / "run/status.json").read_bytes())["step"]) < STEPS:
                    readings[10 * step // STEPS].append((run.memory_info().rss / 2**20, run.num_fds()))
            time.sleep(0.5)
    if run.returncode:
        sys.exit(f"The run ended with {run.returncode}.")
    return readings


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = random_rows(write_random_model("tiny", folder / "policy"), 500, prompt=8, reply=4)
        write_table(folder / "rows.parquet", rows[8:])
        write_table(folder / "val.parquet", rows[:8])
        (folder / "reward.py").write_text(REWARD)
        tenths = [list(map(median, zip(*found, strict=True))) for found in watch(folder, sys.argv[1:]).values()]
    for tenth, (memory, files) in enumerate(tenths, start=1):
        print(f"up to step {tenth * STEPS // 10}: {memory:.0f} MiB, {files:.0f} open files")
    sys.exit(tenths[-1][0] > (1 + TOLERANCE) * tenths[1][0] or tenths[-1][1] > tenths[1][1] + 2)


if __name__ == "__main__":
    main()
