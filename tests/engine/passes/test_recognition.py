"""Attention that is written out becomes the fused kernels, and still gives PyTorch's results."""

import math

import pytest
import torch

import engine
from tests.engine.oracle import sample, to_engine, to_torch

BATCH, HEADS, QUERIES, KEYS = 2, 4, 20, 24


def hidden(t, x):
    """The first query of each row sees nothing."""
    return t.ones(QUERIES, KEYS, dtype=t.bool, device=x.device).triu()


def as_in_transformers(t, q, k, v, bias):
    k, v = (x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = t.matmul(q, k.transpose(2, 3)) * 0.3
    scores = scores + hidden(t, q).to(q.dtype) * t.finfo(q.dtype).min
    return t.matmul(t.nn.functional.softmax(scores, dim=-1, dtype=t.float32).to(q.dtype), v)


def causal(t, q, k, v, bias):
    scores = (q @ k.mT) * (1 / math.sqrt(q.shape[-1]))
    return scores.masked_fill(hidden(t, q).triu(1), -math.inf).softmax(-1) @ v


def in_windows(t, q, k, v, bias):
    scores = ((q * 0.5) @ k.mT + bias).view(1, BATCH, HEADS, QUERIES, KEYS) + bias[0].detach()
    return scores.view(BATCH, HEADS, QUERIES, KEYS).softmax(-1) @ v


def by_einsum(t, q, k, v, bias):
    weights = t.einsum("bhqd,bkd->bhqk", q, k[:, 0]).div(3).softmax(3)
    return t.einsum("bkhd,bhqk->bqhd", v.transpose(1, 2), weights)


FUSED = {
    "transformers": as_in_transformers,
    "causal": causal,
    "windows": in_windows,
    "einsum": by_einsum,
    "filled": lambda t, q, k, v, b: (
        ((q @ k.mT - b).masked_fill(hidden(t, q), -1e9) / 2).softmax(-1) @ v
    ),
    "capped": lambda t, q, k, v, b: (((q @ k.mT) * 0.3 / 2).tanh() * 2 + b).softmax(-1) @ v,
    "matrices": lambda t, q, k, v, b: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    "bmm": lambda t, q, k, v, b: t.bmm(t.baddbmm(b, q[0], k[0].mT, alpha=0.4).softmax(2), v[1]),
    "temperature": lambda t, q, k, v, b: (q @ k.mT * b[0, 0, 0] * -0.5).softmax(-1) @ v,
    "frozen values": lambda t, q, k, v, b: (q @ k.mT).softmax(-1) @ v.detach(),
    "only values": lambda t, q, k, v, b: (q @ k.mT).detach().softmax(-1) @ v,
    "only bias": lambda t, q, k, v, b: ((q @ k.mT).detach() + b).softmax(-1) @ v.detach(),
    "one tensor": lambda t, q, k, v, b: (q @ q.mT / 4).softmax(-1) @ q,
}
UNFUSED = {
    "over queries": lambda t, q, k, v, b: (q @ k.mT).softmax(-2) @ v,
    "weights used": lambda t, q, k, v, b: (w := (q @ k.mT).softmax(-1)) @ v + w[..., :1],
    "weights trained": lambda t, q, k, v, b: ((q @ k.mT).softmax(-1) * b) @ v,
    "bias in a cap": lambda t, q, k, v, b: (q @ k.mT + b).tanh().softmax(-1) @ v,
}
QUICK = {
    ("transformers", torch.bfloat16),
    ("filled", torch.float32),
    ("weights used", torch.float32),
}


def inputs_of(rng, dtype):
    shapes = [(BATCH, HEADS, *sizes) for sizes in ((QUERIES, 8), (KEYS, 8), (KEYS, 12))]
    return [sample(rng, shape, dtype, -1.5, 1.5) for shape in (*shapes, (HEADS, QUERIES, KEYS))]


def results(library, program, leaves):
    y = program(library, *(x.requires_grad_() for x in leaves))
    gradients = library.autograd.grad(y.float().sin().sum(), leaves, allow_unused=True)
    return [y.detach(), *(x for x in gradients if x is not None)]


def run(program, inputs, device):
    with engine.profile(timed=True) as profile:
        found = engine.jit(lambda *x: results(engine, program, [y.detach() for y in x]))(
            *to_engine(inputs, device)
        )
        engine.realize(*found)
    return found, {record.name.split()[0] for record in profile.records}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if (name, dtype) in QUICK else pytest.mark.exhaustive)
        for name in FUSED | UNFUSED
        for dtype in (torch.float32, torch.bfloat16)
    ],
)
def test_written_out_attention(device, rng, name, dtype):
    program, inputs = (FUSED | UNFUSED)[name], inputs_of(rng, dtype)
    found, kernels = run(program, inputs, device)
    assert ("attention" in kernels) == (name in FUSED)
    tolerance = 2e-5 if dtype is torch.float32 else 3e-2
    for ours, theirs in zip(
        found, results(torch, program, [x.float() for x in inputs]), strict=True
    ):
        assert (to_torch(ours) - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.exhaustive
def test_dropout_keeps_its_draws(device, rng):
    def program(t, q, k, v, bias):
        return t.nn.functional.dropout((q @ k.mT).softmax(-1), 0.4) @ v

    inputs = inputs_of(rng, torch.float32)
    engine.manual_seed(0)
    factors = to_torch(engine.nn.functional.dropout(engine.ones(BATCH, HEADS, QUERIES, KEYS), 0.4))
    engine.manual_seed(0)
    found, kernels = run(program, inputs, device)
    assert "attention" in kernels
    expected = results(torch, lambda t, q, k, v, b: ((q @ k.mT).softmax(-1) * factors) @ v, inputs)
    torch.testing.assert_close([to_torch(x) for x in found], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.exhaustive
def test_a_row_that_sees_nothing_is_still_nan(device, rng):
    q, k, v, _ = to_engine(inputs_of(rng, torch.float32), device)
    y = to_torch((q @ k.mT).masked_fill(hidden(engine, q), -math.inf).softmax(-1) @ v)
    assert y[:, :, 0].isnan().all() and y[:, :, 1:].isfinite().all()


@pytest.mark.exhaustive
def test_multihead_attention_fuses_when_its_weights_are_dropped(device):
    layer = engine.nn.MultiheadAttention(32, 2, dropout=0.1).to(device)
    x = engine.randn(20, 3, 32, device=device)
    with engine.profile(timed=True) as profile:
        layer(x, x, x)[0].sum().backward()
        layer.in_proj_weight.grad.realize()
    assert any(record.name.startswith("attention") for record in profile.records)
