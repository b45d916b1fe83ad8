"""What a run says before its long stages: the rows that they will not see, and how long they should take."""

import json

import pytest
from inprocess import InProcess

from nudgeflow.config.loading import parse_settings
from nudgeflow.config.model import ModelSettings
from nudgeflow.pipeline import duration
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.speed import BUILTIN_SIZES, Speed, Speeds, measure_speeds
from nudgeflow.pipeline.store import Manifest
from nudgeflow.system.files import write_json_lines
from nudgeflow.training.footprint import shape_of

SETTINGS = ["data={train: mine, max_prompt_tokens: 100}", "rl=off", "sft={epochs: 1}"]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = InProcess.init(tmp_path_factory.mktemp("outlook"))
    rows = [{"text": f"thing {row} broke", "label": "repair" if row % 2 else "refund"} for row in range(300)]
    long = [{"text": f"{row} " + "word " * 50, "label": "refund"} for row in range(7)]
    write_json_lines(shell.root / "rows.jsonl", [*rows, *long, *rows[:2]])
    shell("nudgeflow", "data", "add", "mine", "rows.jsonl")
    shell.run_until("prepare", *SETTINGS)
    return shell


def said(shell, *settings):
    options = [f"--set={each}" for each in (*SETTINGS, *settings)]
    return " ".join(json.loads(shell("nudgeflow", "run", "--dry-run", "--json", *options).stdout)["notes"])


def test_dropped_rows_are_counted_by_reason_though_the_stage_is_cached(shell):
    expected = 'mine: 7 as "prompt too long" (to keep them, raise data.max_prompt_tokens from 100); 2 as "duplicate".'
    assert expected in said(shell)
    assert expected in shell("nudgeflow", "stage", "prepare", *(f"--set={each}" for each in SETTINGS)).stderr


def test_answers_that_cannot_fit_are_counted(shell):
    """A label takes six bytes and the stop token."""
    assert "max_new_tokens" not in said(shell, "evaluation.max_new_tokens=7")
    assert "set evaluation.max_new_tokens to 7" in said(shell, "evaluation.max_new_tokens=6")


def test_rows_that_later_stages_skip_are_counted(shell):
    assert "max_rows" not in said(shell) and "max_problems" not in said(shell)
    notes = said(shell, "sft.max_rows=10", "evaluation.max_problems={holdout: 3}", "gate.min_problems=2")
    assert "SFT uses at most 10 of" in notes and "Only 3 of the" in notes and "rows of validation" not in notes


def test_the_estimate_follows_the_work(shell, monkeypatch):
    slow = Speed(parameters=10**9, trained=10**9, layers=1, width=4, flops=1e11, bandwidth=1e15)
    monkeypatch.setattr(duration, "measure_speeds", lambda _: Speeds(slow, slow))
    # Some 255 rows of 16 tokens, at 0.06 seconds a token, take four minutes an epoch.
    assert "should take about 7 hours." in said(shell, "sft.epochs=100")
    assert "should take about 3 days, or less" in said(shell, "sft={epochs: 1000, validate_every: 9999, patience: 1}")


def test_on_other_machines_only_earlier_runs_tell(shell, monkeypatch):
    with shell.inside():
        pipeline = Pipeline.load([*SETTINGS, "compute.hosts=2"])
    waiting = [pipeline.stage("sft"), pipeline.stage("evaluate")]
    assert duration.describe_duration(pipeline, waiting) is None
    monkeypatch.setattr(pipeline, "newest", lambda _: Manifest.model_construct(seconds=1200))
    assert "took about 40 minutes when they last ran" in duration.describe_duration(pipeline, waiting)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (3, "a minute"),
        (130, "2 minutes"),
        (1390, "25 minutes"),
        (2570, "40 minutes"),
        (9500, "3 hours"),
    ],
)
def test_a_duration_is_rounded(seconds, words):
    assert duration.in_words(seconds) == f"about {words}"


def test_the_sizes_of_the_built_in_models_are_right():
    for name, size in BUILTIN_SIZES.items():
        shape = shape_of(ModelSettings(name=name))
        assert size == (shape.parameters, shape.layers)


def test_any_other_model_is_measured_with_its_own_size(tmp_path):
    from transformers import AutoConfig

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    AutoConfig.for_model("llama", vocab_size=100, **sizes).save_pretrained(tmp_path)
    training, serving = measure_speeds(parse_settings({"model": {"name": str(tmp_path)}, "data": {}}))
    assert (training.layers, serving.width) == (3, 4) and training.flops > 0 and serving.bandwidth > 0
