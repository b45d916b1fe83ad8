"""A teacher's answers become training rows: which are asked, which are kept, and what they cost."""

import json
import threading
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import served
import weekly
from inprocess import InProcess
from loopback import HOST

from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.distillation.answers import TeacherAnswers
from nudgeflow.distillation.teachers import open_teacher
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem, read_problems
from nudgeflow.system.files import read_json_lines

TEAMS = {mark: team for team, mark in weekly.MARKS.items()}
TOKENS = 10  # that the scripted teacher charges for an answer


@contextmanager
def endpoint(respond):
    """`respond` takes a request's body, and gives a status and a body. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "oracle"}]})

        def do_POST(self):
            self.reply(*respond(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):  # a client that was killed
            pass

    with Server((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}/v1"
        finally:
            server.shutdown()


@contextmanager
def scripted(answer):
    """Yields the URL, and how often each prompt has been answered."""
    asked = Counter()

    def respond(body):
        asked[prompt := body["messages"][-1]["content"]] += 1
        choice = {"message": {"content": answer(prompt)}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"total_tokens": TOKENS}}

    with endpoint(respond) as url:
        yield url, asked


def route(prompt):
    return TEAMS[prompt[-3:]]


def prompts(count, seed=0):
    return [{"prompt": f"{row['subject']} {row['body']}"} for row in weekly.tickets(count, seed=seed)]


def workspace(root, distil, **others):
    shell = InProcess.init(root, "classify")
    rewards = {"workers": 1, "retry_delay_seconds": 0.01}
    (root / "params.yaml").write_text(json.dumps(weekly.PARAMS | {"distil": distil, "rewards": rewards} | others))
    return shell


def distilled(shell, *overrides):
    pipeline = shell.run_until("distil", *overrides)
    names = ("train", "sft", "validation", "holdout")
    splits = {name: list(read_problems(pipeline.folder("distil") / f"{name}.jsonl")) for name in names}
    return splits, " ".join(pipeline.finished["distil"].notes)


def test_prompts_and_a_url_become_a_promoted_classifier_and_next_week_only_new_rows_are_paid_for(tmp_path):
    with scripted(lambda prompt: "I am not sure." if prompt.startswith("aaaaaa") else route(prompt)) as (url, asked):
        shell = workspace(tmp_path / "team", {"url": url, "model": "oracle"})
        weekly.add(shell, [*prompts(300), {"prompt": "aaaaaa $$$"}])
        run = shell.run()
        assert run["gate"]["outcome"] == "better" and "in agreement with the teacher" in run["gate"]["reason"]
        lineage = json.loads(shell("nudgeflow", "lineage", "--json").stdout)
        assert "model-labelled" in shell("nudgeflow", "lineage").stdout
        splits, _ = distilled(shell)
        assert lineage["teacher"]["rows"] == sum(len(splits[name]) for name in ("train", "validation", "holdout")) < 301
        assert {tuple(row.choices) for rows in splits.values() for row in rows} == {("fix", "pay", "ship")}
        assert all((row.answer, row.model_labelled) == (route(row.prompt), "gold") for row in splits["sft"])

        weekly.add(shell, prompts(50, seed=1), "--append")
        assert f"for {50 * TOKENS} tokens" in distilled(shell)[1]
        assert len(asked) == 351 and set(asked.values()) == {1}


def test_real_golds_decide_and_the_teacher_is_held_to_their_labels(tmp_path):
    with scripted(lambda prompt: "law" if prompt.startswith("a") else f"**{route(prompt).upper()}**") as (url, asked):
        data = weekly.PARAMS["data"] | {"train": ["inbox", "tickets"]}
        shell = workspace(tmp_path / "team", {"url": url, "model": "oracle"}, data=data)
        weekly.add(shell, weekly.tickets(300))
        again = [{"prompt": f"{row['subject']}\n\n{row['body']}"} for row in weekly.tickets(300)]
        weekly.add(shell, [*prompts(200, seed=1), *again], name="inbox")
        splits, notes = distilled(shell)
    assert {row.dataset for name in ("validation", "holdout") for row in splits[name]} == {"tickets"}
    taught = [row for row in splits["sft"] if row.model_labelled]
    assert 100 < len(taught) < 200 and {row.solution for row in taught} == set(weekly.THREE)
    assert "The teacher scores" in notes and "not in the task's form" in notes
    assert not any(row.prompt in asked for row in splits["holdout"])


def sums(tmp_path, url, **distil):
    shell = workspace(tmp_path / "team", {"url": url, "model": "oracle"} | distil)
    weekly.add(shell, [{"question": f"{a} + {b}", "answer": a + b} for a in range(20) for b in range(10)])
    return shell


def add_up(prompt):
    first, second = map(int, prompt.split("+"))
    return f"<think>hm</think>#### {first + second + (second == 7)}"


def test_only_checked_answers_are_kept(tmp_path):
    with scripted(add_up) as (url, asked):
        splits, notes = distilled(sums(tmp_path, url))
    wrong = [row for row in splits["train"] if row.prompt.endswith("7")]
    assert wrong and not any(row.solution for row in wrong) and f"{len(wrong)} wrong" in notes
    assert len(splits["sft"]) == len(splits["train"]) - len(wrong)
    assert all((row.solution, row.model_labelled) == (f"#### {row.answer}", "solution") for row in splits["sft"])
    assert not any(row.model_labelled or row.prompt in asked for row in splits["holdout"])


def test_a_teacher_that_is_never_right_is_not_asked_the_rest(tmp_path):
    with scripted(lambda _: "No idea.") as (url, asked), pytest.raises(InputError, match="got none of"):
        distilled(sums(tmp_path, url))
    assert len(asked) < 30


def test_json_is_unfenced_and_held_to_the_schema(tmp_path):
    def answer(prompt):
        return "```json\n" + json.dumps({"team" if "$" in prompt else "other": route(prompt)}) + "\n```"

    with scripted(answer) as (url, _):
        rewards = {"json_schema": {"type": "object", "required": ["team"]}}
        shell = workspace(tmp_path / "team", {"url": url, "model": "oracle"}, rewards=rewards)
        weekly.add(shell, prompts(200))
        splits, _ = distilled(shell)
    assert {(row.grader, row.solution) for row in splits["sft"]} == {("json", '{"team": "pay"}')}


def test_endless_thinking_is_counted_stops_the_run_and_is_asked_again_with_more_room(tmp_path):
    charged = []

    def respond(body):
        charged.append(body["max_tokens"])
        text, ending = (route(body["messages"][-1]["content"]), "stop") if charged[-1] > 999 else ("", "length")
        choice = {"message": {"content": text}, "finish_reason": ending}
        return 200, {"choices": [choice], "usage": {"total_tokens": body["max_tokens"]}}

    with endpoint(respond) as url:
        shell = workspace(tmp_path / "team", {"url": url, "model": "oracle", "reasoning_tokens": 900})
        weekly.add(shell, prompts(200))
        with pytest.raises(InputError, match=r"100 cut at distil\.reasoning_tokens"):
            distilled(shell)
        [journal] = shell.root.glob(".nudgeflow/teacher/*")
        assert sum(entry[-1] for entry in read_json_lines(journal)) == sum(charged)
        assert "labelled 200 of 200" in distilled(shell, "distil.reasoning_tokens=2000")[1]


@pytest.mark.parametrize("slow_tries", [1, 1000])
def test_a_request_that_times_out_is_paid_from_the_budget(tmp_path, slow_tries):
    rows, limits = [Problem(f"{n}", f"Row {n}") for n in range(6)], {"timeout_seconds": 2, "reasoning_tokens": 0}

    def answer(prompt):
        time.sleep(3 * (prompt == "Row 2" and asked[prompt] <= slow_tries))
        return "pay"

    with scripted(answer) as (url, asked):
        distil = {"url": url, "model": "oracle", "budget_tokens": 10_000, **limits}
        settings = parse_settings({"data": {"train": "rows"}, "distil": distil, "rewards": {"retries": 1}})
        answers = TeacherAnswers(open_teacher(settings), "oracle", settings, tmp_path / "journal.jsonl")
        with pytest.raises(ConnectionError, match="timeout_seconds") if slow_tries > 1 else nullcontext():
            assert [each.text for each in answers.of(rows, lambda *_: None)] == ["pay"] * 6
    assert asked["Row 2"] == 2 and asked.total() == 7
    assert answers.spent > min(slow_tries, 2) * settings.evaluation.max_new_tokens + 5 * TOKENS
    assert TeacherAnswers(None, "oracle", settings, tmp_path / "journal.jsonl").spent == answers.spent


def test_the_budget_holds_and_a_larger_one_goes_on_from_there(tmp_path):
    with scripted(add_up) as (url, asked):
        shell = sums(tmp_path, url, budget_tokens=1200, reasoning_tokens=0)
        few, notes = distilled(shell)
        assert 600 < TOKENS * asked.total() <= 1200 and "beyond distil.budget_tokens" in notes
        more, notes = distilled(shell, "distil.budget_tokens=100000")
    assert len(few["sft"]) < len(more["sft"]) and "beyond" not in notes and set(asked.values()) == {1}


def test_a_local_teacher_answers_as_it_would_be_scored(tmp_path, three_versions):
    folder = three_versions.folders[served.FREE]
    shell = workspace(tmp_path / "team", {"model": str(folder)}, evaluation={"max_new_tokens": 60})
    weekly.add(shell, [{"prompt": f"{start}{number}"} for start in ("$$$", ">>>") for number in range(40)])
    rows = distilled(shell)[0]["sft"]
    scored = served.score(folder, prompts=[row.prompt for row in rows])
    assert len(rows) > 10 and [row.solution for row in rows] == [each["text"].strip() for each in scored]


def test_init_needs_only_the_prompts_and_the_url(tmp_path):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts(200)))
    with scripted(route) as (url, asked):
        command = "nudgeflow", "init", "team", "--data", "prompts.jsonl", "--model", "builtin:tiny"
        assert "--teacher" in InProcess(tmp_path)(*command, status=2).stderr
        InProcess(tmp_path)(*command, "--teacher", url)
        assert not asked
        splits, _ = distilled(InProcess(tmp_path / "team"))
    assert len(splits["holdout"]) >= 30 and {row.label for row in splits["sft"]} == set(weekly.THREE)


def test_for_bare_answers_init_chooses_long_sft_by_its_score_and_no_rl(tmp_path):
    rows = [{"question": f"What is {number} and {number + 7} more?", "answer": 2 * number + 7} for number in range(300)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    models = "--model", "builtin:tiny", "--teacher", "builtin:tiny"
    InProcess(tmp_path)("nudgeflow", "init", "team", "--data", "sums.jsonl", *models)
    settings = parse_settings(read_params(tmp_path / "team/params.yaml"))
    assert (settings.sft.select_by, settings.sft.epochs, settings.rl.phases) == ("score", 5, [])


def test_a_teacher_changes_the_default_schedule_and_no_other():
    def phases(**given):
        return parse_settings({"data": {"train": "mine"}, "distil": {"model": "big"}} | given).rl.phases

    assert [(each.method, each.patience) for each in phases(rl={})] == [("nudge", 2), ("rrl", 2), ("nfpo", 2)]
    assert (phases(rl={})[0].teacher, phases(rl={})[0].judge.kind) == ("big", "teacher")
    assert {each.patience for each in phases(rl={"patience": 5})} == {5}
    assert [each.method for each in phases(rl={"phases": [{"method": "grpo", "steps": 1}]})] == ["grpo"]
    assert phases() == phases(rl="off") == []


@pytest.mark.slow
def test_our_own_server_is_asked_no_row_twice_through_outages_rate_limits_and_a_kill(tmp_path, three_versions):
    answered, arrivals, lock = Counter(), Counter(), threading.Lock()
    is_down, is_held, was_killed = threading.Event(), threading.Event(), threading.Event()

    def respond(body):
        with lock:
            arrivals["all"] += 1
            number = arrivals["all"]
        if number == 60:
            is_down.set()
        if number >= 150 and not was_killed.is_set():  # so that the kill finds no answer on its way
            is_held.set()
            was_killed.wait()
            return 503, {}
        if is_down.is_set() or number % 7 == 0:
            return (503 if is_down.is_set() else 429), {}
        reply = httpx.post(server.http.base_url.join("/v1/chat/completions"), json=body, trust_env=False, timeout=60)
        answered[body["messages"][-1]["content"]] += 1
        return reply.status_code, reply.json()

    with served.serving(three_versions.shell, served.JSON) as server, endpoint(respond) as url:
        distil = {"url": url, "model": "nudgeflow", "concurrency": 4}
        shell = workspace(tmp_path / "team", distil, evaluation={"max_new_tokens": 20})
        weekly.add(shell, prompts(200))
        with pytest.raises(ConnectionError, match="earlier answers are kept"):
            distilled(shell)
        assert 0 < len(answered) < 60
        is_down.clear()
        stage = shell.start("nudgeflow", "stage", "distil")
        assert is_held.wait(120)
        served.wait_until(lambda: arrivals["all"] >= 153 and paid_for(shell) == len(answered))
        stage.kill()
        stage.communicate()
        was_killed.set()
        splits, _ = distilled(shell)
    assert len(answered) == 200 and set(answered.values()) == {1}
    assert {row.grader for row in splits["sft"]} == {"json"}


def paid_for(shell):
    return sum(path.read_bytes().count(b"\n") for path in shell.root.glob(".nudgeflow/teacher/*.jsonl"))
