"""The one definition of the pipeline. The flow, dvc.yaml and the cache keys all derive from it.

A function named after each stage declares what its key reads. They are not beside `run()`, as that imports torch.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.keyed import keyed
from nudgeflow.config.pipeline import EvaluationSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.config.training import Phase
from nudgeflow.pipeline.code import ACTING, GRADING, MATCHING, MODELLING, READING, TOKENIZING, VALIDATING

Inputs = Mapping[str, tuple[str, ...]]
Model = tuple[str, str | None]  # a hub name or folder, and its revision
# What the settings do not tell, and keys.py looks up in the workspace.
State = Literal["datasets", "graders", "kept_splits", "training", "registry", "standing"]
EVERYTHING: tuple[str, ...] = ()
ALL_SETS: tuple[str, ...] = ("train.jsonl", "sft.jsonl", "validation.jsonl", "holdout.jsonl", "benchmarks")
# The data settings that only `validate` reads, and those that only `prepare` does.
CHECKING = ("solutions_checked", "expectations", "on_drift")
SPLITTING = ("validation_share", "holdout_share", "near_duplicate_threshold", "group_by")


@dataclass(frozen=True)
class Stage:
    """A stage, and all that its output depends on."""

    name: str
    inputs: Inputs = field(default_factory=dict)  # for each earlier stage, the files and folders read from it
    settings: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[Model] = ()
    plugins: Sequence[str] = ()
    databases: Sequence[str] = ()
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
    data = [_ingest(settings), _validate(settings), _prepare(settings)]
    training = _training(settings)
    release = [
        _export(settings, training),
        _evaluate(settings, training),
        _gate(settings),
        _register(settings, training),
    ]
    extras = filter(None, [_start(settings), _reward_model(settings), _warm_start(settings)])
    return [_acting(stage, settings) for stage in (*data, *extras, *training, *release)]


def _acting(stage: Stage, settings: Settings) -> Stage:
    """The stage, with what it reads of the environment."""
    if (environment := settings.environment) is None:
        return stage
    if stage.kind in ("ingest", "validate"):
        return replace(stage, settings={**stage.settings, "demonstrations": True}) if settings.gym else stage
    if stage.kind not in ("sft", "warm-start", "rl", "export", "evaluate", "score", *["prepare"] * bool(settings.gym)):
        return stage
    only_scoring = () if stage.kind in ("prepare", "evaluate", "score") else ("shifts",)
    read: dict[str, Any] = {"environment": keyed(environment, *only_scoring)}
    inputs, libraries, databases = dict(stage.inputs), [*stage.libraries], [*stage.databases]
    if settings.gym:
        libraries += ACTING
        inputs |= {"prepare": (*inputs["prepare"], CODEC_FILE)} if "prepare" in inputs else {}
    elif {"python", "sql"} & set(getattr(environment, "tools", ())):
        read["tool_limits"] = settings.rewards.model_dump(
            mode="json", include={"seconds", "memory_mb", "code", "database"}
        )
        databases += filter(None, [settings.rewards.database])
    plugins = [*stage.plugins, *environment.plugins]
    return replace(
        stage,
        settings={**stage.settings, **read},
        inputs=inputs,
        plugins=plugins,
        libraries=libraries,
        databases=databases,
    )


def _training(settings: Settings) -> list[Stage]:
    stages = [sft] if (sft := _sft(settings)) else []
    for phase in settings.rl.phases:
        stages.append(_rl(settings, phase, stages))
    return stages


def _ingest(settings: Settings) -> Stage:
    read = _data(settings, *CHECKING, *SPLITTING, "max_prompt_tokens")
    if settings.is_maths:
        read["is_maths"] = settings.is_maths
    if prompt := settings.model.prompt:
        read["model"] = {"prompt_template": prompt.body}
    limits = {f"data.sources.{name}.max_row_mb": settings.data.source(name).max_row_mb for name in settings.data.names}
    return Stage("ingest", {}, read, libraries=READING, limits=limits, state=["datasets"])


def _validate(settings: Settings) -> Stage:
    data = settings.data
    rewards = _for_datasets(settings.rewards, [name for name in data.names if name not in data.benchmarks])
    return Stage(
        "validate",
        {"ingest": EVERYTHING},
        _data(settings, *SPLITTING) | {"rewards": keyed(rewards, "reward_model")},
        plugins=rewards.plugins,
        databases=rewards.databases,
        libraries=[*VALIDATING, *_graders_libraries(rewards)],
        limits={"data.max_rejected_share": data.max_rejected_share, "rewards.max_error_rate": rewards.max_error_rate},
        state=["graders"],
    )


def _prepare(settings: Settings) -> Stage:
    return Stage(
        "prepare",
        {"ingest": EVERYTHING},
        _data(settings, *CHECKING) | {"model": _model(settings, "lora")},
        _base(settings),
        libraries=[*MATCHING, *TOKENIZING],
        limits={"data.max_rejected_share": settings.data.max_rejected_share},
        state=["kept_splits"],
    )


def _start(settings: Settings) -> Stage | None:
    if settings.model.start_from == "base":
        return None
    read = {"model": {"start_from": settings.model.start_from}, **section(settings, "tracking")}
    inputs = {"prepare": ("train.jsonl", "sft.jsonl", "validation.jsonl")}
    # Not the champion itself, or each promotion would call for another run. It is looked up anew only when there is
    # something new to train.
    return Stage("start", inputs, read, _base(settings), libraries=TOKENIZING, state=["training", "registry"])


def _reward_model(settings: Settings) -> Stage | None:
    model = settings.rewards.reward_model
    if model is None or model.train is None:
        return None
    read = {"seed": settings.seed, "rewards": {"reward_model": keyed(model, "device")}}  # it trains in float32 on any
    inputs = {"prepare": ("train.jsonl", "validation.jsonl")}
    return Stage("reward-model", inputs, read, _graders_models(settings.rewards), libraries=MODELLING)


def _warm_start(settings: Settings) -> Stage | None:
    stage = _sft(settings.model_copy(update={"sft": settings.rl.warm_start})) if settings.rl.phases else None
    return stage and replace(stage, name="warm-start")


def _sft(settings: Settings) -> Stage | None:
    if not settings.sft:
        return None
    read = _trainer(settings) | {"sft": keyed(settings.sft), "compute": keyed(settings.compute, "engine")}
    prepared = ("sft.jsonl", "validation.jsonl") if settings.sft.validate_every else ("sft.jsonl",)
    inputs = {"prepare": prepared, **_from_start(settings, "model", "new.json")}
    stage = Stage("sft", inputs, read, _base(settings), libraries=[*MODELLING, *_adapters(settings)])
    if not settings.sft.is_scored:
        return stage
    read |= {"compute": _rollout_compute(settings)}
    stage = replace(stage, settings=read, libraries=[*_generating(settings), *_adapters(settings)])
    return _scoring(stage, settings, settings.data.train_names, "max_new_tokens")


def _rl(settings: Settings, phase: Phase, before: list[Stage]) -> Stage:
    rewards = _for_datasets(settings.rewards, settings.data.train_names)
    read = _trainer(settings) | {
        "seed": settings.seed if settings.rl.seed is None else settings.rl.seed,
        "compute": _rollout_compute(settings),
        "rl": {"start": settings.rl.start, **keyed(phase)},
        "rewards": keyed(rewards),
    }
    splits = {"train": True, "sft": phase.guidance.kind == "databc", "validation": phase.validate_every}
    prepared = tuple(f"{split}.jsonl" for split, is_read in splits.items() if is_read)
    # The SFT model is the reference. Each phase but the first starts from the one before.
    earlier = {stage.name: EVERYTHING for stage in before if stage.name == "sft" or stage is before[-1]}
    earlier |= {"warm-start": EVERYTHING} if _warm_start(settings) and phase is settings.rl.phases[0] else {}
    inputs = {"prepare": prepared, **_from_start(settings, "model"), **earlier, **_grading(settings)}
    models = [*_base(settings), *_graders_models(rewards), *((name, None) for name in phase.other_models)]
    libraries = [*_generating(settings), *_adapters(settings), *_graders_libraries(rewards)]
    stage = Stage(
        f"rl:{phase.name}", inputs, read, models, [*phase.plugins, *rewards.plugins], rewards.databases, libraries
    )
    return _scoring(stage, settings, settings.data.train_names, "max_new_tokens") if phase.validate_every else stage


def _export(settings: Settings, training: list[Stage]) -> Stage:
    candidates = training if settings.export.ship == "best" else training[-1:]
    inputs = {"prepare": ("train.jsonl", "sft.jsonl"), **{stage.name: ("model",) for stage in candidates}}
    read: dict[str, Any] = {**section(settings, "export"), "model": _model(settings, "lora")}
    read |= {"task": TaskRecord.of(settings).model_dump(mode="json", include={"max_new_tokens", "roles"})}
    if len(candidates) == 1:
        return Stage("export", inputs, read, libraries=MODELLING)
    read |= {"compute": _rollout_compute(settings, "precision"), "problems": settings.evaluation.cap("validation")}
    inputs["prepare"] += ("validation.jsonl",)
    stage = Stage("export", inputs, read, libraries=_generating(settings))
    return _scoring(stage, settings, settings.data.train_names, "max_new_tokens")


def _evaluate(settings: Settings, training: list[Stage]) -> Stage:
    scored = [stage for stage in training if stage.name == "sft" or settings.evaluation.phases != "none"]
    inputs = {
        "prepare": ALL_SETS,
        **_from_start(settings, "trained_on.json"),
        **{stage.name: ("model",) for stage in scored},
        "export": EVERYTHING,
    }
    read: dict[str, Any] = {"model": _model(settings, "lora"), "compute": _rollout_compute(settings, "precision")}
    read |= {"seed": settings.seed} if settings.evaluation.sampling else {}
    stage = Stage("evaluate", inputs, read, _base(settings), libraries=_generating(settings), state=["standing"])
    keys = set(EvaluationSettings.model_fields) - {"graders"}  # those in use are among `evaluation_rewards`
    return _scoring(stage, settings, [*settings.data.train_names, *settings.data.benchmarks], *keys)


def _gate(settings: Settings) -> Stage:
    inputs = {"prepare": ALL_SETS, **_from_start(settings, "trained_on.json", "rows.json")}
    inputs |= dict.fromkeys(("export", "evaluate"), EVERYTHING)
    return Stage("gate", inputs, section(settings, "gate"), libraries=["numpy"])


def _register(settings: Settings, training: list[Stage]) -> Stage:
    inputs = {
        "validate": ("profile.json",),
        "prepare": ("validation.jsonl", "holdout.jsonl", "benchmarks"),
        **{stage.name: ("rollouts.jsonl",) for stage in training if stage.kind == "rl"},
        **dict.fromkeys(("evaluate", "export", "gate"), EVERYTHING),
    }
    return Stage("register", inputs, section(settings, "tracking"), state=["registry"])


def score_stage(settings: Settings) -> Stage:
    """What `nudgeflow compare` runs in place of the stages from export on."""
    last = _training(settings)[-1].name
    inputs = {"prepare": ("benchmarks",), last: ("model",), **_from_start(settings, "model")}
    read = {"model": _model(settings, "lora"), "compute": _rollout_compute(settings)}
    stage = Stage("score", inputs, read, _base(settings), libraries=_generating(settings))
    return _acting(_scoring(stage, settings, settings.data.benchmarks, "max_new_tokens", "max_problems"), settings)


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
        models=list(dict.fromkeys([*stage.models, *_graders_models(rewards)])),
        plugins=list(dict.fromkeys([*stage.plugins, *rewards.plugins])),
        databases=list(dict.fromkeys([*stage.databases, *rewards.databases])),
        libraries=[*stage.libraries, *_graders_libraries(rewards)],
        # Lowering a limit repeats scoring, whose answers are kept. It never repeats training.
        limits={} if stage.kind in ("sft", "rl") else {"rewards.max_error_rate": rewards.max_error_rate},
    )


def section(settings: Settings, name: str) -> dict[str, Any]:
    return settings.model_dump(mode="json", include={name})


def _from_start(settings: Settings, *parts: str) -> Inputs:
    return {"start": parts} if _start(settings) else {}


def _grading(settings: Settings) -> Inputs:
    return {"reward-model": EVERYTHING} if _reward_model(settings) else {}


def _data(settings: Settings, *unread: str) -> dict[str, Any]:
    sources = {name: keyed(settings.data.source(name), "max_row_mb") for name in settings.data.names}
    return {"data": keyed(settings.data, *unread) | {"sources": sources}}


def _trainer(settings: Settings) -> dict[str, Any]:
    return {"seed": settings.seed, "model": _model(settings), "data": {"weights": settings.data.weights}}


def _adapters(settings: Settings) -> list[str]:
    return ["peft"] if settings.model.lora else []


def _base(settings: Settings) -> list[Model]:
    return [(settings.model.name, settings.model.revision)]


def _graders_models(rewards: RewardSettings) -> list[Model]:
    model = rewards.reward_model
    return [(model.name, model.revision)] if model else []


def _model(settings: Settings, *unread: str) -> dict[str, Any]:
    # The fingerprint stands for the name and revision, so a model's folder may move.
    return keyed(settings.model, "name", "revision", "start_from", *unread)


def _rollout_compute(settings: Settings, *unread: str) -> dict[str, Any]:
    """Where a server is does not matter, but that there is one chooses the engine."""
    compute = keyed(settings.compute, *unread)
    return compute | {"engine": compute["engine"] | {"kind": "vllm"}} if settings.compute.engine.url else compute


def _for_datasets(rewards: RewardSettings, datasets: Sequence[str]) -> RewardSettings:
    """Without the graders of other datasets, so that a new benchmark's leaves training alone."""
    graders = {name: grader for name, grader in rewards.graders.items() if name in datasets}
    return rewards.model_copy(update={"graders": graders})


def _generating(settings: Settings) -> list[str]:
    return [*MODELLING, *([] if settings.compute.engine.kind == "builtin" else ["vllm"])]


def _graders_libraries(rewards: RewardSettings) -> list[str]:
    return [*GRADING, *rewards.code.packages]
