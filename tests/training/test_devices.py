"""Training under simulated CUDA, where a tensor on the wrong device fails, and what a second thread may do to a GPU."""

import threading

import pytest
import sums
import torch
from training.simulated_cuda import GPU, simulated_cuda

from nudgeflow.algorithms.ratings import Rated
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.forms import Form
from nudgeflow.config.training import SftSettings
from nudgeflow.feedback.records import assistant_turn
from nudgeflow.problem import Problem
from nudgeflow.sampling.builtin.graphs import HostReads
from nudgeflow.training import PhaseInputs, train_sft
from nudgeflow.training.feedback import Lessons, train_feedback


@pytest.fixture
def cuda(sft):
    with simulated_cuda():
        yield


def test_the_simulation_catches_a_tensor_on_the_wrong_device(cuda):
    here, there = torch.ones(2), torch.ones(2, device=GPU)
    assert ((there + 1).device, there.cpu().device.type, there[here.long()].device) == (GPU, "cpu", GPU)
    for fault in (lambda: here + there, lambda: here[there.long()], there.numpy):
        with pytest.raises((RuntimeError, TypeError), match="cuda"):
            fault()


def test_sft_with_validation(cuda, tmp_path, problems):
    settings = SftSettings(batch_size=4, validate_every=2, word_dropout=0.1)
    inputs = PhaseInputs(validation=problems[:2], validation_grader=sums.LastLineGrader())
    assert train_sft(sums.job(tmp_path), settings, problems[:8], inputs=inputs)["steps"] == 2


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("nfpo", {"guidance": "refkl"}),
        ("rrl", {}),
        ("opd", {"teacher": "builtin:tiny"}),
        ("nudge", {"explore": {"judge": {"kind": "teacher", "min_ratio": 0.5}}}),
    ],
)
def test_rl(cuda, tmp_path, sft, problems, method, settings):
    phase = sums.phase(method, 1, max_new_tokens=12, truncated="grade", **settings)
    assert sums.run_phase(sums.job(tmp_path), phase, problems, sft, sums.AlternatingGrader())["updates"]


@pytest.mark.parametrize("loss", ["likelihood", "kto"])
def test_feedback_within_a_form(cuda, tmp_path, loss):
    rows = [Problem(str(number), str(number)) for number in range(4)]
    rated = [Rated(row, assistant_turn("pay"), number % 2) for number, row in enumerate(rows)]
    rated.append(Rated(rows[0], assistant_turn("pay"), correction=assistant_turn("ship")))
    lessons = Lessons(rated, form=Form(choices=["pay", "ship"]))
    assert train_feedback(sums.job(tmp_path), FeedbackSettings(loss=loss), lessons)["updates"] == 1


@pytest.mark.parametrize(
    ("operation", "waits"),
    [
        (lambda each: each[torch.arange(2)] * 2, False),
        (lambda each: each[each > 0], True),
        (torch.nonzero, True),
        (lambda each: each.sum().item(), True),
    ],
)
def test_only_this_threads_reads_of_the_gpu_keep_a_step_out_of_graphs(monkeypatch, operation, waits):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with HostReads() as reads:
        (other := threading.Thread(target=torch.ones(1).item)).start()
        other.join()
        operation(torch.ones(3))
    assert bool(reads.first) == waits
