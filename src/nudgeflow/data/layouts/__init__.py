"""The layouts: each makes a problem of a row whose cells stand under the names of their roles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from nudgeflow.config.data import LayoutName, Source
from nudgeflow.data.layouts import choices, code, dialogue, general, maths, pairs
from nudgeflow.data.layouts.cells import first_cell, unpack
from nudgeflow.data.layouts.golds import Task
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem

PEEKED_ROWS = 100
Parse = Callable[[Record], Problem]


@dataclass(frozen=True, eq=False)
class Layout:
    """A known form of row, such as GSM8K's."""

    name: LayoutName
    needs: set[str]  # the roles, and the columns of its own, that such a row has
    parse: Callable[..., Problem]
    recognises: Callable[[Record], Any] = lambda record: True  # tells apart layouts with the same needs

    def fits(self, record: Record) -> bool:
        return self.needs <= record.keys()

    def golds(self, records: Iterable[Record]) -> Iterator[Any]:
        """What tells the kind of task, in the layouts that leave it open."""
        for record in records:
            with suppress(UnusableRowError):
                yield record.get("answer") if self.name == "general" else self.parse(record).solution

    def parser(self, source: Source, records: Iterable[Record]) -> Parse:
        """`records` are all of the dataset's rows, which are read only if they tell its labels."""
        if self.name == "multiple-choice":
            return partial(self.parse, naming=source.option_naming or "letter")
        if self.name == "general":
            return partial(self.parse, task=Task.of(source.grader or "exact", self.golds(records)))
        if self.name in ("alpaca", "chat"):
            rows = iter(records)
            first = list(islice(rows, PEEKED_ROWS))
            if not any(map(self._has_target, first)):  # prompts alone, which only a judge can grade
                return self.parse
            task = Task.of(source.grader or "chrf", self.golds(chain(first, rows)))
            return lambda record: dialogue.with_gold(self.parse(record), task)
        return self.parse

    def _has_target(self, record: Record) -> bool:
        try:
            return bool(self.parse(record).has_target)
        except UnusableRowError:
            return False


def _parse_verl(record: Record) -> Problem:
    reward_model, extra = unpack(record.get("reward_model")), unpack(record.get("extra_info"))
    if not isinstance(reward_model, dict):
        raise UnusableRowError("no answer", "give `reward_model` as {ground_truth: …}")
    gold, extra = reward_model.get("ground_truth"), extra if isinstance(extra, dict) else {}
    # extra_info repeats the raw question and answer, which must not displace the prompt and the gold.
    flat = extra | record | {"answer": gold}
    if _holds_tests(gold) or str(record.get("ability")).lower() in ("code", "coding"):
        return code.parse_deepcoder(flat | {"tests": gold})
    if reward_model.get("style") == "model":
        return dialogue.parse_chat(flat)
    if maths.has_final_line({"answer": (worked := first_cell(extra, ("answer", "ground_truth")))}):
        flat["solution"] = worked
    return maths.parse_problem_answer(flat)


def _holds_tests(gold: object) -> bool:
    return isinstance(gold, dict) or (isinstance(gold, str) and gold.lstrip().startswith(('{"', '[{"')))


# The layouts of published datasets, which are known by columns of their own.
PUBLISHED = (
    Layout("verl", {"prompt", "reward_model"}, _parse_verl),
    Layout("humaneval", {"prompt", "entry_point", "test"}, code.parse_humaneval),
    Layout("mbpp", {"prompt", "test_list"}, code.parse_mbpp),
    Layout("livecodebench", {"question_content", "public_test_cases"}, code.parse_livecodebench),
    Layout("apps", {"prompt", "input_output"}, code.parse_apps),
    Layout("deepcoder", {"prompt", "tests"}, code.parse_deepcoder),
    Layout("hh-rlhf", {"chosen", "rejected"}, pairs.parse_hh_rlhf, pairs.is_transcript),
    Layout("preference", {"chosen", "rejected"}, pairs.parse_preference),
)
WITH_GOLDS = (
    Layout("multiple-choice", {"prompt", "choices", "answer"}, choices.parse_multiple_choice, choices.namings),
    Layout("gsm8k", {"prompt", "answer"}, maths.parse_gsm8k, maths.has_final_line),
    Layout("problem-answer", {"prompt", "answer"}, maths.parse_problem_answer, maths.has_maths_gold),
    Layout("general", {"prompt", "answer"}, general.parse_general),
)
WITH_REPLIES = (
    Layout("alpaca", {"prompt", "solution"}, dialogue.parse_alpaca),
    Layout("math", {"prompt"}, maths.parse_math),
    Layout("chat", {"prompt"}, dialogue.parse_chat),
)
LAYOUTS = {layout.name: layout for layout in (*PUBLISHED, *WITH_GOLDS, *WITH_REPLIES)}  # in order of precedence


def first_recognising(layouts: Iterable[Layout], record: Record) -> Layout | None:
    return next((layout for layout in layouts if layout.fits(record) and layout.recognises(record)), None)


def first_fitting(names: Sequence[LayoutName], record: Record) -> Layout:
    """Or else the first, which will report what the row lacks."""
    return next((LAYOUTS[name] for name in names if LAYOUTS[name].fits(record)), LAYOUTS[names[0]])
