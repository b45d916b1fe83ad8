"""A workspace whose commands and stages run in the test's own process, which has paid for its imports already.

Use `Shell` where the flow, or a process of its own, is the subject of the test.
"""

import os
import signal
import sys
import time
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

from shell import Shell

from nudgeflow.cli import main
from nudgeflow.cli.run import with_inputs
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.summary import cached_outcome, cached_summary, summarise_run

# Prefect reads its address once, on import, so these get a process of their own.
USING_PREFECT = {"run", "compare", "deploy", "serve", "worker", "doctor", "ui"}


class InProcess(Shell):
    """A `Shell` that starts a process only for other programs, for commands that use Prefect, and in `start`."""

    @classmethod
    def init(cls, root, recipe="smoke"):
        root.mkdir(parents=True, exist_ok=True)
        shell = cls(root)
        shell("nudgeflow", "init", ".", "--recipe", recipe)
        return shell

    def __call__(self, *command, status=0):
        program, *arguments = map(str, command)
        if program != "nudgeflow" or (arguments[0] in USING_PREFECT and "--dry-run" not in arguments):
            return super().__call__(*command, status=status)
        with self.inside(), redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
            returned = main(arguments)
        assert returned == status, stdout.getvalue() + stderr.getvalue()
        return CompletedProcess(command, status, stdout.getvalue(), stderr.getvalue())

    def run(self, *overrides):
        """What `nudgeflow run --json --set ...` prints. There is no flow, so a stage's error is raised at once."""
        from nudgeflow.pipeline.runs import pipeline_run

        with self.inside():
            pipeline = with_inputs(Pipeline.load(overrides))
            if summary := cached_summary(pipeline):
                return summary
            with pipeline_run(pipeline, "in-process", "no-flow") as run:
                outcomes = [_update(pipeline, stage, run) for stage in pipeline.stages]
            return summarise_run(pipeline, outcomes, run.id)

    def run_until(self, name, *overrides):
        """Runs the stages up to the named one, and returns the pipeline: see its `finished` and `folder`."""
        from nudgeflow.pipeline.runner import execute_stage

        with self.inside():
            pipeline = with_inputs(Pipeline.load(overrides))
            last = pipeline.stage(name)
            for stage in [*pipeline.before(last), last]:
                execute_stage(pipeline, stage, {})
            return pipeline

    @contextmanager
    def inside(self):
        """Takes on the workspace's folder and environment. Afterwards its plugins are forgotten."""
        on_terminate = signal.getsignal(signal.SIGTERM)
        with (
            chdir(self.root),
            patch.dict(os.environ, self.environment, clear=True),
            patch.object(sys, "path", list(sys.path)),
            warnings.catch_warnings(),
        ):
            try:
                yield
            finally:
                signal.signal(signal.SIGTERM, on_terminate)
                _forget_modules_in(self.root)


def _update(pipeline, stage, run):
    from nudgeflow.pipeline.runner import execute_stage

    outcome, started = cached_outcome(stage.name), time.monotonic()
    if not pipeline.find(stage):
        run.deliver()
        execute_stage(pipeline, stage, run.child_tags)
        outcome |= {"status": "ran", "attempts": 1, "seconds": round(time.monotonic() - started, 2)}
    run.include(pipeline.finished[stage.name])
    return outcome


def _forget_modules_in(root: Path):
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would make it import something.
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{root}{os.sep}"):
            del sys.modules[name]
    sys.path_importer_cache.pop(str(root), None)
