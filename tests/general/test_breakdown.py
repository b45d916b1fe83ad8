import pytest
from sklearn.metrics import f1_score

from nudgeflow.data.profile import label_drift
from nudgeflow.evaluation.breakdown import break_down
from nudgeflow.problem import Problem


def broken_down(golds, results):
    problems = {str(n): Problem(str(n), "?", "general", answer=gold) for n, gold in enumerate(golds)}
    return break_down(problems, [{"id": str(n), "score": 0.0, **result} for n, result in enumerate(results)])


def test_f1_is_that_of_scikit_learn_and_an_answer_without_a_label_is_a_miss():
    golds, given = list("aaaabbbc"), ["a", "A", "b", None, "b", "a", "a", "d"]
    figures = broken_down(golds, [{"label": label} if label else {} for label in given])
    expected = f1_score(golds, [(label or "-").lower() for label in given], labels=list("abcd"), average=None)
    assert [each["f1"] for each in figures["classes"].values()] == pytest.approx(expected)
    assert figures["macro_f1"] == pytest.approx(expected.mean())
    assert figures["confusions"][0] == {"gold": "b", "given": "a", "count": 2}


def test_a_truncated_answer_misses_the_fields_of_its_gold():
    golds = [{"date": 1}, {"date": 2}, {"time": 3}, {"time": 4}]
    results = [{"parts": {"date": 1.0}}, {}, {"parts": {"time": 1.0}}, {"score": None}]
    parts = broken_down(golds, results)["parts"]
    assert parts == {"date": {"score": 0.5, "problems": 2}, "time": {"score": 1, "problems": 1}}


def test_the_label_that_moved_most_comes_first():
    drift = label_drift({"labels": {"a": 5, "b": 5}}, {"labels": {"a": 4, "b": 6, "new": 10}})
    assert drift == [("new", 0, 0.5), ("a", 0.5, 0.2), ("b", 0.5, 0.3)]
    assert label_drift({}, {"labels": {"a": 1}}) == []
