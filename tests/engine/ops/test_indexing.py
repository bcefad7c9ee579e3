"""Reads and writes through index tensors and masks, against PyTorch."""

import numpy as np
import pytest
import torch

import engine
from tests.engine.oracle import DTYPES, Case, agree, agree_all, random_shape, sample

# Keys for a tensor of shape [4, 5, 6], from a vector i of distinct indices and a mask m of [4, 5]
KEYS = {
    "vector": lambda i, m: i,
    "inner": lambda i, m: (slice(1, None), i),
    "last": lambda i, m: (..., i),
    "adjacent": lambda i, m: (slice(None), i, i),
    "apart": lambda i, m: (i, slice(None, None, 2), i),
    "apart by None": lambda i, m: (slice(None), i, None, i),
    "broadcast": lambda i, m: (i[:, None], i),
    "with an int": lambda i, m: (2, slice(None), i),
    "0-d": lambda i, m: (i[1], slice(None), i),
    "only 0-d": lambda i, m: (slice(None), i[1]),
    "int32": lambda i, m: i.int(),
    "list": lambda i, m: ([2, 0], [1, -1]),
    "list as a tuple": lambda i, m: [i, [0, 1, 2]],
    "array": lambda i, m: (slice(None), np.array([[4, 0], [1, 2]])),
    "empty list": lambda i, m: [],
    "mask": lambda i, m: m,
    "inner mask": lambda i, m: (slice(None), m[0]),
    "mask and int": lambda i, m: (m, 3),
    "mask and vector": lambda i, m: (m[:, 0], slice(None), i[:1]),
    "false mask": lambda i, m: m & False,
    "True": lambda i, m: (0, True),
    "False": lambda i, m: False,
}


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("name", KEYS)
def test_reads_and_writes(name, device, rng):
    def function(lib, x, i, m):
        key = KEYS[name](i, m)
        read, written, filled = x[key], x.clone(), x.clone()
        written[key] = read * read
        filled[key] = -1.5
        return read, written, filled

    mask = sample(rng, (4, 5), torch.bool)
    agree(device, function, sample(rng, (4, 5, 6)), torch.tensor([3, -4, 1]), mask)


def test_writes_broadcast_and_convert(device, rng):
    def function(lib, x, row):
        x = x.clone()
        x[0] = row[None, None]
        x[1, 1:3] = x.new_tensor([7, 8]).long()
        x[[2, 3]] = row
        x[x[:, 0] > 0] = row * 2
        x[x > 1] *= 2
        x[1:, 0] += row[0]
        x[3][[0, 2]] = 9
        return x

    agree(device, function, sample(rng, (4, 5)), sample(rng, (5,)))


def test_repeated_indices(device, rng):
    def function(lib, x, i):
        return x[i], x.index_put((i,), x[i] * 2, accumulate=True), x[:, i] ** 2

    agree(device, function, sample(rng, (4, 4)), sample(rng, (9,), torch.int64, 0, 3), order=2)


def test_of_colliding_writes_the_last_wins(device):
    x = engine.zeros(3, device=device)
    x[engine.arange(1000, device=device) % 3] = engine.arange(1000.0, device=device)
    assert x.tolist() == [999, 997, 998]


# Each takes x and src of one shape, an index of that shape, and a dimension.
ALONG = {
    "gather": lambda x, src, i, d: (x.gather(d, i), x.gather(d, i[:1, :1]), x.take_along_dim(i, d)),
    "index_select": lambda x, src, i, d: (x.index_select(d, i[0, 0]), x.take(i)),
    "scatter": lambda x, src, i, d: (x.scatter(d, src.argsort(d), src), x.scatter(d, i[:1], 2.0)),
    "scatter_add": lambda x, src, i, d: (
        x.scatter_add(d, i, src),
        x.scatter_add(d, i[:1, :1], src.detach()),
    ),
    "index_add": lambda x, src, i, d: x.index_add(d, i.movedim(d, -1)[0, 0], src, alpha=2),
    "index_copy": lambda x, src, i, d: x.index_copy(d, src.movedim(d, -1)[0, 0].argsort(), src),
    "index_fill": lambda x, src, i, d: x.index_fill(d, i[0, 0, :1], 4.0),
    "masked": lambda x, src, i, d: (x.masked_select(src[0] > 0), x.masked_scatter(i > 0, src)),
    "mean": lambda x, src, i, d: x.scatter_reduce(d, i, src, "mean", include_self=False),
    "amax": lambda x, src, i, d: x.scatter_reduce(d, i, src, "amax"),
    "amin": lambda x, src, i, d: x.scatter_reduce(d, i, src, "amin", include_self=False),
    "prod": lambda x, src, i, d: x.detach().scatter_reduce(d, i, src.detach(), "prod"),
}


@pytest.mark.parametrize("name", ALONG)
def test_along_a_dimension(name, device, rng):
    shape, dim = random_shape(rng, 3, least=2), int(rng.integers(3))
    inputs = (
        sample(rng, shape),
        sample(rng, shape),
        sample(rng, shape, torch.int64, 0, shape[dim] - 1),
    )
    agree(device, lambda lib, *args: ALONG[name](*args), *inputs, dim)


def test_each_dtype(device, rng):
    def function(lib, x, i):
        return x[i], x.index_add(0, i, x)

    i = sample(rng, (5,), torch.int64, 0, 4)
    agree_all(device, [Case(function, (sample(rng, (5, 3), dtype), i), 0) for dtype in DTYPES])


def test_empty_and_0d(device):
    def function(lib, x, none, zero):
        single = x[0, 0]
        empty = x[none], x.index_select(1, none), x.index_add(0, none, x[:0]), x[:, :0][zero]
        return empty, single.gather(0, zero), single.scatter(0, zero, 5.0), single[single > 0]

    agree(device, function, torch.ones(2, 3), torch.zeros(0, dtype=int), torch.tensor(0))


def test_nonzero_and_bincount(device, rng):
    def function(lib, x, weights):
        found = x.nonzero(), lib.where(x > 1), (x * 0).argwhere(), x[0, 0, 0].nonzero()
        return found, x.flatten().bincount(minlength=6), x[0, 0].bincount(weights)

    agree(device, function, sample(rng, (3, 4, 5), torch.int64, 0), sample(rng, (5,)), order=0)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_put((i,), x[:2]),
    ],
)
def test_an_index_out_of_range_is_named(use, jit, device):
    x, run = engine.ones(5, device=device), engine.jit(use) if jit else use
    with pytest.raises(IndexError, match=r"123456789 .* size 5"):
        run(x, engine.tensor([1, 123456789], device=device)).tolist()
    assert run(x, engine.tensor([1, 2], device=device)).sum().item() > 0


def test_under_jit_a_mask_can_write_but_not_read(device):
    @engine.jit
    def clipped(x):
        x = x.clone()
        x[x > 1] = 1
        return x

    x = engine.arange(4, device=device)
    assert clipped(x).tolist() == [0, 1, 1, 1]
    with pytest.raises(engine.JitError, match="use where or masked_fill"):
        engine.jit(lambda x: x[x > 1])(x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x[2], "index 2 is out of range for dimension 0 of size 2"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[::-1], "use flip"),
        (lambda x: x[1.0], "cannot index with float"),
        (lambda x: x[x], "cannot index with engine.float32"),
        (lambda x: x[x[0] > 0], "does not match"),
        (lambda x: x[[0, 1], [0, 1, 2]], "do not broadcast"),
        (lambda x: x.gather(0, x[0].long()), "as many dimensions"),
        (lambda x: x.index_select(0, x[0]), "must be int64 or int32"),
        (lambda x: x.index_add(0, x[0].long(), x), "must have shape"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.EngineError, match=message):
        mistake(engine.ones(2, 3))
