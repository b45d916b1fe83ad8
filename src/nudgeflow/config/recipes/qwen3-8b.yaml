# Full fine-tuning on one host with 8 GPUs of 80 GB. `nudgeflow plan` fits it; it has not been run at this size.
# Add the data first: `nudgeflow data add mine FILE`.
model:
  name: Qwen/Qwen3-8B

compute:
  processes: 8
  activation_checkpointing: true
  checkpoint_seconds: 1800 # each is 98 GB
  engine: {memory_share: 0.55}

executor:
  grace_seconds: 600 # to write one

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
