import json
import re

import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.generator import write_sample_data
from nudgeflow.data.remote import fetch

LOSSES = re.compile("give away|get lost|borrows|takes|drop|donate|eats|post")


@pytest.fixture
def reworded(tmp_path):
    write_sample_data(tmp_path / "rows.jsonl", "reworded", 400, seed=0)
    return [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]


def events(row):
    return row["question"].split(". ")[1:-1]


def test_each_answer_follows_from_its_question(reworded):
    for row in reworded:
        start, *changes = map(int, re.findall(r"\d+", row["question"]))
        signed = [-n if LOSSES.search(event) else n for event, n in zip(events(row), changes, strict=True)]
        assert row["answer"].splitlines()[-1] == f"#### {start + sum(signed)}"


def test_no_worked_solution_shows_the_phrases_of_the_other_rows(reworded):
    worked, bare = (
        {re.sub(r"\d+", "", event) for row in reworded if ("=" in row["answer"]) == is_worked for event in events(row)}
        for is_worked in (True, False)
    )
    assert (len(worked), len(bare)) == (4, 12)
    assert not worked & bare


def test_chains_are_true_distinct_and_seeded(tmp_path):
    source = Source(chains={"steps": [9, 12], "rows": 50})
    assert fetch(source, tmp_path / "a") == fetch(source, tmp_path / "b")
    rows = [json.loads(line) for line in (tmp_path / "a/chains.jsonl").read_text().splitlines()]
    assert len({row["question"] for row in rows}) == 50
    for row in rows:
        total, *pair, limit = map(int, re.findall(r"\d+", row["question"]))
        count = 0
        while total <= limit:
            total, count = total + pair[count % 2], count + 1
        assert 9 <= count == row["answer"].count("\n") <= 12
        assert row["answer"].endswith(f"#### {total}")
