import pytest
from inprocess import InProcess


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """A new smoke workspace, shared by a module's tests."""
    return InProcess.init(tmp_path_factory.mktemp("a workspace"))
