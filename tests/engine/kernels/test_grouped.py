"""The grouped product against a loop over PyTorch's products, on every target."""

import itertools

import pytest
import torch

import engine
import engine.nn.functional as F
from engine.nn import BlockFormat, QuantizedMatrix
from engine.runtime.device import Device
from tests.engine.emulation.fixtures import card  # noqa: F401
from tests.engine.oracle import sample, to_engine, to_torch

# ruff: noqa: F811 (tests take the imported fixture by its name)

slow = pytest.mark.exhaustive


def looped(x, weights, ends, bias=None):
    spans = itertools.pairwise([0, *ends.tolist()])
    parts = [
        x[a:b] @ weights[n] + (0 if bias is None else bias[n]) for n, (a, b) in enumerate(spans)
    ]
    return torch.cat([*parts, x.new_zeros(len(x) - ends[-1], weights.shape[2])])


def check(device, rng, dtype, counts, spare, depth, columns, as_linear=True, biased=False):
    """Sums of small integers are exact. The spare rows, which have no group, hold NaN."""
    ends, groups = torch.tensor(counts).cumsum(0).int(), len(counts)
    rows = sum(counts) + spare
    shapes = [(rows, depth), (groups, columns, depth) if as_linear else (groups, depth, columns)]
    shapes += [(groups, columns)] * biased + [(rows, columns)]
    *inputs, seed = (sample(rng, shape, torch.int64, -1, 1).to(dtype) for shape in shapes)
    inputs[0][sum(counts) :] = torch.nan

    def results(library, product, convert):
        x, weights, *bias = leaves = [convert(x).requires_grad_() for x in inputs]
        y = product(x, weights.mT if as_linear else weights, *bias)
        return [y.detach(), *library.autograd.grad(y, leaves, convert(seed))]

    def ours(x, weights, bias=None):
        return F.grouped_mm(x, weights, offs=to_engine(ends, device), bias=bias)

    with engine.profile(timed=True) as profile:
        engine.realize(*(found := results(engine, ours, lambda x: to_engine(x, device))))
    expected = results(torch, lambda x, w, *b: looped(x, w, ends, *b), lambda x: x.double().clone())
    for actual, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(to_torch(actual), exact.to(dtype), rtol=0, atol=0)
    return [record.name.split()[0] for record in profile.records]


UNEVEN = (0, 205, 1, 0, 37, 0), 9
CASES = [
    pytest.param(*UNEVEN, 72, 40, True, True, id="uneven"),
    pytest.param((1, 0, 0, 2, 0), 1, 64, 20, True, False, id="decoding"),
    pytest.param(*UNEVEN, 270, 141, False, False, id="odd", marks=slow),
    pytest.param((300, 0), 0, 19, 130, True, False, id="one group has all", marks=slow),
    pytest.param((0, 0, 0), 5, 8, 8, True, True, id="no group has any", marks=slow),
    pytest.param((3,), 0, 1, 1, True, False, id="sizes of one", marks=slow),
]
EVERY_CASE = pytest.mark.parametrize(
    ("counts", "spare", "depth", "columns", "linear", "bias"), CASES
)


@EVERY_CASE
def test_values_and_gradients(device, rng, counts, spare, depth, columns, linear, bias):
    check(device, rng, torch.float32, counts, spare, depth, columns, linear, bias)


@EVERY_CASE
def test_on_a_card(card, rng, counts, spare, depth, columns, linear, bias):
    names = check(card, rng, torch.bfloat16, counts, spare, depth, columns, linear, bias)
    assert sum("mma" in name or name == "gemv" for name in names) == 3


@slow
@EVERY_CASE
def test_on_opencl(opencl, rng, counts, spare, depth, columns, linear, bias):
    check(opencl, rng, torch.float16, counts, spare, depth, columns, linear, bias)


@slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(device, rng, dtype):
    check(device, rng, dtype, *UNEVEN, 72, 40)


def test_the_weights_are_never_copied_nor_their_gradient(device, rng):
    names = check(device, rng, torch.float32, (20, 0, 12), 0, 32, 48)
    assert sum(name.startswith("grouped") for name in names) == 3
    assert len(names) <= 5  # the others make the bounds


@slow
@pytest.mark.parametrize(
    "shapes",
    [((16, 8), (3, 8, 24)), ((3, 24, 8), (8, 16)), ((8, 16), (16, 24)), ((3, 8, 16), (3, 16, 8))],
)
def test_each_form_is_pytorchs_to_the_second_order(device, rng, shapes):
    inputs = [sample(rng, shape) for shape in shapes]
    offs = None if len(shapes[0]) == len(shapes[1]) == 3 else torch.tensor([4, 12, 16]).int()

    def results(library, convert):
        a, b = leaves = [convert(x).requires_grad_() for x in inputs]
        y = library.nn.functional.grouped_mm(a, b, offs=convert(offs))
        first = library.autograd.grad((y * y).sum(), leaves, create_graph=True)
        return y, *first, *library.autograd.grad(sum((x * x).sum() for x in first), leaves)

    expected = results(torch, lambda x: x if x is None else x.clone())
    for ours, theirs in zip(results(engine, lambda x: to_engine(x, device)), expected, strict=True):
        assert (to_torch(ours) - theirs).norm() < 1e-5 * theirs.norm()


def test_another_routing_takes_the_same_plan(device, rng, monkeypatch):
    x, weights = sample(rng, (32, 32)), sample(rng, (3, 48, 32)).mT
    ours = to_engine(x, device), to_engine(weights.mT, device).mT
    plans, run = set(), Device.run
    monkeypatch.setattr(Device, "run", lambda *given: plans.add(given[1]) or run(*given))
    for ends in torch.tensor([[20, 20, 32], [0, 0, 32], [5, 9, 11]]).int():
        y = F.grouped_mm(*ours, offs=to_engine(ends, device))
        torch.testing.assert_close(to_torch(y), looped(x, weights, ends), rtol=1e-4, atol=1e-4)
    assert len(plans) == 1


@slow
@pytest.mark.parametrize("split", [None, "parts", "columns"])
def test_parts_are_independent_and_devices_share_them_out(rng, split):
    inputs = [sample(rng, shape) for shape in ((2, 20, 16), (3, 24, 16), (3, 24))]
    ends, group = torch.tensor([[4, 4, 20], [0, 9, 15]]), ("cpu", "cpu:1")
    x, weights, bias = leaves = [x.clone().requires_grad_() for x in inputs]
    y = torch.stack([looped(x[n], weights.mT, ends[n], bias) for n in range(2)])
    expected = y, *torch.autograd.grad((y * y).sum(), leaves)

    dims = {None: (), "parts": (0, None, None, 0), "columns": (None, 1, 1, None)}[split]
    given = to_engine([*inputs, ends], "cpu")
    given = [x.shard(group, dim) for x, dim in zip(given, dims, strict=False)] or given
    x, weights, bias = leaves = [x.realize().detach().requires_grad_() for x in given[:3]]
    with engine.profile(timed=True) as profile:
        y = F.grouped_mm(x, weights.mT, offs=given[3], bias=bias)
        engine.realize(*(found := (y, *engine.autograd.grad((y * y).sum(), leaves))))
    for ours, theirs in zip(found, expected, strict=True):
        assert (to_torch(ours.to("cpu")) - theirs).norm() < 1e-5 * theirs.norm()
    flops = sum(x.flops for x in profile.records if x.name.startswith("grouped"))
    assert flops == 3 * 2 * x.numel() * 24  # on all devices together


def check_quantized(device, rng, counts, form, dtype=torch.float32):
    codes = sample(rng, (len(counts) * 48, 64), torch.uint8, 0, 15)
    scales = sample(rng, (len(codes), 2), torch.float16, 0.01, 0.1)
    matrix = QuantizedMatrix.from_codes(form, *to_engine([codes, scales], device))
    weights = to_torch(matrix.dequantize()).view(-1, 48, 64).mT
    ends = torch.tensor(counts).cumsum(0)
    x = sample(rng, (sum(counts) + 1, 64), dtype)
    ours, exact = to_engine(x, device).requires_grad_(), x.float().requires_grad_()
    with engine.profile(timed=True) as profile:
        y = matrix.grouped(ours, to_engine(ends, device)).realize()
    expected = looped(exact, weights, ends)
    found = y, *engine.autograd.grad((y * y).sum(), ours)
    wanted = expected, *torch.autograd.grad((expected * expected).sum(), exact)
    for a, b in zip(found, wanted, strict=True):
        assert (to_torch(a) - b).norm() < (1e-4 if dtype is torch.float32 else 1e-2) * b.norm()
    return [record.name.split()[0] for record in profile.records]


FORMS = [BlockFormat(4, zero=8), BlockFormat(4, levels=tuple(n * n / 9 - 4 for n in range(16)))]


@pytest.mark.parametrize("form", [FORMS[0], pytest.param(FORMS[1], marks=slow)])
@pytest.mark.parametrize("counts", [(0, 2, 1), pytest.param((0, 40, 9), marks=slow)])
def test_the_cpu_unpacks_no_whole_matrix(rng, form, counts):
    assert "unpack" not in check_quantized("cpu", rng, counts, form)


@slow
@pytest.mark.parametrize("counts", [(0, 2, 1), (0, 40, 9)])
def test_quantized_experts_on_a_card(card, rng, counts):
    names = check_quantized(card, rng, counts, FORMS[1], torch.bfloat16)
    assert ("unpack" in names) == (sum(counts) > 8 * len(counts))


def test_mistakes_are_named(device):
    x, weights = engine.ones(32, 32, device=device), engine.ones(3, 48, 32, device=device).mT
    for ends in ([4, 2, 8], [4, 8, 33], [-1, 8, 8]):
        offs = engine.tensor(ends, device=device)
        for given in (offs, offs.float().exp().log().round().int()):  # the host cannot see this
            with pytest.raises(IndexError, match="never falling"):
                F.grouped_mm(x, weights, offs=given).numpy()
    with pytest.raises(engine.ShapeError, match="each of the 3 groups"):
        F.grouped_mm(x, weights, offs=offs[:2])
    with pytest.raises(engine.ShapeError, match="no offs"):
        F.grouped_mm(x, weights)
    with pytest.raises(engine.ShapeError, match="expects integers"):
        F.grouped_mm(x, weights, offs=offs.float())
