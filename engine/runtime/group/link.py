"""One member's end of what connects a group, and the ring of the devices in one process."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from engine.base.dtypes import DType
from engine.runtime import profiling
from engine.runtime.device import Device, Executable, Span
from engine.runtime.group.segments import Segments
from engine.runtime.plan import Exchange, Plan


class Abandoned(Exception):
    """Another member failed, and its error is the one to show."""


class Link(ABC):
    """Unless a subclass does better, all is made of sending to the next device of a ring."""

    sums: frozenset[DType] = frozenset()  # that `start` can add up, in all_reduce or reduce_scatter
    overlaps = False  # whether `start` returns before the exchange is over

    def __init__(self, device: Device, rank: int, count: int) -> None:
        self.device, self.rank, self.count = device, rank, count
        self.stamp = 0  # of the plan that is running: equal on all members unless they disagree

    @abstractmethod
    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        """Send to the next member, and receive as much from the one before."""

    def load(self, plan: Plan) -> Executable:
        return Segments(plan, self)

    def start(self, exchange: Exchange, operands: Sequence[Span], results: Sequence[Span]) -> Any:
        """After the device's work so far. Returns what `wait` takes."""
        if exchange.kind == "shift":
            self._counted_shift(operands, results)
            return None

        def chunks(number: int) -> list[Span]:
            pairs = zip(operands, results, strict=True)
            return [whole.part(number % self.count * x.nbytes, x.nbytes) for x, whole in pairs]

        for destination, source in zip(chunks(self.rank), operands, strict=True):
            self.device.copy(destination, source)
        for newest, coming in itertools.pairwise(range(self.rank, self.rank - self.count, -1)):
            self._counted_shift(chunks(newest), chunks(coming))
        return None

    def wait(self, ticket: Any) -> None:  # noqa: B027 (only a link that overlaps has to)
        """Make the device's further work follow the exchange."""

    def abandon(self) -> None:  # noqa: B027 (a process of its own ends with its error)
        """Another member failed, so stop waiting for it. The link is of no use afterwards."""

    def _counted_shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        profiling.note_sent(self.device.name, sum(span.nbytes for span in sent))
        self.shift(sent, received)


class LocalLink(Link):
    """Each device has a thread, which copies from its neighbour's memory into its own."""

    def __init__(self, device: Device, rank: int, count: int, ring: list[LocalLink]) -> None:
        super().__init__(device, rank, count)
        self._ring = ring
        self._offers: SimpleQueue[Sequence[Span] | None] = SimpleQueue()
        self._receipts: SimpleQueue[Sequence[Span] | None] = SimpleQueue()

    @staticmethod
    def ring(devices: Sequence[Device]) -> list[LocalLink]:
        links: list[LocalLink] = []
        links += (LocalLink(each, rank, len(devices), links) for rank, each in enumerate(devices))
        return links

    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        self.device.synchronize()
        self._ring[(self.rank + 1) % self.count]._offers.put(sent)
        if (offered := self._offers.get()) is None:
            raise Abandoned
        for destination, source in zip(received, offered, strict=True):
            self.device.copy(destination, source)
        self.device.synchronize()
        self._ring[self.rank - 1]._receipts.put(())
        if self._receipts.get() is None:
            raise Abandoned

    def abandon(self) -> None:
        self._offers.put(None)
        self._receipts.put(None)
