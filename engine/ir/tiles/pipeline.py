"""Copying tiles from global to shared memory, some steps ahead of their use."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from engine.base.dtypes import int32
from engine.base.expr import ceil_div
from engine.ir.launch import power_of_two
from engine.ir.program import Value
from engine.ir.tiles.memory import VECTOR_BYTES, Access, GlobalTile, SharedTile, all_of
from engine.ir.tiles.registers import ThreadBlock
from engine.ir.tiles.transfers import Memory, fetch

_ALL = slice(None)


def is_plain(to: SharedTile, source: GlobalTile) -> bool:
    """Whether a copy moves whole vectors as they are, which a target may do asynchronously."""
    alike = (to.transposed, to.array.dtype) == (source.transposed, source.array.dtype)
    return alike and min(source.lanes, to.lanes) * source.array.dtype.itemsize == VECTOR_BYTES


class Copies:
    """Unless they are asynchronous, they go through registers, and may convert and transpose."""

    def __init__(self, block: ThreadBlock, plain: bool) -> None:
        self.block, self.k = block, block.k
        self.asynchronous = block.k.target.copies if plain else None
        self._fetched: list[Callable[[], None]] = []

    def start(self, to: SharedTile, source: GlobalTile, share: slice = _ALL) -> None:
        """Neighbouring threads take neighbouring vectors of a line, each a `share` of its own."""
        k, block, arrangement = self.k, self.block, to.arrangement
        turns = to.transposed != source.transposed
        lines, length = (arrangement.lines, arrangement.length)[:: -1 if turns else 1]
        lanes = source.lanes if turns else min(source.lanes, to.lanes)
        width = length if turns else min(length, arrangement.width)
        across = min(power_of_two(ceil_div(width, lanes)), block.threads)
        line, along = block.thread // across, block.thread % across * lanes
        downs, moves = range(0, lines, block.threads // across), range(0, length, across * lanes)
        first = (along, line) if turns else (line, along)
        offset = to.offsets(*first, as_addresses=bool(self.asynchronous))

        def put(vector: Value, access: Access, down: int, move: int, wanted: Value | bool) -> None:
            vector = k.where(access.inside, vector.cast(to.array.dtype), 0)
            with k.when(wanted):
                if turns:
                    for lane in range(lanes):
                        k.store(to.array, offset(move + lane, down), vector[lane])
                else:
                    k.store(to.array, offset(down, move), vector, lanes)

        for down, move, access in list(source.accesses(line, along, downs, moves))[share]:
            tests = [line < lines - down] if down + downs.step > lines else []
            tests += [along < length - move] if move + moves.step > length else []
            wanted = all_of(tests)
            if self.asynchronous:
                with k.when(wanted):
                    self.asynchronous.start(offset(down, move), source, access)
                continue
            inside = all_of([*tests, access.inside])
            vector = fetch(k, source.array, access._replace(inside=inside), lanes)
            self._fetched.append(functools.partial(put, vector, access, down, move, wanted))

    def commit(self) -> None:
        """Ends a group. Those that go through registers are written now."""
        if self.asynchronous:
            self.asynchronous.commit(self.k)
        for put in self._fetched:
            put()
        self._fetched.clear()

    def wait(self, pending: int) -> None:
        """Until all threads can read all but the last `pending` groups."""
        if self.asynchronous:
            self.asynchronous.wait(self.k, pending)
        self.block.barrier()


class Pipeline:
    """A ring of `stages` slots for each of some tiles, which every step of a loop fills anew.

    After `start`, each step calls `take`, `refill` and `commit`, in that order. With one stage no
    copy overlaps the work, and with none the tiles are read where they lie. `lag` is how many
    earlier steps' products may still be reading their slots.
    """

    def __init__(
        self,
        copies: Copies,
        slots: Sequence[SharedTile],
        sources: Callable[[Value], Sequence[GlobalTile]],
        steps: Value,
        stages: int,
        lag: int = 0,
    ) -> None:
        self.copies, self._slots, self._sources = copies, slots, sources
        self._steps, self._stages, self.ahead = steps, stages, max(stages - 1 - lag, 0)
        self._counted: dict[int, Value] = {}  # the slots of steps, by their values' numbers

    def start(self) -> None:
        k = self.copies.k
        if self.ahead:
            with k.loop(k.const(0, self._steps.dtype), self.ahead) as step:
                self._fill(step)
                self.copies.commit()

    def tiles(self, step: Value) -> Sequence[Memory]:
        if not self._stages:
            return self._sources(step)
        return [tile.slot(self._slot(step)) for tile in self._slots]

    @contextlib.contextmanager
    def loop(self) -> Iterator[Value]:
        """Over the steps. It counts round the ring beside them, which saves the divisions."""
        k = self.copies.k
        slots = [k.variable(k.const(n, int32)) for n in range(self._stages)]
        with k.loop(0, self._steps) as step:
            turns = [slot.get() for slot in slots]
            self._counted = {(step + n).number: turn for n, turn in enumerate(turns)}
            yield step
            for slot, turn in zip(slots, [*turns[1:], turns[0]], strict=True):
                slot.set(turn)

    def _slot(self, step: Value) -> Value:
        return self._counted[step.number] if step.number in self._counted else step % self._stages

    def take(self, step: Value) -> Sequence[Memory]:
        """Waits until this step's slots are full, and the last one's are free."""
        if self._stages and not self.ahead:
            self.copies.k.barrier()
            self._copy(step, step)
            self.copies.commit()
        if self._stages:
            self.copies.wait(max(self.ahead - 1, 0))
        return self.tiles(step)

    def refill(self, step: Value, part: int = 0, parts: int = 1) -> None:
        """Asynchronous copies can start in `parts`, between other work. Others start at once."""
        if self.ahead and self.copies.asynchronous:
            self._fill(step + self.ahead, slice(part, None, parts))
        elif self.ahead and not part:
            self._fill(step + self.ahead)

    def commit(self) -> None:
        if self.ahead:
            self.copies.commit()

    def _fill(self, step: Value, share: slice = _ALL) -> None:
        k = self.copies.k
        if self.copies.asynchronous:
            with k.when(step < self._steps):
                self._copy(step, step, share)
        else:  # past the end it fetches the last tiles again, which is cheaper than a branch
            self._copy(step, k.minimum(step, self._steps - 1))

    def _copy(self, turn: Value, step: Value, share: slice = _ALL) -> None:
        for tile, source in zip(self._slots, self._sources(step), strict=True):
            self.copies.start(tile.slot(self._slot(turn)), source, share)
