"""Measures the disk and the time that tickets with 1,000 labels take, from `data add` to `stage prepare`."""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LABELS = [f"product_category_{number:04}" for number in range(1000)]
STAGES = ("ingest", "validate", "prepare")


def write_tickets(path: Path, rows: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for row in range(rows):
            text = f"ticket {row} about something that went wrong with order {rng.randrange(10**9)}"
            table.writerow([text, rng.choice(LABELS)])


def cpu_seconds(folder: Path, *arguments: str) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", "nudgeflow", *arguments], cwd=folder, check=True, stdout=sys.stderr)
    after = os.times()
    return round(after.children_user + after.children_system - before.children_user - before.children_system, 1)


def disk_bytes(folder: Path) -> int:
    """As `du` counts: whole blocks, and a file with two names once."""
    blocks = {status.st_ino: status.st_blocks for status in map(Path.lstat, folder.rglob("*"))}
    return 512 * sum(blocks.values())


def measure(rows: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        file, workspace = Path(scratch, "tickets.csv"), Path(scratch, "workspace")
        write_tickets(file, rows)
        cpu_seconds(Path(scratch), "init", workspace.name, "--recipe", "classify")
        seconds = {"data add": cpu_seconds(workspace, "data", "add", "examples", str(file))}
        seconds |= {name: cpu_seconds(workspace, "stage", name, "--set", "model.name=builtin:tiny") for name in STAGES}
        folders = {"file_mb": file.stat().st_size, "state_mb": disk_bytes(workspace / ".nudgeflow")}
        sizes = folders | {"workspace_mb": disk_bytes(workspace)}
    return {"rows": rows, **{name: round(size / 1e6, 1) for name, size in sizes.items()}, "cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    runs = [measure(rows) for rows in arguments.rows]
    line = "{rows:,} rows, {file_mb} MB: {state_mb} MB in .nudgeflow, {workspace_mb} MB in all. CPU s: {cpu_seconds}"
    print(json.dumps({"runs": runs}) if arguments.json else "\n".join(line.format(**run) for run in runs))


if __name__ == "__main__":
    main()
