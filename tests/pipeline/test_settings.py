import pytest

from nudgeflow.config.loading import RECIPES, parse_settings, read_params, recipe_file
from nudgeflow.errors import InputError
from nudgeflow.pipeline.graph import build_graph


def load(*overrides):
    return parse_settings(read_params(recipe_file("smoke"), overrides))


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_loads(recipe):
    names = [stage.name for stage in build_graph(parse_settings(read_params(recipe)))]
    assert names[:3] + names[-4:] == ["ingest", "validate", "prepare", "export", "evaluate", "gate", "register"]


def test_set_reads_yaml_and_reaches_into_lists():
    settings = load("seed=7", "rl.learning_rate=3e-5", "rl.phases.-1.steps=9", "rl.phases[0].steps=8", "sft=off")
    assert (settings.seed, settings.rl.learning_rate, settings.sft) == (7, 3e-5, None)
    assert (settings.rl.phases[0].steps, settings.rl.phases[-1].steps) == (8, 9)
    assert [phase.method for phase in load("rl.phases=[{method: grpo, steps: 1}]").rl.phases] == ["grpo"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("sede=1", "sede: unknown key. Did you mean 'seed'?"),
        ("data.trian=x", "data.trian: unknown key. Did you mean 'train'?"),
        ("sft.learning_rat=1", "sft.learning_rat: unknown key. Did you mean 'learning_rate'?"),
        ("rl.phases.1.step=1", "rl.phases.1.step: unknown key. Did you mean 'steps'?"),
        ("rl.phases.2.explore.ramp_step=1", "rl.phases.2.explore.ramp_step: unknown key. Did you mean 'ramp_steps'?"),
        ("data.train=[{name: a, wieght: 2}]", "data.train.0.wieght: unknown key. Did you mean 'weight'?"),
        ("rl.phases=[{method: grpo}]", "rl.phases.0.steps: this key is required."),
        ("rl.phases.0.method=grpoo", "did you mean 'grpo'?"),
        ("rl.group_size=-1", "rl.group_size: Input should be greater than 0, not -1."),
        ("executor.kind=cloud", "executor.kind: Input should be 'process', 'docker' or 'pool', not 'cloud'."),
        ("gate.guards={svamp: 0.1}", "Add it to data.benchmarks"),
        ("evaluation.max_problems={holdot: 5}", "The sets are: validation, holdout"),
    ],
)
def test_a_fault_is_named_once_with_its_remedy(override, expected):
    with pytest.raises(InputError) as raised:
        load(override)
    _, line = str(raised.value).splitlines()
    assert expected in line


@pytest.mark.parametrize("override", ["seed", "=1", "rl..steps=1", "rl.phases.9.steps=1", "rl.phases.x=1", "seed=[1"])
def test_a_malformed_override_is_refused(override):
    with pytest.raises(InputError, match="--set"):
        load(override)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"seed: 1\nseed: 2\n", "line 2"), (b"a: 1\n\tb: 2", "line 2"), (b"- 1", "key: value"), (b"a: \xff", "YAML")],
)
def test_a_broken_file_is_refused(tmp_path, content, expected):
    (tmp_path / "params.yaml").write_bytes(content)
    with pytest.raises(InputError, match=expected):
        read_params(tmp_path / "params.yaml")


def test_an_override_leaves_an_anchor_s_other_uses_alone(tmp_path):
    (tmp_path / "params.yaml").write_text("a: &shared {x: 1}\nb: *shared\n")
    assert read_params(tmp_path / "params.yaml", ["a.x=2"]) == {"a": {"x": 2}, "b": {"x": 1}}


def test_an_unknown_recipe_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'smoke'"):
        recipe_file("smok")
