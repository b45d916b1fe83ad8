"""The one definition of the pipeline. The flow, dvc.yaml and the cache keys all derive from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nudgeflow.config.keyed import keyed
from nudgeflow.config.pipeline import EvaluationSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.libraries import GRADING, MATCHING, MODELLING, READING, TOKENIZING, VALIDATING

Inputs = Mapping[str, tuple[str, ...]]
Model = tuple[str, str | None]  # a hub name or folder, and its revision
# What the settings do not tell, and keys.py looks up in the workspace.
State = Literal["datasets", "graders", "kept_splits", "training", "registry", "standing"]
EVERYTHING: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stage:
    """A stage, and all that its output depends on."""

    name: str
    inputs: Inputs = field(default_factory=dict)  # for each earlier stage, the files and folders read from it
    settings: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[Model] = ()
    plugins: Sequence[str] = ()
    libraries: Sequence[str] = ()
    limits: Mapping[str, float] = field(default_factory=dict)  # an output that passed stricter ones serves too
    state: Sequence[State] = ()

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
    stage = Stage("score", inputs, read, _base(settings), libraries=_generating(settings))
    return _scoring(stage, settings, settings.data.benchmarks, "max_new_tokens", "max_problems")


def _scoring(stage: Stage, settings: Settings, datasets: Sequence[str], *evaluation_keys: str) -> Stage:
    """The stage, with all that it reads to score models on these datasets by the gate's metric."""
    rewards = _for_datasets(settings.evaluation_rewards, datasets)
    read = {
        "evaluation": settings.evaluation.model_dump(mode="json", include={"pass_mark", "truncated", *evaluation_keys}),
        "evaluation_rewards": keyed(rewards),
    }
    return replace(
        stage,
        inputs={**stage.inputs, **({} if settings.evaluation.reward_model else _grading(settings))},
        settings={**stage.settings, **read},
        models=list(dict.fromkeys([*stage.models, *_reward_model(rewards)])),
        plugins=list(dict.fromkeys([*stage.plugins, *rewards.plugins])),
        libraries=[*stage.libraries, *_graders_libraries(rewards)],
        # Lowering a limit repeats scoring, whose answers are kept. It never repeats training.
        limits={} if stage.kind == "rl" else {"rewards.max_error_rate": rewards.max_error_rate},
    )


def _data_stages(settings: Settings) -> list[Stage]:
    def data(*unread: str) -> dict[str, Any]:
        sources = {name: keyed(settings.data.source(name), "max_row_mb") for name in settings.data.names}
        return {"data": keyed(settings.data, *unread) | {"sources": sources}}

    checking = ("solutions_checked", "expectations", "on_drift")
    splitting = ("validation_share", "holdout_share", "near_duplicate_threshold")
    rewards = _for_datasets(settings.rewards, [n for n in settings.data.names if n not in settings.data.benchmarks])
    row_sizes = {f"data.sources.{n}.max_row_mb": settings.data.source(n).max_row_mb for n in settings.data.names}
    rejects = {"data.max_rejected_share": settings.data.max_rejected_share}
    return [
        Stage(
            "ingest",
            {},
            data(*checking, *splitting, "max_prompt_tokens"),
            libraries=READING,
            limits=row_sizes,
            state=["datasets"],
        ),
        Stage(
            "validate",
            {"ingest": EVERYTHING},
            data(*splitting) | {"rewards": keyed(rewards, "reward_model")},
            plugins=rewards.plugins,
            libraries=[*VALIDATING, *_graders_libraries(rewards)],
            limits=rejects | {"rewards.max_error_rate": rewards.max_error_rate},
            state=["graders"],
        ),
        Stage(
            "prepare",
            {"ingest": EVERYTHING},
            data(*checking) | {"model": _model(settings, "lora")},
            _base(settings),
            libraries=[*MATCHING, *TOKENIZING],
            limits=rejects,
            state=["kept_splits"],
        ),
    ]


def _start_stages(settings: Settings) -> list[Stage]:
    if settings.model.start_from == "base":
        return []
    read = {"model": {"start_from": settings.model.start_from}, "tracking": settings.tracking.model_dump(mode="json")}
    inputs = {"prepare": ("train.jsonl", "sft.jsonl", "validation.jsonl")}
    # Not the champion itself, or each promotion would call for another run. It is looked up anew only when there is
    # something new to train.
    return [Stage("start", inputs, read, _base(settings), libraries=TOKENIZING, state=["training", "registry"])]


def _from_start(settings: Settings, part: str) -> Inputs:
    return {stage.name: (part,) for stage in _start_stages(settings)}


def _reward_model_stages(settings: Settings) -> list[Stage]:
    model = settings.rewards.reward_model
    if model is None or model.train is None:
        return []
    read = {"seed": settings.seed, "rewards": {"reward_model": keyed(model, "device")}}  # it trains in float32 on any
    inputs = {"prepare": ("train.jsonl", "validation.jsonl")}
    return [Stage("reward-model", inputs, read, _reward_model(settings.rewards), libraries=MODELLING)]


def _grading(settings: Settings) -> Inputs:
    return {stage.name: EVERYTHING for stage in _reward_model_stages(settings)}


def _training_stages(settings: Settings) -> list[Stage]:
    shared = {"seed": settings.seed, "model": _model(settings), "data": {"weights": settings.data.weights}}
    adapters = ["peft"] if settings.model.lora else []
    start, stages = _from_start(settings, "model"), []
    if settings.sft:
        read = shared | {"sft": keyed(settings.sft), "compute": _compute(settings, "engine")}
        inputs = {"prepare": ("sft.jsonl",), **start}
        stages.append(Stage("sft", inputs, read, _base(settings), libraries=[*MODELLING, *adapters]))
    rewards = _for_datasets(settings.rewards, settings.data.train_names)
    libraries = [*_generating(settings), *adapters, *_graders_libraries(rewards)]
    for phase in settings.rl.phases:
        # The SFT model is the reference. Each phase but the first starts from the one before.
        earlier = {stage.name: EVERYTHING for stage in stages if stage.name == "sft" or stage is stages[-1]}
        read = shared | {
            "seed": settings.seed if settings.rl.seed is None else settings.rl.seed,
            "compute": _rollout_compute(settings),
            "rl": {"start": settings.rl.start, **keyed(phase)},
            "rewards": keyed(rewards),
        }
        splits = {"train": True, "sft": phase.guidance.kind == "databc", "validation": phase.validate_every}
        prepared = tuple(f"{split}.jsonl" for split, is_read in splits.items() if is_read)
        inputs = {"prepare": prepared, **start, **earlier, **_grading(settings)}
        models = [*_base(settings), *_reward_model(rewards), *((name, None) for name in phase.other_models)]
        stage = Stage(f"rl:{phase.name}", inputs, read, models, [*phase.plugins, *rewards.plugins], libraries)
        if phase.validate_every:
            stage = _scoring(stage, settings, settings.data.train_names, "max_new_tokens")
        stages.append(stage)
    return stages


def _export_stage(settings: Settings, training: list[Stage]) -> Stage:
    candidates = training if settings.export.ship == "best" else training[-1:]
    inputs = {stage.name: ("model",) for stage in candidates}
    read: dict[str, Any] = {"export": settings.export.model_dump(mode="json"), "model": _model(settings, "lora")}
    if len(candidates) == 1:
        return Stage("export", inputs, read, libraries=MODELLING)
    read |= {"compute": _compute(settings, "precision"), "problems": settings.evaluation.cap("validation")}
    stage = Stage("export", {"prepare": ("validation.jsonl",), **inputs}, read, libraries=_generating(settings))
    return _scoring(stage, settings, settings.data.train_names, "max_new_tokens")


def _evaluate_stage(settings: Settings, training: list[Stage]) -> Stage:
    scored = [stage for stage in training if stage.name == "sft" or settings.evaluation.phases != "none"]
    inputs = {
        "prepare": ("validation.jsonl", "holdout.jsonl", "benchmarks"),
        **{stage.name: ("model",) for stage in scored},
        "export": EVERYTHING,
    }
    read: dict[str, Any] = {"model": _model(settings, "lora"), "compute": _compute(settings, "precision")}
    read |= {"seed": settings.seed} if settings.evaluation.sampling else {}
    stage = Stage("evaluate", inputs, read, _base(settings), libraries=_generating(settings), state=["standing"])
    keys = set(EvaluationSettings.model_fields) - {"graders"}  # those in use are among `evaluation_rewards`
    return _scoring(stage, settings, [*settings.data.train_names, *settings.data.benchmarks], *keys)


def _release_stages(settings: Settings, training: list[Stage]) -> list[Stage]:
    def section(name: str) -> dict[str, Any]:
        return settings.model_dump(mode="json", include={name})

    sets = ("train.jsonl", "sft.jsonl", "validation.jsonl", "holdout.jsonl", "benchmarks")
    trained_on = {"prepare": sets, **_from_start(settings, "trained_on.json")}
    reported = {
        "validate": ("profile.json",),
        "prepare": ("validation.jsonl", "holdout.jsonl", "benchmarks"),
        **{stage.name: ("rollouts.jsonl",) for stage in training if stage.kind == "rl"},
        "evaluate": EVERYTHING,
    }
    return [
        _export_stage(settings, training),
        _evaluate_stage(settings, training),
        Stage(
            "gate", {**trained_on, "export": EVERYTHING, "evaluate": EVERYTHING}, section("gate"), libraries=["numpy"]
        ),
        Stage(
            "register", {**reported, "export": EVERYTHING, "gate": EVERYTHING}, section("tracking"), state=["registry"]
        ),
    ]


def _base(settings: Settings) -> list[Model]:
    return [(settings.model.name, settings.model.revision)]


def _reward_model(rewards: RewardSettings) -> list[Model]:
    model = rewards.reward_model
    return [(model.name, model.revision)] if model else []


def _model(settings: Settings, *unread: str) -> dict[str, Any]:
    # The fingerprint stands for the name and revision, so a model's folder may move.
    return keyed(settings.model, "name", "revision", "start_from", *unread)


def _compute(settings: Settings, *unread: str) -> dict[str, Any]:
    return keyed(settings.compute, *unread)


def _rollout_compute(settings: Settings) -> dict[str, Any]:
    """Where a server is does not matter, but that there is one chooses the engine."""
    compute = _compute(settings)
    return compute | {"engine": compute["engine"] | {"kind": "vllm"}} if settings.compute.engine.url else compute


def _for_datasets(rewards: RewardSettings, datasets: Sequence[str]) -> RewardSettings:
    """Without the graders of other datasets, so that a new benchmark's leaves training alone."""
    graders = {name: grader for name, grader in rewards.graders.items() if name in datasets}
    return rewards.model_copy(update={"graders": graders})


def _generating(settings: Settings) -> list[str]:
    return [*MODELLING, *([] if settings.compute.engine.kind == "builtin" else ["vllm"])]


def _graders_libraries(rewards: RewardSettings) -> list[str]:
    return [*GRADING, *rewards.code.packages]
