"""Graders that fail on one model's answers, truncation, and partial credit.

In each hazard the two models truly earn the same, so every promotion is false. The answers take the product's own way
from grades to the verdict.
"""

from collections.abc import Callable

import numpy as np

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.gate import Evidence, Pair, Trial, decide, error_share, pair_results
from nudgeflow.evaluation.scores import score_models
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade, as_grade, forfeit, settle
from nudgeflow.rewards.metric import MEAN_REWARD
from nudgeflow.sampling import Response

SIZE = 500
PROBLEMS = [Problem(str(row), "") for row in range(SIZE)]
# An answer's text says what its grader does.
GRADES = {
    "raises": Grade.of("error"),
    "none": as_grade(None),
    "stalls": Grade.excuse("timeout", ""),
    **{str(tenths): as_grade(tenths / 10) for tenths in range(11)},
}
RIGHT, WRONG, CUT = "10", "0", "cut"  # a cut answer would be right, had it ended
Answers = tuple[np.ndarray, np.ndarray]  # the champion's and the candidate's


def equals(rng: np.random.Generator) -> Answers:
    """Both solve 60%, and they disagree on 20%."""
    chance = rng.choice([0, 0.5, 1], SIZE, p=[0.2, 0.4, 0.4])
    champion, candidate = np.where(rng.random((2, SIZE)) < chance, RIGHT, WRONG)
    return champion, candidate


def striking(model: int, answer: str, share: float, outcome: str) -> Callable[[np.random.Generator], Answers]:
    def draw(rng: np.random.Generator) -> Answers:
        both = list(equals(rng))
        both[model] = np.where((both[model] == answer) & (rng.random(SIZE) < share), outcome, both[model])
        return both[0], both[1]

    return draw


def all_or_nothing(rng: np.random.Generator) -> Answers:
    return rng.choice(["4", "6", "8"], SIZE), rng.choice([WRONG, RIGHT], SIZE, p=[0.4, 0.6])


def rare_disasters(rng: np.random.Generator) -> Answers:
    return np.full(SIZE, "9"), rng.choice([WRONG, RIGHT], SIZE, p=[0.1, 0.9])


HAZARDS = {
    "the grader raises on a tenth of the candidate's wrong answers": striking(1, WRONG, 0.1, "raises"),
    "it returns None for half of them": striking(1, WRONG, 0.5, "none"),
    "it stalls on a tenth of them": striking(1, WRONG, 0.1, "stalls"),
    "it stalls on a twentieth of the champion's right answers": striking(0, RIGHT, 0.05, "stalls"),
    "half of the candidate's failures are truncated, but look right": striking(1, WRONG, 0.5, CUT),
    "partial credit: steady marks against all or nothing": all_or_nothing,
    "partial credit: a little ahead on most, and 0 on a tenth": rare_disasters,
}


def passes(rows: Pair) -> bool:
    """As the first model that tries, which has the largest share of the error budget."""
    settings = GateSettings()
    return decide(settings, Trial(rows), Evidence(error=error_share(settings.confidence, 1))).outcome == "better"


def is_promoted(answers: Answers) -> bool:
    grades = {}
    for model, texts in zip(("champion", "final"), answers, strict=True):
        responses = [Response(RIGHT if text == CUT else text, 1, text == CUT) for text in texts.tolist()]
        grades[model] = [forfeit(each, MEAN_REWARD.truncated) or settle(GRADES[each.text]) for each in responses]
    results = score_models(MEAN_REWARD, PROBLEMS, grades, "champion")
    return passes(pair_results(results["final"], results["champion"]))


def is_promoted_naively(answers: Answers) -> bool:
    """The control: leave out what was not graded, grade what was cut, and count only full marks."""
    champion, candidate = (
        {
            str(row): float(text in (RIGHT, CUT))
            for row, text in enumerate(texts.tolist())
            if text.isdigit() or text == CUT
        }
        for texts in answers
    )
    return passes({"candidate": candidate, "incumbent": champion})


def false_promotions(rng: np.random.Generator, trials: int) -> dict[str, dict[str, float]]:
    rates = {}
    for name, draw in HAZARDS.items():
        duels = (draw(rng) for _ in range(trials))
        gate, naive = np.mean([(is_promoted(duel), is_promoted_naively(duel)) for duel in duels], axis=0).tolist()
        rates[name] = {"gate": gate, "naive": naive}
    return rates
