"""The records in which a target describes its matrix instructions and its asynchronous copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.base.dtypes import DType, carrier
from engine.ir.program import Value, Variable
from engine.ir.tiles.layout import Digit, Dimension, Layout, layout_of

if TYPE_CHECKING:
    from engine.ir.builder import Builder
    from engine.ir.tiles.memory import Access, GlobalTile, SharedTile

Grid = Sequence[Sequence[Value]]  # a thread's elements of a tile, row by row
Sums = Sequence[Sequence[Variable]]


class Asynchrony(NamedTuple):
    """Of an instruction that reads shared memory by itself, while the threads go on."""

    publish: Callable[[Builder], None]  # lets it see this thread's writes
    begin: Callable[[Builder], None]  # and `commit`: around a group of products
    commit: Callable[[Builder], None]
    wait: Callable[[Builder, int], None]  # until at most so many groups are unfinished
    pin: Callable[[Builder, Sequence[Value]], Sequence[Value]]  # keeps their uses after this point


@dataclass(frozen=True, eq=False, repr=False)
class MatrixInstruction:
    """sums += left × rightᵀ, by some threads together.

    In `multiply(k, sums, left, right, adds)` an operand is a grid in which narrow elements are
    packed into 32-bit words. An asynchronous one takes its right operand, and perhaps its left, as
    a `SharedTile`, and a whole row of sums at once. Only it may be told that it does not add.
    """

    name: str
    operand: DType
    total: DType
    threads: int
    warp: int  # those of them that run in lockstep
    sums: Layout  # [rows, columns]
    left: Layout  # [rows, depth]
    right: Layout  # [columns, depth]
    multiply: Callable[[Builder, Sums, Any, Any, bool], None]
    asynchrony: Asynchrony | None = None
    swizzles: bool = True  # whether it reads swizzled tiles, or else lines that are equally apart
    # Faster ways than plain accesses, for a warp and a swizzled tile, where they apply. `load`
    # takes the lane, the tile, the `offsets` of its rows, and whether it is the left operand.
    load: (
        Callable[[Value, SharedTile, Sequence[int], bool], Iterator[Sequence[Value]] | None] | None
    ) = None
    store: Callable[[Value, SharedTile, Grid], None] | None = None  # one instruction's rows, packed
    right_operand: DType | None = None  # where it is another than the left one
    transposes: bool = True  # whether it can read an operand that is not contiguous along the depth
    approximate: bool = False  # whether it adds with fewer bits than its sums have
    promoted: bool = False  # whether `dot` makes up for that, by adding short sums itself

    def __repr__(self) -> str:
        return ".".join([self.name, *dict.fromkeys(x.name for x in self.operand_types)])

    @property
    def operand_types(self) -> tuple[DType, DType]:
        return self.operand, self.right_operand or self.operand

    @property
    def element(self) -> DType:
        """What a kernel holds an operand in."""
        return carrier(self.operand)

    @property
    def depth(self) -> int:
        return self.left.columns.size

    @property
    def packing(self) -> int:
        """Elements in a register."""
        return max(32 // self.operand.bits, 1)

    @property
    def chains(self) -> bool:
        """Whether sums lie as its left operand does, and so can become one in registers."""
        own, wanted = self.sums.columns, self.left.columns
        threads = [[x for x in dimension.digits if x.stride] for dimension in (own, wanted)]
        return self.depth > 1 and threads[0] == threads[1] and own.run == wanted.run

    def tiled(self, rows: int, columns: int, down: int, across: int = 1) -> Layout:
        """For a larger tile of sums, cut among `down` × `across` groups of its threads."""

        def cut(own: Dimension, size: int, groups: int, stride: int) -> Dimension:
            return own.inside(Digit(groups, stride), Digit(size // (groups * own.size)))

        return Layout(
            cut(self.sums.rows, rows, down, self.threads),
            cut(self.sums.columns, columns, across, self.threads * down),
        )


def _outer_product(k: Builder, sums: Sums, left: Grid, right: Grid, adds: bool) -> None:
    """In vectors, which leave the optimizer fewer instructions to look at."""
    line = k.pack([b for (b,) in right])
    for totals, (a,) in zip(sums, left, strict=True):
        vector = k.fma(a, line, k.pack([total.get() for total in totals]))
        for lane, total in enumerate(totals):
            total.set(vector[lane])


@functools.cache
def multiply_add(dtype: DType, down: int = 4, across: int = 8, run: int = 4) -> MatrixInstruction:
    """The instruction that every target has. Each of some threads takes `run` × `run` sums."""
    sums = layout_of([Digit(down, across), Digit(run)], [Digit(across, 1), Digit(run)])
    left, right, threads = Layout(sums.rows), Layout(sums.columns), down * across
    return MatrixInstruction(
        "fma", dtype, dtype, threads, threads, sums, left, right, _outer_product
    )


@dataclass(frozen=True, repr=False)
class AsynchronousCopies:
    """Of one 16-byte vector by each thread, from global to shared memory, in groups."""

    start: Callable[[Value, GlobalTile, Access], None]  # to a shared address
    commit: Callable[[Builder], None]
    wait: Callable[[Builder, int], None]  # until at most so many groups are unfinished

    def __repr__(self) -> str:
        return "asynchronous"
