"""Barriers in shared memory, which count arrivals and the bytes that the copy engine owes."""

from collections import deque

from tests.engine.emulation.machine import Wait
from tests.engine.emulation.memory import Fault

_NBYTES = 8
_COUNT_LIMIT = 1 << 20  # of arrivals, and of bytes owed
_PAUSE = Wait(lambda: True, lambda: "its turn")


class MBarrier:
    """Copies land as late as they can: when a warp waits for a phase that lacks nothing else."""

    def __init__(self, shared, address, arrivals):
        self.shared, self.address, self.arrivals = shared, address, arrivals
        self.phase, self.missing, self.owed = 0, arrivals, 0
        self.copies = deque()  # (addresses, data)

    def __str__(self):
        return (
            f"the mbarrier at {self.address - self.shared.start} (in phase {self.phase}, lacking "
            f"{self.missing} of {self.arrivals} arrivals and {self.owed} bytes)"
        )

    def update(self, arrivals, nbytes):
        if arrivals > self.missing or abs(self.owed + nbytes) >= _COUNT_LIMIT:
            raise Fault(f"{self} cannot take {arrivals} arrivals and {nbytes} bytes")
        self.missing -= arrivals
        self.owed += nbytes
        if not (self.missing or self.owed):
            self.phase, self.missing = self.phase + 1, self.arrivals

    def is_past(self, parity):
        while self.phase % 2 == parity and self.copies and not self.missing:
            addresses, data = self.copies.popleft()
            self.shared.write(addresses, data, 1)
            self.update(0, -data.nbytes)
        return self.phase % 2 != parity


def at(block, address):
    if address not in block.mbarriers:
        raise Fault(f"no mbarrier has been initialized at {address - block.shared.start}")
    return block.mbarriers[address]


def by_lane(warp, *operands):
    """A tuple of Python numbers for each active lane."""
    return zip(*(warp.each(operand.slot).tolist() for operand in operands), strict=True)


def _initialize(address, count):
    def step(warp, registers):
        block = warp.block
        block.shared.poison(warp.each(address[0].slot), _NBYTES, _NBYTES)
        for place, arrivals in by_lane(warp, address[0], count):
            if not 0 < arrivals < _COUNT_LIMIT:
                raise Fault(f"an mbarrier cannot count {arrivals} arrivals")
            block.mbarriers[place] = MBarrier(block.shared, place, arrivals)

    return step


def _updating(address, operands, change):
    """`change` takes the operands, and gives the arrivals and the bytes that are now owed too."""

    def step(warp, registers):
        completes = False
        for place, *numbers in by_lane(warp, address[0], *operands):
            barrier = at(warp.block, place)
            phase = barrier.phase
            barrier.update(*change(*numbers))
            completes |= barrier.phase > phase
        return [_PAUSE] if completes else None  # those released go first, in case it was too soon

    return step


def _arrive(sink, address, count=None):
    return _updating(address, [count] if count else [], lambda arrivals=1: (arrivals, 0))


def _arrive_expecting(sink, address, nbytes):
    return _updating(address, [nbytes], lambda count: (1, count))


def _expect(address, nbytes):
    return _updating(address, [nbytes], lambda count: (0, count))


def _wait_for(barrier, parity):
    if parity not in (0, 1):
        raise Fault(f"a phase's parity is 0 or 1, not {parity}")
    return Wait(lambda: barrier.is_past(parity), lambda: f"parity {parity} of {barrier}")


def _poll(address, parity):
    def step(warp, registers):
        for place, bit in set(by_lane(warp, address[0], parity)):
            if not (wait := _wait_for(at(warp.block, place), bit)).is_over():
                yield wait

    return step


_SHARED = r"\.shared(::cta)?\.b64"
RULES = {
    r"mbarrier\.init" + _SHARED: _initialize,
    r"mbarrier\.arrive(\.release\.cta)?" + _SHARED: _arrive,
    r"mbarrier\.arrive\.expect_tx(\.release\.cta)?" + _SHARED: _arrive_expecting,
    r"mbarrier\.expect_tx(\.relaxed\.cta)?" + _SHARED: _expect,
    r"poll mbarrier\.try_wait\.parity(\.acquire\.cta)?" + _SHARED: _poll,
}
