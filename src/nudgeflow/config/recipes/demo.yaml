# SmolLM2-135M learns generated word problems, in minutes on a laptop's CPU. SFT learns from the rows that have a worked
# solution. The other rows are worded differently and have only an answer, which RL can check.
# To train on your own data: `nudgeflow init DIR --data FILE`.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  start_from: champion  # each retraining continues it, on the new rows mixed with old ones

sample_data: {style: reworded, rows: 1500}

data:
  train: sample

# SFT hands on the checkpoint that does best on validation.
sft:
  learning_rate: 2.0e-4
  warmup_steps: 2
  batch_size: 12
  epochs: 4
  validate_every: 54

rl:
  learning_rate: 1.0e-5
  warmup_steps: 1
  updates_per_step: 1
  max_new_tokens: 48  # for short answers. `data add` raises it for longer ones
  phases:
    - {name: on-policy, method: nfpo, steps: 20}

evaluation:
  max_new_tokens: 48  # for short answers. `data add` raises it for longer ones
