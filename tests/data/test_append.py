"""`data add --append`, and what `data add` does to the settings."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from inprocess import InProcess

from nudgeflow.config.actions import ActionRange
from nudgeflow.config.loading import RECIPES, parse_settings, read_params
from nudgeflow.data.demonstrations.files import write_demonstrations
from nudgeflow.envs.gridworld import expert_steps
from nudgeflow.pipeline.scaffold import sync_dvc_file
from nudgeflow.system.files import digest_files
from nudgeflow.workspace.datasets import provide_datasets
from nudgeflow.workspace.params import Params
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import fetched_folder

FIRST = [(f"ticket {n}", "ab"[n % 2]) for n in range(12)]
COMMIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message", "Add data")


class Team(InProcess):
    def file(self, rows, name="export.csv", header="text,label"):
        path = self.root.parent / name
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return path

    def add(self, *arguments, name="d", status=0):
        done = self("nudgeflow", "data", "add", name, *arguments, status=status)
        return done.stderr if status else done.stdout

    def append(self, rows, *file, status=0):
        return self.add(self.file(rows, *file), "--append", status=status)

    def golds(self, *paths):
        shown = self("nudgeflow", "data", "show", *(paths or ["data/d"])).stdout
        return {row["prompt"]: row["answer"] for row in map(json.loads, shown.splitlines())}

    @property
    def params(self):
        return self.root / "params.yaml"

    @property
    def train(self):
        return parse_settings(read_params(self.params)).data.train_names


@pytest.fixture
def team(template, tmp_path):
    return Team(Path(shutil.copytree(template, tmp_path / "team")))


def test_an_append_adds_and_corrects_and_says_so(team):
    assert "12 new, 0 corrected, 0 repeated. New labels: a, b." in team.append(FIRST)
    week = [("ticket 0", "b"), ("Ticket 1.", "B"), ("ticket 20", "c"), ("ticket 20", "c"), ("ticket 21", "a")]
    said = team.append([*week, ("ticket 22", "a"), ("ticket 22", "b")])
    assert "2 new, 1 corrected, 2 repeated, 2 faulty" in said and "New labels: c." in said
    assert team.golds() == dict(FIRST) | {"ticket 0": "b", "ticket 20": "c", "ticket 21": "a"}


def test_the_order_is_that_of_the_appends_in_every_copy(team):
    for name, label in (("week9.csv", "a"), ("week10.csv", "b"), ("export.csv", "c"), ("export.csv", "d")):
        team.append([("x", label)], name)
        assert team.golds() == {"x": label}
    team("git", "add", "data")
    team(*COMMIT)
    workspace, commit = Workspace(team.root), team("git", "rev-parse", "HEAD").stdout.strip()
    provide_datasets(workspace, parse_settings({"data": {"train": "d"}, "schedule": {"commit": commit}}))
    assert team.golds(fetched_folder(workspace, commit, "d")) == {"x": "d"}
    team.add("data/d", name="copy")
    assert team.golds("data/copy") == {"x": "d"}

    shutil.rmtree(team.root / "data/d")
    assert "1 new" in team.append([("y", "a")])
    assert team.golds() == {"x": "d", "y": "a"}
    shutil.copy(team.file([("y", "b")], "a.csv"), team.root / "data/d")
    assert team.golds() == {"x": "d", "y": "b"}


def test_files_named_later_are_later(team):
    files = [team.file([("x", label)], name) for name, label in (("z.csv", "a"), ("a.csv", "b"))]
    team.add(*files)
    assert team.golds() == team.golds(*files) == {"x": "b"}
    team.add(*reversed(files), "--append")
    assert team.golds() == {"x": "a"}
    team.add(files[0])
    assert [path.name for path in (team.root / "data/d").iterdir()] == ["z.csv"]  # so it has the hash that it had


def test_the_same_bytes_change_nothing_unless_others_came_between(team):
    for rows in (FIRST, [("ticket 0", "b")], FIRST):
        assert "Nothing changes" not in team.append(rows)
        before = digest_files(team.root / "data")
        assert "Nothing changes" in team.append(rows, "renamed.csv")
        assert digest_files(team.root / "data") == before
    assert team.golds() == dict(FIRST)


def test_a_file_that_does_not_fit_is_refused_with_the_cause(team):
    team.add(
        team.file([("Help", *row, "high") for row in FIRST], header="subject,body,team,priority"),
        "--column",
        "answer=team",
    )
    before = digest_files(team.root / "data")
    for header, rows, cause in [
        ("subject,body,team", [], "has no rows"),
        ("when,who", [(f"2026-01-0{n}", n) for n in range(1, 9)], "looks like the prompt"),
        ("subject,body,team", [("Hi", "x", "a"), ("Hi", "y", "")], "1 of its 2 rows are faulty"),
        ("prompt", [("x",)], "read as prompts with no gold"),
        ("subject,body,priority", [("Hi", "x", "low")], "--column answer="),
        ("subject,body,sentiment", [("Hi", "x", "sad")], "none of the dataset's labels"),
        ("subject,body,team", [("Hi", "", "a")], "its `body`, which holds the dataset's prompts, is empty"),
        ("body,team", [("x", "a")], "it has no `subject`"),
        ("subject,body,context,team", [("Hi", "x", "y", "a")], "its `context` would be part of its prompts"),
        ("subject,body,team", [("Hi", "a", f"my {'x' * n}") for n in range(1, 30)], "most of its golds occur once"),
    ]:
        refusal = team.append(rows, "export.csv", header, status=2)
        assert cause in refusal and ".nudgeflow" not in refusal
    good = team.file([("Hi", "x", "a")], "good.csv", "Subject,Message,Label")
    for name, cause in (("page.csv", "page.csv"), ("notes.pdf", "notes.pdf cannot be read as rows")):
        (bad := good.with_name(name)).write_bytes(b"%PDF-1.4")
        assert cause in team.add(good, bad, "--append", status=2)
    assert digest_files(team.root / "data") == before
    assert "1 new" in team.add(good, "--append")


def test_an_append_is_read_with_the_settings_of_its_dataset(team):
    team.params.write_text("data: {train: d, group_by: who, sources: {d: {columns: {prompt: a, answer: b}}}}")
    assert "12 new" in team.append([(*row, "me") for row in FIRST], "export.csv", "a,b,who")
    assert "12 repeated" in team.append(FIRST)  # its columns have other names
    assert "`data.group_by` names" in team.append([("new", "a")], "export.csv", "a,b", status=2)
    assert "1 corrected" in team.append([("ticket 1", "a")], "export.csv", "a,b")


def test_a_folder_that_is_behind_its_pointer_is_not_appended_to_and_an_append_can_be_taken_out(team):
    team.append(FIRST)
    assert "data/d/append-0001" in team.append([("ticket 0", "b")])
    team.append([("y", "a")])
    shutil.rmtree(team.root / "data/d/append-0001")
    assert "`dvc pull data/d`" in team.append([("z", "a")], status=2)
    team("dvc", "add", "data/d")
    assert "append-0003" in team.append([("z", "a")])
    assert team.golds() == dict(FIRST) | {"y": "a", "z": "a"}


def test_a_damaged_order_is_refused(team):
    team.append(FIRST)
    (team.root / "data/d/.nudgeflow-order").write_text('["export.csv"]')
    assert ".nudgeflow-order is damaged" in team("nudgeflow", "data", "check", "data/d", status=2).stderr


def test_demonstrations_are_appended(team, tmp_path):
    shutil.copyfile(RECIPES / "gridworld.yaml", team.params)
    for seed in (0, 10):
        steps = write_demonstrations(tmp_path / "a.parquet", expert_steps(2, seed), ActionRange(discrete=4))
        assert f"Steps: {steps} new" in team.add(tmp_path / "a.parquet", "--append")
    assert len(list(team.root.glob("data/d/**/a.parquet"))) == 2


def test_replacing_says_what_it_withdraws(team):
    assert "--append" not in team.add(team.file(FIRST))
    said = team.add(team.file([*FIRST[:5], ("new", "a")]))
    assert "withdraws 7 of the 12 rows" in said and "--append" in said
    assert len(team.golds()) == 6


@pytest.mark.parametrize("is_clone", [False, True])
def test_the_first_dataset_is_trained_on_and_the_second_is_not(team, is_clone):
    if is_clone:
        shutil.rmtree(team.root / ".nudgeflow")
    before = team.params.read_text()
    assert "Runs now train on d" in team.add(team.file(FIRST))
    assert set(before.replace("train: sample", "train: d").splitlines()) < set(team.params.read_text().splitlines())
    assert not sync_dvc_file(Workspace(team.root))
    team.params.write_text(before)
    assert "Runs still train on sample" in team.add(team.file(FIRST), name="second")
    assert team.train == ["sample"]


@pytest.mark.parametrize(
    ("params", "name", "expected"),
    [
        ("data: {train: examples}", "2024", "2024"),
        ("data: {train: examples, benchmarks: [test]}", "test", "examples"),
        ("data: {train: examples, benchmarks: [test]}", "d", "examples"),
        ("data: {train: examples, sources: {examples: {sheet: Final}}}", "d", "examples"),
        ("data: {train: examples, sources: {examples: {hub: a/b, revision: v1}}}", "d", "examples"),
        ("data: {train: sample, sft: worked}\nsample_data: {style: sums, rows: 600}", "worked", "sample"),
        ("data: {train: sample}", "d", "sample"),
    ],
)
def test_only_a_stand_in_is_taken_over(team, params, name, expected):
    team.params.write_text(params)
    team.add(team.file(FIRST), name=name)
    assert team.train == [expected]


def test_rows_that_the_user_put_in_the_sample_stay_trained_on(team):
    team.add(team.file(FIRST), name="sample")
    team.add(team.file(FIRST))
    assert team.train == ["sample"]


def test_every_recipe_keeps_its_comments_and_its_other_values():
    for recipe in RECIPES.glob("*.yaml"):
        assert Params(recipe.read_bytes()).text() == recipe.read_text(), recipe.name
