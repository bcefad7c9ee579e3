"""8-bit floats have PyTorch's bits, on every device."""

import numpy as np
import pytest
import safetensors.torch
import torch

import engine

pytestmark = pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])


def every(lib, name, device="cpu"):
    return lib.arange(256, device=device).to(lib.uint8).view(getattr(lib, name))


def same(ours, theirs):
    np.testing.assert_array_equal(found := ours.float().tolist(), wanted := theirs.float().tolist())
    assert np.array_equal(
        np.signbit(found) | np.isnan(found), np.signbit(wanted) | np.isnan(wanted)
    )


def test_every_value_is_widened(name, device):
    same(every(engine, name, device), every(torch, name))
    np.testing.assert_array_equal(every(engine, name, device).tolist(), every(torch, name).tolist())
    ours, theirs = (lib.finfo(getattr(lib, name)) for lib in (engine, torch))
    assert (ours.max, ours.eps, ours.tiny) == (theirs.max, theirs.eps, theirs.tiny)


def test_numbers_beside_every_tie_are_rounded(name, device):
    values = np.unique(every(torch, name).float().nan_to_num(0, 0, 0).numpy())
    ties = (values[1:] + values[:-1]) / 2
    beyond = np.float32([464, 465, 61439, 61440, 1e30, -np.inf, np.nan, 1e-30, -0.0])
    x = np.concatenate(
        [values, ties, *(np.nextafter(ties, np.float32(n)) for n in (-1e9, 1e9)), beyond]
    )
    dtype, expected = getattr(engine, name), torch.tensor(x).to(getattr(torch, name))
    same(engine.tensor(x, device=device).to(dtype), expected)
    same(engine.tensor(x, dtype=dtype, device=device), expected)


def test_they_move_as_they_are_and_compute_in_wider_types(name, device, rng):
    dtype = getattr(engine, name)
    x = engine.tensor(rng.integers(-2, 3, (4, 6)), dtype=dtype, device=device)
    found, expected = x.clone(), x.float()
    for y in (found, expected):
        y[1] = 0.5
        y[engine.tensor([2], device=device)] = y[3].flip(0)
    for function in (lambda y: engine.cat([y, -y]) * 2, lambda y: y @ y.T, lambda y: y.sum(1)):
        assert function(found).dtype == dtype
        assert function(found).tolist() == function(expected).to(dtype).tolist()


def test_safetensors_reads_them(name, tmp_path):
    engine.save({"x": every(engine, name)}, path := tmp_path / "x.safetensors")
    assert safetensors.torch.load_file(path)["x"].view(torch.uint8).tolist() == list(range(256))
    same(engine.load(path)["x"], every(torch, name))


@pytest.mark.parametrize(
    ("result", "by_row"), [("bfloat16", False), ("float32", True), (None, False)]
)
def test_a_scaled_product(name, device, rng, result, by_row):
    a, b, bias = (rng.standard_normal(shape, "float32") for shape in ((24, 64), (16, 64), 16))
    scales = [
        rng.uniform(0.1, 2, x if by_row else ()).astype("float32") for x in ((24, 1), (1, 16))
    ]

    def product(lib, device):
        x, y, offsets, *factors = (
            lib.tensor(each, device=device) for each in (a, b, bias, *scales)
        )
        x, y = x.to(lib.float8_e4m3fn), y.to(getattr(lib, name)).T
        return lib._scaled_mm(x, y, *factors, offsets, out_dtype=result and getattr(lib, result))

    ours, theirs = product(engine, device), product(torch, "cpu")
    assert str(ours.dtype).split(".")[1] == str(theirs.dtype).split(".")[1]
    tolerance = max(torch.finfo(theirs.dtype).eps, 1e-3)
    found, wanted = ours.float().tolist(), theirs.float().tolist()
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=min(10 * tolerance, 0.05))


def test_a_scaled_product_says_what_it_needs(name):
    x, one = engine.ones(4, 8).to(getattr(engine, name)), engine.ones(())
    for operands, message in (
        ((x.float(), x.T, one, one), "divide each by its scale"),
        ((x, x, one, one), r"shapes \[4, 8\] and \[4, 8\]"),
        ((x, x.T, engine.ones(4), one), r"scale_a has the shape \[4\]; give \[4, 1\]"),
    ):
        with pytest.raises(engine.ShapeError, match=message):
            engine._scaled_mm(*operands)
