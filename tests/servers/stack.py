"""Real servers on loopback: PostgreSQL, SeaweedFS's S3, MLflow and Prefect, and workers."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from loopback import HOST, free_ports
from shell import Shell

PATIENCE_SECONDS = 1200
CLOUD = ("AWS_", "MLFLOW_TRACKING_", "PREFECT_API_", "NUDGEFLOW_", "HF_TOKEN")


def isolated_shell(root):
    """One that has none of the user's credentials, endpoints or Prefect profiles."""
    shell = Shell(root)
    shell.environment = {name: value for name, value in shell.environment.items() if not name.startswith(CLOUD)} | {
        "AWS_CONFIG_FILE": str(root.parent / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(root.parent / "absent"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "PREFECT_HOME": str(root.parent / "prefect-home"),
        "PREFECT_WORKER_QUERY_SECONDS": "3",
        "no_proxy": HOST,
    }
    for role in ("AUTHOR", "COMMITTER"):
        shell.environment |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@localhost"}
    return shell


def wait_for(find, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(1)
    return found


def kill_tree(process):
    """As a lost machine would: nothing gets the chance to tidy up."""
    with suppress(psutil.NoSuchProcess):
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    action(member)
    process.wait()


class PrefectApi:
    def __init__(self, url):
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=120)

    def get(self, path):
        return self._request("GET", path)

    def post(self, path, **body):
        return self._request("POST", path, json=body)

    def _request(self, method, path, **options):
        def answered():  # Prefect says 503 while its SQLite is busy
            return (response := self.http.request(method, path, **options)).status_code != 503 and response

        response = wait_for(answered, f"Prefect to answer {path}").raise_for_status()
        return response.json() if response.content else None

    def runs(self, flow, *states):
        filters = {"flow_runs": {"state": {"name": {"any_": states}}}} if states else {}
        return self.post("/flow_runs/filter", flows={"name": {"any_": [flow]}}, sort="START_TIME_ASC", **filters)

    def logs(self, run):
        lines = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}}, sort="TIMESTAMP_ASC")
        return "\n".join(line["message"] for line in lines)

    @property
    def deployment(self):
        return self.get("/deployments/name/scheduled-retrain/nudgeflow")

    def first_scheduled_run(self):
        def started():
            return [run for run in self.runs("scheduled-retrain") if run["start_time"]]

        return wait_for(started, "the schedule to fire")[0]

    def pause_schedule(self):
        self.post(f"/deployments/{self.deployment['id']}/pause_deployment")
        wait_for(lambda: not self.runs("scheduled-retrain", "Pending", "Submitting"), "runs that were on their way")

    def trigger(self):
        return self.post(f"/deployments/{self.deployment['id']}/create_flow_run")

    def ended(self, run):
        def final():
            now = self.get(f"/flow_runs/{run['id']}")
            return now if now["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") else None

        return wait_for(final, f"the run {run['name']}")


class Stack:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.database = Path(tempfile.mkdtemp(prefix="nudgeflow-postgres-"))  # pytest's folders admit no other user
        self.postgres_port, self.mlflow_port, self.prefect_port, self.s3_port, *self.weed_ports = free_ports(11)
        self.variables = {
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.s3_port}",
            "MLFLOW_TRACKING_URI": f"http://{HOST}:{self.mlflow_port}",
            "PREFECT_API_URL": f"http://{HOST}:{self.prefect_port}/api",
        }
        self.prefect = PrefectApi(self.variables["PREFECT_API_URL"])

    def shell(self, name):
        """In a folder of its own, which stands for another machine."""
        (self.folder / name).mkdir(exist_ok=True)
        shell = isolated_shell(self.folder / name)
        shell.environment |= self.variables
        return shell

    def launch(self, name, *command, variables=None, **options):
        shell = self.shell(name)
        options = {
            "cwd": shell.root,
            "env": shell.environment | {"TMPDIR": str(shell.root)} | (variables or {}),
        } | options
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)

    def worker(self, name, pool, kind="process", **variables):
        self.launch(name, "prefect", "worker", "start", "--pool", pool, "--type", kind, variables=variables)

    def kill(self, name):
        kill_tree(self.processes.pop(name))

    def up(self):
        self._start_postgres()
        self._start_s3()
        self.launch("prefect", "prefect", "server", "start", "--no-ui", "--host", HOST, "--port", self.prefect_port)
        self._wait_until_up("s3", f"{self.variables['AWS_ENDPOINT_URL']}/healthz")
        self.s3.mkdir("nudgeflow")
        self.launch(
            "mlflow",
            *("mlflow", "server", "--host", HOST, "--port", self.mlflow_port, "--workers", 1),
            *("--backend-store-uri", f"postgresql+psycopg2://mlflow@{HOST}:{self.postgres_port}/postgres"),
            *("--artifacts-destination", "s3://nudgeflow/mlflow"),
            variables={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        )
        self._wait_until_up("prefect", f"{self.variables['PREFECT_API_URL']}/health")
        self._wait_until_up("mlflow", f"{self.variables['MLFLOW_TRACKING_URI']}/health")

    def down(self):
        if postgres := self.processes.pop("postgres", None):
            postgres.send_signal(signal.SIGQUIT)  # a kill would leave its shared memory behind
            postgres.wait()
        for name in list(self.processes):
            self.kill(name)
        shutil.rmtree(self.database)

    @property
    def s3(self):
        from s3fs import S3FileSystem

        return S3FileSystem(
            key=self.variables["AWS_ACCESS_KEY_ID"],
            secret=self.variables["AWS_SECRET_ACCESS_KEY"],
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            use_listings_cache=False,
        )

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(self.variables["MLFLOW_TRACKING_URI"], self.variables["MLFLOW_TRACKING_URI"])

    def _start_postgres(self):
        options = {"cwd": self.database}
        if os.getuid() == 0:  # which PostgreSQL refuses to be
            shutil.chown(self.database, "nobody")
            options |= {"user": "nobody", "extra_groups": []}
        initdb = ["initdb", "--pgdata", self.database, "--username", "mlflow", "--auth", "trust", "--no-sync"]
        subprocess.run([*initdb, "--encoding", "UTF8", "--no-locale"], check=True, stdout=subprocess.DEVNULL, **options)
        listen = ("-h", HOST, "-p", self.postgres_port, "-k", "")
        self.launch("postgres", "postgres", "-D", self.database, "-F", *listen, **options)

    def _start_s3(self):
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        ports = [f"-{name}={port}" for name, port in zip([*names, "s3.port.grpc"], self.weed_ports, strict=True)]
        self.launch(
            "s3",
            *("weed", "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", *ports),
            *("-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0"),
            *("-s3", f"-s3.port={self.s3_port}", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
        )

    def _wait_until_up(self, name, url):
        def answers():
            assert self.processes[name].poll() is None, (self.folder / f"{name}.log").read_text()
            with suppress(httpx.HTTPError):
                return httpx.get(url, trust_env=False).is_success

        wait_for(answers, name)
