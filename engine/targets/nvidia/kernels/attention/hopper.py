"""Attention's blocks on Hopper: they stay for many tiles, with a role for each warp.

One thread has the copy engine fill a ring for each store. Each consumer warpgroup takes 64 rows
with wgmma, and works on its softmax while the tensor cores serve the others.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from engine.base.dtypes import int32, int64
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import TensorMap, Value
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.attention import instructions
from engine.targets.nvidia.kernels.attention.block import Block, Fragment, Left, Store, Words
from engine.targets.nvidia.kernels.attention.work import Bundle, Matrix, Place, Tile, Work
from engine.targets.nvidia.kernels.multipliers import GROUP_ROWS, SLAB
from engine.targets.nvidia.kernels.problem import LINE
from engine.targets.nvidia.kernels.ring import BARRIER_BYTES, Ring
from engine.targets.nvidia.kernels.tiles import GROUP, LINE_BYTES, SWIZZLE_BYTES, VECTOR_BYTES, WARP

# By the number of consumer warpgroups: a thread's at the launch, a consumer's and the producer's.
_REGISTERS = {2: (168, 240, 24), 3: (128, 160, 32)}
_SWIZZLE_OF_128_BYTES = 1 << 30


def _tensor_map(matrix: Matrix, lines: int) -> TensorMap:
    """A dimension that is broadcast has one element."""
    (array, (_, offset, strides), shape), outer = matrix, (2, 1, 0)
    sizes = shape[3], *(shape[dim] if strides[dim] else 1 for dim in outer)
    steps = tuple(2 * strides[dim] or VECTOR_BYTES for dim in outer)
    tensor = array.position, 2 * offset, array.dtype.name, sizes, steps
    return TensorMap(*tensor, (LINE, lines, 1, 1), (1,) * 4, LINE_BYTES)


class HopperBlock(Block):
    def __init__(self, k: Builder, work: Work, own: Bundle, streams: Sequence[Bundle]) -> None:
        self.groups = work.tiling.warps * WARP // GROUP
        # Under a causal mask, a long tile and a short one together make an even share of the work.
        self.run_length = 2 if work.problem.causal and work.count > k.target.cores else 1
        self.blocks = min(ceil_div(work.count, self.run_length), k.target.cores)
        self.number = k.grid(self.blocks, (self.groups + 1) * GROUP).cast(int32)
        k.kernel.resident_blocks = 1
        super().__init__(k, work, own, streams)
        self.group = self.warp // (GROUP // WARP)
        self.rings = {store: Ring(k, store.slots) for store in (self.own, *self.streams)}
        self.open_barrier = k.address(k.shared(int64, 1, BARRIER_BYTES))  # nobody arrives at it
        self.maps = {
            store: [k.tensor_map(_tensor_map(x, store.lines)) for x in store.bundle.matrices]
            for store in self.rings
        }

    def run(self, body: Callable[[Tile], None]) -> None:
        k = self.k
        with k.when(self.thread.eq(0)):
            ptx.init_barrier(k, self.open_barrier, 1)
            for store, ring in self.rings.items():
                ring.initialize(1, self.tiling.warps)
                for tensor_map in self.maps[store]:
                    ptx.prefetch_tensor_map(k, tensor_map)
        ptx.fence_async_proxy(k)
        k.barrier()
        with k.when(self.warp < self.tiling.warps):
            self._trade_registers(consumes=True)
            if self.tiling.lagged:
                with k.when(self.group.eq(self.groups - 1)):
                    self._pass_turn()
            with self._tiles() as tile:
                body(tile)
        with k.otherwise():
            self._trade_registers(consumes=False)
            with k.when(self.warp.eq(self.tiling.warps)), k.when(ptx.elect(k)):
                self._produce()

    def _trade_registers(self, consumes: bool) -> None:
        if self.groups in _REGISTERS:  # a single consumer has all that a thread can have
            at_launch, consumer, producer = _REGISTERS[self.groups]
            ptx.set_registers(self.k, consumer if consumes else producer, at_launch)

    @contextlib.contextmanager
    def _tiles(self) -> Iterator[Tile]:
        k, work, run = self.k, self.work, self.run_length
        with (
            k.loop(self.number * run, work.count, self.blocks * run) as first,
            k.loop(first, k.minimum(first + run, work.count)) as number,
        ):
            yield work.tile(k, number % work.count, paired=run > 1)

    def _produce(self) -> None:
        with self._tiles() as tile:
            self._load(self.own, tile.place)
            with self.k.loop(self.k.const(0, int32), tile.steps) as step:
                for store in self.streams:
                    self._load(store, self.work.step(tile, step))

    def _load(self, store: Store, place: Place) -> None:
        k, ring, (matrices, numbers) = self.k, self.rings[store], store.bundle
        slot = ring.take(filled=False)
        barrier, features = ring.full(slot), range(0, self.work.problem.features, LINE)
        number_bytes = 4 * store.lines if numbers else 0
        nbytes = len(matrices) * len(features) * store.panel_bytes + number_bytes
        ptx.arrive_expecting(k, barrier, k.const(nbytes, int32))
        for which, (matrix, tensor_map) in enumerate(zip(matrices, self.maps[store], strict=True)):
            batch, head = (place[dim] * int(matrix.layout.strides[dim] > 0) for dim in (0, 1))
            for panel, feature in enumerate(features):
                shared = store.matrix(slot, which) + panel * store.panel_bytes
                corner = k.const(feature, int32), place.position, head, batch
                ptx.load_box(k, shared, tensor_map, barrier, corner)
        if numbers:
            source = k.address(numbers) + self.work.number_offset(k, place).cast(int64) * 4
            instructions.load_bytes(k, store.numbers_address(slot), source, number_bytes, barrier)

    def take(self, store: Store, tile: Tile, step: Value) -> Value:
        return self.rings[store].take(filled=True)

    def release(self, store: Store, slot: Value) -> None:
        if store is self.own:  # each lane has read it, and not only the tensor cores
            ptx.sync_warp(self.k)
        with self.k.when(self.lane.eq(0)):
            ptx.arrive(self.k, self.rings[store].empty(slot))

    def _descriptor(self, store: Store, matrix: Value, line: int, feature: int) -> Value:
        """Fields of 14 bits count in 16 bytes: the start, the next panel, the next 8 lines."""
        offset = feature // LINE * store.panel_bytes + line * LINE_BYTES + 2 * (feature % LINE)
        low = ((matrix & 0x3FFFF) >> 4) + (offset // 16 + (store.panel_bytes // 16 << 16))
        high = self.k.const(SWIZZLE_BYTES // 16 | _SWIZZLE_OF_128_BYTES, int32)
        return self.k.pack([low, high]).bitcast(int64)

    def multiply(self, left: Left, store: Store, slot: Value) -> Fragment:
        """Rows are never held in registers, which the assembler may overwrite in the loop."""
        assert isinstance(left, Value)
        k, sums = self.k, self.zeros(store.lines)
        rows = left + self.group * (GROUP_ROWS * LINE_BYTES)
        ptx.begin_group_products(k)
        for depth in self.work.depths:
            a = self._descriptor(self.own, rows, 0, depth)
            b = self._descriptor(store, store.matrix(slot), 0, depth)
            ptx.multiply_in_group(k, sums, (a, b), (False, False), self.dtype, adds=depth > 0)
        ptx.commit_group_products(k)
        return sums

    def accumulate(self, sums: Fragment, weights: Words, store: Store, matrix: Value) -> None:
        k = self.k
        ptx.begin_group_products(k)
        for line in range(0, store.lines, SLAB):
            operands = *weights[line // 4 :][:4], self._descriptor(store, matrix, line, 0)
            ptx.multiply_in_group(k, sums, operands, (True,), self.dtype)
        ptx.commit_group_products(k)

    def wait(self, pending: int, fragments: Sequence[Fragment]) -> None:
        ptx.wait_for_group_products(self.k, pending)
        for fragment in fragments:
            instructions.pin(self.k, fragment)

    def complete(self, fragments: Sequence[Fragment]) -> None:
        """The assembler lifts a wait to the top of its basic block, and a poll starts a new one."""
        for fragment in fragments:
            instructions.pin(self.k, fragment)
        if self.groups < 3:  # three keep the tensor cores busy anyway
            ptx.wait(self.k, self.open_barrier, self.k.const(1, int32))

    def _pass_turn(self) -> None:
        instructions.meet(self.k, (self.group + 1) % self.groups + 1, 2 * GROUP, waits=False)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Warpgroups that start all of a step's products at once do so in strict rotation."""
        if self.tiling.lagged:
            instructions.meet(self.k, self.group + 1, 2 * GROUP, waits=True)
        yield
        if self.tiling.lagged:
            self._pass_turn()
