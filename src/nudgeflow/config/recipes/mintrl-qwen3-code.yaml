# MInTRL (arXiv 2609.12419) on code. This recipe has not been run at this size.
# The values come from summaries of the paper, except those marked "ours": for them, the paper's was not available.
# Add the data first: `nudgeflow data add deepcoder FILE` (the paper trains on DeepCoder).
model:
  name: Qwen/Qwen3-1.7B
  template_options: {enable_thinking: false} # ours

compute:
  activation_checkpointing: true # ours: so that it fits on one GPU of 80 GB

data:
  train: deepcoder

sft: "off" # ours

rl:
  group_size: 16 # 8 controls and 8 mixed
  prompts_per_step: 64 # ours
  learning_rate: 1.0e-6 # ours
  max_new_tokens: 8192 # ours
  phases:
    - name: intervention
      method: mintrl
      steps: 200
      explore:
        judge: {kind: llm, model: Qwen/Qwen3-4B-Instruct-2507}
        step: paragraph
        # Our reading of the paper's triple (128, 4, 64).
        chunk_tokens: 128
        reviews: 4
        correction_tokens: 64
      advantage: {baseline: mean} # ours
      loss:
        kappa: -0.1 # of the paper's two values, the one that we take to be for code
        beta: 1.0e-3 # ours
    - name: on-policy
      method: mintrl-unassisted # ours: all 16 rollouts are now controls
      steps: 300
      loss: {beta: 1.0e-3} # ours

export:
  dtype: bfloat16 # ours: models are scored in it, and float32 is slow on a GPU

evaluation:
  max_new_tokens: 8192 # ours
