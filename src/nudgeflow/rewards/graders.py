"""Sends each response to its dataset's grader, retries outages, and stops when the graders keep failing."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader, GradeVerdict, grader_name
from nudgeflow.rewards.math_grader import MathGrader
from nudgeflow.rewards.outages import GraderOutageError
from nudgeflow.rewards.pool import Pool
from nudgeflow.system.errors import FatalError, InputError

MIN_SAMPLE = 20  # at the default rate, one early failure does not stop a stage


class PluginGrader(Pool):
    """A user's function of (problem, response), run in the pool."""

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self.map(list(zip(problems, responses, strict=True)))


class Router:
    """A `Grader` for any mix of datasets. `counts` holds the verdicts given so far."""

    def __init__(self, settings: RewardSettings, reward_model: Path | None, cleanup: ExitStack) -> None:
        self.counts: Counter[GradeVerdict] = Counter()
        self._settings = settings
        self._reward_model = reward_model
        self._cleanup = cleanup
        self._graders: dict[str, Grader] = {}
        self._tallies: dict[str, Counter[str]] = defaultdict(Counter)  # by grader: responses `graded`, and `failed`

    def grade(self, problems: Sequence[Problem], responses: Sequence[str], subject: str | None = None) -> list[Grade]:
        """A batch named by `subject` meets the error limit alone, so that other models and sets cannot dilute it."""
        rows_of = defaultdict(list)
        for row, (problem, _) in enumerate(zip(problems, responses, strict=True)):
            rows_of[grader_name(self._settings, problem)].append(row)
        grades: dict[int, Grade] = {}
        for name, rows in rows_of.items():
            if name not in self._graders:
                self._graders[name] = self._start(name)
            batch = self._with_retries(name, [problems[row] for row in rows], [responses[row] for row in rows])
            self.counts.update(grade.verdict for grade in batch)
            self._check_failures(name, batch, Counter() if subject else self._tallies[name], subject or "responses")
            grades.update(zip(rows, batch, strict=True))
        return [grades[row] for row in range(len(problems))]

    def _with_retries(self, name: str, problems: list[Problem], responses: list[str]) -> list[Grade]:
        grades = self._graders[name].grade(problems, responses)
        for retry in range(self._settings.retries):
            if not (rows := [row for row, grade in enumerate(grades) if grade.is_outage]):
                break
            time.sleep(self._settings.retry_delay_seconds * 2**retry)
            again = self._graders[name].grade([problems[row] for row in rows], [responses[row] for row in rows])
            for row, grade in zip(rows, again, strict=True):
                grades[row] = grade
        return grades

    def _start(self, name: str) -> Grader:
        if name == "math":
            return self._cleanup.enter_context(closing(MathGrader(self._settings)))
        if name == "code":
            from nudgeflow.rewards.code_grader import CodeGrader

            return self._cleanup.enter_context(closing(CodeGrader(self._settings)))
        if name == "reward-model":
            if self._settings.reward_model is None:
                raise InputError("Dialogue is graded by a reward model. Set rewards.reward_model.name.")
            from nudgeflow.rewards.reward_model import RewardModelGrader  # imports torch

            return RewardModelGrader(self._settings.reward_model, self._reward_model)
        return self._cleanup.enter_context(closing(PluginGrader(name, self._settings)))

    def _check_failures(self, name: str, grades: list[Grade], counts: Counter[str], subject: str) -> None:
        """The rate is each grader's own, so that a healthy one cannot hide a broken one."""
        failures = [grade for grade in grades if grade.verdict == "error" or grade.is_outage]
        counts.update(graded=len(grades), failed=len(failures))
        if failures and counts["failed"] > self._settings.max_error_rate * max(counts["graded"], MIN_SAMPLE):
            message = (
                f"The {name} grader failed on {counts['failed']} of {counts['graded']} {subject}, more than "
                f"rewards.max_error_rate ({self._settings.max_error_rate:g}) allows. Last: {failures[-1].detail}"
            )
            if all(grade.is_outage for grade in failures):
                raise GraderOutageError(message)
            raise FatalError(f"{message}. Have it return 0 for a response that it cannot read, or raise the limit.")


@dataclass(frozen=True)
class PerBatchGrader:
    """A `Grader` that holds each batch to the error limit on its own. `subject` names the batch in the message."""

    router: Router
    subject: str

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self.router.grade(problems, responses, self.subject)


@contextmanager
def open_grader(settings: RewardSettings, reward_model: Path | None = None) -> Iterator[Router]:
    """Graders start when first used and stop on leaving. `reward_model` is the folder of a trained one."""
    with ExitStack() as cleanup:
        yield Router(settings, reward_model, cleanup)
