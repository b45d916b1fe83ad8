"""What SFT teaches under the chat templates that TRL ships, which are those of the models in wide use."""

import json
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import pytest

from nudgeflow.algorithms.imitation import demonstrations_of
from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.tiny import tiny_model, tiny_tokenizer
from nudgeflow.problem import Problem

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
FAMILIES = ["llama3", "llama3_1", "qwen2_5", "qwen3", "gemma", "phi3", "cohere", "glm4moe", "gptoss", "deepseekv3"]
FAMILIES += ["mistral", "gemma4", "lfm2", "phi4", "smollm2", "olmo3_instruct"]
THINKING = ["qwen3", "glm4moe", "gptoss", "deepseek_r1_distill", "qwen3_5_think", "olmo3_think"]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "lamp", "arguments": {"level": 917}}}
PARAMETERS = {"type": "object", "properties": {"level": {"type": "integer", "description": "how bright"}}}
TOOLS = [{"type": "function", "function": {"name": "lamp", "description": "LIGHTS", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module", autouse=True)
def tokenizer(tmp_path_factory):
    """With the tokens that the templates read, and an end token that none of them spells."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<start>", "eos_token": "<stop>"})
    tokenizer.save_pretrained(folder)
    config = tiny_model().config
    config.vocab_size, config.eos_token_id = len(tokenizer), tokenizer.eos_token_id
    config.save_pretrained(folder)
    with chdir(folder):
        yield


def chat_of(family, **settings):
    return Chat(ModelSettings(name=".", chat_template=(TEMPLATES / f"{family}.jinja").read_text(), **settings))


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def taught(chat, messages, **fields):
    """The text of the trained tokens, and all the text."""
    samples = demonstrations_of(Problem("id", messages, "dialogue", **fields), chat)
    assert all(sample.tokens[-1] in chat.stop_ids for sample in samples)
    trained = [sample.tokens[position] for sample in samples for position in sample.trained]
    return chat.tokenizer.decode(trained), chat.tokenizer.decode(list(samples[-1].tokens))


@pytest.mark.parametrize("family", sorted({*FAMILIES, *THINKING}))
def test_every_turn_with_weight_is_taught_and_nothing_of_the_users(family):
    turns = [user("ASK1"), assistant("FIRST"), user("ASK2"), assistant("SKIPPED", weight=0), user("ASK3")]
    trained, whole = taught(chat_of(family), turns, solution="LAST")
    assert [trained.count(word) for word in ("FIRST", "LAST", "SKIPPED", "ASK")] == [1, 1, 0, 0]
    assert "SKIPPED" in whole


@pytest.mark.parametrize("family", THINKING)
@pytest.mark.parametrize("in_tags", [True, False])
def test_reasoning_is_taught_once_in_the_templates_own_form(family, in_tags):
    reply = (
        assistant("<think>\nPONDER\n</think>\n\nANSWER") if in_tags else assistant("ANSWER", reasoning_content="PONDER")
    )
    trained, whole = taught(chat_of(family), [user("ASK")], reply=reply)
    assert trained.count("PONDER") == trained.count("ANSWER") == 1
    assert whole.count("<think>") == whole.count("</think>") == (family != "gptoss")


@pytest.mark.parametrize("family", ["llama3_1", "qwen2_5", "qwen3", "glm4moe", "gptoss", "gemma4"])
def test_calls_are_taught_and_their_results_are_not(family):
    turns = [user("ASK"), assistant("", tool_calls=[CALL]), {"role": "tool", "name": "lamp", "content": "RESULT"}]
    trained, whole = taught(chat_of(family), turns, solution="DONE", tools=TOOLS)
    assert [word in trained for word in ("917", "DONE", "RESULT", "LIGHTS")] == [True, True, False, False]
    assert "RESULT" in whole
    assert "LIGHTS" in whole


@pytest.mark.parametrize("family", ["llama3", "qwen3", "phi3"])
def test_the_prompt_travels_in_the_chat_template(family):
    text = 'Say {{ 1 + 1 }} #} "it".\n{subject}\nTeam:'
    chat = chat_of(family, prompt_template=text, system_prompt="Be {% brief %}")
    opening = text.partition("{subject}")[0]
    expected = chat_of(family).render([{"role": "system", "content": "Be {% brief %}"}, user(f"{opening}Late\nTeam:")])
    assert chat.render([user("Late")]) == chat.render([user(f"{opening}Late\nTeam:")]) == expected


def test_a_tokenizer_that_does_not_fit_its_model_is_explained(tmp_path):
    tiny_model("builtin:tiny").save_pretrained(tmp_path)
    tiny_tokenizer("builtin:tiny").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 20}))
    with pytest.raises(InputError, match="does not fit its model"):
        Chat(ModelSettings(name=str(tmp_path))).prompts([[user("hello")]])


def test_a_template_that_would_drop_the_tools_is_refused():
    with pytest.raises(InputError, match="leaves out the `tools`"):
        taught(chat_of("gemma"), [user("ASK")], solution="DONE", tools=TOOLS)
