"""What a node's `arg` is, for the operations that need more than a number."""

from typing import Literal, NamedTuple

from engine.base.opcodes import Op


class Slicing(NamedTuple):
    dim: int
    start: int
    step: int


class Stepping(NamedTuple):
    """Of an UNFOLD, from window to window, and of a SKEW, from row to row."""

    dim: int
    step: int


class Reduction(NamedTuple):
    combine: Op
    axes: tuple[int, ...]


class Scanning(NamedTuple):
    combine: Op
    dim: int


class Sorting(NamedTuple):
    dim: int
    descending: bool


class Bounds(NamedTuple):
    size: int | None  # None where it is the check's second source
    wrap: bool  # whether a negative index counts from the end


class Scattering(NamedTuple):
    axes: tuple[int | None, ...]  # as a GATHER's arg: None for each dimension with an index node
    combine: Op | None


class Copy(NamedTuple):
    """Why a DENSE gives its source memory of its own, in row-major order.

    layout    a kernel wants it so
    output    it is a result of the plan
    fence     no earlier kernel may compute it; this one keeps its source's order
    scatter   a scatter writes into it
    """

    purpose: Literal["layout", "output", "fence", "scatter"] = "layout"
    owner: object = None  # keeps apart the copies that must not be merged
