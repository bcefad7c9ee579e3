"""A program that meets many sizes takes them at run time, and still gives PyTorch's results."""

import math

import numpy as np
import pytest
import torch

import engine
from engine.frontend.repeats import forget_plans
from engine.passes.extents import families
from engine.runtime.device import Device

ROWS, WIDTH, TABLE = 3, 4, 11
LEARNT = (7, 9, 13)  # the last of these is the first to be bounded
LATER = (10, 14)


def shifted(t, x, w, ids):
    logits = (x @ w)[:, :-1].reshape(-1, WIDTH)
    return t.nn.functional.cross_entropy(logits, ids[:, 1:].reshape(-1) % WIDTH, ignore_index=0)


def attention(t, x, w, ids, mask=None, **options):
    heads = (x @ w).float().view(ROWS, -1, 2, 2).transpose(1, 2)
    return t.nn.functional.scaled_dot_product_attention(heads, heads * 2, -heads, mask, **options)


def overwritten(t, x, w, ids):
    y = x * 1
    y[0, ids[0].argsort(stable=True)] = x[1]
    return y


PROGRAMS = {
    "mean": lambda t, x, w, ids: (x @ w).exp().mean(1),
    "all_but_nan": lambda t, x, w, ids: (x.abs().log() / x).sum((0, 1)) + (1 / x).amax((0, 1)),
    "product": lambda t, x, w, ids: (1 + x / 9).prod(1) + x.amin(1),
    "softmax": lambda t, x, w, ids: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "norm": lambda t, x, w, ids: t.nn.functional.batch_norm(x.mT, None, None, training=True),
    "shifted": shifted,
    "embedding": lambda t, x, w, ids: t.nn.functional.embedding(ids % WIDTH, w) * x,
    "last_token": lambda t, x, w, ids: (
        x[t.arange(ROWS).to(x.device), -1 - ids[:, 0] % 5] + x[:, -1]
    ),
    "joined": lambda t, x, w, ids: t.cat([x, x[:, :1] @ w, x.flip(1)], 1).cumsum(1),
    "flat_scan": lambda t, x, w, ids: x.flatten().cumsum(0) * t.arange(x.numel()).to(x.device),
    "other_order": lambda t, x, w, ids: x.flatten() * x.transpose(0, 1).flatten(),
    "flat_slice": lambda t, x, w, ids: x.flatten(0, 1)[2:-3:2].roll(1, 0),
    "refolded": lambda t, x, w, ids: x.reshape(-1, ROWS, WIDTH).sum(1),
    "sorted": lambda t, x, w, ids: x.sort(1)[0] + x.topk(2, 1)[0].sum() + x.argmax(1).sum(),
    "convolution": lambda t, x, w, ids: t.nn.functional.conv1d(x.mT, w.view(1, 4, 4), padding=2),
    "pool": lambda t, x, w, ids: (
        t.nn.functional.max_pool1d(x.mT, 3, 1, 1) + x.unfold(1, 3, 1).sum()
    ),
    "triangle": lambda t, x, w, ids: (x @ x.mT).tril().sum(2),
    "overwritten": overwritten,
    "attention": attention,
    "causal": lambda t, x, w, ids: attention(t, x, w, ids, is_causal=True),
    "masked": lambda t, x, w, ids: attention(t, x, w, ids, (ids > 1)[:, None, None]),
}


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(families, "_OWN_PLANS_IF_SHORT", 2)
    monkeypatch.setattr(families, "_SMALL", 0)
    monkeypatch.setattr(families, "_SMALL_FOR_A_MULTIPROCESSOR", 0)
    forget_plans()


@pytest.fixture
def plans(monkeypatch):
    """Every plan that has run."""
    seen, run = set(), Device.run
    monkeypatch.setattr(Device, "run", lambda *given: seen.add(given[1]) or run(*given))
    return seen


def results(library, program, length, device="cpu", rows=ROWS):
    numbers = np.random.default_rng(length)
    values = numbers.normal(size=(rows, length, WIDTH)), numbers.normal(size=(WIDTH, WIDTH))
    x, w = (library.tensor(v, device=device, requires_grad=True) for v in values)
    ids = library.tensor(numbers.integers(TABLE, size=(rows, length)), device=device)
    y = program(library, x, w, ids)
    y.sin().sum().backward()
    return [each.tolist() for each in (y, x.grad, w.grad) if each is not None]


def agree(program, length, device, **options):
    expected = results(torch, program, length, **options)
    for ours, theirs in zip(
        results(engine, program, length, device, **options), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 2e-4, 2e-4)


QUICK = ("all_but_nan", "shifted", "other_order", "joined", "overwritten", "masked")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in PROGRAMS]
)
def test_a_new_length_needs_no_new_plan(name, device, plans):
    for length in LEARNT:
        agree(PROGRAMS[name], length, device)
    known = len(plans)
    for length in LATER:
        agree(PROGRAMS[name], length, device)
    assert len(plans) == known


def test_two_extents_that_were_equal_may_part(device):
    for rows, length in ((5, 5), (7, 7), (9, 9), (10, 10), (5, 11), (11, 2), (1, 7), (7, 1)):
        agree(PROGRAMS["shifted" if length > 1 else "mean"], length, device, rows=rows)


def test_attention_over_a_picture_is_padded_as_its_operands_are(device):
    def attended(t, x):
        tokens = x.flatten(2, 3)
        return t.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).view_as(x)

    for size in ((5, 7), (7, 9), (9, 11), (10, 9)):
        x = np.random.default_rng(0).normal(size=(1, 1, *size, 4)).astype(np.float32)
        ours = attended(engine, engine.tensor(x, device=device)).tolist()
        np.testing.assert_allclose(ours, attended(torch, torch.tensor(x)), 2e-4, 2e-4)


def test_random_numbers_do_not_depend_on_the_bound(device):
    def dropped(length):
        engine.manual_seed(0)
        return engine.nn.functional.dropout(engine.ones(3, length, 8, device=device)).tolist()

    exact = dropped(13)
    forget_plans()
    assert [dropped(length) for length in (7, 9, 11, 13)][-1] == exact


@pytest.mark.exhaustive
def test_the_variants_of_attention_do_not_depend_on_the_bound(device, plans):
    def varied(t, x, w, ids):
        engine.manual_seed(0)
        options = {"window": 4, "softcap": 2.0, "sinks": w[0, :2], "documents": ids // 6}
        return attention(t, x, w, ids, (x @ x.mT)[:, None].float(), dropout_p=0.2, **options)

    exact = results(engine, varied, 14, device)
    forget_plans()
    for length in LEARNT:
        results(engine, varied, length, device)
    known = len(plans)
    for ours, theirs in zip(results(engine, varied, 14, device), exact, strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-4, 2e-4)
    assert len(plans) == known


def test_an_index_into_the_padding_is_out_of_range(device):
    pick = engine.jit(lambda x, index: x[index])
    for length in LEARNT:
        pick(engine.ones(length, device=device), engine.tensor([0, -1], device=device)).tolist()
    index = engine.tensor([0.0, 1.0], device=device).exp().long() * 5  # not known to the host
    with pytest.raises(engine.OutOfRangeError, match=r"10 is out of range .* size 10"):
        pick(engine.ones(10, device=device), index).tolist()


def test_a_result_holds_no_padding(device):
    for length in (1025, 1030, 1035):
        y = engine.tensor(np.ones((length, 64), np.float32), device=device) * 2
        assert y.tolist()[-1] == [2] * 64
    assert y._node.buffer.memory.nbytes < 1.1 * y._node.nbytes


def doubled(length, function=lambda x: x * 2):
    assert function(engine.tensor(np.ones(length))).tolist() == [2] * length


def test_a_size_that_stays_gets_a_plan_of_its_own(plans):
    for length in (7, 9, *[13] * 10):
        doubled(length)
    assert len(plans) == 3
    for _ in range(10):
        doubled(13)
    assert len(plans) == 4 and 13 * 8 in {plan.outputs[0].nbytes for plan in plans}


def test_short_sizes_borrow_a_long_plan_until_that_has_cost_a_compile(plans, monkeypatch):
    monkeypatch.setattr(families, "_PRICE", 200_000)
    for length in (7, 9, 1000, *range(33, 48)):
        doubled(length)
    assert len(plans) == 3
    for length in [*range(33, 48)] * 14:
        doubled(length)
    assert len(plans) == 4


def test_lengths_that_only_grow_compile_a_few_times(plans):
    for length in range(30_000, 300_000, 4_999):
        assert engine.tensor(np.ones(length, np.float32)).sum().item() == length
    assert len(plans) <= 2 + math.ceil(2 * math.log2(10))


@pytest.mark.parametrize("options", [{"dynamic": False}, {"pure": True}])
def test_jit_can_give_each_shape_a_plan(options, plans):
    function = engine.jit(lambda x: x * 2, **options)
    for length in (7, 9, 11, 13):
        doubled(length, function)
    assert len(plans) == 4


def test_deterministic_algorithms_give_each_shape_a_plan(plans):
    engine.use_deterministic_algorithms(True)
    try:
        for length in (7, 9, 11, 13):
            doubled(length)
    finally:
        engine.use_deterministic_algorithms(False)
    assert len(plans) == 4


def test_a_result_that_fits_only_without_padding_is_computed():
    doubled(7), doubled(9)
    engine.set_memory_limit(engine.memory_allocated() + 8 * 70_000 * 2.3)  # The bound is 98,304.
    try:
        doubled(70_000)
    finally:
        engine.set_memory_limit(None)


def test_a_graph_that_fits_only_without_padding_runs():
    def run(length):
        x = engine.ones(length, 8).realize()
        assert ((x @ x.T) @ x).max().item() == 8 * length

    run(7), run(9)
    engine.set_memory_limit(engine.memory_allocated() + 4 * 1400**2)  # The bound is 1,536.
    try:
        run(1100)
    finally:
        engine.set_memory_limit(None)


@pytest.mark.exhaustive
@pytest.mark.parametrize("packed", [False, True])
def test_a_recurrent_layer_shares_its_plans_between_lengths(packed, plans):
    theirs, ours = (x.nn.LSTM(3, 4, batch_first=True, bidirectional=True) for x in (torch, engine))
    ours.load_state_dict({name: engine.tensor(x) for name, x in theirs.state_dict().items()})

    def run(library, layer, length):
        x = library.tensor(np.random.default_rng(length).standard_normal((2, length, 3), "f"))
        rnn = library.nn.utils.rnn
        y, (h, c) = layer(rnn.pack_padded_sequence(x, [length, 1], True) if packed else x)
        y = rnn.pad_packed_sequence(y)[0] if packed else y
        layer.zero_grad()
        (y.sin().sum() + h.sum() + c.cos().sum()).backward()
        return np.concatenate([p.grad.numpy().ravel() for p in layer.parameters()])

    for step, length in enumerate((1, 2, 3, 15, 13, 14, 9, 10, 11)):
        known = len(plans)
        found, wanted = run(engine, ours, length), run(torch, theirs, length)
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)
        assert step < 7 or len(plans) == known
