"""A quantized matrix times one or two rows on Hopper, whose copy engine streams the weights.

A block has some of the matrix's panels, whose depth is cut into chunks. Its warps take those items
in turns, each through a ring of its own, which it fills while earlier launches still run. A block
takes a whole multiprocessor, as smaller ones land unevenly.

So few rows leave most of `mma.sync`'s tile free. Each of a quad's four threads gets columns of the
tile to itself, so its sums stay apart, and can be scaled in place of its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from engine.base.dtypes import float32, int32, int64, uint32
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.base.quantized import PANEL, STEP, panel_words, sections
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.target import Target
from engine.kernels.gemm.template import Epilogue, Fill, Product, Staged, Template
from engine.kernels.unpacking import Step, Unpacker
from engine.targets.nvidia import ptx
from engine.targets.nvidia.instructions import WARP
from engine.targets.nvidia.kernels.quantized import QUAD, fits_mantissa, power_for, raised, zeros
from engine.targets.nvidia.kernels.ring import BARRIER_BYTES
from engine.targets.nvidia.target import is_hopper

_WARPS = 16  # of a block
_CHUNK = 512  # inputs, which every format's groups and spans divide
_MOST_ITEMS = 256  # of a block, for one row
_LEAST_BYTES = 32 << 10  # of weights, for a block
_MOST_ROWS, _MOST_STAGES, _VECTOR = 2, 8, 8
_RESERVED_BYTES = 4096  # of a block's shared memory, for its barriers and a lead's sums


def ranked(product: Product, target: Target) -> list[Template]:
    if not (is_hopper(target) and product.packed and product.size(product.rows) <= _MOST_ROWS):
        return []
    if not fits_mantissa(product.packed.form, product.dtype):
        return []
    found = StreamedProduct(product, target)
    return [found] if found.warps_used >= min(_WARPS // 2, found.items) else []


class StreamedProduct(Staged):
    name = "mma_streamed"

    def __init__(self, product: Product, target: Target) -> None:
        assert product.packed
        self._product, self._target = product, target
        (words, self.form), self.rows = product.packed, product.size(product.rows)
        self.columns, self.depth = product.size(product.columns), product.size(product.depth)
        self.operands = product.left_rows(), words
        self.panels, self.chunks = ceil_div(self.columns, PANEL), ceil_div(self.depth, _CHUNK)
        least = ceil_div(self.panels, max(_MOST_ITEMS // (self.rows * self.chunks), 1))
        wanted = ceil_div(least, target.cores) * target.cores
        self.blocks = max(min(wanted, self.panels, words.nbytes // _LEAST_BYTES), least)
        self.items = ceil_div(self.panels, self.blocks) * self.chunks  # at most, of a block
        self.stage_words = panel_words(self.form, _CHUNK)
        beside = 2 * self.depth + 4 * self.items * PANEL
        room = target.shared_bytes - _RESERVED_BYTES - self.rows * beside
        slots = room // (4 * self.stage_words)
        self.warps_used = min(_WARPS, self.items, slots if slots >= self.items else slots // 2)
        self.turns = ceil_div(self.items, max(self.warps_used, 1))
        self.stages = min(slots // max(self.warps_used, 1), self.turns, _MOST_STAGES)

    def within(self, cores: int) -> Staged:
        return StreamedProduct(self._product, replace(self._target, cores=cores))

    def emit_filled(self, k: Builder, fill: Fill, right: Array, epilogue: Epilogue) -> None:
        assert self.warps_used
        _Block(k, self, right).run(fill, epilogue)


class _Block:
    """A ring's slot holds a panel of a matrix that has only a chunk's inputs."""

    def __init__(self, k: Builder, product: StreamedProduct, words: Array) -> None:
        self.k, self.product, self.words = k, product, k.address(words)
        block, thread = k.grid(product.blocks, _WARPS * WARP), k.thread()
        k.kernel.resident_blocks = 1
        self.warp, self.lane = k.uniform((thread // WARP).cast(int32)), thread % WARP
        each, extra = divmod(product.panels, product.blocks)
        self.first = block * each + k.minimum(block, extra)  # panel
        self.panels = (block < extra).cast(k.index) + each
        self.items = k.where(self.warp < product.warps_used, self.panels * product.chunks, 0)
        slots = product.warps_used * product.stages
        self.rings = k.shared(uint32, slots * product.stage_words)
        self.barriers = k.address(k.shared(int64, slots, BARRIER_BYTES))
        self.inputs = k.shared(product.operands[0].dtype, product.rows * product.depth)
        self.board = k.shared(float32, product.items * product.rows * PANEL)
        self.held = [k.variable(k.const(0, int32, _VECTOR // 2)) for _ in range(STEP // _VECTOR)]
        self.quad, self.place = self.lane // QUAD, self.lane % QUAD
        # A quad's threads read different banks: the odd ones other columns, and the last two their
        # words in another order, where a word is one vector of inputs.
        self.column = 2 * (self.quad ^ self.place % 2 * QUAD)
        self.swap = self.place // 2 * (product.form.bits * _VECTOR == 32)

    def run(self, fill: Fill, epilogue: Epilogue) -> None:
        """The inputs' loads come after one turn's weights. Behind all, they would leave the warps
        with nothing to do until the rings are full, and then the memory until they have room."""
        k, warps, stages = self.k, self.product.warps_used, self.product.stages
        is_first = self.lane.eq(0)

        def send_for(first: int, end: int) -> None:
            with k.when(is_first), k.loop(k.const(first, int32), end) as turn:
                self._send_for(self.warp * stages + turn, self.warp + turn * warps)

        with k.when(is_first & (self.warp < warps)):
            for stage in range(stages):
                ptx.init_barrier(k, self._barrier(self.warp * stages + stage), 1)
            ptx.fence_async_proxy(k)
        send_for(0, 1)
        fill(self.inputs, partial(send_for, 1, stages))
        k.barrier()
        with k.loop(self.warp, self.items.cast(int32), warps) as item:
            slot = self.warp * stages + item // warps % stages
            ptx.wait(k, self._barrier(slot), item // (warps * stages) & 1)
            sums = self._multiply(slot, item % self.product.chunks * _CHUNK)
            k.warp_barrier()
            with k.when(self.product.turns > stages and is_first):
                self._send_for(slot, item + warps * stages)
            with k.when(self.place.eq(0)):
                for row, pair in enumerate(sums):
                    k.store(self.board, (item * len(sums) + row) * PANEL + self.column, pair, 2)
        k.barrier()
        self._finish(epilogue)

    def _barrier(self, slot: Value) -> Value:
        return self.barriers + slot * BARRIER_BYTES

    def _send_for(self, slot: Value, item: Value) -> None:
        k, product = self.k, self.product
        with k.when(item < self.items):
            panel, first = self.first + item // product.chunks, item % product.chunks * _CHUNK
            count = k.const(_CHUNK, int32)
            count = k.minimum(product.depth - first, count) if product.depth % _CHUNK else count
            source = self.words + panel.cast(int64) * (4 * panel_words(product.form, product.depth))
            stage = k.address(self.rings) + slot * (4 * product.stage_words)
            copies, barrier = list(self._copies(first, count)), self._barrier(slot)
            ptx.arrive_expecting(k, barrier, sum((x for *_, x in copies), k.const(0, int32)))
            for to, start, nbytes in copies:
                ptx.load_bytes(k, stage + to, source + start, nbytes, barrier, once=True)

    def _copies(self, first: Value, count: Value) -> Iterator[tuple[int, Value, Value]]:
        """For each section of so many inputs: its place in a slot and in a panel, and its bytes."""
        form = self.product.form
        whole = sections(form, self.product.depth)
        for name, (start, _, dtype, inputs) in sections(form, _CHUNK).items():
            line = PANEL * dtype.itemsize * (form.bits if name == "codes" else 1)
            inputs = STEP if name == "codes" else inputs
            yield 4 * start, first // inputs * line + 4 * whole[name].start, count // inputs * line

    def _multiply(self, slot: Value, first: Value) -> list[Value]:
        """For each row, the sums of this thread's two columns over a chunk.

        A quad takes QUAD steps at a time. The thread's two columns of the tile have the two rows'
        inputs, or else one row's for this time and the next.
        """
        k, product, dtype = self.k, self.product, self.inputs.dtype
        zero = float(-power_for(dtype) - product.form.zero)
        ones = k.const(1, dtype, 2).bitcast(int32)
        input_sums: dict[range, list[Value]] = {}  # by group
        totals = [k.const(0, float32, 2)] * product.rows
        for time, start in enumerate(range(0, _CHUNK // STEP, QUAD)):
            if product.rows > 1:
                self._hold(self.quad % 2, first + self._within(first, self.place + start)[0] * STEP)
            elif not time % 2:
                wanted = self.place + start + self.quad % 2 * QUAD
                self._hold(0, first + self._within(first, wanted)[0] * STEP)
            number, real = self._within(first, self.place + start)
            for places, scale, offset in (step := self._step(slot, number)).groups():
                base = scale * zero if offset is None else k.fma(scale, zero, offset)
                products = self._sums(places, partial(raised, k, step, dtype=dtype))
                if product.rows > 1 or not time % 2:
                    input_sums[places] = self._sums(places, lambda _: [ones, ones])
                for row, total in enumerate(totals):
                    own = row if product.rows > 1 else time % 2
                    new = k.fma(base, input_sums[places][own], total)
                    new = k.fma(k.pack(products[own::2]), scale, new)
                    totals[row] = k.where(real, new, total)
        for mask in (2, 1 | QUAD * QUAD):  # to the threads that have the same columns
            totals = [x + k.pack([k.exchange(x[n], mask) for n in (0, 1)]) for x in totals]
        return totals

    def _within(self, first: Value, number: Value) -> tuple[Value, Value | bool]:
        """A step of a chunk, or else its first; and whether it is the step."""
        real = not self.product.depth % _CHUNK or first + number * STEP < self.product.depth
        return self.k.where(real, number, 0), real

    def _hold(self, row: Value | int, start: Value) -> None:
        """A step's inputs. In the other threads' columns, this one's stay 0."""
        k = self.k
        with k.when((self.quad // 2).eq(self.place)):
            for n, variable in enumerate(self.held):
                at = start + row * self.product.depth + (self.swap ^ n) * _VECTOR
                variable.set(k.load(self.inputs, at, _VECTOR, _VECTOR).bitcast(int32))

    def _step(self, slot: Value, number: Value) -> Step:
        k, form = self.k, self.product.form
        start = slot * self.product.stage_words + sections(form, _CHUNK)["codes"].start
        start += number * (form.bits * PANEL) + self.column
        words = [
            k.load(self.rings, start + (self.swap ^ n) * PANEL, 2, 2) for n in range(form.bits)
        ]
        unpacker = Unpacker(k, self.rings, form, _CHUNK, 2)
        return unpacker.step(slot * PANEL + self.column, number, words)

    def _sums(self, places: range, weights: Callable[[int], list[Value]]) -> list[Value]:
        """Of the held inputs at some places, times a word of each column for each pair of them."""
        sums, dtype = zeros(self.k), self.inputs.dtype
        for pair in range(places.start // 2, places.stop // 2, 2):
            words = [self.held[pair // 4].get()[pair % 4 + n] for n in (0, 1)]
            left = [*weights(pair), *weights(pair + 1)]
            ptx.multiply_in_warp(self.k, sums, left, words, [dtype] * 2)
        return [each.get() for each in sums]

    def _finish(self, epilogue: Epilogue) -> None:
        k, chunks, area = self.k, self.product.chunks, self.product.rows * PANEL
        with k.loop(k.thread(), self.panels * area, k.kernel.threads) as place:
            panel, own = place // area, place % area
            parts = [k.load(self.board, (panel * chunks + n) * area + own) for n in range(chunks)]
            column = (self.first + panel) * PANEL + own % PANEL
            with k.when(column < self.product.columns):
                epilogue(own // PANEL, column, k.fold(Op.ADD, k.pack(parts)), 1)
