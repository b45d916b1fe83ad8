"""`nudgeflow gc`."""

import argparse
import json
import sys

from nudgeflow.cli.tables import print_table
from nudgeflow.executors.pool.storage import prune_storage
from nudgeflow.pipeline.garbage import collect_garbage, expire_weights
from nudgeflow.pipeline.pipeline import Pipeline


def gc(arguments: argparse.Namespace) -> None:
    pipeline = Pipeline.load(arguments.overrides)
    name = pipeline.settings.tracking.model_name
    found = collect_garbage(pipeline, arguments.dry_run)
    if not arguments.dry_run:
        prune_storage(pipeline.workspace, pipeline.settings)
    sizes = {garbage.path.relative_to(pipeline.workspace.root).as_posix(): garbage.size for garbage in found}
    sizes |= {
        f"models:/{name}/{version}": size for version, size in expire_weights(pipeline, arguments.dry_run).items()
    }
    if arguments.json:
        print(json.dumps({"dry_run": arguments.dry_run, "paths": list(sizes), "bytes": sum(sizes.values())}))
    elif sizes:
        print_table(["path", "MB"], [[path, f"{size / 1e6:,.1f}"] for path, size in sizes.items()])
        print(f"{'Would free' if arguments.dry_run else 'Freed'} {sum(sizes.values()) / 1e6:,.1f} MB.")
    else:
        print("Nothing to remove.")
    if not (arguments.json or pipeline.settings.retention):
        print("Every version's weights are kept. To let old ones go, set `retention: {versions: 7}`.", file=sys.stderr)
