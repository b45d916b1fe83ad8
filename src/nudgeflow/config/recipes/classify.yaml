# SmolLM2-135M learns to give each text its label. The sizes suit 10,000 short rows, such as banking77, on 2 cores.
#   nudgeflow data add examples train.csv
#   nudgeflow run
# To score a test file as well, add it as `test`, and list it under data.benchmarks.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  start_from: champion  # each retraining continues it, on the new rows mixed with old ones
  prompt_template: "Message: {prompt}"
  # The model's own chat template adds a fifth to the tokens of such short rows. Remove this line to use it.
  chat_template: "{% for turn in messages %}{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"

data:
  train: examples
  validation_share: 0.03
  holdout_share: 0.03  # the gate needs 30 rows, so raise both for a file of under 2,000

sft:
  learning_rate: 5.0e-4
  warmup_steps: 30
  batch_size: 16
  epochs: 2.5
  validate_every: 300

rl: off

evaluation:
  max_new_tokens: 20  # for short answers. `data add` raises it for longer ones
