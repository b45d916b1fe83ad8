"""`nudgeflow doctor`. Each check says what it found, or raises with the remedy."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

from nudgeflow.cli.options import Json, Overrides
from nudgeflow.cli.servers import check_mlflow, check_prefect
from nudgeflow.config.executor import trains
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import require_gpus
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import without_credentials
from nudgeflow.workspace.datasets import local_names, open_dvc
from nudgeflow.workspace.revision import git_unattended

GB = 1e9
LEAST_FREE_BYTES = 1 * GB
DEADLINE_SECONDS = 20
# A run waits for a server that is away. A check should say so at once.
FEW_RETRIES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": str(DEADLINE_SECONDS),
    "PREFECT_CLIENT_MAX_RETRIES": "2",  # a healthy server answers 503 while its database is busy
}


class CheckWarning(Exception):
    """A fault that is worth fixing, though it does not stop a run."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    message: str


def doctor(
    *,
    only: Annotated[Sequence[str], Parameter(consume_multiple=(1, None), metavar="CHECK")] = (),
    gpu: bool = False,
    overrides: Overrides = (),
    as_json: Json = False,
) -> int:
    """Check the GPU, engine, sandbox, servers, remotes and disk.

    The exit status is 1 if a check fails. A warning does not stop these settings.

    For example:
      nudgeflow doctor
      nudgeflow doctor --gpu
      nudgeflow doctor --set executor.kind=docker

    Args:
        only: Make only these checks.
        gpu: Also train a small model on your cards and engine, stop it and resume it.
    """
    with redirect_stdout(sys.stderr):
        findings = _run_checks(Pipeline.load(overrides), only, gpu)
    if as_json:
        print(json.dumps({"checks": [asdict(finding) for finding in findings]}))
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.name:<10} {finding.message}")
    return int(any(finding.status == "failed" for finding in findings))


def _run_checks(pipeline: Pipeline, only: Sequence[str], gpu: bool) -> list[Finding]:
    if unknown := [name for name in only if name not in CHECKS]:
        raise InputError(f"--only {unknown[0]}: no such check. Choose from: {', '.join(CHECKS)}.")
    wanted = {"workers": pipeline.settings.executor.kind == "pool", "training": False}
    names = list(only or [name for name in CHECKS if wanted.get(name, True)])
    names += ["training"] * (gpu and "training" not in names)
    os.environ.update(FEW_RETRIES)
    return [_finding(name, CHECKS[name], pipeline) for name in names]


def _finding(name: str, check: Callable[[Pipeline], str], pipeline: Pipeline) -> Finding:
    status: Literal["ok", "warning", "failed"]
    try:
        status, message = "ok", check(pipeline)
    except CheckWarning as warning:
        status, message = "warning", str(warning)
    except Exception as error:  # one failure must not hide the other findings
        status, message = "failed", str(error) if isinstance(error, InputError | FatalError) else repr(error)
    return Finding(name, status, " ".join(without_credentials(message).split()))


def _on_stage_machine(check: Callable[[Pipeline], str]) -> Callable[[Pipeline], str]:
    """Make a check only if the stages run on this machine."""

    def check_if_local(pipeline: Pipeline) -> str:
        if (kind := pipeline.settings.executor.kind) == "process":
            return check(pipeline)
        if kind == "pool":
            return "see `workers`"
        raise CheckWarning("Not checked here. Run `nudgeflow doctor --set executor.kind=process` in the image.")

    return check_if_local


def _gpu(pipeline: Pipeline) -> str:
    import torch

    from nudgeflow.models.hardware import pick_hardware

    require_gpus(pipeline.settings, "sft")
    hardware = pick_hardware(pipeline.settings.compute)
    precision = str(hardware.dtype).removeprefix("torch.")
    if hardware.device.type == "cuda":
        if (used := pipeline.settings.gpus_used("sft")) > torch.cuda.device_count():
            raise FatalError(f"Training would use {used} GPUs, and this machine has fewer. Lower compute.processes.")
        card = f"{torch.cuda.get_device_name()} with {hardware.memory_bytes / GB:.0f} GB"
        return f"{card}, {torch.cuda.device_count()} in all, in {precision}"
    if hardware.device.type == "cpu" and pipeline.settings.compute.device == "auto":
        remedy = "check the driver with `nvidia-smi`" if torch.version.cuda else "install a CUDA build of torch"
        raise CheckWarning(f"No GPU, so training runs on the CPU in {precision}. If the machine has one, {remedy}.")
    return f"{hardware.device.type}, in {precision}"


def _engine(pipeline: Pipeline) -> str:
    from nudgeflow.sampling.engines import check_engine

    return check_engine(pipeline.settings.compute)


def _training(pipeline: Pipeline) -> str:
    if pipeline.settings.executor.kind == "pool":
        return _ask_workers(pipeline, {_training_stage(pipeline): ["training"]})
    return _on_stage_machine(_rehearse)(pipeline)


def _rehearse(pipeline: Pipeline) -> str:
    from nudgeflow.training.rehearsal import rehearse

    return rehearse(pipeline.settings.model, pipeline.settings.compute, pipeline.workspace.state("tmp"))


def _sandbox(pipeline: Pipeline) -> str:
    from nudgeflow.rewards.sandbox import Sandbox

    rewards = pipeline.settings.rewards
    if rewards.code.sandbox == "none":
        raise CheckWarning("Generated code runs with your own rights. Set rewards.code.sandbox to bubblewrap.")
    try:
        Sandbox(rewards)
    except InputError as error:
        raise CheckWarning(f"Only code problems need it. {error}") from error
    return "bubblewrap runs a program"


def _models(pipeline: Pipeline) -> str:
    pipeline.check_sources()
    return f"{pipeline.settings.model.name}, and every other model and plugin, is found"


def _mlflow(pipeline: Pipeline) -> str:
    check_mlflow(pipeline.workspace, pipeline.settings.tracking.model_name)
    return pipeline.workspace.tracking_uri


def _champion(pipeline: Pipeline) -> str:
    """MLflow answers even while its artifacts are out of reach."""
    from mlflow.artifacts import download_artifacts, list_artifacts

    from nudgeflow.tracking.promotion import stored_bytes
    from nudgeflow.tracking.registry import Registry

    registry = Registry(pipeline.workspace, pipeline.settings.tracking.model_name)
    champion, experiment = registry.champion(), registry.client.get_experiment_by_name(registry.name)
    try:
        if champion is None:
            if experiment:
                list_artifacts(f"{experiment.artifact_location}/models")
            return "none yet"
        with tempfile.TemporaryDirectory() as scratch:
            download_artifacts(f"models:/{registry.name}/{champion.number}/MLmodel", dst_path=scratch)
        if not (size := stored_bytes(registry, champion)):
            raise FileNotFoundError("the champion's files are missing")
    except Exception as error:  # each storage library has errors of its own
        remedy = "Check the object store behind MLflow, and its credentials."
        raise FatalError(f"MLflow's artifacts cannot be fetched ({str(error)[:300]}). {remedy}") from error
    return f"version {champion.number} can be fetched, {size / 1e6:,.1f} MB"


def _training_stage(pipeline: Pipeline) -> str:
    return next(stage.name for stage in pipeline.stages if trains(stage.name))


def _workers(pipeline: Pipeline) -> str:
    everywhere = ["sandbox", "mlflow", "champion"]
    return _ask_workers(pipeline, {"validate": everywhere, _training_stage(pipeline): ["gpu", "engine", *everywhere]})


def _ask_workers(pipeline: Pipeline, asked: dict[str, list[str]]) -> str:
    """For each stage, has a worker that could take it make these checks."""
    from nudgeflow.executors.pool.pools import check_pools, pool_of
    from nudgeflow.executors.pool.probe import probe_worker

    check_pools(pipeline.settings)
    lines: dict[str, list[str]] = {"ok": [], "warning": [], "failed": []}
    for stage, checks in asked.items():
        pool, findings = pool_of(pipeline.settings, stage), probe_worker(pipeline, stage, checks)
        if findings is None:
            lines["warning"].append(f"{pool}: no worker was free in time. Try again when it is idle.")
        for each in findings or []:
            lines[each["status"]].append(f"{pool}, {each['name']}: {each['message'].rstrip('.')}.")
    if lines["failed"] or lines["warning"]:
        raise (FatalError if lines["failed"] else CheckWarning)(" ".join(lines["failed"] or lines["warning"]))
    return " ".join(lines["ok"])


def _prefect(pipeline: Pipeline) -> str:
    if not (url := os.environ.get("PREFECT_API_URL")):
        return "embedded: each run starts its own server"
    check_prefect()
    return url


def _executor(pipeline: Pipeline) -> str:
    if pipeline.settings.executor.kind == "docker":
        from nudgeflow.executors.docker import check_docker

        return check_docker(pipeline.settings.executor)
    if pipeline.settings.executor.kind == "pool":
        from nudgeflow.executors.pool.pools import check_pools
        from nudgeflow.executors.pool.storage import check_storage

        return f"{check_pools(pipeline.settings)}; {check_storage(pipeline.settings)}"
    return "child processes on this machine"


def _dvc_remote(pipeline: Pipeline) -> str:
    names = local_names(pipeline.settings)
    pointers = [str(path) for name in names if (path := pipeline.workspace.dataset(f"{name}.dvc")).exists()]
    with open_dvc(pipeline.workspace) as repo:
        if not (name := repo.config["core"].get("remote")):
            remedy = "Add one: `dvc remote add -d NAME URL`."
            raise CheckWarning(f"There is no DVC remote, so the data is only here. {remedy}")
        url = repo.config["remote"].get(name, {}).get("url")
        try:
            absent = repo.status(pointers, cloud=True) if pointers else {}
        except Exception as error:  # each storage library has errors of its own
            raise FatalError(f"{url} does not answer ({error}). Check its address and credentials.") from error
    if {"new", "missing"} & set(absent.values()):
        raise CheckWarning(f"{url} lacks some of the data. Run `dvc push`.")
    return f"{url} has the data"


def _git_remote(pipeline: Pipeline) -> str:
    remotes = (pipeline.workspace.git("remote") or "").split()
    for remote in remotes:
        try:
            done = git_unattended(pipeline.workspace, "ls-remote", "--", remote, "HEAD", seconds=DEADLINE_SECONDS)
            done.check_returncode()
        except subprocess.SubprocessError as error:
            fault = FatalError if pipeline.settings.schedule.revision else CheckWarning
            raise fault(f"{remote} does not answer without a prompt. Try `git fetch {remote}`.") from error
    return f"{', '.join(remotes)} answered" if remotes else "none: a schedule reads this repository alone"


def _disk(pipeline: Pipeline) -> str:
    pipeline.find_all()
    last_run = sum(sum(manifest.sizes.values()) for manifest in pipeline.finished.values())
    free = shutil.disk_usage(pipeline.workspace.state()).free
    remedy = "Run `nudgeflow gc`, or move the workspace to a larger disk."
    if free < LEAST_FREE_BYTES:
        raise FatalError(f"Only {free / GB:.1f} GB is free. {remedy}")
    if free < 3 * last_run:  # checkpoints, and the registry's copy, come on top of the outputs
        raise CheckWarning(
            f"{free / GB:.1f} GB is free, and the last run's outputs took {last_run / GB:.1f} GB. {remedy}"
        )
    return f"{free / GB:.0f} GB free"


CHECKS = {
    "gpu": _on_stage_machine(_gpu),
    "engine": _on_stage_machine(_engine),
    "sandbox": _on_stage_machine(_sandbox),
    "models": _models,
    "mlflow": _mlflow,
    "champion": _champion,
    "prefect": _prefect,
    "executor": _executor,
    "workers": _workers,
    "dvc-remote": _dvc_remote,
    "git-remote": _git_remote,
    "disk": _disk,
    "training": _training,
}
