"""How many tokens the rows' prompts and answers have. An answer is a row's solution, or else its gold."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from nudgeflow.data.survey import LONGEST_ROWS, answer_text, prompt_bytes
from nudgeflow.models.chat import Chat
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.problem import Problem


def answer_lengths(problems: Iterable[Problem], chat: Chat) -> Counter[int]:
    """How many rows have an answer of each length, with its stop token."""
    lengths = Counter[int]()
    for text, rows in Counter(filter(None, map(answer_text, problems))).items():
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
    longest = heapq.nlargest(LONGEST_ROWS, problems, key=prompt_bytes)
    return max(map(len, chat.prompts_of(longest)), default=0)


def longest_answer(problems: Iterable[Problem], chat: Chat) -> int:
    longest = heapq.nlargest(LONGEST_ROWS, problems, key=lambda row: len(answer_text(row).encode()))
    return max(answer_lengths(longest, chat), default=0)
