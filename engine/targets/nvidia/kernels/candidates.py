"""Every template and tiling that fits a problem on a target."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from engine.base.expr import ceil_div, round_up
from engine.ir.target import Target
from engine.targets.nvidia.kernels import bulk
from engine.targets.nvidia.kernels.multipliers import GROUP_ROWS
from engine.targets.nvidia.kernels.multistage import Multistage
from engine.targets.nvidia.kernels.problem import VECTOR, Problem
from engine.targets.nvidia.kernels.specialized import Specialized, runs
from engine.targets.nvidia.kernels.tiles import LEAST_SPARE_REGISTERS, Tiling
from engine.targets.nvidia.target import is_hopper

Candidate = Multistage | Specialized
_Kind = TypeVar("_Kind", Multistage, Specialized)

_RESERVED_BYTES = 1024  # of shared memory, that the system takes for each block
_MOST_SUMS = 128
_LEAST_SPLIT_STEPS = 4
_LARGE_SIDE, _LARGE_FLOPS, _LARGE_TILE = 512, 10**10, 128
_EPILOGUE_WARPS = (0, 3, 7, 11, 15)

# (rows, columns, row warps, column warps) for mma.sync.
_WARP_TILES = (
    *((256, 128, 4, 2), (128, 256, 2, 4), (128, 128, 2, 2), (256, 64, 4, 1), (128, 64, 2, 2)),
    *((64, 128, 2, 2), (64, 64, 2, 2), (256, 32, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1)),
    *((128, 16, 4, 1), (32, 64, 2, 2), (16, 128, 1, 4), (32, 32, 2, 2)),
)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Costing them takes time, so a large product leaves out those that never win at one."""
    sides = problem.rows.size, problem.columns.size, problem.depth.size
    is_large = min(sides) >= _LARGE_SIDE and problem.product.flops >= _LARGE_FLOPS
    if not is_hopper(target) or not is_large:
        yield from _multistage(problem, target, [Tiling(*tile, 2) for tile in _WARP_TILES], False)
    if is_hopper(target):
        tilings = [t for t in _group_tilings(problem) if not is_large or t.columns >= _LARGE_TILE]
        yield from _multistage(problem, target, [t for t in tilings if t.warps <= 8], True)
        yield from _specialized(problem, target, tilings)


def _group_tilings(problem: Problem) -> Iterator[Tiling]:
    """wgmma takes any multiple of 8 columns, so the width can also fit the problem's."""
    columns = problem.columns.size
    widths = {width for width in (32, 64, 128, 192, 208, 224, 256) if width < columns}
    widths.add(round_up(ceil_div(columns, ceil_div(columns, 256)), VECTOR))
    for groups, slabs, width in itertools.product((1, 2, 3), (1, 2), sorted(widths)):
        tiling = Tiling(groups * slabs * GROUP_ROWS, width, 4 * groups, 1, 2)
        if tiling.sums <= _MOST_SUMS and tiling.rows < problem.rows.size + slabs * GROUP_ROWS:
            yield tiling


def _splits(template: Candidate, target: Target) -> set[int]:
    """One, and the numbers that just fill the card or half of it. No split is empty."""
    tiling, steps = template.tiling, template.problem.steps
    room = target.cores * tiling.resident // template.schedule.count
    wishes = (max(min(count, steps // _LEAST_SPLIT_STEPS), 1) for count in (1, room, room // 2))
    return {ceil_div(steps, ceil_div(steps, wish)) for wish in wishes}


def _fitted(template: _Kind, target: Target, most_stages: int) -> Iterator[_Kind]:
    """The template with each useful split, and as many stages as shared memory then holds."""
    room = (target.shared_bytes + _RESERVED_BYTES) // template.tiling.resident - _RESERVED_BYTES
    for splits in sorted(_splits(template, target)):
        split = template if splits == 1 else template.retiled(splits=splits)
        if (stages := min(split.stages_in(room), most_stages)) >= 2:
            yield split.retiled(stages=stages)


def _multistage(
    problem: Problem, target: Target, tilings: list[Tiling], by_groups: bool
) -> Iterator[Multistage]:
    for tiling, resident in itertools.product(tilings, (1, 2, 3, 4, 6)):
        template = Multistage(problem, replace(tiling, resident=resident), by_groups)
        fragments = 0 if by_groups else tiling.sums // 2  # registers that mma.sync reads from
        if template.spare_registers >= fragments + LEAST_SPARE_REGISTERS:
            yield from _fitted(template, target, 4)


def _specialized(problem: Problem, target: Target, tilings: list[Tiling]) -> Iterator[Specialized]:
    for run in filter(lambda run: bulk.can_load(run.problem), runs(problem)):
        for tiling, epilogue_warps in itertools.product(tilings, _EPILOGUE_WARPS):
            template = Specialized(run, tiling, target.cores, epilogue_warps)
            has_next_tile = template.schedule.count > target.cores  # for an epilogue to overlap
            if template.fits_registers and (has_next_tile or not epilogue_warps):
                for fitted in _fitted(template, target, 8):
                    yield fitted
                    stages = fitted.tiling.stages // run.problem.steps * run.problem.steps
                    if 2 <= stages < fitted.tiling.stages and fitted.has_one_right_tile:
                        yield fitted.retiled(stages=stages)
