"""The routes, and the way of a reply to its client."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import fastapi
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from infer.server.access import Access
from infer.server.bodies import ChatBody, CompletionBody, RequestBody
from infer.server.catalog import Catalog
from infer.server.errors import ApiError
from infer.server.preparing import Preparer
from infer.server.reply import Json, Reply, dumps
from infer.server.routes import chat, completions, encoding, messages, responses, tokens
from infer.server.served import Served
from infer.server.service import Job, Service

LARGEST_BODY = 4 * 2**20
LARGEST_BODY_WITH_PICTURES = 32 * 2**20
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def make_app(service: Service, access: Access, client_timeout: float) -> ASGIApp:
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False)
    preparer = Preparer()

    def route[B: RequestBody](kind: type[B], work: Callable[[Served, B], Reply | Json]) -> Any:
        async def respond(request: Request) -> Response:
            arrival = time.monotonic()
            catalog = service.catalog
            service.check_room()
            has_tower = catalog.generator and catalog.generator.engine.reads_pictures
            limit = LARGEST_BODY_WITH_PICTURES if has_tower else LARGEST_BODY
            content = await _body(request, client_timeout, limit)
            result = await preparer.run(
                kind, content, lambda body: work(catalog.for_generating(body.model), body)
            )
            return _Answer(service, result, arrival) if isinstance(result, Reply) else _json(result)

        return respond

    def encoder_route[B: RequestBody](
        kind: type[B], work: Callable[[Catalog, B], encoding.Encoding]
    ) -> Any:
        async def respond(request: Request) -> Response:
            catalog = service.catalog
            content = await _body(request, client_timeout)
            prepared = await preparer.run(kind, content, functools.partial(work, catalog))
            with service.encoding(prepared) as results:
                # After the body, only a disconnect can come.
                leaving = asyncio.ensure_future(request.receive())
                await asyncio.wait((results, leaving), return_when=asyncio.FIRST_COMPLETED)
                leaving.cancel()
                if not results.done():
                    return Response()
            return await asyncio.to_thread(lambda: _json(prepared.reply(results.result())))

        return respond

    app.post("/v1/completions")(route(CompletionBody, completions.prepare))
    app.post("/v1/chat/completions")(route(ChatBody, chat.prepare))
    app.post("/v1/responses")(route(responses.ResponsesBody, responses.prepare))
    app.post("/v1/messages")(route(messages.MessagesBody, messages.prepare))
    app.post("/v1/messages/count_tokens")(route(messages.CountBody, messages.count_tokens))
    app.post("/v1/embeddings")(encoder_route(encoding.EmbeddingsBody, encoding.embeddings))
    for path in "/v1/rerank", "/v2/rerank":  # Cohere's SDK calls the second.
        app.post(path)(encoder_route(encoding.RerankBody, encoding.rerank))
    app.post("/tokenize")(route(tokens.TokenizeBody, tokens.tokenize))
    app.post("/detokenize")(route(tokens.DetokenizeBody, tokens.detokenize))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": list(service.catalog.cards().values())})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return _json(service.catalog.card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        try:
            _ = service.catalog
        except ApiError as error:  # No request has been refused, so it is not counted.
            return _json(error.body, error.status)
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            )
        elif not isinstance(error, ApiError):  # It is raised again, and so logged.
            error = ApiError(500, "the server failed on this request")
        service.metrics.refused.labels(error.status).inc()
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
        is_anthropics = request.scope["path"].startswith("/v1/messages")
        body = error.anthropic_body if is_anthropics else error.body
        return _json(body, error.status, headers.get(error.status))

    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, refuse)

    starting = asyncio.Lock()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        # One request starts in each turn of the event loop. Otherwise all of a burst would be
        # parsed before the first reached the engine, and before any stream sent its next event.
        async with starting:
            await asyncio.sleep(0)
        try:
            access.check(scope)
        except ApiError as error:
            return await (await refuse(Request(scope), error))(scope, receive, send)
        await app(scope, receive, send)

    return access.with_cors(guarded)


async def _body(request: Request, seconds: float, limit: int = LARGEST_BODY) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for part in request.stream():
                content += part
                if len(content) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive whole within {seconds:g} s") from None
    return bytes(content)


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")


class _Answer(Response):
    """Keeps its request in the engine for exactly as long as the client is there."""

    def __init__(self, service: Service, reply: Reply, arrival: float) -> None:
        super().__init__()
        self._running = functools.partial(service.running, reply, arrival)
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running() as job, contextlib.suppress(ClientDisconnect):
            # After the body, only a disconnect can come.
            leaving = asyncio.ensure_future(receive())
            leaving.add_done_callback(lambda _: job.end(ClientDisconnect()))
            try:
                if job.streams:
                    return await self._stream(job, send)
                await job.wait()
                response = await asyncio.to_thread(lambda: _json(self._reply.whole()))
                await response(scope, receive, send)
            finally:
                leaving.cancel()

    async def _stream(self, job: Job, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        reply = self._reply
        goes_on = True
        while goes_on:
            try:
                await job.wait()
                lines = list(map(reply.line, reply.events()))
                goes_on = not reply.is_finished
            except ApiError as error:
                lines = [reply.line(reply.failure(error))]
                goes_on = False
            if body := "".join(lines if goes_on else [*lines, reply.last_line]).encode():
                await send({"type": "http.response.body", "body": body, "more_body": goes_on})
