# A small real model learns generated word problems, in minutes on a laptop's CPU.
# To train on your own data: `nudgeflow data add NAME FILE`, then set data.train to NAME.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

sample_data: {style: words, rows: 1000}

data:
  train: sample

sft:
  learning_rate: 1.5e-4
  warmup_steps: 2
  batch_size: 8
  max_rows: 224

rl:
  learning_rate: 5.0e-6
  warmup_steps: 1
  prompts_per_step: 4
  group_size: 4
  updates_per_step: 2
  max_new_tokens: 48
  # One phase of each kind. Without this list, RL is NFPO alone. `nudgeflow compare` tells which suits your data.
  phases:
    - {name: guided, method: refkl, steps: 2, guidance: {hold_until: 0.3, off_at: 0.9}}
    - name: intervention
      method: mintrl
      steps: 4
      prompts_per_step: 8
      updates_per_step: 1
      learning_rate: 3.0e-5
      explore: {reviews: 2}
      loss: {beta: 0.01}
    - {name: replay, method: rrl, steps: 2, explore: {revisit: true, ramp_steps: 1, probability: 0.5}}
    - {name: on-policy, method: nfpo, steps: 2}

evaluation:
  max_new_tokens: 48
  max_problems: {holdout: 96}
