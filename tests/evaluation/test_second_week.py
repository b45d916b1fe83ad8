"""What happens after a first promotion, with real training and a real registry."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from inprocess import InProcess
from weekly import MARKS, THREE, add, registry_of, result_of, tickets, workspace

from nudgeflow.errors import FatalError, InputError
from nudgeflow.sampling.offline import OfflineEngine
from nudgeflow.system.links import freed_bytes
from nudgeflow.training.export import weights_sha256

FIRST = tickets(300)
IDLE = "sft.learning_rate=1e-9"  # a candidate that is its starting point


@pytest.fixture(scope="module")
def first_week(tmp_path_factory):
    shell = workspace(tmp_path_factory.mktemp("first") / "workspace")
    add(shell, FIRST)
    run = shell.run()
    assert (run["gate"]["outcome"], run["evaluation"]["holdout"]["models"]["final"]["score"]) == ("better", 1)
    return shell.root


@pytest.fixture
def shell(first_week, tmp_path):
    return InProcess(shutil.copytree(first_week, tmp_path / "workspace", symlinks=True))


def champion_score(run):
    return run["evaluation"]["holdout"]["models"]["champion"]["score"]


def tags(shell, version):
    return shell.mlflow.get_model_version("nudgeflow", version).tags


def damage(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def test_a_week_continues_the_champion_and_says_what_changed(shell):
    week, wrong = tickets(200, (*THREE, "law", "law"), seed=1), FIRST[0] | {"team": "law"}
    mislabelled = [row | {"team": "fix"} for row in tickets(4, ["pay"], seed=2)]
    add(shell, [*week, wrong, *mislabelled], "--append")
    run = shell.run()
    gate, new_rows = run["gate"], result_of(run, "start")["new_rows"]
    assert (gate["outcome"], run["aliases"]) == ("better", {"champion": 2})
    assert gate["changes"] == {"new_labels": ["law"], "corrected_rows": 1, "classes_won": ["law"], "classes_lost": []}
    assert "new labels 'law'; 1 corrected row; classes won 'law'" in gate["reason"]
    assert 130 < new_rows < 180 and result_of(run, "sft")["steps"] == -(-new_rows * 9 // 16)
    assert tags(shell, 2).keys() == {"outcome", "score", "gain"} and tags(shell, 2)["outcome"] == "promoted"
    assert all(len(f"{key}: {value}") <= 30 for key, value in tags(shell, 2).items())
    page = Path(run["report"]).read_text()
    assert page.index('id="history"') < page.index('id="verdict"')
    disputed = page[page.index('id="disputed"') : page.index('id="scores"')]
    assert not any(row["subject"] in disputed for row in week if row["team"] != "law")


def test_the_report_lists_new_rows_that_the_champion_is_sure_are_wrong(shell):
    mislabelled = [row | {"team": "fix"} for row in tickets(12, ["pay"], seed=2)]
    add(shell, mislabelled, "--append")
    run = shell.run(IDLE)
    page = Path(run["report"]).read_text()
    listed = [
        row for row in mislabelled if row["subject"] in page[page.index('id="disputed"') : page.index('id="scores"')]
    ]
    holdout = Path(run["stages"][2]["path"], "holdout.jsonl").read_text()
    assert listed == [row for row in mislabelled if row["subject"] not in holdout] != []


def test_a_file_that_replaces_the_data_starts_anew_and_has_forgotten(shell):
    add(shell, tickets(300, ("pay", "ship", "law", "law"), seed=1))
    run = shell.run()
    gate = run["gate"]
    assert result_of(run, "start") == {"skipped": True} and any("no longer has" in note for note in run["notes"])
    assert (gate["outcome"], gate["changes"]["classes_lost"], run["aliases"]) == ("worse", ["fix"], {"champion": 1})
    assert gate["delta"] > 0 and "--append" in gate["reason"] and tags(shell, 2)["outcome"] == "worse"
    assert run["evaluation"]["earlier rows"]["models"]["champion"]["score"] == 1
    assert shell.run("gate.retired_labels=[fix]")["gate"]["decision"] == "promoted"


def test_an_undecided_model_is_promoted_by_the_next_weeks_rows(shell):
    add(shell, tickets(20, ["law"], seed=1), "--append")
    second = shell.run("sft.epochs=30")
    assert (second["gate"]["outcome"], second["aliases"]) == ("undecided", {"champion": 1, "challenger": 2})
    add(shell, tickets(60, ["law", "pay"], seed=2), "--append")
    third = shell.run(IDLE)
    [challenger] = third["gate"]["challengers"]
    assert (challenger["version"], challenger["decision"], challenger["problems"]) == (2, "promoted", 60)
    assert (third["gate"]["incumbent_version"], third["gate"]["outcome"]) == (2, "worse")
    assert (third["aliases"], tags(shell, 2)["outcome"]) == ({"champion": 2}, "promoted")
    assert "version 1 again" in shell("nudgeflow", "rollback").stdout


def test_after_a_rollback_only_a_person_promotes(shell):
    add(shell, tickets(150, ["law"], seed=1), "--append")
    assert shell.run()["gate"]["decision"] == "promoted"
    shell("nudgeflow", "rollback")
    cached = shell.run()
    assert (cached["gate"]["decision"], cached["aliases"]) == ("kept", {"champion": 1})
    assert cached["gate"]["reason"].startswith("Rolled back") and tags(shell, 2)["outcome"] == "rolled back"
    add(shell, tickets(5, seed=2), "--append")
    held = shell.run()
    assert (held["gate"]["outcome"], held["gate"]["awaiting_approval"], held["aliases"]["champion"]) == (
        "better",
        True,
        1,
    )
    assert "--reason" in shell("nudgeflow", "promote", "3", status=2).stderr
    shell("nudgeflow", "promote", "1", "--reason", "the <b>cause</b> is mended", "--by", "ops")
    assert shell.json("lineage")["model"]["reason"].startswith("Promoted by ops (the <b>cause</b> is mended)")
    assert "<b>" not in shell.mlflow.get_model_version("nudgeflow", 1).description
    assert shell.run("seed=1")["gate"]["decision"] == "promoted"


def test_a_model_that_lost_only_to_the_withdrawn_version_is_judged_again(shell):
    add(shell, tickets(150, ["law"], seed=1), "--append")
    assert shell.run()["gate"]["decision"] == "promoted"
    anew = ["model.start_from=base", "seed=1"]
    assert [shell.run(*anew, f"seed={seed}")["gate"]["outcome"] for seed in (1, 2)] == ["undecided"] * 2
    shell("nudgeflow", "rollback")
    again = shell.run(*anew)
    assert [stage["name"] for stage in again["stages"] if stage["status"] == "ran"] == ["evaluate", "gate", "register"]
    assert (again["gate"]["incumbent_version"], again["gate"]["awaiting_approval"]) == (1, True)
    assert [(each["version"], each["awaiting_approval"]) for each in again["gate"]["challengers"]] == [(4, True)]
    assert {stage["status"] for stage in shell.run(*anew)["stages"]} == {"cached"}
    shell("nudgeflow", "approve", "4")
    assert registry_of(shell).aliases()["champion"] == 4


def test_the_champion_is_asked_by_its_own_template_and_limit(shell):
    run = shell.run('model.prompt_template="{id} {subject}"', "evaluation.max_new_tokens=2", IDLE)
    assert champion_score(run) == 1
    assert run["gate"]["seen_in_training"] > 0.5 * run["evaluation"]["holdout"]["models"]["final"]["problems"]


def test_a_column_that_joins_the_prompt_later_is_not_shown_to_the_champion(shell):
    add(shell, [row | {"context": MARKS["law"] * 9} for row in FIRST])
    assert champion_score(shell.run(IDLE)) == 1


def test_nothing_is_decided_if_the_champion_cannot_be_asked(shell):
    shell.run('model.prompt_template="{subject}/{body}"')
    shell("nudgeflow", "promote", "2", "--reason", "a better prompt")
    add(shell, [{"text": row["subject"] + row["body"], "team": row["team"]} for row in FIRST])
    run = shell.run()
    assert (run["gate"]["outcome"], run["gate"]["decision"], run["aliases"]) == ("undecided", "kept", {"champion": 2})
    assert "needs the column 'subject'" in run["gate"]["reason"] and run["report"]
    assert "needs the column" in shell("nudgeflow", "evaluate", "champion", status=2).stderr


def test_nothing_is_decided_if_an_export_changes_most_golds(shell):
    shifted = dict(zip(THREE, (*THREE[1:], THREE[0]), strict=True))
    add(shell, [row | {"team": shifted[row["team"]]} for row in FIRST], "--append")
    run = shell.run()
    assert run["evaluation"]["holdout"]["final_minus"]["champion"]["delta"] > 0.9
    assert (run["gate"]["outcome"], run["aliases"]) == ("undecided", {"champion": 1})
    assert "another gold now" in run["gate"]["reason"]


def test_the_mlflow_model_takes_the_rows_that_it_was_trained_on(shell):
    import mlflow

    with shell.inside():
        mlflow.set_tracking_uri(shell.tracking_uri)
        model = mlflow.pyfunc.load_model("models:/nudgeflow@champion")
    table = pd.DataFrame(tickets(20, seed=5))
    for columns in (table[["id", "subject", "body"]], table.rename(columns=str.title), table.to_dict("records")):
        assert model.predict(columns) == list(table.team)
    for columns in (["id"], ["id", "subject"], ["subject"]):
        with pytest.raises(ValueError, match=r"needs the columns \['body', 'subject'\]"):
            model.predict(table[columns])


def test_an_export_brings_its_task_to_another_workspace(shell, tmp_path):
    shell("nudgeflow", "export", tmp_path / "out")
    other = workspace(tmp_path / "other")
    add(other, FIRST)
    assert "8 tokens" in other("nudgeflow", "import", tmp_path / "out", "--set", "evaluation.max_new_tokens=2").stdout
    scored = other.json("evaluate", "champion", "--on", "holdout", "--set", "evaluation.max_new_tokens=2")
    assert scored["sets"]["holdout"]["champion"]["score"] == 1
    assert [run.info.run_name for run in other.mlflow.search_runs(["1"])] == ["v1 imported"]
    (tmp_path / "out/task.json").unlink()
    assert "1,024 tokens" in other("nudgeflow", "import", tmp_path / "out").stdout
    other.run(IDLE)
    runs = other.mlflow.search_runs(["1"], "attributes.run_name = 'prepare'")
    assert [("mlflow.parentRunId" in run.data.tags) for run in runs] == [True]


def test_damaged_weights_are_neither_promoted_exported_nor_loaded(shell, tmp_path):
    import mlflow

    shell.run(IDLE, "seed=1")
    stored = shell.mlflow.get_model_version_download_uri("nudgeflow", 2).removeprefix("file://")
    damage(next(Path(stored).rglob("model.safetensors")))
    for command in (("promote", "2", "--reason", "why not"), ("export", tmp_path / "out", "--version", "2")):
        assert "are damaged" in shell("nudgeflow", *command, status=2).stderr
    with shell.inside(), pytest.raises(ValueError, match="damaged"):
        mlflow.pyfunc.load_model("models:/nudgeflow/2")
    with shell.inside(), pytest.raises(InputError, match="damaged"), registry_of(shell).weights(2):  # as `serve` does
        pass
    assert registry_of(shell).aliases()["champion"] == 1


def test_a_damaged_export_is_made_again(shell):
    import os

    pipeline = shell.run_until("gate", IDLE, "seed=1")
    weights = pipeline.folder("export") / "model.safetensors"
    good, stat = weights.read_bytes(), weights.stat()
    damage(weights)
    assert shell.run_until("export", IDLE, "seed=1") and weights.read_bytes() == good
    damage(weights)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as a failing disk would
    with pytest.raises(FatalError, match="damaged"):
        shell.run(IDLE, "seed=1")
    assert shell.run(IDLE, "seed=1")["model"]["version"] == 2 and weights.read_bytes() == good


def test_equal_weights_take_the_room_of_one_and_an_export_is_a_copy(tmp_path):
    shell = workspace(tmp_path / "workspace")
    add(shell, FIRST)
    shell.run()
    add(shell, tickets(60, seed=1), "--append")
    shell.run()
    names = list(shell.root.rglob("model.safetensors"))
    assert len(names) == 7  # twice SFT's, the export's and the registry's, and the second week's start
    assert len({each.stat().st_ino for each in names}) == 2
    assert not any(each.stat().st_mode & 0o222 for each in names)
    assert sum(freed_bytes(names).values()) == 2 * names[0].stat().st_size
    assert freed_bytes(names[:1]) == {names[0]: 0}
    shell("nudgeflow", "export", tmp_path / "out")
    own = (tmp_path / "out" / "model.safetensors").stat()
    assert (own.st_nlink, own.st_mode & 0o200) == (1, 0o200)


def test_the_shipped_stage_answers_validation_once(shell, monkeypatch):
    asked, generate = [], OfflineEngine._in_batches

    def noted(engine, requests, temperature):
        asked.append((weights_sha256(Path(engine.model.name)), tuple(each.prompt for each in requests)))
        return generate(engine, requests, temperature)

    monkeypatch.setattr(OfflineEngine, "_in_batches", noted)
    shell.run("seed=1")
    assert len(asked) == len(set(asked)) > 1


def test_an_empty_pin_is_restored(shell):
    [pin] = shell.root.glob(".nudgeflow/pins/*.json")
    before = json.loads(pin.read_text())
    pin.write_text("")
    assert shell.run()["model"]["version"] == 1
    assert json.loads(pin.read_text()) == before


def test_a_killed_import_claims_nothing_and_is_finished_by_the_next(shell, monkeypatch):
    from nudgeflow.tracking.registry import Registry

    with monkeypatch.context() as patch:
        patch.setattr(Registry, "set_alias", lambda *arguments: signal_kill())
        with pytest.raises(SystemExit, match="137"):
            shell("nudgeflow", "import", "builtin:tiny")
    version = shell.mlflow.get_model_version("nudgeflow", 2)
    assert (version.tags, shell.mlflow.get_run(version.run_id).info.status) == ({"outcome": "not promoted"}, "KILLED")
    assert "is version 2" in shell("nudgeflow", "import", "builtin:tiny").stdout
    assert (tags(shell, 2), shell.mlflow.get_run(version.run_id).info.status) == ({"outcome": "imported"}, "FINISHED")


def signal_kill():
    raise SystemExit(137)


def test_an_edit_to_text_that_looks_like_a_secret_trains_again(shell):
    def key(page):
        pipeline = shell.run_until("prepare", f'model.system_prompt="See https://help.example/form?key={page}"')
        assert page not in (pipeline.folder("prepare") / "manifest.json").read_text()
        return pipeline.finished["prepare"].key

    assert key("returns") != key("warranty")
