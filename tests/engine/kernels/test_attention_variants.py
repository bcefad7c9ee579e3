"""Each variant of attention is fused on every target, agrees with PyTorch, and skips its blocks."""

import pytest
import torch

from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.kernels.attention_oracle import check

# ruff: noqa: F811 (tests take the imported fixture by its name)

EVERYTHING = {
    "is_causal": True,
    "window": 70,
    "softcap": 2.0,
    "sinks": True,
    "documents": True,
    "dropout_p": 0.3,
}
# Sizes are batch, heads, shared heads, queries, keys, features and value features.
VARIANTS = {
    "everything": ((2, 2, 1, 150, 150, 24, 40), EVERYTHING | {"bias": (2, 150, 150)}),
    "dropout": ((1, 2, 2, 140, 90, 32, 32), {"dropout_p": 0.1}),
    "dropout and padding": ((2, 1, 1, 70, 70, 64, 64), {"dropout_p": 0.5, "mask": (2, 1, 1, 70)}),
    "bias": ((2, 2, 1, 70, 135, 16, 16), {"bias": (2, 70, 135)}),
    "bias of keys": ((2, 1, 1, 70, 70, 16, 16), {"bias": (70,), "is_causal": True}),
    "window": ((1, 2, 1, 400, 400, 16, 16), {"window": 50, "is_causal": True}),
    "window both ways": ((1, 1, 1, 400, 330, 64, 64), {"window": 33}),
    "window past the queries": ((1, 1, 1, 70, 400, 16, 16), {"window": 2}),
    "documents": ((2, 2, 1, 390, 390, 16, 16), {"documents": True, "is_causal": True}),
    "documents both ways": ((2, 1, 1, 300, 300, 128, 128), {"documents": True}),
    "cap": ((1, 1, 1, 100, 100, 256, 256), {"softcap": 1.5, "is_causal": True}),
    "sinks": ((1, 4, 2, 70, 70, 16, 16), {"sinks": True, "window": 9}),
    "narrow values": ((1, 2, 1, 130, 130, 192, 128), {"is_causal": True}),
    "wide values": ((1, 1, 1, 70, 100, 20, 250), {}),
    "short": ((3, 2, 2, 49, 49, 32, 32), {"bias": (2, 49, 49)}),
    "very short": ((3, 2, 1, 7, 18, 64, 32), {"dropout_p": 0.2}),
}


def variants(*default):
    marks = {name: () if name in default else pytest.mark.exhaustive for name in VARIANTS}
    return pytest.mark.parametrize("name", [pytest.param(x, marks=marks[x]) for x in VARIANTS])


def check_fused(device, rng, dtype, name):
    sizes, options = VARIANTS[name]
    names = check(device, rng, dtype, sizes, **options)
    assert "attention" in names and {"attention_backward", "attention_to_key"} & set(names)


@variants("everything")
def test_variants(device, rng, name):
    check_fused(device, rng, torch.float32, name)


@variants("everything")
def test_variants_on_a_card(card, rng, name):
    check_fused(card, rng, torch.bfloat16, name)


@variants()
def test_variants_on_opencl(opencl, rng, name):
    check_fused(opencl, rng, torch.float16, name)


@pytest.mark.parametrize(
    ("dtype", "features", "order"),
    [pytest.param(torch.float64, 8, 2, marks=pytest.mark.exhaustive), (torch.bfloat16, 264, 1)],
)
def test_what_no_kernel_takes(device, rng, dtype, features, order):
    options = EVERYTHING | {"window": 9, "bias": (2, 1, 20, 20)}
    assert "attention" not in check(
        device, rng, dtype, (2, 4, 2, 20, 20, features, 6), order, **options
    )
