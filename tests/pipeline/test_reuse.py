"""What a finished run keeps when limits, comments and libraries change."""

import shutil
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from inprocess import InProcess

from nudgeflow.errors import InputError
from nudgeflow.executors.base import Attempt
from nudgeflow.executors.pool.job import JOB, JobSpec, pack, unpack
from nudgeflow.executors.pool.storage import Storage
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import StageRequest
from nudgeflow.pipeline.runner import execute_stage
from nudgeflow.pipeline.summary import cached_summary
from nudgeflow.system.files import digest_file, write_text
from nudgeflow.workspace.repository import Workspace

PARAMS = """
model: {name: "builtin:tiny"}
compute: {threads: 1}
sample_data: {style: sums, rows: 100}
data: {train: sample}
rewards: {graders: {sample: "mine:grade"}, workers: 1}
sft: {max_rows: 8}
rl: {phases: [{method: grpo, steps: 1, prompts_per_step: 1, group_size: 2, max_new_tokens: 4}]}
evaluation: {max_new_tokens: 4, max_problems: 4}
"""
GRADER = "from marks import FULL\n\ndef grade(problem, response):\n    return FULL\n"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = InProcess.init(tmp_path_factory.mktemp("reuse"))
    for name, text in {"params.yaml": PARAMS, "mine.py": GRADER, "marks.py": "FULL = 1\n"}.items():
        (shell.root / name).write_text(text)
    with (shell.root / "data/sample/problems.jsonl").open("w") as rows:
        rows.writelines(f'{{"question": "{n}+1", "answer": "#### {n + 1}"}}\n' for n in range(100))
        rows.write('{"question": "No answer?", "answer": ""}\n')
    shell.first = shell.run()
    return shell


def stale(shell, *overrides):
    """The stages that would run for a reason of their own, with that reason."""
    steps = shell.json("run", "--dry-run", *(f"--set={each}" for each in overrides))["stages"]
    return {step["name"]: step["reason"] for step in steps if step["reason"] and "follows" not in step["reason"]}


@contextmanager
def installed(folder, library):
    """As far as the packages' records go, another version of the library."""
    write_text(folder / f"{library}-99.dist-info" / "METADATA", f"Name: {library}\nVersion: 99\n")
    with patch.object(sys, "path", [str(folder), *sys.path]):
        yield


def test_the_remedies_for_memory_and_for_tripped_limits_repeat_nothing(shell):
    memory = "compute={token_budget: 64, activation_checkpointing: true, processes: 2, engine: {memory_share: 0.1}}"
    limits = ["rewards.max_error_rate=0.5", "rl.max_sampler_gap=1", "data.max_rejected_share=0.5"]
    again = shell.run(memory, *limits, "data.sources.sample.max_row_mb=99", "rl.log_update_norm=true")
    assert {stage["status"] for stage in again["stages"]} == {"cached"}
    assert again["model"] == shell.first["model"]
    assert any("no model can be promoted" in note for note in again["notes"])


def test_a_lower_limit_is_checked_again_without_training(shell):
    with pytest.raises(InputError, match="rows are faulty"):
        shell.run("data.max_rejected_share=0")
    again = shell.run("rewards.max_error_rate=0")
    assert [stage["name"] for stage in again["stages"] if stage["status"] == "ran"] == [
        "validate",
        "export",
        "evaluate",
    ]
    assert again["model"] == shell.first["model"]


def test_a_comment_in_a_grader_repeats_nothing_and_the_lineage_has_its_file(shell):
    lineage = shell.json("lineage", "nudgeflow@1")
    assert lineage["plugins"] == {"mine:grade": digest_file(shell.root / "mine.py")}
    assert lineage["plugin_modules"] == {"marks": digest_file(shell.root / "marks.py")}
    (shell.root / "mine.py").write_text(f"# Everyone passes.\n{GRADER}")
    assert stale(shell) == {}


@pytest.mark.parametrize(("library", "first"), [("torch", "sft"), ("tokenizers", "prepare"), ("sympy", "validate")])
def test_another_version_of_a_library_repeats_the_stages_that_use_it(shell, tmp_path, library, first):
    with installed(tmp_path, library):
        assert next(iter(stale(shell).items())) == (first, f"changed: the version of {library}")


def test_the_tracker_s_version_repeats_nothing(shell, tmp_path):
    with installed(tmp_path, "mlflow"):
        assert stale(shell) == {}


@pytest.mark.parametrize(("name", "grades"), [("sft", False), ("rl:grpo", True)])
def test_a_worker_gets_the_modules_it_needs_and_keys_by_its_own_libraries(shell, tmp_path, name, grades):
    storage = Storage((tmp_path / "store").as_uri())
    flow = shell.run_until("sft", "executor.kind=pool")
    with shell.inside():
        request, stage = tmp_path / "request.json", flow.stage(name)
        request.write_text(StageRequest(params=flow.params, finished={}, tags={}).model_dump_json())
        pack(Attempt(flow, stage, request), flow.key_inputs(stage), storage, "attempt")
    job, worker = JobSpec.model_validate(storage.read(f"attempt/{JOB}")), InProcess(tmp_path / "worker")
    worker.root.mkdir()
    with worker.inside(), installed(tmp_path, "torch"):
        theirs = unpack(job, storage, Workspace(worker.root))
        for manifest in job.inputs:
            theirs.adopt(manifest.stage, manifest.key)
        assert job.key_inputs == theirs.key_inputs(stage, here=True)
    assert job.key_inputs["libraries"]["torch"] == "99"
    assert (worker.root / "marks.py").exists() == grades


def test_what_ran_with_an_image_s_own_libraries_is_found_again(shell, tmp_path):
    overrides = ["executor.kind=docker", "executor.gpu.image=trainer:1", "seed=1"]
    with shell.inside():
        flow = Pipeline.load(overrides)
        for stage in flow.stages:
            if not flow.find(stage):
                with installed(tmp_path, "torch"):
                    container = Pipeline.load(overrides)
                    for name, manifest in flow.finished.items():
                        container.adopt(name, manifest.key)
                    key = execute_stage(container, stage, {}).key
                if stage.name == "evaluate":
                    shutil.rmtree(flow.workspace.state("pins"))  # a worker's stay on its own disk
                flow.adopt(stage.name, key)
        assert flow.finished["sft"].key_inputs["libraries"]["torch"] == "99"
        assert cached_summary(Pipeline.load(overrides))["model"] == flow.finished["register"].result
    assert stale(shell, *overrides, "executor.gpu.image=trainer:2") == {"sft": "changed: the version of torch"}
