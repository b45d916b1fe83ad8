"""Settings that are well formed, but would defeat a check or could never take effect.

They are looked for when a run starts, not when settings are read, so that `lineage`, `rollback` and `approve` open
any workspace.
"""

import math
from collections.abc import Iterator, Set

from nudgeflow.config.loading import suggest
from nudgeflow.config.parts import AnnealedGuidance, DppoLoss, LlmJudgeSettings, NfpoLoss, ReplayExplore
from nudgeflow.config.pipeline import SAMPLE_DATASET
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError

LOW_CONFIDENCE = 0.8
WIDE_SAMPLER_GAP = 2.0


def refuse_ineffective(settings: Settings, stored_datasets: Set[str]) -> None:
    """`stored_datasets` are those in the workspace. Settings may name one that this run happens not to use."""
    faults = [*_unknown_datasets(settings, stored_datasets), *_grading(settings), *_gate(settings), *_phases(settings)]
    if settings.model.lora and not settings.model.lora.modules:
        faults.append("model.lora.modules: with none, nothing would be trained. Name some, or use all-linear.")
    place = settings.executor.pool.type + " pool" if settings.executor.kind == "pool" else settings.executor.kind
    if settings.compute.hosts > 1 and place not in ("process", "kubernetes pool"):
        faults.append("compute.hosts: only the `process` executor and a Kubernetes pool can use several. Set one host.")
    if faults:
        raise InputError("\n  ".join(["Correct these settings, in params.yaml or --set:", *faults]))


def cautions(settings: Settings) -> Iterator[str]:
    """Warnings about settings that may be intended, as in a trial run, but are easy to overlook."""
    yield from dict.fromkeys(_cautions(settings))  # phases may repeat one


def _cautions(settings: Settings) -> Iterator[str]:
    gate, sft = settings.gate, settings.sft
    if gate.min_gain < 0:
        yield (
            f"Warning: gate.min_gain is {gate.min_gain:g}, which is {-100 * gate.min_gain:g} points, "
            "so a worse model passes the gate. -0.01 is one point."
        )
    for name in (name for name, margin in gate.guards.items() if margin == 1):
        yield f"Warning: gate.guards.{name} is 1, which is 100 points, so no drop fails it. 0.01 is one point."
    if _holdout_is_too_small(settings):
        yield (
            f"Warning: no model can be promoted, as evaluation.max_problems scores {settings.evaluation.cap('holdout')}"
            f" holdout problems and gate.min_problems is {gate.min_problems}."
        )
    shares = {
        "data.max_rejected_share": settings.data.max_rejected_share,
        "rewards.max_error_rate": settings.rewards.max_error_rate,
    }
    for key in (key for key, share in shares.items() if share == 1):
        yield f"Warning: {key} is 1, which is 100%, so it never stops a run. 0.01 is 1%."
    if sft and sft.max_rows and sft.warmup_steps > (steps := math.ceil(sft.max_rows * sft.epochs / sft.batch_size)):
        yield f"Warning: SFT ends within {steps} steps, before sft.warmup_steps lets it reach its learning rate."
    if sft and not sft.validate_every and (idle := sft.model_fields_set & {"keep", "select_by", "validation_problems"}):
        yield f"Warning: sft.{min(idle)} has no effect without sft.validate_every."
    if any(phase.teacher for phase in settings.rl.phases) and not any(p.needs("teacher") for p in settings.rl.phases):
        yield "Warning: `teacher` is set, but no phase has a method or a judge that uses one."
    if gate.confidence < LOW_CONFIDENCE:
        chance = 1 - gate.confidence
        yield f"Warning: gate.confidence is {gate.confidence:g}, so an equal model may pass {chance:.0%} of the time."
    for phase in settings.rl.phases:
        if phase.max_sampler_gap > WIDE_SAMPLER_GAP:
            yield f"Warning: max_sampler_gap is {phase.max_sampler_gap:g} nats a token, which even stale weights pass."
        if isinstance(loss := phase.loss, DppoLoss | NfpoLoss) and loss.divergence == "tv" and loss.delta >= 1:
            yield f"Warning: loss.delta is {loss.delta:g} in {phase.name}, but `tv` is below 1, so no token is masked."
    engine = settings.compute.engine
    if engine.kind == "builtin" and (
        engine.arguments or engine.python or engine.weights_folder or engine.tensor_parallel > 1
    ):
        yield "Warning: compute.engine has settings for vLLM, which are ignored, as its kind is builtin."


def _unknown_datasets(settings: Settings, stored: Set[str]) -> Iterator[str]:
    data = settings.data
    known = {*data.names, *stored, *(name for name, source in data.sources.items() if source.is_remote)}
    known |= {SAMPLE_DATASET} if settings.sample_data else set()
    named = {
        "rewards.graders": list(settings.rewards.graders),
        "evaluation.graders": list(settings.evaluation.graders),
        "data.sources": list(data.sources),
        **{f"data.expectations.{number}.datasets": each.datasets for number, each in enumerate(data.expectations)},
    }
    for key, names in named.items():
        for name in (name for name in names if name not in known):
            yield f"{key}: there is no dataset {name!r}, so this would be ignored. {suggest(name, sorted(known))}"


def _grading(settings: Settings) -> Iterator[str]:
    if "reward-model" in settings.evaluation_rewards.named and not settings.evaluation_rewards.reward_model:
        yield "evaluation.graders: the reward-model grader needs a model. Set evaluation.reward_model.name."
    data = settings.data
    if data.sft in settings.evaluation.graders and data.sft not in data.train_names:
        yield f"evaluation.graders.{data.sft}: that dataset is only for SFT, and is never scored. Name one that is."
    for number, expectation in enumerate(settings.data.expectations):
        if expectation.kwargs.get("mostly") == 0:
            yield f"data.expectations.{number}.kwargs.mostly: any data meets 0. Give the share of rows that must pass."


def _gate(settings: Settings) -> Iterator[str]:
    gate = settings.gate
    for name, margin in gate.guards.items():
        # A margin of 1 only reports the set's change, which is of use to a person who approves.
        if margin > 1 or (margin == 1 and not gate.require_approval):
            yield (
                f"gate.guards.{name}: scores lie between 0 and 1, so no drop could pass {margin:g}. "
                f"For {margin:g} in points, write {margin / 100:g}."
            )
    # One small cap on all sets, with the gate left alone, is a trial run.
    meant_to_promote = isinstance(settings.evaluation.max_problems, dict) or "min_problems" in gate.model_fields_set
    if meant_to_promote and _holdout_is_too_small(settings):
        yield (
            f"evaluation.max_problems: with {settings.evaluation.cap('holdout')} holdout problems no model could be "
            f"promoted, as gate.min_problems is {gate.min_problems}. Raise the one, or lower the other."
        )


def _holdout_is_too_small(settings: Settings) -> bool:
    return (settings.evaluation.cap("holdout") or math.inf) < settings.gate.min_problems


def _phases(settings: Settings) -> Iterator[str]:
    for number, phase in enumerate(settings.rl.phases):
        place, length = f"rl.phases.{number}", f"the phase ends after {phase.steps} steps"
        if phase.warmup_steps > phase.steps:
            yield f"{place}.warmup_steps: {length}, so a warm-up of {phase.warmup_steps} never ends. Lower it."
        if isinstance(phase.explore, ReplayExplore) and (phase.explore.warmup_steps or 0) > phase.steps:
            yield f"{place}.explore.warmup_steps: {length}, so it would never store a prefix. Lower it."
        if isinstance(phase.guidance, AnnealedGuidance) and phase.guidance.off_at == 0:
            yield f"{place}.guidance.off_at: at 0 it is off from the start. Give a share of the phase, or use `none`."
        if isinstance(judge := phase.judge, LlmJudgeSettings) and judge.api_key_variable and not judge.url:
            yield f"{place}.explore.judge.api_key_variable: only an endpoint takes a key. Set the judge's url."
