"""The `exact` and `regex` graders."""

import re
import unicodedata

from nudgeflow.config.prompt_template import cell_text
from nudgeflow.config.rewards import GraderOptions
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.replies import after_thinking, announced, last_fenced, unwrappings
from nudgeflow.rewards.sql_golds import gold_queries, query_key

SHOWN = 200  # characters of an answer, in a grade's detail


def text_key(text: str, ignore_case: bool) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return text.casefold() if ignore_case else text


def grade_exact(problem: Problem, response: str, options: GraderOptions) -> Grade:
    if not (gold := cell_text(problem.reference)):
        return Grade.excuse("unusable", "no gold answer")
    reply = after_thinking(response)
    if problem.grader == "sql":
        is_right = query_key(last_fenced(reply, "sql") or reply) in map(query_key, gold_queries(gold))
    else:
        offers = [*unwrappings(reply), *unwrappings(announced(reply) or reply)]
        is_right = text_key(gold, options.ignore_case) in {text_key(offer, options.ignore_case) for offer in offers}
    return Grade.of("correct" if is_right else "wrong", reply[:SHOWN])


def grade_regex(problem: Problem, response: str, options: GraderOptions) -> Grade:
    """For the pool, as a pattern can take without end."""
    gold, reply = cell_text(problem.reference), after_thinking(response)
    try:
        pattern = re.compile(options.pattern or gold, re.IGNORECASE if options.ignore_case else 0)
    except re.error as error:
        return Grade.excuse("unusable", f"the gold is no regular expression ({error})")
    compares = bool(options.pattern and pattern.groups)
    if not gold and (compares or not options.pattern):
        return Grade.excuse("unusable", "no gold answer")
    found = [pattern.fullmatch(reply)] if pattern.fullmatch(reply) else list(pattern.finditer(reply))
    if not (matches := [match for match in found if match and not _splits_a_word(match)]):
        return Grade.of("wrong", "the pattern is not found")
    if not compares:
        return Grade.of("correct", matches[-1][0][:SHOWN])
    given = next(filter(None, matches[-1].groups()), "")
    is_right = text_key(given, options.ignore_case) == text_key(gold, options.ignore_case)
    return Grade.of("correct" if is_right else "wrong", given[:SHOWN])


def _splits_a_word(match: re.Match[str]) -> bool:
    r"""So that `\d{3}` is not found in 12345, nor `a*` in everything."""
    ends = (match.string[max(at - 1, 0) : at + 1] for at in match.span())
    return not match[0] or any(re.fullmatch(r"\w\w", pair, re.ASCII) for pair in ends)
