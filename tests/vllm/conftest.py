import os
from pathlib import Path

import pytest

from nudgeflow.config.model import ComputeSettings, EngineSettings


@pytest.fixture(scope="module")
def owned():
    """The settings under which a stage starts its own vLLM; by default on the CPU."""
    python = Path(os.environ.get("NUDGEFLOW_TEST_VLLM_PYTHON") or Path(__file__).parents[2] / ".venv-vllm/bin/python")
    if not python.exists():
        pytest.skip(f"no vLLM at {python}: run .ci/install-vllm, or set NUDGEFLOW_TEST_VLLM_PYTHON")
    arguments = ["--enforce-eager", "--kv-cache-memory-bytes=256M"]  # together they skip the warm-up
    engine = EngineSettings(kind="vllm", python=str(python), arguments=arguments, timeout_seconds=900)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each of its processes compiles vLLM anew
        patch.setenv("OMP_NUM_THREADS", "1")  # a tiny model gains nothing from more
        patch.setenv("TORCH_COMPILE_DISABLE", "1")  # even in eager mode, log-probabilities would compile a kernel
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # one process fewer to start
        yield ComputeSettings(
            device=os.environ.get("NUDGEFLOW_TEST_VLLM_DEVICE", "cpu"),
            precision="float32",
            engine=engine,
            checkpoint_seconds=0,
        )
