"""A warp's matrices: loading, storing and rounding their fragments, and mma.sync."""

import numpy as np

from engine.base.dtypes import encode
from tests.engine.emulation import visibility
from tests.engine.emulation.machine import LANES, WARP
from tests.engine.emulation.memory import Fault
from tests.engine.emulation.ptx import layouts
from tests.engine.emulation.ptx.operands import Words

_LINE_BYTES = 16  # of an 8×8 matrix


def _oriented(data, transposed):
    """Lane n holds elements 2n and 2n + 1 of each matrix, counted along its rows."""
    matrices = data.view(np.uint16).reshape(-1, 8, 8)
    return matrices.transpose(0, 2, 1).copy() if transposed else matrices


def _load_matrices(results, address, *, count, transposed):
    words, lines = Words(results, int(count)), 8 * int(count)

    def step(warp, registers):
        warp.require_convergence()
        addresses = registers[address[0].slot][:lines, 0]
        data = visibility.read(warp, visibility.WHOLE_WARP, addresses, _LINE_BYTES, _LINE_BYTES)
        words.write(registers, _oriented(data, transposed))

    return step


def _store_matrices(address, values, *, count, transposed):
    words, lines = Words(values, int(count)), 8 * int(count)

    def step(warp, registers):
        warp.require_convergence()
        data = _oriented(words.read(registers, np.uint16), transposed).reshape(lines, 8)
        addresses = registers[address[0].slot][:lines, 0]
        visibility.write(warp, visibility.WHOLE_WARP, addresses, data, _LINE_BYTES)

    return step


def _store_shared(address, values, *, count):
    words = Words(values, int(count or 1))

    def step(warp, registers):
        data = words.read(registers, np.int32).reshape(-1, WARP).T[warp.mask.lanes].copy()
        addresses = warp.each(address[0].slot)
        visibility.write(warp, LANES[warp.mask.lanes], addresses, data, data[0].nbytes)

    return step


def _round_pair(result, high, low, *, name):
    results, halves = Words(result, 1), Words([low, high], 2)

    def step(warp, registers):
        pairs = halves.read(registers, np.float32).reshape(2, WARP).T
        results.write(registers, encode(pairs, layouts.TYPES[name]))

    return step


def _fma_pairs(result, *operands, name):
    results, words, dtype = Words(result, 1), Words(list(operands), 3), layouts.TYPES[name]

    def step(warp, registers):
        a, b, c = layouts.numbers(words.read(registers, dtype.storage), dtype).reshape(3, -1)
        results.write(registers, encode(a.astype(np.float64) * b + c, dtype))

    return step


def _multiply(d, a, b, c, *, depth, total, left, right):
    d, a, b, c = Words(d, 4), Words(a, 4), Words(b, 2), Words(c, 4)
    a_type, b_type = layouts.TYPES[left], layouts.TYPES[right]
    known = ("16", "f32", left) if a_type.is_floating_point else ("32", "s32", f"{right[0]}8")
    if (depth, total, right) != known:
        raise Fault(f"unknown PTX: mma of depth {depth} from {left} and {right} to {total}")
    per_word, total_type = 4 // a_type.itemsize, np.float32 if total == "f32" else np.int32
    a_order, b_order, c_order = layouts.left(per_word), layouts.right(per_word), layouts.sums(8)
    a_storage, b_storage, d_order = a_type.storage, b_type.storage, c_order.argsort(None)

    def step(warp, registers):
        warp.require_convergence()
        rows = layouts.numbers(a.read(registers, a_storage)[a_order], a_type)
        columns = layouts.numbers(b.read(registers, b_storage)[b_order], b_type)
        d.write(registers, rows.dot(columns).take(d_order) + c.read(registers, total_type))

    return step


_MATRICES = r"\.sync\.aligned\.m8n8\.x(?P<count>[124])(?P<transposed>\.trans)?\.shared(::cta)?\.b16"
RULES = {
    "ldmatrix" + _MATRICES: _load_matrices,
    r"st\.shared(\.v(?P<count>[24]))?\.[bfsu]32": _store_shared,
    r"cvt\.rn\.(?P<name>b?f16)x2\.f32": _round_pair,
    r"fma\.rn\.(?P<name>b?f16)x2": _fma_pairs,
    r"mma\.sync\.aligned\.m16n8k(?P<depth>\d+)\.row\.col\.(?P<total>[fs]32)"
    r"\.(?P<left>b?f16|[su]8)\.(?P<right>b?f16|[su]8)\.(?P=total)": _multiply,
}
HOPPER_RULES = {"stmatrix" + _MATRICES: _store_matrices}
