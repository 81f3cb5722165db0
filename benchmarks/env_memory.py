"""The memory of an environment's processes with 512 episodes under way, by what its file imports. Needs Linux."""

import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import metrics_of, random_rows, write_random_model

from dsrlhf.data.tables import write_table

EPISODES = 512
IMPORTS = ("", "import numpy, requests", "import torch")


def watch(samples: list[tuple[int, int]], is_over: threading.Event) -> None:
    """Notes the bytes and the number of the trainer's descendants. A shared page counts once."""
    while not is_over.wait(1):
        sizes = []
        for trainer in psutil.Process().children():
            with suppress(psutil.Error):
                for process in trainer.children(recursive=True):
                    with suppress(psutil.Error):
                        sizes.append(process.memory_full_info().pss)
        samples.append((sum(sizes), len(sizes)))


def main() -> int:
    os.environ["LONGEST_DELAY"] = "1"
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_table(folder / "prompts.parquet", random_rows(write_random_model("tiny", folder / "policy"), 64, 8, 8))
        settings = {
            "model.path": folder / "policy",
            "data.train_files": folder / "prompts.parquet",
            "data.train_batch_size": EPISODES // 8,
            "env.factory": f"{folder}/game.py:SlowGame",
            "env.max_turns": 2,
            "env.concurrency": EPISODES,
            "algorithm.adv_estimator": "grpo",
            "rollout.n": 8,
            "rollout.max_new_tokens": 8,
            "trainer.max_steps": 2,
            "trainer.logger": "console",
            "trainer.report": False,
        }
        for imports in IMPORTS:
            (folder / "game.py").write_text(f"{imports}\n{Path(__file__).with_name('slow_game.py').read_text()}")
            samples: list[tuple[int, int]] = []
            is_over = threading.Event()
            threading.Thread(target=watch, args=(samples, is_over), daemon=True).start()
            seconds = metrics_of("ppo", settings)[-1]["timing_s/gen"]
            is_over.set()
            size, count = max(samples)
            print(
                f"{imports or 'no library'}: {size / 2**20:.0f} MB in {count} processes. Playing takes {seconds:.0f} s."
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
