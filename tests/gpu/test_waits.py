"""Waits for the device in a micro-batch and in a decoded token, from two runs that differ in the number of those."""

from collections import Counter

import pytest
from transformers import AutoTokenizer

from tests.helpers import layouts, on_gpu, plain, running, tiny

FULL = {"model.lora_rank": 0}
ROWS = 8


def more_waits(ranks, command, few, many, folder):
    """By line. The first run takes what happens once in a process, such as compiling."""
    runs = {"first": many, "few": few, "many": many}
    running.run_jobs(ranks, [running.recorded_job(command, runs[name], folder / name) for name in runs], folder)
    few, many = (Counter(on_gpu.record_of(folder / f"{name}.record")["waits"]) for name in ("few", "many"))
    assert few, "a run that never waits could not log its loss"
    return many - few


@pytest.mark.parametrize(
    ("ranks", "command", "changes", "most"),
    [
        (1, "sft", {"trainer.max_steps": 4}, 0),  # DeepSpeed's timer would wait from step 3 on
        (1, "sft", {"model.add_tokens": "[<new>]", "model.quantization": "nf4"}, 0),
        (1, "train-rm", {"teacher.weight": 0.5}, 0),
        (1, "dpo", {}, 0),
        (1, "kto", {}, 0),
        (1, "ppo", {}, 0),
        (1, "ppo", {"algorithm.adv_estimator": "grpo", "rollout.n": 2, "actor.loss_mode": "gspo"}, 0),
        (2, "ppo", {}, 2),  # ZeRO-3 waits at the end of each backward pass: the actor's and the critic's
        (2, "sft", FULL | {"engine.sequence_parallel_size": 2}, 2),  # and a rank looks which loss tokens it holds
        (1, "sft", FULL, 4),  # on one rank, ZeRO-3 also waits as it fetches weights
    ],
    ids=str,
)
def test_waits_in_a_micro_batch(ranks, command, changes, most, sft, rm, ppo, files, tmp_path):
    settings = {"sft": sft, "ppo": ppo}.get(command, rm) | changes | (layouts.sharded(tmp_path) if ranks == 2 else {})
    prompts = [[tiny.user(tiny.words(3 + row, row))] for row in range(ROWS * ranks)]
    yes, no = [tiny.assistant("yes")], [tiny.assistant("no")]
    rows = {
        "sft": [{"messages": prompt + yes} for prompt in prompts],
        "ppo": [{"prompt": prompt} for prompt in prompts],
    }.get(command, [{"prompt": prompt, "chosen": yes, "rejected": no} for prompt in prompts])
    settings |= {"data.train_files": tiny.write(tmp_path / "rows.parquet", rows)}
    settings |= {"teacher.model": files.reward} if "teacher.weight" in changes else {}
    few, many = (settings | {"engine.micro_batch_size": size} for size in (2, 1))
    waits = more_waits(ranks, command, few, many, tmp_path)
    further_micro_batches = ROWS // 2 * changes.get("engine.sequence_parallel_size", 1)
    assert waits.total() <= most * further_micro_batches, waits


@pytest.mark.parametrize(
    "changes", [{}, {"rollout.top_p": 0.9, "rollout.top_k": 50}, {"rollout.enforce_eager": True}], ids=str
)
def test_decoding_waits_once_in_16_tokens(changes, ppo, tmp_path):
    model = plain.load(path := tiny.save_model(tmp_path / "endless", "phi"))
    model.lm_head.bias.data[AutoTokenizer.from_pretrained(path).convert_tokens_to_ids(tiny.SPECIAL)] = -100
    model.save_pretrained(path)
    settings = ppo | changes | {"model.path": path, "data.train_batch_size": 2}
    short, long = (settings | {"rollout.max_new_tokens": tokens} for tokens in (17, 81))
    waits = more_waits(1, "ppo", short, long, tmp_path)
    assert [running.metrics(tmp_path / run)[0]["response_length/mean"] for run in ("few", "many")] == [17, 81]
    assert waits.total() <= (81 - 17) // 16, waits
