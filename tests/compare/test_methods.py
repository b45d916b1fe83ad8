"""How methods are written, and which stages they get."""

import shutil

import pytest

from nudgeflow.cli import main
from nudgeflow.comparison.trials import Study, StudyPlan
from nudgeflow.config.loading import recipe_file


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    shutil.copy(recipe_file("smoke"), tmp_path / "params.yaml")
    monkeypatch.chdir(tmp_path)


def plan(*methods, seeds=(0,), **options):
    return Study(StudyPlan(methods=methods, seeds=seeds, **options))


def test_each_way_to_write_a_method():
    comparison = plan(
        "grpo",
        "fast={method: grpo, learning_rate: 1e-3, steps: 3}",
        "mine:cispo",
        "[{method: mintrl, steps: 2}, {method: nfpo, steps: 1}]",
        "cold={start: base, phases: [{method: refkl}]}",
        "schedule",
    )
    rl = {trial.method: trial.pipeline.settings.rl for trial in comparison.trials}
    assert {name: [(each.method, each.steps) for each in block.phases] for name, block in rl.items()} == {
        "grpo": [("grpo", 9)],  # as many steps as the recipe's schedule
        "fast": [("grpo", 3)],
        "cispo": [("grpo", 9)],
        "mintrl+nfpo": [("mintrl", 2), ("nfpo", 1)],
        "cold": [("refkl", 9)],
        "schedule": [("refkl", 2), ("mintrl", 2), ("rrl", 3), ("nfpo", 2)],
    }
    assert [rl[name].phases[0].learning_rate for name in ("grpo", "fast")] == [3e-5, 1e-3]
    assert (rl["cispo"].phases[0].loss.path, rl["cold"].start) == ("mine:cispo", "base")
    assert {phase.validate_every for block in rl.values() for phase in block.phases} == {2}


def test_the_seed_reaches_rl_alone():
    comparison = plan("grpo", "nfpo", seeds=[5, 6], overrides=["seed=3"])
    assert [stage.name for stage in comparison.shared] == ["ingest", "validate", "prepare", "sft"]
    assert [trial.title for trial in comparison.trials][:3] == ["grpo, seed 5", "nfpo, seed 5", "grpo, seed 6"]
    for trial in comparison.trials:
        assert trial.pipeline.stages[:4] == comparison.shared
        assert [(stage.name, stage.settings["seed"]) for stage in trial.stages] == [("rl:1", trial.seed)]


def test_benchmarks_are_scored_unless_tuning_and_holdout_never():
    overrides = ["data.benchmarks=[test]", "data.sources.test={chains: {steps: [1, 2], rows: 9}}"]
    comparison = plan("grpo", overrides=overrides)
    stages = [stage for trial in comparison.all_trials for stage in trial.stages]
    assert [stage.name for stage in stages] == ["score", "rl:1", "score"]
    read = {part for stage in stages for part in stage.inputs["prepare"]}
    assert read == {"train.jsonl", "sft.jsonl", "validation.jsonl", "benchmarks"}
    [tuning] = plan("grpo", overrides=overrides, validation_only=True).all_trials
    assert tuning.stages == stages[1:2]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["grpoo"], "did you mean 'grpo'?"),
        (["grpo", "{method: grpo, learning_rate: 1}"], "The name 'grpo' is taken"),
        (["sft=grpo"], "The name 'sft' is taken"),
        (["x={method: grpo, learning_rat: 1}"], "Did you mean 'learning_rate'?"),
        (["x={method: grpo"], "Correct the YAML"),
        (["x=[]"], "has no phases"),
        (["3"], "has no phases"),
        (["[{method: grpo}, {method: nfpo}]"], "steps: this key is required"),
        (["x={method: grpo, validate_every: null}"], "turns validate_every off"),
        (["no_such_module:loss"], "no_such_module"),
        (["grpo", "--seeds", "0"], "--seeds is 0"),
        (["grpo", "--set", "rl.phases=[]"], "Give --steps"),
    ],
)
def test_a_fault_is_named_before_any_work(arguments, expected, capsys, tmp_path):
    assert main(["compare", *arguments]) == 2
    assert expected in capsys.readouterr().err
    assert not list(tmp_path.glob(".nudgeflow/stages/*/*"))
