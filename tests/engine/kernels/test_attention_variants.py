"""Each variant of attention is fused on every target, agrees with PyTorch, and skips its blocks."""

import re
from functools import partial

import pytest
import torch

import engine
import engine.nn.functional as F
from engine.kernels.attention.spans import spans_of
from engine.nn.functional.attention import _bias
from tests.engine.emulation import ptx
from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.kernels.attention_oracle import TOLERANCES, check, dropout_factors, written_out
from tests.engine.oracle import sample, to_engine, to_torch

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


@pytest.mark.parametrize(
    "card", [pytest.param("sm_80", marks=pytest.mark.exhaustive), "sm_90"], indirect=True
)
@variants("everything")
def test_variants_on_a_card(card, rng, name):
    check_fused(card, rng, torch.bfloat16, name)


@variants()
def test_variants_on_opencl(opencl, rng, name):
    check_fused(opencl, rng, torch.float16, name)


@pytest.mark.parametrize(
    ("dtype", "features", "order"),
    [
        pytest.param(torch.float64, 8, 2, marks=pytest.mark.exhaustive),
        pytest.param(torch.bfloat16, 264, 1, marks=pytest.mark.exhaustive),
        (torch.float64, 8, 1),
    ],
)
def test_what_no_kernel_takes(device, rng, dtype, features, order):
    options = EVERYTHING | {"window": 9, "bias": (2, 1, 20, 20)}
    assert "attention" not in check(
        device, rng, dtype, (2, 4, 2, 20, 20, features, 6), order, **options
    )


LONG, SHORT = 1024, 64


def local(kind, device):
    """Options that keep each of `LONG` queries to about `SHORT` keys."""
    documents = engine.arange(LONG, device=device) // SHORT
    return {
        "window": {"window": SHORT},
        "documents": {"documents": documents},
        "mask": {"attn_mask": documents[:, None] == documents},
    }[kind]


def both_ways(x, **options):
    y = F.scaled_dot_product_attention(x.requires_grad_(), x, x, is_causal=True, **options)
    return y.detach(), *engine.autograd.grad(y, [x], x.detach())


@pytest.mark.parametrize(
    "kind",
    ["mask", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("window", "documents"))],
)
def test_blocks_out_of_reach_are_never_read(device, rng, kind):
    """A block that is computed passes on its NaN, even with weights of 0."""
    x = sample(rng, (1, 2, LONG, 16))
    x[:, :, :8] = torch.nan
    for result in both_ways(to_engine(x, device), **local(kind, device)):
        assert to_torch(result)[:, :, 512:].isfinite().all()


@pytest.mark.exhaustive
def test_a_card_multiplies_only_the_blocks_in_reach(card, rng, monkeypatch):
    def counted(instruction, *others):
        step = step_of(instruction, *others)
        is_product = re.match(r"mma\.|wgmma\.mma", instruction.detail[0])
        return (lambda *state: calls.append(None) or step(*state)) if is_product else step

    step_of, calls, counts = ptx.step_of, [], {}
    monkeypatch.setattr(ptx, "step_of", counted)
    x = to_engine(sample(rng, (1, 2, LONG, 16), torch.bfloat16), card)
    for kind in ("causal", "window", "documents", "mask"):
        calls.clear()
        engine.realize(*both_ways(x.detach(), **({} if kind == "causal" else local(kind, card))))
        counts[kind] = len(calls)
    causal = counts.pop("causal")
    assert min(counts.values()) > 0 and max(counts.values()) < 0.5 * causal


def check_mask_spans(device, rng, dtype):
    """Spans that fall, rows and keys that are all hidden, and more keys than queries.

    The second row of the batch is a window between two paddings, which is all that its spans are.
    """
    query, key = sample(rng, (2, 2, 520, 8), dtype), sample(rng, (2, 1, 600, 8), dtype)
    starts = torch.arange(520) + sample(rng, (2, 1, 520), torch.int64, -90, 30)
    distance = torch.arange(600) - starts[..., None]
    mask = (distance >= 0) & (distance < 40) & (torch.arange(520) % 200 > 70)[:, None]
    window = torch.ones(520, 600, dtype=torch.bool).tril().triu(-90)
    mask[1] = window & (torch.arange(600) > 70) & (torch.arange(600) < 400)
    holes = spans_of(_bias(to_engine(mask), (2, 2, 520, 600), engine.float32))[4]
    assert engine.Tensor._of(holes).tolist() == [[1], [0]]

    def results(library, attend, convert):
        q, k = leaves = [convert(x).requires_grad_() for x in (query, key)]
        y = attend(q, k, k, convert(mask))
        return y.detach(), *library.autograd.grad(y, leaves, q.detach())

    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    found = results(engine, attend, lambda x: to_engine(x, device))
    expected = results(torch, written_out, lambda x: x.double() if x.is_floating_point() else x)
    for ours, theirs in zip(found, expected, strict=True):
        assert (to_torch(ours) - theirs).norm() < TOLERANCES[dtype] * theirs.norm()


@pytest.mark.exhaustive
def test_the_spans_of_any_mask(device, rng):
    check_mask_spans(device, rng, torch.float32)


@pytest.mark.exhaustive
def test_the_spans_of_any_mask_on_a_card(card, rng):
    check_mask_spans(card, rng, torch.float16)


@pytest.mark.exhaustive
def test_a_row_of_the_lowest_number_has_its_gradients(device, rng):
    """It swallows its scores, and the log of their sum too."""
    x, mask = sample(rng, (1, 1, 6, 8)), torch.zeros(6, 6)
    mask[0] = torch.finfo(mask.dtype).min
    ours, exact = to_engine(x, device).requires_grad_(), x.requires_grad_()
    F.scaled_dot_product_attention(
        *[ours.detach()] * 2, ours, to_engine(mask, device)
    ).sum().backward()
    ((x.detach() @ x.detach().mT / 8**0.5 + mask).softmax(-1) @ exact).sum().backward()
    torch.testing.assert_close(to_torch(ours.grad), exact.grad)


def test_dropout_is_fair_and_has_no_pattern():
    kept = (dropout_factors(0, 0.25, 2, 2, 128, 128) > 0).double()
    assert abs(kept.mean() - 0.75) < 0.006
    signs = (kept - 0.75) / (0.75 * 0.25) ** 0.5
    others = [signs.roll(1, dim) for dim in range(4)] + [signs.mT]
    others.append(signs.roll(1, 2) * signs.roll(1, 3) * signs.roll((1, 1), (2, 3)))  # rectangles
    assert all(abs((signs * other).mean()) < 0.02 for other in others)
    assert not torch.equal(kept.bool(), dropout_factors(1, 0.25, 2, 2, 128, 128) > 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", [0, 1])
def test_variants_on_a_group_of_devices(rng, dim):
    inputs = sample(rng, (2, 2, 40, 8)), sample(rng, (2, 40, 40)), sample(rng, (2,))

    def results(place):
        x, bias, sinks = leaves = [
            place(x).realize().requires_grad_() for x in to_engine(inputs, "cpu")
        ]
        engine.manual_seed(0)
        options = EVERYTHING | {
            "sinks": sinks,
            "documents": (x[:, 0, :, 0] > 2).cumsum(1),
            "window": 9,
        }
        y = F.scaled_dot_product_attention(x, x, x, bias, **options)
        return [to_torch(x.to("cpu")) for x in (y, *engine.autograd.grad(y.sin().sum(), leaves))]

    split = results(lambda x: x.shard(("cpu", "cpu:1"), dim if x.ndim == 4 else None))
    torch.testing.assert_close(split, results(lambda x: x), rtol=1e-4, atol=1e-4)


def test_mistakes_are_named():
    x = engine.ones(2, 3, 5, 8)
    for options, message in [
        ({"window": 0}, "window is 0"),
        ({"window": 2.5}, "whole number"),
        ({"softcap": 0.0}, "above 0"),
        ({"dropout_p": 1.5}, "from 0 to 1"),
        ({"sinks": engine.ones(2)}, "3 heads"),
        ({"documents": engine.ones(2, 5)}, "expects integers"),
        ({"documents": engine.ones(3, 5).long()}, r"the shape \[2, 5\]"),
    ]:
        with pytest.raises(engine.ShapeError, match=message):
            F.scaled_dot_product_attention(x, x, x, **options)
