"""What is read is what was keyed and what DVC stored. Every other file is named."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from inprocess import InProcess

from nudgeflow.config.loading import parse_settings
from nudgeflow.data.inference import read_rows
from nudgeflow.errors import InputError
from nudgeflow.system.files import digest_files, read_json, read_json_lines, write_text
from nudgeflow.workspace.datasets import open_dvc, provide_datasets, track_dataset
from nudgeflow.workspace.repository import Workspace
from nudgeflow.workspace.revision import dvc_hash, fetched_folder

UNSHARE = ["unshare", "--mount", "--map-root-user"]
# Runs where DVC's cache is a disk of 256 kB.
ON_A_FULL_DISK = """
mount -t tmpfs -o size=256k small .dvc/cache
nudgeflow data add d ../small.jsonl
cp data/d.dvc ../before.dvc
nudgeflow data add d ../large.jsonl || echo "large: $?"
ls data/d
cp ../large.jsonl data/d/edited.jsonl
nudgeflow data add d ../small.jsonl || echo "over an edit: $?"
find .dvc/cache -type f | wc -l
"""


@pytest.fixture
def shell(template, tmp_path):
    return InProcess(Path(shutil.copytree(template, tmp_path / "team")))


def write(path, *answers):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"question": f"{n}+0", "answer": str(n)}) + "\n" for n in answers))
    return path


def add(shell, *sources, status=0):
    return shell("nudgeflow", "data", "add", "d", *sources, status=status).stderr


def ingest(shell):
    """The answers that were read, the DVC hash that was recorded, and the notes."""
    folder = Path(shell("nudgeflow", "stage", "ingest", "--set", "data.train=d").stdout.strip())
    manifest = read_json(folder / "manifest.json")
    answers = sorted(int(row["answer"]) for row in read_json_lines(folder / "d.jsonl"))
    return answers, manifest["result"]["datasets"][0]["dvc_hash"], " ".join(manifest["notes"])


def answers_in(folder):
    return sorted(int(row.problem.answer) for row in read_rows(folder))


def restored(shell, version):
    """The answers that DVC itself brings back for a hash, in a folder of its own."""
    pointer = shell.root / f"back-{version}.dvc"
    pointer.write_text(json.dumps({"outs": [{"path": pointer.stem, "hash": "md5", "md5": version}]}))
    with open_dvc(Workspace(shell.root)) as repo:
        repo.checkout([str(pointer)])
    return answers_in(shell.root / pointer.stem)


def test_a_named_file_is_read_whatever_it_is_called(shell, tmp_path):
    names = ["a.jsonl", "feb.txt", "_mar.jsonl", "apr.jsonl.1", ".may.jsonl", "june", "state.json", "_july/a.jsonl"]
    names += ["[1]*?.jsonl", "back\\slash.jsonl", "line\nbreak.txt", " août #${x}.jsonl", "!.jsonl"]
    files = [write(tmp_path / "in" / name, number) for number, name in enumerate(names)]
    (tmp_path / "in/README.md").write_text("# Sums\n\nOne file a month, more or less.\n")
    assert "Not read in data/d: README.md." in add(shell, *(tmp_path / "in").iterdir())
    answers, version, notes = ingest(shell)
    assert answers == restored(shell, version) == list(range(len(files)))
    assert "Not read in the dataset d: README.md." in notes

    shell("git", "add", "data")
    shell("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message", "Add d")
    workspace, commit = Workspace(shell.root), shell("git", "rev-parse", "HEAD").stdout.strip()
    provide_datasets(workspace, parse_settings({"data": {"train": "d"}, "schedule": {"commit": commit}}))
    assert digest_files(fetched_folder(workspace, commit, "d")) == digest_files(workspace.dataset("d"))


def test_whatever_a_folder_holds_is_read_or_named(shell, tmp_path):
    folder, unread = tmp_path / "in", ["old.jsonl.bak", "_draft.jsonl", ".hidden.csv", "apps/more.jsonl", "x.dvc"]
    for name in [*unread, "_old/a.jsonl", ".git/a.jsonl", ".dvc/config", ".dvcignore"]:
        write(folder / name, 9)
    write(folder / "a/rows.jsonl", 1)
    write(folder / "b/deep/rows.jsonl", 2)
    (folder / "apps/question.txt").write_text("Print 1.")
    (folder / "empty").mkdir()
    (folder / "file.jsonl").symlink_to(write(tmp_path / "elsewhere.txt", 3))
    (folder / "linked").symlink_to(write(tmp_path / "other/rows.jsonl", 4).parent)
    (folder / "loop").symlink_to(folder)
    names = sorted([*unread, "_old/", ".git/", ".dvc/", ".dvcignore", "loop/"])
    assert sorted(shell.json("data", "check", folder)["unread"]) == names
    assert ", ".join(f"in/{name}" for name in names) in add(shell, folder)
    answers, version, notes = ingest(shell)
    assert answers == [1, 2, 3, 4]
    assert "in/_draft.jsonl, in/_old/, in/apps/more.jsonl, in/old.jsonl.bak" in notes
    assert version == dvc_hash(shell.root / "data/d.dvc")
    with open_dvc(Workspace(shell.root)) as repo:
        assert repo.status([str(shell.root / "data/d.dvc")]) == {}


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda folder, root: (folder / "rows.jsonl").unlink(), "holds no data files."),
        (lambda folder, root: (folder / "rows.jsonl").rename(folder / "rows.xml"), "only in/rows.xml"),
        (lambda folder, root: (folder / "gone.jsonl").symlink_to("absent"), "gone.jsonl is a broken link"),
        (lambda folder, root: os.mkfifo(folder / "pipe.jsonl"), "pipe.jsonl is a broken link, a pipe"),
        (lambda folder, root: write(folder / os.fsdecode(b"ao\xfbt.jsonl"), 3), "not UTF-8"),
        (lambda folder, root: (root / ".dvcignore").write_text("rows.*\n"), "would not store these files"),
        (lambda folder, root: (root / ".gitignore").write_text("data/\n"), "git-ignored"),
    ],
)
def test_a_refused_addition_leaves_the_dataset_as_it_was(shell, tmp_path, spoil, expected):
    add(shell, write(tmp_path / "first.jsonl", 1))
    shell("git", "rm", "--cached", "-r", "data")  # git ignores no file that it tracks
    before = digest_files(shell.root / "data")
    spoil(write(tmp_path / "in/rows.jsonl", 2).parent, shell.root)
    assert expected in add(shell, tmp_path / "in", status=2)
    assert digest_files(shell.root / "data") == before


def test_two_sources_of_one_name_are_refused(shell, tmp_path):
    sources = [write(tmp_path / month / "rows.jsonl", 1) for month in ("jan", "feb")]
    assert "Two of the files are called rows.jsonl" in add(shell, *sources, status=2)


def test_gitignore_hides_no_data(shell, tmp_path):
    (shell.root / ".gitignore").write_text("*.jsonl\n")
    (write(tmp_path / "in/rows.jsonl", 1).parent / ".gitignore").write_text("*\n")
    add(shell, tmp_path / "in")
    answers, version, _ = ingest(shell)
    assert answers == restored(shell, version) == [1]


def test_an_edit_of_the_same_size_and_time_is_a_new_version(shell, tmp_path):
    add(shell, write(tmp_path / "rows.jsonl", 1))
    _, old, _ = ingest(shell)
    path = shell.root / "data/d/rows.jsonl"
    before = path.stat()
    os.utime(write(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    answers, new, _ = ingest(shell)
    assert new == dvc_hash(shell.root / "data/d.dvc")
    assert (answers, restored(shell, new), restored(shell, old)) == ([2], [2], [1])


def test_a_link_to_a_folder_is_refused_even_when_the_rest_is_cached(shell, tmp_path):
    add(shell, write(tmp_path / "rows.jsonl", 1))
    ingest(shell)
    (shell.root / "data/d/more").symlink_to(write(tmp_path / "other/rows.jsonl", 2).parent)
    refusal = shell("nudgeflow", "run", "--dry-run", "--set", "data.train=d", status=2).stderr
    assert "data/d/more is a link to a folder" in refusal


def test_a_file_that_dvc_ignores_is_not_trained_on(shell, tmp_path):
    add(shell, write(tmp_path / "rows.jsonl", 1))
    (shell.root / ".dvcignore").write_text("extra.*\n")
    write(shell.root / "data/d/extra.jsonl", 2)
    refusal = shell("nudgeflow", "stage", "ingest", "--set", "data.train=d", status=2).stderr
    assert "DVC would not store these files of data/d: extra.jsonl" in refusal


@pytest.mark.parametrize("edited", ["rows.jsonl", "ignored.jsonl", "ignored.txt"])
def test_replacing_a_dataset_keeps_its_unrecorded_changes(shell, tmp_path, edited):
    (shell.root / ".dvcignore").write_text("ignored.*\n")
    add(shell, write(tmp_path / "rows.jsonl", 1))
    assert "kept in" not in add(shell, write(tmp_path / "rows.jsonl", 2))
    write(shell.root / "data/d" / edited, 3)
    said = add(shell, write(tmp_path / "next.jsonl", 4))
    (kept,) = shell.root.glob(".nudgeflow/replaced/*")
    assert f"kept in .nudgeflow/replaced/{kept.name}" in said
    assert (answers_in(kept / edited), answers_in(shell.root / "data/d")) == ([3], [4])


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: (path.unlink(), write(path, 7).chmod(0o444))])
def test_a_damaged_cache_is_mended_from_the_dataset(shell, tmp_path, damage):
    add(shell, write(tmp_path / "rows.jsonl", 1))
    for path in list(shell.root.glob(".dvc/cache/files/md5/*/*")):
        damage(path)
    assert restored(shell, track_dataset(Workspace(shell.root), "d")) == [1]


def test_a_dataset_is_restored_whole_or_not_at_all(shell, tmp_path):
    add(shell, write(tmp_path / "a.jsonl", 1), lost := write(tmp_path / "b.jsonl", 2))
    shutil.rmtree(shell.root / "data/d")
    (cached,) = [path for path in shell.root.glob(".dvc/cache/files/md5/*/*") if path.read_text() == lost.read_text()]
    cached.unlink()
    for _ in range(2):
        assert "cannot be restored" in shell("nudgeflow", "stage", "ingest", "--set", "data.train=d", status=2).stderr

    shell("dvc", "remote", "add", "--default", "store", tmp_path / "store")
    add(shell, tmp_path / "a.jsonl", lost)
    with open_dvc(Workspace(shell.root)) as repo:
        repo.push([str(shell.root / "data/d.dvc")])
    for folder in ("data/d", ".dvc/cache"):
        shutil.rmtree(shell.root / folder)
    assert ingest(shell)[0] == [1, 2]


def test_a_worker_without_git_reports_the_same_version(shell, tmp_path):
    add(shell, write(tmp_path / "rows.txt", 1))
    worker = Workspace(tmp_path / "worker")
    shutil.copytree(shell.root / "data/d", worker.dataset("d"))
    write_text(worker.root / ".dvc/config", "[core]\n    no_scm = True\n    analytics = False\n")
    assert track_dataset(worker, "d") == dvc_hash(shell.root / "data/d.dvc")


def test_a_full_cache_fails_the_addition_and_loses_nothing(shell, tmp_path):
    trial = [*UNSHARE, "mount", "-t", "tmpfs", "trial", tmp_path]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this system lets no process mount a disk of its own")
    write(tmp_path / "small.jsonl", 1)
    large = write(tmp_path / "large.jsonl", *range(20_000))
    done = shell(*UNSHARE, "sh", "-ec", ON_A_FULL_DISK)
    assert done.stdout.splitlines()[-4:] == ["large: 1", "small.jsonl", "over an edit: 1", "2"]
    assert done.stderr.count("a disk is full") == 2 and "Traceback" not in done.stderr
    assert (shell.root / "data/d/edited.jsonl").read_bytes() == large.read_bytes()
    assert (shell.root / "data/d.dvc").read_bytes() == (tmp_path / "before.dvc").read_bytes()


def test_a_damaged_cache_is_not_read_as_the_recorded_version(shell, tmp_path):
    add(shell, write(tmp_path / "a.jsonl", 1234567))
    shell("git", "add", "--all")
    shell("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message", "Add d")
    files = filter(Path.is_file, (shell.root / ".dvc/cache/files").rglob("*"))
    [stored] = [path for path in files if b"1234567+0" in path.read_bytes()]
    stored.chmod(0o644)
    stored.write_bytes(stored.read_bytes().replace(b'"1234567"', b'"1234568"'))
    stored.chmod(0o444)
    shutil.rmtree(shell.root / "data/d")
    commit = shell("git", "rev-parse", "HEAD").stdout.strip()
    for schedule in ({}, {"commit": commit}):
        with shell.inside(), pytest.raises(InputError, match="cache or remote is damaged"):
            provide_datasets(Workspace(shell.root), parse_settings({"data": {"train": "d"}, "schedule": schedule}))
    assert not (shell.root / "data/d").exists()


def test_generating_the_sample_in_place_of_a_recorded_one_is_said(shell, tmp_path):
    shell("nudgeflow", "data", "add", "sample", write(tmp_path / "a.jsonl", 1, 2))
    shutil.rmtree(shell.root / "data/sample")
    assert "is not the version in data/sample.dvc" in shell("nudgeflow", "stage", "ingest").stderr
