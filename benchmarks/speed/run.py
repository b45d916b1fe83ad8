"""Times each thing that users wait for, beside the fastest peer at the best of its settings. It needs an idle machine.

python -m benchmarks.speed [--only ROW …] [--against COMMAND] [--data FOLDER] [--json]
"""

import argparse
import json
import shlex
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.speed import rl, supervised
from benchmarks.speed.sides import Figures
from benchmarks.workloads import DATA
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.system.files import write_json

ONLY_IF_NAMED = ("rl_gpu", "rl_gpu_mixed")


def rows(data: Path, against: list[str] | None) -> dict[str, Callable[[], Figures]]:
    def answering(name: str, *arguments: Any) -> Callable[[], Figures]:
        """Imported late, since a bare GPU host has no MLflow."""
        return lambda: getattr(import_module("benchmarks.speed.answering"), name)(*arguments)

    training = (supervised.sft_short, supervised.sft_long, supervised.dpo, rl.rl_short, rl.rl_long, rl.rl_gpu)
    return {
        "demo": answering("demo", against),
        "disk": answering("disk"),
        "serve_1": answering("serve", 1, 12),
        "serve_32": answering("serve", 32, 96),
        "predict": answering("predict"),
        **{row.__name__: partial(row, data) for row in training},
        "rl_gpu_mixed": partial(rl.rl_gpu, data, mixed=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(rows(DATA, None)), metavar="ROW")
    parser.add_argument("--against", type=shlex.split, help="for `demo`: another release's `nudgeflow` command")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--json", action="store_true")
    given, results = parser.parse_args(), {}
    quieten_dependencies()
    listed = rows(given.data, given.against)
    for name in given.only or [each for each in listed if each not in ONLY_IF_NAMED]:
        row = results[name] = listed[name]()
        line = f"{row['ratio']:>5.2f} times {row['against']}" if "ratio" in row else f"{row['ours']['seconds']:.0f} s"
        print(f"{name:<14}{line}", file=sys.stderr if given.json else sys.stdout, flush=True)
        if not given.only:
            write_json(Path(__file__).with_name("results.json"), results)
    if given.json:
        print(json.dumps(results))
