"""The life of a request for text, from the model's queue to its response."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.intake import Inbox, Intake
from zoo.serve.job import Job
from zoo.serve.reply import Delta
from zoo.serve.worker import Event, Worker
from zoo.serve.writing import hold_little

BACKLOG = 64  # deltas that wait for a client who takes nothing, before its replies pause

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}


class Exchanges:
    def __init__(self, intake: Intake, worker: Worker) -> None:
        self._intake, self._worker = intake, worker

    async def answer(
        self, request: web.Request, read: Callable[[Fields, bytes], Job]
    ) -> web.StreamResponse:
        async with self._intake.admit(request, read) as admitted:
            job, metrics = admitted.job, self._intake.metrics
            delivery = _Delivery(job, admitted.inbox, self._worker, request.transport)
            self._worker.submit(job.replies, delivery.put)
            try:
                if job.options.stream:
                    return await self._stream(request, job, delivery.batches())
                deltas = [delta async for arrived in delivery.batches() for delta in arrived]
                whole = await asyncio.to_thread(job.response, deltas)
                return await self._intake.send(request, whole)
            finally:
                self._worker.cancel(job.replies)
                metrics.record(admitted.arrival, *job.counts(), job.replies[0].first_token_time)

    async def _stream(
        self, request: web.Request, job: Job, batches: AsyncIterator[list[Delta]]
    ) -> web.StreamResponse:
        response, writer = web.StreamResponse(headers=_STREAM_HEADERS), self._intake.writer
        if request.transport:
            hold_little(request.transport)
        try:
            await response.prepare(request)
            await writer.write(request, response, job.opening())
            try:
                async for deltas in batches:
                    events = (piece for delta in deltas for piece in job.events(delta))
                    await writer.write(request, response, events)
                closing = job.closing(None)
            except ApiError as error:
                closing = job.closing(copy.copy(error))
            await writer.write(request, response, closing)
        except ConnectionError:
            self._intake.metrics.cancelled.inc()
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
