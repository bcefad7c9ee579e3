"""Initializers and gradient clipping against PyTorch."""

import math

import numpy as np
import pytest
import torch

import engine
from engine import nn
from engine.base.errors import GradientError
from tests.engine.nn.agreement import assert_close, pair, seeded, values


def both(name, shape, device, settings):
    ours = nn.Parameter(engine.full(shape, 7.0, device=device))
    assert getattr(nn.init, name)(ours, **settings) is ours
    assert ours.is_leaf and ours.requires_grad
    return values(ours), values(getattr(torch.nn.init, name)(torch.empty(shape), **settings))


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("zeros_", (2, 3), {}),
        ("ones_", (), {}),
        ("constant_", (2, 3), {"val": -0.5}),
        ("eye_", (3, 5), {}),
        ("dirac_", (5, 3, 3, 3), {}),
        ("dirac_", (6, 4, 4), {"groups": 2}),
        ("dirac_", (2, 3, 1, 2, 3), {}),
    ],
)
def test_fixed_patterns(device, name, shape, settings):
    np.testing.assert_array_equal(*both(name, shape, device, settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 2, "std": 0.5}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0, "b": 4}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 2}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ],
)
def test_distributions(device, name, settings):
    engine.manual_seed(0)
    torch.manual_seed(0)
    ours, theirs = both(name, (200, 50, 3), device, settings)
    quantiles = [np.quantile(x, [0.01, 0.1, 0.5, 0.9, 0.99]) for x in (ours, theirs)]
    np.testing.assert_allclose(*quantiles, atol=0.1 * theirs.std())
    assert abs(ours).max() < 1.5 * abs(theirs).max()


def test_a_part_of_a_parameter_can_be_initialized(device):
    weight = nn.Parameter(engine.full((3, 2, 1), 7.0, device=device))
    nn.init.dirac_(weight.data[:2])
    nn.init.zeros_(weight[2, :1])
    assert weight.flatten().tolist() == [1, 0, 0, 1, 0, 7]


def test_gains():
    for arguments in [("conv2d",), ("relu",), ("selu",), ("leaky_relu",), ("leaky_relu", 0.2)]:
        expected = torch.nn.init.calculate_gain(*arguments)
        assert nn.init.calculate_gain(*arguments) == pytest.approx(expected)
    with pytest.raises(ValueError, match="'gelu'; use one of"):
        nn.init.calculate_gain("gelu")


def with_gradients(device, seed=0):
    """Our parameters and PyTorch's. The last has no gradient."""
    pairs = [pair(np.zeros(shape), device) for shape in [(3, 5), (7,), (), (2,)]]
    for ours, theirs in pairs[:-1]:
        ours.requires_grad_()
        ours.grad, theirs.grad = pair(seeded(seed).standard_normal(ours.shape), device)
    return zip(*pairs, strict=True)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("clip_grad_norm_", (1.0,)),
        ("clip_grad_norm_", (100.0,)),
        ("clip_grad_norm_", (2.0, 1)),
        ("clip_grad_norm_", (0.5, math.inf)),
        ("clip_grad_value_", (0.5,)),
    ],
)
def test_clipping(device, name, args, jit):
    clip = engine.jit(getattr(nn.utils, name)) if jit else getattr(nn.utils, name)
    for seed in range(2):
        ours, theirs = with_gradients(device, seed)
        norm, expected = clip(ours, *args), getattr(torch.nn.utils, name)(theirs, *args)
        if expected is not None:
            assert_close(norm, expected)
        for mine, reference in zip(ours[:-1], theirs, strict=False):
            assert_close(mine.grad, reference.grad)
        assert ours[-1].grad is None


def test_a_norm_beyond_float16_still_clips(device):
    weight = nn.Parameter(engine.zeros(4, dtype=engine.float16, device=device))
    weight.grad = engine.full_like(weight, 60_000)
    nn.utils.clip_grad_norm_(weight, 2.0)
    assert weight.grad.tolist() == [1] * 4


def test_clipping_nothing_and_clipping_a_nan(device):
    weight = nn.Parameter(engine.zeros(2, device=device))
    assert nn.utils.clip_grad_norm_([weight], 1.0).item() == 0
    weight.grad = engine.tensor([1, math.nan], device=device)
    assert math.isnan(nn.utils.get_total_norm(weight.grad).item())
    with pytest.raises(GradientError, match="norm is nan"):
        nn.utils.clip_grad_norm_([weight], 1.0, error_if_nonfinite=True)
