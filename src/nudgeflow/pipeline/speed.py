"""Measures how fast this machine's device computes, to tell how long a model's passes will take on it."""

import json
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.models.source import SMALL, TINY

MEASURING_SECONDS = 0.1
TIMEOUT_SECONDS = 120
# Their parameters and layers, so that a demo does not wait for torch to be imported once more.
BUILTIN_SIZES = {TINY: (147_904, 2), SMALL: (2_162_304, 4)}

EFFICIENCY = {"cpu": 0.7, "other": 0.35}  # a model's arithmetic rate, as a share of one large matrix product's
LAYER_SECONDS = 5e-4  # what a pass through one layer takes, however few its tokens
TOKEN_SECONDS = 2e-5  # the bookkeeping for one token
OPTIMISER_BYTES = 40  # read or written for each trained parameter, to clip and apply its gradient
ANSWERS_AT_ONCE = 128


@dataclass(frozen=True)
class Speed:
    """Of one model on one device."""

    parameters: int
    trained: int
    layers: int
    width: int  # the bytes of one number
    flops: float  # a second
    bandwidth: float  # bytes a second
    devices: int = 1

    def reading(self, tokens: float) -> float:
        """The seconds of a forward pass."""
        return tokens * (2 * self.parameters / self.flops + TOKEN_SECONDS) / self.devices

    def answering(self, rows: float, prompt: float, answer: float) -> float:
        decoding = self.layers * LAYER_SECONDS + self.width * self.parameters / self.bandwidth
        batches = max(rows / ANSWERS_AT_ONCE / self.devices, 1)
        return self.reading(rows * (prompt + answer)) + batches * answer * decoding

    def updating(self, tokens: float, updates: float, recomputes: bool) -> float:
        """A backward pass costs two forward ones, or one where the weights are frozen."""
        passes = 2 + self.trained / self.parameters + recomputes
        optimiser = OPTIMISER_BYTES * self.trained / self.bandwidth / self.devices
        return passes * self.reading(tokens) + updates * (optimiser + passes * self.layers * LAYER_SECONDS)


class Speeds(NamedTuple):
    training: Speed
    serving: Speed  # in the precision of the export


def measure_speeds(settings: Settings) -> Speeds | None:
    """In a process of its own, so that the caller holds no GPU memory afterwards. None if the model does not load."""
    if settings.model.name in BUILTIN_SIZES:
        import numpy as np

        parameters, layers = BUILTIN_SIZES[settings.model.name]
        flops, bandwidth = _rates(partial(np.ones, dtype=np.float32), size=128)
        speed = Speed(parameters, parameters, layers, 4, EFFICIENCY["other"] * flops, bandwidth)
        return Speeds(speed, speed)
    command, request = [sys.executable, "-P", "-m", __name__], pickle.dumps(settings)
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=TIMEOUT_SECONDS, check=True)
    except subprocess.SubprocessError:  # the stage that loads it will say why
        return None
    return Speeds(*(Speed(**fields) for fields in json.loads(done.stdout.splitlines()[-1])))


def _measure_here(model: ModelSettings, compute: ComputeSettings) -> Speed:
    import torch

    from nudgeflow.models.hardware import pick_hardware
    from nudgeflow.training.footprint import shape_of

    shape, hardware = shape_of(model), pick_hardware(compute)
    ones = partial(torch.ones, dtype=hardware.dtype, device=hardware.device)
    on_cpu = hardware.device.type == "cpu"
    flops, bandwidth = _rates(ones, size=512 if on_cpu else 4096)
    flops *= EFFICIENCY["cpu" if on_cpu else "other"]
    devices = 1 if on_cpu else compute.processes
    return Speed(shape.parameters, shape.trained, shape.layers, hardware.dtype.itemsize, flops, bandwidth, devices)


def _rates(ones: Callable[[Any], Any], size: int) -> tuple[float, float]:
    """The operations a second of a matrix product, and the bytes a second of an addition that no cache holds."""
    matrix, vector = ones((size, size)), ones(max(2**24, 8 * size**2))
    product = _fastest(lambda: (matrix @ matrix)[0, 0])
    addition = _fastest(lambda: vector.__iadd__(1)[0])
    return 2 * size**3 / product, 2 * vector.nbytes / addition


def _fastest(compute: Callable[[], Any]) -> float:
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < MEASURING_SECONDS:
        started = time.perf_counter()
        float(compute())  # reading a number waits for a GPU
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _main(settings: Settings) -> None:
    from nudgeflow.models.loading import export_precision

    serving = settings.compute.model_copy(update={"precision": export_precision(settings.model, settings.export.dtype)})
    print(json.dumps([asdict(_measure_here(settings.model, compute)) for compute in (settings.compute, serving)]))


if __name__ == "__main__":
    _main(pickle.load(sys.stdin.buffer))
