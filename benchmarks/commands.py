"""Runs this checkout's `nudgeflow` command, as a user would."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

OURS = [sys.executable, "-P", "-m", "nudgeflow"]


def nudgeflow(folder: Path, *arguments: object, environment: Mapping[str, str] | None = None) -> str:
    """What it prints."""
    command = [*OURS, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
