"""The `chrf` grader, for free text: how much of its wording a response shares with the reference."""

from sacrebleu.metrics.chrf import CHRF

from nudgeflow.config.model import cell_text
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, as_grade
from nudgeflow.rewards.calls import find_calls, grade_calls
from nudgeflow.rewards.matching import after_thinking, text_key

# Precision counts as much as recall. With the usual beta of 2, rambling costs little: see benchmarks/free_text.
METRIC = CHRF(beta=1)


def grade_chrf(problem: Problem, response: str) -> Grade:
    reference, reply = after_thinking(cell_text(problem.reference)), after_thinking(response)
    if problem.reply and (calls := problem.reply.get("tool_calls")):
        return grade_calls([call["function"] for call in calls], find_calls(reply))
    if not reference:
        return Grade.excuse("unusable", "no reference")
    if problem.tools and find_calls(reply) and not find_calls(reference):
        return Grade.of("wrong", "it calls a tool, where the reference replies")
    score = METRIC.sentence_score(text_key(reply, ignore_case=False), [text_key(reference, ignore_case=False)])
    return as_grade(score.score / 100)
