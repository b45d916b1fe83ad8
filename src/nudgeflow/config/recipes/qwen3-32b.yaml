# Full fine-tuning on two hosts with 8 GPUs of 80 GB each. `nudgeflow plan` fits it; it has not been run at this size.
# Add the data first: `nudgeflow data add mine FILE`.
model:
  name: Qwen/Qwen3-32B

compute:
  processes: 8
  hosts: 2 # the second runs `nudgeflow join`
  activation_checkpointing: true
  token_budget: 6144 # one sequence of the greatest length
  checkpoint_seconds: 3600 # each is 393 GB
  engine: {tensor_parallel: 4, memory_share: 0.5}

executor:
  grace_seconds: 1200 # to write one

data:
  train: mine
  max_prompt_tokens: 2048

sft:
  learning_rate: 1.0e-5
  batch_size: 64

rl:
  learning_rate: 1.0e-6
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 4096
  phases:
    - {name: on-policy, method: nfpo, steps: 200}

evaluation:
  max_new_tokens: 4096
