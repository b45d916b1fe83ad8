"""A policy and judges whose every word is known in advance."""

import itertools

from nudgeflow.config.training import Phase
from nudgeflow.envs import graded_answers
from nudgeflow.explore.collector import Collector
from nudgeflow.explore.judges import Verdict
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling import Completion
from nudgeflow.sampling.engines import BatchSampler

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


def play(exploration, engine, problems, step, rng, correct=(False,)):
    """One step's groups. The episodes get the verdicts in turn, and again from the start."""
    verdicts = itertools.cycle(correct)

    class Grader:
        def grade(self, problems, responses):
            return [Grade.of("correct" if next(verdicts) else "wrong") for _ in responses]

    sampler, limit = BatchSampler(engine), exploration.phase.max_new_tokens
    sampler.version = step
    collector = Collector(sampler, graded_answers(Grader()), engine.chat, limit, 1.0, "grade")
    return collector.collect(exploration.plan(problems, step, rng))


def segments(episode, chat):
    return [(segment["source"], segment["text"]) for segment in episode.describe(chat)["segments"]]
