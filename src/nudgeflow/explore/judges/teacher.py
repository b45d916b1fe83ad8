"""The `teacher` judge: one forward pass finds the first token that a stronger model would not have written."""

import math
from collections.abc import Sequence
from typing import Self

import torch

from nudgeflow.config.parts import TeacherJudgeSettings
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.steps import states_answer
from nudgeflow.models.chat import Chat
from nudgeflow.models.network import tempered
from nudgeflow.models.prefix_tree import split_by_budget
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Scorer

TOKEN_BUDGET = 4096


class TeacherJudge:
    def __init__(self, scorer: Scorer, chat: Chat, min_ratio: float) -> None:
        self.scorer, self.chat, self.margin = scorer, chat, math.log(min_ratio)

    @classmethod
    def build(cls, settings: TeacherJudgeSettings, context: PhaseContext) -> Self:
        # Whole on each rank, as each reviews its own episodes when they are ready.
        scorer = Scorer.frozen(context.teacher, context.hardware)
        task = context.base.model_dump(include={"system_prompt", "prompt_template"})
        return cls(scorer, Chat(context.teacher.model_copy(update=task)), settings.min_ratio)

    @torch.no_grad()
    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        prompts = self.chat.prompts_of([case.problem for case in cases])
        steps = [[self.chat.continuation(step) for step in case.steps] for case in cases]
        samples = [Sample.of(prompt, sum(own, ())) for prompt, own in zip(prompts, steps, strict=True)]
        limit = self.chat.context_length or math.inf
        verdicts = [Verdict(parsed=len(sample.tokens) <= limit) for sample in samples]
        readable = [index for index, sample in enumerate(samples) if len(sample) and verdicts[index].parsed]
        network = self.scorer.network
        for batch in split_by_budget(
            [samples[index] for index in readable],
            TOKEN_BUDGET,
            shared=network.takes_trees,
            alone_above=network.length_threshold,
        ):
            indices = [readable[each] for each in batch]
            logprobs_S, _, features_SH = self.scorer([samples[index] for index in indices], 1.0, features=True)
            lengths = [len(samples[index]) for index in indices]
            for index, *scores in zip(indices, logprobs_S.split(lengths), features_SH.split(lengths), strict=True):
                verdicts[index] = self._verdict(cases[index], steps[index], *scores)
        return verdicts

    def _verdict(
        self, case: Case, steps: Sequence[Sequence[int]], logprobs_T: torch.Tensor, features_TH: torch.Tensor
    ) -> Verdict:
        places = [(step, offset) for step, tokens in enumerate(steps) for offset in range(len(tokens))]
        # The best token's probability is at most 1, so only these can be far below it.
        for position in (logprobs_T < self.margin).nonzero().flatten().tolist():
            step, offset = places[position]
            if step < case.first_new:
                continue
            with self.scorer.hardware.autocast():
                best = tempered(self.scorer.network.head(features_TH[position]), 1).max(0)
            if logprobs_T[position] < best.values + self.margin:
                correction = self.chat.text([*steps[step][:offset], int(best.indices)])
                gives_answer = case.problem.kind == "math" and offset and states_answer(correction)
                return Verdict(step, "" if gives_answer else correction.rstrip("\N{REPLACEMENT CHARACTER}"))
        return Verdict()
