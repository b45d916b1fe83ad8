import os
import shutil
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from docker.client import DockerClient

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def docker_host():
    """An engine that has nudgeflow:cpu: the developer's own, or a private Podman into which it is built."""
    if address := os.environ.get("DOCKER_HOST"):
        yield address
        return
    if os.geteuid() != 0 or not all(map(shutil.which, ("podman", "runc", "debootstrap"))):
        pytest.skip("needs root, podman, runc and debootstrap; or DOCKER_HOST, with nudgeflow:cpu built there")
    subprocess.run([HERE / "build-image"], check=True, timeout=3600)
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        socket = Path(folder, "podman.sock")
        with subprocess.Popen([HERE / "podman", "system", "service", "--time=0", f"unix://{socket}"]) as service:
            try:
                while not socket.exists():
                    assert service.poll() is None
                    time.sleep(0.1)
                yield f"unix://{socket}"
            finally:
                service.terminate()


@pytest.fixture(scope="session")
def engine(docker_host):
    with closing(DockerClient(docker_host, timeout=600)) as client:
        yield client


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")

    return find
