"""The entries of a stage's process, each in a real process."""

import json
import subprocess
import sys

from nudgeflow.executors.docker import ENTRY
from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import Reply, StageRequest, reply_path


def test_a_containers_entry_runs_the_stage_and_replies(shell, tmp_path):
    path = tmp_path / "request.json"
    with shell.inside():
        path.write_text(StageRequest(params=Pipeline.load().params, finished={}, tags={}).model_dump_json())
    command = [
        sys.executable,
        "-m",
        ENTRY,
        code_digest("nudgeflow.stages.ingest"),
        "stage",
        "ingest",
        "--request",
        path,
    ]
    with subprocess.Popen(command, cwd=shell.root, env=shell.environment, stdin=subprocess.PIPE, text=True) as entry:
        print(json.dumps({"NUDGEFLOW_IMAGE": "image:1"}), file=entry.stdin, flush=True)
        assert entry.wait() == 0
    with shell.inside():
        manifest = Pipeline.load().adopt("ingest", Reply.model_validate_json(reply_path(path).read_bytes()).key)
    assert manifest.image == "image:1"
