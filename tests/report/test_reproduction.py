"""What a lineage becomes in cases that a small run does not reach."""

import os
import subprocess

from mlflow import MlflowClient

from nudgeflow.config.loading import read_params
from nudgeflow.tracking.lineage import dataset_uses, reproduction
from nudgeflow.tracking.pages import describe
from nudgeflow.tracking.registry import Registry
from nudgeflow.workspace.repository import Workspace

MODEL_COMMIT, DATA_COMMIT = "a" * 40, "b" * 40
TEMPLATE = "{{ '$HOME' }} `date`\nEND\n\\n \"é\" "


def lineage(**changes):
    stage = {"mlflow_experiment_id": "1", "mlflow_run_id": "c" * 32, "cached": False, "image": "team/cpu@sha256:0"}
    return {
        "base_model": {"name": "team/model", "fingerprint": MODEL_COMMIT},
        "started_from": {"version": 3},
        "other_models": [],
        "plugins": {},
        "datasets": [
            {"name": "far", "dvc_hash": None, "revision": DATA_COMMIT, "role": "train", "validation_report": "x"}
        ],
        "git_commit": None,
        "git_dirty": False,
        "nudgeflow_version": "0",
        "stages": [stage | {"name": name} for name in ("ingest", "validate", "start", "export", "register")],
        "tracking_uri": "sqlite:///a b.db",
        "mlflow_run_id": None,
        "prefect_flow_run_url": None,
        "params": {
            "model": {"name": "team/model", "start_from": "champion", "chat_template": TEMPLATE},
            "data": {"train": "far", "sources": {"far": {"hub": "team/data", "revision": "main"}}},
            "sft": "off",
            "rl": {"learning_rate": 1e-5},
        },
        "settings": {"tracking": {"model_name": "nudgeflow"}},
    } | changes


def test_the_commands_pin_what_may_move_and_write_text_as_it_is(tmp_path):
    scheduled = lineage(params=lineage()["params"] | {"schedule": {"commit": DATA_COMMIT}})
    before_training = reproduction(scheduled, "0").partition("for stage in")[0]
    script = f'{before_training}echo "$MLFLOW_TRACKING_URI")'
    done = subprocess.run(["sh", "-c", script], cwd=tmp_path, env={"PATH": os.defpath}, capture_output=True, text=True)
    assert done.stdout == "sqlite:///a b.db\n", done.stderr
    assert read_params(tmp_path / "params.yaml") == lineage()["params"] | {
        "model": {"name": "team/model", "start_from": 3, "chat_template": TEMPLATE, "revision": MODEL_COMMIT},
        "data": {"train": "far", "sources": {"far": {"hub": "team/data", "revision": DATA_COMMIT}}},
    }


def test_a_run_that_found_no_champion_is_reproduced_from_the_base_model():
    commands = reproduction(lineage(started_from=None), "0")
    assert "start_from: base" in commands
    assert "for stage in ingest validate;" in commands


def test_the_page_of_a_version_links_to_its_sources_and_fits_mlflow():
    page = describe(lineage(), "Promoted.")
    assert all(
        part in page for part in ("#/models/nudgeflow/versions/3", f"/tree/{MODEL_COMMIT}", DATA_COMMIT, "Image")
    )
    crowded = describe(lineage(datasets=lineage()["datasets"] * 100), "Promoted.")
    assert len(crowded) < 5000
    assert "lineage.json" in crowded


def test_a_version_counts_as_trained_on_the_data_of_those_it_continues(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    workspace = Workspace(tmp_path)
    client = MlflowClient(workspace.tracking_uri, workspace.tracking_uri)
    client.create_registered_model("m")
    ours = dict.fromkeys(("gate_key", "weights_sha256", "decision", "reason"), "x")
    for tags in (
        ours | {"dataset.old": "h1"},
        ours | {"dataset.new": "h2", "started_from": "1"},
        ours | {"dataset.new": "h3", "started_from": "2"},
        {"dataset.old": "someone else's"},
    ):
        client.create_model_version("m", str(tmp_path), tags=tags)
    uses = dataset_uses(Registry(workspace, "m"))
    assert [(use["version"], use["dataset"], use["dataset_version"], use["through"]) for use in uses] == [
        (1, "old", "h1", None),
        (2, "old", "h1", 1),
        (2, "new", "h2", None),
        (3, "old", "h1", 1),
        (3, "new", "h3", None),
    ]
