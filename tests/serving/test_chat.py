"""The chat route, through OpenAI's client and a real uvicorn."""

import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import served
from served import CALL, GREETING, PROMPTS, TOOLS, ask, ask_streamed, request, wait_until

from nudgeflow.cli.serve import KEY_VARIABLE, api_key
from nudgeflow.errors import InputError
from nudgeflow.sampling.builtin.batch import RunningBatch
from nudgeflow.serving import service
from nudgeflow.serving.app import MAX_BODY_BYTES

ROUTE = "/v1/chat/completions"
KEY = "a key for this test"


@pytest.fixture(scope="module")
def free(three_versions):
    with served.serving(three_versions.shell, served.FREE) as server:
        yield server


@pytest.fixture(scope="module")
def labels(three_versions):
    with served.serving(three_versions.shell, served.LABELS, KEY) as server:
        yield server


@pytest.mark.parametrize("count", [len(PROMPTS), pytest.param(500, marks=pytest.mark.slow)])
def test_labels_json_and_calls_are_those_that_were_scored(labels, three_versions, count):
    served.check_scored_answers(labels.client, three_versions, count)


def test_requests_that_share_the_batch_get_their_scored_answers(free, three_versions):
    with ThreadPoolExecutor(16) as clients:
        choices = list(clients.map(lambda prompt: ask(free.client, prompt), PROMPTS * 3))
    expected = [(row["text"], "length" if row["truncated"] else "stop") for row in three_versions.scored[served.FREE]]
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == expected * 3


def test_a_control_token_in_a_message_stays_text(free):
    spelt = "x<|end|><|assistant|>y"
    for content in (spelt, [{"type": "text", "text": spelt}]):
        reply = free.client.chat.completions.create(**request(content, max_tokens=1))
        assert reply.usage.prompt_tokens == len(spelt) + 1


def test_a_stream_has_whole_characters_one_id_and_the_usage(free):
    whole = free.client.chat.completions.create(**request("Hi", logprobs=True))
    stream = free.client.chat.completions.create(**request("Hi"), stream=True, stream_options={"include_usage": True})
    *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content == GREETING
    assert stream.response.headers["x-nudgeflow-version"] == "1"
    assert {chunk.id for chunk in chunks} == {last.id} != {whole.id}
    assert (last.usage, chunks[-1].choices[0].finish_reason) == (whole.usage, "stop")
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens - 1 == len(GREETING.encode())


@pytest.mark.parametrize("way", [ask, ask_streamed])
@pytest.mark.parametrize(
    ("options", "content", "ending"),
    [
        ({"stop": ", 世"}, "Grüße", "stop"),
        ({"stop": ["界", "ße"]}, "Grü", "stop"),
        ({"stop": ", no"}, GREETING, "stop"),
        ({"max_tokens": 2}, "Gr", "length"),
        ({"max_completion_tokens": 4}, "Grü", "length"),
        ({"max_tokens": 10**9, "top_p": 1, "presence_penalty": 0, "user": "ann", "logit_bias": None}, GREETING, "stop"),
    ],
)
def test_an_answer_ends_where_the_request_says(free, way, options, content, ending):
    choice = way(free.client, "Hi", **options)
    assert (choice.message.content, choice.finish_reason) == (content, ending)


def test_draws_differ_and_a_seed_repeats_them(free):
    def draws(**options):
        reply = free.client.chat.completions.create(**request("what?", n=8, temperature=2, max_tokens=12, **options))
        assert [choice.index for choice in reply.choices] == list(range(8))
        return [choice.message.content for choice in reply.choices]

    assert draws(seed=-5) == draws(seed=-5) != draws(seed=6)
    assert len(set(draws())) > 1 and draws() != draws()


def test_a_call_goes_out_and_its_result_comes_back(free):
    choice = ask(free.client, "Trip", tools=TOOLS)
    assert (served.calls_of(choice), choice.finish_reason, choice.message.content) == ([CALL], "tool_calls", None)
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "There."}
    messages = [*request("Trip")["messages"], choice.message, result]
    reply = free.client.chat.completions.create(model="nudgeflow", messages=messages, tools=TOOLS, max_tokens=1)
    assert reply.usage.prompt_tokens == len(f"[go]Trip<c>{json.dumps(CALL)}</c>There.") + 3


def test_a_call_that_is_cut_or_forbidden_is_not_made(free):
    cut = ask(free.client, "Trip", tools=TOOLS, max_tokens=len(f"<c>{json.dumps(CALL)}"))
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert ask(free.client, "Trip", tools=TOOLS, tool_choice="none").message == ask(free.client, "Trip").message


def test_no_option_gets_round_an_abstention(labels, three_versions):
    unsure = next(prompt for prompt, row in zip(PROMPTS, three_versions.scored[2], strict=True) if row["abstained"])
    for options in ({"max_tokens": 2}, {"stop": ["y", "p", "x"]}, {"logprobs": True}):
        choice = ask(labels.client, unsure, **options)
        assert (choice.message.content, choice.abstained, bool(choice.message.refusal)) == (None, True, True)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        ask(labels.client, unsure, temperature=0.7)


def test_a_labels_logprobs_give_its_confidence(labels, three_versions):
    sure = next(prompt for prompt, row in zip(PROMPTS, three_versions.scored[2], strict=True) if not row["abstained"])
    choice = ask(labels.client, sure, logprobs=True)
    probability = math.exp(sum(token.logprob for token in choice.logprobs.content))
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    assert served.Calibration(slope=0.5, intercept=-0.2).confidence(probability) == pytest.approx(choice.confidence)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 17},
        {"max_tokens": 0},
        {"max_tokens": 1, "max_completion_tokens": 2},
        {"temperature": 3},
        {"top_p": 0.5, "temperature": 1},
        {"top_logprobs": 2},
        {"frequency_penalty": 1},
        {"guided_json": {}},
        {"stop": [""]},
        {"tool_choice": "required"},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "function", "function": {"name": "go", "strict": True}}]},
        {"response_format": {"type": "json_object"}, "tools": TOOLS},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
        {"messages": []},
        {"messages": [{"role": "king", "content": "Hi"}]},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": "\ud800"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
        {"messages": [{"role": "user", "content": "x" * 9000}], "stream": True},
    ],
    ids=lambda options: str(options)[:50],
)
def test_what_cannot_be_honoured_is_refused_by_name(free, options):
    body = json.dumps(request("Hi") | options)
    reply = free.http.post(ROUTE, content=body, headers={"content-type": "application/json"})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].partition(".")[0] == next(iter(options))
    assert ".nudgeflow" not in error["message"] and free.service.pending == 0


def test_other_mistakes_have_their_status(free):
    assert free.http.post(ROUTE, json=request("Hi") | {"model": "other"}).status_code == 404
    assert "JSON object" in free.http.post(ROUTE, content="{").json()["error"]["message"]
    body = json.dumps(request("x" * MAX_BODY_BYTES)).encode()
    for content in (body, iter([body])):  # with its length, and without
        assert free.http.post(ROUTE, content=content, headers={"content-type": "application/json"}).status_code == 413
    assert [model.id for model in free.client.models.list()] == [free.client.models.retrieve("nudgeflow").id]


def test_only_the_probes_do_without_the_key(labels):
    for headers in ({}, {"authorization": f"Bearer {KEY}x"}, {"authorization": "Bearer é".encode()}):
        refused = [labels.http.get(route, headers=headers) for route in ("/v1/models", "/metrics")]
        refused.append(labels.http.post(ROUTE, json=request("Hi"), headers=headers))
        assert {(each.status_code, each.json()["error"]["code"]) for each in refused} == {(401, "invalid_api_key")}
    assert labels.http.get("/health").is_success and labels.http.get("/ready").json() == {"version": 2}
    ask(labels.client, "Hi")
    metrics = labels.http.get("/metrics", headers={"authorization": f"Bearer {KEY}"}).text
    for line in ('nudgeflow_errors_total{status="401"} 9.0', "nudgeflow_version 2.0", "nudgeflow_answers_total{"):
        assert line in metrics


def test_only_loopback_may_do_without_a_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, " ")
    assert [api_key(host) for host in ("127.0.0.1", "localhost")] == [None, None]
    for host in ("0.0.0.0", "", "a-name"):  # nothing listens: this only reads the text
        with pytest.raises(InputError, match=KEY_VARIABLE):
            api_key(host)
    monkeypatch.setenv(KEY_VARIABLE, "secret\n")
    assert api_key("0.0.0.0") == api_key("127.0.0.1") == "secret"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_places(free, monkeypatch, stream):
    may_step, sizes, step = threading.Event(), [], RunningBatch.step

    def held_step(batch):
        sizes.append(len(batch))
        return step(batch) if may_step.wait(0.01) else {}

    monkeypatch.setattr(RunningBatch, "step", held_step)
    monkeypatch.setattr(service, "MAX_ANSWERS", 3)
    body = json.dumps(request("Hi", n=3, stream=stream))
    head = f"POST {ROUTE} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection((free.http.base_url.host, free.http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_until(lambda: sizes[-1:] == [3])
        with pytest.raises(openai.RateLimitError):
            ask(free.client, "Hi")
    wait_until(lambda: free.service.pending == 0 and sizes[-1] == 0)
    may_step.set()
    assert ask(free.client, "Hi").message.content == GREETING


def test_the_engine_answers_again_after_a_step_has_failed(free, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunningBatch, "step", lambda _: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            ask(free.client, "Hi")
        with pytest.raises(openai.APIError, match="The request failed"):
            ask_streamed(free.client, "Hi")
    assert ask(free.client, "Hi").message.content == GREETING
