"""The `teacher` judge: it finds the first token that a stronger model would not have written."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Self

import torch
from torch import Tensor

from nudgeflow.config.parts import TeacherJudgeSettings
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.steps import states_answer
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.sampling import Request
from nudgeflow.sampling.builtin.engine import BuiltinEngine

MOST_LOGITS = 2**25  # that are held at once


class TeacherJudge:
    """It keeps its cache from one review to the next, so it reads each token of a response once."""

    def __init__(self, engine: BuiltinEngine, chat: Chat, min_ratio: float) -> None:
        self.engine, self.chat, self.margin = engine, chat, math.log(min_ratio)
        self._prompts: dict[str, Tokens] = {}
        self._encode = cache(chat.continuation)

    @classmethod
    def build(cls, settings: TeacherJudgeSettings, context: PhaseContext) -> Self:
        # Whole on each rank, as each reviews its own episodes when they are ready.
        task = context.base.model_dump(include={"system_prompt", "prompt_template", "template_options"})
        chat = Chat(context.teacher.model_copy(update=task))
        return cls(BuiltinEngine(context.teacher, context.compute, chat.stop_ids), chat, settings.min_ratio)

    def forget(self) -> None:
        self.engine.release_memory()
        self._prompts.clear()
        self._encode.cache_clear()

    @torch.no_grad()
    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        unseen = {case.problem.id: case.problem for case in cases if case.problem.id not in self._prompts}
        self._prompts.update(zip(unseen, self.chat.prompts_of(list(unseen.values())), strict=True))
        verdicts, asked, counts = [], {}, dict[Request, int]()
        for index, case in enumerate(cases):
            prompt, steps = self._prompts[case.problem.id], list(map(self._encode, case.steps))
            response, new = sum(steps, ()), sum(steps[case.first_new :], ())
            verdicts.append(Verdict(parsed=len(prompt) + len(response) <= (self.chat.context_length or math.inf)))
            if new and verdicts[-1].parsed:
                request = Request(prompt, 1, 0, response[:-1])
                asked[index], counts[request] = (request, new), max(len(new), counts.get(request, 0))
        if unseen:  # the cache is laid out anew for these, and must then have a place for the earlier prompts too
            counts = {Request(prompt, 1, 0): 1 for prompt in self._prompts.values()} | counts
        if asked:
            features = self.engine.read(counts)
            features_SH = torch.cat([features[request][-len(new) :] for request, new in asked.values()])
            rather = list(self._rather(features_SH, [token for _, new in asked.values() for token in new]))
            for index, (_, new) in asked.items():
                verdicts[index], rather = self._verdict(cases[index], rather[: len(new)]), rather[len(new) :]
        return verdicts

    def _rather(self, features_SH: Tensor, tokens: Sequence[int]) -> Iterator[int | None]:
        """For each token that is far less likely than the teacher's best, that one."""
        network = self.engine.network
        size = MOST_LOGITS // network.config.vocab_size
        for features_CH, tokens_C in zip(features_SH.split(size), network.tensor(tokens).split(size), strict=True):
            logits_CV = network.head(features_CH)
            best = logits_CV.max(1)
            wrong_C = logits_CV.gather(1, tokens_C[:, None])[:, 0] < best.values + self.margin
            yield from (token if token >= 0 else None for token in best.indices.where(wrong_C, -1).tolist())

    def _verdict(self, case: Case, rather: Sequence[int | None]) -> Verdict:
        bests = iter(rather)
        for step in range(case.first_new, len(case.steps)):
            tokens = self._encode(case.steps[step])
            for offset in range(len(tokens)):
                if (best := next(bests)) is not None:
                    correction = self.chat.text([*tokens[:offset], best])
                    gives_answer = case.problem.kind == "math" and offset and states_answer(correction)
                    return Verdict(step, "" if gives_answer else correction.rstrip("\N{REPLACEMENT CHARACTER}"))
        return Verdict()
