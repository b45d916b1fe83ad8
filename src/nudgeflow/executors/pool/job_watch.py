"""Follows one attempt's Kubernetes Job for the flow, and decides when its trouble ends the attempt."""

import time
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

from nudgeflow.executors.pool.cluster import RUN_LABEL, Cluster, Trouble
from nudgeflow.executors.pool.job_templates import KEY_LABEL
from nudgeflow.pipeline.request import Reply
from nudgeflow.system.errors import FatalError

LOOK_SECONDS = 3.0
ENDING_SECONDS = 15.0  # a worker reports a stage's death before its pod has ended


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
