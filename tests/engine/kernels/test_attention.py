"""Flash attention agrees with PyTorch in float64, and keeps no matrix of scores."""

import math
from dataclasses import replace

import pytest
import torch

import engine
import engine.nn.functional as F
from engine.targets import registry
from tests.engine.oracle import sample, to_engine, to_torch

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}

# batch, heads, shared heads, queries, keys, features, causal, mask, dtype
CASES = [
    (2, 3, 3, 70, 70, 16, True, None, torch.float32),
    (1, 4, 2, 33, 150, 20, False, "bool", torch.float32),
    (2, 4, 1, 257, 257, 64, True, "segments", torch.bfloat16),
    (1, 2, 2, 130, 75, 128, True, "additive", torch.float16),
    (2, 2, 2, 256, 384, 64, False, None, torch.bfloat16),
    (3, 1, 1, 2, 5, 3, False, None, torch.bfloat16),
    (1, 2, 1, 140, 200, 256, True, None, torch.float16),
    (5, 30, 10, 150, 150, 40, True, None, torch.bfloat16),  # more tiles than a GPU has cores
]


def mask_of(lib, kind, values):
    if kind == "segments":
        return (values[:, :, None] == values[:, None, :])[:, None]
    return values


def check(device, rng, batch, heads, shared, queries, keys, features, causal, kind, dtype):
    """The operands are views of [batch, position, head, feature], as in a model."""
    shapes = [(batch, queries, heads, features), *[(batch, keys, shared, features)] * 2]
    inputs = [sample(rng, shape, dtype, -2, 2) for shape in shapes]
    seed = sample(rng, (batch, heads, queries, features), dtype, -1, 1)
    mask = {
        None: None,
        "bool": sample(rng, (queries, keys), torch.bool) & (torch.arange(queries) != 1)[:, None],
        "additive": sample(rng, (heads, queries, keys), dtype),
        "segments": sample(rng, (batch, queries), torch.int64, 0, 3).sort().values,
    }[kind]

    exact = [x.double().requires_grad_() for x in inputs]
    q, k, v = (x.transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in exact)
    scores, given = q @ k.mT / math.sqrt(features), mask_of(torch, kind, mask)
    if given is not None:
        scores = scores + given if kind == "additive" else scores.masked_fill(~given, -1e300)
    if causal:
        scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool(), -1e300)
    y = (scores.softmax(-1) * (scores.amax(-1, keepdim=True) > -1e299)) @ v
    expected = [y, *torch.autograd.grad(y, exact, seed.double())]

    ours = [to_engine(x, device).requires_grad_() for x in inputs]
    given = mask_of(engine, kind, to_engine(mask, device))
    views = (x.transpose(1, 2) for x in ours)
    y = F.scaled_dot_product_attention(*views, given, is_causal=causal, enable_gqa=True)
    with engine.profile(timed=True) as profile:
        engine.realize(*(actual := [y, *engine.autograd.grad(y, ours, to_engine(seed, device))]))
    assert any(record.name.startswith("attention") for record in profile.records)
    for name, got, wanted in zip(("y", "dq", "dk", "dv"), actual, expected, strict=True):
        assert (to_torch(got) - wanted).norm() <= TOLERANCES[dtype] * wanted.norm(), name


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(device, rng, case):
    check(device, rng, *case)


def test_values_and_gradients_on_opencl(opencl, rng):
    check(opencl, rng, 2, 4, 2, 150, 90, 20, True, "bool", torch.float16)


def test_a_device_whose_blocks_are_no_power_of_two(opencl, rng, monkeypatch):
    device = registry.get(opencl)
    monkeypatch.setattr(device, "target", replace(device.target, max_threads=96))
    x = sample(rng, (1, 1, 40, 64), torch.float32, -1, 1)
    found = F.scaled_dot_product_attention(*[to_engine(x, opencl)] * 3)
    torch.testing.assert_close(to_torch(found), (x @ x.mT / 8).softmax(-1) @ x)


@pytest.mark.parametrize("scale", [0.2, 0.0, -0.2])
def test_broadcast_operands_and_any_scale(device, rng, scale):
    shapes = (2, 3, 40, 16), (1, 1, 50, 16), (2, 1, 1, 16)
    query, key, value = inputs = [sample(rng, shape, torch.float16, -2, 2) for shape in shapes]
    scores = query.double() @ key.double().mT * scale
    by_weights = scores.softmax(-1) @ key.double()
    query, key, value = (to_engine(x, device) for x in inputs)
    for values, wanted in ((key, by_weights), (value.expand(2, 1, 50, 16), inputs[2].double())):
        y = to_torch(F.scaled_dot_product_attention(query, key, values, scale=scale))
        assert (y - wanted).abs().max() < 4e-3


def test_gradients_repeat_exactly(device):
    x = engine.randn(2, 4, 300, 64, dtype=engine.bfloat16, device=device).realize().requires_grad_()

    def gradient():
        y = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
        return to_torch(engine.autograd.grad(y, [x], x.detach())[0])

    assert torch.equal(gradient(), gradient())


def test_memory_is_linear_in_the_length_with_a_mask_too(device):
    def peak(length):
        x = engine.randn(1, 2, length, 16, device=device).realize().requires_grad_()
        segments = (engine.arange(length, device=device) // 100).realize()

        @engine.jit
        def step():
            mask = segments[:, None] == segments
            first = F.scaled_dot_product_attention(x, x, x, mask, is_causal=True)
            F.scaled_dot_product_attention(first, x, x, mask).sum().backward()

        with engine.profile() as profile:
            step()
        return profile.peak_bytes

    assert peak(2048) < 4.3 * peak(512)
