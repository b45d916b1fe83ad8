"""The parts that time a real vLLM. The model is `builtin:small`, whose responses end at random."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.workloads import QuickGrader, spread
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling.engines import BatchSampler
from nudgeflow.training import Job
from nudgeflow.training.rl import RlTrainer

PROBLEMS = [Problem(str(n), f"{n}+{n * 7 % 50}-{n * 3 % 11}") for n in range(400)]


class SlowGrader(QuickGrader):
    """Waits for each response in turn, as a service would make it."""

    seconds = 0.0

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        time.sleep(self.seconds * len(responses))
        return super().grade(problems, responses)


@contextmanager
def trainer_on(python: Path, grader: QuickGrader, **settings: Any) -> Iterator[RlTrainer]:
    os.environ |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    engine = {"kind": "vllm", "python": str(python), "arguments": ["--enforce-eager", "--kv-cache-memory-bytes=1G"]}
    compute = ComputeSettings(device="cpu", precision="float32", threads=1, engine=engine)
    phase = Phase(method="grpo", steps=1000, updates_per_step=1, truncated="grade", **settings)
    with ExitStack() as resources:
        job = Job(model=ModelSettings(name="builtin:small"), compute=compute, output=Path())
        yield RlTrainer(job, phase, PROBLEMS, grader, resources)


def slow_grader(python: Path, repeats: int) -> dict[str, Any]:
    grader = SlowGrader(every_group=True)
    with trainer_on(python, grader, prompts_per_step=8, group_size=4, max_new_tokens=1024) as trainer:
        streaming = trainer.rollouts.collector
        blocking = replace(streaming, sampler=BatchSampler(trainer.rollouts.sampler.engine), streaming=False)

        def seconds(collector: Any, step: int) -> float:
            """Each way gets the same prompts, seeds and weights."""
            trainer.rollouts.collector, trainer.rollouts.stream.taken[""] = collector, 8 * step
            trainer.rollouts.sampler.update(trainer.policy, step)
            started = time.perf_counter()
            groups = trainer.rollouts.collect(step, np.random.default_rng(step))
            lengths.extend(episode.length for group in groups for episode in group)
            return time.perf_counter() - started

        lengths: list[int] = []
        seconds(blocking, repeats)
        times: dict[str, list[float]] = {"sampling_alone": [], "blocking": [], "streaming": []}
        for step in range(repeats):
            grader.seconds = 0
            times["sampling_alone"].append(seconds(blocking, step))
            grader.seconds = times["sampling_alone"][-1] / 32
            times["blocking"].append(seconds(blocking, step))
            times["streaming"].append(seconds(streaming, step))
    speedup = median(old / new for old, new in zip(times["blocking"], times["streaming"], strict=True))
    details = {name: spread(each) for name, each in times.items()} | {"response_tokens": spread(lengths)}
    return {"slow_grader_speedup": round(speedup, 2), "slow_grader": details}


def stale(python: Path, repeats: int) -> dict[str, Any]:
    cores, me = sorted(os.sched_getaffinity(0)), psutil.Process()
    with trainer_on(
        python, QuickGrader(every_group=True), prompts_per_step=8, group_size=8, max_new_tokens=128
    ) as trainer:
        try:
            for process, core in [(me, cores[0]), *((child, cores[-1]) for child in me.children(recursive=True))]:
                _pin(process, [core])
            times, steps = {0: list[float](), 1: list[float]()}, iter(range(1000))
            waits: list[float] = []
            for _ in range(repeats):
                for staleness in (0, 1):
                    trainer.phase = trainer.phase.model_copy(update={"max_staleness": staleness})
                    trainer.step(next(steps))  # fills the queue, or empties it
                    for _ in range(2):
                        started = time.perf_counter()
                        metrics = trainer.step(next(steps))
                        times[staleness].append(time.perf_counter() - started)
                        waits += [metrics["rollout_seconds"]] * (not staleness)
        finally:
            _pin(me, cores)
    details = {"on_policy": spread(times[0]), "of_which_sampling": spread(waits), "stale": spread(times[1])}
    return {"stale_speedup": round(median(times[0]) / median(times[1]), 2), "stale": details}


def _pin(process: psutil.Process, cores: list[int]) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, cores)
