"""What is expected of demonstrations, as tables for Great Expectations."""

from pathlib import Path

import pandas as pd

from nudgeflow.config.data import DataSettings
from nudgeflow.data.checks import Check, Table, own_checks
from nudgeflow.data.demonstrations.ingest import faulty_episodes, read_ingested

COLUMNS = ["place", "episode", "seed", "step", "instruction", "height", "width", "dimensions", "fault", "detail"]


def demonstration_table(settings: DataSettings, ingested: Path, name: str) -> Table:
    faults = faulty_episodes(read_ingested(ingested, name))
    rows = [
        {key: step.get(key) for key in COLUMNS}
        | {"dimensions": len(step["action"]) if isinstance(step["action"], list) else 1}
        | {"fault": faults.get(step["episode"]), "detail": step["episode"]}
        for step in read_ingested(ingested, name)
    ]
    mostly, share = max(1 - settings.max_rejected_share - 1e-9, 0), f"{100 * settings.max_rejected_share:g}%"
    sound, one = "expect_column_values_to_be_null", "expect_column_unique_value_count_to_be_between"
    checks = [
        Check("expect_table_row_count_to_be_between", {"min_value": 1}, True, "it has no steps", "Check the files."),
        Check(
            sound,
            {"column": "fault", "mostly": mostly},
            True,
            f"more than {share} of the steps are in faulty episodes",
            "Correct them, or raise `data.max_rejected_share`.",
        ),
        Check(sound, {"column": "fault"}, False, "some episodes are faulty", "They are dropped."),
        *(
            Check(one, {"column": side, "max_value": 1}, False, f"the images differ in {side}", "Check the camera.")
            for side in ("height", "width")
        ),
    ]
    return Table(name, pd.DataFrame(rows, columns=COLUMNS), [*checks, *own_checks(settings, name)])
