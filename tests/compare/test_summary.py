"""The arithmetic of a comparison, on figures that can be checked by hand."""

import numpy as np
import pytest
from scipy import stats

from nudgeflow.comparison.results import EQUAL_TIME, estimate, plot_curves, plot_scores, summarise, tables


def run(method, seed, scores, seconds):
    costs = {"samples": [0, 10, 20], "tokens": [0, 100, 200], "cpu_seconds": [0, seconds / 2, seconds]}
    curve = {"step": [0, 1, 2], **costs, "seconds": [0, 50, 100], "score": scores}
    return {"method": method, "seed": seed, "scores": {"validation": scores[-1]}, "curve": curve}


RUNS = [
    run("plain", 0, [0, 0.1, 0.2], 4),
    run("plain", 1, [0, 0.3, 0.6], 4),
    run("slow", 1, [0, 0.6, 0.7], 16),
    run("slow", 0, [0, 0.2, 0.3], 16),
    run("worse", 0, [0, 0.1, 0.1], 4),
    run("worse", 1, [0, 0.1, 0.1], 4),
]


def test_the_interval_is_students():
    values = np.random.default_rng(0).random(5).tolist()
    assert estimate(values)["interval"] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert estimate([0.5]) == {"mean": 0.5, "interval": None}


def test_differences_are_paired_by_seed():
    plain, slow, _ = summarise(RUNS, "cpu_seconds")["methods"]
    assert plain["minus_baseline"] is None
    assert slow["scores"]["validation"]["interval"][0] < 0
    assert slow["minus_baseline"]["validation"]["interval"] == pytest.approx([0.1, 0.1])


def test_a_method_may_win_by_samples_and_lose_by_time():
    result = summarise(RUNS, "cpu_seconds")
    _, slow, worse = result["methods"]
    assert result["equal_seconds"] == 4
    assert slow["minus_baseline"][EQUAL_TIME]["mean"] == pytest.approx(0.2 - 0.4)
    assert slow["cost_to_match_baseline"] == pytest.approx({"samples": 10, "tokens": 100, "seconds": 8})
    assert worse["cost_to_match_baseline"] is None
    assert summarise(RUNS, "seconds")["methods"][1]["minus_baseline"][EQUAL_TIME]["mean"] == pytest.approx(0.1)


@pytest.mark.parametrize(("runs", "gain"), [(RUNS, "+10.0 [+10.0, +10.0]"), ([RUNS[0], RUNS[3]], "+10.0")])
def test_tables_and_plots_with_and_without_intervals(runs, gain, tmp_path):
    result = summarise(runs, "cpu_seconds") | {"runs": runs, "before_rl": {}}
    _, (header, rows), _ = tables(result)
    assert (header, rows[0][:2]) == (["minus plain", "validation", "validation at 4 s"], ["slow", gain])
    for plot in (plot_curves, plot_scores):
        plot(result, tmp_path / "plot.png")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
