"""The `distil:` block: the teacher that answers the rows which have no target, and the schedule that follows it."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from nudgeflow.config.parts import Share
from nudgeflow.config.rewards import API_URL, EndpointSettings

UNTIL_IT_STALLS = {"steps": 100, "validate_every": 10, "patience": 2, "keep": "best"}


class DistilSettings(EndpointSettings):
    model: str
    """The teacher: a hub name or folder or, with `url`, the endpoint's name for its model."""
    url: str | None = Field(default=None, pattern=API_URL)
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    system_prompt: str | None = None
    """Instructions that only the teacher sees, in place of `model.system_prompt`."""
    budget_tokens: PositiveInt = 2_000_000
    """The most that one run may spend on prompts and answers, over all its retries. Cached answers are free."""
    timeout_seconds: PositiveFloat = 600
    """The longest wait for one reply. A request that takes longer counts against the budget, and is sent again."""
    min_reward: Share = 1.0
    """Where a grader can check an answer, the reward from which it is kept."""

    @model_validator(mode="after")
    def _only_an_endpoint_takes_a_key(self) -> Self:
        if self.api_key_variable and not self.url:
            raise ValueError("only an endpoint takes a key; set url, or remove api_key_variable")
        return self


def schedule_after(distil: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The phases with a teacher, where RL is asked for and none is named.

    An endpoint would charge beyond the budget, and a judge is not shown the teacher's own instructions. With either,
    the teacher's solutions judge in its place.
    """
    judged: dict[str, Any] = {"explore": {"judge": "teacher"}, "teacher": distil.get("model")}
    if distil.get("url") or distil.get("system_prompt"):
        judged = {"explore": {"judge": "reference"}}
    phases: list[dict[str, Any]] = [
        {"method": "nudge", **judged},
        {"method": "rrl", "explore": {"revisit": True, "ramp_steps": 0}},
        {"method": "nfpo"},
    ]
    return [phase | UNTIL_IT_STALLS for phase in phases]
