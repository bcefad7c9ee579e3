"""The general template: a block to a tile, whose threads both gather the operands and multiply.

Copies run some steps ahead through a ring of stages. Several blocks share a multiprocessor, so one
block's epilogue overlaps another's products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from engine.base.dtypes import int32, uint8
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.kernels.gemm.template import Epilogue, Template
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.drain import Drain, Pieces
from engine.targets.nvidia.kernels.gather import Gather
from engine.targets.nvidia.kernels.multipliers import Fragments, GroupMultiplier, WarpMultiplier
from engine.targets.nvidia.kernels.problem import Problem
from engine.targets.nvidia.kernels.tiles import (
    REGISTER_FILE,
    SWIZZLE_BYTES,
    WARP,
    Schedule,
    Slice,
    Tiling,
)


class Multistage(Template):
    def __init__(self, problem: Problem, tiling: Tiling, by_groups: bool) -> None:
        """`by_groups` multiplies with Hopper's wgmma, and otherwise with mma.sync."""
        self.problem, self.tiling, self.by_groups = problem, tiling, by_groups
        self.name = f"{'wgmma_gather' if by_groups else 'mma'}_{tiling.rows}x{tiling.columns}"
        self.operands, self.splits = (problem.left.node, problem.right.node), tiling.splits
        self.schedule = Schedule(problem, tiling)
        self.slices = (
            Slice(tiling.rows, problem.left.transposed),
            Slice(tiling.columns, problem.right.transposed),
        )
        self.pieces = Pieces(problem, Fragments(tiling, by_groups))
        self.stage_bytes = sum(layout.nbytes for layout in self.slices)

    def retiled(self, **changes: int) -> Multistage:
        return Multistage(self.problem, replace(self.tiling, **changes), self.by_groups)

    def stages_in(self, nbytes: int) -> int:
        """How many a block can have. Stages beyond its steps stay unused, and take no memory."""
        stages = nbytes // self.stage_bytes
        return max(stages, 2) if stages >= self.schedule.steps else stages

    @property
    def shared_bytes(self) -> int:
        """The epilogue's pieces take the place of the stages."""
        used = min(self.tiling.stages, self.schedule.steps)
        return max(used * self.stage_bytes, self.tiling.warps * self.pieces.nbytes)

    @property
    def spare_registers(self) -> int:
        """Of a thread, beside its sums."""
        threads = self.tiling.resident * self.tiling.warps * WARP
        return min(REGISTER_FILE // threads // 8 * 8, 255) - self.tiling.sums

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        problem, tiling, ahead = self.problem, self.tiling, self.tiling.stages - 1
        tile = self.schedule.tile(k, k.grid(self.schedule.count, tiling.warps * WARP))
        k.kernel.resident_blocks = tiling.resident
        memory = k.shared(uint8, self.shared_bytes, SWIZZLE_BYTES)
        warp = ptx.first_lane(k, k.thread().cast(int32) // WARP) % tiling.warps
        left = Gather(k, problem.left, operands[0], self.slices[0], problem.rows, problem.depth)
        right = Gather(
            k, problem.right, operands[1], self.slices[1], problem.columns, problem.depth
        )
        left.aim(tile.batch, tile.row)
        right.aim(tile.batch, tile.column)
        steps = tile.stop_step - tile.first_step

        def stage(turn: Value) -> tuple[Value, Value]:
            start = k.address(memory) + (turn % tiling.stages).cast(int32) * self.stage_bytes
            return start, start + self.slices[0].nbytes

        def produce(turn: Value) -> None:
            with k.when(turn < steps):
                for gather, shared in zip((left, right), stage(turn), strict=True):
                    gather.load(shared, tile.first_step + turn)
            ptx.commit_copies(k)

        with k.loop(0, ahead) as turn:
            produce(turn)
        drain = Drain(k, problem, self.pieces, memory, epilogue)
        drain.prefetch(tile, warp * self.pieces.count, (warp + 1) * self.pieces.count)
        kind = GroupMultiplier if self.by_groups else WarpMultiplier
        multiplier = kind(k, problem, tiling, self.slices, warp)
        with k.loop(0, steps) as turn:
            ptx.wait_for_copies(k, ahead - 1)
            if self.by_groups:
                ptx.fence_async_proxy(k)
            k.barrier()  # this step's stage is full, and the last one's is free
            multiplier.start(*stage(turn))
            produce(turn + ahead)
            multiplier.finish()
        k.barrier()
        drain.run(tile, warp, multiplier.sums)
