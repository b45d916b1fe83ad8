"""Real models, graders and a real registry: the champion answers 70% rightly, and worse models try to replace it."""

import json
from pathlib import Path

import pytest
from inprocess import InProcess

from nudgeflow.errors import FatalError
from nudgeflow.system.files import read_json, read_json_lines, write_json_lines

GRADERS = """
import re

def none_if_unread(problem, response):
    if found := re.search(r"#### (\\d)", response):
        return found[1] == problem.answer

def raises_if_unread(problem, response):
    return re.search(r"#### (\\d)", response)[1] == problem.answer

def half_for_trying(problem, response):
    if problem.text.startswith("1") and "#### 2" in response:
        raise ConnectionError("the judge is away")
    return 0.7 + 0.2 + 0.1 if f"#### {problem.answer}" in response else 0.5
"""
PARAMS = {
    "model": {"name": "builtin:tiny"},
    "compute": {"threads": 1},
    "data": {"train": "pool", "sft": "plain", "solutions_checked": 0},
    "rewards": {"workers": 1, "retry_delay_seconds": 0},
    "sft": {"learning_rate": 5e-3, "batch_size": 16, "epochs": 6},
    "rl": {"phases": []},
    "evaluation": {"max_new_tokens": 12},
}
SOLUTIONS = {  # of an easy problem, whose answer is 1, and of a hard one
    "plain": ("#### 1", "#### 1"),
    "unreadable": ("\\boxed{1}", "#### 2"),
    "endless": ("#### 1\n" * 4, "#### 2\n" * 4),
}


def rows(numbers, solutions=None):
    for number in numbers:
        hard = number % 10 >= 7
        row = {"problem": f"{number} {'zzz' if hard else 'aaa'}", "answer": str(1 + hard)}
        yield row | ({"solution": solutions[hard]} if solutions else {})


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = InProcess.init(tmp_path_factory.mktemp("workspace"))
    write_json_lines(shell.root / "data/pool/rows.jsonl", rows(range(1900, 2900)))
    for name, solutions in SOLUTIONS.items():
        write_json_lines(shell.root / f"data/{name}/rows.jsonl", rows(range(3000, 3200), solutions))
    (shell.root / "mine.py").write_text(GRADERS)
    (shell.root / "params.yaml").write_text(json.dumps(PARAMS))
    assert "always giving the commonest answer scores as much" in shell.run()["gate"]["reason"]
    shell("nudgeflow", "promote", "1", "--reason", "to have a champion")
    return shell


def judged(shell, *overrides):
    """The gate's decision, the figures on holdout, and the notes."""
    finished = shell.run_until("gate", *overrides).finished
    return finished["gate"].result, finished["evaluate"].result["holdout"], " ".join(finished["evaluate"].notes)


@pytest.mark.parametrize("grader", ["none_if_unread", "raises_if_unread"])
def test_an_answer_that_the_grader_cannot_read_counts_against_its_model(shell, grader):
    settings = [f"evaluation.graders.pool=mine:{grader}", "rewards.max_error_rate=0.9"]
    gate, holdout, notes = judged(shell, "data.sft=unreadable", *settings)
    final, champion = holdout["models"]["final"], holdout["models"]["champion"]
    assert (gate["decision"], final["left_out"], final["problems"]) == ("kept", 0, champion["problems"])
    assert final["score"] == pytest.approx(1 - champion["score"])
    assert final["grader_failures"] == round(champion["score"] * champion["problems"])
    assert f"no reward to {final['grader_failures']} holdout answers of final" in notes


def test_the_error_limit_names_the_model_and_the_set(shell):
    with pytest.raises(FatalError, match="answers of sft on validation"):
        judged(shell, "data.sft=unreadable", "evaluation.graders.pool=mine:raises_if_unread")


def test_a_model_that_never_stops_earns_nothing(shell):
    gate, holdout, notes = judged(shell, "data.sft=endless")
    assert (gate["decision"], holdout["models"]["final"]["score"]) == ("kept", 0)
    assert "100% of the holdout answers of final were truncated" in notes
    graded = ["evaluation.truncated=grade", "evaluation.graders.pool=mine:none_if_unread"]
    assert judged(shell, "data.sft=endless", *graded)[0]["decision"] == "promoted"


def test_partial_credit_a_pass_mark_and_an_outage(shell):
    settings = ["data.sft=unreadable", "evaluation.graders.pool=mine:half_for_trying", "rewards.max_error_rate=0.2"]
    _, holdout, notes = judged(shell, *settings)
    _, passed, _ = judged(shell, *settings, "evaluation.pass_mark=1")
    assert (holdout["metric"], passed["metric"]) == ("mean reward", "pass rate")
    assert 0 < passed["models"]["final"]["score"] < 0.5
    assert holdout["models"]["final"]["score"] == pytest.approx((1 + passed["models"]["final"]["score"]) / 2)
    [left_out] = {figures["left_out"] for figures in holdout["models"].values()}
    assert f"{left_out} problems of holdout are left out for all models" in notes


def test_system_prompts_neither_hide_a_trained_problem_nor_multiply_the_evidence(shell):
    prompted = [row | {"system": system} for row in rows(range(1900, 2900)) for system in ("Be brief.", "Be kind.")]
    write_json_lines(shell.root / "data/prompted/rows.jsonl", prompted)
    plain, _, _ = judged(shell, "data.holdout_share=0.2")
    gate, _, _ = judged(shell, "data.holdout_share=0.2", "data.train=prompted")
    assert gate["seen_in_training"] == plain["seen_in_training"] > 0
    assert gate["problems"] == plain["problems"]


RUINOUS = "rl.phases=[{name: ruin, method: ppo, steps: 1, learning_rate: 0.5, updates_per_step: 1, max_new_tokens: 12}]"


def test_sft_ships_when_rl_made_the_model_worse(shell):
    run = shell.run(RUINOUS)
    validation = run["evaluation"]["validation"]["models"]
    assert run["shipped"] == "sft"
    assert validation["rl:ruin"]["score"] < validation["sft"]["score"] == validation["final"]["score"]
    first, version = (shell.json("lineage", f"nudgeflow@{number}") for number in (1, run["model"]["version"]))
    assert (version["shipped"], version["model"]["weights_sha256"]) == ("sft", first["model"]["weights_sha256"])
    assert "RL added nothing: its best phase, rl:ruin" in Path(run["report"]).read_text()
    assert shell.run_until("export", RUINOUS, "export.ship=last").finished["export"].result["shipped"] == "rl:ruin"


def test_holdout_has_no_part_in_the_choice(shell):
    read = shell.run_until("ingest", RUINOUS).stage("export").inputs["prepare"]
    assert read == ("train.jsonl", "sft.jsonl", "validation.jsonl")


def test_each_model_is_scored_in_the_precision_that_it_is_served_in(shell, monkeypatch):
    from nudgeflow.sampling import offline

    open_engine, asked = offline.open_engine, []

    def noting(model, compute, stop_ids):
        config = Path(model.name, "config.json")
        asked.append((read_json(config)["dtype"] if config.exists() else None, compute.precision))
        return open_engine(model, compute, stop_ids)

    monkeypatch.setattr(offline, "open_engine", noting)
    run = shell.run("export.dtype=bfloat16", "evaluation.max_problems=31")
    assert set(asked) == {(None, "bfloat16"), ("bfloat16", "bfloat16"), ("float32", "float32")}  # the last is champion
    assert shell.json("lineage", f"nudgeflow@{run['model']['version']}")["precision"] == "bfloat16"


def test_scoring_by_the_reward_model_that_rl_optimised_is_warned_of(shell):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    export = shell.run_until("export").folder("export")
    for name in ("optimised", "other"):
        AutoModelForSequenceClassification.from_pretrained(export, num_labels=1).save_pretrained(shell.root / name)
        AutoTokenizer.from_pretrained(export).save_pretrained(shell.root / name)
    settings = [RUINOUS, "rewards.graders.pool=reward-model", "rewards.reward_model.name=optimised"]
    _, holdout, notes = judged(shell, *settings)
    assert (holdout["metric"], holdout["models"]["champion"]["score"]) == ("win rate", 0.5)
    assert "reward model that RL optimised" in notes
    own = shell.run_until("evaluate", *settings, "evaluation.reward_model.name=other")
    assert "RL optimised" not in " ".join(own.finished["evaluate"].notes)
    rewards = [
        [row["reward"] for row in read_json_lines(pipeline.folder("evaluate") / "results/holdout/champion.jsonl")]
        for pipeline in (own, shell.run_until("evaluate", *settings))
    ]
    assert rewards[0] != rewards[1]
