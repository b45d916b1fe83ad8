from copy import deepcopy

import pytest
from sums import TINY

from nudgeflow.algorithms.imitation import demonstrations
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, as_grade, forfeit, settle
from nudgeflow.rewards.math_grader import extract_answer
from nudgeflow.sampling import Response


def earned(responses, truncated="zero"):
    """Each response's text is the grade that its grader gives."""
    return [(forfeit(response, truncated) or settle(eval(response.text))).reward for response in responses]


def test_only_an_excused_response_is_left_out():
    given = ["Grade.of('error')", "as_grade(None)", "Grade.excuse('error', '')", "Grade.excuse('unusable', '')"]
    assert earned([Response(text, 1, False) for text in given]) == [0, 0, None, None]


@pytest.mark.parametrize(
    ("mode", "rewards"), [("zero", [0, 1, 0, 0]), ("mask", [None, 1, None, 0]), ("grade", [1, 1, 0, 0])]
)
def test_truncation_is_a_choice_and_unfinished_thinking_is_not(mode, rewards):
    forms = [(True, False), (False, False), (True, True), (False, True)]
    assert earned([Response("as_grade(True)", 1, *form) for form in forms], mode) == rewards


def test_parts_that_add_up_to_one_are_full_marks():
    assert 0.7 + 0.2 + 0.1 < 1 < sum([1 / 9] * 9)
    assert as_grade(0.7 + 0.2 + 0.1) == as_grade(sum([1 / 9] * 9)) == Grade("correct", 1.0)
    assert as_grade(0.1 + 0.2) == as_grade(0.3) == Grade("wrong", 0.3)
    assert as_grade(0.3 - 0.2 - 0.1) == Grade("wrong", 0.0)
    assert as_grade(0.999) == Grade("wrong", 0.999)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "response", "unfinished"),
    [
        ("2+2 <think>\n", "it is 4, but wait", True),
        ("2+2 <think>\n", "it is 4</think>\n4", False),
        ("2+2 <think>\n", "it is 4</think>\n", True),
        ("2+2 <think>\n", "it is 4</think>\n4\n<think>or", True),
        ("2+2 <think>\n\n</think>\n\n", "4", False),
        ("2+2 ", "\n<think>it is 4", True),
        ("2+2 ", "<think>it is 4</think> 4", False),
        ("2+2 ", "[THINK]it is 4", True),
        ("What is <think>? ", "A tag.", False),
        ("2+2 ", "The tag <thinking> is no token here.", False),
    ],
)
def test_thinking_must_end_in_an_answer(prompt, response, unfinished, special):
    chat = Chat(TINY)
    if special:
        chat.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    prompt, response = (chat.tokenizer.encode(text, add_special_tokens=False) for text in (prompt, response))
    assert Response.of(chat, prompt, response, False).unfinished_thinking == unfinished
    assert Response.of(chat, prompt, [*response, chat.end_of_turn], True).unfinished_thinking == unfinished


@pytest.mark.parametrize("opening", ["<think>\n", "<think>\nOkay,"])
def test_sft_closes_the_thinking_that_the_template_opens(opening):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    chat = Chat(TINY.model_copy(update={"chat_template": template}))
    solutions = ["#### 4", "so 4</think>#### 4"]
    spans = demonstrations([Problem("", "2+2", solution=each) for each in solutions], chat)
    taught = [Response.of(chat, span.tokens[: span.trained[0]], span.tokens[span.trained[0] :], True) for span in spans]
    assert [(each.text, each.unfinished_thinking) for each in taught] == [
        ("</think>\n\n#### 4", False),
        (solutions[1], False),
    ]
    assert Response.of(chat, spans[0].tokens[: spans[0].trained[0]], chat.response("#### 4"), True).unfinished_thinking


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_thinking_in_special_tokens_is_taught_as_those_and_is_not_graded(tags, monkeypatch):
    tokenizer = deepcopy(Chat(TINY).tokenizer)
    tokenizer.add_tokens(list(tags), special_tokens=True)
    monkeypatch.setattr("nudgeflow.models.chat.load_tokenizer", lambda _: tokenizer)
    chat, solution = Chat(TINY), rf"{tags[0]}\boxed{{5}}?{tags[1]}It is 4."
    [span] = demonstrations([Problem("", "2+2", solution=solution)], chat)
    prompt, taught = span.tokens[: span.trained[0]], span.tokens[span.trained[0] :]
    assert set(tokenizer.convert_tokens_to_ids(list(tags))) < set(taught)
    text = Response.of(chat, prompt, taught, True).text
    assert (text, extract_answer(text)) == (solution, "4")


def test_the_models_own_token_opens_thinking_anywhere():
    chat = Chat(TINY)
    chat.tokenizer.add_tokens(["<think>", "</think>"])
    assert Response.of(chat, (5,), chat.response("Okay. <think>maybe 4"), True).unfinished_thinking
