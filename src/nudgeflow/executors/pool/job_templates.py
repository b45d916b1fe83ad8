"""How each type of worker starts a stage: a pool's job template, and the values that a stage fills it with."""

import math
import re
from typing import Any

from nudgeflow.config.executor import SHARED_MEMORY, PoolType, Resources, runs_model, trains
from nudgeflow.config.loading import suggest
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.executors.base import GPUS_VARIABLE, gpus_to_request, named_variables

ENTRY = ["-P", "-m", "nudgeflow.executors.pool.entry"]
GPU = "nvidia.com/gpu"
KEY_LABEL = "nudgeflow/key"
SCRATCH, CACHE = "/scratch", "/home/nudgeflow/.cache"
# What a Docker worker passes on from its environment. Prefect passes its own variables itself.
WORKER_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("AWS_EC2_METADATA_DISABLED", "HF_ENDPOINT", "HF_TOKEN", "VLLM_API_KEY"),
    "MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD",
)

DOCKER = {
    "command": " ".join(ENTRY),
    "auto_remove": True,
    "stream_output": False,  # the job sends its log to Prefect itself, and Podman's stream times out on a quiet one
    "env": {},  # Prefect merges the job's into it, and only then fills in their `{{ $NAME }}`
    "image": "{{ image }}",
    "image_pull_policy": "{{ image_pull_policy }}",
    "volumes": "{{ volumes }}",
    "networks": "{{ networks }}",
    "network_mode": "{{ network_mode }}",
    "mem_limit": "{{ memory }}",
    "container_create_kwargs": {
        "entrypoint": ["python"],
        "working_dir": "/tmp",
        "shm_size": "{{ shared_memory }}",
        "device_requests": "{{ device_requests }}",
        "security_opt": "{{ security_options }}",
    },
}
POD = {
    "parallelism": 1,  # Prefect insists on these two here
    "completions": 1,
    "restartPolicy": "Never",
    "terminationGracePeriodSeconds": "{{ grace_seconds }}",
    "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL, which vLLM refuses
    "serviceAccountName": "{{ service_account_name }}",
    "automountServiceAccountToken": False,
    "imagePullSecrets": "{{ image_pull_secrets }}",
    "nodeSelector": "{{ node_selector }}",
    "tolerations": "{{ tolerations }}",
    "securityContext": {"runAsNonRoot": True, "fsGroup": 1000, "seccompProfile": {"type": "{{ seccomp_profile }}"}},
    "containers": [
        {
            "name": "prefect-job",
            "image": "{{ image }}",
            "imagePullPolicy": "{{ image_pull_policy }}",
            "command": ["python"],
            "args": ENTRY,
            "workingDir": SCRATCH,
            "env": [{"name": "NUDGEFLOW_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "envFrom": [{"secretRef": {"name": "{{ env_from }}"}}],
            "resources": {
                "requests": {"cpu": "{{ cpu }}", "ephemeral-storage": "{{ disk }}"},
                "limits": "{{ limits }}",
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [
                {"name": "scratch", "mountPath": SCRATCH},
                {"name": "cache", "mountPath": CACHE},
                {"name": "shm", "mountPath": "/dev/shm"},
            ],
        }
    ],
    "volumes": [
        # Without a claim, Kubernetes makes each an emptyDir.
        {"name": "scratch", "persistentVolumeClaim": "{{ scratch_claim }}"},
        {"name": "cache", "persistentVolumeClaim": "{{ cache_claim }}"},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "{{ shared_memory }}"}},
    ],
}
KUBERNETES = {
    "env": "{{ env }}",
    "namespace": "{{ namespace }}",
    "job_manifest": {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"namespace": "{{ namespace }}", "labels": {KEY_LABEL: "{{ key }}"}},
        "spec": {
            "backoffLimit": 0,  # the flow retries, so Kubernetes must not
            "ttlSecondsAfterFinished": 60,  # Prefect has the log
            "completionMode": "Indexed",
            "completions": "{{ hosts }}",
            "parallelism": "{{ hosts }}",
            "template": {"metadata": {"annotations": "{{ annotations }}"}, "spec": POD},
        },
    },
}
CONFIGURATIONS: dict[PoolType, dict[str, Any]] = {
    "process": {"command": "{{ command }}", "env": "{{ env }}"},
    "docker": DOCKER,
    "kubernetes": KUBERNETES,
}
DEFAULTS = {
    "command": " ".join(["python", *ENTRY]),
    "image_pull_policy": "IfNotPresent",
    "namespace": "nudgeflow",
    "env_from": "nudgeflow",
    "seccomp_profile": "RuntimeDefault",
    "hosts": 1,
}
MAPS = {"env": "{HF_HOME: /cache}", "limits": "{rdma/hca: 1}", "annotations": "{k8s.v1.cni.cncf.io/networks: ib}"}


def job_template(kind: PoolType) -> dict[str, Any]:
    properties = {name: {"default": DEFAULTS[name]} if name in DEFAULTS else {} for name in _variable_names(kind)}
    return {"job_configuration": CONFIGURATIONS[kind], "variables": {"type": "object", "properties": properties}}


def job_variables(settings: Settings, stage: str) -> dict[str, Any]:
    pool, resources = settings.executor.pool, settings.executor.resources(stage)
    chosen = pool.job_variables | (pool.gpu_job_variables if runs_model(stage) else {})
    if unknown := sorted(chosen.keys() - _variable_names(pool.type)):
        hint = suggest(unknown[0], _variable_names(pool.type))
        raise InputError(f"executor.pool: a {pool.type} pool has no job variable {unknown[0]!r}. {hint}")
    for name, example in MAPS.items():
        if not isinstance(chosen.get(name, {}), dict):
            raise InputError(f"executor.pool: the job variable `{name}` must map names to values, as in {example}.")
    hosts = settings.compute.hosts if trains(stage) else 1
    if hosts > 1 and not (pool.type == "kubernetes" and chosen.get("scratch_claim")):
        raise InputError(
            "On a pool, compute.hosts needs Kubernetes, and a ReadWriteMany claim that the pods share. "
            "Name it in executor.pool.gpu_job_variables.scratch_claim."
        )
    if pool.type == "process":
        return chosen | (
            {"env": {GPUS_VARIABLE: str(resources.gpus), **chosen.get("env", {})}} if resources.gpus else {}
        )
    if resources.image is None:
        key = f"executor.{'gpu' if runs_model(stage) else 'cpu'}.image"
        raise InputError(f"A {pool.type} pool needs an image for {stage}. Set {key} to one that its workers can get.")
    gpus = gpus_to_request(settings, stage)
    variables = (_for_docker if pool.type == "docker" else _for_kubernetes)(settings, resources, gpus)
    env = {"NUDGEFLOW_IMAGE": resources.image, GPUS_VARIABLE: str(gpus)} | variables.get("env", {})
    variables |= {"image": resources.image, **chosen, "env": env | chosen.get("env", {})}
    variables |= {"hosts": hosts} if hosts > 1 else {}
    if pool.type == "kubernetes":
        own = {"memory": variables["memory"], GPU: variables["gpus"]}
        variables["limits"] = {name: value for name, value in own.items() if value} | chosen.get("limits", {})
    variables |= {name: {"claimName": chosen[name]} for name in ("scratch_claim", "cache_claim") if chosen.get(name)}
    return {name: value for name, value in variables.items() if value is not None}


def _for_docker(settings: Settings, resources: Resources, gpus: int) -> dict[str, Any]:
    return {
        # Only names. The worker puts in its own values, so the server never has them.
        "env": {name: f"{{{{ ${name} }}}}" for name in (*WORKER_VARIABLES, *named_variables(settings))},
        "memory": resources.memory,
        "shared_memory": resources.shared_memory or SHARED_MEMORY,
        "device_requests": [{"count": gpus, "capabilities": [["gpu"]]}] if gpus else None,
        "security_options": settings.executor.security_options or None,
    }


def _for_kubernetes(settings: Settings, resources: Resources, gpus: int) -> dict[str, Any]:
    return {
        "grace_seconds": math.ceil(settings.executor.grace_seconds),
        "disk": resources.disk and f"{resources.disk.upper()}i",
        "memory": resources.memory and f"{resources.memory.upper()}i",
        "shared_memory": f"{(resources.shared_memory or SHARED_MEMORY).upper()}i",
        "gpus": gpus or None,
        "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] if gpus else None,
    }


def _variable_names(kind: PoolType) -> list[str]:
    in_limits = ("memory", "gpus") if kind == "kubernetes" else ()
    return sorted({"env", *in_limits, *re.findall(r"\{\{ (\w+) \}\}", str(CONFIGURATIONS[kind]))})
