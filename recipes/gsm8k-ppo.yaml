# PPO on GSM8K: Qwen2.5-7B, fine-tuned in full on 8 GPUs of 80 GiB.
# The data:
#   dsrlhf data prepare openai/gsm8k:main:train --kind prompt --out ~/gsm8k/train.parquet
#   dsrlhf data prepare openai/gsm8k:main:test --kind prompt --out ~/gsm8k/test.parquet
ppo:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
    lora_rank: 0
  data:
    train_files: ~/gsm8k/train.parquet
    val_files: ~/gsm8k/test.parquet
    train_batch_size: 256
    max_prompt_length: 512
  reward:
    rule: gsm8k
  rollout:
    name: vllm
    max_new_tokens: 512
    val_temperature: 0
    gpu_memory_utilization: 0.6
    max_num_batched_tokens: 8192
    tensor_model_parallel_size: 2
  algorithm:
    clip_kl: true
    kl_ctrl:
      kl_coef: 0.001
  actor:
    optim:
      lr: 1.0e-6
    ppo_mini_batch_size: 64
    ppo_epochs: 4
    clip_ratio: 0.2
    entropy_coeff: 0.01
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    micro_batch_size: 4 # without it the token budget decides, which is faster
  critic:
    optim:
      lr: 1.0e-5
    ppo_epochs: 4
    vf_coef: 0.5
    micro_batch_size: 4
  engine:
    max_tokens_per_rank: 16384
    sequence_parallel_size: 2
    param_offload: [actor]
    optimizer_offload: [actor]
  trainer:
    n_gpus_per_node: 8
    total_epochs: 15
    save_freq: 10
    val_freq: 5
