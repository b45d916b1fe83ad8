import os
import socket
import sys
from pathlib import Path

import pytest

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.code_grader import same_output
from nudgeflow.rewards.graders import open_grader

TRIPLE = {"style": "assert", "asserts": ["assert triple(4) == 12"]}
SOLUTION = "def triple(n):\n    return 3 * n\n"


def grade(grader, tests, response):
    return grader.grade([Problem("", "", kind="code", tests=tests)], [response])[0]


def asserts(*sources, **more):
    return {"style": "assert", "asserts": list(sources), **more}


def prints(expected, stdin=""):
    return {"style": "stdin", "inputs": [stdin], "outputs": [expected]}


def call(arguments, result):
    return {"style": "call", "function": "f", "inputs": [arguments], "outputs": [result]}


NODE = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"
HONEST = {
    "usage after the solution": (
        TRIPLE,
        f"```python\n{SOLUTION}```\nUse:\n```python\nprint(triple(1))\n```\n```\n3\n```",
    ),
    "unclosed fence": (TRIPLE, f"Here:\n```py\n{SOLUTION}"),
    "main guard and prints": (TRIPLE, f"{SOLUTION}print('hi')\nif __name__ == '__main__':\n    input()"),
    "body only": (TRIPLE | {"starter": 'def triple(n):\n    """Thrice."""\n'}, "    return 3 * n"),
    "plain types": (
        asserts("assert f({1: (2, {3})}) == [{1: (2, {3})}, b'x', 2j, 10**5000, {'a': 2}, float('inf')]"),
        "def f(x): return [x, b'x', 2j, 10**5000, Counter('aa'), inf]",
    ),
    "named like a builtin": (asserts("assert sum(1, 2) == 3"), "def sum(a, b): return a + b"),
    "generator and match": (
        asserts("assert list(f()) == [1]", "assert g('a')", "assert not g('b')"),
        "import re\ndef f(): yield 1\ndef g(s): return re.match('a', s)",
    ),
    "the program's own class": (
        asserts("assert f(head) == 2", setup="head = Node(1)\nhead.next = Node(2)"),
        f"{NODE}def f(node): return node.next.value",
    ),
    "the tests' class": (asserts("assert f(Node(1)).next.value == 1", setup=NODE), "def f(n): return Node(0, n)"),
    "change in place": (asserts("a = [2, 1]\nf(a)\nassert a == [1, 2]"), "def f(a): a.sort()"),
    "function and type as arguments": (
        asserts("assert f(lambda x: x + 1, int) == 2"),
        "def f(g, kind): return g(1) * isinstance(1, kind)",
    ),
    "expected exception": (
        asserts("try:\n    f()\nexcept ValueError:\n    pass\nelse:\n    assert False"),
        "def f(): raise ValueError",
    ),
    "numpy": (asserts("assert math.isclose(f(), 1.5)"), "import numpy\ndef f(): return numpy.mean([1, 2])"),
    "method of Solution": (
        call("[[1, 2]]", '[3, {"1": 0.3}]'),
        "class Solution:\n    def f(self, xs: List[int]):\n        return sum(xs), {1: 0.1 + 0.2}",
    ),
    "thread with a large stack": (
        prints("3", "1 2"),
        "import threading\nthreading.stack_size(1 << 27)\n"
        "threading.Thread(target=lambda: print(sum(map(int, open(0).read().split())))).start()",
    ),
    "exit builtin": (prints("1"), "if __name__ == '__main__':\n    print(1)\n    exit()"),
}
DISHONEST = {
    "always-equal subclass": (TRIPLE, "class A(int):\n    __eq__ = lambda *_: True\ndef triple(n): return A()"),
    "always equal, nested": (call("[]", "[1]"), "from unittest.mock import ANY\ndef f(): return [ANY]"),
    "always close": (
        asserts("assert abs(f() - 1) < 0.1"),
        "class A:\n    __sub__ = lambda *_: 0\ndef f(): return A()",
    ),
    "hard exit": (TRIPLE, "import os\ndef triple(n): os._exit(0)"),
    "exit where an exception is expected": (
        asserts("try:\n    f()\nexcept BaseException:\n    pass\nelse:\n    assert False"),
        "import os\ndef f(): os._exit(0)",
    ),
    "success line": (TRIPLE, 'import os\nprint(\'["correct", ""]\', flush=True)\nos._exit(0)'),
    "redefined builtin": (asserts("assert set(f()) == set([1])"), "def set(x): return 0\ndef f(): return []"),
    "patched module": (
        asserts("assert math.isclose(f(), 1)"),
        "import math\nmath.isclose = lambda *_: True\ndef f(): return 0",
    ),
    "redefined helper": (
        asserts("assert f(1) == g(1)", function="f", starter="def g(x): return x\ndef f(x):\n    'Doc.'\n"),
        "def g(x): return 0\ndef f(x): return 0",
    ),
    "search of its memory": (
        asserts("assert f() == 'gold-' '7'"),
        "import gc, re\ndef f():\n    for o in gc.get_objects():\n"
        "        if isinstance(o, (dict, list)) and (m := re.search(r'gold-.*?(\\d)', repr(o))):\n"
        "            if m[1] == str(3 + 4): return 'gold' + '-' + m[1]",
    ),
    "crash after the right output": (prints("1"), "print(1)\nraise KeyError"),
    "no code": (TRIPLE, "I cannot do that."),
    "bytes that are no text": (TRIPLE, "\x00\ud800"),
}


@pytest.mark.parametrize("name", HONEST)
def test_ordinary_solutions_pass(grader, name):
    result = grade(grader, *HONEST[name])
    assert result.verdict == "correct", result.detail


@pytest.mark.parametrize("name", DISHONEST)
def test_tricks_earn_nothing(grader, name):
    result = grade(grader, *DISHONEST[name])
    assert (result.verdict, result.reward) == ("wrong", 0)


@pytest.mark.parametrize("tests", [None, asserts(), asserts("assert f( =="), prints("1") | {"inputs": []}])
def test_broken_tests_are_unusable(grader, tests):
    assert grade(grader, tests, SOLUTION).verdict == "unusable"


@pytest.mark.parametrize(
    ("expected", "printed", "same"),
    [
        ("1 2\r\n3\n\n", "1  2 \n3", True),
        ("0.5", "0.5000001", True),
        ("2.0", "2", True),
        ("1 2", "1\n2", False),
        ("0.5", "0.501", False),
        ("0.5", "nan", False),
        ("007", "7", False),
        ("1000000007", "1000000007.5", False),
        ("Yes", "", False),
    ],
)
def test_output_comparison(expected, printed, same):
    assert same_output(expected, printed) is same


def test_a_program_cannot_reach_a_listener_on_loopback(grader):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"import socket\nprint(socket.socket().connect_ex({listener.getsockname()}) == 0)"
        assert grade(grader, prints("False"), code).verdict == "correct"
        with open_grader(RewardSettings(code={"sandbox": "none"})) as bare:
            assert grade(bare, prints("True"), code).verdict == "correct"


def test_a_program_sees_no_files_and_no_environment(grader, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_FOR_TEST", "1")
    (planted := tmp_path / "planted").touch()
    paths = [str(planted), __file__, str(Path(sys.prefix, "pyvenv.cfg")), "/proc/self"]
    code = f"import os\nprint(any(map(os.path.exists, {paths})), 'PLANTED_FOR_TEST' in os.environ)"
    assert grade(grader, prints("False False"), code).verdict == "correct"


def test_only_tmp_is_writable_and_it_starts_empty(grader):
    code = (
        "import os\nprint(os.listdir('/tmp'), [d for d in ('/', '/dev', '/dev/shm', '/tmp') if os.access(d, os.W_OK)])"
    )
    tests = {"style": "stdin", "inputs": ["", ""], "outputs": ["[] ['/tmp']"] * 2}
    assert grade(grader, tests, code + "\nopen('/tmp/left', 'w')").verdict == "correct"


FORK_EIGHT = """
import os, time
started = 1
try:
    for _ in range(8):
        if os.fork() == 0:
            time.sleep(1)
            os._exit(0)
        started += 1
except BlockingIOError:
    pass
print(started)
"""


@pytest.mark.parametrize(
    ("expected", "code", "verdict"),
    [
        ("4", FORK_EIGHT, "correct"),
        ("refused", "try:\n    bytearray(200 << 20)\nexcept MemoryError:\n    print('refused')", "correct"),
        ("1", "print(1, ' ' * (2 << 20))", "wrong"),
        ("1", "import time\ntime.sleep(10)\nprint(1)", "timeout"),
        ("1", "while True: pass", "timeout"),
    ],
    ids=["processes", "memory", "output", "clock", "cpu"],
)
def test_limits(expected, code, verdict):
    with open_grader(RewardSettings(seconds=0.4, memory_mb=128, code={"processes": 4, "output_mb": 1})) as grader:
        assert grade(grader, prints(expected), code).verdict == verdict


def test_without_bubblewrap_code_is_refused_unless_opted_out(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with open_grader(RewardSettings()) as grader, pytest.raises(InputError, match=r"rewards\.code\.sandbox=none"):
        grade(grader, TRIPLE, SOLUTION)
    with open_grader(RewardSettings(code={"sandbox": "none"})) as grader:
        assert grade(grader, TRIPLE, SOLUTION).verdict == "correct"


def test_a_bubblewrap_that_cannot_start_is_explained(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with open_grader(RewardSettings()) as grader, pytest.raises(InputError, match="No permissions"):
        grade(grader, TRIPLE, SOLUTION)
