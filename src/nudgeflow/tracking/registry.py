"""The MLflow Model Registry: versions, what is known of each, and the aliases."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import Run, RunTag, ViewType
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.task_record import IMPORTED_ROOM, TASK_FILE, TaskRecord, asking_roles
from nudgeflow.errors import FatalError, InputError
from nudgeflow.system.files import digest_files, digest_value, read_json
from nudgeflow.system.links import share_weights
from nudgeflow.workspace.repository import Workspace

ALIAS, CHALLENGER = "champion", "challenger"
LINEAGE = "lineage.json"
WEIGHTS_FOLDER = "artifacts"  # within a logged model
FACT = "nudgeflow.model."  # what the tags of a version's run begin with
# Formats 1 and 2 kept these facts as tags of the version itself.
FACT_TAGS = re.compile(
    r"decision|reason|judged_against|gate_key|weights_sha256|shipped|precision|model_digest|started_from|settled"
    r"|rolled_back|approval|pin|reviewed_by|reviewed_at|weights|dataset\..+"
)


@dataclass(frozen=True)
class Version:
    """A registered version. Its `facts` are stored as tags of its run, to keep the registry's pages uncluttered."""

    name: str
    number: int
    run_id: str
    facts: Mapping[str, str]

    @property
    def is_ours(self) -> bool:
        return "gate_key" in self.facts

    @property
    def is_rolled_back(self) -> bool:
        return bool(self.facts.get("rolled_back"))

    @property
    def is_awaiting(self) -> bool:
        return self.facts.get("approval") == "awaiting"

    @property
    def has_weights(self) -> bool:
        return "weights" not in self.facts

    @property
    def predecessor(self) -> str:
        """The number of the champion that it replaced, or `base`."""
        return self.facts.get("replaced") or self.facts.get("judged_against", "base")

    @property
    def status(self) -> str:
        facts = self.facts
        if self.is_rolled_back:
            return "rolled back"
        if facts["decision"] == "promoted":
            return "imported" if facts.get("shipped") == "import" else "promoted"
        waiting = {"awaiting": "awaiting approval", "declined": "declined"}.get(facts.get("approval", ""))
        is_final = facts["decision"] == "kept" and facts.get("outcome") in ("worse", "undecided")
        return waiting or (facts["outcome"] if is_final else "not promoted")

    @property
    def tags(self) -> dict[str, str]:
        """Few and short, so that MLflow shows each in full."""
        shown = {"outcome": self.status, **{key: self.facts.get(key) for key in ("gain", "weights")}}
        shown |= {"score": f"{float(score):.1%}"} if (score := self.facts.get("score")) else {}
        return {key: value for key, value in shown.items() if value}


class Registry:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.name = name
        embedded = not os.environ.get("MLFLOW_TRACKING_URI")
        mlflow.set_tracking_uri(workspace.tracking_uri)  # parts of MLflow ignore the client and use this default
        if embedded:  # MLflow has copied it to the environment, where it would pass for the user's choice
            os.environ.pop("MLFLOW_TRACKING_URI", None)
        with workspace.lock("mlflow-setup"):
            self.client = mlflow.MlflowClient()

    def lock(self) -> FileLock:
        """Hold this from reading an alias to moving it."""
        return self.workspace.lock("registry")

    def champion(self) -> Version | None:
        return self.resolve(ALIAS) if ALIAS in self.aliases() else None

    def versions(self) -> list[Version]:
        """Those of this model that nudgeflow registered, the oldest first."""
        return self._search(f"name = '{self.name}'")

    def all_versions(self) -> list[Version]:
        """The same, under any model's name."""
        return self._search("")

    def resolve(self, reference: str) -> Version:
        """A version, by number or alias."""
        with _tolerate("RESOURCE_DOES_NOT_EXIST"):
            if number := reference if reference.isdigit() else self.aliases().get(reference):
                return self._version(self.client.get_model_version(self.name, str(number)), {})
        raise InputError(f"{self.name} has no version or alias {reference!r}. `nudgeflow ui` shows those it has.")

    def own_version(self, reference: str) -> Version:
        """As `resolve`, but one that nudgeflow registered."""
        if reference == ALIAS and self.champion() is None:
            raise InputError(f"{self.name} has no champion yet. Promote one with `nudgeflow run`, or name a version.")
        if not (version := self.resolve(reference)).is_ours:
            raise InputError(f"nudgeflow did not register version {version.number} of {self.name}. Name another.")
        return version

    def aliases(self) -> dict[str, int]:
        with _tolerate("RESOURCE_DOES_NOT_EXIST"):
            return {alias: int(number) for alias, number in self.client.get_registered_model(self.name).aliases.items()}
        return {}

    def set_alias(self, alias: str, number: int | None) -> None:
        if number is not None:
            self.client.set_registered_model_alias(self.name, alias, str(number))
        elif alias in self.aliases():
            self.client.delete_registered_model_alias(self.name, alias)

    def set_facts(self, version: Version, **facts: str) -> Version:
        """Record the facts atomically, and update the version's own tags to match."""
        stored = self.client.get_model_version(self.name, str(version.number))
        version = replace(version, facts={**self._version(stored, {}).facts, **facts})
        self._write_facts(version.run_id, version.facts)
        for key in [key for key in stored.tags if FACT_TAGS.fullmatch(key) or key == "gain"]:
            if key not in version.tags:
                self.client.delete_model_version_tag(self.name, stored.version, key)
        for key, value in version.tags.items() - stored.tags.items():
            self.client.set_model_version_tag(self.name, stored.version, key, value)
        return version

    def add_version(self, model: Path, run_id: str, facts: Mapping[str, str], description: str) -> Version:
        if folder_digest(model) != facts["model_digest"]:
            raise FatalError(f"The files in {model} are not those that were scored. Delete that folder, and run again.")
        task = TaskRecord.read(model)
        assert task
        params = [ParamSpec("max_new_tokens", "long", task.max_new_tokens), ParamSpec("temperature", "double", 0.0)]
        if task.form and task.form.classifies:
            params += [ParamSpec("confidence", "boolean", False)]
            params += [ParamSpec("abstain_below", "double", task.abstain_below or 0.0)]
        acts = (model / CODEC_FILE).exists()
        packages = ("mlflow", "torch", "transformers", "jinja2", *["pillow"] * acts, *["llguidance"] * bool(task.form))
        mlflow.set_experiment(experiment_id=self.client.get_run(run_id).info.experiment_id)
        logged = mlflow.models.Model.log(
            artifact_path=None,
            name="model",
            flavor=mlflow.pyfunc,
            run_id=run_id,
            python_model=str(Path(__file__).with_name("pyfunc_actions.py" if acts else "pyfunc_model.py")),
            artifacts={"model": str(model)},
            # A loader can override only the keys that were logged.
            model_config={"trust_remote_code": False, "weights_sha256": facts["weights_sha256"]},
            signature=ModelSignature(
                outputs=None if acts else Schema([ColSpec("string")]), params=ParamSchema(params[acts:])
            ),
            pip_requirements=[f"{name}=={installed_version(name).partition('+')[0]}" for name in packages],
        )
        if stored := _local_weights(self.client.get_logged_model(logged.model_id).artifact_location):
            share_weights(model, stored)
        with _tolerate("RESOURCE_ALREADY_EXISTS"):
            self.client.create_registered_model(self.name)
        self._write_facts(run_id, facts)  # first, so that no version is ever seen without them
        version = Version(self.name, 0, run_id, facts)
        created = self.client.create_model_version(
            self.name, logged.model_uri, run_id, version.tags, description=description, model_id=logged.model_id
        )
        return replace(version, number=int(created.version))

    def read(self, run_id: str, artifact: str) -> Any:
        """A JSON file that was stored with a version."""
        with tempfile.TemporaryDirectory() as scratch:
            return read_json(Path(self.client.download_artifacts(run_id, artifact, scratch)))

    def read_if_stored(self, run_id: str, artifact: str) -> Any:
        is_stored = artifact in [each.path for each in self.client.list_artifacts(run_id)]
        return self.read(run_id, artifact) if is_stored else None

    @contextmanager
    def weights(self, number: int) -> Iterator[Path]:
        """A version's Hugging Face folder with its task record, checked to be the very files that were scored."""
        version = self.resolve(str(number))
        remedy = f"make them again with the commands that `nudgeflow lineage {self.name}@{number}` gives."
        if not version.has_weights:
            raise InputError(f"`retention` has removed the weights of version {number}. Choose another, or {remedy}")
        with tempfile.TemporaryDirectory(dir=self.workspace.state("tmp")) as scratch:
            root = Path(mlflow.artifacts.download_artifacts(f"models:/{self.name}/{number}", dst_path=scratch))
            folder = root / mlflow.models.Model.load(root).flavors["python_function"]["artifacts"]["model"]["path"]
            if folder_digest(folder) != version.facts["model_digest"]:
                raise InputError(
                    f"The stored files of version {number} are damaged: their hash is not that of the files that were "
                    f"scored. Restore MLflow's artifacts from a backup, choose another version, or {remedy}"
                )
            if not (folder / TASK_FILE).exists():
                _recover_task(folder, partial(self.read, version.run_id)).write(folder)
            yield folder

    def local_weights(self, number: int) -> Path | None:
        """Where MLflow keeps a version's Hugging Face folder, if that is on this machine. It is never written to."""
        return _local_weights(self.client.get_model_version_download_uri(self.name, str(number)))

    def _write_facts(self, run_id: str, facts: Mapping[str, str]) -> None:
        run = self.client.get_run(run_id)
        if run.info.lifecycle_stage != "active":  # MLflow takes no tags for a run that was deleted in its UI
            self.client.restore_run(run_id)
        tags = [RunTag(FACT + key, value) for key, value in facts.items() if run.data.tags.get(FACT + key) != value]
        self.client.log_batch(run_id, tags=tags)

    def _search(self, where: str) -> list[Version]:
        stored = list(_pages(partial(self.client.search_model_versions, where, max_results=1000)))
        experiments = [self.client.get_experiment_by_name(name) for name in {each.name for each in stored}]
        search = partial(
            self.client.search_runs,
            [each.experiment_id for each in experiments if each],
            f"tags.`{FACT}gate_key` != ''",
            ViewType.ALL,
        )
        runs = {run.info.run_id: run for run in _pages(search)} if any(experiments) else {}
        versions = (self._version(each, runs) for each in stored)
        return sorted((each for each in versions if each.is_ours), key=lambda each: (each.name, each.number))

    def _version(self, stored: ModelVersion, runs: Mapping[str, Run]) -> Version:
        facts = {key: value for key, value in stored.tags.items() if FACT_TAGS.fullmatch(key)}
        with _tolerate("RESOURCE_DOES_NOT_EXIST"):
            tags = (runs.get(stored.run_id) or self.client.get_run(stored.run_id)).data.tags if stored.run_id else {}
            facts |= {key.removeprefix(FACT): value for key, value in tags.items() if key.startswith(FACT)}
        return Version(stored.name, int(stored.version), str(stored.run_id), facts)


def folder_digest(folder: Path) -> str:
    """The same as `Manifest.digest`, which leaves out the manifest itself."""
    return digest_value({name: sha for name, sha in digest_files(folder).items() if name != "manifest.json"})


def _local_weights(location: str) -> Path | None:
    folder = Path(local_file_uri_to_path(location), WEIGHTS_FOLDER)
    return next(folder.glob("*/"), None) if is_local_uri(location, is_tracking_or_registry_uri=False) else None


def _recover_task(folder: Path, read: Callable[[str], Any]) -> TaskRecord:
    """Formats 1 and 2 have no task record, so it is worked out from other files. `read` gives those of the run."""
    lineage, profile = read(LINEAGE), read("profile.json") or {}
    settings = lineage["settings"]
    sources, limit = settings["data"]["sources"], settings["evaluation"]["max_new_tokens"]
    trained_on = [each["name"] for each in lineage["datasets"] if each["role"] == "train"]
    environment = settings.get("environment") or {}
    return TaskRecord(
        max_new_tokens=max(limit, IMPORTED_ROOM) if lineage.get("imported") else limit,
        # The lineage has it too, but with anything masked that looks like a secret.
        prompt_template=read_json(folder / "tokenizer_config.json").get("prompt_template"),
        roles={name: asking_roles(sources.get(name, {}).get("columns", {})) for name in trained_on},
        environment=ToolsEnvironment(**environment) if environment.get("kind") == "tools" else None,
        labels=profile.get("labels", {}),
    )


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


@contextmanager
def _tolerate(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise
