"""Settings of supervised training and of the RL phases."""

import difflib
from collections import Counter
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nudgeflow.config import parts
from nudgeflow.config.base import Section
from nudgeflow.config.methods import PRESETS, apply_preset, migrated


class OptimiserSettings(Section):
    learning_rate: PositiveFloat = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the rate rises to its peak."""
    decay: Literal["none", "linear"] = "none"
    """Whether the rate then falls towards zero at the last step."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this norm."""


class SftSettings(OptimiserSettings):
    learning_rate: PositiveFloat = 1e-4
    """AdamW's peak learning rate."""
    decay: Literal["none", "linear"] = "linear"
    """Whether the rate falls towards zero at the last step."""
    epochs: PositiveFloat = 1
    """Passes over the rows."""
    batch_size: PositiveInt = 8
    """Rows in one optimiser step."""
    max_rows: PositiveInt | None = None
    """Train on a seeded sample of this many rows."""
    word_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The chance that a word of a prompt is left out, each time that it is trained on. It suits few labelled rows."""
    label_names: bool = False
    """Also teach each label's own name as a prompt for it."""
    old_rows: NonNegativeFloat = 0.5
    """When training continues a version, the old rows that are mixed in for each row that is new to it."""
    validate_every: PositiveInt | None = None
    """Measure loss and score on validation before the first step, after every this many, and after the last."""
    validation_problems: PositiveInt | None = None
    """Measure them on at most this many problems, always the same ones."""
    select_by: Literal["score", "loss"] = "score"
    """What makes one checkpoint better than another. With `loss`, no answer is generated or graded."""
    keep: Literal["last", "best"] = "best"
    """With `validate_every`, which weights SFT hands on: those that did best on validation, or its last. A run
    that continues a version on new rows always trains to the end, and hands on its last."""
    patience: PositiveInt | None = None
    """Stop early after this many validations in a row that do no better than the best so far."""

    @property
    def is_scored(self) -> bool:
        return bool(self.validate_every) and self.select_by == "score"

    @model_validator(mode="after")
    def _choosing_needs_validation(self) -> Self:
        if self.patience and not self.validate_every:
            raise ValueError("`patience` counts validations, but there are none; set validate_every")
        return self


class CriticSettings(Section):
    learning_rate: PositiveFloat = 1e-3
    """The value head's learning rate."""
    updates: PositiveInt = 8
    """Its optimiser steps on each batch of rollouts. That of an action policy learns in the policy's own steps."""
    weight: NonNegativeFloat = 1.0
    """For an action policy, the weight of the value loss, whose gradient also reaches the backbone."""
    clip: PositiveFloat = 0.5
    """How far a value may move within one batch before the loss clips it."""


class LoopSettings(OptimiserSettings):
    """What `rl` sets for all phases, and each phase may set for itself."""

    prompts_per_step: PositiveInt = 8
    """Problems in one batch of rollouts."""
    group_size: PositiveInt = 8
    """Rollouts of each problem."""
    max_new_tokens: PositiveInt = 256
    """The longest response, with its corrections and any replayed prefix."""
    temperature: PositiveFloat = 1.0
    """Applied alike when sampling and when training. Top-k and top-p would bias the ratios, and are not offered."""
    updates_per_step: PositiveInt = 4
    """The optimiser steps that a batch is split into. The MInTRL presets, `nudge`, `opd` and `opsd` default to 1."""
    sampling_rounds: PositiveInt = 1
    """Above 1, groups of equal rewards are replaced by new problems, in at most this many rounds."""
    skip_unvaried: float = Field(default=0.0, ge=0, lt=1)
    """The chance of passing over a problem whose last group had equal rewards, and so taught nothing."""
    truncated: Literal["zero", "mask", "grade"] = "zero"
    """A response that is cut at `max_new_tokens` earns nothing, is left out of its group, or is graded as it stands."""
    overlong_share: parts.Share = 0.0
    """A penalty grows from 0 to 1 over this last share of `max_new_tokens`."""
    old_logprobs: Literal["trainer", "sampler"] = "trainer"
    """The denominator of the ratios. `nfpo` and `dppo` default to the sampler's, which saves a forward pass."""
    mismatch: Literal["truncate", "icepop", "none"] = "truncate"
    """How a token's gradient is weighted for the difference between trainer and sampler."""
    max_staleness: Literal[0, 1] = 0
    """At 1, the next batch is sampled while this one is trained on, so its weights are one step old."""
    max_sampler_gap: PositiveFloat = 0.15
    """The stage stops when their log-probabilities differ by more than this on average."""
    skip_zero_advantage: bool = True
    """Leave out rollouts that give no gradient. They still count in the denominators."""
    log_update_norm: bool = False
    """Measure the length of each optimiser step, at the cost of a pass over the weights. On for `tic-grpo`."""
    teacher: str | None = None
    """A hub name or folder, for `opd`, `opsd`, `mentor`, and the `llm` and `teacher` judges; else the SFT model."""
    critic: CriticSettings = CriticSettings()
    """The value head of `gae` and of replay."""
    validate_every: PositiveInt | None = None
    """Score greedy answers on validation before the first step, after every this many, and after the last."""
    validation_problems: PositiveInt | None = None
    """Score at most this many problems each time, always the same ones."""
    keep: Literal["last", "best"] = "last"
    """Which weights a phase hands on: its last, or those that scored best on validation."""
    patience: PositiveInt | None = None
    """End the phase after this many validations in a row that do no better than the best so far."""


class Phase(LoopSettings):
    method: str
    """A preset: see `nudgeflow methods`."""
    steps: PositiveInt
    """Batches of rollouts."""
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=64)
    """The stage is `rl:NAME`. By default, the method."""
    explore: parts.Explore
    """How a group of rollouts is made."""
    advantage: parts.Advantage
    """How rewards become advantages."""
    loss: parts.Loss
    """The policy loss."""
    guidance: parts.Guidance
    """A supervised term added to it."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        method = (given := migrated(given)).get("method")
        if not isinstance(method, str) or method not in PRESETS:
            nearest = difflib.get_close_matches(str(method).lower(), PRESETS, n=1)
            fault = "a phase needs a method" if method is None else f"there is no method {method!r}"
            raise ValueError(f"{fault}; " + (f"did you mean {nearest[0]!r}?" if nearest else "see `nudgeflow methods`"))
        return apply_preset({"name": method} | given)

    @model_validator(mode="after")
    def _refuse_unsound(self) -> Self:
        explore, advantage, loss = self.explore.kind, self.advantage.kind, self.loss.kind
        assisted = self.explore if isinstance(self.explore, parts.AssistedExplore) else None
        rules = [
            (
                explore == "intervention" and loss not in ("regression", "nudge", "custom"),
                f"the {loss} loss assumes that the policy sampled every token, but a judge cuts and writes some; "
                "use loss: regression or nudge",
            ),
            (
                (loss == "nudge") != (advantage == "nudge") and loss != "custom",
                "only the nudge loss learns from the tokens that a judge replaced, and only the nudge advantage keeps "
                "them; set both, or neither",
            ),
            (
                self.needs("response_advantage") and advantage in ("gae", "teacher"),
                f"the {loss} loss needs one advantage a response, but {advantage} gives one a token; "
                "use advantage: group",
            ),
            (
                (explore == "mentor") != (advantage == "mentor"),
                "only the mentor advantage accounts for rollouts mixed with a teacher; "
                "set both explore and advantage to mentor, or neither",
            ),
            (
                (loss in ("distill", "dpo")) != (advantage == "none") and loss != "custom",
                "only a distill or dpo loss reads no advantage; use each with advantage: none",
            ),
            (
                (loss == "imitation") != (advantage == "rejection") and "custom" not in (loss, advantage),
                "the imitation loss learns whatever it is given, and only the rejection advantage keeps bad rollouts "
                "from it; set both, or neither",
            ),
            (
                loss == "dpo" and (explore, self.guidance.kind) != ("plain", "none"),
                "dpo learns from stored pairs, and samples nothing to explore or guide; remove explore and guidance",
            ),
            (
                advantage in ("group", "control", "nudge", "mentor") and self.group_size < 2,
                "a lone rollout is its own baseline, so nothing would be learnt; set group_size to 2 or more",
            ),
            (
                assisted is not None and assisted.mixed_share > 0 and assisted.mixed_count(self.group_size) == 0,
                "no rollout of a group would get help; raise explore.mixed_share or group_size",
            ),
            (
                (self.sampling_rounds > 1 or self.skip_unvaried > 0) and self.group_size < 2,
                "a group of one always has equal rewards; raise group_size, or remove sampling_rounds and "
                "skip_unvaried",
            ),
            (
                self.sampling_rounds > 1 and getattr(self.explore, "only_failed", False),
                "sampling_rounds replaces the very groups that explore.only_failed helps; remove one of them",
            ),
            (
                self.max_staleness > 0 and self.mismatch == "none",
                "rollouts of older weights need a correction; set mismatch to truncate, or max_staleness to 0",
            ),
        ]
        for broken, reason in rules:
            if broken:
                raise ValueError(f"phase {self.name!r} is unsound: {reason}")
        return self

    @model_validator(mode="after")
    def _best_needs_scores(self) -> Self:
        if self.keep == "best" and not self.validate_every:
            raise ValueError(f"phase {self.name!r} keeps its best weights, but never scores any; set validate_every")
        if self.patience and not self.validate_every:
            raise ValueError(f"phase {self.name!r} has `patience`, but no validations to count; set validate_every")
        return self

    def needs(self, need: parts.Need) -> bool:
        return any(need in part.needs() for part in (self.explore, self.advantage, self.loss, self.guidance))

    def unfit_for(self, acts: bool) -> str | None:
        """The reason why this phase cannot run in an environment, if any. `acts` is true for an action policy."""
        if isinstance(self.loss, parts.DistillLoss) and self.loss.show_solution:
            return "shows the teacher a solution, which cannot be done in an environment. Set loss.show_solution: false"
        if getattr(self.explore, "states", None) == "canonical":
            return "replays worked solutions, but in an environment only its own episodes can be. Set explore.states"
        if isinstance(self.judge, parts.TeacherJudgeSettings):
            return "has the `teacher` judge, which cannot score a transcript. Use the `reference` or `llm` judge"
        if acts and (self.explore.kind in ("intervention", "mentor") or self.loss.kind == "dpo"):
            return (
                "needs text to judge or compare, and an action policy writes none. Use ppo, grpo, rrl, refkl or databc"
            )
        if acts and (self.max_staleness or self.advantage.kind == "teacher"):
            return "has max_staleness or the teacher advantage, which an action policy cannot have. Remove it"
        return None

    @property
    def judge(self) -> parts.JudgeSettings | None:
        return self.explore.judge if isinstance(self.explore, parts.InterventionExplore) else None

    @property
    def plugins(self) -> list[str]:
        return [part.path for part in (self.advantage, self.loss, self.judge) if isinstance(part, parts.Plugin)]

    @property
    def other_models(self) -> list[str]:
        """The teachers and judges that this phase loads by name."""
        local_judge = (
            self.judge.model if isinstance(self.judge, parts.LlmJudgeSettings) and not self.judge.url else None
        )
        return [name for name in (self.teacher if self.needs("teacher") else None, local_judge) if name]


DEFAULT_PHASES = [{"name": "on-policy", "method": "nfpo", "steps": 100}]  # the best at equal time in docs/results.md


class RlSettings(LoopSettings):
    start: Literal["sft", "base"] = "sft"
    """The weights that the first phase starts from."""
    warm_start: SftSettings | None = None
    """A second, shorter SFT that the first phase starts from instead. The `sft` model stays the reference."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Seeds the phases in place of the run's `seed`, so that runs which differ in it share their SFT model."""
    phases: list[Phase] = []
    """The schedule. By default it is 100 steps of `nfpo`. A [teacher](distil.md#what-follows) changes that."""

    @model_validator(mode="before")
    @classmethod
    def _inherit_from_rl(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(phases := given.get("phases", DEFAULT_PHASES), list):
            return given
        shared = {key: value for key, value in given.items() if key in LoopSettings.model_fields}
        uses: Counter[str] = Counter()
        filled = []
        for phase in phases:
            if isinstance(phase, dict):
                if "name" not in phase:
                    uses[method := str(phase.get("method"))] += 1
                    phase = phase | {"name": method if uses[method] == 1 else f"{method}-{uses[method]}"}
                phase = shared | phase
            filled.append(phase)
        return given | {"phases": filled}

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        for name, count in Counter(phase.name.lower() for phase in self.phases).items():
            if count > 1:
                raise ValueError(f"{count} phases are named {name!r}; give each its own name")
        return self
