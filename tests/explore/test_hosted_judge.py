"""A judge behind a local server that refuses and filters as the hosted providers do."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from loopback import HOST

from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.config.rewards import RubricSettings
from nudgeflow.errors import InputError
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.judges.language_model import (
    MOST_UNANSWERED,
    EndpointChat,
    JudgeUnavailableError,
    LanguageModelJudge,
)
from nudgeflow.problem import Problem
from nudgeflow.rewards.rubric import RubricGrader

FIX = Verdict(0, "2+3=5\n")


def refusal(status, code, message):
    return status, {"error": {"code": code, "message": message}}


def completion(content, ending="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": ending}]}


def plain(body):
    question = body["messages"][-1]["content"]
    return completion("Score: 7" if '"response"' in question else "REVISE 1" if "REVISE" in question else "2+3=5")


def reasoning(body):
    if "max_tokens" in body:
        return refusal(
            400, "unsupported_parameter", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."
        )
    if "temperature" in body:
        return refusal(400, "unsupported_value", "Unsupported value: 'temperature' does not support 0.")
    return plain(body) if body["max_completion_tokens"] > 900 else completion("", "length")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.route = self.path
        status, reply = self.server.answer(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.seen, server.url = [], f"http://{HOST}:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def review(provider, answer, *steps, kind="math", **settings):
    provider.answer, problem = answer, Problem("sum", "2+3", answer="5", kind=kind)
    with closing(EndpointChat(LlmJudgeSettings(url=provider.url, model="big", **settings))) as model:
        cases = [Case(problem, [step], first_new=0, complete=True) for step in steps or ["2+3=6\n"]]
        return LanguageModelJudge(model, 12, 64, with_plan=False).review(cases)


@pytest.mark.parametrize("kind", ["math", "general"])
def test_a_reasoning_model_intervenes_and_its_ways_are_learnt_once(provider, kind):
    assert review(provider, reasoning, kind=kind) == [FIX]
    assert [body.get("max_completion_tokens") for body in provider.seen] == [None, 12, 12, 4108, 4160]


def test_the_rubric_grader_can_use_it_too(provider):
    provider.answer = reasoning
    with closing(RubricGrader(RubricSettings(url=provider.url, model="big", cache=None))) as grader:
        assert grader.grade([Problem("sum", "2+3")], ["5"])[0].reward == 0.7


def test_a_thought_that_was_cut_off_is_no_verdict(provider):
    def thinking(body):
        return plain(body) if body["max_tokens"] > 900 else completion("<think>Should I say KEEP", "length")

    assert review(provider, thinking) == [FIX]


def test_a_judge_that_never_answers_ends_the_run_with_the_remedy(provider):
    with pytest.raises(InputError, match=r"never intervene.*raise explore\.judge\.reasoning_tokens"):
        review(provider, reasoning, *["2+3=6"] * MOST_UNANSWERED, reasoning_tokens=100)


@pytest.mark.parametrize(
    "filtered",
    [
        refusal(400, "content_filter", "Filtered."),
        refusal(400, "invalid_prompt", "Flagged."),
        refusal(400, "context_length_exceeded", "Too long."),
        completion(None, "content_filter"),
    ],
)
def test_a_refused_rollout_is_left_alone_and_the_others_are_judged(provider, filtered):
    verdicts = review(provider, lambda body: filtered if "rude" in str(body) else plain(body), "rude", "2+3=6")
    assert verdicts == [Verdict(parsed=False), FIX]


@pytest.mark.parametrize("status, code", [(404, "model_not_found"), (429, "insufficient_quota")])
def test_a_lasting_refusal_comes_at_once_in_the_providers_words(provider, status, code):
    with pytest.raises(InputError, match="See your plan"):
        review(provider, lambda body: refusal(status, code, "See your plan."))
    assert len(provider.seen) == 1


def test_a_rate_limit_spends_no_attempt_until_its_own_time_is_up(provider):
    def limited(body):
        return plain(body) if len(provider.seen) > 2 else refusal(429, "rate_limit_exceeded", "Slow down.")

    assert review(provider, limited, attempts=1) == [FIX]
    provider.seen.clear()
    with pytest.raises(JudgeUnavailableError, match="429"):
        review(provider, limited, attempts=1, rate_limit_seconds=0.6)


@pytest.mark.parametrize(
    "refused",
    [
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
        refusal(400, "invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum"),
    ],
)
def test_other_providers_refusals_of_one_text_are_no_outage(provider, refused):
    assert review(provider, lambda body: refused) == [Verdict(parsed=False)]
    assert len(provider.seen) == 1


@pytest.mark.parametrize(
    ("usage", "verdict"),
    [
        ({"total_tokens": 22}, FIX),
        ({"total_tokens": 12, "completion_tokens_details": {"reasoning_tokens": 10}}, FIX),
        ({"total_tokens": 12}, Verdict(parsed=False)),
    ],
)
def test_a_reply_that_hidden_thinking_cut_short_gets_more_tokens(provider, usage, verdict):
    def thinking(body):
        cut = completion("REV", "length")[1] | {"usage": usage | {"prompt_tokens": 10, "completion_tokens": 2}}
        return plain(body) if body["max_tokens"] > 900 else (200, cut)

    assert review(provider, thinking) == [verdict]


def test_the_query_of_a_url_follows_the_route(provider):
    provider.url += "?api-version=2024-10-21"
    assert review(provider, plain) == [FIX]
    assert provider.route == "/v1/chat/completions?api-version=2024-10-21"
