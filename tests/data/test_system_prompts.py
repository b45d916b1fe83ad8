"""A system prompt decides no row's split, and hides no trained row from the gate."""

import json
import os
from dataclasses import replace

import pytest
from inprocess import InProcess

from nudgeflow.config.data import DataSettings
from nudgeflow.data.identity import known_ids, question_id, seen_in_training
from nudgeflow.data.ingest import read_entries
from nudgeflow.data.prepare import split_of
from nudgeflow.errors import InputError
from nudgeflow.pipeline.kept_splits import KEPT_SPLITS, read_kept_splits
from nudgeflow.pipeline.store import MANIFEST
from nudgeflow.problem import read_problems
from nudgeflow.system.files import write_json, write_json_lines
from nudgeflow.workspace.repository import Workspace

SPLITS = ("train", "validation", "holdout")


def sums(system=None, numbers=range(200), answer=1):
    return [{"question": f"{n}+1", "answer": str(n + answer), "system": system, "n": n} for n in numbers]


def as_messages(rows, role="system"):
    def turns(row):
        return [{"role": role, "content": row["system"]}, {"role": "user", "content": row["question"]}]

    return [{"messages": turns(row), "answer": row["answer"], "n": row["n"]} for row in rows]


def problems(output, *splits):
    return [problem for split in splits for problem in read_problems(output / f"{split}.jsonl")]


def placed(output):
    return {split: {problem.meta["n"] for problem in problems(output, split)} for split in SPLITS}


@pytest.fixture
def split_as_released(ingested):
    """Stores a prepare stage as the first release did, which split by the hash of the whole prompt."""

    def store(root, rows, age=0):
        folder = Workspace(root).state("stages", "prepare", f"released{age}")
        found = [entry.problem for entry in read_entries(ingested({"a": rows})[1], "a")]
        for split in SPLITS:
            own = [problem.to_dict() for problem in found if split_of(problem.id, DataSettings()) == split]
            write_json_lines(folder / f"{split}.jsonl", own)
        write_json(folder / MANIFEST, {})
        os.utime(folder / MANIFEST, (1e9 - age, 1e9 - age))
        return folder

    return store


@pytest.mark.parametrize(
    "rows",
    [
        sums("Be brief."),
        as_messages(sums("Think first.")),
        as_messages(sums("Think first."), role="developer"),
        [row | {"system": f"You are tutor {row['n']}."} for row in sums()],
        sums("Be brief.", range(100)) + sums(None, range(100, 200)),
    ],
)
def test_rows_stay_where_they_are_without_a_system_prompt(prepared, tmp_path, split_as_released, rows):
    assert placed(prepared({"a": rows})[1]) == placed(split_as_released(tmp_path, sums()))


def test_a_question_keeps_each_system_prompt_and_gold_in_one_split(prepared):
    _, output = prepared({"a": [row for k in range(12) for row in sums(f"Add {k} more.", answer=1 + k)]})
    assert len(problems(output, *SPLITS)) == 2400
    assert len(set(map(question_id, problems(output, *SPLITS)))) == 200
    assert placed(output) == placed(prepared({"a": sums()})[1])


def test_content_in_the_system_message_is_split_by_that_content(prepared):
    def documents(preamble):
        return [row | {"system": preamble + row["question"], "question": "Work it out."} for row in sums()]

    _, output = prepared({"a": documents("")})
    assert len(problems(output, *SPLITS)) == 200
    assert 10 < len(problems(output, "holdout")) < 30
    assert not seen_in_training(problems(output, "holdout"), known_ids(problems(output, "train")))
    assert placed(prepared({"a": documents("You are a tutor.\nSum: ")})[1]) == placed(output)


@pytest.mark.parametrize(("then", "now"), [(None, "Be brief."), ("Be brief.", None), ("Be brief.", "Think first.")])
def test_a_trained_row_is_recognised_under_another_system_prompt(prepared, then, now):
    trained = problems(prepared({"a": sums(then)})[1], "train")
    holdout = problems(prepared({"a": sums(now)}, holdout_share=0.5)[1], "holdout")
    met_again = {problem.id for problem in holdout if problem.meta["n"] in {each.meta["n"] for each in trained}}
    assert 0 < len(met_again) < len(holdout)
    assert seen_in_training(holdout, known_ids(trained)) == met_again


@pytest.mark.parametrize(("then", "now"), [("", "Be brief.\n"), ("Be brief: ", ""), ("Be brief. ", "Think first. ")])
def test_a_trained_row_is_recognised_under_another_instruction_in_its_text(prepared, then, now):
    old, new = (
        prepared({"a": [row | {"question": text + row["question"]} for row in sums()]})[1] for text in (then, now)
    )
    moved = {problem.id for problem in problems(new, "holdout") if problem.meta["n"] in placed(old)["train"]}
    assert moved
    assert seen_in_training(problems(new, "holdout"), known_ids(problems(old, "train"))) == moved


@pytest.mark.parametrize("now", ["Be brief.", "Think first.", None])
def test_a_released_workspace_keeps_its_splits_and_knows_its_trained_rows(prepared, tmp_path, split_as_released, now):
    split_as_released(tmp_path, sums("An older one."), age=1)
    released = split_as_released(tmp_path, sums("Be brief."))
    _, output = prepared({"a": sums(now)}, kept=read_kept_splits(Workspace(tmp_path)))
    assert placed(output) == placed(released)
    trained_on = {problem.id for problem in problems(released, "train")}
    seen = seen_in_training(problems(output, *SPLITS), trained_on)
    assert seen == {problem.id for problem in problems(output, "train")}


def test_a_clone_without_the_kept_splits_still_knows_the_trained_rows(prepared, tmp_path, split_as_released):
    trained = problems(split_as_released(tmp_path, sums("Be brief.")), "train")
    holdout = problems(prepared({"a": sums("Be brief.")})[1], "holdout")
    moved = {problem.id for problem in holdout if replace(problem, aliases=[]) in trained}
    assert moved
    assert seen_in_training(holdout, {problem.id for problem in trained}) == moved


def test_a_released_workspace_without_system_prompts_gets_no_file(tmp_path, split_as_released):
    split_as_released(tmp_path, sums())
    assert read_kept_splits(Workspace(tmp_path)) == {}
    assert not (tmp_path / KEPT_SPLITS).exists()


@pytest.mark.parametrize("content", ["<<<<<<< HEAD", "[]", '{"a": []}', '{"a": ["xyz"]}', '{"a": 1}'])
def test_a_damaged_file_of_kept_splits_is_refused(tmp_path, content):
    (tmp_path / KEPT_SPLITS).write_text(content)
    with pytest.raises(InputError, match=f"{KEPT_SPLITS} is damaged"):
        read_kept_splits(Workspace(tmp_path))


def test_the_prepare_stage_keeps_released_splits_after_they_leave_the_cache(tmp_path, jsonl, split_as_released):
    shell = InProcess.init(tmp_path / "w")
    released = split_as_released(shell.root, sums("Be brief."))
    expected = placed(released)
    for name, system in (("first", "Be brief."), ("second", "Think first.")):
        shell("nudgeflow", "data", "add", name, jsonl(sums(system)))
        settings = (f"data.train={name}", "data.holdout_share=0.1", "data.validation_share=0.05")
        pipeline = shell.run_until("prepare", *settings)
        assert placed(pipeline.folder("prepare")) == expected
        assert KEPT_SPLITS in json.dumps(pipeline.finished["prepare"].notes)
        (released / MANIFEST).unlink(missing_ok=True)
    (shell.root / KEPT_SPLITS).unlink()
    assert shell.run_until("prepare", *settings).finished["prepare"].key != pipeline.finished["prepare"].key
