# The task of benchmarks/study.py, with no network. A model of 2.2 million parameters learns short sums from scratch,
# and RL then meets longer ones. This recipe has not been run: docs/results.md says what to check first.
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
  validation_share: 0.06
  holdout_share: 0.06
  sources:
    short: {chains: {steps: [2, 8], rows: 10000, seed: 1}}
    long: {chains: {steps: [9, 10], rows: 4000, seed: 2}}
    long-test: {chains: {steps: [9, 10], rows: 400, seed: 3}}
    longer-test: {chains: {steps: [11, 12], rows: 200, seed: 4}}

sft:
  learning_rate: 1.5e-3
  warmup_steps: 30
  batch_size: 16

rl:
  learning_rate: 1.0e-4
  max_new_tokens: 40
  validation_problems: 200
  phases:
    - {name: guided, method: refkl, steps: 7, guidance: {hold_until: 0.3, off_at: 0.9}}
    - {name: intervention, method: mintrl, steps: 14, learning_rate: 4.0e-4, loss: {beta: 0.03}}
    - {name: replay, method: rrl, steps: 7, explore: {probability: 0.25, revisit: true, ramp_steps: 2}}
    - {name: on-policy, method: nfpo, steps: 7}

evaluation:
  max_new_tokens: 44
  out_of_distribution: [longer-test]
