"""`nudgeflow gc`."""

import argparse
import json
from typing import Any

from nudgeflow.cli.run import add_set_option

EXAMPLES = """It keeps what a registered version was made from, what params.yaml would reuse, what a run under way
needs, and for a week what a stopped run could resume from. Delete a version in MLflow to free its outputs.

examples:
  nudgeflow gc --dry-run
  nudgeflow gc"""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("gc", help="remove the stage outputs that nothing needs", epilog=EXAMPLES)
    add_set_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="only list them")
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.set_defaults(handler=_gc)


def _gc(arguments: argparse.Namespace) -> None:
    from nudgeflow.cli.tables import print_table
    from nudgeflow.executors.pool.storage import prune_storage
    from nudgeflow.pipeline.garbage import collect_garbage
    from nudgeflow.pipeline.pipeline import Pipeline

    pipeline = Pipeline.load(arguments.overrides)
    found = collect_garbage(pipeline, arguments.dry_run)
    if not arguments.dry_run:
        prune_storage(pipeline.workspace, pipeline.settings)
    sizes = {garbage.path.relative_to(pipeline.workspace.root).as_posix(): garbage.size for garbage in found}
    if arguments.json:
        print(json.dumps({"dry_run": arguments.dry_run, "paths": list(sizes), "bytes": sum(sizes.values())}))
    elif found:
        print_table(["path", "MB"], [[path, f"{size / 1e6:,.1f}"] for path, size in sizes.items()])
        print(f"{'Would free' if arguments.dry_run else 'Freed'} {sum(sizes.values()) / 1e6:,.1f} MB.")
    else:
        print("Nothing to remove.")
