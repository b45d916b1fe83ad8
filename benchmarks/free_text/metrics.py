"""The candidates: each scores a response against a reference, from 0 to 1, with no judge."""

import re
from collections import Counter
from collections.abc import Callable

from sacrebleu.metrics.chrf import CHRF

from nudgeflow.config.rewards import GraderOptions
from nudgeflow.problem import Problem
from nudgeflow.rewards.chrf import grade_chrf
from nudgeflow.rewards.matching import grade_exact

Metric = Callable[[str, str], float]  # of (response, reference)


def ours(response: str, reference: str) -> float:
    return grade_chrf(Problem("", "", answer=reference), response).reward or 0.0


def exact(response: str, reference: str) -> float:
    return grade_exact(Problem("", "", answer=reference), response, GraderOptions()).reward or 0.0


def chrf(**options: int) -> Metric:
    metric = CHRF(**options)
    return lambda response, reference: metric.sentence_score(response, [reference]).score / 100


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def token_f1(response: str, reference: str) -> float:
    given, wanted = Counter(words(response)), Counter(words(reference))
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def rouge_l(response: str, reference: str) -> float:
    given, wanted = words(response), words(reference)
    longest = [0] * (len(wanted) + 1)  # common subsequence, by the length of the reference's prefix
    for word in given:
        before = longest.copy()
        for at, other in enumerate(wanted):
            longest[at + 1] = before[at] + 1 if word == other else max(longest[at], before[at + 1])
    return 2 * longest[-1] / max(len(given) + len(wanted), 1)


OURS = "chrF, beta 1 (ours)"
METRICS: dict[str, Metric] = {
    OURS: ours,
    "chrF, beta 2": chrf(beta=2),
    "chrF++, beta 1": chrf(beta=1, word_order=2),
    "ROUGE-L": rouge_l,
    "token F1": token_f1,
    "exact": exact,
}
