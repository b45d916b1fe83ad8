"""Times ingest, validate and prepare on 100,000 and 1,000,000 generated word problems.

Generated problems share their templates, which is the hard case for the search for near duplicates. Imports and
making the input are not timed, so that fixed costs do not flatter the growth from one size to the next.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from nudgeflow.data.generator import write_sample_data

BENCHMARK_ROWS = 1000


def measure(folder: Path) -> dict[str, Any]:
    import sklearn.feature_extraction  # noqa: F401

    from nudgeflow.config.data import DataSettings
    from nudgeflow.config.model import ModelSettings
    from nudgeflow.config.rewards import RewardSettings
    from nudgeflow.data.ingest import ingest
    from nudgeflow.data.prepare import prepare
    from nudgeflow.data.validation import validate
    from nudgeflow.models.chat import prompt_token_counter
    from nudgeflow.rewards.graders import open_grader

    settings = DataSettings(train="train", benchmarks=["test"])
    count_tokens = prompt_token_counter(ModelSettings(name="builtin:tiny"))
    ingested, cpu_start, clock = folder / "ingested", time.process_time(), [time.perf_counter()]
    counts = ingest(settings, {name: folder / f"{name}.jsonl" for name in settings.names}, ingested)
    clock.append(time.perf_counter())
    with open_grader(RewardSettings()) as grader:
        passed = validate(settings, ingested, folder / "validated", grader, None)["passed"]
    clock.append(time.perf_counter())
    prepared = prepare(settings, ingested, folder / "prepared", count_tokens)
    clock.append(time.perf_counter())
    stages = enumerate(("ingest", "validate", "prepare"))
    return {
        "rows": counts["datasets"]["train"]["rows"],
        "seconds": round(clock[-1] - clock[0], 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "stage_seconds": {stage: round(clock[index + 1] - clock[index], 1) for index, stage in stages},
        "peak_gb": round(peak_bytes() / 1e9, 2),
        "passed": passed,
        "train_rows": prepared["train"],
        "dropped": prepared["dropped"]["train"],
    }


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run(rows: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        write_sample_data(Path(scratch, "train.jsonl"), "words", rows, seed=0)
        write_sample_data(Path(scratch, "test.jsonl"), "words", BENCHMARK_ROWS, seed=1)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            return fresh_process.submit(measure, Path(scratch)).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the larger size; the smaller is a tenth of it")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    small, large = run(arguments.rows // 10), run(arguments.rows)
    growth = {key: round(large[key] / small[key], 1) for key in ("seconds", "cpu_seconds")}
    if arguments.json:
        print(json.dumps({"runs": [small, large], "growth": growth}))
        return
    for result in (small, large):
        print("{rows:>9,} rows: {seconds} s ({cpu_seconds} s of CPU), {peak_gb} GB".format(**result))
        print("          {stage_seconds}; {train_rows:,} train rows; dropped {dropped}".format(**result))
    print("Ten times the rows took {seconds} times as long ({cpu_seconds} times the CPU).".format(**growth))
