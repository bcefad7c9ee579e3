"""Every template and tiling that fits a problem on a target."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from engine.kernels.nvidia import bulk
from engine.kernels.nvidia.multipliers import GROUP_ROWS
from engine.kernels.nvidia.multistage import Multistage
from engine.kernels.nvidia.problem import VECTOR, Problem, round_up
from engine.kernels.nvidia.specialized import Specialized, can_share_taps
from engine.kernels.nvidia.tiles import WARP, Tiling
from engine.target import Target

Candidate = Multistage | Specialized
_Kind = TypeVar("_Kind", Multistage, Specialized)

_RESERVED_BYTES = 1024  # of shared memory, that the system takes for each block
_REGISTER_FILE = 65536
_MOST_SUMS = 128
_LEAST_SPLIT_STEPS = 4

# (rows, columns, row warps, column warps) for mma.sync.
_WARP_TILES = (
    *((256, 128, 4, 2), (128, 256, 2, 4), (128, 128, 2, 2), (256, 64, 4, 1), (128, 64, 2, 2)),
    *((64, 128, 2, 2), (64, 64, 2, 2), (256, 32, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1)),
    *((128, 16, 4, 1), (32, 64, 2, 2), (16, 128, 1, 4), (32, 32, 2, 2)),
)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    yield from _multistage(problem, target, [Tiling(*tile, 2) for tile in _WARP_TILES], False)
    if target.capability == 90:
        tilings = list(_group_tilings(problem))
        yield from _multistage(problem, target, [t for t in tilings if t.warps <= 8], True)
        if bulk.can_load(problem):
            yield from _specialized(problem, target, tilings)


def _group_tilings(problem: Problem) -> Iterator[Tiling]:
    """wgmma takes any multiple of 8 columns, so the width can also fit the problem's."""
    columns = problem.columns.size
    widths = {width for width in (32, 64, 128, 192, 208, 224, 256) if width < columns}
    widths.add(round_up(-(-columns // -(-columns // 256)), VECTOR))
    for groups, slabs, width in itertools.product((1, 2, 3), (1, 2), sorted(widths)):
        tiling = Tiling(groups * slabs * GROUP_ROWS, width, 4 * groups, 1, 2)
        if tiling.sums <= _MOST_SUMS and tiling.rows < problem.rows.size + slabs * GROUP_ROWS:
            yield tiling


def _splits(template: Candidate, target: Target) -> set[int]:
    """One, and the numbers that just fill the card or half of it. No split is empty."""
    tiling, steps = template.tiling, template.problem.steps
    room = target.cores * tiling.resident // (template.schedule.count * tiling.cluster)
    wishes = (max(min(count, steps // _LEAST_SPLIT_STEPS), 1) for count in (1, room, room // 2))
    return {-(-steps // -(-steps // wish)) for wish in wishes}


def _fitted(
    build: Callable[[Tiling], _Kind], tiling: Tiling, target: Target, most_stages: int
) -> Iterator[_Kind]:
    """The tiling with each useful split, and as many stages as shared memory then holds."""
    room = (target.shared_bytes + _RESERVED_BYTES) // tiling.resident - _RESERVED_BYTES
    for splits in sorted(_splits(build(tiling), target)):
        for stages in range(most_stages, 1, -1):
            template = build(replace(tiling, splits=splits, stages=stages))
            if template.shared_bytes <= room:
                yield template
                break


def _multistage(
    problem: Problem, target: Target, tilings: list[Tiling], by_groups: bool
) -> Iterator[Multistage]:
    def build(tiling: Tiling) -> Multistage:
        return Multistage(problem, tiling, by_groups)

    for tiling, resident in itertools.product(tilings, (1, 2, 3, 4, 6)):
        registers = min(_REGISTER_FILE // (resident * tiling.warps * WARP), 255)
        if registers >= tiling.sums * (1 if by_groups else 1.5) + 56:
            yield from _fitted(build, replace(tiling, resident=resident), target, 4)


def _specialized(problem: Problem, target: Target, tilings: list[Tiling]) -> Iterator[Specialized]:
    sharing = (False, True) if can_share_taps(problem) else (False,)
    for tiling, cluster, finishers, shares_taps in itertools.product(
        tilings, (1, 2), (0, 3, 7), sharing
    ):
        if cluster > 1 and (tiling.columns % (8 * cluster) or tiling.rows >= problem.rows.size):
            continue

        def build(
            tiling: Tiling, options: tuple[int, bool] = (finishers, shares_taps)
        ) -> Specialized:
            return Specialized(problem, tiling, target.cores, *options)

        for template in _fitted(build, replace(tiling, cluster=cluster), target, 8):
            if template.registers and bulk.can_load(template.problem):
                yield template
