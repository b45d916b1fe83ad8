"""The datasets as a git commit has them. They are kept apart from data/, so fetching them destroys no edit."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nudgeflow.config.data import Source
from nudgeflow.config.loading import parse_yaml
from nudgeflow.errors import InputError
from nudgeflow.redaction import without_credentials
from nudgeflow.system.files import write_text
from nudgeflow.workspace.dvc_cache import check_restored
from nudgeflow.workspace.repository import Workspace

FETCH_SECONDS = 600


class DataUnavailableError(InputError):
    """DVC does not tell data that was never pushed from a remote that is away, so a schedule tries again."""


def resolve_revision(workspace: Workspace, revision: str) -> str:
    """The commit that a revision names now. Only remote-tracking branches and tags are updated."""
    remotes = (workspace.git("remote") or "").split()
    tracked = [remote for remote in remotes if revision.removeprefix("refs/remotes/").startswith(f"{remote}/")]
    for remote in tracked or ([] if _commit(workspace, revision) else remotes):
        _git_fetch(workspace, remote)
    if commit := _commit(workspace, revision):
        return commit
    raise InputError(
        f"schedule.revision: git knows no {revision!r}. Name a branch, as in origin/main, a tag or a commit."
    )


def fetch_dataset(workspace: Workspace, commit: str, name: str) -> None:
    """Bring a commit's dataset from DVC's cache or remote, unless it is here. It replaces the one fetched before."""
    pointer = workspace.git("show", f"{commit}:./data/{name}.dvc")
    if pointer is None:
        raise InputError(f"Commit {commit[:12]} has no data/{name}.dvc. Commit and push that file, and run `dvc push`.")
    with workspace.lock(f"fetch-{name}"):
        write_text(fetched_pointer(workspace, commit, name), pointer)
        folder = fetched_folder(workspace, commit, name)
        if not folder.exists():
            _download(workspace, commit, name, folder)
            for older in set(folder.parent.iterdir()) - {folder}:
                shutil.rmtree(older)


def fetched_pointer(workspace: Workspace, commit: str, name: str) -> Path:
    return workspace.state("revisions") / commit / f"{name}.dvc"


def fetched_folder(workspace: Workspace, commit: str, name: str) -> Path:
    return workspace.state("datasets", name) / dvc_hash(fetched_pointer(workspace, commit, name))


def dvc_hash(pointer: Path) -> str:
    match parse_yaml(pointer.read_bytes(), str(pointer)):
        case {"outs": [{"md5": str(md5)}]} if md5.removesuffix(".dir").isalnum():
            return md5
    raise InputError(f"{pointer} records no hash. Write it anew with `dvc add data/{pointer.stem}`.")


def git_unattended(workspace: Workspace, *arguments: str, seconds: float) -> subprocess.CompletedProcess[str]:
    """For a command that reaches a remote. It fails where it would ask for a password."""
    return subprocess.run(
        ["git", *arguments],
        cwd=workspace.root,
        env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=seconds,
        check=False,
    )


def _commit(workspace: Workspace, revision: str) -> str | None:
    return workspace.git("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")


def _git_fetch(workspace: Workspace, remote: str) -> None:
    done = git_unattended(workspace, "fetch", "--quiet", "--", remote, seconds=FETCH_SECONDS)
    if done.returncode:
        cause = without_credentials(done.stderr.strip())
        raise ConnectionError(f"`git fetch {remote}` failed. Check that remote's address and credentials.\n{cause}")


def _download(workspace: Workspace, commit: str, name: str, folder: Path) -> None:
    from nudgeflow.data.remote import fetch

    print(f"Fetching data/{name} of commit {commit[:12]} with DVC.", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=workspace.state("tmp")) as scratch:
        try:
            fetch(Source(repo=str(workspace.root), path=f"data/{name}", revision=commit), Path(scratch))
        except InputError as error:
            cause = without_credentials(str(error.__cause__))
            remedy = "Run `dvc push` where it was added, and check `dvc remote list` here."
            message = f"DVC cannot fetch data/{name} of commit {commit[:12]} ({cause}). {remedy}"
            raise DataUnavailableError(message) from error
        if not Path(scratch, name).is_dir():
            raise InputError(
                f"data/{name} is no folder in {commit[:12]}. Add it with `nudgeflow data add {name} FILE`."
            )
        check_restored(Path(scratch, name), folder.name)
        Path(scratch, name).rename(folder)
