"""The tests' side of call and assert tests. It has a sandbox of its own, which the program cannot see into."""

import ast
import builtins
import importlib
import json
import math
import os
import random
import sys
from typing import Any, NoReturn

from .library import prelude
from .wire import Wire

TOLERANCE = 1e-6
PRELUDE = prelude()


def _forwarded(operation: str) -> Any:
    """A method that has the program apply one of `library.OPERATIONS` to the real object."""
    return lambda remote, *arguments: remote._ask(operation, *arguments)


class Remote:
    """An object that lives in the program. It equals only itself, whatever the program says."""

    def __init__(self, program: "Program") -> None:
        vars(self)["_ask"] = lambda operation, *arguments: program.ask(operation, self, *arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, after = self._ask("call", args, kwargs)
        for ours, theirs in zip([*args, *kwargs.values()], after, strict=True):
            copy_changes(ours, theirs)
        return result

    def __getattr__(self, name: str) -> Any:
        return self._ask("getattr", name)

    __setattr__ = _forwarded("setattr")
    __getitem__ = _forwarded("getitem")
    __bool__ = _forwarded("bool")
    __len__ = _forwarded("len")
    __str__ = _forwarded("str")
    __iter__ = _forwarded("iter")
    __next__ = _forwarded("next")


def copy_changes(ours: Any, theirs: Any) -> None:
    if type(ours) is not type(theirs) or ours is theirs:
        return
    if isinstance(ours, list):
        if ours != theirs:
            ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)
    elif hasattr(ours, "__dict__"):
        vars(ours).update(vars(theirs))


class Program:
    def __init__(self, job: dict, records: dict[str, type]) -> None:
        self._wire = Wire(job["link"], job["limits"]["RLIMIT_FSIZE"], records, lambda _: Remote(self))
        self.ask("load", list(records))

    def ask(self, *request: Any) -> Any:
        kind, *reply = self._exchange(request)
        while kind == "callback":
            function, args, kwargs = reply
            kind, *reply = self._exchange((function(*args, **kwargs),))
        if kind == "value":
            return reply[0]
        error = getattr(builtins, reply[0])
        if not (isinstance(error, type) and issubclass(error, Exception)):
            conclude("wrong", "the program sent nonsense")
        raise error(reply[1])

    def _exchange(self, message: tuple[Any, ...]) -> list[Any]:
        try:
            self._wire.send(*message)
            return self._wire.receive()
        except Exception:  # never raised to the tests, which might be expecting an exception
            conclude("wrong", "the program exited, or returned too much")


class Namespace(dict[str, Any]):
    """The tests' builtins. A name that neither they nor Python define is looked up in the program."""

    def __init__(self, tested: str | None, modules: set[str]) -> None:
        super().__init__({name: item for name, item in vars(builtins).items() if name != tested})
        self.program: Program | None = None
        self._tested = tested
        self._modules = modules

    def __missing__(self, name: str) -> Any:
        if name in self._modules and name != self._tested:
            return importlib.import_module(name)
        if self.program is not None:
            try:
                self[name] = self.program.ask("find", name)
                return self[name]
            except NameError:
                if name == self._tested or name not in PRELUDE:
                    raise
        return PRELUDE[name]


def check(job: dict) -> None:
    sys.stdout = sys.stderr  # the real one carries the verdict
    random.seed(0)
    tests = job["tests"]
    try:
        (run_calls if tests["style"] == "call" else run_asserts)(job, tests)
    except BaseException as error:
        conclude("wrong", f"{type(error).__name__}: {error}".rstrip(": "))
    conclude("correct")


def conclude(verdict: str, detail: str = "") -> NoReturn:
    os.write(1, json.dumps([verdict, detail[:200]]).encode())
    os._exit(0)


def run_asserts(job: dict, tests: dict) -> None:
    trees = [ast.parse(source) for source in (tests.get("setup", ""), *tests["asserts"])]
    attributes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    dotted = {node.value.id for node in attributes if isinstance(node.value, ast.Name)}
    fallback = Namespace(job["tested"], dotted & sys.stdlib_module_names)
    namespace: dict[str, Any] = {"__name__": "tests", "__builtins__": fallback}
    # Helpers come from the task and not from the response, which could redefine them to suit itself.
    exec(job["helpers"], namespace)
    namespace.pop(job["tested"], None)
    records = {name: item for name, item in namespace.items() if isinstance(item, type) and item.__module__ == "tests"}
    fallback.program = Program(job, records)
    for tree in trees:
        exec(compile(tree, "tests.py", "exec"), namespace)
        records.update({name: item for name, item in namespace.items() if name in records})


def run_calls(job: dict, tests: dict) -> None:
    program = Program(job, {})
    for number, (arguments, output) in enumerate(zip(tests["inputs"], tests["outputs"], strict=True), 1):
        result = program.ask("find", tests["function"])(*json.loads(arguments))
        if not same_value(json.loads(output), result):
            conclude("wrong", f"test {number}")


def same_value(expected: Any, result: Any) -> bool:
    """Equality up to what JSON loses: tuples, the type of keys, the last digits of floats."""
    if isinstance(expected, list):
        if not isinstance(result, list | tuple) or len(result) != len(expected):
            return False
        return all(map(same_value, expected, result))
    if isinstance(expected, dict) and isinstance(result, dict):
        result = {key if isinstance(key, str) else json.dumps(key): item for key, item in result.items()}
        return expected.keys() == result.keys() and all(same_value(expected[key], result[key]) for key in expected)
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(expected, result, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return expected == result
