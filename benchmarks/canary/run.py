"""How soon a worse canary is withdrawn, and how often an equal or a better one is promoted, on simulated thumbs.

python -m benchmarks.canary [--trials N] [--json]
"""

import argparse
import json
from itertools import product

import numpy as np

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.canary import LiveEvidence
from nudgeflow.evaluation.gate import Evidence, error_share

RATED_ANSWERS = 3000  # of the canary
LOOKS = 10  # by the gate. The server looks after each rating
ERROR = error_share(GateSettings().confidence, attempt=1)  # the largest that the gate gives a challenger


def outcome(rng: np.random.Generator, share: float, level: float, gain: float) -> str:
    sides = rng.random(int(2 * RATED_ANSWERS / share)) < share
    sides = sides[: np.searchsorted(np.cumsum(sides), RATED_ANSWERS)]
    ratings = np.stack([sides, np.full(len(sides), share), rng.random(len(sides)) < level + gain * sides], axis=1)
    for look in range(1, LOOKS + 1):
        live = LiveEvidence.of(ratings[: look * len(ratings) // LOOKS])
        if live.is_worse or Evidence(error=ERROR, live=live).progress >= 0:
            return "withdrawn" if live.is_worse else "promoted"
    return "undecided"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--json", action="store_true")
    arguments, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    for share, level, gain in product((0.1, 0.5), (0.525, 0.8), (-0.05, 0, 0.05)):
        found = [outcome(rng, share, level, gain) for _ in range(arguments.trials)]
        shares = {name: found.count(name) / len(found) for name in ("withdrawn", "promoted")}
        rows.append({"share": share, "champion": level, "gain": gain, **shares})
    print(json.dumps(rows) if arguments.json else "\n".join(map(str, rows)))
