"""Backward passes, gradient modes and custom functions."""

import pytest
import torch

import engine
from tests.engine.oracle import agree, sample


def test_backward_accumulates_and_takes_seeds_and_inputs(device, rng):
    def function(lib, x, y):
        a, b = x.clone().requires_grad_(), y.clone().requires_grad_()
        hidden = a * b
        hidden.retain_grad()
        hidden.sin().backward(x, retain_graph=True)
        kept = hidden.grad.clone()
        lib.autograd.backward([(a * b).sum(), b * b], [None, y])
        (a * b).sum().backward(inputs=[a])
        return a.grad, b.grad, kept, hidden.is_leaf, a.is_leaf

    agree(device, function, sample(rng, (5,)), sample(rng, (5,)), order=0)


def test_third_order_and_a_gradient_penalty(device, rng):
    def penalty(lib, x):
        (slope,) = lib.autograd.grad(x.tanh().sum(), x, create_graph=True)
        return (slope.norm() - 1) ** 2

    agree(device, penalty, sample(rng, (5,), torch.float64), order=2)


def test_unused_inputs():
    x, y = engine.ones(2, requires_grad=True), engine.ones(2, requires_grad=True)
    assert engine.autograd.grad(x.sum(), [x, y], allow_unused=True)[1] is None
    assert engine.autograd.grad(x.sum(), y, materialize_grads=True)[0].tolist() == [0, 0]
    assert x.grad is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: (x * 2).backward(), "no single number"),
        (lambda x: x.detach().sum().backward(), "does not require grad"),
        (lambda x: (x * 2).backward(x[:1]), "gradient of shape"),
        (lambda x: engine.autograd.grad(x.sum(), x * 2), "allow_unused"),
        (lambda x: x.numpy(), "detach"),
        (lambda x: setattr(x, "grad", engine.ones(3)), "the gradient must be"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.EngineError, match=message):
        mistake(engine.ones(2, requires_grad=True))


@pytest.mark.parametrize("lib", [torch, engine], ids=["torch", "engine"])
def test_modes_as_contexts_decorators_and_calls(lib):
    def recording():
        return (lib.ones(1, requires_grad=True) * 2).requires_grad

    def generator():
        yield recording()
        yield recording()

    with lib.no_grad():
        assert not recording()
        with lib.enable_grad():
            assert recording()
    with lib.set_grad_enabled(False):
        assert not lib.is_grad_enabled()
    with pytest.raises(KeyError), lib.inference_mode():
        raise KeyError
    for decorator in (lib.no_grad, lib.no_grad(), lib.inference_mode, lib.inference_mode()):
        assert not decorator(recording)()
    assert not lib.set_grad_enabled(False)(recording)()
    assert [(inside, recording()) for inside in lib.no_grad()(generator)()] == [(False, True)] * 2
    lib.set_grad_enabled(False)
    try:
        assert not recording()
    finally:
        lib.set_grad_enabled(True)


def scaled_exponential(lib):
    class ScaledExponential(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale, shift):
            y, positive = (x * scale + shift).exp(), x > 0
            ctx.save_for_backward(y)
            ctx.scale, ctx.mask = scale, positive
            ctx.mark_non_differentiable(positive)
            return y, positive, x * 2

        @staticmethod
        def backward(ctx, of_y, of_positive, of_double):
            (y,) = ctx.saved_tensors
            assert ctx.needs_input_grad == (True, False, True)
            return of_y * y * ctx.scale + of_double * ctx.mask, None, of_y * y

    return ScaledExponential


@pytest.mark.parametrize("jit", [False, True])
def test_a_function_with_several_outputs(jit, device, rng):
    def function(lib, x, shift):
        apply = scaled_exponential(lib).apply
        return apply(x, 0.5, shift), apply(x, 0.25, shift)[0]

    agree(device, function, sample(rng, (3, 5)), sample(rng, (5,)), order=2, jit=jit)


def test_a_function_is_replayed(device, traces):
    apply = scaled_exponential(engine).apply

    @engine.jit
    def step(x):
        y = apply(x, 1.0, x)[0].sum()
        y.backward()
        return y

    x = engine.zeros(2, device=device, requires_grad=True)
    for _ in range(3):
        x.grad = None
        step(x)
    assert (x.grad.tolist(), len(traces)) == ([2, 2], 2)


def test_a_function_with_setup_context_that_returns_a_view(device, rng):
    def function(lib, x):
        class Reversed(lib.autograd.Function):
            @staticmethod
            def forward(x):
                return x.view_as(x)

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)

            @staticmethod
            def backward(ctx, gradient):
                return -gradient * ctx.saved_tensors[0]

        return Reversed.apply(x) * x

    agree(device, function, sample(rng, (4,)))


def test_a_function_must_return_a_gradient_for_each_input():
    class Sum(engine.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, gradient: gradient)

    x = engine.ones(1, requires_grad=True)
    with pytest.raises(engine.GradientError, match="1 gradients for 2 inputs"):
        Sum.apply(x, x).backward()


def test_a_leaf_written_after_the_forward_pass_still_gets_its_gradient():
    x = engine.ones(1, requires_grad=True)
    before = x * 2
    with engine.no_grad():
        x -= 5
    assert engine.autograd.grad(before + x * 3, x)[0].item() == 5
