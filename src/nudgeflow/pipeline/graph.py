"""The pipeline's stages, each with what its key reads and its special cases.

They are declared apart from their `run` functions in stages/, so that planning a run does not import torch.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nudgeflow.config.actions import CODEC_FILE
from nudgeflow.config.keyed import keyed
from nudgeflow.config.pipeline import EvaluationSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.feedback.records import ERASED, LEARNT, LIVE, RATED, TRIALS
from nudgeflow.pipeline.champion import REGISTRY_STATE, ChampionPin
from nudgeflow.pipeline.code import ACTING, GRADING, MASKING, MATCHING, MODELLING, READING, TOKENIZING, VALIDATING
from nudgeflow.pipeline.graders import ingested_kinds, needed_graders
from nudgeflow.pipeline.kept_splits import read_kept_splits
from nudgeflow.pipeline.keys import key_of
from nudgeflow.pipeline.stage import PAID_ANSWERS, UP_TO_DATE, Inputs, KeyContext, Model, Stage, teacher_journal
from nudgeflow.pipeline.store import CacheEntry
from nudgeflow.system.files import digest_value, write_text
from nudgeflow.workspace.datasets import dataset_digest, dataset_digests

EVERYTHING: tuple[str, ...] = ()
ALL_SETS: tuple[str, ...] = ("train.jsonl", "sft.jsonl", "validation.jsonl", "holdout.jsonl", "benchmarks")
# The data settings that only `validate` reads, and those that only `prepare` does.
CHECKING = ("solutions_checked", "expectations", "on_drift")
SPLITTING = ("validation_share", "holdout_share", "near_duplicate_threshold", "group_by")


def build_graph(settings: Settings) -> list[Stage]:
    """The stages that the settings call for, in the order that they run."""
    warm_start, training = _warm_start(settings), _training(settings)
    training += [_feedback(settings, training)] if settings.feedback.dataset else []
    data = [_ingest(settings), _validate(settings), _prepare(settings), _distil(settings)]
    stages = [
        _ratings(settings),
        _start(settings, [warm_start, *training] if warm_start else training),
        _reward_model(settings),
        warm_start,
        *training,
        _export(settings, training),
        _evaluate(settings, training),
        _gate(settings),
        _register(settings, training),
    ]
    return [*filter(None, data), *(_after_teacher(stage, settings) for stage in stages if stage)]


class Ingest(Stage):
    def read_state(self, context: KeyContext) -> dict[str, Any]:
        return {"datasets": dataset_digests(context.workspace, context.settings)}


def _ingest(settings: Settings) -> Stage:
    read = _data(settings, *CHECKING, *SPLITTING, "max_prompt_tokens") | _demonstrations(settings)
    if settings.is_maths:
        read["is_maths"] = settings.is_maths
    if prompt := settings.model.prompt:
        read["model"] = {"prompt_template": prompt.body}
    limits = {f"data.sources.{name}.max_row_mb": settings.data.source(name).max_row_mb for name in settings.data.names}
    return Ingest("ingest", {}, read, libraries=READING, limits=limits)


class Validate(Stage):
    def read_state(self, context: KeyContext) -> dict[str, Any]:
        return {"graders": needed_graders(context.settings, ingested_kinds(context.finished))}


def _validate(settings: Settings) -> Stage:
    data = settings.data
    rewards = _for_datasets(settings.rewards, [name for name in data.names if name not in data.benchmarks])
    return Validate(
        "validate",
        {"ingest": EVERYTHING},
        _data(settings, *SPLITTING) | {"rewards": keyed(rewards, "reward_model")} | _demonstrations(settings),
        plugins=rewards.plugins,
        databases=rewards.databases,
        libraries=[*VALIDATING, *_graders_libraries(rewards)],
        limits={"data.max_rejected_share": data.max_rejected_share, "rewards.max_error_rate": rewards.max_error_rate},
    )


class Prepare(Stage):
    def read_state(self, context: KeyContext) -> dict[str, Any]:
        kept = read_kept_splits(context.workspace)
        return {"kept_splits": digest_value(kept)} if kept else {}


def _prepare(settings: Settings) -> Stage:
    stage = Prepare(
        "prepare",
        {"ingest": EVERYTHING},
        _data(settings, *CHECKING) | {"model": _model(settings, "lora")},
        _base(settings),
        libraries=[*MATCHING, *TOKENIZING],
        limits={"data.max_rejected_share": settings.data.max_rejected_share},
    )
    return _with_environment(stage, settings) if settings.gym else stage


class Distil(Stage):
    def restore_state(self, context: KeyContext) -> None:
        """A worker's answers come back in its output."""
        entry = CacheEntry(context.workspace, self.name, key_of(context.key_inputs))
        if (paid := entry.folder / PAID_ANSWERS).exists():
            write_text(teacher_journal(context.workspace, entry.key), paid.read_text(encoding="utf-8"))


def _distil(settings: Settings) -> Stage | None:
    if not (distil := settings.distil):
        return None
    rewards = _for_datasets(settings.rewards, settings.data.train_names)
    read = {
        "distil": keyed(distil),
        "model": settings.model.model_dump(mode="json", include={"system_prompt", "prompt_template"}),
        "data": {"graders": {name: settings.data.source(name).grader for name in settings.data.train_names}},
        "rewards": keyed(rewards),
        "evaluation_rewards": keyed(_for_datasets(settings.evaluation_rewards, settings.data.train_names)),
        "evaluation": {"max_new_tokens": settings.evaluation.max_new_tokens},
        "gate": {"min_problems": settings.gate.min_problems},
    }
    models: list[Model] = [] if distil.url else [(distil.model, None)]
    libraries = _graders_libraries(rewards)  # its answers are cached whatever engine wrote them
    return Distil("distil", {"prepare": ALL_SETS}, read, models, rewards.plugins, rewards.databases, libraries)


def _after_teacher(stage: Stage, settings: Settings) -> Stage:
    """With a teacher, the splits come from `distil`."""
    source = "distil" if settings.distil else "prepare"
    return replace(stage, inputs={source if name == "prepare" else name: each for name, each in stage.inputs.items()})


class Ratings(Stage):
    def read_state(self, context: KeyContext) -> dict[str, Any]:
        name = str(context.settings.feedback.dataset)
        return {"datasets": {name: dataset_digest(context.workspace, name)}}


def _ratings(settings: Settings) -> Stage | None:
    read = {"data": {"near_duplicate_threshold": settings.data.near_duplicate_threshold}}
    return Ratings("ratings", {"prepare": ALL_SETS}, read, libraries=MATCHING) if settings.feedback.dataset else None


class Start(Stage):
    """Its key has the training that follows, and not the champion, or each promotion would call for another run."""

    def read_state(self, context: KeyContext) -> dict[str, Any]:
        return {"registry": context.workspace.registry_id()}


def _start(settings: Settings, training: list[Stage]) -> Stage | None:
    if settings.model.start_from == "base":
        return None
    read = {"model": {"start_from": settings.model.start_from}, **_section(settings, "tracking")}
    inputs = {"prepare": ("train.jsonl", "sft.jsonl", "validation.jsonl"), **_from_ratings(settings, RATED, ERASED)}
    return Start("start", inputs, read, _base(settings), libraries=TOKENIZING, training=training)


def _reward_model(settings: Settings) -> Stage | None:
    model = settings.rewards.reward_model
    if model is None or model.train is None:
        return None
    # It trains in float32 on any device, so the device is left out.
    read = {"seed": settings.seed, "rewards": {"reward_model": keyed(model, "device")}}
    inputs = {"prepare": ("train.jsonl", "validation.jsonl")}
    return Stage("reward-model", inputs, read, _graders_models(settings.rewards), libraries=MODELLING)


def _warm_start(settings: Settings) -> Stage | None:
    sft = settings.rl.warm_start
    return _sft(settings, sft, "warm-start") if sft and settings.rl.phases else None


def _training(settings: Settings) -> list[Stage]:
    stages = [_sft(settings, settings.sft, "sft")] if settings.sft else []
    for phase in settings.rl.phases:
        stages.append(_rl(settings, phase, stages))
    return stages


def _sft(settings: Settings, sft: SftSettings, name: str) -> Stage:
    compute = _rollout_compute(settings) if sft.is_scored else keyed(settings.compute, "engine")
    read = _trainer(settings) | {"sft": keyed(sft), "compute": compute}
    prepared = ("sft.jsonl", "validation.jsonl") if sft.validate_every else ("sft.jsonl",)
    inputs = {"prepare": prepared, **_from_start(settings, "model", "new.json", UP_TO_DATE)}
    libraries = [*(_generating(settings) if sft.is_scored else MODELLING), *_adapters(settings)]
    stage = Stage(name, inputs, read, _base(settings), libraries=libraries, curve="loss")
    if sft.is_scored:
        stage = _with_scoring(stage, settings, settings.data.train_names, "max_new_tokens", "constrain")
    return _with_environment(stage, settings, "shifts")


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
    inputs = {
        "prepare": prepared,
        **_from_start(settings, "model", UP_TO_DATE),
        **earlier,
        **_from_reward_model(settings),
    }
    models = [*_base(settings), *_graders_models(rewards), *((name, None) for name in phase.other_models)]
    libraries = [*_generating(settings), *_adapters(settings), *_graders_libraries(rewards)]
    plugins, curve = [*phase.plugins, *rewards.plugins], "loss" if phase.loss.kind == "dpo" else "reward"
    stage = Stage(f"rl:{phase.name}", inputs, read, models, plugins, rewards.databases, libraries, curve=curve)
    if phase.validate_every:
        stage = _with_form(_with_scoring(stage, settings, settings.data.train_names, "max_new_tokens"), settings)
    return _with_environment(stage, settings, "shifts")


def _feedback(settings: Settings, before: list[Stage]) -> Stage:
    read = _trainer(settings) | {
        "feedback": keyed(settings.feedback.with_rate(settings.sft)),
        "compute": keyed(settings.compute, "engine"),
        "data": {"max_prompt_tokens": settings.data.max_prompt_tokens},
        "evaluation": {"max_new_tokens": settings.evaluation.max_new_tokens},
    }
    inputs = {"prepare": ("sft.jsonl",), "ratings": (RATED,), **_from_start(settings, "model", "rows.json")}
    inputs[before[-1].name] = ("model",)
    libraries = [*MODELLING, *MASKING, *_adapters(settings)]
    return _with_form(Stage("feedback", inputs, read, _base(settings), libraries=libraries, curve="loss"), settings)


def _export(settings: Settings, training: list[Stage]) -> Stage:
    # With no new rating, `feedback` is skipped and SFT may be too. Then the model before them ships.
    has_feedback = bool(settings.feedback.dataset)
    candidates = training if settings.export.ship == "best" else training[-1 - has_feedback :]
    inputs = {"prepare": ("train.jsonl", "sft.jsonl"), **{stage.name: ("model",) for stage in candidates}}
    inputs |= _from_start(settings, "model") if has_feedback else {}
    read: dict[str, Any] = {**_section(settings, "export"), "model": _model(settings, "lora")}
    recorded = {"max_new_tokens", "roles", "abstain_below"}
    read |= {"task": TaskRecord.of(settings).model_dump(mode="json", include=recorded)}
    if len(candidates) == 1 and not settings.teaches_a_form:  # there is nothing to choose, or to calibrate
        return _with_environment(Stage("export", inputs, read, libraries=MODELLING), settings, "shifts")
    read |= {"compute": _rollout_compute(settings, "precision"), "problems": settings.evaluation.cap("validation")}
    inputs["prepare"] += ("validation.jsonl",)
    stage = Stage("export", inputs, read, libraries=_generating(settings), limits=_grader_limits(settings))
    stage = _with_scoring(stage, settings, settings.data.train_names, "max_new_tokens")
    return _with_environment(_with_form(stage, settings), settings, "shifts")


class Evaluate(Stage):
    def read_state(self, context: KeyContext) -> dict[str, Any]:
        return {REGISTRY_STATE: self._pin(context).read()}

    def pin_state(self, context: KeyContext) -> None:
        self._pin(context).create()

    def restore_state(self, context: KeyContext) -> None:
        self._pin(context).restore()

    def _pin(self, context: KeyContext) -> ChampionPin:
        return ChampionPin(context.workspace, context.settings, context.key_inputs)


def _evaluate(settings: Settings, training: list[Stage]) -> Stage:
    scored = [stage for stage in training if stage.kind != "rl" or settings.evaluation.phases != "none"]
    inputs = {
        "prepare": ALL_SETS,
        **_from_start(settings, "trained_on.json", "rows.json"),
        **{stage.name: ("model",) for stage in scored},
        **_from_feedback(settings),  # new ratings of a canary call for a new verdict
        "export": EVERYTHING,
    }
    read: dict[str, Any] = {"model": _model(settings, "lora"), "compute": _rollout_compute(settings, "precision")}
    read |= {"seed": settings.seed} if settings.evaluation.sampling else {}
    limits = _grader_limits(settings)
    stage = Evaluate("evaluate", inputs, read, _base(settings), libraries=_generating(settings), limits=limits)
    keys = set(EvaluationSettings.model_fields) - {"graders"}  # those in use are among `evaluation_rewards`
    datasets = [*settings.data.train_names, *settings.data.benchmarks]
    return _with_environment(_with_form(_with_scoring(stage, settings, datasets, *keys), settings), settings)


def _gate(settings: Settings) -> Stage:
    inputs = {"prepare": ALL_SETS, **_from_start(settings, "trained_on.json", "rows.json")}
    inputs |= {**_from_feedback(settings), **dict.fromkeys(("export", "evaluate"), EVERYTHING)}
    return Stage("gate", inputs, _section(settings, "gate"), libraries=["numpy"])


class Register(Stage):
    links_to_runs = True  # in the version's lineage

    def read_state(self, context: KeyContext) -> dict[str, Any]:
        return {"registry": context.workspace.registry_id()}


def _register(settings: Settings, training: list[Stage]) -> Stage:
    inputs = {
        "validate": ("profile.json",),
        "prepare": ("validation.jsonl", "holdout.jsonl", "benchmarks"),
        **{stage.name: ("rollouts.jsonl",) for stage in training if stage.kind == "rl"},
        **_from_ratings(settings, LIVE),
        **dict.fromkeys(("evaluate", "export", "gate"), EVERYTHING),
    }
    return Register("register", inputs, _section(settings, "tracking"))


def score_stage(settings: Settings) -> Stage:
    """What `nudgeflow compare` runs in place of the stages from export on."""
    last = _training(settings)[-1].name
    inputs = {"prepare": ("benchmarks",), last: ("model",), **_from_start(settings, "model")}
    read = {"model": _model(settings, "lora"), "compute": _rollout_compute(settings)}
    limits = _grader_limits(settings)
    stage = Stage("score", inputs, read, _base(settings), libraries=_generating(settings), limits=limits)
    stage = _with_scoring(stage, settings, settings.data.benchmarks, "max_new_tokens", "max_problems")
    return _after_teacher(_with_environment(_with_form(stage, settings), settings), settings)


def _with_scoring(stage: Stage, settings: Settings, datasets: Sequence[str], *evaluation_keys: str) -> Stage:
    """Adds what a stage reads to score models on these datasets by the gate's metric."""
    rewards = _for_datasets(settings.evaluation_rewards, datasets)
    read = {
        "evaluation": settings.evaluation.model_dump(mode="json", include={"pass_mark", "truncated", *evaluation_keys}),
        "evaluation_rewards": keyed(rewards),
    }
    return replace(
        stage,
        inputs={**stage.inputs, **({} if settings.evaluation.reward_model else _from_reward_model(settings))},
        settings={**stage.settings, **read},
        models=list(dict.fromkeys([*stage.models, *_graders_models(rewards)])),
        plugins=list(dict.fromkeys([*stage.plugins, *rewards.plugins])),
        databases=list(dict.fromkeys([*stage.databases, *rewards.databases])),
        libraries=[*stage.libraries, *_graders_libraries(rewards)],
    )


def _with_form(stage: Stage, settings: Settings) -> Stage:
    """Adds what a stage reads to tell the form of the trained model's answers."""
    if not settings.teaches_a_form:
        return stage
    datasets = [name for name in settings.data.names if name not in settings.data.benchmarks]
    graders = [settings.evaluation_rewards, *[settings.rewards] * bool(settings.rl.phases)]
    read = [
        _for_datasets(each, datasets).model_dump(mode="json", include={"graders", "json_schema"}) for each in graders
    ]
    prepared = tuple(dict.fromkeys([*stage.inputs["prepare"], "train.jsonl", "sft.jsonl"]))
    return replace(stage, settings={**stage.settings, "form": read}, inputs={**stage.inputs, "prepare": prepared})


def _with_environment(stage: Stage, settings: Settings, *unread: str) -> Stage:
    """Adds what a stage reads to run episodes in the environment, if there is one."""
    if (environment := settings.environment) is None:
        return stage
    read: dict[str, Any] = {"environment": keyed(environment, *unread)}
    inputs, libraries, databases = dict(stage.inputs), [*stage.libraries], [*stage.databases]
    if settings.gym:
        libraries += ACTING
        inputs |= {"prepare": (*inputs["prepare"], CODEC_FILE)} if "prepare" in inputs else {}
    elif {"python", "sql"} & set(getattr(environment, "tools", ())):
        read["tool_limits"] = settings.rewards.model_dump(
            mode="json", include={"seconds", "memory_mb", "code", "database"}
        )
        databases += filter(None, [settings.rewards.database])
    return replace(
        stage,
        settings={**stage.settings, **read},
        inputs=inputs,
        plugins=[*stage.plugins, *environment.plugins],
        libraries=libraries,
        databases=databases,
    )


def _grader_limits(settings: Settings) -> dict[str, float]:
    """Training stages leave these out, so lowering one repeats only scoring, whose answers are cached."""
    return {"rewards.max_error_rate": settings.evaluation_rewards.max_error_rate}


def _section(settings: Settings, name: str) -> dict[str, Any]:
    return settings.model_dump(mode="json", include={name})


def _from_start(settings: Settings, *parts: str) -> Inputs:
    return {} if settings.model.start_from == "base" else {"start": parts}


def _from_ratings(settings: Settings, *parts: str) -> Inputs:
    return {"ratings": parts} if settings.feedback.dataset else {}


def _from_feedback(settings: Settings) -> Inputs:
    return {"ratings": (TRIALS,), "feedback": ("model", LEARNT)} if settings.feedback.dataset else {}


def _from_reward_model(settings: Settings) -> Inputs:
    return {"reward-model": EVERYTHING} if _reward_model(settings) else {}


def _demonstrations(settings: Settings) -> dict[str, Any]:
    return {"demonstrations": True} if settings.gym else {}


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
    """A server's address is not in the key, but having one selects vLLM."""
    compute = keyed(settings.compute, *unread)
    return compute | {"engine": compute["engine"] | {"kind": "vllm"}} if settings.compute.engine.url else compute


def _for_datasets(rewards: RewardSettings, datasets: Sequence[str]) -> RewardSettings:
    """Drops the graders of other datasets, so that adding a benchmark does not repeat training."""
    graders = {name: grader for name, grader in rewards.graders.items() if name in datasets}
    return rewards.model_copy(update={"graders": graders})


def _generating(settings: Settings) -> list[str]:
    return [*MODELLING, *MASKING, *([] if settings.compute.engine.kind == "builtin" else ["vllm"])]


def _graders_libraries(rewards: RewardSettings) -> list[str]:
    return [*GRADING, *rewards.code.packages]
