"""Vulkan's cooperative matrices, with their elements spread over a warp as each make has them.

AMD's orders are those of its manuals for RDNA 3 and 4, and NVIDIA's is that of `mma.sync`. Intel's
subgroups are narrower than the emulator's, so its shape has an order of the same kind. A matrix's
register holds all of it, in every lane.
"""

from dataclasses import replace

import numpy as np

from engine.base.dtypes import bfloat16, decode, float16
from engine.targets import vulkan
from engine.targets.vulkan.matrices import SUMS, Fragment, Shape, instruction
from engine.targets.vulkan.runtime.adapters import AMD, INTEL, NVIDIA
from engine.targets.vulkan.target import FEATURES, MOLTENVK, target_of
from tests.engine import emulation
from tests.engine.emulation import device, fixtures, ptx, visibility
from tests.engine.emulation.machine import LANES, WARP

# The vendor, its shared bytes, a product's rows, and the (row, column) of a lane's element.
MAKES = {
    "nvidia": (
        NVIDIA,
        48 << 10,
        16,
        lambda lane, n: (lane // 4 + n // 2 % 2 * 8, lane % 4 * 2 + n % 2 + n // 4 * 8),
    ),
    "rdna3": (AMD, 64 << 10, 16, lambda lane, n: (2 * n + lane // 16, lane % 16)),
    "rdna4": (AMD, 64 << 10, 16, lambda lane, n: (n + lane // 16 * 8, lane % 16)),
    "intel": (INTEL, 64 << 10, 8, lambda lane, n: (2 * n + lane // 16, lane % 16)),
}


def places_of(make):
    *_, rows, place = MAKES[make]
    return tuple(tuple(place(lane, n) for n in range(rows * 16 // WARP)) for lane in range(WARP))


def target_with(make):
    (vendor, shared_bytes, rows, _), places = MAKES[make], places_of(make)
    features = MOLTENVK.features.union(*FEATURES.values())
    adapter = replace(MOLTENVK, name=make, vendor=vendor, features=features, cores=3)
    left = places if make == "nvidia" else None
    units = [instruction(Shape(x, rows, 16, 16), places, left) for x in (float16, bfloat16)]
    return replace(target_of(adapter), shared_bytes=shared_bytes, instructions=tuple(units))


def _step_of(instruction, registers, target):
    (verb, fragment), places = Fragment.parse(instruction.detail[0]), places_of(target.processor)
    results, args = ([*map(registers.slot, x)] for x in (instruction.results, instruction.args))
    (_, dtype, rows, columns, _), order = fragment, np.array(places) @ [fragment.columns, 1]

    def load(warp, values):
        start, stride, by_columns = (int(warp.uniform(slot)) for slot in args)
        lines, length = (columns, rows) if by_columns else (rows, columns)
        starts = start + np.arange(lines) * stride
        data = visibility.read(warp, LANES[:lines], starts, 2 * length, 16).view(dtype.storage)
        return [_everywhere(data.T if by_columns else data)]

    def multiply(warp, values):
        left, right = (
            decode(values[slot][0], x.dtype).astype(np.float32)
            for slot, x in zip(args[:2], instruction.args, strict=False)
        )
        product = left.reshape(rows, -1) @ right.reshape(-1, columns)
        return [_everywhere(product.ravel() + values[args[2]][0])]

    def join(warp, values):
        assert fragment.use == SUMS or target.processor == "nvidia"
        matrix = np.empty(rows * columns, dtype.storage)
        matrix[order] = np.concatenate([values[slot] for slot in args], axis=1)
        return [_everywhere(matrix)]

    def split(warp, values):
        return np.hsplit(values[args[0]][0][order], len(results))

    rule = {"load": load, "multiply": multiply, "join": join, "split": split}[verb]

    def step(warp, values):
        warp.require_convergence()
        for slot, value in zip(results, rule(warp, values), strict=True):
            values[slot] = value

    return step


def _everywhere(matrix):
    return np.broadcast_to(matrix.ravel(), (WARP, matrix.size))


def install(monkeypatch, cache_folder, make):
    """Gives the name of a card that has Vulkan's kernels."""
    fixtures.install(monkeypatch, cache_folder)
    monkeypatch.setattr(device, "TARGETS", (*device.TARGETS, *map(target_with, MAKES)))
    monkeypatch.setattr(ptx, "step_of", _step_of)
    kernels = "products", "attention", "attention_backward", "paged_attention", "narrow_operands"
    own = {name: getattr(vulkan.BACKEND, name) for name in kernels}
    monkeypatch.setattr(emulation, "BACKEND", replace(emulation.BACKEND, **own))
    return f"emulated:{len(device.TARGETS) - len(MAKES) + list(MAKES).index(make)}"
