"""Scripted replies through verl's own agent loops and reward managers, and through `dsrlhf verl ppo`."""

import asyncio
import json
import re
import runpy
from collections import Counter
from types import SimpleNamespace

import torch
from omegaconf import OmegaConf
from transformers import AutoConfig, AutoTokenizer

from dsrlhf.compat.verl.hydra_syntax import read_command_line
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.generator import Generator
from dsrlhf.sampling.sampler import Completion
from tests.helpers import faults, real_verl, running

A = "actor_rollout_ref."
M = f"{A}rollout.multi_turn."
# verl's, written out apart from the table's.
DEFAULTS = {
    f"{M}max_user_turns": None,
    f"{M}max_assistant_turns": None,
    f"{M}max_parallel_calls": 1,
    f"{M}max_tool_response_length": 256,
    f"{M}tool_response_truncate_side": "middle",
    f"{M}format": "hermes",
    f"{M}tool_config_path": None,
    f"{M}function_tool_path": None,
    f"{A}rollout.agent.default_agent_loop": "single_turn_agent",
    f"{A}rollout.full_determinism": False,
    f"{A}rollout.prompt_length": "${data.max_prompt_length}",
    f"{A}rollout.response_length": "${data.max_response_length}",
    "reward.reward_manager.name": "naive",
    "reward.custom_reward_function.path": None,
}


class Script:
    """The replies to each prompt, which says `task N`. Each ends with the template's stop token."""

    def __init__(self, tokenizer, replies):
        self._tokenizer, self._replies, self._turns = tokenizer, replies, Counter()

    def reply(self, context, limit):
        task = int(re.search(r"task (\d+)", self._tokenizer.decode(context))[1])
        self._turns[task] += 1
        return self._tokenizer.encode(self._replies[task][self._turns[task] - 1] + "<|im_end|>")[:limit]


def played_here(words, replies, monkeypatch):
    """For each row, in order: its ids, which of them train, and its reward with any penalty on length."""
    tokenizer = AutoTokenizer.from_pretrained(read_command_line(words)[f"{A}model.path"])
    script = Script(tokenizer, replies)

    def generate(self, requests):
        replies = [script.reply(request.prompt, request.limit(self.limits.reply)) for request in requests]
        stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
        return [Completion(ids, [-5.0] * len(ids), "stop" if ids[-1] == stop else "length") for ids in replies]

    monkeypatch.setattr(Generator, "generate", generate)
    monkeypatch.setattr(BuiltinSampler, "admits_requests", False)
    # With one response to a prompt, GRPO's advantage is the reward.
    steady = "algorithm.adv_estimator=grpo data.shuffle=False rollout.max_logprob_gap=99 trainer.total_training_steps=1"
    with faults.experiences() as seen:
        result = running.invoke("verl", "ppo", *words, *steady.split(), f"data.train_batch_size={len(replies)}")
    assert result.exit_code == 0, result.output
    (experience,) = seen
    pairs = zip(
        experience.rollout.sequences,
        experience.rollout.by_episode.padded(experience.advantages)[:, 0].tolist(),
        strict=True,
    )
    return [(tokens.ids.tolist(), tokens.loss_mask.tolist(), reward) for tokens, reward in pairs]


def played_by_verl(words, replies, rows):
    config = OmegaConf.create()
    for key, value in (DEFAULTS | read_command_line(words)).items():
        OmegaConf.update(config, key, value)
    with real_verl.imported() as load:
        return asyncio.run(_play(load, config, replies, rows))


async def _play(load, config, replies, rows):
    rollout, path = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model.path
    tokenizer = AutoTokenizer.from_pretrained(path)
    script = Script(tokenizer, replies)

    async def generate(prompt_ids, **_):
        limit = min(rollout.response_length, rollout.prompt_length + rollout.response_length - len(prompt_ids))
        ids = script.reply(prompt_ids, limit)
        return SimpleNamespace(token_ids=ids, log_probs=None, num_preempted=0, routed_experts=None, extra_fields={})

    base = load("verl.experimental.agent_loop.agent_loop")
    loops = {
        "tool_agent": load("verl.experimental.agent_loop.tool_agent_loop").ToolAgentLoop,
        "single_turn_agent": load("verl.experimental.agent_loop.single_turn_agent_loop").SingleTurnAgentLoop,
    }
    files = {name: rollout.multi_turn[name] for name in ("tool_config_path", "function_tool_path")}
    tools = base.ToolListWrap(load("verl.tools.tool_registry").load_all_tools(**files))
    name = config.reward.reward_manager.name
    kind = {"naive": "NaiveRewardManager", "dapo": "DAPORewardManager", "gdpo": "GDPORewardManager"}[name]
    file = config.reward.custom_reward_function.path
    function = runpy.run_path(file)["compute_score"] if file else None
    manager = getattr(load(f"verl.experimental.reward_loop.reward_manager.{name}"), kind)(config, tokenizer, function)

    played = []
    for row in json.loads(json.dumps(rows)):
        loop = loops[row.get("agent_name") or rollout.agent.default_agent_loop](
            base.DictConfigWrap(config),
            SimpleNamespace(generate=generate),
            tokenizer,
            None,
            None,
            base.DictConfigWrap(config.data),
            hf_model_type=AutoConfig.from_pretrained(path).model_type,
            tools=tools,
        )
        row["extra_info"] = row.get("extra_info") or {}  # as its data set gives a row
        output = await loop.run(
            {}, raw_prompt=row["prompt"], tools_kwargs=row["extra_info"].get("tools_kwargs", {}), **row
        )
        ids = output.prompt_ids + output.response_ids
        item = SimpleNamespace(
            batch={"responses": torch.tensor(output.response_ids), "attention_mask": torch.ones(len(ids), dtype=int)},
            non_tensor_batch=row | {"__num_turns__": output.num_turns, "tool_extra_fields": output.extra_fields},
        )
        reward = float((await manager.run_single([item]))["reward_score"])
        played.append((ids, [False] * len(output.prompt_ids) + list(map(bool, output.response_mask)), reward))
    return played
