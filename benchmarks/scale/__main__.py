"""What matters at production size, measured on CPUs with gloo ranks and a real vLLM.

python -m benchmarks.scale [--only NAME] [--vllm PYTHON] [--json]

slow_grader   a step's rollouts, with a grader as slow as sampling, against blocking batches
stale         steps with max_staleness 1 against 0, with the engine and the trainer on a core each
load          a rank's peak memory while it loads a model of 1.2B parameters, over its shard, with 4 ranks
plan          the worst relative error of `nudgeflow plan` against the measured peaks of stages, on three models
"""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks.scale import memory, overlap
from benchmarks.workloads import ROOT
from nudgeflow.system.commands import quieten_dependencies


def main() -> None:
    parts = ["slow_grader", "stale", "load", "plan"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--vllm", type=Path, default=ROOT / ".venv-vllm/bin/python", help="an interpreter that has it")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    chosen = arguments.only or parts
    if {"slow_grader", "stale"} & set(chosen) and not arguments.vllm.exists():
        sys.exit(f"There is no vLLM at {arguments.vllm}. Run .ci/install-vllm, or pass --vllm.")
    quieten_dependencies()
    os.environ["OMP_NUM_THREADS"] = "1"
    measure = {
        "slow_grader": lambda: overlap.slow_grader(arguments.vllm, arguments.repeats),
        "stale": lambda: overlap.stale(arguments.vllm, arguments.repeats),
        "load": memory.load_peak,
        "plan": memory.plan_error,
    }
    results = {key: value for part in chosen for key, value in measure[part]().items()}
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
