# Qwen3-30B-A3B, a mixture of 128 experts, on 8 GPUs of 80 GiB, with LoRA on its attention and its experts.
# Planned with `dsrlhf plan`, and never run. Put your own data in these two files, or name others:
#   dsrlhf pipeline --recipe qwen3-30b-a3b sft.data.train_files=mine.jsonl ppo.reward.function=mine.py:score ...
common:
  model:
    path: Qwen/Qwen3-30B-A3B
    lora_experts: true
  data:
    max_length: 4096
  engine:
    expert_parallel_size: 8
  trainer:
    n_gpus_per_node: 8

sft:
  data:
    train_files: chats.parquet
    train_batch_size: 128

ppo:
  data:
    train_files: prompts.parquet
    train_batch_size: 64
  algorithm:
    adv_estimator: grpo
  reward:
    rule: math
  rollout:
    name: vllm
    n: 8
    max_new_tokens: 3072
    tensor_model_parallel_size: 4
