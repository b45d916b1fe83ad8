# A model that uses a tool, with no network. A tiny model cannot learn to multiply, and most of its examples only
# state the answer, so after SFT it guesses. RL finds that calling the calculator pays.
model:
  name: builtin:tiny
  chat_template: >-
    {% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}
    {%- for turn in messages %}
    {%- if turn.role == 'assistant' %}<|assistant|>{{ turn.content }}
    {%- for call in turn.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
    {%- elif turn.role == 'tool' %}={{ turn.content }}
    {%- else %}{{ turn.content }}{% endif %}
    {%- endfor %}
    {%- if add_generation_prompt %}<|assistant|>{% endif %}

compute: {device: cpu, precision: float32, threads: 1}

sample_data: {style: products, rows: 4000}

data:
  train: sample

environment:
  kind: tools
  tools: [calculator]
  max_turns: 3

sft:
  learning_rate: 2.0e-3  # at a higher one, it may never learn to copy a number
  warmup_steps: 30
  batch_size: 16
  epochs: 12

rl:
  learning_rate: 1.0e-4
  max_new_tokens: 100
  phases:
    - {name: on-policy, method: grpo, steps: 40}

evaluation:
  max_new_tokens: 100
