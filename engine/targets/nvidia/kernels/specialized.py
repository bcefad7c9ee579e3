"""Hopper's own GEMM: persistent blocks with warp specialization.

The producer warp has the copy engine fill a ring of stages, and the consumer warpgroups multiply.
They run the epilogue too, unless there are epilogue warps to do so while they start the next tile.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from engine.base.dtypes import bool_, int32, uint8
from engine.base.expr import round_up
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.tiles.dot import dot, products, wait
from engine.ir.tiles.memory import SWIZZLE_BYTES, VECTOR_BYTES, SharedTile, allocate
from engine.ir.tiles.registers import ThreadBlock, TileVariable, full
from engine.kernels.gemm.drain import Drain, Pieces
from engine.kernels.gemm.operands import arrangement
from engine.kernels.gemm.problem import COLUMN, Problem
from engine.kernels.gemm.template import Epilogue, Template
from engine.kernels.gemm.tiling import Schedule, Tiling, WorkTile
from engine.targets.nvidia import ptx
from engine.targets.nvidia.instructions import WARP, WARPGROUP
from engine.targets.nvidia.kernels.bulk import Box, BoxLoader, PixelLoader, box_of, slides
from engine.targets.nvidia.kernels.ring import BARRIER_BYTES, Ring
from engine.targets.nvidia.kernels.sizes import (
    AMPLE_REGISTERS,
    LEAST_SPARE_REGISTERS,
    REGISTER_FILE,
    line_of,
)

_PRODUCER_REGISTERS, _MOST_REGISTERS = 40, 232  # of a thread
_BESIDE_SUMS = 32  # registers of a consumer that leaves the epilogue to other warps
_GROUP_WARPS = WARPGROUP // WARP


class Registers(NamedTuple):
    """Of a thread. The warpgroups start equal, and trade if the consumers need more."""

    at_launch: int
    consumer: int
    other: int


class Run(NamedTuple):
    """A problem as the copy engine goes through it.

    A stage has one left tile, and a right one for each of `shifts`, which meets the left one from
    that row on.
    """

    problem: Problem
    shifts: tuple[int, ...] = (0,)


def runs(problem: Problem) -> Iterator[Run]:
    """The plain one, and if possible one in which the last window's taps share a left tile."""
    if not problem.windows:
        yield Run(problem)
        return
    channel = str(problem.left.axes[-1])  # a line holds the channels of one tap alone
    problem = problem.resized(
        {channel: round_up(problem.sizes[channel], line_of(problem.left.node.dtype))}
    )
    yield Run(problem)
    slide = slides(problem)[-1]
    if problem.left.transposed or slide.stride != 1 or slide.reach >= problem.sizes[slide.pixel]:
        return
    # Each image row gains the pixels that only its taps read, whose results are dropped. The
    # padding after one row and the padding before the next are the same zeros.
    width = problem.sizes[slide.pixel] + slide.reach
    before, after = slide.corners(width)
    width -= max(min(-before, after, slide.reach), 0)
    shifts = tuple(slide.first_shift + tap * slide.dilation for tap in range(slide.taps))
    yield Run(problem.resized({slide.pixel: width, slide.tap: 1}), shifts)


class Specialized(Template):
    def __init__(self, run: Run, tiling: Tiling, cores: int, epilogue_warps: int) -> None:
        """`epilogue_warps` is 0, or as many warps as fill up the producer's group and any more."""
        problem, self.shifts = run
        self.tiling, self.cores, self.epilogue_warps = tiling, cores, epilogue_warps
        self.name = f"wgmma_tma_{tiling.rows}x{tiling.columns}"
        self.operands, self.splits = problem.nodes, tiling.splits
        self.problem, self.schedule = problem, Schedule(problem, tiling)
        self.blocks = min(self.schedule.count, cores)
        self.extents = tiling.rows + max(self.shifts), tiling.columns
        left, right = self.arrangements = (
            arrangement(problem.left, self.extents[0], tiling),
            arrangement(problem.right, self.extents[1], tiling),
        )
        self.stage_bytes = left.nbytes + len(self.shifts) * right.nbytes
        self.consumer_warps = tiling.threads // WARP
        self.consumers = tiling.down
        self.groups = self.consumers + 1 + epilogue_warps // _GROUP_WARPS
        self.launched_warps = self.blocks * self.groups * _GROUP_WARPS

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.problem, self.tiling)

    @cached_property
    def tail(self) -> Specialized | None:
        """For the sizes of a tile's last steps."""
        tail = self.problem.tail
        return Specialized(Run(tail), self.tiling, self.cores, 0) if tail else None

    @property
    def area_bytes(self) -> int:
        return (
            self.consumer_warps
            * self.pieces.nbytes
            * (self.pieces.count if self.epilogue_warps else 1)
        )

    @cached_property
    def boxes(self) -> tuple[Box, Box]:
        problem, (left, right) = self.problem, self.extents
        return box_of(problem, problem.left, left), box_of(problem, problem.right, right)

    @cached_property
    def filled(self) -> int:
        """The depth that a step multiplies."""
        return round_up(min(box.depth for box in self.boxes), self.tiling.instruction.depth)

    @property
    def has_one_right_tile(self) -> bool:
        takes_all_steps = not (self.problem.tail or self.problem.product.bound)
        return self.schedule.count == self.schedule.down and takes_all_steps

    @property
    def keeps_right(self) -> bool:
        """Whether each stage would only ever get the same right tiles again."""
        return self.has_one_right_tile and not self.tiling.stages % self.schedule.all_steps

    def retiled(self, **changes: Any) -> Specialized:
        run = Run(self.problem, self.shifts)
        return Specialized(run, self.tiling._replace(**changes), self.cores, self.epilogue_warps)

    def stages_in(self, nbytes: int) -> int:
        barriers = 2 * BARRIER_BYTES  # of each stage, and of the area
        return (nbytes - self.area_bytes - barriers) // (self.stage_bytes + barriers)

    @cached_property
    def registers(self) -> Registers:
        def share(pool: int, groups: int) -> int:
            return min(pool // groups // 8 * 8, _MOST_REGISTERS)

        at_launch = share(REGISTER_FILE // WARPGROUP, self.groups)
        wanted = _BESIDE_SUMS if self.epilogue_warps else AMPLE_REGISTERS
        busy = self.tiling.sums + self.tiling.short_sums + _BESIDE_SUMS
        if at_launch - self.tiling.sums >= wanted and at_launch >= busy:
            return Registers(at_launch, at_launch, at_launch)
        pool = at_launch * self.groups
        if not self.epilogue_warps:
            consumer = share(pool - _PRODUCER_REGISTERS, self.consumers)
            return Registers(at_launch, consumer, _PRODUCER_REGISTERS)
        consumer = round_up(busy, 8)
        other = share(pool - self.consumers * consumer, self.groups - self.consumers)
        return Registers(at_launch, consumer, other)

    @property
    def spare_registers(self) -> int:
        """Of a thread that runs the epilogue, beside any sums."""
        registers = self.registers
        return registers.other if self.epilogue_warps else registers.consumer - self.tiling.sums

    @property
    def fits_registers(self) -> bool:
        """The assembler also wants each single wgmma to fit the count at the launch."""
        widest = self.tiling.columns // 2 + _BESIDE_SUMS
        busy = self.tiling.sums + self.tiling.short_sums + _BESIDE_SUMS
        at_launch, consumer, _ = self.registers
        has_room = widest <= at_launch and busy <= consumer <= _MOST_REGISTERS
        return has_room and self.spare_registers >= LEAST_SPARE_REGISTERS

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        block, registers = _Roles(k, self, operands, epilogue), self.registers
        trades = registers.consumer != registers.at_launch
        with k.when(block.threads.warp < self.consumer_warps):
            if trades:
                ptx.set_registers(k, registers.consumer, registers.at_launch)
            block.consume()
        with k.otherwise():
            if trades:
                ptx.set_registers(k, registers.other, registers.at_launch)
            with k.when(block.threads.warp.eq(self.consumer_warps)), k.when(ptx.elect(k)):
                block.produce()
            if self.epilogue_warps:
                with k.otherwise():
                    block.finish()


class _Part(NamedTuple):
    """Of the depth: the product's own, or its tail."""

    template: Specialized
    left: PixelLoader | BoxLoader
    right: BoxLoader

    @staticmethod
    def of(k: Builder, template: Specialized, arrays: Sequence[Array]) -> _Part:
        problem, (rows, columns) = template.problem, template.extents
        left = (
            PixelLoader(k, problem, arrays[0], rows)
            if problem.windows
            else BoxLoader(k, problem, problem.left, arrays[0], rows)
        )
        return _Part(template, left, BoxLoader(k, problem, problem.right, arrays[1], columns))


class _Roles:
    """The roles of one block, and the memory and barriers between them."""

    def __init__(
        self, k: Builder, template: Specialized, operands: Sequence[Array], epilogue: Epilogue
    ) -> None:
        self.k, self.template = k, template
        problem, tiling = self.problem, self.tiling = template.problem, template.tiling
        self.number = k.grid(template.blocks, template.groups * WARPGROUP)
        k.kernel.resident_blocks, self.warps = 1, template.consumer_warps
        self.threads = ThreadBlock(k, tiling.instruction, tiling.threads)
        (left, right), taps = template.arrangements, len(template.shifts)
        self.lefts = replace(allocate(k, left, tiling.stages), transposed=problem.left.transposed)
        self.rights = replace(
            allocate(k, right, taps * tiling.stages), transposed=problem.right.transposed
        )
        area = k.shared(uint8, template.area_bytes, SWIZZLE_BYTES)
        self.drain = Drain(self.threads, problem, template.pieces, area, epilogue)
        self.stages, self.results = Ring(k, tiling.stages), Ring(k, 1)
        self.parts = [_Part.of(k, template, operands[:2])]
        self.parts += [_Part.of(k, template.tail, operands[2:])] if template.tail else []
        self.stop = template.schedule.stop(k, operands)
        self.warp, self.lane = self.threads.warp, self.threads.lane
        with k.when(self.threads.thread.eq(0)):
            for part in self.parts:
                ptx.prefetch_tensor_map(k, part.left.map)
                ptx.prefetch_tensor_map(k, part.right.map)
            self.stages.initialize(1, self.warps)
            self.results.initialize(self.warps, max(template.epilogue_warps, 1))
        if any(box.depth < template.filled for box in template.boxes):
            self._clear_stages()
        self.threads.barrier()

    def _clear_stages(self) -> None:
        """What the loads leave out of an instruction's depth stays zero from here on."""
        k, nbytes = self.k, self.tiling.stages * self.template.stage_bytes
        with k.loop(self.threads.thread, nbytes // VECTOR_BYTES, k.kernel.threads) as vector:
            k.store(self.lefts.array.viewed_as(int32), vector * 4, k.const(0, int32, 4), 4)

    @contextlib.contextmanager
    def _tiles(self) -> Iterator[WorkTile]:
        schedule = self.template.schedule
        with self.k.loop(self.number, schedule.count, self.template.blocks) as number:
            yield schedule.tile(self.k, number, self.stop)

    def _stage(self, slot: Value) -> tuple[SharedTile, list[SharedTile]]:
        taps = len(self.template.shifts)
        return self.lefts.slot(slot), [self.rights.slot(slot * taps + n) for n in range(taps)]

    def _steps(self, tile: WorkTile, part: _Part) -> contextlib.AbstractContextManager[Value]:
        if part is self.parts[0]:
            return self.k.loop(tile.first_step, tile.stop_step)
        return self.k.loop(0, part.template.schedule.steps)

    def produce(self) -> None:
        with self._tiles() as tile:
            for part in self.parts:
                with self._steps(tile, part) as step:
                    self._load(tile, part, step)

    def _load(self, tile: WorkTile, part: _Part, step: Value) -> None:
        k, problem, taps = self.k, part.template.problem, len(part.template.shifts)
        size, keeps_right = self.tiling.instruction.operand.itemsize, self.template.keeps_right
        left_bytes, right_bytes = (
            k.const(box.outer * box.depth * size, int32) for box in part.template.boxes
        )
        indices = {**tile.batch, **problem.rows.split(tile.row), COLUMN: tile.column}
        indices |= problem.depth.split(step * self.tiling.depth)
        needs_right = self.stages.is_first_lap() if keeps_right else k.const(1, bool_)
        slot = self.stages.take(filled=False)
        (left, rights), barrier = self._stage(slot), self.stages.full(slot)
        ptx.arrive_expecting(k, barrier, left_bytes + k.where(needs_right, right_bytes * taps, 0))
        part.left.load(left.address(k), barrier, indices)
        with k.when(needs_right):
            for tap, right in enumerate(rights):
                if tap:
                    indices[problem.windows[-1].inner] = k.const(tap, k.index)
                part.right.load(right.address(k), barrier, indices)

    def _release(self, slot: Value) -> None:
        with self.k.when(self.lane.eq(0)):
            ptx.arrive(self.k, self.stages.empty(slot))

    def _arrive_as_warp(self, barrier: Value) -> None:
        self.k.warp_barrier()
        with self.k.when(self.lane.eq(0)):
            ptx.arrive(self.k, barrier)

    def consume(self) -> None:
        k, template, drain = self.k, self.template, self.drain
        instruction = self.tiling.instruction
        with self._tiles() as tile:
            sums = TileVariable.of(full(self.tiling.layout, k.const(0, instruction.total)))
            count = template.pieces.count
            if not template.epilogue_warps:
                drain.prefetch(tile, self.warp * count, (self.warp + 1) * count)
            self._multiply(tile, sums)
            if template.epilogue_warps:
                self.results.take(filled=False)
                for piece in range(count):
                    drain.write(self.warp * count + piece, sums, piece)
                self._arrive_as_warp(self.results.full(0))
            else:
                drain.run(tile, sums)

    def _multiply(self, tile: WorkTile, sums: TileVariable) -> None:
        k, instruction = self.k, self.tiling.instruction
        previous = k.variable(k.const(0, int32))
        for part in self.parts:
            own = part.template
            depth = min(round_up(own.problem.depth.size, instruction.depth), own.filled)
            with self._steps(tile, part) as step:
                slot = self.stages.take(filled=True)
                left, rights = self._stage(slot)
                with products(self.threads):
                    for shift, right in zip(own.shifts, rights, strict=True):
                        dot(self.threads, sums, left.at(shift, 0), right.T, depth)
                if instruction.promoted:  # its products have ended
                    self._release(slot)
                else:
                    wait(self.threads, 1)  # the step before, while this one runs
                    with k.when(own is not self.template or step > tile.first_step):
                        self._release(previous.get())
                    previous.set(slot)
        if not instruction.promoted:
            wait(self.threads, 0)
            self._release(previous.get())

    def finish(self) -> None:
        drain, epilogue_warps = self.drain, self.template.epilogue_warps
        count = self.template.pieces.count
        first, slots = self.warp - (self.warps + 1), self.warps * count
        with self._tiles() as tile:
            drain.prefetch(tile, first, slots, epilogue_warps)
            self.results.take(filled=True)
            with self.k.loop(first, slots * drain.shares, epilogue_warps) as number:
                slot, share = number // drain.shares, number % drain.shares
                drain.finish(slot, tile, slot // count, slot % count, share)
            self._arrive_as_warp(self.results.empty(0))
