"""Writes the prompt template and the system prompt into a chat template, so that every server applies them."""

import json
import re

from nudgeflow.config.model import ModelSettings

START, END = "{# nudgeflow prompt #}", "{# end of nudgeflow prompt #}"
# A message that has the opening and the closing already is left alone, so a client may send either form.
REWRITE_MESSAGES = """\
{%- set nudgeflow = namespace(messages=[], system=SYSTEM, opening=OPENING, closing=CLOSING) -%}
{%- if nudgeflow.system and messages[0]['role'] not in ['system', 'developer'] -%}
{%- set nudgeflow.messages = [{'role': 'system', 'content': nudgeflow.system}] -%}
{%- endif -%}
{%- for message in messages -%}
{%- if message['role'] == 'user' -%}
{%- set text = message['content'] if message['content'] is string else message['content'] | join('\\n', 'text') -%}
{%- if not (text.startswith(nudgeflow.opening) and text.endswith(nudgeflow.closing)) -%}
{%- set message = dict(message, content=nudgeflow.opening ~ text ~ nudgeflow.closing) -%}
{%- endif -%}
{%- endif -%}
{%- set nudgeflow.messages = nudgeflow.messages + [message] -%}
{%- endfor -%}
{%- set messages = nudgeflow.messages -%}"""


def with_prompt(chat_template: str, model: ModelSettings) -> str:
    """In place of any that the chat template has. It keeps its own where the settings give none."""
    if model.prompt is None and model.system_prompt is None:
        return chat_template
    values = {
        "SYSTEM": model.system_prompt or "",
        "OPENING": model.prompt.opening if model.prompt else "",
        "CLOSING": model.prompt.closing if model.prompt else "",
    }
    rewrite = re.sub("|".join(values), lambda name: _literal(values[name[0]]), REWRITE_MESSAGES)
    return START + rewrite + END + without_prompt(chat_template)


def without_prompt(chat_template: str) -> str:
    before, _, rest = chat_template.partition(START)
    return before + rest.partition(END)[2]


def has_prompt(chat_template: str) -> bool:
    return START in chat_template


def _literal(text: str) -> str:
    """A Jinja string. No text in it can pass for the end marker."""
    return json.dumps(text, ensure_ascii=False).replace("#}", "\\u0023}")
