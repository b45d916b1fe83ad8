"""A teacher that answers prompts: a model on this machine, or one behind a URL."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Protocol, cast

import httpx

from nudgeflow.config.settings import Settings
from nudgeflow.evaluation.hosted import HostedModel
from nudgeflow.evaluation.outside import Answer
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import model_at
from nudgeflow.problem import Message
from nudgeflow.sampling import Request, Response
from nudgeflow.sampling.offline import EngineKeeper, OfflineEngine

Messages = list[dict[str, Any]]


class Teacher(Protocol):
    def answers(self, asked: Sequence[Messages]) -> Iterator[tuple[int, Answer | None]]:
        """Each with its index, as soon as it is there. An error comes after every answer that was paid for.

        None stands for a request that timed out. Those that were yet to be sent then are left out.
        """
        ...

    def close(self) -> None: ...


def open_teacher(settings: Settings) -> Teacher:
    return HostedTeacher(settings) if settings.distil and settings.distil.url else LocalTeacher(settings)


class HostedTeacher:
    def __init__(self, settings: Settings) -> None:
        distil = settings.distil
        assert distil and distil.url
        self._distil, self._model = distil, HostedModel(distil.url, distil.model, distil, settings, "distil")

    def answers(self, asked: Sequence[Messages]) -> Iterator[tuple[int, Answer | None]]:
        errors, timed_out = list[Exception](), list[int]()

        def ask(index: int) -> list[tuple[int, Answer | None]]:
            try:
                return [] if errors or timed_out else [(index, self._model.ask(asked[index], resends=False))]
            except httpx.ReadTimeout:
                timed_out.append(index)
                return [(index, None)]
            except Exception as error:
                errors.append(error)
                return []

        threads = ThreadPoolExecutor(self._distil.concurrency)
        try:
            for each in as_completed([threads.submit(ask, index) for index in range(len(asked))]):
                yield from each.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if errors and isinstance(errors[0], httpx.HTTPError):
            raise ConnectionError(f"{self._distil.url} does not answer ({errors[0]!r}). Its earlier answers are kept")
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._model.close()


class LocalTeacher:
    """Greedy. It is loaded only if something is asked."""

    def __init__(self, settings: Settings) -> None:
        assert settings.distil
        self._settings, self._model = settings, model_at(settings.model, settings.distil.model)
        # Its thinking would be removed, and would use up the room for the answer.
        self._chat = Chat(self._model.model_copy(update={"template_options": {"enable_thinking": False}}))
        self._keeper = EngineKeeper()

    def answers(self, asked: Sequence[Messages]) -> Iterator[tuple[int, Answer]]:
        chat, limit, requests = self._chat, self._settings.evaluation.max_new_tokens, {}
        for index, prompt in enumerate(chat.prompts(cast(list[list[Message]], asked))):
            if len(prompt) < (chat.context_length or len(prompt) + 1):
                requests[index] = Request(prompt, chat.room(len(prompt), limit), 0)
            else:
                yield index, Answer("", withheld="the prompt is longer than the teacher's context")
        engine = OfflineEngine(self._model, self._settings.compute, chat.stop_ids, keeper=self._keeper)
        for (index, request), done in zip(requests.items(), engine.generate(list(requests.values()), 0), strict=True):
            response = Response.of(chat, request.prompt, done.tokens, done.finished)
            is_cut = response.truncated or response.unfinished_thinking
            yield index, Answer(response.text, is_cut, tokens=len(request.prompt) + len(done.tokens))

    def close(self) -> None:
        self._keeper.close()
