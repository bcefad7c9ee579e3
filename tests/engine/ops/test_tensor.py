"""The tensor as a Python object."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import engine
from engine import nn


def test_attributes(device):
    x = engine.zeros(2, 3, dtype=engine.float16, device=device)
    assert (x.shape, x.size(), x.size(-1), x.ndim, x.numel(), len(x)) == (
        (2, 3),
        (2, 3),
        3,
        2,
        6,
        2,
    )
    assert (x.shape[1:].numel(), x.nbytes, x.element_size()) == (3, 12, 2)
    assert repr(x.shape) == "engine.Size([2, 3])"
    assert x.device == engine.device(device)
    assert str(x.device) == device
    assert x.is_cuda == device.startswith("cuda")


def test_devices_as_objects():
    assert engine.device("cuda", 1) == engine.device("cuda:1") == engine.device(1)
    assert repr(engine.device("cuda:1")) == "device(type='cuda', index=1)"
    assert (engine.device("cpu").type, engine.device("cpu").index) == ("cpu", None)
    assert engine.cuda.is_available() == ("cuda:0" in engine.devices())


def test_python_numbers_and_containers(device):
    x = engine.tensor([2, 5], device=device)
    assert (int(x[0]), float(x[1]), bool(x[0]), "abcdef"[x[1]]) == (2, 5.0, True, "f")
    assert [part.item() for part in x] == np.asarray(x).tolist() == [2, 5]
    assert f"{x[0] / 3:.2f} {x[1]}" == "0.67 5"
    assert len({x, x, x.clone()}) == 2
    assert (np.array([1, 2]) * x).tolist() == [2, 10]
    with pytest.raises(engine.ShapeError, match="one element"):
        bool(x)


def test_repr():
    x = engine.tensor([[1.0, 2.5], [3.0, 4.0]], device="cpu", requires_grad=True)
    assert repr(x) == "tensor([[1.0, 2.5],\n        [3.0, 4.0]], requires_grad=True)"
    assert repr(x[0].int()) == "tensor([1, 2], dtype=engine.int32)"
    assert repr(x.detach()[:0].to("cpu:1")) == "tensor([], size=(0, 2), device='cpu:1')"
    assert engine.jit(repr)(x.detach()) == "tensor(<traced>, size=(2, 2))"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deep_copies_keep_type_dtype_and_sharing(duplicate, device):
    original = nn.Parameter(engine.tensor([1.5, 2.0], dtype=engine.bfloat16, device=device))
    original.note = "kept"
    twin, again = duplicate([original, original])
    original.data.zero_()
    assert twin is again
    assert (type(twin), twin.dtype, twin.device) == (nn.Parameter, engine.bfloat16, original.device)
    assert (twin.tolist(), twin.requires_grad, twin.note) == ([1.5, 2], True, "kept")


def test_a_shallow_copy_is_an_alias():
    x = engine.zeros(2)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1]


def test_the_old_constructor():
    assert engine.Tensor([1, 2]).tolist() == [1.0, 2.0]
    assert (engine.Tensor(2, 3).shape, engine.Tensor().shape) == ((2, 3), (0,))


def test_data_writes_to_a_leaf_and_leaves_it_one(device):
    x = engine.ones(2, device=device, requires_grad=True)
    x.data.mul_(3)
    x.data -= 1
    x.detach()[0] = 5
    (x * x).sum().backward()
    assert (x.is_leaf, x.tolist(), x.grad.tolist()) == (True, [5, 2], [10, 4])
    with pytest.raises(engine.GradientError, match="no_grad"):
        x += 1


@pytest.mark.parametrize("jit", [False, True])
def test_assigning_data_leaves_the_aliases_their_value(jit, device):
    weight = nn.Parameter(engine.ones(2, device=device))

    def swapped(average):
        kept = weight.data
        weight.data = average
        result = weight.detach() * 2
        weight.data = kept
        return result

    run = engine.jit(swapped) if jit else swapped
    for value in (3.0, 4.0):
        assert run(engine.full((2,), value, device=device)).tolist() == [2 * value] * 2
        assert weight.tolist() == [1, 1]
    alias = weight.detach()
    weight.data -= 1
    weight.data.add_(5)
    weight.data = engine.zeros(3, device=device)
    assert alias.tolist() == [5, 5]


@pytest.mark.parametrize("use", ["keeps it", "writes it", "writes its source", "returns an alias"])
def test_jit_refuses_borrowed_data_where_a_copy_would_differ(use):
    weight = nn.Parameter(engine.ones(2))

    @engine.jit
    def swapped(average):
        kept, weight.data = weight.data, average
        alias = weight.detach() if use == "returns an alias" else None
        if use.startswith("writes"):
            (weight.data if use == "writes it" else average).add_(1)
        if use != "keeps it":
            weight.data = kept
        return alias

    with pytest.raises(engine.JitError, match="use copy_"):
        swapped(average := engine.zeros(2))
    assert (weight.tolist(), average.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    "operation",
    [
        engine.clone,
        lambda x: x.sum(0, keepdim=True),
        lambda x: x**1,
        lambda x: engine.cat([x]),
        lambda x: engine.zeros(1).copy_(x),
    ],
)
def test_an_operation_that_changes_nothing_still_makes_a_new_tensor(operation):
    x = engine.ones(1, requires_grad=True)
    y = operation(x)
    assert not y.is_leaf
    y.mul_(2).backward()
    assert (x.item(), x.grad.item()) == (1, 2)
    with engine.no_grad():
        assert not operation(x).requires_grad


@pytest.mark.parametrize("name", ["relu", "sigmoid", "rsqrt", "softmax", "cumprod", "std", "max"])
def test_graphs_need_no_cycle_collector(name):
    x = engine.ones(3, requires_grad=True)
    gc.disable()
    try:
        y = x * 2
        reference = weakref.ref(y._node)
        y = getattr(y, name)(*[0] * (name in ("softmax", "cumprod", "max")))
        del y
        assert reference() is None
    finally:
        gc.enable()


def test_realize_computes_once_and_synchronize_computes_writes(device):
    x, y = engine.arange(4, device=device) * 2, engine.zeros(3, device=device)
    assert x.realize() is x
    y += 1
    engine.synchronize(device)
    engine.empty_cache(device)
    with engine.profile() as profile:
        assert (x.tolist(), y.tolist()) == ([0, 2, 4, 6], [1, 1, 1])
    assert profile.kernels == 0
    assert engine.jit(lambda x: (x + 1).realize())(x).tolist() == [1, 3, 5, 7]


@pytest.mark.usefixtures("cold")
def test_a_runtime_scalar_is_read_on_each_call(device):
    settings = {"scale": 2.0}
    scaled = engine.jit(lambda x: x * engine.runtime_scalar(lambda: settings["scale"]))
    x = engine.ones(2, device=device)
    assert scaled(x).tolist() == [2, 2]
    settings["scale"] = 3.0
    with engine.profile() as profile:
        assert scaled(x).tolist() == [3, 3]
    assert profile.compiled == 0


def test_all_lists_every_public_name():
    assert len(set(engine.__all__)) == len(engine.__all__)
    public = {k for k, v in vars(engine).items() if k[0] != "_" and not isinstance(v, type(engine))}
    assert public <= set(engine.__all__) <= set(vars(engine))
