"""Validation during an RL phase."""

import os
import signal
import time
from dataclasses import replace

import pytest
import sums
from pydantic import ValidationError

from nudgeflow.errors import InputError
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.metric import Metric

REPLAY = {"probability": 0.8, "ramp_steps": 0, "revisit": True}


class ScriptedValidation(sums.LastLineGrader):
    """Gives the validation problems these scores in turn, and grades all others truly."""

    def __init__(self, validation, scores, pause=0.0):
        self.ids, self.scores, self.pause = {problem.id for problem in validation}, iter(scores), pause

    def grade(self, problems, responses):
        if problems[0].id not in self.ids:
            return super().grade(problems, responses)
        time.sleep(self.pause)
        return [Grade("correct", next(self.scores))] * len(problems)


@pytest.fixture
def run(tmp_path, sft, problems):
    """Gives a phase's result, its log, and the bytes of its weights."""

    def run(name, phase, scores=None, stop_at=None, pause=0.0):
        log, validation = [], problems[-12:]
        job = sums.job(tmp_path / name, checkpoints=tmp_path / name / "checkpoints", device="cpu")

        def report(step, steps, metrics):
            log.append((step, metrics))
            if step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

        grader = scores and ScriptedValidation(validation, scores, pause)
        metric = Metric(truncated="grade")  # or an answer that runs on would lower a scripted score
        job = replace(job, report=report)
        result = sums.run_phase(job, phase, problems[:-12], sft, grader, validation, metric=metric)
        return result, log, {path.name: path.read_bytes() for path in job.output.rglob("*.safetensors")}

    return run


def without_times(result):
    curve = {name: values for name, values in result["validation"]["curve"].items() if "seconds" not in name}
    return result | {"validation": result["validation"] | {"curve": curve}}


def test_training_is_the_same_with_and_without_it(run):
    totals, _, weights = run("without", sums.phase("mintrl", 3))
    result, log, validated_weights = run("with", sums.phase("mintrl", 3, validate_every=2))
    validation = result.pop("validation")
    assert (result, validated_weights) == (totals, weights)
    curve = validation["curve"]
    assert (curve["step"], curve["samples"], validation["kept_step"]) == ([0, 2, 3], [0, 32, 48], 3)
    assert totals["cut_tokens"] > 0
    assert curve["tokens"][-1] == totals["tokens"] + totals["cut_tokens"]
    logged = {step: metrics["validation_score"] for step, metrics in log if "validation_score" in metrics}
    assert logged == dict(zip(curve["step"], curve["score"], strict=True))


def test_the_curve_counts_the_steps_time_and_not_its_own(run):
    result, log, _ = run("slow", sums.phase("grpo", validate_every=1), scores=[0.0] * 3, pause=0.1)
    for clock in ("seconds", "cpu_seconds"):
        first, second = (metrics[clock] for _, metrics in log[1:])
        assert result["validation"]["curve"][clock] == [0, first, first + second]


def test_the_best_weights_are_handed_on_even_across_a_resume(run):
    phase = sums.phase("rrl", 4, explore=REPLAY | {"warmup_steps": 0}, validate_every=1, keep="best")
    result, _, weights = run("whole", phase, scores=[0.1, 0.6, 0.6, 0.2, 0.3])
    assert (result["validation"]["kept_step"], result["validation"]["score"]) == (2, 0.6)
    _, _, after_two = run("two", sums.phase("rrl", 2, explore=REPLAY | {"warmup_steps": 0}))
    assert weights == after_two
    assert set(weights) == {"model.safetensors", "critic.safetensors"}

    with pytest.raises(SystemExit, match="143"):
        run("broken", phase, scores=[0.1, 0.6, 0.6, 0.2], stop_at=3)
    resumed, log, resumed_weights = run("broken", phase, scores=[0.3])
    assert [step for step, _ in log] == [4]
    assert without_times(resumed) == without_times(result)
    assert {name: resumed_weights[name] for name in weights} == weights
    assert sorted(seconds := resumed["validation"]["curve"]["seconds"]) == seconds


def test_a_phase_ends_when_validation_stops_rising(run):
    phase = sums.phase("grpo", 50, validate_every=1, patience=2, keep="best")
    result, _, _ = run("stalled", phase, scores=[0.1, 0.3, 0.2, 0.4, 0.4, 0.3])
    assert (result["steps"], result["validation"]["score"]) == (5, pytest.approx(0.4))


def test_a_phase_that_only_harms_hands_on_its_start(run, sft):
    _, _, weights = run("worse", sums.phase("grpo", validate_every=2, keep="best"), scores=[0.5, 0.4])
    assert weights["model.safetensors"] == (sft / "model" / "model.safetensors").read_bytes()


def test_it_needs_a_period_and_problems(tmp_path, sft, problems):
    with pytest.raises(ValidationError, match="set validate_every"):
        sums.phase("grpo", keep="best")
    with pytest.raises(InputError, match="no validation problems"):
        sums.run_phase(sums.job(tmp_path), sums.phase("grpo", validate_every=1), problems, sft)
