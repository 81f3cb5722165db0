"""Draws docs/instructions.png from the metrics of the `instructions` recipe's RL runs, in results/instructions/.

Usage: python benchmarks/instructions_curve.py
"""

import gzip
import json
from pathlib import Path

from matplotlib.figure import Figure

from dsrlhf.run.guard.history import INDEPENDENT, History

ROOT = Path(__file__).resolve().parents[1]
RUNS = {"grpo": "GRPO", "ppo": "PPO", "rules": "Rules alone, no KL, no guard"}
PANELS = {"val/reward/function/all": "Validation prompts followed", INDEPENDENT: "Independent reward"}

if __name__ == "__main__":
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for name, label in RUNS.items():
        lines = gzip.decompress((ROOT / f"benchmarks/results/instructions/{name}.jsonl.gz").read_bytes()).splitlines()
        history = History(map(json.loads, lines))
        for axes, (metric, title) in zip(panels, PANELS.items(), strict=True):
            axes.plot(*history.series(metric), marker="o", label=label)
            axes.set(title=title, xlabel="RL steps after SFT")
    panels[-1].legend(frameon=False)
    figure.savefig(ROOT / "docs/instructions.png", dpi=110)
