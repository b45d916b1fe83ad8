"""The `distil:` block: the teacher that answers the rows which have no target, and the schedule that follows it."""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from nudgeflow.config.parts import Share
from nudgeflow.config.rewards import EndpointSettings

UNTIL_IT_STALLS = {"steps": 100, "validate_every": 10, "patience": 2, "keep": "best"}


class DistilSettings(EndpointSettings):
    model: str
    """The teacher: a hub name or folder or, with `url`, the endpoint's name for its model."""
    url: str | None = Field(default=None, pattern=r"^https?://[^@]+$")
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    system_prompt: str | None = None
    """Instructions that only the teacher sees, in place of `model.system_prompt`."""
    budget_tokens: PositiveInt = 2_000_000
    """The most that one run may spend on prompts and answers, over all its retries. Cached answers are free."""
    min_reward: Share = 1.0
    """Where a grader can check an answer, the reward from which it is kept."""

    @model_validator(mode="after")
    def _only_an_endpoint_takes_a_key(self) -> Self:
        if self.api_key_variable and not self.url:
            raise ValueError("only an endpoint takes a key; set url, or remove api_key_variable")
        return self


def schedule_after(model: Any, url: Any) -> list[dict[str, Any]]:
    """The default phases with a teacher. An endpoint would charge beyond the budget, so its solutions judge instead."""
    judged = {"explore": {"judge": "reference"}} if url else {"explore": {"judge": "teacher"}, "teacher": model}
    phases: list[dict[str, Any]] = [
        {"method": "nudge", **judged},
        {"method": "rrl", "explore": {"revisit": True, "ramp_steps": 0}},
        {"method": "nfpo"},
    ]
    return [phase | UNTIL_IT_STALLS for phase in phases]
