"""The log-prob gap in bf16 with and without routing replay, on the random mixture of expert_parallel.py.

Usage: python benchmarks/routing_replay.py [KEY=VALUE ...]
"""

import json
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from expert_parallel import GRPO, save_mixture

from dsrlhf.config.loading import load_settings
from dsrlhf.config.stages import STAGES
from dsrlhf.run.console import Console
from dsrlhf.train.dispatch import run_stage

with TemporaryDirectory() as scratch:
    folder = Path(scratch)
    save_mixture(folder)
    shared = [f"model.path={folder}/model", f"data.train_files={folder}/ppo.parquet", "data.train_batch_size=4"]
    shared += [word.format(folder=folder) for word in GRPO]
    shared += ["rollout.max_new_tokens=64", "engine.dtype=bf16", "model.lora_experts=false", "trainer.max_steps=3"]
    shared += ["trainer.logger=console", "trainer.report=false", *sys.argv[1:]]
    for replays in ("false", "true"):
        words = [*shared, f"rollout.routing_replay={replays}", f"trainer.output_dir={folder / replays}"]
        run_stage(load_settings(STAGES["ppo"], None, words), Console(enabled=False))
        rows = [json.loads(line) for line in (folder / replays / "metrics.jsonl").read_text().splitlines()]
        names = [name for name in ("rollout/logprob_gap", "rollout/routing_mismatch") if name in rows[0]]
        print(f"Replay {replays}:", *(f"{name} {fmean(row[name] for row in rows):.2g}" for name in names))
