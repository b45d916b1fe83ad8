"""What each stage of a run needs in memory and disk, and which settings would make it fit. It loads no weights."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, TypedDict

from nudgeflow.config.executor import trains
from nudgeflow.config.loading import apply_override, parse_settings
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.training import Phase
from nudgeflow.errors import InputError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import classifier_size, export_precision, model_at
from nudgeflow.pipeline.graph import build_graph
from nudgeflow.pipeline.stage import Stage
from nudgeflow.sampling.offline import WHOLE_CARD
from nudgeflow.sampling.vllm.server import vllm_is_installed
from nudgeflow.system.processes import host_bytes
from nudgeflow.training.footprint import (
    CUDA_PROCESS,
    GB,
    PROCESS,
    Machine,
    Need,
    Work,
    sampling_need,
    shape_of,
    training_need,
)

DATA_STAGE = 1.0 * GB  # their libraries; the rows come on top
GPUS_PER_HOST = 8
HOST_PER_GPU = 2  # a GPU host that is not described is taken to have twice its cards' memory, as rented ones do

Change = dict[str, Any]  # new values, by their dotted keys


class StageSize(TypedDict):
    name: str
    gpu_gb: float  # on each GPU
    host_gb: float  # on each host
    disk_gb: float
    fits: bool
    remedy: list[str]  # as arguments of --set


def machine_for(settings: Settings, gpu_gb: float | None = None, host_gb: float | None = None) -> Machine:
    """This machine, or one with GPUs of the given size and vLLM."""
    compute = settings.compute
    if gpu_gb:
        host = host_gb * GB if host_gb else HOST_PER_GPU * GPUS_PER_HOST * gpu_gb * GB
        return Machine(host, gpu_gb * GB, compute.precision != "float32", has_vllm=True)
    hardware = pick_hardware(compute.model_copy(update={"processes": 1}))
    gpu = hardware.memory_bytes if hardware.device.type == "cuda" else None
    host = host_gb * GB if host_gb else host_bytes()
    return Machine(host, gpu, hardware.dtype.itemsize == 2, vllm_is_installed(compute.engine))


def size_stages(settings: Settings, machine: Machine, shorter_limits: Callable[[], Change] = dict) -> list[StageSize]:
    """`shorter_limits` gives the length limits that the rows need. It is called only if a stage does not fit."""
    sizes = [_size(stage, settings, machine) for stage in build_graph(settings)]
    if too_large := [size for size in sizes if not size["fits"]]:
        limits = shorter_limits()
        for_all = _remedy([size["name"] for size in sizes], settings, machine, limits)
        for size in too_large:
            size["remedy"] = for_all or _remedy([size["name"]], settings, machine, limits)
    return sizes


def refuse_what_cannot_fit(settings: Settings, stages: list[Stage]) -> None:
    """Refuses only if the weights and the optimiser's state alone are too large, as all else is an estimate."""
    machine = machine_for(settings)
    for stage in stages:
        least = need_of(stage, settings, machine).least * (1 if machine.gpu else settings.compute.processes)
        if least > machine.device:
            remedy = " ".join(f"--set {each}" for each in _remedy([stage.name], settings, machine, {}))
            raise InputError(
                f"{stage.name} needs {least / GB:.0f} GB {'on each GPU ' * bool(machine.gpu)}for the weights and the "
                f"optimiser alone, and there are {machine.device / GB:.0f} GB. "
                + (f"It would fit with {remedy}." if remedy else "Use a smaller model, or a larger machine.")
                + " `nudgeflow plan` shows each stage, and tries the shorter limits that your rows allow."
            )


def need_of(stage: Stage, settings: Settings, machine: Machine) -> Need:
    if stage.kind == "distil" and stage.models:
        longest = settings.data.max_prompt_tokens + settings.evaluation.max_new_tokens
        teacher = shape_of(model_at(settings.model, stage.models[0][0]))
        return replace(sampling_need(teacher, longest, 128 * longest, settings.compute, machine), least=0)
    if not trains(stage.name) and stage.kind not in ("export", "evaluate", "register", "start", "reward-model"):
        return Need(host=DATA_STAGE)
    shape, compute = shape_of(settings.model), settings.compute
    width = 2 if export_precision(settings.model, settings.export.dtype) == "bfloat16" else 4
    answer = settings.data.max_prompt_tokens + settings.evaluation.max_new_tokens
    if sft := {"sft": settings.sft, "warm-start": settings.rl.warm_start}.get(stage.kind):
        rows, keeps_best = sft.batch_size, bool(sft.validate_every) and sft.keep == "best"
        work = Work(answer, rows * answer, sampled_tokens=128 * answer * sft.is_scored, keeps_best=keeps_best)
        return training_need(
            shape, replace(work, trained_share=settings.evaluation.max_new_tokens / answer), compute, machine
        )
    if stage.kind == "feedback":
        frozen = (shape_of(settings.model.model_copy(update={"lora": None})),) * (settings.feedback.loss == "kto")
        work = Work(answer, settings.feedback.batch_size * answer, frozen=frozen, first=False)
        return training_need(
            shape, replace(work, trained_share=settings.evaluation.max_new_tokens / answer), compute, machine
        )
    if stage.kind == "rl":
        phase = next(each for each in settings.rl.phases if stage.name == f"rl:{each.name}")
        first = not any(name == "sft" or name.startswith("rl:") for name in stage.inputs)
        return training_need(shape, replace(_rl_work(phase, settings), first=first), compute, machine)
    if stage.kind == "reward-model":
        assert settings.rewards.reward_model
        scorer = classifier_size(model_at(settings.model, settings.rewards.reward_model.name))
        return Need(device=24 * scorer, host=PROCESS, disk=40 * scorer)  # 16 bytes a parameter, and half as much again
    if stage.kind in ("register", "start"):
        return Need(host=DATA_STAGE, disk=width * shape.parameters)
    engine = compute.engine.model_copy(update={"memory_share": WHOLE_CARD}) if machine.gpu else compute.engine
    served, scoring = replace(machine, bfloat16=width == 2), compute.model_copy(update={"engine": engine})
    need = sampling_need(shape, answer, 128 * answer, scoring, served) if len(stage.inputs) > 1 else Need()
    # Export holds its own copy beside the mapped float32 files. Evaluation downloads the champion.
    host = (CUDA_PROCESS if machine.gpu else PROCESS) + width * shape.parameters * (stage.kind == "export")
    return replace(need, host=max(need.host, host), disk=width * shape.parameters, least=0)


def _rl_work(phase: Phase, settings: Settings) -> Work:
    model, prompt = settings.model.model_copy(update={"lora": None}), settings.data.max_prompt_tokens
    answers = phase.prompts_per_step * phase.group_size * phase.max_new_tokens
    tokens = phase.prompts_per_step * prompt + answers
    teacher = shape_of(model_at(model, phase.teacher if phase.needs("teacher") else None))
    frozen = [shape_of(model)] * phase.needs("reference") + [teacher] * phase.needs("teacher_scores")
    return Work(
        longest=prompt + phase.max_new_tokens * (2 if phase.loss.kind == "dpo" else 1),  # a pass takes a whole pair
        tokens_per_update=tokens // phase.updates_per_step,
        trained_share=answers / tokens,
        sampled_tokens=0 if phase.loss.kind == "dpo" else tokens,
        frozen=tuple(frozen),
        judge=shape_of(judge) if (judge := _local_judge(phase, model)) else None,
        keeps_best=phase.keep == "best",
        overlaps=bool(phase.max_staleness),
    )


def _local_judge(phase: Phase, model: ModelSettings) -> ModelSettings | None:
    """The judge or mentor, if it is a second model that samples on the same machine."""
    judge: Any = phase.judge
    if phase.explore.kind == "mentor" or (
        judge and judge.kind in ("llm", "teacher") and not getattr(judge, "url", None)
    ):
        return model_at(model, getattr(judge, "model", None) or phase.teacher)
    return model if judge and judge.kind == "self" else None


def _size(stage: Stage, settings: Settings, machine: Machine) -> StageSize:
    need = need_of(stage, settings, machine)
    processes = settings.compute.processes if trains(stage.name) else 1
    gpu, host = (need.device, need.host) if machine.gpu else (0, need.device + need.host)
    fits = need.engine_fits and gpu <= (machine.gpu or 0) and processes * host <= machine.host
    gpu_gb, host_gb, disk_gb = (round(each / GB, 2) for each in (gpu, processes * host, need.disk))
    return {"name": stage.name, "gpu_gb": gpu_gb, "host_gb": host_gb, "disk_gb": disk_gb, "fits": fits, "remedy": []}


def _remedy(names: list[str], settings: Settings, machine: Machine, limits: Change) -> list[str]:
    """Adds changes, the cheapest first, until the stages fit; then drops those that they do not need."""

    def fits(change: Change) -> bool:
        try:
            changed = _changed(settings, change)
        except InputError:
            return False
        return all(_size(stage, changed, machine)["fits"] for stage in build_graph(changed) if stage.name in names)

    for change in _changes(settings, machine, limits):
        if fits(change):
            return [f"{key}={str(value).lower()}" for key, value in _fewest(change, fits).items()]
    return []


def _changes(settings: Settings, machine: Machine, limits: Change) -> Iterator[Change]:
    """Their keys are in order of cost: room that the rows do not need, speed, the full update, and more GPUs."""
    compute = settings.compute
    smaller = limits | {"compute.token_budget": compute.budget_on("cuda" if machine.gpu else "cpu") // 4}
    slower = smaller | {"compute.activation_checkpointing": True}
    adapted: Change = slower if settings.model.lora else {**slower, "model.lora": {}}
    gpus = [(compute.processes, compute.hosts)]
    if machine.gpu:
        gpus += [(n, compute.hosts) for n in (2, 4, GPUS_PER_HOST) if n > compute.processes]
        gpus += [(GPUS_PER_HOST, n) for n in (2, 4, 8) if n > compute.hosts]
    for (processes, hosts), change in product(gpus, (slower, adapted)):
        for split in (n for n in (1, 2, 4, 8) if n >= compute.engine.tensor_parallel and processes % n == 0):
            for share in (compute.engine.memory_share, 0.5):
                engine = {"compute.engine.tensor_parallel": split, "compute.engine.memory_share": share}
                yield change | engine | {"compute.processes": processes, "compute.hosts": hosts}


def _fewest(change: Change, fits: Callable[[Change], bool]) -> Change:
    """The costliest keys are the first to go."""
    for key in reversed(list(change)):
        if fits(without := {other: value for other, value in change.items() if other != key}):
            change = without
    return change


def _changed(settings: Settings, change: Change) -> Settings:
    params = settings.model_dump(mode="json")
    for key, value in change.items():
        apply_override(params, f"{key}={json.dumps(value)}")
    if shared := change.get("rl.max_new_tokens"):  # the dump has copied the old value into each phase
        for phase in params["rl"]["phases"]:
            phase["max_new_tokens"] = shared
    return parse_settings(params)
