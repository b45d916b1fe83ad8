"""The entry of a child process that can become any `nudgeflow` command."""

from nudgeflow.cli import main
from nudgeflow.executors.lifeline import run_as_child


def run_as_stage_process(arguments: list[str], environment: dict[str, str]) -> None:
    run_as_child(lambda: main(arguments), arguments, environment)
