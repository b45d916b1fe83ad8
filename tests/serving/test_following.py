"""The server while the alias moves."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import served
import weekly
from loopback import HOST, free_ports
from served import FREE, JSON, LABELS, PROMPTS, version_and_choice, wait_until

from nudgeflow.serving import versions


@pytest.fixture
def server(shell, monkeypatch):
    monkeypatch.setattr(versions, "POLL_SECONDS", 0.05)
    with shell.inside(), served.serving(shell) as server:
        yield server


def promote(shell, number):
    shell("nudgeflow", "promote", number, "--reason", "a test")


def test_each_answer_is_its_versions_through_promotions_and_rollbacks(shell, server, three_versions):
    is_over, seen = threading.Event(), set()

    def client(first):
        for place in itertools.count(first):
            number, choice = version_and_choice(server.client, PROMPTS[place % len(PROMPTS)])
            assert choice.message.content == served.content_of(three_versions.scored[number][place % len(PROMPTS)])
            seen.add(number)
            if is_over.wait(0.1):
                return

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(client, first) for first in range(6)]
        try:
            for number, move in ((JSON, ()), (LABELS, ["rollback"]), (FREE, ["promote", FREE, "--reason", "a test"])):
                if move:
                    shell("nudgeflow", *move)
                wait_until(lambda number=number: number in seen or any(each.done() for each in clients))
        finally:
            is_over.set()
    assert [each.result() for each in clients] == [None] * 6
    assert seen == {FREE, LABELS, JSON}


def test_a_version_stays_loaded_for_its_requests_and_no_longer(shell, server):
    with server.service.versions.pick() as (old, _):
        promote(shell, FREE)
        wait_until(lambda: version_and_choice(server.client, "Hi")[0] == FREE)
        assert old.generator.is_alive()
    wait_until(lambda: len(list(shell.root.glob(".nudgeflow/tmp/*"))) == 1)
    assert not old.generator.is_alive()


def test_a_version_that_does_not_load_is_reported_once_and_tried_again_later(shell, server, monkeypatch, caplog):
    registry, polls, loads = weekly.registry_of(shell), [], []
    stored = {path: path.read_bytes() for path in shell.root.glob(".nudgeflow/mlflow/**/model.safetensors")}
    for path in stored:
        path.write_bytes(b"damaged")
    load = versions.chat_weights
    monkeypatch.setattr(versions, "chat_weights", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setattr(versions, "server_is_away", lambda _: polls.append(1))
    registry.set_alias("champion", FREE)
    wait_until(lambda: server.service.versions.trouble)
    polls.clear()
    wait_until(lambda: len(polls) > 5)
    assert (len(loads), caplog.text.count("Version 1 does not load, so version 3 stays")) == (1, 1)
    assert version_and_choice(server.client, "Hi")[0] == JSON
    assert "nudgeflow_stale 1.0" in server.http.get("/metrics").text
    for path, content in stored.items():
        path.write_bytes(content)
    clock = versions.time.monotonic
    with monkeypatch.context() as patch:
        patch.setattr(versions, "time", type("Later", (), {"monotonic": lambda: clock() + 60}))
        wait_until(lambda: version_and_choice(server.client, "Hi")[0] == FREE)
    assert "nudgeflow_stale 0.0" in server.http.get("/metrics").text


def test_the_last_version_answers_while_the_registry_is_away(shell, server, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://{HOST}:{free_ports(1)[0]}")
        wait_until(lambda: server.service.versions.trouble)
        assert {version_and_choice(server.client, "Hi")[0] for _ in range(10)} == {JSON}
    wait_until(lambda: not server.service.versions.trouble)
    assert caplog.text.count("MLflow does not answer") == 1
