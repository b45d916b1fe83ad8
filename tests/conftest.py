import os
import runpy
import shutil
import signal
from pathlib import Path

import pytest
import seeds
from filelock import FileLock
from inprocess import InProcess

STARTUP = Path(__file__).parent / "startup"
PUBLISHED = Path(__file__).resolve().parents[2] / "shared" / "data"
# Each file goes to one worker, in this order. Were a long one to start last, the other cores would stand idle.
LONGEST_FIRST = [
    "tests/servers/test_pool.py",
    "tests/guides/test_guides.py",
    "tests/containers/test_executor.py",
    "tests/vllm/test_real_server.py",
    "tests/vllm/test_transfer.py",
    "tests/vllm/test_serving.py",
    "tests/pipeline/test_retrain.py",
    "tests/report/test_lineage.py",
    "tests/faults/test_injected.py",
    "tests/servers/test_serve.py",
    "tests/compare/test_flow.py",
    "tests/evaluation/test_promotion.py",
    "tests/pipeline/test_maintenance.py",
    "tests/pipeline/test_unkeyed_settings.py",
    "tests/training/test_resume.py",
    "tests/training/test_learning.py",
    "tests/pipeline/test_methods.py",
    "tests/evaluation/test_verdicts.py",
    "tests/general/test_in_and_out.py",
    "tests/pipeline/test_reuse.py",
    "tests/pipeline/test_moved.py",
    "tests/compatibility/test_stored.py",
]


def pytest_addoption(parser):
    parser.addoption("--no-slow-skips", action="store_true", help="fail a test that lacks a program or data it needs")


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on its deafness to Ctrl-C
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    runpy.run_path(STARTUP / "sitecustomize.py")  # for this process too


def pytest_report_header():
    return f"NUDGEFLOW_TEST_SEED={seeds.OFFSET}"


def pytest_collection_modifyitems(items):
    places = {file: place for place, file in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("slow") and item.config.getoption("--no-slow-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[-1]}. With --no-slow-skips it must run."
    return report


@pytest.fixture(scope="session")
def published(pytestconfig):
    """The folder of public datasets, beside the checkout."""
    if not PUBLISHED.is_dir():
        stop = pytest.fail if pytestconfig.getoption("--no-slow-skips") else pytest.skip
        stop(f"the published datasets are not in {PUBLISHED}")
    return PUBLISHED


@pytest.fixture(scope="session")
def finished_smoke(tmp_path_factory):
    """The folder of a smoke workspace that has run once. The first worker to ask makes it for all: only read it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root, done = shared / "finished-smoke", shared / "finished-smoke.done"
    with FileLock(shared / "finished-smoke.lock"):
        if not done.exists():
            shutil.rmtree(root, ignore_errors=True)
            InProcess.init(root).run()
            done.touch()
    return root


@pytest.fixture
def smoke(finished_smoke, tmp_path):
    """The test's own copy of that workspace. Every stage is cached, and version 1 is the champion."""
    return InProcess(shutil.copytree(finished_smoke, tmp_path / "a smoke workspace", symlinks=True))


@pytest.fixture(scope="session")
def three_versions(tmp_path_factory):
    """A workspace whose three versions answer in three ways. Only read it."""
    import served

    return served.register_models(tmp_path_factory.mktemp("served"))
