"""Three nights of a schedule, with every stage on a worker that has no disk in common with the others."""

import json
import shutil
from types import SimpleNamespace

import pytest
import yaml
from servers.stack import Stack, wait_for

from nudgeflow.data.generator import write_sample_data
from nudgeflow.system.files import write_text

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, ["postgres", "weed"])), reason="needs PostgreSQL and SeaweedFS"),
]

STEPS, HELD_STEP = 6, 4
EVICTED_STEP = 5  # of the spare worker, so the second of the second night
STORAGE = "nudgeflow/pool"
LOSS = {"path": "own_loss:loss", "scales_with_advantage": False}  # so that it is called once in every step
OWN_LOSS = """
import os, signal, time
from pathlib import Path

from nudgeflow.objectives import LossOutput

def loss(batch):
    with open(os.environ["STEPS_FILE"], "a") as steps:
        steps.write("step\\n")
    step = str(Path(os.environ["STEPS_FILE"]).read_text().count("step"))
    if step == os.environ.get("HOLD_AT"):
        time.sleep(3600)
    if step == os.environ.get("EVICT_AT"):
        from prefect import get_client, states

        # A Kubernetes worker says so at the start of an eviction, long before a large checkpoint is stored.
        get_client(sync_client=True).set_flow_run_state(os.environ["PREFECT__FLOW_RUN_ID"], states.Crashed(), True)
        time.sleep(10)
        job = os.getppid()
        for _ in ("from Kubernetes", "from a flow on the same node"):
            os.kill(job, signal.SIGTERM)
            time.sleep(0.1)
        time.sleep(5)
    return LossOutput(batch.reduce(-batch.advantages_BT * batch.logprobs_BT, "token"), {})
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("stack"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in stack.shell("tests").environment.items():
            if name.startswith(("AWS_", "no_proxy")):
                patch.setenv(name, value)
        try:
            stack.up()
            yield stack
        finally:
            stack.down()


@pytest.fixture(scope="module")
def team(stack):
    """Where the data is added. It shares only a git remote and a DVC remote with the scheduler."""
    team = stack.shell("team")
    team("git", "init", "--bare", "--initial-branch", "main", "../origin.git")
    team("nudgeflow", "init", ".", "--recipe", "smoke")
    params = yaml.safe_load((team.root / "params.yaml").read_text())
    params["rl"]["phases"] = [{"name": "only", "method": "grpo", "steps": STEPS, "updates_per_step": 1, "loss": LOSS}]
    params["compute"]["checkpoint_seconds"] = 0
    params["executor"] = {"kind": "pool", "pool": {"storage": f"s3://{STORAGE}", "lost_worker_seconds": 30}}
    params["schedule"] = {"revision": "origin/main"}
    (team.root / "params.yaml").write_text(yaml.safe_dump(params))
    (team.root / "own_loss.py").write_text(OWN_LOSS)
    team("dvc", "remote", "add", "--default", "store", "s3://nudgeflow/dvc")
    team("git", "remote", "add", "origin", "../origin.git")
    publish(team)
    return team


def publish(team):
    team("dvc", "push", "data/sample.dvc")
    team("git", "add", "--all")
    team("git", "commit", "--message", "Publish the data")
    team("git", "push", "origin", "HEAD:main")


def dataset_of(team):
    pointer = yaml.safe_load((team.root / "data" / "sample.dvc").read_text())
    commit = team("git", "rev-parse", "HEAD").stdout.strip()
    return {"name": "sample", "dvc_hash": pointer["outs"][0]["md5"], "revision": commit}


@pytest.fixture(scope="module")
def scheduler(stack, team):
    scheduler = stack.shell("scheduler")
    scheduler("git", "clone", "../origin.git", ".")
    return scheduler


@pytest.fixture(scope="module")
def first_night(stack, scheduler):
    """The schedule fires. In training, another run is started, and then the GPU worker's machine is lost."""
    steps = {name: stack.folder / f"{name}.steps" for name in ("lost", "spare")}
    stack.worker("schedule-worker", "nudgeflow-schedule")
    # It knows MLflow by another name, as a container would.
    elsewhere = f"http://localhost:{stack.mlflow_port}"
    stack.worker("cpu-worker", "nudgeflow-cpu", MLFLOW_TRACKING_URI=elsewhere, no_proxy="127.0.0.1,localhost")
    # They have another version of a library, as the GPU image does.
    pins = {"PYTHONPATH": str(stack.folder / "pins")}
    write_text(stack.folder / "pins/sortedcontainers-99.dist-info/METADATA", "Name: sortedcontainers\nVersion: 99\n")
    stack.worker("lost-worker", "nudgeflow-gpu", STEPS_FILE=str(steps["lost"]), HOLD_AT=str(HELD_STEP), **pins)
    scheduler("nudgeflow", "deploy", "--cron", "* * * * *")
    run = stack.prefect.first_scheduled_run()
    stack.prefect.pause_schedule()

    def checkpoint_is_stored():
        assert stack.prefect.get(f"/flow_runs/{run['id']}")["state_type"] == "RUNNING", stack.prefect.logs(run)
        indexes = stack.s3.glob(f"{STORAGE}/stages/rl-only/*.work/index.json")
        return any(f"step-{HELD_STEP - 1:09d}" in stack.s3.read_text(index) for index in indexes)

    wait_for(checkpoint_is_stored, "a stored checkpoint")
    stack.kill("lost-worker")
    shutil.rmtree(stack.folder / "lost-worker")
    overlapping = stack.prefect.trigger()
    stack.worker("spare-worker", "nudgeflow-gpu", STEPS_FILE=str(steps["spare"]), EVICT_AT=str(EVICTED_STEP), **pins)
    overlapping, run = stack.prefect.ended(overlapping), stack.prefect.ended(run)
    assert run["state_name"] == "Completed", run["state"]["message"]
    return SimpleNamespace(run=run, overlapping=overlapping, resumed_steps=steps["spare"].read_text().count("step"))


def versions(stack):
    return sorted(int(version.version) for version in stack.mlflow.search_model_versions("name = 'nudgeflow'"))


def lineage_of(scheduler, version):
    return scheduler.json("lineage", f"nudgeflow@{version}")


@pytest.mark.service
def test_the_schedule_fires_and_registers_a_version(stack, team, scheduler, first_night):
    assert first_night.run["auto_scheduled"]
    assert versions(stack) == [1]
    lineage = lineage_of(scheduler, 1)
    assert lineage["datasets"][0].items() >= dataset_of(team).items()
    assert lineage["git_commit"] == dataset_of(team)["revision"]
    assert lineage["libraries"]["rl:only"]["sortedcontainers"] == "99"
    planned = scheduler.json("run", "--dry-run", "--set", f"schedule.commit='{lineage['git_commit']}'")
    assert {step["status"] for step in planned["stages"]} == {"cached"}


@pytest.mark.service
def test_each_stage_ran_on_its_pool(stack, first_night):
    pools = {}
    for run in stack.prefect.runs("nudgeflow-stage", "Completed"):
        pools.setdefault(run["work_pool_name"], []).append(run["parameters"]["folder"].split("/")[1])
    assert pools == {
        "nudgeflow-cpu": ["ingest", "validate", "prepare", "gate", "register"],
        "nudgeflow-gpu": ["sft", "rl-only", "export", "evaluate"],
    }


@pytest.mark.service
def test_a_lost_workers_stage_resumes_from_the_stored_checkpoint(stack, first_night):
    assert first_night.resumed_steps == STEPS - (HELD_STEP - 1)
    assert [run["name"][:7] for run in stack.prefect.runs("nudgeflow-stage", "Cancelled")] == ["rl-only"]
    experiment = stack.mlflow.get_experiment_by_name("nudgeflow").experiment_id
    (run,) = stack.mlflow.search_runs([experiment], "tags.`nudgeflow.stage` = 'rl:only'")
    points = stack.mlflow.get_metric_history(run.info.run_id, "reward")
    assert sorted(point.step for point in points) == list(range(1, STEPS + 1))


@pytest.mark.service
def test_a_run_that_overlaps_another_is_skipped(first_night):
    assert first_night.overlapping["state_name"] == "Skipped"


@pytest.mark.service
def test_the_storage_keeps_only_outputs(stack, first_night):
    stored = stack.s3.find(STORAGE)
    assert len([path for path in stored if path.endswith("/manifest.json")]) == 9
    assert not [path for path in stored if ".work/" in path or ".attempts/" in path]


@pytest.mark.service
def test_no_secret_reaches_prefect_or_a_log(stack, first_night):
    runs = stack.prefect.post("/flow_runs/filter")
    shown = [runs, stack.prefect.post("/deployments/filter"), stack.prefect.post("/work_pools/filter")]
    shown += [stack.prefect.logs(run) for run in runs] + [log.read_text() for log in stack.folder.glob("*-worker.log")]
    assert stack.variables["AWS_SECRET_ACCESS_KEY"] not in json.dumps(shown)


@pytest.fixture(scope="module")
def second_night(stack, team, scheduler, first_night):
    """New data has been pushed, and someone has left an edit on the scheduler."""
    edit = scheduler.root / "data" / "sample" / "problems.jsonl"
    edit.parent.mkdir()
    edit.write_text("someone's unfinished work")
    params = yaml.safe_load((scheduler.root / "params.yaml").read_text())
    params["compute"]["checkpoint_seconds"] = 3600  # so that only the eviction makes training save
    (scheduler.root / "params.yaml").write_text(yaml.safe_dump(params))
    write_sample_data(stack.folder / "new.jsonl", "sums", 700, seed=1)
    team("nudgeflow", "data", "add", "sample", "../new.jsonl")
    publish(team)
    run = stack.prefect.ended(stack.prefect.trigger())
    assert run["state_name"] == "Completed", run["state"]["message"]
    return SimpleNamespace(edit=edit)


def test_pushed_data_makes_the_next_run_retrain(stack, team, scheduler, second_night):
    assert versions(stack) == [1, 2]
    before, after = lineage_of(scheduler, 1), lineage_of(scheduler, 2)
    assert after["datasets"][0].items() >= dataset_of(team).items()
    assert after["model"]["weights_sha256"] != before["model"]["weights_sha256"]
    assert second_night.edit.read_text() == "someone's unfinished work"


def test_an_evicted_job_repeats_only_the_step_that_it_was_in(stack, first_night, second_night):
    assert [run["name"][:7] for run in stack.prefect.runs("nudgeflow-stage", "Crashed")] == ["rl-only"]
    assert (stack.folder / "spare.steps").read_text().count("step") == first_night.resumed_steps + STEPS + 1


def test_the_run_after_that_does_nothing(stack, team, second_night):
    team("git", "commit", "--allow-empty", "--message", "Change no data")
    team("git", "push", "origin", "HEAD:main")
    before = versions(stack), len(stack.prefect.runs("nudgeflow-stage"))
    run = stack.prefect.ended(stack.prefect.trigger())
    assert run["state_name"] == "Unchanged", run["state"]["message"]
    assert (versions(stack), len(stack.prefect.runs("nudgeflow-stage"))) == before
    print(f"The run that did nothing took {run['total_run_time']:.1f} s.")


def test_doctor_and_deploy_check_the_pools_and_the_storage(stack, scheduler, first_night):
    checks = scheduler.json("doctor")["checks"]
    assert "workers are online" in next(check["message"] for check in checks if check["name"] == "executor")
    mistaken = stack.shell("scheduler")
    mistaken.environment["AWS_SECRET_ACCESS_KEY"] = "not the store's key"
    assert "and AWS_SECRET_ACCESS_KEY" in mistaken("nudgeflow", "deploy", status=1).stderr


@pytest.mark.service
def test_deploying_again_keeps_the_trigger_as_an_operator_left_it(stack, scheduler, first_night):
    [automation] = stack.prefect.post("/automations/filter")
    stack.prefect.http.patch(f"/automations/{automation['id']}", json={"enabled": False}).raise_for_status()
    scheduler("nudgeflow", "deploy")
    [again] = stack.prefect.post("/automations/filter")
    assert (again["id"], again["enabled"], again["actions"]) == (automation["id"], False, automation["actions"])
