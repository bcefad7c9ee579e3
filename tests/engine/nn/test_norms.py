"""Norms against PyTorch."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import ShapeError
from tests.engine.nn.agreement import FLOATS, check, seeded


def batch_norm(F, x, *affine):
    return F.batch_norm(x, None, None, *affine, training=True)


NORMS = {
    "batch": (batch_norm, [(5, 7, 3, 11), (7,), (7,)]),
    "layer": (lambda F, x, w, b: F.layer_norm(x, (37,), w, b), [(3, 5, 37), (37,), (37,)]),
    "rms": (lambda F, x, w: F.rms_norm(x, (37,), w, 1e-6), [(3, 5, 37), (37,)]),
    "group": (lambda F, x, w, b: F.group_norm(x, 2, w, b), [(3, 6, 5, 7), (6,), (6,)]),
    "instance": (
        lambda F, x, w, b: F.instance_norm(x, weight=w, bias=b),
        [(3, 5, 7, 3), (5,), (5,)],
    ),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", NORMS)
def test_norms(device, name, dtype):
    check(*NORMS[name], device, dtype, view=dtype == "float64", jit=dtype == "bfloat16")


@pytest.mark.parametrize("name", NORMS)
def test_second_order(device, name):
    check(*NORMS[name], device, "float64", order=2)


@pytest.mark.parametrize("name", ["batch", "layer", "rms", "group"])
def test_an_empty_batch(device, name):
    norm, (shape, *affine) = NORMS[name]
    check(norm, [(0, *shape[1:]), *affine], device)


VARIANTS = {
    "batch of vectors": (batch_norm, [(13, 5)]),
    "batch of volumes": (batch_norm, [(2, 3, 3, 4, 5), (3,)]),
    "batch of one channel": (batch_norm, [(1, 1, 9), (1,), (1,)]),
    "layer of two dimensions": (lambda F, x, w: F.layer_norm(x, (3, 5), w), [(2, 3, 5), (3, 5)]),
    "layer of all": (lambda F, x, b: F.layer_norm(x, [9], bias=b, eps=0.1), [(9,), (9,)]),
    "rms by default": (lambda F, x: F.rms_norm(x, [9]), [(4, 9)]),
    "one group": (lambda F, x: F.group_norm(x, 1), [(3, 6)]),
    "a group a channel": (lambda F, x, w, b: F.group_norm(x, 3, w, b), [(2, 3, 7), (3,), (3,)]),
    "plain instance": (lambda F, x: F.instance_norm(x), [(2, 3, 11)]),
    "unit length": (lambda F, x: F.normalize(x), [(4, 7, 3)]),
    "unit sum": (lambda F, x: F.normalize(x, p=1, dim=-1), [(4, 7)]),
    "unit length of zeros": (lambda F, x: F.normalize(x, eps=0.5), [np.zeros((2, 3))]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(device, name):
    check(*VARIANTS[name], device)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics(device, name, training, jit):
    def norm(F, x, mean, variance, weight, bias):
        mean, variance = mean.clone(), variance.clone()
        return getattr(F, name)(x, mean, variance, weight, bias, training, 0.4), mean, variance

    arguments = [(4, 3, 5), (3,), np.array([0.5, 1.0, 2.0]), (3,), (3,)]
    check(norm, arguments, device, fixed=(1, 2), jit=jit)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("centre", "dtype", "slack"), [(300, "float16", 1), (10_000, "float32", 500)]
)
def test_statistics_of_values_far_from_zero(device, centre, dtype, slack, jit):
    x = centre + seeded().standard_normal((2, 4096))

    def norms(F, x):
        return F.layer_norm(x, (4096,)), batch_norm(F, x.t())

    check(norms, [x], device, dtype, order=0, jit=jit, slack=slack)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_convolution_pool_norm_and_activation_together(device, dtype):
    def block(F, x, weight, bias):
        pooled = F.max_pool2d(F.conv2d(x, weight, padding=1), 2)
        return F.gelu(F.batch_norm(pooled, None, None, None, bias, training=True))

    # Small whole numbers make the convolution exact, so that both sides pick the same maxima.
    x, weight = (seeded().integers(-1, 2, s).astype(float) for s in [(6, 24, 9, 9), (64, 24, 3, 3)])
    check(block, [x, weight, (64,)], device, dtype, jit=True, slack=4)


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        (lambda x: F.batch_norm(x[:1, :, 0], None, None, training=True), "more than one value"),
        (lambda x: F.batch_norm(x, None, None), "running_mean"),
        (lambda x: F.batch_norm(x, x[0, 0], x[0, 0]), r"of shape \[3\], but got \[5\]"),
        (lambda x: F.batch_norm(x[0, 0], None, None, training=True), "batch, channels"),
        (lambda x: F.layer_norm(x, (3,)), r"ends with \[3\]"),
        (lambda x: F.layer_norm(x.long(), (5,)), "floating-point"),
        (lambda x: F.group_norm(x, 2), "3 channels do not split into 2"),
    ],
)
def test_mistakes_are_named(norm, message):
    with pytest.raises(ShapeError, match=message):
        norm(engine.zeros(2, 3, 5))
