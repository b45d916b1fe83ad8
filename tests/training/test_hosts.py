"""Two hosts, each a network namespace of its own, joined by a virtual cable."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import sums
import torch
from safetensors.torch import load_file

from nudgeflow.system.files import read_json
from nudgeflow.training.ranks import join_hosts, on_ranks

pytestmark = pytest.mark.slow

ADDRESSES = ("10.77.0.1", "10.77.0.2")
PHASE = sums.phase("refkl", 8, guidance={"off_at": 1})


def train(folder, sft, log=None, **compute):
    job = sums.job(folder, log, checkpoints=folder / "checkpoints", checkpoint_seconds=0, device="cpu", **compute)
    problems = sums.sum_problems(folder, 100)
    return on_ranks(
        partial(sums.run_phase, phase=PHASE, problems=problems, sft=sft), replace(job, rendezvous_folder=folder)
    )


@pytest.fixture
def hosts():
    """The command prefix that runs a program on each."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as stack:
        holders = []
        for _ in ADDRESSES:
            command = ["unshare", "-n", "sh", "-c", "echo; exec cat"]
            holders.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
            holders[-1].stdout.readline()
        prefixes = [["nsenter", "-n", "-t", str(holder.pid)] for holder in holders]
        cable = f"ip link add eth0 type veth peer name eth0 netns {holders[1].pid}"
        subprocess.run([*prefixes[0], *cable.split()], check=True)
        for prefix, address in zip(prefixes, ADDRESSES, strict=True):
            setup = f"ip addr add {address}/24 dev eth0 && ip link set eth0 up && ip link set lo up"
            subprocess.run([*prefix, "sh", "-c", setup], check=True)
        yield prefixes


def test_two_hosts_train_together_are_killed_and_resume_on_one(hosts, sft, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    one.mkdir(), two.mkdir()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(sums.__file__).parent), os.environ["PYTHONPATH"]])
    }
    started = [
        subprocess.Popen([*prefix, sys.executable, __file__, role, two, sft], env=environment)
        for prefix, role in zip(hosts, ("first", "second"), strict=True)
    ]
    try:
        deadline = time.monotonic() + 600
        while not list(two.glob("checkpoints/step-00000000[3-7]")):
            assert time.monotonic() < deadline and all(each.poll() is None for each in started)
            time.sleep(0.02)
    finally:
        for process in started:
            process.kill()
            process.wait()
    alone, resumed = [], []
    train(one, sft, alone)
    assert read_json(max(two.glob("checkpoints/step-*")) / "index.json")["ranks"] == 2
    train(two, sft, resumed)
    assert 0 < len(resumed) <= PHASE.steps - 3
    start, expected, found = (load_file(folder / "model/model.safetensors") for folder in (sft, one, two))
    moved, apart = (torch.cat([(expected[n] - each[n]).flatten() for n in start]).norm() for each in (start, found))
    assert apart < 0.01 * moved


if __name__ == "__main__":
    role, folder, reference = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    join_hosts(folder) if role == "second" else train(folder, reference, hosts=2, address=ADDRESSES[0])
