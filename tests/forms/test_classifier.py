"""A barely trained classifier, from the run to the MLflow model."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from statistics import median

import mlflow
import pytest
import sums
import tickets
import weekly
from inprocess import InProcess

from nudgeflow.config.forms import Calibration, Form
from nudgeflow.config.loading import parse_settings
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.task_record import TASK_FILE, TaskRecord
from nudgeflow.evaluation.calibration import fit_calibration
from nudgeflow.evaluation.evaluator import SavedModel, SetScoring, open_evaluator
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.answers import answer_of, request_for

BRIEFLY = ("sft.max_rows=48", "sft.epochs=1", "sft.validate_every=1", "sft.keep=last")


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    return tickets.workspace(tmp_path_factory.mktemp("forms") / "router")


@pytest.fixture(scope="module")
def run(shell):
    return shell.run(*BRIEFLY)


@pytest.fixture(scope="module")
def scored(shell, run):
    return tickets.scored_answers(shell, "1")


@pytest.fixture(scope="module")
def exported(shell, run):
    shell("nudgeflow", "export", "../exported", "--version", "1")
    return shell.root.parent / "exported"


@pytest.fixture
def copy(shell, run, tmp_path):
    return InProcess(shutil.copytree(shell.root, tmp_path / "copy", symlinks=True))


def load(shell, version):
    with shell.inside():
        weekly.registry_of(shell)
        return mlflow.pyfunc.load_model(f"models:/nudgeflow/{version}")


def test_every_model_answers_with_labels_and_the_new_one_is_calibrated(run, scored, exported):
    validation = run["evaluation"]["validation"]["models"]
    assert {row["text"] for row in scored} <= set(tickets.TEAMS)
    assert validation["base"]["score"] > 0
    assert weekly.result_of(run, "sft")["validation"]["score"] == validation["final"]["score"]
    assert TaskRecord.read(exported).calibration not in (Calibration(), fit_calibration([], []))
    error = run["evaluation"]["holdout"]["models"]["final"]["calibration_error"]
    assert f"calibration error of {error:.3f}" in Path(run["report"]).read_text()


def test_the_engine_and_the_mlflow_model_give_the_scored_answers_and_confidences(shell, scored, exported):
    model, task = ModelSettings(name=str(exported)), TaskRecord.read(exported)
    chat, prompts, logged = Chat(model), [row["prompt"] for row in scored], load(shell, 1)
    requests = [request_for(task, chat, [{"role": "user", "content": prompt}]) for prompt in prompts]
    with closing(open_engine(model, sums.EXACT, chat.stop_ids)) as engine:
        served = [answer_of(task, chat, each, held=True) for each in engine.generate(requests, 0)]
    predicted = logged.predict(prompts, params={"confidence": True})
    texts, confidences = ([row[key] for row in scored] for key in ("text", "confidence"))
    assert [each.text for each in served] == [each["answer"] for each in predicted] == logged.predict(prompts) == texts
    assert [each.confidence for each in served] == pytest.approx(confidences, abs=1e-4)
    assert [each["confidence"] for each in predicted] == pytest.approx(confidences, abs=1e-4)


def test_abstaining_changes_no_score_and_no_verdict(copy, run, scored):
    threshold = median({row["confidence"] for row in scored}) + 1e-5
    again = copy.run(*BRIEFLY, f"evaluation.abstain_below={threshold}")
    before, after = (each["evaluation"]["validation"]["models"]["final"] for each in (run, again))
    answered = [row["score"] for row in scored if row["confidence"] >= threshold]
    assert 0 < after["coverage"] == len(answered) / len(scored) < before["coverage"] == 1
    assert after["answered_score"] == pytest.approx(sum(answered) / len(answered))
    assert (after["score"], again["gate"]["decision"]) == (before["score"], "kept")
    expected = [row["text"] if row["confidence"] >= threshold else None for row in scored]
    assert load(copy, 2).predict([row["prompt"] for row in scored]) == expected


def test_without_the_constraint_training_is_the_same_and_answers_are_free(copy, run):
    free = copy.run(*BRIEFLY, "evaluation.constrain=false")
    assert len({weekly.result_of(each, "export")["weights_sha256"] for each in (run, free)}) == 1
    models = free["evaluation"]["holdout"]["models"]
    assert models["base"]["score"] == 0
    assert "calibration_error" not in models["final"]


def test_a_version_from_before_forms_answers_freely(shell, exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "old")
    record = json.loads((folder / TASK_FILE).read_text())
    old = {key: record[key] for key in record.keys() - {"form", "calibration", "abstain_below", "imported"}}
    (folder / TASK_FILE).write_text(json.dumps(old | {"format": 1}))
    assert not {row["text"] for row in tickets.scored_answers(shell, folder)} <= set(tickets.TEAMS)


def test_an_imported_model_is_scored_free_or_held_whichever_suits_it(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "imported")
    TaskRecord(max_new_tokens=4, imported=True).write(folder)
    model, form = SavedModel("it", "", lambda: folder, exported=True), Form(choices=["pay"])
    for pattern, is_held in (("^pay$", True), ("(?s)^(?!pay$).+", False)):
        rewards = {"graders": {"mine": "regex"}, "pattern": pattern}
        params = {"model": {"name": "builtin:tiny"}, "data": {"train": "mine"}, "evaluation": {"truncated": "grade"}}
        settings = parse_settings(params | {"rewards": rewards})
        with open_evaluator(settings, settings.model, None, progress=lambda *_: None, form=form) as evaluator:
            row = Problem("1", "?", "general", answer="pay", dataset="mine")
            [result] = SetScoring(evaluator, "holdout", [row]).score([model], "it")["it"]
        assert (result["score"], "abstained" in result) == (1, is_held)
