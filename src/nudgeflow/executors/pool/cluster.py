"""What Kubernetes says of a stage's Job, and the removal of Jobs that nothing waits for.

Prefect's worker only creates them. The flow reads them with its pod's service account, or with its kubeconfig.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

RUN_LABEL = "prefect.io/flow-run-id"
REQUEST_SECONDS = 10
CANNOT_START = {
    "ErrImagePull": "cannot pull its image",
    "ImagePullBackOff": "cannot pull its image",
    "ErrImageNeverPull": "cannot pull its image",
    "InvalidImageName": "cannot pull its image",
    "CreateContainerConfigError": "cannot be set up",
}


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
