"""Lets a request in: its body, its place in the queue and its reading, until the server closes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

from aiohttp import web

from zoo.serve.clients import Clients
from zoo.serve.errors import ApiError, shutting_down
from zoo.serve.fields import Fields, parse_json
from zoo.serve.guards import Access
from zoo.serve.metrics import Metrics
from zoo.serve.writing import BLOCK, Writer, json_pieces, next_block

MAX_BODY_BYTES = 4 * 2**20
BODY_SECONDS = 60

_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}

Inbox = asyncio.Queue[Any]  # of a request's results, or of the ApiError that ends it
T = TypeVar("T")


@dataclass(frozen=True)
class Admitted(Generic[T]):
    job: T
    inbox: Inbox
    arrival: float  # by time.monotonic


class Intake:
    def __init__(
        self, access: Access, most_requests: int, most_bytes: int = MAX_BODY_BYTES
    ) -> None:
        self.access, self.writer, self.is_closing = access, Writer(), False
        self._clients, self._most_bytes = Clients(most_requests), most_bytes
        self._inboxes: set[Inbox] = set()  # one for each request that is under way
        self.metrics = Metrics(lambda: len(self._inboxes))

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and fails those that are not done in time."""
        self.is_closing, deadline = True, time.monotonic() + seconds
        while self._inboxes and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for inbox in self._inboxes:
            inbox.put_nowait(shutting_down())

    @asynccontextmanager
    async def admit(
        self,
        request: web.Request,
        read: Callable[[Fields, bytes], T],
        parse: Callable[[bytes], Any] = parse_json,
    ) -> AsyncIterator[Admitted[T]]:
        """`read` makes a job of the body and the client's identity, on another thread."""
        clients, identity = self._clients, self.access.identify(request)
        with clients.visit(identity) as client, clients.bytes_of(client) as hold:
            content = await self._read_body(request, hold)
            with self._new_inbox() as inbox, clients.place(client):
                arrival = time.monotonic()
                job = await clients.read(
                    client, len(content), lambda: read(Fields(parse(content)), identity)
                )
                yield Admitted(job, inbox, arrival)

    async def send(self, request: web.Request, value: Any) -> web.StreamResponse:
        """As JSON, in blocks if it is long."""
        pieces = json_pieces(value)
        if len(first := next_block(pieces)) < BLOCK:
            return web.Response(body=first, headers=_JSON_HEADERS)
        response = web.StreamResponse(headers=_JSON_HEADERS)
        try:
            await response.prepare(request)
            await self.writer.write(request, response, chain([first.decode()], pieces))
        except ConnectionError:
            self.metrics.cancelled.inc()
        return response

    @contextmanager
    def _new_inbox(self) -> Iterator[Inbox]:
        if self.is_closing:
            raise shutting_down()
        self._inboxes.add(inbox := Inbox())
        try:
            yield inbox
        except asyncio.CancelledError:
            self.metrics.cancelled.inc()
            raise
        finally:
            self._inboxes.remove(inbox)

    async def _read_body(self, request: web.Request, hold: Callable[[int], None]) -> bytes:
        content, most = bytearray(), self._most_bytes
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.content.iter_any():
                    if len(content) + len(part) > most:
                        message = f"the body is over the limit of {most} bytes. Shorten it."
                        raise ApiError(message, code="request_too_large", status=413)
                    hold(len(part))
                    content += part
        except TimeoutError:
            message = f"the body did not arrive in {BODY_SECONDS} seconds."
            raise ApiError(message, status=408) from None
        except (web.RequestPayloadError, ConnectionError):
            raise ApiError("the body is cut short, or is not in its stated encoding.") from None
        return bytes(content)
