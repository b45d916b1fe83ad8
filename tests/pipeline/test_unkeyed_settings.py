"""A setting that is not in a stage's key leaves its weights and its checkpoints alone."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from every_setting import KEYED, OUTSIDE_KEYS, RUBRIC, changes, names, recipes
from inprocess import InProcess
from loopback import HOST
from safetensors.torch import load_file

from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.system.files import write_json


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        reply = json.dumps({"choices": [{"message": {"content": "1"}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class Stopped(Exception):
    pass


class Training:
    """A workspace in which `sft` and a phase have run unbroken, and have also been stopped a step before the end."""

    STEPS = {"sft": 12, "rl:mintrl": 2}

    def __init__(self, root, judge_url):
        judge = {"kind": "llm", "url": judge_url, "model": "judge"}
        phase = {"method": "mintrl", "steps": 2, "explore": {"judge": judge, "reviews": 1, "correction_tokens": 4}}
        self.params = {
            "model": {"name": "builtin:tiny"},
            "compute": {"device": "cpu", "precision": "float32", "threads": 1, "checkpoint_seconds": 0},
            "sample_data": {"style": "sums", "rows": 100},
            "data": {"sources": {"sample": {}}},
            "rewards": {"rubric": RUBRIC},
            "retention": {},
            "distil": {"model": "teacher", "url": judge_url},
            "sft": {"learning_rate": 5e-3, "max_rows": 48, "batch_size": 4},
            # The penalty for length tells the rollouts apart, though none is right.
            "rl": {"learning_rate": 1e-4, "prompts_per_step": 2, "group_size": 4, "phases": [phase]}
            | {"max_new_tokens": 20, "overlong_share": 1},
        }
        self.shell = InProcess.init(root)
        self.shell.environment["JUDGE_KEY"] = "unused"
        write_json(root / "params.yaml", self.params)
        self.pipeline = self.shell.run_until("rl:mintrl")
        for name, steps in self.STEPS.items():
            with pytest.raises(Stopped):
                self.train(self.params, name, stop_at=steps)
            shutil.move(self.entry(name).work / "checkpoints", root / f"stopped {name}")

    def entry(self, name):
        return CacheEntry(self.pipeline.workspace, name, "trial")

    def train(self, params, name, resume=False, stop_at=None):
        """Runs the stage under its unchanged key, and returns the steps that it took."""
        steps, entry = [], self.entry(name)

        def record(metrics, step):
            if step == stop_at:
                raise Stopped
            steps.append(step)

        shutil.rmtree(entry.work, ignore_errors=True)
        if resume:
            shutil.copytree(self.shell.root / f"stopped {name}", entry.work / "checkpoints")
        with self.shell.inside():
            pipeline = Pipeline(self.pipeline.workspace, params)
            pipeline.finished, stage = dict(self.pipeline.finished), pipeline.stage(name)
            key_inputs = pipeline.key_inputs(stage)
            assert pipeline.entry(stage, key_inputs).key == self.pipeline.finished[name].key
            run = SimpleNamespace(log_metrics=record, attach=lambda path: None)
            progress = SimpleNamespace(update=lambda *_: None)
            given = pipeline.workspace, params, pipeline.settings, pipeline.outputs_before(stage)
            import_module(stage.module).run(Context(*given, stage, entry, key_inputs, entry.begin(), run, progress))
        return steps

    def error(self, name):
        """How far the last trial is from the unbroken run, as a share of what one phase moves the weights."""
        folders = (self.pipeline.folder("sft"), self.pipeline.folder("rl:mintrl"))
        before, after, expected, trial = (
            torch.cat([each.flatten() for _, each in sorted(load_file(folder / "model/model.safetensors").items())])
            for folder in (*folders, self.pipeline.folder(name), self.entry(name).output)
        )
        return float((trial - expected).norm() / (after - before).norm())

    def check(self, params, name, from_scratch):
        assert self.train(params, name, resume=True) == [self.STEPS[name]]
        assert self.error(name) < 0.02
        if from_scratch:
            assert len(self.train(params, name)) == self.STEPS[name]
            assert self.error(name) < 0.02


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    threads = torch.get_num_threads()
    with ThreadingHTTPServer((HOST, 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        made = Training(tmp_path_factory.mktemp("settings"), f"http://{HOST}:{server.server_port}/v1")
        made.changes = changes(made.params)
        yield made
        server.shutdown()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name.endswith((".processes", ".threads", ".compile")) else [])
        # tests/vllm trains through a server's URL, and tests/training/test_hosts.py on two hosts.
        for name in sorted(names(OUTSIDE_KEYS) - {"EngineSettings.url", "ComputeSettings.hosts"})
        if "Environment" not in name  # tests/episodes changes their concurrency
    ],
)
def test_a_setting_outside_the_keys_resumes_and_gives_the_same_weights(training, setting):
    params, section = training.changes[setting][-1], setting.partition(".")[0]
    if section == "ComputeSettings":
        training.check(params, "sft", from_scratch=True)
    is_read = section in ("ComputeSettings", "EngineSettings", "RewardSettings", "Phase", "LlmJudgeSettings")
    training.check(params, "rl:mintrl", from_scratch=is_read)


def test_a_setting_of_another_stage_or_method_leaves_a_phase_alone(training):
    before, checked = recipes(training.params), set()
    for setting in sorted(names(KEYED) & set(training.changes)):
        after = recipes(params := training.changes[setting][-1])
        if all(after.get(name) == before[name] for name in ("ingest", "prepare", "distil", "sft", "rl:mintrl")):
            training.check(params, "rl:mintrl", from_scratch=False)
            checked.add(setting)
    assert {"GateSettings.min_gain", "EvaluationSettings.pass_mark", "CriticSettings.clip", "Phase.teacher"} <= checked


def test_the_measure_tells_other_weights_apart(training):
    shutil.rmtree(training.entry("rl:mintrl").work, ignore_errors=True)
    shutil.copytree(training.pipeline.folder("sft"), training.entry("rl:mintrl").output)
    assert training.error("rl:mintrl") == pytest.approx(1)
