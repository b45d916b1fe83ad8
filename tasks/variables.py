"""The environment variables that a stage needs in a container."""

import os
import re

from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.config.settings import Settings
from nudgeflow.environment import NO_CHATTER, NO_TELEMETRY
from nudgeflow.workspace import without_credentials

FORWARDED = re.compile(r"(MLFLOW|AWS|HF)_\w+|VLLM_API_KEY|OMP_NUM_THREADS|(?i:(https?|all|no)_proxy)")
SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|KEY")
SHORTEST_SECRET = 8  # hiding every `1` or `true` would garble the log


def stage_variables(settings: Settings) -> dict[str, str]:
    """Those that are set here, with their values."""
    named = {*NO_TELEMETRY, *NO_CHATTER, *_judge_keys(settings), *settings.executor.environment}
    return {name: value for name, value in os.environ.items() if name in named or FORWARDED.fullmatch(name)}


def hide_secrets(text: str, settings: Settings) -> str:
    keys = _judge_keys(settings)
    for name, value in stage_variables(settings).items():
        if (SECRET.search(name) or name in keys) and len(value.strip()) >= SHORTEST_SECRET:
            text = text.replace(value.strip(), f"[{name}]")
    return without_credentials(text)


def _judge_keys(settings: Settings) -> list[str]:
    judges = [phase.judge for phase in settings.rl.schedule if isinstance(phase.judge, LlmJudgeSettings)]
    return [judge.api_key_variable for judge in judges if judge.api_key_variable]
