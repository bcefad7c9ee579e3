"""A layer's products stop at the rows that its loss ignores, and give PyTorch's values."""

import pytest
import torch

import engine
from engine.frontend.repeats import forget_plans
from engine.passes import ignored_rows, pieces, products
from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.kernels.test_emulated import on, prefer  # noqa: F401
from tests.engine.oracle import sample, to_engine, to_torch
from tests.engine.passes.test_pieces import LOSSES, inputs_of, results

# ruff: noqa: F811 (tests take the imported fixtures by their names)


@pytest.fixture(autouse=True)
def bounded(monkeypatch, cold):
    """Gains whether it is the rows that are bounded, for each such product."""
    monkeypatch.setattr(ignored_rows, "_LEAST_ROWS", 16)
    monkeypatch.setattr(ignored_rows, "_LEAST_COLUMNS", 256)
    found, templated = [], products.templated

    def noting(product, *others):
        found.extend(product.bound[1:] if product.bound else ())
        return templated(product, *others)

    monkeypatch.setattr(products, "templated", noting)
    forget_plans()
    yield found
    forget_plans()


def check(device, loss, inputs, tolerance):
    found = results(engine, loss, *(to_engine(x, device) for x in inputs))
    engine.realize(*(x for x in found if x is not None))
    wide = (x.double() if x.is_floating_point() else x for x in inputs)
    for ours, theirs in zip(found, results(torch, loss, *wide), strict=True):
        if theirs is not None:
            error = (to_torch(ours) - theirs).abs().max()
            assert error <= tolerance * theirs.abs().max()


def deep_inputs(rng, dtype, kept, rows=384, width=136, classes=280):
    labels = sample(rng, (rows,), torch.int64, 0, classes - 1)
    labels[torch.from_numpy(rng.permutation(rows)[kept:])] = -100
    shapes = (rows, width), (classes, width), (classes,)
    return [*(sample(rng, x, dtype, -0.3, 0.3) for x in shapes), labels]


def summed(t, x, w, b, labels):
    logits = t.nn.functional.linear(x, w, b)
    return t.nn.functional.cross_entropy(logits, labels, reduction="sum")


def test_any_count_of_kept_rows_takes_one_plan(device, rng, bounded):
    for kept in (1, 0, 129, 1300, 2048):
        check(device, summed, deep_inputs(rng, torch.float32, kept, 2048, 600, 1210), 1e-5)
    assert sorted(bounded) == [False, True, True]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_and_its_gradient_read_the_logits_in_one_kernel(rng, reduction):
    def loss(t, x, w, b, labels):
        return t.nn.functional.cross_entropy(x @ w.T, labels, reduction=reduction)

    with engine.profile(timed=True) as profile:
        check("cpu", loss, deep_inputs(rng, torch.float32, 70, classes=320), 1e-5)
    names = [x.name for x in profile.records if x.name.startswith(("map 384x32", "reduce 384x[32"))]
    assert names == ["reduce 384x[320]"]


def test_on_opencl(opencl, rng, bounded):
    check(opencl, summed, deep_inputs(rng, torch.float32, 70), 1e-5)
    assert len(bounded) == 3


@pytest.mark.exhaustive
@on("mma", "wgmma", "specialized", "split")
def test_on_an_emulated_card(card, variant, prefer, rng, bounded):
    taken = prefer(variant)
    sizes = (1024, 32, 256) if variant == "split" else ()
    check(card, summed, deep_inputs(rng, torch.bfloat16, 70, *sizes), 2e-2)
    assert taken and len(bounded) == 3


@pytest.mark.exhaustive
def test_in_bfloat16(device, rng):
    check(device, summed, deep_inputs(rng, torch.bfloat16, 1300, 2048, 600, 1210), 2e-2)


def ranked_sequences(t, x, w, b, labels):
    logits = (x @ w.T).flatten(0, 1)
    losses = t.nn.functional.cross_entropy(logits, labels.flatten(), reduction="none")
    return (losses.view(labels.shape).sum(1) / 50).log_softmax(0)[0]


@pytest.mark.parametrize(
    "name",
    ["plain", "ranked", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in list(LOSSES)[1:])],
)
def test_with_pieces(rng, monkeypatch, bounded, name):
    limits = dict.fromkeys((False, True), pieces.Limits(1 << 19, 32, 32))
    monkeypatch.setattr(pieces, "LIMITS", limits)
    check("cpu", LOSSES.get(name, ranked_sequences), inputs_of(rng), 1e-4)
    assert bounded or name not in ("plain", "ranked", "frozen")
