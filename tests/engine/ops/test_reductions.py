"""Reductions, statistics, scans and sorting, against PyTorch."""

import math

import pytest
import torch

import engine
from tests.engine.oracle import DTYPES, Case, agree, agree_all, random_shape, sample

OVER_DIMS = ["sum", "mean", "amax", "amin", "var", "std", "logsumexp", "nansum", "nanmean"]
OVER_DIM = ["prod", "max", "min", "argmax", "argmin", "median", "any", "all"]
ALONG_DIM = ["softmax", "log_softmax", "cumsum", "cumprod", "cummax", "cummin", "sort", "argsort"]


def named(name, *args, **options):
    return lambda lib, x: getattr(x, name)(*args, **options)


@pytest.mark.parametrize("name", OVER_DIMS + OVER_DIM)
def test_reductions(name, device, rng):
    x = sample(rng, random_shape(rng, 3, least=2), low=-1.5, high=1.5)
    dim = int(rng.integers(-3, 3))
    dims = (0, -1) if name in OVER_DIMS else (dim + 1) % 3
    cases = [Case(named(name, dim), (x,), order=2), Case(named(name, dims, keepdim=True), (x,))]
    if name != "logsumexp":
        cases.append(Case(named(name), (x[0],)))
    agree_all(device, cases)


@pytest.mark.parametrize("name", ALONG_DIM)
def test_along_a_dimension(name, device, rng):
    x = sample(rng, random_shape(rng, 3, least=2), low=-1.5, high=1.5)
    cases = [Case(named(name, dim=-1), (x,), order=2), Case(named(name, dim=0), (x,))]
    agree_all(device, cases)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_each_dtype(dtype, device, rng):
    names = ["sum", "prod", "amax", "min", "any", "all", "cumsum", "cummax", "count_nonzero"]
    if dtype.is_floating_point:
        names += ["mean", "std", "logsumexp", "softmax", "log_softmax", "norm", "cumprod"]
    x = sample(rng, (3, 7), dtype, -2, 2)
    cases = [Case(named(name, dim=1), (x,), order=0, label=name) for name in names]
    agree_all(device, [*cases, Case(named("sort", stable=True), (x,), order=0)])


def test_16_bit_gradients(device, rng):
    x = sample(rng, (5, 37), torch.bfloat16)
    names = ["sum", "mean", "var", "softmax", "log_softmax", "logsumexp", "cumsum"]
    agree_all(device, [Case(named(name, dim=1), (x,), label=name) for name in names])


def test_long_rows(device, rng):
    x = sample(rng, (2, 5003))
    names = ["sum", "max", "var", "softmax", "cumsum", "cummax"]
    cases = [Case(named(name, dim=1), (x,), order=0, label=name) for name in names]
    agree_all(device, [*cases, Case(named("sort", stable=True), (x,), order=0)])


def test_ties(device):
    x = torch.tensor([[1.0, 3.0, 3.0, 1.0], [2.0, 2.0, 2.0, 2.0]])
    functions = [
        named(name, dim=1) for name in ("amax", "max", "min", "argmax", "cummax", "cummin")
    ]
    functions += [named("max"), named("median"), named("sort", stable=True, descending=True)]
    agree_all(device, [Case(function, (x,)) for function in functions])


def test_nan(device):
    x = torch.tensor([[1.0, math.nan, 3.0, 0.0], [2.0, -math.inf, math.inf, 5.0]])
    names = ["amax", "max", "min", "argmin", "cummax", "sort", "median", "nansum", "logsumexp"]
    functions = [named(name, dim=1) for name in names]
    functions += [named("topk", k, largest=largest) for k in (1, 2) for largest in (True, False)]
    agree_all(device, [Case(f, (x,), order=0) for f in [*functions, named("quantile", 0.5)]])


def test_products_with_zeros(device):
    x = torch.tensor([[2.0, 0.0, 3.0, 4.0], [0.0, 2.0, 0.0, 5.0], [1.0, 2.0, 3.0, 0.0]])
    agree(device, lambda lib, x: (x.prod(1), x.cumprod(1)), x)


def test_0d(device):
    names = [name for name in OVER_DIMS + OVER_DIM + ALONG_DIM if name not in ("var", "std")]
    x = torch.tensor(1.5)
    agree_all(device, [Case(named(name, dim=-1), (x,), label=name) for name in names])


def test_empty(device):
    x = torch.zeros(3, 0)
    names = ["sum", "mean", "prod", "any", "all", "logsumexp", "norm", *ALONG_DIM]
    cases = [Case(named(name, dim=d), (x,), label=name) for name in names for d in (0, 1)]
    cases += [Case(named(name, dim=0), (x,), label=name) for name in ("amax", "max", "median")]
    agree_all(device, cases)


OPTIONS = {
    "dtype": lambda lib, x: (x.sum(dtype=lib.float64), x.long().mean(1, dtype=lib.float32)),
    "spellings": lambda lib, x: (x.sum(axis=1, keepdims=True), x.max(other=-x), x.to(float)),
    "correction": lambda lib, x: (x.var(1, False), x.std(correction=2), x.var(False)),
    "with mean": lambda lib, x: (lib.var_mean(x, 0), lib.std_mean(x, 1, keepdim=True)),
    "extremes": lambda lib, x: (lib.aminmax(x.detach()), lib.max(x, -x), x.argmax(keepdim=True)),
    "norm": lambda lib, x: (x.norm(), x.norm(1, 0), x.norm(3, 1, True), x.norm(math.inf)),
    "rare norms": lambda lib, x: (x.norm(0), x.norm(0.5), x.norm(-math.inf, 1), x.norm(-1)),
    "norm of zeros": lambda lib, x: ((x * 0).norm(), (x * 0).norm(3)),
    "distances": lambda lib, x: (x.dist(x.flip(0), 1), lib.cdist(x, x[:2] + 1)),
    "topk": lambda lib, x: (x.topk(3), x.topk(1, 0), x.topk(2, largest=False), x.topk(0)),
    "kthvalue": lambda lib, x: (x.kthvalue(2), x.kthvalue(5, 0, keepdim=True)),
    "quantile": lambda lib, x: (x.quantile(0.3), x.quantile(x.new_tensor([0.1, 0.75]), 1, True)),
    "interpolation": lambda lib, x: [
        x.quantile(0.45, 1, interpolation=way) for way in ("lower", "higher", "midpoint", "nearest")
    ],
    "diff": lambda lib, x: (x.diff(), x.diff(2, 0), x.diff(prepend=x[:, :1]), (x > 0).diff()),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, device, rng):
    agree(device, OPTIONS[name], sample(rng, (5, 7)))


def test_on_a_gpu_autocast_widens_what_could_overflow(device):
    x = engine.full((2,), 60_000, dtype=engine.float16, device=device)
    with engine.autocast(x.device.type, dtype=engine.float16):
        results = x.sum(), x.cumsum(0), x.norm(), x.softmax(0), x.logsumexp(0), x**2, x.exp()
        F, rows = engine.nn.functional, x.expand(1, 2, 2)
        results += F.layer_norm(x, 2), F.rms_norm(x, 2), F.group_norm(rows, 1), F.normalize(rows)
        results += F.softplus(x), F.interpolate(rows, 4, mode="linear")
        assert x.mean().dtype is x.sum(dtype=x.dtype).dtype is x.dtype
    assert {y.dtype for y in results} == {x.dtype if x.is_cpu else engine.float32}


def test_search(device, rng):
    def function(lib, edges, values):
        batched = lib.searchsorted(edges, values), lib.searchsorted(edges, values, right=True)
        return batched, lib.bucketize(values, edges[0], out_int32=True), lib.bucketize(1, edges[1])

    edges = sample(rng, (2, int(rng.integers(1, 20))), torch.int64).sort().values
    agree(device, function, edges, sample(rng, (2, 9), torch.int64, -4, 4))


def test_unique(device, rng):
    def function(lib, x):
        return x.unique(), lib.unique(x, return_inverse=True, return_counts=True), x[:0].unique()

    agree(device, function, sample(rng, (4, 5), torch.int64))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.sum(2), "dimension 2 is out of range"),
        (lambda x: x.sum((0, -2)), "name one twice"),
        (lambda x: x.long().mean(), "needs a floating-point tensor"),
        (lambda x: x[:0].max(), "no max of no elements"),
        (lambda x: x[:0].argmin(0), "no min of no elements"),
        (lambda x: x.topk(4), "k is 4"),
        (lambda x: x.norm("nuc"), "use linalg.matrix_norm"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.EngineError, match=message):
        mistake(engine.ones(2, 3))
