"""In MLflow, a dataset shows its files, its rows and a preview."""

import json
from pathlib import Path

import mlflow.data
import pytest
from inprocess import InProcess

from nudgeflow.tracking.record import Record, as_datasets
from nudgeflow.tracking.tracker import Tracker
from nudgeflow.workspace.repository import Workspace

MARKUP = "<script>alert(1)</script> & <b>late</b>"


def ingest(shell, *overrides):
    """The ingest stage's manifest, and the datasets of its MLflow run."""
    manifest = shell.run_until("ingest", *overrides).finished["ingest"]
    return manifest, [each.dataset for each in shell.mlflow.get_run(manifest.mlflow_run_id).inputs.dataset_inputs]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell, files = InProcess.init(tmp_path_factory.mktemp("workspace")), tmp_path_factory.mktemp("tickets")
    rows = [f"ticket {'x' * number},{('late', 'lost')[number % 2]},web" for number in range(1, 30)]
    (files / "week 1, <a>.csv").write_text("\n".join(["text,label,channel", f"{MARKUP},late,mail", *rows]))
    (files / "week_2.csv").write_text("text,label,channel\nwhere is it,lost,web\n,lost,web\nstill waiting,late,web\n")
    shell("nudgeflow", "data", "add", "tickets", *files.iterdir())
    return shell


def test_the_ingest_run_has_a_page_of_files_and_first_rows_in_which_text_stays_text(shell, tmp_path):
    manifest, _ = ingest(shell, "data.train=tickets")
    page = Path(shell.mlflow.download_artifacts(manifest.mlflow_run_id, "datasets/tickets.html", tmp_path)).read_text()
    assert "33 rows: 32 kept, 1 dropped" in page
    assert "week 1, &lt;a&gt;.csv</td><td>30</td>" in page and "week_2.csv</td><td>3</td>" in page
    assert "<th>text</th><th>label</th><th>channel</th>" in page
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt; &amp; &lt;b&gt;late&lt;/b&gt;</td><td>late</td><td>mail" in page
    assert "<script" not in page and page.count("<td>web</td>") == 19


def test_a_local_dataset_has_a_profile_a_schema_and_a_source(shell):
    manifest, [dataset] = ingest(shell, "data.train=tickets")
    files = {"file 1": "week 1, <a>.csv (30 rows)", "file 2": "week_2.csv (3 rows)"}
    assert json.loads(dataset.profile) == {"rows": "33", "files": "2"} | files
    schema = mlflow.types.Schema.from_json(json.dumps(json.loads(dataset.schema)["mlflow_colspec"]))
    assert schema.input_names() == ["text", "label", "channel"]
    assert mlflow.data.get_source(dataset).uri == "data/tickets"
    assert dataset.digest == manifest.result["datasets"][0]["dvc_hash"]
    assert not [name for name in manifest.metrics if name.startswith("details")]


def test_mlflow_reads_the_source_of_a_generated_dataset(shell):
    manifest, [dataset] = ingest(shell, "data.train=made", "data.sources.made.chains={rows: 40, steps: [2, 3]}")
    revision = manifest.result["datasets"][0]["revision"]
    assert mlflow.data.get_source(dataset).to_dict()["tags"]["revision"] == revision
    assert json.loads(dataset.profile)["file 1"] == "chains.jsonl (40 rows)"


def test_demonstrations_have_a_page_too(tmp_path):
    shell = InProcess.init(tmp_path, "gridworld")
    manifest, [dataset] = ingest(shell)
    assert json.loads(dataset.profile)["rows"] == f"{manifest.result['counts'][dataset.name]['rows']:,}"
    page = shell.mlflow.download_artifacts(manifest.mlflow_run_id, f"datasets/{dataset.name}.html", tmp_path)
    assert "<th>instruction</th><th>action</th>" in Path(page).read_text()


def test_mlflow_reads_the_source_of_a_hub_dataset_and_of_one_recorded_without_details(shell):
    hub = {"name": "hub", "dvc_hash": None, "uri": "team/tickets", "revision": "a" * 40}
    details = {"rows": "1", "files": "1", "rows_by_file": {}, "columns": {}, "hub": "team/tickets", "path": "a.csv"}
    result = {"datasets": [hub, hub | {"name": "old"}], "details": {"hub": details}}
    with shell.inside():
        tracker = Tracker(Workspace(shell.root), "sources")
        tracker.log_datasets(run_id := tracker.start(Record(name="run", tags={})), as_datasets(result))
    inputs = shell.mlflow.get_run(run_id).inputs.dataset_inputs
    sources = {each.dataset.name: mlflow.data.get_source(each) for each in inputs}
    assert (sources["hub"].path, sources["hub"].revision) == ("team/tickets", "a" * 40)
    assert sources["old"].to_dict()["tags"]["uri"] == "team/tickets"
