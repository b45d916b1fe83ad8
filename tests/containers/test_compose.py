"""infra/compose.yaml as Compose itself reads it. test_stack.py starts it."""

import configparser
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from nudgeflow.config.executor import PoolSettings

INFRA = Path(__file__).parents[2] / "infra"
RUN_ONCE = {"archive", "bucket", "deploy"}


def call(*command):
    return subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True, timeout=120)


def read_env(infra):
    return dict(line.split("=", 1) for line in (infra / ".env").read_text().splitlines())


def set_up(folder):
    infra = shutil.copytree(INFRA, folder / "infra", ignore=shutil.ignore_patterns(".env"))
    workspace = folder / 'Ann\'s "team"'
    workspace.mkdir()
    (workspace / "params.yaml").touch()
    assert call(infra / "write-env", workspace).returncode == 0
    return infra, workspace


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    return set_up(tmp_path_factory.mktemp("stack"))


@pytest.fixture(scope="module")
def config(program, stack):
    command = [program("docker-compose"), "--file", stack[0] / "compose.yaml", "--profile", "*"]
    return lambda *options: call(*command, *options, "config", "--format", "json")


@pytest.fixture(scope="module")
def services(config):
    done = config()
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_every_lasting_service_is_checked_and_restarted(services):
    for name in services.keys() - RUN_ONCE:
        assert services[name]["healthcheck"]["test"], name
        assert services[name]["restart"] == "unless-stopped", name
    waits = {wait["condition"] for service in services.values() for wait in service.get("depends_on", {}).values()}
    assert waits == {"service_healthy", "service_completed_successfully"}


def test_ports_are_on_loopback_and_the_database_has_none(services):
    published = {name: port["host_ip"] for name, service in services.items() for port in service.get("ports", [])}
    assert published == dict.fromkeys(["mlflow", "prefect", "server", "store"], "127.0.0.1")
    assert {name for name in services if "database" in services[name].get("networks", ())} == {
        "postgres",
        "mlflow",
        "prefect",
    }


def test_state_is_on_volumes(services, stack):
    for name in ("postgres", "prefect", "store"):
        assert services[name]["volumes"][0]["type"] == "volume"
    assert [volume["source"] for volume in services["scheduler"]["volumes"]] == [str(stack[1])]


def test_no_password_has_a_default(config, stack, tmp_path):
    values = read_env(stack[0])
    for name in values:
        (tmp_path / "env").write_text("".join(f"{key}={value}\n" for key, value in values.items() if key != name))
        done = config("--env-file", tmp_path / "env")
        assert done.returncode != 0
        assert f"{name} is missing a value: run infra/write-env" in done.stderr


def test_passwords_are_new_private_and_never_replaced(stack, tmp_path):
    infra, workspace = stack
    ours, theirs = read_env(infra), read_env(set_up(tmp_path)[0])
    secrets = [env[name] for env in (ours, theirs) for name in env if not name.startswith("WORKSPACE")]
    assert len(set(secrets)) == len(secrets) == 16
    assert min(map(len, secrets)) >= 32
    assert (infra / ".env").stat().st_mode & 0o777 == 0o600
    assert call(infra / "write-env", workspace).returncode == 2
    assert read_env(infra) == ours


def test_each_server_asks_for_what_the_workers_have(services, stack):
    env = read_env(stack[0])
    prefect, mlflow, store = (services[name]["environment"] for name in ("prefect", "mlflow", "store"))
    assert "--app-name=basic-auth" in services["mlflow"]["command"]
    users = configparser.ConfigParser()
    users.read(INFRA / "mlflow-auth.ini")
    for name in ("deploy", "scheduler", "cpu-worker", "gpu-worker", "no-gpu-worker"):
        client = services[name]["environment"]
        assert client["PREFECT_API_AUTH_STRING"] == prefect["PREFECT_SERVER_API_AUTH_STRING"]
        assert client["PREFECT_API_AUTH_STRING"].endswith(env["PREFECT_PASSWORD"])
        assert client["MLFLOW_TRACKING_USERNAME"] == users["mlflow"]["admin_username"]
        assert client["MLFLOW_TRACKING_PASSWORD"] == mlflow["MLFLOW_AUTH_ADMIN_PASSWORD"] == env["MLFLOW_PASSWORD"]
        assert client["AWS_SECRET_ACCESS_KEY"] == store["AWS_SECRET_ACCESS_KEY"] == env["STORE_SECRET_KEY"]


def test_each_pool_has_a_worker_and_training_has_the_gpus(services):
    assert f"--pool={PoolSettings().cpu}" in services["cpu-worker"]["command"]
    assert f"--pool={PoolSettings().gpu}" in services["gpu-worker"]["command"]
    (devices,) = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert devices["capabilities"] == ["gpu"]
