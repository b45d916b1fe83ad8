"""Runs `doctor` on a worker of a pool, in the container or pod that a stage would get."""

import json
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.states import Cancelled

from nudgeflow.errors import FatalError
from nudgeflow.executors.pool.job import RESULT
from nudgeflow.executors.pool.job_templates import job_variables
from nudgeflow.executors.pool.kubernetes import JobWatch
from nudgeflow.executors.pool.pools import job_namespace, pool_of, stage_deployment
from nudgeflow.executors.pool.storage import Storage
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.redaction import public, redact
from nudgeflow.system.files import write_json

PROBE = "probe.json"
PROBE_SECONDS = 180
VERSION_DIFFERS = "It has another version of nudgeflow. Install the flow's there, or rebuild its image."


def probe_worker(pipeline: Pipeline, stage: str, checks: list[str]) -> list[dict[str, str]] | None:
    """The findings of a worker that could take this stage. None if none was free in time."""
    settings, name, module = pipeline.settings, uuid.uuid4().hex, pipeline.stage(stage).module
    pool, storage, folder = pool_of(settings, stage), Storage(settings.executor.pool.storage), f"checks/{name}"
    variables, watch = job_variables(settings, stage), None
    probe = {"params": public(pipeline.params), "checks": checks, "module": module, "code": code_digest(module)}
    with get_client(sync_client=True) as client:
        deployment = stage_deployment(client, settings, pool)
        if settings.executor.pool.type == "kubernetes":
            watch = JobWatch(job_namespace(client, pool, variables), name, PROBE_SECONDS / 2, print)
            variables |= {"key": watch.key, "hosts": 1}
        storage.write(f"{folder}/{PROBE}", probe)
        parameters, run, found = {"storage": storage.url, "folder": folder}, None, None
        try:
            run = client.create_flow_run_from_deployment(deployment, parameters=parameters, job_variables=variables).id
            deadline = time.monotonic() + PROBE_SECONDS
            while time.monotonic() < deadline:
                state = client.read_flow_run(run).state
                if (found := storage.read(f"{folder}/{RESULT}")) is not None:
                    break
                if state and state.is_final():
                    raise FatalError(f"{pool}: a trial run ended as {state.name}. {state.message}")
                if watch and (failure := watch.failure(run)):
                    raise FatalError(f"{pool}: {failure.message}")
                time.sleep(1)
            return found
        finally:
            storage.remove(folder)
            if run and found is None:
                with suppress(Exception):
                    client.set_flow_run_state(run, Cancelled(message="`doctor` gave it up."), force=True)
                if watch:
                    watch.delete_jobs()


def answer_probe(probe: dict[str, Any]) -> list[dict[str, str]]:
    """The worker's side: run the checks that the probe asks for."""
    if code_digest(probe["module"]) != probe["code"]:
        return [{"name": "code", "status": "failed", "message": VERSION_DIFFERS}]
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
        write_json(Path(scratch, "params.yaml"), probe["params"])
        command = [sys.executable, "-P", "-m", "nudgeflow", "doctor", "--json", "--set=executor.kind=process", "--only"]
        done = subprocess.run([*command, *probe["checks"]], cwd=scratch, capture_output=True, text=True, check=False)
    if not done.stdout:
        return [{"name": "doctor", "status": "failed", "message": redact(done.stderr[-500:])}]
    return list(json.loads(done.stdout)["checks"])
