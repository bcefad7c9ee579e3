"""What a family of kernels gets from the compiler, to make an operation of its own launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from engine.base.dtypes import DType
from engine.graph.node import Node, Shape
from engine.ir.builder import Builder
from engine.ir.program import Array, Kernel, Value


class Formula(Protocol):
    def __call__(self, index: Sequence[Value], along: int, lanes: int) -> Value:
        """Compute `lanes` neighbours along one dimension of a node that is not in memory.

        `index[along]` is a multiple of `lanes`, and all are in range: pad the node if need be.
        Each call emits the node's whole formula again.
        """


@dataclass(frozen=True, eq=False)
class Routine:
    """One kernel. `emit(k, operands, results, formulas)` sets the grid and writes all results."""

    name: str
    results: tuple[tuple[Shape, DType], ...]  # each is row-major
    flops: int
    emit: Callable[[Builder, Sequence[Array], Sequence[Array], Sequence[Formula]], None]


@dataclass(frozen=True, eq=False)
class Prebuilt:
    """A kernel whose buffers are its operands, its results, and the fault record if it `checks`."""

    name: str
    results: tuple[tuple[Shape, DType], ...]
    kernel: Kernel
    checks: bool
    flops: int = 0


class Collective(NamedTuple):
    """No kernel, but an exchange that the runtime makes. Each operand has one result."""

    name: str  # see `plan.Exchange`
    results: tuple[tuple[Shape, DType], ...]
    number: int  # keeps equal ones apart
    axis: int
    devices: int


class Launched(NamedTuple):
    """A KERNEL's arg. The sources after its operands are its formulas."""

    routine: Routine | Prebuilt | Collective
    operands: int
    facts: tuple[object, ...]  # all that the routine was made from


class Strided(NamedTuple):
    """Element i of a node is element offset + Σ i × strides of the operand `base`."""

    base: Node
    offset: int
    strides: tuple[int, ...]


class Launcher(Protocol):
    def strided(self, node: Node, aligned: int = 1) -> Strided:
        """The node where it lies, if that is affine with a last stride of 1; or else a copy.

        The offset and the other strides are multiples of `aligned`, and none is negative. A
        dimension that is broadcast or of size 1 has the stride 0.
        """

    def launch(
        self, routine: Routine, operands: Sequence[Node], formulas: Sequence[Node] = ()
    ) -> list[Node]:
        """The routine's results. Operands are provided row-major; two may be one array.

        The formulas have one shape.
        """
