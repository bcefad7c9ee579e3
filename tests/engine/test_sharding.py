"""Tensors and modules on several devices, against PyTorch on one."""

import copy
import gc
import pickle

import pytest
import torch

import engine
import engine.nn.functional as F
from engine import distributed, nn
from engine.runtime.device import Span
from engine.runtime.group.link import Links, LocalLink
from engine.targets import registry
from tests.engine.oracle import sample, to_engine, to_torch


def several(device, count):
    kind, _, index = device.partition(":")
    return [f"cpu:{n}" if kind == "cpu" else f"{kind}:{index}.{n}" for n in range(count)]


def close(found, expected, tolerance=2e-5):
    scale = max(float(expected.detach().float().abs().max()), 1) if expected.numel() else 1
    torch.testing.assert_close(to_torch(found), expected.detach(), atol=tolerance * scale, rtol=0)


def agree(devices, function, *operands, jit=False):
    """Each operand is a tensor and the dimension to split. Checks values and gradients."""
    theirs = [x.clone().requires_grad_(x.is_floating_point()) for x, _ in operands]
    ours = [to_engine(x).shard(devices, dim) for x, dim in operands]

    def run(lib, inputs):
        results = function(lib, *inputs)
        results = list(results) if isinstance(results, tuple) else [results]
        loss = sum(y.sin().sum() for y in results if y.is_floating_point())
        return [*results, *lib.autograd.grad(loss, [x for x in inputs if x.requires_grad])]

    def sharded(*inputs):
        return [y.detach() for y in run(engine, inputs)]

    ours = [x.requires_grad_(x.is_floating_point()) for x in ours]
    engine.realize(*(found := (engine.jit(sharded) if jit else sharded)(*ours)))
    for y, expected in zip(found, run(torch, theirs), strict=True):
        close(y, expected)


def reductions(lib, x):
    return x.mean(), x.sum(0), x.amax(1), x.var(0), x.argmax(0), x.softmax(0), (x > 0).any(0)


def movement(lib, x):
    views = x.T.reshape(-1), x.reshape(-1), x[1:, ::2], x.flip(0), x[None].expand(2, -1, -1)
    return *views, lib.cat([x, x * 2]), x.cumsum(0), x.sort(1).values


@pytest.mark.parametrize(("rows", "count", "dim"), [(10, 3, 0), (2, 4, 0), (5, 2, 1)])
@pytest.mark.parametrize("function", [reductions, movement])
def test_any_split_gives_one_devices_results(rng, device, function, rows, count, dim):
    agree(several(device, count), function, (sample(rng, (rows, 6)), dim), jit=count == 3)


@pytest.mark.parametrize(("left", "right"), [(0, None), (None, 1), (1, 0), (0, 1), (0, 0)])
def test_products(rng, device, left, right):
    operands = (sample(rng, (7, 10)), left), (sample(rng, (10, 5)), right)
    agree(several(device, 2), lambda lib, a, b: a @ b, *operands)


@pytest.mark.parametrize(("table", "index"), [(None, 0), (0, None), (0, 0), (1, None)])
def test_indexing(rng, device, table, index):
    def function(lib, weights, tokens):
        rows = lib.nn.functional.embedding(tokens, weights)
        return rows, weights.index_add(0, tokens[:, 0], rows[:, 1])

    tokens = torch.from_numpy(rng.integers(0, 7, (5, 3)))
    agree(several(device, 2), function, (sample(rng, (7, 4)), table), (tokens, index))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_attention(rng, device, dim):
    def function(lib, *operands):
        attend = lib.nn.functional.scaled_dot_product_attention
        return attend(*operands, is_causal=True, enable_gqa=True)

    operands = [(sample(rng, (3, heads, 5, 8), low=-1, high=1), dim) for heads in (4, 2, 2)]
    agree(several(device, 2), function, *operands)


def mesh(device, rows=2, width=2):
    return distributed.mesh(several(device, rows * width), width)


def merging(lib, x):
    """Both axes come to split one dimension."""
    return (x.reshape(-1) * 2).reshape(x.shape).sum(1), x.reshape(-1).amax(), x.reshape(-1) + 1


def test_a_mesh_splits_two_dimensions(rng, device):
    agree(mesh(device), merging, (sample(rng, (3, 5)), (0, 1)), jit=True)


@pytest.mark.parametrize(
    ("shape", "dims"), [((5, 6), (0, 1)), ((1, 2), (1, 0)), ((4, 6), (None, 0))]
)
@pytest.mark.parametrize("function", [reductions, movement, merging])
@pytest.mark.exhaustive
def test_any_split_on_a_mesh(rng, device, function, shape, dims):
    shape = (2, 2) if function is reductions and shape[0] == 1 else shape  # for the variance
    agree(mesh(device, 2, 3), function, (sample(rng, shape), dims))


@pytest.mark.parametrize("left", [(0, 1), (1, 0), (0, None)])
@pytest.mark.parametrize("right", [(0, 1), (1, 0), (None, 0)])
@pytest.mark.exhaustive
def test_products_and_indexing_on_a_mesh(rng, device, left, right):
    def function(lib, a, b, index):
        return a @ b, b[index], b[index, index % 5]

    operands = (sample(rng, (7, 10)), left), (sample(rng, (10, 5)), right)
    agree(mesh(device), function, *operands, (torch.from_numpy(rng.integers(0, 10, 6)), 0))


def test_an_unreduced_total_is_exchanged_only_when_it_is_used():
    devices = several("cpu", 2)
    x = engine.ones(4, 6).shard(devices, 0).realize()
    weight = engine.ones(6).shard(devices).realize().requires_grad_()
    total = distributed.unreduced_zeros_like(weight).realize()
    add = engine.jit(lambda: total.add_(engine.autograd.grad((x * weight).sum(), weight)[0] / 2))
    with engine.profile() as profile:
        for _ in range(3):
            add()
    assert not profile.sent_bytes
    assert [part.tolist() for part in total.shards()] == [[3] * 6] * 2
    assert total.tolist() == (total + 0).tolist() == [6] * 6


def test_random_numbers_do_not_depend_on_the_devices(device):
    def noisy(x):
        engine.manual_seed(3)
        return F.dropout(x, 0.5) + engine.randn_like(x)

    x = engine.ones(1001, 64, device=device)
    expected, parts = noisy(x).numpy(), x.shard(several(device, 2), 0).realize()
    with engine.profile() as profile:
        found = noisy(parts).realize()
    assert (found.numpy() == expected).all()
    assert not profile.sent_bytes


def test_each_device_holds_only_its_part(device):
    devices = several(device, 5)[1:]
    gc.collect()
    before = [engine.memory_allocated(name) for name in (device, *devices)]
    x = engine.arange(10 * 4096.0, device=device).view(10, -1).realize().shard(devices, 0).realize()
    held = [engine.memory_allocated(name) for name in (device, *devices)]
    assert held[0] == before[0]
    assert [new - old for new, old in zip(held, before, strict=True)][1:] == [
        rows * 4096 * 4 for rows in (3, 3, 2, 2)
    ]
    parts = x.shards()
    assert [(str(part.device), len(part)) for part in parts] == list(
        zip(devices, (3, 3, 2, 2), strict=True)
    )
    assert parts[2][0, 0].item() == 6 * 4096


@pytest.mark.parametrize("count", [2, 3, 4])
def test_an_all_reduce_sends_what_a_ring_must(count):
    x = engine.ones(count, 1200).shard(several("cpu", count), 0).realize()
    with engine.profile() as profile:
        total = x.sum(0).realize()
    assert list(profile.sent_bytes.values()) == [2 * (count - 1) * total.nbytes // count] * count
    assert all(part.eq(count).all() for part in total.shards())


def network(lib):
    layers = lib.nn
    return layers.Sequential(
        *(layers.Conv2d(3, 8, 3, padding=1), layers.BatchNorm2d(8), layers.ReLU()),
        *(layers.MaxPool2d(2), layers.Flatten(), layers.Linear(72, 300), layers.GELU()),
        layers.Linear(300, 10),
    )


def train_beside_torch(rng, devices, strategy, rows, timed=True):
    torch.manual_seed(0)
    theirs, ours = network(torch), network(engine).shard(devices, strategy)
    ours.load_state_dict({name: to_engine(x) for name, x in theirs.state_dict().items()})

    def step(lib, model, x, y):
        model.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        lib.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with lib.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        return loss.detach()

    jitted, profiles = engine.jit(lambda x, y: step(engine, ours, x, y)), []
    for _ in range(3):
        x, y = sample(rng, (rows, 3, 6, 6)), torch.from_numpy(rng.integers(0, 10, rows))
        with engine.profile(timed=timed) as profile:
            loss = jitted(to_engine(x).shard(devices, 0), to_engine(y).shard(devices, 0))
        close(loss, step(torch, theirs, x, y))
        profiles.append(profile)
    for name, expected in theirs.state_dict().items():
        close(ours.state_dict()[name], expected)
    assert profiles[-1].compiled == 0
    return ours, profiles[-1]


@pytest.mark.parametrize(("strategy", "count", "rows"), [("data", 3, 10), ("fsdp", 4, 3)])
def test_training_with_the_whole_batchs_statistics(rng, device, strategy, count, rows):
    model, profile = train_beside_torch(rng, several(device, count), strategy, rows)
    for tensor in (model[5].weight, model[5].weight.grad, engine.zeros_like(model[5].weight)):
        assert len(tensor.shards()[0]) == (75 if strategy == "fsdp" else 300)
    gathers = [record for record in profile.records if record.name == "all_gather"]
    assert strategy == "fsdp" or len(gathers) // count <= 6  # 8 gradients and 5 sums, in buckets


def test_fsdp_gathers_one_layer_ahead_and_no_more():
    devices = several("cpu", 4)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
    engine.realize(*model.shard(devices, "fsdp").parameters())
    x = engine.ones(8, 256).shard(devices, 0).requires_grad_()
    (gradient,) = engine.autograd.grad(model(x).square().sum(), [x])
    with engine.profile(timed=True) as profile:
        gradient.realize()
    assert profile.peak_bytes < 4 * model[0].weight.nbytes
    own = [record for record in profile.records if record.device == "cpu"]
    order = "".join("g" if x.name == "all_gather" else "p" * (x.flops > 1e5) for x in own)
    assert order == "g" + "gp" * 31 + "p"


def test_a_small_weight_does_not_keep_the_next_matrix_from_being_gathered_ahead():
    layers = (x for _ in range(3) for x in (nn.Linear(256, 256, bias=False), nn.RMSNorm(256)))
    model = nn.Sequential(*layers).shard(devices := several("cpu", 2), "fsdp")
    engine.realize(*model.parameters(), x := engine.ones(8, 256).shard(devices, 0))
    with engine.profile(timed=True) as profile, engine.no_grad():
        model(x).realize()
    own = [record for record in profile.records if record.device == "cpu"]
    order = "".join("g" * (x.name == "all_gather") + "p" * (x.flops > 1e5) for x in own)
    assert order == "gggpggpgp"


@pytest.mark.parametrize("count", [4, 32], ids=["ring", "a link that adds"])
def test_fsdp_keeps_no_whole_gradient_until_the_update(monkeypatch, count):
    monkeypatch.setattr("engine.passes.sharding.localization.BUCKET_BYTES", 1)
    devices = distributed.dry_devices("cpu", count)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
    model.shard(devices, "fsdp")

    def clipped_gradients(x):
        gradients = engine.autograd.grad(model(x).square().sum(), list(model.parameters()))
        norm = nn.utils.get_total_norm(gradients)
        return [each / norm for each in gradients]

    needs = engine.jit(clipped_gradients).estimate(engine.ones(count, 256).shard(devices, 0))
    assert needs.workspace_bytes < (16 / count + 4) * model[0].weight.nbytes


class Pair(nn.Module):
    """Three matrices in one, split by heads of 4, and then a layer that joins the heads."""

    def __init__(self):
        super().__init__()
        self.three, self.join = nn.Linear(8, 3 * 12), nn.Linear(12, 8)

    def tensor_cuts(self):
        heads = nn.Cut(0, unit=4, runs=3)
        return [
            (self.three.weight, heads),
            (self.three.bias, heads),
            (self.join.weight, nn.Cut(1, 4)),
        ]

    def forward(self, x):
        a, b, c = self.three(x).unflatten(1, (3, 3, 4)).unbind(1)
        return self.join(((a * b).softmax(2) * c).flatten(1))


def test_the_tensor_strategy_exchanges_only_the_layers_result(device):
    model, x, devices = Pair().to(device), engine.randn(6, 8, device=device), several(device, 2)
    expected = to_torch(model(x))
    found = model.shard(devices, "tensor")(x.shard(devices))
    with engine.profile() as profile:
        close(found, expected)
    assert list(profile.sent_bytes.values()) == [found.nbytes] * 2
    assert [len(part) for part in model.three.weight.shards()] == [24, 12]


class LateLink(LocalLink):
    """Like NCCL, it adds by itself and returns at once. It does the work as late as it may."""

    sums, overlaps = frozenset({engine.float32}), True

    def start(self, exchange, operands, results):
        self.started = getattr(self, "started", 0) + 1
        return exchange, operands, results, self.started

    def wait(self, ticket):
        exchange, operands, results, number = ticket
        self.overlapped = getattr(self, "overlapped", 0) + (number < self.started)
        if exchange.kind in ("shift", "all_gather"):
            super().start(exchange, operands, results)
            return
        for operand, result in zip(operands, results, strict=True):
            nbytes = self.count * operand.nbytes
            every = Span(self.device.allocate(nbytes), 0, nbytes)
            super().start(exchange._replace(kind="all_gather"), [operand], [every])
            terms = self.device.download(every.memory, (self.count, operand.nbytes // 4), "float32")
            total = terms.sum(0).reshape(-1, result.nbytes // 4)
            self.device.write(result.memory, total[self.rank % len(total)].copy(), result.offset)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_a_link_that_adds_by_itself_while_kernels_run(rng, monkeypatch, strategy):
    monkeypatch.setattr("engine.passes.sharding.localization.BUCKET_BYTES", 1)
    devices, ring = ["cpu:7", "cpu:8"], []
    ring += (LateLink(registry.get(name), rank, 2, ring) for rank, name in enumerate(devices))
    monkeypatch.setattr(registry.group(",".join(devices)), "links", [Links([x]) for x in ring])
    train_beside_torch(rng, devices, strategy, 6)
    assert ring[0].overlapped


def test_a_failure_on_one_device_ends_the_run_on_all(monkeypatch):
    devices = several("cpu", 3)
    x = engine.ones(3, 5).shard(devices, 0).realize()
    with monkeypatch.context() as patch:
        patch.setattr(registry.get("cpu:1"), "copy", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            x.sum(0).realize()
    assert x.sum(0).tolist() == [3] * 5
    index = engine.tensor([0, 1, 9]).shard(devices, 0)
    with pytest.raises(IndexError, match="9 is out of range"):
        engine.ones(5).shard(devices)[index].numpy()
    with pytest.raises(engine.OutOfMemoryError, match="cannot allocate"):
        (engine.ones(1 << 50).shard(devices, 0) * x.sum()).realize()
    assert x.sum().item() == 15


def test_shards_join_and_move(tmp_path):
    devices = several("cpu", 3)
    rows = engine.distributed.own_rows(4, devices)
    x = engine.distributed.from_shards([engine.tensor(list(own)) for own in rows], devices, 4)
    engine.save({"x": x}, tmp_path / "x.safetensors")
    moved = x.cpu(), x.shard(devices[:2], 0), x.shard(["cpu"]), x.shard(x.device)
    for y in (*moved, engine.load(tmp_path / "x.safetensors")["x"]):
        assert y.tolist() == [0, 1, 2, 3]
    x[1:3] = 7
    for y in (x, copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert [part.tolist() for part in y.shards()] == [[0, 7], [7], [3]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.shard(["cpu", "cpu:1"]) + x, "shard both over the same devices"),
        (lambda x: x.shard(["cpu", "cpu:1"]) + x.shard(["cpu:1", "cpu"]), "shard both"),
        (lambda x: x.shard(["cpu", "cpu:0"]), "a device twice"),
        (lambda x: x.shard([]), "at least one"),
        (lambda x: x.shard("cpu"), "a list of devices"),
        (lambda x: x.shard(["cuda:98", "cuda:99"]), "no cuda:98|NVIDIA"),
        (lambda x: x.shard(["cpu@0", "cpu@1"]), "mpirun -n 2"),
        (lambda x: x.shard(["cpu", "cpu:1"], 2), "dimension"),
        (lambda x: nn.Linear(2, 2).shard(["cpu", "cpu:1"], "tensor"), "does not say how"),
        (lambda x: x.shard(mesh("cpu"), (0, 0)), "a dimension of its own"),
        (lambda x: distributed.mesh(several("cpu", 4), 3), "no rows of 3"),
        (lambda x: nn.Linear(2, 2).shard(["cpu", "cpu:1"], "zero"), "data, fsdp, tensor"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(engine.EngineError, match=message):
        misuse(engine.tensor([1.0, 2.0]))


def test_sharding_on_opencl(rng, opencl):
    operands = (sample(rng, (5, 7)), 1), (sample(rng, (7, 3)), 0)
    agree(several(opencl, 2), lambda lib, a, b: a @ b, *operands, jit=True)
