"""A step that would not fit recomputes by itself, and gives the same gradients."""

import contextlib
import gc

import pytest

import engine
from engine import nn


@contextlib.contextmanager
def room(nbytes, device):
    gc.collect()
    engine.set_memory_limit(engine.memory_allocated(device) + nbytes, device)
    try:
        yield
    finally:
        engine.set_memory_limit(None, device)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 12), (16, 64, 16)


def convolutions():
    def block():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

    return nn.Sequential(*(layer for _ in range(16) for layer in block())), (8, 8, 32, 32)


def stepping(make, device):
    engine.manual_seed(0)
    model, shape = make()
    x, model = engine.randn(shape, device=device), model.to(device)
    engine.realize(x, *model.state_dict().values())

    def step():
        return engine.autograd.grad(model(x).sin().mean(), list(model.parameters()))

    return model, step


@pytest.mark.parametrize(
    "make", [convolutions, pytest.param(transformer, marks=pytest.mark.exhaustive)]
)
def test_a_step_keeps_to_about_half_of_its_memory(make, device):
    def run(nbytes):
        model, step = stepping(make, device)
        with room(nbytes, device), engine.profile() as profile:
            gradients = engine.jit(step, pure=True)()
        return profile, [x.tolist() for x in (*gradients, *model.buffers())]

    whole, expected = run(1 << 30)
    halved, found = run(whole.peak_bytes * 0.55)
    assert whole.flops < halved.flops < 1.4 * whole.flops
    assert found == expected


def test_an_estimate_is_what_the_call_then_takes_and_changes_nothing(device):
    model, step = stepping(convolutions, device)
    step, state = engine.jit(step, pure=True), engine.get_rng_state().tolist()
    with engine.profile() as profile:
        estimate = step.estimate()
    assert (profile.kernels, estimate.recomputes) == (0, False)
    assert engine.get_rng_state().tolist() == state and not model[1].running_mean.any()
    with engine.profile() as profile:
        step()
    assert (profile.kernels, profile.flops) == (estimate.kernels, estimate.flops)
    assert profile.peak_bytes == pytest.approx(estimate.total_bytes - estimate.input_bytes, 0.07)


def test_what_cannot_fit_names_the_limit(device):
    with room(1 << 20, device), pytest.raises(engine.OutOfMemoryError, match="a limit of"):
        engine.rand(1 << 20, device=device).realize()
