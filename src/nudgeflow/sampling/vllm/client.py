"""Speaks to a vLLM server: its completions API in token ids, and its control routes."""

import asyncio
import json
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
import tenacity
from anyio.from_thread import start_blocking_portal

from nudgeflow.config.model import EngineSettings
from nudgeflow.errors import InputError
from nudgeflow.sampling.base import Completion, Request

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CONCURRENCY = 512  # each request holds a socket, and 1,024 open files is a common limit
LONGEST_LINE = 2**23  # the first event of a stream repeats the prompt
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2  # vLLM silently raises a lower temperature, and refuses a higher one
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
    """Calls to one server. httpx checks its health; aiohttp, which needs far less CPU, sends the work."""

    def __init__(self, url: str, api_key: str, timeout: float, log_tail: Callable[[], str] = str) -> None:
        """`log_tail` is added to the message of a failure."""
        self.url, self.timeout, self.log_tail = url.rstrip("/").removesuffix("/v1"), timeout, log_tail
        self.concurrency, self._next_check, self._last_reply = CONCURRENCY, 0.0, 0.0
        self._slots: tuple[object, asyncio.Semaphore] = None, asyncio.Semaphore()  # it belongs to one event loop
        self._adapter: dict[str, str] = {}
        address = httpx.URL(url)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key and not address.userinfo else {}
        self._proxy, self._tls = _proxy_for(address), httpx.create_ssl_context(trust_env=address.scheme == "https")
        self.http = httpx.Client(
            base_url=self.url,
            headers=self._headers,
            timeout=timeout,
            # A kept connection could be closed by the server just as it is used again.
            limits=httpx.Limits(max_keepalive_connections=0),
            proxy=self._proxy,
            verify=self._tls,
            trust_env=False,
        )

    @classmethod
    def at(cls, url: str, timeout: float) -> "VllmClient":
        """For a server that someone else runs."""
        key = os.environ.get("VLLM_API_KEY", "").strip()  # one read from a file may end in a line break
        return cls(url, key, timeout)

    def is_ready(self) -> bool:
        """The second route needs the key, so another program on the same port is not taken for our server."""
        try:
            return all(self.http.get(route, timeout=5).is_success for route in ("/health", "/v1/models"))
        except httpx.HTTPError:
            return False

    def check_logprobs(self) -> None:
        """A token that is the only one allowed is certain, if the server reports what it samples from."""
        body = {"prompt": [0], "max_tokens": 1, "temperature": 1, "allowed_token_ids": [1]}
        [choice] = wait_for_all([self._choice(body)])
        if abs(choice["logprobs"]["token_logprobs"][0]) > 1e-6:
            raise InputError(
                f"vLLM at {self.url} reports log-probabilities that ignore the sampling temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )

    def generate(self, requests: Sequence[Request], temperature: float, stop_ids: frozenset[int]) -> list[Completion]:
        return wait_for_all(self.sample(request, temperature, stop_ids) for request in requests)

    async def sample(
        self,
        request: Request,
        temperature: float,
        stop_ids: frozenset[int],
        on_progress: Callable[[Completion], None] | None = None,
    ) -> Completion:
        """With `on_progress`, vLLM streams, and that is given the completion so far as it grows."""
        if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
            allowed = f"{MIN_TEMPERATURE} to {MAX_TEMPERATURE}"
            raise InputError(f"vLLM cannot sample at temperature {temperature}. Use {allowed}.")
        body = {"prompt": request.context, "max_tokens": request.max_tokens, "seed": request.seed}
        if request.grammar:
            assert not request.prefix  # vLLM would apply the grammar from its start
            body |= {"structured_outputs": {"grammar": request.grammar}}
        body |= {"temperature": temperature, "stop_token_ids": sorted(stop_ids)}
        completion, reason = Completion(), None

        def take(choice: Any) -> None:
            nonlocal reason
            reason = choice.get("finish_reason")
            tokens = choice["token_ids"] or []  # the last event of a stream may have none
            for token, logprob in zip(tokens, choice["logprobs"]["token_logprobs"] if tokens else [], strict=True):
                completion.add(token, logprob, stop_ids)
            if on_progress:
                on_progress(completion.beginning())

        if on_progress:
            await self._stream(body, take)
        else:
            take(await self._choice(body))
        if not completion.finished and len(completion.tokens) < request.max_tokens:
            raise self._failure(
                f"ended a response after {len(completion.tokens)} of {request.max_tokens} tokens "
                f"({reason}). If it was not interrupted, start it with --generation-config vllm"
            )
        return completion

    def model_config(self) -> dict[str, Any]:
        """What vLLM knows of the model that it serves; nothing if it will not tell."""
        with suppress(httpx.HTTPError, KeyError, ValueError):
            return dict(self.http.get("/server_info?config_format=json").json()["vllm_config"]["model_config"])
        return {}

    def load_adapter(self, folder: Path) -> None:
        """Sample with this adapter from now on. Its name is new, so no cached prefix of the last one serves it."""
        self.control("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        if self._adapter:
            self.control("/v1/unload_lora_adapter", {"lora_name": self._adapter["model"]})
        self._adapter = {"model": folder.name}

    def reload(self, folder: Path) -> None:
        """Take the weights in `folder`, and drop the keys and values that the old ones computed."""
        try:
            self.control("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except VllmError as error:
            if error.__cause__ or not self.is_ready():
                raise
            raise InputError(
                f"{error}\nvLLM cannot load the weights in {folder}. It must serve the model that is being trained, "
                "and be able to read compute.engine.weights_folder under the same path."
            ) from error
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        # It is refused while any request runs, such as those that a failed attempt left.
        resetting = tenacity.Retrying(
            retry=tenacity.retry_if_not_result(bool),
            wait=tenacity.wait_fixed(0.2),
            stop=tenacity.stop_after_delay(self.timeout),
            retry_error_callback=lambda _: False,
        )
        if not resetting(lambda: json.loads(self.control("/reset_prefix_cache"))["success"]):
            raise self._failure("would not reset its prefix cache: something else is using it")

    def sleep(self, level: int = 1) -> None:
        """Level 1 moves the weights to the host's memory, and level 2 discards them."""
        self.control(f"/sleep?level={level}")

    def wake(self, part: str | None = None) -> None:
        """The `weights` or the `kv_cache`; by default both."""
        self.control(f"/wake_up?tags={part}" if part else "/wake_up")

    def control(self, route: str, body: dict[str, Any] | None = None) -> str:
        return wait_for_all([self._post_while_alive(route, body)])[0]

    def close(self) -> None:
        self.http.close()

    async def _choice(self, body: dict[str, Any]) -> Any:
        body = PLAIN_SAMPLING | IDS_AND_LOGPROBS | self._adapter | body
        return json.loads(await self._post_while_alive("/v1/completions", body))["choices"][0]

    async def _stream(self, body: dict[str, Any], on_choice: Callable[[Any], None]) -> None:
        def on_line(line: bytes) -> None:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise self._failure(f"broke off a response: {str(event['error'])[:500]}")
                on_choice(event["choices"][0])

        body = PLAIN_SAMPLING | IDS_AND_LOGPROBS | self._adapter | body | {"stream": True}
        await self._post_while_alive("/v1/completions", body, on_line)

    async def _post_while_alive(self, route: str, body: Any, on_line: Callable[[bytes], None] | None = None) -> str:
        """A post that is given up if the engine dies: vLLM may then leave it unanswered for ever.

        It may wait long in vLLM's own queue, so the timeout counts from the server's last reply to any request.
        """
        if (loop := asyncio.get_running_loop()) is not self._slots[0]:
            self._slots = loop, asyncio.Semaphore(self.concurrency)
        async with self._slots[1]:
            sent, reply = time.monotonic(), asyncio.create_task(self._post(route, body, on_line))
            try:
                while not (await asyncio.wait([reply], timeout=min(self.timeout, 1)))[0]:
                    if time.monotonic() > max(sent, self._last_reply) + self.timeout:
                        raise self._failure(f"did not answer {route} within {self.timeout:g} seconds")
                    if time.monotonic() > self._next_check:  # one health check a second serves all requests
                        self._next_check = time.monotonic() + 1
                        if await asyncio.to_thread(self.is_dead):
                            raise self._failure("has died")
                self._last_reply = time.monotonic()
                return reply.result()
            finally:
                reply.cancel()

    def is_dead(self) -> bool:
        try:
            return self.http.get("/health", timeout=5).is_server_error
        except httpx.HTTPError as error:
            return isinstance(error, httpx.ConnectError)  # a slow answer means only that it is busy

    async def _post(self, route: str, body: Any, on_line: Callable[[bytes], None] | None) -> str:
        try:
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(force_close=True, ssl=self._tls),
                    headers=self._headers,
                    proxy=self._proxy,
                    timeout=aiohttp.ClientTimeout(),
                    read_bufsize=LONGEST_LINE,
                ) as session,
                session.post(self.url + route, json=body, allow_redirects=False) as response,
            ):
                if on_line and response.status < 300:
                    async for line in response.content:
                        on_line(line)
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:  # not its repr, which holds the request's headers
            raise self._failure(f"did not answer {route}: {error}") from error
        if response.status < 300:
            return text
        refusal = f"answered {route} with {response.status}: {text[:500]}"
        if response.status in REMEDIES:
            raise InputError(f"vLLM at {self.url} {refusal}. {REMEDIES[response.status]}")
        raise self._failure(refusal)

    def _failure(self, what: str) -> VllmError:
        return VllmError(f"vLLM at {self.url} {what}.{self.log_tail()}")


def check_private(url: str, settings: EngineSettings) -> None:
    """Refuses a server outside `private_networks`. If none is listed, warns of a public address."""
    host, networks = urlsplit(url).hostname, settings.private_networks
    try:
        addresses = {ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except socket.gaierror as error:  # only a proxy may know the name
        if networks:
            raise InputError(f"compute.engine.url names {host}, which has no address here. Correct it.") from error
        return
    for address in addresses:
        if networks and not address.is_loopback and not any(address in network for network in networks):
            raise InputError(
                f"compute.engine.url leads to {address}, which is in none of compute.engine.private_networks. "
                "Anyone who reaches that server can replace its weights. Move it, or list its network."
            )
        if not networks and address.is_global:
            log.warning(
                "vLLM at %s has a public address, and anyone who reaches it can replace its weights. "
                "If the network is closed, list it in compute.engine.private_networks.",
                address,
            )


def wait_for_all(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """The event loop has a thread of its own, since the caller's may run one already, as a notebook's does."""

    async def gather() -> list[Result]:
        return await asyncio.gather(*coroutines)

    with start_blocking_portal() as portal:
        return portal.call(gather)


def _proxy_for(url: httpx.URL) -> str | None:
    """Not aiohttp's `trust_env`, which passes over ALL_PROXY, and refuses a key beside a login in ~/.netrc."""
    proxy = getproxies().get(url.scheme) or getproxies().get("all")
    if not proxy or url.host in ("127.0.0.1", "localhost", "::1") or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
