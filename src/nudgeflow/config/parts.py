"""The four parts of a method: exploration, advantage, policy loss and guidance. docs/methods has the formulas."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nudgeflow.config.base import Section
from nudgeflow.config.rewards import API_URL, EndpointSettings
from nudgeflow.system.plugins import IMPORT_PATH_PATTERN

Share = Annotated[float, Field(ge=0, le=1)]
Reduction = Literal["sequence", "token", "max-length"]
# `teacher_scores` is a teacher that scores the policy's tokens. `response_advantage` is one advantage for a response.
Need = Literal["critic", "teacher", "teacher_scores", "reference", "demonstrations", "response_advantage"]


class Part(Section):
    def needs(self) -> set[Need]:
        """What the phase must provide for it. Keys, sizes and checks read this without building the part."""
        return set()


def _check_order(name: str, bounds: tuple[float, float]) -> None:
    if bounds[0] > bounds[1]:
        raise ValueError(f"{name} is [low, high], but {bounds[0]} is above {bounds[1]}; swap them")


class Plugin(Part):
    kind: Literal["custom"] = "custom"
    path: str = Field(pattern=IMPORT_PATH_PATTERN)
    """`module:name`, importable from the workspace."""
    options: dict[str, Any] = {}
    """Keyword arguments for it."""


# Judges


class ReferenceJudgeSettings(Part):
    kind: Literal["reference"] = "reference"


class SelfJudgeSettings(Part):
    kind: Literal["self"] = "self"
    verdict_tokens: PositiveInt = 12
    """The longest verdict. Raise it for a model that thinks aloud."""


class TeacherJudgeSettings(Part):
    kind: Literal["teacher"] = "teacher"
    min_ratio: float = Field(default=0.02, gt=0, lt=1)
    """A token is wrong if the teacher's probability of it is below this share of its best token's."""

    def needs(self) -> set[Need]:
        return {"teacher"}


class LlmJudgeSettings(EndpointSettings, Part):
    kind: Literal["llm"] = "llm"
    model: str | None = None
    """A hub name or folder, by default the phase's teacher; with `url`, the endpoint's name for the model."""
    url: str | None = Field(default=None, pattern=API_URL)
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    verdict_tokens: PositiveInt = 12
    """The longest verdict. Raise it for a model that thinks aloud."""
    attempts: PositiveInt = 6
    """Tries of one request before the stage fails."""

    @model_validator(mode="after")
    def _endpoint_names_a_model(self) -> Self:
        if self.url and not self.model:
            raise ValueError("a judge with a url needs the endpoint's name for the model; set model")
        return self

    def needs(self) -> set[Need]:
        return set() if self.model else {"teacher"}


JudgeSettings = Annotated[
    ReferenceJudgeSettings | TeacherJudgeSettings | LlmJudgeSettings | SelfJudgeSettings | Plugin,
    Field(discriminator="kind"),
]


# Exploration


class PlainExplore(Part):
    kind: Literal["plain"] = "plain"


class AssistedExplore(Part):
    mixed_share: float = Field(default=0.5, ge=0, lt=1)
    """The share of a group that gets help. The others are the controls."""

    def mixed_count(self, group_size: int) -> int:
        return min(round(self.mixed_share * group_size), group_size - 1)


class InterventionExplore(AssistedExplore):
    kind: Literal["intervention"] = "intervention"
    judge: JudgeSettings = ReferenceJudgeSettings()
    """Who reviews and corrects."""
    chunk_tokens: PositiveInt = 512
    """The tokens that the policy writes between reviews."""
    reviews: NonNegativeInt = 4
    """The most reviews of one rollout. After the last, the policy finishes unaided."""
    correction_tokens: PositiveInt = 64
    """The longest correction."""
    step: Literal["line", "paragraph"] = "line"
    """What ends a step: a line break, or a blank line or code fence."""
    only_failed: bool = False
    """Sample each group unaided first. If none of it is correct, add corrected copies of `mixed_share` of it."""
    minimal: bool = False
    """Keep a bad step up to where it differs from the correction, and write only that word or number."""
    control_share: bool = False
    """Review fewer rollouts when needed to hold the share of intervention tokens within `share_band`."""
    share_band: tuple[Share, Share] = (0.02, 0.04)
    """The controller's target."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_order("share_band", self.share_band)
        return self

    def needs(self) -> set[Need]:
        return self.judge.needs()


class ReplayExplore(Part):
    kind: Literal["replay"] = "replay"
    probability: Share = 0.1
    """The chance that a group starts from a stored prefix, once the ramp is over."""
    ramp_steps: NonNegativeInt | None = None
    """The steps over which that chance rises from zero. By default, one pass over the data."""
    warmup_steps: NonNegativeInt | None = None
    """The steps that the critic learns before prefixes are stored. By default, a tenth of the phase."""
    buffer_size: PositiveInt = 5
    """The prefixes kept for one problem."""
    states: Literal["both", "generated", "canonical"] = "both"
    """Whether prefixes come from failed rollouts, from worked solutions, or from both."""
    select: Literal["value", "random"] = "value"
    """Cut where the critic's value is highest, or at random."""
    draw: Literal["least-tried", "uniform"] = "least-tried"
    """Which of a problem's prefixes is replayed."""
    max_prefix_share: float = Field(default=0.8, gt=0, lt=1)
    """The longest prefix, as a share of its response. It also stops before the final answer."""
    revisit: bool = False
    """Replay any problem that has a prefix, without waiting for its next turn. For phases shorter than two epochs."""
    seed_from_judge: bool = True
    """Start with the prefixes that the judge of the phase before accepted."""

    def needs(self) -> set[Need]:
        return {"critic"} if self.select == "value" else set()


class MentorExplore(AssistedExplore):
    kind: Literal["mentor"] = "mentor"
    entropy_quantile: Share = 0.95
    """At this quantile of the policy's entropy, the teacher takes over completely."""
    entropy_floor: PositiveFloat = 1.5
    """The lowest value of that threshold, in nats."""

    def needs(self) -> set[Need]:
        return {"teacher"}


Explore = Annotated[PlainExplore | InterventionExplore | ReplayExplore | MentorExplore, Field(discriminator="kind")]


# Advantages


class GroupAdvantage(Part):
    kind: Literal["group"] = "group"
    normalise: bool = True
    """Divide by the group's standard deviation."""


class ControlAdvantage(Part):
    kind: Literal["control"] = "control"
    baseline: Literal["mean", "soft"] = "mean"
    """How the rewards of the unassisted rollouts make the baseline."""
    softness: PositiveFloat = 0.5
    """The temperature of the soft baseline."""


class NudgeAdvantage(Part):
    kind: Literal["nudge"] = "nudge"


class GaeAdvantage(Part):
    kind: Literal["gae"] = "gae"
    gamma: Share = 1.0
    """The discount."""
    lam: Share = 1.0
    """GAE's lambda."""

    def needs(self) -> set[Need]:
        return {"critic"}


class TeacherAdvantage(Part):
    kind: Literal["teacher"] = "teacher"
    limit: PositiveFloat = 10.0
    """The bound on the log-probability difference of one token."""

    def needs(self) -> set[Need]:
        return {"teacher", "teacher_scores"}


class MentorAdvantage(Part):
    kind: Literal["mentor"] = "mentor"
    decay_steps: PositiveInt = 120
    """The steps over which the weight of mixed rollouts falls from 1 to 0."""
    reward_range: PositiveFloat = 1.0
    """The highest possible reward less the lowest."""


class RejectionAdvantage(Part):
    kind: Literal["rejection"] = "rejection"
    min_reward: Share | None = None
    """The reward from which a rollout is kept. By default, those that the grader calls correct."""
    keep: PositiveInt | None = None
    """Keep at most this many of a problem's rollouts, the best first. Equal ones count once."""


class NoAdvantage(Part):
    kind: Literal["none"] = "none"


Advantage = Annotated[
    GroupAdvantage
    | ControlAdvantage
    | NudgeAdvantage
    | GaeAdvantage
    | TeacherAdvantage
    | MentorAdvantage
    | RejectionAdvantage
    | NoAdvantage
    | Plugin,
    Field(discriminator="kind"),
]


# Policy losses


class ClipLoss(Part):
    kind: Literal["clip"] = "clip"
    clip_low: Share = 0.2
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 + clip_high."""
    dual_clip: float | None = Field(default=3.0, gt=1)
    """The cap on the ratio where the advantage is negative."""
    reduction: Reduction = "token"
    """Average within each response first, over all tokens, or over responses times `max_new_tokens`."""


class GspoLoss(Part):
    kind: Literal["gspo"] = "gspo"
    clip_low: Share = 3e-4
    """The sequence ratio is clipped below at 1 - clip_low."""
    clip_high: NonNegativeFloat = 4e-4
    """The sequence ratio is clipped above at 1 + clip_high."""

    def needs(self) -> set[Need]:
        return {"response_advantage"}


class DppoLoss(Part):
    kind: Literal["dppo"] = "dppo"
    divergence: Literal["tv", "kl"] = "tv"
    """The binary divergence that masks a token."""
    delta: PositiveFloat = 0.15
    """Its limit. About 0.05 suits `kl`."""
    ratio_cap: PositiveFloat = 20.0
    """The cap on the importance ratio."""
    reduction: Reduction = "token"
    """As for the `clip` loss."""


class NfpoLoss(Part):
    kind: Literal["nfpo"] = "nfpo"
    horizon: PositiveInt = 8
    """N: the trace multiplies the ratios of the next N - 1 tokens."""
    factor_clip: float = Field(default=3.0, ge=1)
    """Each of those ratios is clipped to [1 / factor_clip, factor_clip]."""
    trace_clip: tuple[NonNegativeFloat, PositiveFloat] = (0.8, 1.2)
    """The bounds on their product."""
    divergence: Literal["tv", "kl"] = "tv"
    """The binary divergence that masks a token."""
    delta: PositiveFloat = 0.2
    """Its limit."""
    reduction: Reduction = "max-length"
    """As for the `clip` loss."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_order("trace_clip", self.trace_clip)
        return self


class TicLoss(Part):
    kind: Literal["tic"] = "tic"
    ratio: Literal["trajectory", "token"] = "trajectory"
    """One ratio for the response, or one for each token."""
    clip: Literal["upper", "ppo"] = "upper"
    """A cap from above for both signs of the advantage, or PPO's pessimistic clip."""
    clip_low: Share = 0.2
    """With `clip: ppo`, the ratio is clipped below at 1 - clip_low."""
    clip_high: NonNegativeFloat = 0.28
    """The ratio is capped at 1 + clip_high."""
    reduction: Literal["max-length", "token"] = "max-length"
    """Divide by responses times `max_new_tokens`, or by the tokens sampled."""

    def needs(self) -> set[Need]:
        return {"response_advantage"} if self.ratio == "trajectory" else set()


class FipoLoss(Part):
    kind: Literal["fipo"] = "fipo"
    half_life: PositiveFloat = 32
    """The distance in tokens at which a later token counts half."""
    two_sided: bool = False
    """Let the weight fall to 0.8, besides rising to 1.2."""
    clip_low: Share = 0.2
    """As for the `clip` loss."""
    clip_high: NonNegativeFloat = 0.28
    """As for the `clip` loss."""
    dual_clip: float = Field(default=3.0, gt=1)
    """As for the `clip` loss. Tokens above it are also left out of the weight."""


class RegressionLoss(Part):
    kind: Literal["regression"] = "regression"
    beta: PositiveFloat = 1e-3
    """The scale of the log-ratio that is regressed on the advantage. Short responses take more, such as 0.01."""
    anchor: Literal["const", "proxy"] = "const"
    """Corrected tokens are anchored at `kappa`, or at their log-probability before the update."""
    kappa: float = Field(-0.2, le=0)
    """The constant anchor, a log-probability."""

    def needs(self) -> set[Need]:
        return {"response_advantage"}


class NudgeLoss(Part):
    kind: Literal["nudge"] = "nudge"
    weight: PositiveFloat = 0.3
    """Of a correction and of the token that it replaced. The policy's own have 1, and keep what it knows in place."""


class DistillLoss(Part):
    kind: Literal["distill"] = "distill"
    teacher_share: Share = 0.5
    """The teacher's share of the Jensen-Shannon mixture: 0 is KL(teacher, policy) and 1 the reverse."""
    show_solution: bool = True
    """The teacher, but not the policy, sees the worked solution or the answer."""

    def needs(self) -> set[Need]:
        return {"teacher", "teacher_scores"}


class ImitationLoss(Part):
    kind: Literal["imitation"] = "imitation"


class DpoLoss(Part):
    kind: Literal["dpo"] = "dpo"
    beta: PositiveFloat = 0.1
    """The scale of the log-ratios. The higher, the closer the model stays to where the phase started."""

    def needs(self) -> set[Need]:
        return {"reference"}


class CustomLoss(Plugin):
    scales_with_advantage: bool = False
    """Promise that a zero advantage gives a zero gradient, so that such rollouts are skipped."""


Loss = Annotated[
    ClipLoss
    | GspoLoss
    | DppoLoss
    | NfpoLoss
    | TicLoss
    | FipoLoss
    | RegressionLoss
    | NudgeLoss
    | DistillLoss
    | ImitationLoss
    | DpoLoss
    | CustomLoss,
    Field(discriminator="kind"),
]


# Guidance


class NoGuidance(Part):
    kind: Literal["none"] = "none"


class AnnealedGuidance(Part):
    coefficient: NonNegativeFloat = 0.6
    """The weight of the term at the start."""
    hold_until: Share = 0.1
    """The share of the phase after which the weight starts to fall."""
    off_at: Share = 0.3
    """The share of the phase at which it reaches zero."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        _check_order("[hold_until, off_at]", (self.hold_until, self.off_at))
        return self


class RefKlGuidance(AnnealedGuidance):
    kind: Literal["refkl"] = "refkl"

    def needs(self) -> set[Need]:
        return {"reference"}


class DataBcGuidance(AnnealedGuidance):
    kind: Literal["databc"] = "databc"
    batch_size: PositiveInt = 8
    """The demonstrations added to each optimiser step."""

    def needs(self) -> set[Need]:
        return {"demonstrations"}


class KlPenaltyGuidance(Part):
    kind: Literal["kl-penalty"] = "kl-penalty"
    coefficient: NonNegativeFloat = 0.001
    """The constant weight of GRPO's sampled KL(policy, reference)."""

    def needs(self) -> set[Need]:
        return {"reference"}


Guidance = Annotated[NoGuidance | RefKlGuidance | DataBcGuidance | KlPenaltyGuidance, Field(discriminator="kind")]
