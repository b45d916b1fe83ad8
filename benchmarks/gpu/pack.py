"""Packs the code, the data and the wheels that the GPU checks need on a host with torch, transformers and no network.

python -m benchmarks.gpu.pack [--python VERSION] [--data FOLDER]
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.workloads import DATA, ROOT

KIT = ROOT / "build" / "gpu-kit"
MOST_BYTES = 64 * 2**20
PLATFORMS = [f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 35)]  # pip matches each exactly
START = """#!/bin/sh
# Runs the GPU checks. The arguments are those of `python -m benchmarks.gpu`.
set -e
cd "$(dirname "$0")"
[ -d site ] || python3 -m pip install --quiet --no-index --no-deps --no-compile --target site wheels/*.whl
PYTHONPATH="$PWD/site:$PWD" exec python3 -m benchmarks.gpu --data data "$@"
"""


def pack(data: Path, python: str) -> Path:
    shutil.rmtree(KIT, ignore_errors=True)
    for folder in ("benchmarks", "docs", "tests"):
        shutil.copytree(ROOT / folder, KIT / folder, ignore=shutil.ignore_patterns("__pycache__", "*.gz"))
    shutil.copy(ROOT / "pyproject.toml", KIT)
    for name in ("mawps", "gsm8k"):
        (KIT / "data" / name).mkdir(parents=True)
        shutil.copy(data / name / "train.jsonl", KIT / "data" / name)
    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], KIT / "wheels"
    target = [f"--python-version={python}", "--only-binary=:all:", *(f"--platform={each}" for each in PLATFORMS)]
    listed = ["--requirement", Path(__file__).with_name("wheels.txt"), "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, "download", "--no-deps", *target, *listed, "--dest", wheels], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", ROOT, "--wheel-dir", wheels], check=True)
    (KIT / "run").write_text(START)
    archive = Path(shutil.make_archive(str(KIT), "gztar", KIT.parent, KIT.name))
    if archive.stat().st_size > MOST_BYTES:
        sys.exit(f"{archive} is larger than 64 MiB. Take a package out of wheels.txt.")
    return archive


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="3.12", help="the host's version")
    parser.add_argument("--data", type=Path, default=DATA)
    given = parser.parse_args()
    archive = pack(given.data, given.python)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB. On the host: tar xzf {archive.name} && sh gpu-kit/run")
