# GRPO on GSM8K: Qwen2.5-7B in 4 bits with LoRA, on one GPU of 16 GB.
# The data:
#   dsrlhf data prepare openai/gsm8k:main:train --kind prompt --out ~/gsm8k/train.parquet
#   dsrlhf data prepare openai/gsm8k:main:test --kind prompt --out ~/gsm8k/test.parquet
ppo:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
    quantization: nf4
    lora_rank: 32
  data:
    train_files: ~/gsm8k/train.parquet
    val_files: ~/gsm8k/test.parquet
    train_batch_size: 64
    max_prompt_length: 512
  reward:
    rule: gsm8k
  rollout:
    n: 8
    max_new_tokens: 512
    val_temperature: 0
  algorithm:
    adv_estimator: grpo
  actor:
    optim:
      lr: 1.0e-5
    ppo_mini_batch_size: 16
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
  trainer:
    total_epochs: 3
    val_freq: 10
