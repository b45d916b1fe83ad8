"""The whole loop, with no command after `deploy` and `serve`."""

import itertools
import subprocess
from functools import partial
from statistics import fmean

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
            seeds, champions = itertools.count(), [1]

            def has_learnt(marks):
                """Users go on asking meanwhile, so that each new canary is rated."""
                found, champion = loop.use(client, marks, 20, next(seeds)), registry.champion().number
                is_right = found.get(champion, [])
                return champion not in champions and len(is_right) > 5 and fmean(is_right) > 0.8 and champion

            for untaught in loop.UNTAUGHT:
                marks = loop.missed_teams(client, untaught)
                champions.append(wait_for(partial(has_learnt, marks), "a champion that has learnt the marks"))
        assert all(registry.resolve(str(number)).facts["shipped"] == "feedback" for number in champions[1:])
    finally:
        kill_tree(schedule)
