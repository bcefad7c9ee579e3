"""How a value lies on a group of devices, and the names of such groups.

A group is a device like any other to the graph. Its name joins its members' with commas, as in
`cpu:0,cpu:1`. A member in another process of a job has that rank after it, as in `cuda:0@3`. A last
`/2` lays the members out in rows of 2: a mesh, whose first axis runs across the rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.base.errors import DeviceError
from engine.base.opcodes import Op

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Replicated:
    """Every device has the whole value."""


@dataclass(frozen=True)
class Partial:
    """Every device has a value of the whole shape, and the true one combines them."""

    combine: Op


@dataclass(frozen=True)
class Split:
    """`dim` is `outer` equal runs. Device r has bounds[r] to bounds[r + 1] of each.

    A `weak` split only saves memory: it is gathered for any use but to update the value itself.
    """

    dim: int
    bounds: tuple[int, ...]
    outer: int = 1
    weak: bool = False

    @staticmethod
    def even(dim: int, size: int, count: int, unit: int = 1, outer: int = 1) -> Split:
        """In whole units, of which the first devices get any that are left over."""
        each, rest = divmod(size // (unit * outer), count)
        return Split(dim, tuple(unit * (r * each + min(r, rest)) for r in range(count + 1)), outer)

    @property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    def runs(self, shape: Shape, *lengths: int) -> Shape:
        """The shape with `dim` as `outer` and then the lengths."""
        return (*shape[: self.dim], self.outer, *lengths, *shape[self.dim + 1 :])

    def carried(self, dim: int, size: int) -> Split | None:
        """The same shares of a dimension of another size, if they are whole."""
        own = self.outer * self.bounds[-1]
        if size == own:
            return replace(self, dim=dim)
        if not own or any(bound * size % own for bound in self.bounds):
            return None
        return replace(self, dim=dim, bounds=tuple(bound * size // own for bound in self.bounds))

    def holds_runs_of(self, other: Split) -> bool:
        """Whether each share is whole runs of the other, as rows of a batch are of its heads."""
        return not any(bound % (other.bounds[-1] or 1) for bound in self.bounds)

    def within(self, other: Split, rank: int) -> Split:
        """The same split of what is left to one device by another, which is `independent`."""
        share, whole = other.lengths[rank], other.bounds[-1] or 1
        if other.dim != self.dim:
            return self
        if self.holds_runs_of(other):
            return replace(self, bounds=tuple(bound // whole * share for bound in self.bounds))
        return replace(self, outer=self.outer * share // whole)


Placement = Replicated | Partial | Split
Sharding = tuple[Placement, ...]  # along each axis of the mesh
Region = tuple[tuple[range, ...], ...]  # for each dimension, the runs of indices that a device has
REPLICATED, SUMMED = Replicated(), Partial(Op.ADD)


def alike(a: Placement, b: Placement) -> bool:
    """Whether each device holds the same under both."""
    return replace(a, weak=b.weak) == b if isinstance(a, Split) and isinstance(b, Split) else a == b


def independent(a: Placement, b: Placement) -> bool:
    """Whether a value can lie so along two axes at once."""
    if not (isinstance(a, Split) and isinstance(b, Split) and a.dim == b.dim):
        return True
    return a.holds_runs_of(b) or b.holds_runs_of(a)


def local_shape(shape: Shape, placement: Placement, rank: int) -> Shape:
    if not isinstance(placement, Split):
        return shape
    dim = placement.dim
    return (*shape[:dim], placement.outer * placement.lengths[rank], *shape[dim + 1 :])


def part_shape(shape: Shape, sharding: Sharding, place: Sequence[int]) -> Shape:
    """Of what the device at that place in the mesh has."""
    sizes = list(shape)
    for split, rank in zip(sharding, place, strict=True):
        if isinstance(split, Split):
            share = split.bounds[rank + 1] - split.bounds[rank]
            sizes[split.dim] = sizes[split.dim] * share // (split.bounds[-1] or 1)
    return tuple(sizes)


def region(shape: Shape, sharding: Sharding, place: Sequence[int]) -> Region:
    runs = [[range(size)] for size in shape]
    for split, rank in zip(sharding, place, strict=True):
        if isinstance(split, Split):
            low, high, period = *split.bounds[rank : rank + 2], split.bounds[-1] or 1
            runs[split.dim] = [
                range(max(run.start, start + low), min(run.stop, start + high))
                for run in runs[split.dim]
                for start in range(run.start - run.start % period, run.stop, period)
            ]
    return tuple(tuple(filter(None, along)) for along in runs)


def is_group(device: str) -> bool:
    return "," in device


def spans_processes(device: str) -> bool:
    """Then computing anything there is collective: every process must ask for the same."""
    return "@" in device


def members(group: str) -> list[str]:
    return group.partition("/")[0].split(",")


def mesh_of(group: str) -> Shape:
    """How many devices lie along each axis."""
    count, width = group.count(",") + 1, group.partition("/")[2]
    return (count // int(width), int(width)) if width else (count,)


def place_in(mesh: Shape, rank: int) -> Shape:
    return tuple(rank // math.prod(mesh[axis + 1 :]) % size for axis, size in enumerate(mesh))


def line_through(mesh: Shape, rank: int, axis: int) -> range:
    """The ranks that exchange with this one along an axis, and itself."""
    step = math.prod(mesh[axis + 1 :])
    first = rank - place_in(mesh, rank)[axis] * step
    return range(first, first + mesh[axis] * step, step)


def replicated(group: str) -> Sharding:
    return (REPLICATED,) * (1 + ("/" in group))


DRY = "?"  # after the name of a device that makes plans and runs none, as in cuda:0?


def is_dry(device: str) -> bool:
    return DRY in device


META = "meta"  # the device whose tensors have shapes, but no values


def no_values() -> DeviceError:
    return DeviceError(
        "a tensor on meta has no values; give its module some with to_empty(device=...), "
        "or with load_state_dict(..., assign=True)"
    )
