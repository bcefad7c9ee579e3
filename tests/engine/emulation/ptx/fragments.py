"""A warp's matrices: loading, storing and rounding their fragments, and mma.sync."""

import numpy as np

from engine import finfo
from engine.base.dtypes import decode, encode
from tests.engine.emulation import visibility
from tests.engine.emulation.machine import LANES, WARP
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


def _encode_pair(result, high, low, *, name):
    halves, dtype = Words([low, high], 2), layouts.TYPES[name]
    largest = finfo(dtype).max

    def step(warp, registers):
        pairs = halves.read(registers, np.float32).reshape(2, WARP).T.clip(-largest, largest)
        registers[result.slot] = encode(pairs, dtype).view(result.dtype.storage)

    return step


def _decode_pair(result, pair, *, name):
    results, dtype = Words(result, 1), layouts.TYPES[name]

    def step(warp, registers):
        numbers = decode(np.ascontiguousarray(registers[pair.slot]).view(np.uint8), dtype)
        results.write(registers, numbers.astype(np.float16))

    return step


def _multiply(d, a, b, c, *, depth, total, left, right):
    words = 1 if (depth, left) == ("8", "f16") else 2  # of B
    d, a, b, c = Words(d, 4), Words(a, 2 * words), Words(b, words), Words(c, 4)
    a_type, b_type = layouts.check(16 * words, depth, total, left, right)
    per_word, total_type = 4 // a_type.itemsize, np.float32 if total == "f32" else np.int32
    a_order, b_order = (
        layouts.left(per_word)[:, : int(depth)],
        layouts.right(per_word)[: int(depth)],
    )
    a_storage, b_storage, d_order = a_type.storage, b_type.storage, layouts.sums(8).argsort(None)

    def step(warp, registers):
        warp.require_convergence()
        rows = layouts.numbers(a.read(registers, a_storage)[a_order], a_type)
        columns = layouts.numbers(b.read(registers, b_storage)[b_order], b_type)
        sums = rows.dot(columns).take(d_order) + c.read(registers, total_type)
        d.write(registers, layouts.as_summed(sums, a_type))

    return step


def _mma(depth, types):
    return (
        rf"mma\.sync\.aligned\.m16n8k(?P<depth>{depth})\.row\.col\.(?P<total>[fs]32)"
        rf"\.(?P<left>{types})\.(?P<right>{types})\.(?P=total)"
    )


_MATRICES = r"\.sync\.aligned\.m8n8\.x(?P<count>[124])(?P<transposed>\.trans)?\.shared(::cta)?\.b16"
RULES = {
    "ldmatrix" + _MATRICES: _load_matrices,
    r"st\.shared(\.v(?P<count>[24]))?\.[bfsu]32": _store_shared,
    r"fma\.rn\.(?P<name>f16)x2": _fma_pairs,
    _mma("8", "f16"): _multiply,
}
AMPERE_RULES = {
    r"cvt\.rn\.(?P<name>b?f16)x2\.f32": _round_pair,
    r"fma\.rn\.(?P<name>bf16)x2": _fma_pairs,
    _mma(r"\d+", "b?f16|[su]8|tf32"): _multiply,
}
ADA_RULES = {
    r"cvt\.rn\.satfinite\.(?P<name>e4m3|e5m2)x2\.f32": _encode_pair,
    r"cvt\.rn\.f16x2\.(?P<name>e4m3|e5m2)x2": _decode_pair,
    _mma("32", "e4m3|e5m2"): _multiply,
}
HOPPER_RULES = {"stmatrix" + _MATRICES: _store_matrices}
