"""The client's concurrency and failures, against a small server that speaks vLLM's completions API."""

import asyncio
import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nudgeflow.errors import InputError
from nudgeflow.sampling import Request
from nudgeflow.sampling.vllm.client import VllmClient, VllmError


class Handler(BaseHTTPRequestHandler):
    """Answers each request with its seed as the one token, once `before_reply` has given the status."""

    def do_GET(self):
        self.reply(self.server.health, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"]))
        choice = {"token_ids": [body["seed"]], "logprobs": {"token_logprobs": [-1.0]}}
        self.reply(self.server.before_reply(body["seed"]), {"choices": [choice]})

    def reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size, health = 128, 200

    def handle_error(self, *_):
        """The client has given the request up."""


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.address, server.seen, server.ended = f"127.0.0.1:{server.server_port}", [], threading.Event()
        server.before_reply = lambda seed: 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def generate(url, count):
    with closing(VllmClient(url, "key", timeout=600)) as client:
        completions = client.generate([Request((5,), 1, seed) for seed in range(count)], 1.0, frozenset())
    return [done.tokens[0] for done in completions]


def test_requests_are_in_flight_together_and_come_back_in_order(server):
    together = threading.Barrier(40, timeout=60)
    server.before_reply = lambda seed: (together.wait(), 200)[1]
    assert generate(f"http://{server.address}", 40) == list(range(40))
    assert generate(f"http://{server.address}", 0) == []


def test_a_thread_that_runs_an_event_loop_can_generate(server):
    async def cell():
        return generate(f"http://{server.address}", 3)

    assert asyncio.run(cell()) == [0, 1, 2]


def test_a_refusal_does_not_wait_for_the_other_requests(server):
    server.before_reply = lambda seed: 400 if seed == 2 else (server.ended.wait(), 200)[1]
    with pytest.raises(InputError, match="max-model-len"):
        generate(f"http://{server.address}", 3)


def test_requests_are_given_up_when_the_engine_dies(server):
    server.health, server.before_reply = 503, lambda seed: (server.ended.wait(), 200)[1]
    with pytest.raises(VllmError, match="has died"):
        generate(f"http://{server.address}", 3)


@pytest.mark.parametrize(("login", "sent"), [("", "Bearer key"), ("me:word@", "Basic bWU6d29yZA==")])
def test_a_login_in_the_url_takes_the_place_of_the_key(server, login, sent):
    generate(f"http://{login}{server.address}/v1", 1)
    assert server.seen == [("/v1/completions", sent)]


@pytest.mark.parametrize(("variable", "scheme"), [("http_proxy", "http://"), ("all_proxy", "")])
def test_only_another_host_is_reached_through_the_proxy(server, monkeypatch, variable, scheme):
    for name in ("http_proxy", "no_proxy"):
        monkeypatch.setenv(name, "")  # which also hides the upper-case one
    monkeypatch.setenv(variable, scheme + server.address)
    generate("http://vllm.invalid", 1)
    generate(f"http://{server.address}", 1)
    assert [path for path, _ in server.seen] == ["http://vllm.invalid/v1/completions", "/v1/completions"]


def test_time_in_the_servers_queue_is_no_timeout_but_silence_is(server):
    queue = threading.Lock()

    def one_at_a_time(seed):
        with queue:
            server.ended.wait(0.1)
        return 200

    with closing(VllmClient(f"http://{server.address}", "key", timeout=2)) as client:
        server.before_reply = one_at_a_time
        assert len(client.generate([Request((5,), 1, seed) for seed in range(35)], 1.0, frozenset())) == 35
        server.before_reply, client.timeout = lambda seed: server.ended.wait() and 200, 0.2
        with pytest.raises(VllmError, match=r"within 0\.2 seconds"):
            client.generate([Request((5,), 1, 0)], 1.0, frozenset())
