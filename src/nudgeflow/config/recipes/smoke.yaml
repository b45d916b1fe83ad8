# Every stage in under a minute, with no network: a tiny model made on the spot learns small sums.
seed: 0

model:
  name: builtin:tiny

compute:
  threads: 1

sample_data: {style: sums, rows: 600}

data:
  train: sample

sft:
  learning_rate: 5.0e-3
  warmup_steps: 10
  batch_size: 16
  epochs: 5

rl:
  learning_rate: 3.0e-5
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 32
  phases:
    - {name: guided, method: refkl, steps: 2}
    - {name: intervention, method: mintrl, steps: 2}
    - {name: replay, method: rrl, steps: 3, explore: {revisit: true, ramp_steps: 1, probability: 0.9}}
    - {name: on-policy, method: nfpo, steps: 2}

evaluation:
  max_new_tokens: 32
