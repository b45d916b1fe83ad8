"""The tasks: many problems whose answers can be checked, and a few that have a worked solution."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.tasks.run import nudgeflow
from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.envs.opening import Task as OpenTask
from nudgeflow.envs.opening import open_task
from nudgeflow.problem import Problem, read_problems
from nudgeflow.rewards.base import Grader
from nudgeflow.rewards.graders import PerBatchGrader, open_grader
from nudgeflow.rewards.metric import Metric
from nudgeflow.training import PhaseInputs


@dataclass(frozen=True)
class Task:
    recipe: str
    solutions: int
    seconds: float  # of CPU, for each run that starts from the SFT model
    sft_rates: tuple[float, ...]
    rl_rates: tuple[float, ...]
    arms: tuple[str, ...]  # which go on from the SFT model
    files: dict[str, str] = field(default_factory=dict)  # by dataset, under the data folder
    overrides: tuple[str, ...] = ()
    test: str = "holdout"  # which no gate reads here


_SHORT_ROWS = ("sft.batch_size=8", "sft.warmup_steps=2", "sft.validate_every=16", "sft.patience=2")
TASKS = {
    "tools": Task(
        "tools",
        solutions=48,  # SFT solves nothing with 24, and everything with 200
        seconds=60,
        sft_rates=(1e-3, 3e-3, 1e-2),
        rl_rates=(1e-4, 3e-4, 1e-3),
        arms=("sft-on-answers", "rft", "grpo", "nfpo", "replay"),
        overrides=("sft.validate_every=150", "sft.patience=2", "rl.temperature=1.2"),
    ),
    "mawps": Task(
        "mawps",
        solutions=64,
        seconds=210,
        sft_rates=(5e-5, 1.5e-4, 4.5e-4),
        rl_rates=(5e-6, 1.5e-5, 4.5e-5),
        arms=("sft-on-answers", "rft", "grpo", "replay"),
        files={"mawps": "mawps/train.jsonl", "mawps-test": "mawps/test.jsonl"},
        overrides=(*_SHORT_ROWS, "rl.group_size=8", "rl.updates_per_step=1", "rl.temperature=1.2"),
        test="benchmarks/mawps-test",
    ),
    "extract": Task(
        "extract",
        solutions=64,
        seconds=180,
        sft_rates=(5e-5, 1.5e-4, 4.5e-4),
        rl_rates=(5e-6, 1.5e-5, 4.5e-5),
        arms=("sft-on-answers", "grpo"),  # `rft` could only rediscover the records that the first is given
        files={"examples": "restaurants8k/train.jsonl", "test": "restaurants8k/test.jsonl"},
        overrides=(*_SHORT_ROWS, "data.benchmarks=[test]", "rl={max_new_tokens: 64, updates_per_step: 1}"),
        test="benchmarks/test",
    ),
}
MOST_VALIDATION, MOST_TEST = 205, 400  # problems


class Splits:
    """Made by the pipeline's own stages, so that no problem of validation or the test set is trained on."""

    def __init__(self, task: Task, data: Path, workspace: Path) -> None:
        overrides = [f"--set={each}" for each in task.overrides]
        if not (note := workspace / "prepared.txt").exists():
            workspace.mkdir(parents=True, exist_ok=True)
            if not (workspace / "params.yaml").exists():
                nudgeflow(workspace, "init", ".", "--recipe", task.recipe)
            for name, file in task.files.items():
                nudgeflow(workspace, "data", "add", name, data / file)
            folders = [nudgeflow(workspace, "stage", name, *overrides) for name in ("ingest", "validate", "prepare")]
            note.write_text(folders[-1].strip())
        self.settings = parse_settings(read_params(workspace / "params.yaml", task.overrides))
        validation, test, train = (
            sorted(read_problems(workspace / note.read_text() / f"{name}.jsonl"), key=_place)
            for name in ("validation", task.test, "train")
        )
        self.validation, self.test = validation[:MOST_VALIDATION], test[:MOST_TEST]
        self.solved = [each for each in train if self._is_worked(each)][: task.solutions]
        solved = {each.id for each in self.solved}
        self.unsolved = [_answer_only(each) for each in train if each.id not in solved]

    def _is_worked(self, problem: Problem) -> bool:
        """With tools, a row that only states the answer shows nothing."""
        return problem.has_target and (not self.settings.environment or len(problem.messages) > 1)

    @property
    def answers_as_targets(self) -> list[Problem]:
        """What supervised training can make of the rows that have no solution."""
        return [
            replace(each, solution=f"#### {each.answer}" if each.kind == "math" else each.gold_text)
            for each in self.unsolved
        ]

    @contextmanager
    def graded(self) -> Iterator[tuple[PhaseInputs, Grader | None, OpenTask]]:
        settings = self.settings
        with (
            open_grader(settings.rewards) as grader,
            open_grader(settings.evaluation_rewards) as scorer,
            open_task(settings.environment, settings.rewards) as task,
        ):
            yield (
                PhaseInputs(
                    validation=task.demonstrations(self.validation),
                    metric=Metric.of(settings.evaluation, settings.evaluation_rewards),
                    env=task.envs(grader, scoring=False) if settings.environment else None,
                    validation_env=task.envs(PerBatchGrader(scorer, "answers on validation"), scoring=True),
                ),
                None if settings.environment else grader,
                task,
            )


def _place(problem: Problem) -> int:
    return zlib.crc32(problem.id.encode())


def _answer_only(problem: Problem) -> Problem:
    asked = max(index for index, message in enumerate(problem.messages) if message["role"] == "user")
    prompt = problem.prompt if isinstance(problem.prompt, str) else problem.messages[: asked + 1]
    return replace(problem, prompt=prompt, solution=None, reply=None)
