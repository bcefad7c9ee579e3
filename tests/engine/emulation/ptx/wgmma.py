"""A warpgroup's products, of which each warp computes its own 16 rows.

Until the wait that covers a product, its sums read as NaN to all but another wgmma, and its
operands in shared memory must stay as they are.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from tests.engine.emulation import visibility
from tests.engine.emulation.machine import WARP
from tests.engine.emulation.memory import SHARED_START, Fault, swizzled
from tests.engine.emulation.ptx import layouts
from tests.engine.emulation.ptx.operands import Words

_ROWS, _DEPTH, _GROUP_WARPS = 16, 16, 4  # the depth is in pairs of bytes
_SPANS = {1: 128, 2: 64, 3: 32}  # bytes of the swizzle, by a descriptor's top two bits
_KNOWN_BITS = 0xC000_3FFF_3FFF_3FFF  # of a descriptor: all fields but the base offset


class _Product(NamedTuple):
    operands: list  # (positions, elements), as they were read from shared memory
    visible: np.ndarray  # behind the registers
    sums: np.ndarray
    registers: list  # kept alive, as `coming_sums` goes by their ids


@functools.lru_cache(maxsize=1024)
def _positions(descriptor, first, count, transposed):
    """Of the pairs of bytes [rows or columns, depth] in shared memory."""
    descriptor %= 1 << 64
    if descriptor & ~_KNOWN_BITS or descriptor >> 62 not in _SPANS:
        raise Fault(f"the descriptor {descriptor:#018x} has no swizzle, or bits that are unknown")
    start, leading, stride = (16 * (descriptor >> bit & 0x3FFF) for bit in (0, 16, 32))
    span, outer, depth = _SPANS[descriptor >> 62], *np.ogrid[first : first + count, :_DEPTH]
    if transposed:
        offsets = 2 * outer // span * leading + 2 * outer % span
        offsets = offsets + depth // 8 * stride + depth % 8 * span
    else:
        offsets = outer // 8 * stride + outer % 8 * span + 2 * depth
    positions = (swizzled(start + offsets, span) - SHARED_START) // 2
    if positions.min() < 0:
        raise Fault(f"the descriptor {descriptor:#018x} is out of range of shared memory")
    return positions


def _elements(warp, positions):
    data = warp.block.shared.data
    try:
        return data[: len(data) // 2 * 2].view(np.uint16).take(positions)
    except IndexError:
        reach = 2 * positions.max()
        raise Fault(f"an operand at {reach} is out of range of {len(data)} shared bytes") from None


def _multiply(d, a, b, adds, *flags, columns, depth, total, names):
    """Floats have a sign for each operand, and only 16-bit ones flags to transpose them."""
    columns, in_registers, flags = int(columns), isinstance(a, list), [x.literal for x in flags]
    dtype, right_type = layouts.check(2 * _DEPTH, depth, total, *names.split("."))
    count = 2 * dtype.is_floating_point
    signs, flags, unit = flags[:count], flags[count:], 8 if count or columns <= 32 else 16
    is_whole = len(signs) == count and len(flags) == dtype.is_half * (2 - in_registers)
    if columns not in range(unit, 257, unit) or not is_whole or abs(sign := math.prod(signs)) != 1:
        raise Fault(f"unknown PTX: wgmma of {columns} columns, signs {signs} and flags {flags}")
    flags = flags or [0]
    d, left = Words(d, columns // 2), Words(a, 4) if in_registers else None
    d_order = layouts.sums(columns).argsort(None)

    def step(warp, registers):
        warp.require_convergence()
        if warp.number >= warp.block.warps // _GROUP_WARPS * _GROUP_WARPS:
            raise Fault("wgmma needs a whole warpgroup")
        places = [_positions(warp.uniform(b.slot), 0, columns, flags[-1])]
        if not left:
            first = warp.number % _GROUP_WARPS * _ROWS
            places.append(_positions(warp.uniform(a.slot), first, _ROWS, flags[0]))
        read = [_elements(warp, positions) for positions in places]
        for positions in places:
            visibility.require_fenced(warp.block, 2 * positions)
        stored = read[0], left.read(registers, np.uint16)[layouts.left(2)] if left else read[1]
        pairs = zip(stored, (right_type, dtype), strict=True)
        right, rows = (layouts.numbers(x.view(kind.storage), kind) for x, kind in pairs)
        sums = (sign * rows).dot(right.T).take(d_order)
        if warp.uniform(adds.slot):
            sums += _sums_so_far(warp, d).view(sums.dtype)
        sums = layouts.as_summed(sums, dtype).view(np.float32)
        _start(warp, d, list(zip(places, read, strict=True)), sums)

    return step


def _sums_so_far(warp, d):
    before = [warp.registers[slot] for slot in d.slots]
    if before[0] is None:
        raise Fault("wgmma adds to sums that are not tied to any operands")
    coming = warp.coming_sums
    return np.frombuffer(b"".join([coming.get(id(x), x) for x in before]), np.float32)


def _start(warp, d, operands, sums):
    visible = np.full_like(sums, np.nan)
    d.write(warp.registers, visible)
    registers = [warp.registers[slot] for slot in d.slots]
    warp.coming_sums.update(zip(map(id, registers), sums.reshape(-1, WARP), strict=True))
    warp.products[-1].append(_Product(operands, visible, sums, registers))


def _commit(warp, registers):
    warp.require_convergence()
    warp.products.append([])


def _wait(pending):
    def step(warp, registers):
        warp.require_convergence()
        while len(warp.products) - 1 > pending.literal:
            for product in warp.products.pop(0):
                _finish(warp, product)

    return step


def _finish(warp, product):
    for positions, elements in product.operands:
        if (changed := positions[_elements(warp, positions) != elements]).size:
            raise Fault(f"shared memory at {2 * changed[0]} changed while a wgmma was reading it")
    product.visible[:] = product.sums
    for register in product.registers:
        del warp.coming_sums[id(register)]


RULES = {
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k(?P<depth>\d+)"
    r"\.(?P<total>[fs]32)\.(?P<names>\w+\.\w+)": _multiply,
    r"wgmma\.fence\.sync\.aligned": lambda: lambda warp, registers: warp.require_convergence(),
    r"wgmma\.commit_group\.sync\.aligned": lambda: _commit,
    r"wgmma\.wait_group\.sync\.aligned": _wait,
}
