"""The CPU's schedules for large products and copies agree with PyTorch in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import engine
import engine.nn.functional as F
from engine.targets import registry
from engine.targets.cpu.kernels.minimal_filters import MOST_POINTS, minimal_filter
from tests.engine.oracle import sample, to_engine, to_torch

GEOMETRIES = {"avx2": (32, 16), "avx512": (64, 32), "neon": (16, 32)}
TOLERANCES = {torch.float32: 5e-6, torch.bfloat16: 5e-3}  # of the largest value


@pytest.fixture
def geometry(request, monkeypatch):
    """Another processor's vectors and registers. LLVM spells them in this one's instructions."""
    device, (vector_bytes, registers) = registry.get("cpu"), GEOMETRIES[request.param]
    features = device.target.features.replace("+avx512bf16", "-avx512bf16")
    target = replace(
        device.target, vector_bytes=vector_bytes, registers=registers, features=features
    )
    monkeypatch.setattr(device, "target", target)


def kernels_of(function, rng, shapes, dtype=torch.float32):
    """Checks the result and the gradients, and gives the kinds of the kernels."""
    inputs = [sample(rng, shape, dtype, -1, 1) for shape in shapes]
    exact = [x.double().requires_grad_() for x in inputs]
    expected = function(torch.nn.functional, *exact)
    seed = sample(rng, expected.shape, dtype, -1, 1)
    ours = [to_engine(x).requires_grad_() for x in inputs]
    with engine.profile(timed=True) as profile:
        result = function(F, *ours)
        found = [result.detach(), *engine.autograd.grad(result, ours, to_engine(seed))]
        engine.realize(*found)
    wanted = [expected, *torch.autograd.grad(expected, exact, seed.double())]
    for value, reference in zip(found, wanted, strict=True):
        error = (to_torch(value).double() - reference).abs().max() / reference.abs().max()
        assert error < TOLERANCES[dtype]
    return [record.name.split()[0] for record in profile.records]


def test_each_minimal_filter_is_a_correlation(rng):
    for outputs in range(2, MOST_POINTS):
        for taps in range(2, MOST_POINTS + 2 - outputs):
            inputs, weights, back = map(np.array, minimal_filter(outputs, taps))
            x, w = rng.standard_normal(outputs + taps - 1), rng.standard_normal(taps)
            assert back @ (weights @ w * (inputs @ x)) == pytest.approx(np.correlate(x, w))


@pytest.mark.parametrize(
    ("geometry", "shapes", "padding", "dtype"),
    [
        ("avx2", [(5, 72, 19, 22), (136, 72, 3, 3)], 1, torch.float32),  # no block is whole
        ("avx2", [(1, 64, 45, 38), (64, 64, 5, 3)], (0, 2), torch.bfloat16),
        ("avx512", [(7, 112, 15, 14), (80, 112, 3, 3)], 0, torch.float32),
        ("neon", [(9, 68, 14, 15), (60, 68, 3, 3)], 1, torch.float32),
    ],
    indirect=["geometry"],
)
def test_winograd_takes_a_convolution_and_both_gradients(geometry, rng, shapes, padding, dtype):
    kinds = kernels_of(lambda F, x, w: F.conv2d(x, w, padding=padding), rng, shapes, dtype)
    assert kinds.count("winograd") == 3


@pytest.mark.parametrize("geometry", GEOMETRIES, indirect=True)
def test_a_linear_layer_in_strips_and_blocks(geometry, rng):
    kernels_of(lambda F, x, w: F.linear(x, w), rng, [(3, 347, 301), (530, 301)])


@pytest.mark.parametrize(
    ("geometry", "shapes", "is_linear", "dtype"),
    [
        ("avx512", [(50, 1100), (83, 1100)], True, torch.float32),
        ("avx2", [(2, 45, 203), (2, 37, 203)], True, torch.bfloat16),
        ("avx512", [(2, 45, 70), (2, 70, 208)], False, torch.bfloat16),
        ("avx2", [(13, 603), (603, 1056)], False, torch.float32),
        ("neon", [(2, 3, 21), (2, 21, 256)], False, torch.bfloat16),
    ],
    indirect=["geometry"],
)
def test_a_product_of_few_rows_packs_nothing_beforehand(geometry, rng, shapes, is_linear, dtype):
    def multiply(_, x, w):
        return x @ (w.mT if is_linear else w)

    operands = [to_engine(sample(rng, shape, dtype, -1, 1)).realize() for shape in shapes]
    with engine.profile(timed=True) as profile:
        multiply(None, *operands).realize()
    assert profile.records[0].name.startswith("gemm")
    kernels_of(multiply, rng, shapes, dtype)


def test_the_gradients_of_a_wide_gate_and_its_bias(rng):
    def gated(F, x, bias):
        gate, value = (x + bias).unflatten(1, (2, 33, 32)).transpose(2, 3).unbind(1)
        return F.silu(gate) * value

    kernels_of(gated, rng, [(251, 2112), (2112,)])


@pytest.mark.parametrize(
    ("channels", "outputs", "groups"), [(3, 64, 1), (24, 24, 24), (40, 40, 10)]
)
def test_convolutions_with_few_channels(rng, channels, outputs, groups):
    shapes = [(2, channels, 29, 31), (outputs, channels // groups, 5, 5)]

    def channels_last(F, x, w):
        x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return F.conv2d(x, w, None, 1, 2, 1, groups)

    kernels_of(channels_last, rng, shapes)


@pytest.mark.parametrize("shape", [(2, 77, 131), (70, 9, 64), (1, 700, 13)])
def test_a_transposed_update_in_place_reaches_each_element_once(rng, shape):
    start, change = (rng.standard_normal(shape, np.float32) for _ in range(2))
    state, turned = engine.tensor(start), engine.tensor(change.swapaxes(1, 2).copy())
    engine.jit(lambda: state.mul_(2).add_(turned.transpose(1, 2)).shape)()
    assert np.array_equal(state.numpy(), start * 2 + change)
