"""Compares a loaded model's outputs and gradients with those of the library that saved it."""

import numpy as np
import pytest
import torch

import engine


def usually(cases, *chosen):
    """Parameters, of which only the chosen run without --exhaustive."""
    marked = ((case, () if case in chosen else pytest.mark.exhaustive) for case in cases)
    return [pytest.param(*(c if isinstance(c, tuple) else [c]), marks=marks) for c, marks in marked]


def randomized(model, deviation=0.3):
    """Weights large enough for sharp attention, and norms and biases that are not neutral."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and not name.endswith("bias")
            fan_in = parameter[0].numel() if parameter.ndim == 4 else 1
            parameter.normal_(float(is_gain), min(deviation, fan_in**-0.5))
    return model.eval()


def assert_close(ours, theirs, tolerance=1e-4):
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else theirs
    ours = ours.detach().numpy() if hasattr(ours, "detach") else ours
    assert np.shape(ours) == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * max(abs(theirs).max(), 1))


def assert_same_gradients(model, outputs, reference, expected):
    """Of a random sum of the outputs. Equal weights tell which are a pair."""
    weights = np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)
    (outputs * engine.tensor(weights)).sum().backward()
    (expected * torch.tensor(weights)).sum().backward()
    theirs = {p.detach().numpy().tobytes(): p.grad for p in reference.parameters()}
    assert len(theirs) == len(list(model.parameters()))
    engine.realize(*(each.grad for each in model.parameters() if each.grad is not None))
    for name, parameter in model.named_parameters():
        wanted = theirs[parameter.detach().numpy().tobytes()]
        assert (parameter.grad is None) == (wanted is None), name
        if wanted is not None:
            assert_close(parameter.grad, wanted, 3e-4)
