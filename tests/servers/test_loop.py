"""The whole loop, with no command after `deploy` and `serve`."""

import subprocess
from contextlib import suppress
from statistics import fmean

import httpx
import loop
import pytest
import tickets
import weekly
from inprocess import InProcess
from servers.stack import isolated_shell, kill_tree, wait_for

pytestmark = pytest.mark.slow


def test_users_feedback_reaches_a_served_version_twice(tmp_path):
    shell = isolated_shell(loop.workspace(tmp_path / "team").root)
    registry, log = weekly.registry_of(InProcess(shell.root)), (tmp_path / "deploy.log").open("w")
    command = ["nudgeflow", "deploy", "--cron", "* * * * *", "--serve"]
    with log:
        schedule = subprocess.Popen(command, cwd=shell.root, env=shell.environment, stdout=log, stderr=log)
    try:
        wait_for(registry.champion, "the first champion")
        with tickets.served(shell, "--record", "--canary", "0.5") as client:

            def gauge(name):
                metrics = httpx.get(str(client.base_url.join("/metrics")), trust_env=False).text
                return int(float(metrics.partition(f"\nnudgeflow_{name} ")[2].split()[0]))

            for turn, untaught in enumerate(loop.UNTAUGHT):
                champion, marks = gauge("version"), loop.missed_teams(client, untaught)
                before = loop.use(client, marks, 120, seed=turn)[champion]
                wait_for(lambda old=champion: taught_by(registry, gauge("canary"), old), "a canary")
                loop.use(client, marks, 300, seed=10 + turn)
                wait_for(lambda old=champion: gauge("version") != old, "a promotion")
                after = loop.use(client, marks, 60, seed=20 + turn)[gauge("version")]
                assert fmean(after) > fmean(before) + 0.2
    finally:
        kill_tree(schedule)


def taught_by(registry, number, teacher):
    with suppress(KeyError):
        return number and registry.resolve(str(number)).facts["started_from"] == str(teacher)
