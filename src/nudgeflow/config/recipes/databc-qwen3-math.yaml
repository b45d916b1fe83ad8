# DataBC (arXiv 2607.19399), moved from robots to math. This recipe has not been run at this size.
# The values are those of the authors' code, except those marked "ours". Theirs were tuned on robots, not on text.
# Add the data first, with worked solutions: `nudgeflow data add math FILE`.
model:
  name: Qwen/Qwen3-1.7B-Base # ours
  lora: {rank: 32}

compute:
  activation_checkpointing: true # ours: so that it fits on one GPU of 80 GB

data:
  train: math # ours

sft:
  max_rows: 2000
  epochs: 3 # ours

rl:
  start: base
  learning_rate: 1.0e-4
  max_grad_norm: 10
  critic: {learning_rate: 3.0e-3, clip: 0.2}
  prompts_per_step: 64 # ours
  group_size: 4 # ours
  max_new_tokens: 1024 # ours
  phases:
    - method: databc
      steps: 200 # ours
      advantage: {gamma: 1, lam: 1} # ours: their 0.99 and 0.95 apply to whole actions, not to tokens
      loss: {clip_low: 0.2, clip_high: 0.2, dual_clip: null}
      guidance: {coefficient: 0.6, hold_until: 0.1, off_at: 0.3, batch_size: 8} # 100k and 300k of their 1M steps

export:
  dtype: bfloat16 # ours: models are scored in it, and float32 is slow on a GPU

evaluation:
  max_new_tokens: 1024 # ours
