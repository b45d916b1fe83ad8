import shutil

import pytest
from inprocess import InProcess


@pytest.fixture
def shell(three_versions, tmp_path):
    """The test's own copy of the workspace."""
    return InProcess(shutil.copytree(three_versions.shell.root, tmp_path / "workspace", symlinks=True))
