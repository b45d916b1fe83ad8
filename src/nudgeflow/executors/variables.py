"""The environment variables that a stage needs in a container or on a worker."""

import os
import re

from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.config.settings import Settings
from nudgeflow.system.environment import NO_CHATTER, NO_TELEMETRY
from nudgeflow.system.errors import InputError

FORWARDED = re.compile(r"(MLFLOW|AWS|HF)_\w+|VLLM_API_KEY|OMP_NUM_THREADS|(?i:(https?|all|no)_proxy)")


def stage_variables(settings: Settings) -> dict[str, str]:
    """Those that are set here, with their values."""
    named = {*NO_TELEMETRY, *NO_CHATTER, *named_variables(settings)}
    return {name: value for name, value in os.environ.items() if name in named or FORWARDED.fullmatch(name)}


def named_variables(settings: Settings) -> list[str]:
    """Those that the settings ask for."""
    judges = [phase.judge for phase in settings.rl.phases if isinstance(phase.judge, LlmJudgeSettings)]
    sections = (settings.rewards, settings.evaluation_rewards)
    rubrics = [rewards.of(entry).rubric for rewards in sections for entry in rewards.entries]
    keys = [each.api_key_variable for each in (*judges, settings.rewards.rubric, *rubrics) if each]
    return list(dict.fromkeys([*settings.executor.environment, *filter(None, keys)]))


def require_servers() -> None:
    """Workers cannot reach the stores that are embedded in a workspace."""
    if not os.environ.get("PREFECT_API_URL"):
        raise InputError("The pool executor needs a Prefect server. Set PREFECT_API_URL, or executor.kind=process.")
    if not os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"):
        raise InputError(
            "The pool executor needs an MLflow server. Set MLFLOW_TRACKING_URI to its http address, "
            "both where the flow runs and on every worker."
        )
