"""Ways of writing that training scripts share, each run here and in PyTorch."""

import gc

import numpy as np
import pytest
import torch

import engine
from engine import nn

VALUES = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)


def old_constructors(torch):
    x = torch.autograd.Variable(torch.FloatTensor(VALUES[0]), requires_grad=True)
    made = [torch.LongTensor([1, 2]), x.data.new(2, 1).zero_(), x.type(torch.IntTensor)]
    kinds = [[isinstance(y, kind) for y in made] for kind in (torch.LongTensor, torch.FloatTensor)]
    return [*made, torch.tensor(kinds), torch.tensor(x.requires_grad)]


def distributions(torch):
    first, second = (torch.tensor(x) for x in VALUES)
    kinds, results = torch.distributions, []
    for p, q, value in [
        (kinds.Normal(first, second.exp()), kinds.Normal(0, 2), second),
        (kinds.Categorical(first.relu() + 0.1), kinds.Categorical(logits=second), first.argmax(1)),
        (kinds.Bernoulli(logits=first), kinds.Bernoulli(second.sigmoid()), (second > 0).float()),
    ]:
        results += [p.log_prob(value), p.entropy(), kinds.kl_divergence(p, q)]
        results.append(torch.tensor(p.sample((5,)).shape))
    return results


def own_optimizer(torch):
    class Signs(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state.update(count=0, total=torch.zeros_like(p))
                    state["count"] += 1
                    p.add_(state["total"].add_(p.grad.sign()), alpha=-group["lr"] / state["count"])

    weight = torch.tensor(VALUES[0], requires_grad=True)
    optimizer = Signs([weight])
    for _ in range(2):
        weight.square().sum().backward()
        optimizer.step()
        saved, optimizer = optimizer.state_dict(), Signs([weight])
        optimizer.load_state_dict(saved)
    return [weight]


def loss_scaling(torch):
    weight = torch.tensor(VALUES[0], requires_grad=True)
    optimizer, scaler = (
        torch.optim.SGD([weight], 0.1),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )

    def step(factor):
        scaler.scale((weight.square() * factor).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step, scales = engine.jit(step) if torch is engine else step, []
    for factor in (1.0, np.inf, 1.0, 1.0, 1.0):
        step(torch.tensor(factor))
        scales.append(scaler.get_scale())
    scaler.load_state_dict(scaler.state_dict())
    return [weight, torch.tensor([*scales, *scaler.state_dict().values()])]


@pytest.mark.parametrize("idiom", [old_constructors, distributions, own_optimizer, loss_scaling])
def test_gives_pytorchs_results(idiom):
    ours, theirs = idiom(engine), idiom(torch)
    engine.realize(*ours)
    for actual, expected in zip(ours, theirs, strict=True):
        actual, expected = actual.detach().numpy(), expected.detach().numpy()
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_samples_have_their_distributions():
    engine.manual_seed(0)
    kinds, chances = engine.distributions, engine.tensor([[0.2, 0.8], [0.9, 0.1]])
    normal = kinds.Normal(1.0, 2.0).sample((4000,)).numpy()
    np.testing.assert_allclose([normal.mean(), normal.std()], [1, 2], atol=0.1)
    for kind in (kinds.Categorical(chances), kinds.Bernoulli(chances[:, 1])):
        np.testing.assert_allclose(kind.sample((4000,)).numpy().mean(0), [0.8, 0.1], atol=0.03)


def test_an_orthogonal_start():
    weight = nn.init.orthogonal_(engine.empty(6, 2, 2), gain=2).numpy().reshape(6, 4)
    np.testing.assert_allclose(weight.T @ weight, 4 * np.eye(4), atol=1e-5)


@pytest.mark.parametrize("training", [False, True])
def test_a_carried_state_costs_the_same_work_and_memory_at_every_step(training):
    layer, x, state, costs = nn.RNN(2, 2), engine.ones(1, 1, 2), None, []
    optimizer = engine.optim.SGD(layer.parameters())
    for _ in range(6):
        with engine.profile() as profile, engine.set_grad_enabled(training):
            output, state = layer(x, state)
            loss, state = output.sum(), state.detach()
            if training:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            loss.item()
        gc.collect()
        costs.append((profile.kernels, engine.memory_allocated()))
    assert costs[3] == costs[5]


def test_clipping_a_deep_graphs_gradients_runs_the_backward_pass_once():
    weights = [engine.ones(2, requires_grad=True) for _ in range(3)]
    x = (weights[0] * weights[1] * weights[2]).cumsum(0)
    for _ in range(2100):
        x = x.view(2, 1) if x.ndim == 1 else x.view(2)
    with engine.profile(timed=True) as profile:
        x.square().sum().backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        engine.realize(*(weight.grad for weight in weights))
    assert sum(record.name.startswith("scan") for record in profile.records) == 2


def test_checkpoints_as_scripts_write_them(tmp_path):
    engine.save({"accuracy": np.float32(0.5), "epoch": np.int64(3)}, path := tmp_path / "last.pt")
    assert engine.load(path, map_location=lambda x, _: x) == {"accuracy": 0.5, "epoch": 3}
    with pytest.raises(TypeError, match=r"solver is a SGD; save its state_dict\(\)"):
        engine.save({"solver": engine.optim.SGD(nn.Linear(1, 1).parameters())}, path)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight, self.head.bias.requires_grad = self.embedding.weight, False
        self.layers = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 8)] * 2).eval()
        self.register_buffer("scale", engine.tensor(2.0), persistent=False)


def test_a_whole_model_is_saved_and_loading_imports_nothing(tmp_path):
    engine.save(model := Tied(), path := tmp_path / "model.pt")
    loaded = engine.load(path)
    assert type(loaded) is Tied and repr(loaded) == repr(model) and loaded.scale == 2
    assert loaded.head.weight is loaded.embedding.weight and loaded.layers[0] is loaded.layers[1]
    assert loaded.training and not (loaded.layers[0].training or loaded.head.bias.requires_grad)
    assert loaded.layers[0].activation is model.layers[0].activation
    for name, value in model.state_dict().items():
        assert loaded.state_dict()[name].equal(value)
    path.write_bytes(path.read_bytes().replace(b".Tied", b".Died"))
    with pytest.raises(engine.EngineError, match="Died, and loading runs no code"):
        engine.load(path)


def test_a_file_cannot_have_a_module_called(tmp_path):
    calls = []

    class Spy(nn.Module):
        def forward(self):
            calls.append(self)
            return []

    (table := nn.Module()).__dict__["items"] = Spy()
    (model := nn.Module()).__dict__["_parameterz"] = table
    engine.save(model, path := tmp_path / "model.pt")
    path.write_bytes(path.read_bytes().replace(b"_parameterz", b"_parameters"))
    with pytest.raises(engine.EngineError, match="damaged"):
        engine.load(path)
    assert not calls


def test_lazy_layers_take_their_sizes_from_a_call_or_a_state():
    def made():
        return nn.Sequential(
            nn.LazyConv2d(4, 3, groups=2), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2)
        )

    model, other, x = made(), made(), engine.randn(2, 6, 4, 4)
    optimizer = engine.optim.Adam(parameters := list(model.parameters()))
    model(x).sum().backward()
    optimizer.step()
    assert [tuple(p.grad.shape) for p in parameters[::2]] == [(4, 3, 3, 3), (4,), (2, 16)]
    other.load_state_dict(model.state_dict())
    assert type(other[3]) is nn.Linear and other[3].in_features == 16
    assert other(x).equal(model(x))


def test_switches_are_accepted_and_missing_names_explained():
    engine.set_float32_matmul_precision("high")
    assert engine.backends.cuda.matmul.allow_tf32
    engine.backends.cuda.matmul.allow_tf32 = False
    assert engine.get_float32_matmul_precision() == "highest"
    assert not engine.backends.mps.is_available()
    assert engine.accelerator.is_available() == engine.cuda.is_available()
    model = nn.ReLU()
    assert engine.compile(model, mode="max-autotune") is model
    with engine.cuda.amp.autocast():
        assert engine.is_autocast_enabled("cuda")
    with pytest.raises(AttributeError, match=r"Module\.shard"):
        nn.SyncBatchNorm(model)
    with pytest.raises(AttributeError, match=r"porting\.md"):
        engine.optim.LBFGS(model.parameters())
