"""The GPU image, as far as it can be tried without a GPU. Its build runs `pip check`."""

import pytest
from containers.machine import HERE, call, require

pytestmark = pytest.mark.slow

IMPORTS = """
import dvc_azure, dvc_gs, dvc_s3, dvc_ssh, torch, vllm.entrypoints.openai.api_server
import nudgeflow.flows.stage, nudgeflow.stages.rl
print(torch.version.cuda)
"""


def test_it_imports_vllm_and_the_remotes_and_has_the_cuda_that_the_docs_state():
    require("podman", "runc", "debootstrap")
    call(HERE / "build-image", "gpu")
    done = call(HERE / "podman", "run", "--rm", "--network=none", "nudgeflow:gpu", "python", "-c", IMPORTS)
    unwrapped = " ".join((HERE.parents[1] / "docs/containers.md").read_text().split())
    assert f"CUDA {done.stdout.split()[-1]}," in unwrapped
