"""The vLLM engine: servers that this rank starts, or those at `engine.url` that all ranks share."""

import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.world import World
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.vllm.client import CONCURRENCY, VllmClient, check_private, wait_for_all
from nudgeflow.sampling.vllm.server import VllmServer, start_servers
from nudgeflow.sampling.vllm.transfer import MemorySender, NcclSender, Sender, send_weights


class VllmEngine:
    exact = False  # its kernels are not the trainer's

    def __init__(
        self,
        model: ModelSettings,
        compute: ComputeSettings,
        stop_ids: frozenset[int],
        adapter_rank: int | None = None,
        replicas: int = 1,
    ) -> None:
        """With `adapter_rank`, new weights will be `model` plus an adapter. Each of `replicas` has its own GPUs."""
        self.compute, self.hardware, self.stop_ids = compute, pick_hardware(compute), stop_ids
        settings, self.servers = compute.engine, list[VllmServer]()
        self.owned, self.asleep = not settings.urls, False
        self.shares_gpu = self.owned and self.hardware.device.type == "cuda"
        self._has_weights = True
        self._senders: list[Any] | None = None
        self._resends_all = False  # whether the last update brought every weight, and vLLM confirmed it
        with ExitStack() as resources:
            for url in settings.urls:
                check_private(url, settings)
            # Of the ranks whose GPUs a server is split over, the first owns it.
            if self.owned and World.current().rank % settings.tensor_parallel == 0:
                torch.cuda.empty_cache()
                started = start_servers(model, settings, self.hardware, adapter_rank, replicas)
                self.servers = [resources.enter_context(closing(server)) for server in started]
            remote = (VllmClient.at(url, settings.timeout_seconds) for url in settings.urls)
            self.clients = [
                *(each.client for each in self.servers),
                *map(resources.enter_context, map(closing, remote)),
            ]
            for client in self.clients:
                client.concurrency = max(1, CONCURRENCY // len(self.clients))
                client.check_logprobs()
            self.takes_adapters = bool(adapter_rank) and self.owned and all(e.adapter_rank for e in self.servers)
            self._client_of_prompt: dict[tuple[int, ...], VllmClient] = {}
            self.resources = resources.pop_all()

    @property
    def client(self) -> VllmClient:
        return self.clients[0]

    @property
    def weights_folder(self) -> Path:
        scratch = self.servers[0].scratch if self.servers else tempfile.gettempdir()
        return Path(self.compute.engine.weights_folder or scratch).expanduser().absolute()

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        self._wake()
        return wait_for_all(self.sample(request, temperature) for request in requests)

    async def sample(self, request: Request, temperature: float) -> Completion:
        """Prompts go to the servers in turn. A prompt stays with its server, so that its prefix stays cached."""
        self._wake()
        next_client = self.clients[len(self._client_of_prompt) % len(self.clients)]
        client = self._client_of_prompt.setdefault(request.prompt, next_client)
        return await client.sample(request, temperature, self.stop_ids)

    def load_weights(self, policy: Weights) -> None:
        world, self._client_of_prompt, self._resends_all = World.current(), {}, False
        torch.cuda.empty_cache()  # the trainer's allocator keeps what it has freed
        as_adapter = all(world.gather(self.takes_adapters and hasattr(policy, "save_adapter")))
        # The cache wakes last, as the update needs room.
        if self.asleep:
            self._on_all(VllmClient.wake, "weights")
        if as_adapter:
            self._send_adapter(policy)
        elif hasattr(policy, "stored_weights") and (senders := self._connected(world)) is not None:
            send_weights(senders, policy.stored_weights())
            for sender in senders:
                sender.client.reset_prefix_cache()
            self._resends_all = self.owned
        else:
            self._send_files(policy, world)
        torch.cuda.empty_cache()
        world.barrier()  # nobody samples before all have loaded them
        if self.asleep:
            self._on_all(VllmClient.wake, "kv_cache")
        self.asleep, self._has_weights = False, True

    def release_memory(self, until_new_weights: bool = False) -> None:
        """If new weights come next, the old ones need not be copied out and back."""
        self._client_of_prompt = {}
        if self.shares_gpu and not self.asleep:
            self.asleep, self._has_weights = True, not (until_new_weights and self._resends_all)
            self._on_all(VllmClient.sleep, 1 if self._has_weights else 2)

    def close(self) -> None:
        self.resources.close()

    def _on_all(self, method: Any, *arguments: Any) -> None:
        for client in self.clients:
            method(client, *arguments)

    def _wake(self) -> None:
        if not self._has_weights:
            raise RuntimeError("vLLM has discarded its weights. Call load_weights before sampling.")
        if self.asleep:
            torch.cuda.empty_cache()
            self._on_all(VllmClient.wake)
            self.asleep = False

    def _connected(self, world: World) -> list[Sender] | None:
        """This rank's senders; None if the weights must go by disk."""
        if self._senders is None:
            self._senders = self._connect(world)
        return self._senders if all(world.gather(None not in self._senders)) else None

    def _connect(self, world: World) -> list[Any]:
        settings, device = self.compute.engine, self.hardware.device
        if settings.transfer == "nccl":
            address = self.compute.address or socket.gethostname()
            return [NcclSender(client, address, device) for client in self.clients if world.is_main]
        if settings.transfer == "disk" or not self.owned:
            return [None]
        gpu = device if self.shares_gpu and device.type == "cuda" and settings.tensor_parallel == 1 else None
        return [MemorySender.connect(server.client, server.bucket, gpu) for server in self.servers]

    def _send_adapter(self, policy: Any) -> None:
        """vLLM may read its files again, so they stay until the next adapter comes."""
        folder = self.servers[0].scratch / f"adapter-{secrets.token_hex(8)}" if self.servers else None
        policy.save_adapter(folder)
        if folder:
            self._on_all(VllmClient.load_adapter, folder)
            for old in set(folder.parent.glob("adapter-*")) - {folder}:
                shutil.rmtree(old)

    def _send_files(self, policy: Weights, world: World) -> None:
        # A new name each time, so that no network file system can serve a cached copy of the old weights.
        folder = world.from_main(self.weights_folder / f"nudgeflow-weights-{secrets.token_hex(8)}")
        try:
            if world.is_main:
                _create(folder)
            policy.save(folder, for_sampling=True)
            if self.servers and not folder.is_dir():
                raise InputError(
                    f"{os.uname().nodename} cannot see the weights that rank 0 wrote to {folder}. "
                    "Set compute.engine.weights_folder to a folder that all hosts share."
                )
            if self.owned or world.is_main:
                self._on_all(VllmClient.reload, folder)
            world.barrier()  # nobody loses the files before all have loaded them
        finally:
            if world.is_main:
                shutil.rmtree(folder, ignore_errors=True)


def _create(folder: Path) -> None:
    try:
        # The system's temporary folder is open to all users; one that was chosen sets its own access.
        folder.mkdir(mode=0o700 if folder.parent == Path(tempfile.gettempdir()) else 0o777, parents=True)
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot write in {folder.parent}. Correct compute.engine.weights_folder.") from error
