# SmolLM2-135M learns to write reviews, and then positive ones. Minutes on a CPU.
# data/make_demo_data.py writes the data.
common:
  model:
    path: HuggingFaceTB/SmolLM2-135M
    lora_rank: 16
  data:
    max_length: 64
  trainer:
    val_freq: 0 # only at the start and the end

sft:
  data:
    train_files: package:demo/sft-train.parquet
    val_files: package:demo/sft-val.parquet
    train_batch_size: 16
  optim:
    lr: 2.0e-3

rm:
  data:
    train_files: package:demo/pairs-train.parquet
    val_files: package:demo/pairs-val.parquet
    train_batch_size: 16
  optim:
    lr: 1.0e-3
  trainer:
    max_steps: 10 # the pairs are easy, and validation accuracy is 1 by then

ppo:
  data:
    train_files: package:demo/prompts-train.parquet
    val_files: package:demo/prompts-val.parquet
    train_batch_size: 32
  rollout:
    max_new_tokens: 16
  reward:
    missing_eos_penalty: 1.0
  actor:
    optim:
      lr: 6.0e-4
  algorithm:
    kl_ctrl:
      kl_coef: 0.15
  trainer:
    max_steps: 8
  eval: # a judge that no stage has trained on, and subjects that none has seen
    files: package:demo/prompts-test.parquet
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    probability: true
    temperature: 1
