"""Scaled dot-product attention against PyTorch."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import ShapeError
from tests.engine.nn.agreement import check, seeded

HEADS = [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)]


@pytest.mark.parametrize(
    ("arguments", "settings", "dtype"),
    [
        (HEADS, {}, "float32"),
        (HEADS, {"is_causal": True}, "bfloat16"),
        ([*HEADS, (3, 5, 7)], {"scale": 0.2}, "float64"),
        ([*HEADS, seeded().uniform(size=(2, 1, 1, 7)) < 0.6], {}, "float16"),
        ([(2, 6, 5, 8), *HEADS[1:]], {"enable_gqa": True}, "float32"),
        ([(2, 3, 5, 8), (1, 7, 8), (1, 7, 4)], {}, "float32"),
        ([(5, 8), (7, 8), (7, 4)], {}, "float32"),
        ([(0, *shape[1:]) for shape in HEADS], {}, "float32"),
    ],
)
def test_attention(device, arguments, settings, dtype):
    def attend(F, *tensors):
        return F.scaled_dot_product_attention(*tensors, **settings)

    check(attend, arguments, device, dtype, view=dtype == "bfloat16", slack=2)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(device, additive, jit):
    allowed = np.tri(5, 7, -1, dtype=bool)  # the first row allows nothing

    def attend(F, *tensors):
        return F.scaled_dot_product_attention(*tensors)

    mask = np.where(allowed, 0.0, -np.inf) if additive else allowed
    check(attend, [*HEADS, mask], device, fixed=[3], jit=jit)


def test_dropout_acts_on_the_weights(device):
    engine.manual_seed(0)
    x = engine.zeros(16, 4, device=device)
    weights = F.scaled_dot_product_attention(x, x, engine.eye(16, device=device), dropout_p=0.5)
    assert set(weights.numpy().flat) == {0, 2 / 16}


def test_mistakes_are_named():
    query, key, value = map(engine.zeros, HEADS)
    with pytest.raises(ShapeError, match=r"a key \[\.\.\., S, E\]"):
        F.scaled_dot_product_attention(query, value, key)
    with pytest.raises(ShapeError, match="True attends"):
        F.scaled_dot_product_attention(query, key, value, engine.ones(5, 7).long())
    with pytest.raises(ShapeError, match="multiple"):
        F.scaled_dot_product_attention(query[:, :2], key, value, enable_gqa=True)
