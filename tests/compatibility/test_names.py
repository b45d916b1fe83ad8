"""Every module, name and parameter of each release is still there. record_names.py made the lists."""

import functools
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nudgeflow.compat import PARAMETERS

LINES = [line.split() for path in Path(__file__).parent.glob("names-*.txt") for line in path.read_text().splitlines()]
# Importing the first takes over the process, and the second needs vLLM.
ONLY_FOUND = ("nudgeflow.tasks.preload", "nudgeflow.sampling.vllm_cpu_worker")


def check_call(function, listed):
    """The shortest and the longest call by position still bind, to the same names; and so does one by keyword."""
    signature, (by_position, _, by_keyword) = inspect.signature(function), listed.partition("*")
    positional, keywords = ([name for name in part.split(",") if name] for part in (by_position, by_keyword))
    for optional in (False, True):
        args, kwargs = ([n.rstrip("=") for n in part if optional or "=" not in n] for part in (positional, keywords))
        bound = signature.bind(*args, **dict.fromkeys(kwargs)).arguments
        assert all(bound.get(name, name) == name for name in args), f"{function} takes {signature}, not ({listed})"
        signature.bind(**dict.fromkeys(args + kwargs))


def under_todays_names(found, listed):
    entry = f"{getattr(found, '__module__', '')}:{getattr(found, '__qualname__', '')}".removeprefix("nudgeflow.")
    renamed = next(filter(None, (PARAMETERS.get(entry + end) for end in ("", ".__init__", ".__new__"))), {})
    return re.sub(r"\w+", lambda name: renamed.get(name[0], name[0]), listed)


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[0])
def test_a_released_module_has_its_names_and_their_parameters(line):
    path, *definitions = line
    if path in ONLY_FOUND:
        assert importlib.util.find_spec(path)
        return
    module = importlib.import_module(path)
    for definition in definitions:
        name, is_callable, listed = definition.rstrip(")").partition("(")
        *owners, leaf = name.split(".")
        owner = functools.reduce(getattr, owners, module)
        found = getattr(owner, leaf)
        if is_callable:
            takes_self = owners and inspect.isfunction(found)
            takes_self = takes_self and not isinstance(inspect.getattr_static(owner, leaf), staticmethod)
            listed = under_todays_names(found, listed)
            check_call(functools.partial(found, None) if takes_self else getattr(found, "fn", found), listed)


def test_an_old_path_is_the_module_itself_and_a_name_that_never_was_is_refused():
    import nudgeflow.stages.store
    from nudgeflow.pipeline import store

    assert nudgeflow.stages.store is store
    with pytest.raises(ImportError):
        from nudgeflow.workspace import Playground  # noqa: F401


def test_a_job_template_that_a_release_stored_still_starts_prefects_engine():
    started = subprocess.run([sys.executable, "-m", "nudgeflow.tasks.pool.entry"], capture_output=True, text=True)
    assert "flow run id" in started.stderr.lower()
