"""`nudgeflow gc`."""

import json
import sys

from nudgeflow.cli.options import Json, Overrides
from nudgeflow.cli.tables import print_table
from nudgeflow.pipeline.pipeline import Pipeline


def gc(*, overrides: Overrides = (), dry_run: bool = False, as_json: Json = False) -> None:
    """Remove the stage outputs that nothing needs.

    It keeps what a registered version was made from, what params.yaml would reuse,
    what a run under way needs, and for a week what a stopped run could resume from.
    With `retention` set, old versions lose their weights.

    For example:
      nudgeflow gc --dry-run
      nudgeflow gc --set retention.versions=7

    Args:
        dry_run: Only list them.
    """
    from nudgeflow.executors.pool.storage import prune_storage
    from nudgeflow.pipeline.garbage import collect_garbage, expire_weights

    pipeline = Pipeline.load(overrides)
    name = pipeline.settings.tracking.model_name
    found = collect_garbage(pipeline, dry_run)
    if not dry_run:
        prune_storage(pipeline.workspace, pipeline.settings)
    sizes = {path.relative_to(pipeline.workspace.root).as_posix(): size for path, size in found.items()}
    sizes |= {f"models:/{name}/{version}": size for version, size in expire_weights(pipeline, dry_run, found).items()}
    if as_json:
        print(json.dumps({"dry_run": dry_run, "paths": list(sizes), "bytes": sum(sizes.values())}))
    elif sizes:
        print_table(["path", "MB"], [[path, f"{size / 1e6:,.1f}"] for path, size in sizes.items()])
        print(f"{'Would free' if dry_run else 'Freed'} {sum(sizes.values()) / 1e6:,.1f} MB.")
    else:
        print("Nothing to remove.")
    if not (as_json or pipeline.settings.retention):
        print("Every version's weights are kept. To let old ones go, set `retention: {versions: 7}`.", file=sys.stderr)
