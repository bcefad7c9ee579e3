"""The error bounds and special values of the transcendental functions."""

import math

import mpmath
import numpy as np
import pytest

from engine.base.dtypes import float32, float64
from engine.base.opcodes import TRANSCENDENTAL, Op
from engine.ir.builder import Builder
from tests.engine.baselines import TARGETS
from tests.engine.ir.launching import clear_of_subnormals, mapped

UNARY = {
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG2: np.log2,
    Op.LOG1P: np.log1p,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.ATAN: np.arctan,
    Op.ERF: np.vectorize(math.erf),
}
BOUNDS = {"float32": 4, "float64": 10}  # ulp; the second includes the error of NumPy's own result
COUNT = 20_000

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_format = pytest.mark.parametrize("dtype", BOUNDS)
each_width = pytest.mark.parametrize("lanes", [1, 4])


def special_values(dtype):
    limits = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, 2.5, 200, 1e6, 1e30, 2**limits.nmant + 1, np.inf, np.nan]
    sizes += [limits.smallest_subnormal, limits.smallest_normal, limits.max, 1 + limits.eps]
    return np.concatenate([np.array(sizes, dtype), -np.array(sizes, dtype)])


def samples(dtype, seed=0):
    """Every exponent, the usual magnitudes, and the range in which exp is finite."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    patterns = np.frombuffer(random.bytes(COUNT * limits.bits // 8), dtype)
    wide = random.uniform(-1.25, 1.25, COUNT) * limits.maxexp
    return np.concatenate([patterns, 2 * random.standard_normal(COUNT), wide], dtype=dtype)


def apply(device, op, *arrays, lanes=4):
    return mapped(device, lambda k, *values: [k.apply(op, *values)], arrays, lanes)[0]


def assert_within(device, bound, actual, exact, *arguments):
    nearest = exact.astype(actual.dtype)
    unit = np.spacing(np.minimum(abs(nearest), np.finfo(actual.dtype).max * 0.75))
    right = (abs(actual - exact) <= bound * unit.astype(float)) | (actual == nearest)
    right &= np.signbit(actual) == np.signbit(nearest)
    right |= np.isnan(actual) & np.isnan(nearest)
    right |= ~clear_of_subnormals(device, nearest, *arguments)
    first = right.argmin()
    assert right.all(), f"{actual[first]} for {exact[first]} at {[x[first] for x in arguments]}"


@each_width
@each_format
@pytest.mark.parametrize("op", UNARY)
def test_error_over_the_whole_range(device, op, dtype, lanes):
    x = np.concatenate([special_values(dtype), samples(dtype)])
    assert_within(
        device, BOUNDS[dtype], apply(device, op, x, lanes=lanes), UNARY[op](x.astype(float)), x
    )


def pairs(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype)))
    others = np.random.default_rng(2).permutation(samples(dtype, seed=1))
    return np.concatenate([x, samples(dtype)]), np.concatenate([y, others])


@each_width
@each_format
def test_pow(device, dtype, lanes):
    random, (x, y) = np.random.default_rng(3), pairs(dtype)
    # Powers of numbers near 1 that span the whole range need the most of the logarithm.
    near_one = random.uniform(0.5, 2, COUNT)
    large = random.uniform(-1, 1, COUNT) * np.finfo(dtype).maxexp / np.log2(near_one)
    x = np.concatenate([x, near_one, -near_one], dtype=dtype)
    y = np.concatenate([y, large, large.round()], dtype=dtype)
    exact = np.power(x.astype(float), y.astype(float))
    assert_within(device, BOUNDS[dtype], apply(device, Op.POW, x, y, lanes=lanes), exact, x, y)


@each_width
@each_format
def test_fmod_is_exact(device, dtype, lanes):
    x, y = pairs(dtype)
    assert_within(device, 0, apply(device, Op.REM, x, y, lanes=lanes), np.fmod(x, y), x, y)


@each_format
@pytest.mark.parametrize(("op", "function"), [(Op.SIN, mpmath.sin), (Op.COS, mpmath.cos)])
def test_arguments_nearest_to_multiples_of_a_quarter_turn(device, op, function, dtype):
    worst = {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}[dtype]
    multiples = np.unique(np.geomspace(1, 1e15, 400).round()) * (math.pi / 2)
    x = np.array([worst, *multiples], dtype)
    with mpmath.workprec(1200):
        exact = np.array([float(function(float(value))) for value in x])
    assert_within(device, 4, apply(device, op, x), exact, x)


@each_format
@pytest.mark.parametrize(
    ("op", "arguments", "results"),
    [
        (Op.EXP, [0, -2000, 2000], [1, 0, np.inf]),
        (Op.EXP2, range(-149, 128), [2.0**n for n in range(-149, 128)]),
        (Op.LOG2, [2.0**n for n in range(-149, 128)], range(-149, 128)),
        (Op.EXPM1, [-50, -np.inf], [-1, -1]),
        (Op.COS, [0], [1]),
        (Op.TANH, [25, -25, np.inf], [1, -1, 1]),
        (Op.ERF, [6, -6, np.inf], [1, -1, 1]),
    ],
)
def test_results_that_must_be_exact(device, op, arguments, results, dtype):
    x, expected = np.array(arguments, dtype), np.array(results, dtype)
    clear = clear_of_subnormals(device, x, expected)
    np.testing.assert_array_equal(apply(device, op, x)[clear], expected[clear])


@each_format
@pytest.mark.parametrize("op", [Op.SIN, Op.COS, Op.TANH, Op.ERF])
def test_bounded_functions_never_pass_one(device, op, dtype):
    assert abs(apply(device, op, np.linspace(-25, 25, 200_000, dtype=dtype))).max() <= 1


def dtypes_in(body):
    for instruction in body:
        yield from (value.dtype for value in (*instruction.results, *instruction.args))
        for nested in instruction.bodies:
            yield from dtypes_in(nested)


@pytest.mark.parametrize("op", sorted(TRANSCENDENTAL | {Op.REM}))
def test_float32_needs_no_float64(op):
    k = Builder(TARGETS["avx2"])
    x = k.load(k.buffer(float32), 0)
    k.apply(op, *[x] * (1 if op in UNARY else 2))
    used = set(dtypes_in(k.kernel.body))
    assert float32 in used and float64 not in used
