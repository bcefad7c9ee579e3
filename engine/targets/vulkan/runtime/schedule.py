"""A plan's launches as dispatches: where they must wait, and where the system gets the GPU back.

A desktop's watchdog resets a GPU that one submission has held for two seconds. So each gets only
as much work as the slowest device of its kind does in a quarter of that.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from engine.runtime.plan import Launch, Plan

_SECONDS = 0.5
_SLOW_CARD, _SLOW_CHIP = (1e12, 50e9), (50e9, 8e9)  # (FLOP, bytes) in a second
_FLOAT64, _FLOAT64_SLOWNESS = struct.pack("<HHI", 17, 2, 10), 16  # a binary's OpCapability Float64


class Dispatch(NamedTuple):
    launch: int
    first_block: int
    blocks: int
    waits: bool  # for all those before it


def _waits(plan: Plan) -> Iterator[bool]:
    """Whether each launch shares memory with one since the last wait, where either writes it."""
    running: list[tuple[int, int, bool]] = []
    is_known = all(launch.written for launch in plan.launches)
    for launch in plan.launches:
        own = [(*plan.extent(x), x in launch.written) for x in launch.slots] if is_known else []
        waits = not is_known or any(
            start < other_stop and other_start < stop and (writes or other_writes)
            for start, stop, writes in own
            for other_start, other_stop, other_writes in running
        )
        running = own if waits else running + own
        yield waits


def submissions(plan: Plan, is_card: bool, max_blocks: int) -> list[list[Dispatch]]:
    """A launch that is too long, or has too many blocks, is cut into runs of blocks."""
    flops, nbytes = _SLOW_CARD if is_card else _SLOW_CHIP

    def seconds(launch: Launch) -> float:
        slowness = _FLOAT64_SLOWNESS if _FLOAT64 in plan.binaries[launch.binary][:256] else 1
        return slowness * launch.flops / flops + launch.bytes / nbytes

    found: list[list[Dispatch]] = []
    left = 0.0  # of the last one's time
    for number, (launch, waits) in enumerate(zip(plan.launches, _waits(plan), strict=True)):
        parts = max(math.ceil(seconds(launch) / _SECONDS), 1)
        step = max(min(math.ceil(launch.blocks / parts), max_blocks), 1)
        for first in range(0, launch.blocks, step):
            blocks = min(step, launch.blocks - first)
            if (cost := seconds(launch) * blocks / launch.blocks) > left or not found:
                found.append([])
                left = _SECONDS
            found[-1].append(Dispatch(number, first, blocks, waits and not first))
            left -= cost
    return found
