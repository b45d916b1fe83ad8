import json

import pytest

from nudgeflow.config.loading import parse_settings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.pipeline.graders import needed_graders
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import grader_name
from nudgeflow.rewards.graders import open_grader

REPLY = "Your parcel left our depot today, and will arrive on Monday."
TOOLS = [{"type": "function", "function": {"name": "track"}}]
TRACK = {"name": "track", "arguments": {"order": 17, "carrier": "post"}}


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
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": TRACK}]}
    same = {"parameters": {"carrier": "post", "order": 17}, "name": "track"}
    calls = [same, TRACK | {"arguments": {"order": 18, "carrier": "post"}}, TRACK | {"name": "tracks"}, [TRACK, TRACK]]
    responses = [*(f"<tool_call>{json.dumps(each)}</tool_call>" for each in calls), "track order 17 carrier post"]
    assert rewards(responses, reply=reply, tools=TOOLS) == [1, 0.75, 0, 0.5, 0]
    assert rewards([REPLY + json.dumps(TRACK)], solution=REPLY, tools=TOOLS) == [0]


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
