import json

import pytest

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.data.validation import validate
from nudgeflow.errors import InputError
from nudgeflow.rewards.graders import open_grader

GOOD = [{"question": f"{n}+1", "answer": str(n + 1), "solution": f"#### {n + 1}", "level": n % 5} for n in range(40)]


@pytest.fixture
def validated(ingested, tmp_path):
    def run(rows, champion=None, **options):
        with open_grader(RewardSettings()) as grader:
            return validate(*ingested({"mine": rows}, **options), tmp_path / "out", grader, champion)

    return run


def test_a_few_faults_are_warned_about_with_their_lines(validated, tmp_path):
    faulty = [
        GOOD[0],
        GOOD[1] | {"answer": "9"},
        {"question": "7*7", "answer": "49", "solution": "#### 48"},
        {"question": "", "answer": "1"},
        {"question": ["a"], "answer": "1"},
        {"question": "long " * 2000, "answer": "2,5"},
    ]
    result = validated(GOOD + faulty)
    assert result["passed"]
    expected = {"repeat": 41, "conflicting": 42, "grader": 43, "empty": 44, "schema": 45, "characters": 46, "comma": 46}
    assert len(result["warnings"]) == len(expected)
    for finding, line in expected.items():
        assert any(finding in warning and f"mine.jsonl, line {line}" in warning for warning in result["warnings"])
    assert len((tmp_path / "out/rejects.jsonl").read_text().splitlines()) == 5


def test_many_faults_stop_the_run_and_still_leave_data_docs(validated, tmp_path):
    rows = [row | {"solution": "#### 0"} for row in GOOD[:20]] + [
        row | {"answer": "", "solution": ""} for row in GOOD[20:]
    ]
    result = validated(rows, solutions_checked=10)
    assert not result["passed"]
    assert "20 of 40: mine.jsonl, line 21: no answer" in result["failures"][0]
    assert "fail their own grader (10 of 10" in result["failures"][1]
    assert (tmp_path / "out/data_docs/index.html").is_file()


@pytest.mark.parametrize("rows", [[], [{"question": "1+1", "answer": ""}]])
def test_a_dataset_with_nothing_usable_stops_the_run(validated, rows):
    assert ("no rows", "no answer")[len(rows)] in validated(rows)["failures"][0]


def test_drift_is_measured_from_the_champions_profile(validated, tmp_path):
    validated(GOOD)
    champion = json.loads((tmp_path / "out/profile.json").read_text())
    assert validated(GOOD, champion) == {
        "passed": True,
        "failures": [],
        "warnings": [],
        "solutions": {"mine": {"correct": 40}},
    }
    changed = [{"question": f"What is the sum of {n} and 1?", "answer": n + 1} for n in range(10)]
    failures = validated(changed, champion, on_drift="stop")["failures"]
    for failure, finding in zip(failures, ("half as many rows", "prompt lengths", "has_solution"), strict=True):
        assert finding in failure


def test_users_expectations_run_and_their_text_stays_text(validated, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    expectations = [
        {"type": "expect_column_values_to_not_match_regex", "kwargs": {"column": "prompt", "regex": markup[:12]}},
        {"type": "expect_column_max_to_be_between", "kwargs": {"column": "level", "max_value": 3}, "severity": "warn"},
        {"type": "expect_column_distinct_values_to_be_in_set", "kwargs": {"column": "topic", "value_set": ["sums"]}},
        {"type": "expect_column_values_to_be_between", "kwargs": {"column": "prompt", "max_value": 3}},
    ]
    result = validated([*GOOD, {"question": markup, "answer": "1", "topic": markup}], expectations=expectations)
    assert "mine.jsonl, line 41" in result["failures"][0]
    assert "could not be evaluated" in result["failures"][2]
    assert "found 4" in result["warnings"][0]
    pages = "".join(page.read_text() for page in (tmp_path / "out/data_docs").rglob("*.html"))
    assert "&lt;img src=x" in pages
    assert "<img src=x" not in pages


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("expect_column_values_to_be_uniqe", {}, "Did you mean expect_column_values_to_be_unique"),
        ("expect_column_values_to_be_unique", {"column": "topic"}, "no column 'topic'.*level"),
        ("expect_column_values_to_be_unique", {"colum": "prompt"}, "correct the kwargs"),
    ],
)
def test_a_mistaken_expectation_is_explained(validated, name, kwargs, message):
    with pytest.raises(InputError, match=message):
        validated(GOOD, expectations=[{"type": name, "kwargs": kwargs}])
