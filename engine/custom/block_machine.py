"""A custom kernel's tiles in the registers and the shared memory of a block of threads."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from engine.base.dtypes import DType, float32, int64
from engine.base.opcodes import Op
from engine.custom.machine import Content, Shape, Sources, TileMachine
from engine.ir.builder import Builder
from engine.ir.launch import block_size
from engine.ir.program import Array, Kind, Value
from engine.ir.target import Target
from engine.ir.tiles.dot import as_operand, dot, products, wait
from engine.ir.tiles.instructions import MatrixInstruction, multiply_add
from engine.ir.tiles.layout import Digit, Dimension, Layout
from engine.ir.tiles.memory import VECTOR_BYTES, GlobalTile, SharedTile, all_of, allocate
from engine.ir.tiles.pipeline import Copies, Pipeline, is_plain
from engine.ir.tiles.registers import ThreadBlock, Tile, TileVariable, elementwise, full
from engine.ir.tiles.transfers import Memory, arrangement_for, load, store, store_shared


class Setup(NamedTuple):
    """The groups of the instruction's threads share the rows of every tile between them."""

    instruction: MatrixInstruction
    groups: int
    stages: int  # at most; with none, tiles are read where they lie

    @property
    def threads(self) -> int:
        return self.groups * self.instruction.threads


def setups(used: TileMachine, target: Target) -> Iterator[Setup]:
    """From the one that takes the most shared memory on."""
    height, width = (
        math.gcd(256, *(n for n in side if n > 1)) for side in zip(*used.shapes, strict=True)
    )

    def suits(instruction: MatrixInstruction) -> bool:
        depths = [depth for dtype, depth in used.dots if dtype is instruction.operand]
        fits = not height % instruction.sums.rows.size and not math.gcd(*depths) % instruction.depth
        return bool(depths) and fits and instruction.transposes

    threads = (4, 8) if target.max_threads >= 32 else (1, 1)
    plain = multiply_add(float32, *threads, 2 if width % 32 else 4)
    best = next(filter(suits, target.instructions), plain)
    for stages in range(used.stages, -1, -1):
        instruction = best if stages else plain
        most = block_size(target) // instruction.threads
        yield Setup(instruction, min(height // instruction.sums.rows.size, most), stages)


def _outlives_a_step(tile: Tile) -> bool:
    """Whether it may be the same in every step of the open loop, and so keep its registers.

    The assembler may then give those to another operand of an asynchronous product.
    """
    k, fresh = tile.grid[0][0].builder, set[int]()  # from this step's products or shared memory
    for x in k.body:
        reads = [*x.args, *[x.detail] * (x.op is Kind.GET)]
        is_new = x.op is Kind.ASSEMBLY or (x.op is Kind.LOAD and x.detail[0].space == "shared")
        if is_new or any(each.number in fresh for each in reads):
            fresh.update(each.number for each in [*x.results, *[x.detail] * (x.op is Kind.SET)])
    return k.body is not k.kernel.body and tile.grid[0][0].number not in fresh


@dataclass
class _Step:
    """Of a pipeline. Products of its tiles may run on into the next one, if nothing else waits."""

    arrays: Sequence[Array]  # of its slots, if it has the stages to spare
    body: object  # the loop's instructions
    touched: set[int] = field(default_factory=set)  # variables that it has read or written, by id
    running: list[TileVariable] = field(default_factory=list)


class BlockMachine(TileMachine):
    def __init__(self, k: Builder, setup: Setup) -> None:
        super().__init__(k)
        self._setup, self._block = setup, ThreadBlock(k, setup.instruction, setup.threads)
        self._steps: list[_Step] = []
        self._places: dict[object, SharedTile] = {}

    def _layout(self, shape: Shape) -> Layout:
        instruction, groups, _ = self._setup
        (rows, columns), (height, width) = instruction.sums, shape
        slabs = Digit(height // (groups * rows.size))
        rows = rows.inside(slabs, Digit(groups, instruction.threads))
        columns = columns.inside(Digit(width // columns.size))
        return Layout(rows if height > 1 else Dimension(), columns if width > 1 else Dimension())

    def _registers(self, tile: Content, shape: Shape) -> Tile:
        if isinstance(tile, Tile):
            return tile
        return load(self._block, tile, self._layout(shape), tile.array.dtype)

    def map(
        self, function: Callable[..., Value], shape: Shape, tiles: Sequence[tuple[Content, Shape]]
    ) -> Tile:
        if not tiles:
            return full(self._layout(shape), function())
        return elementwise(function, *(self._registers(*tile) for tile in tiles))

    def numbers(self, shape: Shape) -> Tile:
        positions = self._block.positions(self._layout(shape), int(shape[1] > 1))
        return elementwise(lambda x: x.cast(int64), positions)

    def _allocate(
        self, tile: Content, shape: Shape, dtype: DType, slots: int = 1, role: str = ""
    ) -> SharedTile:
        """Tiles with one `role` are never needed at once, so equal ones share their memory."""
        transposed = isinstance(tile, GlobalTile) and tile.transposed
        lines, length = shape[::-1] if transposed else shape
        arrangement = arrangement_for(self._setup.instruction, dtype, lines, length)
        if not role or (role, arrangement) not in self._places:
            self._places[role, arrangement] = allocate(self.k, arrangement, slots)
        return replace(self._places[role, arrangement], transposed=transposed)

    def copy(self, tile: Content, shape: Shape, dtype: DType, role: str = "") -> Any:
        if isinstance(tile, SharedTile if self._setup.stages else Memory):
            return tile
        to = self._allocate(tile, shape, dtype, role=role)
        self.k.barrier()  # an earlier step or product may still be reading it
        if isinstance(tile, Tile):
            store_shared(self._block, to, tile)
            self._block.barrier()
        else:
            copies = Copies(self._block, is_plain(to, tile))
            copies.start(to, tile)
            copies.commit()
            copies.wait(0)
        return to

    def reduce(self, combine: Op, tile: Content, shape: Shape) -> Tile:
        return self._block.reduce(combine, self._registers(tile, shape))

    def variable(self, start: Content, shape: Shape, dtype: DType) -> TileVariable:
        return TileVariable.of(self._registers(start, shape))

    def _touch(self, variable: TileVariable) -> None:
        for step in self._steps:
            step.touched.add(id(variable))
            if any(variable is other for other in step.running):
                wait(self._block, 0, variable)

    def read(self, variable: TileVariable, shape: Shape) -> Tile:
        self._touch(variable)
        return variable.get()

    def write(self, variable: TileVariable, tile: Content, shape: Shape) -> None:
        self._touch(variable)
        dtype = variable.grid[0][0].dtype
        variable.set(elementwise(lambda x: x.cast(dtype), self._registers(tile, shape)))

    def dot(
        self,
        sums: TileVariable,
        left: Content,
        right: Content,
        sizes: tuple[int, int, int],
        dtype: DType,
    ) -> None:
        (rows, columns, depth), block = sizes, self._block
        if block.instruction.operand is not dtype or block.instruction.depth == 1:
            block = copy.copy(block)
            block.instruction = multiply_add(sums.grid[0][0].dtype, 1, 1, 1)
        step = self._steps[-1] if self._steps else None
        runs_on = (
            step is not None
            and block is self._block
            and step.body is self.k.body
            and id(sums) not in step.touched
            and all(isinstance(x, SharedTile) and x.array in step.arrays for x in (left, right))
        )
        if not runs_on:
            self._touch(sums)
        right = self.copy(right, (depth, columns), dtype, "right")
        if isinstance(left, Tile) and not (block.instruction.asynchrony and _outlives_a_step(left)):
            left = as_operand(block, left, dtype)
        else:
            left = self.copy(left, (rows, depth), dtype, "left")
        with products(block):
            dot(block, sums, left, right, depth)
        if step and runs_on:
            step.running.append(sums)
        else:
            wait(block, 0, sums)

    def store(self, to: GlobalTile, tile: Content, shape: Shape) -> None:
        """One of the threads that hold an element of a vector writes it."""
        block, whole = self._block, self._layout((256, 256))
        tests = [block.first(whole[dim]).eq(0) for dim in (0, 1) if shape[dim] == 1]
        tile = self._registers(tile, shape)
        with self.k.when(all_of(tests)):
            store(block, replace(to, lanes=1) if tests else to, tile)
        self.k.barrier()  # a later store to the same element may be another thread's

    @contextlib.contextmanager
    def pipeline(
        self, steps: Value, sources: Sources, shapes: Sequence[Shape], stages: int
    ) -> Iterator[tuple[Value, Sequence[Content]]]:
        k, block = self.k, self._block
        with k.draft():
            likes = sources(steps)
        is_fast = k.target.copies is not None and all(
            x.lanes * x.array.dtype.itemsize >= VECTOR_BYTES for x in likes
        )
        stages = min(stages if is_fast else 1, self._setup.stages)
        slots = [
            self._allocate(x, shape, x.array.dtype, stages)
            for x, shape in zip(likes, shapes, strict=True)
        ]
        lag = int(block.instruction.asynchrony is not None and stages > 2)
        pipeline = Pipeline(Copies(block, is_fast), slots, sources, steps, stages, lag)
        k.barrier()  # an earlier run of this loop may still be reading the slots
        pipeline.start()
        with k.loop(0, steps) as number:
            tiles = pipeline.take(number)
            pipeline.refill(number)
            pipeline.commit()
            self._steps.append(step := _Step([x.array for x in slots] * lag, k.body))
            yield number, tiles
            self._steps.pop()
            if step.running:
                wait(block, len(step.running))
        if step.running:
            wait(block, 0, *step.running)
