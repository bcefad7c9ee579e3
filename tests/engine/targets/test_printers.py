"""OpenCL C and SPIR-V compute the same bits as LLVM's code for the CPU, from the same kernel IR."""

from dataclasses import replace

import numpy as np
import pytest

from engine.base import dtypes
from engine.base.dtypes import bfloat16, bool_, float16, float32, float64, int32, uint8, uint16
from engine.base.errors import CompileError, DeviceError
from engine.base.opcodes import COMPARISONS, ROUNDINGS, Op
from engine.ir.builder import Builder
from engine.ir.functions.approximate import reciprocal
from engine.ir.target import GPU
from engine.targets import registry
from tests.engine.ir.launching import clear_of_subnormals, mapped

NUMBERS = [dtype for dtype in dtypes.ALL if dtype is not bool_ and not dtype.is_float8]
INTEGERS = [dtype for dtype in NUMBERS if dtype.is_integer]
COMMON = [Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAX, Op.MIN, *sorted(COMPARISONS)]
MODEST = replace(GPU, processor="A modest card", max_threads=128, shared_bytes=1 << 14)


def by_name(dtype):
    return dtype.name


def patterns(dtype, seed):
    """Edge cases, then random bits. Seeds 0 and 1 together make every pair of the edge cases."""
    if dtype.is_integer:
        edges = np.array([0, 1, 2, dtype.lowest, dtype.highest], dtype.storage)
        edges = np.concatenate([edges, ~edges])
    else:
        edges = dtypes.encode([0.5, 1, -1.5, 2.5, 0, np.inf, -np.inf, np.nan, 1e-40, 65520], dtype)
    noise = np.frombuffer(np.random.default_rng(seed).bytes(860 * dtype.itemsize), dtype.storage)
    return np.concatenate([np.meshgrid(edges, edges)[seed].ravel(), noise])


def assert_same_as_cpu(portable, function, arrays, lanes, floats=()):
    """`floats` are the values that the arrays stand for."""
    results = [mapped(device, function, arrays, lanes) for device in (portable, "cpu")]
    for number, (actual, expected) in enumerate(zip(*results, strict=True)):
        rounded = [expected] if expected.dtype.kind == "f" else []
        clear = clear_of_subnormals(portable, *floats, *rounded) if floats else ...
        np.testing.assert_array_equal(actual[clear], expected[clear], f"result {number}")


@pytest.mark.parametrize("dtype", INTEGERS, ids=by_name)
def test_integer_arithmetic_wraps(portable, dtype):
    floats = [float32, *[float64] * registry.get(portable).target.has("fp64")]

    def function(k, a, b):
        binary = [*COMMON, Op.REM, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR]
        overflowed = k.apply(Op.ADD, a, 1) < a  # which a C compiler would fold to false
        extremes = [k.apply(Op.ADD, a, bound) for bound in (dtype.lowest, dtype.highest)]
        casts = [a.cast(other) for other in (*INTEGERS, bool_, *floats)]
        return [*(k.apply(op, a, b) for op in binary), -a, abs(a), overflowed, *extremes, *casts]

    assert_same_as_cpu(portable, function, [patterns(dtype, 0), patterns(dtype, 1)], lanes=1)


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, float64], ids=by_name)
def test_float_arithmetic_rounds_each_step(portable, dtype):
    def function(k, a, b):
        a, b = a.bitcast(dtype), b.bitcast(dtype)
        unary = [k.apply(op, a) for op in (Op.NEG, Op.ABS, Op.SQRT, *sorted(ROUNDINGS))]
        chosen = [k.where(a < b, a, number) for number in (-np.inf, np.nan, 0.1, -2.0)]
        casts = [a.cast(float16), a.cast(bfloat16), k.where(abs(a) < 100.0, a, 0.0).cast(int32)]
        results = [*(k.apply(op, a, b) for op in COMMON), *unary, *chosen, *casts]
        results += [a * b + a, k.fma(a, b, a), k.where(a > 1.0, a, 0.0).cast(float32).cast(dtype)]
        return [x.cast(float32) if x.dtype.is_half else x for x in results]  # NaNs compare equal

    arrays = [patterns(dtype, 0), patterns(dtype, 1)]
    floats = [dtypes.decode(x, dtype).astype(dtypes.widened(dtype).name) for x in arrays]
    assert_same_as_cpu(portable, function, arrays, 2, floats)


def test_a_reciprocal_that_avoids_division(vulkan, monkeypatch):
    device = registry.get(vulkan)
    features = f"{device.target.features},+slow_division"
    monkeypatch.setattr(device, "target", replace(device.target, features=features))
    x = np.array([0, -0.0, np.inf, -np.inf, np.nan, *np.geomspace(1e-37, 1e37, 500)], np.float32)
    x[5::2] *= -1
    (found,) = mapped(vulkan, lambda k, a: [reciprocal(a)], [x])
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(found, 1 / x, rtol=2**-21)


def test_a_widened_number_is_not_rounded_again():
    k = Builder(MODEST)
    array = k.buffer(bfloat16)
    k.store(array, 2, k.load(array, 0, 2).cast(float32)[::-1].cast(bfloat16))
    assert "OpSelect" not in registry.backend("vulkan").print(k.kernel, MODEST)


@pytest.mark.parametrize("lanes", [3, 8, 24])
def test_vectors_of_any_length(portable, lanes):
    def function(k, small, medium, large):
        odd = (small & 1).eq(1)
        steps = k.const(tuple(range(lanes)), uint16)
        return [
            odd,
            k.where(odd[0], medium, steps),
            k.select([small, ~small], range(2 * lanes - 1, 0, -2)),
            k.fold(Op.ADD, medium),
            large.bitcast(uint8),
            k.pack([medium[1], medium[0]]).bitcast(float32),
        ]

    arrays = [patterns(dtype, 0) for dtype in (uint8, uint16, float64)]
    assert_same_as_cpu(portable, function, arrays, lanes)


@pytest.mark.parametrize(("kind", "extension"), [("opencl", "cl_khr_fp64"), ("vulkan", "Float64")])
def test_float64_is_refused_where_the_device_lacks_it(kind, extension):
    k = Builder(MODEST)
    array = k.buffer(float32)
    k.store(array, 0, k.load(array, 1).cast(float64).cast(float32))
    with pytest.raises(DeviceError, match="A modest card has no float64"):
        registry.backend(kind).print(k.kernel, MODEST)
    assert extension in registry.backend(kind).print(k.kernel, replace(MODEST, features="+fp64"))


@pytest.mark.parametrize(("threads", "shared"), [(256, 0), (128, 1 << 15)])
@pytest.mark.parametrize("kind", ["opencl", "vulkan"])
def test_a_block_above_the_limits_is_refused(kind, threads, shared):
    k = Builder(MODEST)
    k.grid(1, threads)
    k.shared(uint8, shared)
    with pytest.raises(CompileError, match="allows 128 and 16,384"):
        registry.backend(kind).print(k.kernel, MODEST)
