"""Picks the version that answers a request, and follows the alias as it moves."""

import gc
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from nudgeflow.config.settings import Settings
from nudgeflow.serving.model import ServedModel, chat_weights, open_model
from nudgeflow.tracking.registry import ALIAS, Registry
from nudgeflow.tracking.tracker import server_is_away

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 30.0, 3600.0
STOP_SECONDS = 5.0


@dataclass(eq=False)
class _Loaded:
    model: ServedModel
    resources: ExitStack
    requests: int = 0  # in flight


@dataclass(frozen=True)
class _Failure:
    """Of loading a version."""

    number: int
    wait: float
    at: float


class Versions:
    """The next version loads while the last one answers, and that is closed once its requests have finished."""

    def __init__(self, registry: Registry, settings: Settings, pinned: str | None = None) -> None:
        """With a `pinned` number or alias, it keeps the version which that names now."""
        self.name, self._registry, self._settings, self._follows = registry.name, registry, settings, pinned is None
        self.is_ready, self.trouble = True, ""  # the trouble is why it may not be serving what it should
        self._current = self._load(registry.own_version(pinned or ALIAS).number)
        self._retired: list[_Loaded] = []
        self._failure: _Failure | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="alias", daemon=True)
        self._thread.start()

    @property
    def number(self) -> int:
        return self._current.model.number

    @contextmanager
    def pick(self) -> Iterator[ServedModel]:
        """The version for one request. It stays loaded meanwhile."""
        with self._lock:
            loaded = self._current
            loaded.requests += 1
        try:
            yield loaded.model
        finally:
            with self._lock:
                loaded.requests -= 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join(STOP_SECONDS)  # it may be loading, or waiting for the registry
        for loaded in (*self._retired, self._current):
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
        wanted = self._champion() if self._follows else self.number
        if wanted == self.number and self.is_ready:
            self.trouble, self._failure = "", None
            return
        earlier = self._failure if self._failure and self._failure.number == wanted else None
        if earlier and time.monotonic() < earlier.at + earlier.wait:
            return
        if not self.is_ready and not earlier:
            log.error("The engine of version %d has died.", self.number)
        try:
            loaded = self._load(self._registry.own_version(str(wanted)).number)
        except Exception as error:
            wait = min(2 * earlier.wait, LAST_RETRY_SECONDS) if earlier else FIRST_RETRY_SECONDS
            self._failure = _Failure(wanted, wait, time.monotonic())
            self._report(f"Version {wanted} does not load", error)
            return
        with self._lock:
            self._retired.append(self._current)
            self._current = loaded
        self.is_ready, self.trouble, self._failure = True, "", None
        log.info("Version %d answers now.", wanted)

    def _champion(self) -> int:
        if server_is_away(self._registry.workspace):
            raise ConnectionError("MLflow does not answer.")
        if (number := self._registry.aliases().get(ALIAS)) is None:
            raise LookupError(f"{self.name} has no champion.")
        return number

    def _load(self, number: int) -> _Loaded:
        with ExitStack() as resources:
            folder = resources.enter_context(chat_weights(self._registry, number))
            model = resources.enter_context(open_model(folder, number, self._settings, 2 if self._follows else 1))
            return _Loaded(model, resources.pop_all())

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
