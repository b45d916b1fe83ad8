"""Turns the dependencies' telemetry and chatter off, and keeps secrets out of their logs. A user's variable wins."""

import logging
import os
import warnings

from nudgeflow.system.redaction import redact_logs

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
NO_CHATTER = {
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
PATIENCE = {"PREFECT_CLIENT_MAX_RETRIES": "7"}  # four minutes instead of one, which a server's restart may outlast


def quieten_dependencies() -> None:
    """Call before importing them: they read the environment on import."""
    for name, value in (NO_TELEMETRY | NO_CHATTER | PATIENCE).items():
        os.environ.setdefault(name, value)
    redact_logs()
    if os.environ.setdefault("PYTHONWARNINGS", "ignore") == "ignore":  # as it is in our own child processes
        warnings.simplefilter("ignore")
        logging.captureWarnings(True)  # for libraries that put their own filters in front
