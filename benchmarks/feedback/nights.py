"""Simulated users, and the nights in which the product's feedback phase learns from them."""

import csv
import json
import random
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from nudgeflow.algorithms.ratings import Rated
from nudgeflow.config.feedback import FeedbackSettings
from nudgeflow.config.forms import Form
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.parts import NfpoLoss, TicLoss
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.config.training import SftSettings
from nudgeflow.data.identity import problem_id
from nudgeflow.feedback.records import assistant_turn
from nudgeflow.models.chat import Chat
from nudgeflow.models.scorer import Scorer
from nudgeflow.objectives import LossInputs, LossOutput
from nudgeflow.objectives.losses import LossFunction, loss_function
from nudgeflow.pipeline.tuning import BARE_TEMPLATE, CPU_MODEL, REGIMES
from nudgeflow.problem import Problem
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.answers import answer_of, in_form, request_for
from nudgeflow.sampling.schemas import infer_schema
from nudgeflow.system.files import read_json, read_json_lines, write_json
from nudgeflow.training import Job, PhaseInputs, train_sft
from nudgeflow.training.feedback import FeedbackTrainer, Lessons

MODEL = ModelSettings(name=CPU_MODEL, chat_template=BARE_TEMPLATE, prompt_template="Message: {prompt}")
REQUESTS, VALIDATION_ROWS = 1000, 1540
LABELS_A_CLASS, FIRST_RECORDS = 3, 100
OFF_POLICY = {"nfpo": NfpoLoss(), "tic-grpo": TicLoss()}


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Problem]
    validation: list[Problem]  # of the training file. It is never asked, and chooses the settings
    test: list[Problem]
    form: Form

    @classmethod
    def read(cls, name: str, data: Path) -> "Task":
        test, rows = _rows(name, data / name, "test"), _rows(name, data / name, "train")
        scored = {row.id for row in test}
        rows = list({row.id: row for row in rows if row.id not in scored}.values())
        random.Random(0).shuffle(rows)
        if name == "banking77":
            form = Form(choices=sorted({row.answer for row in rows}))
        else:
            form = Form(json_schema=infer_schema([row.answer for row in rows]))
        return cls(name, rows[VALIDATION_ROWS:], rows[:VALIDATION_ROWS], test, form)

    def split(self, seed: int) -> tuple[list[Problem], list[Problem]]:
        """The rows that are labelled at the start, and the requests."""
        rows, seen = random.Random(seed).sample(self.train, len(self.train)), Counter[str]()
        if not self.form.classifies:
            return rows[:FIRST_RECORDS], rows[FIRST_RECORDS:]
        labelled, requests = [], []
        for row in rows:
            seen[row.answer] += 1
            (labelled if seen[row.answer] <= LABELS_A_CLASS else requests).append(row)
        return labelled, requests

    def is_right(self, row: Problem, text: str, is_whole: bool) -> bool:
        return is_whole and row.answer == (text if self.form.classifies else json.loads(text))


def _rows(name: str, folder: Path, split: str) -> list[Problem]:
    if name == "banking77":
        with (folder / f"{split}.csv").open(newline="") as file:
            cells = [(row["text"].strip(), row["category"], row["category"]) for row in csv.DictReader(file)]
    else:
        cells = [
            (f"{row['text']}\n\n{json.dumps(row['asked_for'])}", row["record"], json.dumps(row["record"]))
            for row in read_json_lines(folder / f"{split}.jsonl")
        ]
    return [Problem(problem_id(text), text, "general", gold, solution=solution) for text, gold, solution in cells]


@dataclass(frozen=True)
class Arm:
    loss: str = "likelihood"
    rate: float | None = None  # by default, the product's
    old_rows: float = FeedbackSettings().old_rows
    batch_size: int = FeedbackSettings().batch_size
    wrong_share: float = 0.0  # of the thumbs
    corrected_share: float = 0.0  # of the bad answers
    sees_labels: bool = False

    def feedback(self, task: Task, row: Problem, text: str, is_whole: bool, rng: random.Random) -> Rated:
        is_right, is_flipped = task.is_right(row, text, is_whole), rng.random() < self.wrong_share
        is_corrected = rng.random() < self.corrected_share and not is_right
        correction = assistant_turn(row.solution) if is_corrected else None
        rated = Rated(row, assistant_turn(text), float(is_right != is_flipped), correction, is_whole)
        return Rated.labelled(row) if self.sees_labels else rated


class OffPolicyTrainer(FeedbackTrainer):
    """With an RL loss. An advantage is the thumb less the night's mean, and ratios are to the served model."""

    def use(self, loss: str) -> None:
        self.policy_loss, self.baseline = (
            loss_function(OFF_POLICY[loss]),
            fmean(each.score for each in self.lessons.new),
        )
        self.reference = Scorer.frozen(self.policy.start, self.policy.hardware)

    def rating_loss(self, rows: Sequence[Rated]) -> LossFunction:
        def centred(batch: LossInputs) -> LossOutput:
            return self.policy_loss(replace(batch, advantages_BT=batch.advantages_BT - self.baseline))

        return centred


@dataclass(frozen=True)
class Season:
    """One seed of one task. What it has finished is kept in its folder, so it resumes."""

    task: Task
    seed: int
    folder: Path

    @property
    def sft(self) -> SftSettings:
        """As `init --data` chooses for so few rows."""
        regime = REGIMES["labels" if self.task.form.classifies else "records"]
        return SftSettings(
            learning_rate=regime.rate, batch_size=regime.batch_size, epochs=regime.most_epochs, warmup_steps=4
        )

    def start(self) -> Path:
        if not (output := self.folder / "start").exists():
            train_sft(self._job(self.folder / "draft"), self.sft, self.task.split(self.seed)[0])
            (self.folder / "draft").rename(output)
        return output

    def after(self, arm: Arm, nights: int) -> Path:
        """Each night's model answers the next day's requests, with no gate between."""
        (labelled, requests), model = self.task.split(self.seed), self.start()
        past, rng = list(map(Rated.labelled, labelled)), random.Random(self.seed)
        for night in range(nights):
            asked = requests[night * REQUESTS : (night + 1) * REQUESTS]
            answers = [("", False)] * len(asked) if arm.sees_labels else self._answers(model, asked, "served")
            new = [arm.feedback(self.task, row, *answer, rng) for row, answer in zip(asked, answers, strict=True)]
            output = self.folder / "-".join(map(str, vars(arm).values())) / str(night + 1)
            if not output.exists():
                self._train(arm, model, Lessons(new, past, self.task.form), night, output)
            if night:
                shutil.rmtree(model / "model", ignore_errors=True)
            model, past = output, [*past, *new]
        return model

    def score(self, model: Path, split: str) -> float:
        rows = getattr(self.task, split)
        answers = zip(rows, self._answers(model, rows, split), strict=True)
        return fmean(self.task.is_right(row, *answer) for row, answer in answers)

    def _train(self, arm: Arm, start: Path, lessons: Lessons, night: int, output: Path) -> None:
        loss = {} if arm.loss in OFF_POLICY else {"loss": arm.loss}
        sizes = {"old_rows": arm.old_rows, "batch_size": arm.batch_size}
        settings = FeedbackSettings(learning_rate=arm.rate, **sizes, **loss).with_rate(self.sft)
        job = replace(self._job(output.with_suffix(".draft")), seed=100 * self.seed + night)
        trainer = (FeedbackTrainer if loss else OffPolicyTrainer)(job, settings, lessons, PhaseInputs(start=start))
        if isinstance(trainer, OffPolicyTrainer):
            trainer.use(arm.loss)
        trainer.train()
        job.output.rename(output)

    def _answers(self, output: Path, rows: Sequence[Problem], name: str) -> list[tuple[str, bool]]:
        """Greedy, and held to the form."""
        if not (path := output / f"{name}.json").exists():
            job = self._job(output)
            chat = Chat(model := job.model_of(output))
            task = in_form(TaskRecord(max_new_tokens=64), chat, self.task.form)
            with closing(open_engine(model, job.compute, chat.stop_ids)) as engine:
                written = engine.generate([request_for(task, chat, row.messages) for row in rows], 0.0)
            write_json(path, [(answer_of(task, chat, each, held=True).text, each.finished) for each in written])
        return list(read_json(path))

    def _job(self, output: Path) -> Job:
        return Job(model=MODEL, output=output, seed=self.seed)
