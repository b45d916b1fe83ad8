"""`nudgeflow deploy --serve` on one machine, with no server of the user's."""

import re
import subprocess

import psutil
import pytest
from loopback import HOST, webhook_of
from servers.stack import PrefectApi, isolated_shell, kill_tree, wait_for

pytestmark = pytest.mark.slow

SHORT = ["--set", "sft=off", "--set", "rl.phases=[{method: grpo, steps: 2}]", "--set", "schedule.revision=nightly"]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = isolated_shell(tmp_path_factory.mktemp("serve") / "a workspace")
    shell.root.mkdir()
    shell("nudgeflow", "init", ".", "--recipe", "smoke")
    return shell


@pytest.fixture
def told(shell):
    """What the webhook has heard."""
    with webhook_of(shell) as messages:
        yield messages


@pytest.fixture
def serving(shell, told):
    shell("git", "tag", "nightly")
    log = shell.root.parent / "serve.log"
    command = ["nudgeflow", "deploy", "--cron", "* * * * *", "--serve", *SHORT]
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=shell.root, env=shell.environment, stdout=output, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"PREFECT_API_URL=(\S+)", log.read_text())

    try:
        yield process, PrefectApi(wait_for(address, "the deployment")[1])
    finally:
        kill_tree(process)


def test_a_served_schedule_retrains_tells_of_failures_and_stops_cleanly(shell, serving, told):
    process, prefect = serving
    run = prefect.first_scheduled_run()
    prefect.pause_schedule()
    run = prefect.ended(run)
    assert run["auto_scheduled"] and run["state_name"] == "Completed", run["state"]["message"]
    assert [int(version.version) for version in shell.mlflow.search_model_versions()] == [1]

    shell("git", "tag", "--delete", "nightly")
    assert prefect.ended(prefect.trigger())["state_name"] == "Failed"
    (failure,) = [message["text"] for message in told if message["event"] == "failed"]
    assert "git knows no 'nightly'" in failure

    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    assert process.wait(120) == 0
    assert not psutil.wait_procs(family, timeout=60)[1]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--cron", "0 2 * * *"], "Add --serve"),
        (["--serve", "--set", "executor.kind=pool"], "Set PREFECT_API_URL"),
        (["--serve", "--set", f"compute.engine.url=http://me:hunter2@{HOST}"], "holds a password"),
        (["--serve", "--cron", "nightly"], "--cron 'nightly' is not valid"),
    ],
)
def test_a_deployment_that_could_not_work_is_refused(shell, arguments, remedy):
    message = shell("nudgeflow", "deploy", *arguments, status=2).stderr
    assert remedy in message and "hunter2" not in message
