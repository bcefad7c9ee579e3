"""GEMM and convolution on any GPU, by any matrix instruction.

A block takes one tile of the result. Its threads copy the operands some steps ahead, and multiply.
Several blocks share a multiprocessor, so one block's epilogue overlaps another's products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from engine.base.dtypes import uint8
from engine.base.expr import ceil_div, round_up
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.target import Target
from engine.ir.tiles.dot import dot, products, wait
from engine.ir.tiles.memory import GlobalTile, SharedTile, allocate
from engine.ir.tiles.pipeline import Copies, Pipeline, is_plain
from engine.ir.tiles.registers import ThreadBlock, TileVariable, full
from engine.ir.tiles.streaming import stream, stream_through_one_slot
from engine.kernels.gemm import drain
from engine.kernels.gemm.operands import arrangement, source
from engine.kernels.gemm.problem import Problem
from engine.kernels.gemm.template import Epilogue, Template
from engine.kernels.gemm.tiling import Schedule, Tiling, WorkTile


def _step_by_step(block: ThreadBlock, sums: TileVariable, pipeline: Pipeline, depth: int) -> None:
    with pipeline.loop() as step:
        left, right = pipeline.take(step)
        with products(block):
            dot(block, sums, left, right.T, depth, meanwhile=lambda: pipeline.refill(step))
        if block.instruction.asynchrony:
            pipeline.refill(step)
        pipeline.commit()
        wait(block, 0)


class TiledProduct(Template):
    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling, self.schedule = problem, tiling, Schedule(problem, tiling)
        self.name = f"{tiling.instruction.name}_{tiling.rows}x{tiling.columns}x{tiling.depth}"
        self.operands, self.splits = problem.nodes, tiling.splits
        self.arrangements = (
            arrangement(problem.left, tiling.rows, tiling),
            arrangement(problem.right, tiling.columns, tiling),
        )
        self.stage_bytes = sum(each.nbytes for each in self.arrangements)

    @cached_property
    def pieces(self) -> drain.Pieces:
        return drain.Pieces(self.problem, self.tiling)

    @property
    def launched_warps(self) -> int:
        return self.schedule.count * self.tiling.threads // self.tiling.instruction.warp

    def retiled(self, **changes: Any) -> TiledProduct:
        return TiledProduct(self.problem, self.tiling._replace(**changes))

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        number = k.grid(self.schedule.count, self.tiling.threads)
        tile = self.schedule.tile(k, number, self.schedule.stop(k, operands))
        self.multiply(k, tile, operands, epilogue)

    def depth_of(self, tile: WorkTile, step: Value) -> Value:
        return (tile.first_step + step) * self.tiling.depth

    def multiply(
        self, k: Builder, tile: WorkTile, operands: Sequence[Array], epilogue: Epilogue
    ) -> None:
        problem, tiling, instruction = self.problem, self.tiling, self.tiling.instruction
        k.kernel.resident_blocks = tiling.resident
        block, steps = ThreadBlock(k, instruction, tiling.threads), tile.stop_step - tile.first_step

        def sources_of(own: Problem, arrays: Sequence[Array], step: Value) -> list[GlobalTile]:
            depth = self.depth_of(tile, step)
            sides = zip((own.left, own.right), arrays, strict=True)
            return [source(own, x, array, tiling, tile, depth) for x, array in sides]

        sources = partial(sources_of, problem, operands[:2])
        slots = self._slots(k)
        copies = Copies(block, plain := all(map(is_plain, slots, sources(steps))))
        pipeline = Pipeline(
            copies, slots, sources, steps, tiling.stages, holds=plain and self.streams
        )
        pipeline.start()
        finish = drain.prepare(
            block, problem, tiling, tile, epilogue, slots[0].array.viewed_as(uint8)
        )
        sums = TileVariable.of(full(tiling.layout, k.const(0, instruction.total)))
        depth = min(round_up(problem.depth.size, instruction.depth), tiling.depth)
        if tiling.stages == 1 < self.schedule.steps and not copies.asynchronous:
            stream_through_one_slot(copies, sums, slots, sources, steps, depth)
        else:
            (stream if self.streams else _step_by_step)(block, sums, pipeline, depth)
        if tail := problem.tail:
            steps = k.const(ceil_div(tail.depth.size, tiling.depth), k.index)
            pipeline = Pipeline(copies, slots, partial(sources_of, tail, operands[2:]), steps, 1)
            _step_by_step(block, sums, pipeline, min(tail.depth.size, tiling.depth))
        finish(sums)

    @property
    def streams(self) -> bool:
        instruction = self.tiling.instruction
        is_long = self.schedule.steps >= self.tiling.stages > 1
        return is_long and self.tiling.depth > instruction.depth > 1 and not instruction.asynchrony

    def stages_used(self, target: Target) -> int:
        """Those beyond the steps take no memory, where nothing is fetched past the end."""
        return min(self.tiling.stages, self.schedule.steps) if target.copies else self.tiling.stages

    def _slots(self, k: Builder) -> list[SharedTile]:
        is_direct = self.tiling.instruction.depth == 1
        used = self.tiling.stages if is_direct else self.stages_used(k.target)
        sides = zip(self.arrangements, (self.problem.left, self.problem.right), strict=True)
        return [
            replace(allocate(k, x, used), transposed=is_direct or side.transposed)
            for x, side in sides
        ]
