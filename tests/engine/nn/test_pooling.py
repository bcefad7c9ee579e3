"""Pooling against PyTorch."""

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine.base.errors import ShapeError
from tests.engine.nn.agreement import FLOATS, check, seeded


def random_windows(rng, case):
    rank = (1, 2, 2, 3)[case % 4]
    kernel = rng.integers(1, 4 if rank == 3 else 5, rank)
    settings = {
        "kernel_size": kernel.tolist(),
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": rng.integers(0, kernel // 2 + 1).tolist(),
        "ceil_mode": bool(rng.integers(2)),
    }
    batch = () if case % 5 == 4 else (2,)
    return rank, (*batch, 3, *rng.choice([7, 8, 11], rank).tolist()), settings


@pytest.mark.parametrize("case", range(16))
def test_random_max_pools(device, rng, case):
    rank, shape, settings = random_windows(rng, case)
    settings |= {"dilation": 1 + (case % 3 == 1), "return_indices": case % 2 == 0}

    def pool(F, x):
        return getattr(F, f"max_pool{rank}d")(x, **settings)

    check(pool, [shape], device, FLOATS[case // 4], view=case % 3 == 0, jit=case % 3 == 2)


@pytest.mark.parametrize("case", range(16, 32))
def test_random_average_pools(device, rng, case):
    rank, shape, settings = random_windows(rng, case)
    settings["count_include_pad"] = case % 3 != 0
    if case % 8 == 2:
        settings["divisor_override"] = 5

    def pool(F, x):
        return getattr(F, f"avg_pool{rank}d")(x, **settings)

    check(pool, [shape], device, FLOATS[case // 4 % 4], view=case % 3 == 1, jit=case % 3 == 2)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 3, 7, 7), 1),
        ((2, 3, 12, 7), (4, None)),
        ((3, 11, 7), (4, 3)),
        ((2, 3, 5), 8),
        ((2, 2, 5, 6, 7), (2, 3, 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("kind", "extra"), [("avg", ()), ("max", (True,))])
def test_adaptive_pools(device, shape, size, kind, extra):
    rank = len(size) if isinstance(size, tuple) else len(shape) - 2
    check(lambda F, x: getattr(F, f"adaptive_{kind}_pool{rank}d")(x, size, *extra), [shape], device)


POOLS = {
    "max": lambda F, x: F.max_pool2d(x, 2),
    "overlapping max": lambda F, x: F.max_pool2d(x, 3, 2, 1),
    "average": lambda F, x: F.avg_pool2d(x, 3, 2, 1),
    "adaptive": lambda F, x: F.adaptive_avg_pool2d(x, 3),
}


@pytest.mark.parametrize("name", POOLS)
def test_second_order(device, name):
    check(lambda F, x: POOLS[name](F, x) ** 3, [(2, 3, 7, 5)], device, order=2)


@pytest.mark.parametrize("name", POOLS)
def test_an_empty_batch(device, name):
    check(POOLS[name], [(0, 3, 7, 5)], device)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("kind", ["ties", "minus infinity", "nan"])
def test_the_first_maximum_wins_and_a_nan_beats_it(device, kind, jit):
    x = seeded().integers(0, 2, (2, 3, 6, 7)).astype(float)
    if kind == "minus infinity":
        x[:, :, :3] = -np.inf
    if kind == "nan":
        x[0, 1, 2, 3] = x[1, 2, 5, 0] = np.nan
    check(lambda F, x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [x], device, jit=jit)


@pytest.mark.parametrize("size", [16, 17])
def test_the_last_place_of_a_large_window_can_win(device, size):
    x = np.arange(2.0 * size * size).reshape(2, 1, size, size)
    check(lambda F, x: F.max_pool2d(x, size), [x], device)


def test_max_pool_of_integers(device):
    x = seeded().integers(-9, 0, (2, 3, 5, 5))
    check(lambda F, x: F.max_pool2d(x, 3, 2, 1), [x], device, order=0)


def test_a_mean_of_many_halves_adds_in_float32(device):
    x = 300 + seeded().standard_normal((1, 2, 64, 64))
    check(lambda F, x: F.adaptive_avg_pool2d(x, 1), [x], device, "float16")


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        (lambda x: F.max_pool2d(x, 6), "does not fit"),
        (lambda x: F.max_pool2d(x, 2, padding=2), "half the kernel"),
        (lambda x: F.max_pool2d(x, 2, stride=0), "stride is 0"),
        (lambda x: F.max_pool1d(x, 2), "1 spatial"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=0), "divisor_override"),
        (lambda x: F.avg_pool2d(x.bool(), 2), "floating-point"),
        (lambda x: F.adaptive_avg_pool2d(x, (1, 2, 3)), "cannot pool"),
    ],
)
def test_mistakes_are_named(pool, message):
    with pytest.raises(ShapeError, match=message):
        pool(engine.zeros(2, 3, 5, 5))
