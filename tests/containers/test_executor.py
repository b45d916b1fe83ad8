"""The `docker` executor, with real containers of the image that docker/ builds."""

import json
import os
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from shell import Shell

from nudgeflow.config.executor import ExecutorSettings
from nudgeflow.config.loading import read_params
from nudgeflow.errors import InputError
from nudgeflow.executors.base import Attempt
from nudgeflow.executors.docker import check_docker, container_options
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.workspace.repository import Workspace

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
STRANGER = 54321  # has no account, here or in the image
TOKEN = "a-token-that-must-stay-unseen"
SETTINGS = ["executor.kind=docker", "compute.checkpoint_seconds=0", "rl.phases=[{method: mintrl, steps: 2}]"]
RUN = ["nudgeflow", "run", "--json", *(f"--set={setting}" for setting in SETTINGS)]
STAGES = ["ingest", "validate", "prepare", "sft", "rl:mintrl", "export", "evaluate", "gate", "register"]
LIMITS = ["--set", "executor.stages={sft: {memory: 3g, shared_memory: 96m}}"]
ENDLESS = ["--set", "sft.epochs=10000"]


class StrangersShell(Shell):
    """Root would own every output anyway. So become another user, who may still read this Python wherever it lies."""

    def start(self, *command):
        user = [f"--reuid={STRANGER}", f"--regid={STRANGER}", "--clear-groups"]
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return super().start("setpriv", *user, *reading, *command)


@pytest.fixture(scope="module")
def shell(docker_host, engine):
    with tempfile.TemporaryDirectory() as home:
        root = Path(home, "a workspace: mine")
        root.mkdir()
        if "DOCKER_HOST" in os.environ:
            shell = Shell(root)
        else:
            shell = StrangersShell(root)
            socket = Path(docker_host.removeprefix("unix://"))
            for path in (home, root, socket, socket.parent):
                os.chown(path, STRANGER, STRANGER)
        inherited = {name: value for name, value in shell.environment.items() if not name.startswith(("AWS_", "HF_"))}
        shell.environment = inherited | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "DOCKER_HOST": docker_host,
            "DVC_SITE_CACHE_DIR": f"{home}/dvc",
            "HF_HUB_OFFLINE": "1",
            "HF_TOKEN": TOKEN,
            "HOME": home,
            "USER": "stranger",
        }
        shell("nudgeflow", "init", ".", "--recipe", "smoke")
        yield shell
        for container in containers(engine, shell):
            container.remove(force=True)


def containers(engine, shell):
    ours = engine.containers.list(all=True, filters={"label": "nudgeflow.workspace"}, ignore_removed=True)
    return [container for container in ours if container.labels["nudgeflow.workspace"] == str(shell.root)]


def checkpoints(shell):
    return set(shell.root.glob(".nudgeflow/stages/sft/*.work/checkpoints/step-*[0-9]"))


def training_container(engine, shell, flow):
    """The container of `sft`, once it has saved a new checkpoint."""
    before, deadline = checkpoints(shell), time.monotonic() + 900
    while checkpoints(shell) <= before:
        assert flow.poll() is None, flow.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    (container,) = containers(engine, shell)
    return container


@pytest.fixture(scope="module")
def run(engine, shell):
    """The smoke recipe with one phase, whose first training container is killed."""
    flow = shell.start(*RUN, *LIMITS)
    killed = training_container(engine, shell, flow)
    killed.kill()
    done = shell.finish(flow)
    return {"summary": json.loads(done.stdout), "stderr": done.stderr, "killed": killed.attrs}


@pytest.mark.service
def test_the_run_finishes_though_a_container_is_killed_in_training(run, engine, shell):
    stages = run["summary"]["stages"]
    assert [stage["name"] for stage in stages] == STAGES
    assert {stage["status"] for stage in stages} == {"ran"}
    assert {stage["name"]: stage["attempts"] for stage in stages if stage["attempts"] != 1} == {"sft": 2}
    assert "sft was killed by signal 9" in run["stderr"]
    assert [int(version.version) for version in shell.mlflow.search_model_versions()] == [1]
    assert containers(engine, shell) == []


@pytest.mark.service
def test_every_stage_has_the_images_digest_in_the_lineage(run, engine, shell):
    image = engine.images.get("nudgeflow:cpu")
    digests = [image.id, *(entry.partition("@")[2] for entry in image.attrs["RepoDigests"])]
    stages = shell.json("lineage", "nudgeflow@1")["stages"]
    assert [stage["name"] for stage in stages] == STAGES
    (recorded,) = {stage["image"] for stage in stages}
    assert recorded in [f"nudgeflow:cpu@{digest}" for digest in digests]


@pytest.mark.service
def test_the_flow_finds_what_the_containers_made_in_its_cache(run, shell):
    assert "Rebuild" not in run["stderr"]
    again = json.loads(shell(*RUN).stdout)["stages"]
    assert {(stage["status"], stage["attempts"]) for stage in again} == {("cached", 0)}


@pytest.mark.service
def test_outputs_belong_to_the_calling_user(run, shell):
    outputs = [path.lstat() for path in (shell.root / ".nudgeflow" / "stages").rglob("*")]
    caller = shell.root.stat()
    assert {(output.st_uid, output.st_gid) for output in outputs} == {(caller.st_uid, caller.st_gid)}


@pytest.mark.service
def test_a_stage_gets_its_own_limits(run):
    limits = run["killed"]["HostConfig"]
    assert (limits["Memory"], limits["ShmSize"]) == (3 << 30, 96 << 20)


@pytest.mark.service
def test_a_containers_output_reaches_prefect_and_the_terminal(run, shell):
    with closing(sqlite3.connect(shell.root / ".nudgeflow" / "prefect" / "prefect.db")) as database:
        logged = database.execute("SELECT message FROM log WHERE task_run_id IS NOT NULL").fetchall()
    for stage in run["summary"]["stages"]:
        line = f"{stage['name']}: in nudgeflow:cpu@sha256:"
        assert line in run["stderr"]
        assert any(message.startswith(line) for (message,) in logged)


@pytest.mark.service
def test_the_engine_keeps_no_secret(run):
    assert TOKEN not in json.dumps(run["killed"]) + run["stderr"]


def test_a_killed_flow_and_a_cancelled_one_leave_no_container(run, engine, shell):
    flow = shell.start(*RUN, *ENDLESS)
    orphan = training_container(engine, shell, flow)
    flow.kill()
    flow.communicate()
    assert orphan.wait(timeout=300)["StatusCode"] == 128 + signal.SIGTERM  # it saved its work

    flow = shell.start(*RUN, *ENDLESS)
    resumed = training_container(engine, shell, flow)  # the only one, so the orphan has been removed
    assert resumed.id != orphan.id
    flow.send_signal(signal.SIGINT)
    assert "Stopped" in shell.finish(flow, status=1).stderr
    assert containers(engine, shell) == []
    assert checkpoints(shell)


def test_code_and_a_plugin_from_outside_the_workspace_grade_in_the_container(engine, tmp_path, monkeypatch):
    root, plugins = tmp_path / "workspace", tmp_path / "plugins"
    for folder in (root, plugins):
        folder.mkdir()
    (plugins / "lenient.py").write_text("def grade(problem, response):\n    return 1.0\n")
    (root / "sum.jsonl").write_text(json.dumps({"question": "1 + 1?", "answer": "2", "response": "3"}))
    cases = (REPOSITORY / "tests/rewards/cases/code_asserts.jsonl").read_text().splitlines()[:2]
    (root / "code.jsonl").write_text("\n".join(cases))
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(plugins)
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    overrides = ["rewards.graders.sample=lenient:grade"]
    if "Podman" not in str(engine.version()):
        overrides.append("executor.security_options=[seccomp=unconfined, apparmor=unconfined]")
    pipeline = Pipeline(Workspace(root), read_params(REPOSITORY / "src/nudgeflow/config/recipes/smoke.yaml", overrides))
    options = container_options(engine, Attempt(pipeline, pipeline.stage("validate"), root / "request.json"))
    script = "nudgeflow grade code.jsonl && nudgeflow grade sum.jsonl --grader lenient:grade"

    output = engine.containers.run(**options | {"command": ["sh", "-c", script], "stdin_open": False}, remove=True)

    assert [json.loads(line)["verdict"] for line in output.splitlines()] == ["correct", "wrong", "correct"]


def test_the_image_is_not_root_and_serves_as_a_worker(engine):
    script = "id -u && python -c 'import prefect_docker, prefect_kubernetes, s3fs, dvc_s3, psycopg2, flask_wtf'"
    assert engine.containers.run("nudgeflow:cpu", ["sh", "-c", script], network_mode="none", remove=True) == b"1000\n"


def test_the_check_names_the_images_and_the_remedy_for_a_missing_one(docker_host, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker_host)
    assert "with nudgeflow:cpu (sha256:" in check_docker(ExecutorSettings(gpu={"gpus": 0}))
    with pytest.raises(InputError, match=r"no image absent:gpu.*docker build .*VARIANT=gpu --tag absent:gpu"):
        check_docker(ExecutorSettings(gpu={"gpus": 0}, stages={"rl": {"image": "absent:gpu"}}))
