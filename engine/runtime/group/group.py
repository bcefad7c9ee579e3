"""A group of devices as one: values that are spread over it, and plans that run side by side."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.base import dtypes
from engine.base.errors import DeviceError
from engine.base.placement import (
    Region,
    Sharding,
    Split,
    is_dry,
    line_through,
    members,
    mesh_of,
    part_shape,
    place_in,
    region,
    replicated,
    spans_processes,
)
from engine.runtime.device import Device, Memory
from engine.runtime.group import job
from engine.runtime.group.link import Abandoned, DryLink, HostLink, Link, Links, LocalLink

T = TypeVar("T")
Connect = Callable[["Group"], Sequence[Links]]  # for the group's devices in this process, or none
_LONGEST_DRY_RING = 16  # devices. A longer one is planned as single exchanges, of the same bytes.
_turn = threading.Lock()  # two groups that share devices would wait for each other


class Spread:
    """A value's memory on each of the group's devices in this process."""

    __slots__ = ("device", "parts", "sharding")

    def __init__(self, device: Group, parts: list[Memory], sharding: Sharding) -> None:
        self.device, self.parts, self.sharding = device, parts, sharding

    def copy(self) -> Spread:
        return Spread(self.device, [part.copy() for part in self.parts], self.sharding)


class Group:
    """Of dry devices it has only the first, which gets whatever does not divide evenly."""

    is_host = False

    def __init__(
        self,
        name: str,
        get: Callable[[str], Device],
        connect: Connect | None,
        link_sums: frozenset[dtypes.DType],
    ) -> None:
        names = members(name)
        self.name, self.count, self.mesh = name, len(names), mesh_of(name)
        self._connect, self._link_sums = connect, link_sums
        self.world = job.world() if spans_processes(name) else None
        if spans_processes(name) and (self.world.size if self.world else 1) != self.count:
            raise DeviceError(
                f"{name} needs {self.count} processes; start them with `mpirun -n {self.count}`"
            )
        self.ranks = (
            [self.world.rank] if self.world else [*range(1 if is_dry(name) else self.count)]
        )
        self.places = [place_in(self.mesh, rank) for rank in self.ranks]
        self.devices = [get(names[rank].partition("@")[0]) for rank in self.ranks]
        self._threads = [
            futures.ThreadPoolExecutor(1, "engine", device.join_group, (self.count,))
            for device in (self.devices if self.ranks[1:] else ())
        ]

    def line(self, rank: int, axis: int) -> range:
        return line_through(self.mesh, rank, axis)

    def title(self, rank: int) -> str:
        return self.world.title(rank) if self.world else f"rank {rank} ({members(self.name)[rank]})"

    def gather(self, values: list[T]) -> list[T]:
        """From one for each of `devices`, to one for each member."""
        return self.world.gather("is connecting its device", values[0]) if self.world else values

    @functools.cached_property
    def links(self) -> Sequence[Links]:
        if is_dry(self.name):
            sums = frozenset({dtypes.float32}) if self.count > _LONGEST_DRY_RING else frozenset()
            return [
                Links([DryLink(self.devices[0], n, self._link_sums or sums) for n in self.mesh])
            ]
        if self._connect and (found := self._connect(self)):
            return found
        axes: list[list[Link]] = [[] for _ in self.ranks]
        for axis in range(len(self.mesh)):
            for line in dict.fromkeys(self.line(rank, axis) for rank in self.ranks):
                if self.world:
                    axes[0].append(HostLink(self.devices[0], self.world, line))
                    continue
                ring = LocalLink.ring([self.devices[rank] for rank in line])
                for rank, link in zip(line, ring, strict=True):
                    axes[rank].append(link)
        return list(map(Links, axes))

    def side_by_side(self, work: Callable[[int], T]) -> list[T]:
        """`work(n)` for the n-th of `devices`, each in its own thread."""
        if not self._threads:
            return [work(0)]
        with _turn:
            started = [thread.submit(work, n) for n, thread in enumerate(self._threads)]
            try:
                futures.wait(started)
            finally:  # after Ctrl-C too, as they are writing to memory
                futures.wait(started)
        if errors := [error for each in started if (error := each.exception())]:
            raise min(errors, key=lambda error: isinstance(error, Abandoned))
        return [each.result() for each in started]

    def run(self, work: Callable[[int], None], stamp: int) -> None:
        """Plans whose exchanges have that stamp. Processes first see that theirs are the same."""
        links = self.links
        if self.world and stamp:
            self.world.gather(f"runs the plan {stamp:08x}", None)

        def attempt(number: int) -> None:
            try:
                work(number)
            except BaseException as error:
                vars(self).pop("links", None)  # the next run makes new ones
                for each in (links[number], *links):
                    for link in each.axes:
                        link.abandon(error)
                raise

        self.side_by_side(attempt)

    def regions(self, shape: Sequence[int], sharding: Sharding) -> list[Region]:
        """What each of `devices` has."""
        return [region(tuple(shape), sharding, place) for place in self.places]

    def upload(self, array: NDArray[Any], sharding: Sharding | None = None) -> Spread:
        sharding = sharding or replicated(self.name)
        pairs = zip(self.devices, self.regions(array.shape, sharding), strict=True)
        return Spread(
            self, [device.upload(array[index_of(own)]) for device, own in pairs], sharding
        )

    def download(self, memory: Spread, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """This process must hold all of the value."""
        self.raise_faults()
        if is_dry(self.name) or not any(isinstance(x, Split) for x in memory.sharding):
            return self.devices[0].download(memory.parts[0], shape, dtype)
        whole, sharding = np.empty(shape, dtype), memory.sharding
        regions = self.regions(shape, sharding)
        for own, number in {own: n for n, own in enumerate(regions)}.items():
            sizes = part_shape(whole.shape, sharding, self.places[number])
            whole[index_of(own)] = self.devices[number].download(memory.parts[number], sizes, dtype)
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


def index_of(part: Region) -> tuple[Any, ...]:
    """For NumPy. It selects a view if each dimension has one run."""
    if all(len(runs) <= 1 for runs in part):
        return (*(slice(runs[0].start, runs[0].stop) if runs else slice(0) for runs in part), ...)
    return np.ix_(*(np.fromiter(itertools.chain(*runs), np.intp) for runs in part))
