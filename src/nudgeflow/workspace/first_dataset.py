"""Makes the first dataset that a user adds the one that is trained on."""

import io
from typing import Any

from ruamel.yaml import YAML

from nudgeflow.config.loading import parse_settings, parse_yaml, read_params
from nudgeflow.config.pipeline import SAMPLE_DATASET
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.system.files import write_text
from nudgeflow.workspace.datasets import has_dataset, is_generated_sample, local_names
from nudgeflow.workspace.repository import Workspace


def train_on_if_first(workspace: Workspace, name: str, settings: Settings) -> bool:
    """Set data.train in params.yaml, if that still holds a stand-in. Returns whether it did."""
    added = {pointer.stem for pointer in workspace.root.glob("data/*.dvc")}
    others = added - {name, SAMPLE_DATASET, *settings.data.names}
    if name in settings.data.names or others or not _trains_on_stand_in(workspace, settings):
        return False
    text = _with_train(workspace.params.read_bytes(), name)
    try:
        parse_settings(parse_yaml(text, workspace.params.name))
    except InputError:  # other settings need the dataset that is named now
        return False
    write_text(workspace.params.resolve(), text)
    return True


def _trains_on_stand_in(workspace: Workspace, settings: Settings) -> bool:
    """That is the generated sample, or a recipe's name for the only dataset that has yet to be added."""
    names = settings.data.train_names
    if names == [SAMPLE_DATASET] and settings.sample_data:
        return is_generated_sample(workspace, settings.sample_data)
    missing = [name for name in local_names(settings) if not has_dataset(workspace, name)]
    # A grader or reading options under the old name would silently stop applying.
    return len(names) == 1 and missing == names and not _has_own_settings(read_params(workspace.params), names[0])


def _has_own_settings(params: Any, name: str) -> bool:
    if isinstance(params, list):
        return any(_has_own_settings(each, name) for each in params)
    if not isinstance(params, dict):
        return False
    by_dataset = (params.get(key) for key in ("sources", "graders", "datasets"))
    is_named = any(isinstance(each, dict | list) and name in each for each in by_dataset)
    return is_named or _has_own_settings(list(params.values()), name)


def _with_train(params: bytes, name: str) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 10_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    document = yaml.load(params.replace(b"\r\n", b"\n"))
    document["data"]["train"] = name
    yaml.dump(document, text)
    return text.getvalue()
