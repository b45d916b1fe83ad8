# NFPO (arXiv 2605.20865) on math. This recipe has not been run at this size.
# The values are those of the authors' example script, except those marked "ours".
# Add the data first: `nudgeflow data add math FILE`.
model:
  name: Qwen/Qwen3-1.7B-Base

compute:
  activation_checkpointing: true # ours: so that it fits on one GPU of 80 GB

data:
  train: math # ours
  max_prompt_tokens: 1024

sft: "off"

rl:
  prompts_per_step: 128
  group_size: 8
  updates_per_step: 4
  learning_rate: 1.0e-6
  max_new_tokens: 8000
  temperature: 1.0
  phases:
    - method: nfpo
      steps: 500
      loss:
        horizon: 8 # a summary of the paper gives 4 for this model, and 8 for Qwen3-8B
        factor_clip: 3
        trace_clip: [0.8, 1.2]
        delta: 0.2

export:
  dtype: bfloat16 # ours: models are scored in it, and float32 is slow on a GPU

evaluation:
  max_new_tokens: 8000
  sampling: {k: 32, temperature: 0.7}
