"""Supervised training on solutions and conversations."""

import logging
import math
import random
import re
import zlib
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from nudgeflow.algorithms.imitation import demonstrations, demonstrations_of
from nudgeflow.config.training import SftSettings
from nudgeflow.errors import InputError
from nudgeflow.explore.stream import Stream
from nudgeflow.models.actions import ActionChat
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key
from nudgeflow.training.checkpoints import run_identity
from nudgeflow.training.job import FROM_BASE, Job, Metrics, PhaseInputs
from nudgeflow.training.learner import Learner
from nudgeflow.training.loop import run_loop
from nudgeflow.training.policy import Policy
from nudgeflow.training.validation import Schedule, Validation, open_collector, scoring_env

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.1  # a warning is logged if more of the solutions than this are too long to be scored
# When training continues a version on new rows:
MIN_RATE_SHARE = 0.1  # the learning rate is at least this share of the usual one
MAX_WARMUP_SHARE = 0.2  # the warm-up takes at most this share of the steps, which may be few


def train_sft(
    job: Job,
    settings: SftSettings,
    problems: Sequence[Problem],
    weights: Mapping[str, float] | None = None,
    inputs: PhaseInputs = FROM_BASE,
) -> dict[str, Any]:
    """Train the base model on the problems' solutions. `weights` gives each dataset's share of the draws.

    With `validate_every`, `inputs` has the validation problems, their grader and the metric.
    """
    solved = [problem for problem in problems if problem.has_target]
    if not solved:
        raise InputError("No row has a worked solution to train on. Name a dataset that has some in data.sft.")
    if settings.max_rows:  # chosen by content, so that new rows change the sample little
        solved = sorted(solved, key=lambda each: zlib.crc32(f"{job.seed} {each.id}".encode()))[: settings.max_rows]
    steps = math.ceil(len(solved) * settings.epochs / settings.batch_size)
    trainer = SftTrainer(job, settings, Stream(solved, job.seed % 2**32, weights), steps)
    with ExitStack() as resources:
        validation = _validation(job, settings, trainer, inputs, resources) if settings.validate_every else None
        identity = run_identity(job, settings, solved, replace(inputs, weights=weights))
        return run_loop(job, trainer, steps, identity, validation)


class SftTrainer:
    """Takes the steps of SFT: problems → demonstrations → update."""

    def __init__(self, job: Job, settings: SftSettings, stream: Stream, steps: int) -> None:
        hardware = pick_hardware(job.compute)
        self.policy = Policy(job.model, job, hardware, World.join(hardware.device))
        self.learner = Learner(self.policy, settings, job.compute, steps)
        self.stream, self.settings = stream, settings

    def step(self, step: int) -> Metrics:
        problems = self.stream.take(self.settings.batch_size)
        if chance := self.settings.word_dropout:
            rng = random.Random(f"{self.stream.seed} {step}")
            problems = [_without_some_words(problem, chance, rng) for problem in problems]
        rows = [demonstrations_of(problem, self.policy.chat) for problem in problems]
        samples = [sample for row in rows for sample in row]
        metrics = self.learner.update([self.learner.imitation(samples)], step) if samples else {}
        metrics.pop("imitation_loss", None)  # it is the loss
        tokens = sum(len(sample.tokens) for sample in samples)
        return metrics | {"tokens": tokens, "rows": len(rows), "overlong_rows": rows.count([])}

    def loss_on(self, problems: Sequence[Problem]) -> float:
        """The mean over the trained tokens, as in a step."""
        if not (samples := demonstrations([each for each in problems if each.has_target], self.policy.chat)):
            raise InputError("No solution on validation fits in the model's context. Raise sft.validation_problems.")
        logprobs = self.learner.logprobs(self.policy, samples, 1.0)
        return self.policy.world.from_main(-torch.cat(logprobs).mean().item() if logprobs else 0.0)

    def tensors(self) -> dict[str, Tensor]:
        return self.learner.tensors()

    def state(self) -> dict[str, dict[str, Any]]:
        return {"position": self.stream.taken}


def _without_some_words(problem: Problem, chance: float, rng: random.Random) -> Problem:
    if not isinstance(problem.prompt, str):
        return problem
    kept = "".join(word for word in re.findall(r"\S+\s*", problem.prompt) if rng.random() >= chance)
    return replace(problem, prompt=kept.rstrip() or problem.prompt)


def label_names(problems: Sequence[Problem]) -> list[Problem]:
    """For each label that is made of words, a row whose prompt is those words."""
    labelled = {problem.label: problem for problem in problems if re.search(r"[^\W\d_]{3}", problem.label)}
    return [replace(row, id=f"label {label}", prompt=label_key(label)) for label, row in sorted(labelled.items())]


def mix_with_old_rows(
    problems: Sequence[Problem], new_ids: Set[str], settings: SftSettings, seed: int
) -> tuple[list[Problem], SftSettings]:
    """For continuing a model on new rows: mixes them with old ones, so that it does not forget those.

    Returns each row as often as it is to be trained on, and the settings for one pass over them.

    The new rows get their full epochs. An old row is drawn again only when all have been drawn. The rate is scaled
    by the new rows' share: at the full rate, a short run undoes more than it has the steps to learn again.

    The pass is finished, and its last weights are kept: the version will count as having learnt every new row.
    """
    new = [problem for problem in problems if problem.id in new_ids]
    old = [problem for problem in problems if problem.id not in new_ids]
    rng = random.Random(seed)
    for rows in (new, old):
        rng.shuffle(rows)
    new = new[: settings.max_rows]
    new_draws = math.ceil(len(new) * settings.epochs)
    old_draws = math.ceil(min(len(new) * settings.old_rows, len(old)) * settings.epochs)
    mixed = [*islice(cycle(new), new_draws), *islice(cycle(old), old_draws)]
    warmup = min(settings.warmup_steps, int(MAX_WARMUP_SHARE * len(mixed) / settings.batch_size))
    rate = settings.learning_rate * max(1 - len(old) / len(problems), MIN_RATE_SHARE)
    one_pass = {"epochs": 1, "max_rows": None, "warmup_steps": warmup, "learning_rate": rate}
    return mixed, settings.model_copy(update=one_pass | {"keep": "last", "patience": None})


def _validation(
    job: Job, settings: SftSettings, trainer: SftTrainer, inputs: PhaseInputs, resources: ExitStack
) -> Validation:
    policy, learner, problems, collector = trainer.policy, trainer.learner, inputs.validation, None
    if settings.select_by == "loss":
        if not (problems := [problem for problem in problems if problem.has_target]):
            raise InputError("sft.select_by is loss, but no row of validation has a solution. Set it to score.")
    elif (env := scoring_env(inputs)) is None:
        raise InputError("SFT is to be scored on validation. Give it `inputs.validation_grader`, or select by loss.")
    else:
        collector = open_collector(job, policy, env, resources)
    schedule = Schedule(
        "sft", learner.steps, settings.validate_every, settings.validation_problems, settings.keep, settings.patience
    )
    loss = trainer.loss_on if any(problem.has_target for problem in problems) else None
    scored = Validation(schedule, problems, policy, collector, learner.weights, inputs.metric, loss, inputs.form)
    if scored.collector and policy.world.is_main:
        _warn_of_long_solutions(scored.problems, policy.chat, scored.collector.max_new_tokens)
    return scored


def _warn_of_long_solutions(problems: Sequence[Problem], chat: Chat, limit: int) -> None:
    """Warns before training, or the answers would turn out to be truncated only hours later."""
    if isinstance(chat, ActionChat):
        return
    one_turn = [each for each in problems if all(message["role"] != "assistant" for message in each.messages)]
    lengths = [len(sample) for sample in demonstrations(one_turn, chat)]
    if (too_long := sum(length > limit for length in lengths)) > NOTABLE_SHARE * len(lengths):
        log.warning(
            f"{too_long} of the {len(lengths)} solutions on validation are longer than evaluation.max_new_tokens "
            f"({limit}), so answers like them will be truncated. The longest has {max(lengths)} tokens. "
            "Raise evaluation.max_new_tokens, and rl.max_new_tokens if RL follows."
        )
