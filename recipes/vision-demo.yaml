# SmolVLM-256M-Instruct learns to count the shapes in a picture, by GRPO. Minutes on a CPU.
# It draws its own pictures. Validation also asks with the pictures shuffled, where no gain can show.
files:
  prompts: dsrlhf data make package:vision-demo/counting.py:training --kind prompt
  held-out: dsrlhf data make package:vision-demo/counting.py:held_out --kind prompt

common:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    lora_rank: 16
    processor_kwargs: # one tile of 256 pixels and 16 tokens, in place of 17 tiles of 512
      do_image_splitting: false
      max_image_size:
        longest_edge: 256
      size:
        longest_edge: 256
      image_seq_len: 16
  data:
    max_length: 128

ppo:
  data:
    train_files: made:prompts
    val_files: made:held-out
    train_batch_size: 16
  reward:
    function: package:vision-demo/counting.py:right
  algorithm:
    adv_estimator: grpo
  rollout:
    n: 8
    max_new_tokens: 6
    val_temperature: 0
  actor:
    use_kl_loss: false
    optim:
      lr: 2.0e-4
  trainer:
    max_steps: 60
    val_freq: 20
