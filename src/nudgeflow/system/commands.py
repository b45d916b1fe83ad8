"""How a command starts and ends: quiet dependencies, no secrets in logs, and an exit status for each error."""

import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nudgeflow.errors import FatalError, InputError, disk_was_full, refused_access
from nudgeflow.redaction import redact_logs

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "VLLM_NO_USAGE_STATS": "1",
}
QUIET_LOGS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # what it logs as an error, it also raises
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "PREFECT_INTERNAL_LOGGING_LEVEL": "CRITICAL",  # in an outage it prints each event, though it sends them later
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "TRANSFORMERS_VERBOSITY": "error",
}
RETRIES = {"PREFECT_CLIENT_MAX_RETRIES": "7"}  # four minutes instead of one, which a server's restart may outlast


def quieten_dependencies() -> None:
    """Call before importing them: they read the environment on import."""
    for name, value in (NO_TELEMETRY | QUIET_LOGS | RETRIES).items():
        os.environ.setdefault(name, value)
    redact_logs()
    if os.environ.setdefault("PYTHONWARNINGS", "ignore") == "ignore":  # as it is in our own child processes
        warnings.simplefilter("ignore")
        logging.captureWarnings(True)  # for libraries that put their own filters in front


def exit_status(command: Callable[[], int | None]) -> int:
    """Run the command. A failure that the user can mend is told in a sentence, with no traceback."""
    try:
        return command() or 0
    except (InputError, FatalError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Stopped. The same command takes up where this one left off.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `nudgeflow data show FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if refusal := refused_access(error):
            print(f"error: {refusal}", file=sys.stderr)
            return 1
        if not disk_was_full(error):
            raise
        print("error: a disk is full. Make room (see `nudgeflow gc`); the same command then resumes.", file=sys.stderr)
        return 1


def exit_on_sigterm() -> None:
    """So that the process tidies up; and a container's first process would ignore the signal otherwise."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """For heavy imports, which make many objects and little garbage. No collection looks at them, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
