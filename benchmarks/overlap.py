"""A step's time at a staleness of 0 and of 1, with a real `vllm serve` on one core and the trainer on another.

    python benchmarks/overlap.py [--vllm .venv-vllm/bin/vllm] [--slow-tools]

The update gets as many epochs as make it about as long as generation. With --slow-tools, generation is mostly waiting.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from harness import metrics_of, random_rows, write_random_model

from dsrlhf.data.tables import write_table

LEAST_SPEEDUP = 1.6
STEPS, TRIAL_STEPS = 8, 6
SERVER = (
    "--logprobs-mode processed_logprobs --enable-lora --max-lora-rank 8 --enforce-eager --host 127.0.0.1 "
    f"--dtype float32 --max-model-len 512 --kv-cache-memory-bytes {2**30} --no-enable-chunked-prefill"
)


@contextmanager
def serving(vllm: Path, model: Path, core: int) -> Iterator[str]:
    """The build for CPUs, as `make test-vllm` installs it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder = model.parent
    (folder / "vllm.dist-info").mkdir()  # its command looks its version up under the makers' name
    (folder / "vllm.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "TORCHDYNAMO_DISABLE": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command = ["taskset", "-c", str(core), str(vllm), "serve", str(model), "--port", str(port), *SERVER.split()]
    log = folder / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=os.environ | environment | {"PYTHONPATH": str(folder)}, stdout=output, stderr=output
        ) as server,
    ):
        try:
            while "startup complete" not in log.read_text():
                if server.poll() is not None:
                    sys.exit(log.read_text()[-3000:])
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def means(settings: dict[str, Any]) -> dict[str, float]:
    """Without the first two steps, which fill the pipeline, and the last, which has nothing to overlap with."""
    steady = metrics_of("ppo", settings)[2:-1]
    return {
        name.removeprefix("timing_s/"): fmean(row[name] for row in steady) for name in steady[-1] if "timing" in name
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, default=Path(".venv-vllm/bin/vllm"))
    parser.add_argument("--slow-tools", action="store_true")
    options = parser.parse_args()
    own_core, servers_core = sorted(os.sched_getaffinity(0))[:2]
    os.environ.update(OMP_NUM_THREADS="1", LONGEST_DELAY="3")
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_table(folder / "prompts.parquet", random_rows(write_random_model("small", folder / "policy"), 64, 16, 8))
        with serving(options.vllm.absolute(), folder / "policy", servers_core) as url:
            os.sched_setaffinity(0, {own_core})
            settings: dict[str, Any] = {
                "model.path": folder / "policy",
                "model.lora_rank": 8,
                "data.train_files": folder / "prompts.parquet",
                "data.train_batch_size": 4,
                "data.max_length": 512,
                "algorithm.adv_estimator": "grpo",
                "rollout.name": "vllm-server",
                "rollout.url": url,
                "rollout.n": 4,
                "engine.dtype": "fp32",
                "guard.enabled": False,
                "trainer.logger": "console",
                "trainer.report": False,
            }
            if options.slow_tools:
                game = f"{Path(__file__).with_name('slow_game.py')}:SlowGame"
                settings |= {"env.factory": game, "env.max_turns": 3, "rollout.max_new_tokens": 16}
            else:
                settings |= {"reward.rule": "length_penalty", "rollout.max_new_tokens": 256}
            trial = means(settings | {"actor.ppo_epochs": 2, "trainer.max_steps": TRIAL_STEPS})
            passes = trial["old_log_prob"] + trial["ref"]
            epochs = max(round((trial["gen"] - passes) / (trial["update_actor"] / 2)), 1)
            settings |= {"actor.ppo_epochs": epochs, "trainer.max_steps": STEPS}
            in_turns, ahead = (means(settings | {"rollout.max_staleness": staleness}) for staleness in (0, 1))
    print(f"With {epochs} epoch(s), in seconds:")
    for name, timings in (("In turns", in_turns), ("A staleness of 1", ahead)):
        print(f"  {name}: {', '.join(f'{phase} {seconds:.2f}' for phase, seconds in timings.items())}")
    speedup = in_turns["step"] / ahead["step"]
    print(f"A step is {speedup:.2f} times as fast.")
    return 0 if speedup >= LEAST_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
