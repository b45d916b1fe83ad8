import pytest

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat, check_chat_template
from nudgeflow.models.tiny import tiny_model, tiny_tokenizer


def tiny_with(template):
    return ModelSettings(name="builtin:tiny", chat_template=template)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("templates/chatml.jinja", "not a path"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}<|assistant|>", "drops the user's message"),
        ("{% for m in messages if m.role == 'human' %}{{ m.content }}{% endfor %}", "drops the user's message"),
        ("{% for m in messages %}{{ m.content }}", "fails on"),
        ("{{ messages[0].content + 1 }}", "fails on"),
    ],
)
def test_a_template_that_cannot_show_the_problem_is_refused(template, complaint):
    for use in (check_chat_template, Chat):
        with pytest.raises(InputError, match=complaint):
            use(tiny_with(template))


def test_a_template_is_refused_only_for_the_conversations_that_it_cuts():
    model = tiny_with("{{ messages[0].content | trim | upper }}<|assistant|>")
    check_chat_template(model)
    with pytest.raises(InputError, match=r"drops the user's message from a conversation of \[system, user\]"):
        check_chat_template(model, with_system_prompt=True)
    with pytest.raises(InputError, match="drops the user's message"):
        Chat(model).prompts([[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]])


def test_a_model_that_was_stored_with_a_path_as_its_template_can_still_be_scored(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "templates/chatml.jinja"
    tokenizer.save_pretrained(tmp_path)
    tiny_model().config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="drops the user's message"):
        Chat(ModelSettings(name=str(tmp_path)))
    chat = Chat(ModelSettings(name=str(tmp_path)), as_served=True)
    assert chat.text(chat.prompts([[{"role": "user", "content": "Hi"}]])[0]) == "templates/chatml.jinja"
