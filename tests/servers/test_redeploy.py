"""What `deploy` does to the runs that wait, and how `deploy --serve` stops."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from loopback import HOST, free_ports
from servers.stack import PrefectApi, isolated_shell, kill_tree, wait_for

from nudgeflow.cli.schedule_worker import CLOSING_SECONDS, RECORDING_SECONDS

pytestmark = pytest.mark.slow

ENDLESS = ["--set", "sft=off", "--set", "rl.phases=[{method: grpo, steps: 100000}]"]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """With a server of its own, which outlives `deploy` and so can say how a run ended."""
    shell, [port] = isolated_shell(tmp_path_factory.mktemp("redeploy") / "workspace"), free_ports(1)
    shell.root.mkdir()
    shell("nudgeflow", "init", ".", "--recipe", "smoke")
    command = ["prefect", "server", "start", "--no-ui", "--host", HOST, "--port", str(port)]
    quick = shell.environment | {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5"}
    server = subprocess.Popen(command, env=quick, stdout=subprocess.DEVNULL)
    shell.environment["PREFECT_API_URL"] = f"http://{HOST}:{port}/api"
    try:
        wait_for(lambda: any(each.laddr.port == port for each in psutil.net_connections()), "the server")
        yield shell
    finally:
        kill_tree(server)


@pytest.fixture
def prefect(shell):
    return PrefectApi(shell.environment["PREFECT_API_URL"])


@contextmanager
def serving(shell, *arguments):
    """In a process group of its own, as a terminal's job is."""
    log = shell.root.parent / "serve.log"
    with log.open("w") as output:
        options = {"cwd": shell.root, "env": shell.environment, "stdout": output, "stderr": output}
        process = subprocess.Popen(["nudgeflow", "deploy", "--serve", *arguments], process_group=0, **options)
    try:
        wait_for(lambda: "Serving" in log.read_text() or process.poll() is not None, "the worker")
        assert process.poll() is None, log.read_text()
        yield process, log
    finally:
        kill_tree(process)


def now(prefect, run):
    return prefect.get(f"/flow_runs/{run['id']}")


def overdue_run(prefect):
    def scheduled():
        return [run for run in prefect.runs("scheduled-retrain", "Scheduled", "Late") if run["auto_scheduled"]]

    run = min(wait_for(scheduled, "the schedule's runs"), key=lambda run: run["expected_start_time"])
    due = datetime.fromisoformat(run["expected_start_time"]) + timedelta(seconds=1)
    wait_for(lambda: datetime.now(UTC) > due, "the run to be overdue")
    return run


def test_deploy_cancels_the_overdue_runs_of_the_schedule_that_it_replaces_and_no_others(shell, prefect):
    every_minute = ("nudgeflow", "deploy", "--cron", "* * * * *")
    shell(*every_minute, "--set", "seed=1")
    overdue, asked = overdue_run(prefect), prefect.trigger()
    own = prefect.post(f"/deployments/{prefect.deployment['id']}/create_flow_run", parameters={"overrides": ["seed=9"]})
    shell(*every_minute, "--set", "seed=1")  # as after a restart
    assert now(prefect, overdue)["state_type"] == "SCHEDULED"

    assert re.search(r"Cancelled \d overdue run", shell(*every_minute, "--set", "seed=2").stderr)
    assert now(prefect, overdue)["state_type"] == "CANCELLED"
    for run, overrides in ((asked, ["seed=2"]), (own, ["seed=9"])):
        waiting = now(prefect, run)
        assert (waiting["state_type"], waiting["parameters"]["overrides"]) == ("SCHEDULED", overrides)
        prefect.http.delete(f"/flow_runs/{run['id']}").raise_for_status()

    overdue = overdue_run(prefect)
    shell("nudgeflow", "deploy", "--cron", f"0 {(datetime.now(UTC).hour + 12) % 24} * * *", "--set", "seed=2")
    assert now(prefect, overdue)["state_type"] == "CANCELLED"


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.kill, signal.SIGINT)],
    ids=["SIGTERM", "Ctrl-C", "SIGINT to it alone"],
)
def test_a_stop_lets_the_run_checkpoint_and_starts_no_other(shell, prefect, send, number):
    shutil.rmtree(stage := shell.root / ".nudgeflow/stages/rl-grpo", ignore_errors=True)
    with serving(shell, *ENDLESS) as (process, log):
        run = prefect.trigger()
        wait_for(lambda: any(path.stat().st_size for path in stage.glob("*.work/metrics.jsonl")), "training")
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        wait_for(lambda: "stopping" in log.read_text(), "the run to hear of it")
        later = prefect.trigger()
        assert process.wait(120 + RECORDING_SECONDS + CLOSING_SECONDS) == 0
    assert list(stage.glob("*.work/checkpoints/step-*[0-9]"))
    assert (now(prefect, run)["state_type"], now(prefect, later)["state_type"]) == ("CRASHED", "SCHEDULED")
    assert not psutil.wait_procs(family, timeout=30)[1]
    prefect.http.delete(f"/flow_runs/{later['id']}").raise_for_status()


def test_a_run_that_does_not_stop_is_killed_when_its_grace_is_over(shell, prefect):
    with serving(shell, *ENDLESS, "--set", "executor.grace_seconds=1") as (process, log):
        run = prefect.trigger()
        wait_for(lambda: "rl:grpo: running" in log.read_text(), "training")
        for member in (family := psutil.Process(process.pid).children(recursive=True)):
            member.suspend()
        started = time.monotonic()
        process.terminate()
        assert process.wait(120) == 0
        assert time.monotonic() - started < 1 + RECORDING_SECONDS + CLOSING_SECONDS + 2
    assert now(prefect, run)["state_type"] == "CRASHED"
    assert not psutil.wait_procs(family, timeout=30)[1]
