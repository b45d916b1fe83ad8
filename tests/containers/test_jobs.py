"""infra/kubernetes/jobs on a real cluster, in a `restricted` namespace. The servers are those of the Compose stack."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from containers.cluster import IMAGE, NODE, cluster
from containers.machine import ADDRESS, wait_for
from containers.team import ORIGIN, STAGES, private_team

pytestmark = pytest.mark.slow

GPU = "nvidia.com/gpu"
PORTS = {"prefect": 4200, "mlflow": 5000, "store": 8333}
POOL = {"gpu_job_variables": {"node_selector": {"accelerator": "dummy"}}, "job_variables": {"cache_claim": "models"}}
POOL |= {"type": "kubernetes", "storage": "s3://nudgeflow/stages"}
OF_STAGES = "--selector=nudgeflow/key"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with private_team(tmp_path_factory.mktemp("team")) as team:
        team.make_workspace(cpu={"image": IMAGE}, gpu={"image": IMAGE, "gpus": 1, "disk": "1g"}, pool=POOL)
        services = {name: {"ports": [f"{ADDRESS}:{port}:{port}"]} for name, port in PORTS.items()}
        command = yaml.safe_load((team.infra / "compose.yaml").read_text())["services"]["mlflow"]["command"]
        services["mlflow"]["command"] = [each.replace("mlflow:5000", f"{ADDRESS}:5000") for each in command]
        (team.infra / "compose.override.yaml").write_text(yaml.safe_dump({"services": services}))
        team(team.infra / "write-env", "workspace")
        team.compose("up", "--detach", "--wait", "prefect", "mlflow")
        team.connect()
        yield team


@pytest.fixture(scope="module")
def kubectl(team):
    with cluster(team.folder / "cluster") as kubectl:
        capacity = json.dumps({"status": {"capacity": {GPU: "2"}}})
        kubectl("patch", "node", NODE, "--subresource=status", "--type=merge", f"--patch={capacity}")
        kubectl("label", "node", NODE, "accelerator=dummy")
        deploy(team, kubectl)
        try:
            yield kubectl
        finally:
            logs = kubectl("logs", "--selector=app.kubernetes.io/name", "--prefix", "--tail=300", check=False).stdout
            (team.folder / "pods.log").write_text(logs + kubectl("get", "events").stdout)


def deploy(team, kubectl):
    """As docs/containers.md says."""
    manifests = team.infra / "kubernetes"
    variables = {name: value.replace("127.0.0.1", ADDRESS) for name, value in team.variables.items()}
    variables |= {"MLFLOW_TRACKING_URI": f"http://{ADDRESS}:5000", "MLFLOW_TRACKING_USERNAME": "admin"}
    variables |= {"MLFLOW_TRACKING_PASSWORD": team.secrets["MLFLOW_PASSWORD"], "AWS_EC2_METADATA_DISABLED": "true"}
    kubectl("apply", "--filename", manifests / "scheduler/namespace.yaml")
    kubectl.create(kind="Secret", metadata={"name": "nudgeflow"}, stringData=variables)
    kubectl.create(kind="Secret", metadata={"name": "nudgeflow-scheduler"}, stringData={"WORKSPACE_REPOSITORY": ORIGIN})
    kubectl("create", "service", "clusterip", "vllm", "--tcp=8000")
    for name, mode in {"workspace": "ReadWriteOnce", "models": "ReadWriteMany", "shared": "ReadWriteMany"}.items():
        (folder := team.folder / "volumes" / name).mkdir(parents=True)
        os.chown(folder, 1000, 1000)
        volume = {"accessModes": [mode], "capacity": {"storage": "200Gi"}, "hostPath": {"path": str(folder)}}
        claim = {"name": name, "namespace": "nudgeflow"}
        kubectl.create(kind="PersistentVolume", metadata={"name": name}, spec=volume | {"claimRef": claim})
        if name != "workspace":
            request = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
            kubectl.create(kind="PersistentVolumeClaim", metadata=claim, spec=request)
    settings = manifests / "jobs/kustomization.yaml"
    settings.write_text(settings.read_text().replace("registry.invalid", "localhost"))
    kubectl("apply", "--kustomize", manifests / "jobs")
    kubectl("wait", "deployments", "--all", "--for=condition=Available", "--timeout=300s")


@pytest.fixture(scope="module")
def broken_run(team, kubectl):
    run = team.publish(400)
    team.wait_for_checkpoint("sft", run)
    [pod] = [pod for pod in kubectl.items("pods", "--selector=job-name") if pod["metadata"]["name"].startswith("sft")]
    variables = kubectl("exec", pod["metadata"]["name"], "--", "env").stdout
    kubectl("taint", "node", NODE, f"{GPU}:NoSchedule")  # only a pod that tolerates it can resume
    kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
    team.wait_for_checkpoint("rl-nfpo", run)
    kubectl("taint", "node", NODE, f"{GPU}:NoSchedule-")
    team.compose("restart", "--timeout=1", "mlflow", "store")
    ended = team.prefect.ended(run)
    return {"state": ended["state_name"], "log": team.log(), "pod": pod["spec"], "variables": variables}


@pytest.fixture
def retrain(team, kubectl, broken_run):
    """By hand, on the same data."""
    commit = team.author("git", "rev-parse", "HEAD").stdout.strip()

    def retrain(*settings):
        settings = ("executor.kind=pool", "executor.retries=0", f"schedule.commit='{commit}'", "seed=1", *settings)
        command = [
            "sh",
            "-c",
            'cd repository && exec nudgeflow run "$@"',
            "sh",
            *(f"--set={each}" for each in settings),
        ]
        return kubectl("exec", "deployment/scheduler", "--container=worker", "--", *command, check=False)

    return retrain


def test_a_push_leads_to_the_unbroken_weights_though_a_pod_is_deleted_and_the_servers_restart(team, broken_run):
    assert broken_run["state"] == "Completed", broken_run["log"]
    assert re.search("sft: its pod was deleted.*sft: running, attempt 2", broken_run["log"], re.S)
    assert {number: tags["weights_sha256"] for number, tags in team.versions().items()} == {1: team.unbroken_weights()}
    ran = {run["name"].partition("-")[0] for run in team.prefect.runs("nudgeflow-stage") if run["infrastructure_pid"]}
    assert ran == {stage.partition(":")[0] for stage in STAGES}


def test_a_training_pod_has_its_gpu_its_storage_and_no_services_variables(broken_run):
    pod = broken_run["pod"]
    assert pod["containers"][0]["resources"]["requests"] == {GPU: "1", "ephemeral-storage": "1Gi"}
    assert (pod["nodeSelector"], pod["terminationGracePeriodSeconds"]) == ({"accelerator": "dummy"}, 120)
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}} in pod["volumes"]
    assert "NUDGEFLOW_GPUS=1" in broken_run["variables"] and "VLLM_PORT" not in broken_run["variables"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["executor.pool.job_variables.seccomp_profile=Unconfined"], 'refused its pod.*PodSecurity "restricted'),
        (["executor.gpu.gpus=3", "executor.pool.placement_seconds=5"], f"no node.*Insufficient {GPU}"),
        (["executor.gpu.image=localhost/absent:1"], "cannot pull its image"),
        (["executor.pool.job_variables.env_from=absent"], 'secret "absent" not found'),
        (["executor.gpu.memory=200m"], "ran out of memory"),
        (["compute.device=auto"], "A GPU was asked for, but torch .* cannot use one"),
    ],
    ids=["refused", "unschedulable", "image", "secret", "memory", "gpu"],
)
def test_a_pod_that_fails_says_why_and_leaves_no_job_waiting(retrain, kubectl, settings, reason):
    failed = retrain(*settings)
    assert failed.returncode and re.search(f"error: sft: .*{reason}", failed.stderr), failed.stderr
    wait_for(lambda: all("conditions" in job["status"] for job in kubectl.items("jobs", OF_STAGES)), "no Job", 30)


def test_an_evicted_pod_saves_its_work_and_says_why(team, kubectl, retrain):
    def training():
        runs = team.prefect.runs("nudgeflow-stage", "Running")
        return [run for run in runs if "loss" in team.prefect.logs(run)]

    with ThreadPoolExecutor(1) as background:
        failing = background.submit(retrain, "sft.epochs=10000", "compute.checkpoint_seconds=3600")
        [run] = wait_for(training, "training")
        [pod] = kubectl.items("pods", f"--selector=prefect.io/flow-run-id={run['id']}")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
        route = f"/api/v1/namespaces/nudgeflow/pods/{pod['metadata']['name']}/eviction"
        kubectl("create", f"--raw={route}", "--filename=-", input=json.dumps(eviction))
    assert "its pod was evicted (EvictionByEvictionAPI)" in failing.result().stderr
    assert team.has_checkpoint("sft")


def test_a_stage_on_two_hosts_is_an_indexed_job(team, kubectl, retrain):
    shared = "executor.pool.gpu_job_variables.scratch_claim=shared"
    done = retrain("compute.hosts=2", shared, "sft.epochs=0.5", "rl=off")
    assert done.returncode == 0, done.stderr
    assert 2 in team.versions()
    created = [each["message"] for each in kubectl.items("events") if each["reason"] == "SuccessfulCreate"]
    assert any(message.startswith("Created pod: sft-") and message[-8:-5] == "-1-" for message in created)
    wait_for(lambda: not list((team.folder / "volumes/shared").iterdir()), "the scratch to be cleared", 60)


def test_no_job_or_pod_is_left(kubectl, broken_run):
    wait_for(lambda: not kubectl.items("jobs") and not kubectl.items("pods", "--selector=job-name"), "their end", 180)
