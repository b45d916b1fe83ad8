"""A user's grader that asks a judge over HTTP, with a real server that misbehaves."""

import socket
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from loopback import HOST

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import FatalError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import GraderOutageError, settle
from nudgeflow.rewards.graders import PerBatchGrader, open_grader

CLIENTS = {
    "urllib": "from urllib.request import build_opener, ProxyHandler\n"
    "def ask(url): return build_opener(ProxyHandler({})).open(url).read()",
    "httpx": "import httpx\nclient = httpx.Client(trust_env=False)\n"
    "def ask(url): return client.get(url).raise_for_status().text",
    "requests": "import requests\nsession = requests.Session()\nsession.trust_env = False\n"
    "def ask(url):\n    reply = session.get(url)\n    reply.raise_for_status()\n    return reply.text",
}
GRADER = """
def grade(problem, response):
    try:
        return float(ask(response))
    except Exception as error:
        raise RuntimeError("the judge failed") from error
"""
MINE = Problem("", "", dataset="mine")


@pytest.fixture
def judge():
    """A path lists what successive requests for it get, and the last repeats: /503/200."""
    asked = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            replies = self.path.split("/")[1:]
            reply = replies[min(asked[self.path], len(replies) - 1)]
            asked[self.path] += 1
            if reply == "slow":
                time.sleep(10)
            elif reply != "hang-up":
                self.send_response(int(reply))
                self.end_headers()
                self.wfile.write(b"0.75")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{HOST}:{server.server_port}", asked
        server.shutdown()


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(client="urllib", **more):
        (tmp_path / f"asks_with_{client}.py").write_text(CLIENTS[client] + GRADER)
        chosen = {"graders": {"mine": f"asks_with_{client}:grade"}, "retries": 2, "retry_delay_seconds": 0}
        return RewardSettings(**chosen | {"workers": 1, "max_error_rate": 1} | more)

    return settings


@pytest.mark.parametrize("client", CLIENTS)
def test_an_outage_is_retried_and_is_never_a_reward_of_zero(judge, settings, client):
    url, asked = judge
    with socket.socket() as deaf, open_grader(settings(client)) as grader:
        deaf.bind((HOST, 0))
        expected = {
            f"{url}/503/429/200": 0.75,
            f"{url}/hang-up/200": 0.75,
            f"{url}/500": None,
            f"{url}/401": None,
            f"http://{HOST}:{deaf.getsockname()[1]}": None,
            f"{url}/400": 0.0,  # the judge refuses this very response
        }
        grades = grader.grade([MINE] * len(expected), list(expected))
    assert [settle(grade).reward for grade in grades] == list(expected.values())
    assert (asked["/500"], asked["/400"], grader.counts.total()) == (3, 1, 6)


def test_a_slow_judge_is_an_outage(judge, settings):
    url, _ = judge
    with open_grader(settings(wait_seconds=2, retries=1)) as grader:
        recovered, lost = grader.grade([MINE] * 2, [f"{url}/slow/200", f"{url}/slow"])
    assert (recovered.reward, settle(lost).reward) == (0.75, None)
    assert "rewards.wait_seconds" in lost.detail


def test_the_limit_holds_for_each_model_and_set(judge, settings):
    url, _ = judge
    with open_grader(settings(max_error_rate=0.05)) as grader:
        PerBatchGrader(grader, "answers of base on holdout").grade([MINE] * 60, [f"{url}/200"] * 60)
        final = PerBatchGrader(grader, "answers of final on holdout")
        with pytest.raises(FatalError, match="2 of 3 answers of final on holdout"):
            final.grade([MINE] * 3, [f"{url}/200", f"{url}/400", f"{url}/400"])
        with pytest.raises(GraderOutageError, match="2 of 2"):  # which the flow retries
            final.grade([MINE] * 2, [f"{url}/503"] * 2)
