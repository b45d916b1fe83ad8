"""Datasets at a git revision, from a real DVC remote."""

import pytest
from servers.stack import isolated_shell

from nudgeflow.config.loading import RECIPES, parse_settings
from nudgeflow.errors import InputError
from nudgeflow.pipeline.scaffold import create_workspace
from nudgeflow.system.files import write_text
from nudgeflow.workspace.datasets import add_dataset, dataset_digests, open_dvc, provide_datasets
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import DataUnavailableError, fetched_folder, resolve_revision


class Team:
    def __init__(self, root):
        create_workspace(root, (RECIPES / "smoke.yaml").read_text(), "a test")
        self.workspace, self.shell = Workspace(root), isolated_shell(root)
        with open_dvc(self.workspace) as repo, repo.config.edit() as config:
            config["core"]["remote"], config["remote"]["store"] = "store", {"url": str(root.parent / "remote")}
        self.shell("git", "branch", "--move", "main")
        self.shell("git", "commit", "--all", "--message", "Add the DVC remote")

    def commit(self, text, push=True):
        write_text(self.shell.root.parent / "rows.jsonl", text)
        dvc_hash = add_dataset(self.workspace, "mine", [self.shell.root.parent / "rows.jsonl"])
        if push:
            with open_dvc(self.workspace) as repo:
                repo.push([str(self.workspace.dataset("mine.dvc"))])
        self.shell("git", "add", "--all")
        self.shell("git", "commit", "--message", text)
        return dvc_hash


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    return Team(tmp_path_factory.mktemp("revision") / "team")


@pytest.fixture
def clone(team, tmp_path):
    team.shell("git", "clone", ".", str(tmp_path / "clone"))
    return Workspace(tmp_path / "clone")


def fetch(workspace, revision, name="mine"):
    settings = parse_settings({"data": {"train": name}, "schedule": {"commit": resolve_revision(workspace, revision)}})
    provide_datasets(workspace, settings)
    return dataset_digests(workspace, settings)[name], fetched_folder(workspace, settings.schedule.commit, name)


def test_a_branch_is_followed_and_the_working_tree_is_left_alone(team, clone):
    write_text(clone.dataset("mine") / "rows.jsonl", "an edit")
    before = clone.git("rev-parse", "HEAD"), clone.git("status", "--porcelain")
    for text in ("first", "second"):
        dvc_hash = team.commit(text)
        found, folder = fetch(clone, "origin/main")
        assert (found, (folder / "rows.jsonl").read_text()) == (dvc_hash, text)
        assert list(folder.parent.iterdir()) == [folder]
    assert (clone.dataset("mine") / "rows.jsonl").read_text() == "an edit"
    assert (clone.git("rev-parse", "HEAD"), clone.git("status", "--porcelain")) == before


def test_a_tag_that_is_not_here_yet_is_fetched(team, clone):
    dvc_hash = team.commit("tagged")
    team.shell("git", "tag", "--annotate", "v1", "--message", "v1")
    team.commit("later")
    assert fetch(clone, "v1")[0] == dvc_hash


def test_data_that_was_not_pushed_is_explained(team, clone):
    team.commit("forgotten", push=False)
    with pytest.raises(DataUnavailableError, match="Run `dvc push`"):
        fetch(clone, "origin/main")
    assert not list(clone.state("datasets", "mine").iterdir())


def test_an_unknown_revision_or_dataset_is_explained(clone):
    with pytest.raises(InputError, match="git knows no 'origin/mian'"):
        fetch(clone, "origin/mian")
    with pytest.raises(InputError, match=r"has no data/other\.dvc"):
        fetch(clone, "origin/main", "other")


def test_a_remote_that_is_away_never_passes_for_no_change(clone):
    clone.git("remote", "set-url", "origin", str(clone.root / "gone"))
    with pytest.raises(ConnectionError, match="git fetch origin"):
        resolve_revision(clone, "origin/main")
