"""What of a user's plugin a key holds, and that all of it reaches workers and containers."""

import sys
from contextlib import chdir
from unittest.mock import patch

import pytest

from nudgeflow.errors import InputError
from nudgeflow.executors.docker import stage_access
from nudgeflow.executors.pool.job import _plugin_paths
from nudgeflow.executors.pool.storage import files_in
from nudgeflow.pipeline.code import check_defined, parse_source, read_plugin
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.workspace.repository import Workspace

FILES = {
    "workspace/mine.py": "import json, fuzzy, shared\nfrom tools.text import clean\n\ndef grade(p, r):\n    return 1\n",
    "workspace/tools/__init__.py": "raise SystemExit('a key must not run this')",
    "workspace/tools/text.py": "from . import units\n\ndef clean():\n    import_module('data.late')\n",
    "workspace/tools/units.py": "import mine\nSCALE = 1\n",
    "workspace/data/late.py": "",
    "workspace/data/sample/rows.jsonl": "",
    "workspace/unrelated.py": "",
    "workspace/.dvc/config": "",
    "elsewhere/shared.py": "",
    "site-packages/fuzzy.py": "",
    "site-packages/fuzzy-1.dist-info/METADATA": "Name: fuzzy\nVersion: 1.0\n",
}
PARAMS = {
    "model": {"name": "builtin:tiny"},
    "data": {},
    "rewards": {"graders": {"sample": "mine:grade"}},
    "rl": {"phases": [{"method": "grpo", "steps": 1}]},
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "data", raising=False)  # pytest's name for tests/data
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    places = [str(tmp_path / "site-packages"), str(tmp_path / "elsewhere"), *sys.path]
    with chdir(tmp_path / "workspace"), patch.object(sys, "path", places):
        yield tmp_path


def pipeline(root):
    return Pipeline(Workspace(root / "workspace"), PARAMS)


def key(root):
    made = pipeline(root)
    made.finished["ingest"] = type("Ingested", (), {"digest": lambda *_: "", "result": {}})()
    return made.entry(stage := made.stage("validate"), made.key_inputs(stage)).key


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("workspace/mine.py", "return 1", "return (\n        1  # full marks\n    )", False),
        ("workspace/tools/text.py", "'data.late'", '"data.late"', False),
        ("workspace/unrelated.py", "", "x = 1", False),
        ("workspace/mine.py", "return 1", "return True", True),
        ("workspace/tools/__init__.py", "SystemExit", "ValueError", True),
        ("workspace/tools/units.py", "SCALE = 1", "SCALE = 2", True),
        ("workspace/data/late.py", "", "x = 1", True),
        ("elsewhere/shared.py", "", "x = 1", True),
        ("site-packages/fuzzy-1.dist-info/METADATA", "1.0", "1.1", True),
    ],
)
def test_a_key_follows_the_code_that_a_plugin_imports(root, file, old, new, changes):
    before = key(root)
    (root / file).write_text(FILES[file].replace(old, new))
    assert (key(root) != before) == changes


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("{**a}", "{None: a}"),
        ("def f(*, a): ...", "def f(*, a=None): ..."),
        ("if a:\n    b\nc", "if a:\n    b\n    c"),
        ("f(g(a), b)", "f(g(a, b))"),
        ("a[b:]", "a[:b]"),
        ("1", "1.0"),
        ("a", "'a'"),
        ("from . import a", "from .. import a"),
    ],
)
def test_programs_that_differ_have_different_hashes(one, other):
    assert parse_source(one.encode(), "p.q").digest != parse_source(other.encode(), "p.q").digest


def test_a_module_has_the_version_of_its_distribution(root):
    (root / "workspace/mine.py").write_text("import yaml")
    assert read_plugin("mine:grade").libraries == {"yaml": __import__("yaml").__version__}


def test_imported_modules_reach_workers_and_containers(root, monkeypatch):
    made = pipeline(root)
    sent = {file.relative_to(root / "workspace").as_posix() for file in files_in(_plugin_paths(made, made.stages))}
    assert {"mine.py", "tools/__init__.py", "tools/units.py", "data/late.py"} <= sent
    assert "data/sample/rows.jsonl" not in sent
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(root / "hub"))
    variables, mounts = stage_access(made)
    assert variables["PYTHONPATH"] == str(root / "elsewhere")
    assert str(root / "elsewhere") in [mount["Target"] for mount in mounts]


@pytest.mark.parametrize(
    "source", ["grade = len", "from os import getcwd as grade", "from os import *", "if True:\n    class grade: ..."]
)
def test_a_name_may_be_bound_in_any_way(root, source):
    (root / "workspace/mine.py").write_text(source)
    assert check_defined("mine:grade", read_plugin("mine:grade").main) is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [("def score(p, r):\n    grade = 1", "has no 'grade'. It defines: score"), ("def grade(:", "line 1")],
)
def test_a_plugin_that_cannot_load_is_refused_unrun(root, source, expected):
    (root / "workspace/mine.py").write_text(source)
    with pytest.raises(InputError, match=expected):
        pipeline(root).check_sources()
