"""The MLflow Model Registry: versions, and the alias that marks the one in production."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any, TypedDict

import mlflow
from filelock import FileLock
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from nudgeflow.config.action_codec import CODEC_FILE
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import read_json
from nudgeflow.workspace.repository import Workspace

ALIAS = "champion"
WEIGHTS_TAG = "weights"  # only on a version whose weights `retention` has let go of


class Champion(TypedDict):
    version: int
    run_id: str
    model_digest: str


class Standing(TypedDict):
    """All that the gate knows of the registry. Its decision holds only while this does."""

    champion: Champion | None
    rolled_back: list[str]  # the hashes of weights that a person has withdrawn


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
        """Hold this from reading the alias to moving it."""
        return self.workspace.lock("registry")

    def champion(self) -> ModelVersion | None:
        number = self._aliases().get(ALIAS)
        return self.client.get_model_version(self.name, number) if number else None

    def standing(self) -> Standing:
        withdrawn = sorted({version.tags["weights_sha256"] for version in self.tagged("rolled_back", "true")})
        if (version := self.champion()) is None:
            return {"champion": None, "rolled_back": withdrawn}
        if "model_digest" not in version.tags:
            raise InputError(f"nudgeflow did not register {self.name}@{ALIAS}. Set another tracking.model_name.")
        champion = Champion(
            version=int(version.version), run_id=str(version.run_id), model_digest=version.tags["model_digest"]
        )
        return {"champion": champion, "rolled_back": withdrawn}

    def all_versions(self) -> Iterator[ModelVersion]:
        """Those that nudgeflow registered in this store, under any model's name."""
        search = partial(self.client.search_model_versions, "tags.gate_key != ''", max_results=1000)
        yield from (page := search())
        while page.token:
            yield from (page := search(page_token=page.token))

    def tagged(self, key: str, value: str) -> list[ModelVersion]:
        return list(self.client.search_model_versions(f"name = '{self.name}' and tags.{key} = '{value}'"))

    def tag(self, version: ModelVersion, key: str, value: str) -> None:
        self.client.set_model_version_tag(self.name, version.version, key, value)

    def add_version(
        self, model: Path, run_id: str, max_new_tokens: int, tags: Mapping[str, str], description: str
    ) -> ModelVersion:
        params = [ParamSpec("max_new_tokens", "long", max_new_tokens), ParamSpec("temperature", "double", 0.0)]
        acts = (model / CODEC_FILE).exists()
        packages = ("mlflow", "torch", "transformers", "jinja2", *["pillow"] * acts)
        mlflow.set_experiment(experiment_id=self.client.get_run(run_id).info.experiment_id)
        logged = mlflow.models.Model.log(
            artifact_path=None,
            name="model",
            flavor=mlflow.pyfunc,
            run_id=run_id,
            python_model=str(Path(__file__).with_name("pyfunc_actions.py" if acts else "pyfunc_model.py")),
            artifacts={"model": str(model)},
            model_config={"trust_remote_code": False},  # a loader can override only the keys that were logged
            signature=ModelSignature(
                outputs=None if acts else Schema([ColSpec("string")]), params=ParamSchema(params[acts:])
            ),
            pip_requirements=[f"{name}=={installed_version(name).partition('+')[0]}" for name in packages],
        )
        with _tolerate("RESOURCE_ALREADY_EXISTS"):
            self.client.create_registered_model(self.name)
        return self.client.create_model_version(
            self.name, logged.model_uri, run_id, dict(tags), description=description, model_id=logged.model_id
        )

    def promote(self, version: ModelVersion) -> None:
        _require_weights(version)
        self.client.set_registered_model_alias(self.name, ALIAS, version.version)

    def roll_back(self) -> tuple[int, int]:
        """Give the alias back to the version that the champion took it from. Returns both their numbers."""
        with self.lock():
            if (champion := self.champion()) is None:
                raise InputError(f"{self.name} has no champion to roll back. `nudgeflow run` may promote one.")
            if not (previous := champion.tags.get("judged_against", "")).isdigit():
                raise InputError(f"Version {champion.version} is the first champion, so there is none to restore.")
            restored = self.resolve(previous)
            _require_weights(restored)
            self.tag(champion, "rolled_back", "true")
            self.promote(restored)
        return int(champion.version), int(restored.version)

    def resolve(self, reference: str) -> ModelVersion:
        """A version, by number or alias."""
        with _tolerate("RESOURCE_DOES_NOT_EXIST"):
            if number := reference if reference.isdigit() else self._aliases().get(reference):
                return self.client.get_model_version(self.name, number)
        raise InputError(f"{self.name} has no version or alias {reference!r}. `nudgeflow ui` shows those it has.")

    def own_version(self, reference: str) -> ModelVersion:
        """As `resolve`, but one that nudgeflow registered."""
        if reference == ALIAS and self.champion() is None:
            raise InputError(f"{self.name} has no champion yet. Promote one with `nudgeflow run`, or name a version.")
        if "gate_key" not in (version := self.resolve(reference)).tags:
            raise InputError(f"nudgeflow did not register version {version.version} of {self.name}. Name another.")
        return version

    def read(self, run_id: str, artifact: str) -> Any:
        """A JSON file that was stored with a version."""
        with tempfile.TemporaryDirectory() as scratch:
            return read_json(Path(self.client.download_artifacts(run_id, artifact, scratch)))

    @contextmanager
    def weights(self, version: int) -> Iterator[Path]:
        """A version's Hugging Face folder."""
        _require_weights(self.resolve(str(version)))
        with tempfile.TemporaryDirectory(dir=self.workspace.state("tmp")) as scratch:
            root = Path(mlflow.artifacts.download_artifacts(f"models:/{self.name}/{version}", dst_path=scratch))
            yield root / mlflow.models.Model.load(root).flavors["python_function"]["artifacts"]["model"]["path"]

    def _aliases(self) -> dict[str, str]:
        with _tolerate("RESOURCE_DOES_NOT_EXIST"):
            return dict(self.client.get_registered_model(self.name).aliases)
        return {}


def _require_weights(version: ModelVersion) -> None:
    if WEIGHTS_TAG in version.tags:
        raise InputError(
            f"`retention` has removed the weights of version {version.version}. Choose another, or make them again "
            f"with the commands that `nudgeflow lineage {version.name}@{version.version}` gives."
        )


@contextmanager
def _tolerate(error_code: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != error_code:
            raise
