"""Speaks to a vLLM server: its completions API in token ids, and its control routes."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import httpx
import tenacity

from nudgeflow.sampling.base import Completion, Request
from nudgeflow.system.errors import InputError

CONCURRENCY = 512  # each request holds a socket, and 1,024 open files is a common limit
COLDEST, HOTTEST = 0.01, 2  # vLLM silently raises a lower temperature, and refuses a higher one
# All spelled out, or the server would fill them in from the model's generation_config.json.
PLAIN_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
PLAIN_SAMPLING |= {"frequency_penalty": 0, "ignore_eos": True}
IDS_AND_LOGPROBS = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
REMEDIES = {
    400: "If the text is too long, raise the server's --max-model-len or compute.engine.memory_share.",
    401: "Export the server's key as VLLM_API_KEY.",
    404: "Check compute.engine.url, and start the server with VLLM_SERVER_DEV_MODE=1.",
}


class VllmError(Exception):
    """The server died, or did not answer in time. The attempt fails, and may be retried."""


class VllmClient:
    def __init__(self, url: str, api_key: str, timeout: float, last_words: Callable[[], str] = str) -> None:
        """`last_words` is added to the message of a failure."""
        self.url, self.timeout, self.last_words = url.rstrip("/").removesuffix("/v1"), timeout, last_words
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
            # A kept connection could be closed by the server just as it is used again.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),  # no proxy reaches these
        )

    @classmethod
    def at(cls, url: str, timeout: float) -> "VllmClient":
        """For a server that someone else runs."""
        key = os.environ.get("VLLM_API_KEY", "").strip()  # one read from a file may end in a line break
        return cls(url, key, timeout)

    def is_ready(self) -> bool:
        """The second route needs the key, so a stranger on the same port is not taken for our server."""
        try:
            return all(self.http.get(route, timeout=5).is_success for route in ("/health", "/v1/models"))
        except httpx.HTTPError:
            return False

    def check_logprobs(self) -> None:
        """A token that is the only one allowed is certain, if the server reports what it samples from."""
        choice = self._completion({"prompt": [0], "max_tokens": 1, "temperature": 1, "allowed_token_ids": [1]})
        if abs(choice["logprobs"]["token_logprobs"][0]) > 1e-6:
            raise InputError(
                f"vLLM at {self.url} reports log-probabilities that ignore the sampling temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def generate(self, requests: Sequence[Request], temperature: float, stop_ids: frozenset[int]) -> list[Completion]:
        if temperature and not COLDEST <= temperature <= HOTTEST:
            raise InputError(f"vLLM cannot sample at temperature {temperature}. Use {COLDEST} to {HOTTEST}.")
        return self._watched(lambda request: self._complete(request, temperature, stop_ids), requests)

    def reload(self, folder: Path) -> None:
        """Take the weights in `folder`, and drop the keys and values that the old ones computed."""
        try:
            self._control("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except VllmError as error:
            if error.__cause__ or not self.is_ready():
                raise
            raise InputError(
                f"{error}\nvLLM cannot load the weights in {folder}. It must serve the model that is being trained, "
                "and be able to read compute.engine.weights_folder under the same path."
            ) from error
        # The reset is refused while any request runs, such as those that a failed attempt left.
        resetting = tenacity.Retrying(
            retry=tenacity.retry_if_not_result(bool),
            wait=tenacity.wait_fixed(0.2),
            stop=tenacity.stop_after_delay(self.timeout),
            retry_error_callback=lambda _: False,
        )
        if not resetting(lambda: self._control("/reset_prefix_cache").json()["success"]):
            raise self._failure("would not reset its prefix cache: something else is using it")

    def sleep(self) -> None:
        self._control("/sleep?level=1")  # level 2 would discard the weights, and a judge's are never sent again

    def wake(self) -> None:
        self._control("/wake_up")

    def close(self) -> None:
        self.http.close()

    def _complete(self, request: Request, temperature: float, stop_ids: frozenset[int]) -> Completion:
        choice = self._completion(
            {
                "prompt": [*request.prompt, *request.prefix],
                "max_tokens": request.max_tokens,
                "temperature": temperature,
                "seed": request.seed,
                "stop_token_ids": sorted(stop_ids),
            }
        )
        completion = Completion()
        for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
            completion.add(token, logprob, stop_ids)
        if not completion.finished and len(completion.tokens) < request.max_tokens:
            raise self._failure(
                f"ended a response after {len(completion.tokens)} of {request.max_tokens} tokens "
                f"({choice['finish_reason']}). If it was not interrupted, start it with --generation-config vllm"
            )
        return completion

    def _completion(self, body: dict[str, Any]) -> Any:
        return self._post("/v1/completions", PLAIN_SAMPLING | IDS_AND_LOGPROBS | body).json()["choices"][0]

    def _control(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return self._watched(lambda each: self._post(route, each), [body])[0]

    def _watched(self, call: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Concurrent calls, given up if the engine dies: vLLM may then leave them unanswered for ever."""
        results: list[Any] = []
        # Unlike an executor's threads, these are not waited for after a failure.
        with ThreadPool(max(1, min(len(items), CONCURRENCY))) as pool:
            pending = pool.imap(call, items)
            while len(results) < len(items):
                try:
                    results.append(pending.next(timeout=1))
                except multiprocessing.TimeoutError:
                    if self._is_dead():
                        raise self._failure("has died") from None
        return results

    def _is_dead(self) -> bool:
        try:
            return self.http.get("/health", timeout=5).is_server_error
        except httpx.HTTPError as error:
            return isinstance(error, httpx.ConnectError)  # a slow answer means only that it is busy

    def _post(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response = self.http.post(route, json=body)
        except httpx.TimeoutException as error:
            raise self._failure(f"did not answer {route} within {self.timeout:g} seconds") from error
        except httpx.HTTPError as error:
            raise self._failure(f"did not answer {route}: {error!r}") from error
        if response.is_success:
            return response
        refusal = f"answered {route} with {response.status_code}: {response.text[:500]}"
        if response.status_code in REMEDIES:
            raise InputError(f"vLLM at {self.url} {refusal}. {REMEDIES[response.status_code]}")
        raise self._failure(refusal)

    def _failure(self, what: str) -> VllmError:
        return VllmError(f"vLLM at {self.url} {what}.{self.last_words()}")
