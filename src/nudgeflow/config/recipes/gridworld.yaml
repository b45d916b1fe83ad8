# An action policy, with no network: a tiny image-text model learns to fetch the object that an instruction names.
# It needs the `actions` extra. A clone of 2,000 expert episodes is the reference. RL starts from a much weaker one.
model:
  name: builtin:vision

compute: {device: cpu, precision: float32, threads: 1, token_budget: 8192}

sample_data: {style: gridworld, rows: 2350} # about 2,000 have seeds that are trained on

data:
  train: sample

environment:
  kind: gymnasium
  factory: nudgeflow.envs.gridworld:Gridworld
  max_steps: 12
  temperature: 0.6
  evaluation_options: {layouts: held-out}
  concurrency: 300
  shifts:
    language: {options: {wording: new}}
    vision: {options: {textured: true}}
    action: {options: {size: 6}}

sft:
  learning_rate: 2.0e-3
  warmup_steps: 20
  batch_size: 64
  epochs: 14

rl:
  warm_start: {learning_rate: 2.0e-3, batch_size: 64, max_rows: 560, epochs: 12}
  learning_rate: 1.5e-3
  decay: linear
  prompts_per_step: 160
  group_size: 1
  updates_per_step: 16
  critic: {learning_rate: 3.0e-3, clip: 0.2}
  phases:
    - name: guided
      method: databc
      steps: 80
      advantage: {gamma: 0.95, lam: 0.95}
      guidance: {coefficient: 5, hold_until: 0.7, off_at: 0.9, batch_size: 64}

gate:
  guards: {language: 0.05}
