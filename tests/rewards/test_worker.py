"""The fork server that graders and tools share."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.envs.tools.hosted import HostedToolbox
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import open_grader
from nudgeflow.system.batching import run_together

PLUGIN = '''
import os, signal, subprocess, sys, time

IMPORTED_BY = os.getpid()

def run(problem, response):
    return eval(response)

def hang():
    print(IMPORTED_BY, os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
    time.sleep(600)

class Tool:
    def run(self, code: str) -> str:
        """Evaluates.

        Args:
            code: An expression.
        """
        return eval(code)
'''
OWNER = """
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.rewards.pool import Pool

Pool("obedient:run", RewardSettings(wait_seconds=600)).map([(None, "hang()")])
"""
MINE = Problem("", "", dataset="mine")


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (tmp_path / "obedient.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)


def grades(responses, **settings):
    chosen = {"graders": {"mine": "obedient:run"}, "max_error_rate": 1, "retries": 0, "workers": 1}
    with open_grader(RewardSettings(**chosen | settings)) as grader:
        return grader.grade([MINE] * len(responses), responses)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_everything_ends_with_its_owner():
    with subprocess.Popen([sys.executable, "-c", OWNER], stderr=subprocess.PIPE) as owner:
        pids = list(map(int, owner.stderr.readline().split()))
        assert len(pids) == 3 and all(map(is_running, pids))
        owner.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_lost_server_is_an_outage_and_sigterm_is_ignored():
    terminate = "[os.kill(pid, signal.SIGTERM) for pid in (IMPORTED_BY, os.getpid())] and 1"
    lost, terminated, after = grades(["os.kill(IMPORTED_BY, signal.SIGKILL) or time.sleep(60)", terminate, "1"])
    assert lost.is_outage and "died" in lost.detail
    assert terminated.reward == after.reward == 1


def test_stopping_prints_nothing(capfd):
    assert grades(["1"])[0].reward == 1
    assert capfd.readouterr() == ("", "")


def test_workers_do_not_share_what_a_grader_opens_on_import():
    both = grades(["time.sleep(0.5) or {'reward': 1, 'pid': IMPORTED_BY}"] * 2, workers=2)
    assert len({grade.parts["pid"] for grade in both}) == 2


def test_tools_run_without_torch_and_outlast_sigterm():
    async def episode(session):
        await session.reset({}, 0)
        os.kill(int((await session.call("run", {"code": "os.getpid()"})).text), signal.SIGTERM)
        reply = await session.call("run", {"code": "'torch' in sys.modules"})
        await session.close()
        return reply.text

    with closing(HostedToolbox(ToolsEnvironment(tools="obedient:Tool"), RewardSettings())) as toolbox:
        assert run_together([episode(toolbox.session()) for _ in range(20)]) == ["false"] * 20


@pytest.mark.parametrize(("source", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(1)", "ended")])
def test_tools_that_cannot_be_imported_are_refused(tmp_path, source, cause):
    (tmp_path / "broken_tools.py").write_text(source)
    with pytest.raises(InputError, match=f"cannot be loaded: .*{cause}"):
        HostedToolbox(ToolsEnvironment(tools="broken_tools:Tool"), RewardSettings())
