"""Padding, interpolation, embeddings and dropout: the operations that pick or repeat elements."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import GradientError, OutOfRangeError, ShapeError
from tests.engine.nn.agreement import FLOATS, check, seeded

PADDINGS = [
    ((2, 3, 5), (4, 0)),
    ((2, 3, 5, 7), (2, 3, 1, 4)),
    ((3, 5, 7), (-2, 3, 2, -1)),
    ((1, 2, 3, 4, 3), (1, 2, 0, 0, 2, 1)),
]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("row", range(4))
def test_pad(device, mode, row):
    shape, amounts = PADDINGS[row]
    value = -1.5 if mode == "constant" and row else None

    def pad(F, x):
        return F.pad(x, amounts, mode, value)

    check(pad, [shape], device, FLOATS[row], view=row == 1, jit=row == 2, slack=2)


def test_padding_by_nothing_makes_a_tensor_of_its_own(device):
    x = engine.ones(2, 3, device=device, requires_grad=True)
    padded = F.pad(x, (0, 0))
    assert not padded.is_leaf
    padded.mul_(3).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([[1] * 3] * 2, [[3] * 3] * 2)


def test_pad_of_integers(device):
    images = seeded().integers(0, 256, (2, 3, 4, 4)).astype(np.uint8)
    check(
        lambda F, x: F.pad(F.pad(x, (2,) * 4, "reflect"), (1, 0), value=7),
        [images],
        device,
        order=0,
    )


INTERPOLATIONS = [
    ((2, 3, 5, 7), {"scale_factor": 2}),
    ((2, 3, 5, 7), {"size": (13, 3)}),
    ((2, 3, 7), {"scale_factor": 1.7}),
    ((1, 2, 3, 4, 5), {"scale_factor": (2, 1, 0.5)}),
    ((2, 3, 5, 7), {"size": (11, 4), "mode": "nearest-exact"}),
    ((2, 3, 7), {"size": 12, "mode": "linear"}),
    ((2, 3, 7), {"size": 1, "mode": "linear", "align_corners": True}),
    ((2, 3, 5, 7), {"scale_factor": 2, "mode": "bilinear"}),
    ((2, 3, 5, 7), {"scale_factor": (1.5, 0.6), "mode": "bilinear"}),
    ((2, 3, 5, 7), {"scale_factor": 1.5, "mode": "bilinear", "recompute_scale_factor": True}),
    ((2, 3, 5, 1), {"size": (8, 3), "mode": "bilinear", "align_corners": True}),
    ((1, 2, 5, 7), {"size": (9, 4), "mode": "bicubic"}),
    ((1, 2, 3, 4, 5), {"size": (5, 4, 3), "mode": "trilinear"}),
    ((2, 3, 5, 7), {"size": (2, 3), "mode": "area"}),
    ((0, 3, 5, 7), {"size": (2, 3), "mode": "bilinear"}),
]


@pytest.mark.parametrize("row", range(len(INTERPOLATIONS)))
def test_interpolate(device, row):
    shape, settings = INTERPOLATIONS[row]
    check(
        lambda F, x: F.interpolate(x, **settings),
        [shape],
        device,
        FLOATS[row % 4],
        jit=row % 3 == 0,
    )


TOKENS = np.array([[1, 4, 4, 0], [6, 1, 4, 2]])


@pytest.mark.parametrize(
    ("tokens", "settings", "dtype"),
    [
        (TOKENS, {}, "float32"),
        (TOKENS.astype(np.int32), {"padding_idx": -3}, "bfloat16"),
        (TOKENS, {"scale_grad_by_freq": True}, "float64"),
        (np.array(3), {}, "float16"),
        (np.zeros((0, 2), int), {}, "float32"),
    ],
)
def test_embedding(device, tokens, settings, dtype):
    check(lambda F, x, table: F.embedding(x, table, **settings), [tokens, (7, 5)], device, dtype)


def test_embedding_shrinks_the_long_rows_that_it_reads(device):
    def embed(F, tokens, table):
        table = table.clone()
        return F.embedding(tokens, table, max_norm=2.0), table

    check(embed, [TOKENS, (7, 5)], device, order=0)


@pytest.mark.parametrize("classes", [-1, 9])
def test_one_hot(device, classes):
    check(lambda F, x: F.one_hot(x, classes), [TOKENS], device, order=0)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("token", [7, -1])
def test_a_token_out_of_range_is_named(device, token, jit):
    table = engine.zeros(7, 2, device=device)
    for function in (lambda x: F.embedding(x, table), lambda x: F.one_hot(x, 7)):
        with pytest.raises(OutOfRangeError, match=str(token)):
            (engine.jit(function) if jit else function)(
                engine.tensor([token], device=device)
            ).tolist()


@pytest.mark.parametrize("dtype", [engine.float32, engine.bfloat16])
def test_dropout_scales_what_it_keeps_and_its_gradient_alike(device, dtype):
    engine.manual_seed(0)
    x = engine.ones(100, 200, dtype=dtype, device=device, requires_grad=True)
    y = F.dropout(x, 0.75)
    kept = y.detach().numpy()
    y.sum().backward()
    assert y.dtype is dtype and set(kept.flat) == {0, 4}
    assert kept.mean() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(x.grad.numpy(), kept)


def test_dropout_at_its_extremes(device):
    x = engine.ones(5, device=device)
    assert F.dropout(x, 0.0) is x and F.dropout(x, 0.5, training=False) is x
    assert F.dropout(x, 1.0, inplace=True) is x and x.tolist() == [0] * 5


@pytest.mark.parametrize(("drop", "rank"), [(F.dropout1d, 1), (F.dropout2d, 2), (F.dropout3d, 3)])
def test_channels_are_dropped_whole(device, drop, rank):
    engine.manual_seed(0)
    channels = drop(engine.ones(6, 8, *[2] * rank, device=device)).numpy().reshape(6, 8, -1)
    assert (channels == channels[..., :1]).all()
    assert set(channels[0].flat) == set(channels[:, 0].flat) == {0, 2}


def test_dropout_under_jit_draws_anew_and_follows_the_seed(device):
    x, masks = engine.ones(64, device=device), []
    for drop in (engine.jit(F.dropout), F.dropout):
        engine.manual_seed(3)
        masks.append([drop(x).tolist() for _ in range(3)])
    assert masks[0] == masks[1] and len(set(map(tuple, masks[0]))) == 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.pad(x, (1, 2, 3)), "two amounts"),
        (lambda x: F.pad(x, (5, 0), "reflect"), "size of 6 or more"),
        (lambda x: F.pad(x, (6, 0), "circular"), "size of 6 or more"),
        (lambda x: F.pad(x, (1, 1), "reflect", 2.0), "takes no value"),
        (lambda x: F.pad(x, (1, 1), "edge"), "'replicate'"),
        (lambda x: F.interpolate(x), "exactly one"),
        (lambda x: F.interpolate(x, 4, mode="bilinear"), "2 spatial"),
        (lambda x: F.interpolate(x, 4, align_corners=True), "does not apply"),
        (lambda x: F.interpolate(x, scale_factor=0.1), "scaled size"),
        (lambda x: F.embedding(x, x[0]), "expects integers"),
        (lambda x: F.dropout(x, 1.5), "from 0 to 1"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(ShapeError, match=message):
        function(engine.zeros(2, 3, 5))


def test_sparse_gradients_are_refused():
    with pytest.raises(GradientError, match="sparse=False"):
        F.embedding(engine.tensor([0]), engine.zeros(2, 3), sparse=True)
