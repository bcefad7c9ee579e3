"""A loss never has all its logits in memory, and gives PyTorch's values and gradients."""

import pytest
import torch

import engine
from engine.frontend.repeats import forget_plans
from engine.passes import pieces
from tests.engine.oracle import sample, to_engine, to_torch

BATCH, LENGTH, WIDTH, CLASSES = 4, 96, 8, 1000
LOGITS_BYTES = 4 * BATCH * LENGTH * CLASSES
slow = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, cold):
    monkeypatch.setattr(
        pieces, "LIMITS", dict.fromkeys((False, True), pieces.Limits(1 << 18, 8, 16))
    )
    forget_plans()
    yield
    forget_plans()


def entropy(t, logits, labels, **options):
    return t.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


def chosen(t, logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def preference(t, x, w, b, labels):
    """Each row's gradient depends on other rows' losses."""
    totals = (chosen(t, x @ w.T, labels) * (labels >= 0)).sum(1)
    return -t.nn.functional.logsigmoid((totals[:2] - totals[2:]) * 0.05).mean()


def distilled(t, x, w, b, labels):
    teacher, student = (
        (x.detach().flip(2) @ w.detach().T).log_softmax(-1),
        (x @ w.T).log_softmax(-1),
    )
    return (teacher.exp() * (teacher - student)).sum(-1).mean()


LOSSES = {
    "plain": lambda t, x, w, b, y: entropy(t, t.nn.functional.linear(x, w, b), y),
    "preference": preference,
    "smoothed and capped": lambda t, x, w, b, y: entropy(
        t, (x @ w.T / 3).tanh() * 3, y, label_smoothing=0.1, weight=b.detach().abs()
    ),
    "frozen": lambda t, x, w, b, y: entropy(t, x.flatten(0, 1) @ w.detach().T, y, reduction="sum"),
    "shifted": lambda t, x, w, b, y: entropy(t, (x @ w.T)[:, :-1], y[:, 1:]),
    "classes second": lambda t, x, w, b, y: t.nn.functional.cross_entropy((x @ w.T).mT, y),
    "policy": lambda t, x, w, b, y: (chosen(t, x @ w.T + b, y).exp() * y).mean(),
    "with accuracy": lambda t, x, w, b, y: (
        entropy(t, z := x @ w.T, y) + (z.argmax(-1) == y).float().mean() + z.logsumexp(-1).mean()
    ),
    "distilled": distilled,
}


def inputs_of(rng, dtype=torch.float32):
    labels = sample(rng, (BATCH, LENGTH), torch.int64, 0, CLASSES - 1)
    shapes = (BATCH, LENGTH, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    return [*(sample(rng, x, dtype, -1, 1) for x in shapes), labels.where(labels % 5 > 0, -100)]


def results(library, loss, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    y = loss(library, *leaves, *inputs[3:])
    return [
        y.detach(),
        *(x for x in library.autograd.grad(y, leaves, allow_unused=True) if x is not None),
    ]


def check(loss, inputs, ours, tolerance=2e-5):
    engine.realize(*ours)
    with engine.profile(timed=True) as profile:
        engine.realize(*(found := engine.jit(lambda *x: results(engine, loss, *x))(*ours)))
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    for got, wanted in zip(found, results(torch, loss, *exact), strict=True):
        assert (to_torch(got.to("cpu")) - wanted).norm() <= tolerance * wanted.norm()
    return profile


def products_of(profile):
    """In units of the logits' own."""
    flops = sum(x.flops for x in profile.records if "gem" in x.name or "ma_" in x.name)
    return flops / (2 * BATCH * LENGTH * WIDTH * CLASSES)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "plain" else slow) for x in LOSSES]
)
def test_a_loss_holds_a_piece_of_its_logits(device, rng, name):
    inputs = inputs_of(rng)
    profile = check(LOSSES[name], inputs, to_engine(inputs, device))
    assert profile.peak_bytes < 0.8 * LOGITS_BYTES
    assert products_of(profile) == {"preference": 4, "distilled": 4, "frozen": 2}.get(name, 3)


@slow
def test_sixteen_bit_gradients_are_summed_in_float32(device, rng):
    inputs = inputs_of(rng, torch.bfloat16)
    check(LOSSES["plain"], inputs, to_engine(inputs, device), 6e-3)


@slow
@pytest.mark.parametrize("name", ["plain", "preference"])
def test_on_a_group_of_devices(rng, name):
    inputs, group = inputs_of(rng), ("cpu", "cpu:1")
    ours = [
        x.shard(group, dim)
        for x, dim in zip(to_engine(inputs, "cpu"), (0, None, None, 0), strict=True)
    ]
    profile = check(LOSSES[name], inputs, ours)
    assert sum("gemm" in record.name for record in profile.records) > 8


@slow
def test_logits_that_are_wanted_whole_stay_whole(device, rng):
    x, w, _, labels = inputs = inputs_of(rng)
    ours = to_engine(inputs, device)
    logits = ours[0] @ ours[1].T
    engine.realize(logits, loss := entropy(engine, logits, ours[3]))
    torch.testing.assert_close(to_torch(logits), x @ w.T)
    torch.testing.assert_close(to_torch(loss), entropy(torch, x @ w.T, labels))


@slow
@pytest.mark.parametrize(("batch", "heads"), [(8, 2), (6, 8)])
def test_the_gradient_of_a_bias_is_not_kept_for_the_whole_batch(device, rng, batch, heads):
    def loss(t, x, y, bias):
        return t.nn.functional.scaled_dot_product_attention(x, y, y, bias).sin().sum()

    shapes = [(batch, heads, 256, 4)] * 2 + [(heads, 256, 256)]
    inputs = [sample(rng, shape, low=-1, high=1) for shape in shapes]
    profile = check(loss, inputs, to_engine(inputs, device))
    assert profile.peak_bytes < 5 * inputs[2].nbytes


def test_a_piece_of_a_16_bit_bias_is_copied_as_it_is(rng):
    def loss(t, x, y, bias):
        return t.nn.functional.scaled_dot_product_attention(x, y, y, bias).float().sin().sum()

    shapes = [(3, 4, 128, 4)] * 2 + [(4, 128, 128)]
    inputs = [sample(rng, shape, torch.bfloat16, -1, 1) for shape in shapes]
    records = check(loss, inputs, to_engine(inputs, "cpu"), 2e-2).records
    copy = next(x for x in records if x.name == "map 2x128x128")
    assert copy.bytes == inputs[2].nbytes * 3 // 2  # the whole, and a half of it
