"""`nudgeflow plan`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from nudgeflow.cli.tables import print_table
from nudgeflow.errors import InputError
from nudgeflow.models.source import fingerprint
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.sizing import machine_for, size_stages
from nudgeflow.training.footprint import GB


def plan(arguments: argparse.Namespace) -> None:
    for option, size in (("--gpu-gb", arguments.gpu_gb), ("--host-gb", arguments.host_gb)):
        if size is not None and not 0 < size < 1e6:
            raise InputError(f"{option} is {size:g}. Give the memory in gigabytes, such as 80.")
    with redirect_stdout(sys.stderr):
        pipeline = Pipeline.load(arguments.overrides)
        settings = pipeline.settings
        for name, revision in {model for stage in pipeline.stages for model in stage.models}:
            if not Path(name).is_dir():  # a folder's weights would be read
                fingerprint(name, revision)
        machine = machine_for(settings, arguments.gpu_gb, arguments.host_gb)
        stages = size_stages(settings, machine)
    if arguments.json:
        print(json.dumps({"stages": stages}))
        return
    print_table(
        ["stage", "GB a GPU", "GB a host", "GB of disk", "fits"],
        [
            [
                each["name"],
                *(f"{size:.1f}" for size in (each["gpu_gb"], each["host_gb"], each["disk_gb"])),
                "yes" if each["fits"] else "no",
            ]
            for each in stages
        ],
    )
    compute = settings.compute
    devices = f"{compute.processes} x {machine.gpu / GB:.0f} GB of GPU" if machine.gpu else "no GPU"
    print(f"For {compute.hosts} x ({devices}, {machine.host / GB:.0f} GB of memory), at the longest sequences allowed.")
    for each in (each for each in stages if not each["fits"]):
        remedy = " ".join(f"--set {setting}" for setting in each["remedy"])
        print(f"{each['name']} would fit with: {remedy}" if remedy else f"{each['name']} needs a larger machine.")
