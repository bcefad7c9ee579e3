"""The life of a request for text: its body, the queue, the model and the response."""

import asyncio
import copy
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from aiohttp import web

from zoo.serve.clients import Clients
from zoo.serve.errors import ApiError, shutting_down
from zoo.serve.fields import Fields, parse_json
from zoo.serve.job import Job, Json, Served
from zoo.serve.metrics import Metrics
from zoo.serve.reply import Delta
from zoo.serve.worker import Event, Worker
from zoo.serve.writing import BLOCK, Writer, hold_little, json_pieces, next_block

MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60
BACKLOG = 64  # deltas that wait for a client who takes nothing, before its replies pause

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}

Inbox = asyncio.Queue[Event]


class Exchanges:
    def __init__(self, served: Served, worker: Worker, most_requests: int) -> None:
        self._served, self._worker = served, worker
        self._clients, self._writer = Clients(most_requests), Writer()
        self._inboxes: set[Inbox] = set()  # one for each request that is under way
        self.metrics = Metrics(worker, lambda: len(self._inboxes))
        self._closing = False

    @property
    def is_open(self) -> bool:
        return not self._closing and self._worker.is_alive

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and fails those that are not done in time."""
        self._closing, deadline = True, time.monotonic() + seconds
        while self._inboxes and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for inbox in self._inboxes:
            inbox.put_nowait(shutting_down())

    async def answer(
        self, request: web.Request, kind: Callable[[Fields, Served, bytes], Job], identity: bytes
    ) -> web.StreamResponse:
        clients = self._clients
        with clients.visit(identity) as client, clients.bytes_of(client) as hold:
            content = await _read_body(request, hold)
            with self._new_inbox() as inbox, clients.place(client):
                arrival = time.monotonic()
                job = await clients.read(
                    client,
                    len(content),
                    lambda: kind(Fields(parse_json(content)), self._served, identity),
                )
                delivery = _Delivery(job, inbox, self._worker, request.transport)
                self._worker.submit(job.replies, delivery.put)
                try:
                    respond = self._stream if job.options.stream else self._whole
                    return await respond(request, job, delivery.batches())
                finally:
                    self._worker.cancel(job.replies)
                    self.metrics.record(job, arrival)

    @contextmanager
    def _new_inbox(self) -> Iterator[Inbox]:
        if self._closing:
            raise shutting_down()
        self._inboxes.add(inbox := Inbox())
        try:
            yield inbox
        except asyncio.CancelledError:
            self.metrics.cancelled.inc()
            raise
        finally:
            self._inboxes.remove(inbox)

    async def _stream(
        self, request: web.Request, job: Job, batches: AsyncIterator[list[Delta]]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        if request.transport:
            hold_little(request.transport)
        try:
            await response.prepare(request)
            try:
                async for deltas in batches:
                    chunks = (chunk for delta in deltas for chunk in job.chunks(delta))
                    await self._writer.write(request, response, _events(chunks, job.scored > 0))
                last = [job.usage_chunk()] if job.options.include_usage else []
            except ApiError as error:
                last = [error.body()]
            await self._writer.write(request, response, chain(_events(last), ["data: [DONE]\n\n"]))
        except ConnectionError:
            self.metrics.cancelled.inc()
        return response

    async def _whole(
        self, request: web.Request, job: Job, batches: AsyncIterator[list[Delta]]
    ) -> web.StreamResponse:
        deltas = [delta async for arrived in batches for delta in arrived]
        pieces = json_pieces(await asyncio.to_thread(job.response, deltas))
        if len(first := next_block(pieces)) < BLOCK:
            return web.Response(body=first, headers=_JSON_HEADERS)
        response = web.StreamResponse(headers=_JSON_HEADERS)
        try:
            await response.prepare(request)
            await self._writer.write(request, response, chain([first.decode()], pieces))
        except ConnectionError:
            self.metrics.cancelled.inc()
        return response


class _Delivery:
    """Carries a job's events to its handler, and pauses the job while its client takes nothing."""

    def __init__(
        self, job: Job, inbox: Inbox, worker: Worker, transport: asyncio.Transport | None
    ) -> None:
        self._replies, self._inbox = job.replies, inbox
        self._worker, self._transport = worker, transport
        self._is_paused = False

    def put(self, event: Event) -> None:
        self._inbox.put_nowait(event)
        if self._is_paused or self._inbox.qsize() < BACKLOG or not self._transport:
            return
        if not self._transport.is_closing() and self._transport.get_write_buffer_size():
            self._is_paused = True
            self._worker.pause(self._replies)

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """All the deltas that wait, each time, until every choice has finished."""
        inbox, unfinished = self._inbox, len(self._replies)
        while unfinished:
            if self._is_paused:
                self._is_paused = False
                self._worker.resume(self._replies)
            events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
            deltas = [event for event in events if isinstance(event, Delta)]
            unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            yield deltas
            for event in events:
                if isinstance(event, ApiError) and unfinished:
                    raise copy.copy(event)  # A traceback on the original would keep the job alive.


async def _read_body(request: web.Request, hold: Callable[[int], None]) -> bytes:
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.content.iter_any():
                if len(content) + len(part) > MAX_BODY_BYTES:
                    message = f"the body is over the limit of {MAX_BODY_BYTES} bytes. Shorten it."
                    raise ApiError(message, code="request_too_large", status=413)
                hold(len(part))
                content += part
    except TimeoutError:
        raise ApiError(f"the body did not arrive in {BODY_SECONDS} seconds.", status=408) from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError("the body is cut short, or is not in its stated encoding.") from None
    return bytes(content)


def _events(chunks: Iterable[Json], has_iterators: bool = False) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from json_pieces(chunk) if has_iterators else [json.dumps(chunk)]
        yield "\n\n"
