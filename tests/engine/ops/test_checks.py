"""What PyTorch refuses is refused, and a loop that catches the error goes on as it would there."""

import contextlib
import math

import numpy as np
import pytest
import torch

import engine
import engine.distributions
import engine.utils.data
from engine.frontend.peeking import peek


def computed(lib, values):
    """Values that only a kernel can tell."""
    x = lib.tensor(values)
    return (x.double()[:, None] @ lib.ones(1).double()).to(x.dtype)


BAD_VALUES = {
    "label": (lambda t, x: t.nn.functional.cross_entropy(t.ones(2, 3), x), [0, 3]),
    "id": (lambda t, x: t.nn.functional.embedding(x, t.ones(3, 2)), [0, -1]),
    "quotient": (lambda t, x: 6 // x, [2, 0]),
    "remainder": (lambda t, x: t.tensor([[6], [4]]) % x, [2, 0]),
    "target": (lambda t, x: t.nn.functional.binary_cross_entropy(t.ones(2) / 2, x), [255.0, 0]),
    "input": (lambda t, x: t.nn.functional.binary_cross_entropy(x, t.ones(2)), [math.nan, 0]),
    "probability": (lambda t, x: t.bernoulli(x), [-0.1, 0]),
    "deviation": (lambda t, x: t.normal(0.0, x), [-0.1, 0]),
    "weights": (lambda t, x: t.multinomial(x, 1), [-0.1, 1]),
    "quantile": (lambda t, x: t.ones(1).quantile(x), [-0.1, 1]),
    "repeats": (lambda t, x: t.ones(2).repeat_interleave(x, output_size=2), [1, 2]),
    "scale": (lambda t, x: t.distributions.Normal(0, x).sample(), [0.0, 1]),
    "logits": (lambda t, x: t.distributions.Categorical(logits=x).entropy(), [math.nan, 1]),
    "probs": (lambda t, x: t.distributions.Categorical(x).entropy(), [-0.5, 1]),
    "outcome": (lambda t, x: t.distributions.Bernoulli(0.5).log_prob(x), [0.5, 1]),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_raises_pytorchs_error_at_once_or_from_a_kernel(name):
    function, values = BAD_VALUES[name]
    with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
        function(torch, torch.tensor(values))
    if name != "logits":
        with pytest.raises(expected.type):
            function(engine, engine.tensor(values, device="cpu"))
    with pytest.raises(expected.type):
        function(engine, computed(engine, values)).tolist()


BAD_ARGUMENTS = [
    lambda t: t.ones(2).half().masked_fill(t.ones(2) > 0, -1e9),
    lambda t: t.full((2,), 1e9, dtype=t.half),
    lambda t: t.randperm(300, dtype=t.uint8),
    lambda t: t.cdist(t.ones(2, 2), t.ones(2, 2), -1),
    lambda t: t.nn.functional.embedding(t.tensor([1]), t.ones(3, 2), padding_idx=5),
    lambda t: t.nn.BatchNorm1d(2, eps=0)(t.ones(3, 2)),
    lambda t: t.nn.GroupNorm(2, 2)(t.ones(1, 2)),
    lambda t: t.nn.Hardtanh(1, -1),
    lambda t: t.nn.LSTM(0, 2),
    lambda t: t.optim.RMSprop([t.ones(1)], alpha=-1),
    lambda t: t.optim.Adagrad([t.ones(1)], lr_decay=-1),
    lambda t: t.optim.Adadelta([t.ones(1)], rho=2),
    lambda t: t.optim.lr_scheduler.OneCycleLR(t.optim.Adam([t.ones(1)]), 1, 9, pct_start=30),
    lambda t: t.optim.lr_scheduler.OneCycleLR(t.optim.Adagrad([t.ones(1)]), 1, 9),
    lambda t: t.utils.data.DataLoader([1], persistent_workers=True),
]


@pytest.mark.parametrize("function", BAD_ARGUMENTS)
def test_bad_arguments(function):
    for lib in (torch, engine):
        with pytest.raises((RuntimeError, ValueError, AssertionError)):
            function(lib)


def under_autocast(lib, function):
    with lib.autocast("cpu", lib.bfloat16):
        return function(lib.ones(2, 2, device="cpu").bfloat16())


CORNERS = [
    lambda t: t.einsum("bt->b", t.ones(1, 3, dtype=t.bool)),
    lambda t: t.einsum("i,j->j", *[t.full((3,), 200, dtype=t.uint8)] * 2),
    lambda t: t.einsum("i,i", *[t.ones(3, dtype=t.int32)] * 2),
    lambda t: t.tensor([0, 255], dtype=t.uint8) == -1,
    lambda t: t.arange(-1.5, 3, dtype=t.int32),
    lambda t: t.logspace(0.5, 2.5, 3, dtype=t.int64),
    lambda t: t.diff(t.ones(2), 0, prepend=t.ones(1)),
    lambda t: t.ones(2).int().scatter_reduce(0, t.tensor([0]), t.tensor([5]).int(), "mean"),
    lambda t: under_autocast(t, t.prod),
    lambda t: under_autocast(t, lambda x: t.cdist(x, x)),
]


@pytest.mark.parametrize("function", CORNERS)
def test_corners_give_pytorchs_values_and_dtypes(function):
    got, expected = function(engine), function(torch)
    assert got.tolist() == expected.tolist()
    assert got.dtype.name == str(expected.dtype).removeprefix("torch.")


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("padded", [[0, 0, 1], [1, 0, 0]])
@pytest.mark.parametrize("grad", [False, True])
def test_an_encoder_zeroes_padding_where_pytorch_does(padded, grad):
    def zeros(lib):
        layer = lib.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        mask = lib.tensor([padded, [0, 0, 0]]).bool()
        with lib.set_grad_enabled(grad):
            y = lib.nn.TransformerEncoder(layer, 1).eval()(lib.randn(2, 3, 4), None, mask)
        return (y == 0).all(-1).tolist()

    assert zeros(engine) == zeros(torch)


def test_the_usual_batches_are_at_hand_and_no_forward_pass_is():
    data = np.arange(40)
    tokens = engine.tensor(data, device="cpu")
    batch = engine.stack([tokens[i : i + 4] for i in range(0, 36, 3)])[:, 1:].T.int()
    assert (
        peek(batch._node, {}) == np.stack([data[i : i + 4] for i in range(0, 36, 3)])[:, 1:].T
    ).all()
    padded = engine.cat([tokens[:2], tokens.flip(0)[engine.tensor([-1, 3], device="cpu")]])
    assert peek(padded._node, {}).tolist() == [0, 1, 0, 36]
    assert peek(computed(engine, [1])._node, {}) is None


def trained(lib, bad, make, jitted, reads):
    """The state after four batches, of which the second is bad and is skipped."""
    model = lib.nn.Sequential(lib.nn.Embedding(4, 3), lib.nn.BatchNorm1d(3)).to("cpu")
    with lib.no_grad():
        model[0].weight.copy_(lib.arange(12.0).sin().view(4, 3))
    optimizer = lib.optim.Adam(model.parameters(), 0.1)

    def step(ids, labels):
        loss = lib.nn.functional.cross_entropy(model(ids), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step, skipped = engine.jit(step) if jitted else step, []
    for number in range(4):
        batch = {"ids": [0, number, 3], "labels": [1, 2, 0]}
        batch[bad][0] += 7 * (number == 1)
        try:
            loss = step(*(make(values).to("cpu") for values in batch.values()))
            assert not reads or loss.item() > 0
        except IndexError:
            skipped.append(number)
    state = [x for x in model.state_dict().values() if x.is_floating_point()]
    return skipped, np.concatenate([x.flatten().tolist() for x in state])


@pytest.mark.parametrize("bad", ["ids", "labels"])
@pytest.mark.parametrize("way", ["at hand", "computed", "jit"])
@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_that_skips_a_bad_batch_ends_as_in_pytorch(bad, way, reads):
    make = (lambda values: computed(engine, values)) if way == "computed" else engine.tensor
    skipped, state = trained(engine, bad, make, way == "jit", reads)
    expected = trained(torch, bad, torch.tensor, False, reads)
    assert skipped == expected[0] == [1]
    np.testing.assert_allclose(state, expected[1], atol=1e-4)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_write_at_a_bad_index_is_undone(jitted, accumulate):
    table = engine.tensor([1.0, 2, 3], device="cpu")

    def write(index):
        table.index_put_((index,), engine.tensor(9.0, device="cpu"), accumulate)

    write = engine.jit(write) if jitted else write
    with pytest.raises(IndexError, match="5"):
        write(computed(engine, [1, 5]).cpu())
        table.tolist()
    assert table.tolist() == [1, 2, 3]
    write(computed(engine, [1, 2]).cpu())
    assert table.tolist() == [1, 9 + 2 * accumulate, 9 + 3 * accumulate]


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_a_jitted_function_stops_at_a_bad_index_as_the_plain_one_does():
    def outcome(lib, wrapper):
        before, table, steps = lib.zeros((), device="cpu"), lib.ones(3, device="cpu"), []

        @wrapper
        def step(index):
            before.add_(1)
            row = table[index]
            steps.append(None)
            table.add_(row * len(steps))

        for index in (5, 1, 5, 2):
            with contextlib.suppress(IndexError):
                step(lib.tensor([index], device="cpu"))
        return before.item(), table.tolist(), len(steps)

    assert outcome(engine, engine.jit) == outcome(torch, lambda function: function)


def test_a_total_that_took_in_a_bad_batch_is_never_shown():
    total, table = engine.zeros((), device="cpu"), engine.ones(3, device="cpu")
    for index in (0, 5, 1):
        total += table[computed(engine, [index]).cpu()].sum()
    for _ in range(2):
        with pytest.raises(IndexError):
            total.item()
    engine.synchronize("cpu")
    assert table.sum().item() == 3


def step_between(t, x, w):
    loss = ((x * 2) @ w.T).sum()
    with t.no_grad():
        w -= 1
    loss.backward()


def carried_state(t, x, w):
    for _ in range(2):
        x = (x @ w).tanh()
        x.sum().backward()


def two_losses(t, x, w, retain):
    shared = (x @ w).sigmoid()
    shared.sum().backward(retain_graph=retain)
    shared.mean().backward()


def write_to_a_clone(t, x, w):
    y = x.exp()
    (y.clone().add_(1) + y).sum().backward()


def write_to_data(t, x, w, cloned):
    data = t.tensor([[1.0, 2], [3, 4]])
    loss = (data @ w).sum()
    (data.clone() if cloned else data).zero_()
    loss.backward()


GRAPHS = [
    step_between,
    carried_state,
    write_to_a_clone,
    lambda t, x, w: write_to_data(t, x, w, True),
    lambda t, x, w: write_to_data(t, x, w, False),
    lambda t, x, w: two_losses(t, x, w, False),
    lambda t, x, w: two_losses(t, x, w, True),
    lambda t, x, w: x.exp().add_(1).sum().backward(),
    lambda t, x, w: (x @ w).relu_().add_(x).sum().backward(),
    lambda t, x, w: (x @ w).add_(x).relu_().sum().backward(),
    lambda t, x, w: (x @ w).mul_(w).sin_().sum().backward(),
    lambda t, x, w: t.nn.functional.silu(x @ w, inplace=True).sum().backward(),
    lambda t, x, w: x.softmax(0).masked_fill_(w > 0, 0).sum().backward(),
]


@pytest.mark.parametrize("program", GRAPHS)
def test_a_misused_graph_is_refused_where_pytorch_refuses_it(program):
    def is_refused(lib):
        with contextlib.suppress(RuntimeError):
            program(lib, *(lib.ones(2, 2, requires_grad=True) for _ in range(2)))
            return False
        return True

    assert is_refused(engine) == is_refused(torch)


def test_the_spectral_norm_refuses_a_second_order():
    x = engine.tensor([[2.0, 1], [0, 1]], requires_grad=True)
    (slope,) = engine.autograd.grad(engine.linalg.matrix_norm(x, 2), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first-order"):
        slope.sum().backward()
