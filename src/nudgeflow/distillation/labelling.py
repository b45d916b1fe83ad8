"""Decides which of a teacher's answers are kept, and makes model-labelled rows of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.layouts.dialogue import with_gold
from nudgeflow.data.layouts.golds import Task, as_structure, infer_reply_grader
from nudgeflow.evaluation.outside import Answer
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import ROUNDING, Grader, GraderOutageError, graders_of
from nudgeflow.rewards.labels import label_key
from nudgeflow.rewards.matching import after_thinking

COMPARE_WITH_A_GOLD = {"math", "code", "exact", "choice", "labels", "chrf", "json", "sql"}
LEAST_ROWS_A_LABEL = 3  # a rarer answer is taken for a slip, and not for a class


def can_be_checked(row: Problem, rewards: RewardSettings) -> bool:
    """By a gold, by tests, or by a grader that needs neither. A reward model's numbers have no pass mark."""
    names = {entry.grader for entry in graders_of(rewards, row)}
    has_gold = row.reference is not None or row.reply or row.tests
    return "reward-model" not in names and bool(has_gold or names.isdisjoint(COMPARE_WITH_A_GOLD))


def can_be_scored(row: Problem, rewards: RewardSettings) -> bool:
    by_reward_model = any(entry.grader == "reward-model" for entry in graders_of(rewards, row))
    return bool(rewards.reward_model) if by_reward_model else can_be_checked(row, rewards)


def rewards_of(rows: Sequence[Problem], answers: Sequence[Answer], grader: Grader) -> list[float]:
    usable = [index for index, answer in enumerate(answers) if not fault_of(answer)]
    grades = grader.grade([rows[index] for index in usable], [answers[index].text for index in usable])
    if outages := [grade for grade in grades if grade.is_outage]:
        raise GraderOutageError(f"An answer of the teacher could not be graded: {outages[0].detail}")
    earned = {index: grade.reward or 0.0 for index, grade in zip(usable, grades, strict=True)}
    return [earned.get(index, 0.0) for index in range(len(rows))]


def fault_of(answer: Answer) -> str | None:
    if answer.withheld:
        return "refused"
    return "cut at evaluation.max_new_tokens" if answer.truncated else None if _target(answer) else "empty"


def _target(answer: Answer) -> str:
    """Without the teacher's thinking, for which the student has no room."""
    return after_thinking(answer.text).strip()


class Labeller:
    """`left_out` counts the answers that are not kept, by reason."""

    def __init__(self, settings: Settings, grader: Grader, labelled: Sequence[Problem]) -> None:
        """`labelled` are the training rows that have targets of their own."""
        assert settings.distil
        self._settings, self._grader, self._least = settings, grader, settings.distil.min_reward - ROUNDING
        self._labelled, self.left_out = labelled, Counter[str]()

    def label(self, rows: Sequence[Problem], answers: Sequence[Answer]) -> dict[str, Problem]:
        """The rows whose answers are kept, by id."""
        self.left_out.update(filter(None, map(fault_of, answers)))
        checked, by_dataset = [], defaultdict(list)
        for row, answer in (pair for pair in zip(rows, answers, strict=True) if not fault_of(pair[1])):
            taught = replace(row, solution=_target(answer), model_labelled="solution")
            if can_be_checked(row, self._settings.rewards):
                checked.append((row, Answer(_target(answer)), taught))
            else:
                by_dataset[row.dataset].append(replace(taught, model_labelled="gold"))
        rewards = rewards_of([each[0] for each in checked], [each[1] for each in checked], self._grader)
        kept = [taught for (*_, taught), reward in zip(checked, rewards, strict=True) if reward >= self._least]
        self.left_out += Counter({"wrong": len(checked) - len(kept)})
        kept += [row for name, own in by_dataset.items() for row in self._with_golds(name, own)]
        return {row.id: row for row in kept}

    def _with_golds(self, dataset: str, rows: Sequence[Problem]) -> Iterator[Problem]:
        task = self._task(dataset, [row.solution or "" for row in rows])
        for row in (with_gold(each, task) for each in rows):
            labels = {"choice": [row.answer], "labels": row.answer}.get(task.grader) or []
            has_form = as_structure(row.answer) is not None if task.grader == "json" else row.answer is not None
            if task.grader == "chrf" or (has_form and set(labels) <= set(task.labels)):
                yield replace(row, solution=row.answer) if task.grader == "choice" else row
            else:
                self.left_out["not in the form of the others"] += 1

    def _task(self, dataset: str, texts: list[str]) -> Task:
        """That of the labelled rows, if they all have the same labels. Otherwise the teacher's answers show it."""
        for grader in ("choice", "labels"):
            if self._labelled and all(row.grader == grader and not row.lettered for row in self._labelled):
                return Task.of(grader, [row.answer for row in self._labelled])
        counts = Counter(map(label_key, texts))
        recurring = [text for text in texts if counts[label_key(text)] >= LEAST_ROWS_A_LABEL]
        named = self._settings.data.source(dataset).grader
        # Prompts alone are given `chrf` when they are added, for want of any answer to go by.
        is_open = named == "chrf" and all(row.dataset != dataset for row in self._labelled)
        return Task.of(named if named and not is_open else infer_reply_grader(texts), recurring)
