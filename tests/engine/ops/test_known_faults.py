"""Faults of order, state and arithmetic that users of other frameworks have met."""

import functools
import math

import numpy as np
import pytest

import engine

NAN, INF = math.nan, math.inf


@pytest.fixture(params=[False, True], ids=["eager", "jit"])
def run(request):
    """Calls a function, and calls it again under jit so that the result is a replay's."""

    def call(function, *arguments):
        if request.param:
            function = engine.jit(function)
            function(*(x.detach().clone().requires_grad_(x.requires_grad) for x in arguments))
        return function(*arguments)

    return call


@pytest.fixture
def tensor(device):
    return functools.partial(engine.tensor, device=device)


def gradient(function):
    return lambda x: engine.autograd.grad(function(x).sum(), x)[0]


def test_a_write_does_not_reach_an_earlier_result(run, tensor):
    def function(a):
        doubled, copy = a * 2, a.clone()
        a += 1
        a[0] = 9
        return doubled, copy

    doubled, copy = run(function, a := tensor([1.0, 1.0, 1.0]))
    assert (a.tolist(), doubled.tolist(), copy.tolist()) == ([9, 2, 2], [2, 2, 2], [1, 1, 1])


def test_a_write_to_a_view_reaches_its_base(run, tensor):
    def function(a):
        a[1:][0] = 9

    run(function, a := tensor([1, 2, 3]))
    assert a.tolist() == [1, 9, 3]


def test_copies_share_no_memory_with_arrays(tensor):
    array = np.ones(3, np.float32)
    copy = tensor(array)
    array[0] = 5
    np.array(copy)[1] = 7
    assert copy.tolist() == [1, 1, 1]


def test_random_tensors_are_the_same_in_any_order_of_reading(device):
    def draw():
        engine.manual_seed(0)
        return [engine.randn(5, device=device) for _ in range(2)]

    forward, backward = [x.tolist() for x in draw()], [x.tolist() for x in reversed(draw())]
    assert forward == backward[::-1] != backward


def test_reading_the_loss_leaves_the_gradients(tensor):
    x = tensor([1.0, 2.0], requires_grad=True)
    loss = (x * x).exp().log().sum()
    assert loss.item() == pytest.approx(5)
    loss.backward()
    assert x.grad.tolist() == pytest.approx([2, 4])


def test_equal_parameters_stay_distinct_and_shared_ones_add(run, device):
    def function(a, b):
        ((a * 2).sum() + (b * 3).sum() + (a * 5).sum()).backward()

    a, b = (engine.zeros(3, device=device, requires_grad=True) for _ in range(2))
    run(function, a, b)
    assert (a.grad.tolist(), b.grad.tolist()) == ([7, 7, 7], [3, 3, 3])


def test_a_chain_of_20_000_additions_differentiates(tensor):
    x = y = tensor([1.0], requires_grad=True)
    for _ in range(20_000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


NUMBERS = {
    "max of NaN": (lambda x: x.max(), [1.0, NAN, 2.0], NAN),
    "maximum of NaN": (lambda x: x.maximum(x.flip(0)), [NAN, 1.0], [NAN, NAN]),
    "relu of NaN": (lambda x: x.relu(), [NAN, -1.0], [NAN, 0]),
    "clamp of NaN": (lambda x: x.clamp(0, 1), [NAN, 2.0], [NAN, 1]),
    "logsumexp": (lambda x: x.logsumexp(0), [-INF, -INF], -INF),
    "gradient of std": (gradient(engine.std), [2.0, 2.0, 2.0], [0, 0, 0]),
    "gradient of sigmoid": (gradient(engine.sigmoid), [-200.0, 200.0], [0, 0]),
    "gradient of tied amax": (
        lambda x: gradient(engine.amax)(x.half()).float().sum().round(decimals=2),
        [1.0] * 70_000,
        1,
    ),
    "fp16 mean": (lambda x: x.half().mean(), [300.0] * 4096, 300),
    "bf16 sum": (lambda x: x.bfloat16().sum(), [1.0] * 100_000, 99_840),
    "variance": (lambda x: x.var(correction=0), [9_999.0, 10_001.0] * 500, 1),
    "a cast rounds": (lambda x: x.bfloat16().float(), 1.001, 1),
    "floor division": (lambda x: engine.cat([x // 2, x % 2]), [-7], [-4, 1]),
    "least int by -1": (lambda x: x.int()[0] // x.int()[1], [-(2**31), -1], -(2**31)),
    "powers": (lambda x: engine.stack([x[0] ** 3, x[1] ** 0]), [-2.0, 0.0], [-8, 1]),
    "powers by tensors": (lambda x: x[:2] ** x[2:], [-2.0, 0.0, 3.0, 0.0], [-8, 1]),
    "sin": (engine.sin, 1e6, -0.3499935),
    "exp": (engine.exp, -200.0, 0),
    "log": (engine.log, [0.0, -1.0], [-INF, NAN]),
    "signed zeros": (lambda x: engine.stack([1 / (x * 0.0), 1 / (x * -0.0)]), 1.0, [INF, -INF]),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers(name, run, tensor):
    function, values, expected = NUMBERS[name]
    x = tensor(values, requires_grad=name.startswith("gradient"))
    np.testing.assert_allclose(run(function, x).numpy(force=True), expected, rtol=1e-6)
