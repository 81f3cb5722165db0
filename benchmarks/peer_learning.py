"""Whether dsrlhf and TRL reach the same reward, on a tiny random model whose reward model likes half of its words.

It exits with 1 if dsrlhf gains under nine tenths of what TRL does.
"""

import argparse
import random
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from critic_learning import mean_and_error
from harness import row_of, train_reward_model, write_random_model
from peer_job import Job

from dsrlhf.data.tables import write_table

STEPS, LAST, WORDS = 60, 10, 8
GROUPS = {"ppo": 1, "grpo": 8}


def write_inputs(folder: Path) -> None:
    words, rng = write_random_model("tiny", folder / "policy"), random.Random(0)

    def reply(liked: int) -> str:
        return " ".join(rng.choice(words[side::2]) for side in rng.sample([0, 1], WORDS, counts=[liked, WORDS - liked]))

    rows = [
        row_of(" ".join(rng.choices(words, k=4)), *map(reply, sorted(rng.sample(range(WORDS + 1), 2), reverse=True)))
        for _ in range(4000)
    ]
    for name, count in (("train-rm", len(rows)), ("ppo", 32), ("grpo", 4)):
        write_table(folder / f"{name}.parquet", rows[:count])
    quick = {"model.lora_rank": 0, "optim.lr": 2e-3, "trainer.save_freq": 0, "engine.dtype": "fp32"}
    train_reward_model(folder, quick | {"data.train_files": folder / "train-rm.parquet"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    behind, seeds = False, range(options.seeds)
    with TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for case in options.cases:
            jobs = [Job(case, scratch, "fp32", STEPS, 32, WORDS, GROUPS[case], lr=3e-3, seed=seed) for seed in seeds]
            ours = [job.by_dsrlhf({"guard.enabled": False, "trainer.logger": "console"}).values for job in jobs]
            theirs, gains = [job.by_trl().values for job in jobs], []
            start = fmean(curve[0] for curve in ours + theirs)  # both begin with the same model
            for who, curves in (("dsrlhf", ours), ("TRL", theirs)):
                ends = [fmean(curve[-LAST:]) for curve in curves]
                end = mean_and_error(ends)
                print(f"{case}, {who}: {start:.2f} to {end} ({min(ends):.2f} to {max(ends):.2f} by seed)", flush=True)
                gains.append(fmean(ends) - start)
            behind |= gains[0] < 0.9 * gains[1]
    return behind


if __name__ == "__main__":
    sys.exit(main())
