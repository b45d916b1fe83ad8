"""The vLLM engine: a server that this rank starts, or one at `engine.url` that all ranks share."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.world import World
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.vllm.client import VllmClient
from nudgeflow.sampling.vllm.server import VllmServer
from nudgeflow.system.errors import InputError


class VllmEngine:
    exact = False  # its kernels are not the trainer's

    def __init__(self, model: ModelSettings, compute: ComputeSettings, stop_ids: frozenset[int]) -> None:
        settings, hardware = compute.engine, pick_hardware(compute)
        self.stop_ids, self.owned, self.asleep = stop_ids, settings.url is None, False
        self.shares_gpu = self.owned and hardware.device.type == "cuda"
        with ExitStack() as resources:
            if settings.url:
                self.client = resources.enter_context(closing(VllmClient.at(settings.url, settings.timeout_seconds)))
                scratch = Path(tempfile.gettempdir())
            else:
                torch.cuda.empty_cache()
                server = resources.enter_context(closing(VllmServer(model, settings, hardware)))
                self.client, scratch = server.client, server.scratch
            self.weights_folder = Path(settings.weights_folder or scratch).expanduser().absolute()
            self.client.check_logprobs()
            self.resources = resources.pop_all()

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        self._wake()
        return self.client.generate(requests, temperature, self.stop_ids)

    def load_weights(self, policy: Weights) -> None:
        world = World.current()
        # A new name each time, so that no network file system can serve a cached copy of the old weights.
        folder = world.from_main(self.weights_folder / f"nudgeflow-weights-{secrets.token_hex(8)}")
        try:
            if world.is_main:
                self._create(folder)
            policy.save(folder, for_sampling=True)
            if self.owned or world.is_main:
                self._reload(folder)
            world.barrier()  # nobody samples, or loses the files, before all have loaded them
        finally:
            if world.is_main:
                shutil.rmtree(folder, ignore_errors=True)

    def rest(self) -> None:
        if self.shares_gpu and not self.asleep:
            self.client.sleep()
            self.asleep = True

    def close(self) -> None:
        self.resources.close()

    def _wake(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()  # the trainer's allocator keeps what it has freed
            self.client.wake()
            self.asleep = False

    def _create(self, folder: Path) -> None:
        try:
            # The system's temporary folder is open to all users; one that was chosen sets its own access.
            folder.mkdir(mode=0o700 if folder.parent == Path(tempfile.gettempdir()) else 0o777, parents=True)
        except (PermissionError, NotADirectoryError) as error:
            raise InputError(f"Cannot write in {folder.parent}. Correct compute.engine.weights_folder.") from error

    def _reload(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(
                f"{os.uname().nodename} cannot see the weights that rank 0 wrote to {folder}. "
                "Set compute.engine.weights_folder to a folder that all hosts share."
            )
        self._wake()
        self.client.reload(folder)
