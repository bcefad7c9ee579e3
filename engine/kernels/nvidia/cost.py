"""An estimate of a template's time, in cycles, from what each unit of the card has to do."""

from __future__ import annotations

import math
from dataclasses import dataclass

from engine.kernels.nvidia.candidates import Candidate
from engine.kernels.nvidia.multipliers import GROUP_ROWS
from engine.kernels.nvidia.multistage import Multistage
from engine.kernels.nvidia.problem import LINE
from engine.kernels.nvidia.specialized import Specialized
from engine.kernels.nvidia.tiles import LINE_BYTES
from engine.target import Target


@dataclass(frozen=True)
class Rates:
    """Amounts are for one multiprocessor in one cycle, and delays are in cycles."""

    group_products: float = 2048
    warp_products: float = 1300
    shared_bytes: float = 128
    cache_bytes: float = 36  # from L2
    gathered_bytes: float = 40  # by cp.async, with its index arithmetic
    stored_bytes: float = 24
    memory_bytes: float = 13
    ragged_line: float = 8  # of the copy engine, for a line that is partly out of range
    load_delay: float = 900
    step_delay: float = 150  # of a block that meets at a barrier
    tile_delay: float = 1200
    cluster_delay: float = 1000
    launch_delay: float = 4000
    overlap: float = 4  # units that work side by side take this norm of their times


def _together(rates: Rates, *times: float) -> float:
    return float(sum(time**rates.overlap for time in times) ** (1 / rates.overlap))


def _step(template: Candidate, rates: Rates) -> float:
    """The time for which one step of one tile occupies a multiprocessor."""
    tiling, problem = template.tiling, template.problem
    taps = len(template.shifts) if isinstance(template, Specialized) else 1
    depth = min(problem.depth.size, LINE) * taps
    products = tiling.rows * tiling.columns * depth
    if isinstance(template, Specialized) or template.by_groups:
        tensor = products / rates.group_products
        read = tiling.rows // GROUP_ROWS * (GROUP_ROWS + tiling.columns)
    else:
        tensor = products / rates.warp_products
        read = tiling.rows * tiling.column_warps + tiling.columns * tiling.row_warps
    shared = (2 * read * depth + template.stage_bytes) / rates.shared_bytes
    if isinstance(template, Multistage):
        return _together(rates, tensor, shared, template.stage_bytes / rates.gathered_bytes)
    left, right = (layout.nbytes for layout in template.slices)
    loads = (left + taps * right / tiling.cluster) / rates.cache_bytes
    for operand, nbytes in ((problem.left, left), (problem.right, taps * right)):
        if (width := operand.node.shape[-1]) % LINE:
            loads += nbytes / LINE_BYTES * rates.ragged_line / -(-width // LINE)
    return _together(rates, tensor, shared, loads)


def cycles(template: Candidate, target: Target, rates: Rates = Rates()) -> float:
    tiling, problem, schedule = template.tiling, template.problem, template.schedule
    size = 4 if tiling.splits > 1 else 2
    tiles = math.ceil(schedule.count * tiling.cluster / target.cores)  # of one multiprocessor
    step, latency = _step(template, rates), rates.load_delay / (tiling.stages - 1)
    epilogue = tiling.rows * tiling.columns * size / rates.stored_bytes
    if isinstance(template, Specialized):
        products = schedule.steps * _together(rates, step, latency)
        each = _together(rates, products, epilogue) if template.finishers else products + epilogue
        busy = (tiles - 1) * each + products + epilogue + rates.tile_delay
        busy += rates.cluster_delay * (tiling.cluster > 1)
    else:
        alone = schedule.steps * (_together(rates, step, latency) + rates.step_delay)
        alone += epilogue + rates.tile_delay
        work = _together(rates, schedule.steps * step, epilogue)
        together = min(tiling.resident, tiles)
        busy = tiles / together * _together(rates, alone, together * work * (together > 1))
    product, bandwidth = problem.product, rates.memory_bytes * target.cores
    results = tiling.splits * product.size((*product.batch, *product.rows, *product.columns)) * size
    traffic = sum(operand.nbytes for operand in template.operands) + results
    adding = rates.launch_delay + results / bandwidth if tiling.splits > 1 else 0
    return _together(rates, busy, traffic / bandwidth) + rates.launch_delay + adding
