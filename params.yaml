# A small real model learns generated word problems, in minutes on a laptop's CPU.
# To train on your own data: `nudgeflow data add NAME FILE`, then set data.train to NAME.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

sample_data: {style: words, rows: 1000}

data:
  train: sample

sft:
  learning_rate: 1.0e-4
  batch_size: 8
  max_rows: 160

rl:
  learning_rate: 1.0e-5
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 64
  phases:
    - {name: guided, method: refkl, steps: 3}
    - {name: intervention, method: mintrl, steps: 4}
    - {name: replay, method: rrl, steps: 3, explore: {revisit: true, ramp_steps: 1, probability: 0.5}}
    - {name: on-policy, method: nfpo, steps: 3}

evaluation:
  max_new_tokens: 64
  max_problems: {validation: 24, holdout: 64}
