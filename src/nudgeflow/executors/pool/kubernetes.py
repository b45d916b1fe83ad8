"""Follows a stage's Kubernetes Job, decides when its trouble ends the attempt, and removes abandoned Jobs.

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

LOOK_SECONDS = 3.0
ENDING_SECONDS = 15.0  # a worker reports a stage's death before its pod has ended


@dataclass(frozen=True)
class Trouble:
    message: str
    # It may pass by itself; the pod is saving its work; another attempt may do better; none will.
    outlook: Literal["waiting", "ending", "failed", "lasting"]


class Cluster:
    """Each method raises if the cluster cannot be asked."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def trouble(self, label: str) -> Trouble | None:
        """Of the Job that has this `key=value`."""

        async def read(api: Any) -> Trouble | None:
            pods = await self._list(api.core.list_namespaced_pod, label_selector=label)
            troubles = [trouble for pod in pods for trouble in _troubles_of(pod)]
            for job in await self._list(api.batch.list_namespaced_job, label_selector=label):
                if len(pods) < job["spec"]["parallelism"]:
                    about = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
                    events = await self._list(api.core.list_namespaced_event, field_selector=about)
                    troubles += [_refusal(event["message"]) for event in events[-1:]]
            return min(troubles, key=lambda each: each.outlook in ("waiting", "ending"), default=None)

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


def _troubles_of(pod: Any) -> Iterator[Trouble]:
    status = pod["status"]
    for container in status.get("containerStatuses", []):
        waiting, ended = container["state"].get("waiting", {}), container["state"].get("terminated", {})
        if what := CANNOT_START.get(waiting.get("reason")):
            yield Trouble(f"its pod {what} ({waiting['reason']}): {waiting.get('message')}", "failed")
        if ended.get("reason") == "OOMKilled" and ended["exitCode"]:
            yield Trouble("its pod ran out of memory (OOMKilled). Raise its `memory` under `executor`.", "failed")
    if status["phase"] == "Failed" and status.get("reason"):
        yield Trouble(f"its pod was stopped ({status['reason']}): {status.get('message')}", "failed")
    for condition in status.get("conditions", []):
        reason = f"({condition.get('reason')}): {condition.get('message')}"
        if condition.get("reason") == "Unschedulable":
            yield Trouble(f"its pod has no node {reason}", "waiting")
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            yield Trouble(f"its pod was evicted {reason}", "ending")
    if "deletionTimestamp" in pod["metadata"]:
        yield Trouble("its pod was deleted.", "ending")


def _refusal(message: str) -> Trouble:
    lasting = "exceeded quota" not in message and "forbidden" in message.lower()
    return Trouble(f"Kubernetes refused its pod: {message}", "lasting" if lasting else "waiting")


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
        self._looked, self._said = 0.0, set[str]()
        self._waits_since: float | None = None
        self._ending: Trouble | None = None  # remembered, as the pod will be gone when its run is
        self._trouble: Trouble | None = None

    @property
    def is_waiting(self) -> bool:
        return self._trouble is not None and self._trouble.outlook == "waiting"

    def failure(self, run: UUID) -> Reply | None:
        """Why the attempt cannot go on, if it cannot."""
        if (now := time.monotonic()) - self._looked < LOOK_SECONDS:
            return None
        self._looked = now
        if not (trouble := self._look(run)):
            self._waits_since = None
            return None
        if trouble.outlook == "ending":
            self._ending = self._ending or trouble
            return None
        if trouble.outlook != "waiting":
            return Reply(message=trouble.message, error=FatalError.__name__ * (trouble.outlook == "lasting"))
        self._say_once(trouble.message)
        self._waits_since = self._waits_since or now
        if now - self._waits_since > self._placement_seconds:
            waited = f"It waited {self._placement_seconds:g} s (executor.pool.placement_seconds)."
            return Reply(message=f"{trouble.message} {waited}")
        return None

    def cause_of_death(self, run: UUID) -> Reply | None:
        """For a stage that ended without a word."""
        deadline = time.monotonic() + ENDING_SECONDS
        while not (trouble := self._ending or self._look(run)) and time.monotonic() < deadline:
            time.sleep(1)
        return Reply(message=trouble.message) if trouble else None

    def delete_jobs(self) -> None:
        """Those of this stage's key, which includes any that a killed flow left."""
        with suppress(Exception):
            self._cluster.delete_jobs(f"{KEY_LABEL}={self.key}")

    def _look(self, run: UUID) -> Trouble | None:
        try:
            self._trouble = self._cluster.trouble(f"{RUN_LABEL}={run}")
        except Exception as error:  # the stage can do without
            self._trouble = None
            self._say_once(
                f"the flow cannot read Kubernetes ({type(error).__name__}), so it cannot say why a pod fails, or "
                "delete an abandoned Job. Give it prefect-kubernetes, and a kubeconfig or the Role `flow`."
            )
        return self._trouble

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)
