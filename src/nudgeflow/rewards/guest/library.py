"""The program's side of call and assert tests: loads it, then does what the checker asks. It sees no test."""

import builtins
import importlib
import os
import random
import sys
from typing import Any

from .wire import Wire

# What LeetCode-style solutions use without importing it.
PRELUDE = ("bisect", "heapq", "math", "itertools", "functools", "operator", "string", "copy", "typing", "collections")
OPERATIONS: dict[str, Any] = {
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda target, key: target[key],
    "bool": bool,
    "len": len,
    "str": str,
    "iter": iter,
    "next": next,
}


def prelude() -> dict[str, Any]:
    names: dict[str, Any] = {}
    for module in map(importlib.import_module, PRELUDE):
        names |= {name: item for name, item in vars(module).items() if name[0] != "_" and name not in vars(builtins)}
    modules = {name: importlib.import_module(name) for name in (*PRELUDE, "re", "sys", "random")}
    return names | modules


def serve(job: dict) -> None:
    module = sys.modules["solution"] = type(sys)("solution")
    namespace, given = vars(module), prelude()
    namespace.update(given)
    random.seed(0)
    records: dict[str, type] = {}

    def callback(number: int) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            wire.send("callback", call, args, kwargs)
            return wire.receive()[0]

        return call

    def find(name: str) -> Any:
        """A name the program defines, or a method of its `Solution`."""
        if name in namespace and namespace[name] is not given.get(name):
            return namespace[name]
        if hasattr(namespace.get("Solution"), name):
            return getattr(namespace["Solution"](), name)
        raise NameError(f"the program does not define {name}")

    def load(shared: list[str]) -> None:
        for source in job["sources"]:
            exec(compile(source, "solution.py", "exec"), namespace)
        records.update({name: namespace.get(name) or type(name, (), {}) for name in shared})

    def call(target: Any, args: tuple, kwargs: dict) -> tuple[Any, list[Any]]:
        return target(*args, **kwargs), [*args, *kwargs.values()]  # a test may look at what was changed in place

    wire = Wire(job["link"], sys.maxsize, records, callback)
    operations: dict[str, Any] = OPERATIONS | {"load": load, "find": find, "call": call}
    try:
        while True:
            operation, *arguments = wire.receive()
            try:
                wire.send("value", operations[operation](*arguments))
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                wire.send("raise", kind.__name__, str(error)[:200])
    finally:
        os._exit(0)  # threads that the program left must not hold up the verdict
