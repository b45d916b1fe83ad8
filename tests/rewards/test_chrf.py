import json

import pytest

from nudgeflow.config.loading import parse_settings
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.envs import Action, graded_answers
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.pipeline.graders import needed_graders
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import grader_name
from nudgeflow.rewards.graders import open_grader
from nudgeflow.system.batching import run_together

REPLY = "Your parcel left our depot today, and will arrive on Monday."
TOOLS = [{"type": "function", "function": {"name": "track"}}]
TRACK = {"name": "track", "arguments": {"order": 17, "carrier": "post"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": TRACK}]}


def rewards(responses, **row):
    with open_grader(RewardSettings()) as grader:
        grades = grader.grade([Problem("", "Where is it?", "dialogue", **row)] * len(responses), responses)
    return [grade.reward for grade in grades]


def test_a_reply_earns_more_the_closer_it_is():
    responses = [f"<think>Hm.</think> {REPLY}", "The parcel will arrive on Monday.", "We sell hats.", ""]
    same, near, far, empty = rewards(responses, solution=f"<think>Look it up.</think>{REPLY}")
    assert 1 == same > near > 0.4 > far > empty == 0


def test_rambling_earns_less_than_a_short_reply():
    short, rambling = rewards(["Your parcel will arrive on Monday.", f"{REPLY} " * 5], solution=REPLY)
    assert short > rambling


def test_calls_are_compared_as_calls():
    same = {"parameters": {"carrier": "post", "order": 17}, "name": "track"}
    calls = [same, TRACK | {"arguments": {"order": 18, "carrier": "post"}}, TRACK | {"name": "tracks"}, [TRACK, TRACK]]
    responses = [*(f"<tool_call>{json.dumps(each)}</tool_call>" for each in calls), "track order 17 carrier post"]
    assert rewards(responses, reply=CALLING, tools=TOOLS) == [1, 0.75, 0, 0.5, 0]
    assert rewards([REPLY + json.dumps(TRACK)], solution=REPLY, tools=TOOLS) == [0]


def test_calls_in_a_model_s_own_form_are_compared_too():
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}"
        "{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<call={{ call.function.name }}>{{ call.function.arguments | tojson }}</call>{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    chat = Chat(ModelSettings(name="builtin:tiny", chat_template=template))
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<call=(?P<name>\w+)>", "close": "</call>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls | {"transform": call}}
    chat.tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    problem = Problem("", "Where is it?", "dialogue", reply=CALLING, tools=TOOLS)
    text = f"<call=track>{json.dumps(TRACK['arguments'])}</call>"
    with open_grader(RewardSettings()) as grader:
        env = graded_answers(grader)(chat)

        async def episode():
            await env.reset(problem, 0)
            return await env.step(Action(chat.response(text), text))

        assert run_together([episode()])[0].grade.reward == 1


@pytest.mark.parametrize("fitting", ["", "chrf"])
def test_a_judge_that_is_set_grades_dialogue(fitting):
    talk = Problem("", "Hi", "dialogue", solution=REPLY, grader=fitting)
    judges = [{}, {"reward_model": {"name": "m"}}, {"rubric": {"url": "http://127.0.0.1/v1", "model": "m"}}]
    assert [grader_name(RewardSettings(**each), talk) for each in judges] == ["chrf", "reward-model", "rubric"]


def test_a_prompt_with_no_reply_needs_a_judge():
    with pytest.raises(InputError, match="needs a judge"):
        rewards(["Hello"])
    settings = parse_settings({"data": {"train": "talk"}})
    assert needed_graders(settings, {"talk": ["dialogue:chrf"]}) == ["chrf"]
    with pytest.raises(InputError, match="prompts with no reply"):
        needed_graders(settings, {"talk": ["dialogue:chrf", "dialogue"]})
