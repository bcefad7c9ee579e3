"""A plain loop looks its steps up, and still gives PyTorch's results when anything changes."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import engine
from engine import nn
from engine.base.errors import GradientError
from engine.frontend import backward

STEPS = 6
LOOPS = []  # each takes a library, a model, its optimizer and a step's number, and gives a loss
DATA = np.random.default_rng(0).standard_normal((32, 4), np.float32)


def loop(step):
    LOOPS.append(step)
    return step


def rows(lib, model, start=0):
    return lib.tensor(DATA, device=model[0].weight.device)[start : start + 8]


def learn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@loop
def moving_slice(lib, model, optimizer, n):
    return learn(optimizer, model(rows(lib, model, 3 * n)).square().mean())


@loop
def moving_slice_of_a_result(lib, model, optimizer, n):
    return learn(optimizer, model(rows(lib, model))[n % 3 : n % 3 + 2].square().mean())


@loop
def changing_number(lib, model, optimizer, n):
    return learn(optimizer, (model(rows(lib, model)) - n // 2).square().mean())


@loop
def setting_that_only_the_gradient_reads(lib, model, optimizer, n):
    tokens = lib.tensor([0, 1, 2], device=model[0].weight.device)
    found = lib.nn.functional.embedding(tokens, model[0].weight, padding_idx=n % 3)
    return learn(optimizer, found.square().sum())


@loop
def function_with_a_changing_gradient(lib, model, optimizer, n):
    class Scaled(lib.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient * n)

    return learn(optimizer, Scaled.apply(model(rows(lib, model))).square().mean())


@loop
def read_first_and_sometimes_skipped(lib, model, optimizer, n):
    loss = model(rows(lib, model, n)).square().mean()
    if not lib.isnan(loss) and n != 3:
        learn(optimizer, loss)
    return loss


@loop
def read_first_and_then_seeded(lib, model, optimizer, n):
    (loss := model(rows(lib, model)).square().mean()).item()
    optimizer.zero_grad()
    loss.backward(lib.full_like(loss, 1 + n // 4))
    optimizer.step()
    return loss


@loop
def accumulating_and_clipping(lib, model, optimizer, n):
    optimizer.zero_grad(set_to_none=n % 2 == 0)
    for start in (0, 8, 16):
        model(rows(lib, model, start)).square().mean().backward()
    norm = lib.nn.utils.clip_grad_norm_(model.parameters(), 0.5 + n // 3)
    optimizer.step()
    return norm


@loop
def freezing_and_modes(lib, model, optimizer, n):
    model.train(n != 3)[0].weight.requires_grad_(n not in (2, 4))
    return learn(optimizer, model(rows(lib, model)).square().mean())


@loop
def changing_optimizer(lib, model, optimizer, n):
    optimizer.param_groups[0].update(lr=0.1 / (n + 1), nesterov=n > 3)
    if n == 2:
        optimizer.state.clear()
    if n == 3:
        optimizer.param_groups[0]["params"].pop()
    if n == 4:
        optimizer.state[model[0].weight]["momentum_buffer"] = lib.ones_like(model[0].weight)
    model.zero_grad()
    return learn(optimizer, model(rows(lib, model)).square().mean())


@loop
def output_that_is_read_after_the_step(lib, model, optimizer, n):
    output = model(rows(lib, model))
    learn(optimizer, output.square().mean())
    return output[0].sum() + model[0].weight.grad.sum()


def start(lib, device):
    model = lib.nn.Sequential(lib.nn.Linear(4, 4), lib.nn.BatchNorm1d(4), lib.nn.Tanh())
    with lib.no_grad():
        model[0].weight.copy_(lib.tensor(DATA[-4:]))
        model[0].bias.zero_()
    return model.to(device), lib.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


@pytest.mark.parametrize("step", LOOPS)
def test_a_loop_agrees_with_pytorch(step, device):
    found = []
    for lib, place in ((engine, device), (torch, "cpu")):
        model, optimizer = start(lib, place)
        found.append([step(lib, model, optimizer, n).item() for n in range(STEPS)])
        found[-1] += [x for each in model.state_dict().values() for x in each.flatten().tolist()]
    np.testing.assert_allclose(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_repeated_step_builds_no_gradient_and_runs_its_forward_pass_once(
    device, reads_first, traces, monkeypatch
):
    model, optimizer = start(engine, device)
    model.append(nn.Dropout(0.5))

    def step(reads):
        with engine.profile() as profile:
            loss = model(rows(engine, model)).square().mean()
            if reads:
                loss.item()
            return learn(optimizer, loss).item(), profile.kernels

    kernels = [step(False)[1] for _ in range(3)][-1]
    step(reads_first), step(reads_first)
    traces.clear()
    monkeypatch.delattr(backward, "differentiate")
    optimizer.param_groups[0]["lr"] = 0
    (first, count), (second, _) = step(reads_first), step(reads_first)
    assert (count, traces) == (kernels, [])
    assert first != second  # by the dropout alone


def test_an_optimizer_that_has_stepped_is_copied_and_freed():
    model, optimizer = start(engine, "cpu")
    for n in range(3):
        moving_slice(engine, model, optimizer, n)
    pairs = [(model, optimizer)]
    pairs += [copy.deepcopy(pairs[0]), pickle.loads(pickle.dumps(pairs[0]))]
    losses = [[moving_slice(engine, *pair, n).item() for n in range(2)] for pair in pairs]
    assert losses[0] == losses[1] == losses[2]
    references = weakref.ref(optimizer), weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model, optimizer, pairs
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_result_gets_the_gradient_that_flows_to_it_from_another_of_the_same_call():
    cell = nn.LSTMCell(4, 3)
    for _ in range(2):
        output, memory = cell(engine.tensor(DATA))
        (gradient,) = engine.autograd.grad(output.sum(), memory)
        expected = output / memory.tanh() * (1 - memory.tanh() ** 2)
        np.testing.assert_allclose(gradient.tolist(), expected.tolist(), 1e-3)


@pytest.mark.parametrize("reads_first", [False, True])
def test_an_output_that_is_still_held_makes_the_optimizer_copy_no_weight(reads_first):
    model = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512))
    optimizer = engine.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        output = model(rows(engine, model)) + 1
        loss = output.square().mean()
        assert not reads_first or loss.item()
        optimizer.zero_grad()
        loss.backward()
        with engine.profile() as profile:
            optimizer.step()
    assert profile.peak_bytes < model[2].weight.nbytes / 8
    with pytest.raises(RuntimeError, match="retain_graph"):
        output.sum().backward()


def test_a_number_that_looks_like_a_loss_is_read_though_it_cannot_be_differentiated(device):
    x = engine.ones(3, device=device, requires_grad=True)
    (used := x * x).sum().backward()
    number = used.exp().sum()
    backward._losses.expected.add(number._node.depth)
    assert number.item() == pytest.approx(3 * np.e)
    with pytest.raises(GradientError, match="already"):
        number.backward()
