# Each file goes to one worker, in this order. Were a long one to start last, the other cores would stand idle.
LONGEST_FIRST = [
    "tests/servers/test_pool.py",
    "tests/guides/test_guides.py",
    "tests/report/test_lineage.py",
    "tests/containers/test_executor.py",
    "tests/faults/test_injected.py",
    "tests/pipeline/test_maintenance.py",
    "tests/evaluation/test_promotion.py",
    "tests/vllm/test_real_server.py",
    "tests/pipeline/test_methods.py",
    "tests/compare/test_flow.py",
    "tests/pipeline/test_retrain.py",
    "tests/training/test_learning.py",
    "tests/compatibility/test_stored.py",
    "tests/training/test_resume.py",
]


def pytest_collection_modifyitems(items):
    places = {file: place for place, file in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
