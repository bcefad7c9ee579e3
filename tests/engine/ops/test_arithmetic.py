"""Elementwise operations on several operands: values, broadcasting and promotion."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch

import engine
from tests.engine.oracle import (
    DTYPES,
    FLOATS,
    INTEGERS,
    Case,
    agree,
    agree_all,
    dtype_in,
    random_shape,
    sample,
    to_engine,
)

ARITHMETIC = ["add", "sub", "mul", "div", "fmod", "remainder", "maximum", "minimum", "fmax", "fmin"]
ONLY_FLOATS = ["atan2", "hypot", "logaddexp", "copysign"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 2.5, -7.0, math.inf, -math.inf, math.nan])


def named(name):
    return lambda lib, *operands: getattr(lib, name)(*operands)


def broadcastable(rng):
    shape = random_shape(rng)
    first, second = ([1 if rng.random() < 0.3 else n for n in shape] for _ in range(2))
    return tuple(first), tuple(second[rng.integers(len(shape)) :])


def away_from_zero(rng, shape, dtype):
    signs = sample(rng, shape, torch.bool) if dtype.is_signed else torch.ones(shape, dtype=bool)
    sizes = sample(rng, shape, dtype, 1, 4)
    return torch.where(signs, sizes, -sizes)


@pytest.mark.parametrize("name", ARITHMETIC + ONLY_FLOATS)
def test_values_and_two_orders_of_gradients(name, device, rng):
    first, second = broadcastable(rng)
    a, b = sample(rng, first), away_from_zero(rng, second, torch.float32)
    agree(device, named(name), a, b, order=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype(dtype, device, rng):
    names = ["add", "mul", "div", "maximum", "minimum", *COMPARISONS]
    if dtype is not torch.bool:
        names += ["sub", "floor_divide", "remainder", "fmod"]
    names += ONLY_FLOATS if dtype.is_floating_point else BITWISE
    a = sample(rng, (3, 7), dtype, -9, 9)
    b = sample(rng, (3, 7), dtype) if dtype is torch.bool else away_from_zero(rng, (3, 7), dtype)
    agree_all(device, [Case(named(name), (a, b), order=0, label=name) for name in names])


def test_every_pair_of_zeros_infinities_and_nan(device):
    names = [*ARITHMETIC, *ONLY_FLOATS, *COMPARISONS, "floor_divide", "pow", "xlogy", "isclose"]
    pair = EDGES[:, None], EDGES
    agree_all(device, [Case(named(name), pair, order=0, label=name) for name in names])


def test_promotion():
    operands = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in [(), (2,)]]
    operands += [True, 2, 2.5]
    functions = [operator.add, operator.mul, operator.truediv, operator.lt]
    for a, b in itertools.product(operands, repeat=2):
        if torch.is_tensor(a) or torch.is_tensor(b):
            mine = to_engine(a), to_engine(b)
            assert engine.result_type(*mine) is dtype_in(engine, torch.result_type(a, b)), (a, b)
            for function in functions:
                assert function(*mine).dtype is dtype_in(engine, function(a, b).dtype), (a, b)


def test_mixed_dtypes_and_their_gradients(device, rng):
    inputs = [sample(rng, (5,), dtype) for dtype in (*FLOATS, torch.int32, torch.bool)]
    pairs = itertools.combinations(inputs, 2)
    agree_all(device, [Case(lambda lib, a, b: a * b + a, pair, tolerance=0.02) for pair in pairs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_python_numbers_on_either_side(dtype, device, rng):
    def function(lib, x):
        forward = x + 2, x - 0.5, x * 3, x / 4, x % 3, x**2, -x, +x, abs(x), x > 1, x != 2
        return forward, (2 + x, 0.5 - x, 3 * x, 4 / x, 1.5**x, np.float32(2) * x, x * np.int64(3))

    agree(device, function, away_from_zero(rng, (9,), dtype))


def test_a_number_is_not_rounded_to_a_16_bit_tensors_dtype(device):
    x = torch.tensor([1e-3, 3e-3], dtype=torch.float16)
    agree(device, lambda lib, x, s: (x * 1e5, x * s), x, torch.tensor(1e5), order=0, tolerance=0)


@pytest.mark.parametrize("power", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.7, 100], ids=str)
def test_powers_of_a_number(power, device, rng):
    x = sample(rng, (13,), low=0.9, high=1.1)
    x = x if power % 1 else x * torch.tensor([1, -1] * 7)[:13]
    agree(device, lambda lib, x: x**power, x, order=2)


def test_powers_of_a_tensor(device, rng):
    agree(device, named("pow"), sample(rng, (4, 1), low=0.2), sample(rng, (5,)), order=2)
    bases, exponents = torch.arange(-3, 4, dtype=torch.int32), torch.arange(-2, 25).int()
    agree(device, lambda lib, a, b: (a**b, 2 ** b.abs(), a**5), bases[:, None], exponents)


def test_rounded_division(device, rng):
    def function(lib, a, b):
        return lib.div(a, b, rounding_mode="floor"), lib.div(a, b, rounding_mode="trunc")

    cases = [
        Case(function, (sample(rng, (17,), dtype, -20, 20), away_from_zero(rng, (17,), dtype)))
        for dtype in (torch.float32, torch.int64)
    ]
    agree_all(device, [*cases, Case(function, (torch.tensor([1.0, -1.0]), torch.tensor(0.1)))])


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_and_inversion(dtype, device, rng):
    x, counts = (
        sample(rng, (4, 1), dtype, -100, 100),
        torch.tensor([0, 1, 7, 8, 31, 64], dtype=dtype),
    )
    agree(device, lambda lib, x, n: (x << n, x >> n, x << 2, x >> 1, ~x, x & 5, 6 | x), x, counts)


TERNARY = {
    "alpha": lambda lib, a, b, c: (lib.add(a, b, alpha=0.3), a.sub(c, alpha=2)),
    "where": lambda lib, a, b, c: (
        lib.where(a > 0, b, c),
        lib.where(b > 0, 1.5, c),
        a.where(c > 0, 0),
    ),
    "masked_fill": lambda lib, a, b, c: (a.masked_fill(b > 0, -2.0), a.masked_fill(b > 0, c.sum())),
    "clamp": lambda lib, a, b, c: (a.clamp(-1, 1), a.clamp(min=0), a.clip(max=0.5), a.clamp(2, 1)),
    "clamp by tensors": lambda lib, a, b, c: (
        a.clamp(b - 4, c + 4),
        a.clamp_min(b),
        a.clamp_max(c),
    ),
    "lerp": lambda lib, a, b, c: (a.lerp(b, 0.25), a.lerp(b, 0.9), lib.lerp(a, b, c)),
    "addcmul": lambda lib, a, b, c: (a.addcmul(b, c, value=0.5), a.addcdiv(b, c + 4, value=-2)),
    "xlogy": lambda lib, a, b, c: lib.xlogy(a, b + 4),
}


@pytest.mark.parametrize("name", TERNARY)
def test_several_operands(name, device, rng):
    shape = random_shape(rng, 2)
    cases = [
        Case(TERNARY[name], tuple(sample(rng, s, dtype) for s in (shape, shape[1:], shape)), order)
        for dtype, order in [(torch.float32, 2), (torch.bfloat16, 0)]
    ]
    agree_all(device, cases)


def test_the_gradient_of_clamp_at_a_bound(device):
    x = engine.tensor([0.0, 0.5, 1.0], device=device, requires_grad=True)
    assert engine.autograd.grad(x.clamp(0, 1).sum(), x)[0].tolist() == [0, 1, 0]
    assert engine.autograd.grad(x.clamp(min=x.new_zeros(3)).sum(), x)[0].tolist() == [0.5, 1, 1]


def test_in_place_forms(device, rng):
    def function(lib, x, y):
        z = x * 1
        z += y
        z *= 2
        z -= 1
        z /= 3
        z.addcmul_(x, y, value=0.1).lerp_(x, 0.3).clamp_(-1, 2).masked_fill_(y > 2, 0).neg_()
        counts = (y > 0).long()
        counts <<= 3
        counts //= 3
        return z, counts, x.bfloat16().mul_(y).float()

    agree(device, function, sample(rng, (3, 5)), sample(rng, (5,)), order=0)


def test_closeness(device):
    def function(lib, a, b):
        close = lib.allclose(a, b), lib.allclose(a, b, atol=0.1), a.isclose(b, rtol=1e-2)
        return close, lib.equal(a, b), a.equal(a + 0), a.equal(a[:2]), lib.isin(a, b), 2.0 in a

    agree(device, function, torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, 2.01, 3.05]), order=0)


def test_a_0d_cpu_tensor_mixes_with_any_device():
    x, scale = engine.ones(2, device="cpu:1"), engine.tensor(3.0, device="cpu")
    assert (x * scale).device == x.device
    assert (scale * x).tolist() == [3, 3]
    with pytest.raises(engine.DeviceError, match="cpu:1"):
        x + engine.ones(2, device="cpu")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + engine.ones(4), r"\[2, 3\] and \[4\] do not broadcast"),
        (lambda x: x[0].add_(x), "cannot write"),
        (lambda x: x.long().mul_(0.5), "cannot be written in place"),
        (lambda x: x.bool() - x.bool(), "not defined on bool"),
        (lambda x: -x.bool(), "not defined on bool"),
        (lambda x: x & 1, "takes integers or bool"),
        (lambda x: x.long() ** -1, "no power -1"),
        (lambda x: x.long().add(1, alpha=0.5), "alpha must be whole"),
        (lambda x: engine.where(x, x, x), "must be bool"),
        (lambda x: x.clamp(), "needs min, max or both"),
        (lambda x: x.div(2, rounding_mode="up"), "rounding_mode"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.ShapeError, match=message):
        mistake(engine.ones(2, 3))


def test_operators_decline_other_types():
    x = engine.ones(2)
    assert (x == None) is False  # noqa: E711
    with pytest.raises(TypeError):
        x + "1"
