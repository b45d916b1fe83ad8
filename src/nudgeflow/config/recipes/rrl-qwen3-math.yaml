# RRL (arXiv 2504.14363) on GSM8K. This recipe has not been run at this size.
# The values come from a summary of the paper, except those marked "ours": for them, the paper's was not available.
# Add the data first: `nudgeflow data add gsm8k FILE`. Its worked solutions give the canonical prefixes.
model:
  name: Qwen/Qwen3-1.7B-Base # ours

compute:
  activation_checkpointing: true # ours: so that it fits on one GPU of 80 GB

data:
  train: gsm8k

sft: {learning_rate: 1.0e-5, batch_size: 32} # ours

rl:
  prompts_per_step: 256 # ours
  group_size: 1 # ours
  learning_rate: 1.0e-6 # ours
  max_new_tokens: 512 # ours
  phases:
    - method: rrl
      steps: 200 # ours: several epochs, since a prefix waits for its problem's next turn
      explore:
        probability: 0.1 # reached at the end of the first epoch
        buffer_size: 5
        warmup_steps: 10 # ours

export:
  dtype: bfloat16 # ours: models are scored in it, and float32 is slow on a GPU

evaluation:
  max_new_tokens: 512 # ours
