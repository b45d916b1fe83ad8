"""What a container would be given. These need no engine."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nudgeflow.config.executor import CPU_KINDS, GPU_KINDS, ExecutorSettings
from nudgeflow.config.loading import parse_settings, read_params, recipe_file
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import stage_variables
from nudgeflow.executors.docker import calling_user, check_docker, gpu_requests, stage_access
from nudgeflow.pipeline.graph import build_graph
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.workspace.repository import Workspace

REPOSITORY = Path(__file__).parents[2]


def smoke(*overrides):
    return read_params(recipe_file("smoke"), overrides)


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "workspace"
    (root / ".dvc").mkdir(parents=True)
    monkeypatch.chdir(root)
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    return root


def mounted(root, *overrides):
    """The mounts that lie beside the workspace, and whether each is read-only."""
    _, mounts = stage_access(Pipeline(Workspace(root), smoke(*overrides)))
    places = {Path(mount["Target"]): mount["ReadOnly"] for mount in mounts}
    return {str(place.relative_to(root.parent)): only for place, only in places.items() if root.parent in place.parents}


@pytest.mark.parametrize(("written", "kept"), [("32g", "32g"), ("32Gi", "32g"), ("512 MB", "512m"), ("1.5G", "1.5g")])
def test_sizes_take_dockers_spelling(written, kept):
    assert parse_settings(smoke(f"executor.gpu.memory={written}")).executor.resources("rl:guided").memory == kept


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("executor.gpu.memory=32", "executor.gpu.memory: 32 is not a size"),
        ("executor.cpu.shared_memory=0g", "executor.cpu.shared_memory: '0g' is not a size"),
        ("executor.cpu.image=two words", "executor.cpu.image"),
        ("executor.stages.train={gpus: 1}", "no stage 'train'"),
        ("executor.stages={'rl:guide': {gpus: 1}}", "'rl:guide'.*rl:guided"),
    ],
)
def test_bad_resources_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        parse_settings(smoke(override))


def test_a_value_among_the_variables_is_refused_but_not_repeated():
    with pytest.raises(InputError, match=r"executor\.environment: entry 1") as refusal:
        parse_settings(smoke("executor.environment=[FINE, KEY=hunter2]"))
    assert "hunter2" not in str(refusal.value)


def test_every_stage_can_be_given_resources():
    assert {stage.kind for stage in build_graph(parse_settings(smoke()))} <= {*CPU_KINDS, *GPU_KINDS}


def test_only_the_variables_that_stages_need_are_handed_on(monkeypatch):
    wanted = ["MLFLOW_TRACKING_PASSWORD", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "VLLM_API_KEY", "JUDGE", "MINE"]
    for name in [*wanted, "GITHUB_TOKEN", "PREFECT_API_AUTH_STRING"]:
        monkeypatch.setenv(name, "set by the test")
    judge = "rl.phases.1.explore.judge={kind: llm, model: m, url: 'http://127.0.0.1:1/v1', api_key_variable: JUDGE}"
    variables = stage_variables(parse_settings(smoke(judge, "executor.environment=[MINE, UNSET]")))
    assert {name for name, value in variables.items() if value == "set by the test"} == set(wanted)
    assert "UNSET" not in variables


def test_by_default_only_the_workspace_and_the_hub_cache_are_mounted(root):
    assert mounted(root) == {"workspace": False, "hf": False}


def test_models_and_data_outside_the_workspace_are_mounted_read_only(root):
    for folder in ("model", "blobs", "big-data", "workspace/data", "extra"):
        (root.parent / folder).mkdir()
    (root.parent / "blobs/weights").touch()
    (root.parent / "model/model.safetensors").symlink_to("../blobs/weights")
    (root / "data/sample").symlink_to(root.parent / "big-data")
    (root / ".dvc/config").write_text("[cache]\ndir = ../../dvc-cache\n")

    mounts = mounted(root, "model.name=../model", "executor.mounts=[../extra]")

    assert {place for place, read_only in mounts.items() if read_only} == {"model", "blobs/weights", "big-data"}
    assert {place for place, read_only in mounts.items() if not read_only} == {"workspace", "hf", "extra", "dvc-cache"}


def test_an_installed_plugin_is_mounted_without_its_neighbours(root, monkeypatch):
    package = root.parent / "site-packages" / "installed_graders"
    package.mkdir(parents=True)
    for name in ("__init__.py", "exact.py"):
        (package / name).touch()
    monkeypatch.syspath_prepend(package.parent)
    mounts = mounted(root, "rewards.graders.sample=installed_graders.exact:grade")
    assert [place for place, read_only in mounts.items() if read_only] == ["site-packages/installed_graders"]


def test_a_mount_that_does_not_exist_is_refused(root):
    with pytest.raises(InputError, match=r"executor\.mounts names \.\./absent"):
        mounted(root, "executor.mounts=[../absent]")


def test_gpu_requests_keep_to_the_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpu_requests(0) == []
    assert [(request.count, request.capabilities) for request in gpu_requests(2)] == [(2, [["gpu"]])]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert [request.device_ids for request in gpu_requests(2)] == [["4", "5"]]
    with pytest.raises(InputError, match="asks for 4 GPUs"):
        gpu_requests(4)


def test_a_rootless_engines_root_is_the_calling_user():
    assert calling_user("name=seccomp,profile=builtin name=rootless") == {"user": "0:0"}
    assert calling_user("name=userns")["userns_mode"] == "host"


def test_an_absent_engine_has_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(FatalError, match=r"No container engine answers at unix://.*Start Docker"):
        check_docker(ExecutorSettings())


def pins(*files):
    lines = [line for file in files for line in (REPOSITORY / file).read_text().splitlines()]
    pairs = [line.split("==") for line in lines if "==" in line and not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in pairs}


def test_both_images_pin_every_dependency_within_its_range():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    cpu, gpu = pins("constraints.txt", "docker/cpu.txt"), pins("docker/gpu.txt")
    for versions, extras in ((cpu, ["pool"]), (gpu, ["pool", "vllm"])):
        optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
        for requirement in map(Requirement, project["dependencies"] + optional):
            assert versions[canonicalize_name(requirement.name)] in requirement.specifier, requirement
    assert cpu["mlflow"] == gpu["mlflow"]  # both open the workspace's database, whose schema follows the version
