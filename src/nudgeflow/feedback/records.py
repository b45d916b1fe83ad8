"""An answer that was served, and feedback on one."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, Field, StringConstraints, field_validator, model_validator

from nudgeflow.problem import Message

MAX_CORRECTION = 100_000  # characters
# The output of the stage `ratings`.
RATED, TRIALS, LIVE, ERASED = "rated.jsonl", "trials.json", "live.json", "erased.json"
LEARNT = "learnt.json"  # in the output of `feedback`

if TYPE_CHECKING:
    Turn = Message
else:  # before Python 3.12, pydantic cannot check the standard library's TypedDict
    Turn = dict[str, Any]


def now() -> str:
    """As text that sorts by time, and begins with the day."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Feedback(BaseModel, frozen=True, extra="forbid"):
    id: str = Field(min_length=1, max_length=200)
    score: float | None = Field(default=None, ge=0, le=1)
    correction: Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_CORRECTION)] | None = None

    @field_validator("correction")
    @classmethod
    def _blank_is_none(cls, correction: str | None) -> str | None:
        return correction or None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.score is None and self.correction is None:
            raise ValueError("give a `score` from 0 to 1, or a `correction`")
        return self


class Assignment(BaseModel, frozen=True):
    """How a canary chose the version that answered."""

    trial: str  # see `trial_name`
    share: float  # the chance of the challenger
    is_challenger: bool


def trial_name(champion: str, challenger: str) -> str:
    """From the digests of the two models' files, which hold in any registry."""
    return f"{champion[:16]}:{challenger[:16]}"


class Answer(BaseModel, frozen=True):
    """A request and its answer, with the latest feedback."""

    id: str
    time: str
    version: int | None = None  # None for another server's
    user: str = ""
    conversation: str
    messages: list[Turn]
    tools: list[dict[str, Any]] = []
    answer: Turn | None  # the assistant's turn. None where the model abstained
    is_whole: bool = True  # it was not cut by a limit or a `stop`
    temperature: float | None = None
    logprob: float | None = None  # of all its tokens
    canary: Assignment | None = None
    score: float | None = None
    correction: str | None = None
    rated: str | None = None  # the time of the first feedback

    @property
    def day(self) -> str:
        return self.time[:10]

    @property
    def rating(self) -> float | None:
        """An answer that had to be corrected was a bad one, whatever its score."""
        if self.correction is None:
            return self.score
        return float(self.answer == {"role": "assistant", "content": self.correction} and self.is_whole)

    def after(self, feedback: Iterable[tuple[str, float | None, str | None]]) -> "Answer":
        """With these times, scores and corrections, the oldest first. The last score and the last correction hold."""
        changes: dict[str, Any] = {}
        for time, score, correction in feedback:
            changes.setdefault("rated", self.rated or time)
            changes |= {} if score is None else {"score": score}
            changes |= {} if correction is None else {"correction": correction}
        return self.model_copy(update=changes) if changes else self


def assistant_turn(content: str | None, calls: Iterable[dict[str, Any]] = (), reasoning: str | None = None) -> Message:
    turn: Message = {"role": "assistant", "content": (content or "").strip()}
    if tool_calls := [{"type": "function", "function": call} for call in calls]:
        turn["tool_calls"] = tool_calls
    if reasoning:
        turn["reasoning_content"] = reasoning
    return turn


class LiveRating(NamedTuple):
    """Of one conversation in a canary's trial."""

    is_challenger: bool
    share: float
    score: float


def trials_of(answers: Iterable[Answer]) -> dict[str, list[LiveRating]]:
    """By trial, in the order that they came. A conversation counts once, by the first answer that was rated."""
    rated = [
        (each.rated or "", each.id, each.conversation, each.canary, each.rating)
        for each in answers
        if each.canary and each.rating is not None
    ]
    trials: dict[str, dict[str, LiveRating]] = {}
    for _, _, conversation, canary, score in sorted(rated, key=lambda each: each[:2]):
        rating = LiveRating(canary.is_challenger, canary.share, score)
        trials.setdefault(canary.trial, {}).setdefault(conversation, rating)
    return {name: list(ratings.values()) for name, ratings in trials.items()}
