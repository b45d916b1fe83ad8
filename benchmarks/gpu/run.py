"""Runs every check and benchmark that needs a GPU, the most telling first. Each part is stopped before ten minutes.

python -m benchmarks.gpu [PART …] [--rehearse] [--data FOLDER] [--output FOLDER]

With no part named it runs them all. Each part's output is kept in a file of its name.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.workloads import DATA, ROOT

LIMIT_SECONDS = 570


class Part(NamedTuple):
    arguments: list[str]  # to Python
    gpus: int = 1
    packages: tuple[str, ...] = ()

    def obstacle(self, rehearsing: bool) -> str | None:
        if missing := [name for name in self.packages if not find_spec(name)]:
            return f"it needs {' and '.join(missing)}"
        present = 1 if rehearsing else torch.cuda.device_count()
        return f"it needs {self.gpus} GPU, and there are {present}" if present < self.gpus else None


def parts(data: Path, rehearsing: bool = False) -> dict[str, Part]:
    def tests(*files: str, options: tuple[str, ...] = ("-m", "not slow")) -> list[str]:
        return ["-m", "pytest", "-q", *options, *(f"tests/{file}.py" for file in files)]

    def vllm(file: str, names: str = "", gpus: int = 1) -> Part:
        return Part(tests(f"vllm/{file}", options=("-m", "", "-k", names)), gpus, ("vllm", "mlflow"))

    def speed(row: str) -> Part:
        return Part(["-m", "benchmarks.speed", "--json", f"--data={data}", "--only", row], packages=("trl",))

    return {
        "doctor": Part(tests("training/test_rehearsal")),
        "step": speed("rl_gpu"),
        "training": Part(tests("training/test_gradients", "training/test_resume", "training/test_scale")),
        "models": Part(tests("training/test_architectures", "training/test_families")),
        "profile": Part(["-m", "benchmarks.training_pass", f"--data={data}", *["--tokens=8"] * rehearsing]),
        "step-mixed": speed("rl_gpu_mixed"),
        "vllm-transfer": vllm("test_transfer", "not tensor_parallel"),
        "vllm-server": vllm("test_real_server"),
        "two-ranks": Part(tests("training/test_rehearsal", options=("-m", "slow")), gpus=2),
        "tensor-parallel": vllm("test_transfer", "tensor_parallel", gpus=2),
        "nccl-transfer": vllm("test_nccl", gpus=2),
    }


def run(arguments: list[str], log: Path) -> bool:
    environment = os.environ | {"NUDGEFLOW_TEST_VLLM_PYTHON": sys.executable, "NUDGEFLOW_TEST_VLLM_DEVICE": "cuda"}
    with log.open("wb") as output:
        options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-u", *arguments], **options)
    try:
        return process.wait(LIMIT_SECONDS) == 0
    except subprocess.TimeoutExpired:
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", metavar="PART", nargs="*", help=", ".join(parts(DATA)))
    parser.add_argument("--rehearse", action="store_true", help="run the parts for one GPU on the CPU, made small")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu")
    given, passed = parser.parse_args(), []
    listed = parts(given.data.resolve(), given.rehearse)
    if unknown := set(given.parts) - set(listed):
        parser.error(f"there is no part {unknown.pop()}")
    given.output.mkdir(parents=True, exist_ok=True)
    for name in given.parts or listed:
        if obstacle := listed[name].obstacle(given.rehearse):
            print(f"{name:17}skipped: {obstacle}", flush=True)
            continue
        log, started = given.output / f"{name}.log", time.monotonic()
        passed.append(run(listed[name].arguments, log))
        outcome = f"{'passed' if passed[-1] else 'FAILED'} in {time.monotonic() - started:.0f} s"
        print(f"{name:17}{outcome}:", log.read_text(errors="replace").strip().rpartition("\n")[2], flush=True)
    sys.exit(not (passed and all(passed)))
