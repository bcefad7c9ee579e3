"""Attention's feed on Hopper: persistent blocks with warp specialization.

One thread has the copy engine fill a ring for each bundle. Each consumer warpgroup takes 64 rows,
and works on its softmax while the tensor cores serve the others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from engine.base.dtypes import int32, int64
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import TensorMap, Value
from engine.ir.tiles.memory import LINE_BYTES, VECTOR_BYTES, SharedTile
from engine.kernels.attention.feed import OWN, Feed
from engine.kernels.attention.problem import Scoring
from engine.kernels.attention.work import Bundle, Matrix, Place, Work, WorkTile
from engine.targets.nvidia import ptx
from engine.targets.nvidia.instructions import WARP, WARPGROUP
from engine.targets.nvidia.kernels.ring import BARRIER_BYTES, Ring
from engine.targets.nvidia.kernels.sizes import line_of

# By the number of consumer warpgroups: a thread's at the launch, a consumer's and the producer's.
_REGISTERS = {2: (168, 240, 24), 3: (128, 160, 32)}


def _tensor_map(matrix: Matrix, lines: int) -> TensorMap:
    """A dimension that is broadcast has one element."""
    (array, (_, offset, strides), shape, _), outer = matrix, (2, 1, 0)
    sizes = shape[3], *(shape[dim] if strides[dim] else 1 for dim in outer)
    steps = tuple(2 * strides[dim] or VECTOR_BYTES for dim in outer)
    tensor = array.position, 2 * offset, array.dtype.name, sizes, steps
    return TensorMap(*tensor, (line_of(array.dtype), lines, 1, 1), (1,) * 4, LINE_BYTES)


class BulkFeed(Feed):
    def __init__(
        self, k: Builder, work: Work, scoring: Scoring, own: Bundle, streams: Sequence[Bundle]
    ) -> None:
        self.groups, self.warps = work.tiling.groups, work.tiling.threads // WARP
        # Under a causal mask, a long tile and a short one together make an even share of the work.
        self.run_length = 2 if work.problem.scores.causal and work.count > k.target.cores else 1
        self.blocks = min(ceil_div(work.count, self.run_length), k.target.cores)
        super().__init__(k, work, scoring, own, streams)
        self.group = self.block.warp // (WARPGROUP // WARP)
        self.rings = [Ring(k, stages) for stages in self.stages]
        self.open_barrier = k.address(k.shared(int64, 1, BARRIER_BYTES))  # nobody arrives at it
        self.maps = [
            [k.tensor_map(_tensor_map(x, lines)) for x in bundle.matrices]
            for bundle, lines in zip(self.bundles, self.lines, strict=True)
        ]

    def grid(self) -> Value:
        self.k.kernel.resident_blocks = 1
        return self.k.grid(self.blocks, (self.groups + 1) * WARPGROUP)

    def run(self, body: Callable[[WorkTile], None]) -> None:
        k, block = self.k, self.block
        with k.when(block.thread.eq(0)):
            ptx.init_barrier(k, self.open_barrier, 1)
            for ring, maps in zip(self.rings, self.maps, strict=True):
                ring.initialize(1, self.warps)
                for tensor_map in maps:
                    ptx.prefetch_tensor_map(k, tensor_map)
        block.barrier()
        with k.when(block.warp < self.warps):
            self._trade_registers(consumes=True)
            if self.tiling.lagged:
                with k.when(self.group.eq(self.groups - 1)):
                    self._pass_turn()
            with self._work_tiles() as tile:
                body(tile)
        with k.otherwise():
            self._trade_registers(consumes=False)
            with k.when(block.warp.eq(self.warps)), k.when(ptx.elect(k)):
                self._produce()

    def _trade_registers(self, consumes: bool) -> None:
        if self.groups in _REGISTERS:  # a single consumer has all that a thread can have
            at_launch, consumer, producer = _REGISTERS[self.groups]
            ptx.set_registers(self.k, consumer if consumes else producer, at_launch)

    @contextlib.contextmanager
    def _work_tiles(self) -> Iterator[WorkTile]:
        k, work, run = self.k, self.work, self.run_length
        with (
            k.loop(self.number * run, work.count, self.blocks * run) as first,
            k.loop(first, k.minimum(first + run, work.count)) as number,
        ):
            yield work.tile(k, self.scoring, number % work.count, paired=run > 1)

    def _produce(self) -> None:
        with self._work_tiles() as tile:
            self._load(OWN, tile.place)
            with self.k.loop(self.k.const(0, int32), tile.steps) as step:
                for stream in (0, 1):
                    self._load(stream, self.work.step(tile, step))

    def _load(self, stream: int, place: Place) -> None:
        k, ring, lines = self.k, self.rings[stream], self.lines[stream]
        matrices, numbers = self.bundles[stream]
        slot = ring.take(filled=False)
        barrier, panels = (
            ring.full(slot),
            [range(0, x.shape[3], line_of(x.array.dtype)) for x in matrices],
        )
        number_bytes, panel_bytes = 4 * lines if numbers else 0, lines * LINE_BYTES
        nbytes = sum(map(len, panels)) * panel_bytes + number_bytes
        ptx.arrive_expecting(k, barrier, k.const(nbytes, int32))
        starts = [tile.address(k) for tile in self.tiles(stream, slot)]
        loads = zip(starts, matrices, self.maps[stream], panels, strict=False)
        for start, matrix, tensor_map, features in loads:
            batch, head = (place[dim] * int(matrix.layout.strides[dim] > 0) for dim in (0, 1))
            for panel, feature in enumerate(features):
                corner = k.const(feature, int32), place.position, head, batch
                ptx.load_box(k, start + panel * panel_bytes, tensor_map, barrier, corner)
        if numbers:
            source = k.address(numbers) + self.work.number_offset(k, place).cast(int64) * 4
            ptx.load_bytes(k, starts[-1], source, k.const(number_bytes, int32), barrier)

    def take(self, stream: int, step: Value) -> Value:
        return self.rings[stream].take(filled=True)

    def tiles(self, stream: int, slot: Value) -> Sequence[SharedTile]:
        return [tile.slot(slot) for tile in self.slots[stream]]

    def release(self, stream: int, slot: Value) -> None:
        if stream == OWN:  # each lane has read it, and not only the tensor cores
            self.k.warp_barrier()
        with self.k.when(self.block.lane.eq(0)):
            ptx.arrive(self.k, self.rings[stream].empty(slot))

    def hold_back_waits(self) -> None:
        """The assembler lifts a wait to the top of its basic block, and a poll starts a new one."""
        if self.groups < 3:  # three keep the tensor cores busy anyway
            ptx.wait(self.k, self.open_barrier, self.k.const(1, int32))

    def _pass_turn(self) -> None:
        ptx.meet(self.k, (self.group + 1) % self.groups + 1, 2 * WARPGROUP, waits=False)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Warpgroups that start all of a step's products at once do so in strict rotation."""
        if self.tiling.lagged:
            ptx.meet(self.k, self.group + 1, 2 * WARPGROUP, waits=True)
        yield
        if self.tiling.lagged:
            self._pass_turn()
