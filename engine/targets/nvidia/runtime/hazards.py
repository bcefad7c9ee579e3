"""Which launches of a plan must wait for which, so that the others can run side by side."""

from __future__ import annotations

import numpy as np

from engine.runtime.plan import Plan

_LONG_FLOPS, _LONG_BYTES = 10**10, 64 << 20  # about 15 microseconds on Hopper


def chain(count: int) -> list[list[int]]:
    """Each waits for the one before."""
    return [[position - 1] if position else [] for position in range(count)]


def predecessors(plan: Plan) -> list[list[int]]:
    """For each launch, the earlier ones whose memory it shares, where one of the two writes.

    Long launches also keep their order: each fills the card, and two at once only evict each
    other's data. A short launch may overlap the long one before it, but no earlier one, so that
    a plan does not start with hundreds. Those that a launch waits for through others are left out.
    """
    if any(not launch.written for launch in plan.launches):  # the plan does not say
        return chain(len(plan.launches))
    accesses = [
        (position, *plan.extent(slot), slot in launch.written)
        for position, launch in enumerate(plan.launches)
        for slot in launch.slots
    ]
    user, start, end, writes = np.array(accesses).T
    found: list[list[int]] = []
    reached: list[int] = []  # bit sets of the launches that each comes after, itself included
    long: list[int] = []
    for position, launch in enumerate(plan.launches):
        first, stop = np.searchsorted(user, [position, position + 1])
        before, mine = np.s_[:first], np.s_[first:stop, None]
        overlaps = (start[before] < end[mine]) & (end[before] > start[mine])
        conflicts = (overlaps & (writes[before] + writes[mine] > 0)).any(axis=0)
        direct, after = [], 1 << position
        awaited = user[before][conflicts].tolist()
        if launch.flops >= _LONG_FLOPS or launch.bytes >= _LONG_BYTES:
            long.append(position)
        awaited += long[-2:-1]  # `long` ends with this launch, or with the one that it may overlap
        for earlier in sorted(awaited, reverse=True):
            if not after >> earlier & 1:
                direct.append(earlier)
                after |= reached[earlier]
        found.append(direct)
        reached.append(after)
    return found
