"""Activations against PyTorch, in their usual range, at their corners and far out."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import ShapeError
from tests.engine.nn.agreement import check, seeded

ACTIVATIONS = [
    *((name, {}) for name in ("relu", "relu6", "selu", "silu", "mish", "gelu", "elu", "softplus")),
    *((name, {}) for name in ("sigmoid", "tanh", "logsigmoid", "softsign")),
    *((name, {}) for name in ("hardsigmoid", "hardswish", "hardtanh", "leaky_relu")),
    ("gelu", {"approximate": "tanh"}),
    ("elu", {"alpha": 0.5}),
    ("celu", {"alpha": 2.0}),
    ("softplus", {"beta": 2.0, "threshold": 3.0}),
    ("threshold", {"threshold": 1.0, "value": -2.0}),
]
CORNERS = [0.0, 1.0, -1.0, 6.0, 25.0, -25.0, 200.0, -200.0]
POINTS = np.concatenate([CORNERS, 3 * seeded().standard_normal(59)])


def bounded(name, settings):
    """The large values are scaled down, lest they hide the errors of the small ones."""
    return lambda F, x, scale: getattr(F, name)(x, **settings) * scale


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "settings"), ACTIVATIONS, ids=str)
def test_values_and_gradients(device, name, settings, dtype):
    scale, narrow = np.where(POINTS > 10, 2.0**-6, 1.0), dtype == "bfloat16"
    slack = 4 if name in ("sigmoid", "tanh") else 1  # their gradients read the rounded result
    check(
        bounded(name, settings), [POINTS, scale], device, dtype, fixed=[1], jit=narrow, slack=slack
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("gelu", "silu", "mish", "elu", "softplus", "logsigmoid")),
        ("gelu", {"approximate": "tanh"}),
    ],
    ids=str,
)
def test_second_order(device, name, settings):
    points = POINTS[1:] if name == "elu" else POINTS
    check(lambda F, x: getattr(F, name)(x, **settings), [points], device, "float64", order=2)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(device, shape):
    check(lambda F, x: F.gelu(F.silu(F.elu(x))), [shape], device, "float16", slack=3)


def test_a_nan_stays_a_nan(device):
    def all_of_them(F, x):
        return tuple(getattr(F, name)(x, **settings) for name, settings in ACTIVATIONS)

    check(all_of_them, [np.array([np.nan, 0.5])], device, order=0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda F, x: F.glu(x, 1), [(3, 6, 5)]),
        (lambda F, x: F.softmax(x, 1), [(3, 7, 5)]),
        (lambda F, x: F.softmin(x, -1), [(3, 7)]),
        (lambda F, x: F.log_softmax(x, dim=0), [(3, 7)]),
        (lambda F, x, w: F.prelu(x, w), [(2, 3, 5), (3,)]),
        (lambda F, x, w: F.prelu(x, w), [(2, 3, 5), (1,)]),
        (lambda F, x, w: F.prelu(x, w), [(5,), (1,)]),
        (lambda F, x, w: F.prelu(x, w), [(2, 3), ()]),
    ],
)
def test_activations_along_a_dimension(device, function, shapes):
    check(function, shapes, device, view=True)


@pytest.mark.parametrize("name", ["relu", "silu", "hardtanh"])
def test_in_place_through_a_view(device, name):
    def overwrite(F, x):
        whole = x * 2
        part = whole[1:]
        assert getattr(F, name)(part, inplace=True) is part
        return whole

    check(overwrite, [(3, 5)], device)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.gelu(x, "erf"), "'none', 'tanh'"),
        (lambda x: F.gelu(x.long()), "floating-point"),
        (lambda x: F.glu(x), "is odd"),
        (lambda x: F.prelu(x, x[:, 0]), "each of the 3 channels"),
        (lambda x: F.hardtanh(x, 1, -1), "above max_val"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(ShapeError, match=message):
        function(engine.zeros(2, 3))
