"""Functions of one tensor, against PyTorch."""

import math

import pytest
import torch

from tests.engine.oracle import DTYPES, Case, agree, agree_all, random_shape, sample

ANYWHERE, POSITIVE, UNIT = (-3, 3), (0.1, 5), (-0.95, 0.95)
DOMAINS = {
    **dict.fromkeys(["neg", "abs", "sign", "floor", "ceil", "trunc", "round", "frac"], ANYWHERE),
    **dict.fromkeys(["square", "exp", "exp2", "expm1", "sin", "cos", "atan", "erf"], ANYWHERE),
    **dict.fromkeys(["sinh", "cosh", "tanh", "asinh", "erfc", "sigmoid", "relu"], ANYWHERE),
    **dict.fromkeys(["deg2rad", "rad2deg", "nan_to_num"], ANYWHERE),
    **dict.fromkeys(["sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p"], POSITIVE),
    **dict.fromkeys(["tan", "asin", "acos", "atanh", "erfinv"], UNIT),
    "acosh": (1.1, 5),
    "logit": (0.05, 0.95),
}
TESTS = ["isnan", "isinf", "isposinf", "isneginf", "isfinite", "signbit", "logical_not"]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 1e-20, 200.0, -200.0, 1e30]
EDGES += [math.inf, -math.inf, math.nan]


def named(name):
    return lambda lib, x: getattr(lib, name)(x)


@pytest.mark.parametrize("name", DOMAINS)
def test_values_and_two_orders_of_gradients(name, device, rng):
    agree(
        device, named(name), sample(rng, random_shape(rng), torch.float32, *DOMAINS[name]), order=2
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_floats(dtype, device, rng):
    shape = random_shape(rng, 2)
    cases = [
        Case(named(name), (sample(rng, shape, dtype, *domain),), label=name)
        for name, domain in DOMAINS.items()
    ]
    agree_all(device, cases)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
def test_integers_keep_their_dtype_or_become_floats(dtype, device, rng):
    x = sample(rng, (7,), dtype)
    names = ["neg", "abs", "sign", "floor", "round", "square", "relu", "sqrt", "sigmoid", "exp"]
    agree_all(device, [Case(named(name), (x,), label=name) for name in [*names, "nan_to_num"]])


def test_zeros_infinities_and_nan(device):
    x = torch.tensor(EDGES)
    agree_all(device, [Case(named(name), (x,), order=0, label=name) for name in DOMAINS])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("erfc", [1.3, 1.5, 2.1, 4.0, 9.0]),
        ("erfinv", [1e-30, 1e-4, 0.09, 0.11, 0.89, 0.91, 0.9999, 1 - 2**-23]),
        ("sinh", [1e-30, 1e-4, 89.0]),
        ("asinh", [1e-30, -1e-4, 1e8, 1e9]),
        ("atanh", [1e-30, 0.9999]),
        ("acos", [0.99999, -0.99999]),
        ("sigmoid", [-80.0, -20.0]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_tails_keep_their_relative_accuracy(name, values, dtype, device):
    x = torch.tensor(values, dtype=dtype)
    exact = getattr(torch, name)(x.double())
    agree(
        device,
        lambda lib, x, exact: (getattr(lib, name)(x) / exact).to(x.dtype),
        *(x, exact),
        order=0,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tests_of_single_elements(dtype, device, rng):
    x = torch.tensor(EDGES, dtype=dtype) if dtype.is_floating_point else sample(rng, (9,), dtype)
    agree_all(device, [Case(named(name), (x,), order=0, label=name) for name in TESTS])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)], ids=str)
def test_empty_and_0d(shape, device, rng):
    names = ["neg", "exp", "sigmoid", "relu", "rsqrt", "isnan"]
    x = sample(rng, shape, low=0.5)
    agree_all(device, [Case(named(name), (x,), label=name) for name in names])


def test_options(device, rng):
    def function(lib, x, edges):
        replaced = edges.nan_to_num(1.5, 7.0, -7.0)
        return x.round(decimals=1), (x * 100).round(decimals=-1), (x / 4).logit(0.1), replaced

    agree(device, function, sample(rng, (11,)), torch.tensor(EDGES))


def test_powers_of_ten_have_whole_logarithms(device):
    agree(device, named("log10"), 10.0 ** torch.arange(9), order=0, tolerance=0)
