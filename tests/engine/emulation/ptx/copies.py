"""cp.async. A copy spoils its destination at once, and lands only at the wait that covers it."""

from typing import NamedTuple

import numpy as np

from tests.engine.emulation import visibility
from tests.engine.emulation.machine import LANES
from tests.engine.emulation.memory import Fault


class _Copy(NamedTuple):
    """Each field has an entry for each lane that takes part."""

    lanes: np.ndarray
    groups: np.ndarray
    addresses: np.ndarray
    data: np.ndarray

    def part(self, chosen):
        return _Copy(*(field[chosen] for field in self))


def _copy(destination, source, size, filled=None, *, level):
    nbytes = size.literal
    if nbytes not in ((16,) if level == "cg" else (4, 8, 16)):
        raise Fault(f"cp.async.{level} cannot copy {nbytes} bytes")

    def step(warp, registers):
        block, addresses = warp.block, warp.each(destination[0].slot)
        sources, counts = warp.each(source[0].slot), warp.each((filled or size).slot)
        if counts.dtype.kind == "b":  # the predicate ignore-src
            counts = ~counts * nbytes
        data = np.zeros((len(addresses), nbytes), np.uint8)
        for count in set(counts.tolist()) - {0}:
            if not 0 < count <= nbytes:
                raise Fault(f"a copy of {nbytes} bytes cannot read {count}")
            places = sources[chosen := counts == count]
            data[chosen, :count] = block.buffer_at(places[0]).read(places, count, nbytes)
        block.shared.poison(addresses, nbytes, nbytes)
        lanes = LANES[warp.mask.lanes]
        warp.copies.append(_Copy(lanes, warp.copy_groups[lanes], addresses, data))

    return step


def _commit(warp, registers):
    warp.copy_groups += warp.mask.flags


def _wait(warp, pending):
    finished = np.where(warp.mask.flags, warp.copy_groups - pending, 0)
    copies, warp.copies = warp.copies, []
    for copy in copies:
        lands = copy.groups < finished[copy.lanes]
        count = np.count_nonzero(lands)
        if count < len(lands):
            warp.copies.append(copy.part(~lands) if count else copy)
        if count:
            landed = copy if count == len(lands) else copy.part(lands)
            visibility.write(warp, landed.lanes, landed.addresses, landed.data, 1)


def _wait_for_all(warp, registers):
    _commit(warp, registers)
    _wait(warp, 0)


RULES = {
    r"cp\.async\.(?P<level>ca|cg)\.shared(::cta)?\.global(\.L2::(64|128|256)B)?": _copy,
    r"cp\.async\.commit_group": lambda: _commit,
    r"cp\.async\.wait_group": lambda pending: lambda warp, registers: _wait(warp, pending.literal),
    r"cp\.async\.wait_all": lambda: _wait_for_all,
}
