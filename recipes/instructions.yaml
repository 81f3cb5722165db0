# SmolLM2-135M-Instruct learns to follow checkable instructions. An hour and a half on a CPU.
# It makes its own data, from the model-written templates in data/instructions/. No stage sees IFEval's prompts.
files:
  questions: dsrlhf data make package:instructions/rows.py:questions --kind prompt
  answers: >-  # with -n 1, the score chooses nothing
    dsrlhf data best made:questions --policy HuggingFaceTB/SmolLM2-360M-Instruct -n 1 --temperature 0.4
    --max-new-tokens 160 --rule length_penalty
  lessons: dsrlhf data make package:instructions/lessons.py:lessons made:answers --kind sft --convention trl
  to-compare: dsrlhf data make package:instructions/rows.py:prompts_to_compare --kind prompt
  pairs: >-
    dsrlhf data pairs made:to-compare --policy HuggingFaceTB/SmolLM2-135M-Instruct -n 2 --temperature 0.7
    --max-new-tokens 96 --function package:instructions/quality.py:teacher --val-share 0.1
  comparisons: dsrlhf data make package:instructions/comparisons.py:comparisons made:pairs --kind preference
  comparisons-to-check: >-
    dsrlhf data make package:instructions/comparisons.py:comparisons made:pairs-val --kind preference
  prompts: dsrlhf data make package:instructions/rows.py:prompts --kind prompt
  validation: dsrlhf data make package:instructions/rows.py:validation --kind prompt

common:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    max_length: 512

sft:
  data:
    train_files: made:lessons
    convention: trl # tokens, with a mask
    loss_on: completion
    shuffle: false
    train_batch_size: 8
  optim:
    lr: 2.0e-3
    betas: [0.9, 0.98]
  trainer:
    save_freq: 50

rm:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train_files: made:comparisons
    val_files: made:comparisons-to-check
    train_batch_size: 8
  teacher:
    weight: 1 # the scores in the files
  optim:
    lr: 5.0e-4
  trainer:
    val_freq: 0

ppo:
  data:
    train_files: made:prompts
    val_files: made:validation
    train_batch_size: 16
  rollout:
    n: 4
    temperature: 0.7
    val_temperature: 0
    max_new_tokens: 160
  reward:
    function: package:instructions/checks.py:rules
    weights: {function: 1, model: 0.25}
    missing_eos_penalty: 0.3
    validation:
      function: package:instructions/quality.py:independent
  algorithm:
    adv_estimator: grpo
  actor:
    kl_loss_coef: 0.02
    optim:
      lr: 8.0e-4
      schedule: linear
  trainer:
    max_steps: 28
    val_freq: 7
    save_freq: 7
