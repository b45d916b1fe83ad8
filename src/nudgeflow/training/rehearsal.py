"""Trains a small model for a few steps with the user's hardware and engine, to find faults before a long run does."""

import signal
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.errors import FatalError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.source import SMALL
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling.engines import uses_vllm
from nudgeflow.training import PhaseInputs, train_rl, train_sft
from nudgeflow.training.job import Job, Metrics
from nudgeflow.training.ranks import on_ranks

SUMS = [Problem(f"{a}+{b}", f"{a}+{b}", solution=f"{a}+{b}={a + b}\n#### {a + b}") for a in range(12) for b in range(8)]
SFT = SftSettings(learning_rate=1e-3)
STOPPED_AT = 4  # of 12 steps
# The rate is high, so that an engine which kept its old weights would be far from the trainer.
RL = Phase.model_validate(
    {"method": "grpo", "steps": 3, "learning_rate": 1e-3, "max_new_tokens": 24, "truncated": "grade"}
)
MOST_DRIFT = 0.05  # of a resumed run from an unbroken one, over the distance trained. A GPU's sums vary a little


def rehearse(model: ModelSettings, compute: ComputeSettings, scratch: Path) -> str:
    """Says what worked, or raises. Of `model`, only its adapters' settings are used."""
    compute = compute.without_server().model_copy(update={"hosts": 1})
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        job = Job(model=ModelSettings(name=SMALL, lora=model.lora), compute=compute, output=Path(folder, "unbroken"))
        on_ranks(partial(train_sft, settings=SFT, problems=SUMS), job)
        _check_resume(job)
        gaps = _sampler_gaps(job)
    engine = "vLLM" if uses_vllm(compute) else "the built-in sampler"
    return (
        f"SFT, a stop, a resume and RL work on {pick_hardware(compute).device.type} (ranks: {compute.ranks}). "
        f"The log-probabilities of {engine} are within {max(gaps):.4f} of the trainer's"
    )


def _check_resume(unbroken: Job) -> None:
    steps, folder = list[int](), unbroken.output.parent
    job = replace(unbroken, output=folder / "resumed", checkpoints=folder / "checkpoints")
    with suppress(SystemExit, RuntimeError):  # how one process ends, and how torchrun does
        on_ranks(_train_until_stopped, job)
    reporting = replace(job, report=lambda step, *_: steps.append(step))
    on_ranks(partial(train_sft, settings=SFT, problems=SUMS), reporting)
    if steps and steps[0] <= STOPPED_AT:
        raise FatalError("A stopped run left no checkpoint, and began again. Look above for the error of the save.")
    start, whole, resumed = (_weights(job.model_of(each)) for each in (None, unbroken.output, job.output))
    if not (drift := float((resumed - whole).norm() / (whole - start).norm())) <= MOST_DRIFT:
        raise FatalError(
            f"A resumed run ended {drift:.0%} away from an unbroken one, so checkpoints cannot be trusted here. "
            "Try another version of torch or of the driver, and report it."
        )


def _train_until_stopped(job: Job) -> dict[str, Any]:
    def report(step: int, steps: int, metrics: Metrics) -> None:
        if step == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)

    return train_sft(replace(job, report=report), SFT, SUMS)


def _sampler_gaps(sft: Job) -> list[float]:
    """The phase itself fails if one is too wide."""
    gaps = list[float]()
    job = replace(sft, output=sft.output.with_name("rl"), report=lambda *step: gaps.append(step[2]["sampler_gap"]))
    on_ranks(partial(train_rl, phase=RL, problems=SUMS, grader=_Lottery(), inputs=PhaseInputs(start=sft.output)), job)
    return gaps


class _Lottery:
    """Rewards half of all texts, so that every group has something to teach."""

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return [Grade.of("correct" if zlib.crc32(text.encode()) % 2 else "wrong") for text in responses]


def _weights(model: ModelSettings) -> Tensor:
    return torch.nn.utils.parameters_to_vector(load_model(model, torch.float32).parameters()).detach()
