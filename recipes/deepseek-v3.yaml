# DeepSeek-V3, a mixture of 256 experts, with LoRA on 8 nodes of 8 GPUs of 80 GiB. vLLM needs four more nodes.
# Planned with `dsrlhf plan`, and never run. Put your own data in these two files, or name others:
#   dsrlhf pipeline --recipe deepseek-v3 common.trainer.hostfile=hosts ppo.rollout.url=http://sampler:8000 ...
common:
  model:
    path: deepseek-ai/DeepSeek-V3
  data:
    max_length: 4096
  engine:
    expert_parallel_size: 8 # tokens then stay within a node
  trainer:
    n_gpus_per_node: 8
    nnodes: 8

sft:
  data:
    train_files: chats.parquet
    train_batch_size: 256

ppo:
  data:
    train_files: prompts.parquet
    train_batch_size: 64
  algorithm:
    adv_estimator: grpo
  reward:
    rule: math
  rollout:
    name: vllm-server
    url: http://127.0.0.1:8000
    n: 8
    max_new_tokens: 3072
    timeout_seconds: 3600
  trainer:
    export_merged: false # that would be 1.3 TB
