"""A team on a private network: its repository, its data, and a copy of infra/ to run the stack from."""

import json
import shutil
from contextlib import ExitStack, contextmanager

import boto3
import httpx
import yaml
from containers.machine import ADDRESS, HERE, call, daemon, docker_engine, private_network, require, wait_for
from servers.stack import PrefectApi, isolated_shell

from nudgeflow.data.generator import write_sample_data
from nudgeflow.tracking.registry import FACT

STAND_INS = {"POSTGRES_IMAGE": "stand-in:postgres", "STORE_IMAGE": "stand-in:seaweedfs"}
ORIGIN = f"git://{ADDRESS}/origin.git"
STAGES = ["ingest", "validate", "prepare", "sft", "rl:nfpo", "export", "evaluate", "gate", "register"]


class Team:
    def __init__(self, folder, docker_host):
        self.folder, self.infra = folder, folder / "infra"
        shutil.copytree(HERE.parents[1] / "infra", self.infra, ignore=shutil.ignore_patterns("*.env"))
        (folder / "author").mkdir()
        self.author = isolated_shell(folder / "author")
        self.environment = self.author.environment | STAND_INS | {"DOCKER_HOST": docker_host}

    def __call__(self, *command, check=True):
        return call(*command, check=check, env=self.environment, cwd=self.folder)

    def compose(self, *arguments, check=True):
        return self(self.infra / "compose", *arguments, check=check).stdout.strip()

    def make_workspace(self, **executor):
        """The author's, and a clone of it for the scheduler."""
        author = self.author
        author("nudgeflow", "init", ".", "--recipe", "smoke")
        params = yaml.safe_load((author.root / "params.yaml").read_text())
        params["data"]["train"], params["schedule"] = "mine", {"revision": "origin/main"}
        params["compute"] |= {"device": "cpu", "threads": 1, "checkpoint_seconds": 1}
        params["sft"]["epochs"] = 24  # long enough to be broken into
        params["rl"]["phases"] = [{"method": "nfpo", "steps": 150}]
        params["executor"] = executor | {"pool": {"lost_worker_seconds": 30, **executor.get("pool", {})}}
        (author.root / "params.yaml").write_text(yaml.safe_dump(params))
        author("dvc", "remote", "add", "--default", "store", "s3://nudgeflow/dvc")
        self("git", "init", "--bare", "--initial-branch=main", "origin.git")
        author("git", "remote", "add", "origin", str(self.folder / "origin.git"))
        self._push("Start")
        self("git", "clone", ORIGIN, "workspace")

    def connect(self):
        """Once the stack is up. From now on, a push starts a run."""
        self.secrets = dict(line.split("=", 1) for line in (self.infra / ".env").read_text().splitlines())
        self.variables = {
            "AWS_ACCESS_KEY_ID": self.secrets["STORE_ACCESS_KEY"],
            "AWS_SECRET_ACCESS_KEY": self.secrets["STORE_SECRET_KEY"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
            "PREFECT_API_URL": "http://127.0.0.1:4200/api",
            "PREFECT_API_AUTH_STRING": f"admin:{self.secrets['PREFECT_PASSWORD']}",
        }
        self.author.environment |= self.variables
        self.prefect = PrefectApi(self.variables["PREFECT_API_URL"])
        self.prefect.http.auth = ("admin", self.secrets["PREFECT_PASSWORD"])
        self.s3 = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.secrets["STORE_ACCESS_KEY"],
            aws_secret_access_key=self.secrets["STORE_SECRET_KEY"],
        )
        shutil.copy(self.infra / "post-receive", self.folder / "origin.git/hooks")

    def publish(self, rows):
        """Returns the run that the push starts."""
        before = len(self.prefect.runs("scheduled-retrain", "Running", "Completed", "Failed", "Unchanged"))
        file = self.folder / "problems.jsonl"
        write_sample_data(file, "sums", rows, 0)
        self.author("nudgeflow", "data", "add", "mine", str(file))
        self.author("dvc", "push", "data/mine.dvc")
        self._push("Add problems")
        states = ("Running", "Completed", "Failed", "Unchanged")
        return wait_for(lambda: self.prefect.runs("scheduled-retrain", *states)[before:], "the push to start a run")[0]

    def has_checkpoint(self, stage):
        stored = self.s3.list_objects_v2(Bucket="nudgeflow", Prefix=f"stages/stages/{stage}/").get("Contents", [])
        indexes = [each["Key"] for each in stored if each["Key"].endswith(".work/index.json")]
        return any(b"step-" in self.s3.get_object(Bucket="nudgeflow", Key=key)["Body"].read() for key in indexes)

    def wait_for_checkpoint(self, stage, run):
        def is_stored():
            state = self.prefect.get(f"/flow_runs/{run['id']}")["state"]
            assert state["type"] == "RUNNING", f"{state['message']}\n{self.log()}"
            return self.has_checkpoint(stage)

        wait_for(is_stored, f"a checkpoint of {stage}", 1200)

    def log(self):
        return "\n".join(map(self.prefect.logs, self.prefect.runs("retrain")))

    def unbroken_weights(self):
        """Of the same data and settings, in plain processes."""
        for stage in STAGES[:5]:
            self.author("nudgeflow", "stage", stage)
        folder = self.author("nudgeflow", "stage", "export").stdout.strip()
        return json.loads((self.author.root / folder / "manifest.json").read_text())["result"]["weights_sha256"]

    def versions(self):
        """Each one's facts, which are tags of its run."""

        def ask(route, **parameters):
            url, login = f"http://127.0.0.1:5000/api/2.0/mlflow/{route}", ("admin", self.secrets["MLFLOW_PASSWORD"])
            return httpx.get(url, params=parameters, auth=login, trust_env=False).raise_for_status().json()

        def facts(version):
            tags = ask("runs/get", run_id=version["run_id"])["run"]["data"]["tags"]
            return {tag["key"].removeprefix(FACT): tag["value"] for tag in tags}

        return {int(each["version"]): facts(each) for each in ask("model-versions/search").get("model_versions", [])}

    def _push(self, message):
        self.author("git", "add", "--all")
        self.author("git", "commit", "--message", message)
        self.author("git", "push", "origin", "HEAD:main")


@contextmanager
def private_team(folder):
    require("dockerd", "docker-compose", "podman", "debootstrap", "weed", "ip", "iptables", "curl")
    for variant in ("cpu", "servers"):
        call(HERE / "build-image", variant)
    with private_network(), ExitStack() as running:
        host = running.enter_context(docker_engine("nudgeflow:cpu", *STAND_INS.values(), own_network=False))
        git = ["git", "daemon", "--export-all", f"--listen={ADDRESS}", f"--base-path={folder}"]
        running.enter_context(daemon(folder / "git.log", *git))
        team = Team(folder, host)
        try:
            yield team
        finally:
            (folder / "compose.log").write_text(team.compose("logs", "--timestamps", check=False))
