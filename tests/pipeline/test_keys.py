"""What a key depends on, and what the cache counts as finished."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

from nudgeflow.config.loading import parse_settings, read_params, recipe_file
from nudgeflow.errors import InputError
from nudgeflow.pipeline.code import PACKAGE, PLUMBING, code_digest, source_files
from nudgeflow.pipeline.graph import build_graph
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.store import MANIFEST, CacheEntry, Manifest
from nudgeflow.system.files import digest_files, write_json
from nudgeflow.workspace.repository import Workspace

PHASES = {"rl:guided", "rl:intervention", "rl:replay", "rl:on-policy"}


def graph(*overrides):
    return {stage.name: stage for stage in build_graph(parse_settings(read_params(recipe_file("smoke"), overrides)))}


def finish(entry, **files):
    output = entry.begin()
    for name, text in files.items():
        (output / name).write_text(text)
    recorded = {"ingredients": {}, "result": {}, "metrics": {}, "notes": [], "parent_run_id": None}
    manifest = Manifest(
        stage=entry.stage,
        key=entry.key,
        files=digest_files(output),
        sizes={name: len(text) for name, text in files.items()},
        mlflow_run_id="",
        mlflow_experiment_id="",
        **recorded,
    )
    entry.commit(output, manifest)
    return manifest


@pytest.mark.parametrize(
    ("override", "readers"),
    [
        ("rl.phases.-1.steps=50", {"rl:on-policy"}),
        ("rl.temperature=0.5", PHASES),
        ("sft.weight_decay=0.5", {"sft"}),
        ("seed=5", {"sft", *PHASES}),
        ("data.holdout_share=0.33", {"prepare"}),
        ("data.solutions_checked=3", {"validate"}),
        ("evaluation.max_new_tokens=7", {"export", "evaluate"}),
        ("gate.min_gain=0.1", {"gate"}),
        ("tracking.model_name=other", {"register"}),
        ("executor.retries=9", set()),
        ("rewards.workers=9", set()),
        ("compute.checkpoint_seconds=9", set()),
        ("compute.engine.kind=builtin", {"export", "evaluate", *PHASES}),
        ("rl.critic.updates=2", {"rl:guided", "rl:replay"}),
        ("data.on_drift=stop", {"validate"}),
        ("rewards.graders.unused=code", set()),
        ("data.sources.unused.delimiter=';'", set()),
    ],
)
def test_a_setting_reaches_only_the_stages_that_read_it(override, readers):
    before, after = graph(), graph(override)
    assert {name for name in before if before[name] != after[name]} == readers


def test_optional_stages():
    assert "sft" not in graph("sft=off")
    stages = graph("rewards.reward_model={name: builtin:tiny, train: {}}")
    assert {name for name, stage in stages.items() if "reward-model" in stage.inputs} == {"export", "evaluate", *PHASES}


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["sft=off"],
        ["rl.phases=[]"],
        ["distil={model: builtin:tiny}"],
        [
            "model.start_from=champion",
            "rewards.reward_model={name: builtin:tiny, train: {}}",
            "rl.warm_start={validate_every: 1, select_by: score}",
            "sft={validate_every: 1, select_by: score}",
        ],
    ],
)
def test_the_flow_names_every_stage_in_order_and_hands_it_all_that_it_reads(tmp_path, overrides):
    from nudgeflow.flows.retrain import run_stages

    pipeline, handed = Pipeline(Workspace(tmp_path), read_params(recipe_file("smoke"), overrides)), {}

    def record(name, *earlier, wait_for=None):
        handed[name] = set(earlier)
        return name if name in names else None

    names = [stage.name for stage in pipeline.stages]
    run_stages(pipeline, record)
    assert [name for name in handed if name in names] == names
    assert all(handed[stage.name] >= set(stage.inputs) for stage in pipeline.stages)


def test_a_stage_s_code_is_what_it_imports():
    def files(kind):
        return {path.relative_to(PACKAGE).as_posix() for path in source_files(f"nudgeflow.stages.{kind}")}

    assert {"rewards/worker.py", "rewards/guest/checker.py", "training/__init__.py"} <= files("rl")
    assert "tracking/pyfunc_model.py" in files("register")
    for kind in ("ingest", "validate", "prepare", "evaluate", "gate"):
        assert not [name for name in files(kind) if name.startswith(("training/", "objectives/"))]
    assert not [name for name in files("rl") if name.startswith(("data/", "evaluation/", "tracking/", "cli/"))]


def test_the_trace_finds_every_import_that_grimp_does():
    imports = grimp.build_graph("nudgeflow", cache_dir=None)
    for module in PLUMBING:
        imports.remove_module(f"nudgeflow.{module}")
    stages = graph("rewards.reward_model={name: builtin:tiny, train: {}}", "model.start_from=champion")
    for module in {stage.module for stage in [*stages.values(), Stage("score")]}:
        files = (path.relative_to(PACKAGE.parent).with_suffix("") for path in source_files(module))
        hashed = {".".join(path.parts).removesuffix(".__init__") for path in files}
        assert {module, *imports.find_upstream_modules(module)} <= hashed


def test_the_code_s_hash_follows_its_content_and_not_its_place(tmp_path, monkeypatch):
    before = {kind: code_digest(f"nudgeflow.stages.{kind}") for kind in ("ingest", "gate")}
    copy = Path(shutil.copytree(PACKAGE, tmp_path / "nudgeflow"))
    monkeypatch.setattr("nudgeflow.pipeline.code.PACKAGE", copy)
    with (copy / "evaluation" / "intervals.py").open("a") as source:
        source.write("RESAMPLES = 5\n")
    assert code_digest("nudgeflow.stages.ingest") == before["ingest"]
    assert code_digest("nudgeflow.stages.gate") != before["gate"]


@pytest.mark.parametrize(
    ("edit", "retrains"),
    [
        (lambda text: f"# A comment.\n\n{text}\n\n# And another.\n", False),
        (lambda text: text + "LIMIT = 1\n", True),
        (lambda text: text.replace('"""', '"""A tool would show this to the model. ', 1), True),
    ],
    ids=["comments", "code", "docstring"],
)
def test_a_comment_in_the_sql_grader_does_not_retrain_sft(tmp_path, monkeypatch, edit, retrains):
    monkeypatch.setattr("nudgeflow.pipeline.code.PACKAGE", copy := shutil.copytree(PACKAGE, tmp_path / "nudgeflow"))
    pipeline = Pipeline(Workspace(tmp_path), read_params(recipe_file("smoke")))
    pipeline.finished["prepare"] = finish(CacheEntry(pipeline.workspace, "prepare", "k"), rows="1")
    sft, grader = pipeline.stage("sft"), copy / "rewards" / "sql_grader.py"
    before = pipeline.key_inputs(sft)
    grader.write_text(edit(grader.read_text()))
    assert (pipeline.key_inputs(sft) != before) == retrains


def test_keys_cover_data_plugins_and_model_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    edited = {"ingest": "data/sample/rows.jsonl", "validate": "keyed_grader.py", "prepare": "base/config.json"}
    for name in edited.values():
        write_json(tmp_path / name, 1)
    overrides = ["model.name=base", "rewards.graders.sample=keyed_grader:grade"]

    def keys():
        pipeline = Pipeline(Workspace(tmp_path), read_params(recipe_file("smoke"), overrides))
        pipeline.finished["ingest"] = finish(CacheEntry(pipeline.workspace, "ingest", "k"), rows="1")
        return {stage.name: pipeline.entry(stage, pipeline.key_inputs(stage)).key for stage in pipeline.stages[:3]}

    for stage, name in edited.items():
        before = keys()
        write_json(tmp_path / name, 2)
        assert [each for each, key in keys().items() if key != before[each]] == [stage]


def test_a_stage_is_handed_only_the_inputs_that_its_key_covers(tmp_path):
    from nudgeflow.pipeline.context import Context

    pipeline = Pipeline(Workspace(tmp_path), read_params(recipe_file("smoke")))
    for name in ("ingest", "validate", "prepare", "sft", "export"):
        pipeline.finished[name] = finish(CacheEntry(pipeline.workspace, name, "k"), rows=name)
    stage = pipeline.stage("rl:guided")
    earlier = pipeline.outputs_before(stage)
    context = Context(pipeline.workspace, {}, pipeline.settings, earlier, stage, None, {}, tmp_path, None, None)
    assert list(context.earlier) == ["ingest", "validate", "prepare", "sft"]
    assert {name: (each.folder / "rows").read_text() for name, each in context.inputs.items()} == {
        "prepare": "prepare",
        "sft": "sft",
    }
    assert (context.trained("sft"), context.trained("export")) == (pipeline.folder("sft"), None)


def test_only_a_whole_output_counts_as_finished(tmp_path):
    entry = CacheEntry(Workspace(tmp_path), "rl:x", "key")
    (entry.begin() / "half").write_text("…")
    (entry.work / "checkpoints").mkdir()
    assert entry.manifest() is None
    assert not list(entry.begin().iterdir())
    assert (entry.work / "checkpoints").exists()

    manifest = finish(entry, weights="abc")
    assert entry.manifest() == manifest
    assert not entry.work.exists()

    (entry.folder / "weights").write_text("a")
    assert entry.manifest() is None
    assert finish(entry, weights="abc") == entry.manifest()

    (entry.folder / MANIFEST).write_text(json.dumps(manifest.model_dump() | {"format": 99}))
    with pytest.raises(InputError, match="newer nudgeflow"):
        entry.manifest()


def test_planning_a_run_imports_no_heavy_library():
    script = "import sys, nudgeflow.cli, nudgeflow.pipeline.summary, nudgeflow.pipeline.scaffold; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "mlflow", "prefect", "dvc", "great_expectations"} & set(loaded)
