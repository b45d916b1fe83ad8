"""Layouts whose gold is a final answer."""

import re
from typing import Any

from nudgeflow.data.layouts.cells import as_text
from nudgeflow.data.layouts.golds import shape_of
from nudgeflow.data.layouts.messages import is_more_than_text
from nudgeflow.data.layouts.problems import make_problem, prompt_and_reply, prompt_and_turn
from nudgeflow.data.records import Record, UnusableRowError
from nudgeflow.problem import Problem

CALCULATOR_MARK = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")
BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
BRACE = re.compile(r"\\.|[{}]")
STATED_ANSWER = re.compile(r"answer\W{0,4}(?:is|:)", re.IGNORECASE)
THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:VALUE|REF|NUM|DIV/0)!)")
SPREADSHEET_DAMAGE = re.compile(rf"\d\d?-{MONTH}|{MONTH}-\d\d|{SPREADSHEET_ERROR.pattern}")
MAX_ANSWER_CHARACTERS = 1000


def parse_gsm8k(record: Record) -> Problem:
    problem = parse_problem_answer(record)
    if len((problem.answer or "").split()) > 1 and not has_final_line(record):
        raise UnusableRowError("no answer", "end the solution with a line `#### <answer>`, as the other rows do")
    return problem


def parse_problem_answer(record: Record) -> Problem:
    prompt, solution = prompt_and_reply(record)
    answer = _answer_cell(record)
    marked = marked_answer(answer)
    if marked is not None:
        has_steps = not answer.lstrip("$ ").startswith(("####", "\\boxed"))
        answer, solution = marked, solution or (answer if has_steps else "")
    return _math_problem(record, prompt, answer or marked_answer(solution) or "", solution)


def parse_math(record: Record) -> Problem:
    prompt, solution = prompt_and_reply(record)
    answer = marked_answer(solution)
    if answer is None and is_bare_answer(solution):  # TRL keeps a bare gold in `solution`
        answer = solution
    return _math_problem(record, prompt, answer or "", solution)


def has_maths_gold(record: Record) -> bool:
    """A row with no gold, or with one that a spreadsheet spoilt, counts as well: it is reported alike."""
    cell = record.get("answer")
    if cell == "" or not isinstance(cell, str | bool | dict | list) or shape_of(cell) == "math":
        return True
    is_marked = isinstance(cell, str) and (SPREADSHEET_DAMAGE.fullmatch(cell) or "\\boxed" in cell)
    return shape_of(cell) == "text" and bool(is_marked or has_marked_reply(record))


def has_final_line(record: Record) -> bool:
    cell = record.get("answer")
    return isinstance(cell, str) and _final_line(cell.rstrip()) is not None


def has_marked_reply(record: Record) -> bool:
    try:
        return marked_answer(prompt_and_reply(record)[1]) is not None
    except UnusableRowError:
        return False


def marked_answer(text: str) -> str | None:
    """What follows a closing `####`, or else the content of the last box. None where the text has neither."""
    line = _final_line(text)
    if line is None:
        return _last_box(text)
    answer = _last_box(line) or line
    return answer.replace(",", "") if "," in answer and THOUSANDS.fullmatch(answer) else answer


def _final_line(text: str) -> str | None:
    """GSM8K ends in `#### 18`, and its model solutions in `A: 18`."""
    steps, _, last = text.rpartition("\n")
    if "####" in last:
        return last.rpartition("####")[2].strip()
    return last[2:].strip() if steps and last.startswith("A:") else None


def _last_box(text: str) -> str | None:
    start = max((box.end() for box in BOX.finditer(text)), default=None) if "box" in text else None
    if start is None:
        return None
    if not text.startswith("{", start):  # `\boxed 2`
        return re.split(r"[$\s]", text[start:], maxsplit=1)[0].rstrip(".")
    depth = 0
    for brace in BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip()
    return ""


def is_bare_answer(text: str) -> bool:
    return "\n" not in text and len(re.findall(r"(?<![\\\w])[^\W\d]{2,}", text)) < 2 and text.count("=") < 2


def _answer_cell(record: Record) -> str:
    cell = record.get("answer")
    return as_text(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell, "answer")


def _math_problem(record: Record, prompt: Any, answer: str, solution: str) -> Problem:
    if not answer:
        raise UnusableRowError("no answer", r"fill in the answer, or end the solution with `#### …` or \boxed{…}")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise UnusableRowError("answer too long", "give the final answer alone, or put it after `####`")
    if SPREADSHEET_DAMAGE.fullmatch(answer):
        remedy = f"a spreadsheet turned the answer into {answer}; format the column as Text and type it again"
        raise UnusableRowError("changed by a spreadsheet", remedy)
    response = _as_response(solution, answer) if solution not in ("", answer) else None
    turn = prompt_and_turn(record)[1] if response else None
    reply = {**turn, "content": response} if turn and is_more_than_text(turn) else None
    return make_problem(record, prompt, "math", answer=answer, solution=response, reply=reply)


def _as_response(solution: str, answer: str) -> str:
    """A solution whose last line gives its answer. One that states another answer keeps it, for validation to see."""
    solution = CALCULATOR_MARK.sub("", solution)
    steps, _, last = solution.rpartition("\n")
    if steps and last.startswith("A:"):
        return f"{steps}\n#### {last[2:].strip()}"
    if "####" in last or "\\boxed" in last or STATED_ANSWER.search(last):
        return solution
    return f"{solution}\nThe final answer is $\\boxed{{{_last_box(solution) or answer.strip('$')}}}$."
