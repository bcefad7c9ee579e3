"""How many kernels and bytes a computation takes, and that it compiles once."""

import cProfile
import gc
import weakref

import numpy as np
import pytest
import torch

import engine
import engine.nn.functional as F
from engine import nn
from engine.base.opcodes import Op
from engine.graph.node import Node
from engine.kernels.gemm.template import Product
from engine.targets import registry
from tests.engine.baselines import OPTIONS, TARGETS
from tests.engine.oracle import agree, sample


def randn(*shape, device="cpu", **options):
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    return engine.tensor(values, device=device, **options)


def names(function, *inputs):
    """The first word of each kernel's name."""
    with engine.profile(timed=True) as profile:
        engine.jit(function)(*inputs)
    return [record.name.split()[0] for record in profile.records]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sin() * 2 + x).relu(),
        lambda x: x.T.flip(0)[::2, 3:].reshape(-1) + 1,
        lambda x: (x.exp(), x.cos()),
        lambda x: (x * x).sum(1).sqrt(),
        lambda x: (x.sum(1), x.amax(1)),
        lambda x: x.softmax(1),
        lambda x: F.layer_norm(x, (96,)),
    ],
    ids=["chain", "movement", "outputs", "neighbours", "reductions", "softmax", "norm"],
)
def test_one_kernel(device, function):
    assert len(names(function, randn(64, 96, device=device))) == 1


def test_a_reshape_of_a_result_is_free(device):
    x = randn(6, 4, device=device)
    with engine.profile() as profile:
        x.reshape(3, 8).realize()
    assert (profile.kernels, profile.peak_bytes) == (0, 0)


def test_bias_and_activation_join_the_product():
    x, w, b = randn(64, 96), randn(48, 96), randn(48)
    assert names(lambda *args: F.gelu(F.linear(*args)), x, w, b) == ["gemm"]


def test_activations_stay_channels_last_between_convolutions():
    def network(x, w):
        for _ in range(3):
            x = F.conv2d(x, w, padding=1).relu()
        return x.mean((2, 3))

    kernels = names(network, randn(12, 16, 9, 9), randn(16, 16, 3, 3))
    assert kernels == ["map", "map", *["convolution"] * 3, "reduce"]


def test_an_optimizer_step_is_one_kernel_in_place(device):
    w, m, v, g = (randn(300, 400 + n, device=device)[:, :400].clone().realize() for n in range(4))

    @engine.jit
    def step():
        m.lerp_(g, 0.1)
        v.mul_(0.99).addcmul_(g, g, value=0.01)
        w.sub_(m / (v.abs().sqrt() + 1e-8), alpha=1e-3)

    step()
    with engine.profile() as profile:
        step()
    assert profile.kernels == 1
    assert profile.peak_bytes < 4096


def test_an_update_that_reads_other_elements_is_not_done_in_place(device):
    x = engine.arange(40.0, device=device).reshape(5, 8).realize()
    step = engine.jit(lambda: x.copy_(x.flip(1) + x.sum(1, keepdim=True)).sum())
    expected = np.arange(40.0).reshape(5, 8)
    for _ in range(2):
        step()
        expected = expected[:, ::-1] + expected.sum(1, keepdims=True)
    assert np.array_equal(x.numpy(), expected)


@pytest.mark.usefixtures("cold")
def test_identical_layers_share_their_kernels():
    def train(layers):
        blocks = (nn.Sequential(nn.Linear(43, 43), nn.LayerNorm(43), nn.GELU()) for _ in layers)
        model, x = nn.Sequential(*blocks), randn(29, 43)
        engine.realize(*model.parameters())
        with engine.profile() as profile:
            engine.jit(lambda: model(x).sum().backward())()
        return profile

    few, many = train(range(2)), train(range(24))
    assert many.kernels > 6 * few.kernels
    assert many.compiled == 0


@pytest.mark.usefixtures("cold")
def test_random_draws_of_one_shape_share_their_kernel(device):
    with engine.profile() as profile:
        engine.realize(*(draws := [engine.rand(7, 601, device=device) for _ in range(12)]))
    assert profile.compiled == 1
    assert len({draw[0, 0].item() for draw in draws}) == 12


@pytest.mark.usefixtures("cold")
def test_changing_numbers_and_slices_stop_compiling(device):
    data = np.arange(60, dtype=np.float32).reshape(20, 3)
    x, out = engine.tensor(data, device=device), engine.zeros(20, 3, device=device).realize()
    for step in range(12):
        with engine.profile() as profile:
            out[step : step + 4] = x[step + 1 : step + 5] * (0.5 + step)
            got = out.numpy()
        assert np.array_equal(got[step : step + 4], data[step + 1 : step + 5] * (0.5 + step))
        assert step < 3 or profile.compiled == 0


def chain(x, length):
    y = x
    for _ in range(length):
        y = y + x
    y.sum().backward()
    return y


@pytest.mark.exhaustive
def test_a_chain_of_20000_additions_runs_and_differentiates_under_jit():
    x = engine.ones(3, requires_grad=True)
    assert engine.jit(chain)(x, 20_000).tolist() == x.grad.tolist() == [20_001] * 3


@pytest.mark.usefixtures("cold")
def test_compiling_a_chain_takes_linear_work():
    def calls(length):
        x, counter = engine.ones(3, requires_grad=True), cProfile.Profile()
        counter.runcall(lambda: engine.realize(chain(x, length), x.grad))
        return sum(entry.callcount for entry in counter.getstats())

    calls(10)  # imports
    assert calls(3000) < 4.4 * calls(750)


@pytest.mark.parametrize("target", ["avx2", "avx512_bf16", "neon"])
@pytest.mark.parametrize("size", [127, 257, 509, 1031])
def test_prime_sizes_waste_little_of_a_tile(target, size):
    a = Node(Op.INPUT, (), 0, (size, size), engine.bfloat16, "cpu")
    sizes = dict.fromkeys("mnk", size)
    product = Product(a, ("m", "k"), a, ("k", "n"), sizes, (), ("m",), ("n",), ("k",))
    template = OPTIONS[target].backend.templates(product, TARGETS[target])[0]
    tile, blocks = template.tile, template.blocks
    assert size * size > 0.85 * blocks.tiles * tile.height * blocks.panels * tile.width


def test_a_long_chain_of_views():
    x = y = randn(4, 6)
    for _ in range(1500):
        y = y.flip(0).T
    assert np.array_equal(y.numpy(), np.rot90(x.numpy(), 1500))


@pytest.mark.parametrize(
    "diamond", [lambda x: x.sin() + x.cos(), lambda x: (x.roll(1) + x.flip(0)) / 2]
)
@pytest.mark.exhaustive
def test_a_chain_of_diamonds_does_linear_work(diamond):
    def flops(length):
        x = randn(64)
        for _ in range(length):
            x = diamond(x)
        with engine.profile(timed=True) as profile:
            x.realize()
        return sum(record.flops for record in profile.records)

    assert flops(60) <= 2.5 * flops(30)


def test_no_contraction_runs_twice():
    def function(a, b):
        y = a @ b
        return y.T.sum(1), (y * 2).relu() @ b, (a @ b)[::2] + 1

    assert names(function, randn(40, 40), randn(40, 40) + 1).count("gemm") == 2


def test_a_convolution_and_an_embedding_need_no_large_copies(device):
    x = randn(8, 32, 40, 40, device=device, requires_grad=True)
    w = randn(32, 32, 5, 5, device=device, requires_grad=True)
    table = randn(5000, 8, device=device, requires_grad=True)
    tokens = engine.arange(4000, device=device).realize()
    with engine.profile() as convolution:
        engine.jit(lambda: F.conv2d(x, w, padding=2).square().sum().backward())()
    with engine.profile() as embedding:
        engine.jit(lambda: F.embedding(tokens, table).square().sum().backward())()
    assert convolution.peak_bytes < 12 * x.numel() * 4  # im2col alone would take 25
    assert embedding.peak_bytes < 4 * table.numel() * 4  # one-hot rows would take 500


def test_constants_that_compare_equal_stay_distinct(device):
    x = engine.ones(2, device=device).realize()
    assert engine.stack([1 / (x * 0.0), 1 / (x * -0.0)])[:, 0].tolist() == [np.inf, -np.inf]
    assert [(1 / (x * zero))[0].item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    flags = engine.zeros(2, dtype=engine.bool, device=device)
    assert ((flags + True).dtype, (flags + 1).dtype) == (engine.bool, engine.int64)


def test_equal_results_each_get_their_value(device):
    x = engine.tensor([1.0, 2.0, 3.0], device=device)
    engine.realize(*(results := [x.flip(0), x.flip(0), x * 1, x + 1, x + 1]))
    assert [y.tolist() for y in results] == [[3, 2, 1], [3, 2, 1], [1, 2, 3], [2, 3, 4], [2, 3, 4]]


def test_a_bad_label_is_reported_even_where_its_use_folds_away(device):
    with pytest.raises(IndexError, match="9"):
        F.nll_loss(engine.zeros(2, 4, device=device), engine.tensor([0, 9], device=device)).item()


def test_nan_and_infinity_survive_simplification(device):
    x = torch.tensor([np.nan, np.inf, -np.inf, -0.0, 1.0])
    agree(device, lambda lib, x: (x * 0, x - x, x / x, 1 / (x + 0), x == x, x.sum()), x, order=0)


def test_results_do_not_depend_on_fusion(device, rng):
    for dtype in (torch.float32, torch.bfloat16):
        a, b = (engine.tensor(sample(rng, (999,)).numpy(), device=device) for _ in range(2))
        a, b = (x.to(getattr(engine, str(dtype)[6:])).realize() for x in (a, b))
        assert engine.equal((a * b + a).exp(), ((a * b).realize() + a).realize().exp())


@pytest.mark.exhaustive
def test_a_tensor_of_more_than_2_to_the_31_elements(device):
    count = 2**31 + 5
    x = (engine.arange(count, device=device) >> 29).to(engine.uint8).realize()
    assert x[-7:].tolist() == [3, 3, 4, 4, 4, 4, 4]
    assert x.sum().item() == 2**29 * 6 + 4 * 5
    del x
    engine.empty_cache()


@pytest.mark.parametrize("jit", [False, True])
def test_memory_is_flat_without_the_cycle_collector(device, jit):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(device)
    x = randn(4, 8, device=device)

    def step():
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        with engine.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        return loss

    run, seen = engine.jit(step) if jit else step, []
    gc.collect()
    gc.disable()
    try:
        for number in range(1000 if jit else 200):
            run()  # nothing is read, so the engine must compute by itself
            if number % 50 == 49:
                # The list of new tensors is emptied only after some thousands.
                objects = sum(type(each) is not weakref.ref for each in gc.get_objects())
                seen.append((registry.get(device).used_bytes, objects))
    finally:
        gc.enable()
    assert seen[-1][0] == seen[1][0]
    assert seen[-1][1] < seen[1][1] + 100


def test_an_activations_mask_comes_from_the_input_that_the_norms_gradient_loads(rng):
    x, first, second = (engine.randn(*x, requires_grad=True) for x in ((2048, 64), *[(64, 64)] * 2))
    engine.realize(x, first, second)

    def gradient(x):
        y = engine.nn.functional.batch_norm(x @ first, None, None, training=True).relu()
        return engine.autograd.grad((y @ second).square().sum(), x)[0]

    with engine.profile(timed=True) as profile:
        engine.jit(gradient)(x)
    moved = [record.bytes // x.nbytes for record in profile.records if "map" in record.name]
    assert max(moved) == 3  # the norm's input, and the gradients on both of its sides
