"""Runs one function of `nn.functional` here and in PyTorch, and compares values and gradients.

PyTorch computes in float64 from the same rounded inputs, so all of a difference is ours.
"""

import zlib

import numpy as np
import torch

import engine
from engine import nn

FLOATS = ("float32", "float64", "bfloat16", "float16")
HALVES = ("bfloat16", "float16")
# Of a value's own size plus its tensor's typical one. For 16 bits that is about two roundings.
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "bfloat16": 2.0**-7, "float16": 2.0**-10}


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def values(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, torch.Tensor):
        return tensor.double().numpy()
    return tensor.numpy().astype(np.float64)


def assert_close(ours, theirs, tolerance=TOLERANCES["float32"], what="the result"):
    ours, theirs = values(ours), values(theirs)
    assert ours.shape == theirs.shape, what
    finite = theirs[np.isfinite(theirs)]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0.0
    slack = tolerance * max(typical, 0.01)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=slack, err_msg=what)


def pair(array, device, dtype="float32"):
    """The array as our tensor, and as PyTorch's with the same values."""
    array = np.asarray(array)
    if array.dtype.kind != "f":
        return engine.tensor(array, device=device), torch.tensor(array)
    theirs = torch.tensor(array).to(getattr(torch, dtype)).double()
    return engine.tensor(theirs.numpy(), dtype=getattr(engine, dtype), device=device), theirs


def _as_view(array, device, dtype):
    """As `pair`, but ours is a permuted slice of a larger tensor."""
    stored = np.repeat(array.T, 2, axis=-1)
    ours = pair(stored, device, dtype)[0][..., 1::2].permute(*reversed(range(array.ndim)))
    return ours, pair(array, device, dtype)[1]


def _derivatives(library, outputs, leaves, seeds, order):
    """The outputs, the leaves' gradients, and the gradients of a mix of those, up to `order`."""
    results, roots = list(outputs), outputs[:1]
    for level in range(order):
        terms = [(root * seeds(root.shape)).sum() for root in roots if root.requires_grad]
        gradients = [None] * len(leaves)
        if terms:
            options = {"create_graph": level + 1 < order, "allow_unused": True}
            gradients = library.autograd.grad(sum(terms[1:], terms[0]), leaves, **options)
        roots = [
            library.zeros_like(leaf) if gradient is None else gradient
            for leaf, gradient in zip(leaves, gradients, strict=True)
        ]
        results += roots
    return [result.detach() for result in results]


def check(
    function,
    arguments,
    device,
    dtype="float32",
    *,
    order=1,
    fixed=(),
    view=False,
    jit=False,
    slack=1,
):
    """Compare `function(F, *tensors)`. An argument is an array, or a shape to fill at random.

    Floating-point arguments get gradients, but for those whose positions are in `fixed`.
    """
    random = seeded([np.shape(a) if isinstance(a, np.ndarray) else a for a in arguments])
    arrays = [random.standard_normal(a) if isinstance(a, tuple) else a for a in arguments]
    pairs = [pair(array, device, dtype) for array in arrays]
    if view:
        pairs[0] = _as_view(arrays[0], device, dtype)
    trained = [n for n, (_, t) in enumerate(pairs) if t.is_floating_point() and n not in fixed]

    def run(side, tensors):
        library, functional = [(engine, nn.functional), (torch, torch.nn.functional)][side]
        tensors = [t.detach() for t in tensors]
        leaves = [tensors[n].requires_grad_() for n in trained] if order else []
        outputs = function(functional, *tensors)

        def seeds(shape):
            return pair(seeded(tuple(shape)).standard_normal(tuple(shape)), device, dtype)[side]

        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        return _derivatives(library, outputs, leaves, seeds, order)

    def run_ours(*tensors):
        return run(0, tensors)

    ours = (engine.jit(run_ours) if jit else run_ours)(*(ours for ours, _ in pairs))
    theirs = run(1, [theirs for _, theirs in pairs])
    engine.realize(*ours)
    for position, (mine, expected) in enumerate(zip(ours, theirs, strict=True)):
        name = dtype if expected.is_floating_point() else str(expected.dtype).removeprefix("torch.")
        assert mine.dtype is getattr(engine, name)
        tolerance = TOLERANCES.get(name, 0) * slack
        assert_close(mine, expected, tolerance, f"result {position} of the outputs and gradients")
