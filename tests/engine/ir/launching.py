"""Running a hand-written kernel on a device, with no compiler in between."""

import numpy as np

from engine.base import dtypes
from engine.ir.builder import Builder
from engine.runtime.plan import Launch, Output, Plan
from engine.targets import registry
from tests.engine.baselines import binary_of

THREADS = 64


def launch(device, k, inputs, outputs):
    """The buffers are the arrays `inputs`, then one for each (count, dtype) in `outputs`."""
    runtime, kernel = registry.get(device), k.kernel
    sizes = kernel.blocks, kernel.threads, kernel.shared_bytes
    slots = tuple(range(len(kernel.buffers)))
    call = Launch("test", 0, *sizes, slots, tuple(kernel.constants), (), 0, 0)
    results = tuple(Output(count * dtype.itemsize, None) for count, dtype in outputs)
    memory = [runtime.allocate(result.nbytes) for result in results]
    plan = Plan((binary_of(device, k),), (call,), len(inputs), results, (), 0)
    runtime.run(plan, [*map(runtime.upload, inputs), *memory])
    return [
        runtime.download(block, (count,), dtype.storage)
        for block, (count, dtype) in zip(memory, outputs, strict=True)
    ]


def clear_of_subnormals(device, *arrays):
    """Where the device must be right. One that flushes may do so to a step's rounding error too."""
    clear = np.ones(len(arrays[0]), bool)
    if registry.get(device).describe().get("subnormal numbers", "kept") != "kept":
        for array in arrays:
            limits = np.finfo(array.dtype)
            clear &= ~((array != 0) & (abs(array) < limits.smallest_normal / limits.eps**1.5))
    return clear


def mapped(device, function, arrays, lanes=1):
    """Apply `function(k, *vectors)`, which returns a list of vectors, along equally long arrays."""
    k, length = Builder(registry.get(device).target), len(arrays[0])
    threads = THREADS if k.target.simt else 1
    blocks = -(-length // (lanes * threads))
    item = k.grid(blocks, threads) * threads + k.thread()
    sources = [k.buffer(dtypes.named(array.dtype.name)) for array in arrays]
    values = function(k, *(k.load(source, item * lanes, lanes, lanes) for source in sources))
    for value in values:
        k.store(k.buffer(value.dtype), item * value.lanes, value, value.lanes)
    padded = [np.resize(array, blocks * threads * lanes) for array in arrays]
    results = launch(device, k, padded, [(blocks * threads * v.lanes, v.dtype) for v in values])
    return [x[: length * v.lanes // lanes] for x, v in zip(results, values, strict=True)]
