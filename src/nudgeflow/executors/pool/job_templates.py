"""How each type of worker starts a stage: a pool's job template, and the values that a stage fills it with."""

import re
from typing import Any

from nudgeflow.config.executor import SHARED_MEMORY, Resources, runs_model
from nudgeflow.config.loading import suggest
from nudgeflow.config.pool import PoolType
from nudgeflow.config.settings import Settings
from nudgeflow.executors.variables import named_variables
from nudgeflow.system.errors import InputError

ENTRY = ["-P", "-m", "nudgeflow.executors.pool.entry"]
GPU = "nvidia.com/gpu"
STOP_SECONDS = 120  # for an evicted pod to checkpoint and upload
# What a Docker worker hands on from its own environment. Prefect sees to its own variables.
HANDED_ON = (
    *("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("AWS_EC2_METADATA_DISABLED", "HF_ENDPOINT", "HF_TOKEN", "VLLM_API_KEY"),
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
    "terminationGracePeriodSeconds": STOP_SECONDS,
    "serviceAccountName": "{{ service_account_name }}",
    "automountServiceAccountToken": False,
    "imagePullSecrets": "{{ image_pull_secrets }}",
    "nodeSelector": "{{ node_selector }}",
    "tolerations": "{{ tolerations }}",
    "securityContext": {"runAsNonRoot": True},
    "containers": [
        {
            "name": "prefect-job",
            "image": "{{ image }}",
            "imagePullPolicy": "{{ image_pull_policy }}",
            "command": ["python"],
            "args": ENTRY,
            "workingDir": "/scratch",
            "env": "{{ env }}",
            "envFrom": [{"secretRef": {"name": "{{ env_from }}"}}],
            "resources": {"requests": {"cpu": "{{ cpu }}"}, "limits": {"memory": "{{ memory }}", GPU: "{{ gpus }}"}},
            "securityContext": {"allowPrivilegeEscalation": False},
            "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}, {"name": "shm", "mountPath": "/dev/shm"}],
        }
    ],
    "volumes": [
        {"name": "scratch", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "{{ shared_memory }}"}},
    ],
}
KUBERNETES = {
    "env": "{{ env }}",
    "namespace": "{{ namespace }}",
    "job_manifest": {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"namespace": "{{ namespace }}"},
        # The flow retries, so Kubernetes must not.
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 3600, "template": {"spec": POD}},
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
}


def job_template(kind: PoolType) -> dict[str, Any]:
    properties = {name: {"default": DEFAULTS[name]} if name in DEFAULTS else {} for name in _variable_names(kind)}
    return {"job_configuration": CONFIGURATIONS[kind], "variables": {"type": "object", "properties": properties}}


def job_variables(settings: Settings, stage: str) -> dict[str, Any]:
    pool, resources = settings.executor.pool, settings.executor.resources(stage)
    chosen = pool.job_variables | (pool.gpu_job_variables if runs_model(stage) else {})
    if unknown := sorted(chosen.keys() - _variable_names(pool.type)):
        hint = suggest(unknown[0], _variable_names(pool.type))
        raise InputError(f"executor.pool: a {pool.type} pool has no job variable {unknown[0]!r}. {hint}")
    if not isinstance(chosen.get("env", {}), dict):
        raise InputError("executor.pool: the job variable `env` must map names to values, as in {HF_HOME: /cache}.")
    if pool.type == "process":
        return chosen
    if resources.image is None:
        key = f"executor.{'gpu' if runs_model(stage) else 'cpu'}.image"
        raise InputError(f"A {pool.type} pool needs an image for {stage}. Set {key} to one that its workers can get.")
    gpus = int(runs_model(stage)) if resources.gpus is None else resources.gpus
    variables = _for_docker(settings, resources, gpus) if pool.type == "docker" else _for_kubernetes(resources, gpus)
    env = {"NUDGEFLOW_IMAGE": resources.image, **variables.get("env", {}), **chosen.get("env", {})}
    variables |= {"image": resources.image, **chosen, "env": env}
    return {name: value for name, value in variables.items() if value is not None}


def _for_docker(settings: Settings, resources: Resources, gpus: int) -> dict[str, Any]:
    return {
        # Only names. The worker puts in its own values, so the server never has them.
        "env": {name: f"{{{{ ${name} }}}}" for name in (*HANDED_ON, *named_variables(settings))},
        "memory": resources.memory,
        "shared_memory": resources.shared_memory or SHARED_MEMORY,
        "device_requests": [{"count": gpus, "capabilities": [["gpu"]]}] if gpus else None,
        "security_options": settings.executor.security_options or None,
    }


def _for_kubernetes(resources: Resources, gpus: int) -> dict[str, Any]:
    return {
        "memory": resources.memory and f"{resources.memory.upper()}i",
        "shared_memory": f"{(resources.shared_memory or SHARED_MEMORY).upper()}i",
        "gpus": gpus or None,
        "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] if gpus else None,
    }


def _variable_names(kind: PoolType) -> list[str]:
    return sorted({"env", *re.findall(r"\{\{ (\w+) \}\}", str(CONFIGURATIONS[kind]))})
