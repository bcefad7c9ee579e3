"""One member's end of what connects a group, and the rings that any kind of device can make."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from engine.base.dtypes import DType
from engine.base.errors import DeviceError
from engine.runtime.device import Device, Executable, Span
from engine.runtime.group.segments import Segments
from engine.runtime.group.world import World
from engine.runtime.plan import Exchange, Plan


class Abandoned(DeviceError):
    """Another member failed, and its error is the one to show."""


class Link(ABC):
    """Unless a subclass does better, all is made of sending to the next device of a ring."""

    name: str  # for users
    sums: frozenset[DType] = frozenset()  # that `start` can add up, in all_reduce or reduce_scatter
    overlaps = False  # whether `start` returns before the exchange is over

    def __init__(self, device: Device, rank: int, count: int) -> None:
        self.device, self.rank, self.count = device, rank, count

    @abstractmethod
    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        """Send to the next member, and receive as much from the one before."""

    def start(self, exchange: Exchange, operands: Sequence[Span], results: Sequence[Span]) -> Any:
        """After the device's work so far. Returns what `wait` takes."""
        if exchange.kind == "shift":
            self.shift(operands, results)
            return None

        def chunks(number: int) -> list[Span]:
            pairs = zip(operands, results, strict=True)
            return [whole.part(number % self.count * x.nbytes, x.nbytes) for x, whole in pairs]

        for destination, source in zip(chunks(self.rank), operands, strict=True):
            self.device.copy(destination, source)
        for newest, coming in itertools.pairwise(range(self.rank, self.rank - self.count, -1)):
            self.shift(chunks(newest), chunks(coming))
        return None

    def wait(self, ticket: Any) -> None:  # noqa: B027 (only a link that overlaps has to)
        """Make the device's further work follow the exchange."""

    def abandon(self, cause: BaseException) -> None:  # noqa: B027 (a process ends with its error)
        """This member failed, so none may wait for it. The links are of no use afterwards."""


class Links:
    """A device's link along each axis of its group's mesh."""

    def __init__(self, axes: Sequence[Link]) -> None:
        self.axes, self.device = axes, axes[0].device

    def load(self, plan: Plan) -> Executable:
        return Segments(plan, self)


class LocalLink(Link):
    """Each device has a thread, which copies from its neighbour's memory into its own."""

    name = "copies within the process"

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

    def abandon(self, cause: BaseException) -> None:
        for link in self._ring:
            link._offers.put(None)
            link._receipts.put(None)


class HostLink(Link):
    """Between processes. A bucket travels as one message, through the hosts' memory."""

    def __init__(self, device: Device, world: World, line: range) -> None:
        super().__init__(device, line.index(world.rank), len(line))
        self._world, self._ends = world, (line[(self.rank + 1) % len(line)], line[self.rank - 1])
        self.name = world.name if device.is_host else f"{world.name} through host memory"

    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        ends = list(itertools.accumulate(span.nbytes for span in sent))
        outgoing, incoming = np.empty((2, ends[-1]), np.uint8)
        for span, piece in zip(sent, np.split(outgoing, ends[:-1]), strict=True):
            self.device.read(span.memory, piece, span.offset)
        self._world.shift(outgoing, incoming, *self._ends)
        for span, piece in zip(received, np.split(incoming, ends[:-1]), strict=True):
            self.device.write(span.memory, piece, span.offset)


class DryLink(Link):
    name = "none"

    def __init__(self, device: Device, count: int, sums: frozenset[DType]) -> None:
        super().__init__(device, 0, count)
        self.sums = sums

    def shift(self, sent: Sequence[Span], received: Sequence[Span]) -> None:
        pass
