"""A served model's feedback through the pipeline's stages, and a canary through the server."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import loop
import pytest
import served
import weekly
from inprocess import InProcess
from served import VERSION_HEADER, request, wait_until

from nudgeflow.feedback.dataset import read_answers
from nudgeflow.problem import read_problems
from nudgeflow.serving import versions


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    """Version 1 is the champion, and version 2 has learnt from its users."""
    shell = loop.workspace(tmp_path_factory.mktemp("loop") / "team")
    prepared = Path(next(each["path"] for each in shell.run()["stages"] if each["name"] == "prepare"))
    with served.serving(shell) as server:
        marks = loop.missed_teams(server.client, loop.UNTAUGHT[0])
    with served.serving(shell, record=True) as server:
        loop.use(server.client, marks, 120, seed=1, correcting=True)
        reply = server.client.chat.completions.create(**request(next(read_problems(prepared / "holdout.jsonl")).text))
        server.http.post("/v1/feedback", json={"id": reply.id, "score": 1}).raise_for_status()
    shell("nudgeflow", "data", "collect", "traffic")
    return shell, shell.run(), marks


@pytest.fixture
def marks(first_night):
    return first_night[2]


@pytest.fixture
def shell(first_night, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "POLL_SECONDS", 0.05)
    return InProcess(shutil.copytree(first_night[0].root, tmp_path / "team", symlinks=True))


def test_the_champion_is_continued_on_its_ratings_which_are_never_scored_on(first_night):
    shell, run, _ = first_night
    assert weekly.result_of(run, "sft") == {"skipped": True} and run["shipped"] == "feedback"
    assert weekly.result_of(run, "ratings")["overlap"] == 1
    assert run["gate"]["outcome"] == "undecided" and run["aliases"] == {"champion": 1, "challenger": 2}
    assert set(run["evaluation"]) == {"validation", "holdout"}
    lineage = shell.json("lineage", "nudgeflow@2")
    assert lineage["taught_by"] == [{"version": 1, "ratings": 120}]
    assert lineage["datasets"][-1]["dvc_hash"] in (shell.root / "data/traffic.dvc").read_text()
    assert "120 rated answers of version 1" in shell("nudgeflow", "lineage", "nudgeflow@2").stdout
    assert "Live rating" in (report := Path(run["report"]).read_text()) and "of 121" in report
    assert not [
        path
        for path in shell.root.glob(".nudgeflow/mlflow/**/*.*")
        if path.is_file() and b"\\n\\n&&&" in path.read_bytes()
    ]


def test_a_better_canary_is_promoted_by_its_ratings(shell, marks):
    with shell.inside(), served.serving(shell, record=True, canary=0.5) as server:
        found = loop.use(server.client, marks, 200, seed=2)
        assert fmean(found[2]) > fmean(found[1]) + 0.25 and min(map(len, found.values())) > 60
        shell("nudgeflow", "data", "collect", "traffic")
        [verdict] = shell.run()["gate"]["challengers"]
        assert verdict["outcome"] == "better" and f"in {len(found[2])} conversations" in verdict["reason"]
        wait_until(lambda: server.service.versions.number > 1)


def test_a_worse_canary_is_withdrawn_by_the_server_for_good(shell):
    registry = weekly.registry_of(shell)
    with shell.inside(), served.serving(shell, record=True, canary=0.5) as server:
        while server.service.versions.challenger:
            raw = server.client.chat.completions.with_raw_response.create(**request("?"))
            server.http.post("/v1/feedback", json={"id": raw.parse().id, "score": raw.headers[VERSION_HEADER] == "1"})
        wait_until(lambda: registry.aliases() == {"champion": 1})
    assert (
        registry.resolve("2").status == "worse" and "Withdrawn: as the canary" in registry.resolve("2").facts["reason"]
    )
    registry.set_alias("challenger", 2)
    with served.serving(shell, record=True, canary=0.5) as server:
        assert server.service.versions.challenger is None


def test_a_conversation_stays_with_one_version(shell):
    by_conversation = []
    with shell.inside(), served.serving(shell, record=True, canary=0.5) as server:
        for number in range(30):
            messages, seen = [{"role": "user", "content": "Hi"}], set()
            for turn in range(3):
                named = {"metadata": {"conversation_id": number}} if number % 2 else {}
                reply = server.http.post("/v1/chat/completions", json={"messages": messages, **named})
                said = "edited" if named else reply.json()["choices"][0]["message"]["content"]
                messages += [{"role": "assistant", "content": said}, {"role": "user", "content": f"And {turn}?"}]
                seen.add(reply.headers[VERSION_HEADER])
            by_conversation.append(seen)
    assert all(len(seen) == 1 for seen in by_conversation) and set.union(*by_conversation) == {"1", "2"}


def test_after_an_erasure_the_next_model_starts_from_the_base(shell):
    shell("nudgeflow", "promote", "2", "--reason", "a test")
    erased = next(read_answers(shell.root / "data/traffic"))
    assert "starts from the base" in shell("nudgeflow", "data", "erase", erased.id).stdout
    text = json.dumps(erased.messages[0]["content"]).encode()
    assert not [path for path in shell.root.rglob("*") if path.is_file() and text in path.read_bytes()]
    run = shell.run()
    assert weekly.result_of(run, "start") == {"skipped": True} and any("were erased" in note for note in run["notes"])
    assert weekly.result_of(run, "feedback")["new_ratings"] == 119


def test_sft_and_rl_run_again_only_when_their_recipe_changes(shell):
    phases = "rl={max_new_tokens: 8, phases: [{method: grpo, steps: 1}]}"
    run = shell.run(phases)
    assert all(weekly.result_of(run, name)["steps"] for name in ("sft", "rl:grpo", "feedback"))
    assert len(weekly.result_of(run, "export")["validation"]) == 3
    shell("nudgeflow", "promote", "3", "--reason", "a test")
    later = shell.run(phases, "feedback.epochs=1")
    assert [weekly.result_of(later, name) for name in ("sft", "rl:grpo")] == [{"skipped": True}] * 2
    assert later["shipped"] == ("start" if run["shipped"] == "feedback" else "feedback") and later["report"]


def test_unrated_traffic_changes_nothing_and_expiry_does_not_restart_training(shell):
    shell("nudgeflow", "promote", "2", "--reason", "a test")
    with served.serving(shell, record=True) as server:
        served.ask(server.client, "Hi")
    shell("nudgeflow", "data", "collect", "traffic")
    assert [each["name"] for each in shell.run()["stages"] if each["status"] == "ran"] == ["ratings"]
    for day in (shell.root / "data/traffic").glob("*.jsonl"):
        day.unlink()
    run = shell.run()
    assert (
        run["shipped"] == "start" and run["model"]["weights_sha256"] == shell.json("lineage")["model"]["weights_sha256"]
    )


def test_a_labelled_row_that_was_rated_is_trained_on_and_tests_nobody(shell, marks):
    asked = [each.messages[0]["content"].split() for each in read_answers(shell.root / "data/traffic")][:120]
    rows = [
        {"id": f"r{n}", "subject": subject, "body": mark, "team": marks[mark]}
        for n, (subject, mark) in enumerate(asked)
    ]
    weekly.add(shell, rows, "--append")
    run = shell.run()
    assert weekly.result_of(run, "start")["new_rows"] > 60
    assert [(each["problems"], each["outcome"]) for each in run["gate"]["challengers"]] == [(0, "undecided")]


def test_nothing_is_recorded_without_the_flag_and_bad_feedback_is_refused(shell):
    shutil.rmtree(shell.root / ".nudgeflow/traffic")
    with served.serving(shell) as server:
        reply = server.client.chat.completions.create(**request("Hi"))
        assert "--record" in server.http.post("/v1/feedback", json={"id": reply.id, "score": 1}).text
    assert not (shell.root / ".nudgeflow/traffic").exists()
    with served.serving(shell, record=True) as server:
        chunks = list(server.client.chat.completions.create(**request("Hi"), stream=True))
        pair = server.client.chat.completions.create(**request("Hi"), n=2)
        for body, status in [
            ({"id": chunks[0].id, "score": 0.5}, 200),
            ({"id": f"{pair.id}:1", "correction": "pay"}, 200),
            ({"id": pair.id, "score": 1}, 404),
            ({"id": chunks[0].id}, 400),
            ({"id": chunks[0].id, "score": 5}, 400),
            ({"id": chunks[0].id, "score": "NaN"}, 400),
            ({"id": chunks[0].id, "rating": 1}, 400),
        ]:
            assert server.http.post("/v1/feedback", json=body).status_code == status, body
