import sys
from pathlib import Path

import pytest
from shell import OUTSIDE, Shell

from nudgeflow.scaffold import create_workspace

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A new smoke workspace, which is also the current folder."""
    for name in OUTSIDE:
        monkeypatch.delenv(name, raising=False)
    create_workspace(tmp_path / "workspace", "smoke")
    monkeypatch.chdir(tmp_path / "workspace")
    return Shell(tmp_path / "workspace")
