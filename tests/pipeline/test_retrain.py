"""The life of one workspace, through the real commands, Prefect, MLflow and DVC.

A run takes many seconds, so each is a fixture that builds on the one before, and the tests keep their order.
Where the flow is not the subject, the stages run in this process.
"""

import hashlib
import json
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from loopback import webhook_of

from nudgeflow.config.loading import read_params
from nudgeflow.data.generator import write_sample_data
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.scaffold import sync_dvc_file
from nudgeflow.system.files import read_json_lines
from nudgeflow.workspace.repository import Workspace

LAST_PHASE, STEPS = "rl:on-policy", 6
STAGES = ["ingest", "validate", "prepare", "sft", "rl:guided", "rl:intervention", "rl:replay", LAST_PHASE]
STAGES += ["export", "evaluate", "gate", "register"]
# A min_gain of -1 promotes anything, which gives the rollback something to undo.
NEW_PHASE = ["rl.phases.-1={name: last, method: grpo, steps: 3}", "gate.min_gain=-1"]
AFTER_NEW_PHASE = ["rl:last", "export", "evaluate", "gate", "register"]

LOAD_CHAMPION = """
import json, sys
sys.modules["nudgeflow"] = None  # importing it now fails
import mlflow
mlflow.set_tracking_uri(sys.argv[1])
model = mlflow.pyfunc.load_model("models:/nudgeflow@champion")
prompts = json.loads(sys.argv[2])
chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
print(json.dumps([model.predict(prompts), model.predict(chats), model.predict(prompts[0], {"max_new_tokens": 1})]))
"""

READ_GRAPH = """
import json, os
from nudgeflow.cli.servers import prefect_api
from nudgeflow.workspace.repository import Workspace
with prefect_api(Workspace.enter()) as wait:
    import httpx
    wait()
    api = httpx.Client(base_url=os.environ["PREFECT_API_URL"], timeout=60)
    [run] = api.post("/flow_runs/filter", json={}).json()
    nodes = dict(api.get(f"/flow_runs/{run['id']}/graph-v2").json()["nodes"])  # what the UI draws
names = {key: node["label"] for key, node in nodes.items()}
print(json.dumps({names[key]: sorted({names[edge["id"]] for edge in node["parents"]}) for key, node in nodes.items()}))
"""


def stages(run):
    return {stage["name"]: stage for stage in run["stages"]}


def ran(run):
    return [stage["name"] for stage in run["stages"] if stage["status"] == "ran"]


def versions(shell):
    return sorted(int(version.version) for version in shell.mlflow.search_model_versions())


def champion(shell):
    return int(shell.mlflow.get_model_version_by_alias("nudgeflow", "champion").version)


def children(shell, parent_id):
    experiment = shell.mlflow.get_run(parent_id).info.experiment_id
    runs = shell.mlflow.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{parent_id}'")
    return sorted(runs, key=lambda run: run.info.start_time)


def cached_from(shell, parent_id, stage):
    link = next(run for run in children(shell, parent_id) if run.info.run_name == stage)
    return link.data.tags["nudgeflow.cached_from"]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_params(shell, *overrides):
    (shell.root / "params.yaml").write_text(json.dumps(read_params(shell.root / "params.yaml", overrides)))


@pytest.fixture(scope="module")
def webhook(shell):
    with webhook_of(shell) as messages:
        yield messages


@pytest.fixture(scope="module")
def first(shell, webhook):
    """The smoke recipe, with its last phase killed halfway."""
    write_params(shell, "export.ship=last", "notify.events=[failed, promoted, kept]")
    write_params(shell, f"rl.phases.-1.steps={STEPS}", "compute.checkpoint_seconds=0", "executor.retry_delay_seconds=0")
    shell("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-am", "Checkpoint often")
    flow = shell.start("nudgeflow", "run", "--json", "--set", "rewards.workers=1")
    shell.wait_for_checkpoint(flow, LAST_PHASE).kill()
    done = shell.finish(flow)
    return json.loads(done.stdout) | {"stderr": done.stderr}


@pytest.fixture(scope="module")
def second(shell, first):
    """Another last phase."""
    answered = len(list(shell.root.glob(".nudgeflow/answers/*")))
    run = shell.run(*NEW_PHASE)
    return run | {"answered": len(list(shell.root.glob(".nudgeflow/answers/*"))) - answered}


def test_smoke_runs_every_stage_and_promotes(shell, first):
    assert ran(first) == STAGES
    assert (first["model"]["version"], champion(shell), first["gate"]["decision"]) == (1, 1, "promoted")
    assert 0 < first["gate"]["interval"][0] < first["gate"]["delta"] < first["gate"]["interval"][1]
    assert first["model"]["weights_sha256"] == sha256(Path(stages(first)["export"]["path"], "model.safetensors"))
    trained = [Path(stages(first)[name]["path"], "model", "model.safetensors") for name in STAGES[3:8]]
    assert len(set(map(sha256, trained))) == 5
    assert list(first["evaluation"]["validation"]["models"]) == ["base", *STAGES[3:8], "final"]
    assert first["shipped"] == LAST_PHASE
    assert list(first["evaluation"]["holdout"]["final_minus"]) == ["base", "sft"]
    assert shell("git", "status", "--porcelain").stdout == ""
    assert all(
        line.startswith(("Starting", "The remaining stages", *STAGES)) for line in first["stderr"].splitlines()
    ), first["stderr"]


def test_a_killed_stage_is_retried_on_one_unbroken_curve(shell, first):
    assert {name: stage["attempts"] for name, stage in stages(first).items() if stage["attempts"] != 1} == {
        LAST_PHASE: 2
    }
    history = shell.mlflow.get_metric_history(stages(first)[LAST_PHASE]["mlflow_run_id"], "reward")
    assert sorted(point.step for point in history) == list(range(1, STEPS + 1))
    assert 0 < sum(point.value for point in history) < STEPS
    assert not list(shell.root.glob(".nudgeflow/stages/*/*.work"))
    with closing(sqlite3.connect(shell.root / ".nudgeflow/prefect/prefect.db")) as prefect:
        tasks = prefect.execute("select name, state_type, run_count from task_run order by start_time").fetchall()
    assert tasks == [(name, "COMPLETED", 2 if name == LAST_PHASE else 1) for name in STAGES]


@pytest.mark.slow
def test_prefect_draws_an_edge_from_each_stage_to_those_that_read_it(shell, first):
    dependencies = json.loads(shell(sys.executable, "-c", READ_GRAPH).stdout)
    with shell.inside():
        expected = {stage.name: sorted(stage.inputs) for stage in Pipeline.load().stages}
    assert dependencies == expected | {"prepare": ["ingest", "validate"]}


def test_the_logged_model_has_its_scores(shell, first):
    model_id = shell.mlflow.get_model_version("nudgeflow", 1).source.removeprefix("models:/")
    metrics = {metric.key: metric.value for metric in shell.mlflow.get_logged_model(model_id).metrics}
    for name, scored in first["evaluation"].items():
        assert metrics[f"{name}/score"] == scored["models"]["final"]["score"]


def test_mlflow_has_a_child_run_for_each_stage(shell, first):
    runs = {run.info.run_name: run for run in children(shell, first["mlflow"]["run_id"])}
    assert [(name, run.info.status) for name, run in runs.items()] == [(name, "FINISHED") for name in STAGES]
    assert runs["rl:intervention"].data.metrics["total/interventions"] > 0
    assert runs["rl:replay"].data.metrics["total/replays"] > 0
    assert runs["gate"].data.metrics["delta"] == first["gate"]["delta"]
    (logged,) = shell.mlflow.get_run(runs["sft"].info.run_id).inputs.dataset_inputs
    assert f"md5: {logged.dataset.digest}" in (shell.root / "data/sample.dvc").read_text()
    docs = shell.mlflow.list_artifacts(runs["validate"].info.run_id, "data_docs")
    assert "data_docs/index.html" in [artifact.path for artifact in docs]


def test_lineage_names_the_data_the_commit_and_each_stage(shell, first):
    lineage = shell.json("lineage")
    assert lineage["model"].items() >= first["model"].items()
    assert lineage["git_commit"] == shell("git", "rev-parse", "HEAD").stdout.strip()
    assert lineage["base_model"]["name"] == "builtin:tiny"
    assert lineage["datasets"][0]["dvc_hash"] in (shell.root / "data/sample.dvc").read_text()
    told = [(stage["name"], stage["key"], stage["mlflow_run_id"]) for stage in lineage["stages"]]
    assert told == [(stage["name"], stage["key"], stage["mlflow_run_id"]) for stage in first["stages"]]


def test_the_registered_model_answers_as_evaluated_without_nudgeflow(shell, first):
    problems = read_json_lines(Path(stages(first)["prepare"]["path"], "holdout.jsonl"))[:6]
    results = read_json_lines(Path(stages(first)["evaluate"]["path"], "results/holdout/final.jsonl"))
    expected = [{result["id"]: result["text"] for result in results}[problem["id"]] for problem in problems]
    prompts = json.dumps([problem["prompt"] for problem in problems])
    texts, chats, (short,) = json.loads(shell(sys.executable, "-c", LOAD_CHAMPION, shell.tracking_uri, prompts).stdout)
    assert texts == chats == expected
    assert expected[0].startswith(short) and short != expected[0]
    (stored,) = shell.root.glob(".nudgeflow/mlflow/**/model.safetensors")
    assert sha256(stored) == first["model"]["weights_sha256"]


def test_a_second_run_computes_and_registers_nothing(shell, first):
    again = shell.json("run")
    assert (ran(again), again["model"], again["gate"]) == ([], first["model"], first["gate"])
    assert again["mlflow"]["run_id"] is None  # no flow was started
    assert versions(shell) == [1]
    assert "Nothing new to register" in shell("nudgeflow", "run").stdout


def test_planning_and_a_cached_run_do_not_import_torch(shell, first):
    commands = "main(['run', '--dry-run']) or main(['run']) or 'torch' in sys.modules"
    shell(sys.executable, "-c", f"import sys; from nudgeflow.cli import main; sys.exit({commands})")


def test_the_webhook_hears_each_verdict_once(shell, first, webhook):
    shell("nudgeflow", "run")
    [message] = webhook
    assert (message["event"], message["model"]) == (first["gate"]["decision"], first["model"])
    assert first["gate"]["reason"] in message["text"]


def test_prefect_has_the_summary_as_an_artifact(shell, first):
    with closing(sqlite3.connect(shell.root / ".nudgeflow/prefect/prefect.db")) as database:
        [(markdown,)] = database.execute("select data from artifact where key = 'retrain-summary'")
    assert "Scores on holdout" in markdown


@pytest.mark.slow
def test_dvc_repro_makes_the_same_weights_unbroken(shell, first):
    with shell.inside():
        sync_dvc_file(Workspace(shell.root))  # export has other inputs than in the recipe
    for name in (LAST_PHASE, "export"):
        shutil.rmtree(stages(first)[name]["path"])
    log = shell("dvc", "repro").stderr
    assert [line.partition(": ")[0] for line in log.splitlines() if line.endswith(": running")] == [
        LAST_PHASE,
        "export",
    ]
    assert sha256(Path(stages(first)["export"]["path"], "model.safetensors")) == first["model"]["weights_sha256"]
    assert versions(shell) == [1]
    assert json.loads(shell("dvc", "status", "--json").stdout) == {}
    write_params(shell, "executor.retries=2")
    assert "sft" in json.loads(shell("dvc", "status", "--json").stdout)


@pytest.mark.slow
def test_a_killed_flow_leaves_no_process_and_the_next_takes_up_its_work(smoke):
    sft = stages(smoke.run())["sft"]
    options = [f"--set={each}" for each in (*NEW_PHASE, "export.ship=last", "compute.checkpoint_seconds=0")]
    flow = smoke.start("nudgeflow", "run", *options)
    smoke.wait_for_checkpoint(flow, "rl:last")
    processes = psutil.Process(flow.pid).children(recursive=True)
    flow.kill()
    smoke.finish(flow, -signal.SIGKILL)
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []

    run = smoke.json("run", *options)
    assert ran(run) == AFTER_NEW_PHASE
    assert (run["model"]["version"], champion(smoke), run["gate"]["incumbent_version"]) == (2, 2, 1)
    assert cached_from(smoke, run["mlflow"]["run_id"], "sft") == sft["mlflow_run_id"]


def test_changing_the_last_phase_reruns_only_it_and_what_follows(shell, first, second):
    assert ran(second) == AFTER_NEW_PHASE
    assert (second["model"]["version"], champion(shell), second["gate"]["incumbent_version"]) == (2, 2, 1)
    assert second["answered"] == 2  # the new model, on validation and holdout
    assert second["evaluation"]["holdout"]["models"]["champion"] == first["evaluation"]["holdout"]["models"]["final"]
    assert cached_from(shell, second["mlflow"]["run_id"], "sft") == stages(first)["sft"]["mlflow_run_id"]


def test_a_rerun_does_not_undo_a_rollback(shell, second):
    assert "version 1 again" in shell("nudgeflow", "rollback").stdout
    assert ran(shell.run(*NEW_PHASE)) == []
    assert (versions(shell), champion(shell)) == ([1, 2], 1)


def test_a_verdict_is_not_applied_to_another_champion(shell, second, monkeypatch):
    from nudgeflow.pipeline.request import ChampionMovedError
    from nudgeflow.pipeline.runner import execute_stage

    monkeypatch.chdir(shell.root)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    pipeline = Pipeline.load([*NEW_PHASE, "gate.min_gain=-0.99"])
    assert all(pipeline.find(stage) for stage in pipeline.stages[:-3])

    def run(*names):
        return [execute_stage(pipeline, pipeline.stage(name), {}).result for name in names]

    shell.mlflow.set_registered_model_alias("nudgeflow", "champion", "2")
    assert run("evaluate", "gate")[1]["incumbent_version"] == 2
    shell.mlflow.set_registered_model_alias("nudgeflow", "champion", "1")
    with pytest.raises(ChampionMovedError):
        run("register")
    assert versions(shell) == [1, 2]

    _, gate, model = run("evaluate", "gate", "register")
    assert (gate["incumbent_version"], gate["decision"], model["version"]) == (1, "kept", 3)
    assert "rolled back" in shell.json("lineage", "nudgeflow@3")["model"]["reason"]

    shutil.rmtree(pipeline.folder("register"))  # as if it had died just before finishing
    assert run("register") == [model]
    assert (versions(shell), champion(shell)) == ([1, 2, 3], 1)


def test_swapping_the_dataset_reruns_what_depends_on_it(shell, first, tmp_path):
    write_sample_data(tmp_path / "new.jsonl", "sums", 600, seed=1)
    rows = [
        {"problem": row["question"], "answer": row["answer"].split()[-1]}
        for row in read_json_lines(tmp_path / "new.jsonl")
    ]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    params = (shell.root / "params.yaml").read_text()
    shell("nudgeflow", "data", "add", "new", str(tmp_path / "new.jsonl"))
    (shell.root / "params.yaml").write_text(params)  # the later tests train on the sample
    run = shell.run("data.train=new", "rl.phases=[{method: grpo, steps: 1}]")
    assert ran(run) == [*STAGES[:4], "rl:grpo", *STAGES[-4:]]
    assert any("SFT was skipped" in note for note in run["notes"])
    # With no SFT the tiny model knows nothing. The champion, fetched from the registry, does.
    assert (run["gate"]["decision"], champion(shell)) == ("kept", 1)
    assert run["gate"]["delta"] < 0
    assert run["model"]["version"] == versions(shell)[-1]


def test_bad_data_stops_the_run_before_training_and_is_not_retried(shell, first):
    with (shell.root / "data/sample/problems.jsonl").open("a") as data:
        data.write('{"question": "", "answer": ""}\n' * 300)
    ingested = shell.run_until("ingest").finished["ingest"]
    stderr = shell("nudgeflow", "run", status=2).stderr
    assert "ingest: cached" in stderr and "problems.jsonl" in stderr
    assert not any(word in stderr for word in ("Traceback", "attempt 2", "prepare:"))
    experiment = shell.mlflow.get_experiment_by_name("nudgeflow").experiment_id
    (latest,) = shell.mlflow.search_runs([experiment], max_results=1)
    assert cached_from(shell, latest.data.tags["mlflow.parentRunId"], "ingest") == ingested.mlflow_run_id
    assert (latest.info.run_name, latest.info.status) == ("validate", "FAILED")
    assert shell.mlflow.list_artifacts(latest.info.run_id, "data_docs")
    assert shell.mlflow.get_run(latest.data.tags["mlflow.parentRunId"]).info.status == "FAILED"
