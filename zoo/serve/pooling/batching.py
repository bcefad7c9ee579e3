"""Runs the inputs of all waiting requests in batches, on the model's thread."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from zoo.base.errors import NotFiniteError, ZooError
from zoo.serve.errors import ApiError, server_failed
from zoo.serve.intake import Inbox

SIZES = (1, 4, 16, 64)  # of batches. Each compiles a plan for each length, so there are few.
CPU_TOKENS, GPU_TOKENS = 2**11, 2**14  # of a batch, for which all else waits

Submit = Callable[[Callable[[], None]], object]  # runs a function on the model's thread

log = logging.getLogger(__name__)


class Group(NamedTuple):
    """Inputs of one group can share a batch."""

    run: Callable[..., Any]  # (inputs, batch size, *settings) -> a result for each input
    tokens: int  # that an input is padded to, or is as much work as
    settings: tuple[Hashable, ...] = ()


class Input(NamedTuple):
    group: Group
    value: Any


@dataclass(eq=False)
class _Request:
    inbox: Inbox
    results: list[Any]
    missing: int
    waiting: dict[Group, deque[tuple[int, Any]]] = field(default_factory=dict)


Batch = list[tuple[_Request, int, Any]]


class Batcher:
    """Clients take turns to choose a batch's group, and all others fill it up. Only the event loop
    uses it."""

    def __init__(self, submit: Submit, on_cpu: bool) -> None:
        self._submit, self._on_cpu = submit, on_cpu
        self._clients: dict[bytes, list[_Request]] = {}  # whose turn is next comes first
        self._is_busy = False

    async def results(self, inputs: Sequence[Input], client: bytes, inbox: Inbox) -> list[Any]:
        """One for each input, which may be the ZooError that it is at fault for."""
        request = _Request(inbox, [None] * len(inputs), len(inputs))
        for number, (group, value) in enumerate(inputs):
            request.waiting.setdefault(group, deque()).append((number, value))
        self._clients.setdefault(client, []).append(request)
        try:
            self._start()
            if error := await inbox.get():
                raise ApiError(str(error), error.param, error.code, error.status)
            return request.results
        finally:
            self._clients[client].remove(request)
            if not self._clients[client]:
                del self._clients[client]

    def _start(self) -> None:
        waiting = [(c, x) for c, requests in self._clients.items() for x in requests if x.waiting]
        if self._is_busy or not waiting:
            return
        client, first = waiting[0]
        requests = self._clients[client] = self._clients.pop(client)
        requests.append(requests.pop(requests.index(first)))
        group = next(iter(first.waiting))
        size = self._size(sum(len(each.waiting.get(group, ())) for _, each in waiting), group)
        batch: Batch = []
        for _, request in waiting:
            while len(batch) < size and group in request.waiting:
                batch.append((request, *request.waiting[group].popleft()))
                if not request.waiting[group]:
                    del request.waiting[group]
        self._is_busy, post = True, asyncio.get_running_loop().call_soon_threadsafe
        self._submit(partial(self._compute, group, batch, size, post))

    def _size(self, count: int, group: Group) -> int:
        """On a CPU, padding costs as much as an input."""
        most = (CPU_TOKENS if self._on_cpu else GPU_TOKENS) // group.tokens
        fitting = [size for size in SIZES[1:] if size <= most]
        if self._on_cpu:
            return max([1, *(size for size in fitting if 4 * count >= 3 * size)])
        return next((size for size in (1, *fitting) if size >= count), max([1, *fitting]))

    def _compute(self, group: Group, batch: Batch, size: int, post: Callable[..., object]) -> None:
        outcome: Sequence[Any] | ApiError
        try:
            outcome = group.run([value for *_, value in batch], size, *group.settings)
        except NotFiniteError as error:
            outcome = ApiError(str(error), status=500)
        except ZooError as error:
            outcome = ApiError(str(error))
        except Exception:
            log.exception("A batch failed.")
            outcome = server_failed()
        post(self._deliver, batch, outcome)

    def _deliver(self, batch: Batch, outcome: Sequence[Any] | ApiError) -> None:
        for place, (request, number, _) in enumerate(batch):
            if isinstance(outcome, ApiError):
                request.waiting.clear()
                request.inbox.put_nowait(outcome)
            else:
                request.results[number], request.missing = outcome[place], request.missing - 1
                if not request.missing:
                    request.inbox.put_nowait(None)
        self._is_busy = False
        self._start()
