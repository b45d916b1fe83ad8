"""The supervisor and the heartbeat, on real processes that work, wait or hang in the ways a stage can."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nudgeflow.executors.base import Attempt, AttemptError, supervise
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import heartbeat_path
from nudgeflow.workspace.repository import Workspace

PATIENCE = 4
PROGRAM = """
import os, signal, subprocess, sys, threading, time
from pathlib import Path
from nudgeflow.pipeline.progress import heartbeat

def for_longer_than_the_limit(work):
    end = time.monotonic() + {patience} + 3
    while time.monotonic() < end:
        work()

with heartbeat(Path(sys.argv[1]), {patience}) as beat:
    {body}
"""
ALIVE = {
    "a long step": "for_longer_than_the_limit(lambda: None)",
    "a busy child": "for_longer_than_the_limit(lambda: subprocess.run([sys.executable, '-c', 'sum(range(10**7))']))",
    "a download": "for_longer_than_the_limit(lambda: (Path('part').write_bytes(bytes(9000)), time.sleep(0.2)))",
    "a wait for another run": "for_longer_than_the_limit(lambda: (beat(), time.sleep(0.2)))",
}
HUNG = {
    "a deadlock": "lock = threading.Lock(); lock.acquire(); lock.acquire()",
    "a stopped process": "os.kill(os.getpid(), signal.SIGSTOP)",
    "polling for ever": "[time.sleep(0.2) for _ in range(3000)]",
}


class Script:
    """An executor that runs a few lines of Python as the stage."""

    def __init__(self, body):
        self.source = PROGRAM.format(body=body, patience=PATIENCE)

    def start(self, attempt):
        beats, folder = heartbeat_path(attempt.request), attempt.request.parent
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen([sys.executable, "-c", self.source, beats], cwd=folder, stderr=log)
        while not beats.exists() and self.process.poll() is None:
            time.sleep(0.05)
        return self

    def wait(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds)

    def terminate(self):
        self.process.terminate()

    def close(self):
        self.process.kill()
        self.process.wait()


def attempt(folder, **executor):
    params = {"data": {"train": "sample"}, "executor": {"heartbeat_seconds": PATIENCE, **executor}}
    pipeline = Pipeline(Workspace(folder), params)
    return Attempt(pipeline, pipeline.stage("sft"), folder / "request.json")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """All at once, since they mostly wait."""
    with ThreadPoolExecutor(len(ALIVE | HUNG)) as pool:
        started = {name: (Script(body), tmp_path_factory.mktemp("attempt")) for name, body in (ALIVE | HUNG).items()}
        return {
            name: (pool.submit(supervise, script, attempt(folder)), script, folder)
            for name, (script, folder) in started.items()
        }


@pytest.mark.parametrize("name", ALIVE)
def test_slow_work_is_not_taken_for_a_hang(outcomes, name):
    assert outcomes[name][0].result() == 0


@pytest.mark.parametrize("name", HUNG)
def test_a_hang_is_noticed_and_killed(outcomes, name):
    outcome, script, _ = outcomes[name]
    with pytest.raises(AttemptError, match=r"sft has hung.*heartbeat_seconds"):
        outcome.result()
    assert script.process.returncode == -signal.SIGKILL


def test_a_deadlocked_stage_says_where_it_stands(outcomes):
    assert 'File "<string>", line 12' in (outcomes["a deadlock"][2] / "log").read_text()


def test_a_stage_out_of_time_may_save_before_it_ends(tmp_path):
    saving = "signal.signal(signal.SIGTERM, lambda *_: (Path('saved').touch(), sys.exit(143))); time.sleep(600)"
    limited = attempt(tmp_path, heartbeat_seconds=600, stages={"sft": {"timeout_seconds": 1.5}})
    with pytest.raises(AttemptError, match=r"sft was stopped after 1\.5 s"):
        supervise(Script(saving), limited)
    assert (tmp_path / "saved").exists()
