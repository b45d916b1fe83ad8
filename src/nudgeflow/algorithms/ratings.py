"""Turns rated and corrected answers into samples, whose probabilities are those of serving: within the form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from nudgeflow.algorithms.imitation import fits, reply_sample
from nudgeflow.config.forms import Form
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.models.sample import Author, Sample
from nudgeflow.problem import Message, Problem
from nudgeflow.rewards.labels import label_key
from nudgeflow.sampling.grammars import Matchers, allowed_tokens, can_hold, with_grammars


@dataclass(frozen=True)
class Rated:
    """What was said of one answer to the problem. A labelled row is a correction with no answer."""

    problem: Problem
    answer: Message | None = None
    score: float = 1.0
    correction: Message | None = None
    is_whole: bool = True

    @classmethod
    def labelled(cls, problem: Problem) -> "Rated":
        return cls(problem, correction=problem.taught_turn)


class LeftOutError(Exception):
    """Its text ends the sentence "They are left out, as"."""


class RatedSamples:
    def __init__(self, chat: Chat, width: int, form: Form | None, max_prompt_tokens: int, max_new_tokens: int) -> None:
        """`width` is that of the model's logits."""
        self._chat, self._max_prompt_tokens, self._max_new_tokens = chat, max_prompt_tokens, max_new_tokens
        self._form = with_grammars(form, chat) if form and can_hold(chat) else None
        self._matchers = Matchers(chat.tokenizer, width, chat.stop_ids) if self._form else None
        self._labels = {label_key(label): label for label in (form.choices if form else ())}

    def sample(self, rated: Rated) -> Sample:
        """Its advantages are its score. A correction is trained on from its first change. Raises `LeftOutError`."""
        if (turn := rated.correction or rated.answer) is None:
            raise LeftOutError("the model had abstained, so their scores are of no answer")
        sample = self._reply(rated.problem, turn, is_whole=bool(rated.correction) or rated.is_whole)
        start = sample.trained[0]
        if start > self._max_prompt_tokens or not fits(sample, self._chat):
            raise LeftOutError("their prompts are longer than data.max_prompt_tokens, or than the model's context")
        if not self._is_in_form(rated, sample):
            raise LeftOutError("they are not in the form that the labelled rows teach, such as one of their labels")
        if rated.correction and rated.answer:
            kept = shared_length(sample.tokens, self._reply(rated.problem, rated.answer, rated.is_whole).tokens)
            start = kept if kept < len(sample.tokens) else start  # with no change, it confirms the whole answer
        trained = range(start, len(sample.tokens))
        author, score = (Author.CORRECTOR, 1.0) if rated.correction else (Author.POLICY, rated.score)
        return Sample(sample.tokens, trained, [author] * len(trained), advantages_T=torch.full([len(trained)], score))

    def _is_in_form(self, rated: Rated, sample: Sample) -> bool:
        if (grammar := self._grammar(rated)) is None or self._matchers is None:
            return True
        matcher, (*opening, last) = self._matchers.start(grammar), sample.tokens[sample.trained[0] :]
        return matcher.try_consume_tokens(opening) == len(opening) and bool(allowed_tokens(matcher)[last])

    def held(self, rated: Rated, sample: Sample) -> Sample:
        """With the tokens that its form allows at each place. These take room, so a step makes only its own."""
        if (grammar := self._grammar(rated)) is None or self._matchers is None:
            return sample
        [prompt] = self._chat.prompts_of([rated.problem])
        matcher, masks = self._matchers.start(grammar, sample.tokens[len(prompt) : sample.trained[0]]), []
        for position in sample.trained:
            masks.append(np.packbits(allowed_tokens(matcher)))
            matcher.consume_token(sample.tokens[position])
        # The end of a label is often the only way on. It is certain, and would cost time for no gradient.
        while len(masks) > 1 and np.count_nonzero(np.unpackbits(masks[-1])) == 1:
            masks.pop()
        trained, scores_T = sample.trained[: len(masks)], sample.advantages_T[: len(masks)]
        shorter = Sample(sample.tokens[: trained[-1] + 1], trained, sample.authors[: len(masks)], advantages_T=scores_T)
        return replace(shorter, allowed_TV=np.stack(masks))

    def mismatched(self, rows: Sequence[Rated]) -> list[Sample]:
        """Each prompt with its neighbour's answer, from which KTO estimates how far the model has moved."""
        samples = []
        for row, neighbour in zip(rows, [*rows[1:], *rows[:1]], strict=True):
            try:
                swapped = replace(neighbour, problem=row.problem)
                samples.append(self.held(swapped, self.sample(swapped)))
            except LeftOutError:
                continue
        return samples

    def _grammar(self, rated: Rated) -> str | None:
        return self._form.grammar(rated.problem.messages) if self._form and not rated.problem.tools else None

    def _reply(self, problem: Problem, turn: Message, is_whole: bool) -> Sample:
        turn = turn.copy()
        turn["content"] = self._labels.get(label_key(turn["content"]), turn["content"]) if is_whole else turn["content"]
        try:
            sample = reply_sample(self._chat, problem.messages, turn, problem)
        except InputError as error:
            raise LeftOutError("the chat template cannot write them") from error
        # An answer that was cut did not choose to stop there.
        trained = sample.trained[: min(self._max_new_tokens, max(len(sample) - (not is_whole), 1))]
        return Sample(sample.tokens[: trained[-1] + 1], trained)
