"""NVIDIA's kernels against PyTorch, on emulated cards."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import engine
from engine.ir.builder import Builder
from engine.ir.program import Instruction, Kind
from engine.kernels.loops.evaluate import Evaluator
from engine.targets.nvidia import kernels
from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.emulation.memory import Fault

# ruff: noqa: F811 (tests take the imported fixture by its name)

VARIANTS = {
    "mma": lambda t: t.name.startswith("mma"),
    "wgmma": lambda t: t.name.startswith("wgmma") and "tma" not in t.name,
    "specialized": lambda t: getattr(t, "epilogue_warps", None) == 0,
    "epilogue_warps": lambda t: getattr(t, "epilogue_warps", 0) > 0,
    "shared_taps": lambda t: len(getattr(t, "shifts", ())) > 1,
    "kept_right": lambda t: getattr(t, "keeps_right", False),
    "split": lambda t: t.splits > 1,
}


@pytest.fixture
def prefer(rng, monkeypatch):
    """Gives a function that makes products take a random tiling of a variant, where one applies.

    It returns a list that gains each tiling so taken.
    """
    candidates = kernels.candidates

    def choose(variant):
        def one_candidate(problem, target):
            every = list(candidates(problem, target))
            fitting = list(filter(VARIANTS[variant], every))
            chosen = rng.choice(fitting or every)
            taken.extend([chosen] if fitting else [])
            return [chosen]

        monkeypatch.setattr(kernels, "candidates", one_candidate)
        monkeypatch.setattr(kernels, "_known", {})
        return (taken := [])

    return choose


def on(*cases):
    """Parametrize by card and variant. Only mma.sync runs on sm_80."""
    pairs = [("sm_80" if variant == "mma" else "sm_90", variant) for variant in cases]
    return pytest.mark.parametrize(("card", "variant"), pairs, indirect=["card"])


def results(library, function, arrays, seed, **options):
    """The function's value, and the gradients if there is a `seed` for them."""
    operands = [library.tensor(x, requires_grad=seed is not None, **options) for x in arrays]
    found = [function(library, *operands)]
    if seed is not None:
        found += library.autograd.grad(found[0], operands, library.tensor(seed, **options))
    return [torch.tensor(x.detach().cpu().float().numpy()) for x in found]


def assert_exact(card, rng, function, *shapes, dtype="bfloat16", gradients=False):
    """Sums of small integers are exact, so values and gradients differ by one rounding alone."""
    arrays = [rng.integers(-2, 3, shape).astype("float32") for shape in shapes]
    shape = function(torch, *map(torch.tensor, arrays)).shape
    seed = rng.integers(-2, 3, shape).astype("float32") if gradients else None
    with engine.profile(timed=True) as profile:
        ours = results(engine, function, arrays, seed, dtype=getattr(engine, dtype), device=card)
    assert any("mma" in record.name for record in profile.records)
    for actual, exact in zip(ours, results(torch, function, arrays, seed), strict=True):
        torch.testing.assert_close(actual, exact.to(getattr(torch, dtype)).float(), rtol=0, atol=0)


def assert_product(card, rng, equation, dtype="bfloat16", **sizes):
    shapes = [[sizes[label] for label in labels] for labels in equation.split("->")[0].split(",")]
    assert_exact(card, rng, lambda lib, a, b: lib.einsum(equation, a, b), *shapes, dtype=dtype)


@on("mma", "wgmma", "specialized")
@pytest.mark.parametrize(
    ("equation", "dtype"),
    [
        ("mk,kn->mn", "bfloat16"),
        ("mk,nk->mn", "float16"),
        ("km,kn->mn", "float16"),
        ("bkm,bnk->bmn", "bfloat16"),
    ],
)
def test_products_in_each_operand_order(card, variant, prefer, rng, equation, dtype):
    taken = prefer(variant)
    assert_product(card, rng, equation, dtype, b=2, m=139, n=75, k=150)
    assert taken


@on("mma", "wgmma", "specialized", "epilogue_warps", "shared_taps", "kept_right")
def test_a_convolution_and_its_gradients(card, variant, prefer, rng):
    def convolve(lib, x, weight):
        return lib.nn.functional.conv2d(x, weight, padding=1)

    taken = prefer(variant)
    assert_exact(card, rng, convolve, (3, 24, 9, 11), (40, 24, 2, 3), gradients=True)
    assert taken


@on("mma", "specialized")
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 128, 45), (48, 64, 3), {"groups": 2, "dilation": 2}),
        ((2, 3, 13, 12), (20, 3, 3, 3), {"stride": 2, "padding": (1, 2)}),
        ((2, 16, 4, 5, 7), (16, 16, 2, 1, 2), {"stride": (1, 2, 1), "padding": (1, 0, 0)}),
    ],
    ids=["grouped", "strided", "volume"],
)
def test_other_convolutions(card, variant, prefer, rng, x, weight, options):
    def convolve(lib, *operands):
        return getattr(lib.nn.functional, f"conv{len(x) - 2}d")(*operands, **options)

    prefer(variant)
    assert_exact(card, rng, convolve, x, weight, dtype="float16", gradients=True)


def test_a_split_depth(card, prefer, rng):
    taken = prefer("split")
    assert_product(card, rng, "mk,nk->mn", m=30, n=27, k=700)
    assert taken


@on("mma", "epilogue_warps")
def test_an_epilogue_with_inputs_of_its_own(card, variant, prefer, rng):
    def layer(lib, x, weight, bias, residual):
        return lib.nn.functional.linear(x, weight, bias).relu() + residual

    taken = prefer(variant)
    assert_exact(card, rng, layer, (200, 40), (72, 40), (72,), (200, 72))
    assert taken


def assert_attention(card, rng, features, queries, keys, heads=(1, 1), dtype="bfloat16", **options):
    def attend(lib, query, key, value):
        given = dict(options, enable_gqa=heads[0] > heads[1])
        if "attn_mask" in given:
            given["attn_mask"] = lib.tensor(given["attn_mask"], device=query.device)
        return lib.nn.functional.scaled_dot_product_attention(query, key, value, **given)

    own, other = (1, heads[0], queries, features), (1, heads[1], keys, features)
    *arrays, seed = (
        (rng.integers(-16, 17, shape) / 8).astype("float32") for shape in (own, other, other, own)
    )
    ours = results(engine, attend, arrays, seed, dtype=getattr(engine, dtype), device=card)
    tolerance = 2 * torch.finfo(getattr(torch, dtype)).eps
    for actual, expected in zip(ours, results(torch, attend, arrays, seed), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())


@on("mma")
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 1, 2, 3)])
def test_a_long_row_of_several_dimensions_waits_in_shared_memory(card, variant, rng, order):
    def normalized(library, x):
        return library.nn.functional.group_norm(x.permute(order), 8)

    arrays = [rng.standard_normal((1, 32, 32, 256), "float32")]
    with mock.patch.object(Evaluator, "recall", autospec=True, side_effect=Evaluator.recall) as spy:
        ours = results(engine, normalized, arrays, None, dtype=engine.float16, device=card)
    assert spy.called
    torch.testing.assert_close(ours, results(torch, normalized, arrays, None), rtol=0.02, atol=0.02)


def test_causal_attention(card, rng):
    assert_attention(card, rng, 64, 200, 200, is_causal=True)


def test_masked_attention(card, rng):
    assert_attention(card, rng, 40, 70, 150, dtype="float16", attn_mask=rng.random((70, 150)) < 0.7)


def test_grouped_attention(card, rng):
    assert_attention(card, rng, 128, 50, 75, heads=(2, 1))


# Planted mistakes


def text_of(instruction):
    return instruction.detail[0] if instruction.op is Kind.ASSEMBLY else instruction.op.name


def plant(monkeypatch, pattern, change):
    """Kernels get `change(instruction)`, or nothing for None, in place of each that matches."""
    append = Builder.append

    def altered(k, instruction):
        if not re.search(pattern, text_of(instruction)) or (instruction := change(instruction)):
            append(k, instruction)

    monkeypatch.setattr(Builder, "append", altered)


def assert_caught(card, rng, sign):
    """The depth is enough to go round any ring of stages, also when it is split in two."""
    with pytest.raises((AssertionError, Fault), match=sign):
        assert_product(card, rng, "mk,nk->mn", m=72, n=40, k=1200)


@on("mma")
def test_a_wrong_fragment_order_is_caught(card, variant, prefer, rng, monkeypatch):
    def swap(instruction):
        first, second, third, fourth = instruction.results
        return replace(instruction, results=(first, third, second, fourth))

    prefer(variant)
    plant(monkeypatch, "^ldmatrix.*x4", swap)
    assert_caught(card, rng, "Mismatched")


@on("mma", "wgmma")
def test_a_dropped_barrier_is_caught(card, variant, prefer, rng, monkeypatch):
    """Each warp keeps a barrier of its own, so that only the race between warps is left."""
    within_warp = Instruction(Kind.ASSEMBLY, (), (), ("bar.warp.sync -1;", 0, False))
    prefer(variant)
    plant(monkeypatch, "^BARRIER", lambda instruction: within_warp)
    assert_caught(card, rng, "Mismatched|changed while a wgmma")


@pytest.mark.parametrize(
    ("card", "variant", "dropped", "sign"),
    [
        ("sm_80", "mma", "cp.async.wait_group", "Mismatched"),
        ("sm_80", "mma", "bar.warp.sync|WARP_BARRIER", "no warp barrier"),
        ("sm_90", "wgmma", "fence.proxy", "no proxy fence"),
        ("sm_90", "specialized", "wgmma.wait_group", "Mismatched"),
        ("sm_90", "specialized", "wgmma.wait_group.* 1;", "changed while a wgmma"),
        ("sm_90", "specialized", "mbarrier.try_wait", "cannot take|nobody waited"),
        ("sm_90", "specialized", "mbarrier.arrive.shared", "deadlock"),
    ],
    indirect=["card"],
)
def test_a_dropped_wait_is_caught(card, variant, prefer, rng, monkeypatch, dropped, sign):
    prefer(variant)
    plant(monkeypatch, dropped, lambda instruction: None)
    assert_caught(card, rng, sign)


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("shape", "dim"), [((3, 32), 1), ((2, 173), 1), ((45, 3), 0)])
def test_a_warp_scans_a_row(card, rng, shape, dim):
    x = rng.integers(-99, 99, shape)
    ours, theirs = engine.tensor(x, device=card), torch.tensor(x)
    assert ours.cumsum(dim).tolist() == theirs.cumsum(dim).tolist()
    assert ours.float().cummin(dim).values.tolist() == theirs.cummin(dim).values.tolist()
