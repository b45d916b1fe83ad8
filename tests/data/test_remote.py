import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from dvc.repo import Repo

from nudgeflow.config.data import Source
from nudgeflow.data.inference import read_rows
from nudgeflow.data.remote import fetch
from nudgeflow.errors import InputError

COMMIT = "c0ffee" + "0" * 34
HUB_FILES = {
    "README.md": b"# Sums",
    "main/train-0.csv": b"question,answer\n1+1,2\n",
    "main/train-1.csv": b"question,answer\n1+2,3\n",
    "main/train-2.csv.zst": b"packed",
    "main/test-0.csv": b"question,answer\n1+3,4\n",
}


class Hub(BaseHTTPRequestHandler):
    """The two routes of the hub that a download uses, for one dataset at one tag."""

    def do_GET(self):
        info = {"id": "team/sums", "sha": COMMIT, "siblings": [{"rfilename": name} for name in HUB_FILES]}
        routes = {f"/datasets/team/sums/resolve/{COMMIT}/{name}": content for name, content in HUB_FILES.items()}
        body = (routes | {"/api/datasets/team/sums/revision/v1": json.dumps(info).encode()}).get(self.path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if not body:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


FETCH = """
import json, pathlib, sys
from nudgeflow.config.data import Source
from nudgeflow.data.remote import fetch
from nudgeflow.errors import InputError

for options in json.loads(sys.argv[1]):
    try:
        print(fetch(Source(hub="team/sums", **options), pathlib.Path(sys.argv[2])))
    except InputError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """The environment of a process whose hub is ours. The client reads it once, on import."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        ours = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))} | ours
        server.shutdown()


def answers(folder):
    return [row.problem.answer for row in read_rows(folder)]


def test_a_hub_dataset_is_read_at_its_revision(hub, tmp_path):
    sources = [{"revision": "v1", "path": "main/train-*"}, {"revision": "v1"}, {"revision": "v2"}]
    command = [sys.executable, "-c", FETCH, json.dumps(sources), tmp_path / "sums"]
    done = subprocess.run(command, env=hub, text=True, capture_output=True, check=True)
    fetched, mixed, absent = done.stdout.splitlines()
    assert "as they are no data files: main/train-2.csv.zst" in done.stderr
    assert (fetched, answers(tmp_path / "sums")) == (COMMIT, ["2", "3"])
    assert "mixes the splits test, train" in mixed
    assert "revision 'v2'" in absent


def test_another_dvc_repository_is_read_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_NO_ANALYTICS", "1")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    root = tmp_path / "other"
    (root / "sums").mkdir(parents=True)

    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    with Repo.init(str(root)) as repo:
        with repo.config.edit() as config:
            config["core"]["remote"] = "store"
            config["remote"]["store"] = {"url": str(tmp_path / "store")}
        for version in ("1", "2"):
            (root / "sums/rows.csv").unlink(missing_ok=True)
            (root / "sums/rows.csv").write_text(f"question,answer\nVersion?,{version}\n")
            repo.add(str(root / "sums"))
            repo.push()
            git("add", ".")
            git("commit", "-m", version)
            git("tag", f"v{version}")
    for repo, path in ((str(root), "sums"), (root.as_uri(), "sums/rows.csv")):
        destination = tmp_path / str(len(path))
        assert fetch(Source(repo=repo, path=path, revision="v1"), destination) == git("rev-parse", "v1")
        assert answers(destination) == ["1"]
    (root / "_rows.txt").write_text("question,answer\nNamed?,3\n")
    git("add", ".")
    git("commit", "-m", "3")
    fetch(Source(repo=str(root), path="_rows.txt", revision="HEAD"), tmp_path / "named")
    assert answers(tmp_path / "named") == ["3"]
    for path, revision in (("sums", "v3"), ("other", "v1")):
        with pytest.raises(InputError, match="Cannot get"):
            fetch(Source(repo=str(root), path=path, revision=revision), tmp_path / "none")
