"""Comparing the engine with PyTorch: one function runs on both, for values and gradients.

    agree(device, lambda lib, x, y: lib.maximum(x, y), sample(rng, (3, 5)), sample(rng, (5,)))

`lib` is `torch` or `engine`. Inputs are PyTorch tensors on the CPU, or any other values. A function
returns a tensor, or lists and tuples of tensors and plain values.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import engine

# Relative to the value, and to the tensor's largest finite value
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
_SIZES = (1, 2, 3, 4, 5, 7, 8, 11, 13, 17)


def dtype_in(lib, dtype):
    """The library's dtype of the same name."""
    return getattr(lib, str(dtype).rpartition(".")[2])


def to_engine(value, device="cpu"):
    """A PyTorch tensor or dtype as the engine's, also inside lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)(to_engine(part, device) for part in value)
    if isinstance(value, torch.dtype):
        return dtype_in(engine, value)
    if not isinstance(value, torch.Tensor):
        return value
    array = (value.float() if value.dtype is torch.bfloat16 else value).detach().numpy()
    dtype = dtype_in(engine, value.dtype)
    tensor = engine.tensor(array, dtype=dtype, device=device)
    if "," in str(device) and value.ndim:  # a group: split along a dimension that the values choose
        dim = zlib.crc32(array.tobytes()) % (value.ndim + 1)
        tensor = tensor.shard(device, dim if dim < value.ndim else None)
    return tensor.requires_grad_(value.requires_grad)


def to_torch(tensor):
    return torch.from_numpy(np.array(tensor.detach(), order="C")).to(dtype_in(torch, tensor.dtype))


def random_shape(rng, ndim=None, least=1):
    """Small sizes, many of them odd or prime."""
    ndim = rng.integers(1, 4) if ndim is None else ndim
    return tuple(int(n) for n in rng.choice([n for n in _SIZES if n >= least], ndim))


def sample(rng, shape, dtype=torch.float32, low=-3, high=3):
    """Uniform values from `low` to `high`. Unsigned ones start at 0 or above."""
    if dtype is torch.bool:
        values = rng.random(shape) < 0.5
    elif dtype.is_floating_point:
        values = rng.uniform(low, high, shape)
    else:
        least = int(np.ceil(low if dtype.is_signed else max(low, 0)))
        values = rng.integers(least, int(high), shape, endpoint=True)
    return torch.from_numpy(np.asarray(values)).to(dtype)


def assert_same(actual, expected, tolerance=None, label=""):
    """The engine's result has the shape, dtype and values of PyTorch's."""
    if not isinstance(expected, torch.Tensor):
        assert actual == expected, label
        return
    assert isinstance(actual, engine.Tensor), label
    expected = expected.detach()
    if not expected.is_floating_point():
        tolerance = scale = 0
    else:
        tolerance = TOLERANCES[expected.dtype] if tolerance is None else tolerance
        scale = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        to_torch(actual),
        expected,
        rtol=tolerance,
        atol=tolerance * min(max(scale, 0.1), 100),
        equal_nan=True,
        msg=lambda message: f"{label}\n{message}",
    )


@dataclass
class Case:
    """`order` is the highest derivative to compare, with respect to each floating-point input."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...] = ()
    order: int = 1
    tolerance: float | None = None
    label: str = ""


def _flattened(result):
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in _flattened(part)]
    return [result]


def _weights(like, salt):
    """A fixed gradient for an output: eighths, which every float holds exactly."""
    count = int(np.prod(like.shape))
    values = np.random.default_rng([count, salt]).integers(1, 13, count) / 8
    weights = torch.from_numpy(values.reshape(tuple(like.shape))).to(dtype_in(torch, like.dtype))
    return weights if isinstance(like, torch.Tensor) else to_engine(weights, like.device)


def _evaluate(lib, case, *inputs):
    """The outputs, then each order of gradients."""
    results = outputs = _flattened(case.function(lib, *inputs))
    leaves = [x for x in inputs if lib.is_tensor(x) and x.requires_grad]
    for order in range(1, case.order + 1) if leaves else ():
        outputs = [y for y in outputs if lib.is_tensor(y) and y.requires_grad]
        seeds = [_weights(y, order + salt) for salt, y in enumerate(outputs)]
        found = [None] * len(leaves)
        if outputs:
            more = order < case.order
            found = lib.autograd.grad(outputs, leaves, seeds, create_graph=more, allow_unused=True)
        outputs = [
            lib.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)
        ]
        results = results + outputs
    return results


def _fresh(value, order):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(order > 0 and value.is_floating_point())


def agree_all(device, cases, jit=False):
    """Check many cases, whose results the engine computes together."""
    pairs = []
    for number, case in enumerate(cases):
        inputs = [_fresh(value, case.order) for value in case.inputs]
        ours = to_engine(inputs, device)
        described = [(tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in inputs]
        label = f"case {number} {case.label} on {described}"
        expected = _evaluate(torch, case, *inputs)
        try:
            run = engine.jit(_evaluator(case)) if jit else _evaluator(case)
            actual = run(*ours)
        except Exception as error:
            error.add_note(label)
            raise
        assert len(actual) == len(expected), label
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            pairs.append((*pair, case.tolerance, f"result {place} of {label}"))
    assert pairs, "there is nothing to compare"
    engine.realize(*(actual for actual, *_ in pairs if engine.is_tensor(actual)))
    for pair in pairs:
        assert_same(*pair)


def _evaluator(case):
    return lambda *inputs: _evaluate(engine, case, *inputs)


def agree(device, function, *inputs, order=1, tolerance=None, jit=False):
    agree_all(device, [Case(function, inputs, order, tolerance)], jit)
