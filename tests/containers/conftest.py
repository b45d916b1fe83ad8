import os
import shutil
import subprocess
from contextlib import closing

import pytest
from containers.machine import HERE, docker_engine, require
from docker.client import DockerClient


@pytest.fixture(scope="module")
def docker_host():
    """An engine that has nudgeflow:cpu: the developer's own, or a private Docker Engine."""
    if address := os.environ.get("DOCKER_HOST"):
        yield address
        return
    require("dockerd", "podman", "runc", "debootstrap")
    subprocess.run([HERE / "build-image"], check=True, timeout=3600)
    with docker_engine("nudgeflow:cpu") as address:
        yield address


@pytest.fixture(scope="module")
def engine(docker_host):
    with closing(DockerClient(docker_host, timeout=600)) as client:
        yield client


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")

    return find
