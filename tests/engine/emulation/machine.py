"""The state of a running block and of its warps, and the order in which the warps take turns.

A warp runs until it has to wait, so it gets as far ahead of the others as its barriers allow.
"""

import random
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.engine.emulation.memory import BUFFER_BITS, POISON, SHARED_START, Fault, Region

WARP = 32
LANES = np.arange(WARP)
_NUMBERED_BARRIERS = 16


class Wait(NamedTuple):
    """What a warp yields to let the others run."""

    is_over: Callable[[], bool]
    describe: Callable[[], str]


class Mask(NamedTuple):
    """The lanes of a warp that take part."""

    flags: np.ndarray
    lanes: np.ndarray | slice  # as an index
    count: int

    @classmethod
    def of(cls, flags):
        count = np.count_nonzero(flags)
        return cls(flags, slice(None) if count == WARP else flags.nonzero()[0], count)


class Warp:
    """Each register is a contiguous array [32, lanes of the vector], which is never written to.

    The exception is a sum of wgmma, which is NaN until the wait that covers it fills it in.
    """

    def __init__(self, block, number, registers):
        self.block, self.number, self.registers = block, number, list(registers)
        self.mask = self.present = Mask.of(number * WARP + LANES < block.launch.threads)
        self.unsynchronized = None  # see `visibility`
        self.copies = []  # of cp.async, that have not landed
        self.copy_groups = np.zeros(WARP, np.int64)  # that each lane has committed
        self.products = [[]]  # groups of wgmma in flight. The last is not yet committed
        self.coming_sums = {}  # what each register in flight will hold, by its id

    def each(self, slot):
        """A scalar register's value in each active lane."""
        return self.registers[slot][self.mask.lanes, 0]

    def uniform(self, slot):
        values = set(self.each(slot).tolist())
        if len(values) > 1:
            raise Fault(f"an operand that the whole warp must agree on is {sorted(values)}")
        return values.pop()

    def require_convergence(self):
        if self.mask.count != self.present.count:
            raise Fault(f"the whole warp must get here, but only lanes {self.mask.lanes} did")


class _Meeting:
    """One use of a numbered barrier."""

    def __init__(self, threads):
        self.threads = self.missing = threads


class Block:
    def __init__(self, launch, number, buffers):
        self.launch, self.number, self.buffers = launch, number, buffers
        memory = np.full(launch.shared_bytes, POISON, np.uint8)
        self.shared = Region("shared memory", memory, SHARED_START)
        self.warps = -(-launch.threads // WARP)
        self.unfenced = None  # see `visibility`
        self.mbarriers = {}  # by address
        self._meetings = {}

    def buffer_at(self, address):
        position = (int(address) >> BUFFER_BITS) - 1
        if not 0 <= position < len(self.buffers):
            raise Fault(f"the address {int(address):#x} is out of range of every buffer")
        return self.buffers[position]

    def arrive(self, barrier, threads=None):
        """One warp arrives at a numbered barrier. Gives the wait for the others."""
        threads = self.warps * WARP if threads is None else threads
        if not 0 <= barrier < _NUMBERED_BARRIERS or threads % WARP or threads <= 0:
            raise Fault(f"there is no barrier {barrier} for {threads} threads")
        meeting = self._meetings.setdefault(barrier, _Meeting(threads))
        if meeting.threads != threads:
            raise Fault(f"barrier {barrier} is for {meeting.threads} threads and for {threads}")
        meeting.missing -= WARP
        if not meeting.missing:
            del self._meetings[barrier]
        return Wait(
            lambda: not meeting.missing,
            lambda: f"barrier {barrier}, which lacks {meeting.missing} of {threads} threads",
        )

    def run(self, start, registers):
        """`start` makes a warp's generator. Each block has its own order, the same in every run."""
        order = random.Random(self.number).sample(range(self.warps), self.warps)
        queue = deque((n, start(Warp(self, n, registers)), None) for n in order)
        stuck = 0
        while queue:
            if stuck == len(queue):
                waits = [f"warp {n} waits for {wait.describe()}" for n, _, wait in sorted(queue)]
                raise Fault("\n".join(["deadlock:", *waits]))
            number, steps, wait = queue.popleft()
            if wait and not wait.is_over():
                stuck += 1
            else:
                stuck, wait = 0, next(steps, None)
            if wait:
                queue.append((number, steps, wait))
        for barrier in self.mbarriers.values():
            if barrier.copies:
                raise Fault(f"the block ended, but nobody waited for the copies of {barrier}")
