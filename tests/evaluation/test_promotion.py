"""A workspace that continues its champion and asks for approval, with real training and a real registry.

The tests tell one story and keep their order. To be quick, most runs call the stages in this process.
"""

import json
import time
from pathlib import Path

import pytest
from inprocess import InProcess
from loopback import webhook_of
from shell import Shell

from nudgeflow.config.loading import read_params
from nudgeflow.data.generator import write_sample_data
from nudgeflow.errors import InputError
from nudgeflow.system.files import read_json, read_json_lines, write_json_lines

pytestmark = pytest.mark.slow

SETTINGS = [
    "model.start_from=champion",
    "data.benchmarks=[sums, words]",
    "rl.phases=[]",
    "rewards.workers=1",
    "evaluation.out_of_distribution=[words]",
    "evaluation.max_problems={validation: 4}",
    "gate={require_approval: true, guards: {sums: 1}, min_gain: -1}",  # any model passes
]
SAMPLED = ["evaluation.sampling={k: 4}"]
# A little more training. The larger holdout takes in problems that version 1 was trained on.
LATER = ["data.holdout_share=0.15", "sft={learning_rate: 1.0e-5, max_rows: 16}"]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell, files = Shell(tmp_path_factory.mktemp("workspace")), tmp_path_factory.mktemp("files")
    shell("nudgeflow", "init", ".", "--recipe", "smoke")
    (shell.root / "params.yaml").write_text(json.dumps(read_params(shell.root / "params.yaml", SETTINGS)))
    for style, count in (("sums", 24), ("words", 4)):
        write_sample_data(files / style, style, count, seed=7)
        rows = [row | {"Steps": row["answer"].count("=")} for row in read_json_lines(files / style)]
        write_json_lines(shell.root / "data" / style / "rows.jsonl", [*rows, rows[0]])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shell.root)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield shell


@pytest.fixture(scope="module")
def registry(shell):
    from nudgeflow.tracking.registry import Registry
    from nudgeflow.workspace.repository import Workspace

    return Registry(Workspace(shell.root), "nudgeflow")


@pytest.fixture
def webhook(shell):
    with webhook_of(shell) as messages:
        yield messages


def run(*overrides, until="register"):
    return InProcess(Path.cwd()).run_until(until, *overrides)


def result(pipeline, stage):
    return pipeline.finished[stage].result


def options(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def champion(registry):
    return registry.champion().number


@pytest.fixture(scope="module")
def first(shell):
    return run(*SAMPLED)


def test_with_no_champion_training_starts_from_the_base(first):
    assert result(first, "start") == {"skipped": True}
    assert result(first, "gate")["delta"] > 0


def test_benchmarks_are_marked_sampled_and_sliced(first):
    summary = read_json(first.folder("evaluate") / "summary.json")
    assert [each["distribution"] for each in summary.values()] == ["in", "in", "in", "out"]
    rows = read_json_lines(first.folder("evaluate") / "results/sums/final.jsonl")
    final = summary["sums"]["models"]["final"]
    assert len(rows) == final["problems"] == result(first, "gate")["guards"]["sums"]["problems"] == 24
    sampled = {name: figures["score"] for name, figures in final["sampled"].items()}
    assert sampled["avg@4"] == pytest.approx(sum(sum(row["sample_scores"]) for row in rows) / 96)
    assert sampled["pass@4"] == pytest.approx(sum(any(row["sample_scores"]) for row in rows) / 24)
    assert 0 < sampled["avg@4"] < sampled["pass@2"] < sampled["pass@4"]
    assert summary["sums"]["models"]["base"]["sampled_truncated"] > final["sampled_truncated"]
    slices = summary["sums"]["slices"]
    assert (list(slices), list(slices["steps"])) == (["steps", "prompt length"], ["2", "3"])
    parts = [each["models"]["final"] for each in slices["steps"].values()]
    assert sum(part["score"] * part["problems"] for part in parts) == pytest.approx(final["score"] * 24)


def test_a_model_that_passes_waits_for_approval(shell, registry, first, webhook):
    assert (result(first, "gate")["decision"], registry.champion()) == ("kept", None)
    assert registry.resolve("1").facts["approval"] == "awaiting"
    shell("git", "config", "user.email", "a_b@localhost")
    assert "version 1" in shell("nudgeflow", "approve").stdout
    version = registry.champion()
    assert (
        version.facts.items()
        >= {"decision": "promoted", "approval": "approved", "reviewed_by": "a_b@localhost"}.items()
    )
    assert "approval of a&#95;b&#64;localhost" in shell.mlflow.get_model_version("nudgeflow", 1).description
    assert [(message["event"], message["model"]["version"]) for message in webhook] == [("promoted", 1)]


def test_its_own_promotion_gives_the_next_run_nothing_to_do(shell, first):
    again = shell.json("run", *options(*SAMPLED))
    assert {stage["status"] for stage in again["stages"]} == {"cached"}
    assert again["model"]["version"] == 1


def test_new_training_continues_the_champion(first):
    second = run(*LATER)
    assert (result(second, "start")["version"], result(second, "register")["version"]) == (1, 2)
    # Sixteen rows could not teach the base model this much.
    assert result(second, "evaluate")["holdout"]["final_minus"]["base"]["interval"][0] > 0
    assert result(second, "export") != result(first, "export")
    assert run(*LATER, "model.start_from=1", until="export").folder("export") == second.folder("export")


def test_the_flow_judges_again_when_the_champion_moves(shell, registry, webhook):
    from nudgeflow.tracking.promotion import approve

    pins = set(shell.root.glob(".nudgeflow/pins/*.json"))
    phase = ["data.holdout_share=0.15", "sft=off", "rl.phases=[{method: grpo, steps: 1}]"]
    flow = shell.start("nudgeflow", "run", "--json", *options(*phase))
    while set(shell.root.glob(".nudgeflow/pins/*.json")) == pins:  # until evaluation has chosen its opponent
        assert flow.poll() is None, flow.communicate()
        time.sleep(0.02)
    approve(registry, None, "someone")
    done = shell.finish(flow)
    assert "The registry changed meanwhile" in done.stderr
    summary = json.loads(done.stdout)
    gate = summary["gate"]
    assert (summary["model"]["version"], gate["incumbent_version"], champion(registry)) == (3, 2, 2)
    assert (gate["decision"], gate["awaiting_approval"]) == ("kept", True)
    assert [message["event"] for message in webhook] == ["awaiting"]
    assert next(stage["result"]["version"] for stage in summary["stages"] if stage["name"] == "start") == 1
    # Neither of the two was given these problems, but their ancestor was.
    assert gate["seen_in_training"] > 0
    assert (
        gate["problems"] + gate["seen_in_training"] == summary["evaluation"]["holdout"]["models"]["final"]["problems"]
    )


def test_a_verdict_against_a_former_champion_cannot_be_approved(shell, registry):
    from nudgeflow.tracking.promotion import approve

    assert result(run(*LATER, "seed=1"), "register")["version"] == 4
    with pytest.raises(InputError, match=r"(?s)Several.*3\. .*4\. "):
        approve(registry, None, "someone")
    approve(registry, "3", "someone")
    with pytest.raises(InputError, match="champion has changed"):
        approve(registry, "4", "someone")
    assert champion(registry) == 3
    again = run(*LATER, "seed=1")
    assert (result(again, "start")["version"], result(again, "gate")["incumbent_version"]) == (2, 3)
    assert result(again, "register")["weights_sha256"] == registry.resolve("4").facts["weights_sha256"]


def test_a_declined_version_keeps_the_reason(shell, registry):
    from nudgeflow.tracking.promotion import approve

    assert "--decline" in shell("nudgeflow", "approve", "--decline", " ", status=2).stderr
    shell("nudgeflow", "approve", "--decline", "too <b>terse</b>", "--by", "release-team")
    assert (
        registry.resolve("5").facts["reason"].startswith("Declined by release-team (too <b>terse</b>): the new model")
    )
    assert "<b>" not in shell.mlflow.get_model_version("nudgeflow", 5).description
    for version, message in (("5", "not awaiting approval. Declined"), ("9", "no version")):
        with pytest.raises(InputError, match=message):
            approve(registry, version, "someone")
    assert champion(registry) == 3


def test_after_a_rollback_runs_continue_the_restored_champion(registry):
    from nudgeflow.tracking.promotion import approve, roll_back

    unattended = [*LATER, "gate.require_approval=false", "gate.guards.sums=0.99"]
    assert result(run(*unattended, "seed=2", until="sft"), "start")["version"] == 3  # this run is interrupted
    assert roll_back(registry) == (3, 2)
    resumed = result(run(*unattended, "seed=2", until="gate"), "gate")
    assert resumed["decision"] == "kept"
    assert "continues version 3, which was rolled back" in resumed["reason"]

    fresh = run(*unattended, "seed=3")
    assert (result(fresh, "start")["version"], result(fresh, "gate")["incumbent_version"]) == (2, 2)
    assert (champion(registry), result(fresh, "gate")["awaiting_approval"]) == (2, True)
    approve(registry, "6", "someone")
    assert roll_back(registry) == (6, 2)


def test_a_guard_set_stops_a_model_that_forgot(shell):
    ruinous = ["sft.learning_rate=1", "sft.warmup_steps=0"]
    gate = result(run(*LATER, *ruinous, "gate.guards.sums=0.05", until="gate"), "gate")
    assert (gate["decision"], gate["awaiting_approval"]) == ("kept", False)
    assert gate["guards"]["sums"]["delta"] < -0.05
    assert "on sums it scores" in gate["reason"]


def test_a_version_of_another_base_model_is_not_continued(first):
    other = f"model.name={first.folder('export')}"
    assert "another base model" in run(other, until="start").finished["start"].notes[0]
    with pytest.raises(InputError, match="another base model"):
        run(other, "model.start_from=1", until="start")
