"""New tensors and conversions, against PyTorch."""

import numpy as np
import pytest
import torch

import engine
from tests.engine.oracle import DTYPES, Case, agree, agree_all, dtype_in, sample

MAKERS = {
    "numbers": lambda lib, on: [lib.tensor(x, **on) for x in (True, 3, 2.5, [1, 2.5], [[]], [])],
    "arrays": lambda lib, on: [
        lib.tensor(x, **on) for x in (np.arange(6.0).reshape(2, 3).T, np.int16(3), [np.float64(1)])
    ],
    "dtype": lambda lib, on: lib.tensor([1.7, -2.2, 1000.1], dtype=lib.bfloat16, **on),
    "of tensors": lambda lib, on: lib.tensor([lib.tensor(1, **on), lib.tensor(2.5, **on)], **on),
    "constants": lambda lib, on: (lib.zeros(2, 3, **on), lib.ones((), dtype=lib.int8, **on)),
    "full": lambda lib, on: [lib.full((2,), value, **on) for value in (True, 7, -0.5)],
    "arange": lambda lib, on: [
        lib.arange(*bounds, **on) for bounds in [(5,), (0,), (2, 11, 3), (5, 0, -2), (0, 1, 0.1)]
    ],
    "arange with a dtype": lambda lib, on: lib.arange(1, 300, 7, dtype=lib.float16, **on),
    "linspace": lambda lib, on: [lib.linspace(-1, 2.5, steps, **on) for steps in (0, 1, 2, 7)],
    "logspace": lambda lib, on: lib.logspace(-2, 1, 4, base=3, **on),
    "eye": lambda lib, on: (lib.eye(3, **on), lib.eye(2, 4, dtype=lib.bool, **on)),
}


@pytest.mark.parametrize("name", MAKERS)
def test_makers(name, device):
    agree(device, lambda lib: MAKERS[name](lib, {"device": "cpu" if lib is torch else device}))


def test_like_and_new(device, rng):
    def function(lib, x):
        alike = lib.zeros_like(x), lib.ones_like(x, dtype=lib.float64), lib.full_like(x, 2.9)
        new = x.new_zeros(2), x.new_ones((1, 2)), x.new_full((3,), 4), x.new_tensor([1, 2])
        assert {y.device for y in alike + new} == {x.device}
        return alike, new, lib.empty_like(x).shape, x.new_empty(4).dtype == x.dtype

    agree(device, function, sample(rng, (2, 3), torch.int16))


def test_every_cast(device, rng):
    def function(lib, x):
        return [x.to(dtype_in(lib, dtype)) for dtype in DTYPES]

    inputs = [sample(rng, (9,), dtype, 0, 120) for dtype in DTYPES]
    agree_all(device, [Case(function, (x,), order=0, tolerance=0) for x in inputs])


@pytest.mark.parametrize("dtype", [engine.uint16, engine.uint32, engine.uint64], ids=str)
def test_wide_unsigned_integers(dtype, device):
    top = engine.iinfo(dtype).max
    x = engine.tensor(np.array([0, 5, top], dtype.name), device=device)
    assert x.dtype is dtype
    assert engine.stack([x + 1, x >> 1, x // 2]).tolist() == [[1, 6, 0], *[[0, 2, top // 2]] * 2]


def test_constants_and_ranges_take_no_memory(device):
    count = 1 << 40
    with engine.profile() as profile:
        ones, counts = engine.ones(count, device=device), engine.arange(count, device=device)
        assert (ones[:2].long() + counts[-2:]).tolist() == [count - 1, count]
    assert profile.peak_bytes < 1 << 20


def test_to_returns_the_tensor_itself_when_nothing_changes(device):
    x = engine.ones(2, device=device)
    assert x.to(device) is x.float() is x.to(x) is x.contiguous() is engine.as_tensor(x) is x
    assert x.to(device, copy=True) is not x
    assert x.to("cpu:1", engine.int8).type_as(x).tolist() == [1, 1]


def test_gradients_cross_devices(device):
    x = engine.ones(2, device=device, requires_grad=True)
    (x.to("cpu:1").double() * 3).sum().backward()
    assert (x.grad.tolist(), x.grad.device, x.grad.dtype) == ([3, 3], x.device, x.dtype)


def test_defaults():
    try:
        engine.set_default_dtype(engine.float64)
        engine.set_default_device("cpu:1")
        made = engine.tensor(1.5), engine.ones(1), engine.rand(1), engine.arange(2) / 2
        assert {(x.dtype, str(x.device)) for x in made} == {(engine.float64, "cpu:1")}
    finally:
        engine.set_default_dtype(engine.float32)
        engine.set_default_device(None)


def test_number_ranges():
    for dtype in DTYPES[:-1]:
        name = "finfo" if dtype.is_floating_point else "iinfo"
        expected, actual = (
            getattr(torch, name)(dtype),
            getattr(engine, name)(dtype_in(engine, dtype)),
        )
        for field in ["bits", "min", "max"] + ["eps", "tiny", "resolution"] * (name == "finfo"):
            assert getattr(actual, field) == getattr(expected, field), (dtype, field)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: engine.zeros(-1), engine.ShapeError, "cannot be negative"),
        (lambda: engine.tensor([[1], [1, 2]]), engine.ShapeError, "differ in length"),
        (lambda: engine.tensor("one"), TypeError, "real numbers"),
        (lambda: engine.tensor([300], dtype=engine.int8), engine.ShapeError, "does not fit"),
        (lambda: engine.full((1,), 300, dtype=engine.uint8), engine.ShapeError, "does not fit"),
        (lambda: engine.arange(0, 5, -1), engine.ShapeError, "does not lead"),
        (lambda: engine.ones(1, device="tpu"), engine.DeviceError, "not a device"),
        (lambda: engine.ones(1, dtype="float32"), TypeError, "expected a dtype"),
        (lambda: engine.tensor([1], requires_grad=True), engine.GradientError, "floating-point"),
        (lambda: engine.sin([1.0]), TypeError, "expected a tensor"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
