"""Copies between the host and a card that leave the card's queue of work running."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from engine.base.expr import round_up
from engine.runtime.device import Memory
from engine.targets.nvidia.runtime.driver import Context

UNTIMED, _INDEPENDENT = 2, 1  # the flags of an event, and of a stream


class UploadRing:
    """Pinned pages through which uploads go, so that the host need not wait for the card.

    It waits only on coming round to a page that the card has not yet read.
    """

    PAGES, PAGE_BYTES = 8, 1 << 20

    def __init__(self, context: Context) -> None:
        self._driver, self._stream = context.driver, context.stream
        self._start = self._driver.create("cuMemHostAlloc", self.PAGES * self.PAGE_BYTES, 0)
        self._read = [self._driver.create("cuEventCreate", UNTIMED) for _ in range(self.PAGES)]
        self._page = self._used = 0

    def send(self, destination: int, source: int, nbytes: int) -> None:
        for done in range(0, nbytes, self.PAGE_BYTES):
            size = min(nbytes - done, self.PAGE_BYTES)
            place = self._reserve(size)
            ctypes.memmove(place, source + done, size)
            self._driver.call("cuMemcpyHtoDAsync_v2", destination + done, place, size, self._stream)

    def _reserve(self, nbytes: int) -> int:
        if self._used + nbytes > self.PAGE_BYTES:
            self._driver.call("cuEventRecord", self._read[self._page], self._stream)
            self._page, self._used = (self._page + 1) % self.PAGES, 0
            self._driver.call("cuEventSynchronize", self._read[self._page])
        place = self._start + self._page * self.PAGE_BYTES + self._used
        self._used += round_up(nbytes, 64)
        return place


class RecentRuns:
    """An event after each of the last few plans, so that a result can be read while others run."""

    KEPT = 4

    def __init__(self, context: Context) -> None:
        self._driver, self._stream = context.driver, context.stream
        self._aside = self._driver.create("cuStreamCreate", _INDEPENDENT)
        self._ends = [self._driver.create("cuEventCreate", UNTIMED) for _ in range(self.KEPT)]
        self._count = self.KEPT  # so that turn 0 is never recent

    def note(self, results: Sequence[Memory]) -> None:
        self._count += 1
        self._driver.call("cuEventRecord", self._ends[self._count % self.KEPT], self._stream)
        for memory in results:
            memory.turn = self._count

    def is_overtaken(self, memory: Memory) -> bool:
        """Whether a recent plan wrote it, and others have been queued since."""
        return 0 < self._count - memory.turn < self.KEPT

    def read(self, turn: int, copies: Sequence[tuple[Memory, NDArray[Any]]]) -> None:
        self._driver.call("cuStreamWaitEvent", self._aside, self._ends[turn % self.KEPT], 0)
        for memory, array in copies:
            places = array.ctypes.data, memory.handle
            self._driver.call("cuMemcpyDtoHAsync_v2", *places, array.nbytes, self._aside)
        self._driver.call("cuStreamSynchronize", self._aside)
