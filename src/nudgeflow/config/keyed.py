"""Which settings can change a stage's result. Cache keys and checkpoints both leave out the others."""

from typing import Any

from nudgeflow.config.base import Section
from nudgeflow.config.data import DataSettings
from nudgeflow.config.distil import DistilSettings
from nudgeflow.config.environment import GymEnvironment, ToolsEnvironment
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.model import ComputeSettings, EngineSettings
from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.config.rewards import RewardSettings, RubricSettings
from nudgeflow.config.training import Phase, SftSettings

# They decide how fast a stage is, what it needs, what it logs and when it gives up. Any other setting is keyed.
UNKEYED: dict[type[Section], set[str]] = {
    ComputeSettings: {"threads", "token_budget", "activation_checkpointing", "compile", "checkpoint_seconds"}
    | {"processes", "hosts", "address"},
    EngineSettings: {"memory_share", "tensor_parallel", "url", "private_networks", "transfer", "weights_folder"}
    | {"python", "timeout_seconds"},
    ToolsEnvironment: {"concurrency"},
    GymEnvironment: {"concurrency"},
    DataSettings: {"max_rejected_share"},
    DistilSettings: {"api_key_variable", "concurrency", "timeout_seconds", "rate_limit_seconds"},
    FeedbackSettings: {"dataset", "keep_days"},
    RewardSettings: {"workers", "max_error_rate", "wait_seconds", "retries", "retry_delay_seconds"},
    RubricSettings: {"api_key_variable", "concurrency", "timeout_seconds", "rate_limit_seconds", "cache"},
    Phase: {"max_sampler_gap", "log_update_norm"},
    LlmJudgeSettings: {"api_key_variable", "concurrency", "timeout_seconds", "rate_limit_seconds", "attempts"},
}


def unkeyed(section: Section) -> set[str]:
    names = UNKEYED.get(type(section), set())
    if isinstance(section, SftSettings) and not section.validate_every:
        return {"validation_problems", "select_by", "keep"}
    if not isinstance(section, Phase):
        return names
    # `rl` hands these to every phase, whether or not its method uses them.
    used = {
        "critic": section.needs("critic"),
        "teacher": section.needs("teacher"),
        "validation_problems": section.validate_every,
    }
    return names | {name for name, is_used in used.items() if not is_used}


def keyed(section: Section, *unread: str) -> dict[str, Any]:
    """The section's values that shape a result, less those that the caller names as `unread`."""
    values = section.model_dump(mode="json", exclude={*unkeyed(section), *unread})
    return values | {name: keyed(part) for name, part in section if name in values and isinstance(part, Section)}
