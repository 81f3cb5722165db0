"""dsrlhf and TRL in alternation, on the same tokens, weights, precision, LoRA rank and gradient checkpointing.

Every step takes the same batch, but new images. A run's first step warms up and is not timed. A missed target exits 1.
A job's floor is the time of the matrix products that no correct method can avoid, at the machine's best rate.
"""

import argparse
import json
import runpy
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import gcd
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow.parquet as pq
import torch
from datasets import Dataset
from floor import Passes, Work, floor_flops, tower_flops
from gpu_checks import MISSED
from harness import SHAPES, profile_of, random_rows, row_of, train_reward_model, write_pretrained, write_random_model
from peer_job import HERE, WORKLOADS, Job, Result
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from workloads import LONG_PROMPT, TAIL_EVERY, TAIL_FACTOR

from dsrlhf.data.tables import write_table
from dsrlhf.engine.flops import peak_flops

ON_GPU = torch.cuda.is_available()
# A GPU gets larger batches, and longer texts if they are random.
BATCHES, WORDS = (8, 128) if ON_GPU else (1, 32)
OVER_FLOOR = 1.5  # the target for every job


class Case(NamedTuple):
    label: str
    rows: int
    target: float | None  # times TRL's speed
    micro_batch: int  # TRL's fastest on a CPU
    passes: Passes
    group: int = 1
    new_tokens: int = WORDS


_GRPO = Passes(sampling=1, policy_updates=1)
CASES = {
    "sft": Case("SFT", 8 * BATCHES, 1.6, 1, Passes(policy_updates=1)),
    "train-rm": Case("Reward model", 4 * BATCHES, 1.5, 1, Passes(scorer_updates=1)),
    "ppo": Case("PPO", 8 * BATCHES, 2 if ON_GPU else 2.2, 2, Passes(2, 1, 1, 1)),
    "grpo": Case("GRPO, 8 responses a prompt", 2 * BATCHES, 2.2, 2, Passes(2, 1, 1), group=8),
    "long-prompt": Case("A long prompt", BATCHES, 4, 1, _GRPO, group=8),
    "equal-groups": Case("Half of the groups equal", 4 * BATCHES, None, 2, _GRPO._replace(policy_updates=0.5), group=4),
    "episodes": Case("Episodes of 8 turns", BATCHES, 4, 1, _GRPO, group=4, new_tokens=WORDS // 2),
    "long-tail": Case("A long tail", 4 * BATCHES, None, 2, _GRPO, group=4, new_tokens=TAIL_FACTOR * WORDS // 2),
    "images": Case("GRPO with images", 2 * BATCHES, 3, 1, _GRPO, group=8),
}


def gsm8k_rows(data: Path, count: int) -> list[dict[str, Any]]:
    with data.open(encoding="utf-8-sig") as lines:
        problems = [json.loads(line) for line in islice(lines, 2 * count)]
    pairs = zip(problems[:count], problems[count:], strict=True)
    return [row_of(problem["question"], problem["answer"], other["answer"]) for problem, other in pairs]


def write_inputs(options: argparse.Namespace, folder: Path, dtype: str) -> None:
    """As in a pipeline, the reward model is an adapter that was trained on the policy and merged."""
    count = CASES["sft"].rows
    if options.shape:
        rows = random_rows(write_random_model(options.shape, folder / "policy"), count, WORDS, WORDS)
        (folder / "endless").symlink_to("policy")  # random weights seldom choose the end token
    else:
        write_pretrained(options.model, folder / "policy")
        write_pretrained(options.model, folder / "endless", never_stops=True)
        rows = gsm8k_rows(options.data, count)
    for name, case in CASES.items():
        if name == "images":
            continue
        own = rows[: case.rows]
        if name == "long-prompt":
            tokenizer = AutoTokenizer.from_pretrained(folder / "policy")
            own = [with_long_prompt(rows[first:] + rows[:first], tokenizer) for first in range(case.rows)]
        if name in WORKLOADS:
            own = [{"prompt": row["prompt"], "teaches": index % 2 == 0} for index, row in enumerate(own)]
        write_table(folder / f"{name}.parquet", own)
    if not set(options.cases) <= {"sft", *WORKLOADS}:
        train_reward_model(folder, {"data.train_files": folder / "grpo.parquet", "engine.dtype": dtype})


def write_images(model: str, folder: Path, count: int) -> None:
    """A model that takes an image as one tile, and as many drawn pictures."""
    AutoModelForImageTextToText.from_pretrained(model).save_pretrained(folder / "seeing")
    AutoProcessor.from_pretrained(model, do_image_splitting=False).save_pretrained(folder / "seeing")
    drawn = runpy.run_path(str(HERE.parent / "data/vision-demo/counting.py"))["rows"](count, "benchmark")
    prompt = [{"role": "user", "content": "Describe this picture in detail."}]
    Dataset.from_list([{"prompt": prompt, "image": row["image"]} for row in drawn]).to_parquet(
        folder / "images.parquet"
    )


def with_long_prompt(rows: list[dict[str, Any]], tokenizer: Any) -> dict[str, Any]:
    """Worked examples, up to that length with the template."""
    examples = " ".join(message["content"] for row in rows * 8 for message in row["messages"])
    around = len(tokenizer.apply_chat_template([{"role": "user", "content": "x"}])["input_ids"]) - 1
    return row_of(tokenizer.decode(tokenizer(examples)["input_ids"][: LONG_PROMPT - around]), "", "")


def flops_with_images(job: Job, step: dict[str, float]) -> float:
    case, config = CASES[job.case], AutoConfig.from_pretrained(Path(job.folder, "seeing"))
    tokens, sampled = step["perf/total_num_tokens"], step["response_length/mean"] * case.rows * case.group
    work = Work([round((tokens - sampled) / case.rows / case.group)] * case.rows, case.group, tokens, sampled)
    return floor_flops(config.text_config, job.rank, work, case.passes) + case.rows * tower_flops(config.vision_config)


def floor_seconds(job: Job, step: dict[str, float], rate: float) -> float:
    folder, case = Path(job.folder), CASES[job.case]
    if job.case == "images":
        return flops_with_images(job, step) / (rate * 1e12)
    tokenizer = AutoTokenizer.from_pretrained(folder / "policy")
    rows = pq.read_table(folder / f"{job.case}.parquet").to_pylist()
    prompts = [len(tokenizer.apply_chat_template(row["prompt"])["input_ids"]) for row in rows]
    copies = 2 if job.case == "train-rm" else case.group
    tokens = step["perf/total_num_tokens"]
    if job.case == "long-tail":  # steps differ, so this takes the mean batch
        sampled = case.new_tokens * (1 / TAIL_FACTOR + (1 - 1 / TAIL_FACTOR) / TAIL_EVERY) * len(rows) * copies
        tokens = copies * sum(prompts) + sampled
    else:
        sampled = step["response_length/mean"] * len(rows) * copies if job.samples else tokens - sum(prompts)
    config = AutoConfig.from_pretrained(folder / "policy")
    return floor_flops(config, job.rank, Work(prompts, copies, tokens, sampled), case.passes) / (rate * 1e12)


def matrix_rate(dtype: torch.dtype) -> float:
    """TFLOP/s, at its best."""
    size, device = (8192, "cuda") if ON_GPU else (1024, "cpu")
    square, times = torch.randn(size, size, device=device).to(dtype), list[float]()
    while sum(times) < 4:
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times) / 1e12


def report(job: Job, rounds: Sequence[tuple[Result, Result]], rate: float, shape: str | None) -> bool:
    """Whether the targets are met."""
    case, ratios = CASES[job.case], [theirs.seconds / ours.seconds for ours, theirs in rounds]
    target = f"; target {case.target}x" if case.target else ""
    print(f"{case.label}: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}){target}")
    steps = [ours.last_step for ours, _ in rounds if ours.last_step]
    figures, peaks = {name: median(step[name] for step in steps) for name in steps[0]}, []
    for who, runs in zip(("dsrlhf", f"TRL {job.trl_version}"), zip(*rounds, strict=True), strict=True):
        seconds = median(run.seconds for run in runs)
        peaks.append(median(run.gib for run in runs))
        value = fmean(fmean(run.values) if job.samples else run.values[-1] for run in runs)
        speed = f"{seconds:.1f} s a step, {figures['perf/total_num_tokens'] / seconds:.0f} tokens/s"
        print(f"  {who:<11}{speed}, {peaks[-1]:.2f} GiB, {'mean reward' if job.samples else 'last loss'} {value:.3f}")
    phases = (f"{name.partition('/')[2]} {value:.1f}" for name, value in figures.items() if name.startswith("timing"))
    print(f"  dsrlhf's seconds: {', '.join(phases)}")
    share, met = figures[f"perf/mfu/{'actor' if job.samples else 'model'}"], median(ratios) >= (case.target or 0)
    floor = floor_seconds(job, figures, rate)
    over = median(ours.seconds for ours, _ in rounds) / floor
    print(f"  The floor is {floor:.1f} s, and dsrlhf takes {over:.2f} times that; target {OVER_FLOOR}")
    met &= over <= OVER_FLOOR
    print(f"  Its update runs at {share:.0%} of the matrix-product rate", flush=True)
    if ON_GPU and (peak := peak_flops(torch.cuda.get_device_name(), torch.bfloat16)):
        print(f"  That is an MFU of {share * rate * 1e12 / peak:.0%}")
    if job.case == "ppo":
        limit = 40e9 / 2**30 if shape == "7b" else peaks[1] / 2
        print(f"  Memory: {peaks[0] / peaks[1]:.0%} of TRL's; target {limit:.2f} GiB", flush=True)
        met &= peaks[0] <= limit
    return met


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--image-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--shape", choices=SHAPES, help="a random model and random text, in place of those two")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, choices=range(2, 100), metavar="N")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--checkpointing", action="store_true", help="on both sides")
    parser.add_argument("--micro-batch", type=int, nargs="+", help="TRL's; the fastest of several counts")
    parser.add_argument("--profile", action="store_true", help="say where the time goes in dsrlhf, and compare nothing")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for dsrlhf")
    options, met = parser.parse_args(), True
    if options.shape:  # those are models of text
        options.cases = [name for name in options.cases if name != "images"]
    has_text = options.cases != ["images"]
    if has_text and bool(options.data) == bool(options.shape):
        parser.error("name GSM8K's train.jsonl (make bench DATA=FILE), or choose a --shape.")
    rate, dtype = max((matrix_rate(torch.float32), "fp32"), (matrix_rate(torch.bfloat16), "bf16"))
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    model = (options.shape or options.model) if has_text else options.image_model
    print(f"{model}, {dtype}, {device}, matrix products at {1000 * rate:.0f} GFLOP/s")
    more = dict(word.split("=", 1) for word in options.set) | {"engine.peak_tflops": rate}
    with TemporaryDirectory() as scratch:
        if has_text:
            write_inputs(options, Path(scratch), dtype)
        if "images" in options.cases:
            write_images(options.image_model, Path(scratch), CASES["images"].rows * options.steps)
        for name in options.cases:
            case, rounds = CASES[name], []
            # TRL takes the whole batch only if its micro-batch divides it.
            sizes = {gcd(size, case.rows * case.group) for size in options.micro_batch or [case.micro_batch * BATCHES]}
            jobs = [
                Job(name, scratch, dtype, options.steps, size, case.new_tokens, case.group, options.checkpointing)
                for size in sorted(sizes)
            ]
            if options.profile:
                step = replace(jobs[0], steps=2).by_dsrlhf(more, profile=True).last_step or {}
                print(f"{case.label}: {profile_of(step)}")
                continue
            for _ in range(options.rounds):
                ours, theirs = jobs[0].by_dsrlhf(more), {job: job.by_trl() for job in jobs}
                if len(jobs) > 1:
                    print(
                        "TRL by micro-batch:", *(f"{j.micro_batch}: {run.seconds:.1f} s" for j, run in theirs.items())
                    )
                jobs = [min(theirs, key=lambda job: theirs[job].seconds)]
                rounds.append((ours, theirs[jobs[0]]))
            met &= report(jobs[0], rounds, rate, options.shape)
    return None if met else MISSED


if __name__ == "__main__":
    sys.exit(main())
