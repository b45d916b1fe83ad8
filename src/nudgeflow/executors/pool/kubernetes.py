"""Follows a stage's Kubernetes Job, decides when a fault ends the attempt, and removes abandoned Jobs.

Prefect's worker only creates them. The flow reads them with its pod's service account, or with its kubeconfig.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal
from uuid import UUID

from nudgeflow.errors import FatalError
from nudgeflow.executors.pool.job_templates import KEY_LABEL
from nudgeflow.pipeline.request import Reply

RUN_LABEL = "prefect.io/flow-run-id"
REQUEST_SECONDS = 10
CANNOT_START = {
    "ErrImagePull": "cannot pull its image",
    "ImagePullBackOff": "cannot pull its image",
    "ErrImageNeverPull": "cannot pull its image",
    "InvalidImageName": "cannot pull its image",
    "CreateContainerConfigError": "cannot be set up",
}

POLL_SECONDS = 3.0
ENDING_SECONDS = 15.0  # a worker reports a stage's death before its pod has ended


@dataclass(frozen=True)
class PodFault:
    message: str
    # waiting: it may pass. ending: the pod is saving its work. failed: a retry may help. permanent: it will not.
    kind: Literal["waiting", "ending", "failed", "permanent"]


class Cluster:
    """Each method raises if the cluster cannot be asked."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def fault(self, label: str) -> PodFault | None:
        """What is wrong with the Job that has this `key=value` label, if anything."""

        async def read(api: Any) -> PodFault | None:
            pods = await self._list(api.core.list_namespaced_pod, label_selector=label)
            faults = [fault for pod in pods for fault in _pod_faults(pod)]
            for job in await self._list(api.batch.list_namespaced_job, label_selector=label):
                if len(pods) < job["spec"]["parallelism"]:
                    about = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
                    events = await self._list(api.core.list_namespaced_event, field_selector=about)
                    faults += [_creation_fault(event["message"]) for event in events[-1:]]
            return min(faults, key=lambda each: each.kind in ("waiting", "ending"), default=None)

        return _with_api(read)

    def delete_jobs(self, label: str) -> None:
        async def delete(api: Any) -> None:
            for job in await self._list(api.batch.list_namespaced_job, label_selector=label):
                await api.batch.delete_namespaced_job(
                    job["metadata"]["name"],
                    self._namespace,
                    propagation_policy="Background",
                    _request_timeout=REQUEST_SECONDS,
                )

        _with_api(delete)

    async def _list(self, route: Any, **selectors: str) -> list[Any]:
        response = await route(self._namespace, _preload_content=False, _request_timeout=REQUEST_SECONDS, **selectors)
        if "items" not in (body := await response.json()):
            raise PermissionError(body.get("message"))
        return list(body["items"])


def _pod_faults(pod: Any) -> Iterator[PodFault]:
    status = pod["status"]
    for container in status.get("containerStatuses", []):
        waiting, ended = container["state"].get("waiting", {}), container["state"].get("terminated", {})
        if what := CANNOT_START.get(waiting.get("reason")):
            yield PodFault(f"its pod {what} ({waiting['reason']}): {waiting.get('message')}", "failed")
        if ended.get("reason") == "OOMKilled" and ended["exitCode"]:
            yield PodFault("its pod ran out of memory (OOMKilled). Raise its `memory` under `executor`.", "failed")
    if status["phase"] == "Failed" and status.get("reason"):
        yield PodFault(f"its pod was stopped ({status['reason']}): {status.get('message')}", "failed")
    for condition in status.get("conditions", []):
        reason = f"({condition.get('reason')}): {condition.get('message')}"
        if condition.get("reason") == "Unschedulable":
            yield PodFault(f"its pod has no node {reason}", "waiting")
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            yield PodFault(f"its pod was evicted {reason}", "ending")
    if "deletionTimestamp" in pod["metadata"]:
        yield PodFault("its pod was deleted.", "ending")


def _creation_fault(message: str) -> PodFault:
    permanent = "exceeded quota" not in message and "forbidden" in message.lower()
    return PodFault(f"Kubernetes refused its pod: {message}", "permanent" if permanent else "waiting")


def _with_api(work: Callable[[Any], Awaitable[Any]]) -> Any:
    from kubernetes_asyncio import client, config

    async def connected() -> Any:
        settings = client.Configuration()
        try:
            config.load_incluster_config(settings)
        except config.ConfigException:
            await config.load_kube_config(client_configuration=settings, persist_config=False)
        async with client.ApiClient(settings) as api:
            return await work(SimpleNamespace(core=client.CoreV1Api(api), batch=client.BatchV1Api(api)))

    return asyncio.run(connected())


class JobWatch:
    def __init__(self, namespace: str, key: str, placement_seconds: float, say: Callable[[str], None]) -> None:
        self._cluster, self._placement_seconds, self._say = Cluster(namespace), placement_seconds, say
        self.key = key[:32]  # a label holds at most 63 characters
        self._polled_at, self._said = 0.0, set[str]()
        self._waits_since: float | None = None
        self._ending: PodFault | None = None  # remembered, as the pod will be gone when its run is
        self._fault: PodFault | None = None

    @property
    def is_waiting(self) -> bool:
        return self._fault is not None and self._fault.kind == "waiting"

    def failure(self, run: UUID) -> Reply | None:
        """Why the attempt cannot go on, if it cannot."""
        if (now := time.monotonic()) - self._polled_at < POLL_SECONDS:
            return None
        self._polled_at = now
        if not (fault := self._poll(run)):
            self._waits_since = None
            return None
        if fault.kind == "ending":
            self._ending = self._ending or fault
            return None
        if fault.kind != "waiting":
            return Reply(message=fault.message, error=FatalError.__name__ * (fault.kind == "permanent"))
        self._say_once(fault.message)
        self._waits_since = self._waits_since or now
        if now - self._waits_since > self._placement_seconds:
            waited = f"It waited {self._placement_seconds:g} s (executor.pool.placement_seconds)."
            return Reply(message=f"{fault.message} {waited}")
        return None

    def cause_of_death(self, run: UUID) -> Reply | None:
        """Why a stage ended without a reply, if Kubernetes knows."""
        deadline = time.monotonic() + ENDING_SECONDS
        while not (fault := self._ending or self._poll(run)) and time.monotonic() < deadline:
            time.sleep(1)
        return Reply(message=fault.message) if fault else None

    def delete_jobs(self) -> None:
        """Delete the Jobs of this stage's key, including any that a killed flow left."""
        with suppress(Exception):
            self._cluster.delete_jobs(f"{KEY_LABEL}={self.key}")

    def _poll(self, run: UUID) -> PodFault | None:
        try:
            self._fault = self._cluster.fault(f"{RUN_LABEL}={run}")
        except Exception as error:  # the stage can do without
            self._fault = None
            self._say_once(
                f"the flow cannot read Kubernetes ({type(error).__name__}), so it cannot say why a pod fails, or "
                "delete an abandoned Job. Give it prefect-kubernetes, and a kubeconfig or the Role `flow`."
            )
        return self._fault

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)
