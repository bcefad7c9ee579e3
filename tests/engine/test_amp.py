"""Autocast: which operations change their dtype under it, and how the mode nests."""

import threading

import pytest
import torch

import engine
import engine.nn.functional as F
from engine.base.errors import DeviceError, ShapeError
from tests.engine.nn.agreement import TOLERANCES, assert_close, pair, seeded

OPERATIONS = {
    "linear": lambda F, x, w: F.linear(x, w[0, 0], w[0, 0, 0]),
    "matmul": lambda F, x, w: x @ w,
    "convolution": lambda F, x, w: F.conv2d(x, w, w[0, 0, 0]),
    "transposed convolution": lambda F, x, w: F.conv_transpose2d(x, w),
    "attention": lambda F, x, w: F.scaled_dot_product_attention(x, w, w),
    "prelu": lambda F, x, w: F.prelu(x, w[0, 0, 0]),
    "batch norm": lambda F, x, w: F.batch_norm(x, None, None, w[0, 0, 0], training=True),
    "layer norm": lambda F, x, w: F.layer_norm(x, (4,), w[0, 0, 0], w[0, 0, 1]),
    "max pool": lambda F, x, w: F.max_pool2d(x, 2),
    "gelu": lambda F, x, w: F.gelu(x),
    "cross-entropy": lambda F, x, w: F.cross_entropy(x, w[0].long()),
    "nll": lambda F, x, w: F.nll_loss(x, w[0].long()),
    "mse": lambda F, x, w: F.mse_loss(x, x),
    "huber": lambda F, x, w: F.huber_loss(x, x),
    "bce with logits": lambda F, x, w: F.binary_cross_entropy_with_logits(x, x),
    "kl": lambda F, x, w: F.kl_div(x, x, reduction="sum"),
}


def kind(device):
    return str(device).partition(":")[0]


@pytest.mark.parametrize(
    ("given", "weights", "low"),
    [
        ("float32", "float32", "bfloat16"),
        ("bfloat16", "float32", "bfloat16"),
        ("float16", "float32", "float16"),
        ("float64", "float64", "bfloat16"),
    ],
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_results_have_the_dtypes_of_pytorch_on_a_cpu(device, name, given, weights, low):
    found = []
    for library, place in ((engine, device), (torch, "cpu")):
        x, w = (
            library.zeros(4, 4, 4, 4, dtype=getattr(library, dtype), device=place)
            for dtype in (given, weights)
        )
        with library.autocast(kind(place), dtype=getattr(library, low)):
            found.append(str(OPERATIONS[name](library.nn.functional, x, w).dtype).split(".")[1])
    is_widened = name == "layer norm" and kind(device) != "cpu" and given != "float64"
    assert found[0] == ("float32" if is_widened else found[1])


@pytest.mark.parametrize("low", ["bfloat16", "float16"])
def test_master_weights_get_float32_gradients(device, low):
    shapes = (9, 24), (8, 24), (8,)
    sides = zip(*(pair(seeded().standard_normal(s) / 2, device) for s in shapes), strict=True)
    results = []
    for library, place, tensors in zip((engine, torch), (device, "cpu"), sides, strict=True):
        x, weight, bias = (tensor.float().requires_grad_() for tensor in tensors)
        with library.autocast(kind(place), dtype=getattr(library, low)):
            logits = library.nn.functional.linear(x, weight, bias)
            loss = library.nn.functional.cross_entropy(logits, library.arange(9, device=place) % 8)
        loss.backward()
        results.append([loss, x.grad, weight.grad, bias.grad])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype is engine.float32
        assert_close(ours, theirs, 4 * TOLERANCES[low])


def product_dtype():
    x = engine.ones(2, 2, device="cpu")
    return F.linear(x, x).dtype


def test_the_mode_nests_and_ends_even_on_an_error():
    with pytest.raises(ZeroDivisionError), engine.autocast("cpu"):
        assert product_dtype() is engine.bfloat16
        with engine.autocast("cpu", enabled=False):
            assert product_dtype() is engine.float32
        with engine.autocast("cpu", engine.float16), engine.autocast("cpu"):
            assert product_dtype() is engine.float16
        assert product_dtype() is engine.bfloat16
        raise ZeroDivisionError
    assert product_dtype() is engine.float32


def test_the_mode_holds_for_one_device_type_and_one_thread():
    with engine.autocast("cuda"):
        assert product_dtype() is engine.float32
    seen = []
    with engine.autocast("cpu"):
        thread = threading.Thread(target=lambda: seen.append(product_dtype()))
        thread.start()
        thread.join()
    assert seen == [engine.float32]


def test_as_a_decorator():
    assert engine.autocast("cpu", engine.float16)(product_dtype)() is engine.float16
    assert product_dtype() is engine.float32


def test_jit_follows_the_mode_of_each_call(device):
    square, x = engine.jit(lambda x: F.linear(x, x)), engine.full((1, 1), 1.001, device=device)
    for enabled in (False, True, False):
        with engine.autocast(kind(device), engine.bfloat16, enabled):
            assert square(x).item() == pytest.approx(1 if enabled else 1.002001)


def test_mistakes_are_named():
    with pytest.raises(DeviceError, match="'gpu' is not a device type"):
        engine.autocast("gpu")
    with pytest.raises(ShapeError, match="use bfloat16, float16 or float8_e4m3fn"):
        engine.autocast("cpu", engine.int8)


@pytest.mark.parametrize("library", [engine, torch])
def test_the_scaler_refuses_steps_that_it_cannot_unscale(library):
    weights = [library.ones(1, dtype=x, requires_grad=True) for x in (library.float, library.half)]
    wide, narrow = (library.optim.SGD([weight]) for weight in weights)
    scaler = library.amp.GradScaler("cpu", init_scale=4.0)
    library.autograd.backward(scaler.scale([weight.sum() for weight in weights]))
    assert [weight.grad.item() for weight in weights] == [4, 4]
    with pytest.raises(RuntimeError, match=r"[Cc]losure"):
        scaler.step(wide, closure=print)
    scaler.step(wide)
    with pytest.raises(RuntimeError, match="update"):
        scaler.step(wide)
    with pytest.raises(ValueError, match="16 gradients"):
        scaler.step(narrow)
