"""Docker Engine and other daemons, in network and mount namespaces that leave this machine's settings as they are."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

HERE = Path(__file__).parent
STORE = HERE.parents[1] / "build" / "containers"
ADDRESS = "10.200.0.1"  # of the private network's host, for its containers and pods
CLONE_NEWNET = 0x40000000
# dockerd and the kubelet write to these, and they belong to no namespace.
TUNABLES = "vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_maxkeys"
PRIVATE_MOUNTS = f"""
mount --make-rshared /
for folder in /run /etc/docker /var/lib/cni /var/lib/kubelet /var/log; do
    mkdir -p $folder && mount -t tmpfs none $folder
done
for name in {TUNABLES} kernel/keys/root_maxbytes; do
    cat /proc/sys/$name > /run/$(basename $name) && mount --bind /run/$(basename $name) /proc/sys/$name
done
"""


def require(*programs):
    if os.geteuid() != 0 or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root, and {', '.join(programs)}")


def call(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def wait_for(find, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.5)
    return found


@contextmanager
def private_network():
    """This thread, and whatever it starts, then reaches nothing but itself."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as former:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            call("ip", "link", "set", "lo", "up")
            call("ip", "address", "add", f"{ADDRESS}/32", "dev", "lo")
            yield
        finally:
            assert libc.setns(former.fileno(), CLONE_NEWNET) == 0


@contextmanager
def daemon(log, *command, **options):
    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def with_private_mounts(*command):
    return ["unshare", "--mount", "sh", "-ec", f"{PRIVATE_MOUNTS} exec {shlex.join(map(str, command))}"]


def built_id(image):
    return "sha256:" + call(HERE / "podman", "image", "inspect", "--format={{.Id}}", image).stdout.strip()


def send_image(image, *receiver):
    with subprocess.Popen([HERE / "podman", "save", "--quiet", image], stdout=subprocess.PIPE) as saving:
        call(*receiver, stdin=saving.stdout)


@contextmanager
def docker_engine(*images, own_network=True):
    """Gives its address. It has those of build-image's images, and keeps them for the next time."""
    with FileLock(STORE / "docker.lock"), tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        host, config = f"unix://{folder}/docker.sock", Path(folder, "daemon.json")
        config.write_text("{}")
        dockerd = ["dockerd", f"--data-root={STORE}/docker", f"--host={host}", f"--config-file={config}"]
        command = ["unshare", "--net"] * own_network + with_private_mounts(*dockerd)
        docker = ["docker", f"--host={host}"]
        with daemon(STORE / "dockerd.log", *command) as process:
            wait_for(
                lambda: process.poll() is not None or call(*docker, "info", check=False).returncode == 0, "dockerd"
            )
            assert process.poll() is None, (STORE / "dockerd.log").read_text()[-3000:]
            _clear(docker)
            for image in images:
                if call(*docker, "image", "inspect", wanted := built_id(image), check=False).returncode:
                    send_image(image, *docker, "load")
                call(*docker, "tag", wanted, image)
                call(*docker, "image", "rm", f"localhost/{image}", check=False)
            call(*docker, "image", "prune", "--force")
            try:
                yield host
            finally:
                _clear(docker)


def _clear(docker):
    if containers := call(*docker, "ps", "--all", "--quiet").stdout.split():
        call(*docker, "rm", "--force", *containers)
    call(*docker, "network", "prune", "--force")
    call(*docker, "volume", "prune", "--force")
