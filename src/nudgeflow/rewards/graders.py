"""Sends each response to its dataset's grader, counts the verdicts, and stops when the graders keep failing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, Grader, Verdict
from nudgeflow.rewards.math_grader import MathGrader
from nudgeflow.rewards.pool import Pool

GRADER_OF_KIND = {"math": "math", "code": "code", "dialogue": "reward-model"}
MIN_SAMPLE = 20  # at the default rate, one early failure does not stop a stage


class PluginGrader:
    """A user's function of (problem, response), run in the pool."""

    def __init__(self, import_path: str, settings: RewardSettings) -> None:
        self._pool = Pool(import_path, settings)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        return self._pool.map(list(zip(problems, responses, strict=True)))

    def close(self) -> None:
        self._pool.close()


class Router:
    """A `Grader` for any mix of datasets. `counts` holds the verdicts given so far."""

    def __init__(self, settings: RewardSettings, reward_model: Path | None, cleanup: ExitStack) -> None:
        self.counts: Counter[Verdict] = Counter()
        self._settings = settings
        self._reward_model = reward_model
        self._cleanup = cleanup
        self._graders: dict[str, Grader] = {}
        self._counts_by_grader: dict[str, Counter[Verdict]] = defaultdict(Counter)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        rows_of = defaultdict(list)
        for row, (problem, _) in enumerate(zip(problems, responses, strict=True)):
            rows_of[self._settings.graders.get(problem.dataset, GRADER_OF_KIND[problem.kind])].append(row)
        grades: dict[int, Grade] = {}
        for name, rows in rows_of.items():
            if name not in self._graders:
                self._graders[name] = self._start(name)
            batch = self._graders[name].grade([problems[row] for row in rows], [responses[row] for row in rows])
            self._count(name, batch)
            grades.update(zip(rows, batch, strict=True))
        return [grades[row] for row in range(len(problems))]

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

    def _count(self, name: str, grades: list[Grade]) -> None:
        """The rate is each grader's own, so that a healthy one cannot hide a broken one."""
        counts = self._counts_by_grader[name]
        for tally in (counts, self.counts):
            tally.update(grade.verdict for grade in grades)
        failures = [grade for grade in grades if grade.verdict == "error"]
        if failures and counts["error"] > self._settings.max_error_rate * max(counts.total(), MIN_SAMPLE):
            raise FatalError(
                f"The {name} grader failed on {counts['error']} of {counts.total()} responses, more than "
                f"rewards.max_error_rate ({self._settings.max_error_rate:g}) allows. Last: {failures[-1].detail}"
            )


@contextmanager
def open_grader(settings: RewardSettings, reward_model: Path | None = None) -> Iterator[Router]:
    """Graders start when first used and stop on leaving. `reward_model` is the folder of a trained one."""
    with ExitStack() as cleanup:
        yield Router(settings, reward_model, cleanup)
