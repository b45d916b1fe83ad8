# A few steps on a mix of math and code, each with its own grader: a starting point, not a tuned run.
# Add the data first, for example GSM8K and MBPP:
#   nudgeflow data add math train.jsonl
#   nudgeflow data add code mbpp.jsonl
# For one of them alone: `--set data.train=math`.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train:
    - {name: math, weight: 1}
    - {name: code, weight: 1}
  solutions_checked: 20

sft: {batch_size: 4, max_rows: 8}

rl:
  learning_rate: 1.0e-5
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 96
  phases:
    - {method: mintrl, steps: 2, explore: {reviews: 2}}

evaluation:
  max_new_tokens: 96
  max_problems: 4
