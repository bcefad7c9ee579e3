"""Depthwise and grouped convolutions, and long scatters, against PyTorch."""

import numpy as np
import pytest
import torch

import engine
from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.nn.agreement import check, seeded

# ruff: noqa: F811 (tests take the imported fixture by its name)

slow = pytest.mark.exhaustive
DEPTHWISE = [
    ((2, 12, 9, 17), (7, 7), {"padding": 3}, "bfloat16"),
    pytest.param((3, 6, 19, 33), (5, 5), {"padding": 2, "stride": 2}, "float32", marks=slow),
    pytest.param((2, 5, 45), (19,), {"padding": 9, "dilation": 2}, "float32", marks=slow),
    pytest.param((16, 3, 4), (7, 7), {"padding": 3}, "float64", marks=slow),
    pytest.param((2, 8, 5, 6, 7), (3, 3, 3), {"padding": 1}, "float16", marks=slow),
    pytest.param((9, 32, 30, 28), (3, 3), {"padding": 1}, "float32", marks=slow),
]


def kernels_of(run):
    with engine.profile(timed=True) as profile:
        run()
    return " ".join(record.name for record in profile.records)


@pytest.mark.parametrize(("shape", "taps", "settings", "dtype"), DEPTHWISE, ids=str)
def test_depthwise_convolutions_have_their_template(device, shape, taps, settings, dtype):
    channels = shape[-1 - len(taps)]

    def convolve(F, x, weight):
        return getattr(F, f"conv{len(taps)}d")(x, weight, groups=channels, **settings)

    shapes = [shape, (channels, 1, *taps)]
    assert "depthwise" in kernels_of(lambda: check(convolve, shapes, device, dtype))


def test_an_infinity_stays_in_its_depthwise_windows(device):
    x = seeded().standard_normal((1, 4, 40))
    x[0, 1, 25] = np.inf
    check(lambda F, x, w: F.conv1d(x, w, groups=4), [x, (4, 1, 19)], device, order=0)


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "stride"),
    [(4, 4, 2, 1), pytest.param(6, 8, 24, 2, marks=slow), pytest.param(5, 3, 3, 1, marks=slow)],
)
def test_narrow_groups_are_merged(card, monkeypatch, groups, inputs, outputs, stride):
    monkeypatch.setattr("engine.passes.merged_groups.LEAST_ELEMENTS", 0)

    def convolve(F, x, weight):
        return F.conv2d(x, weight, None, stride, 1, groups=groups)

    shapes = [(2, groups * inputs, 5, 6), (groups * outputs, inputs, 3, 3)]
    with engine.profile() as profile:
        check(convolve, shapes, card, "bfloat16")
    plain = 3 * 2 * (2 * 5 * 6 // stride**2) * np.prod(shapes[1])
    assert profile.flops >= 2 * plain


def scatters(library, ids, rows):
    table = library.ones(50, *rows.shape[1:], device=rows.device, dtype=rows.dtype)
    index = ids.view(-1, *[1] * (rows.ndim - 1)).expand(rows.shape)
    return (
        table.index_add(0, ids, rows),
        table.scatter_reduce(0, index, rows, "amax"),
        (table > 1).index_put((ids,), rows > 8, accumulate=True),
    )


def check_skewed_scatters(device, count, width):
    random = np.random.default_rng(count)
    arrays = random.zipf(1.3, count) % 50, random.integers(-9, 10, (count, *width)).astype("f")
    ours = scatters(engine, *(engine.tensor(x, device=device) for x in arrays))
    for got, wanted in zip(ours, scatters(torch, *map(torch.tensor, arrays)), strict=True):
        assert got.tolist() == wanted.tolist()


@slow
@pytest.mark.parametrize(("count", "width"), [(256, (8,)), (1001, ()), (200_000, (6,))])
def test_scatters_to_skewed_places(device, count, width):
    check_skewed_scatters(device, count, width)


@pytest.mark.parametrize("card", ["sm_80"], indirect=True)
def test_a_segment_goes_on_through_later_chunks(card):
    check_skewed_scatters(card, 700, (4,))


def test_a_nan_stays_in_its_group_of_a_small_convolution(device):
    x = np.ones((1, 6, 4, 4))
    x[0, 0, 1, 1] = np.nan
    check(lambda F, x, w: F.conv2d(x, w, groups=3), [x, (6, 2, 3, 3)], device, order=0)
