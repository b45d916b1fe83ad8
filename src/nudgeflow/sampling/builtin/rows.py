"""A response in progress, and the tokens that its grammar lets it write next."""

from collections.abc import Sequence

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from nudgeflow.models.network import tempered
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.builtin.choice import draw_uniforms, pick, read_back
from nudgeflow.sampling.grammars import allowed_tokens

MATCHED_TOKENS = 3


class Row:
    def __init__(self, request: Request, stop_ids: frozenset[int], matcher: LLMatcher | None = None) -> None:
        self.request, self.stop_ids, self.completion = request, stop_ids, Completion()
        self._uniforms, self._matcher = draw_uniforms(request), matcher
        self.allowed = allowed_tokens(matcher) if matcher else None

    @property
    def is_over(self) -> bool:
        return self.completion.finished or len(self.completion.tokens) >= self.request.max_tokens

    @property
    def draw(self) -> float:
        """The uniform number for its next token."""
        return float(self._uniforms[len(self.completion.tokens)])

    def add(self, token: int, logprob: float) -> int:
        self.completion.add(token, logprob, self.stop_ids)
        if self._matcher and not self.is_over:
            self._matcher.consume_token(token)
            self.allowed = allowed_tokens(self._matcher)
        return token

    def add_forced(self) -> list[int]:
        """Writes on while only one token is allowed. Those are certain, so they need no pass of the model."""
        forced = []
        while self.allowed is not None and not self.is_over and np.count_nonzero(self.allowed) == 1:
            forced.append(self.add(int(self.allowed.argmax()), 0.0))
        return forced

    def draft(self, most: int) -> list[int]:
        """A guess at its next tokens: what followed its last few where they last stood, in its prompt or itself."""
        written = self.completion.tokens
        text = np.array([*self.request.context, *written])
        places = np.flatnonzero(text[:-1] == text[-1])
        for back in range(1, min(MATCHED_TOKENS, len(text))):
            if not (closer := places[(places >= back) & (text[places - back] == text[-1 - back])]).size:
                break
            places = closer
        room = min(most, self.request.max_tokens - len(written) - 1)
        return text[places[-1] + 1 :][:room].tolist() if written and places.size else []


def choose(
    logits_NV: Tensor, nodes: list[int], rows: Sequence[Row], temperature: float
) -> tuple[list[int], list[float]]:
    """Each row's next token, and its log-probability among those that are allowed."""
    logits_NV, nodes = _masked(logits_NV, nodes, rows)
    logprobs_NV = tempered(logits_NV, temperature)
    return read_back(logprobs_NV, nodes, pick(logprobs_NV, nodes, draws(rows, temperature)))


def draws(rows: Sequence[Row], temperature: float) -> list[float] | None:
    return [row.draw for row in rows] if temperature else None


def _masked(logits_NV: Tensor, nodes: list[int], rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
    """The logits without the tokens that are not allowed, and each row's index there."""
    if all(row.allowed is None for row in rows):
        return logits_NV, nodes
    allowed_RV = np.ones((len(rows), logits_NV.shape[1]), dtype=bool)
    for own_V, row in zip(allowed_RV, rows, strict=True):
        if row.allowed is not None:
            own_V[:] = row.allowed[: len(own_V)]
    forbidden_RV = torch.from_numpy(~allowed_RV).to(logits_NV.device)
    return logits_NV[nodes].masked_fill_(forbidden_RV, -torch.inf), list(range(len(rows)))
