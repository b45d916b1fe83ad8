"""A few of the benchmark's faults, in one short run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHORT = ["rl.phases=[{name: replay, method: rrl, steps: 6}]", "sft.epochs=2", "evaluation.max_problems=8"]
FAULTS = [
    "kill-stage@validate",
    "terminate-stage@reward-model",
    "truncate-checkpoint@sft",
    "full-disk@sft",
    "ctrl-c@rl:replay",
    "kill-stage@register",
]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark finds stages through /proc")
def test_a_broken_run_ends_like_an_unbroken_one():
    options = ["--json", *(f"--set={each}" for each in SHORT), "--only", *FAULTS]
    command = [sys.executable, "-m", "benchmarks.faults", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800, check=False)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    (run,) = result["runs"]
    assert (run["defect"], sorted(run["landed"])) == (None, sorted(FAULTS)), done.stderr
    assert result["faults"] == result["identical"] == len(FAULTS)
