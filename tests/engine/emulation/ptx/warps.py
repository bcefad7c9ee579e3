"""Shuffles, elections, numbered barriers, fences and hints."""

import numpy as np

from tests.engine.emulation import visibility
from tests.engine.emulation.machine import LANES, WARP
from tests.engine.emulation.memory import Fault
from tests.engine.emulation.ptx.operands import Words

_ALL_LANES = 0xFFFFFFFF
_LEAST_REGISTERS, _MOST_REGISTERS = 24, 256  # of a thread


def _require_members(warp, members):
    named = warp.uniform(members.slot) & _ALL_LANES
    if named == _ALL_LANES:
        warp.require_convergence()
    elif not np.array_equal(named >> LANES & 1, warp.mask.flags):
        raise Fault(f"the member mask is {named:#x}, but the lanes here are {warp.mask.lanes}")


def _shuffle(result, value, other, limits, members, *, mode):
    results, values = Words(result, 1), Words(value, 1)

    def step(warp, registers):
        _require_members(warp, members)
        asked, packed = registers[other.slot][:, 0] & 31, registers[limits.slot][:, 0]
        segment = packed >> 8 & 31
        bound = LANES & segment | packed & 31 & ~segment
        if mode == "idx":
            source = LANES & segment | asked & ~segment
        else:
            source = {"up": LANES - asked, "down": LANES + asked, "bfly": LANES ^ asked}[mode]
        valid = source >= bound if mode == "up" else source <= bound
        results.write(registers, values.read(registers, np.int32)[np.where(valid, source, LANES)])

    return step


def _elect(sink, result, members):
    def step(warp, registers):
        _require_members(warp, members)
        registers[result.slot] = (warp.mask.flags.argmax() == LANES).reshape(WARP, 1)

    return step


def _meet(barrier, threads=None, *, verb):
    def step(warp, registers):
        warp.require_convergence()
        visibility.synchronize(warp)
        count = warp.uniform(threads.slot) if threads else None
        wait = warp.block.arrive(warp.uniform(barrier.slot), count)
        return [wait] if verb == "sync" else None

    return step


def _sync_warp(members):
    def step(warp, registers):
        _require_members(warp, members)
        visibility.synchronize(warp)

    return step


def _set_registers(count):
    if count.literal not in range(_LEAST_REGISTERS, _MOST_REGISTERS + 1, 8):
        raise Fault(f"a thread cannot have {count.literal} registers")
    return lambda warp, registers: warp.require_convergence()


def _fence_proxy():
    return lambda warp, registers: visibility.fence(warp.block)


def _nothing(*operands):
    return lambda warp, registers: None


RULES = {
    r"shfl\.sync\.(?P<mode>idx|up|down|bfly)\.b32": _shuffle,
    r"bar\.(?P<verb>sync|arrive)": _meet,
    r"bar\.warp\.sync": _sync_warp,
    r"fence(\.sc|\.acq_rel)?\.(cta|gpu|sys)": _nothing,
    r"prefetch\.global\.L2": _nothing,
}
HOPPER_RULES = {
    r"elect\.sync": _elect,
    r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32": _set_registers,
    r"fence\.proxy\.async(\.shared::cta)?": _fence_proxy,
    r"fence\.mbarrier_init\.release\.cluster": _nothing,
    r"prefetch\.tensormap": _nothing,
}
