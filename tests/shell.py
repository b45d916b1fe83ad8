import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from nudgeflow.system.commands import quieten_dependencies

quieten_dependencies()

OUTSIDE = ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "GIT_AUTHOR_", "GIT_COMMITTER_")


class Shell:
    """Runs the installed commands in a workspace, as someone who has never configured git."""

    def __init__(self, root: Path):
        self.root = root
        self.timeout_seconds = 900
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(OUTSIDE)} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_SYSTEM": os.devnull,
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",  # a tiny model gains nothing from more, and loses much on a busy machine
        }

    def start(self, *command):
        pipe = subprocess.PIPE
        return subprocess.Popen(command, cwd=self.root, env=self.environment, stdout=pipe, stderr=pipe, text=True)

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=self.timeout_seconds)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def __call__(self, *command, status=0):
        return self.finish(self.start(*command), status)

    def json(self, *arguments):
        return json.loads(self("nudgeflow", *arguments, "--json").stdout)

    def wait_for_checkpoint(self, flow, stage):
        """The process of a stage that has saved some of its training."""
        folder = self.root / ".nudgeflow" / "stages" / stage.replace(":", "-")
        while not any(path.is_dir() for path in folder.glob("*.work/checkpoints/step-*[0-9]")):
            assert flow.poll() is None, flow.communicate()
            time.sleep(0.02)
        children = psutil.Process(flow.pid).children(recursive=True)
        return next(child for child in children if f"nudgeflow stage {stage} " in " ".join(child.cmdline()))

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(self.tracking_uri, self.tracking_uri)

    @property
    def tracking_uri(self):
        return f"sqlite:///{self.root}/.nudgeflow/mlflow/mlflow.db"
