"""Gets a teacher's answers within a budget, and keeps each as it arrives, so that none is paid for twice."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path

from nudgeflow.config.settings import Settings
from nudgeflow.distillation.teachers import Messages, Teacher
from nudgeflow.evaluation.hosted import messages_for
from nudgeflow.evaluation.outside import Answer
from nudgeflow.problem import Problem
from nudgeflow.system.files import digest_value, flush

BATCH_ROWS = 256
TEMPLATE_TOKENS = 200  # what the teacher's chat template may add
UNANSWERED = ""  # the key of a journal's entry that has only a cost


class TeacherAnswers:
    """Each run appends to a journal of its own, and reads those beside it. Its own says what its retries have spent."""

    def __init__(self, teacher: Teacher, identity: object, settings: Settings, journal: Path) -> None:
        """`identity` tells this teacher from others."""
        assert settings.distil
        self._teacher, self._identity, self._journal, self._distil = teacher, identity, journal, settings.distil
        self._limit = settings.evaluation.max_new_tokens + (self._distil.reasoning_tokens if self._distil.url else 0)
        self._retries = settings.rewards.retries
        instructions = self._distil.system_prompt or settings.model.system_prompt
        self._asked_as = settings.model.model_copy(update={"system_prompt": instructions})
        with journal.open("a+b") as file:
            file.truncate(journal.read_bytes().rfind(b"\n") + 1)  # a kill may have torn its last line
        self._known: dict[str, tuple[int, Answer]] = {}  # each with its limit on length
        for key, limit, answer in (entry for path in sorted(journal.parent.glob("*.jsonl")) for entry in _read(path)):
            if limit >= self._known.get(key, (0,))[0]:
                self._known[key] = limit, answer
        self.spent = sum(answer.tokens for *_, answer in _read(journal))

    def of(self, problems: Sequence[Problem], progress: Callable[[int, int], None]) -> list[Answer | None]:
        """None for those that the budget does not reach. The first are asked first."""
        waiting = list(self._unanswered(problems).items())
        total, done, timeouts = len(waiting), 0, Counter[str]()
        while batch := self._affordable(waiting[:BATCH_ROWS]):
            with self._journal.open("a", encoding="utf-8") as journal:
                for index, answer in self._teacher.answers([each for _, each in batch]):
                    key, messages = batch[index]
                    if answer is None:  # the endpoint may have gone on, and charged for it
                        timeouts[key] += 1
                        key, answer = UNANSWERED, Answer("", tokens=_most_tokens(messages) + self._limit)
                    written = self._limit if answer.truncated else len(answer.text.encode())
                    answer = answer._replace(tokens=answer.tokens or _most_tokens(messages) + written)
                    print(json.dumps([key, self._limit, *answer]), file=journal, flush=True)
                    self._known[key], self.spent = (self._limit, answer), self.spent + answer.tokens
                    progress(done := done + (key != UNANSWERED), total)
            flush(self._journal)
            if max(timeouts.values(), default=0) > self._retries:
                raise ConnectionError(f"{self._distil.url} keeps taking longer than distil.timeout_seconds")
            waiting[: len(batch)] = [(key, messages) for key, messages in batch if not self._cached(key)]
        return [self._cached(self._key(self._messages(problem))) for problem in problems]

    def count_unanswered(self, problems: Sequence[Problem]) -> int:
        return len(self._unanswered(problems))

    def _unanswered(self, problems: Sequence[Problem]) -> dict[str, Messages]:
        asked = {self._key(messages): messages for messages in map(self._messages, problems)}
        return {key: messages for key, messages in asked.items() if not self._cached(key)}

    def _cached(self, key: str) -> Answer | None:
        """An answer that was cut is asked for again once there is more room."""
        limit, answer = self._known.get(key, (0, None))
        return None if answer is None or (answer.truncated and limit < self._limit) else answer

    def _affordable(self, waiting: list[tuple[str, Messages]]) -> list[tuple[str, Messages]]:
        """As many as fit in the budget even at their dearest. An endpoint that thinks may be asked a second time."""
        tries = 2 if self._distil.url else 1
        costs = accumulate(tries * (_most_tokens(messages) + self._limit) for _, messages in waiting)
        return waiting[: len(list(takewhile(lambda cost: self.spent + cost <= self._distil.budget_tokens, costs)))]

    def _messages(self, problem: Problem) -> Messages:
        """The teacher's instructions also go before a row's own system prompt."""
        first, *others = messages = messages_for(problem, self._asked_as)
        if (instructions := self._distil.system_prompt) and first["content"] != instructions:
            return [first | {"content": f"{instructions}\n\n{first['content']}"}, *others]
        return messages

    def _key(self, messages: Messages) -> str:
        return digest_value([self._identity, messages])[:32]


def _most_tokens(messages: Messages) -> int:
    """No text has more tokens than bytes."""
    return TEMPLATE_TOKENS + len(json.dumps(messages, ensure_ascii=False).encode())


def _read(journal: Path) -> Iterator[tuple[str, int, Answer]]:
    for line in journal.read_bytes().split(b"\n")[:-1]:
        key, limit, *answer = json.loads(line)
        yield key, limit, Answer(*answer)
