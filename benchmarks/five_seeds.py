"""Whether a faster way to train learns as much: GRPO's final score over five seeds, on toy tasks and a tiny model.

Plain transformers samples what each run leaves behind, on prompts that no run has seen. It downloads nothing, and exits
with 1 if a case scores less than its baseline by more than the noise.
"""

import argparse
import math
import random
import sys
from pathlib import Path
from statistics import fmean, stdev, variance
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple

import guard_task
import uneven_task
from toy import replies, run, write_random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from dsrlhf.data.tables import write_table
from dsrlhf.run.journal import Journal

SEEDS = 5
T_AT_95_PERCENT = 2.31  # with 8 degrees of freedom
KL_LOSS = {"actor.kl_loss_coef": 0.001}
NO_KL = {"actor.use_kl_loss": False}


class Study(NamedTuple):
    task: ModuleType
    new_tokens: int
    cases: dict[str, dict[str, Any]]  # the first is the baseline


STUDIES = {
    "short": Study(
        guard_task,
        16,
        {
            "No KL": NO_KL,
            "KL loss": KL_LOSS,
            "Staleness 1": NO_KL | {"rollout.max_staleness": 1},
            "Staleness 4": NO_KL | {"rollout.max_staleness": 4},
        },
    ),
    "uneven": Study(
        uneven_task,
        40,
        {"No KL": NO_KL, "KL loss": KL_LOSS, "Partial rollouts": NO_KL | {"rollout.partial_tokens": 12}},
    ),
}


def fine_tune(task: ModuleType, folder: Path) -> None:
    write_random_model(folder / "base", guard_task.WORDS, seed=0)
    chance = random.Random(0)
    rows = []
    for prompt in guard_task.split_prompts()[0] * 4:
        reply = {"role": "assistant", "content": task.demonstration(prompt, chance)}
        rows.append({"prompt": prompt, "messages": [{"role": "user", "content": prompt}, reply]})
    write_table(folder / "train.parquet", rows)
    settings = {"model.path": folder / "base", "data.train_files": folder / "train.parquet", "trainer.save_freq": 0}
    run("sft", folder / "sft", settings | {"optim.lr": 3e-3, "trainer.max_steps": 256})


def grpo_settings(study: Study, folder: Path) -> dict[str, Any]:
    return {
        "model.path": folder / "sft/final",
        "data.train_files": folder / "train.parquet",
        "data.train_batch_size": 8,
        "reward.function": f"{study.task.__file__}:true_score",
        "algorithm.adv_estimator": "grpo",
        "rollout.n": 8,
        "rollout.max_new_tokens": study.new_tokens,
        "actor.optim.lr": 3e-4,
        "trainer.max_steps": 40,
        "trainer.save_freq": 0,
    }


def held_out_score(study: Study, folder: Path) -> float:
    prompts = guard_task.split_prompts()[2] * 4
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return fmean(study.task.true_score(prompts, replies(model, tokenizer, prompts, study.new_tokens)))


def learns_as_much(study: Study, folder: Path, dtype: str) -> bool:
    fine_tune(study.task, folder)
    print(f"{study.task.__name__}: {held_out_score(study, folder / 'sft/final'):.3f} after SFT")
    baseline: list[float] = []
    all_do = True
    for number, (name, changes) in enumerate(study.cases.items()):
        scores, actions, lags, kls = [], [], [], []
        for seed in range(SEEDS):
            out = folder / f"run-{number}-{seed}"
            run("ppo", out, grpo_settings(study, folder) | changes | {"trainer.seed": seed, "engine.dtype": dtype})
            scores.append(held_out_score(study, out / "final"))
            journal = Journal(out)
            actions += [event.rule for event in journal.events() if event.action != "warn"]
            rows = [row for row in journal.rows_up_to(10**6) if "rollout/staleness" in row]
            lags += [row["rollout/staleness"] for row in rows]
            kls.append(rows[-1]["kl/per_sequence"])
        line = f"  {name}: {fmean(scores):.3f} ± {stdev(scores):.3f} (SD)"
        if baseline:
            difference = fmean(scores) - fmean(baseline)
            margin = T_AT_95_PERCENT * math.sqrt((variance(scores) + variance(baseline)) / SEEDS)
            line += f", {difference:+.3f} ± {margin:.3f} (95% CI)"
            all_do &= difference >= -margin
        baseline = baseline or scores
        print(f"{line}. Staleness {fmean(lags):.1f}, KL {fmean(kls):.2f}. Guard: {actions or 'no action'}", flush=True)
    return all_do


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32", help="of the GRPO runs")
    options, results = parser.parse_args(), []
    for name in options.studies:
        with TemporaryDirectory() as scratch:
            results.append(learns_as_much(STUDIES[name], Path(scratch), options.dtype))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
