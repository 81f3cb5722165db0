"""Targets for an H100, on random weights of Qwen2.5-7B's shape. It exits with 1 if one is missed.

It downloads nothing. With --tiny it takes a model of 5M weights, which tries the script and has no target.
"""

import argparse
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from gpu_checks import MISSED
from harness import metrics_of, peak_gib, profile_of, random_rows, row_of, write_random_model

from dsrlhf.data.tables import write_table

TARGETS = {"sft": 0.5, "long-row": 0.37, "builtin": 15_000, "vllm": 15_000}  # MFU, or generated tokens a second
REWARD = f"{Path(__file__).with_name('workloads.py')}:half_equal"


def training(job: str, words: list[str], shrink: int, data: Path, settings: dict[str, Any]) -> float:
    if job == "sft":
        rows = random_rows(words, 128 // shrink, 512 // shrink, 512 // shrink)
    else:
        length = 2**16 // shrink
        reply = " ".join(words[index % len(words)] for index in range(length - 8))
        rows = [row_of(words[0], reply, words[1])]
        settings = settings | {"data.max_length": length}
    write_table(data, rows)
    last = 5 if job == "sft" else 3
    settings = settings | {"data.train_batch_size": len(rows), "trainer.max_steps": last}
    _warm_up, *steps, profiled = metrics_of("sft", settings, ["profiled.py"], PROFILED_STEP=str(last))
    mfu = median(step["perf/mfu/model"] for step in steps)
    speed = median(step["perf/throughput"] for step in steps)
    recomputed = steps[-1]["perf/recomputed_blocks/model"]
    print(
        f"MFU {mfu:.1%}, {speed:.0f} tokens/s, {recomputed:.0f} blocks recomputed, peak {peak_gib(steps[-1]):.1f} GiB"
    )
    print(f"A further step's time: {profile_of(profiled)}")
    return mfu


def generation(sampler: str, words: list[str], shrink: int, data: Path, settings: dict[str, Any]) -> float:
    prompts, group = 128 // shrink, 8
    rows = random_rows(words, prompts, 256 // shrink, 2)
    # Only some groups teach, which is enough to give the second step new weights.
    write_table(data, [row | {"teaches": index % 8 == 0} for index, row in enumerate(rows)])
    rollout = {"rollout.name": sampler, "rollout.n": group, "rollout.max_new_tokens": 256 // shrink}
    grpo = {"algorithm.adv_estimator": "grpo", "actor.use_kl_loss": False, "reward.function": REWARD}
    step = metrics_of("ppo", settings | rollout | grpo | {"data.train_batch_size": prompts, "trainer.max_steps": 2})[-1]
    speed = prompts * group * step["response_length/mean"] / step["timing_s/gen"]
    print(
        f"{speed:.0f} generated tokens/s, log-prob gap {step['rollout/logprob_gap']:.3g}, peak {peak_gib(step):.1f} GiB"
    )
    return speed


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=TARGETS)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    options, met = parser.parse_args(), True
    with TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "rows.parquet")
        words = write_random_model("small" if options.tiny else "7b", model)
        settings: dict[str, Any] = {"model.path": model, "data.train_files": data, "guard.enabled": False}
        settings |= {"trainer.export_merged": False, "trainer.report": False, "trainer.logger": "console"}
        settings |= {"engine.peak_tflops": 0.1} if options.tiny else {}  # a CPU's is not known
        settings |= dict(word.split("=", 1) for word in options.set)
        for job in options.jobs:
            print(f"{job}, with a target of {TARGETS[job]}:", flush=True)
            measure = training if job in ("sft", "long-row") else generation
            met &= measure(job, words, 32 if options.tiny else 1, data, settings) >= TARGETS[job]
    return None if met or options.tiny else MISSED


if __name__ == "__main__":
    sys.exit(main())
