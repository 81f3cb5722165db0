"""A step's time and the peak memory at ten times the batch, the response length and the data set, on a random model.

It exits with 1 if either grows faster than the work. A larger data set gives a step no more work.

Usage: python benchmarks/tenfold.py [sft] [train-rm [ppo]]
"""

import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from harness import metrics_of, peak_gib, random_rows, write_random_model

from dsrlhf.data.tables import write_table

NOISE, PROMPT = 1.2, 8


class Size(NamedTuple):
    batch: int = 8
    response: int = 32
    rows: int = 2000


LARGER = {"batch": (Size(batch=80), 10), "response": (Size(response=320), 10), "data set": (Size(rows=20000), 1)}


def measure(command: str, size: Size, folder: Path, words: list[str]) -> tuple[float, float, float]:
    """Seconds a step, GiB, and seconds outside the steps."""
    write_table(folder / "rows.parquet", random_rows(words, size.rows, PROMPT, size.response))
    settings = {"model.path": folder / "model", "data.train_files": folder / "rows.parquet", "trainer.max_steps": 4}
    settings |= {"data.train_batch_size": size.batch, "trainer.logger": "console", "trainer.report": False}
    if command == "ppo":
        settings |= {"reward.model": folder / "rm/final", "rollout.max_new_tokens": size.response}
    elif command == "train-rm":
        # Without validation pairs, it would end by scoring a thousand others for its scale.
        write_table(folder / "val.parquet", random_rows(words, 32, PROMPT, size.response))
        settings |= {"data.val_files": folder / "val.parquet"}
        settings |= {"trainer.output_dir": folder / "rm"} if size == Size() else {}
    started = time.monotonic()
    rows = metrics_of(command, settings)
    steps = [row["timing_s/step"] for row in rows]
    return median(steps[1:]), peak_gib(rows[-1]), time.monotonic() - started - sum(steps)


def main() -> int:
    too_fast = False
    with TemporaryDirectory() as scratch:
        words = write_random_model("small", (folder := Path(scratch)) / "model")
        for command in sys.argv[1:] or ("sft", "train-rm", "ppo"):
            base = measure(command, Size(), folder, words)
            print(f"{command}: {base[0]:.2f} s a step, {base[1]:.2f} GiB, {base[2]:.0f} s to start and end")
            for name, (size, work) in LARGER.items():
                step, memory, rest = (a / b for a, b in zip(measure(command, size, folder, words), base, strict=True))
                print(f"  10 x the {name}: step {step:.1f} x, memory {memory:.2f} x, the rest {rest:.1f} x", flush=True)
                too_fast |= max(step, memory) > work * NOISE or rest > 10
    return too_fast


if __name__ == "__main__":
    sys.exit(main())
