"""A group of devices as one: values that are spread over it, and plans that run side by side."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import DeviceError
from engine.base.placement import (
    REPLICATED,
    Placement,
    Split,
    local_shape,
    members,
    spans_processes,
)
from engine.runtime.device import Device, Memory
from engine.runtime.group import mpi
from engine.runtime.group.link import Abandoned, Link, LocalLink

T = TypeVar("T")
Connect = Callable[[Sequence[Device], Any], Sequence[Link]]  # by devices and MPI's world, or None
_turn = threading.Lock()  # two groups that share devices would wait for each other


class Spread:
    """A value's memory on each of the group's devices in this process."""

    __slots__ = ("device", "parts", "placement")

    def __init__(self, device: Group, parts: list[Memory], placement: Placement) -> None:
        self.device, self.parts, self.placement = device, parts, placement

    def copy(self) -> Spread:
        return Spread(self.device, [part.copy() for part in self.parts], self.placement)


class Group:
    is_host = False

    def __init__(self, name: str, get: Callable[[str], Device], connect: Connect | None) -> None:
        names = members(name)
        self.name, self.count, self._connect = name, len(names), connect
        self._world = mpi.world() if spans_processes(name) else None
        if spans_processes(name) and (self._world.size if self._world else 1) != self.count:
            raise DeviceError(
                f"{name} needs {self.count} processes; start them with `mpirun -n {self.count}`"
            )
        self.ranks = [self._world.rank] if self._world else list(range(self.count))
        self.devices = [get(names[rank].partition("@")[0]) for rank in self.ranks]
        self._threads = [
            futures.ThreadPoolExecutor(1, "engine", device.join_group, (self.count,))
            for device in (() if self._world else self.devices)
        ]

    @functools.cached_property
    def links(self) -> Sequence[Link]:
        if self._connect and (found := self._connect(self.devices, self._world)):
            return found
        if self._world:
            return [mpi.MpiLink(self.devices[0], self._world)]
        return LocalLink.ring(self.devices)

    def side_by_side(self, work: Callable[[int], T]) -> list[T]:
        """`work(n)` for the n-th of `devices`, each in its own thread."""
        if self._world:
            return [work(0)]
        links = self.links

        def attempt(number: int) -> T:
            try:
                return work(number)
            except BaseException:
                for link in links:
                    link.abandon()
                raise

        with _turn:
            started = [thread.submit(attempt, n) for n, thread in enumerate(self._threads)]
            try:
                futures.wait(started)
            finally:  # after Ctrl-C too, as they are writing to memory
                futures.wait(started)
            if errors := [error for each in started if (error := each.exception())]:
                del self.links  # the next run makes new ones
                raise min(errors, key=lambda error: isinstance(error, Abandoned))
        return [each.result() for each in started]

    def upload(self, array: NDArray[Any], placement: Placement = REPLICATED) -> Spread:
        pairs = zip(self.devices, self.ranks, strict=True)
        parts = [device.upload(_part(array, placement, rank)) for device, rank in pairs]
        return Spread(self, parts, placement)

    def download(self, memory: Spread, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """This process must hold all of the value."""
        placement, whole = memory.placement, np.empty(shape, dtype)
        self.raise_faults()
        if not isinstance(placement, Split):
            return self.devices[0].download(memory.parts[0], shape, dtype)
        for device, rank, part in zip(self.devices, range(self.count), memory.parts, strict=True):
            found = device.download(part, local_shape(whole.shape, placement, rank), dtype)
            place = _part(whole, placement, rank)
            place[...] = found.reshape(place.shape)
        return whole

    def raise_faults(self) -> None:
        """Every device's record is cleared, so that one fault raises once."""
        errors = []
        for device in self.devices:
            try:
                device.raise_faults()
            except (IndexError, ValueError) as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _part(array: NDArray[Any], placement: Placement, rank: int) -> NDArray[Any]:
    """A view of a device's elements, in their order."""
    if not isinstance(placement, Split):
        return array
    runs = array.reshape(placement.runs(array.shape, placement.bounds[-1]))
    return runs[(slice(None),) * (placement.dim + 1) + (slice(*placement.bounds[rank : rank + 2]),)]
