"""Tokens per second and peak memory of each stage, on a randomly initialised model. It downloads nothing.

Usage: python benchmarks/stage_speed.py [0.5b|7b|small|tiny]
"""

import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness import metrics_of, peak_gib, random_rows, write_random_model

from dsrlhf.data.tables import write_table

ROWS, WORDS, STEPS = 64, 128, 4


def main(shape: str) -> None:
    with TemporaryDirectory() as scratch:
        model, rows, reward = (Path(scratch, name) for name in ("model", "rows.parquet", "rm"))
        write_table(rows, random_rows(write_random_model(shape, model), ROWS, WORDS, WORDS))
        shared = {
            "model.path": model,
            "data.train_files": rows,
            "data.train_batch_size": ROWS,
            "trainer.max_steps": STEPS,
        }
        ppo = {"reward.model": reward / "final", "rollout.max_new_tokens": WORDS}
        for command, own in (("sft", {}), ("train-rm", {"trainer.output_dir": reward}), ("ppo", ppo)):
            steps = metrics_of(command, shared | own)[1:]  # the first pays for warming up
            speed, seconds = (median(step[name] for step in steps) for name in ("perf/throughput", "timing_s/step"))
            print(
                f"{shape}, {command}: {speed:.0f} tokens/s, {seconds:.2f} s a step, peak {peak_gib(steps[-1]):.1f} GiB"
            )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "0.5b")
