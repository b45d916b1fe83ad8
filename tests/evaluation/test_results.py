from nudgeflow.evaluation.scores import score_models
from nudgeflow.evaluation.sets import distinct_problems
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.metric import Metric


def test_a_result_keeps_the_label_and_the_parts_of_its_grade():
    problems = [Problem(name, name, "general", answer="yes") for name in "ab"]
    grades = [Grade("wrong", 0.5, parts={"date": 1.0, "time": 0.0}, label="no"), Grade.of("wrong", "truncated")]
    first, second = score_models(Metric(), problems, {"final": grades}, "final")["final"]
    assert (first["label"], first["parts"]) == ("no", {"date": 1.0, "time": 0.0})
    assert not {"label", "parts"} & set(second)


def test_a_question_is_scored_once_for_each_of_its_json_golds():
    golds = [{"a": 1, "b": [2]}, {"b": [2], "a": 1}, {"a": 2}]
    rows = [Problem(str(row), "the same", "general", answer=gold, aliases=["one"]) for row, gold in enumerate(golds)]
    problems, _ = distinct_problems(rows, "holdout", None)
    assert sorted(problem.answer["a"] for problem in problems) == [1, 2]
