"""Every GPU test and benchmark, in parts of under 8 minutes, the most telling first. It needs no network.

It goes on after a failure, rewrites its file of results after each part, and exits with 1 if any part failed.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil
import torch

ROOT = Path(__file__).parents[1]
SECONDS = 460  # for a part
MISSED = "A target is missed."  # what a benchmark then prints last
_KEPT_CHARACTERS = 8000  # of the end of its output


class Part(NamedTuple):
    words: str  # Python's arguments
    tiny: str = ""  # further ones, with --tiny
    needs: str = ""  # vllm, or trl
    is_benchmark: bool = False


def tests(paths: str, needs: str = "") -> Part:
    return Part(f"-m pytest -q -rfEs --tb=short {paths}", needs=needs)


def target(job: str, needs: str = "") -> Part:
    return Part(f"benchmarks/gpu_targets.py {job}", "--tiny", needs, is_benchmark=True)


def beside_trl(options: str) -> Part:
    return Part(f"benchmarks/peers.py --rounds 1 {options}", "--shape tiny", "trl", is_benchmark=True)


PARTS = {
    "doctor": Part("-m dsrlhf doctor rollout.name=builtin"),
    "cuda": tests("tests/gpu/test_kernels.py tests/gpu/test_fallbacks.py tests/gpu/test_memory.py"),
    "7b-sft": target("sft"),
    "doctor-vllm": Part("-m dsrlhf doctor rollout.name=vllm", needs="vllm"),
    "7b-generation": target("builtin"),
    "7b-generation-vllm": target("vllm", "vllm"),
    "7b-long-row": target("long-row"),
    "7b-ppo": beside_trl(
        "--shape 7b --cases ppo --micro-batch 4 --steps 3 --set engine.max_tokens_per_rank=2560 rollout.name=builtin"
    ),
    "stages": tests("tests/gpu/test_stages.py tests/gpu/test_users_code.py tests/gpu/test_eval_commands.py"),
    "waits": tests("tests/gpu/test_waits.py tests/gpu/test_launch.py tests/gpu/test_rounding.py"),
    "parity": tests("tests/train/test_parity.py"),
    "memory": tests("tests/engine tests/memory"),
    "vllm": tests("tests/vllm/test_lifetime.py tests/vllm/test_in_process.py", "vllm"),
    "vllm-server": tests("tests/vllm/test_server.py", "vllm"),
    "samplers": tests("tests/sampling tests/eval/test_eval.py"),
    "recovery": tests("tests/run/test_resume.py tests/run/guard/test_live.py"),
    "algorithms": tests("tests/train/test_variants.py"),
    "layouts": tests("tests/scale/test_layouts.py"),
    "nodes": tests("tests/scale/test_nodes.py"),
    "0.5b-supervised": beside_trl("--shape 0.5b --cases sft train-rm --micro-batch 64 --steps 4"),
    "0.5b-ppo": beside_trl("--shape 0.5b --cases ppo --micro-batch 32 --steps 4"),
    "0.5b-grpo": beside_trl("--shape 0.5b --cases grpo --micro-batch 64 --steps 4"),
    "0.5b-workloads": beside_trl("--shape 0.5b --cases long-prompt equal-groups episodes long-tail"),
}


def missing(needs: str) -> str:
    if needs == "vllm" and not importlib.util.find_spec("vllm"):
        return "vLLM is not installed"
    if needs == "trl" and not all((ROOT / ".peers" / f"trl-{version}").is_dir() for version in ("1.12.0", "1.21.0")):
        return "TRL is not in .peers/; `make peers` puts it there"
    return ""


def run(words: list[str], seconds: float = SECONDS) -> tuple[str, str]:
    """How Python with these arguments ended, and its output."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(
            [sys.executable, *words], cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            outcome = "timed out"
            for each in (*process.children(recursive=True), process):  # or ranks would keep the next part's GPU
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        return outcome, log.read()[-_KEPT_CHARACTERS:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="NAME", help=", ".join(PARTS))
    parser.add_argument("--benchmarks", action="store_true", help="and no tests")
    parser.add_argument("--tiny", action="store_true", help="try the parts on tiny models, on a CPU too")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-checks.txt"))
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU here. With --tiny the parts run on the CPU.")
    device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "a CPU"
    summary = [f"On {device}, with torch {torch.__version__}{', at a tiny size' if options.tiny else ''}"]
    details = []
    has_failed = False
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in [name for name in options.parts if PARTS[name].is_benchmark or not options.benchmarks]:
        part, started = PARTS[name], time.monotonic()
        words = f"{part.words} {part.tiny if options.tiny else ''}".split()
        if reason := missing(part.needs):
            outcome = f"skipped, as {reason}"
        else:
            outcome, output = run(words)
            if MISSED in output:
                outcome = "missed its target"
            has_failed |= outcome != "passed"
            details.append(f"\n=== {name}: python {' '.join(words)}\n{output}")
        summary.append(f"{name:<20}{time.monotonic() - started:4.0f} s  {outcome}")
        print(summary[-1], flush=True)
        options.out.write_text("\n".join(summary + details))
    print(f"Results: {options.out}")
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
