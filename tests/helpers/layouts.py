"""Runs that differ in how the work is split, and the plain PyTorch run that each must match."""

import json
from functools import cache
from typing import NamedTuple

import pytest

from tests.helpers import plain, plain_ppo, running, tiny

STEPS = 3


class Layout(NamedTuple):
    ranks: int
    lora: int
    budget: int
    checkpointing: bool
    zero: str = "zero3"

    def __str__(self):
        return f"{self.ranks}ranks-lora{self.lora}-{self.budget}tokens-checkpointing{self.checkpointing}-{self.zero}"


# The preset keeps small weights gathered, which is all of a tiny model's. These keep none.
SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
OWN_JSON = {
    "sharded": SHARDED,
    "offload": SHARDED | {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}},
}


def settings_of(command, layout, files, folder):
    zero = layout.zero
    if zero in OWN_JSON:
        zero = folder / f"{zero}.json"
        zero.write_text(json.dumps({"zero_optimization": OWN_JSON[layout.zero], "train_batch_size": "auto"}))
    shared = {
        "model.lora_rank": layout.lora,
        "model.gradient_checkpointing": layout.checkpointing,
        "engine.max_tokens_per_rank": layout.budget,
        "engine.ds_config": zero,
        "engine.dtype": "fp32",
        "data.train_batch_size": 8,
        "data.shuffle": False,
        "trainer.max_steps": STEPS,
        "trainer.logger": "console",
        "trainer.report": False,
        "trainer.output_dir": folder / f"{command}-{layout}",
    }
    if command == "ppo":
        inputs = {"model.path": files.policy, "reward.model": files.reward, "data.train_files": files.prompts}
        return shared | inputs | plain_ppo.SETTINGS | {"data.max_length": 128}
    inputs = (
        (files.policy, files.chats, files.val_chats)
        if command == "sft"
        else (files.reward, files.pairs, files.val_pairs)
    )
    return (
        shared
        | plain.optim_settings()
        | dict(zip(("model.path", "data.train_files", "data.val_files"), inputs, strict=True))
    )


@cache
def truth(command, policy, reward, lora):
    if command == "sft":
        return plain.sft(policy, tiny.CHATS, STEPS, lora)
    if command == "train-rm":
        return plain.reward_model(reward, tiny.PAIRS, STEPS, lora)
    return plain_ppo.ppo(policy, reward, tiny.PROMPTS, lora)


def assert_matches(out, expected):
    if texts := getattr(expected, "texts", None):
        assert [row["response"] for row in running.responses(out)] == texts
    for found, wanted in zip(running.metrics(out), expected.log, strict=True):
        assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=2e-6)
    assert expected.update_error(out / "final") < 1e-4


def sharded(folder):
    """Settings for ZeRO-3 with no weight kept whole."""
    (folder / "sharded.json").write_text(json.dumps({"zero_optimization": SHARDED}))
    return {"engine.ds_config": folder / "sharded.json"}
