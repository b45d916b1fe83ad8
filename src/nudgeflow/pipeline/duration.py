"""How long the stages after `prepare` will take: from their tokens and this device's speed, or as they did before."""

import math
from collections.abc import Sequence

from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.settings import Settings
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.pipeline.omissions import set_sizes
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.speed import Speed, Speeds, measure_speeds
from nudgeflow.pipeline.stage import UP_TO_DATE, Stage
from nudgeflow.pipeline.store import LENGTHS
from nudgeflow.system.files import read_json

STAGE_SECONDS = 6  # to start its process and record its run
LONG_KINDS = ("reward-model", "warm-start", "sft", "rl", "feedback", "evaluate")
UNITS = (("minute", 60, 90), ("hour", 3600, 48), ("day", 86400, math.inf))  # each with the most that it is used for


def describe_duration(pipeline: Pipeline, waiting: Sequence[Stage]) -> str | None:
    """One sentence on the stages that are to run. None if they are all short, or if nothing tells their length."""
    if not any(stage.kind in LONG_KINDS for stage in waiting):
        return None
    settings = pipeline.settings
    if _is_predictable(settings) and (speeds := measure_speeds(settings)):
        work = _Workload(pipeline, speeds)
        seconds = sum(STAGE_SECONDS + work.seconds(stage) for stage in waiting)
        return f"The remaining stages should take {in_words(seconds)}{_reservation(settings, waiting)}."
    earlier = [manifest.seconds if (manifest := pipeline.newest(stage)) else 0 for stage in waiting]
    return f"The remaining stages took {in_words(sum(earlier))} when they last ran." if all(earlier) else None


def in_words(seconds: float) -> str:
    """No more exactly than an estimate deserves."""
    unit, count = next((unit, seconds / size) for unit, size, most in UNITS if seconds / size < most)
    step = 1 if count < 12 else 5 if count < 40 else 10
    rounded = step * round(count / step)
    return f"about {rounded} {unit}s" if rounded > 1 else "about a minute"


def _is_predictable(settings: Settings) -> bool:
    """Whether the work is done on this machine, and by the one model."""
    compute, rewards = settings.compute, settings.evaluation_rewards
    is_here = settings.executor.kind == "process" and compute.hosts == 1 and not compute.engine.url
    others = [settings.rewards.reward_model, rewards.reward_model, *(each.other_models for each in settings.rl.phases)]
    return is_here and not settings.environment and not settings.distil and not any(others)


def _reservation(settings: Settings, waiting: Sequence[Stage]) -> str:
    names = {stage.name for stage in waiting}
    loops = {"sft": settings.sft, **{f"rl:{phase.name}": phase for phase in settings.rl.phases}}
    if "start" in names:
        return ", or less if training continues a version"
    if any(loop and loop.patience for name, loop in loops.items() if name in names):
        return ", or less if training stops early"
    return ""


class _Workload:
    """The seconds that the model computes for in each stage. Graders are left out."""

    def __init__(self, pipeline: Pipeline, speeds: Speeds) -> None:
        self._pipeline, self._settings = pipeline, pipeline.settings
        self._training, self._serving = speeds
        self._sizes = pipeline.finished["prepare"].result
        self._lengths = read_json(pipeline.folder("prepare") / LENGTHS)
        self._has_sft = bool(self._settings.sft and self._sizes["sft"])
        self._recomputes = self._settings.compute.activation_checkpointing
        ingested = pipeline.finished["ingest"].result["counts"]
        self._has_labels = all(ingested[name].get("labels") for name in self._settings.data.train_names)

    def seconds(self, stage: Stage) -> float:
        settings = self._settings
        start = self._pipeline.finished.get("start")
        if start and UP_TO_DATE in start.files and stage.kind in ("sft", "warm-start", "rl"):
            return 0
        trained = sum(name == "sft" or name.startswith("rl:") for name in stage.inputs)
        if sft := {"sft": settings.sft, "warm-start": settings.rl.warm_start}.get(stage.kind):
            return self._sft(sft) if self._sizes["sft"] else 0
        if stage.kind == "rl":
            return self._rl(next(phase for phase in settings.rl.phases if stage.name == f"rl:{phase.name}"))
        if stage.kind == "feedback":
            return self._feedback(settings.feedback)
        if stage.kind == "export" and trained > 1:
            return trained * self._scoring(self._serving, "validation", settings.evaluation.cap("validation"))
        return self._evaluate() if stage.kind == "evaluate" else 0

    def _feedback(self, feedback: FeedbackSettings) -> float:
        """Rated answers are taken to be as long as the labelled rows."""
        finished = self._pipeline.finished
        rated = finished["ratings"].result["rated"] if "ratings" in finished else 0
        learnt = finished["start"].result.get("learnt_ratings", 0) if "start" in finished else 0
        old = min((rated - learnt) * feedback.old_rows, learnt + self._sizes["sft"])
        draws, row = (rated - learnt + old) * feedback.epochs, sum(self._lengths["sft"].values())
        return self._training.updating(draws * row, math.ceil(draws / feedback.batch_size), self._recomputes)

    def _sft(self, sft: SftSettings) -> float:
        rows, start = self._sizes["sft"], self._pipeline.finished.get("start")
        if start and (new := start.result.get("new_rows")):
            rows = min(rows, new * (1 + sft.old_rows))
        draws = min(rows, sft.max_rows or rows) * sft.epochs
        steps, row = math.ceil(draws / sft.batch_size), sum(self._lengths["sft"].values())
        seconds = self._training.updating(draws * row, steps, self._recomputes)
        if sft.validate_every:
            loss = self._training.reading(min(self._sizes["validation"], sft.validation_problems or math.inf) * row)
            score = self._scoring(self._training, "validation", sft.validation_problems) if sft.is_scored else 0
            seconds += (math.ceil(steps / sft.validate_every) + 1) * (loss + score)
        return seconds

    def _rl(self, phase: Phase) -> float:
        prompts, prompt = phase.prompts_per_step, self._lengths["validation"]["prompt"]
        if phase.loss.kind == "dpo":
            tokens = prompts * (prompt + 2 * self._lengths["validation"]["answer"])
            step = self._training.reading(tokens) + self._training.updating(tokens, 1, self._recomputes)
        else:
            rollouts, answer = prompts * phase.group_size, self._answer(phase.max_new_tokens, self._has_sft)
            tokens = prompts * prompt + rollouts * answer
            step = self._training.answering(rollouts, prompt / phase.group_size, answer) + self._training.reading(
                tokens
            )
            step += self._training.updating(tokens, phase.updates_per_step, self._recomputes)
        validations = math.ceil(phase.steps / phase.validate_every) + 1 if phase.validate_every else 0
        return phase.steps * step + validations * self._scoring(self._training, "validation", phase.validation_problems)

    def _evaluate(self) -> float:
        evaluation = self._settings.evaluation
        trained = 2 if self._has_sft and self._settings.rl.phases else 1  # the final model, and that of SFT
        once = sum(
            self._scoring(self._serving, name, evaluation.cap(name), is_trained=False)
            + trained * self._scoring(self._serving, name, evaluation.cap(name))
            for name in set_sizes(self._sizes)
        )
        return once * (1 + (evaluation.sampling.k if evaluation.sampling else 0))

    def _scoring(self, speed: Speed, name: str, cap: int | None, is_trained: bool = True) -> float:
        rows = min(set_sizes(self._sizes)[name], cap or math.inf)
        answer = self._answer(self._settings.evaluation.max_new_tokens, is_trained and self._has_sft)
        prompt = self._lengths["benchmarks" if name in self._sizes["benchmarks"] else "validation"]["prompt"]
        return speed.answering(rows, prompt, answer)

    def _answer(self, limit: int, is_trained: bool) -> float:
        """A model that has learnt the solutions answers at their length. Another is taken to use most of its room."""
        return float(min(self._lengths["sft"]["answer"], limit) if is_trained or self._has_labels else 0.75 * limit)
