"""OpenAI's routes over a `Service`, with the key, the limits, and the routes for probes and Prometheus."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.authentication import AuthenticationBackend, AuthenticationError
from starlette.exceptions import HTTPException
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import HTTPConnection

from nudgeflow.errors import InputError
from nudgeflow.feedback.log import UnknownAnswerError
from nudgeflow.feedback.records import Feedback
from nudgeflow.serving.model import OptionError
from nudgeflow.serving.protocol import ChatRequest, choice_delta, error_body, whole_choice
from nudgeflow.serving.service import MAX_ANSWERS, BusyError, Exchange, Service

log = logging.getLogger(__name__)

VERSION_HEADER = "x-nudgeflow-version"
MAX_BODY_BYTES = 2**22
OPEN_ROUTES = ("/health", "/ready")  # a probe has no key
GRACE_SECONDS = 20  # for the requests in flight when it is stopped
IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, or one could close as it is being reused
CLIENT_LEFT = 499


def http_server(service: Service, key: str | None) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            build_app(service, key),
            log_config=None,
            access_log=False,
            limit_concurrency=4 * MAX_ANSWERS,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
    )


def build_app(service: Service, key: str | None) -> FastAPI:
    app, versions = FastAPI(openapi_url=None), service.versions
    card = {"id": versions.name, "object": "model", "created": int(time.time()), "owned_by": "nudgeflow"}

    def refuse(_: HTTPConnection, error: Exception) -> Response:
        status, body = _failure(service, error)
        return Response(json.dumps(body), status, {"Retry-After": "1"} if status == 429 else {}, "application/json")

    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    if key:  # as a middleware, so that no body is read without it
        app.add_middleware(AuthenticationMiddleware, backend=_Key(key), on_error=refuse)
    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, refuse)

    def check_name(model: str | None) -> None:
        if model not in (None, versions.name):
            raise HTTPException(404, f"There is no model {model!r}. This server has {versions.name!r}.")

    @app.post("/v1/chat/completions")
    async def complete(
        body: ChatRequest, request: Request, held: Annotated[AsyncExitStack, Depends(_held)]
    ) -> Response:
        try:
            check_name(body.model)
            exchange = await held.enter_async_context(service.admit(body.question(), body.n))
            headers = {VERSION_HEADER: str(exchange.model.number)}
            if body.stream:
                events = _events(service, exchange, body.stream_options.include_usage)
                held.push_async_callback(events.aclose)
                return StreamingResponse(events, headers=headers, media_type="text/event-stream")
            reply = await _unless_client_leaves(request, asyncio.create_task(_reply(service, exchange)))
            return JSONResponse(reply, headers=headers) if reply else Response(status_code=CLIENT_LEFT)
        except Exception as error:
            return refuse(request, error)

    @app.post("/v1/feedback")
    async def feedback(body: Feedback, request: Request) -> Response:
        try:
            await service.add_feedback(body)
        except Exception as error:
            return refuse(request, error)
        return JSONResponse({"id": body.id, "object": "feedback"})

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_name(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {}

    @app.get("/ready")
    async def ready() -> Response:
        return JSONResponse({"version": versions.number}, 200 if versions.is_ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _Key(AuthenticationBackend):
    def __init__(self, key: str) -> None:
        self._key = key.encode()

    async def authenticate(self, conn: HTTPConnection) -> None:
        scheme, _, given = conn.headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), self._key)
        if not has_key and conn.scope["path"] not in OPEN_ROUTES:
            raise AuthenticationError("Send this server's key, as `Authorization: Bearer KEY`.")


async def _held() -> AsyncIterator[AsyncExitStack]:
    """What a request holds until its response has been sent, or its client has left."""
    async with AsyncExitStack() as held:
        yield held


async def _unless_client_leaves(request: Request, work: asyncio.Task[dict[str, Any]]) -> dict[str, Any] | None:
    leaving = asyncio.ensure_future(request.receive())  # once the body is read, only a disconnection can come
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else None
    finally:
        work.cancel()
        leaving.cancel()


def _heading(service: Service, exchange: Exchange, kind: str) -> dict[str, Any]:
    return {"id": exchange.id, "object": kind, "created": int(exchange.created), "model": service.versions.name}


async def _reply(service: Service, exchange: Exchange) -> dict[str, Any]:
    choices = {index: choice async for index, choice in service.answer(exchange, stepwise=False)}
    shown = [whole_choice(index, exchange.prompt, choices[index]) for index in sorted(choices)]
    return _heading(service, exchange, "chat.completion") | {"choices": shown, "usage": exchange.usage}


async def _events(service: Service, exchange: Exchange, with_usage: bool) -> AsyncGenerator[str, None]:
    heading, sent = _heading(service, exchange, "chat.completion.chunk"), [""] * exchange.count
    try:
        async with aclosing(service.answer(exchange, stepwise=True)) as choices:
            async for index, choice in choices:
                if choice.finish_reason or len(choice.content or "") > len(sent[index]):
                    yield _event(heading | {"choices": [choice_delta(index, exchange.prompt, choice, sent[index])]})
                    sent[index] = choice.content or ""
    except Exception as error:  # the status has been sent
        yield _event(_failure(service, error)[1])
        return
    if with_usage:
        yield _event(heading | {"choices": [], "usage": exchange.usage})
    yield "data: [DONE]\n\n"


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _failure(service: Service, error: Exception) -> tuple[int, dict[str, Any]]:
    """Counts the error, and gives its status and its body."""
    option = code = None
    match error:
        case RequestValidationError():
            status, (option, message) = 400, _first_fault(error)
        case OptionError():
            status, option, message = 400, error.option, str(error)
        case UnknownAnswerError():
            status, option, message = 404, "id", str(error)
        case InputError():
            status, message = 400, str(error)
        case AuthenticationError():
            status, code, message = 401, "invalid_api_key", str(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case BusyError():
            status, message = 429, str(error)
        case _:
            log.error("A request failed.", exc_info=error)
            status, message = 500, "The request failed. The server's log says why."
    service.metrics.errors.labels(status).inc()
    return status, error_body(status, message, option, code)


def _first_fault(error: RequestValidationError) -> tuple[str | None, str]:
    fault = error.errors()[0]
    if fault["type"] == "value_error" and len(fault["loc"]) < 2:
        return None, f"{fault['msg']}."
    if fault["type"] == "json_invalid" or len(fault["loc"]) < 2:
        return None, "The body must be a JSON object, with the content type application/json."
    option = ".".join(map(str, fault["loc"][1:]))
    return option, f"`{option}`: {fault['msg']}."
