"""A policy and judges whose every word is known in advance."""

import itertools

from nudgeflow.config.training import Phase
from nudgeflow.explore.judges import Verdict
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Completion

SUM = Problem("sum", "What is 2 + 3 + 4?", answer="9", solution="2+3=5\n5+4=9\n#### 9")
WRONG = "2+3=5\n5+4=8\n#### 8"


def phase(method, **settings):
    return Phase.model_validate({"method": method, "steps": 10, "group_size": 2, "max_new_tokens": 60} | settings)


class ScriptedEngine:
    """Continues the first script that begins with the response so far, and stops at once if none does."""

    def __init__(self, chat, *scripts):
        self.chat, self.scripts, self.batches = chat, [chat.response(script) for script in scripts], []

    def generate(self, requests, temperature):
        self.batches += [list(requests)] if requests else []
        return [self._complete(request) for request in requests]

    def _complete(self, request):
        done = len(request.prefix)
        rest = next((each[done:] for each in self.scripts if each[:done] == request.prefix), (self.chat.end_of_turn,))
        tokens = list(rest[: request.max_tokens])
        return Completion(tokens, [-1.0] * len(tokens), finished=tokens[-1] == self.chat.end_of_turn)


class ScriptedJudge:
    def __init__(self, decide=lambda case: Verdict()):
        self.decide, self.batches = decide, []

    def review(self, cases):
        self.batches.append(list(cases))
        return [self.decide(case) for case in cases]


class ScriptedModel:
    """A judge's chat model: one reply when asked for a verdict, and another for a correction."""

    def __init__(self, verdict, correction=""):
        self.verdict, self.correction, self.questions = verdict, correction, []

    def ask(self, questions, max_tokens):
        self.questions += [question.text for question in questions]
        return [self.verdict if "KEEP" in question.text else self.correction for question in questions]


def grade(groups, *correct):
    """Gives the verdicts to the rollouts in turn, and again from the start."""
    for rollout, right in zip(itertools.chain(*groups), itertools.cycle(correct)):
        rollout.grade = Grade.of("correct" if right else "wrong")
    return groups


def segments(rollout, chat):
    [[rollout]] = grade([[rollout]], False)
    return [(segment["source"], segment["text"]) for segment in rollout.describe(chat)["segments"]]
