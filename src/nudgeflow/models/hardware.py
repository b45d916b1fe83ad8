"""Turns `auto` into a device and a precision."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nudgeflow.config.model import ComputeSettings
from nudgeflow.errors import InputError
from nudgeflow.system.processes import host_bytes


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def enter_thread(self) -> None:
        """Selects this rank's GPU, since a new thread starts on the first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    @property
    def memory_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return host_bytes()


def pick_hardware(compute: ComputeSettings) -> Hardware:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(name for name, found in present.items() if found) if compute.device == "auto" else compute.device
    if not present[kind]:
        raise InputError(
            f"compute.device is {kind}, but torch finds no such device. Set it to auto, or fix the driver."
        )
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)))
        count = torch.cuda.device_count()
        if "LOCAL_RANK" in os.environ and compute.processes > count:  # a stage that does not train may have fewer
            raise InputError(f"compute.processes is {compute.processes}, but this host has {count} GPUs. Lower it.")
        if compute.engine.tensor_parallel > count and not compute.engine.url:
            raise InputError(f"compute.engine.tensor_parallel is more than this host's {count} GPUs. Lower it.")
        torch.cuda.set_device(device)
    elif kind == "cpu":
        _keep_freed_memory()
    if compute.threads:
        torch.set_num_threads(compute.threads)
    bfloat16 = _has_bfloat16(kind) if compute.precision == "auto" else compute.precision == "bfloat16"
    return Hardware(device, torch.bfloat16 if bfloat16 else torch.float32)


def _has_bfloat16(kind: str) -> bool:
    """Emulated bfloat16 is slower than float32, so only the real instructions count."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if kind == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def returning_memory(device: torch.device) -> Iterator[None]:
    """For large buffers that are used once or outgrown, and would leave holes that count as used."""
    _keep_freed_memory(False)
    try:
        yield
    finally:
        _keep_freed_memory(device.type == "cpu")


def _keep_freed_memory(keep: bool = True) -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again costs a tenth of every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0 if keep else 2**16)
        libc.mallopt(trim_threshold, 2**31 - 1 if keep else 2**27)
