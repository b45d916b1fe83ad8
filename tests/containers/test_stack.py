"""infra/'s Compose stack on Docker Engine: started, given data, broken, backed up and restored."""

import json
import os
import signal

import httpx
import pytest
from containers.machine import wait_for
from containers.team import STAGES, private_team

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with private_team(tmp_path_factory.mktemp("team")) as team:
        team.make_workspace()
        team.environment["GPU_POOL"] = "trainers"
        # So that even this model's weights go to the store in parts.
        (team.infra / "workers.env").write_text("JUDGE_KEY=made-up\nMLFLOW_MULTIPART_UPLOAD_MINIMUM_FILE_SIZE=100000\n")
        team(team.infra / "up", "workspace")
        team.connect()
        yield team


@pytest.fixture(scope="module")
def broken_run(team):
    run = team.publish(400)
    team.wait_for_checkpoint("sft", run)
    worker = team.compose("ps", "--quiet", "no-gpu-worker")
    # Not `docker kill`, after which Docker takes the container for stopped on purpose.
    os.kill(int(team("docker", "inspect", "--format={{.State.Pid}}", worker).stdout), signal.SIGKILL)
    team.wait_for_checkpoint("rl-nfpo", run)
    team.compose("restart", "--timeout=1", "mlflow", "store")
    return team.prefect.ended(run)


def in_scheduler(team, *arguments):
    return team.compose("exec", "-T", "scheduler", *arguments)


def doctor(team, *options):
    done = team(team.infra / "doctor", "--json", *options, check=False)
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_a_push_leads_to_the_unbroken_weights_though_a_worker_dies_and_the_servers_restart(team, broken_run):
    log = team.log()
    assert broken_run["state_name"] == "Completed", log
    assert "sft: running, attempt 2" in log
    assert {number: tags["weights_sha256"] for number, tags in team.versions().items()} == {1: team.unbroken_weights()}


def test_the_weights_went_to_the_store_in_parts(team, broken_run):
    stored = team.s3.list_objects_v2(Bucket="nudgeflow", Prefix="mlflow/")["Contents"]
    [weights] = [each for each in stored if each["Key"].endswith("model.safetensors")]
    assert "-" in weights["ETag"]  # S3 appends the number of parts


def test_every_server_wants_a_password_and_listens_on_loopback(team):
    for url in ("4200/api/admin/settings", "5000/api/2.0/mlflow/registered-models/search", "8333/nudgeflow"):
        assert httpx.get(f"http://127.0.0.1:{url}", trust_env=False).status_code in (401, 403)
    listening = team("ss", "--listening", "--tcp", "--numeric", "--no-header").stdout.splitlines()
    addresses = {line.split()[3] for line in listening}
    assert {each for each in addresses if not each.startswith("127.")} == {"10.200.0.1:9418"}  # the test's git


def test_workers_get_the_judges_key(team):
    assert team.compose("exec", "-T", "no-gpu-worker", "printenv", "JUDGE_KEY") == "made-up"


def test_deploying_again_keeps_an_operators_edits(team):
    template = team.prefect.get("/work_pools/trainers")["base_job_template"]
    template["variables"]["properties"]["env"] = {"default": {"EDITED": "yes"}}
    team.prefect.http.patch("/work_pools/trainers", json={"base_job_template": template}).raise_for_status()
    edits = {"tags": ["ours"], "job_variables": team.prefect.deployment["job_variables"] | {"env": {"A": "b"}}}
    team.prefect.http.patch(f"/deployments/{team.prefect.deployment['id']}", json=edits).raise_for_status()
    team.compose("run", "--rm", "--no-deps", "deploy")
    assert team.prefect.get("/work_pools/trainers")["base_job_template"] == template
    assert team.prefect.deployment.items() >= edits.items()
    assert len(team.prefect.post("/automations/filter")) == 1


def test_doctor_asks_each_pools_worker_and_notices_unreachable_artifacts(team, broken_run):
    checks = doctor(team)
    assert [check for check in checks.values() if check["status"] == "failed"] == []
    assert "nudgeflow-cpu, " in checks["workers"]["message"] and "trainers, " in checks["workers"]["message"]
    assert "version 1 can be fetched" in checks["champion"]["message"]
    team.compose("stop", "--timeout=1", "store")
    try:
        checks = doctor(team, "--only", "mlflow", "champion")
    finally:
        team.compose("start", "store")
    assert (checks["mlflow"]["status"], checks["champion"]["status"]) == ("ok", "failed")


def test_the_stack_is_backed_up_destroyed_and_restored_with_its_champion(team, broken_run):
    wait_for(lambda: doctor(team, "--only", "champion")["champion"]["status"] == "ok", "the store")
    versions, lineage = team.versions(), json.loads(in_scheduler(team, "nudgeflow", "lineage", "--json"))
    assert [stage["name"] for stage in lineage["stages"]] == STAGES
    team(team.infra / "backup", "backup")
    assert "hold data" in team(team.infra / "restore", "backup", check=False).stderr
    team.compose("down", "--volumes", "--timeout=1")
    team("rm", "-r", team.infra / ".env", "workspace/.nudgeflow")
    assert team("docker", "volume", "ls", "--quiet").stdout == ""

    team(team.infra / "restore", "backup")

    assert team.versions() == versions
    assert json.loads(in_scheduler(team, "nudgeflow", "lineage", "--json")) == lineage
    exported = in_scheduler(team, "sh", "-c", "nudgeflow export /tmp/it && sha256sum /tmp/it/*.safetensors")
    assert versions[1]["weights_sha256"] in exported
