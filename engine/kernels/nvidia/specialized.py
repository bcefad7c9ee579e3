"""Hopper's template: blocks that stay for many tiles, with a role for each warp.

The producer warp has the copy engine fill a ring of stages, and the consumer warpgroups multiply.
They run the epilogue too, unless there are finisher warps to do so while they start the next tile.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.dtypes import int32, int64, uint8
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.kernels.nvidia import ptx
from engine.kernels.nvidia.bulk import BoxLoader, PixelLoader, Transfer, slides
from engine.kernels.nvidia.drain import PIECE_BYTES, Drain, piece_count
from engine.kernels.nvidia.multipliers import Fragments, GroupMultiplier
from engine.kernels.nvidia.problem import COLUMN, LINE, Problem, round_up
from engine.kernels.nvidia.tiles import (
    GROUP,
    LINE_BYTES,
    SWIZZLE_BYTES,
    WARP,
    Schedule,
    Slice,
    Tile,
    Tiling,
)
from engine.kernels.template import Epilogue, Template

_REGISTER_FILE = 65536
_PRODUCER_REGISTERS, _MOST_REGISTERS = 40, 232  # of a thread
_BESIDE_SUMS = 32  # registers of a consumer that leaves the epilogue to finishers
_LEAST_FOR_EPILOGUE = 56  # registers
_GROUP_WARPS = GROUP // WARP
_BARRIER_BYTES = 8


class Registers(NamedTuple):
    """Of a thread. The warpgroups start equal, and then trade."""

    at_launch: int
    consumer: int
    other: int


def can_share_taps(problem: Problem) -> bool:
    """Whether the last window's taps read the same run of pixels, each a few pixels further on."""
    if not problem.windows or problem.left.transposed:
        return False
    slide = slides(problem)[-1]
    return slide.stride == 1 and slide.reach < problem.sizes[slide.pixel]


def _with_shared_taps(problem: Problem) -> tuple[Problem, list[int]]:
    """Take the last window's taps out of the depth, and return each one's shift down the rows.

    Each image row gains the pixels that only its taps read, whose results are dropped. The padding
    after one row and the padding before the next are the same zeros.
    """
    slide = slides(problem)[-1]
    width = problem.sizes[slide.pixel] + slide.reach
    before, after = slide.corners(width)
    width -= max(min(-before, after, slide.reach), 0)
    shifts = [slide.first_shift + tap * slide.dilation for tap in range(slide.taps)]
    return problem.resized({slide.pixel: width, slide.tap: 1}), shifts


class Specialized(Template):
    def __init__(
        self, problem: Problem, tiling: Tiling, cores: int, finishers: int, shares_taps: bool
    ) -> None:
        """`finishers` is 0, or as many warps as fill up the producer's one or two groups."""
        self.tiling, self.finishers, self.shifts = tiling, finishers, [0]
        self.name = f"wgmma_{tiling.rows}x{tiling.columns}"
        self.operands, self.splits = (problem.left.node, problem.right.node), tiling.splits
        if problem.windows:  # a line holds the channels of one tap
            channel = str(problem.left.axes[-1])
            problem = problem.resized({channel: round_up(problem.sizes[channel], LINE)})
        if shares_taps:
            problem, self.shifts = _with_shared_taps(problem)
        self.problem, self.schedule = problem, Schedule(problem, tiling)
        self.clusters = min(self.schedule.count, cores * tiling.resident // tiling.cluster)
        self.slices = (
            Slice(tiling.rows + max(self.shifts), problem.left.transposed),
            Slice(tiling.columns, problem.right.transposed),
        )
        self.stage_bytes = self.slices[0].nbytes + len(self.shifts) * self.slices[1].nbytes
        self.area_bytes = tiling.warps * PIECE_BYTES * (piece_count(tiling) if finishers else 1)
        self.consumers = tiling.warps // _GROUP_WARPS
        self.groups = self.consumers + 1 + finishers // _GROUP_WARPS

    @property
    def loaded_bytes(self) -> int:
        """Of a stage: all but the lines that round the left slice up."""
        left = self.slices[0]
        return self.stage_bytes - (0 if left.transposed else -left.extent % 8 * LINE_BYTES)

    @property
    def shared_bytes(self) -> int:
        barriers = 2 * (self.tiling.stages + 1) * _BARRIER_BYTES
        return self.tiling.stages * self.stage_bytes + self.area_bytes + barriers

    @property
    def registers(self) -> Registers | None:
        """None if the roles do not fit the register file."""

        def share(pool: int, groups: int) -> int:
            return min(pool // groups // 8 * 8, _MOST_REGISTERS)

        at_launch = share(_REGISTER_FILE // GROUP, self.groups * self.tiling.resident)
        pool = at_launch * self.groups
        if self.finishers:
            consumer = round_up(self.tiling.sums + _BESIDE_SUMS, 8)
            other = spare = share(pool - self.consumers * consumer, self.groups - self.consumers)
        else:
            other = _PRODUCER_REGISTERS
            consumer = share(pool - other, self.consumers)
            spare = consumer - self.tiling.sums
        # The assembler also wants each single wgmma to fit the count at the launch.
        fits = spare >= _LEAST_FOR_EPILOGUE and self.tiling.columns // 2 + _BESIDE_SUMS <= at_launch
        return Registers(at_launch, consumer, other) if fits else None

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        block, registers = _Block(k, self, operands, epilogue), self.registers
        assert registers
        with k.when(block.warp < self.tiling.warps):
            ptx.set_registers(k, registers.consumer, registers.at_launch)
            block.consume()
        with k.otherwise():
            ptx.set_registers(k, registers.other, registers.at_launch)
            with k.when(block.warp.eq(self.tiling.warps)), k.when(ptx.elect(k)):
                block.produce()
            if self.finishers:
                with k.otherwise():
                    block.finish()
        if self.tiling.cluster > 1:
            ptx.sync_cluster(k)  # a block must outlive its neighbour's arrivals


class _Ring:
    """Slots that one role fills and another empties, with a barrier for each direction."""

    def __init__(self, k: Builder, slots: int) -> None:
        self.k, self.slots = k, slots
        self._barriers = k.address(k.shared(int64, 2 * slots, _BARRIER_BYTES))
        self.slot, self._lap = (k.variable(k.const(0, int32)) for _ in range(2))

    def initialize(self, fillers: int, emptiers: int) -> None:
        for slot in range(self.slots):
            ptx.init_barrier(self.k, self.full(slot), fillers)
            ptx.init_barrier(self.k, self.empty(slot), emptiers)

    def full(self, slot: Value | int) -> Value:
        return self._barriers + slot * _BARRIER_BYTES

    def empty(self, slot: Value | int) -> Value:
        return self.full(slot + self.slots)

    def take(self, filled: bool) -> Value:
        """Wait until this thread's next slot is filled, or else empty, and return it."""
        slot, lap = self.slot.get(), self._lap.get()
        ptx.wait(self.k, *((self.full(slot), lap) if filled else (self.empty(slot), lap ^ 1)))
        wraps = slot.eq(self.slots - 1)
        self.slot.set(self.k.where(wraps, 0, slot + 1))
        self._lap.set(self.k.where(wraps, lap ^ 1, lap))
        return slot


class _Block:
    """The roles of one block, and the memory and barriers between them."""

    def __init__(
        self, k: Builder, template: Specialized, operands: Sequence[Array], epilogue: Epilogue
    ) -> None:
        self.k, self.template = k, template
        problem, tiling = self.problem, self.tiling = template.problem, template.tiling
        number = k.grid(template.clusters * tiling.cluster, template.groups * GROUP)
        k.kernel.resident_blocks, k.kernel.cluster = tiling.resident, tiling.cluster
        self.cluster, self.rank = number // tiling.cluster, number % tiling.cluster
        self.memory = k.shared(uint8, tiling.stages * template.stage_bytes, SWIZZLE_BYTES)
        area = k.shared(uint8, template.area_bytes, SWIZZLE_BYTES)
        self.drain = Drain(k, problem, Fragments(tiling, by_groups=True), area, epilogue)
        self.stages, self.results = _Ring(k, tiling.stages), _Ring(k, 1)
        left, right = template.slices
        self.left = (
            PixelLoader(k, problem, operands[0], left)
            if problem.windows
            else BoxLoader(k, problem, problem.left, operands[0], left, 1)
        )
        self.right = BoxLoader(k, problem, problem.right, operands[1], right, tiling.cluster)
        thread = k.thread().cast(int32)
        self.warp, self.lane = ptx.first_lane(k, thread // WARP) % 32, thread % WARP
        with k.when(thread.eq(0)):
            ptx.prefetch_tensor_map(k, self.left.map)
            ptx.prefetch_tensor_map(k, self.right.map)
            self.stages.initialize(1, tiling.warps * tiling.cluster)
            self.results.initialize(tiling.warps, max(template.finishers, 1))
            ptx.fence_async_proxy(k)
        if tiling.cluster > 1:
            ptx.sync_cluster(k)
        else:
            k.barrier()

    @contextlib.contextmanager
    def _tiles(self) -> Iterator[Tile]:
        schedule = self.template.schedule
        with self.k.loop(self.cluster, schedule.count, self.template.clusters) as number:
            yield schedule.tile(self.k, number, self.rank)

    def _stage(self, slot: Value) -> tuple[Value, Value]:
        start = self.k.address(self.memory) + slot * self.template.stage_bytes
        return start, start + self.template.slices[0].nbytes

    def produce(self) -> None:
        k, problem, template = self.k, self.problem, self.template
        with self._tiles() as tile, k.loop(tile.first_step, tile.stop_step) as step:
            indices = {**tile.batch, **problem.rows.split(tile.row), COLUMN: tile.column}
            indices |= problem.depth.split(step * LINE)
            slot = self.stages.take(filled=False)
            (left, right), barrier = self._stage(slot), self.stages.full(slot)
            ptx.arrive_expecting(k, barrier, template.loaded_bytes)
            self.left.load(Transfer(left, barrier), indices, self.rank)
            for tap in range(len(template.shifts)):
                if tap:
                    indices[problem.windows[-1].inner] = k.const(tap, k.index)
                shared = right + tap * template.slices[1].nbytes
                self.right.load(Transfer(shared, barrier), indices, self.rank)

    def _release(self, slot: Value) -> None:
        """Tell every producer that writes to this block that the warp has read a stage."""
        with self.k.when(self.lane < self.tiling.cluster):
            if self.tiling.cluster > 1:
                ptx.arrive_in_cluster(self.k, self.stages.empty(slot), self.lane)
            else:
                ptx.arrive(self.k, self.stages.empty(slot))

    def _arrive_as_warp(self, barrier: Value) -> None:
        ptx.sync_warp(self.k)
        with self.k.when(self.lane.eq(0)):
            ptx.arrive(self.k, barrier)

    def consume(self) -> None:
        k, template, drain = self.k, self.template, self.drain
        with self._tiles() as tile:
            multiplier = GroupMultiplier(k, self.problem, self.tiling, template.slices, self.warp)
            previous = k.variable(k.const(0, int32))
            with k.loop(tile.first_step, tile.stop_step) as step:
                slot = self.stages.take(filled=True)
                multiplier.start(*self._stage(slot), template.shifts)
                ptx.wait_for_group_products(k, 1)  # the step before, while this one runs
                with k.when(step > tile.first_step):
                    self._release(previous.get())
                previous.set(slot)
            multiplier.finish()
            self._release(previous.get())
            if template.finishers:
                self.results.take(filled=False)
                for piece in range(drain.pieces):
                    drain.write(self.warp * drain.pieces + piece, multiplier.sums, piece)
                self._arrive_as_warp(self.results.full(0))
            else:
                drain.run(tile, self.warp, multiplier.sums)

    def finish(self) -> None:
        pieces = self.drain.pieces
        with self._tiles() as tile:
            self.results.take(filled=True)
            first = self.warp - (self.tiling.warps + 1)
            with self.k.loop(first, self.tiling.warps * pieces, self.template.finishers) as slot:
                self.drain.finish(slot, tile, slot // pieces, slot % pieces)
            self._arrive_as_warp(self.results.empty(0))
