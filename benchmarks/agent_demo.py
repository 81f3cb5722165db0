"""`make agent-demo` over several seeds: RL's gain on held-out people, the use of the tool's result, and the guard.

    python benchmarks/agent_demo.py [--seeds 3] [--endpoint] [--out outputs/benchmarks/agent-demo]

The first seed runs the whole recipe, and must meet the targets of time and gain. The others repeat its RL. With
--endpoint, each RL run is repeated with the task as a plain loop over OpenAI's client, which make test-peers installs.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

from dsrlhf.run.journal import Journal

LEAST_GAIN = 0.2
MOST_MINUTES = 20
MOST_SLOWDOWN = 1.15  # of a step through the endpoint
LEAST_SHARE_OF_GAIN = 0.9  # likewise. The two make other draws
LIBRARIES = Path(__file__).parents[1] / ".peers/agents/site-packages"


def dsrlhf(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "dsrlhf", *map(str, words)], check=True)


def uses_result(messages: str) -> bool:
    """Whether the answer is what the tool returned."""
    *earlier, answer = json.loads(messages)
    return any(answer["content"].strip() == turn["content"] for turn in earlier if turn["role"] == "tool")


def outcome(folder: Path) -> tuple[float, float, bool]:
    """The accuracy before and after, and whether the guard was silent."""
    first, last = (pq.read_table(file).to_pylist() for file in sorted((folder / "validation").iterdir()))
    start, end = (fmean(row["score"] for row in rows) for rows in (first, last))
    before, after = (fmean(uses_result(row["messages"]) for row in rows) for rows in (first, last))
    events = [str(event) for event in Journal(folder).events()]
    print(f"{folder}: accuracy {start:.0%} -> {end:.0%}; answers from the tool's result {before:.0%} -> {after:.0%}")
    print(f"  the guard: {'; '.join(events) or 'silent'}")
    return start, end, not events


def through_the_endpoint(folders: list[Path], starts: Sequence[float], ends: Sequence[float]) -> bool:
    """Whether it gains as much, and is as fast."""
    os.environ["PYTHONPATH"] = str(LIBRARIES)
    others = [folder.with_name(f"{folder.name}-endpoint") for folder in folders]
    agent = ("env.tools=[]", "env.agent=package:agent-demo/agent.py:answer")
    for folder, other in zip(folders, others, strict=True):
        dsrlhf("ppo", "--config", folder / "config.yaml", *agent, f"trainer.output_dir={other}")
    other_starts, other_ends, _ = zip(*map(outcome, others), strict=True)
    start = fmean([*starts, *other_starts])  # all are samples of one model's
    with_tools, gain = fmean(ends) - start, fmean(other_ends) - start
    ours, theirs = (
        fmean(row["timing_s/step"] for folder in runs for row in Journal(folder).rows()) for runs in (folders, others)
    )
    print(f"With env.tools: a gain of {with_tools:.1%}, and {ours:.1f} s a step.")
    print(f"With env.agent: a gain of {gain:.1%}, and {theirs:.1f} s a step, {theirs / ours:.2f} times as long.")
    return gain >= LEAST_SHARE_OF_GAIN * with_tools and theirs <= MOST_SLOWDOWN * ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks/agent-demo"))
    parser.add_argument("--endpoint", action="store_true")
    options = parser.parse_args()
    started = time.monotonic()
    dsrlhf("pipeline", "--recipe", "agent-demo", "--out", options.out)
    minutes = (time.monotonic() - started) / 60
    print(f"The recipe took {minutes:.1f} minutes.", flush=True)
    folders = [options.out / "ppo"]
    for seed in range(1, options.seeds):
        folders.append(options.out / f"ppo-seed-{seed}")
        dsrlhf(
            "ppo", "--config", folders[0] / "config.yaml", f"trainer.seed={seed}", f"trainer.output_dir={folders[-1]}"
        )
    starts, ends, were_silent = zip(*map(outcome, folders), strict=True)
    is_alike = not options.endpoint or through_the_endpoint(folders, starts, ends)
    return 0 if is_alike and ends[0] - starts[0] >= LEAST_GAIN and all(were_silent) and minutes < MOST_MINUTES else 1


if __name__ == "__main__":
    sys.exit(main())
