"""The barriers between the warps that fill shared memory and those that use it, on Hopper."""

from __future__ import annotations

from engine.base.dtypes import int32, int64
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.targets.nvidia import ptx

BARRIER_BYTES = 8


class Ring:
    """Slots that one role fills and another empties, with a barrier for each direction."""

    def __init__(self, k: Builder, slots: int) -> None:
        self.k, self.slots = k, slots
        self._barriers = k.address(k.shared(int64, 2 * slots, BARRIER_BYTES))
        self._slot, self._lap = (k.variable(k.const(0, int32)) for _ in range(2))

    def initialize(self, fillers: int, emptiers: int) -> None:
        for slot in range(self.slots):
            ptx.init_barrier(self.k, self.full(slot), fillers)
            ptx.init_barrier(self.k, self.empty(slot), emptiers)

    def full(self, slot: Value | int) -> Value:
        return self._barriers + slot * BARRIER_BYTES

    def empty(self, slot: Value | int) -> Value:
        return self.full(slot + self.slots)

    def is_first_lap(self) -> Value:
        return self._lap.get().eq(0)

    def take(self, filled: bool) -> Value:
        """Wait until this thread's next slot is filled, or else empty, and return it."""
        k, slot, lap = self.k, self._slot.get(), self._lap.get()
        ptx.wait(k, *((self.full(slot), lap & 1) if filled else (self.empty(slot), ~lap & 1)))
        wraps = slot.eq(self.slots - 1)
        self._slot.set(k.where(wraps, 0, slot + 1))
        self._lap.set(lap + wraps.cast(int32))
        return slot
