"""A group's cards joined by NCCL, on a stream of their own beside the kernels.

Nothing here waits without end. A thread polls for errors and for exchanges that do not finish, and
then aborts the communicators, which frees whatever waits for their streams.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import Any, TypeVar, cast

from engine.base import dtypes, settings
from engine.base.errors import DeviceError
from engine.runtime.device import Span
from engine.runtime.group.group import Group
from engine.runtime.group.link import Abandoned, Link, Links
from engine.runtime.plan import Exchange
from engine.targets.nvidia.runtime import nccl
from engine.targets.nvidia.runtime.device import CudaDevice
from engine.targets.nvidia.runtime.transfers import UNTIMED

T = TypeVar("T")
SUMS = frozenset(map(dtypes.named, nccl.DTYPES))
_NON_BLOCKING, _NOT_READY = 1, 600  # a stream's flag, and a CUresult
_POLL_SECONDS, _ABORT_SECONDS = 0.05, 5
_ADVICE = "NCCL_DEBUG=WARN says more"
_ONE_EACH = "start one rank for each card, and check CUDA_VISIBLE_DEVICES"
_HIDDEN_CARDS = (
    "A rank sees only its own cards, so NCCL may not reach the others on its host. In place of "
    "--gpus-per-task, launch with `srun --ntasks-per-node {0} --gpus-per-node {0}`, "
    "and leave CUDA_VISIBLE_DEVICES alone"
)


def connect(group: Group) -> list[Links]:
    """None where NCCL cannot serve: if a process lacks it, or two members are one card."""
    cards = cast(list[CudaDevice], group.devices)
    visible = cards[0].context.driver.integer("cuDeviceGetCount")
    facts = group.gather([(card.uuid(), _absence()) for card in cards])
    uuids, absences = zip(*facts, strict=True)
    if len(set(uuids)) < len(uuids) and not group.world:  # logical devices, which were asked for
        return []
    for rank, (uuid, absence) in enumerate(zip(uuids, absences, strict=True)):
        if (first := uuids.index(uuid)) < rank:
            return _without_nccl(group, rank, f"has the same card as rank {first}", _ONE_EACH)
        if absence:
            return _without_nccl(group, rank, "has no NCCL", absence)
    sharers = len(group.world.neighbours()) if group.world else 1
    is_hidden = visible < sharers
    fabric = _Fabric(group, f"{_HIDDEN_CARDS.format(sharers)}. " * is_hidden + _ADVICE)
    return [Links(end.links) for end in fabric.ends]


def _without_nccl(group: Group, rank: int, lack: str, remedy: str) -> list[Links]:
    if 0 in group.ranks:
        slower = "so the cards exchange tensors far more slowly"
        warnings.warn(f"{group.title(rank)} {lack}, {slower}: {remedy}", stacklevel=3)
    return []


def _absence() -> str:
    try:
        nccl.library()
    except DeviceError as error:
        return str(error)
    return ""


class _Fabric:
    """The ends of this process's cards, which are set up together and fail together."""

    def __init__(self, group: Group, advice: str) -> None:
        self.group, self._advice = group, advice
        self.failure = ""
        self._failing, self._stop = threading.Lock(), threading.Event()
        self.ends = [_End(self, *pair) for pair in zip(group.devices, group.ranks, strict=True)]
        try:
            self._set_up()
        except BaseException:
            self._abort()
            raise
        self._watcher = threading.Thread(target=self._watch, name="engine NCCL", daemon=True)
        self._watcher.start()
        atexit.register(self._stop_watching)

    def _on_all(self, work: Callable[[_End], T]) -> list[T]:
        """By rank. If it fails on any card of the group, that is raised in every process."""

        def attempt(number: int) -> tuple[Any, str]:
            try:
                with self.ends[number].card.context:
                    return work(self.ends[number]), ""
            except Exception as error:
                return None, str(error) or repr(error)

        results, errors = zip(*self.group.gather(self.group.side_by_side(attempt)), strict=True)
        if failed := [rank for rank, error in enumerate(errors) if error]:
            where = self.group.title(failed[0])
            raise DeviceError(f"{where} cannot set up NCCL: {errors[failed[0]]}. {self._advice}")
        return list(results)

    def _set_up(self) -> None:
        """One axis at a time, as a card may begin only one communicator at once."""
        self._on_all(_End.open)
        for axis in range(len(self.group.mesh)):
            self._join(axis)

    def _join(self, axis: int) -> None:
        identities = self._on_all(lambda end: end.new_id(axis))
        self._on_all(lambda end: end.begin(axis, identities))
        deadline = time.monotonic() + settings.timeout()
        while not all(self._on_all(lambda end: end.has_begun(deadline))):
            time.sleep(_POLL_SECONDS)

    def _watch(self) -> None:
        while not (self._stop.wait(_POLL_SECONDS) or self.failure):
            for end in self.ends:
                try:
                    end.inspect()
                except DeviceError as error:
                    self.fail(end, error)
        if self.failure:
            with contextlib.suppress(DeviceError):  # nothing waits for a card that has failed
                self._see_cards_freed()

    def _see_cards_freed(self) -> None:
        """An abort can itself hang, and whoever waits for a card would then wait for ever."""
        deadline = time.monotonic() + 3 * _ABORT_SECONDS
        while any(end.is_exchanging() for end in self.ends):
            if self._stop.wait(_POLL_SECONDS):
                return
            if time.monotonic() > deadline:
                cause = f"{self.failure}. NCCL does not let go of the card"
                if self.group.world:
                    self.group.world.give_up(cause)
                print(f"{cause}, so the process ends", file=sys.__stderr__, flush=True)
                os._exit(1)

    def _stop_watching(self) -> None:
        self._stop.set()
        self._watcher.join()

    def fail(self, end: _End, cause: object) -> None:
        """The cards are marked first, as whatever is read from them after the abort is void."""
        with self._failing:
            if not self.failure:
                self.failure = f"{self.group.title(end.rank)}: {cause}. {self._advice}"
                for each in self.ends:
                    each.card.failure = self.failure
                self._abort()

    def _abort(self) -> None:
        """Side by side, as one card's abort may wait for another's."""
        threads = [threading.Thread(target=end.abort, daemon=True) for end in self.ends]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + 2 * _ABORT_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


class _End:
    """A card's communicators. They share a stream, so all cards exchange in one order."""

    def __init__(self, fabric: _Fabric, card: Any, rank: int) -> None:
        self.fabric, self.rank = fabric, rank
        self.card: CudaDevice = card
        self.links: list[NcclLink] = []
        self._library, self._driver = nccl.library(), self.card.context.driver
        self._calling = threading.Lock()  # NCCL takes one thread at a time
        self._is_aborted = False
        self._events: list[int] = []  # that are free
        self._running: deque[tuple[int, NcclLink]] = deque()  # with an event at the end of each
        self._polls = 0  # since the oldest of those came to be it

    def open(self) -> None:
        self.stream = self._driver.create("cuStreamCreate", _NON_BLOCKING)

    def new_id(self, axis: int) -> bytes:
        is_first = self.fabric.group.line(self.rank, axis)[0] == self.rank
        return self._library.new_id() if is_first else b""

    def begin(self, axis: int, identities: Sequence[bytes]) -> None:
        self.links.append(link := NcclLink(self, self.fabric.group.line(self.rank, axis)))
        self._library.begin(link.communicator, identities[link.line[0]], link.rank, link.count)

    def has_begun(self, deadline: float) -> bool:
        if self._library.is_ready(self.links[-1].communicator):
            return True
        if time.monotonic() > deadline:
            raise self._late("connecting to", self.links[-1])
        return False

    def _late(self, doing: str, link: NcclLink) -> DeviceError:
        others = ", ".join(str(rank) for rank in link.line if rank != self.rank)
        return DeviceError(
            f"{doing} rank {others} has not ended within {settings.timeout()} s (ENGINE_TIMEOUT); "
            "check the network, and NCCL_SOCKET_IFNAME"
        )

    def _recorded(self, stream: int) -> int:
        event = (
            self._events.pop() if self._events else self._driver.create("cuEventCreate", UNTIMED)
        )
        self._driver.call("cuEventRecord", event, stream)
        return event

    def follow(self, stream: int, event: int) -> None:
        """The wait is for the event's last recording, so the event is free again at once."""
        self._driver.call("cuStreamWaitEvent", stream, event, 0)
        self._events.append(event)

    def queue(self, link: NcclLink, calls: Sequence[tuple[Any, ...]]) -> int:
        """As one group, after the card's work so far. Returns an event that follows them."""
        try:
            with self.card.context:
                self.follow(self.stream, self._recorded(self.card.context.stream))
                self._call(link, calls)
                self._running.append((self._recorded(self.stream), link))
                return self._recorded(self.stream)
        except DeviceError as error:
            kind = Abandoned if self.fabric.failure else DeviceError
            self.fabric.fail(self, error)
            raise kind(self.fabric.failure) from error

    def _call(self, link: NcclLink, calls: Sequence[tuple[Any, ...]]) -> None:
        """Until the communicator is ready again, they are not on the stream."""
        with self._calling:
            self._require_sound()
            self._library.call("ncclGroupStart")
            try:
                for name, *given in calls:
                    self._library.call(name, *given, link.communicator, self.stream)
            finally:  # or this thread's later calls would never start
                self._library.call("ncclGroupEnd")
        deadline = time.monotonic() + settings.timeout()
        while True:
            with self._calling:
                self._require_sound()
                if self._library.is_ready(link.communicator):
                    return
            if time.monotonic() > deadline:
                raise self._late("starting an exchange with", link)
            time.sleep(0)

    def _require_sound(self) -> None:
        if self._is_aborted:
            raise Abandoned(self.fabric.failure)

    def inspect(self) -> None:
        """Raises if the card's exchanges have failed, or stand still."""
        if self._calling.acquire(blocking=False):  # or else the caller is polling
            try:
                for link in () if self._is_aborted else self.links:
                    self._library.is_ready(link.communicator)
            finally:
                self._calling.release()
        self._polls = self._polls + 1 if self.is_exchanging() else 0
        if self._polls * _POLL_SECONDS > settings.timeout():
            raise self._late("an exchange with", self._running[0][1])

    def is_exchanging(self) -> bool:
        with self.card.context as driver:
            while (
                self._running and driver.attempt("cuEventQuery", self._running[0][0]) != _NOT_READY
            ):
                self._events.append(self._running.popleft()[0])
                self._polls = 0
        return bool(self._running)

    def abort(self) -> None:
        """A caller that holds the lock for so long is waiting for the stream that this frees."""
        is_held = self._calling.acquire(timeout=_ABORT_SECONDS)
        self._is_aborted = True
        with contextlib.suppress(DeviceError), self.card.context:
            self._library.call("ncclGroupStart")
            for link in self.links:
                with contextlib.suppress(DeviceError):
                    if link.communicator:
                        self._library.call("ncclCommAbort", link.communicator)
            self._library.call("ncclGroupEnd")
        if is_held:
            self._calling.release()


class NcclLink(Link):
    sums, overlaps = SUMS, True

    def __init__(self, end: _End, line: range) -> None:
        super().__init__(end.card, line.index(end.rank), len(line))
        self._end, self.line, self.communicator = end, line, c_void_p()
        self.name = nccl.library().title

    def start(self, exchange: Exchange, operands: Sequence[Span], results: Sequence[Span]) -> int:
        """A bucket is one group of calls, which NCCL merges."""
        if exchange.kind == "shift":
            return self._end.queue(self, self._shifting(operands, results))
        pairs = zip(operands, results, strict=True)
        return self._end.queue(self, [_collective(exchange, *pair) for pair in pairs])

    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        self.wait(self._end.queue(self, self._shifting(sent, received)))

    def _shifting(self, sent: Sequence[Span], received: Sequence[Span]) -> list[tuple[Any, ...]]:
        return [
            (name, _address(span), span.nbytes, nccl.BYTE, (self.rank + step) % self.count)
            for name, spans, step in (("ncclSend", sent, 1), ("ncclRecv", received, -1))
            for span in spans
        ]

    def wait(self, ticket: int) -> None:
        with self._end.card.context:
            self._end.follow(self._end.card.context.stream, ticket)

    def abandon(self, cause: BaseException) -> None:
        self._end.fabric.fail(self._end, cause)


def _collective(exchange: Exchange, operand: Span, result: Span) -> tuple[Any, ...]:
    places = _address(operand), _address(result)
    if exchange.kind == "all_gather":
        return "ncclAllGather", *places, operand.nbytes, nccl.BYTE
    name = "ncclAllReduce" if exchange.kind == "all_reduce" else "ncclReduceScatter"
    count = result.nbytes // dtypes.named(exchange.dtype).itemsize
    return name, *places, count, nccl.DTYPES[exchange.dtype], nccl.SUM


def _address(span: Span) -> int:
    address: int = span.memory.handle + span.offset
    return address
