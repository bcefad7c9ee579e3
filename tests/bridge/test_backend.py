"""A model compiled for the engine does what it does in PyTorch."""

import importlib.metadata
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import engine
import zoo_torch
from engine.frontend.repeats import forget_plans
from engine.passes import pieces
from engine.passes.plans import uncollected


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def compiled(function, **options):
    return torch.compile(function, backend=zoo_torch.backend, **options)


def writing(m, x):
    m.count += 1
    y = m.first(x.mul_(2))
    y[:, 0] = m.count
    return y.relu_() + x


def without_gradients(m, x):
    with torch.no_grad():
        target = m.second(x)
    with torch.inference_mode():
        shift = m.second(x)
    return m.first(x) * target + shift


def constrained(m, x):
    with torch.no_grad():
        m.first.weight.mul_(0.5)
    return m.first(x)


def on_the_side(m, x):
    steps = torch.arange(4.0) * torch.tensor(2.0)
    y = m.first(x) + steps.to(x.device).add_(1)
    torch._dynamo.graph_break()
    return y * sum(steps.tolist()) * steps.is_cpu


def broken(m, x):
    y = m.first(x).t()
    view = y[1:]
    torch._dynamo.graph_break()
    view.mul_(2)
    return m.second(y.t().view(-1, 4)) if y.sum() > 0 else y


@pytest.mark.parametrize(
    "function",
    [
        writing,
        without_gradients,
        constrained,
        broken,
        on_the_side,
        lambda m, x: m.first(x).mT.H.mH,
        lambda m, x: checkpoint(m.first, x, use_reentrant=False),
    ],
)
def test_a_function(function, agree):
    agree(Function(function), torch.randn(3, 4), torch.randn(4, 3).t())
    assert zoo_torch.left_to_pytorch() == ["Tensor.mul_"] * (function is broken)


def test_running_statistics_and_channels_last(agree, home):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    x = torch.randn(2, 3, 6, 6, device=home).contiguous(memory_format=torch.channels_last)
    agree(model, x, x + 1)
    assert compiled(model)(x).stride() == model(x).stride()


def test_autocast(agree):
    def call(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x)

    def function(m, x):
        with torch.autocast(x.device.type, enabled=False):
            y = m.first(x)
        return m.second(y)

    agree(Function(function), torch.randn(3, 4), call=call, tolerance=0.03)
    assert not zoo_torch.left_to_pytorch()


def test_an_operation_that_the_engine_lacks_runs_in_pytorch_and_is_named_once(agree, caplog):
    model = Function(lambda m, x: m.second(torch.special.zeta(2 + x.abs(), 1.0) * m.first(x)))
    with caplog.at_level(logging.WARNING):
        agree(model, torch.randn(3, 4), torch.randn(5, 4))
    assert zoo_torch.left_to_pytorch() == ["special_zeta"]
    assert caplog.text.count("runs in PyTorch") == 1


@pytest.mark.exhaustive
def test_lengths_that_vary_soon_compile_nothing(agree, cold):
    forget_plans()
    model = Function(lambda m, x: (m.first(x) @ x.t()).softmax(-1) @ x / len(x) ** 0.5)
    agree(model, *(torch.randn(length, 4) for length in range(17, 27)), dynamic=True)
    with engine.profile() as profile:
        agree(model, torch.randn(29, 4), dynamic=True)
    assert (profile.compiled, profile.kernels > 0) == (0, True)


def test_dropout_follows_the_seed_and_its_gradient_uses_its_mask(home):
    dropout, x = compiled(nn.Dropout(0.5)), torch.ones(64, device=home, requires_grad=True)
    results = [torch.manual_seed(seed) and dropout(x) for seed in (1, 1, 2)]
    assert results[0].equal(results[1]) and not results[0].equal(results[2])
    for _ in range(2):  # The second runs the forward pass again.
        assert torch.autograd.grad(results[0].sum(), x, retain_graph=True)[0].equal(results[0])


def test_an_output_with_no_gradient_gives_its_weights_none():
    model = Function(lambda m, x: (m.first(x), m.second(x)))
    compiled(model)(torch.ones(4))[0].sum().backward()
    assert (model.first.bias.grad.tolist(), model.second.bias.grad) == ([1] * 4, None)


def test_a_loss_in_pieces_does_not_wait_for_its_gradient(agree, monkeypatch, cold):
    monkeypatch.setitem(pieces.LIMITS, False, pieces.Limits(4096, 4, 4))
    model = Function(lambda m, x: nn.functional.cross_entropy(m.first(x), m.count))
    model.count = torch.arange(32)
    model.first = nn.Linear(4, 64)
    agree(model, torch.randn(32, 4))


def test_a_copy_of_a_slice_is_no_alias():
    x = torch.ones(2, 4)
    assert compiled(lambda x: x.contiguous().add_(1))(x[:, :2]).sum() == x.sum() == 8


def test_a_row_that_a_tensor_picks():
    pick, x = compiled(lambda x, i: x[i]), torch.eye(2)
    assert [pick(x, torch.tensor(n)).tolist() for n in (1, 0)] == [[0, 1], [1, 0]]


def test_a_hook_sees_the_uses_before_it(agree):
    def function(m, x):
        earlier = (y := m.first(x)) * 5
        y.register_hook(lambda gradient: gradient * 2)
        return y + earlier

    agree(Function(function), torch.randn(3, 4))


def test_an_input_that_no_gradient_reads_may_change():
    x = torch.ones(2, requires_grad=True)
    y = compiled(lambda h: (h + 1) * 3)(h := x * 2)
    h.add_(y).sum().backward(retain_graph=True)
    assert x.grad.tolist() == [8, 8]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_checkpoint_around_it_frees_the_workspace():
    function, x = compiled(lambda x: x.exp().t()), torch.eye(2, 3).t().requires_grad_()
    y = checkpoint(function, x, use_reentrant=False)
    assert y.grad_fn.held.call is None
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        y = y + function(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x.exp())


def test_a_result_is_freed_with_no_collection():
    function = compiled(torch.exp)
    with uncollected():
        result = weakref.ref(function(torch.ones(2, requires_grad=True)))
        assert result() is None


def test_a_float_that_varies_leaves_nothing_to_pytorch():
    scaled = compiled(lambda x, factor: x * factor)
    assert [scaled(torch.ones(()), x).item() for x in (1.5, 2.5, 3.5)] == [1.5, 2.5, 3.5]
    assert not zoo_torch.left_to_pytorch()


def test_a_transform_runs_in_pytorch():
    gradient = compiled(torch.vmap(torch.func.grad(lambda x: x * x)))
    assert gradient(torch.arange(2.0)).tolist() == [0, 2]
    assert "torch.func" in zoo_torch.left_to_pytorch()


@pytest.mark.parametrize(
    "layer",
    [
        nn.Softmax(1),
        nn.LogSoftmax(1),
        nn.Upsample(scale_factor=2),
        nn.CrossEntropyLoss(),
        nn.L1Loss(),
    ],
)
def test_the_arguments_that_layers_pass(layer):
    given = torch.rand(1 + ("Loss" in str(layer)), 1, 2, 2).unbind()
    torch.testing.assert_close(compiled(lambda *x: layer(*x))(*given), layer(*given))
    assert not zoo_torch.left_to_pytorch()


@pytest.mark.exhaustive
def test_a_gradient_that_is_jitted_itself(agree):
    agree(Function(lambda m, x: torch.linalg.solve(m.first.weight, x)), torch.randn(4, 2))
    assert not zoo_torch.left_to_pytorch()


@pytest.mark.exhaustive
def test_pytorchs_own_attention_layer(agree):
    agree(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.randn(2, 4, 8))
    assert not zoo_torch.left_to_pytorch()


def test_a_bad_label_is_an_error_before_it_gives_a_gradient(home):
    x = torch.ones(1, 3, device=home, requires_grad=True)
    with pytest.raises(IndexError):
        compiled(nn.functional.cross_entropy)(x, torch.tensor([3], device=home)).backward()
    assert x.grad is None


def test_a_gradient_penalty_is_refused():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="second-order"):
        torch.autograd.grad(compiled(lambda x: (x * x).sum())(x), x, create_graph=True)


def test_faults_are_errors():
    with pytest.raises(IndexError):
        compiled(nn.Embedding(3, 2))(torch.tensor([3]))
    y = compiled(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))(torch.ones(2, 4))
    with torch.no_grad():
        model[1].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_option_picks_another_device(agree, opencl):
    with engine.profile(timed=True) as profile:
        agree(Function(writing), torch.randn(3, 4), options={"device": opencl})
    assert {record.device for record in profile.records} == {opencl}


def test_pytorch_finds_it_by_name():
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="zoo")
    assert entry.load() is zoo_torch.backend
