"""The log-prob gap of a trained mixture in bf16, with and without routing replay, on the same responses.

Usage: python benchmarks/routing_replay.py [KEY=VALUE ...]
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import dsrlhf

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SUBJECTS = ("rain", "a lighthouse", "prime numbers", "bread", "a tired robot", "the moon", "chess", "an old map")
SETTINGS = {"model.path": MODEL, "model.lora_experts": False, "engine.dtype": "bf16", "trainer.max_steps": 1}
SETTINGS |= {"rollout.name": "builtin", "rollout.n": 2, "rollout.max_new_tokens": 48, "data.train_batch_size": 8}
SETTINGS |= {"trainer.logger": "console", "trainer.report": False, "trainer.export_merged": False}


def length(completions: list[object]) -> list[int]:
    return [len(str(each)) for each in completions]


def main(overrides: Sequence[str]) -> None:
    rows = [{"prompt": f"Write a story about {subject}."} for subject in SUBJECTS]
    for replays in (False, True):
        with TemporaryDirectory() as folder:
            own = {"rollout.routing_replay": replays, "trainer.output_dir": folder}
            dsrlhf.grpo(SETTINGS | dict(word.split("=", 1) for word in overrides) | own, data=rows, reward=length)
            row = json.loads(Path(folder, "metrics.jsonl").read_text())
        names = [name for name in ("rollout/logprob_gap", "rollout/routing_mismatch") if name in row]
        print(f"Replay {replays}:", *(f"{name} {row[name]:.3g}" for name in names))


if __name__ == "__main__":
    main(sys.argv[1:])
