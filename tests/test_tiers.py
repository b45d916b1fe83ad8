"""CI must not pass because a service was absent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPING = """
import pytest

@pytest.fixture
def server():
    pytest.skip("needs a server")

@pytest.mark.slow
def test_a_fixture_skips(server): ...

@pytest.mark.slow
@pytest.mark.skipif(True, reason="needs a program")
def test_a_mark_skips(): ...

def test_a_quick_one_may_skip(server): ...
"""


@pytest.mark.parametrize(
    ("options", "status", "outcome"), [([], 0, "3 skipped"), (["--no-slow-skips"], 1, "1 skipped, 2 errors")]
)
def test_a_skipped_slow_test_fails_only_on_request(tmp_path, options, status, outcome):
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    environment |= {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-W", "ignore", *options]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, outcome in done.stdout) == (status, True), done.stdout + done.stderr
