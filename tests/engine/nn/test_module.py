"""`Module` and the containers: the tree, its state, and what `jit` notices of it."""

import copy
import pickle

import pytest
import torch

import engine
from engine import nn
from engine.base.errors import OutOfRangeError, ShapeError
from tests.engine.nn.agreement import assert_close, pair, seeded


def tree(library):
    """The same model in either library, with a tied weight and a module that is used twice."""
    nn = library.nn
    model = nn.Module()
    model.scale = nn.Parameter(library.ones(3))
    model.register_buffer("steps", library.zeros((), dtype=library.int64))
    model.register_buffer("scratch", library.ones(2), persistent=False)
    model.register_parameter("absent", None)
    model.embedding, model.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
    model.head.weight = model.embedding.weight
    twice = nn.Linear(3, 3)
    model.blocks = nn.ModuleList([nn.Sequential(twice, nn.BatchNorm1d(3)), twice])
    model.extras = nn.ModuleDict({"drop": nn.Dropout(0.1)})
    model.offsets = nn.ParameterList([library.zeros(2), nn.Parameter(library.zeros(2))])
    model.named = nn.ParameterDict({"b": library.zeros(1), "a": nn.Parameter(library.zeros(2))})
    return model


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("named_parameters", {}),
        ("named_parameters", {"remove_duplicate": False, "prefix": "model"}),
        ("named_parameters", {"recurse": False}),
        ("named_buffers", {}),
        ("named_children", {}),
        ("named_modules", {}),
        ("named_modules", {"remove_duplicate": False}),
    ],
)
def test_members_have_pytorchs_names_and_order(method, settings):
    ours, theirs = (getattr(tree(library), method)(**settings) for library in (engine, torch))
    assert [name for name, _ in ours] == [name for name, _ in theirs]


def test_the_state_has_pytorchs_keys_and_aliases_the_model():
    model = tree(engine)
    state = model.state_dict()
    assert list(state) == list(tree(torch).state_dict())
    assert not any(tensor.requires_grad for tensor in state.values())
    state["scale"].mul_(2)
    assert model.scale.tolist() == [2, 2, 2]


def test_apply_visits_children_first():
    orders = [[], []]
    for library, order in zip((engine, torch), orders, strict=True):
        tree(library).apply(lambda module, order=order: order.append(type(module).__name__))
    assert orders[0] == orders[1]


def test_repr_reads_as_pytorchs():
    def build(nn):
        layers = nn.ModuleList([nn.ReLU(True), nn.Linear(2, 3), nn.Linear(2, 3)])
        return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.MaxPool2d(2), layers)

    assert repr(build(nn)) == repr(build(torch.nn))


def test_attributes():
    model = tree(engine)
    model.steps = engine.ones(())
    model.absent = nn.Parameter(engine.ones(1))
    model.plain = engine.ones(1)
    del model.scale
    assert list(model.state_dict())[:2] == ["absent", "steps"] and "plain" not in model.state_dict()
    assert model.get_parameter("blocks.0.0.bias") is model.get_submodule("blocks.1").bias
    assert model.get_buffer("steps") is model.steps and "head" in dir(model)
    with pytest.raises(TypeError, match="holds a Parameter"):
        model.absent = engine.ones(1)
    with pytest.raises(KeyError, match="already exists"):
        model.register_buffer("head", engine.ones(1))
    with pytest.raises(KeyError, match="without dots"):
        model.add_module("a.b", nn.ReLU())
    with pytest.raises(AttributeError, match="no attribute 'scale'"):
        model.get_parameter("scale")
    with pytest.raises(NotImplementedError, match="forward"):
        model()


def test_mistakes_in_a_subclass_are_named():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    class Misspelt(nn.Module):
        @property
        def size(self):
            return self.widht

    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        Forgetful()
    with pytest.raises(AttributeError, match="widht"):
        _ = Misspelt().size


def test_lists_and_dicts_of_modules():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.GELU()
    layers = nn.Sequential(a, b).append(c).insert(0, c)
    assert list(layers) == [c, a, b, c] and layers[-2] is b and list(layers[1:3]) == [a, b]
    assert layers.pop(1) is a and list(layers + layers[2:]) == [c, b, c, c]
    layers[0] = a
    assert [name for name, _ in layers.named_children()] == ["0", "1", "2"] and layers[0] is a
    assert list(layers[1:].append(a)) == [b, c, a]
    assert nn.Sequential({"first": a}).first is a
    with pytest.raises(OutOfRangeError, match="index 3"):
        layers[3]
    with pytest.raises(TypeError, match="holds a Module"):
        nn.Sequential([a, b])
    named = nn.ModuleDict([("a", a), ("b", b)])
    named["c"] = c
    del named["a"]
    assert list(named.items()) == [("b", b), ("c", c)] and "a" not in named and named.c is c


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_separate_and_stays_tied(duplicate):
    model = tree(engine)
    twin = duplicate(model).eval()
    nn.init.zeros_(twin.scale)
    assert twin.head.weight is twin.embedding.weight and isinstance(twin.scale, nn.Parameter)
    assert model.training and model.scale.tolist() == [1, 1, 1]
    twin.scale.sum().backward()
    assert model.scale.grad is None and twin.scale.grad.tolist() == [1, 1, 1]


def test_to_keeps_parameters_and_ties_and_leaves_integers(device):
    model = tree(engine)
    model.twin = nn.Module()
    model.twin.register_buffer("scratch", model.scratch)
    scale = model.scale
    scale.sum().backward()
    assert model.to(device, engine.bfloat16) is model and model.scale is scale and scale.is_leaf
    assert model.head.weight is model.embedding.weight and model.twin.scratch is model.scratch
    floats = [*model.parameters(), scale.grad, model.scratch]
    assert {tensor.dtype for tensor in floats} == {engine.bfloat16}
    assert model.steps.dtype is engine.int64
    assert {t.device for t in (*floats, model.steps)} == {engine.zeros(1, device=device).device}
    (scale * 2).sum().backward()
    assert scale.grad.tolist() == [3, 3, 3]
    assert model.to("cpu:1").float().scale.tolist() == [1, 1, 1] and str(scale.device) == "cpu:1"
    with pytest.raises(ShapeError, match="floating-point"):
        model.to(engine.int32)


def test_equal_parameters_get_their_own_gradients_and_a_tied_one_the_sum(device):
    start = engine.zeros(1, 1, device=device)
    first, second, third = (nn.Linear(1, 1, bias=False) for _ in range(3))
    first.weight, second.weight = nn.Parameter(start), nn.Parameter(start)
    third.weight = first.weight
    x = engine.ones(1, device=device)
    (first(x) + second(2 * x) + third(4 * x)).sum().backward()
    model = nn.Sequential(first, second, third)
    assert [p.grad.item() for p in model.parameters()] == [5, 2]
    model.zero_grad(set_to_none=False)
    assert first.weight.grad.item() == 0
    model.zero_grad()
    assert first.weight.grad is None and not model.requires_grad_(False)(x).requires_grad


def test_loading_copies_in_place_across_dtypes_and_devices(device):
    source, model = tree(engine).double(), tree(engine).to(device)
    weight = model.head.weight
    state = {key: value for key, value in source.state_dict().items() if key != "head.weight"}
    assert model.load_state_dict(state) == ([], [])
    assert model.head.weight is model.embedding.weight is weight
    assert weight.dtype is engine.float32 and weight.is_leaf and weight.requires_grad
    expected = source.head.weight.tolist()
    nn.init.zeros_(source.head.weight)
    assert weight.tolist() == expected
    model.load_state_dict(state, assign=True)
    assert weight.dtype is engine.float64 and weight.requires_grad


def test_loading_takes_no_second_copy_and_training_leaves_the_source_alone(device):
    model = nn.Linear(256, 256, bias=False, device=device)
    state = {"weight": engine.ones(256, 256, device=device).realize()}
    with engine.profile() as profile:
        model.load_state_dict(state)
        model.weight.realize()
    assert (profile.kernels, profile.peak_bytes) == (0, 0)
    engine.jit(lambda: model.weight.data.add_(1).sum())()
    assert (model.weight[0, 0].item(), state["weight"][0, 0].item()) == (2, 1)


def test_a_state_may_lack_the_count_of_batches():
    for library in (engine, torch):
        model = library.nn.Sequential(library.nn.BatchNorm2d(2))
        state = {key: value for key, value in model.state_dict().items() if "tracked" not in key}
        assert model.load_state_dict(state) == ([], [])


def test_a_state_that_does_not_fit_is_named_and_changes_nothing():
    model = tree(engine)
    state = {key: engine.zeros_like(value) for key, value in model.state_dict().items()}
    state["extra"] = state.pop("steps")
    with pytest.raises(ShapeError, match=r"Missing: steps\n  Unexpected: extra"):
        model.load_state_dict(state)
    with pytest.raises(ShapeError, match=r"offsets.1 has shape \[3\] rather than \[2\]"):
        model.load_state_dict(state | {"offsets.1": engine.zeros(3)}, strict=False)
    assert model.scale.tolist() == [1, 1, 1]
    assert model.load_state_dict(state, strict=False) == (["steps"], ["extra"])
    assert model.scale.tolist() == [0, 0, 0]


@pytest.mark.parametrize("jit", [False, True])
def test_hooks(device, jit):
    layer, x = nn.Identity(), engine.ones((), device=device)
    run = engine.jit(layer) if jit else layer
    assert run(x).item() == 1
    doubling = layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
    layer.register_forward_hook(lambda module, args, output: output + args[0])
    assert run(x).item() == 4
    with layer.register_forward_hook(
        lambda module, args, kwargs, output: output * 10, prepend=True, with_kwargs=True
    ):
        assert run(x).item() == 22
    doubling.remove()
    assert run(x).item() == 2


def test_jit_keeps_a_plan_for_each_mode(device, traces):
    model = nn.Sequential(nn.Sequential(nn.Dropout(1.0)))
    step, x = engine.jit(model), engine.ones((), device=device)
    results = []
    for training in (True, False, True, False):
        model.train(training)
        results.append(step(x).item())
    assert (results, len(traces)) == ([0, 1, 0, 1], 2)


def test_jit_sees_changed_settings_members_and_weights(device, traces):
    model = nn.Sequential(nn.Linear(1, 1, bias=False, device=device), nn.LeakyReLU(0.5))
    step, x = engine.jit(model), engine.full((1,), -1.0, device=device)

    def outcome():
        return step(x).item(), len(traces)

    for value in (2.0, 4.0):
        model.load_state_dict({"0.weight": engine.tensor([[value]])})
        model[1].negative_slope = 1 / 2
        assert outcome() == (-value / 2, 1)
    model[1].negative_slope = 0.25
    assert outcome() == (-1, 2)
    model[0].weight = nn.Parameter(engine.full((1, 1), 8.0, device=device))
    assert outcome() == (-2, 3)
    model.append(nn.ReLU())
    assert outcome() == (0, 4)
    del model[1:]
    assert outcome() == (-8, 5)


def test_jit_sees_members_that_it_reads_without_a_call(device):
    model = nn.Module()
    model.offsets = nn.ParameterList([engine.ones((), device=device)])
    listed, indexed = (
        engine.jit(lambda: sum(p.detach() for p in model.parameters())),
        engine.jit(lambda: model.offsets[-1].detach() + 0),
    )
    assert (listed().item(), indexed().item()) == (1, 1)
    model.offsets.append(engine.full((), 2.0, device=device))
    assert (listed().item(), indexed().item()) == (3, 2)


@pytest.mark.parametrize("jit", [False, True])
def test_a_small_network_trains_as_in_pytorch(device, jit):
    def build(nn):
        block = nn.Conv2d(3, 8, 3, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.GELU()
        return nn.Sequential(*block, nn.Flatten(), nn.Linear(32, 5))

    def trainer(library, model):
        def step(x, labels):
            model.zero_grad()
            loss = library.nn.functional.cross_entropy(model(x), labels, label_smoothing=0.1)
            loss.backward()
            library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with library.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
            return loss.detach()

        return step

    torch.manual_seed(0)
    ours, theirs = build(nn).to(device), build(torch.nn)
    ours.load_state_dict({k: engine.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    step, reference = trainer(engine, ours), trainer(torch, theirs.double())
    step = engine.jit(step) if jit else step
    for number, batch in enumerate([6, 6, 3, 6]):
        x = pair(seeded(number).standard_normal((batch, 3, 7, 7)), device)
        labels = pair(seeded(number).integers(0, 5, batch), device)
        assert_close(step(x[0], labels[0]), reference(x[1], labels[1]))
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value, what=key)


def test_layers_that_save_load_and_convert_in_their_own_ways():
    def observed(library):
        class Counting(library.nn.Linear):
            def get_extra_state(self):
                return {"calls": self.calls}

            def set_extra_state(self, state):
                self.calls = state["calls"]

            def _apply(self, fn):
                self.table = fn(self.table)
                return super()._apply(fn)

        class Renamed(library.nn.Linear):
            def state_dict(self, *, destination, prefix, keep_vars):
                super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
                destination[prefix + "shift"] = destination.pop(prefix + "bias")

            def _load_from_state_dict(self, state, prefix, *rest):
                state[prefix + "bias"] = state.pop(prefix + "shift") + 1
                super()._load_from_state_dict(state, prefix, *rest)
                self.total = self.bias.sum().item()

        model = library.nn.Sequential(Counting(2, 2), Renamed(2, 2), library.nn.Linear(2, 2))
        model[0].calls, model[0].table = 5, library.ones(1)
        saved = {**model.double().state_dict(), "1.shift": library.ones(2), "1.odd": None}
        model[0].calls = 0
        del saved["1.weight"], saved["2.bias"]
        with pytest.raises(RuntimeError, match=r"1\.odd"):
            model.load_state_dict(saved)
        keys = model.load_state_dict(saved, strict=False)
        return [*saved], *keys, model[0].calls, model[0].table.itemsize, model[1].total

    assert observed(engine) == observed(torch)


def test_a_subclass_may_use_the_private_names_that_it_does_in_pytorch():
    class Own(nn.PReLU):
        def __setstate__(self, state):
            super().__setstate__(state)
            self._hooks = self._state = self._get = self._convert = [1]

    model = copy.deepcopy(Own()).double()
    model.load_state_dict(model.state_dict())
    assert model(-model.get_parameter("weight")).item() == -0.0625
