"""From a CSV of tickets to a model that is scored, exported, imported and served."""

import json
import shutil
import stat
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import tickets
import torch
from inprocess import InProcess
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    return tickets.workspace(tmp_path_factory.mktemp("tickets") / "router")


@pytest.fixture(scope="module")
def run(shell):
    return shell.run()


@pytest.fixture(scope="module")
def answers(shell, run):
    return tickets.scored_answers(shell)


@pytest.fixture(scope="module")
def exported(shell, run):
    shell("nudgeflow", "export", "../exported")
    return shell.root.parent / "exported"


@pytest.fixture
def copy(shell, run, tmp_path):
    return InProcess(shutil.copytree(shell.root, tmp_path / "copy", symlinks=True))


def test_labels_are_learnt_promoted_and_reported_by_class(shell, run):
    assert (run["gate"]["decision"], run["shipped"]) == ("promoted", "sft")
    assert run["evaluation"]["holdout"]["models"]["final"]["score"] > 0.9
    report = Path(run["report"]).read_text()
    assert "Macro F1" in report
    assert any(f"Expected: {team}" in report for team in tickets.TEAMS)
    tracked = shell.mlflow.get_run(run["mlflow"]["run_id"])
    assert (tracked.info.run_name, tracked.data.metrics["score"] > 0.9) == ("v1 promoted", True)


def test_evaluate_agrees_with_the_run_under_every_name(shell, run, exported):
    names = ["base", "champion", "1", "nudgeflow@1", "../exported"]
    sets = shell.json("evaluate", *names)["sets"]
    assert list(sets) == ["validation", "holdout"]
    for name, model in zip(names, ["base", *["final"] * 4], strict=True):
        expected = run["evaluation"]["holdout"]["models"][model]
        assert [sets["holdout"][name][key] for key in ("score", "interval")] == [
            expected["score"],
            expected["interval"],
        ]
    assert "macro F1" in shell("nudgeflow", "evaluate", "base", "1", "--on", "validation").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "9"], "no version or alias '9'"),
        (["evaluate", "./missing"], "is not a folder"),
        (["evaluate", "1", "--on", "holdot"], "Did you mean 'holdout'?"),
        (["import", "1"], "names a registered version"),
        (["export", "data"], "is there already"),
        (["export", "../adapter", "--adapter"], "has no adapter"),
        (["export", "../none", "--set", "tracking.model_name=other"], "no champion yet"),
    ],
)
def test_a_mistake_is_explained(shell, run, arguments, message):
    assert message in shell("nudgeflow", *arguments, status=2).stderr


def test_the_export_is_readable_and_answers_in_plain_transformers(exported, answers):
    assert {stat.S_IMODE(path.stat().st_mode) for path in exported.iterdir()} == {0o644}
    card = (exported / "README.md").read_text()
    assert "| holdout | accuracy |" in card
    assert "T: {subject}/{body} =" in card
    chat = pipeline("text-generation", str(exported))
    for row in answers[:6]:
        [reply] = chat([{"role": "user", "content": row["prompt"]}], do_sample=False, max_new_tokens=8)
        assert reply["generated_text"][-1]["content"] == row["text"]


def test_the_mlflow_model_takes_one_conversation_or_rows_of_columns(shell, answers):
    with shell.inside():
        mlflow.set_tracking_uri(shell.tracking_uri)
        model = mlflow.pyfunc.load_model("models:/nudgeflow@champion")
    messages = [{"role": "system", "content": "Route."}, {"role": "user", "content": answers[0]["prompt"]}]
    assert model.predict(messages) == model.predict(pd.DataFrame(messages)) == [answers[0]["text"]]
    rows = [dict(zip(("subject", "body"), row["prompt"].split("/"), strict=True)) for row in answers]
    assert model.predict(pd.DataFrame(rows)) == model.predict(rows) == [row["text"] for row in answers]


def test_the_openai_client_gets_the_answers_that_were_scored(shell, answers):
    with tickets.served(shell, "--set", "compute.engine.kind=builtin") as client:
        tickets.check_served_answers(client, answers)
    assert list(shell.root.glob(".nudgeflow/tmp/*")) == []


def test_a_file_of_new_rows_gets_the_answers_that_were_scored(shell, answers, tmp_path):
    rows = [dict(zip(("Subject", "Body"), row["prompt"].split("/"), strict=True)) for row in answers]
    pd.DataFrame(rows).to_csv(tmp_path / "new.csv")
    lines = shell("nudgeflow", "predict", tmp_path / "new.csv").stdout.splitlines()
    assert [json.loads(line)["answer"] for line in lines] == [row["text"] for row in answers]


def test_an_imported_model_is_the_one_to_beat_and_can_be_rolled_back(copy, exported):
    assert "is version 1" in copy("nudgeflow", "import", exported).stdout  # it is the champion already
    assert "is version 2" in copy("nudgeflow", "import", exported, "--set", "export.dtype=bfloat16").stdout
    assert "No gate judged it" in copy("nudgeflow", "lineage").stdout
    summary = copy.run("sft.epochs=0.2")
    assert (summary["gate"]["decision"], summary["gate"]["incumbent_version"]) == ("kept", 2)
    copy("nudgeflow", "gc")
    copy("nudgeflow", "export", "../again")
    assert "is version 1 again" in copy("nudgeflow", "rollback").stdout


def test_the_adapter_alone_loads_in_peft_and_new_labels_show_as_drift(copy, exported):
    tickets.add_tickets(copy, weights=(8, 1, 1), seed=1)
    summary = copy.run(f"model.name={exported}", "model.lora={rank: 4}", "sft.epochs=1")
    assert "How the labels drifted" in Path(summary["report"]).read_text()
    assert any("most of all 'pay'" in note for note in summary["notes"])
    for name, options in (("whole", []), ("lora", ["--adapter"])):
        copy("nudgeflow", "export", f"../{name}", "--version", "2", *options)
    whole, lora = copy.root.parent / "whole", copy.root.parent / "lora"
    assert [path.name for path in lora.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert AutoTokenizer.from_pretrained(lora).chat_template == AutoTokenizer.from_pretrained(whole).chat_template
    merged = AutoPeftModelForCausalLM.from_pretrained(lora).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), AutoModelForCausalLM.from_pretrained(whole).state_dict())


def test_one_key_of_rl_does_not_turn_it_on(shell):
    stages = shell.json("run", "--dry-run", "--set", "rl.learning_rate=1e-5")["stages"]
    assert [stage["name"] for stage in stages if stage["name"].startswith("rl")] == []


@pytest.mark.slow
def test_compare_sweeps_a_setting_of_sft(copy):
    result = copy.json("compare", "sft.learning_rate=[1e-6, 5e-3]", "--seeds", "2", "--set", "sft.validate_every=20")
    slow, fast = result["methods"]
    assert (slow["name"], fast["name"]) == ("learning_rate-1e-06", "learning_rate-0.005")
    assert fast["minus_baseline"]["validation"]["mean"] > 0.5
    assert len({run["stages"]["sft"] for run in result["runs"]}) == 4
