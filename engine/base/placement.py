"""How a value lies on a group of devices, and the names of such groups.

A group is a device like any other to the graph. Its name joins its members' with commas, as in
`cpu:0,cpu:1`. A member in another process of an MPI job has that rank after it, as in `cuda:0@3`.
"""

from __future__ import annotations

import itertools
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


Placement = Replicated | Partial | Split
REPLICATED = Replicated()


def alike(a: Placement, b: Placement) -> bool:
    """Whether each device holds the same under both."""
    return replace(a, weak=b.weak) == b if isinstance(a, Split) and isinstance(b, Split) else a == b


def local_shape(shape: Shape, placement: Placement, rank: int) -> Shape:
    if not isinstance(placement, Split):
        return shape
    dim = placement.dim
    return (*shape[:dim], placement.outer * placement.lengths[rank], *shape[dim + 1 :])


def is_group(device: str) -> bool:
    return "," in device


def spans_processes(device: str) -> bool:
    """Then computing anything there is collective: every process must ask for the same."""
    return "@" in device


def members(group: str) -> list[str]:
    return group.split(",")


META = "meta"  # the device whose tensors have shapes, but no values


def no_values() -> DeviceError:
    return DeviceError(
        "a tensor on meta has no values; give its module some with to_empty(device=...), "
        "or with load_state_dict(..., assign=True)"
    )
