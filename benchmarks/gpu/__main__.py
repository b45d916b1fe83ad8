"""Runs every check and benchmark that needs a GPU. Each part is stopped before ten minutes.

python -m benchmarks.gpu [PART ...] [--data FOLDER] [--output FOLDER]

It needs the `vllm`, `benchmarks` and `dev` extras.
With no part named it runs them all. Each part's output is kept in a file of its name.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.rl_step.run import TRL_ON_CUDA
from benchmarks.workloads import DATA, ROOT

LIMIT_SECONDS = 570


def parts(data: Path) -> dict[str, tuple[int, list[str]]]:
    """Each with the GPUs that it needs, and its arguments to Python."""
    pytest, step = (
        ["-m", "pytest", "-q", "-m", ""],
        ["-m", "benchmarks.rl_step", "--json", f"--data={data}", "--repeats=2"],
    )
    listed = {
        "models": (1, [*pytest, "tests/training/test_architectures.py", "tests/training/test_families.py"]),
        "training": (1, [*pytest, *(f"tests/training/test_{each}.py" for each in ("gradients", "resume", "scale"))]),
        "vllm-transfer": (1, [*pytest, "tests/vllm/test_transfer.py", "-k", "not tensor_parallel"]),
        "vllm-server": (1, [*pytest, "tests/vllm/test_real_server.py"]),
        "profile": (1, ["-m", "benchmarks.training_pass", f"--data={data}"]),
        "tensor-parallel": (2, [*pytest, "tests/vllm/test_transfer.py", "-k", "tensor_parallel"]),
        "nccl-transfer": (2, [*pytest, "tests/vllm/test_nccl.py"]),
    }
    for name in ("fixed", "mixed"):  # one setting of TRL's at a time, to stay within the limit. Its best counts
        for number, options in enumerate(TRL_ON_CUDA):
            listed[f"step-{name}-{number}"] = (1, [*step, f"--only={name}", f"--trl={json.dumps(options)}"])
    return listed


def run(arguments: list[str], log: Path) -> str:
    environment = os.environ | {"NUDGEFLOW_TEST_VLLM_PYTHON": sys.executable, "NUDGEFLOW_TEST_VLLM_DEVICE": "cuda"}
    with log.open("wb") as output:
        options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], **options)
    try:
        return "failed" if process.wait(LIMIT_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", metavar="PART", nargs="*", help=", ".join(parts(DATA)))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu")
    arguments = parser.parse_args()
    listed, outcomes = parts(arguments.data.resolve()), {}
    if unknown := set(arguments.parts) - set(listed):
        parser.error(f"there is no part {unknown.pop()}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or listed:
        (gpus, command), log = listed[name], arguments.output / f"{name}.log"
        outcomes[name] = run(command, log) if torch.cuda.device_count() >= gpus else f"not run: it needs {gpus} GPU"
        ending = log.read_text(errors="replace").strip().rpartition("\n")[2] if " GPU" not in outcomes[name] else ""
        print(f"{name:18} {outcomes[name]}  {ending}", flush=True)
    sys.exit(bool({"failed", "out of time"} & set(outcomes.values())) or "passed" not in outcomes.values())


if __name__ == "__main__":
    main()
