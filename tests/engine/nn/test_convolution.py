"""Convolutions, their transposes and linear layers against PyTorch."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import ShapeError
from tests.engine.nn.agreement import FLOATS, HALVES, check, seeded


def random_problem(rng, case, transposed):
    """A function, and the shapes of its input, weight and bias."""

    def pick(choices, count=None):
        return rng.choice(choices, count).tolist() if count else int(rng.choice(choices))

    rank, groups = (1, 2, 2, 3)[case % 4], pick([1, 1, 2, 3])
    inputs, outputs = pick([1, 2, 3, 5, 7], 2)
    kernel = pick([1, 2, 3] if rank == 3 else [1, 2, 3, 4, 5], rank)
    settings = {
        "stride": pick([1, 1, 2] if rank == 3 else [1, 2, 3], rank),
        "padding": pick([0, 1, 2], rank),
        "dilation": pick([1, 1, 2], rank),
        "groups": groups,
    }
    sizes = [2 * taps + pick([3, 4, 5, 7]) for taps in kernel]
    weight = (outputs * groups, inputs, *kernel)
    if transposed:
        settings["output_padding"] = [pick(range(stride)) for stride in settings["stride"]]
        weight = (inputs * groups, outputs, *kernel)
    name = f"conv{'_transpose' * transposed}{rank}d"
    batch = () if case % 5 == 4 else (pick([1, 2, 3]),)
    shapes = [(*batch, inputs * groups, *sizes), weight, (outputs * groups,)]
    return lambda F, *tensors: getattr(F, name)(*tensors, **settings), shapes


@pytest.mark.parametrize(
    "case", [*range(8), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(8, 20))]
)
def test_random_convolutions(device, rng, case):
    dtype = ("float32", "float32", "bfloat16", "float64", "float16", "float32", "float32")[case % 7]
    check(*random_problem(rng, case, False), device, dtype, view=case % 3 == 0, jit=case % 2 == 1)


@pytest.mark.parametrize("case", range(10))
def test_random_transposed_convolutions(device, rng, case):
    dtype = ("float32", "bfloat16", "float32", "float64", "float16")[case % 5]
    check(*random_problem(rng, case, True), device, dtype, view=case % 3 == 0, jit=case % 2 == 1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("case", [20, 21])
def test_second_order(device, rng, case, transposed):
    convolve, shapes = random_problem(rng, case, transposed)
    check(lambda *arguments: convolve(*arguments) ** 2, shapes, device, order=2)


# batch, input channels, output channels, height, width, kernel, settings
WIDE = [
    (5, 3, 24, 12, 12, 2, {}),
    (3, 24, 64, 11, 11, 3, {"padding": 1}),
    (4, 64, 64, 7, 9, 3, {"padding": 1}),
    (2, 64, 136, 9, 7, 3, {"padding": 1, "stride": 2}),
    (2, 136, 8, 7, 5, 1, {}),
    (3, 8, 3, 13, 11, 5, {"padding": 3, "dilation": 2}),
    (2, 3, 64, 23, 19, 7, {"padding": 3, "stride": 2}),
    (2, 64, 128, 8, 8, 1, {"stride": 2}),
    (2, 48, 128, 6, 7, 3, {"padding": 1, "groups": 2}),
    (2, 24, 24, 9, 9, 3, {"padding": 1, "groups": 24}),
    (37, 256, 256, 3, 3, 3, {"padding": 1}),
]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("row", WIDE, ids=str)
def test_convolutions_at_the_channel_counts_of_matrix_units(device, row, dtype):
    batch, inputs, outputs, height, width, kernel, settings = row
    weight = (outputs, inputs // settings.get("groups", 1), kernel, kernel)
    shapes = [(batch, inputs, height, width), weight]
    check(lambda F, x, w: F.conv2d(x, w, **settings), shapes, device, dtype)


@pytest.mark.parametrize(
    ("name", "shapes", "settings", "dtype"),
    [
        ("conv2d", [(3, 24, 11, 11), (64, 24, 3, 3), (64,)], {"padding": 1}, "float32"),
        ("conv2d", [(2, 64, 9, 7), (136, 64, 3, 3)], {"stride": 2}, "float32"),
        ("conv1d", [(3, 64, 37), (24, 64, 3), (24,)], {"padding": 1}, "float16"),
        ("conv3d", [(2, 8, 5, 7, 6), (24, 8, 3, 3, 3), (24,)], {"padding": 1}, "bfloat16"),
        ("conv_transpose2d", [(2, 64, 5, 7), (64, 24, 2, 2), (24,)], {"stride": 2}, "bfloat16"),
        ("conv_transpose2d", [(2, 24, 5, 5), (24, 8, 4, 4)], {"stride": 2}, "float16"),
        ("conv_transpose1d", [(2, 3, 2), (3, 2, 7)], {"stride": 2, "dilation": 3}, "float32"),
        ("conv2d", [(2, 3, 5, 5), (4, 3, 5, 5)], {}, "float32"),
        ("conv2d", [(2, 3, 1, 1), (4, 3, 3, 3)], {"padding": 4}, "float32"),
        ("conv2d", [(2, 3, 7, 6), (4, 3, 3, 2)], {"padding": "valid"}, "float32"),
        (
            "conv2d",
            [(2, 3, 7, 6), (4, 3, 4, 3)],
            {"padding": "same", "dilation": (1, 2)},
            "float32",
        ),
        ("conv2d", [(0, 3, 5, 5), (4, 3, 3, 3), (4,)], {"stride": 2}, "float32"),
        ("conv_transpose2d", [(0, 3, 5, 5), (3, 4, 3, 3), (4,)], {"stride": 2}, "float32"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_particular_convolutions(device, name, shapes, settings, dtype):
    check(lambda F, *tensors: getattr(F, name)(*tensors, **settings), shapes, device, dtype)


def test_a_nan_reaches_only_the_windows_that_hold_it(device):
    x = seeded().standard_normal((1, 8, 6, 6))
    x[0, 3, 0, 5] = np.nan
    check(lambda F, x, w: F.conv2d(x, w, padding=1), [x, (8, 8, 3, 3)], device, order=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [((37,), 3, 8), ((5, 13), 24, 64), ((129,), 64, 136), ((2, 3, 11), 136, 24), ((200,), 256, 10)],
    ids=str,
)
def test_linear_at_the_sizes_of_matrix_units(device, rows, inputs, outputs, dtype):
    shapes = [(*rows, inputs), (outputs, inputs), (outputs,)]
    check(lambda F, *tensors: F.linear(*tensors), shapes, device, dtype, view=len(rows) == 2)


@pytest.mark.parametrize(
    "shapes",
    [
        [(7,), (5, 7), (5,)],
        [(3, 7), (7,)],
        [(1, 131), (67, 131)],
        [(2, 31, 67), (53, 67), (53,)],
        [(0, 7), (5, 7), (5,)],
        [(3, 0), (5, 0), (5,)],
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_linear(device, shapes, dtype):
    check(lambda F, *tensors: F.linear(*tensors), shapes, device, dtype, order=2)


@pytest.mark.parametrize(
    ("function", "shapes", "settings", "message"),
    [
        (F.conv2d, [(2, 5, 5, 3), (4, 3, 3, 3)], {}, "expects 3 channels"),
        (F.conv2d, [(5, 5), (4, 3, 3, 3)], {}, "2 spatial dimensions"),
        (F.conv2d, [(2, 3, 5, 5), (4, 3, 3)], {}, "expects a weight"),
        (F.conv2d, [(2, 3, 2, 5), (4, 3, 3, 3)], {}, "more than the padded input"),
        (F.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3), (3,)], {}, r"bias of shape \[4\]"),
        (F.conv2d, [(2, 3, 5, 5), (4, 1, 3, 3)], {"groups": 3}, "into 3 groups"),
        (F.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3)], {"stride": 0}, "stride is 0"),
        (F.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3)], {"padding": -1}, "padding is -1"),
        (F.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3)], {"dilation": (1, 1, 1)}, "dilation is"),
        (F.conv1d, [(2, 3, 5), (4, 3, 3)], {"padding": "same", "stride": 2}, "stride of 1"),
        (F.conv1d, [(2, 3, 5), (4, 3, 3)], {"padding": "full"}, "'same', 'valid'"),
        (F.conv_transpose1d, [(2, 3, 5), (3, 4, 3)], {"output_padding": 1}, "below the stride"),
        (F.conv_transpose1d, [(2, 3, 1), (3, 4, 1)], {"padding": 1}, "pad less"),
        (F.linear, [(2, 3), (3, 4)], {}, r"\[2, 3\] and \[3, 4\]"),
    ],
)
def test_mistakes_are_named(function, shapes, settings, message):
    with pytest.raises(ShapeError, match=message):
        function(*map(engine.zeros, shapes), **settings)


def test_mixed_dtypes_are_refused():
    x, weight, bias = engine.zeros(2, 3), engine.zeros(4, 3), engine.zeros(4)
    for operands in ((x.bfloat16(), weight, bias), (x, weight, bias.bfloat16())):
        with pytest.raises(ShapeError, match="autocast"):
            F.linear(*operands)
