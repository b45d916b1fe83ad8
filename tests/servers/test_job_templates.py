"""The templates, as Prefect's workers fill them in."""

import asyncio
import json
from uuid import uuid4

import pytest

from nudgeflow.config.loading import parse_settings
from nudgeflow.errors import InputError
from nudgeflow.executors.pool.job_templates import job_template, job_variables

RESOURCES = {"cpu": {"image": "small:1"}, "gpu": {"image": "big:1", "gpus": 2, "memory": "32g", "shared_memory": "8g"}}


def settings(kind, resources=RESOURCES, **pool):
    judge = {"kind": "llm", "url": "http://127.0.0.1/v1", "model": "large", "api_key_variable": "JUDGE_KEY"}
    rl = {"phases": [{"method": "mintrl", "steps": 1, "explore": {"judge": judge}}]}
    executor = {**resources, "pool": {"type": kind, **pool}}
    return parse_settings({"data": {"train": "mine"}, "rl": rl, "executor": executor})


def configured(configuration, chosen, stage):
    from prefect.client.schemas import FlowRun

    template, variables = job_template(chosen.executor.pool.type), job_variables(chosen, stage)
    # The client would be asked only for blocks and Prefect variables, of which there are none.
    job = asyncio.run(configuration.from_template_and_values(template, variables, client=object()))
    job.prepare_for_flow_run(FlowRun(id=uuid4(), flow_id=uuid4(), name="sft-a-run"))
    return job


def test_a_docker_job_has_its_resources_and_the_workers_own_secrets(monkeypatch):
    from prefect_docker.worker import DockerWorkerJobConfiguration

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the worker's secret")
    monkeypatch.setenv("JUDGE_KEY", "the worker's secret")
    chosen = settings("docker", job_variables={"networks": ["ours"], "env": {"HF_HOME": "/cache"}})
    job = configured(DockerWorkerJobConfiguration, chosen, "rl:guided")
    assert (job.image, job.mem_limit, job.networks) == ("big:1", "32g", ["ours"])
    assert job.container_create_kwargs["shm_size"] == "8g"
    assert job.container_create_kwargs["device_requests"] == [{"count": 2, "capabilities": [["gpu"]]}]
    wanted = {"AWS_SECRET_ACCESS_KEY": "the worker's secret", "NUDGEFLOW_IMAGE": "big:1", "HF_HOME": "/cache"}
    assert job.env.items() >= wanted.items()
    assert job.env["JUDGE_KEY"] == "the worker's secret"
    assert "the worker's secret" not in json.dumps([job_template("docker"), job_variables(chosen, "rl:guided")])
    assert "device_requests" not in configured(DockerWorkerJobConfiguration, chosen, "gate").container_create_kwargs


def test_a_kubernetes_job_asks_for_gpus_only_to_run_a_model():
    worker = pytest.importorskip("prefect_kubernetes.worker")
    chosen = settings("kubernetes", gpu_job_variables={"node_selector": {"accelerator": "h100"}})
    training, gate = (
        configured(worker.KubernetesWorkerJobConfiguration, chosen, stage).job_manifest for stage in ("sft", "gate")
    )
    assert training["metadata"]["namespace"] == "nudgeflow"
    pod = training["spec"]["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "32Gi", "nvidia.com/gpu": 2}
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "nudgeflow"}}]
    assert {"name": "NUDGEFLOW_IMAGE", "value": "big:1"} in pod["containers"][0]["env"]
    assert (pod["tolerations"][0]["key"], pod["nodeSelector"]) == ("nvidia.com/gpu", {"accelerator": "h100"})
    assert "{{" not in json.dumps([training, gate])
    assert "nvidia" not in json.dumps(gate) and "h100" not in json.dumps(gate)


def test_a_training_pod_gets_an_rdma_device_and_its_network():
    worker = pytest.importorskip("prefect_kubernetes.worker")
    network = {"k8s.v1.cni.cncf.io/networks": "ib"}
    chosen = settings("kubernetes", gpu_job_variables={"limits": {"rdma/hca": 1}, "annotations": network})
    training, gate = (
        configured(worker.KubernetesWorkerJobConfiguration, chosen, stage).job_manifest for stage in ("sft", "gate")
    )
    pod = training["spec"]["template"]
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "32Gi", "nvidia.com/gpu": 2, "rdma/hca": 1}
    assert pod["metadata"]["annotations"] == network
    assert "rdma" not in json.dumps(gate) and not gate["spec"]["template"]["metadata"].get("annotations")


def test_a_missing_image_or_a_mistyped_variable_is_explained():
    with pytest.raises(InputError, match=r"Set executor\.gpu\.image"):
        job_variables(settings("docker", resources={}), "sft")
    with pytest.raises(InputError, match="Did you mean 'namespace'"):
        job_variables(settings("kubernetes", job_variables={"namspace": "ml"}), "gate")
