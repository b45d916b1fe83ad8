"""MInTRL's episodes: the policy writes a chunk; a judge keeps it, or cuts at the first bad step and corrects it."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nudgeflow.config.parts import InterventionExplore, Plugin
from nudgeflow.config.training import Phase
from nudgeflow.errors import InputError
from nudgeflow.explore.collector import Continue, PlannedEpisode
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.episode import Group, Review, Turn, graded
from nudgeflow.explore.exploration import Exploration
from nudgeflow.explore.judges import Case, Judge, Verdict
from nudgeflow.explore.judges.language_model import LanguageModelJudge
from nudgeflow.explore.judges.reference import ReferenceJudge
from nudgeflow.explore.judges.teacher import TeacherJudge
from nudgeflow.explore.metrics import rescue_metrics
from nudgeflow.explore.steps import first_word, step_ends
from nudgeflow.models.chat import Chat
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.models.sample import Author
from nudgeflow.problem import Problem
from nudgeflow.sampling import Completion, Engine
from nudgeflow.system.batching import Batched
from nudgeflow.system.plugins import load_plugin

ACCEPTED_PREFIXES = "accepted_prefixes.json"
SHORTEST_PIECE, PIECES = 6, 8  # a piece has that many tokens, or that fraction of those before it


def custom_judge(settings: Plugin, context: PhaseContext) -> Judge:
    try:
        judge: Judge = load_plugin(settings.path)(**settings.options)
    except TypeError as error:
        raise InputError(f"The judge {settings.path} must be a class that takes its options: {error}.") from error
    if not callable(getattr(judge, "review", None)):
        raise InputError(f"The judge {settings.path} has no `review(cases)` method. Add one that returns Verdicts.")
    return judge


JUDGES: dict[str, Callable[[Any, PhaseContext], Judge]] = {
    "reference": ReferenceJudge.build,
    "teacher": TeacherJudge.build,
    "llm": LanguageModelJudge.build,
    "self": LanguageModelJudge.build,
    "custom": custom_judge,
}


class Intervention(Exploration):
    def __init__(self, phase: Phase, chat: Chat, settings: InterventionExplore, judge: Judge) -> None:
        super().__init__(phase)
        self.chat, self.settings, self.judge = chat, settings, judge
        self.state = {"review_rate": 1.0, "accepted": {}}
        self._review = Batched(self._review_all, key=lambda case: case.key)  # the episodes of a group often agree
        self._text = cache(chat.text)
        self._by_token = isinstance(judge, TeacherJudge)  # its correction repeats the policy's own, up to one token

    @classmethod
    def build(cls, context: PhaseContext, engine: Engine) -> Exploration:
        settings = context.phase.explore
        assert isinstance(settings, InterventionExplore)
        return cls(context.phase, context.chat, settings, JUDGES[settings.judge.kind](settings.judge, context))

    def plan(self, problems: Sequence[Problem], step: int, rng: np.random.Generator) -> list[list[PlannedEpisode]]:
        def planned(problem: Problem, assisted: bool) -> PlannedEpisode:
            reviewed = assisted and rng.random() < self.state["review_rate"]
            act = partial(self._act_reviewed, problem) if reviewed else self._act_unreviewed
            return PlannedEpisode(problem, act, assisted)

        if self.settings.only_failed:
            return super().plan(problems, step, rng)
        size = self.phase.group_size
        controls = size - self.settings.mixed_count(size)
        return [[planned(problem, member >= controls) for member in range(size)] for problem in problems]

    def follow_up(self, groups: Sequence[Group], rng: np.random.Generator) -> dict[int, list[Turn]]:
        chosen = {}
        for place, group in enumerate(groups if self.settings.only_failed else ()):
            if not graded([group]) or any(each.correct for each in group) or rng.random() >= self.state["review_rate"]:
                continue
            distinct = {each.turns[0].tokens: each.turns[0] for each in group if each.earned is not None}
            chosen[place] = list(distinct.values())[: self.settings.mixed_count(len(group))]
        return chosen

    def retry(self, problem: Problem, failed: Turn) -> PlannedEpisode:
        """The failed response is reviewed as it stands, which saves sampling another."""

        async def act(blank: Turn, write: Continue) -> Turn:
            draft = blank.extend(Completion(list(failed.tokens), list(failed.logprobs), failed.finished))
            return await self._act_reviewed(problem, draft, write)

        return PlannedEpisode(problem, act, assisted=True)

    def end_step(self) -> None:
        self._text.cache_clear()
        if isinstance(self.judge, TeacherJudge):
            self.judge.forget()

    async def _act_reviewed(self, problem: Problem, turn: Turn, write: Continue) -> Turn:
        settled, reviews = 0, list[Review]()  # `settled` tokens were accepted, or written by the judge
        for chunk in itertools.count(1):
            if (not turn.room and chunk > 1) or len(reviews) == self.settings.reviews:  # a draft arrives whole
                break
            end, review = len(turn.tokens) + self.settings.chunk_tokens, None
            while True:
                turn = await write(turn, self._piece(turn, end))
                turn, settled, found = await self._review_new_steps(problem, turn, settled, chunk)
                review = found or review
                if not turn.room or len(turn.tokens) >= end or (found and found.accepted is not None):
                    break
            reviews += [review] if review else []
        return replace(await self._finish(turn, write), reviews=tuple(reviews))

    async def _review_new_steps(
        self, problem: Problem, turn: Turn, settled: int, chunk: int
    ) -> tuple[Turn, int, Review | None]:
        """The turn after the verdict, and its settled tokens. There is no review while no new step is complete."""
        bounds = sorted({0, settled, *step_ends(turn.tokens, self.chat, self.settings.step, complete=not turn.room)})
        if bounds[-1] == settled:
            return turn, settled, None
        steps = tuple(self._text(turn.tokens[start:end]) for start, end in itertools.pairwise(bounds))
        verdict = await self._review(Case(problem, steps, bounds.index(settled), complete=not turn.room))
        if verdict.bad_step is None or not bounds.index(settled) <= verdict.bad_step < len(steps):
            return turn, bounds[-1], Review(chunk, unparsable=not verdict.parsed or verdict.bad_step is not None)
        start = bounds[verdict.bad_step]
        return *self._correct(turn, start, verdict.correction), Review(chunk, accepted=turn.tokens[:start])

    async def _act_unreviewed(self, turn: Turn, write: Continue) -> Turn:
        """Also writes in chunks, so that it shares batches with the reviewed episodes and does not hold them up."""
        for _ in range(0 if self._by_token else self.settings.reviews):
            turn = await write(turn, self.settings.chunk_tokens)
        return await self._finish(turn, write)

    async def _finish(self, turn: Turn, write: Continue) -> Turn:
        while turn.room:
            turn = await write(turn, self._piece(turn, turn.limit))
        return turn

    def _piece(self, turn: Turn, end: int) -> int:
        """How many tokens to write before the judge next looks, in a chunk that ends at `end`.

        A judge that goes by tokens gives the same verdict on a chunk's beginning, and then little is written in vain.
        """
        rest = end - len(turn.tokens)
        return min(rest, max(SHORTEST_PIECE, len(turn.tokens) // PIECES)) if self._by_token else rest

    def _correct(self, turn: Turn, start: int, text: str) -> tuple[Turn, int]:
        """The turn with the step at `start` corrected, and how many of its tokens are then settled."""
        whole = self.chat.continuation(text)
        kept = shared_length(turn.tokens[start:], whole) if self.settings.minimal or self._by_token else 0
        written = first_word(whole[kept:], self.chat) if self.settings.minimal and not self._by_token else whole[kept:]
        written = written[: self.settings.correction_tokens]
        corrected = turn.cut(start + kept).insert(written, Author.CORRECTOR)
        # A line that the policy has to finish is reviewed as one, so that no later cut falls in its middle.
        ends_its_line = text.endswith("\n") and kept + len(written) == len(whole)
        return corrected, len(corrected.tokens) if ends_its_line else start

    def _review_all(self, cases: list[Case]) -> list[Verdict]:
        verdicts = self.judge.review(cases)
        if (usable := sum(isinstance(each, Verdict) for each in verdicts)) != len(cases):
            raise InputError(f"The judge gave {usable} Verdicts for {len(cases)} cases. Return one for each.")
        return verdicts

    def observe(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        reviews = [
            (each.problem, review)
            for group in groups
            for each in group
            for turn in each.turns
            for review in turn.reviews
        ]
        for problem, review in sorted(reviews, key=lambda pair: pair[1].chunk):  # so a problem keeps its latest
            if review.accepted:
                self.state["accepted"][problem.id] = list(review.accepted)
        usable = graded(groups)
        authors = Counter(
            author for group in usable for each in group for turn in each.turns for author in turn.authors
        )
        share, rate = authors[Author.CORRECTOR] / authors.total(), self.state["review_rate"]
        low, high = self.settings.share_band
        if self.settings.control_share and not low <= share <= high:
            # The share is about proportional to the rate. The square root damps the noise of one batch.
            change = np.clip(((low + high) / 2 / max(share, 1e-9)) ** 0.5, 0.5, 1.5)
            self.state["review_rate"] = float(np.clip(rate * change, 0.01, 1))
        return rescue_metrics(usable) | {
            "reviews": len(reviews),
            "interventions": sum(review.accepted is not None for _, review in reviews),
            "unparsable_verdicts": sum(review.unparsable for _, review in reviews),
            "intervention_share": share,
            "review_rate": rate,
        }

    def save_output(self, output: Path) -> None:
        (output / ACCEPTED_PREFIXES).write_text(json.dumps(self.state["accepted"], sort_keys=True))
