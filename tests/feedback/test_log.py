"""The log of answers, and what `data collect` and `data erase` make of it."""

import json
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import weekly
from inprocess import InProcess

from nudgeflow.feedback.dataset import read_answers
from nudgeflow.feedback.log import TrafficLog, UnknownAnswerError
from nudgeflow.feedback.records import Answer, Feedback, assistant_turn
from nudgeflow.workspace.repository import Workspace

WRITER = """
import itertools, sys
from pathlib import Path
from nudgeflow.feedback.log import TrafficLog
from nudgeflow.feedback.records import Feedback
from nudgeflow.workspace.repository import Workspace

log = TrafficLog(Workspace(Path(sys.argv[1])), "nudgeflow")
for number in itertools.count():
    log.add([], [Feedback(id=str(number), score=1)])
    print(number, flush=True)
"""


def answer(name, text="Where is it?", days_ago=0, **fields):
    time = (datetime.now(UTC) - timedelta(days=days_ago)).isoformat()
    exchange = {"messages": [{"role": "user", "content": text}], "answer": assistant_turn("ship")}
    return Answer(**{"id": name, "time": time, "conversation": name, "version": 1, **exchange, **fields})


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    shell = weekly.workspace(tmp_path_factory.mktemp("empty") / "team")
    weekly.add(shell, weekly.tickets(40))
    return shell.root


@pytest.fixture
def shell(empty, tmp_path):
    return InProcess(shutil.copytree(empty, tmp_path / "team"))


@pytest.fixture
def log(shell):
    with closing(TrafficLog(Workspace(shell.root), "nudgeflow")) as log:
        yield log


def collected(shell):
    return {each.id: each for each in read_answers(shell.root / "data/traffic")}


def files_with(shell, text):
    return [path for path in shell.root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_feedback_may_come_late_and_twice_and_the_last_holds(shell, log):
    log.add([answer("a", days_ago=3), answer("b"), answer("c")], [Feedback(id="b", score=1)])
    first = shell.json("data", "collect", "traffic")
    assert (first["answers"], first["rated"]) == (3, 1)
    log.add([], [Feedback(id="b", score=1)])
    assert shell.json("data", "collect", "traffic") == first | {"new_answers": 0, "new_ratings": 0}
    log.add([], [Feedback(id="a", correction=" pay "), Feedback(id="a", score=1), Feedback(id="b", score=0)])
    assert shell.json("data", "collect", "traffic")["new_ratings"] == 2
    said = {name: (each.rating, each.correction) for name, each in collected(shell).items()}
    assert said == {"a": (0, "pay"), "b": (0, None), "c": (None, None)}
    assert "is up to date" in shell("dvc", "status", "data/traffic.dvc").stdout.replace("are up", "is up")
    with pytest.raises(UnknownAnswerError):
        log.add([answer("d")], [Feedback(id="e", score=1)])
    assert not log.has("d")


def test_only_the_owner_can_read_the_log_and_its_copies(shell, log):
    log.add([answer("a", "my secret")])
    shell("nudgeflow", "data", "collect", "traffic")
    copies = files_with(shell, "my secret")
    assert len(copies) >= 3
    for path in copies:
        within = [each for each in (path, *path.parents) if each.is_relative_to(shell.root)]
        assert any(not each.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for each in within), path


def test_a_kill_loses_no_feedback_that_was_acknowledged(shell, log):
    log.add([answer(str(number)) for number in range(5000)])
    with subprocess.Popen([sys.executable, "-c", WRITER, shell.root], stdout=subprocess.PIPE) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(30)]
        writer.send_signal(signal.SIGKILL)
        acknowledged += writer.stdout.readlines()
    rated = {each.id for day in log.days() for each in log.answers_on(day) if each.score}
    assert rated >= {line.decode().strip() for line in acknowledged}


def test_a_lost_log_does_not_empty_the_dataset(shell, log):
    log.add([answer("a")], [Feedback(id="a", score=1)])
    shell("nudgeflow", "data", "collect", "traffic")
    for folder in (".nudgeflow/traffic", "data/traffic"):
        shutil.rmtree(shell.root / folder)
    with closing(TrafficLog(Workspace(shell.root), "nudgeflow")) as fresh:
        fresh.add([answer("b")])
    shell("nudgeflow", "data", "collect", "traffic")
    assert {name: each.score for name, each in collected(shell).items()} == {"a": 1, "b": None}


def test_what_has_expired_is_left_nowhere(shell, log):
    log.add([answer("old", "long ago", days_ago=40), answer("new", days_ago=30)])
    shell("nudgeflow", "data", "collect", "traffic")
    log.add([], [Feedback(id="old", score=0)])
    shell("nudgeflow", "data", "collect", "traffic")
    assert shell.json("data", "collect", "traffic", "--set", "feedback.keep_days=30")["expired"] == 1
    assert list(collected(shell)) == ["new"] and not files_with(shell, "long ago")


def test_an_erased_conversation_is_left_nowhere_and_does_not_come_back(shell, log):
    turns = [answer("a1", "my secret", user="ann"), answer("a2", "my secret again", conversation="a1")]
    log.add([*turns, answer("b", "his secret"), answer("c")])
    shell("nudgeflow", "data", "collect", "traffic")
    log.add([], [Feedback(id="c", score=0), Feedback(id="b", correction="his secret too")])
    shell("nudgeflow", "data", "collect", "traffic")
    assert "Nothing was erased" in shell("nudgeflow", "data", "erase", "b", "typo", status=2).stderr
    assert "Erased 3 answers" in shell("nudgeflow", "data", "erase", "b", "--user", "ann").stdout
    assert not files_with(shell, "y secret") and not files_with(shell, "is secret")
    assert "Erased 0 answers" in shell("nudgeflow", "data", "erase", "--user", "ann").stdout
    log.add(turns)
    shutil.rmtree(shell.root / "data/traffic")
    shell("nudgeflow", "data", "collect", "traffic")
    assert {name: each.score for name, each in collected(shell).items()} == {"c": 0}


def test_erasure_needs_neither_the_log_nor_the_setting(shell, log):
    log.add([answer("a", "my secret"), answer("b")])
    shell("nudgeflow", "data", "collect", "heard")
    shutil.rmtree(shell.root / ".nudgeflow/traffic")
    shell("nudgeflow", "data", "erase", "a", "--set", "feedback.dataset=null")
    assert not files_with(shell, "my secret")


def test_ratings_and_golds_never_share_a_dataset(shell, log, tmp_path):
    log.add([answer("a")])
    assert "holds golds" in shell("nudgeflow", "data", "collect", "tickets", status=2).stderr
    weekly.add(shell, weekly.tickets(20), name="spare")
    assert "was not made by" in shell("nudgeflow", "data", "collect", "spare", status=2).stderr
    shell("nudgeflow", "data", "collect", "traffic")
    assert "Collect into that" in shell("nudgeflow", "data", "collect", "other", status=2).stderr
    assert "pass for golds" in shell("nudgeflow", "run", "--dry-run", "--set", "data.train=traffic", status=2).stderr
    rows = [{"prompt": f"Say {n} in words", "completion": f"It is {n}", "label": n % 2 == 0} for n in range(20)]
    (file := tmp_path / "kto.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in ("traffic", "mine"):
        assert "nudgeflow data collect" in shell("nudgeflow", "data", "add", name, file, status=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "id,score,correction\na,1,\nb,0,pay\nz,1,\n",
        "Export of Monday\n\nID;Rating;Correction\na;1,0;\n\nb;0,0;pay\nz;1;\n",
        "id,score,correction\na,1,NA\nb,0,pay\nz,1,NULL\n",
        "Answer ID\tThumb\tCorrection\na\tUp\t\nb\tThumbs-down\tpay\nz\t👍\t\n",
    ],
)
def test_a_file_of_feedback(shell, log, tmp_path, text):
    log.add([answer("a"), answer("b")])
    (file := tmp_path / "thumbs.csv").write_text(text)
    assert "1 rows name no recorded answer" in shell("nudgeflow", "data", "collect", "traffic", file).stderr
    assert [(each.score, each.correction) for each in collected(shell).values()] == [(1, None), (0, "pay")]


ASKED, SAID = {"role": "user", "content": "Add\n\n1 and 2"}, {"role": "assistant", "content": "4"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED["content"], "completion": "4", "label": False},
        {"prompt": [ASKED], "completion": [SAID], "label": False},
        {"messages": [ASKED, SAID], "label": False},
        {"instruction": "Add", "input": "1 and 2", "output": "4", "kto_tag": False},
        {"id": 1, "question": ASKED["content"], "response": 4, "score": 0},
    ],
)
def test_rated_answers_of_other_servers_are_added_once(shell, tmp_path, row):
    (file := tmp_path / "other.jsonl").write_text(json.dumps(row) + "\n")
    for _ in range(2):
        shell("nudgeflow", "data", "collect", "traffic", file)
    assert [(each.messages, each.answer, each.score) for each in collected(shell).values()] == [([ASKED], SAID, 0)]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("id,score\na,1\na,5\n", "line 3: the score is '5'"),
        ("id,score,rating\na,1,0\n", "--column score=score or --column score=rating"),
        ("id,answer,liked\na,ship,1\n", "--column score=COLUMN"),
        ("id,score\nx,1\n", "no usable rating"),
    ],
)
def test_a_faulty_file_adds_nothing(shell, log, tmp_path, text, told):
    log.add([answer("a")])
    (file := tmp_path / "thumbs.csv").write_text(text)
    assert told in shell("nudgeflow", "data", "collect", "traffic", file, status=2).stderr
    assert log.feedback_count() == 0
