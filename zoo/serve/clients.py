"""Bounds what each client can hold: places in the queue, bytes of bodies, and reading threads."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from zoo.serve.errors import ApiError

READERS, READERS_FOR_A_CLIENT = 8, 3  # threads
LARGE_BODY = 2**16  # bytes
BODIES, BODIES_FOR_A_CLIENT = 2**28, 2**24  # bytes. Beyond the first, a client gets the second.

T = TypeVar("T")


@dataclass(eq=False)
class Client:
    identity: bytes
    places: int = 0  # requests that have been admitted
    held: int = 0  # bytes of bodies
    uses: int = 0  # It is forgotten at 0.
    readers: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(READERS_FOR_A_CLIENT)
    )
    large_reader: asyncio.Lock = field(default_factory=asyncio.Lock)


class Clients:
    """Only the event loop uses it."""

    def __init__(self, most_requests: int) -> None:
        self._most_requests = most_requests
        self._clients: dict[bytes, Client] = {}
        self._places = self._held = 0
        self._threads = ThreadPoolExecutor(READERS, "reader")

    @contextmanager
    def visit(self, identity: bytes) -> Iterator[Client]:
        if (client := self._clients.get(identity)) is None:
            client = self._clients[identity] = Client(identity)
        client.uses += 1
        try:
            yield client
        finally:
            client.uses -= 1
            if not client.uses:
                del self._clients[identity]

    @contextmanager
    def bytes_of(self, client: Client) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts more of a body, for as long as the block lasts."""
        total = 0

        def hold(count: int) -> None:
            nonlocal total
            total, client.held, self._held = total + count, client.held + count, self._held + count
            is_greedy = client.held > BODIES_FOR_A_CLIENT or self._held > 2 * BODIES
            if self._held > BODIES and is_greedy and total > LARGE_BODY:
                raise _busy(f"{BODIES} bytes of requests")

        try:
            yield hold
        finally:
            client.held, self._held = client.held - total, self._held - total

    @contextmanager
    def place(self, client: Client) -> Iterator[None]:
        """A client that has filled the queue cannot keep the others from their even shares."""
        if self._places >= (most := self._most_requests):
            rivals = sum(each.places > 0 for each in self._clients.values() if each is not client)
            if client.places >= most // (rivals + 1) or self._places >= 2 * most:
                raise _busy(f"{most} requests")
        client.places, self._places = client.places + 1, self._places + 1
        try:
            yield
        finally:
            client.places, self._places = client.places - 1, self._places - 1

    async def read(self, client: Client, size: int, work: Callable[[], T]) -> T:
        """Does the work for a body of `size` bytes on a thread, which counts until it has ended.

        Parsing holds the interpreter's lock, which the model's thread needs. So a client's large
        bodies go one by one, each followed by a rest as long as its work.
        """
        loop, rest = asyncio.get_running_loop(), 0.0

        def timed() -> T:
            nonlocal rest
            began = time.thread_time()
            try:
                return work()
            finally:
                rest = time.thread_time() - began if size > LARGE_BODY else 0

        with ExitStack() as stack:
            stack.enter_context(self.visit(client.identity))
            if size > LARGE_BODY:
                await client.large_reader.acquire()
                stack.callback(client.large_reader.release)
            await client.readers.acquire()
            stack.callback(client.readers.release)
            future, turn = loop.run_in_executor(self._threads, timed), stack.pop_all()

        def finish(done: asyncio.Future[T]) -> None:
            done.exception()  # Nobody else asks, if the client has left.
            loop.call_later(rest, turn.close)

        future.add_done_callback(finish)
        return await asyncio.shield(future)


def _busy(limit: str) -> ApiError:
    message = f"the server is at its limit of {limit}. Try again soon."
    return ApiError(message, code="queue_full", status=429)
