"""Copying tiles from global to shared memory, some steps ahead of their use."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from engine.base.dtypes import bool_, int32
from engine.base.expr import ceil_div
from engine.ir.launch import power_of_two
from engine.ir.program import Value
from engine.ir.tiles.memory import LINE_BYTES, VECTOR_BYTES, Access, GlobalTile, SharedTile, all_of
from engine.ir.tiles.registers import ThreadBlock
from engine.ir.tiles.transfers import Memory, fetch

_ALL = slice(None)


def is_plain(to: SharedTile, source: GlobalTile) -> bool:
    """Whether a copy moves whole vectors as they are, which a target may do asynchronously."""
    alike = (to.transposed, to.array.dtype) == (source.transposed, source.array.dtype)
    return alike and min(source.lanes, to.lanes) * source.array.dtype.itemsize == VECTOR_BYTES


class _Fetched(NamedTuple):
    down: int
    move: int
    wanted: Value | bool
    vector: Value
    inside: Value | bool


class _Route:
    """Neighbouring threads take neighbouring vectors of a line."""

    def __init__(self, block: ThreadBlock, to: SharedTile, source: GlobalTile) -> None:
        self.k, arrangement = block.k, to.arrangement
        self.turns = turns = to.transposed != source.transposed
        self.lines, self.length = (arrangement.lines, arrangement.length)[:: -1 if turns else 1]
        self.lanes = lanes = source.lanes if turns else min(source.lanes, to.lanes)
        width = self.length if turns else min(self.length, arrangement.width)
        across = min(power_of_two(ceil_div(width, lanes)), block.threads)
        self.line, self.along = block.thread // across, block.thread % across * lanes
        self.downs = range(0, self.lines, block.threads // across)
        self.moves = range(0, self.length, across * lanes)
        pitch = arrangement.move(1, 0)[1] * arrangement.dtype.itemsize
        if not turns and pitch == LINE_BYTES // 2 + VECTOR_BYTES and not self.downs.step % 8:
            # Two such lines are written at once, and only those four apart share no bank.
            self.line = self.line // 8 * 8 + self.line % 2 * 4 + self.line // 2 % 4

    def accesses(self, source: GlobalTile) -> Iterator[tuple[int, int, Access, Value | bool]]:
        """Each one's move from the thread's first, and whether the tile has such a place."""
        line, along, downs, moves = self.line, self.along, self.downs, self.moves
        for down, move, access in source.accesses(line, along, downs, moves):
            tests = [line < self.lines - down] if down + downs.step > self.lines else []
            tests += [along < self.length - move] if move + moves.step > self.length else []
            yield down, move, access, all_of(tests)

    def fetch(self, source: GlobalTile) -> list[_Fetched]:
        found = []
        for down, move, access, wanted in self.accesses(source):
            both = access._replace(inside=all_of([wanted, access.inside]))
            vector = fetch(self.k, source.array, both, self.lanes)
            found.append(_Fetched(down, move, wanted, vector, access.inside))
        return found

    def put(self, to: SharedTile, fetched: Iterable[_Fetched]) -> None:
        line, along = (self.along, self.line) if self.turns else (self.line, self.along)
        k, offset = self.k, to.offsets(line, along)
        for down, move, wanted, vector, inside in fetched:
            vector = k.where(inside, vector.cast(to.array.dtype), 0)
            with k.when(wanted):
                if self.turns:
                    for lane in range(self.lanes):
                        k.store(to.array, offset(move + lane, down), vector[lane])
                else:
                    k.store(to.array, offset(down, move), vector, self.lanes)


class HeldCopy:
    """A plain copy that waits in registers from one step of a loop to the next."""

    def __init__(self, block: ThreadBlock, to: SharedTile, source: GlobalTile) -> None:
        self._route, k = _Route(block, to, source), block.k
        self._first = self._route.fetch(source)
        self._words = [k.variable(x.vector.bitcast(int32)) for x in self._first]
        self._tests = [k.variable(k.fit(x.inside, bool_, 1)) for x in self._first]

    def swap(self, to: SharedTile, source: GlobalTile) -> None:
        """Writes what it holds, and sends for the next."""
        held = (
            x._replace(
                vector=words.get().bitcast(x.vector.dtype), inside=x.inside is True or test.get()
            )
            for x, words, test in zip(self._first, self._words, self._tests, strict=True)
        )
        self._route.put(to, held)
        for x, words, test in zip(self._route.fetch(source), self._words, self._tests, strict=True):
            words.set(x.vector.bitcast(int32))
            test.set(self._route.k.fit(x.inside, bool_, 1))


class Copies:
    """Unless they are asynchronous, they go through registers, and may convert and transpose."""

    def __init__(self, block: ThreadBlock, plain: bool) -> None:
        self.block, self.k = block, block.k
        self.asynchronous = block.k.target.copies if plain else None
        self._fetched: list[Callable[[], None]] = []

    def start(self, to: SharedTile, source: GlobalTile, share: slice = _ALL) -> None:
        """A thread may start its asynchronous copies a `share` at a time."""
        route = _Route(self.block, to, source)
        if not self.asynchronous:
            self._fetched.append(functools.partial(route.put, to, route.fetch(source)))
            return
        offset = to.offsets(route.line, route.along, as_addresses=True)
        for down, move, access, wanted in list(route.accesses(source))[share]:
            with self.k.when(wanted):
                self.asynchronous.start(offset(down, move), source, access)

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
    earlier steps' products may still be reading their slots. If it `holds`, registers are one more
    stage for plain copies that are not asynchronous, which then have a whole step to arrive.
    """

    def __init__(
        self,
        copies: Copies,
        slots: Sequence[SharedTile],
        sources: Callable[[Value], Sequence[GlobalTile]],
        steps: Value,
        stages: int,
        lag: int = 0,
        holds: bool = False,
    ) -> None:
        self.copies, self._slots, self._sources = copies, slots, sources
        self._steps, self._stages, self.ahead = steps, stages, max(stages - 1 - lag, 0)
        self._counted: dict[int, Value] = {}  # the slots of steps, by their values' numbers
        self._holds, self._held = holds and not copies.asynchronous, list[HeldCopy]()

    def start(self) -> None:
        k = self.copies.k
        if self.ahead:
            with k.loop(k.const(0, self._steps.dtype), self.ahead) as step:
                self._fill(step)
                self.copies.commit()
        if self.ahead and self._holds:
            sources = self._sources(k.minimum(self.ahead, self._steps - 1))
            self._held = [
                HeldCopy(self.copies.block, *x) for x in zip(self._slots, sources, strict=True)
            ]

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
        elif self._held and not part:
            sources = self._sources(self.copies.k.minimum(step + self.ahead + 1, self._steps - 1))
            for held, to, source in zip(
                self._held, self.tiles(step + self.ahead), sources, strict=True
            ):
                assert isinstance(to, SharedTile)
                held.swap(to, source)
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
