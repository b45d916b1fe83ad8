import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import open_grader

PLUGIN = """
import os, sys, time

def run(problem, response):
    return eval(response)

def spin():
    while True:
        pass
"""
MINE = Problem("", "", dataset="mine")


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Settings whose grader does what each response says."""
    (tmp_path / "obedient.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    return lambda **more: RewardSettings(**{"graders": {"mine": "obedient:run"}, "max_error_rate": 1} | more)


def outcomes(settings, responses):
    with open_grader(settings) as grader:
        return [(grade.verdict, grade.reward) for grade in grader.grade([MINE] * len(responses), responses)]


def test_every_outcome_is_told_apart_and_the_worker_recovers(own):
    expected = {
        "True": ("correct", 1.0),
        "spin()": ("timeout", 0.0),
        "0.25": ("wrong", 0.25),
        "time.sleep(30)": ("timeout", None),
        "None": ("unusable", None),
        "1 / 0": ("error", None),
        "os._exit(3)": ("error", None),
        "sys.exit(0)": ("error", None),
        "float('nan')": ("error", None),
        "7": ("error", None),
        "len(bytearray(200 << 20)) > 0": ("error", None),
        "'torch' not in sys.modules": ("correct", 1.0),
    }
    assert outcomes(own(seconds=0.2, memory_mb=128, workers=2, retries=0), list(expected)) == list(expected.values())


def test_queue_time_is_not_counted(own):
    assert outcomes(own(seconds=0.25, workers=1), ["time.sleep(0.2) or 1"] * 7) == [("correct", 1.0)] * 7


def test_datasets_go_to_their_own_graders_in_order(own):
    sum_ = Problem("", "", answer="2")
    code = Problem("", "", kind="code", tests={"style": "stdin", "inputs": [""], "outputs": ["2"]})
    with open_grader(own()) as grader:
        grades = grader.grade([sum_, MINE, code, sum_, MINE], ["#### 2", "0.5", "print(2)", "#### 3", "0.75"])
    assert [grade.reward for grade in grades] == [1, 0.5, 1, 0, 0.75]
    assert grader.counts == {"correct": 2, "wrong": 3}


def test_errors_past_the_rate_stop_the_stage(own):
    with open_grader(own(max_error_rate=0.05)) as grader:
        assert grader.grade([MINE], ["1 / 0"])[0].reward is None
        grader.grade([Problem("", "", answer="2")] * 100, ["2"] * 100)
        with pytest.raises(FatalError, match=r"2 of 2 .*ZeroDivisionError"):
            grader.grade([MINE], ["1 / 0"])


@pytest.mark.parametrize("path", ["missing:run", "obedient:missing", "obedient:os"])
def test_a_bad_import_path_is_an_input_error(own, path):
    with pytest.raises(InputError, match=path):
        outcomes(own(graders={"mine": path}), ["1"])


def test_a_thread_or_a_daemon_process_may_grade(own):
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(outcomes, own(), ["1"]).result() == [("correct", 1.0)]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(outcomes(own(), ["1"])), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert results.get() == [("correct", 1.0)]


@pytest.mark.parametrize(("name", "remedy"), [("maths", "Use math"), ("reward-model", "reward_model.name")])
def test_an_unusable_grader_name_is_refused(name, remedy):
    with pytest.raises(ValidationError, match=remedy):
        RewardSettings(graders={"mine": name})
