import pytest
from inprocess import InProcess
from shell import OUTSIDE


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A new smoke workspace, which is also the current folder."""
    for name in OUTSIDE:
        monkeypatch.delenv(name, raising=False)
    shell = InProcess.init(tmp_path / "workspace")
    monkeypatch.chdir(shell.root)
    return shell
