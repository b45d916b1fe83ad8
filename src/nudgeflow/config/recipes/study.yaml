# For `compare`, with no network. A model of 2.2 million parameters learns short chains of additions
# from scratch, and RL then meets chains twice as long.
seed: 0

model:
  name: builtin:small

compute:
  device: cpu
  precision: float32
  threads: 1

data:
  sft: short
  train: long
  benchmarks: [long-test, longer-test]
  validation_share: 0.12
  holdout_share: 0.12
  sources:
    short: {chains: {steps: [1, 4], rows: 12000, seed: 1}}
    long: {chains: {steps: [8, 10], rows: 2000, seed: 2}}
    long-test: {chains: {steps: [8, 10], rows: 300, seed: 3}}
    longer-test: {chains: {steps: [12, 14], rows: 200, seed: 4}}

sft:
  learning_rate: 1.5e-3
  warmup_steps: 30
  batch_size: 16

rl:
  learning_rate: 1.0e-4
  max_new_tokens: 40
  validation_problems: 160
  phases:
    - {name: guided, method: refkl, steps: 4, guidance: {hold_until: 0.3, off_at: 0.9}}
    - {name: intervention, method: mintrl, steps: 8, learning_rate: 2.0e-4, loss: {beta: 0.01}}
    - {name: replay, method: rrl, steps: 4, explore: {probability: 0.25, revisit: true, ramp_steps: 2}}
    - {name: on-policy, method: nfpo, steps: 4}

evaluation:
  max_new_tokens: 48
  out_of_distribution: [longer-test]
