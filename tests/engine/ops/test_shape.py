"""Views, writes through them, and joining, against PyTorch."""

import numpy as np
import pytest
import torch

import engine
from tests.engine.oracle import DTYPES, Case, agree, agree_all, random_shape, sample, to_engine

# Each takes a tensor of shape [3, 4, 5].
VIEWS = {
    "view": lambda x: x.view(-1, 10),
    "reshape": lambda x: x.reshape((2, 30)),
    "reshape that copies": lambda x: x.transpose(0, 2).reshape(-1),
    "flatten": lambda x: x.flatten(1),
    "unflatten": lambda x: x.unflatten(1, (2, -1)),
    "squeeze": lambda x: x[:1, :, 2:3].squeeze(),
    "squeeze some": lambda x: x[:1, :, 2:3].squeeze((0, 1)),
    "unsqueeze": lambda x: x.unsqueeze(-2),
    "permute": lambda x: x.permute(2, 0, -2),
    "T": lambda x: x[1].T,
    "mT": lambda x: x.mT,
    "movedim": lambda x: x.movedim((0, 1), (2, 0)),
    "narrow": lambda x: x.narrow(2, -4, 3),
    "select": lambda x: x.select(1, -1),
    "split": lambda x: x.split(2, 2)[2],
    "split by sizes": lambda x: x.split([1, 3], 1)[1],
    "chunk": lambda x: x.chunk(2, -1)[1],
    "tensor_split": lambda x: x.tensor_split(3, 1)[1].tensor_split([1, 4], 2)[1],
    "unbind": lambda x: x.unbind(1)[2],
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "diagonal below": lambda x: x.diagonal(-2, 2, 0),
    "slices": lambda x: x[1:, ::3, -4:-1:2],
    "ellipsis": lambda x: x[None, ..., 2, None],
    "element": lambda x: x[2, -1, 0],
    "empty slice": lambda x: x[:, 3:1],
    "contiguous": lambda x: x[1].contiguous(),
    "contiguous that copies": lambda x: x[:, 1].contiguous(),
}
COPIES = {
    "expand": lambda lib, x: (x[:, :1].expand(2, -1, 3, 5), x[0].expand_as(x)),
    "parts": lambda lib, x: (x.split(2, 2), x.chunk(2), x.unbind(1)),
    "unfold": lambda lib, x: (x.unfold(2, 3, 1), x.unfold(1, 2, 2), x.unfold(2, 1, 3)),
    "cat": lambda lib, x: (lib.cat([x, x[:1] * 2, x[:0]]), lib.cat((x, x[..., 1:3], x), -1)),
    "cat promotes": lambda lib, x: lib.cat([x.long(), x.double(), x.new_zeros(0)], 1),
    "stack": lambda lib, x: (lib.stack([x, -x], 2), lib.stack([x[0, 0, 0], x[1, 1, 1]])),
    "hstack": lambda lib, x: (lib.hstack([x[0], x[1]]), lib.vstack([x[0, 0], x[1, 1]])),
    "flip": lambda lib, x: (x.flip(1), lib.flip(x, (0, -1)), x.fliplr(), x.rot90(3, (1, 2))),
    "roll": lambda lib, x: (x.roll(7), x.roll((1, -2), (0, 2)), x.roll(4, 1)),
    "repeat": lambda lib, x: (x.repeat(2, 1, 1, 3), x.tile((2,)), x.repeat(0, 1, 1)),
    "repeat_interleave": lambda lib, x: (x.repeat_interleave(2, 1), x[0].repeat_interleave(3)),
    "repeat by counts": lambda lib, x: x.repeat_interleave(x.new_tensor([2, 0, 3]).long(), 0),
    "triangles": lambda lib, x: (x.tril(), x.triu(1), x.tril(-2)),
    "diag": lambda lib, x: (x[0].diag(1), x[0, 0].diag(-2), x.diag_embed(1, 0, 2), x[0].trace()),
    "meshgrid": lambda lib, x: lib.meshgrid(x[0, 0], x[0, :, 0], x[:, 0, 0], indexing="xy"),
    "broadcast": lambda lib, x: lib.broadcast_tensors(x[:, :1], x[0]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_read_and_write_through(name, device, rng):
    def function(lib, x, y):
        base = x * 1
        view = VIEWS[name](base)
        before = view.clone()
        view.copy_(before * y)
        base += 1
        return before, view, base, view.is_contiguous()

    order = 0 if name in ("split", "split by sizes", "chunk", "unbind") else 1  # PyTorch's limit
    agree(device, function, sample(rng, (3, 4, 5)), sample(rng, ()), order=order)


@pytest.mark.parametrize("jit", [False, True])
def test_shapes_changed_in_place_stay_aliases(jit, device, rng):
    def function(lib, x):
        base = x * 1
        row, column = base[1], base[:, 2]
        base.t_().unsqueeze_(0)
        column.unsqueeze_(1).mul_(2)
        base.squeeze_()[0] += 1
        return base, row, column

    agree(device, function, sample(rng, (3, 4)), order=0, jit=jit)


@pytest.mark.parametrize("name", COPIES)
def test_rearrangements(name, device, rng):
    agree(device, COPIES[name], sample(rng, (3, 4, 5)))


def random_view(rng, shape):
    dim = int(rng.integers(len(shape)))
    start, step = int(rng.integers(shape[dim])), int(rng.integers(1, 3))
    order = tuple(rng.permutation(len(shape)).tolist())
    choices = [
        lambda x: x.permute(order),
        lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
        lambda x: x.unsqueeze(dim),
        lambda x: x.flatten(dim),
        lambda x: x.reshape(shape[::-1]),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("jit", [False, True])
def test_random_chains_of_views(jit, device, rng):
    def chained(steps):
        def function(lib, x):
            view = base = x.clone()
            for step in steps:
                view = step(view)
            view.mul_(3).add_(view.sum())
            return view, base

        return function

    cases = []
    for _ in range(8):
        view = x = sample(rng, random_shape(rng, 3, least=2))
        steps = []
        for _ in range(4):
            steps.append(random_view(rng, tuple(view.shape)))
            view = steps[-1](view)
        cases.append(Case(chained(steps), (x,)))
    agree_all(device, cases, jit)


def test_movement_in_each_dtype(device, rng):
    def function(lib, x):
        return lib.cat([x.T, x.flip(0).T]).triu(-2)

    agree_all(device, [Case(function, (sample(rng, (3, 5), dtype),), order=0) for dtype in DTYPES])


def test_empty_and_0d(device):
    def empty(lib, x):
        views = x.flatten(), x.view(0, 7), x.mT, x.chunk(2, 1), x.split(2, 1), x.diagonal(), x[1]
        return views, lib.cat([x, x]), lib.stack([x, x]), x.flip(1), x.roll(1, 1), x.tril()

    def single(lib, x):
        views = x.flatten(), x.view(1, -1), x.squeeze(0), x.t(), x.expand(3), x[None], x[...]
        return views, x.flip(0), x.roll(1), x.repeat(2), x.transpose(0, -1), x.unfold(0, 1, 1)

    agree_all(device, [Case(empty, (torch.zeros(2, 0, 3),)), Case(single, (torch.tensor(2.0),))])


def test_bits_viewed_as_another_dtype(device, rng):
    def function(lib, x):
        x = x.clone()
        bits = x.view(lib.int32)
        bits &= 0x7FFFFFFF
        return bits, x

    agree(device, function, sample(rng, (7,)), order=0)


def test_view_is_an_alias_whatever_the_strides(device):
    x = engine.zeros(2, 3, device=device)
    x.T.view(-1)[1] = 5
    assert x.tolist() == [[0, 0, 0], [5, 0, 0]]


def test_strides_are_pytorchs():
    x = torch.zeros(3, 4, 5)
    for name, view in VIEWS.items():
        expected, actual = view(x), view(to_engine(x))
        used = (np.array(expected.shape) > 1) & (expected.numel() > 0)
        assert (np.array(actual.stride())[used] == np.array(expected.stride())[used]).all(), name


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.view(4, -1), "invalid for 6 elements"),
        (lambda x: x.view(-1, -1), "invalid for 6 elements"),
        (lambda x: x.permute(0, 0), "not an order"),
        (lambda x: x.expand(4, 3), "cannot broadcast"),
        (lambda x: x.narrow(1, 2, 2), "do not fit"),
        (lambda x: x.split([1, 1], 1), "cannot split"),
        (lambda x: x[:1].expand(2, 3).add_(1), "expanded tensor"),
        (lambda x: engine.cat([x, x.T]), "sizes that match"),
        (lambda x: engine.cat([]), "one or more"),
        (lambda x: engine.stack([x, x.T]), "of one shape"),
        (lambda x: x.repeat(2), "2 or more counts"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.EngineError, match=message):
        mistake(engine.ones(2, 3))


def test_a_write_to_an_empty_expansion_changes_nothing(device):
    x = engine.ones(1, 3, device=device)
    x.expand(0, 3).fill_(2)
    assert x.tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_an_empty_vector_that_is_joined_passes_on_a_gradient_of_zeros(device, shape):
    x, y = engine.ones(2, device=device, requires_grad=True), engine.ones(shape, device=device)
    (joined := engine.cat([x[:0], y], -1)).sum().backward()
    assert joined.tolist() == y.tolist() and x.grad.tolist() == [0, 0]
