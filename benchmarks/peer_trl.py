"""TRL's side of peer_job.py. It takes a job as JSON, and writes trl.json in the job's folder."""

import json
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import trl
import workloads
from datasets import Dataset
from peft import LoraConfig, inject_adapter_in_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

job = json.loads(sys.argv[1])
folder, steps, dtype = Path(job["folder"]), job["steps"], {"fp32": torch.float32, "bf16": torch.bfloat16}[job["dtype"]]
rows = pq.read_table(folder / f"{job['case']}.parquet").to_pylist()
own_model = {"sft": "policy", "train-rm": "rm/final", "ppo": "policy", "grpo": "policy"}.get(job["case"], "endless")
if job["case"] == "images":
    own_model, rows = "seeing", rows[: len(rows) // steps]  # a step's
tokenizer = AutoTokenizer.from_pretrained(folder / own_model)
ends: list[float] = []
on_gpu = torch.cuda.is_available()
common = {
    "output_dir": str(folder / "trl"),
    "use_cpu": not on_gpu,
    "bf16": job["dtype"] == "bf16",
    "gradient_checkpointing": job["checkpointing"],
    "seed": job["seed"],
    "per_device_train_batch_size": job["micro_batch"],
    "gradient_accumulation_steps": len(rows) * job["group"] // job["micro_batch"],
    "learning_rate": job["lr"],
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


class Clock(TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())


def load(name: str) -> Any:
    kind = AutoModelForSequenceClassification if name == "reward" else AutoModelForCausalLM
    return kind.from_pretrained(folder / ("rm/final" if name == "reward" else name), dtype=dtype)


def lora(task: str | None = "CAUSAL_LM") -> LoraConfig:
    names = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return LoraConfig(r=job["rank"], lora_alpha=job["rank"], target_modules=names, task_type=task)


def ids(messages: list[Any]) -> list[int]:
    return list(tokenizer.apply_chat_template(messages)["input_ids"])


def sft() -> Any:
    pairs = [(len(ids(row["prompt"])), ids(row["messages"])) for row in rows]
    data = Dataset.from_list([{"input_ids": whole, "labels": [-100] * start + whole[start:]} for start, whole in pairs])
    options = trl.SFTConfig(**common, max_steps=steps, pad_to_multiple_of=None)
    return trl.SFTTrainer(load("policy"), options, train_dataset=data, processing_class=tokenizer, peft_config=lora())


def reward_model() -> Any:
    data = Dataset.from_list([{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in rows])
    options = trl.RewardConfig(**common, max_steps=steps, pad_to_multiple_of=None)
    return trl.RewardTrainer(
        load("reward"), options, train_dataset=data, processing_class=tokenizer, peft_config=lora("SEQ_CLS")
    )


def ppo() -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    critic = inject_adapter_in_model(lora(None), load("reward"))
    critic.score.requires_grad_(True)
    tokenizer.padding_side = "left"
    sampling = {
        "response_length": job["new_tokens"],
        "temperature": 1.0,
        "stop_token": "eos",
        "num_sample_generations": 0,
    }
    options = PPOConfig(
        **common, **sampling, total_episodes=steps * len(rows), num_ppo_epochs=1, kl_coef=job["kl_coef"]
    )
    data = Dataset.from_list([{"input_ids": ids(row["prompt"])} for row in rows])
    models = {"model": load("policy"), "ref_model": None, "reward_model": load("reward"), "value_model": critic}
    return PPOTrainer(options, tokenizer, **models, train_dataset=data, eval_dataset=data, peft_config=lora())


def grpo() -> Any:
    sampling = {"num_generations": job["group"], "max_completion_length": job["new_tokens"]}
    options = trl.GRPOConfig(**common, **sampling, max_steps=steps, beta=job["kl_coef"], pad_to_multiple_of=None)
    data = Dataset.from_list([{"prompt": row["prompt"]} for row in rows])
    return trl.GRPOTrainer(load("policy"), load("reward"), options, train_dataset=data, peft_config=lora())


def replies(trainer: Any, contexts: list[list[int]], lengths: list[int]) -> list[list[int]]:
    """As TRL generates without vLLM: one call of transformers' `generate` on the batch, padded on the left."""
    inputs = tokenizer.pad({"input_ids": contexts}, padding_side="left", return_tensors="pt").to(trainer.model.device)
    width = inputs["input_ids"].shape[1]
    with torch.no_grad():
        sampled = trainer.model.generate(**inputs, generation_config=trainer.generation_config)
    return [row[width : width + length].tolist() for row, length in zip(sampled, lengths, strict=True)]


def long_tail(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """`generate` goes on with every row until the last has ended, so it may as well cut them afterwards."""
    contexts = list(map(ids, prompts))
    lengths = [workloads.tail_length(index, job["new_tokens"]) for index in range(len(prompts))]
    return {"prompt_ids": contexts, "completion_ids": replies(trainer, contexts, lengths), "logprobs": None}


def episodes(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """As in TRL's own loop for tools, each turn is a call of `generate` on the whole context."""
    contexts = list(map(ids, prompts))
    answer = [tokenizer.eos_token_id, *ids([{"role": "user", "content": workloads.OBSERVATION}])]
    played: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for turn in range(1, workloads.TURNS + 1):
        so_far = [context + own for context, own in zip(contexts, played, strict=True)]
        for row, reply in enumerate(replies(trainer, so_far, [job["new_tokens"]] * len(prompts))):
            observation = answer if turn < workloads.TURNS else []
            played[row] += reply + observation
            masks[row] += [1] * len(reply) + [0] * len(observation)
    return {"prompt_ids": contexts, "completion_ids": played, "logprobs": None, "env_mask": masks}


def workload() -> Any:
    def reward(completions: list[Any], teaches: list[bool], **_: Any) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        return workloads.half_equal(texts, teaches) if job["case"] == "equal-groups" else workloads.differing(texts)

    sampling = {"num_generations": job["group"], "max_completion_length": job["new_tokens"]}
    options = trl.GRPOConfig(**common, **sampling, max_steps=steps, beta=0.0, pad_to_multiple_of=None)
    data = Dataset.from_list([{"prompt": row["prompt"], "teaches": row["teaches"]} for row in rows])
    rollout = {"episodes": episodes, "long-tail": long_tail}.get(job["case"])
    return trl.GRPOTrainer(
        load("endless"), reward, options, train_dataset=data, peft_config=lora(), rollout_func=rollout
    )


def images() -> Any:
    """With adapters on the language model alone, so that its tower is frozen too."""

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return workloads.differing([completion[0]["content"] for completion in completions])

    sampling = {"num_generations": job["group"], "max_completion_length": job["new_tokens"]}
    options = trl.GRPOConfig(**common, **sampling, max_steps=steps, beta=0.0, pad_to_multiple_of=None)
    data = Dataset.from_parquet(str(folder / "images.parquet"), cache_dir=str(folder / "cache"))
    model = AutoModelForImageTextToText.from_pretrained(folder / "seeing", dtype=dtype)
    adapters = replace(lora(), exclude_modules=r".*(vision_model|connector).*")
    return trl.GRPOTrainer(model, reward, options, train_dataset=data, peft_config=adapters)


cases = {"sft": sft, "train-rm": reward_model, "ppo": ppo, "grpo": grpo, "images": images}
trainer = cases.get(job["case"], workload)()
trainer.add_callback(Clock())
trainer.train()
figure = {"sft": "loss", "train-rm": "loss", "ppo": "objective/scores"}.get(job["case"], "reward")
values = [entry[figure] for entry in trainer.state.log_history if figure in entry]
peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
measured = {"seconds": (ends[-1] - ends[0]) / (steps - 1), "gib": peak / 2**30, "values": values}
(folder / "trl.json").write_text(json.dumps(measured))
