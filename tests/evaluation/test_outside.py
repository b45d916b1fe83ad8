"""`evaluate` on an endpoint and on a file of answers."""

import csv
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tickets

KEY = "sk-0123456789abcdef"
QUICK = ["--on", "validation", "--set", "rewards.retry_delay_seconds=0"]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = tickets.workspace(tmp_path_factory.mktemp("outside") / "router")
    shell.environment["MINE"] = KEY
    return shell


@pytest.fixture(scope="module")
def rows(shell):
    with (shell.root.parent / "tickets.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def endpoint():
    """It answers `pay`, after the statuses in `failures`, and quotes the key in each error."""
    requests, failures = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            key = self.headers["Authorization"]
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"key": key})
            with lock:
                status = failures.pop() if failures else 200
            self.send_response(status)
            self.end_headers()
            reply = {"choices": [{"message": {"content": "pay"}}], "error": {"message": f"Bad key {key}"}}
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_): ...

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    lock = threading.Lock()
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests, failures
        server.shutdown()


def save(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def test_all_kinds_are_scored_on_the_same_rows(shell, rows, endpoint, tmp_path):
    url, requests, failures = endpoint
    failures += [429, 503]
    predicted = [{"subject": row["subject"], "body": row["body"], "answer": row["team"]} for row in reversed(rows)]
    file = save(tmp_path / "predicted.csv", predicted)
    result = shell.json("evaluate", url, file, "base", "--endpoint-model", "m", "--api-key-variable", "MINE", *QUICK)
    scores = result["sets"]["validation"]
    assert list(scores) == [f"m at {url}", file, "base"]
    hosted, saved, base = scores.values()
    pay = saved["classes"]["pay"]["problems"] / saved["problems"]
    assert 0 < pay < 1
    assert (hosted["score"], saved["score"], saved["minus_first"]["delta"]) == pytest.approx((pay, 1, 1 - pay))
    assert hosted["problems"] == saved["problems"] == base["minus_first"]["problems"] == len(requests) - 2
    system, user = (message["content"] for message in requests[0]["messages"])
    assert (system, user[:3], user[-2:], requests[0]["key"]) == ("Route.", "T: ", " =", f"Bearer {KEY}")
    assert KEY not in json.dumps(result) + Path(result["answers"], "validation.jsonl").read_text()


def test_an_empty_cell_is_a_wrong_answer(shell, rows, tmp_path):
    file = save(tmp_path / "some.csv", [row | {"response": "pay" * (row["team"] == "pay")} for row in rows])
    result = shell.json("evaluate", file, *QUICK)
    figures = result["sets"]["validation"][file]
    right = figures["classes"]["pay"]["problems"]
    assert figures["score"] == pytest.approx(right / figures["problems"])
    assert f"no answer to {figures['problems'] - right} problems" in result["notes"][0]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda rows: [row | {"answer": "pay"} for row in rows if row["team"] != "fix"], "has no answer to"),
        (lambda rows: [{"answer": row["team"]} for row in rows], "has no answer to"),
        (lambda rows: [row | {"answer": "pay", "response": "fix"} for row in rows], "--answer-column response"),
        (lambda rows: rows, "has no column 'answer'"),
    ],
)
def test_a_file_that_cannot_be_scored_in_full_is_refused(shell, rows, tmp_path, changed, message):
    file = save(tmp_path / "answers.csv", changed(rows))
    assert message in shell("nudgeflow", "evaluate", file, *QUICK, status=2).stderr


def test_the_golds_are_not_taken_for_answers(shell, tmp_path):
    sums = [{"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(4)]
    golds = save(tmp_path / "sums.csv", sums)
    (shell.root / "data/sums").mkdir()  # `data add` would want the columns of the workspace's prompt template
    shutil.copy(golds, shell.root / "data/sums")
    options = ["--on", "sums", "--set", "data.benchmarks=[sums]", "--set", "model.prompt_template=null"]
    assert "seems to hold the golds" in shell("nudgeflow", "evaluate", golds, *options, status=2).stderr
    beside = save(tmp_path / "beside.csv", [row | {"response": "2"} for row in sums])
    instead = save(tmp_path / "instead.csv", [row | {"answer": "2"} for row in sums])
    scores = shell.json("evaluate", beside, instead, *options)["sets"]["sums"]
    assert [each["score"] for each in scores.values()] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("failure", "status", "message"), [(401, 2, "Bad key Bearer ***"), (500, 1, "nothing is scored")]
)
def test_an_endpoint_that_fails_stops_the_command(shell, endpoint, failure, status, message):
    url, _, failures = endpoint
    failures += [failure] * 1000
    options = ["--endpoint-model", "m", "--api-key-variable", "MINE", *QUICK]
    said = shell("nudgeflow", "evaluate", url, *options, status=status).stderr
    assert (message in said, KEY in said) == (True, False)


def test_a_key_in_the_wrong_place_is_not_repeated(shell, endpoint):
    url, requests, _ = endpoint
    for words in ([url, "--api-key-variable", KEY], [f"{url}?key={KEY}"], [url, url]):
        assert KEY not in shell("nudgeflow", "evaluate", *words, "--endpoint-model", "m", status=2).stderr
    assert not requests
