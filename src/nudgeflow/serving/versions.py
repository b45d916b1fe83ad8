"""Picks the version that answers a request, and follows the aliases as they move."""

import gc
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from nudgeflow.config.settings import Settings
from nudgeflow.feedback.records import Assignment, trial_name
from nudgeflow.serving.canary import Canary
from nudgeflow.serving.model import ServedModel, chat_weights, open_model
from nudgeflow.tracking.promotion import withdraw_challenger
from nudgeflow.tracking.registry import ALIAS, CHALLENGER, Registry
from nudgeflow.tracking.tracker import server_is_away

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 30.0, 3600.0
STOP_SECONDS = 5.0


@dataclass(eq=False)
class _Loaded:
    model: ServedModel
    digest: str  # of its files
    resources: ExitStack
    requests: int = 0  # in flight


@dataclass(frozen=True)
class _Failure:
    """Of loading a version."""

    wait: float
    at: float


class Versions:
    """The next version loads while the last one answers, and that is closed once its requests have finished."""

    def __init__(
        self, registry: Registry, settings: Settings, pinned: str | None = None, canary: Canary | None = None
    ) -> None:
        """With a `pinned` number or alias, it keeps the version which that names now."""
        self.name, self._registry, self._settings, self._follows = registry.name, registry, settings, pinned is None
        self.is_ready, self.trouble = True, ""  # the trouble is why it may not be serving what it should
        self._canary = canary
        self._current = self._load(registry.own_version(pinned or ALIAS).number)
        self._challenger: _Loaded | None = None
        self._retired: list[_Loaded] = []
        self._failures: dict[int, _Failure] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        if canary:  # so that its share holds from the first request
            self._update()
        self._thread = threading.Thread(target=self._watch, name="alias", daemon=True)
        self._thread.start()

    @property
    def number(self) -> int:
        return self._current.model.number

    @property
    def challenger(self) -> int | None:
        """The version that is the canary."""
        return challenger.model.number if (challenger := self._challenger) else None

    @contextmanager
    def pick(self, conversation: str = "") -> Iterator[tuple[ServedModel, Assignment | None]]:
        """The version for one request, and how a canary chose it. It stays loaded meanwhile."""
        with self._lock:
            loaded, assignment = self._current, None
            if self._canary and self._challenger:
                assignment = self._canary.assign(trial_name(loaded.digest, self._challenger.digest), conversation)
                loaded = self._challenger if assignment.is_challenger else loaded
            loaded.requests += 1
        try:
            yield loaded.model, assignment
        finally:
            with self._lock:
                loaded.requests -= 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join(STOP_SECONDS)  # it may be loading, or waiting for the registry
        for loaded in filter(None, (*self._retired, self._challenger, self._current)):
            loaded.resources.close()

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                self._close_idle()
                self._update()
            except Exception as error:
                self._report("The alias cannot be followed", error)

    def _update(self) -> None:
        self.is_ready = self._current.model.generator.is_alive()
        challenger = self._challenger
        if challenger and (self._verdict_against(challenger.digest) or not challenger.model.generator.is_alive()):
            self._route(self._current, None)  # before the registry is asked, as it may be away
        aliases = self._aliases() if self._follows else {ALIAS: self.number}
        self._failures = {number: each for number, each in self._failures.items() if number in aliases.values()}
        self._follow_champion(aliases[ALIAS])
        if self._canary and self.number == aliases[ALIAS]:
            self._follow_challenger(aliases.get(CHALLENGER))
        if not self._failures:
            self.trouble = ""

    def _follow_champion(self, wanted: int) -> None:
        if wanted == self.number and self.is_ready:
            return
        if not self.is_ready and wanted not in self._failures:
            log.error("The engine of version %d has died.", self.number)
        if loaded := self._challenger if wanted == self.challenger else self._try_to_load(wanted):
            self._route(loaded, None)
            self.is_ready = True
            log.info("Version %d answers now.", wanted)

    def _follow_challenger(self, wanted: int | None) -> None:
        if wanted == self.challenger:
            return
        self._route(self._current, None)
        if wanted is None or wanted == self.number:
            return
        if verdict := self._verdict_against(self._registry.own_version(str(wanted)).facts["model_digest"]):
            withdraw_challenger(self._registry, wanted, verdict)
            log.warning("Version %d is withdrawn: %s.", wanted, verdict)
        elif loaded := self._try_to_load(wanted):
            self._route(self._current, loaded)
            log.info("Version %d is the canary now.", wanted)

    def _verdict_against(self, challenger: str) -> str | None:
        assert self._canary
        evidence = self._canary.evidence(trial_name(self._current.digest, challenger))
        return evidence.describe() if evidence.is_worse else None

    def _route(self, champion: _Loaded, challenger: _Loaded | None) -> None:
        with self._lock:
            before = filter(None, (self._current, self._challenger))
            self._retired += [each for each in before if each not in (champion, challenger)]
            self._current, self._challenger = champion, challenger

    def _aliases(self) -> dict[str, int]:
        if server_is_away(self._registry.workspace):
            raise ConnectionError("MLflow does not answer.")
        if ALIAS not in (aliases := self._registry.aliases()):
            raise LookupError(f"{self.name} has no champion.")
        return aliases

    def _try_to_load(self, number: int) -> _Loaded | None:
        """A version that has failed is tried again less and less often."""
        if (earlier := self._failures.get(number)) and time.monotonic() < earlier.at + earlier.wait:
            return None
        try:
            loaded = self._load(number)
        except Exception as error:
            wait = min(2 * earlier.wait, LAST_RETRY_SECONDS) if earlier else FIRST_RETRY_SECONDS
            self._failures[number] = _Failure(wait, time.monotonic())
            self._report(f"Version {number} does not load", error)
            return None
        self._failures.pop(number, None)
        return loaded

    def _load(self, number: int) -> _Loaded:
        digest = self._registry.own_version(str(number)).facts["model_digest"]
        with ExitStack() as resources:
            folder = resources.enter_context(chat_weights(self._registry, number))
            copies = 1 + self._follows + bool(self._canary)
            model = resources.enter_context(open_model(folder, number, self._settings, copies))
            return _Loaded(model, digest, resources.pop_all())

    def _close_idle(self) -> None:
        for loaded in [each for each in self._retired if not each.requests]:
            self._retired.remove(loaded)
            loaded.resources.close()
            gc.collect()  # a network has cycles, and the next version needs its memory
            torch.cuda.empty_cache()

    def _report(self, trouble: str, cause: Exception) -> None:
        if trouble != self.trouble:
            log.error("%s, so version %d stays. %s", trouble, self.number, cause)
        self.trouble = trouble
