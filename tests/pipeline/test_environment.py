import os
import subprocess
import sys

import pytest

# MLflow does this when it logs a model.
INSISTENT_LIBRARY = """
import warnings
from nudgeflow.system.commands import quieten_dependencies

quieten_dependencies()
warnings.simplefilter("once", UserWarning)
warnings.warn("chatter")
"""


@pytest.mark.parametrize(("inherited", "shown"), [(None, False), ("ignore", False), ("default", True)])
def test_a_dependency_s_warning_shows_only_when_asked_for(inherited, shown):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONWARNINGS"}
    environment |= {"PYTHONWARNINGS": inherited} if inherited else {}
    command = [sys.executable, "-c", INSISTENT_LIBRARY]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ("chatter" in done.stderr) == shown
