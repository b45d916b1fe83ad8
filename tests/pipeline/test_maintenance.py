"""doctor, gc, --dry-run and the webhook, on one workspace. The tests run in order."""

import json
import os
import time
from pathlib import Path

import pytest
from loopback import HOST, free_ports, webhook_of
from ruamel.yaml import YAML

from nudgeflow.config.pipeline import NotifySettings
from nudgeflow.pipeline.garbage import RESUMABLE_SECONDS
from nudgeflow.tracking.notify import notify

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def webhook(shell):
    with webhook_of(shell) as messages:
        yield messages


@pytest.fixture(scope="module")
def first(shell):
    yaml = YAML()
    params = yaml.load(shell.root / "params.yaml")
    params["rl"]["phases"] = [{"method": "grpo", "steps": 1}]
    yaml.dump(params, shell.root / "params.yaml")
    assert {step["reason"] for step in plan(shell).values()} == {"has never run"}
    assert not list(shell.root.glob(".nudgeflow/stages/*/*"))
    return shell.run()


def plan(shell, *arguments):
    return {step["name"]: step for step in shell.json("run", "--dry-run", *arguments)["stages"]}


def doctor(shell, *arguments, status=0):
    report = json.loads(shell("nudgeflow", "doctor", "--json", *arguments, status=status).stdout)
    return {check["name"]: check for check in report["checks"]}


def test_the_webhook_hears_of_bad_settings_as_plain_text(shell, first, webhook):
    webhook.clear()
    shell("nudgeflow", "run", "--set", "seed=<!channel>", status=2)
    [message] = webhook
    assert message["event"] == "failed" and "seed" in message["text"] and "&lt;!channel&gt;" in message["text"]


def test_a_broken_webhook_is_retried_and_its_url_stays_secret(shell, webhook, monkeypatch, capsys):
    webhook.clear()
    monkeypatch.setenv("NUDGEFLOW_WEBHOOK_URL", shell.environment["NUDGEFLOW_WEBHOOK_URL"] + "/broken")
    notify(NotifySettings(), "kept", "not asked for", {})
    notify(NotifySettings(), "failed", "asked for", {})
    assert [message["text"] for message in webhook] == ["asked for"] * 3
    said = capsys.readouterr().err
    assert "500" in said and "secret-path" not in said


def test_a_dry_run_says_what_would_run_and_why(shell, first):
    assert {step["status"] for step in plan(shell).values()} == {"cached"}
    steps = plan(shell, "--set", "rl.phases.0.steps=2", "--set", "gate.min_gain=0.5")
    assert steps["sft"]["status"] == "cached"
    assert steps["rl:grpo"] == {"name": "rl:grpo", "status": "would run", "reason": "changed: rl.steps"}
    assert steps["export"]["reason"].startswith("follows rl:grpo")
    assert steps["gate"]["reason"] == "changed: gate.min_gain"


def test_doctor_gives_a_remedy_for_each_fault(shell, first, monkeypatch):
    away = f"http://{HOST}:{free_ports(1)[0]}"
    monkeypatch.setitem(shell.environment, "MLFLOW_TRACKING_URI", away.replace("//", "//ann:hunter2@"))
    monkeypatch.setitem(shell.environment, "PREFECT_API_URL", f"{away}/api")
    checks = doctor(shell, "--set", f"compute.engine.url={away}", "--set", "rewards.code.sandbox=none", status=1)
    remedies = {"mlflow": "MLFLOW_TRACKING_URI", "prefect": "PREFECT_API_URL", "engine": "compute.engine.url"}
    for name, remedy in remedies.items():
        assert checks[name]["status"] == "failed" and remedy in checks[name]["message"]
    assert (checks["sandbox"]["status"], checks["disk"]["status"]) == ("warning", "ok")
    assert checks["dvc-remote"]["status"] == "warning" and "dvc remote add" in checks["dvc-remote"]["message"]
    assert "hunter2" not in json.dumps(checks)


def test_doctor_passes_a_sound_workspace(shell, first, tmp_path_factory):
    shell("dvc", "remote", "add", "--default", "--local", "store", str(tmp_path_factory.mktemp("remote")))
    shell("dvc", "push", "data/sample.dvc")
    checks = doctor(shell, "--set", "compute.device=cpu", "--gpu")
    assert "a resume and RL work" in checks["training"]["message"]
    assert {
        name: check["status"] for name, check in checks.items() if name != "sandbox" and check["status"] != "ok"
    } == {}


def test_gc_removes_only_what_no_version_or_run_needs(shell, first):
    stray = Path(shell("nudgeflow", "stage", "rl:grpo", "--set", "rl.phases.0.steps=2").stdout.strip())
    abandoned, recent = (stray.with_name(f"{name}.work") for name in ("abandoned", "recent"))
    abandoned.mkdir()
    recent.mkdir()
    os.utime(abandoned, (0, time.time() - RESUMABLE_SECONDS - 60))
    garbage = sorted(str(path.relative_to(shell.root)) for path in (stray, abandoned))
    assert shell.json("gc", "--dry-run")["paths"] == garbage and stray.exists()

    # A run that has built on the stray output holds it, for as long as it could be resumed.
    long = ["--set", "rl.phases=[{method: grpo, steps: 2}, {method: nfpo, steps: 9999}]"]
    flow = shell.start("nudgeflow", "run", *long, "--set", "compute.checkpoint_seconds=0")
    try:
        shell.wait_for_checkpoint(flow, "rl:nfpo")
        assert shell.json("gc")["paths"] == [str(abandoned.relative_to(shell.root))]
    finally:
        flow.terminate()
        shell.finish(flow, status=1)
    assert plan(shell, *long)["rl:nfpo"]["reason"] == "resumes from its checkpoint"
    for lease in shell.root.glob(".nudgeflow/leases/*"):
        os.utime(lease, (0, 0))

    # With other settings in params.yaml, only the registry speaks for the first run's outputs.
    params = shell.root / "params.yaml"
    params.write_text(params.read_text().replace("seed: 0", "seed: 1"))
    old_answers, *answers = shell.root.glob(".nudgeflow/answers/*")
    os.utime(old_answers, (0, 0))
    assert {shell.root / path for path in shell.json("gc")["paths"]} == {stray, old_answers}
    assert answers and all(path.exists() for path in answers)
    assert not stray.exists() and recent.exists()
    assert all(Path(stage["path"]).is_dir() for stage in first["stages"])
