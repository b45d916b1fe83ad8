"""Canary values go in through the settings and the environment, and must come out nowhere."""

import json
import logging
import socket
import time

import pytest
import torch

from nudgeflow.comparison.trials import StudyPlan
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.loading import load_model
from nudgeflow.models.tiny import tiny_model
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.request import SECRETS_VARIABLE, StageRequest, secret_environment, secret_sections
from nudgeflow.pipeline.runner import execute_stage
from nudgeflow.redaction import holds_secret, public, redact, without_credentials
from nudgeflow.rewards.reward_model import Classifier

CANARY = "canary5ecret"


def leaks(root):
    return [str(path) for path in root.rglob("*") if path.is_file() and CANARY.encode() in path.read_bytes()]


@pytest.fixture
def dead_address():
    """A port of ours on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    "value",
    [
        f"https://me:{CANARY}@host/path",
        f"https://{CANARY}@host/path",
        f"postgresql://me:p@{CANARY}@host/db",
        f"https://host/file?version=2&access_token={CANARY}",
        f"https://host/file?X-Amz-Signature={CANARY}&part=1",
        ["--api-key", CANARY],
        [f"--hf-token={CANARY}"],
        {"options": {"openai_api_key": f'a"{CANARY}', "password": CANARY}},
        {"headers": {"Authorization": f"Bearer {CANARY}"}},
    ],
)
def test_credentials_are_taken_out(value):
    assert CANARY not in json.dumps(public(value))


def test_what_is_no_secret_is_left_alone():
    settings = {"max_new_tokens": 8, "eos_token": "<end>", "api_key_variable": "KEY", "repo": "ssh://git@host/a?rev=1"}
    assert public(settings) == settings
    assert not holds_secret("rl={max_new_tokens: 8, eos_token: x, api_key_variable: KEY}")


@pytest.mark.parametrize("value", ["{options: {api_key: x}}", "{'password': x}", "[--hf-token, x]"])
def test_a_secret_in_an_overrides_yaml_is_noticed(value):
    assert holds_secret(f"key={value}")


def test_messages_and_logs_hide_the_environments_secrets(monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", CANARY)
    assert without_credentials(CANARY) == CANARY  # or a key would depend on the environment
    assert redact(f"refused {CANARY}") == str(InputError(f"refused {CANARY}")) == "refused ***"
    logging.getLogger("library").error("sent %s", CANARY, exc_info=ValueError(f"bad {CANARY}"))
    assert "sent ***" in caplog.text and "bad ***" in caplog.text and CANARY not in caplog.text


def test_a_stage_gets_its_credentials_from_the_environment_or_refuses(monkeypatch):
    params = {"seed": 1, "data": {"repo": f"https://me:{CANARY}@host"}}
    request = StageRequest(params=public(params), withheld=list(secret_sections(params)), finished={}, tags={})
    monkeypatch.setenv(SECRETS_VARIABLE, secret_environment(params)[SECRETS_VARIABLE])
    assert request.whole_params() == params
    with pytest.raises(InputError, match="under `data` hold a password"):
        request.whole_params()


def test_a_comparison_gets_its_secrets_and_shows_none(monkeypatch):
    from nudgeflow.flows.compare import compare

    monkeypatch.setenv("JUDGE_KEY", CANARY)
    methods = ["grpo", f"judged={{method: mintrl, explore: {{judge: {{url: 'http://judge/{CANARY}/v1'}}}}}}"]
    overrides = ["seed=3", "compute.engine.url=http://me:hunter2@engine"]
    parameters = compare.validate_parameters({"plan": StudyPlan(methods=methods, seeds=[0], overrides=overrides)})
    assert (parameters["plan"].methods, parameters["plan"].overrides) == (methods, overrides)
    for shown in (compare.serialize_parameters(parameters)["plan"], parameters["plan"].model_dump()):  # Prefect, MLflow
        assert (shown["methods"], shown["overrides"]) == (["grpo", "***"], ["seed=3", "***"])


def test_a_failed_download_does_not_repeat_its_url(shell, dead_address, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = {"repo": f"http://me:{CANARY}@{dead_address}/data.git?token={CANARY}", "path": "data", "revision": "v1"}
    pipeline = Pipeline.load(["data.train=far", f"data.sources.far={json.dumps(source)}"])
    with pytest.raises(InputError, match=dead_address) as caught:
        execute_stage(pipeline, pipeline.stage("ingest"), {})
    assert CANARY not in str(caught.value) + json.dumps(pipeline.key_inputs(pipeline.stage("ingest")))
    assert leaks(shell.root) == []


@pytest.mark.slow
def test_a_run_stops_at_a_non_finite_loss_and_has_stored_no_secret(shell, dead_address):
    judge = {"kind": "llm", "model": "m", "url": f"http://{dead_address}/v1?key={CANARY}"}
    shell.environment |= {"HF_TOKEN": CANARY, "MLFLOW_TRACKING_PASSWORD": CANARY}
    settings = [f"--set=rl.phases.1.explore.judge={json.dumps(judge)}", "--set=sft.learning_rate=1.0e+30"]
    flow = shell.start("nudgeflow", "run", *settings)
    while not (beats := list(shell.root.glob(".nudgeflow/tmp/*/heartbeat"))):
        assert flow.poll() is None, flow.communicate()
        time.sleep(0.05)
    request = beats[0].with_name("request.json").read_text()
    done = shell.finish(flow, status=1)
    assert "sft: At step" in done.stderr and "Lower the learning rate" in done.stderr
    assert "attempt 2" not in done.stderr and "Traceback" not in done.stderr
    assert dead_address in request
    assert CANARY not in request + done.stdout + done.stderr
    assert leaks(shell.root) == []  # MLflow's and Prefect's databases included


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_models_pickle_and_code_are_not_run(tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    tiny_model().config.save_pretrained(tmp_path / "pickled")
    torch.save({"weight": Marker(ran)}, tmp_path / "pickled" / "pytorch_model.bin")
    with pytest.raises(Exception, match=r"(?i)weights.only"):
        load_model(ModelSettings(name=str(tmp_path / "pickled")), torch.float32)

    monkeypatch.setattr("builtins.input", lambda *_: "y")  # left to itself, transformers asks
    folder = tmp_path / "coded"
    folder.mkdir()
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification"], "own.Own")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code"):
        load_model(ModelSettings(name=str(folder)), torch.float32)
    with pytest.raises(InputError, match="custom code"):
        Classifier(RewardModelSettings(name=str(folder)))
    assert not ran.exists()
