"""Whatever Python state a function reads or changes, it gives the same with `jit` as without."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import io
import itertools
import math
import os
import random
import sys
import types

import numpy as np
import pytest

import engine
import engine.nn.functional as F
from engine import nn, optim

CALLS = 10
FACTOR = 0
PROGRAMS = []  # each returns a function, and what is done before each call of it
pytestmark = pytest.mark.filterwarnings("ignore:.*traced again on every call")


def program(make):
    PROGRAMS.append(make)
    return make


def setter(owner, name):
    return functools.partial(setattr, owner, name)


def scaled(x):
    return x * FACTOR


@program
def nested_entry():
    settings = {"loss": [{"beta": 0}]}
    return lambda x: x * settings["loss"][0]["beta"], lambda n: settings["loss"][0].update(beta=n)


@program
def entry_that_comes_later():
    settings = {}
    return lambda x: x * settings.get(1, 5), lambda n: settings.update({n: n})


@program
def dict_read_by_attributes():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    settings = Settings(beta=0)
    return lambda x: x * settings.beta, lambda n: settings.update(beta=n)


@program
def entries_that_are_made_when_asked_for():
    class Lazy(dict):
        def __getattr__(self, name):
            setattr(Owner, f"made_{len(self)}", True)
            return self.setdefault(name, 0)

    class Owner:
        settings = Lazy()

    return lambda x: x * Owner.settings.beta * len(Owner.settings), lambda n: Owner.settings.update(
        beta=n
    )


@program
def proxy_with_nothing_behind_it():
    class Proxy:
        @property
        def __class__(self):
            raise RuntimeError("outside a request")

    state = [0, Proxy()]
    return lambda x: x * state[0], functools.partial(state.__setitem__, 0)


@program
def global_of_a_callee():
    return lambda x: scaled(x), setter(sys.modules[__name__], "FACTOR")


@program
def configuration_of_a_submodule():
    class Inner(nn.Module):
        def forward(self, x):
            return x * self.config.temperature

    model = nn.Sequential(nn.Identity(), Inner())
    model[1].config = argparse.Namespace()
    return model, setter(model[1].config, "temperature")


@program
def class_attribute_behind_a_property():
    class Base:
        factor = 0

    class Settings(Base):
        twice = property(lambda self: 2 * self.factor)

    settings = Settings()
    return lambda x: x * settings.twice, setter(Base, "factor")


@program
def slot():
    settings = dataclasses.make_dataclass("Settings", ["factor"], slots=True)(0)
    type(settings).__module__ = __name__
    return lambda x: x * settings.factor, setter(settings, "factor")


@program
def attribute_by_a_computed_name():
    settings = types.SimpleNamespace()
    return lambda x: x * getattr(settings, "fac" + "TOR".lower()), setter(settings, "factor")


@program
def default_and_partial():
    def scale(x, first, second=[0]):  # noqa: B006
        return x * first[0] + second[0]

    first = [0]
    change = lambda n: (first if n % 2 else scale.__defaults__[0]).insert(0, n)  # noqa: E731
    return functools.partial(scale, first=first), change


@program
def hook_under_a_decorator():
    model, factors = nn.Identity(), [0]
    model.register_forward_hook(lambda module, given, output: output * factors[-1])
    return engine.no_grad()(lambda x: model(x)), factors.append


@program
def gradient_of_a_function():
    settings = {}

    class Reverse(engine.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -settings["rate"] * gradient)

    def step(x):
        x = x.detach().requires_grad_()
        return engine.autograd.grad(Reverse.apply(x).sum(), x)[0]

    return step, lambda n: settings.update(rate=n)


@program
def array():
    weights = np.zeros(2, np.float32)
    return lambda x: x * engine.tensor(weights), weights.fill


@program
def generators():
    np.random.seed(0), random.seed(0)
    return lambda x: x * np.random.beta(1, 1) + random.random(), None


@program
def generator_object():
    generator = np.random.default_rng(0)
    return lambda x: x * generator.random(), None


@program
def import_inside():
    def step(x):
        from random import random

        return x * random()

    random.seed(0)
    return step, None


@program
def iterator():
    steps = itertools.count()
    return lambda x: x * next(steps), None


@program
def environment():
    return lambda x: x * int(os.environ["FACTOR"]), lambda n: os.environ.update(FACTOR=str(n))


@program
def warm_up_by_a_count():
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return x * min(count, 4)

    return step, None


@program
def flag_that_the_caller_resets():
    seen = {"any": 0}

    def step(x):
        before, seen["any"] = seen["any"], 1
        return x * before

    return step, lambda n: n == 2 and seen.update(any=0)


@program
def branch_that_is_taken_later():
    settings, later = {"on": False}, {"factor": 1}

    def step(x):
        if settings["on"]:
            return x * later["factor"]
        return x

    return step, lambda n: (settings.update(on=n > 0), later.update(factor=n))


@program
def mode_that_it_sets():
    model, seen = nn.Identity(), []
    return lambda x: model.eval() and x * sum(seen), lambda n: (
        seen.__setitem__(slice(None), [model.training]),
        model.train(n > 0),
    )


@program
def rate_of_a_scheduler():
    optimizer = optim.SGD([engine.ones(1, requires_grad=True)], lr=1.0)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 4)
    return lambda x: x * scheduler.get_last_lr()[0], lambda n: (optimizer.step(), scheduler.step())


@program
def global_of_a_kernels_callee():
    @engine.kernel
    def scale(k, x):
        out = k.output(x.shape, x.dtype)
        i = k.program(2)
        out[i] = scaled(x[i])
        return out

    return lambda x: scale(x), setter(sys.modules[__name__], "FACTOR")


@program
def result_of_a_cache():
    bounded, unbounded = (functools.lru_cache(size)(lambda: {"factor": 0}) for size in (1, None))
    step = lambda x: x * bounded()["factor"] + unbounded()["factor"]  # noqa: E731
    return step, lambda n: (bounded if n % 2 else unbounded)().update(factor=n)


@program
def closure_behind_a_library():
    settings, choose = {}, functools.singledispatch(lambda _: 0)
    choose.register(int, lambda _: settings["factor"])
    return lambda x: x * choose(1), lambda n: settings.update(factor=n)


@program
def attribute_of_a_parameter():
    model = nn.PReLU()
    return lambda x: x * model.weight.factor, setter(model.weight, "factor")


@program
def hook_of_a_parameter():
    model, settings = nn.PReLU(), {}
    model.weight.register_hook(lambda gradient: gradient * settings["factor"])
    step = lambda x: engine.autograd.grad(model(-x).sum(), model.weight)[0]  # noqa: E731
    return step, lambda n: settings.update(factor=n)


@program
def hook_that_it_adds():
    model = nn.Identity()
    return lambda x: model.register_forward_hook(lambda *given: given[2] + 1) and model(x), None


@program
def registry_of_a_module():
    model, weights = nn.PReLU(), [nn.Parameter(engine.tensor([n / 2])) for n in range(3)]
    return lambda x: model(-x), lambda n: model._parameters.update(weight=weights[n])


@program
def shape_of_a_tensor():
    weight = engine.ones(1)
    return lambda x: x * len(weight), lambda n: setattr(weight, "data", engine.ones(n))


@program
def default_that_is_replaced():
    def scale(x, factor=0):
        return x * factor

    return scale, lambda n: setattr(scale, "__defaults__", (n,))


@program
def pattern():
    def step(x):
        match settings:
            case argparse.Namespace(factor=0):
                return x
        return -x

    settings = argparse.Namespace()
    return step, setter(settings, "factor")


@program
def attribute_of_an_enum():
    member = enum.Enum("Mode", "FAST", module=__name__).FAST
    return lambda x: x * member.factor, setter(member, "factor")


def descending(change, before_step=lambda group: None):
    """`change` gets the optimizer and a parameter that it lacks, at the fifth call."""
    weights = [engine.ones(1, requires_grad=True) for _ in range(2)]
    optimizer, calls = optim.SGD(weights[:1], lr=0.5, momentum=0.5), itertools.count()

    def step(x):
        optimizer.zero_grad()
        (x * weights[0] + weights[1]).sum().backward()
        for _ in range(2):
            before_step(optimizer.param_groups[0])
            optimizer.step()
        return engine.cat(weights).detach()

    return step, lambda n: next(calls) == 4 and change(optimizer, weights[1])


@program
def state_that_is_cleared():
    return descending(lambda optimizer, other: optimizer.state.clear())


@program
def parameter_that_joins():
    return descending(lambda optimizer, other: optimizer.param_groups[0]["params"].append(other))


@program
def rate_that_it_sets_and_restores():
    return descending(lambda *_: None, lambda group: group.update(lr=0.75 - group["lr"]))


def results(make, wrap):
    function, before = make()
    function, x, found = wrap(function), engine.tensor([1.0, 2.0]), []
    for call in range(CALLS):
        if before:
            before(call // 4)  # still for long enough that a trace is kept
        found.append(function(x).tolist())
    return found


@pytest.mark.parametrize("make", PROGRAMS)
def test_results_are_the_plain_functions(make, monkeypatch):
    monkeypatch.setenv("FACTOR", "0")
    plain = results(make, lambda function: function)
    assert len(set(map(tuple, plain))) > 1
    np.testing.assert_allclose(results(make, engine.jit), plain, rtol=1e-6)


def test_side_effects_happen_on_every_call_and_it_says_why():
    step, output = engine.jit(lambda x: print("step") or x + 1), io.StringIO()
    with pytest.warns(UserWarning, match="uses print"), contextlib.redirect_stdout(output):
        for _ in range(CALLS):
            step(engine.ones(1))
    assert output.getvalue() == "step\n" * CALLS


def test_changes_to_arguments_reach_the_caller():
    @engine.jit
    def step(batch, history):
        history["sums"].append(batch.pop("y") + batch["x"])

    history = collections.defaultdict(list)
    for n in range(3):
        batch = {"x": (x := engine.tensor(n)), "y": engine.tensor(10)}
        step(batch, history)
        assert list(batch) == ["x"]
        assert batch["x"] is x
    assert [x.item() for x in history["sums"]] == [10, 11, 12]


def test_a_tensor_argument_keeps_its_class_and_attributes():
    @engine.jit
    def step(x):
        x.is_seen = True
        return x * getattr(x, "factor", 1) + isinstance(x, nn.Parameter)

    given = [*(engine.ones(1) for _ in range(6)), nn.Parameter(engine.ones(1), False)]
    given[4].factor = 5
    assert [step(x).item() for x in given] == [1, 1, 1, 1, 5, 1, 2]
    assert all(x.is_seen for x in given)


def test_a_dict_whose_entries_are_its_attributes():
    batch = type("Batch", (dict,), {})(x=engine.ones(1))
    batch.__dict__ = batch
    assert engine.jit(lambda given: given.x * 2)(batch).item() == 2


def test_the_class_of_an_argument_is_watched():
    batch = dataclasses.make_dataclass("Batch", ["x"], namespace={"factor": 0})
    batch.__module__, step = __name__, engine.jit(lambda given: given.x * given.factor)
    for batch.factor in (1, 1, 1, 2):
        assert step(batch(engine.ones(1))).item() == batch.factor


def test_an_argument_is_refused_where_its_identity_matters():
    x = engine.ones(1)
    factors = {x: 2}
    for function in (lambda y: y * factors.get(y, 1), lambda y: y * (y is x)):
        step = engine.jit(function)
        step(x + 1), step(x + 1)
        with pytest.raises(engine.JitError, match="stand-in"):
            step(x)


def test_what_came_before_an_error_has_happened():
    total, kept = engine.zeros(1), []
    step = engine.jit(lambda: (kept.append(total.add_(1) * 2), {}["absent"]))
    for _ in range(3):
        with pytest.raises(KeyError):
            step()
    assert [x.item() for x in (total, *kept)] == [3, 2, 4, 6]


def test_a_refusal_cannot_be_caught_inside():
    def step(x):
        with contextlib.suppress(Exception):
            return x * x.item()
        return x

    with pytest.raises(engine.JitError, match="read it outside"):
        engine.jit(step)(engine.ones(1))


def test_a_mode_that_it_leaves_is_left_each_time():
    step = engine.jit(lambda: engine.set_grad_enabled(False) and None)
    for _ in range(4):
        with engine.enable_grad():
            step()
            assert not engine.is_grad_enabled()


def test_a_returned_object_is_new_each_time():
    step = engine.jit(lambda: {1})
    for _ in range(4):
        assert step().pop() == 1


def test_a_dtype_passes_through():
    cast = engine.jit(lambda x, dtype: (x.to(dtype), dtype))
    x, dtype = cast(engine.ones(1), engine.float16)
    assert x.dtype is dtype is engine.float16


def test_an_ordinary_step_is_replayed(device, traces):
    @dataclasses.dataclass
    class Config:
        width: int = 4
        verbose: bool = False
        step: int = 0

    class Block(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config, self.random = config, random.Random()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

        def forward(self, x):
            outputs = []
            for layer in self.layers:
                outputs.append(F.dropout(layer(x), 0.1) / math.sqrt(self.config.width))
            if self.config.verbose:
                print(x.shape)
            return sum(outputs) * np.sqrt(2).item() + engine.tensor([1.0] * 4, device=x.device)

    config, settings = Config(), {}
    model, scaler = Block(config).to(device), engine.amp.GradScaler(device)
    optimizer = optim.AdamW(model.parameters())

    @engine.jit
    def step(x):
        model.train()
        optimizer.zero_grad()
        weight = engine.runtime_scalar(lambda: settings["weight"], device=device)
        scaler.scale(weight * model(x).square().mean()).backward()
        scaler.step(optimizer), scaler.update()

    for config.step in range(CALLS):
        settings["weight"] = optimizer.param_groups[0]["lr"] = 1 / (config.step + 1)
        step(engine.ones(4, device=device))
    assert len(traces) == 2


def test_reflection_does_not_make_its_own_traces_count_as_state(traces):
    class Trainer:
        scale = 2

        def __init__(self):
            self.step = engine.jit(lambda x: x * getattr(self, "scale", 1))

    trainer = Trainer()
    assert [trainer.step(engine.tensor(n)).item() for n in range(CALLS)] == list(range(0, 20, 2))
    assert len(traces) == 2


def test_a_function_that_is_promised_pure_is_traced_once(traces):
    calls = []
    step = engine.jit(pure=True)(lambda x: calls.append(None) or x + 1)
    assert [step(engine.tensor(n)).item() for n in range(4)] == [1, 2, 3, 4]
    assert len(calls) == len(traces) == 1


def test_a_function_that_settles_is_replayed_again(traces):
    state = {"left": 10}

    @engine.jit
    def step(x):
        state["left"] = max(state["left"] - 1, 0)
        return x * state["left"]

    for _ in range(60):
        step(engine.ones(1))
    assert len(traces) < 40
