"""Settings that would defeat a check, or could never take effect, are refused before any training."""

import json
import shutil

import pytest
from inprocess import InProcess

from nudgeflow.config.loading import RECIPES, parse_settings, read_params, recipe_file
from nudgeflow.config.safeguards import cautions, refuse_ineffective
from nudgeflow.errors import InputError
from nudgeflow.system.files import write_json, write_json_lines

BENCHMARK = ["data.benchmarks=[test]", "data.sources.test.chains={steps: [1, 1], rows: 8}"]
ROWS = {
    "talk": {"prompt": "Hello?", "chosen": "Hello.", "rejected": "Go away."},
    "asks": {"prompt": "Hello?"},
    "programs": {"text": "Write f.", "code": "def f(): return 1", "test_list": ["assert f() == 1"]},
}


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = InProcess.init(tmp_path_factory.mktemp("safeguards"))
    (shell.root / "mine.py").write_text("def score(problem, response):\n    return 1\n")
    (shell.root / "broken.py").write_text("import absent_library\n\ndef loss(batch): ...\n")
    for head in ("CausalLM", "SequenceClassification"):
        write_json(shell.root / head / "config.json", {"model_type": "llama", "architectures": [f"LlamaFor{head}"]})
        (shell.root / head / "model.safetensors").touch()
    for name, row in ROWS.items():
        (shell.root / "data" / name).mkdir()
        (shell.root / "data" / name / "rows.jsonl").write_text(json.dumps(row))
    return shell


def dry_run(shell, *overrides, status=0):
    return shell("nudgeflow", "run", "--dry-run", *(f"--set={each}" for each in overrides), status=status).stderr


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([*BENCHMARK, "gate.guards={test: 2}"], "For 2 in points, write 0.02"),
        ([*BENCHMARK, "gate.guards={test: 1}"], "write 0.01"),
        (["rewards.graders={sampel: math}"], "Did you mean 'sample'?"),
        (["evaluation.graders={sampel: math}"], "evaluation.graders: there is no dataset"),
        (["data.sources={sampel: {delimiter: ';'}}"], "data.sources: there is no dataset"),
        (["data.expectations=[{type: expect_x, datasets: [sampel]}]"], "data.expectations.0.datasets"),
        (["data.expectations=[{type: expect_x, kwargs: {mostly: 0}}]"], "any data meets 0"),
        (["evaluation.graders={sample: reward-model}"], "Set evaluation.reward_model.name"),
        (["evaluation.max_problems={holdout: 8}"], "gate.min_problems is 30"),
        (["evaluation.max_problems=50", "gate.min_problems=100"], "gate.min_problems is 100"),
        (["rl.warmup_steps=10"], "rl.phases.0.warmup_steps"),
        (["rl.phases.2.explore.warmup_steps=10"], "never store a prefix"),
        (["rl.phases.1.explore.judge={kind: llm, api_key_variable: KEY}"], "Set the judge's url"),
        (["evaluation.reward_model.name=SequenceClassification"], "would score nothing"),
        (["evaluation.reward_model.name=CausalLM", "evaluation.graders.sample=reward-model"], "is a language model"),
        (["data.sft=talk", "evaluation.graders.talk=mine:score"], "is never scored"),
        (["rl.phases.0.guidance={hold_until: 0, off_at: 0}"], "off from the start"),
        (["model.lora.modules=[]"], "nothing would be trained"),
        (["rewards.graders.sample=mine:grade"], "has no 'grade'. It defines: score"),
        (["evaluation.graders.sample=absent:grade"], "Cannot find the module"),
        (["rl.phases.3.loss=broken:loss"], "absent_library"),
        (["rewards.graders.sample=code"], "has no code problem"),
        (["data.benchmarks=[asks]"], "'asks' holds prompts with no reply"),
        (["model.chat_template=templates/chat.jinja"], "not a path"),
        (["model.chat_template='{{ bos_token }}Answer:'"], "drops the user's message"),
    ],
)
def test_a_dry_run_refuses(shell, overrides, expected):
    assert expected in dry_run(shell, *overrides, status=2)


def test_a_benchmark_s_grader_is_missed_before_any_training(shell, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="'asks' holds prompts with no reply"):
        shell.run_until("validate", "data.benchmarks=[asks]")
    (tmp_path / "git").symlink_to(shutil.which("git"))
    monkeypatch.setitem(shell.environment, "PATH", str(tmp_path))
    assert "no `bwrap`" in dry_run(shell, "data.benchmarks=[programs]", status=2)
    with pytest.raises(InputError, match="no `bwrap`"):
        shell.run_until("validate", "data.benchmarks=[programs]")


@pytest.mark.parametrize(("method", "lacking"), [("dpo", "preference pairs"), ("databc", "worked solutions")])
def test_a_later_phase_that_has_no_rows_to_learn_from_is_refused_before_any_training(tmp_path, method, lacking):
    shell = InProcess.init(tmp_path)
    write_json_lines(tmp_path / "data/bare/rows.jsonl", [{"question": f"{n}+7", "answer": n + 7} for n in range(400)])
    phases = f"rl.phases=[{{method: grpo, steps: 1}}, {{method: {method}, steps: 1}}]"
    with pytest.raises(InputError, match=f"Phase '{method}' .* {lacking}"):
        shell.run_until("prepare", "data={train: bare}", phases)


def test_a_single_stage_and_the_flow_refuse_too(shell):
    from nudgeflow.flows.retrain import retrain

    assert "never ends" in shell("nudgeflow", "stage", "ingest", "--set=rl.warmup_steps=10", status=2).stderr
    with shell.inside(), pytest.raises(InputError, match="never ends"):
        retrain.fn(["rl.warmup_steps=10"])


def test_settings_may_name_a_dataset_that_this_run_leaves_out(shell):
    remote = "data.sources.far={hub: a/b, revision: v1}"
    assert not dry_run(shell, "rewards.graders={talk: 'mine:score', far: math}", "data.sources.talk.sheet=x", remote)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["gate.min_gain=-1"], "a worse model passes"),
        (["gate.min_gain=-0.5"], "which is 50 points"),
        ([*BENCHMARK, "gate={guards: {test: 1}, require_approval: true}"], "no drop fails it"),
        (["evaluation.max_problems=4"], "no model can be promoted"),
        (["rewards.max_error_rate=1"], "never stops a run"),
        (["data.max_rejected_share=1"], "never stops a run"),
        (["gate.confidence=0.5"], "an equal model may pass 50% of the time"),
        (["rl.max_sampler_gap=1000"], "even stale weights pass"),
        (["rl.phases.3.loss.delta=15"], "no token is masked"),
        (["compute.engine={kind: builtin, arguments: [--quick]}"], "settings for vLLM"),
        (["sft.max_rows=16"], "SFT ends within 5 steps"),
        (["rl.teacher=larger"], "no phase has a method or a judge that uses one"),
    ],
)
def test_what_may_be_meant_is_allowed_with_a_warning(shell, overrides, expected):
    assert expected in dry_run(shell, *overrides)


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_no_recipe_is_refused(recipe):
    settings = parse_settings(read_params(recipe))
    refuse_ineffective(settings, set())
    assert len(list(cautions(settings))) == (settings.evaluation.max_problems == 4)


def test_refused_settings_can_still_be_read_for_the_registry_s_commands():
    settings = parse_settings(read_params(recipe_file("smoke"), [*BENCHMARK, "gate.guards={test: 5}"]))
    assert settings.gate.guards == {"test": 5}
