"""How many tokens the rows' prompts and answers have. An answer is a row's solution, or else its gold."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from nudgeflow.models.chat import Chat
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.problem import Problem

LONGEST_ROWS = 1000  # by their bytes. The row with the most tokens is taken to be among them


def answer_lengths(problems: Iterable[Problem], chat: Chat) -> Counter[int]:
    """How many rows have an answer of each length, with its stop token."""
    lengths = Counter[int]()
    for text, rows in Counter(filter(None, map(_answer, problems))).items():
        lengths[len(chat.response(text))] += rows
    return lengths


def mean_lengths(problems: Sequence[Problem], chat: Chat) -> dict[str, float]:
    """The start that all prompts share is left out, as a batch computes it only once."""
    prompts, answers = chat.prompts_of(problems), answer_lengths(problems, chat)
    return {
        "prompt": fmean(map(len, prompts)) - shared_length(min(prompts), max(prompts)) if prompts else 0,
        "answer": fmean(answers.elements()) if answers else 0,
    }


def longest_prompt(problems: Iterable[Problem], chat: Chat) -> int:
    longest = heapq.nlargest(LONGEST_ROWS, problems, key=lambda row: len(f"{row.prompt}{row.tools}".encode()))
    return max(map(len, chat.prompts_of(longest)), default=0)


def longest_answer(problems: Iterable[Problem], chat: Chat) -> int:
    longest = heapq.nlargest(LONGEST_ROWS, problems, key=lambda row: len(_answer(row).encode()))
    return max(answer_lengths(longest, chat), default=0)


def _answer(problem: Problem) -> str:
    if reply := problem.reply:
        calls = json.dumps([call["function"] for call in reply["tool_calls"]]) if "tool_calls" in reply else ""
        return reply.get("reasoning_content", "") + reply["content"] + calls
    return problem.solution or problem.gold_text
