"""The layouts that are detected, in order of precedence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from nudgeflow.config.data import LayoutName
from nudgeflow.data.layouts import choices, code, dialogue, general, maths, pairs
from nudgeflow.data.layouts.cells import ANSWER_COLUMNS, PROMPT_COLUMNS, TEXT_COLUMNS, first_cell, unpack
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem


@dataclass(frozen=True)
class Layout:
    """A known set of columns, such as GSM8K's, and the function that makes a problem of such a row."""

    name: LayoutName
    columns: Sequence[Sequence[str]]  # a row has one column of each group
    parse: Callable[[Record], Problem]
    recognises: Callable[[Record], bool] = lambda record: True  # tells apart layouts with the same columns
    # From all of a dataset's rows, a `parse` that knows what one row cannot tell, such as the set of labels.
    parser_for: Callable[[Iterable[Record]], Callable[[Record], Problem]] | None = None

    def fits(self, record: Record) -> bool:
        return all(not record.keys().isdisjoint(group) for group in self.columns)


def _parse_verl(record: Record) -> Problem:
    reward_model, extra = unpack(record.get("reward_model")), unpack(record.get("extra_info"))
    if not isinstance(reward_model, dict):
        raise UnusableRowError("no answer", "give `reward_model` as {ground_truth: …}")
    gold = reward_model.get("ground_truth")
    # extra_info repeats the raw question and answer, which must not displace the prompt and the gold.
    flat = (extra if isinstance(extra, dict) else {}) | record | {"answer": gold}
    if _holds_tests(gold) or str(record.get("ability")).lower() in ("code", "coding"):
        return code.parse_deepcoder(flat | {"tests": gold})
    if reward_model.get("style") == "model":
        return dialogue.parse_chat(flat)
    if isinstance(extra, dict) and maths.has_final_line(extra):
        flat["solution"] = first_cell(extra, ANSWER_COLUMNS)
    return maths.parse_problem_answer(flat)


def _holds_tests(gold: object) -> bool:
    return isinstance(gold, dict) or (isinstance(gold, str) and gold.lstrip().startswith(('{"', '[{"')))


def _has_worked_solution(record: Record) -> bool:
    return "solution" in record or maths.has_marked_reply(record)


def _is_instruction(record: Record) -> bool:
    return "instruction" in record and record.keys().isdisjoint(("messages", "conversations"))


def _dialogue(
    name: LayoutName, columns: Sequence[Sequence[str]], parse: dialogue.Parse, recognises: Callable[[Record], bool]
) -> Layout:
    return Layout(name, columns, parse, recognises, partial(dialogue.with_checkable_replies, parse))


CHAT_COLUMNS = ("prompt", "messages", "conversations")
LAYOUTS = (
    Layout("verl", [["prompt"], ["reward_model"]], _parse_verl),
    Layout("humaneval", [["prompt"], ["entry_point"], ["test"]], code.parse_humaneval),
    Layout("mbpp", [PROMPT_COLUMNS, ["test_list"]], code.parse_mbpp),
    Layout("livecodebench", [["question_content"], ["public_test_cases"]], code.parse_livecodebench),
    Layout("apps", [PROMPT_COLUMNS, ["input_output"]], code.parse_apps),
    Layout("deepcoder", [PROMPT_COLUMNS, ["tests"]], code.parse_deepcoder),
    Layout("hh-rlhf", [["chosen"], ["rejected"]], pairs.parse_hh_rlhf, pairs.is_transcript),
    Layout("preference", [["chosen"], ["rejected"]], pairs.parse_preference),
    Layout(
        "multiple-choice",
        [PROMPT_COLUMNS, choices.GOLD_COLUMNS],
        choices.parse_multiple_choice,
        choices.recognises,
        choices.parser_for,
    ),
    Layout("gsm8k", [PROMPT_COLUMNS, ANSWER_COLUMNS], maths.parse_gsm8k, maths.has_final_line),
    Layout("problem-answer", [PROMPT_COLUMNS, ANSWER_COLUMNS], maths.parse_problem_answer, maths.has_maths_gold),
    Layout(
        "general",
        [PROMPT_COLUMNS, [*general.GOLD_COLUMNS, "solution"]],
        general.parse_general,
        general.recognises,
        general.parser_for,
    ),
    Layout("math", [PROMPT_COLUMNS, ["solution", "completion", "messages"]], maths.parse_math, _has_worked_solution),
    _dialogue("alpaca", [PROMPT_COLUMNS, ["output", "response"]], dialogue.parse_alpaca, _is_instruction),
    _dialogue("chat", [CHAT_COLUMNS], dialogue.parse_chat, lambda record: True),
)
KNOWN_COLUMNS = frozenset(column for layout in LAYOUTS for group in layout.columns for column in group).union(
    TEXT_COLUMNS
)


def detect(record: Record) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.fits(record) and layout.recognises(record)), None)


def layout_named(name: LayoutName) -> Layout:
    return next(layout for layout in LAYOUTS if layout.name == name)
