"""Code for each generation of cards, as far as its assembler can judge."""

import re

import pytest

import engine
import engine.nn.functional as F
from engine.targets.nvidia.target import target_of
from tests.engine.kernels.narrow_cases import matmul_precision
from tests.engine.kernels.test_nvidia_code import (
    assembled,
    compiled,
    ptxas,  # noqa: F401
    tensor,
)

# ruff: noqa: F811 (tests take the imported fixture by its name)

# The assembler's name for each card, with its multiprocessors and KiB of shared memory.
CARDS = {"sm_75": (40, 64), "sm_89": (128, 99), "sm_90a": (132, 227)}
CARDS |= {"sm_100": (148, 227), "sm_120": (170, 99)}
FEW_SPILLED_BYTES = 160  # Tiles are chosen for Hopper's assembler, and the others need a few more.


def half(*shape):
    return tensor(*shape, dtype=engine.float16).requires_grad_()


def with_gradients(y, *operands):
    return y, *engine.autograd.grad(y, operands, tensor(*y.shape, dtype=y.dtype))


def layer():
    x, weight = half(4096, 1024), half(2048, 1024)
    return with_gradients(F.gelu(F.linear(F.layer_norm(x, [1024]), weight)), x, weight)


def adapted_layer():
    x, weight, down, up = (
        half(8192, 2048),
        half(2048, 2048).detach(),
        half(16, 2048),
        half(2048, 16),
    )
    return with_gradients(F.linear(x, weight) + F.linear(F.linear(x, down), up), x)


def convolution():
    x, weight = half(256, 15, 15, 64), half(128, 3, 3, 64)
    return with_gradients(F.conv2d(x.movedim(-1, 1), weight.movedim(-1, 1), padding=1), x, weight)


def attention(features):
    views = [half(2, 8, 1024, features) for _ in range(3)]
    return with_gradients(F.scaled_dot_product_attention(*views, is_causal=True), *views)


def decoding():
    cache = engine.nn.PagedCache(64, 8, 128, engine.float16)
    matrix = engine.nn.QuantizedMatrix(engine.nn.BlockFormat(4, zero=8), (6144, 4096))
    matrix.words = tensor(*matrix.words.shape, dtype=engine.int32)
    heads = matrix(half(16, 4096).detach()).view(16, 48, 1, 128).split([32, 8, 8], 1)
    return [cache.attend(*heads, *(tensor(16, n, dtype=engine.int32) for n in (512, 1)))]


def float8_layer():
    x, weight = tensor(8192, 2048).requires_grad_(), tensor(4096, 2048).requires_grad_()
    with engine.autocast("cpu", engine.float8_e4m3fn):
        return with_gradients(F.linear(x, weight), x, weight)


def int8_and_tf32():
    a, b = (tensor(2048, 2048, dtype=dtype) for dtype in (engine.int8, engine.float32))
    with matmul_precision("high"):
        return engine._int_mm(a, a.T), b @ b


WORK = {
    "layer": layer,
    "adapted layer": adapted_layer,
    "convolution": convolution,
    "attention": lambda: attention(64),
    "wide attention": lambda: attention(128),
    "decoding": decoding,
    "float8": float8_layer,
    "int8 and TF32": int8_and_tf32,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", WORK)
def test_each_generation_assembles(ptxas, tmp_path, name, card):
    cores, kibibytes = CARDS[card]
    target = target_of(int(card[3:].rstrip("a")), cores, kibibytes << 10)
    first, *others = WORK[name]()
    plan = compiled(first, target, *others)
    assert max(launch.shared_bytes for launch in plan.launches) <= target.shared_bytes
    if card != "sm_75" or name not in ("float8", "int8 and TF32"):
        assert any(b"mma" in binary for binary in plan.binaries)
    for binary in plan.binaries:
        report = assembled(ptxas, tmp_path, binary.decode(), card)
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= FEW_SPILLED_BYTES
