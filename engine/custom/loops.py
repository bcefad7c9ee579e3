"""The loops of a custom kernel, as tasks and vectors on a CPU or as threads on a GPU."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from engine.base import expr
from engine.base.errors import CompileError
from engine.base.expr import Expr, ceil_div
from engine.base.opcodes import Op
from engine.custom.block_machine import BlockMachine, Setup
from engine.custom.machine import TileMachine
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.launch import TASK_ELEMENTS, block_size, each
from engine.ir.program import Value
from engine.kernels.loops.addressing import Addressing, known, lane
from engine.kernels.loops.schedule import threads_along


@dataclass(frozen=True, eq=False)
class Scope:
    lanes: int
    spread: Expr | None  # the index that differs between the lanes and threads inside it


class Loops:
    def __init__(self, k: Builder, narrowest: int, widest: int, setup: Setup | None = None) -> None:
        """`narrowest` is the least element size. `widest` is the longest `across`, or 0.

        With a `setup`, each program is a whole block of threads, which holds its tiles.
        """
        self.k, self.widest, self._planned = k, 0, widest
        self._lanes = 16 // max(narrowest, 2) if k.target.simt else k.target.vector_bytes // 2
        self._blocks = [Scope(1, None)]
        self._program = contextlib.ExitStack()
        self.started = self._stored = False
        # On a GPU, `_along` threads share a program, and this one is the `_turn`th.
        self._along, self._turn = 1, k.const(0, k.index)
        self._active: Value | bool = True
        self._share = Butterfly(k, 1, 1)
        self._setup, self.machine = setup, TileMachine(k)
        # The variables that were read, in order, and those from which open pipelines fetch.
        self.read: list[object] = []
        self.read_ahead: list[object] = []

    @property
    def tiles(self) -> TileMachine:
        if not self.started:
            raise CompileError("call k.program before making a tile")
        self.widest = max(self.widest, TASK_ELEMENTS)  # each program is work enough for a task
        return self.machine

    @property
    def block(self) -> Scope:
        return self._blocks[-1]

    def is_open(self, block: Scope) -> bool:
        return block in self._blocks

    def addressing(self) -> Addressing:
        return Addressing(self.k, self.block.lanes)

    def lanes_for(self, size: int) -> int:
        """A GPU's vectors divide the size. A CPU's leave a shorter one at the end."""
        whole = size & -size if self.k.target.simt else 1 << size.bit_length() - 1
        return min(self._lanes, whole)

    def program(self, sizes: Sequence[int]) -> list[Expr]:
        if self.started or len(self._blocks) > 1:
            raise CompileError("call k.program once, before any loop")
        self.started = True
        k, count, lanes = self.k, math.prod(sizes), 1
        if not self._planned:  # no loop to make vectors of, so neighbouring programs make them
            lanes = min(self._lanes, sizes[-1] & -sizes[-1])
        if self._setup:
            self._along = self._setup.threads
            item, self._turn = k.grid(count, self._along), k.thread()
            self._share, self.machine = Butterfly(k, 1, self._along), BlockMachine(k, self._setup)
        elif k.target.simt and self._planned:
            threads = block_size(k.target)
            self._along = threads_along(self._planned // self.lanes_for(self._planned), threads)
            across, thread = threads // self._along, k.thread()
            item = k.grid(ceil_div(count, across), threads) * across + thread // self._along
            self._turn, self._active = thread % self._along, item < count
            self._share = Butterfly(k, 1, self._along)
            item = k.minimum(item, count - 1)  # spare threads must still reach the barriers
        else:
            item = self._program.enter_context(
                each(k, count // lanes, lanes * self._planned or lanes)
            )
        self._blocks.append(Scope(lanes, None))
        return expr.unravel(known(item, count // lanes) * lanes + lane(lanes), sizes)

    def finish(self) -> None:
        if not self.started:
            raise CompileError("the kernel never calls k.program, which says how many run")
        if len(self._blocks) > 2:
            raise CompileError("a loop of the kernel was left early; `break` and `return` cannot")
        self._program.close()

    def _inside(self, block: Scope, index: Expr) -> Iterator[Expr]:
        self._blocks.append(block)
        yield index
        if self._blocks.pop() is not block:
            raise CompileError("a loop of the kernel was left early; `break` cannot do that")

    def in_order(self, start: int, stop: int, step: int) -> Iterator[Expr]:
        if count := len(range(start, stop, step)):
            with self.k.loop(0, count) as turn:
                yield from self.nested(known(turn, count) * step + start)

    def nested(self, index: Expr) -> Iterator[Expr]:
        """The body of a loop whose steps run in order."""
        return self._inside(Scope(self.block.lanes, self.block.spread), index)

    def across(self, size: int) -> Iterator[Expr]:
        if not self.started:
            raise CompileError("call k.program before any loop")
        if self.block.spread is not None:
            raise CompileError("k.across, k.sum, k.max and k.min do not nest; use k.range inside")
        if not size:
            return
        self._stored = False
        self.widest, lanes = max(self.widest, size), self.lanes_for(size)
        unroll = 4 if self.k.target.simt and size // lanes >= 4 * self._along else 1
        with self.k.loop(self._turn, size // lanes, self._along, unroll) as vector:
            index = known(vector, size // lanes) * lanes + lane(lanes)
            yield from self._inside(Scope(lanes, index), index)
        if rest := size % lanes:
            index = lane(rest) + (size - rest)
            yield from self._inside(Scope(rest, index), index)
        if self._stored:
            self._order_stores()

    def combined(self, combine: Op, partial: Value) -> Value:
        """The total over a vector's lanes and the program's threads."""
        return self._share(combine, self.k.fold(combine, partial))

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Outside `across`, all of a program's threads have the value, and one stores it."""
        self._stored, alone = True, self._along > 1 and self.block.spread is None
        with self.k.when(self._turn.eq(0) & self._active if alone else self._active):
            yield
        if alone:
            self._order_stores()

    def _order_stores(self) -> None:
        """A later store to the same element may come from another of the program's threads."""
        if self._along > 1:
            self.k.barrier()
