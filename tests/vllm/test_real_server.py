"""Against a real vLLM. Starting one is slow, so most tests share a server, which its last user kills."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import sums
import torch
from safetensors.torch import load_file
from sums import LetterGrader

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.forms import Form
from nudgeflow.config.loading import read_params, recipe_file
from nudgeflow.config.model import ComputeSettings, EngineSettings, LoraSettings, ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.training import Phase
from nudgeflow.envs.opening import open_task
from nudgeflow.errors import FatalError, InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.tiny import tiny_model
from nudgeflow.problem import Problem
from nudgeflow.sampling import Request, open_engine
from nudgeflow.sampling.grammars import with_grammars
from nudgeflow.sampling.offline import EngineKeeper
from nudgeflow.sampling.vllm.client import VllmError
from nudgeflow.sampling.vllm.engine import VllmEngine
from nudgeflow.system.files import read_json_lines
from nudgeflow.training import Job, PhaseInputs, train_rl

pytestmark = pytest.mark.slow

TINY = ModelSettings(name="builtin:tiny")
PROBLEMS = [Problem(f"p{n}", f"{n}+2", answer=str(n + 2), solution=f"{n}+2={n + 2}\n#### {n + 2}") for n in range(1, 8)]
LONG_PROMPT = tuple(2 + index * 7 % 250 for index in range(300))  # fills whole blocks of the prefix cache
SMALL_GAP = 1e-3

HOLD_A_SERVER = """
import json, sys
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.vllm.server import VllmServer

compute = ComputeSettings.model_validate_json(sys.argv[1])
server = VllmServer(ModelSettings(name="builtin:tiny"), compute.engine, pick_hardware(compute))
server.wait_until_ready()
print(json.dumps({"url": server.client.url, "key": server.api_key, "scratch": str(server.scratch)}), flush=True)
sys.stdin.read()
"""


class Weights:
    """The tiny model, moved by seeded noise."""

    def __init__(self, seed, noise=0.05):
        self.model, generator = tiny_model().requires_grad_(False), torch.Generator().manual_seed(seed)
        for parameter in self.model.parameters():
            parameter += noise * torch.randn(parameter.shape, generator=generator)

    def save(self, folder, for_sampling=False):
        self.model.save_pretrained(folder)

    def logprobs(self, request, completion, temperature):
        context = [*request.prompt, *request.prefix]
        logits = self.model(torch.tensor([context + completion.tokens])).logits[0, len(context) - 1 : -1]
        return (logits / temperature).log_softmax(-1)[range(len(logits)), completion.tokens].tolist()


def train(compute, folder, model=TINY, after_step=lambda step, metrics: None, **settings):
    sizes = {"steps": 4, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 24}
    method = {"method": "mintrl", "explore": {"chunk_tokens": 12, "reviews": 3}}
    phase = Phase.model_validate(method | sizes | {"learning_rate": 0.01, "temperature": 0.7} | settings)
    history = {}

    def report(step, steps, metrics):
        history[step] = metrics
        after_step(step, metrics)

    job = Job(model=model, output=folder, compute=compute, checkpoints=folder / "checkpoints", report=report)
    return train_rl(job, phase, PROBLEMS, LetterGrader()), history


def survivors(processes, seconds=0):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return list(filter(alive, processes))


@pytest.fixture(scope="module")
def server(owned):
    """Held by a process of its own, which looks like a rank of torchrun and can be killed like a stage."""
    command = [sys.executable, "-c", HOLD_A_SERVER, owned.model_dump_json()]
    environment = os.environ | {"RANK": "3", "WORLD_SIZE": "4", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as owner:
        yield SimpleNamespace(owner=owner, **json.loads(owner.stdout.readline()))


@pytest.fixture
def remote(server, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    engine = EngineSettings(url=f"{server.url}/v1", weights_folder=str(tmp_path / "weights"), timeout_seconds=120)
    return ComputeSettings(device="cpu", precision="float32", engine=engine)


@pytest.fixture
def engine(remote):
    with closing(open_engine(TINY, remote, frozenset({0}))) as engine:
        yield engine


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.6])
def test_logprobs_are_the_trainers_at_any_temperature(engine, temperature):
    weights = Weights(1)
    engine.load_weights(weights)
    requests = [Request((5, 6, 7), 12, seed, prefix=(9,) * seed) for seed in range(6)]
    for request, done in zip(requests, engine.generate(requests, temperature), strict=True):
        assert done.logprobs == pytest.approx(weights.logprobs(request, done, temperature), abs=SMALL_GAP)


def test_a_cached_prefix_does_not_outlive_its_weights(engine, tmp_path):
    request = Request(LONG_PROMPT, 6, seed=1)
    for weights in (Weights(2), Weights(3)):
        engine.load_weights(weights)
        [done] = engine.generate([request], 1.0)
        assert done.logprobs == pytest.approx(weights.logprobs(request, done, 1.0), abs=SMALL_GAP)
    assert not list((tmp_path / "weights").iterdir())


def test_a_request_samples_by_its_own_seed(engine):
    requests = [Request((5, 6, 7), 8, 2**62 - seed) for seed in range(4)]
    together = [tuple(done.tokens) for done in engine.generate(requests, 1.0)]
    assert len(set(together)) == 4
    assert tuple(engine.generate(requests[2:3], 1.0)[0].tokens) == together[2]


def test_only_our_stop_ids_end_a_response_and_are_part_of_it(remote):
    stop_ids = frozenset(range(100, 110))  # not the model's own, which is 0
    with closing(open_engine(TINY, remote, stop_ids)) as engine:
        engine.load_weights(Weights(1))
        completions = engine.generate([Request((5, 6), 30, seed) for seed in range(64)], 2.0)
    assert {done.finished for done in completions} == {True, False}
    assert any(0 in done.tokens[:-1] for done in completions)
    for done in completions:
        assert not stop_ids & set(done.tokens[:-1])
        assert done.tokens[-1] in stop_ids if done.finished else len(done.tokens) == 30


def test_greedy_decoding_matches_the_builtin_engine(engine):
    weights, requests = Weights(4), [Request((5, 6, 7), 8, 0), Request((9,), 8, 0, prefix=(30, 31))]
    weights.weights = lambda: weights.model.state_dict().items()
    with closing(open_engine(TINY, ComputeSettings(device="cpu", precision="float32"), engine.stop_ids)) as builtin:
        results = []
        for each in (engine, builtin):
            each.load_weights(weights)
            results.append([done.tokens for done in each.generate(requests, 0)])
    assert results[0] == results[1]


def test_held_answers_and_their_probabilities_match_the_builtin_engines(engine):
    chat, labels = Chat(TINY), ["card", "card_arrival", "cash", "é", *(f"{n}x" for n in range(1000))]
    fields = {"a": {"type": "boolean"}, "b": {"type": "string", "maxLength": 3}}
    schema = {"type": "object", "properties": fields, "required": ["a", "b"], "additionalProperties": False}
    forms = [Form(choices=labels), Form(choices=labels[:2]), Form(json_schema=schema)]
    grammars = [with_grammars(form, chat).grammars[0] for form in forms]
    requests = [Request((40 + n, 60 + 3 * n, 1), 40, n, grammar=each) for each in grammars for n in range(4)]
    engine.load_weights(Weights(0, noise=0))
    with closing(open_engine(TINY, sums.EXACT, chat.stop_ids)) as builtin:
        for theirs, ours in zip(engine.generate(requests, 0), builtin.generate(requests, 0), strict=True):
            assert (theirs.tokens, theirs.finished) == (ours.tokens, ours.finished)
            assert theirs.logprobs == pytest.approx(ours.logprobs, abs=SMALL_GAP)
    assert {chat.text(each.tokens) for each in engine.generate(requests[:8], 1.0)} <= set(labels)


def test_only_a_server_that_shares_the_gpu_sleeps_and_it_wakes_when_used(engine):
    def sleeping():
        return engine.client.http.get("/is_sleeping").json()["is_sleeping"]

    engine.release_memory()
    assert not sleeping()
    engine.shares_gpu = True  # on a CPU, vLLM frees no memory but does stop answering
    for use in (lambda: engine.load_weights(Weights(1)), lambda: engine.generate([Request((5,), 2, 0)], 1.0)):
        engine.release_memory()
        assert sleeping()
        use()
        assert not sleeping()


def test_bad_requests_are_input_errors(engine, remote, monkeypatch):
    with pytest.raises(InputError, match="max-model-len"):
        engine.generate([Request((5,) * 9000, 4, 0)], 1.0)
    with pytest.raises(InputError, match=r"temperature 0\.001"):
        engine.generate([Request((5,), 4, 0)], 0.001)
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(InputError, match="VLLM_API_KEY"):
        open_engine(TINY, remote, frozenset({0}))


@pytest.mark.service
@pytest.mark.parametrize("lora", [None, LoraSettings(rank=4)], ids=["full", "lora"])
def test_interventions_train_through_vllm_and_the_gap_stays_small(remote, tmp_path, lora):
    totals, history = train(remote, tmp_path, model=TINY.model_copy(update={"lora": lora}))
    assert totals["interventions"] > 0
    assert totals["updates"] == 4
    assert all(0 < metrics["sampler_gap"] < SMALL_GAP for metrics in history.values())
    name = "model.layers.0.mlp.up_proj.weight"
    moved = load_file(tmp_path / "model/model.safetensors")[name] - tiny_model().state_dict()[name]
    assert moved.abs().max() > 0.01


def test_one_step_of_staleness_samples_ahead(remote, tmp_path):
    totals, history = train(remote, tmp_path, max_staleness=1, learning_rate=1e-4)
    versions = [row["policy_version"] for row in read_json_lines(tmp_path / "rollouts.jsonl")]
    assert (totals["updates"], versions[::4]) == (4, [0, 0, 1, 2])
    assert history[1]["sampler_gap"] < SMALL_GAP < history[3]["sampler_gap"]


def test_a_model_is_scored_at_the_url_only_in_the_servers_own_precision(remote, tmp_path, caplog):
    weights, request = Weights(5), Request((5, 6, 7), 6, 1)
    weights.save(tmp_path / "model")
    model = ModelSettings(name=str(tmp_path / "model"))
    with closing(EngineKeeper(whole_card=True, served=TINY)) as keeper:
        engine = keeper.engine(model, remote, frozenset({0}))
        assert isinstance(engine, VllmEngine) and keeper.engine(model, remote, frozenset({0})) is engine
        [done] = engine.generate([request], 1.0)
        assert done.logprobs == pytest.approx(weights.logprobs(request, done, 1.0), abs=SMALL_GAP)
        other = keeper.engine(model, remote.model_copy(update={"precision": "bfloat16"}), frozenset({0}))
        assert not isinstance(other, VllmEngine) and "scored here" in caplog.text


def test_episodes_with_a_tool_and_a_judge_train_through_vllm(remote, tmp_path):
    explore, log = {"judge": "tooling:Overruling", "correction_tokens": 100}, []
    phase = sums.phase("mintrl", 2, prompts_per_step=1, max_new_tokens=100, truncated="grade", explore=explore)
    model = ModelSettings(**read_params(recipe_file("tools"))["model"])
    with open_task(ToolsEnvironment(tools="calculator", max_turns=2), RewardSettings()) as task:
        job = replace(sums.job(tmp_path, log, model), compute=remote)
        train_rl(job, phase, PROBLEMS, None, PhaseInputs(env=task.envs(LetterGrader(), False)))
    assert all(step["turns"] == 1.5 and 0 < step["sampler_gap"] < SMALL_GAP for step in log)


def test_a_withheld_sync_stops_the_stage(remote, tmp_path, monkeypatch):
    def withhold(step, metrics):
        assert metrics["sampler_gap"] < SMALL_GAP
        monkeypatch.setattr(VllmEngine, "load_weights", lambda self, policy: None)

    with pytest.raises(FatalError, match=r"At step 2.*stale"):
        train(remote, tmp_path, after_step=withhold)


def test_two_ranks_share_a_server(remote, tmp_path, server):
    def reloads():
        return Path(server.scratch, "log").read_text().count("Resetting prefix cache")

    before = reloads()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([*torchrun, __file__, remote.model_dump_json(), tmp_path], check=True, timeout=900, env=environment)
    gaps = json.loads((tmp_path / "gaps.json").read_text())
    assert len(gaps) == reloads() - before == 4
    assert all(0 < gap < SMALL_GAP for gap in gaps)


def test_the_server_keeps_to_loopback_and_dies_with_a_killed_stage(server):
    processes = psutil.Process(server.owner.pid).children(recursive=True)
    listening = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    os.killpg(server.owner.pid, signal.SIGKILL)
    assert not survivors(processes, seconds=60)
    assert not Path(server.scratch).exists()


def test_a_killed_engine_fails_the_attempt_and_a_retry_resumes(owned, tmp_path):
    bystanders, started = set(psutil.Process().children(recursive=True)), set()

    def note_processes(step, metrics):
        started.update(set(psutil.Process().children(recursive=True)) - bystanders)

    def kill_the_engine(step, metrics):
        note_processes(step, metrics)
        if step == 2:
            next(process for process in started if "EngineCor" in process.name()).kill()

    with pytest.raises(VllmError, match="Its log ends") as failure:
        train(owned, tmp_path, after_step=kill_the_engine)
    assert "within" not in str(failure.value).splitlines()[0]  # noticed, not waited out
    assert not survivors(started)

    totals, history = train(owned, tmp_path, after_step=note_processes)
    assert list(history) == [3, 4]
    assert totals["updates"] == 4
    assert all(0 < metrics["sampler_gap"] < SMALL_GAP for metrics in history.values())
    assert not survivors(started)


if __name__ == "__main__":  # a rank of test_two_ranks_share_a_server
    output = Path(sys.argv[2])
    if steps := train(ComputeSettings.model_validate_json(sys.argv[1]), output)[1]:
        (output / "gaps.json").write_text(json.dumps([metrics["sampler_gap"] for metrics in steps.values()]))
