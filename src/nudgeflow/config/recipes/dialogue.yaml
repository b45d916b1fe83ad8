# A few steps of RLHF: a reward model from preference pairs, then PPO with replay. A starting point, not a tuned run.
# Add the pairs first, for example from HH-RLHF:
#   nudgeflow data add pairs train.jsonl.gz
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: pairs
  validation_share: 0.01

rewards:
  reward_model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    max_tokens: 64
    train: {max_steps: 3, batch_size: 4}

sft: {batch_size: 4, max_rows: 8}

rl:
  learning_rate: 1.0e-5
  prompts_per_step: 2
  group_size: 2
  updates_per_step: 2
  max_new_tokens: 32
  truncated: grade  # few replies end this soon. Remove it when you raise max_new_tokens
  phases:
    - {method: rrl, steps: 3, explore: {probability: 0.5, ramp_steps: 1, revisit: true}}

evaluation:
  max_new_tokens: 32
  truncated: grade
  max_problems: 4
