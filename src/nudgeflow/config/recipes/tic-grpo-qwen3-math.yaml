# TIC-GRPO (arXiv 2508.02833) on math. This recipe has not been run at this size.
# The values come from summaries of the paper, except those marked "ours": for them, the paper's was not available.
# Add the data first: `nudgeflow data add math FILE` and `nudgeflow data add aime24 FILE`.
model:
  name: Qwen/Qwen3-1.7B
  template_options: {enable_thinking: false} # ours

compute:
  activation_checkpointing: true # ours: so that it fits on one GPU of 80 GB

data:
  train: math # ours
  benchmarks: [aime24]

sft: "off" # ours

rl:
  prompts_per_step: 128 # ours
  group_size: 8 # ours
  updates_per_step: 4 # ours
  learning_rate: 1.0e-6 # ours
  max_new_tokens: 8192 # ours
  phases:
    - method: tic-grpo
      steps: 500 # ours
      loss:
        reduction: token # as in the paper's experiments; its theory has max-length
        clip_high: 0.28 # ours

export:
  dtype: bfloat16 # ours: models are scored in it, and float32 is slow on a GPU

evaluation:
  max_new_tokens: 8192 # ours
  sampling:
    k: 32
    temperature: 1.0 # ours
