"""The HTTP routes, and the life of a request: guards, the queue, the model and the response."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from zoo.serve.chat import ChatJob
from zoo.serve.completions import CompletionJob
from zoo.serve.errors import ApiError, shutting_down
from zoo.serve.fields import Fields, parse_json
from zoo.serve.guards import Access
from zoo.serve.job import Job, Json, Served
from zoo.serve.metrics import CONTENT_TYPE, Metrics
from zoo.serve.reply import Delta
from zoo.serve.worker import Event, Worker

MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60

_PAGE = {
    "/": ("chat.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_WITHOUT_KEY = {*_PAGE, "/health"}
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}

Inbox = asyncio.Queue[Event]

log = logging.getLogger(__name__)


class Routes:
    def __init__(
        self, served: Served, worker: Worker, access: Access, most_requests: int, loopback: bool
    ) -> None:
        self._served, self._worker, self._access = served, worker, access
        self._most_requests, self._loopback = most_requests, loopback
        self._inboxes: set[Inbox] = set()  # one for each request that is under way
        self._metrics = Metrics(worker, lambda: len(self._inboxes))
        self._started, self._closing = int(time.time()), False

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.append(self._add_headers)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._show_model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._show_metrics)
        for path in _PAGE:
            app.router.add_get(path, _show_page)
        return app

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and fails those that are not done in time."""
        self._closing, deadline = True, time.monotonic() + seconds
        while self._inboxes and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for inbox in self._inboxes:
            inbox.put_nowait(shutting_down())

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._loopback:
                self._access.check_host(request)
            self._access.check_origin(request)
            if request.method == "OPTIONS" and "Origin" in request.headers:
                return web.Response(status=204)
            if request.path not in _WITHOUT_KEY:
                self._access.check_key(request)
            return await handler(request)
        except ApiError as error:
            return _refusal(error)
        except web.HTTPMethodNotAllowed as error:
            message = f"{request.path} takes {' or '.join(sorted(error.allowed_methods))}."
            response = _refusal(ApiError(message, code="method_not_allowed", status=405))
            response.headers["Allow"] = error.headers["Allow"]
            return response
        except web.HTTPNotFound:
            routes = "/v1/chat/completions, /v1/completions and /v1/models"
            message = f"there is no {request.path}. The API's routes are {routes}."
            return _refusal(ApiError(message, code="unknown_url", status=404))
        except Exception:
            log.exception("A request failed.")
            return _refusal(ApiError("the server failed. Its log has the cause.", status=500))

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS | self._access.cross_origin_headers(request))
        resource = request.match_info.route.resource  # Never the path, which the client makes up.
        route = resource.canonical if resource else "other"
        self._metrics.requests.labels(route, response.status).inc()

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatJob)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionJob)

    async def _generate(
        self, request: web.Request, read: Callable[[Fields, Served], Job]
    ) -> web.StreamResponse:
        content = await _read_body(request)
        arrival, inbox, job = time.monotonic(), self._admit(), None
        try:
            job = await asyncio.to_thread(lambda: read(Fields(parse_json(content)), self._served))
            self._worker.submit(job.replies, inbox.put_nowait)
            return await (partial(self._stream, request) if job.options.stream else _whole)(
                job, inbox
            )
        except asyncio.CancelledError:
            self._metrics.cancelled.inc()
            raise
        finally:
            self._inboxes.remove(inbox)
            if job:
                self._worker.cancel(job.replies)
                self._metrics.record(job, arrival)

    def _admit(self) -> Inbox:
        if self._closing:
            raise shutting_down()
        if len(self._inboxes) >= self._most_requests:
            raise ApiError(
                f"the server is at its limit of {self._most_requests} requests. Try again soon.",
                code="queue_full",
                status=429,
            )
        self._inboxes.add(inbox := Inbox())
        return inbox

    async def _stream(self, request: web.Request, job: Job, inbox: Inbox) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            await response.prepare(request)
            try:
                async for deltas in _receive(job, inbox):
                    if chunks := [chunk for delta in deltas for chunk in job.chunks(delta)]:
                        await response.write(_events(chunks))
                last = [job.usage_chunk()] if job.options.include_usage else []
            except ApiError as error:
                last = [error.body()]
            await response.write_eof(_events(last) + b"data: [DONE]\n\n")
        except ConnectionError:
            self._metrics.cancelled.inc()
        return response

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model()]})

    async def _show_model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) != self._served.name:
            message = f"the model {name!r} is not served here, but {self._served.name!r} is."
            raise ApiError(message, "model", "model_not_found", 404)
        return web.json_response(self._model())

    def _model(self) -> Json:
        return {
            "id": self._served.name,
            "object": "model",
            "created": self._started,
            "owned_by": "zoo",
            "max_model_len": self._served.context,
            "chat": self._served.tokenizer.chat_template is not None,
        }

    async def _health(self, request: web.Request) -> web.Response:
        if self._closing or not self._worker.is_alive:
            raise shutting_down()
        return web.json_response({"status": "ok"})

    async def _show_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})


async def _show_page(request: web.Request) -> web.Response:
    name, kind = _PAGE[request.path]
    content = files("zoo.serve").joinpath("page", name).read_bytes()
    return web.Response(body=content, content_type=kind, charset="utf-8")


async def _read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"the body is over the limit of {MAX_BODY_BYTES} bytes. Shorten it."
        raise ApiError(message, code="request_too_large", status=413) from None
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds.", status=408) from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError("the body is cut short, or is not in its stated encoding.") from None


async def _receive(job: Job, inbox: Inbox) -> AsyncIterator[list[Delta]]:
    """All the deltas that wait, each time, until every choice has finished."""
    unfinished = len(job.replies)
    while unfinished:
        events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
        deltas = [event for event in events if isinstance(event, Delta)]
        unfinished -= sum(delta.finish_reason is not None for delta in deltas)
        yield deltas
        for event in events:
            if isinstance(event, ApiError) and unfinished:
                raise event


async def _whole(job: Job, inbox: Inbox) -> web.StreamResponse:
    deltas = [delta async for arrived in _receive(job, inbox) for delta in arrived]
    # A long prompt's log-probabilities take a while to write.
    text = await asyncio.to_thread(lambda: json.dumps(job.response(deltas)))
    return web.json_response(text=text)


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def _refusal(error: ApiError) -> web.Response:
    headers = _ERROR_HEADERS.get(error.status)
    return web.json_response(error.body(), status=error.status, headers=headers)
