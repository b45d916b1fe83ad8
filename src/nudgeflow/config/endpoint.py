"""What a judge and the rubric grader both need to know of a chat endpoint."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nudgeflow.config.base import Section


class EndpointSettings(Section):
    api_key_variable: str | None = None
    """The environment variable that holds the endpoint's key."""
    reasoning_tokens: NonNegativeInt = 4096
    """Further tokens for each reply, once the endpoint's model is seen to think before it answers."""
    concurrency: PositiveInt = 16
    """Requests to the endpoint in flight at once."""
    timeout_seconds: PositiveFloat = 60
    """The longest wait for one reply."""
    rate_limit_seconds: NonNegativeFloat = 900
    """How long one request waits while the endpoint answers 429, too many requests."""
