"""Updates in place, long scatters, and activations that are computed again rather than kept."""

import pytest
import torch

import engine
import engine.nn.functional as F
from engine import nn
from engine.targets import registry
from engine.utils.checkpoint import checkpoint
from tests.engine.oracle import Case, agree_all, sample


@pytest.mark.usefixtures("cold")
def test_a_cache_is_updated_in_place_by_one_plan(device):
    cache = engine.zeros(2, 4096, 8, device=device).realize()

    @engine.jit
    def append(position, row):
        cache.index_copy_(1, position, row)
        return cache[:, :16].sum()

    for n in range(4):
        position, row = engine.tensor([n], device=device), engine.ones(2, 1, 8, device=device)
        before = cache.clone() if n == 1 else None
        with engine.profile(timed=True) as profile:
            assert append(position, row.realize()).item() == 16 * (n + 1)
        assert before is None or before.sum().item() == 16
    assert (profile.compiled, "map 2x4096x8" in [r.name for r in profile.records]) == (0, False)
    assert profile.peak_bytes < 4096


def test_a_scatter_that_reads_its_base_gets_a_copy(device):
    x, order = (
        engine.arange(5.0, device=device).realize(),
        engine.tensor([1, 2, 3, 4, 0]).to(device),
    )
    step = engine.jit(lambda: x.index_copy_(0, order, x).sum())
    step(), step()
    assert x.tolist() == [3, 4, 0, 1, 2]


def test_the_gradient_of_cross_entropy_takes_the_place_of_the_logits(device):
    x, w = (engine.randn(n, 16, device=device).bfloat16().realize() for n in (512, 4096))
    labels = engine.arange(512, device=device).realize()
    x.requires_grad_()
    with engine.profile() as profile:
        engine.jit(lambda: F.cross_entropy(F.linear(x, w), labels).backward())()
    assert profile.peak_bytes < 2 * 512 * 4096 * 2


def test_a_bias_gradient_is_not_put_off_until_its_update(rng):
    """That would keep each layer's gradient of the activations."""
    x, rate = engine.tensor(sample(rng, (4096, 64)).numpy()), engine.tensor(0.1)
    weight, biases = engine.eye(64), [engine.zeros(64, requires_grad=True) for _ in range(8)]
    engine.realize(x, rate, weight, *biases)

    def step():
        y = x
        for bias in biases:
            y = y @ weight + bias
        gradients = engine.autograd.grad(y.square().mean(), biases)
        size = rate.exp().sqrt()
        with engine.no_grad():
            for bias, gradient in zip(biases, gradients, strict=True):
                bias.sub_(size * gradient)

    with engine.profile() as profile:
        engine.jit(step)()
    assert profile.peak_bytes < 5 * x.numel() * 4


def test_a_norms_output_is_made_again_rather_than_kept(rng):
    def network(lib, x, w):
        for _ in range(8):
            x = lib.nn.functional.linear(lib.nn.functional.layer_norm(x, (256,)), w)
        return x.square().mean()

    x, w = sample(rng, (2048, 256)), sample(rng, (256, 256)) / 16
    with engine.profile() as profile:
        agree_all("cpu", [Case(network, (x, w), tolerance=1e-3)], jit=True)
    assert profile.peak_bytes < 15 * x.nbytes  # 16 activations would be kept


def check_long_scatters(device, rng):
    tokens, places = (
        sample(rng, (30, 50), torch.int64, 0, 40),
        sample(rng, (2, 300), torch.int64, 0, 8),
    )
    unique = torch.from_numpy(rng.permutation(400)[:300])
    cases = [
        Case(lambda lib, i, w: lib.nn.functional.embedding(i, w), (tokens, sample(rng, (45, 6)))),
        Case(lambda lib, i, x: x[i[0], :, i[1]], (places, sample(rng, (9, 3, 10)))),
        Case(
            lambda lib, i, x, y: x.index_copy(1, i, y),
            (unique, sample(rng, (2, 400)), sample(rng, (2, 300))),
            order=0,
        ),
    ]
    agree_all(device, cases)


def test_long_scatters(device, rng):
    check_long_scatters(device, rng)


def test_long_scatters_on_opencl(opencl, rng):
    check_long_scatters(opencl, rng)


def test_a_list_of_losses_holds_no_old_weights(device):
    w, losses, used = engine.ones(64, 64, device=device, requires_grad=True), [], []
    for _ in range(12):
        losses.append(loss := (w * w).mean())
        loss.backward()
        with engine.no_grad():
            w -= 1024 * w.grad
        w.grad = None
        used.append(registry.get(device).used_bytes)
    assert used[-1] - used[3] < 64 * 64 * 4
    assert [loss.item() for loss in losses[:3]] == [1, 0.25, 0.0625]
    with pytest.raises(engine.GradientError, match="retain_graph=True"):
        (losses[0] * 2).backward()


def test_a_running_total_that_nobody_reads_holds_few_batches(device):
    total, batch = engine.zeros((), device=device), torch.ones(10_000).numpy()
    with engine.profile() as profile:
        for _ in range(128):
            total += engine.tensor(batch, device=device).mean()
        assert total.item() == 128
    assert profile.peak_bytes < 20 * batch.nbytes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(32), nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.2))


@pytest.mark.parametrize("jit", [False, True])
def test_checkpointing_keeps_the_results_and_saves_memory(device, jit):
    def train(run):
        engine.manual_seed(0)
        blocks = nn.ModuleList(Block() for _ in range(8)).to(device)
        x = engine.randn(1024, 32, device=device)
        engine.realize(x, *blocks.parameters())

        def step():
            y = x
            for block in blocks:
                y = run(block, y)
            y.square().mean().backward()

        with engine.profile() as profile:
            (engine.jit(step) if jit else step)()
            engine.realize(*(results := [p.grad for p in blocks.parameters()]))
        return [*results, *blocks.buffers()], profile.peak_bytes

    (plain, kept), (again, saved) = train(lambda block, x: block(x)), train(checkpoint)
    assert all(engine.allclose(a, b, 1e-4, 1e-6) for a, b in zip(plain, again, strict=True))
    assert saved < 0.45 * kept


def test_checkpointing_inputs_that_depend_on_each_other_and_second_orders():
    x = engine.tensor([2.0], requires_grad=True)
    y = x * 3
    product, count = checkpoint(lambda a: (a * y * x, 7), x)
    (slope,) = engine.autograd.grad(product.sum(), x, create_graph=True)
    (curvature,) = engine.autograd.grad(slope.sum(), x, retain_graph=True)
    assert (count, slope.item(), curvature.item()) == (7, 36, 36)
    assert engine.autograd.grad(product.sum(), x)[0].item() == 36


def test_a_weight_is_not_packed_for_the_backward_pass_during_the_forward_one():
    weights = [engine.randn(384, 384).realize() for _ in range(24)]
    y = x = engine.randn(48, 384).realize().requires_grad_()
    for weight in weights:
        y = F.linear(y, weight).tanh()
    (gradient,) = engine.autograd.grad(y.sum(), [x])
    with engine.profile() as profile:
        gradient.realize()
    assert profile.peak_bytes < 10 * weights[0].nbytes


def test_dropout_keeps_its_mask_in_bytes():
    y = x = engine.randn(256, 256).realize().requires_grad_()
    weight = engine.randn(256, 256).realize()
    for _ in range(16):
        y = F.dropout(y @ weight)
    (gradient,) = engine.autograd.grad(y.square().sum(), [x])
    with engine.profile() as profile:
        gradient.realize()
    assert profile.peak_bytes < 12 * x.nbytes


def test_the_gradient_of_a_large_table_is_never_whole(device, rng):
    table = torch.tensor(rng.standard_normal((1 << 16, 64), "float32"))
    ids, seed = torch.tensor(rng.zipf(1.3, (3, 200)) % len(table)), table[:600].view(3, 200, 64)

    def update(lib, table, ids, seed):
        leaf = table.detach().requires_grad_()
        (gradient,) = lib.autograd.grad(lib.nn.functional.embedding(ids, leaf), leaf, seed)
        table.sub_(gradient / gradient.norm())

    engine.realize(*(ours := [engine.tensor(x.numpy(), device=device) for x in (table, ids, seed)]))
    with engine.profile() as profile:
        engine.jit(lambda *tensors: update(engine, *tensors))(*ours)
    update(torch, table, ids, seed.clone())
    torch.testing.assert_close(torch.tensor(ours[0].numpy()), table)
    assert profile.peak_bytes < table.nbytes / 8
