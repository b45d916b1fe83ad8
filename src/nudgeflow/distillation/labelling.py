"""Decides which of a teacher's answers are kept, and makes model-labelled rows of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.settings import Settings
from nudgeflow.data.layouts.general import read_gold
from nudgeflow.data.layouts.golds import Task, as_structure, infer_grader
from nudgeflow.data.records import UnusableRowError
from nudgeflow.evaluation.outside import Answer
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import ROUNDING, Grader, GraderOutageError, graders_of
from nudgeflow.rewards.labels import index_of, label_key
from nudgeflow.rewards.matching import FENCE, after_thinking, unwrappings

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
    if answer.truncated:
        return "cut at distil.reasoning_tokens" if answer.withheld else "cut at evaluation.max_new_tokens"
    return "refused" if answer.withheld else None if _target(answer) else "empty"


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
                checked.append((row, taught))
            else:
                by_dataset[row.dataset].append(replace(taught, model_labelled="gold"))
        targets = [Answer(taught.solution or "") for _, taught in checked]
        rewards = rewards_of([row for row, _ in checked], targets, self._grader)
        kept = [taught for (_, taught), reward in zip(checked, rewards, strict=True) if reward >= self._least]
        self.left_out += Counter({"wrong": len(checked) - len(kept)})
        kept += [row for name, own in by_dataset.items() for row in self._with_golds(name, own)]
        return {row.id: row for row in kept}

    def describe_left_out(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.left_out.items())

    def _with_golds(self, dataset: str, rows: Sequence[Problem]) -> list[Problem]:
        task = self._task(dataset, [_unfenced(row.solution or "") for row in rows])
        if task.grader == "chrf":
            return [replace(row, grader=task.grader) for row in rows]
        formed = list(filter(None, (_in_form(row, task) for row in rows)))
        if task.grader == "json" and formed and can_be_checked(formed[0], self._settings.rewards):
            bare = [replace(row, answer=None, solution=None) for row in formed]  # so that only a schema can fail them
            grades = self._grader.grade(bare, [row.solution or "" for row in formed])
            formed = [row for row, grade in zip(formed, grades, strict=True) if grade.verdict != "wrong"]
        self.left_out += Counter({"not in the task's form": len(rows) - len(formed)})
        return formed

    def _task(self, dataset: str, texts: list[str]) -> Task:
        """Unless the dataset names its own, that of the labelled rows if they have labels, or else of the answers."""
        named = self._settings.data.source(dataset).grader
        # Prompts alone are given `chrf` when they are added, for want of any answer to go by.
        if named == "chrf" and all(row.dataset != dataset for row in self._labelled):
            named = None
        for grader in ("choice", "labels"):
            has_labels = self._labelled and all(row.grader == grader and not row.lettered for row in self._labelled)
            if has_labels and named in (None, grader):
                return Task.of(grader, [row.answer for row in self._labelled])
        grader_of_answers = named or infer_grader(texts)
        if grader_of_answers == "choice":
            texts = [list(unwrappings(text))[-1] for text in texts]
        counts = Counter(map(label_key, texts))
        recurring = [text for text in texts if counts[label_key(text)] >= LEAST_ROWS_A_LABEL]
        return Task.of("chrf" if grader_of_answers == "exact" and not named else grader_of_answers, recurring)


def _unfenced(text: str) -> str:
    return fenced[2].strip() if (fenced := FENCE.fullmatch(text)) and "```" not in fenced[2] else text


def _in_form(row: Problem, task: Task) -> Problem | None:
    """With the bare label, JSON or query as its gold and its target. None if the answer is no such thing."""
    text = _unfenced(row.solution or "")
    try:
        gold, target = read_gold(index_of(task.labels).find(text) if task.grader == "choice" else text, task)
    except UnusableRowError:
        return None
    if (task.grader == "json" and as_structure(gold) is None) or (task.grader == "labels" and {*gold} - {*task.labels}):
        return None
    return replace(row, answer=gold, solution=target, grader=task.grader, choices=task.labels)
