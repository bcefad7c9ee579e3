"""Measuring which thread holds which element of a device's cooperative matrices."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np

from engine.base.dtypes import float32, int32
from engine.ir.builder import Builder
from engine.ir.tiles.instructions import MatrixInstruction
from engine.runtime.device import Device
from engine.runtime.plan import Launch, Output, Plan
from engine.targets.vulkan.matrices import Places, Shape, instruction
from engine.targets.vulkan.spirv.assembler import assemble
from engine.targets.vulkan.spirv.printer import SpirvPrinter


def _write(k: Builder, shape: Shape) -> int:
    """A kernel in which each thread reports its elements. Gives the numbers in a report.

    Each element of the left operand is its own position. The right one makes each sum
    `depth` × `columns` × its row + its column. Both are loaded by rows, and then by columns.
    """
    dtype, _, columns, depth = shape
    (left, right, sums), report = shape.fragments(k.target.warp), []
    k.grid(1, k.target.warp)
    for by_columns in (False, True):
        operands = []
        for fragment in (left, right):
            size = fragment.rows * fragment.columns
            array, line = k.shared(dtype, size), fragment.rows if by_columns else fragment.columns
            with k.loop(k.thread(), size, k.target.warp) as place:
                row, column = (place // line, place % line)[:: -1 if by_columns else 1]
                number = row * depth + column
                if fragment is right:
                    number = k.where(row.eq(0), columns - column, k.where(row.eq(1), column, 0))
                k.store(array, place, number.cast(dtype))
            k.barrier()
            operands.append(fragment.load(k.address(array), line * dtype.itemsize, by_columns))
        zeros = sums.join([k.const(0, float32)] * sums.length)
        product = sums.multiply(operands[0], operands[1], zeros)
        report += [sums.true_length(product), left.true_length(operands[0])]
        report += [*sums.split(product), *left.split(operands[0])]
    k.store(k.buffer(int32), k.thread() * len(report), k.pack([x.cast(int32) for x in report]))
    return len(report)


def measure(device: Device, shape: Shape) -> MatrixInstruction | None:
    """None if the device's answers are no product's, or differ with the order in memory."""
    warp, k = device.target.warp, Builder(device.target, int32)
    count, binary = _write(k, shape), assemble(SpirvPrinter(k.kernel, device.target).module())
    launch = Launch("probe", 0, 1, warp, k.kernel.shared_bytes, (0,), (), (), 0, 0)
    memory = device.allocate(nbytes := 4 * warp * count)
    plan = Plan((binary,), (launch,), 0, (Output(nbytes, None),), (), 0)
    executable, workspace = device.reserve(plan)
    executable.run([memory, memory], workspace)  # unseen by a profile, and with no fault record
    reports = device.download(memory, (warp, 2, count // 2), np.dtype(np.int32))
    left, _, sums = shape.fragments(warp)

    def places(which: int, numbers: slice, length: int, unit: int) -> Places | None:
        found = reports[:, :, numbers]
        if (reports[:, :, which] != length).any() or (found[:, 0] != found[:, 1]).any():
            return None
        return tuple(tuple(divmod(number, unit) for number in own) for own in found[:, 0].tolist())

    of_sums = places(0, np.s_[2 : 2 + sums.length], sums.length, shape.depth * shape.columns)
    of_left = places(1, np.s_[2 + sums.length :], left.length, shape.depth)
    return instruction(shape, of_sums, of_left) if of_sums else None


def add_matrix_units(device: Device, shapes: list[Shape]) -> None:
    found = {shape: measure(device, shape) for shape in shapes}
    for shape in (shape for shape, unit in found.items() if not unit):
        warnings.warn(
            f"{device.name} will not use its matrix units for {shape.dtype.name}, as their results "
            "lie in no known order; please report this, with what `zoo doctor` prints",
            stacklevel=2,
        )
    device.target = replace(device.target, instructions=tuple(filter(None, found.values())))
    device.empty_cache()
