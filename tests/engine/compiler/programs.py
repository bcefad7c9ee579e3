"""Random programs of views, arithmetic, reductions, products and writes, for both libraries."""

import math

import numpy as np


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _reshape(lib, rng, x, y):
    factors = [n for n in range(1, x.numel() + 1) if x.numel() % n == 0]
    return x.reshape(_pick(rng, factors[:12]), -1) if rng.random() < 0.7 else x.reshape(-1)


def _slice(lib, rng, x, y):
    dim = int(rng.integers(x.ndim))
    start = int(rng.integers(max(x.shape[dim] // 2, 1)))
    return x[(slice(None),) * dim + (slice(start, None, int(rng.integers(1, 4))),)]


def _write(lib, rng, x, y):
    z = x.clone()
    part = _slice(lib, rng, z, y)
    part.copy_(part.detach() * 0.5 + y.mean())
    return z


def _like(lib, x, y):
    """y's values in x's shape."""
    return y.reshape(-1).repeat(math.ceil(x.numel() / y.numel()))[: x.numel()].reshape(x.shape)


def _unfold(lib, rng, x, y):
    size = int(rng.integers(1, min(x.shape[-1], 4) + 1))
    return x.unfold(-1, size, int(rng.integers(1, 4))).sum(-1)


def _gather(lib, rng, x, y):
    dim = int(rng.integers(x.ndim))
    index = rng.integers(x.shape[dim], size=rng.integers(1, 9)).tolist()
    return x.index_select(dim, lib.tensor(index, device=x.device))


def _dim(rng, x):
    return int(rng.integers(x.ndim))


STEPS = [
    _reshape,
    _slice,
    _write,
    _unfold,
    _gather,
    lambda lib, rng, x, y: x.permute(*rng.permutation(x.ndim).tolist()),
    lambda lib, rng, x, y: x.flip(_dim(rng, x)),
    lambda lib, rng, x, y: x.roll(3, _dim(rng, x)),
    lambda lib, rng, x, y: lib.nn.functional.pad(x, rng.integers(3, size=2).tolist()),
    lambda lib, rng, x, y: x.unsqueeze(-1).expand(*x.shape, 2) if x.ndim < 4 else x,
    lambda lib, rng, x, y: lib.cat([x, x.sin()], _dim(rng, x)),
    lambda lib, rng, x, y: x.tanh(),
    lambda lib, rng, x, y: x * x.cos() + 1,
    lambda lib, rng, x, y: x * _like(lib, x, y).sin(),
    lambda lib, rng, x, y: x + _like(lib, x, y),
    lambda lib, rng, x, y: x - x.mean(_dim(rng, x), keepdim=True) * 0.5,
    lambda lib, rng, x, y: x / (1 + (x * x).mean(_dim(rng, x), keepdim=True)).sqrt(),
    lambda lib, rng, x, y: x.mean(_dim(rng, x), keepdim=True),
    lambda lib, rng, x, y: x.logsumexp(_dim(rng, x), keepdim=True),
    lambda lib, rng, x, y: x.softmax(_dim(rng, x)),
    lambda lib, rng, x, y: x.cumsum(_dim(rng, x)) / 8,
    lambda lib, rng, x, y: x @ _like(lib, x.new_empty(x.shape[-1], 19), y) / x.shape[-1],
]


def program(seed, length):
    """A function of a library and some tensors, which returns several of its values."""

    def run(lib, *inputs):
        rng, values = np.random.default_rng(seed), list(inputs)
        for _ in range(length):
            x = values[-1] if rng.random() < 0.6 else _pick(rng, values)
            result = _pick(rng, STEPS)(lib, rng, x, _pick(rng, values))
            values.append(result if result.numel() <= 4 * inputs[0].numel() + 999 else x)
        return [values[-1], _pick(rng, values[len(inputs) :]), _pick(rng, values[len(inputs) :])]

    return run
