# SmolLM2-135M learns to turn a text into JSON. The sizes suit 8,000 short rows, such as restaurants8k, on 2 cores.
#   nudgeflow data add examples train.jsonl
#   nudgeflow run
# To score a test file as well, add it as `test`, and list it under data.benchmarks.
seed: 0

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  start_from: champion  # each retraining continues it, on the new rows mixed with old ones
  # Name your own columns here. In restaurants8k, `asked_for` lists the fields that the text replies to.
  prompt_template: "Message: {text}\n{asked_for}"
  # The model's own chat template adds a fifth to the tokens of such short rows. Remove this line to use it.
  chat_template: "{% for turn in messages %}{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"

data:
  train: examples
  validation_share: 0.03
  holdout_share: 0.03  # the gate needs 30 rows, so raise both for a file of under 2,000

sft:
  learning_rate: 3.0e-4
  warmup_steps: 20
  batch_size: 16
  epochs: 1
  validate_every: 160

rl: off

evaluation:
  max_new_tokens: 64  # for short answers. `data add` raises it for longer ones
  pass_mark: 1  # a record counts only if all of it is right. The report still gives each field
