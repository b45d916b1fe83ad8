"""infra/kubernetes, applied to a real API server. It has no nodes and no controllers, so nothing runs."""

import json
import os
import re
import secrets
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from loopback import free_ports

from nudgeflow.config.executor import PoolSettings

pytestmark = pytest.mark.slow

MANIFESTS = Path(__file__).parents[2] / "infra" / "kubernetes"
GPU = "nvidia.com/gpu"


@pytest.fixture(scope="module")
def kubectl(program, tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    port, etcd_port, peer_port = free_ports(3)
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    etcd = [program("etcd"), f"--listen-peer-urls=http://127.0.0.1:{peer_port}"]
    etcd += [f"--{role}-client-urls=http://127.0.0.1:{etcd_port}" for role in ("listen", "advertise")]
    api = [program("kube-apiserver"), f"--etcd-servers=http://127.0.0.1:{etcd_port}", f"--secure-port={port}"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += ["--cert-dir=.", "--token-auth-file=tokens", "--authorization-mode=RBAC", "--service-account-issuer=test"]
    api += ["--service-account-key-file=key", "--service-account-signing-key-file=key"]
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}", "--namespace=nudgeflow"]
    client += [f"--certificate-authority={folder}/apiserver.crt", "--warnings-as-errors"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}  # never the developer's own cluster

    def kubectl(*arguments, check=True):
        done = subprocess.run([*client, *arguments], env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in (etcd, api):
            server = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment, stderr=log))
            stack.callback(server.kill)
        deadline = time.monotonic() + 300
        while kubectl("get", "--raw=/readyz", check=False) != "ok":
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(1)
        # With this label, the server warns of any pod that the strictest security standard would refuse.
        kubectl("create", "namespace", "nudgeflow", "--save-config")
        kubectl("label", "namespace", "nudgeflow", "pod-security.kubernetes.io/warn=restricted")
        yield kubectl


@pytest.fixture(scope="module")
def pods(kubectl):
    for variant in ("workers", "jobs"):
        kubectl("apply", "--validate=strict", "--kustomize", MANIFESTS / variant)
    deployments = json.loads(kubectl("get", "deployments", "--output=json"))["items"]
    return {deployment["metadata"]["name"]: deployment["spec"]["template"]["spec"] for deployment in deployments}


def test_every_pool_has_a_checked_worker_of_each_type(pods, kubectl):
    variables = json.loads(kubectl("get", "configmaps", "--output=json"))["items"][0]["data"]
    pools = PoolSettings()
    expected = {
        "scheduler": ("nudgeflow-schedule", "process"),
        "cpu-worker": (pools.cpu, "process"),
        "gpu-worker": (pools.gpu, "process"),
        "cpu-launcher": (pools.cpu, "kubernetes"),
        "gpu-launcher": (pools.gpu, "kubernetes"),
    }
    assert pods.keys() == expected.keys()
    for name, (pool, kind) in expected.items():
        (worker,) = pods[name]["containers"]
        arguments = {re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each) for each in worker["args"]}
        assert {f"--pool={pool}", f"--type={kind}", "--with-healthcheck"} <= arguments
        assert worker["livenessProbe"]["httpGet"]["path"] == "/health"
        assert {"secretRef": {"name": "nudgeflow"}} in worker["envFrom"]


def test_only_the_gpu_worker_asks_for_a_gpu_and_tolerates_its_nodes(pods):
    requests = {name: pod["containers"][0]["resources"]["requests"].get(GPU) for name, pod in pods.items()}
    assert {name: count for name, count in requests.items() if count} == {"gpu-worker": "1"}
    assert [(name, each["key"]) for name in pods for each in pods[name].get("tolerations", [])] == [("gpu-worker", GPU)]


def test_the_manifests_hold_no_secret(pods, kubectl):
    assert kubectl("get", "secrets", "--output=name") == ""


def test_launchers_may_run_jobs_in_their_namespace_and_little_else(pods, kubectl):
    account = f"--as=system:serviceaccount:nudgeflow:{pods['gpu-launcher']['serviceAccountName']}"

    def may(*action):
        return kubectl("auth", "can-i", account, *action, check=False)

    assert [may("create", "jobs"), may("watch", "pods"), may("get", "pods", "--subresource=log")] == ["yes"] * 3
    assert [may("get", "secrets"), may("create", "jobs", "--namespace=default")] == ["no"] * 2


def test_the_server_is_accepted_and_shares_the_schedulers_workspace(pods, kubectl):
    options = ["--validate=strict", "--dry-run=server", "--output=json", "--kustomize", MANIFESTS / "server"]
    made = {each["kind"]: each["spec"] for each in json.loads(kubectl("apply", *options))["items"]}
    template = made["Deployment"]["template"]
    assert made["Service"]["selector"] == template["metadata"]["labels"]
    assert template["spec"]["volumes"] == pods["scheduler"]["volumes"]
