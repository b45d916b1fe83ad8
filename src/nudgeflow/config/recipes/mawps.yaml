# SmolLM2-135M learns the MAWPS word problems, in under half an hour on 2 cores. Add the data first:
#   nudgeflow data add mawps train.jsonl
#   nudgeflow data add mawps-test test.jsonl
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: mawps
  benchmarks: [mawps-test]
  validation_share: 0.12
  holdout_share: 0.1

# A short SFT teaches the format. RL then meets all the training problems.
sft:
  learning_rate: 1.0e-4
  batch_size: 8
  max_rows: 320

rl:
  learning_rate: 5.0e-6
  warmup_steps: 1
  group_size: 4
  updates_per_step: 2
  max_new_tokens: 48
  # Phases this short cannot train a critic that beats the group's mean as a baseline.
  phases:
    - name: guided
      method: refkl
      steps: 2
      advantage: group
      guidance: {hold_until: 0.3, off_at: 0.9}
    - name: intervention
      method: mintrl
      steps: 44
      prompts_per_step: 16
      warmup_steps: 2
      updates_per_step: 1
      learning_rate: 4.0e-5
      decay: linear
      explore: {reviews: 2}
      loss: {beta: 0.01}
    - name: replay
      method: rrl
      steps: 3
      advantage: group
      explore: {probability: 0.3, revisit: true, ramp_steps: 1}
    - name: on-policy
      method: nfpo
      steps: 3
      decay: linear

evaluation:
  max_new_tokens: 48
  max_problems: {holdout: 64}
