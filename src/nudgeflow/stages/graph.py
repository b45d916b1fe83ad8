"""The one definition of the pipeline. The flow, dvc.yaml and the cache keys all derive from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nudgeflow.config.pipeline import EvaluationSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings

Inputs = Mapping[str, tuple[str, ...]]
Model = tuple[str, str | None]  # a hub name or folder, and its revision
EVERYTHING: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stage:
    """A stage, and all that its output depends on."""

    name: str
    inputs: Inputs = field(default_factory=dict)  # for each earlier stage, the files and folders read from it
    settings: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[Model] = ()
    plugins: Sequence[str] = ()

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def module(self) -> str:
        return f"nudgeflow.stages.{self.kind.replace('-', '_')}"

    @property
    def slug(self) -> str:
        return slug(self.name)


def slug(name: str) -> str:
    """A stage's name as DVC and file systems allow it."""
    return re.sub(r"[^\w-]", "-", name)


def build_graph(settings: Settings) -> list[Stage]:
    """The stages in the order that they run."""
    before = [*_data_stages(settings), *_start_stages(settings), *_reward_model_stages(settings)]
    training = _training_stages(settings)
    return [*before, *training, *_release_stages(settings, training)]


def score_stage(settings: Settings) -> Stage:
    """What `nudgeflow compare` runs in place of the stages from export on."""
    last = _training_stages(settings)[-1].name
    inputs = {"prepare": ("benchmarks",), last: ("model",), **_from_start(settings, "model")}
    read = {"model": _model(settings, "lora"), "compute": _compute(settings)}
    return _scoring(Stage("score", inputs, read, _base(settings)), settings, "max_new_tokens", "max_problems")


def _scoring(stage: Stage, settings: Settings, *evaluation_keys: str) -> Stage:
    """The stage, with all that it reads to score models by the gate's metric."""
    rewards = settings.evaluation_rewards
    read = {
        "evaluation": settings.evaluation.model_dump(mode="json", include={"pass_mark", "truncated", *evaluation_keys}),
        "evaluation_rewards": _rewards(rewards),
    }
    return Stage(
        stage.name,
        {**stage.inputs, **({} if settings.evaluation.reward_model else _grading(settings))},
        {**stage.settings, **read},
        list(dict.fromkeys([*stage.models, *_reward_model(rewards)])),
        list(dict.fromkeys([*stage.plugins, *rewards.plugins])),
    )


def _data_stages(settings: Settings) -> list[Stage]:
    def data(*unread: str) -> dict[str, Any]:
        sources = {name: settings.data.source(name).model_dump(mode="json") for name in settings.data.names}
        return {"data": settings.data.model_dump(mode="json", exclude=set(unread)) | {"sources": sources}}

    checking = ("solutions_checked", "expectations")
    splitting = ("validation_share", "holdout_share", "near_duplicate_threshold")
    graded = {"rewards": _rewards(settings.rewards, "reward_model")}
    return [
        Stage("ingest", settings=data(*checking, *splitting, "max_prompt_tokens")),
        Stage("validate", {"ingest": EVERYTHING}, data(*splitting) | graded, plugins=settings.rewards.plugins),
        Stage(
            "prepare", {"ingest": EVERYTHING}, data(*checking) | {"model": _model(settings, "lora")}, _base(settings)
        ),
    ]


def _start_stages(settings: Settings) -> list[Stage]:
    if settings.model.start_from == "base":
        return []
    read = {"model": {"start_from": settings.model.start_from}, "tracking": settings.tracking.model_dump(mode="json")}
    return [Stage("start", {"prepare": ("train.jsonl", "sft.jsonl", "validation.jsonl")}, read, _base(settings))]


def _from_start(settings: Settings, part: str) -> Inputs:
    return {stage.name: (part,) for stage in _start_stages(settings)}


def _reward_model_stages(settings: Settings) -> list[Stage]:
    model = settings.rewards.reward_model
    if model is None or model.train is None:
        return []
    read = {"seed": settings.seed, "rewards": {"reward_model": model.model_dump(mode="json")}}
    return [
        Stage("reward-model", {"prepare": ("train.jsonl", "validation.jsonl")}, read, _reward_model(settings.rewards))
    ]


def _grading(settings: Settings) -> Inputs:
    return {stage.name: EVERYTHING for stage in _reward_model_stages(settings)}


def _training_stages(settings: Settings) -> list[Stage]:
    shared = {"seed": settings.seed, "model": _model(settings), "compute": _compute(settings)}
    start, stages = _from_start(settings, "model"), []
    if settings.sft:
        read = shared | {"sft": settings.sft.model_dump(mode="json"), "data": {"weights": settings.data.weights}}
        stages.append(Stage("sft", {"prepare": ("sft.jsonl",), **start}, read, _base(settings)))
    for phase in settings.rl.phases:
        # The SFT model is the reference. Each phase but the first starts from the one before.
        earlier = {stage.name: EVERYTHING for stage in stages if stage.name == "sft" or stage is stages[-1]}
        read = shared | {
            "seed": settings.seed if settings.rl.seed is None else settings.rl.seed,
            "rl": {"start": settings.rl.start, **phase.model_dump(mode="json")},
            "rewards": _rewards(settings.rewards),
            "data": {"weights": settings.data.weights},
        }
        splits = ("train.jsonl", "sft.jsonl", *(["validation.jsonl"] if phase.validate_every else []))
        inputs = {"prepare": splits, **start, **earlier, **_grading(settings)}
        models = [*_base(settings), *_reward_model(settings.rewards), *((name, None) for name in phase.other_models)]
        stage = Stage(f"rl:{phase.name}", inputs, read, models, [*phase.plugins, *settings.rewards.plugins])
        stages.append(_scoring(stage, settings) if phase.validate_every else stage)
    return stages


def _export_stage(settings: Settings, training: list[Stage]) -> Stage:
    candidates = training if settings.export.ship == "best" else training[-1:]
    inputs = {stage.name: ("model",) for stage in candidates}
    read = {"export": settings.export.model_dump(mode="json"), "model": _model(settings, "lora")}
    if len(candidates) == 1:
        return Stage("export", inputs, read)
    read |= {"compute": _compute(settings, "precision"), "problems": settings.evaluation.cap("validation")}
    return _scoring(Stage("export", {"prepare": ("validation.jsonl",), **inputs}, read), settings, "max_new_tokens")


def _evaluate_stage(settings: Settings, training: list[Stage]) -> Stage:
    scored = [stage for stage in training if stage.name == "sft" or settings.evaluation.phases != "none"]
    inputs = {
        "prepare": ("validation.jsonl", "holdout.jsonl", "benchmarks"),
        **{stage.name: ("model",) for stage in scored},
        "export": EVERYTHING,
    }
    read: dict[str, Any] = {"model": _model(settings, "lora"), "compute": _compute(settings, "precision")}
    read |= {"seed": settings.seed} if settings.evaluation.sampling else {}
    return _scoring(Stage("evaluate", inputs, read, _base(settings)), settings, *EvaluationSettings.model_fields)


def _release_stages(settings: Settings, training: list[Stage]) -> list[Stage]:
    def section(name: str) -> dict[str, Any]:
        return settings.model_dump(mode="json", include={name})

    trained_on = {"prepare": ("train.jsonl", "sft.jsonl"), **_from_start(settings, "trained_on.json")}
    reported = {
        "validate": ("profile.json",),
        "prepare": ("validation.jsonl", "holdout.jsonl", "benchmarks"),
        **{stage.name: ("rollouts.jsonl",) for stage in training if stage.kind == "rl"},
        "evaluate": EVERYTHING,
    }
    return [
        _export_stage(settings, training),
        _evaluate_stage(settings, training),
        Stage("gate", {**trained_on, "export": EVERYTHING, "evaluate": EVERYTHING}, section("gate")),
        Stage("register", {**reported, "export": EVERYTHING, "gate": EVERYTHING}, section("tracking")),
    ]


def _base(settings: Settings) -> list[Model]:
    return [(settings.model.name, settings.model.revision)]


def _reward_model(rewards: RewardSettings) -> list[Model]:
    model = rewards.reward_model
    return [(model.name, model.revision)] if model else []


def _model(settings: Settings, *unread: str) -> dict[str, Any]:
    # The fingerprint stands for the name and revision, so a model's folder may move.
    return settings.model.model_dump(mode="json", exclude={"name", "revision", "start_from", *unread})


def _compute(settings: Settings, *more: str) -> dict[str, Any]:
    unread: Any = {"checkpoint_seconds": True, "engine": {"url", "weights_folder", "python", "timeout_seconds"}}
    return settings.compute.model_dump(mode="json", exclude=unread | dict.fromkeys(more, True))


def _rewards(rewards: RewardSettings, *unread: str) -> dict[str, Any]:
    return rewards.model_dump(mode="json", exclude={"workers", "retries", "retry_delay_seconds", *unread})
