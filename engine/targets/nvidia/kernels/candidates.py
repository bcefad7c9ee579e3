"""Every template and tiling that fits a problem on a target."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from engine.base.expr import ceil_div, round_up
from engine.ir.target import Target
from engine.ir.tiles.instructions import MatrixInstruction
from engine.ir.tiles.memory import LINE_BYTES
from engine.kernels.gemm.problem import Problem
from engine.kernels.gemm.template import Product
from engine.kernels.gemm.tiled import TiledProduct
from engine.kernels.gemm.tiling import Tiling
from engine.targets.nvidia.kernels import bulk
from engine.targets.nvidia.kernels.sizes import (
    GROUP_ROWS,
    LEAST_SPARE_REGISTERS,
    REGISTER_FILE,
    line_of,
)
from engine.targets.nvidia.kernels.specialized import Specialized, runs
from engine.targets.nvidia.target import is_hopper

Candidate = TiledProduct | Specialized
_Kind = TypeVar("_Kind", TiledProduct, Specialized)

_RESERVED_BYTES = 1024  # of shared memory, that the system takes for each block
_MOST_SUMS = 128
_LEAST_SPLIT_STEPS = 4
_LARGE_SIDE, _LARGE_FLOPS, _LARGE_TILE = 512, 10**10, 128
_EPILOGUE_WARPS = (0, 3, 7, 11, 15)

# (rows, columns, warps down, warps across) for mma.sync.
_WARP_TILES = (
    *((256, 128, 4, 2), (128, 256, 2, 4), (128, 128, 2, 2), (256, 64, 4, 1), (128, 64, 2, 2)),
    *((64, 128, 2, 2), (64, 64, 2, 2), (256, 32, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1)),
    *((128, 16, 4, 1), (32, 64, 2, 2), (16, 128, 1, 4), (32, 32, 2, 2), (128, 128, 2, 4)),
)


def instructions_for(product: Product, target: Target) -> list[MatrixInstruction]:
    """wgmma where the card has it, and mma.sync; or none."""
    fitting = (x for x in target.instructions if x.operand_types == product.operand_types)
    return [_promoted(x) if x.approximate and not product.fast else x for x in fitting]


@functools.cache
def _promoted(instruction: MatrixInstruction) -> MatrixInstruction:
    return replace(instruction, promoted=True)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Costing them takes time, so a large product leaves out those that never win at one."""
    sides = problem.rows.size, problem.columns.size, problem.depth.size
    is_large = min(sides) >= _LARGE_SIDE and problem.product.flops >= _LARGE_FLOPS
    *better, mma = instructions_for(problem.product, target)
    is_transposed = problem.left.transposed or problem.right.transposed
    wgmma = next((x for x in better if x.transposes or not is_transposed), None)
    if not (wgmma and is_large):
        depth = line_of(mma.operand)
        yield from _tiled(problem, target, [Tiling(mma, *tile, depth) for tile in _WARP_TILES])
    if wgmma:
        every = _group_tilings(problem, wgmma)
        tilings = [t for t in every if not is_large or min(t.rows, t.columns) >= _LARGE_TILE]
        if not (problem.tail and problem.tail.depth.size >= _LARGE_SIDE):  # it takes one stage
            yield from _tiled(problem, target, [t for t in tilings if t.down <= 2])
        yield from _specialized(problem, target, tilings)


def _group_tilings(problem: Problem, wgmma: MatrixInstruction) -> Iterator[Tiling]:
    """wgmma takes any multiple of 8 or 16 columns, so the width can also fit the problem's."""
    columns, unit = problem.columns.size, 16 if wgmma.operand.is_integer else 8
    widths = {width for width in (32, 64, 128, 192, 208, 224, 256) if width < columns}
    widths.add(round_up(ceil_div(columns, ceil_div(columns, 256)), unit))
    for groups, slabs, width in itertools.product((1, 2, 3), (1, 2), sorted(widths)):
        tiling = Tiling(
            wgmma, groups * slabs * GROUP_ROWS, width, groups, 1, line_of(wgmma.operand)
        )
        if tiling.sums <= _MOST_SUMS and tiling.rows < problem.rows.size + slabs * GROUP_ROWS:
            yield tiling


def _splits(template: Candidate, target: Target) -> set[int]:
    """One, and those that just fill the card, half of it or a few rounds. No split is empty."""
    if template.problem.tail:
        return {1}
    tiling, steps = template.tiling, template.schedule.all_steps
    places, tiles = target.cores * tiling.resident, template.schedule.count
    counts = [1, places // tiles, places // tiles // 2]
    if not is_hopper(target) and tiles < places:  # wgmma has other widths for that
        counts += [waves * places // tiles for waves in (2, 3)]
    wishes = (max(min(count, steps // _LEAST_SPLIT_STEPS), 1) for count in counts)
    return {ceil_div(steps, ceil_div(steps, wish)) for wish in wishes}


def _stages(template: Candidate, nbytes: int, target: Target) -> int:
    """How many a block can have. See `TiledProduct.stages_used`."""
    if isinstance(template, Specialized):
        return template.stages_in(nbytes)
    stages = nbytes // template.stage_bytes
    if not target.copies:  # registers hold the step that is on its way
        return min(stages, 2)
    return max(stages, 2) if stages >= template.schedule.steps else stages


def _fitted(template: _Kind, target: Target, most_stages: int) -> Iterator[_Kind]:
    """The template with each useful split, and as many stages as shared memory then holds."""
    room = (target.shared_bytes + _RESERVED_BYTES) // template.tiling.resident - _RESERVED_BYTES
    for splits in sorted(_splits(template, target)):
        split = template if splits == 1 else template.retiled(splits=splits)
        if (stages := min(_stages(split, room, target), most_stages)) >= 2:
            yield split if stages == split.tiling.stages else split.retiled(stages=stages)


def spare_registers(template: Candidate) -> int:
    """Of a thread that runs the epilogue, beside any sums."""
    return (
        template.spare_registers if isinstance(template, Specialized) else _spare(template.tiling)
    )


def _spare(tiling: Tiling) -> int:
    return min(REGISTER_FILE // (tiling.resident * tiling.threads) // 8 * 8, 255) - tiling.sums


def _tiled(problem: Problem, target: Target, tilings: list[Tiling]) -> Iterator[TiledProduct]:
    for tiling in (x._replace(resident=n) for x in tilings for n in (1, 2, 3, 4, 6)):
        fragments = 0 if tiling.instruction.asynchrony else tiling.sums // 2  # for mma.sync
        fetched = 0 if target.copies else (tiling.rows + tiling.columns) * LINE_BYTES // 4
        if (
            _spare(tiling)
            >= fragments + fetched // tiling.threads + tiling.short_sums + LEAST_SPARE_REGISTERS
        ):
            yield from _fitted(TiledProduct(problem, tiling), target, 4)


def _specialized(problem: Problem, target: Target, tilings: list[Tiling]) -> Iterator[Specialized]:
    for run in filter(lambda run: bulk.can_load(run.problem), runs(problem)):
        for tiling, epilogue_warps in itertools.product(tilings, _EPILOGUE_WARPS):
            template = Specialized(run, tiling, target.cores, epilogue_warps)
            has_next_tile = template.schedule.count > target.cores  # for an epilogue to overlap
            if (has_next_tile or not epilogue_warps) and template.fits_registers:
                for fitted in _fitted(template, target, 8):
                    yield fitted
                    steps = fitted.schedule.all_steps
                    stages = fitted.tiling.stages // steps * steps
                    if 2 <= stages < fitted.tiling.stages and fitted.has_one_right_tile:
                        yield fitted.retiled(stages=stages)
