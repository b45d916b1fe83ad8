import pytest
from shell import Shell


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """A new smoke workspace, shared by a module's tests."""
    shell = Shell(tmp_path_factory.mktemp("a workspace"))
    shell("nudgeflow", "init", ".", "--recipe", "smoke")
    return shell
