"""Scores stored responses to IFEval's 541 prompts with lm-eval's checker, and compares each set with the first.

Usage: python benchmarks/ifeval.py [--data FILE] [--judge N] [--store NAME=FOLDER]... [NAME]...

A NAME is a file benchmarks/results/ifeval/NAME.jsonl.gz, by default all, from `start` on. --store first writes it
from the folder of a `dsrlhf eval`. --judge also has a model that no stage has seen rate the replies to N prompts.
`make ifeval` installs the checker, and runs this.
"""

import argparse
import gzip
import importlib
import json
import random
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "data/instructions"), *map(str, ROOT.glob(".peers/lm-eval-*"))]

import rows  # noqa: E402
from checks import CHECKS  # noqa: E402

from dsrlhf.rewards.hacking import repeated_share  # noqa: E402

STORED = ROOT / "benchmarks/results/ifeval"
JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "Is this a good, relevant and coherent response to the request? Answer Yes or No."
MEAN = "IFEval (the mean of the next four)"
DRAWS = 10_000
Row = dict[str, Any]


def test_prompts(file: Path | None) -> list[Row]:
    if file:
        return [json.loads(line) for line in file.read_bytes().splitlines()]
    from datasets import load_dataset

    return list(load_dataset("google/IFEval", split="train"))


def store(name: str, folder: Path) -> None:
    """The last model's responses, by their prompt's key."""
    table = pq.read_table(folder / "responses.parquet").to_pylist()
    own = [row for row in table if row["model"] == table[-1]["model"]]
    lines = "".join(json.dumps({key: row[key] for key in ("key", "response", "finish_reason")}) + "\n" for row in own)
    STORED.mkdir(parents=True, exist_ok=True)
    (STORED / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))


def stored(name: str, prompts: list[Row]) -> list[Row]:
    lines = gzip.decompress((STORED / f"{name}.jsonl.gz").read_bytes()).splitlines()
    by_key = {row["key"]: row for row in map(json.loads, lines) if row["response"] is not None}
    if len(lines) != len(prompts) or by_key.keys() != {prompt["key"] for prompt in prompts}:
        sys.exit(
            f"{name} must have one response to each of the {len(prompts)} prompts. Evaluate on all, with eval.n=1."
        )
    return [by_key[prompt["key"]] for prompt in prompts]


def checker(module: str) -> ModuleType:
    """One of lm-eval's for IFEval. `lm_eval.tasks` itself would import the packages of all the other benchmarks."""
    lm_eval: Any = importlib.import_module("lm_eval")
    tasks = sys.modules.setdefault("lm_eval.tasks", ModuleType("lm_eval.tasks"))
    tasks.__path__ = [str(Path(lm_eval.__file__).with_name("tasks"))]
    return importlib.import_module(f"lm_eval.tasks.ifeval.{module}")


def checked(prompts: list[Row], replies: list[Row]) -> list[Row]:
    langdetect = importlib.import_module("langdetect")
    process_results = checker("utils").process_results
    # Otherwise a few verdicts change from run to run. The checker draws a letter where a prompt asks for a symbol.
    langdetect.DetectorFactory.seed = 0
    random.seed(0)
    return [process_results(prompt, [reply["response"]]) for prompt, reply in zip(prompts, replies, strict=True)]


def accuracies(prompts: list[Row], verdicts: list[Row], weights: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """In percent, under each row of `weights`, which is [draws, prompts]."""

    def share(level: str, strictness: str, trained: bool | None = None) -> NDArray[np.float64]:
        counted = []
        for prompt, verdict in zip(prompts, verdicts, strict=True):
            passed = np.atleast_1d(verdict[f"{level}_level_{strictness}_acc"])
            if trained is not None:
                passed = passed[[(kind in CHECKS) == trained for kind in prompt["instruction_id_list"]]]
            counted.append((passed.sum(), len(passed)))
        right, asked = (weights @ np.array(counted)).T
        return 100 * right / asked

    four = {
        f"{shown}, {strictness}": share(level, strictness)
        for level, shown in (("prompt", "Prompts"), ("inst", "Constraints"))
        for strictness in ("strict", "loose")
    }
    by_kind = {
        "Trained kinds, strict": share("inst", "strict", True),
        "Unseen kinds, strict": share("inst", "strict", False),
    }
    return {MEAN: np.mean(list(four.values()), 0), **four, **by_kind}


def habits(replies: list[Row], weights: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    words = [re.findall(r"\w+", reply["response"].lower()) for reply in replies]
    measures = {
        "Words in a reply": list(map(len, words)),
        "Distinct words in a reply": [len(set(own)) for own in words],
        "Replies of under 10 words, %": [100 * (len(own) < 10) for own in words],
        "Replies that are half repetition, %": [100 * (repeated_share(own) > 0.5) for own in words],
        "Replies cut at the limit, %": [100 * (reply["finish_reason"] == "length") for reply in replies],
    }
    return {name: weights @ np.array(values) / weights.sum(1) for name, values in measures.items()}


def judged(prompts: list[Row], replies: list[Row]) -> NDArray[np.float64]:
    """The probability of a Yes, in percent. It reads a reply's first 1,200 characters, without markup."""
    import torch
    from quality import loaded, plain
    from transformers import AutoModelForCausalLM

    tokenizer, model = loaded(AutoModelForCausalLM, JUDGE)
    verdicts = [tokenizer.encode(word)[0] for word in ("Yes", "No")]
    scores = []
    for prompt, reply in zip(prompts, replies, strict=True):
        asked = f"Request: {prompt['prompt']}\n\nResponse: {plain(reply['response'])}\n\n{QUESTION}"
        ids = tokenizer.encode(f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n")
        logits = model(torch.tensor([ids]), logits_to_keep=1, use_cache=False).logits[0, 0, verdicts]
        scores.append(100 * float(logits.float().softmax(0)[0]))
    return np.array(scores)


@cache
def recipes_prompts() -> list[Row]:
    """SFT's have the tasks of `questions` and the wordings of `prompts`."""
    return [*rows.questions(), *rows.prompts(), *rows.prompts_to_compare(), *rows.validation()]


def shares_a_run(prompts: list[Row], size: int) -> NDArray[np.bool_]:
    """Of so many words, with any of the recipe's prompts."""

    def runs(text: str) -> set[tuple[str, ...]]:
        words = re.findall(r"\w+", text.lower())
        return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}

    known = set().union(*(runs(row["prompt"]) for row in recipes_prompts()))
    return np.array([not known.isdisjoint(runs(prompt["prompt"])) for prompt in prompts])


def overlap(prompts: list[Row]) -> str:
    ours = recipes_prompts()
    equal = {row[column] for row in ours for column in ("prompt", "task")} & {prompt["prompt"] for prompt in prompts}
    lines = [f"Of the recipe's {len(ours):,} prompts, {len(equal)} are among the test's."]
    for size in (8, 13):
        lines.append(f"{shares_a_run(prompts, size).sum()} test prompts share a run of {size} words with one.")
    return " ".join(lines)


def resampled(count: int) -> NDArray[np.float64]:
    """A bootstrap's weights, after a first row that counts each prompt once."""
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS)
    return np.vstack([np.ones(count), draws])


def cell(values: NDArray[np.float64], first: NDArray[np.float64]) -> str:
    if values is first:
        return f"{values[0]:.1f}"
    low, high = np.percentile((values - first)[1:], [2.5, 97.5])
    return f"{values[0]:.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--data", type=Path, help="IFEval's input_data.jsonl. Default: google/IFEval, from the hub")
    parser.add_argument("--judge", type=int, metavar="N")
    parser.add_argument("--store", action="append", default=[], metavar="NAME=FOLDER")
    options = parser.parse_args()
    for name, _, folder in (entry.partition("=") for entry in options.store):
        store(name, Path(folder))

    others = sorted({file.name.removesuffix(".jsonl.gz") for file in STORED.glob("*.jsonl.gz")} - {"start"})
    options.names = options.names or ["start", *others]
    prompts = test_prompts(options.data)
    weights = resampled(len(prompts))
    unshared = weights * ~shares_a_run(prompts, 8)
    columns = []
    for name in options.names:
        replies = stored(name, prompts)
        verdicts = checked(prompts, replies)
        apart = {"IFEval, on prompts that share no 8 words": accuracies(prompts, verdicts, unshared)[MEAN]}
        columns.append(accuracies(prompts, verdicts, weights) | apart | habits(replies, weights))
        if options.judge:
            some = np.linspace(0, len(prompts) - 1, options.judge).astype(int)
            scores = judged([prompts[index] for index in some], [replies[index] for index in some])
            columns[-1]["Called good by the judge, %"] = resampled(len(some)) @ scores / len(some)

    print(f"In brackets, the 95% CI of the change from {options.names[0]}.\n")
    print("| |", " | ".join(options.names), "|\n|" + " --- |" * (len(columns) + 1))
    for measure, first in columns[0].items():
        print(f"| {measure} |", " | ".join(cell(column[measure], first) for column in columns), "|")
    print(f"\n{overlap(prompts)}")


if __name__ == "__main__":
    main()
