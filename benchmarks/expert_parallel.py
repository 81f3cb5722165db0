"""Expert parallelism beside plain ZeRO-3 on a random mixture of 64 experts: a step's bytes and peak memory, as
`dsrlhf plan` gives them and as measured. It exits with 1 if either is over 15% off.

Usage: deepspeed --num_gpus 4 --no_local_rank benchmarks/expert_parallel.py [KEY=VALUE ...]
"""

import gc
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from plan_accuracy import LENGTH, NEW_TOKENS, TOLERANCE, write_rows
from tensor_memory import peaks_by_phase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM

from dsrlhf.config.loading import load_settings
from dsrlhf.config.stages import STAGES
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.launch import start
from dsrlhf.engine.memory import free_bytes
from dsrlhf.memory.estimate import Machine, estimate
from dsrlhf.run.console import Console
from dsrlhf.train.dispatch import run_stage

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 256, "moe_intermediate_size": 96, "num_hidden_layers": 6, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 2, "num_experts": 64, "num_experts_per_tok": 4}
# The preset's buffers would hold this whole model. These are to it what the preset's are to one of 30B.
ZERO = {"reduce_bucket_size": 100_000, "stage3_prefetch_bucket_size": 100_000, "stage3_max_reuse_distance": 1_000_000}
ZERO |= {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": 100}
ZERO |= {"stage3_max_live_parameters": 1_000_000}
GRPO = [
    "algorithm.adv_estimator=grpo",
    "rollout.n=2",
    "reward.function={folder}/reward.py:score",
    "rollout.name=builtin",
]
CASES = {
    "sft, full": ("sft", ["model.lora_rank=0"]),
    "sft, LoRA on experts too": ("sft", ["model.lora_rank=8", "model.lora_experts=true"]),
    "grpo, full": ("ppo", ["model.lora_rank=0", *GRPO, f"rollout.max_new_tokens={NEW_TOKENS}"]),
}


class SentBytes(TorchDispatchMode):
    """Of every collective that this rank calls: what a ring sends, as NCCL's does. Gloo's reduce-scatter sends more."""

    total = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            others = 1 - 1 / group.size()
            first = sum(tensor.nbytes for tensor in tree_leaves(args[0]) if isinstance(tensor, torch.Tensor))
            if "alltoall" in func.name():
                rows, splits = args[1], args[4]
                self.total += rows.nbytes * (1 - splits[group.rank()] / max(len(rows), 1) if splits else others)
            elif "reduce_scatter" in func.name():
                self.total += first * group.size() * others
            else:
                self.total += first * others * (2 if "allreduce" in func.name() else 1)
        return func(*args, **kwargs or {})


def save_mixture(folder: Path) -> None:
    """With the tokenizer's first 2,000 tokens, so that the experts make up most of it, as in a large one."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER).train_new_from_iterator(["one two red the Count."] * 9, 2000)
    torch.manual_seed(0)
    config = Qwen3MoeConfig(vocab_size=2000, eos_token_id=tokenizer.eos_token_id, **SIZES)
    Qwen3MoeForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "zero.json").write_text(json.dumps({"zero_optimization": ZERO}))
    (folder / "reward.py").write_text(
        "def score(completions, **_):\n    return [len(str(each)) for each in completions]\n"
    )
    write_rows(str(folder / "model"), folder)


def measure(stage: str, words: list[str]) -> dict[str, float]:
    """Memory is the largest rank's, and bytes are the mean rank's in the last of three steps."""
    world = start(10)
    settings = load_settings(STAGES[stage], None, words)
    plan = estimate(settings, Machine(world.size, free_bytes(world.device), world.device.type))
    sent, update, marks = SentBytes(), Engine.update, []

    def marked(*args: Any, **kwargs: Any) -> Any:
        result = update(*args, **kwargs)
        marks.append((sent.total, psutil.net_io_counters(pernic=True)["lo"].bytes_sent))
        return result

    gc.collect()
    with patch.object(Engine, "update", marked), sent, peaks_by_phase() as peaks:
        run_stage(settings, Console(enabled=False))
    return {
        "planned peak": max(plan.phases.values()),
        "peak": max(world.gather(max(peaks[phase] for phase in plan.phases))),
        "planned sent": plan.traffic.total,
        "sent": sum(world.gather(marks[-1][0] - marks[-2][0])) / world.size,
        "on loopback": (marks[-1][1] - marks[-2][1]) / world.size,
    }


def main(overrides: Sequence[str]) -> None:
    world, worst = start(10), 0.0
    with TemporaryDirectory() as scratch:
        folder = Path(world.on_main(lambda: scratch))
        world.on_main(lambda: save_mixture(folder))
        shared = [f"model.path={folder}/model", f"engine.ds_config={folder}/zero.json", f"data.max_length={LENGTH}"]
        shared += ["data.train_batch_size=4", "trainer.max_steps=3", "trainer.logger=console", "trainer.report=false"]
        shared += [
            "model.gradient_checkpointing=true",
            f"engine.dtype={'bf16' if torch.cuda.is_available() else 'fp32'}",
        ]
        for name, (stage, own) in CASES.items():
            for size in (size for size in (1, 2, 4, 8) if world.size % size == 0):
                words = [
                    *shared,
                    *(word.format(folder=folder) for word in own),
                    *overrides,
                    f"engine.expert_parallel_size={size}",
                ]
                words += [f"data.train_files={folder}/{stage}.parquet", f"trainer.output_dir={folder / name}-{size}"]
                found = measure(stage, words)
                worst = max(worst, *(abs(found[f"planned {what}"] / found[what] - 1) for what in ("peak", "sent")))
                if world.is_main:
                    figures = ", ".join(f"{what} {size / 1e6:.1f}" for what, size in found.items())
                    print(f"{name}, groups of {size}, in MB: {figures}", flush=True)
        world.gather(None)  # rank 0's folder is about to go
    if world.is_main:
        print(f"On {world.size} x {world.device.type}. Largest error: {worst:.1%}")
        sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main(sys.argv[1:])
